"""A worker computes what its parent computes, after the parent has changed modules and registries.

The oracle is the same call in the parent. The cases share a few workers, since each start costs.
"""

import contextlib
import functools
import importlib
import math
import sqlite3
import sys
import threading

import gymnasium
import numpy as np
import pytest
from absl import flags
from gymnasium.envs.classic_control import pendulum
from gymnasium.envs.toy_text import frozen_lake

from tfa_ppo._core import importing
from tfa_ppo._multiprocessing.worker_process import Worker
from tfa_ppo.errors import UserError

CONFIG_SOURCE = """
import dataclasses, enum, os, sqlite3, tempfile, threading
import numpy as np

class Mode(enum.Enum):
    EASY = 1
    HARD = 2

@dataclasses.dataclass(frozen=True)
class Physics:
    gravity: float = 9.8

class Options:
    def __init__(self):
        self.lock, self.speed = threading.Lock(), 1

REWARD, MODE, PHYSICS, OPTIONS, REMOVED = 1.0, Mode.EASY, Physics(), Options(), 0
EASY, HARD = {"size": 1}, {"size": 9}
CURRENT = EASY
TABLE, LEVELS, PLUGINS = np.zeros(3), [1], []
PARAMETERS = {"first": 1, "nested": {"depth": 1}, "removed": 0}
FAST, SLOW = object(), object()
SPEEDS = [SLOW]
LOG_NAME, GENERATOR = f"log-{os.getpid()}", np.random.default_rng()
_connection, _is_connected, _is_started, _is_loaded, _rows = None, False, False, False, []
LEVEL = None
_is_open, position, SCRATCH_DIRECTORY = False, 0, tempfile.mkdtemp()
os.rmdir(SCRATCH_DIRECTORY)

def get_reward():
    return REWARD

def get_bonus(bonus=1):
    return bonus

def query():
    global _connection, _is_connected
    if not _is_connected:
        _connection, _is_connected = sqlite3.connect(":memory:"), True
    return _connection.execute("select 7").fetchone()[0]

def start_engine():
    global _is_started
    if not _is_started:
        os.environ["ENGINE_PID"] = str(os.getpid())
        _is_started = True
    return os.environ["ENGINE_PID"] == str(os.getpid())

def get_level():
    global LEVEL
    if LEVEL is None:
        LEVEL = int("1")
    return LEVEL

def load_rows():
    global _is_loaded
    if not _is_loaded:
        _rows.append(1)
        _is_loaded = True
    return _rows

class Simulator:
    mass = 1

    def reset(self):
        global _is_open
        if _is_open:
            raise RuntimeError("one instance for each process")
        _is_open = True

    def step(self):
        global position
        position += get_level()
        return query(), start_engine(), load_rows()

    def get_cost(self):
        return 1
"""
SOURCES = {
    "state_config": CONFIG_SOURCE,
    "state_plugin": "import state_config\nstate_config.PLUGINS.append('plugin')",
    "state_unimported": "from state_config import REWARD\nDOUBLED = 2 * REWARD",
    "state_flags": "from absl import flags\nWIND = flags.DEFINE_float('state_wind', 0, 'Wind.')",
    "state_gin": "import gin\n@gin.configurable\ndef get(value=0):\n    return value",
    "state_edited": "def get():\n    return 'imported'",
    "state_refused": "DATABASE = None",
    "state_probe": """
import importlib

class Probe:
    def evaluate(self, expression):
        import gymnasium, math, state_config
        names = {"c": state_config, "load": importlib.import_module}
        return eval(expression, names | {"gymnasium": gymnasium, "math": math})

    def evaluate_in_worker(self, expression):
        from tfa_ppo._multiprocessing.worker_process import Worker
        worker = Worker(Probe, "a nested worker")
        try:
            worker.receive()
            worker.send("evaluate", expression)
            return worker.receive()
        finally:
            worker.close()

    def evaluate_in_child(self, expression):
        import concurrent.futures, multiprocessing
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            return pool.submit(self.evaluate, expression).result()

    def close(self):
        pass
""",
}
EXPECTED = {
    "c.REWARD": 5.0,
    "c.MODE is c.Mode.HARD": True,
    "c.PHYSICS.gravity": 1.6,
    "c.OPTIONS.speed": 3,
    "hasattr(c, 'REMOVED')": False,
    "c.CURRENT is c.HARD, c.EASY": (True, {"size": 1}),
    "c.TABLE.tolist(), c.LEVELS": ([0, 4, 0], [1, 2]),
    "list(c.PARAMETERS.items())": [("nested", {"depth": 2}), ("first", 3)],
    "c.SPEEDS[0] is c.FAST": True,
    "c.get_reward()": 10.0,
    "c.get_level()": 4,
    "c.get_bonus()": 6,
    "c.Simulator.mass, c.Simulator().get_cost()": (2, 8),
    "c.Simulator().step()": (7, True, [1]),
    "load('state_plugin') and c.PLUGINS": ["plugin"],
    "load('state_unimported').DOUBLED": 10.0,
    "load('state_flags').WIND.value": 2.5,
    "load('state_edited').get()": "imported",
    "load('gymnasium.envs.classic_control.pendulum').DEFAULT_Y": 0.25,
    "gymnasium.make('FrozenLake-v1').observation_space.n": 2,
    "gymnasium.make('StateCartPole-v0').spec.max_episode_steps": 7,
    "gymnasium.make('Acrobot-v1').spec.max_episode_steps": 11,
    "c.np.bool8": np.bool_,
    "math.erfc(0)": "patched",
    "load('os').environ['STATE_LEVEL']": "4",
}


