"""TFRecord logs return the steps that were written."""

import numpy as np
import pytest
import tensorflow as tf
import tree

from tests.replay_buffers.helpers import assert_nests_equal
from tfa_ppo.drivers import dynamic_step_driver, py_driver
from tfa_ppo.environments import suite_gym, tf_py_environment
from tfa_ppo.errors import UserError
from tfa_ppo.policies import random_py_policy, random_tf_policy
from tfa_ppo.specs import ArraySpec, array_spec
from tfa_ppo.trajectories import Trajectory
from tfa_ppo.utils import example_encoding
from tfa_ppo.utils.example_encoding_dataset import TFRecordObserver, load_tfrecord_dataset

SCALAR_SPEC = ArraySpec((), np.int64)


def write_log(path, numbers, spec=SCALAR_SPEC):
    with TFRecordObserver(path, spec, py_mode=True) as observer:
        for number in numbers:
            observer(np.asarray(number, spec.dtype))
    return path


def test_every_dtype_round_trips_exactly():
    names = ["bool", "float16", "float32", "float64", "uint8", "uint16"]
    names += ["int8", "int16", "int32", "int64"]
    spec = {name: (ArraySpec((), name), ArraySpec((2, 3), name)) for name in names}
    batch = array_spec.sample_spec_nest(spec, np.random.default_rng(0), (2,))
    rows = [tree.map_structure(lambda leaf, i=i: leaf[i], batch) for i in range(2)]
    records = list(map(example_encoding.get_example_serializer(spec), rows))
    assert_nests_equal(example_encoding.get_example_decoder(spec)(records[1]), rows[1])
    assert_nests_equal(example_encoding.get_example_decoder(spec, batched=True)(records), batch)


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_compression_reduces_size_within_tolerance(channels):
    spec = ArraySpec((64, 64, channels), np.uint8)
    image = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None, None] * 3, spec.shape)
    record = example_encoding.get_example_serializer(spec, compress_image=True)(image)
    assert len(record) < image.nbytes / 2
    decode = example_encoding.get_example_decoder(spec, batched=True, compress_image=True)
    np.testing.assert_allclose(decode([record])[0].numpy().astype(int), image, atol=2)


@pytest.mark.parametrize("mode", ["py", "eager", "graph"])
def test_observer_logs_every_driver_step(mode, tmp_path):
    env, observations = suite_gym.load("CartPole-v1"), []
    env.seed(0)
    if mode == "py":
        policy = random_py_policy.RandomPyPolicy(env.time_step_spec(), env.action_spec(), seed=0)
    else:
        env = tf_py_environment.TFPyEnvironment(env)
        policy = random_tf_policy.RandomTFPolicy(env.time_step_spec(), env.action_spec())

    def record_observation(row):
        tf.numpy_function(lambda values: observations.append(values.copy()), [row.observation], [])

    path = tmp_path / "new" / "log"
    with TFRecordObserver(path, policy.trajectory_spec, py_mode=mode == "py") as observer:
        if mode == "py":
            py_driver.PyDriver(env, policy, [observer, record_observation], max_steps=6).run(
                env.reset()
            )
        else:
            driver = dynamic_step_driver.DynamicStepDriver(
                env, policy, [observer, record_observation], num_steps=6
            )
            (tf.function(driver.run) if mode == "graph" else driver.run)()
    steps = list(load_tfrecord_dataset([path], as_trajectories=True, add_batch_dim=mode != "py"))
    assert len(steps) == 6 and all(type(step) is Trajectory for step in steps)
    np.testing.assert_array_equal([step.observation for step in steps], observations)


def test_files_are_interleaved_and_pairs_come_from_one_file(tmp_path):
    paths = [write_log(tmp_path / "a", range(5)), write_log(tmp_path / "b", range(10, 12))]

    def read_steps(**arguments):
        dataset = load_tfrecord_dataset(paths, add_batch_dim=False, **arguments)
        return [element.numpy().tolist() for element in dataset]

    assert read_steps() == [0, 10, 1, 11, 2, 3, 4]
    assert read_steps(num_parallel_reads=1) == [0, 1, 2, 3, 4, 10, 11]
    assert read_steps(as_experience=True) == [[0, 1], [10, 11], [2, 3]]


def test_invalid_step_raises_and_is_not_written(tmp_path):
    with TFRecordObserver(tmp_path / "log", {"n": SCALAR_SPEC}) as observer:
        for step, message in [
            ({"n": np.array([1, 2])}, "batch of 1"),
            ({"n": np.array([1.5])}, "'n' is float64"),
            ({"m": np.array([1])}, "step"),
        ]:
            with pytest.raises(UserError, match=message):
                observer(step)
        observer({"n": np.array([7])})
        observer.flush()
        assert [int(step["n"][0]) for step in load_tfrecord_dataset(tmp_path / "log")] == [7]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tf.TensorSpec([], tf.string), "dtype"),
        (ArraySpec((0,), np.float32), "positive"),
        (ArraySpec((8, 8, 4), np.uint8), "channels"),
        ({"a/b": SCALAR_SPEC, "a": {"b": SCALAR_SPEC}}, "rename"),
    ],
)
def test_invalid_spec_raises_and_preserves_existing_log(spec, message, tmp_path):
    path = write_log(tmp_path / "log", [3])
    with pytest.raises(UserError, match=message):
        TFRecordObserver(path, spec, compress_image=True)
    assert [int(step[0]) for step in load_tfrecord_dataset(path)] == [3]


def test_missing_mismatched_and_corrupt_files_raise(tmp_path):
    first, other = (
        write_log(tmp_path / "a", [1]),
        write_log(tmp_path / "b", [1], ArraySpec((), np.int32)),
    )
    with pytest.raises(OSError, match=r"no file .*c$"):
        load_tfrecord_dataset([first, tmp_path / "c"])
    with pytest.raises(OSError, match="other specs"):
        load_tfrecord_dataset([first, other])
    (tmp_path / "a.spec").write_bytes(b"these bytes are not a record")
    with pytest.raises(UserError, match=r"a\.spec is damaged"):
        load_tfrecord_dataset([first])
