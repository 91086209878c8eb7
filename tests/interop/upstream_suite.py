"""Runs the tests in the TF-Agents wheel, with each module under test replaced by tfa_ppo's.

    python -m tests.interop.upstream_suite [-v] [FILE ...]     # e.g. time_step_test

The directory `upstream` has a table for each FILE. It names the test module (`file`), the replaced
modules (`swapped`), and the expected failures (`failures`). Each failure has a `test`, which is
`Class.method` with shell wildcards, and one reason: `private` (it accesses a private name), `fault`
(it asserts a bug that tfa_ppo fixes) or `differs` (it depends on a documented difference, or cannot
run from the wheel). Tests that match a pattern in `long` run only if their FILE is named.

The exit status is 1 if any other test fails, if a listed one passes, or if a full run passes too
few.
"""

import argparse
import collections
import contextlib
import fnmatch
import importlib
import itertools
import os
import sys
import tomllib
import types
import unittest
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.tensorflow_settings import configure_tensorflow
from tfa_ppo._tf_agents_compat import tf_agents_bridge

MINIMUM_PASSES = 1092
REASONS = ("private", "fault", "differs")
TABLES = Path(__file__).with_name("upstream")


@contextlib.contextmanager
def swap_modules(modules: list[str]) -> Iterator[None]:
    """Resolves `tf_agents.NAME` to `tfa_ppo.NAME` inside the block, for each of `modules`."""

    def install_module(name: str, module: Any) -> None:
        package, _, attribute = f"tf_agents.{name}".rpartition(".")
        sys.modules[f"tf_agents.{name}"] = module
        setattr(sys.modules[package], attribute, module)

    originals = {name: importlib.import_module(f"tf_agents.{name}") for name in modules}
    try:
        for name in modules:
            install_module(name, importlib.import_module(f"tfa_ppo.{name}"))
        yield
    finally:
        for name, module in originals.items():
            install_module(name, module)


class Outcomes(unittest.TestResult):
    """Records the passes too. Tests are named `Class.method`."""

    def __init__(self) -> None:
        super().__init__()
        self.passed: list[str] = []

    def addSuccess(self, test: unittest.TestCase) -> None:
        self.passed.append(get_test_name(test))


def get_test_name(test: Any) -> str:
    return test.id().partition("_test.")[2] or test.id()


def prepare_imports() -> None:
    """Imports TF-Agents, and substitutes the test dependencies that its wheel lacks."""
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    configure_tensorflow()
    importlib.import_module("tf_agents")
    sys.modules.setdefault("mock", importlib.import_module("unittest.mock"))  # Its old name.
    # Python 3.12 removed this alias.
    unittest.TestCase.assertRaisesRegexp = unittest.TestCase.assertRaisesRegex
    sys.modules["reverb"] = importlib.import_module("tfa_ppo.reverb")
    ports = itertools.count(20000)  # `tfa_ppo.reverb` opens no socket, so any unused number works.
    picker = sys.modules["portpicker"] = types.ModuleType("portpicker")
    vars(picker)["pick_unused_port"] = lambda **_: next(ports)
    importlib.import_module("absl.testing.absltest")
    importlib.import_module("absl.flags").FLAGS(["upstream_suite"])  # Tests read --test_tmpdir.


def run_file(file: str, modules: list[str], excluded_patterns: list[str]) -> Outcomes:
    outcomes = Outcomes()
    with swap_modules(modules):
        module = importlib.import_module(f"tf_agents.{file}")
        if file == "replay_buffers.reverb_utils_test":  # It calls `int` on arrays of shape (1,).
            tf_agents_bridge.patch_int(module)
        classes = unittest.defaultTestLoader.loadTestsFromModule(module)
        unittest.TestSuite(
            test
            for test in itertools.chain.from_iterable(classes)
            if not any(
                fnmatch.fnmatch(get_test_name(test), pattern) for pattern in excluded_patterns
            )
        ).run(outcomes)
    return outcomes


def find_unexpected_results(
    outcomes: Outcomes, expected: list[dict[str, str]], verbose: bool
) -> list[str]:
    """Returns a description of each result that the table does not predict."""
    failures = {get_test_name(test): trace for test, trace in outcomes.failures + outcomes.errors}
    # Some skips depend on TensorFlow's build.
    skipped = [get_test_name(test) for test, _ in outcomes.skipped]
    problems = []
    listed = set()
    for entry in expected:
        names = fnmatch.filter([*failures, *outcomes.passed, *skipped], entry["test"])
        listed.update(names)
        if not names:
            problems.append(f"{entry['test']} is listed, but there is no such test")
        if len(entry.keys() & set(REASONS)) != 1:
            problems.append(f"{entry['test']} needs one reason: {' or '.join(REASONS)}")
    problems += [f"{name} is listed, but passes" for name in outcomes.passed if name in listed]
    for name, trace in failures.items():
        if name not in listed:
            problems.append(f"{name} fails: {trace if verbose else trace.splitlines()[-1]}")
    return problems


def main() -> int:
    tables_by_name = {
        path.stem: tomllib.loads(path.read_text()) for path in sorted(TABLES.glob("*.toml"))
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", metavar="FILE", help=", ".join(tables_by_name))
    parser.add_argument("-v", "--verbose", action="store_true", help="print whole tracebacks")
    arguments = parser.parse_args()
    if unknown := set(arguments.files) - set(tables_by_name):
        parser.error(f"unknown files {sorted(unknown)}; choose from {', '.join(tables_by_name)}")

    prepare_imports()
    total: collections.Counter[str] = collections.Counter()
    for name in dict.fromkeys(arguments.files or tables_by_name):
        table = tables_by_name[name]
        excluded_patterns = [] if arguments.files else table.get("long", [])
        outcomes = run_file(table["file"], table["swapped"], excluded_patterns)
        problems = find_unexpected_results(outcomes, table.get("failures", []), arguments.verbose)
        counts = {
            "passed": len(outcomes.passed),
            "failed": len(outcomes.failures) + len(outcomes.errors),
            "skipped": len(outcomes.skipped),
            "unexpected": len(problems),
        }
        total.update(counts)
        print(f"{name}: {_format_counts(counts)}", *problems, sep="\n  ", flush=True)
    print(f"total: {_format_counts(total)}")
    below_minimum = not arguments.files and total["passed"] < MINIMUM_PASSES
    if below_minimum:
        print(f"a full run must pass at least {MINIMUM_PASSES}")
    return int(below_minimum or total["unexpected"] > 0)


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {label}" for label, count in counts.items())


if __name__ == "__main__":
    sys.exit(main())
