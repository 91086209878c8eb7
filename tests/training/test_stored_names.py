"""Names that a run directory stores are checked before anything imports or calls them."""

import json
import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import tfa_ppo
from tfa_ppo._core import code_source
from tfa_ppo.cli.main import main
from tfa_ppo.errors import UserError
from tfa_ppo.training.components import stored_names
from tfa_ppo.training.config import stored_text
from tfa_ppo.training.tuning.search import Search

STORED_RUN = Path(__file__).parents[1] / "release/stored/1.1.0/graph"
# Each canary creates a directory in the working directory, whose name starts with "canary".
MODULES = {
    "site-packages/vendor/__init__.py": """
import os
import gymnasium

def touch(*args, **kwargs):
    os.mkdir("canary_called")

class Touch:
    def __init__(self, *args, **kwargs):
        touch()

class Env(gymnasium.Env): ...
class Wrapper(gymnasium.Wrapper): ...

def make_env() -> gymnasium.Env: ...
""",
    "site-packages/vendor/__main__.py": "import os; os.mkdir('canary_main')",
    "site-packages/unrelated.py": "import os; os.mkdir('canary_imported')",
    "site-packages/local_project.py": "def make_env(): ...",
    "site-packages/local_project-1.dist-info/RECORD": "local_project.py,,",
    "site-packages/local_project-1.dist-info/direct_url.json": '{"url": "", "dir_info": {}}',
    "project_code.py": """
import functools, operator, os
from os import mkdir
import gymnasium, vendor
from vendor import touch

bound = functools.partial(os.mkdir, "canary_partial")
cartpole = functools.partial(gymnasium.make, "CartPole-v1")
split = operator.itemgetter("observation", "mask")

def make_env(**kwargs): ...
""",
    "run/payload.py": "import os; os.mkdir('canary_payload')",
}


@pytest.fixture(autouse=True)
def _create_project(monkeypatch, tmp_path):
    shutil.copytree(STORED_RUN, tmp_path / "run", ignore=shutil.ignore_patterns("saved_model"))
    for name, source in MODULES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(stored_names.TRUST_VARIABLE, raising=False)
    yield
    for name in ("vendor", "unrelated", "local_project", "project_code", "run"):
        sys.modules.pop(name, None)


def edit_record(group_description=None, **flags):
    record = json.loads(Path("run/run.json").read_text())
    record["flags"] |= flags
    record["description"]["groups"]["policy"] |= group_description or {}
    Path("run/run.json").write_text(json.dumps(record))


def check_stored(setting, text):
    stored_names.check_setting(setting, stored_text.mark_setting(setting, text, "run"))


def list_canaries():
    return [path.name for path in Path().glob("canary*")]


@pytest.mark.parametrize(
    ("setting", "text", "reason"),
    [
        ("actor_network", "os:mkdir('canary')", "standard library"),
        ("actor_network", "posixpath:os.mkdir('canary')", "standard library"),
        ("actor_network", f"{os.__file__}:mkdir('canary')", "standard library"),
        ("actor_network", "project_code:os.mkdir('canary')", "another library"),
        ("actor_network", "project_code.py:mkdir('canary')", "standard library"),
        ("actor_network", "project_code:bound", "standard library"),
        ("actor_network", "project_code:make_env.__globals__.clear", "special attribute"),
        ("actor_network", "keras.layers:TFSMLayer(filepath='run')", "not known to be"),
        ("actor_network", "tfa_ppo.networks._default.user_models:build_actor", "not known to be"),
        ("optimizer", "adam(name={'class_name': 'function'})", "serialized Keras object"),
        ("agent", "vendor:Env", "a PPOAgent"),
        ("callbacks", "vendor:Touch", "a tfa_ppo.Callback"),
        ("mask_splitter", "project_code:touch", "a mask splitter"),
        ("entropy_schedule", "project_code:vendor.touch", "another library"),
        ("mask_splitter", "project_code.py:split('/../run/payload.py:x')", "inside the run"),
        ("env", f"_tfa_ppo_files.{b'/payload.py'.hex()}:Env", "not a library module"),
        ("env", "unrelated:Env", "imports no environment"),
        ("env", "unrelated:Task-v0", "imports no environment"),
        ("env", "colorsys:Task-v0", "standard library"),
        ("env", "vendor.__main__:Task-v0", "not a library module"),
        ("env", "site-packages/vendor/__main__.py:Env", "a file of an installed package"),
        ("env", "run/payload.py:Env", "inside the run directory"),
        ("env", "run.payload:Task-v0", "inside the run directory"),
        ("wrappers", "common.deepcopy", "another library|standard library"),
        ("wrappers", "vendor:Wrapper('unrelated:Task-v0')", "imports no environment"),
        ("env_kwargs", "vendor:touch", "passes the name"),
    ],
)
def test_check_rejects_stored_name(setting, text, reason):
    with pytest.raises(UserError, match=f"({reason}).*pass it explicitly, as --{setting}="):
        check_stored(setting, text)
    assert not list_canaries()


