"""Each package reads the TFRecord logs of the other."""

import numpy as np
import pytest
import tensorflow as tf
import tree
import wrapt
from tf_agents import specs, trajectories
from tf_agents.utils import example_encoding

from tests.interop.packages import ACTUAL, REFERENCE, import_symbol
from tests.replay_buffers.helpers import assert_nests_equal
from tfa_ppo.specs import array_spec

OBSERVATION = {
    "pixels": specs.ArraySpec((8, 8, 3), np.uint8),
    "body": (specs.ArraySpec((2,), np.float64), specs.ArraySpec((3,), np.float32)),
}
STEP = trajectories.time_step_spec(OBSERVATION)
ACTION = trajectories.PolicyStep(specs.BoundedArraySpec((), np.int64, 0, 3, "action"))
SPEC = trajectories.from_transition(STEP, ACTION, STEP)


class DTypeOfNumPy1(wrapt.ObjectProxy):
    """TF-Agents' writer calls `newbyteorder` on a scalar; in NumPy 2 only dtypes have it."""

    def as_numpy_dtype(self, _):
        return np.dtype(self.__wrapped__.as_numpy_dtype)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("writer", "reader"), [(ACTUAL, REFERENCE), (REFERENCE, ACTUAL)])
def test_each_package_reads_logs_of_the_other(writer, reader, compress, tmp_path, monkeypatch):
    monkeypatch.setattr(
        example_encoding, "_validate_dtype", lambda d: DTypeOfNumPy1(tf.as_dtype(d))
    )
    path = str(tmp_path / "log")
    rows = array_spec.sample_spec_nest(SPEC, np.random.default_rng(0), (3,))
    if compress:  # JPEG encodes a uniform gray image losslessly.
        rows.observation["pixels"][:] = np.array([0, 128, 255])[:, None, None, None]
    make_observer = import_symbol(writer, "utils.example_encoding_dataset.TFRecordObserver")
    observer = make_observer(path, SPEC, compress_image=compress)
    for i in range(3):
        observer(tree.map_structure(lambda leaf, i=i: leaf[i : i + 1], rows))
    observer.close()
    monkeypatch.undo()

    load_dataset = import_symbol(reader, "utils.example_encoding_dataset.load_tfrecord_dataset")
    dataset = load_dataset(
        [path], as_trajectories=True, add_batch_dim=False, compress_image=compress
    )
    assert_nests_equal(tuple(dataset.batch(3).get_single_element()), tuple(rows))
    read_spec = import_symbol(reader, "utils.example_encoding_dataset.parse_encoded_spec_from_file")
    assert read_spec(path + ".spec") == specs.from_spec(SPEC)
    assert b"tf_agents" not in (tmp_path / "log.spec").read_bytes()
