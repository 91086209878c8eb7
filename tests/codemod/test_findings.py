"""Tests the findings of `tfa-ppo migrate`."""

import importlib
import json
import pathlib

import keras
import pytest
import tensorflow as tf

import tfa_ppo
from tfa_ppo._tf_agents_compat import out_of_scope
from tfa_ppo.utils import common


@pytest.fixture
def get_findings(migrate):
    def run(source, name="a.py"):
        pathlib.Path(name).write_text(source)
        result = migrate(name)
        assert result.err == ""
        return result.status, [line for line in result.out.splitlines() if line.startswith(name)]

    return run


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\nfrom tf_agents.utils import comon", "utils.comon does not exist. Did you mean common?"),
        ("from tf_agents.utils import (common,\n absent)", "utils.absent does not exist"),
        ("from tf_agents.utils import common as c\nc.absent.x()", "common.absent does not exist"),
        ("import tf_agents as t\nt.trajectories.StepType.END", "StepType.END does not exist"),
        ("import tf_agents; u = tf_agents.utils\nu.absent", "utils.absent does not exist"),
        ("\nfrom tf_agents.bandits.agents import a\na.B()", "bandits is out of scope"),
        ("import tf_agents\ntf_agents.agents.Td3Agent()", "Td3Agent is out of scope"),
        ("\nfrom tf_agents.environments import trajectory, utils", "trajectories.trajectory"),
        ("\nimport tf_agents.experimental.train.actor", "Import tfa_ppo.train.actor instead"),
        ("\nfrom tf_agents.specs import array_spec_test", "none of its tests"),
        ("import importlib\nimportlib.import_module('tf_agents.absent')", "absent does not exist"),
        ("from tf_agents import specs\nspecs.ArraySpec((), dtyp=1)", "dtyp. Did you mean dtype?"),
        ("\nimport tf_agents.specs.ArraySpec", "is not a module of its own"),
        ("\nfrom tfa_ppo import absent", "absent does not exist"),
    ],
)
def test_missing_name_is_reported_once_with_line_number(get_findings, source, expected):
    status, (line,) = get_findings(source)
    assert status == 1
    assert line.startswith("a.py:2: missing: ") and expected in line


def test_unused_import_gets_deletion_hint(get_findings):
    _, lines = get_findings("from tf_agents.utils import idle, needed\nneeded.f()")
    assert ["deleting the import" in line for line in lines] == [True, False]


def test_names_are_resolved_in_installed_package(get_findings, monkeypatch):
    monkeypatch.setattr(common, "added_later", 1, raising=False)
    assert get_findings("from tf_agents.utils.common import added_later") == (0, [])


def test_variable_that_shadows_module_is_not_checked(get_findings):
    source = """
from tf_agents.trajectories import time_step, trajectory
def f(time_step: time_step.TimeStep): return time_step.reward
g = lambda rows: [trajectory.action for trajectory in rows]
def h():
    with open("a") as time_step: return time_step.read()
a = b; b = a; a.c
"""
    assert get_findings(source) == (0, [])


