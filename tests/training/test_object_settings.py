"""Tests how a resume compares Python objects in the settings."""

import argparse
import datetime
import functools
import json
import time
import types
from pathlib import Path

import cloudpickle
import gymnasium
import keras
import numpy as np
import pytest

import tfa_ppo
from tests.training import fakes
from tests.training.test_loop import train
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import fingerprints


@pytest.fixture(autouse=True)
def _use_fake_trainer(monkeypatch, tmp_path):
    fakes.install(monkeypatch)
    monkeypatch.chdir(tmp_path)


def run_cell(source, value, prefix=""):
    """Returns the `result` of a notebook cell in which `VALUE` stands for `value`."""
    namespace = {"__name__": "__main__", "gymnasium": gymnasium, "keras": keras, "np": np}
    namespace |= {"partial": functools.partial, "Namespace": argparse.Namespace}
    namespace |= {"datetime": datetime, "time": time, "types": types}
    exec(prefix + source.replace("VALUE", str(value)), namespace)
    return namespace["result"]


def compute_fingerprints(env):
    return fingerprints.compute_fingerprints(tfa_ppo.PPOConfig(env=env))


CELLS = {
    "partial": "result = partial(gymnasium.make, 'Pendulum-v1', g=VALUE)",
    "partial_keyword_name": "result = partial(gymnasium.make, 'Pendulum-v1', gVALUE=1)",
    "string": "result = partial(gymnasium.make, 'Pendulum-vVALUE')",
    "constant": "result = lambda: gymnasium.make('Pendulum-v1', g=VALUE)",
    "default": "result = lambda g=VALUE: g",
    "closure": "result = (lambda g: lambda: g)(VALUE)",
    "global": "g = VALUE\nresult = lambda: g",
    "helper": "def get_g():\n return VALUE\nresult = lambda: get_g()",
    "namespace": "options = Namespace(g=VALUE)\nresult = lambda: options.g",
    "array": "result = partial(dict, data=np.arange(100) * VALUE)",
    "long_list": "result = partial(dict, data=[0] * 99 + [VALUE])",
    "class_attribute": "class result(gymnasium.Env):\n g = VALUE",
    "base_method": "class Base:\n def __init__(self): self.g = VALUE\nclass result(Base): ...",
    "nested_class": "def result():\n class Env:\n  g = VALUE\n return Env()",
    "callable": "class Factory:\n def __call__(self): ...\nresult = Factory()\nresult.g = VALUE",
    "slots": "class Factory:\n __slots__ = ['g']\nresult = Factory()\nresult.g = VALUE",
    "method": "class A:\n def make(self): ...\na = A()\na.g = VALUE\nresult = a.make",
    "instance": "result = gymnasium.make('Pendulum-v1', g=VALUE)",
    "date": "result = partial(dict, start=datetime.datetime(2020, 1, VALUE))",
    "dated_file": "result = partial(dict, path=f'{datetime.date.today()}_vVALUE.csv')",
    "mapping": "result = partial(dict, options=types.MappingProxyType({'g': VALUE}))",
    "schedule": "result = keras.optimizers.schedules.CosineDecay(1.0, VALUE)",
    "regularizer": "result = keras.layers.Dense(2, bias_regularizer=keras.regularizers.L2(VALUE))",
    "model": "result = keras.Sequential([keras.layers.Dense(2), keras.layers.LeakyReLU(VALUE)])",
}


@pytest.mark.parametrize("source", CELLS.values(), ids=CELLS)
def test_fingerprint_differs_only_for_other_value(source):
    stored = compute_fingerprints(run_cell(source, 2))
    assert compute_fingerprints(run_cell(source, 2, prefix="import gymnasium\n\n")) == stored
    copied = cloudpickle.loads(cloudpickle.dumps(run_cell(source, 2)))  # As `train_seeds` does.
    assert not fingerprints.find_differences(stored, compute_fingerprints(copied))
    assert fingerprints.find_differences(stored, compute_fingerprints(run_cell(source, 3)))


