import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.policies.py_tf_eager_policy import PyTFEagerPolicy
from tfa_ppo.policies.random_py_policy import RandomPyPolicy
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec, check_arrays_nest
from tfa_ppo.trajectories import time_step as ts

ROW_COUNT = 3000
STEP_SPEC = ts.time_step_spec(ArraySpec([4], np.int32))
DISCRETE_SPEC = BoundedArraySpec((), np.int64, 5, 8)
MIXED_SPEC = {
    "n": BoundedArraySpec([2], np.int32, -1, [0, 2]),
    "x": BoundedArraySpec([2], np.float32, 1, 3),
}
MASK_KWARGS = {"observation_and_action_constraint_splitter": lambda observation: (observation,) * 2}
numpy_and_tensorflow = pytest.mark.parametrize("policy_class", [RandomPyPolicy, RandomTFPolicy])


def make_time_steps(observation=(0, 0, 0, 0), rows=ROW_COUNT):
    return ts.restart(np.tile(np.int32(observation), (rows, 1)), rows)


def count_values(values):
    return dict(zip(*np.unique(values, return_counts=True), strict=True))


@numpy_and_tensorflow
def test_actions_are_uniform_within_bounds(policy_class):
    action = policy_class(STEP_SPEC, MIXED_SPEC, seed=0).action(make_time_steps()).action
    assert count_values(action["n"][:, 0]) == pytest.approx({-1: 1500, 0: 1500}, rel=0.1)
    assert count_values(action["n"][:, 1]) == pytest.approx(
        dict.fromkeys(range(-1, 3), 750), rel=0.15
    )
    quartiles = np.quantile(action["x"], [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles, [1, 1.5, 2, 2.5, 3], atol=0.06)


@numpy_and_tensorflow
def test_masked_actions_are_uniform_over_legal_actions(policy_class):
    action = (
        policy_class(STEP_SPEC, DISCRETE_SPEC, seed=0, **MASK_KWARGS)
        .action(make_time_steps([1, 0, 1, 1]))
        .action
    )
    assert count_values(action) == pytest.approx({5: 1000, 7: 1000, 8: 1000}, rel=0.1)


@numpy_and_tensorflow
def test_seed_determines_sequence_and_calls_differ(policy_class):
    policy, same_seed_policy = (
        policy_class(STEP_SPEC, DISCRETE_SPEC, seed=3),
        policy_class(STEP_SPEC, DISCRETE_SPEC, seed=3),
    )
    first = policy.action(make_time_steps()).action
    np.testing.assert_array_equal(first, same_seed_policy.action(make_time_steps()).action)
    assert not np.array_equal(first, policy.action(make_time_steps()).action)


@numpy_and_tensorflow
def test_unsupported_masks_raise(policy_class):
    with pytest.raises(NotImplementedError, match="one bounded integer action"):
        policy_class(STEP_SPEC, MIXED_SPEC, **MASK_KWARGS)
    with pytest.raises(UserError, match="4 entries"):
        policy_class(STEP_SPEC, BoundedArraySpec((), np.int32, 0, 2), **MASK_KWARGS).action(
            make_time_steps()
        )


def test_empty_mask_raises_except_on_last_step():
    policy = RandomPyPolicy(STEP_SPEC, DISCRETE_SPEC, **MASK_KWARGS)
    with pytest.raises(UserError, match="environment 1"):
        policy.action(ts.restart(np.int32([[1, 0, 0, 0], [0, 0, 0, 0]]), 2))
    assert 5 <= policy.action(ts.termination(np.zeros(4, np.int32), 0.0)).action <= 8


def test_log_probabilities_match_uniform_distribution():
    info = (
        RandomTFPolicy(STEP_SPEC, MIXED_SPEC, emit_log_probability=True)
        .action(make_time_steps(rows=2))
        .info
    )
    np.testing.assert_allclose(info.log_probability["n"], [-np.log(8)] * 2, rtol=1e-6)
    np.testing.assert_allclose(info.log_probability["x"], [-np.log(4)] * 2, rtol=1e-6)
    masked = RandomTFPolicy(STEP_SPEC, DISCRETE_SPEC, emit_log_probability=True, **MASK_KWARGS)
    info = tf.function(masked.action)(make_time_steps([1, 0, 1, 1], 1)).info
    np.testing.assert_allclose(info.log_probability, [-np.log(3)], rtol=1e-6)


def test_unbatched_time_step_gives_unbatched_action():
    for policy in (
        RandomPyPolicy(STEP_SPEC, MIXED_SPEC),
        PyTFEagerPolicy(RandomTFPolicy(STEP_SPEC, MIXED_SPEC)),
    ):
        first, second = (policy.action(ts.restart(np.zeros(4, np.int32))).action for _ in range(2))
        assert check_arrays_nest(first, MIXED_SPEC)
        assert not np.array_equal(first["x"], second["x"])
        assert policy.collect_data_spec.action == MIXED_SPEC
