import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec
from tfa_ppo.trajectories import PolicyStep
from tfa_ppo.utils import nest_utils

SPEC = {"a": ArraySpec((2,), np.float32), "b": ArraySpec((), np.float32)}


def create_zeros(*outer):
    return {"a": tf.zeros([*outer, 2]), "b": tf.zeros(outer)}


def test_stacking_and_unstacking_arrays_are_inverses():
    rows = [PolicyStep(np.int32(i), (), {"x": np.float32(-i)}) for i in range(3)]
    stacked = nest_utils.stack_nested_arrays(rows)
    assert stacked.info["x"].tolist() == [0, -1, -2]
    assert nest_utils.unstack_nested_arrays(stacked) == rows
    assert nest_utils.unbatch_nested_array(nest_utils.batch_nested_array(rows[1])) == rows[1]


@pytest.mark.parametrize("outer", [(), (3,), (3, 4)])
def test_outer_dimensions_precede_spec_dimensions(outer):
    assert nest_utils.get_outer_rank(create_zeros(*outer), SPEC) == len(outer)
    assert tuple(nest_utils.get_outer_shape(create_zeros(*outer), SPEC)) == outer
    assert nest_utils.get_outer_array_shape(create_zeros(*outer), SPEC) == outer
    merged, _ = nest_utils.flatten_multi_batched_nested_tensors(create_zeros(*outer), SPEC)
    assert merged["a"].shape == (np.prod(outer, dtype=int), 2)


def test_batch_shape_or_dtype_mismatch_raises_with_field_name():
    with pytest.raises(UserError, match=r"'b' has shape \(\), expected \(3,\)"):
        nest_utils.get_outer_rank(create_zeros(3) | {"b": tf.zeros([])}, SPEC)
    with pytest.raises(TypeError, match="'b' has dtype int32"):
        nest_utils.is_batched_nested_tensors(create_zeros(3) | {"b": tf.zeros([3], tf.int32)}, SPEC)


def test_batch_nested_tensors_with_spec_is_idempotent():
    batched = nest_utils.batch_nested_tensors(create_zeros(), SPEC)
    assert nest_utils.batch_nested_tensors(batched, SPEC)["a"].shape == (1, 2)
    assert nest_utils.unbatch_nested_tensors(batched, SPEC)["a"].shape == (2,)


def test_tensors_split_and_stack_along_the_batch():
    splits = nest_utils.split_nested_tensors(create_zeros(3), SPEC, [1, 2])
    assert [split["a"].shape for split in splits] == [(1, 2), (2, 2)]
    rows = nest_utils.unstack_nested_tensors(create_zeros(3), SPEC)
    assert nest_utils.stack_nested_tensors(rows, axis=-1)["a"].shape == (2, 3)
    assert nest_utils.tile_batch(tf.range(2), 2).numpy().tolist() == [0, 0, 1, 1]


def test_where_selects_entire_rows():
    ones = tf.nest.map_structure(tf.ones_like, create_zeros(2))
    selected = nest_utils.where([True, False], ones, create_zeros(2))
    assert selected["a"].numpy().tolist() == [[1, 1], [0, 0]]


def test_pruning_drops_only_extra_keys():
    wide = PolicyStep(1, 2, {"keep": 3, "drop": 4})
    pruned = nest_utils.prune_extra_keys(PolicyStep(0, (), {"keep": 0}), wide)
    assert pruned == PolicyStep(1, (), {"keep": 3})
    with pytest.raises(ValueError, match=r"prefix: .*drop"):
        nest_utils.assert_same_structure(pruned, wide, message="prefix")
