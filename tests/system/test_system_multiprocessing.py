import pytest

from tfa_ppo.system import multiprocessing


def test_processes_are_spawned_by_default():
    assert multiprocessing.get_context().get_start_method() == "spawn"


def test_entry_points_forward_their_arguments(monkeypatch):
    monkeypatch.setattr("absl.app.run", lambda main, argv: main(argv))
    assert multiprocessing.handle_main(len, ["program", "x"]) == 2
    assert multiprocessing.handle_test_main(max, 1, 3) == 3


def test_state_savers_are_refused():
    with pytest.raises(ValueError, match="extra_state_savers"):
        multiprocessing.enable_interactive_mode([object()])