@pytest.fixture(scope="module")
def patch():
    with pytest.MonkeyPatch.context() as patch:
        yield patch


@pytest.fixture(scope="module")
def directory(patch, tmp_path_factory):
    directory = tmp_path_factory.mktemp("modules")
    for name, source in SOURCES.items():
        (directory / f"{name}.py").write_text(source)
    patch.syspath_prepend(directory)
    yield directory
    for name in SOURCES:
        sys.modules.pop(name, None)


@pytest.fixture(scope="module")
def config(directory, patch):
    config = importlib.import_module("state_config")
    for name in ("state_plugin", "state_flags", "state_edited"):
        importlib.import_module(name)
    (directory / "state_edited.py").write_text("def get():\n    return 'edited later'")
    config.REWARD, config.MODE, config.PHYSICS = 5.0, config.Mode.HARD, config.Physics(1.6)
    config.OPTIONS.speed, config.CURRENT, config.TABLE[1] = 3, config.HARD, 4
    del config.REMOVED, config.PARAMETERS["first"], config.PARAMETERS["removed"]
    config.PARAMETERS["first"], config.PARAMETERS["nested"]["depth"] = 3, 2
    config.LEVELS.append(2)
    config.LEVEL = 4
    config.SPEEDS[0] = config.FAST
    original = config.get_reward
    config.get_reward = functools.wraps(original)(lambda: 2 * original())
    config.get_bonus.__defaults__ = (6,)
    config.Simulator.mass, config.Simulator.get_cost = 2, lambda self: 8
    patch.setenv("ENGINE_PID", "")
    config.Simulator().reset()
    config.Simulator().step()
    patch.setenv("STATE_LEVEL", "4")
    patch.setattr(math, "erfc", lambda x: "patched")
    patch.setattr(np, "bool8", np.bool_, raising=False)
    patch.setattr(pendulum, "DEFAULT_Y", 0.25)
    patch.setitem(frozen_lake.MAPS, "4x4", ["SG"])
    patch.setattr(gymnasium.spec("Acrobot-v1"), "max_episode_steps", 11)
    entry_point = gymnasium.spec("CartPole-v1").entry_point
    gymnasium.register("StateCartPole-v0", entry_point, max_episode_steps=7)
    was_parsed = flags.FLAGS.is_parsed()
    flags.FLAGS(["program", "--state_wind=2.5"])
    yield config
    config._connection.close()
    del gymnasium.registry["StateCartPole-v0"], flags.FLAGS.state_wind
    if not was_parsed:
        flags.FLAGS.unparse_flags()


def call(worker, *arguments):
    worker.send(*arguments)
    return worker.receive()


@contextlib.contextmanager
def start_probe():
    with contextlib.closing(
        Worker(importlib.import_module("state_probe").Probe, "probe")
    ) as worker:
        worker.receive()
        yield worker


@pytest.fixture(scope="module")
def worker(config):
    with start_probe() as worker:
        yield worker


@pytest.mark.parametrize(("expression", "expected"), EXPECTED.items(), ids=list(EXPECTED))
def test_worker_inherits_state(worker, expression, expected):
    assert call(worker, "evaluate", expression) == expected
    assert sys.modules["state_probe"].Probe().evaluate(expression) == expected


