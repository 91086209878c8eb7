import numpy as np
import tensorflow as tf

from tests.replay_buffers.helpers import assert_nests_equal, create_buffer
from tests.xla_variables import assert_no_int32_variables_in_xla
from tfa_ppo.specs import ArraySpec

SPEC = {"step_type": ArraySpec((), np.int32), "value": ArraySpec((), np.int32)}
BLOCK = {"step_type": np.int32([[0, 1, 2]]), "value": np.int32([[-(2**31), -1, 2**31 - 1]])}


def test_int32_fields_use_no_int32_variables_and_checkpoint_as_int32(tmp_path):
    with assert_no_int32_variables_in_xla():
        buffer, restored = create_buffer("tf", SPEC), create_buffer("tf", SPEC)
        buffer.add_block(BLOCK)
        window, _ = buffer.get_next(1, 3, within_episodes=True)
        path = tf.train.Checkpoint(buffer=buffer).write(str(tmp_path / "checkpoint"))
        tf.train.Checkpoint(buffer=restored).read(path).assert_consumed()
        assert_nests_equal(restored.gather_all(), BLOCK)
    assert_nests_equal(window, BLOCK)
    key = "buffer/_data_table/_storage/value/.ATTRIBUTES/VARIABLE_VALUE"
    assert_nests_equal(tf.train.load_variable(path, key), BLOCK["value"][0])
