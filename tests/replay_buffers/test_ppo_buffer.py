import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfa_ppo import PPOBuffer
from tfa_ppo.errors import UserError


def compute_reference_gae(reward, mask, value, bootstrap, last_value, gamma, gae_lambda):
    """Returns one environment's GAE by its definition, a discounted sum of TD errors."""
    next_values = np.where(mask, np.append(value[1:], last_value), bootstrap)
    delta = reward + gamma * next_values - value
    advantages = np.zeros(len(reward))
    for start in range(len(reward)):
        for t in range(start, len(reward)):
            advantages[start] += (gamma * gae_lambda) ** (t - start) * delta[t]
            if not mask[t]:
                break
    return advantages


def create_scalar_buffer(size=8, **options):
    return PPOBuffer(obs_shape=(), action_shape=(), size=size, **options)


def create_filled_buffer(rewards, masks, values, **options):
    buffer = create_scalar_buffer(**options)
    for index, row in enumerate(zip(rewards, masks, values, strict=True)):
        buffer.insert(index, 0, *row, 0.0)
    return buffer


def test_get_and_buf_properties_return_inserted_values():
    buffer = PPOBuffer(obs_shape=(12,), action_shape=(4,), size=1000, device="cpu")
    obs = np.zeros(12)
    for step in range(3):
        obs[:] = step  # The caller reuses its array.
        buffer.insert(obs, tf.fill([4], -step), step + 0.5, 1, np.array([2.0 * step]), -1.0 - step)
    buffer.compute_returns_and_advantage(last_value=0.0)
    batch = buffer.get()
    assert len(buffer) == 3
    assert (batch["obs"].shape, batch["action"].shape) == ((3, 12), (3, 4))
    np.testing.assert_array_equal(batch["obs"][:, 0], [0, 1, 2])
    np.testing.assert_array_equal(batch["action"][:, 0], [0, -1, -2])
    np.testing.assert_array_equal(batch["reward"], [0.5, 1.5, 2.5])
    np.testing.assert_array_equal(batch["value"], [0, 2, 4])
    np.testing.assert_array_equal(batch["action_log_prob"], [-1, -2, -3])
    np.testing.assert_allclose(batch["return"], batch["adv"] + batch["value"])
    assert len(batch) == 8
    for name, tensor in batch.items():
        np.testing.assert_array_equal(getattr(buffer, f"{name}_buf"), tensor)


def test_gae_bootstraps_from_last_value():
    buffer = create_filled_buffer([0, 0], [1, 1], [0, 0])
    buffer.compute_returns_and_advantage(10.0, gamma=0.5, gae_lambda=1.0)
    np.testing.assert_allclose(buffer.adv_buf, [2.5, 5])


@pytest.mark.parametrize(("bootstrap", "expected"), [(10.0, 8.0), (None, -1.0)])
def test_gae_bootstraps_on_truncation_but_not_on_termination(bootstrap, expected):
    buffer = create_scalar_buffer()
    buffer.insert(0, 0, 1.0, 0, 2.0, 0.0, bootstrap_value=bootstrap)
    buffer.insert(0, 0, 50.0, 1, 100.0, 0.0)
    buffer.compute_returns_and_advantage(7.0, gamma=0.9)
    assert float(buffer.adv_buf[0]) == pytest.approx(expected)
    assert buffer.reward_buf[0] == 1


@given(
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 3)), min_size=1, max_size=3),
    st.floats(0, 1),
    st.floats(0, 1),
    st.integers(0, 2**16),
)
def test_gae_never_crosses_environments_or_workers(layouts, gamma, gae_lambda, seed):
    rng = np.random.default_rng(seed)
    main, expected = None, []
    for step_count, env_count in layouts:
        reward, value, bootstrap = rng.normal(size=(3, step_count, env_count))
        mask, last = rng.random((step_count, env_count)) < 0.7, rng.normal(size=env_count)
        buffer = create_scalar_buffer(100, num_envs=env_count)
        for t in range(step_count):
            zeros = np.zeros(env_count)
            buffer.insert(
                zeros, zeros, reward[t], mask[t], value[t], zeros, bootstrap_value=bootstrap[t]
            )
        columns = zip(reward.T, mask.T, value.T, bootstrap.T, last, strict=True)
        expected.append(
            np.transpose([compute_reference_gae(*c, gamma, gae_lambda) for c in columns]).ravel()
        )
        if main is None:
            main, main_last = buffer, last
        else:
            main.merge(pickle.loads(pickle.dumps(buffer.rollout(last))))
    main.compute_returns_and_advantage(main_last, gamma, gae_lambda)
    np.testing.assert_allclose(main.adv_buf, np.concatenate(expected), atol=1e-4)