@pytest.mark.parametrize(
    ("setting", "text"),
    [
        ("env", "project_code:make_env"),
        ("env", "project_code.py:cartpole"),
        ("env", "local_project:make_env"),
        ("env", "vendor:Env"),
        ("env", "vendor:make_env"),
        ("env", "vendor:Task-v0"),
        ("env", "pettingzoo.classic.tictactoe.tictactoe:env"),
        ("env", "mpe2.simple_spread_v4:parallel_env"),
        ("env", "tfa_ppo.environments.graph.classic_control:CartPole"),
        ("env_kwargs", "level:3"),
        ("env_kwargs", "random:3"),
        ("env_kwargs", "http://simulator.invalid:8000"),
        ("wrappers", "ClipReward(-1, 1)"),
        ("wrappers", "TimeLimit(5)"),
        ("wrappers", "aec_to_parallel"),
        ("wrappers", "gymnasium:wrappers.FlattenObservation"),
        ("agent", "tfa_ppo.agents:PPOAgent(initial_adaptive_kl_beta=1.0)"),
        ("critic_network", "tfa_ppo.networks.value_network:ValueNetwork(activation_fn='relu')"),
        ("actor_network", "keras.layers:Dense(units=2)"),
        ("optimizer", "keras.optimizers:RMSprop(rho=0.5)"),
        ("mask_splitter", "project_code:split"),
        ("mask_splitter", "tfa_ppo.distributions.masks:split_action_mask"),
    ],
)
def test_check_accepts_stored_name(setting, text):
    check_stored(setting, text)


def test_package_in_target_directory_is_installed(monkeypatch, tmp_path):
    shutil.copytree("site-packages", "target")
    Path("target/unrelated-1.dist-info").mkdir()
    Path("target/unrelated-1.dist-info/RECORD").write_text("unrelated.py,,")
    monkeypatch.syspath_prepend(tmp_path / "target")
    with pytest.raises(UserError, match="installed package unrelated"):
        check_stored("env", "unrelated:Env")


@pytest.mark.parametrize("run_directory", ["seed_0", "trials/trial_0"])
def test_load_rejects_file_in_directory_of_seeds_or_search(run_directory):
    edit_record(actor_network="shared/payload.py:Actor")
    shutil.copytree("run", Path("shared", run_directory))
    shutil.copy("run/payload.py", "shared")
    if run_directory != "seed_0":
        Path("shared/tuning.json").touch()
    with pytest.raises(UserError, match="inside the run directory"):
        tfa_ppo.load_run(Path("shared", run_directory)).predict([0.0] * 4)
    assert not list_canaries()


def test_conda_package_is_not_local_project():
    Path("site-packages/local_project-1.dist-info/INSTALLER").write_text("conda")
    source = code_source.classify_path("site-packages/local_project.py")
    assert source is code_source.CodeSource.INSTALLED


