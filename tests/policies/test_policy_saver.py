"""Tests `PolicySaver`, and the NumPy wrappers of in-memory and saved policies."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp

from tfa_ppo.errors import UserError
from tfa_ppo.policies import GreedyPolicy, PolicySaver, PyTFEagerPolicy, TFPolicy, policy_loader
from tfa_ppo.policies.py_tf_eager_policy import SavedModelPyTFEagerPolicy
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.policy_step import PolicyStep

STEP_SPEC = ts.time_step_spec({"x": ArraySpec([1], np.float32)})
ACTION_SPEC = BoundedArraySpec([1], np.float32, -100, 100)


class LinearPolicy(TFPolicy):
    """The mean action is `gain * x`, plus the steps taken so far if the policy has memory."""

    def __init__(self, gain=2.0, memory=False):
        super().__init__(STEP_SPEC, ACTION_SPEC, ArraySpec([1], np.float32) if memory else ())
        self.layer = keras.layers.Dense(1, use_bias=False)
        self.layer.build((None, 1))
        self.set_gain(gain)
        self.memory = memory

    def set_gain(self, gain):
        self.layer.kernel.assign([[gain]])

    def _distribution(self, time_step, state):
        mean = self.layer(time_step.observation["x"]) + (state if self.memory else 0)
        return PolicyStep(tfp.distributions.Normal(mean, 1.0), state + 1 if self.memory else ())


def make_time_step(x=3.0):
    return ts.transition({"x": np.float32([x])}, 0.0)


def make_batch(rows=1):
    return ts.restart({"x": tf.fill([rows, 1], 3.0)}, rows)


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """A model with gain 2 at step 7, and a checkpoint with gain 5 at step 8."""
    directory, policy = tmp_path_factory.mktemp("saved"), LinearPolicy()
    train_step, score = tf.Variable(7, dtype=tf.int64), tf.Variable(0.5)
    saver = PolicySaver(GreedyPolicy(policy), train_step=train_step, metadata={"score": score})
    saver.register_function("double", lambda x: 2 * x, tf.TensorSpec([]))
    saver.save(directory / "model")
    policy.set_gain(5.0), train_step.assign(8), score.assign(0.25)
    saver.save_checkpoint(directory / "checkpoint_0008")
    return directory


def test_loaded_model_has_functions_and_flat_signatures(export_directory):
    model = tf.saved_model.load(export_directory / "model")
    assert model.action(make_batch(2)).action.numpy().tolist() == [[6], [6]]
    assert model.action(make_batch(), ()).action == 6
    assert model.get_initial_state(4) == ()
    assert (model.get_train_step(), model.get_metadata()) == (7, {"score": 0.5})
    assert model.double(tf.constant([4.0])) == 8
    assert set(model.signatures) == {
        "action",
        "get_initial_state",
        "get_train_step",
        "get_metadata",
    }
    names = ("arg_0_step_type", "arg_0_reward", "arg_0_discount", "arg_0_observation_x")
    inputs = dict(zip(names, tf.nest.flatten(make_batch()), strict=True))
    assert model.signatures["action"](**inputs) == {"action": 6}


def test_checkpoint_updates_weights_step_and_metadata(export_directory):
    policy = policy_loader.load(export_directory / "model")
    assert policy.action_spec == ACTION_SPEC
    assert (policy.action(make_time_step()).action, policy.get_train_step()) == (6, 7)
    policy.update_from_checkpoint(export_directory / "checkpoint_0008" / "variables" / "variables")
    assert (policy.action(make_time_step()).action, policy.get_train_step()) == (15, 8)
    assert policy.get_metadata()["score"] == 0.25
    assert policy.get_train_step_from_last_restored_checkpoint_path() == 8
    assert policy.double(tf.constant([1.0])) == 2


def test_materialize_combines_model_and_checkpoint(export_directory, tmp_path):
    policy_loader.materialize_saved_model(
        export_directory / "model", export_directory / "checkpoint_0008", tmp_path / "m"
    )
    assert policy_loader.load(tmp_path / "m").action(make_time_step()).action == 15


def test_incompatible_checkpoint_raises_and_changes_nothing(export_directory, tmp_path):
    no_metadata = PolicySaver(LinearPolicy(9.0), train_step=tf.Variable(1, dtype=tf.int64))
    no_metadata.save_checkpoint(tmp_path)
    policy = SavedModelPyTFEagerPolicy(export_directory / "model", STEP_SPEC, ACTION_SPEC)
    for path, message in ((tmp_path, "does not fit"), (tmp_path / "none", "no checkpoint")):
        with pytest.raises(UserError, match=message):
            policy.update_from_checkpoint(path)
    assert (policy.action(make_time_step()).action, policy.get_train_step()) == (6, 7)


def test_recurrent_model_requires_policy_state(tmp_path):
    PolicySaver(GreedyPolicy(LinearPolicy(memory=True))).save(tmp_path)
    policy = policy_loader.load(tmp_path)
    state = policy.get_initial_state()
    for expected in (6, 7, 8):
        action, state, _ = policy.action(make_time_step(), state)
        assert action == expected
    with pytest.raises(UserError, match="policy_state is missing"):
        policy.action(make_time_step())
    assert policy.get_train_step() == -1


@pytest.mark.parametrize("seed", [None, 4])
def test_loaded_copies_sample_equal_actions_only_with_seed(tmp_path, seed):
    tf.random.set_seed(None)  # A global seed, which other tests set, would fix both copies.
    PolicySaver(LinearPolicy(), seed=seed).save(tmp_path)
    first_model, second_model = (tf.saved_model.load(tmp_path) for _ in range(2))
    first = first_model.action(make_batch(1000)).action.numpy()
    assert (first.mean(), first.std()) == pytest.approx((6, 1), abs=0.2)
    assert np.array_equal(first, second_model.action(make_batch(1000)).action) == (seed is not None)
    assert not np.array_equal(first, first_model.action(make_batch(1000)).action)
    assert first_model.distribution(make_batch()).action.mean() == 6


def test_signature_uses_input_fn_and_fixed_batch_size(tmp_path):
    def parse_input(text):
        return ts.restart({"x": tf.strings.to_number(text)[:, None]}, 2), ()

    inputs = (parse_input, tf.TensorSpec([], tf.string, "text"))
    PolicySaver(GreedyPolicy(LinearPolicy()), 2, False, input_fn_and_spec=inputs).save(tmp_path)
    model = tf.saved_model.load(tmp_path)
    served = model.signatures["action"](text=tf.constant(["1", "2"]))
    assert served["action"].numpy().tolist() == [[2], [4]]
    assert model.get_initial_state() == ()


def test_captured_tables_and_variables_are_saved(tmp_path):
    captured_variable = tf.Variable(10.0)

    class Lookup(TFPolicy):
        def __init__(self):
            super().__init__(STEP_SPEC, ACTION_SPEC)
            self.layer = keras.layers.IntegerLookup(vocabulary=[9, 3])

        def _action(self, time_step, state, seed=None):
            index = self.layer(tf.cast(time_step.observation["x"], tf.int64))
            return PolicyStep(tf.cast(index, tf.float32) + captured_variable)

    saver, offset = PolicySaver(Lookup()), tf.Variable(4.0)
    add = tf.function(lambda x: x + offset)
    add.get_concrete_function(tf.TensorSpec([]))
    saver.register_concrete_function("add", add)
    saver.save(tmp_path)
    policy = policy_loader.load(tmp_path)
    assert policy.action(make_time_step()).action == 12
    assert policy.add(tf.constant(1.0)) == 5
    with pytest.raises(tf.errors.InvalidArgumentError, match="could not be saved"):
        policy.distribution(make_batch())


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"policy": tf.Module()}, TypeError),
        ({"batch_size": 0}, ValueError),
        ({"train_step": 3}, ValueError),
        ({"metadata": {"a": 1.0}}, TypeError),
        ({"use_nest_path_signatures": False}, ValueError),
    ],
)
def test_invalid_arguments_raise(options, error):
    with pytest.raises(error):
        PolicySaver(**{"policy": LinearPolicy(), **options})


@pytest.mark.parametrize("use_tf_function", [False, True])
def test_py_tf_eager_policy_uses_current_weights(use_tf_function):
    linear = LinearPolicy(memory=True)
    greedy = GreedyPolicy(linear)
    policy = PyTFEagerPolicy(greedy, use_tf_function)
    action, state, _ = policy.action(make_time_step(), policy.get_initial_state())
    assert (action.tolist(), state.tolist()) == ([6], [[1]])
    linear.set_gain(-1.0)
    assert policy.action(make_time_step(), state).action == -2
    assert policy.tf_policy is greedy


def test_new_process_loads_policies_without_importing_distributions(export_directory, tmp_path):
    members = {"__module__": "tf_agents.policies.greedy_policy"}
    base = tfp.distributions.Deterministic
    upstream_distribution = type(base)("DeterministicWithLogProb", (base,), members)

    class UpstreamStylePolicy(LinearPolicy):
        def _distribution(self, time_step, state):
            return PolicyStep(upstream_distribution(self.layer(time_step.observation["x"])))

    PolicySaver(UpstreamStylePolicy()).save(tmp_path)
    program = """
import sys
import tensorflow as tf
from tfa_ppo.environments import tf_py_environment
from tfa_ppo.trajectories import restart
step = restart({"x": tf.constant([[3.0]])}, 1)
model = tf.saved_model.load(sys.argv[1])
assert model.action(step).action == 6
from tfa_ppo.policies import policy_loader
assert policy_loader.load(sys.argv[2]).action(step).action == 6
"""
    command = [sys.executable, "-c", program, str(export_directory / "model"), str(tmp_path)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-2000:]


def test_load_raises_for_directory_without_model(tmp_path):
    with pytest.raises(UserError, match="holds no SavedModel"):
        policy_loader.load(tmp_path)