@pytest.mark.parametrize(
    "source",
    [
        "options = Namespace(g=1, steps=VALUE)\nresult = lambda: options.g",
        "options = dict(g=1, steps=VALUE)\nresult = lambda: options['g']",
        "result = partial(dict, Namespace(g=1, total_steps=VALUE))",
    ],
)
def test_fingerprint_ignores_unrelated_options(source):
    assert compute_fingerprints(run_cell(source, 2)) == compute_fingerprints(run_cell(source, 3))


@pytest.mark.parametrize(
    "timestamp",
    [
        "time.time() - VALUE",
        "time.time_ns() - VALUE",
        "round(time.perf_counter(), 3) - 0.00101 * VALUE",
        "f'Pendulum-v1__{int(time.time()) - VALUE}'",
        "datetime.datetime.now() - datetime.timedelta(hours=VALUE)",
        "f'logs/{datetime.datetime.now() - datetime.timedelta(hours=VALUE):%Y%m%d-%H%M%S}'",
    ],
)
def test_fingerprint_ignores_recent_timestamp(timestamp):
    source = f"created = {timestamp}\nresult = lambda: created"
    assert compute_fingerprints(run_cell(source, 2)) == compute_fingerprints(run_cell(source, 3))


def test_fingerprint_ignores_moved_project(tmp_path, monkeypatch):
    def compute_in_project(project, file):
        (tmp_path / project).mkdir(exist_ok=True)
        monkeypatch.chdir(tmp_path / project)
        return compute_fingerprints(functools.partial(dict, data=Path.cwd() / file))

    stored = compute_in_project("old", "2020/prices.csv")
    assert not fingerprints.find_differences(stored, compute_in_project("new", "2020/prices.csv"))
    assert fingerprints.find_differences(stored, compute_in_project("new", "2020/demand.csv"))
    assert fingerprints.find_differences(stored, compute_in_project("old", "2021/prices.csv"))


def test_large_container_does_not_hide_other_argument(monkeypatch):
    monkeypatch.setattr(fingerprints, "_MAX_VALUE_COUNT", 50)
    objects = (functools.partial(dict, data=[0] * 100, g=g) for g in (2, 3))
    assert fingerprints.find_differences(*map(compute_fingerprints, objects))


def test_fingerprint_contains_no_string_value():
    assert "secret" not in json.dumps(compute_fingerprints(functools.partial(dict, key="secret")))


@pytest.mark.parametrize(
    "setting", ["env", "wrappers", "actor_network", "agent", "entropy_schedule", "env_kwargs"]
)
def test_resume_rejects_other_object_unless_allowed(setting):
    def make_settings(g):
        value = functools.partial(dict, g=g)
        return {"env": "Fake", setting: {"reward": value} if setting == "env_kwargs" else value}

    train(total_steps=20, **make_settings(10.0))
    assert not train(total_steps=40, **make_settings(10.0)).changes
    config = tfa_ppo.PPOConfig(root_dir="run", total_steps=60, **make_settings(2.0))
    with pytest.raises(UserError, match=rf"{setting} is .*\['g'\] = 2 \(the run has .* = 10\)"):
        tfa_ppo.train(config, verbose=False)
    [change] = tfa_ppo.train(config, verbose=False, allow_changes=True).changes
    assert (change["step"], change["setting"]) == (40, setting)
    assert train(total_steps=80, **make_settings(2.0)).step == 80


def test_resume_ignores_state_that_training_mutates():
    def make_factory(steps, g):
        return lambda: (steps, g)

    steps = []
    env = make_factory(steps, 10)
    train(callback=lambda record: steps.append(record["step"]), env=env, total_steps=20)
    assert train(env=env, total_steps=40).step == 40
    assert train(env=make_factory([], 10), total_steps=60).step == 60
    with pytest.raises(UserError, match="env:g = 2"):
        train(env=make_factory([], 2), total_steps=80)


def test_resume_adopts_object_of_run_without_fingerprints():
    train(env=functools.partial(dict, g=10), total_steps=20)
    record = json.loads(Path("run/run.json").read_text())
    del record["fingerprints"]
    Path("run/run.json").write_text(json.dumps(record))
    assert train(env=functools.partial(dict, g=10), total_steps=40).step == 40
    with pytest.raises(UserError, match="contradict"):
        train(env=functools.partial(dict, g=2), total_steps=60)
