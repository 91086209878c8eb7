import numpy as np
import pytest
import tensorflow as tf

from tfa_ppo._storage import tfrecords
from tfa_ppo.utils.example_encoding_dataset import TFRecordObserver, load_tfrecord_dataset


@pytest.fixture
def path(tmp_path):
    """A log of three records of equal length, under a name with glob characters."""
    path = tmp_path / "run[1]" / "log*?"
    with TFRecordObserver(path, {"x": tf.TensorSpec((), tf.int64)}, py_mode=True) as observer:
        for value in range(3):
            observer({"x": np.int64(value)})
    return path


def test_truncation_is_detected_at_every_offset(path):
    content = path.read_bytes()
    for size in range(len(content) + 1):
        path.write_bytes(content[:size])
        record_count, remainder = divmod(size, len(content) // 3)
        assert tfrecords.count_records_if_truncated(path) == (record_count if remainder else None)


def test_load_skips_incomplete_last_record(path, caplog):
    path.write_bytes(path.read_bytes()[:-5])
    assert [int(step["x"][0]) for step in load_tfrecord_dataset(path)] == [0, 1]
    assert "incomplete record" in caplog.text


def test_load_raises_for_corrupt_length_that_exceeds_file(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3 + 1] ^= 8
    path.write_bytes(content)
    with pytest.raises(tf.errors.DataLossError):
        list(load_tfrecord_dataset(path))
