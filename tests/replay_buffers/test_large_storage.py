"""Frame deduplication, memory-mapped storage, chunked saving and `load`."""

import collections
import itertools
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

from tests.replay_buffers import episodes
from tests.replay_buffers.helpers import assert_nests_equal, create_buffer, create_filled_buffer
from tfa_ppo import replay_buffers as buffers
from tfa_ppo.errors import UserError
from tfa_ppo.specs import ArraySpec, BoundedArraySpec, array_spec
from tfa_ppo.trajectories import trajectory

ATARI = {"observation": ArraySpec((84, 84, 4), np.uint8)}
FRAMES = {"observation": -1}


def measure_peak_bytes(function):
    """Returns `function()` and the peak number of bytes that Python allocated during the call."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("zero_padded", [False, True])
def test_frame_stacks_stores_one_frame_per_atari_step(zero_padded):
    frames = np.random.default_rng(0).integers(1, 256, (23, 84, 84), np.uint8)
    frames[:3] = 0 if zero_padded else frames[3]
    episode = np.lib.stride_tricks.sliding_window_view(frames, 4, 0)

    def fill():
        buffer = buffers.PyUniformReplayBuffer(ATARI, 1000, frame_stacks=FRAMES)
        for _ in range(60):
            buffer.add_block({"observation": episode[None]})
        return buffer

    buffer, size = measure_peak_bytes(fill)
    assert size < 7500 * 1000
    np.testing.assert_array_equal(buffer.gather_all(length=20)["observation"][0], episode)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_frame_stacks_preserves_nan_and_signed_zero_bits(axis, tmp_path):
    values = np.array([0.0, -0.0, np.nan], np.float32)
    stacks = np.random.default_rng(0).choice(values, (2, 60, 2, 1, 2))
    spec = {"a": {"b": ArraySpec((2, 1, 2), np.float32)}}
    buffer = buffers.PyUniformReplayBuffer(spec, 50, batch_size=2, frame_stacks={"a/b": axis})
    buffer.add_block({"a": {"b": stacks}})
    buffer.save(tmp_path / "saved")
    unstacked_buffer = create_buffer("py", spec, 2, 50)
    unstacked_buffer.restore(tmp_path / "saved")
    for tested_buffer in (buffer, unstacked_buffer, buffers.load(tmp_path / "saved")):
        assert tested_buffer.gather_all()["a"]["b"].tobytes() == stacks[:, 10:].tobytes()
    rows = next(iter(buffer.as_dataset(2, 50, single_deterministic_pass=True)))
    assert rows["a"]["b"].numpy().tobytes() == stacks[:, 10:].tobytes()


def test_non_overlapping_stacks_warn_once(caplog):
    buffer = buffers.PyUniformReplayBuffer(ArraySpec((2,), np.int64), 5, frame_stacks={"item": 0})
    buffer.add_block(np.arange(4400).reshape(1, -1, 2))
    assert caplog.text.count("saves no memory") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_stacks": {"observations": -1}}, "not one of"),
        ({"frame_stacks": {"observation": 3}}, "=3 is not a valid axis"),
        ({"frame_stacks": ["observation"]}, "must map"),
        ({"directory": __file__}, "cannot create files"),
        ({"directory": ".", "batch_size": 10**12}, "GB free"),
    ],
)
def test_invalid_storage_argument_raises(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        buffers.PyUniformReplayBuffer(ATARI, 10, **options)


def test_memory_mapped_buffer_uses_no_heap_and_no_named_files(tmp_path):
    _, size = measure_peak_bytes(
        lambda: buffers.PyUniformReplayBuffer(ATARI, 500, directory=tmp_path)
    )
    assert size < 28_224 * 500 / 50 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("variant", ["plain", "frames", "episodic"])
def test_save_and_load_memory_overhead_is_below_ten_percent(variant, tmp_path):
    block = {"observation": np.ones((1, 20, 84, 84, 4), np.uint8)}
    if variant == "episodic":
        episode_functions = {"begin_episode_fn": lambda _: False, "end_episode_fn": lambda _: False}
        buffer = buffers.EpisodicReplayBuffer(ATARI, 60, **episode_functions)
        for _ in range(60):
            buffer.add_sequence({"observation": block["observation"][0]}, -1)
    else:
        step_count, stacks = (1200, None) if variant == "plain" else (4800, FRAMES)
        buffer = buffers.PyUniformReplayBuffer(ATARI, step_count, frame_stacks=stacks)
        for _ in range(step_count // 20):
            buffer.add_block(block)
    size = 28_224 * 1200
    assert measure_peak_bytes(lambda: buffer.save(tmp_path / "saved"))[1] < 0.1 * size
    assert size < measure_peak_bytes(lambda: buffers.load(tmp_path / "saved"))[1] < 1.1 * size


@pytest.mark.parametrize("backend", ["py", "tf"])
def test_load_restores_class_spec_and_random_state(backend, tmp_path):
    Pair = collections.namedtuple("Pair", "left right")
    bounded = BoundedArraySpec((2,), np.float32, [-np.inf, 0], 1, "bounded")
    spec = episodes.SPEC._replace(observation={7: [Pair(bounded, ArraySpec((), bool))]})
    buffer = create_buffer(backend, spec, 2, 4, seed=3)
    buffer.add_block(array_spec.sample_spec_nest(spec, np.random.default_rng(0), (2, 5)))
    buffer.save(tmp_path / "saved")
    loaded = buffers.load(tmp_path / "saved")
    assert type(loaded) is type(buffer) and type(loaded.data_spec) is trajectory.Trajectory
    assert loaded.data_spec == buffer.data_spec
    assert_nests_equal(tf.nest.flatten(loaded.get_next(9)), tf.nest.flatten(buffer.get_next(9)))


def test_load_arguments_override_saved_arguments(tmp_path):
    create_filled_buffer("py", 1, 9, 9, seed=0).save(tmp_path / "saved")
    loaded = buffers.load(tmp_path / "saved", seed=1, capacity=20)
    assert loaded.capacity == 20
    assert_nests_equal(
        loaded.get_next(30), create_filled_buffer("py", 1, 9, 9, seed=1).get_next(30)
    )


def test_corrupt_file_raises_and_leaves_buffer_unchanged(tmp_path):
    path, buffer = tmp_path / "saved", create_filled_buffer("py", 1, 200_000, 2)
    create_filled_buffer("py", 1, 200_000, 200_000).save(path)
    data = bytearray(path.read_bytes())
    data[-1000] ^= 1
    path.write_bytes(data)
    with pytest.raises(UserError, match="damaged"):
        buffer.restore(path)
    assert buffer.gather_all().tolist() == [[0, 1]]


@pytest.mark.parametrize("backend", ["py", "tf"])
def test_padded_windows_yield_n_step_return_of_every_step(backend):
    stream = episodes.generate_rows(np.random.default_rng(0), itertools.count())
    rows = list(itertools.islice(stream, 60))
    buffer = create_buffer(backend, episodes.SPEC, 1, 60, seed=0)
    buffer.add_block(episodes.stack_rows([episodes.stack_rows(rows)]))
    windows = buffer.get_next(600, 4, pad_episodes=True)
    transitions = trajectory.to_n_step_transition(windows[0] if backend == "tf" else windows, 0.5)
    starts, next_time_step = np.asarray(transitions.action_step.action), transitions.next_time_step

    def is_transition(step_index):
        return (
            rows[step_index].step_type != episodes.LAST
            and rows[step_index + 1].step_type != episodes.FIRST
        )

    assert set(filter(is_transition, range(57))) == set(starts[starts < 57])
    for start, sample_index in zip(*np.unique(starts, return_index=True), strict=True):
        step_index, reward, weight = start, 0, 1
        while step_index < start + 3 and is_transition(step_index):
            reward += weight * rows[step_index].reward
            step_index, weight = step_index + 1, weight * 0.5 * rows[step_index].discount
        assert (
            next_time_step.reward[sample_index],
            next_time_step.discount[sample_index] * 0.5,
        ) == (reward, weight)
        np.testing.assert_array_equal(
            next_time_step.observation[sample_index], rows[step_index].observation
        )