@pytest.mark.parametrize(
    "flags",
    [
        {"env": "vendor:touch"},
        {"env": "os:mkdir", "env_kwargs": '{"path": "canary"}'},
        {"env": "gymnasium:make", "env_kwargs": '{"id": "unrelated:Task-v0"}'},
        {"wrappers": "vendor:touch"},
        {"actor_network": "vendor:touch"},
        {"mask_splitter": "vendor:touch"},
        {"group_settings": '{"policy": {"critic_network": "vendor:Touch"}}'},
    ],
    ids=str,
)
def test_evaluate_rejects_stored_name(flags):
    edit_record(**flags)
    with pytest.raises(UserError, match="was not loaded"):
        tfa_ppo.evaluate("run", 1)
    assert not list_canaries()


def test_predict_imports_only_policy_code():
    expected, _ = tfa_ppo.load_run("run").predict([0.0, 1.0, 0.0, 1.0])
    unused = ("env", "wrappers", "callbacks", "optimizer", "learning_rate_schedule")
    edit_record(
        {"settings": {"actor_network": "unrelated:name"}}, **dict.fromkeys(unused, "unrelated:name")
    )
    run = tfa_ppo.load_run("run")
    assert run.predict([0.0, 1.0, 0.0, 1.0])[0] == expected
    with pytest.raises(UserError, match="was not loaded"):
        pickle.loads(pickle.dumps(run)).evaluate(1)
    assert not list_canaries()


@pytest.mark.parametrize(
    "arguments",
    [
        ["export", "--root_dir=run"],
        ["train", "--root_dir=run", "--total_steps=1e6"],
        ["train", "--flagfile=run/flags.txt", "--root_dir=new"],
        ["train", "--env=CartPole-v1", "--init_from=run", "--root_dir=new"],
    ],
    ids=" ".join,
)
def test_command_rejects_stored_name(arguments, capsys):
    edit_record(actor_network="vendor:touch")
    with open("run/flags.txt", "a") as file:
        file.write("--actor_network=vendor:touch\n")
    assert main(arguments) == 2
    assert "TFA_PPO_TRUSTED_MODULES=vendor" in capsys.readouterr().err
    assert not list_canaries()


def test_resume_rejects_stored_callback(capsys):
    edit_record(callbacks="vendor:Touch")
    assert main(["train", "--root_dir=run", "--total_steps=1e6"]) == 2
    assert "a tfa_ppo.Callback" in capsys.readouterr().err
    assert not list_canaries()


@pytest.mark.parametrize("choices", [["sgd"], ["vendor:touch"]], ids=str)
def test_search_trusts_only_choices_of_this_call(choices):
    plan, directory = Mock(space={"optimizer": choices}), Mock(path=Path("search"))
    config = Search(tfa_ppo.PPOConfig(), plan, directory, Mock())._apply_stored(
        {"optimizer": "vendor:touch"}
    )
    assert isinstance(config.optimizer, stored_text.StoredText) == (choices == ["sgd"])


@pytest.mark.parametrize("use_variable", [False, True])
def test_explicitly_trusted_name_is_called(use_variable, monkeypatch):
    edit_record(actor_network="vendor:touch")
    monkeypatch.setenv(stored_names.TRUST_VARIABLE, "other,vendor" * use_variable)
    settings = {} if use_variable else {"actor_network": "vendor:touch"}
    with pytest.raises(UserError, match="must return a Keras model"):
        tfa_ppo.load_run("run", **settings).predict([0.0] * 4)
    assert list_canaries() == ["canary_called"]


def test_stored_text_is_written_as_plain_text():
    flags = {
        "env_kwargs": '{"clock": "time:noon"}',
        "group_settings": '{"policy": {"optimizer": "sgd"}}',
    }
    edit_record(env="project_code:make_env", **flags)
    config = tfa_ppo.load_run("run").config
    stored_names.check_environment(config.env, config.wrappers, config.env_kwargs)
    assert flags.items() <= config.to_flags().items()
    assert {type(text) for text in config.to_flags().values()} == {str}