def test_merge_keeps_its_last_value_and_does_not_split_inserted_rows():
    main, worker = create_filled_buffer([1], [1], [0]), create_filled_buffer([0], [1], [0])
    with pytest.raises(UserError, match="pass last_value"):
        main.merge(worker)
    worker.compute_returns_and_advantage(100.0)
    main.merge(worker)
    worker.clear()
    main.insert(0, 0, 4.0, 1, 0.0, 0.0)
    main.compute_returns_and_advantage(8.0, gamma=0.5, gae_lambda=1.0)
    np.testing.assert_allclose(main.adv_buf, [5, 50, 8])


def test_merge_rejects_other_shapes_and_too_many_rows():
    main = create_scalar_buffer(2)
    wide = PPOBuffer((2,), (), 4)
    wide.insert([0, 0], 0, 0, 0, 0, 0)
    with pytest.raises(UserError, match=r"obs is \(\(2,\)"):
        main.merge(wide)
    with pytest.raises(UserError, match="full"):
        main.merge(create_filled_buffer([0] * 3, [0] * 3, [0] * 3))
    assert len(main) == 0


def test_full_empty_and_uncomputed_buffers_raise():
    buffer = create_filled_buffer([1, 2], [1, 1], [0, 0], size=2)
    with pytest.raises(UserError, match="full"):
        buffer.insert(0, 0, 0, 1, 0, 0)
    with pytest.raises(UserError, match="compute_returns_and_advantage"):
        buffer.get()
    buffer.compute_returns_and_advantage(0.0)
    previous_batch = buffer.get()
    buffer.clear()
    for call in (buffer.get, lambda: buffer.compute_returns_and_advantage(0.0)):
        with pytest.raises(UserError, match="empty"):
            call()
    buffer.insert(9, 9, 9, 1, 9, 9)
    np.testing.assert_array_equal(previous_batch["reward"], [1, 2])


def test_insert_invalidates_advantages():
    buffer = create_filled_buffer([1], [1], [0])
    buffer.compute_returns_and_advantage(0.0)
    buffer.insert(0, 0, 0, 1, 0, 0)
    with pytest.raises(UserError, match="compute_returns_and_advantage"):
        buffer.get()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": [0, 0, 0]}, r"obs has shape \(3,\); the buffer needs \(2,\)"),
        ({"reward": np.nan}, "reward"),
        ({"value": None}, "value"),
        ({"mask": 0.5}, "mask is 0.5"),
        ({"action": 0.5}, "int32"),
        ({"legal_mask": None}, "legal_mask"),
    ],
)
def test_invalid_insert_raises_and_leaves_buffer_unchanged(change, message):
    buffer = PPOBuffer((2,), (), 4, action_dtype=np.int32, legal_mask_shape=(3,))
    row = {"obs": [0, 0], "action": 2, "reward": 0, "mask": 0, "value": 0, "action_log_prob": 0}
    row["legal_mask"] = [1, 0, 1]
    with pytest.raises(UserError, match=message):
        buffer.insert(**row | change)
    buffer.insert(**row)
    buffer.compute_returns_and_advantage()
    assert buffer.get()["legal_mask"].numpy().tolist() == [[True, False, True]]
    assert buffer.action_buf.dtype == tf.int32


def test_unknown_device_raises():
    with pytest.raises(UserError, match="no device 'gpu:99'"):
        create_scalar_buffer(device="gpu:99")


def test_insert_and_rollout_do_not_import_tensorflow():
    program = """
import sys
from tfa_ppo import PPOBuffer
buffer = PPOBuffer((2,), (), 4)
buffer.insert([0, 0], 1, 0, 1, 0, 0)
buffer.rollout(0.0)
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_integer_shapes_and_scalar_action_are_accepted():
    buffer = PPOBuffer(2, 1, 4)
    buffer.insert([0, 0], 3, 0, 0, 0, 0)
    assert buffer.obs_buf.shape == [1, 2] and buffer.action_buf.numpy().tolist() == [[3]]
    with pytest.raises(UserError, match="reward contains non-numeric or non-finite"):
        buffer.insert([0, 0], 3, 1e300, 0, 0, 0)
    with pytest.raises(UserError, match="other has type dict and is not a rollout"):
        buffer.merge({"obs": buffer.obs_buf})
