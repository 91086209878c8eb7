"""A running worker follows later changes to the main script. The oracle is the parent's result."""

import contextlib
import linecache
import sys
import threading
import types

import numpy as np
import pytest

from tfa_ppo._multiprocessing.inheritance import change_detection
from tfa_ppo._multiprocessing.worker_process import Worker
from tfa_ppo.errors import UserError

SCRIPT = """
import collections
import numpy as np

LEVEL, OPTIONS, COUNTS = 1, {"wind": 0}, collections.Counter()
TABLE, ROWS, HISTORY = np.zeros(100_000), list(range(5000)), []

def get_bonus():
    return 0

def make_harder():
    global LEVEL
    LEVEL += 1

class Curriculum:
    def step(self):
        Simulator.mass += 4

class Simulator:
    mass, instance_count = 1, 0

    def __init__(self):
        Simulator.instance_count += 1
        self.table = TABLE

    def step(self):
        HISTORY.append(LEVEL)
        values = LEVEL, OPTIONS["wind"], COUNTS["a"], self.mass, get_bonus()
        return *values, self.table[7], ROWS[7]

    def reset(self):
        return self.step()

    def import_sibling(self):
        from . import decoder
        return decoder.__name__

    def get_counts(self):
        return len(HISTORY), self.instance_count

    def close(self):
        pass
"""


@pytest.fixture
def script(monkeypatch):
    module = types.ModuleType("__main__")
    module.__package__ = "json"  # As under `python -m`.
    # As in a notebook, the source is only in `linecache`.
    monkeypatch.setitem(linecache.cache, "cell", (0, None, SCRIPT.splitlines(True), "cell"))
    exec(compile(SCRIPT, "cell", "exec"), vars(module))
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.setattr(change_detection, "_MAX_FORCED_SECONDS", np.inf)
    return module


@pytest.fixture
def worker(script):
    with contextlib.closing(Worker(script.Simulator, "a simulator")) as worker:
        worker.receive()
        yield worker


def call_worker(worker, method, *arguments):
    worker.send(method, *arguments)
    return worker.receive()


def test_worker_follows_script_changes(script, worker):
    local = script.Simulator()
    # A class that crosses the pipe in either direction must stay bound to the script's globals.
    assert call_worker(worker, isinstance, script.Simulator)
    assert call_worker(worker, type) is script.Simulator
    for statement in [
        "make_harder()",
        "OPTIONS['wind'] = 3",
        "COUNTS['a'] += 4",
        "Curriculum().step()",
        "BONUS = 6\ndef get_bonus(): return BONUS",
        "BONUS = 7",
        "TABLE[7] = 8",
        "ROWS[7] = 9",
    ]:
        previous = local.reset()
        exec(statement, vars(script))
        assert call_worker(worker, "reset") == local.reset() != previous, statement
    assert call_worker(worker, "import_sibling") == "json.decoder"
    script.Simulator()
    script.OPTIONS["unused_lock"] = threading.Lock()
    assert call_worker(worker, "get_counts") == (8, 1)

    script.LEVEL = (value for value in ())
    with pytest.raises(UserError, match=r"__main__\.LEVEL was changed"):
        call_worker(worker, "step")


def test_delayed_change_of_large_array_is_refused(script, worker, monkeypatch):
    monkeypatch.setattr(change_detection, "_INTERVAL_FACTOR", np.inf)
    call_worker(worker, "step")
    script.TABLE[7] = 1
    call_worker(worker, "step")
    with pytest.raises(UserError, match=r"__main__\.TABLE was modified in place"):
        call_worker(worker, "reset")
