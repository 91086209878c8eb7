"""Locates each release's stored files, and copies them for a test."""

import json
import pathlib
import shutil

import pytest

STORED = pathlib.Path(__file__).with_name("stored")
RELEASES = sorted(path.name for path in STORED.iterdir())


def read_expected_values(release):
    return json.loads((STORED / release / "expected.json").read_text())


def enter_release_copy(release, tmp_path, monkeypatch):
    """Changes to a copy of the files of `release`, and returns its expected values."""
    monkeypatch.chdir(shutil.copytree(STORED / release, tmp_path / "copy"))
    return read_expected_values(release)


def approx_after_training(numbers):
    """Returns a looser `pytest.approx`, since training amplifies rounding differences of CPUs."""
    return pytest.approx(numbers, rel=1e-3, abs=1e-5)
