"""Utilities that TF-Agents' suite does not test, or tests only with TF1."""

import gc
import time

import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec, BoundedTensorSpec
from tfa_ppo.utils import (
    common,
    eager_utils,
    lazy_loader,
    nest_utils,
    numpy_storage,
    object_identity,
    tensor_normalizer,
    timer,
)
from tfa_ppo.utils.batched_observer_unbatching import BatchedObserverUnbatching


def test_timer_accumulates_elapsed_time(monkeypatch):
    elapsed_timer = timer.Timer()
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", iter([1.0, 3.0, 10.0, 14.0]).__next__)
        for _ in range(2):
            with elapsed_timer:
                pass
    assert elapsed_timer.value() == 6
    elapsed_timer.reset()
    assert elapsed_timer.value() == 0


def test_identity_sets_compare_by_identity_and_weak_sets_drop_members():
    a, b, c = (tf.Variable(1.0) for _ in range(3))
    partitions = common.extract_shared_variables([a, b], [b, c])
    assert [[id(v) for v in partition] for partition in partitions] == [[id(a)], [id(c)], [id(b)]]
    kept, dropped = np.zeros(2), np.zeros(2)
    weak = object_identity.ObjectIdentityWeakSet([kept, dropped])
    assert len(weak) == 2
    del dropped
    gc.collect(0)
    assert [x is kept for x in weak] == [True]


@pytest.mark.parametrize("steps", [1, 3, 9])
def test_discounted_sum_and_shift_match_python_loops(steps):
    values, final = np.random.normal(size=(2, 5)), np.random.normal(size=2)
    sums = [
        [sum(0.9**k * x for k, x in enumerate(row[t : t + steps])) for t in range(5)]
        for row in values
    ]
    np.testing.assert_allclose(common.discounted_future_sum(values, 0.9, steps), sums, 1e-5)
    extended_values = np.column_stack([values, final])
    shifted = [0.9 ** min(steps, 5 - t) * extended_values[:, min(t + steps, 5)] for t in range(5)]
    np.testing.assert_allclose(
        common.shift_values(values, 0.9, steps, final), np.transpose(shifted), 1e-5
    )


def test_parallel_variance_matches_concatenated_samples():
    a, b = np.random.normal(3, 1, 7), np.random.normal(-1, 2, 20)
    expected, first, second = (
        (len(x), x.mean(), x.var() * len(x)) for x in (np.append(a, b), a, b)
    )
    merged = tensor_normalizer.parallel_variance_calculation(*first, *second, 0.0)
    np.testing.assert_allclose(merged[:3], expected)


def test_spec_round_trips_through_file(tmp_path):
    spec = {"a": BoundedTensorSpec([2], tf.float32, -1, 1), "b": (tf.TensorSpec([], tf.int64),)}
    common.save_spec(spec, tmp_path / "new" / "spec")
    assert common.load_spec(tmp_path / "new" / "spec") == spec


def test_gradients_are_clipped_separately_and_summarized(tmp_path):
    a, b = tf.Variable([0.0, 0.0], name="a"), tf.Variable(0.0, name="b")
    pairs = [(tf.constant([3.0, 4.0]), a), (tf.constant(0.5), b), (None, b)]
    clipped = eager_utils.clip_gradient_norms_fn(1.0)(pairs)
    np.testing.assert_allclose(clipped[0][0], [0.6, 0.8])
    assert (float(clipped[1][0]), clipped[2][0]) == (0.5, None)
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        eager_utils.add_gradients_summaries(pairs, 1)
    writer.close()
    events = tf.compat.v1.train.summary_iterator(str(next(tmp_path.iterdir())))
    values = {value.tag: value.tensor for event in events for value in event.summary.value}
    assert tf.make_ndarray(values["summarize_grads/a_0_gradient_norm"]) == 5


def test_unbatching_passes_one_row_to_each_observer():
    observed_rows = [[], []]
    observer = BatchedObserverUnbatching(iter([rows.append for rows in observed_rows]).__next__, 2)
    observer({"x": np.array([1, 2])})
    assert observed_rows == [[{"x": 1}], [{"x": 2}]]
    with pytest.raises(UserError, match="3 rows"):
        observer({"x": np.zeros(3)})


def test_inner_shape_or_dtype_mismatch_raises():
    spec = {"x": tf.TensorSpec([3])}
    nest_utils.assert_matching_dtypes_and_inner_shapes({"x": tf.zeros([2, 3])}, spec, "f", "a", "b")
    for mismatched in (tf.zeros([3, 2]), tf.zeros([3], tf.int32)):
        with pytest.raises(UserError, match="x is"):
            nest_utils.assert_matching_dtypes_and_inner_shapes(
                {"x": mismatched}, spec, "f", "a", "b"
            )


def test_lazy_loader_replaces_global_on_first_access():
    names = {}
    lazy = lazy_loader.LazyLoader("clock", names, "time")
    assert names == {}
    assert (lazy.sleep, names) == (time.sleep, {"clock": time})


def test_numpy_state_round_trips_through_checkpoint(tmp_path):
    saved, restored = (
        tf.train.Checkpoint(
            state=numpy_storage.NumpyState(),
            rows=numpy_storage.NumpyStorage({"x": ArraySpec([2], np.int8)}, 3),
        )
        for _ in "ab"
    )
    saved.state.count = np.int64(4)
    saved.state.count += 1
    saved.rows.set(1, {"x": [7, 8]})
    restored.read(saved.write(str(tmp_path / "c"))).assert_consumed()
    restored.state.count += 1
    assert restored.state.count == 6
    assert restored.rows.get(slice(0, 2))["x"].tolist() == [[0, 0], [7, 8]]
    with pytest.raises(NotImplementedError, match="NumPy"):
        saved.state.count = [1]