def test_notebooks_and_gin_files_are_checked(get_findings):
    sources = ["!pip install -q tf-agents[reverb]\nfrom tf_agents import specs", "\nspecs.absent"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    status, lines = get_findings(json.dumps({"cells": cells}), "a.ipynb")
    assert status == 1
    assert [line.split(": ")[:2] for line in lines] == [
        ["a.ipynb:cell 1:1", "warning"],
        ["a.ipynb:cell 2:2", "missing"],
    ]
    status, lines = get_findings(
        "import tf_agents.bandits\nf.x = [1,\n @tf_agents.specs.Absent()]\n"
        "tf_agents.specs.array_spec.ArraySpec.size = 1",
        "a.gin",
    )
    assert [line.split(": ")[0] for line in lines] == ["a.gin:1", "a.gin:3", "a.gin:4"]


SPEC = "from tf_agents.specs import ArraySpec"
ON_KERAS_3 = pytest.mark.skipif(tf.keras.Model is not keras.Model, reason="tf.keras is Keras 2")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\ntf.keras.optimizers.legacy.Adam()", "fails on Keras 3"),
        ("from tensorflow.keras.optimizers import Adam\nAdam(lr=1)", "learning_rate="),
        ("o = tf.keras.optimizers.Adam()\no.minimize(f)", "apply_gradients"),
        pytest.param("\ntf.keras.layers.experimental.X", "installed Keras", marks=ON_KERAS_3),
        ("\ntf.compat.v1.Session()", "sessions are out of scope"),
        ("\ntf.train.AdamOptimizer()", "Use tensorflow.compat.v1.train.AdamOptimizer"),
        ("\ntf.optimizers.Adam(lr=1)", "learning_rate="),
        ("\ntf.keras.layers.Dense(1, name='%s/dense' % a)", "without a slash"),
        ("\ntf.optimizers.schedules.CosineDecay(1, 9, name=None)", "rejects this name"),
        ("\nfrom tensorflow_addons.optimizers import Yogi", "Addons ended"),
        ("import numpy as np; np.float32\nnp.object", "numpy.object is not in the installed"),
        ("\nimport gin.tf.external_configurables", "needs tf.estimator"),
        ("\ntf.contrib", "not in the installed TensorFlow"),
        ("\nname = 'HalfCheetah-v2'", "Use HalfCheetah-v5"),
        ("\nname = 'Pendulum-v0'", "Use Pendulum-v1"),
        ("\nos.system('pip install dm-reverb')", "installs dm-reverb"),
        ("\nload('tf_agents.agents.PPOAgent')", "is in a string"),
        (f"{SPEC}; spec = ArraySpec()\nspec._rate = 1", "this does nothing"),
        (f"{SPEC}; spec = ArraySpec()\nspec.rate, spec.shape", "ArraySpec.rate does not exist"),
    ],
)
def test_dependency_incompatibility_is_warning(get_findings, source, expected):
    status, lines = get_findings(f"import tensorflow as tf; {source}")
    assert status == 0
    assert lines and all(line.startswith("a.py:2: warning: ") for line in lines)
    assert expected in lines[0]


def test_missing_base_class_member_is_reported(get_findings):
    source = f"{SPEC}\nclass A(ArraySpec):\n def f(self):\n  self.own = self.f, self.shape\n"
    _, (line,) = get_findings(f"{source}  return self.own, self._absent")
    assert line.startswith("a.py:5: warning: ArraySpec._absent does not exist")


def test_valid_code_has_no_findings(get_findings):
    source = """
import tensorflow as tf
from tensorflow.keras import layers
tf.compat.v1.train.AdamOptimizer(), tf.keras.optimizers.Adam(learning_rate=1), layers.Dense(1)
ids = "CartPole-v0", "CartPole-v1", "Mine-v0", "CartPole-v7"
"""
    assert get_findings(source) == (0, [])


def test_existing_private_members_are_not_reported(get_findings):
    source = "from tf_agents.agents import PPOAgent\nclass A(PPOAgent):\n def f(self): "
    assert get_findings(f"{source}self._action_spec, self._discount_factor") == (0, [])


def test_requirements_entry_is_reported(get_findings):
    _, (line,) = get_findings("numpy  # tf-agents\ntf-agents==0.19\n", "requirements.txt")
    assert line.startswith("requirements.txt:2: warning: this installs tf-agents")


@pytest.mark.parametrize(
    "statement",
    [
        "import tfa_ppo.bandits",
        "from tfa_ppo import bandits",
        "from tfa_ppo.bandits.agents import lin_ucb_agent",
        "from tfa_ppo.agents.td3 import td3_agent",
        "from tfa_ppo.agents import Td3Agent",
        "from tfa_ppo.policies import py_tf_policy",
    ],
)
def test_out_of_scope_import_raises_with_reason(statement):
    with pytest.raises(ImportError, match="is out of scope for tfa_ppo: "):
        exec(statement, {})


def test_out_of_scope_attribute_raises_with_reason():
    assert not hasattr(tfa_ppo, "bandits")
    with pytest.raises(AttributeError, match="out of scope"):
        tfa_ppo.bandits  # noqa: B018
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module("tfa_ppo.absent")


def test_existing_modules_are_not_out_of_scope():
    root = pathlib.Path(tfa_ppo.__file__).parent
    for file in root.rglob("*.py"):
        name = ".".join(file.relative_to(root.parent).with_suffix("").parts)
        assert out_of_scope.get_absence_reason(name) is None