def test_worker_keeps_values_specific_to_its_process(worker, config):
    assert call(worker, "evaluate", "c.LOG_NAME == f\"log-{load('os').getpid()}\"")
    assert call(worker, "evaluate", "c.GENERATOR.random()") != config.GENERATOR.random()
    assert call(worker, "evaluate", "c.SCRATCH_DIRECTORY") != config.SCRATCH_DIRECTORY
    assert call(worker, "evaluate", "c.Simulator().reset()") is None
    assert not call(worker, "evaluate", "'tensorflow' in load('sys').modules")


def test_worker_follows_changes_after_its_start(worker, config, monkeypatch):
    expression = "c.Simulator.mass, c.HARD, c.TABLE[2], c.LEVELS, c.REWARD, c.Simulator.local"
    call(worker, "evaluate", "setattr(c.Simulator, 'local', 'kept')")
    with monkeypatch.context() as patch:
        patch.setattr(config.Simulator, "mass", 20)
        patch.setitem(config.HARD, "size", 10)
        patch.setattr(config, "LEVELS", [3])
        patch.setattr(config, "REWARD", -1.0)
        config.TABLE[2] = 1
        assert call(worker, "evaluate", expression) == (20, {"size": 10}, 1, [3], -1, "kept")
        config.LEVELS.append(4)
        patch.setenv("STATE_LEVEL", "5")
        changed = call(worker, "evaluate", "c.LEVELS, load('os').environ['STATE_LEVEL']")
        assert changed == ([3, 4], "5")
    config.TABLE[2] = 0
    assert call(worker, "evaluate", expression) == (2, {"size": 9}, 0, [1, 2], 5, "kept")


def test_worker_ignores_state_of_environment_in_parent(worker, config, monkeypatch):
    position = call(worker, "evaluate", "c.position")
    config.Simulator().step()
    assert call(worker, "evaluate", "c.position") == position
    call(worker, "evaluate", "setattr(c.OPTIONS, 'speed', 'set by worker')")
    monkeypatch.setattr(config.OPTIONS, "speed", "set by parent")
    assert call(worker, "evaluate", "c.OPTIONS.speed") == "set by worker"
    call(worker, "evaluate", "setattr(c.OPTIONS, 'speed', 3)")


def test_nested_worker_inherits_modules_that_its_parent_did_not_import(config):
    expression = "c.get_reward(), gymnasium.spec('StateCartPole-v0').max_episode_steps"
    with start_probe() as worker:
        assert call(worker, "evaluate_in_worker", expression) == (10.0, 7)


def test_child_process_of_environment_inherits_state(worker):
    assert call(worker, "evaluate_in_child", "c.get_reward()") == 10.0


def test_worker_rejects_unpicklable_value_by_name(directory):
    module = importlib.import_module("state_refused")
    with contextlib.closing(sqlite3.connect(":memory:")) as module.DATABASE:
        worker = Worker(functools.partial(importlib.import_module, "state_refused"), "probe")
        with contextlib.closing(worker), pytest.raises(UserError, match=r"refused\.DATABASE"):
            worker.receive()


def test_worker_inherits_gin_bindings(config):
    gin = pytest.importorskip("gin")
    importlib.import_module("state_gin")

    @gin.configurable("state_local")  # Pickled by value, as the main script's are.
    def get_local(value=0):
        return value

    gin.constant("state.SIZE", 3)
    gin.parse_config(
        """
        state_macro = 4
        state_local.value = 5
        literals/state_gin.get.value = [%state.SIZE, %state_macro, @state_local()]
        """
    )
    gin.bind_parameter("state_gin.get.value", np.arange(2))
    gin.bind_parameter("refused/state_gin.get.value", threading.Lock())
    scoped = "load('state_gin') and load('gin').get_configurable('{}/state_gin.get')()"
    try:
        with start_probe() as worker:
            assert call(worker, "evaluate", "load('state_gin').get().tolist()") == [0, 1]
            assert call(worker, "evaluate", scoped.format("literals")) == [3, 4, 5]
            assert call(worker, lambda _: get_local()) == 5
            gin.bind_parameter("state_local.value", 6)
            assert call(worker, lambda _: get_local()) == 6
            with pytest.raises(UserError, match=r"gin binding state_gin\.get\.value"):
                call(worker, "evaluate", scoped.format("refused"))
    finally:
        gin.clear_config(clear_constants=False)


def test_file_reference_finds_module_that_script_configured(worker, config, directory):
    reference = f"{directory / 'state_config.py'}:REWARD"
    assert importing.load_object(reference) == 5.0
    assert call(worker, lambda _: importing.load_object(reference)) == 5.0
