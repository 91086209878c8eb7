# Needs only make, and either uv or any Python 3. uv finds or downloads the Python that
# .python-version names. Everything is installed into .venv* in this directory.

WORKERS ?= 2

BIN := .venv/bin
TF_AGENTS_PYTHON := TF_USE_LEGACY_KERAS=1 .venv-tf-agents/bin/python
# Adjacent tests run on one worker and share fixtures, until an idle worker steals some.
PYTEST := -m pytest -q -n $(WORKERS) --dist worksteal

PYTHON_VERSION := $(shell cat .python-version)
LOCAL_UV := .venv-uv/bin/uv
# uv is run and not only looked up, because a pyenv shim of it fails under another Python.
UV := $(if $(shell uv --version 2>/dev/null),uv,$(LOCAL_UV))
UV_TARGET := $(filter $(LOCAL_UV),$(UV))
INSTALL_INPUTS := .python-version setup.py constraints.txt

# $(call install,VENV,ARGUMENTS)
install = $(UV) pip install --quiet --python $(1) --constraint constraints.txt $(2)

# uv compiles no bytecode, so the first import must be allowed to write it. $(call precompile,VENV)
# is that import, which saves each test process from compiling TensorFlow's sources.
unexport PYTHONDONTWRITEBYTECODE
precompile = TF_CPP_MIN_LOG_LEVEL=3 $(1)/bin/python -c 'import tfa_ppo.agents.ppo.ppo_agent'

.PHONY: help train test test-quick test-library test-tf-agents lint format constraints clean FORCE
.NOTPARALLEL:

help:
	@echo "make train        train CartPole into runs/cartpole and evaluate it"
	@echo "make test         run all tests (test-library, then test-tf-agents)"
	@echo "make test-quick   run the library's tests but the slow ones"
	@echo "make lint         check style, types and import layers"
	@echo "make format       apply the formatter and the linter's fixes"
	@echo "make constraints  pin the latest versions that setup.py allows"
	@echo "make clean        remove the virtual environments and caches, but no runs"

train: .venv/installed
	$(BIN)/tfa-ppo train --env=CartPole-v1 --root_dir=runs/cartpole
	$(BIN)/tfa-ppo evaluate --root_dir=runs/cartpole --episodes=100

test: test-library test-tf-agents

test-library: .venv/installed-dev
	$(BIN)/python $(PYTEST)

test-quick: .venv/installed-dev
	$(BIN)/python $(PYTEST) -m "not slow"

# The upstream suite uses one core and takes the longest, so tests/interop has a lower priority.
test-tf-agents: .venv-tf-agents/installed
	$(TF_AGENTS_PYTHON) -m tests.interop.upstream_suite & suite=$$!; \
	nice env $(TF_AGENTS_PYTHON) $(PYTEST) tests/interop; status=$$?; wait $$suite && exit $$status

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

format: .venv/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

constraints: | $(UV_TARGET)
	$(UV) pip compile --quiet --upgrade --all-extras --no-annotate --python $(PYTHON_VERSION) \
		--custom-compile-command "make constraints" --output-file constraints.txt setup.py

clean:
	rm -rf .venv .venv-tf-agents .venv-uv build dist *.egg-info .*_cache .hypothesis

# python3 runs outside the checkout, because pyenv reads .python-version and may not have it.
$(LOCAL_UV):
	cd / && python3 -m venv --clear "$(CURDIR)/.venv-uv" || \
		{ echo "Cannot create .venv-uv. Install uv, or python3 with its venv module." >&2; exit 1; }
	.venv-uv/bin/python -m pip install --quiet --disable-pip-version-check uv

# An existing environment is replaced only if its Python is another version or no longer exists.
%/created: FORCE | $(UV_TARGET)
	@test -x $*/bin/python$(PYTHON_VERSION) || $(UV) venv --quiet --clear --seed $*
	@test -f $@ || touch $@

.venv/installed: $(INSTALL_INPUTS) .venv/created
	$(call install,.venv,-e .)
	@touch $@

.venv/installed-dev: $(INSTALL_INPUTS) .venv/created
	$(call install,.venv,-e ".[dev]")
	$(call precompile,.venv)
	@touch $@ .venv/installed

.venv-tf-agents/installed: $(INSTALL_INPUTS) .venv-tf-agents/created
	$(call install,.venv-tf-agents,-e ".[tf-agents]" pytest pytest-xdist)
	$(call install,.venv-tf-agents,--no-deps tf-agents==0.19.0)
	$(call precompile,.venv-tf-agents)
	@touch $@
