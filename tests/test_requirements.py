"""The versions that setup.py requires are the ones that are tested."""

import pathlib
import runpy
from unittest import mock

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = pathlib.Path(__file__).parents[1]


@pytest.fixture(scope="module")
def setup_arguments():
    """The keyword arguments that setup.py passes to `setuptools.setup`."""
    with mock.patch("setuptools.setup") as setup:
        runpy.run_path(ROOT / "setup.py")
    return setup.call_args.kwargs


def test_each_lower_bound_equals_the_pinned_version(setup_arguments):
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    lower_bounds = {}
    for group in (setup_arguments["install_requires"], *setup_arguments["extras_require"].values()):
        for requirement in map(Requirement, group):
            bounds = lower_bounds.setdefault(canonicalize_name(requirement.name), set())
            bounds.update(
                Version(clause.version)
                for clause in requirement.specifier
                if clause.operator in (">=", "==")
            )
    assert "tensorflow" in lower_bounds
    assert lower_bounds == {name: {Version(pins[name])} for name in lower_bounds}


def test_python_requires_accepts_only_the_version_in_python_version_file(setup_arguments):
    versions = [f"3.{minor}" for minor in range(8, 30)]
    accepted = list(SpecifierSet(setup_arguments["python_requires"]).filter(versions))
    assert accepted == (ROOT / ".python-version").read_text().split()
