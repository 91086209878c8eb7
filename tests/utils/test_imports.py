import sys

import pytest

from tfa_ppo._core import importing
from tfa_ppo.errors import UserError


@pytest.fixture(autouse=True)
def isolate_sys_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_load_object_runs_file_once_imports_siblings_and_shadows_no_module(tmp_path):
    (tmp_path / "sibling_of_random.py").write_text("VALUE = 3")
    (tmp_path / "random.py").write_text("from sibling_of_random import VALUE\nvalues = [VALUE]")
    first = importing.load_object(f"{tmp_path}/random.py:values")
    assert first == [3]
    assert importing.load_object(f"{tmp_path}/random.py:values") is first
    assert hasattr(sys.modules["random"], "shuffle")


def test_load_object_reports_import_error_and_succeeds_after_fix(tmp_path):
    path = tmp_path / "simulator.py"
    path.write_text("1 / 0")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        importing.load_object(f"{path}:x")
    path.write_text("x = 'fixed'")
    assert importing.load_object(f"{path}:x") == "fixed"
