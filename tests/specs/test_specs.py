import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from specs import atari, control
from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec, BoundedArraySpec, _serialization, array_spec, tensor_spec

shapes = st.lists(st.integers(0, 3), max_size=2)
dtypes = st.sampled_from([bool, np.uint8, np.int64, np.uint64, np.float16, np.float32, np.float64])
leaves = (
    st.builds(ArraySpec, shapes, dtypes)
    | st.builds(BoundedArraySpec, shapes, dtypes)
    | st.builds(BoundedArraySpec, shapes, dtypes, st.just(0), st.just(1))
)
nests = st.recursive(
    leaves,
    lambda children: (
        st.lists(children, max_size=2)
        | st.tuples(children, children)
        | st.dictionaries(st.sampled_from(["dict", "shape", "b"]), children)
    ),
    max_leaves=5,
)


@given(nests)
def test_specs_round_trip_through_json_pickle_and_tensor_specs(spec):
    assert _serialization.from_json(json.loads(json.dumps(_serialization.to_json(spec)))) == spec
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert tensor_spec.to_array_spec(tensor_spec.from_spec(spec)) == spec


@given(nests, st.sampled_from([np.random.RandomState, np.random.default_rng]))
def test_samples_match_their_spec(spec, generator):
    sample = array_spec.sample_spec_nest(spec, generator(0), (2,))
    batched = array_spec.add_outer_dims_nest(spec, (2,))
    assert array_spec.check_arrays_nest(sample, batched)
    array_spec.assert_arrays_spec_nest(sample, batched)


@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.string, "U4", "S4"])
def test_bfloat16_and_string_specs_are_sampled_and_serialized(dtype):
    spec = ArraySpec((2,), dtype)
    assert spec.check_array(array_spec.sample_spec_nest(spec, np.random.default_rng(0)))
    assert _serialization.from_json(json.loads(json.dumps(_serialization.to_json(spec)))) == spec


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int64])
def test_reach_limits_only_unbounded_sides(dtype):
    spec = BoundedArraySpec((3,), dtype, [-np.inf, 10, -50], [np.inf, np.inf, 50])
    sample = array_spec.sample_spec_nest(spec, np.random.default_rng(0), (2000,), _reach=2)
    np.testing.assert_allclose([sample.min(0), sample.max(0)], [[-2, 10, -50], [2, 12, 50]], 0.02)


def test_namedtuple_round_trips_through_json_and_pbtxt(tmp_path):
    restored = _serialization.from_json(_serialization.to_json(atari.data_spec()))
    assert (type(restored).__name__, restored) == ("Trajectory", atari.data_spec())
    tensor_spec.to_pbtxt_file(tmp_path / "spec", control.PENDULUM)
    read = tensor_spec.from_pbtxt_file(tmp_path / "spec")
    assert tensor_spec.to_array_spec(read) == control.PENDULUM


def test_from_json_rejects_incomplete_spec():
    with pytest.raises(UserError, match="damaged"):
        _serialization.from_json({"shape": [1]})


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.zeros(4, np.float32), r"'obs/pos' has shape \(4,\), expected \(3,\)$"),
        (np.zeros(3), "'obs/pos' has dtype float64, expected float32"),
        (np.full(3, 2, np.float32), "'obs/pos' spans 2.0 to 2.0, outside the bounds -1.0 to 1.0"),
        ({"x": 1}, r"'obs/pos' is a dict with keys \['x'\], expected one array"),
        ([[1], [2, 3]], "'obs/pos' is ragged"),
    ],
)
def test_mismatch_error_names_field_and_difference(value, message):
    spec = {"obs": {"pos": BoundedArraySpec((3,), np.float32, -1, 1)}}
    assert not array_spec.check_arrays_nest({"obs": {"pos": value}}, spec)
    with pytest.raises(UserError, match=message):
        array_spec.assert_arrays_spec_nest({"obs": {"pos": value}}, spec)


@pytest.mark.parametrize("bounds", [(2, 1), (np.nan, 1), ([0, 0], 1)])
def test_invalid_bounds_raise(bounds):
    with pytest.raises(UserError):
        BoundedArraySpec((3,), np.float32, *bounds)


def test_infinite_bounds_become_dtype_limits():
    spec = BoundedArraySpec((), np.int8, -np.inf, np.inf)
    assert (spec.minimum, spec.maximum, spec.num_values) == (-128, 127, 256)


def test_tensor_samples_include_both_bounds():
    spec = BoundedArraySpec((2,), np.int32, [0, -1], [1, 2])
    sample = tensor_spec.sample_spec_nest(spec, seed=0, outer_dims=tf.constant([500])).numpy()
    assert [set(column) for column in sample.T] == [{0, 1}, {-1, 0, 1, 2}]


def test_adding_and_removing_outer_dims_preserves_bounds():
    batched = tensor_spec.add_outer_dims_nest(control.PENDULUM_ACTION, (None, 5))
    assert batched.shape.as_list() == [None, 5, 1]
    unbatched = tensor_spec.remove_outer_dims_nest(batched, 2)
    assert tensor_spec.to_array_spec(unbatched) == control.PENDULUM_ACTION
    assert tensor_spec.zero_spec_nest(unbatched, [tf.constant(3)]).shape == (3, 1)


def test_numpy_modules_do_not_import_tensorflow():
    program = """
import sys
from specs import atari
from tfa_ppo.specs import _serialization
from tfa_ppo.trajectories import PolicyStep, from_transition, restart, termination
from tfa_ppo.typing import types
from tfa_ppo._core import memory_limit
from tfa_ppo.utils import nest_utils
_serialization.to_json(atari.data_spec())
row = from_transition(restart(0), PolicyStep(1), termination(1, 1.0))
assert nest_utils.stack_nested_arrays([row, row]).is_last().all()
assert "tensorflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
