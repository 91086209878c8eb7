import hypothesis
import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tfa_ppo._storage import state_file
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.errors import UserError

FORMAT = FileFormat("thing")
LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)),
    arrays.from_dtype(np.dtype("float32")),
)
STATES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from(["array", "dict", "", 3, (1, "a")]), inner, max_size=3)
    ),
    max_leaves=6,
)


def to_comparable(value):
    if isinstance(value, dict):
        return {key: to_comparable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(to_comparable, value))
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.dtype, value.shape, value.tobytes()
    return type(value), repr(value)


@hypothesis.given(STATES)
@hypothesis.example(np.random.default_rng(0).bit_generator.state)
@hypothesis.example(np.array([[b"a\0", b""]], object))
@hypothesis.example(np.arange(6).reshape(2, 3).T.astype(ml_dtypes.bfloat16))
def test_round_trip_preserves_types_and_bits(tmp_path_factory, state):
    path = tmp_path_factory.getbasetemp() / "round_trip"
    state_file.save(path, state, FORMAT)
    assert to_comparable(state_file.load(path, FORMAT)) == to_comparable(state)


def test_load_detects_bit_flips_and_truncation(tmp_path):
    path, state = tmp_path / "state", {"step": 12345, "weights": np.arange(5.0)}
    state_file.save(path, state, FORMAT)
    file_bytes, error_count = path.read_bytes(), 0
    for index, byte in enumerate(file_bytes):
        flipped = file_bytes[:index] + bytes([byte ^ 1 << index % 8]) + file_bytes[index + 1 :]
        for corrupt_bytes in (flipped, file_bytes[:index]):
            path.write_bytes(corrupt_bytes)
            try:
                assert to_comparable(state_file.load(path, FORMAT)) == to_comparable(state)
            except state_file.CorruptFileError:
                error_count += 1
    assert error_count > 1.5 * len(file_bytes)


def test_other_format_or_newer_version_is_not_reported_as_corruption(tmp_path):
    state_file.save(tmp_path / "state", {}, FileFormat("thing", (dict,)))
    for file_format, message in [(FileFormat("other"), "holds a thing"), (FORMAT, "format 2")]:
        with pytest.raises(UserError, match=message) as error:
            state_file.load(tmp_path / "state", file_format)
        assert not isinstance(error.value, state_file.CorruptFileError)


def test_save_names_unserializable_value_and_keeps_existing_file(tmp_path):
    state_file.save(tmp_path / "state", 1, FORMAT)
    with pytest.raises(TypeError, match=r"state\['env'\]\[0\] is a set"):
        state_file.save(tmp_path / "state", {"env": [set()]}, FORMAT)
    assert state_file.load(tmp_path / "state", FORMAT) == 1


def test_save_rejects_directory_path(tmp_path):
    with pytest.raises(UserError, match="is a directory"):
        state_file.save(tmp_path, 1, FORMAT)
