"""The episodic buffer, compared with a dict model and used with drivers, graphs and checkpoints."""

import collections
import copy
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tfa_ppo.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tfa_ppo.environments import batched_py_environment, suite_gym, tf_py_environment
from tfa_ppo.errors import UserError
from tfa_ppo.policies.random_tf_policy import RandomTFPolicy
from tfa_ppo.replay_buffers import TFUniformReplayBuffer, load
from tfa_ppo.replay_buffers.episodic_replay_buffer import (
    EpisodicReplayBuffer,
    StatefulEpisodicReplayBuffer,
)
from tfa_ppo.trajectories import StepType
from tfa_ppo.utils import common

SPEC = {
    "n": tf.TensorSpec([], tf.int64),
    "more": (tf.TensorSpec([2]), tf.TensorSpec([], tf.string)),
    "begin": tf.TensorSpec([], tf.bool),
    "end": tf.TensorSpec([], tf.bool),
}
FLAGS = st.tuples(st.booleans(), st.booleans())


def create_buffer(capacity=4, **arguments):
    flags = {"begin_episode_fn": lambda x: x["begin"], "end_episode_fn": lambda x: x["end"]}
    return EpisodicReplayBuffer(SPEC, capacity, **(flags | arguments))


def create_rows(row_numbers, begin=False, end=False):
    """Returns items whose fields are all derived from their row numbers."""
    n = np.array(row_numbers, np.int64)
    more = (np.stack([n, -n], -1).astype(np.float32), np.array([f"é{i}" for i in n], object))
    flags = {"begin": np.broadcast_to(begin, n.shape), "end": np.broadcast_to(end, n.shape)}
    return {"n": n, "more": more, **flags}


def get_row_numbers(data):
    """Returns the row numbers of `data`, after asserting that its other fields match them."""
    n = data["n"].numpy()
    np.testing.assert_array_equal(data["more"][0], np.stack([n, -n], -1))
    assert [text.decode() for text in data["more"][1].numpy().flat] == [f"é{i}" for i in n.flat]
    return n.tolist()


def create_filled_buffer(*episodes, **arguments):
    buffer = create_buffer(**arguments)
    for episode in episodes:
        buffer.add_sequence(create_rows(episode), -1)
    return buffer


def read_single_pass(buffer, **arguments):
    return list(
        map(get_row_numbers, buffer.as_dataset(single_deterministic_pass=True, **arguments))
    )


class EpisodicStateMachine(RuleBasedStateMachine):
    """The model is a dict from ids to lists of numbers, and a set of the completed ids."""

    @initialize(capacity=st.integers(2, 4), completed_only=st.booleans())
    def initialize_model(self, capacity, completed_only):
        self.capacity, self.completed_only = capacity, completed_only
        self.episodes, self.completed, self.ids = {}, set(), [-1, -1, -1]
        self.number = 0
        self.create_buffers()

    def create_buffers(self):
        self.buffer = create_buffer(self.capacity, completed_only=self.completed_only)
        self.stateful_buffer = StatefulEpisodicReplayBuffer(self.buffer, 2)

    def begin_episode(self, writer_index, begin):
        if begin or self.ids[writer_index] < 0:
            self.ids[writer_index] = max(self.episodes, default=-1) + 1
            self.episodes[self.ids[writer_index]] = []
            self.episodes.pop(self.ids[writer_index] - self.capacity, None)

    def append(self, writer_index, end):
        self.number += 1
        self.episodes.get(self.ids[writer_index], []).append(self.number)
        self.completed |= {self.ids[writer_index]} if end else set()
        return self.number

    def get_readable_episodes(self):
        readable_ids = self.completed if self.completed_only else self.episodes
        return {
            episode_id: steps
            for episode_id, steps in self.episodes.items()
            if steps and episode_id in readable_ids
        }

    @rule(begins=FLAGS, ends=FLAGS)
    def add_batch(self, begins, ends):
        for writer_index in range(2):
            self.begin_episode(writer_index, begins[writer_index])
        added = [self.append(writer_index, ends[writer_index]) for writer_index in range(2)]
        assert (
            self.stateful_buffer.add_batch(create_rows(added, begins, ends)).numpy().tolist()
            == self.ids[:2]
        )

    @rule(flags=st.lists(FLAGS, min_size=1, max_size=3), padding=st.integers(0, 12))
    def add_sequence(self, flags, padding):
        previous_id, added, flags = self.ids[2], [], flags + [(False, False)] * padding
        for begin, end in flags:
            self.begin_episode(2, begin)
            added.append(self.append(2, end))
        assert (
            self.buffer.add_sequence(create_rows(added, *np.transpose(flags)), previous_id)
            == self.ids[2]
        )

    @rule()
    def clear(self):
        self.stateful_buffer.clear()
        self.episodes = {episode_id: [] for episode_id in self.episodes}

    @rule(slot=st.integers(0, 1))
    def extract(self, slot):
        episode_id = next(
            (episode_id for episode_id in self.episodes if episode_id % self.capacity == slot), None
        )
        extracted = self.buffer.extract([slot], clear_data=True)
        assert extracted.length[0] == len(self.episodes.get(episode_id, []))
        assert bool(extracted.completed[0]) == (episode_id in self.completed)
        if episode_id is not None:
            self.episodes[episode_id] = []
            self.completed.discard(episode_id)

    @rule(as_checkpoint=st.booleans())
    def transfer_to_new_buffer(self, as_checkpoint):
        source = self.stateful_buffer
        self.create_buffers()
        self.stateful_buffer.add_batch(create_rows([-1, -2]))
        with tempfile.TemporaryDirectory() as directory:
            path = str(Path(directory, "saved"))
            if as_checkpoint:
                tf.train.Checkpoint(buffer=source).write(path)
                tf.train.Checkpoint(buffer=self.stateful_buffer).read(path).assert_consumed()
            else:
                source.save(path)
                self.stateful_buffer.restore(path)

    @rule(steps=st.none() | st.integers(1, 3))
    def sample(self, steps):
        readable_episodes = self.get_readable_episodes()
        if not any(len(episode) >= (steps or 1) for episode in readable_episodes.values()):
            with pytest.raises(tf.errors.InvalidArgumentError, match=r"empty|collect more"):
                self.buffer.get_next(num_steps=steps)
            return
        data, info = self.buffer.get_next(num_steps=steps, seed=self.number)
        episode, actual = readable_episodes[int(info.ids)], get_row_numbers(data)
        assert actual == (episode[episode.index(actual[0]) :][:steps] if steps else episode)
        assert len(actual) == (steps or len(episode))

    @invariant()
    def assert_contents_match_model(self):
        steps = [n for episode in self.get_readable_episodes().values() for n in episode]
        assert get_row_numbers(self.buffer.gather_all()) == ([steps] if steps else [])
        assert self.buffer.num_frames() == sum(map(len, self.episodes.values()))
        valid = self.buffer.get_valid_ids_mask(self.ids).numpy().tolist()
        assert valid == [episode_id in self.episodes for episode_id in self.ids]


TestEpisodicStateMachine = EpisodicStateMachine.TestCase
TestEpisodicStateMachine.settings = settings(max_examples=15, stateful_step_count=20, deadline=None)


def test_windows_are_weighted_by_episode_length_and_episodes_are_uniform():
    buffer = create_filled_buffer([0], [10, 11], [20, 21, 22, 23], seed=0)
    data, ids = next(iter(buffer.as_dataset(6000, 2)))
    starts = data["n"].numpy()[:, 0]
    np.testing.assert_array_equal(ids, starts // 10)
    frequencies = {start: count / 6000 for start, count in collections.Counter(starts).items()}
    assert frequencies == pytest.approx({10: 1 / 3, 20: 2 / 9, 21: 2 / 9, 22: 2 / 9}, abs=0.02)
    episode_ids = [int(episode_id) for _, episode_id in buffer.as_dataset().take(450)]
    assert np.bincount(episode_ids) / 450 == pytest.approx([1 / 3] * 3, abs=0.07)


def test_seed_determines_samples_and_restore_resumes_generator():
    def draw_sample(buffer):
        return get_row_numbers(buffer.get_next(8, 1)[0])

    buffer, other = create_filled_buffer(range(99), seed=1), create_buffer()
    assert draw_sample(buffer) == draw_sample(create_filled_buffer(range(99), seed=1))
    other.set_state(copy.deepcopy(buffer.get_state()))
    assert draw_sample(buffer) == draw_sample(other) != draw_sample(other)
    unseeded, draws = create_filled_buffer(range(99)), []
    for _ in range(2):
        tf.random.set_seed(0)
        draws.append([draw_sample(unseeded), draw_sample(unseeded)])
    assert draws[0] == draws[1] and draws[0][0] != draws[0][1]


@pytest.mark.parametrize(
    ("window_shift", "drop_remainder"), [(None, False), (1, False), (2, True), (5, False)]
)
def test_single_pass_windows_span_concatenated_episodes(window_shift, drop_remainder):
    episodes = [[0, 1, 2, 3], [4], [5, 6], [7, 8, 9, 10]]
    buffer = create_filled_buffer(
        *episodes, dataset_window_shift=window_shift, dataset_drop_remainder=drop_remainder
    )
    windows = [list(range(11))[start : start + 3] for start in range(0, 11, window_shift or 3)]
    assert read_single_pass(buffer, num_steps=3) == [
        w for w in windows if len(w) == 3 or not drop_remainder
    ]


def test_single_pass_yields_snapshot_from_iteration_start():
    buffer = create_filled_buffer([0, 1], [2], [3, 4], capacity=3)
    assert read_single_pass(buffer, sample_batch_size=2, num_steps=1) == [
        [[0], [2]],
        [[1], [3]],
        [[4]],
    ]
    steps = iter(buffer.as_dataset(single_deterministic_pass=True))
    first = next(steps)
    buffer.clear()
    buffer.add_sequence(create_rows([7, 8, 9]), 2)
    assert list(map(get_row_numbers, [first, *steps])) == [[0, 1], [2], [3, 4]]


@pytest.mark.parametrize(
    "wrap", [lambda f: f, tf.function(autograph=False)], ids=["eager", "graph"]
)
def test_extract_and_extend_transfer_episodes(wrap):
    local = create_filled_buffer([1, 2], [3])
    shared = create_buffer(begin_episode_fn=lambda _: False)
    target = StatefulEpisodicReplayBuffer(shared, 2)

    @wrap
    def transfer_episodes(locations):
        return target.extend_episodes(locations, local.extract(locations, clear_data=True))

    transfer_episodes(tf.constant([0, 1]))
    local.add_sequence(create_rows([4]), 1)
    transfer_episodes(tf.constant([1]))
    transfer_episodes(tf.zeros([0], tf.int32))
    assert read_single_pass(target) == [[1, 2], [3, 4]] and local.num_frames() == 0


def test_traced_function_reads_current_contents():
    buffer = StatefulEpisodicReplayBuffer(create_buffer(), 1)

    @tf.function(autograph=False)
    def step(items):
        buffer.clear()
        buffer.add_batch(items)
        buffer.add_batch(items)
        return buffer.gather_all(), buffer.get_next(3, 2, time_stacked=False)[0][1]

    for n in (5, 6):
        gathered, second = step(tf.nest.map_structure(tf.constant, create_rows([n])))
        assert (get_row_numbers(gathered), get_row_numbers(second)) == ([[n, n]], [n] * 3)
    assert [get_row_numbers(batch) for batch in buffer.as_minibatches(2)] == [[6, 6]]


@pytest.mark.parametrize("wrap", [lambda f: f, common.function], ids=["eager", "graph"])
def test_driver_adds_complete_episodes(wrap, tmp_path):
    envs = [suite_gym.load("CartPole-v1", max_episode_steps=limit) for limit in (3, 5)]
    env = tf_py_environment.TFPyEnvironment(batched_py_environment.BatchedPyEnvironment(envs))
    policy = RandomTFPolicy(env.time_step_spec(), env.action_spec())
    buffer, restored = (EpisodicReplayBuffer(policy.trajectory_spec, 9, True) for _ in range(2))
    observer = StatefulEpisodicReplayBuffer(buffer, 2).add_batch
    wrap(DynamicEpisodeDriver(env, policy, [observer], num_episodes=3).run)()
    common.Checkpointer(str(tmp_path), buffer=buffer).save(0)
    common.Checkpointer(str(tmp_path), buffer=restored).initialize_or_restore()
    episodes = restored.as_dataset(single_deterministic_pass=True)
    assert [episode.step_type.numpy().tolist() for episode in episodes] == [
        [StepType.FIRST, *[StepType.MID] * (steps - 1), StepType.LAST] for steps in (3, 5, 3)
    ]


def test_reads_and_saves_return_complete_episodes_during_concurrent_adds():
    buffer, stop = create_buffer(5, completed_only=True), threading.Event()
    buffer.add_sequence(create_rows(range(4), end=True), -1)

    def write(first):
        writer = StatefulEpisodicReplayBuffer(buffer, 1)
        while not stop.is_set():
            for step in range(4):
                writer.add_batch(create_rows([first + step], step == 0, step == 3))
            first += 4

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, first) for first in (10**6, 2 * 10**6)]
        try:
            for _ in range(30):
                saved = create_buffer(5, completed_only=True)
                saved.set_state(buffer.get_state())
                for data in (buffer.get_next()[0], buffer.gather_all(), saved.gather_all()):
                    episodes = np.reshape(get_row_numbers(data), [-1, 4])
                    assert np.all(episodes - episodes[:, :1] == range(4))
        finally:
            stop.set()
    assert [writer.result() for writer in writers] == [None, None]
    assert buffer.num_writes > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda buffer: buffer.add_batch(create_rows([1, 2], True), [0]), "booleans|shape"),
        (lambda buffer: buffer.add_batch(create_rows([1], True), 0), "rank 1"),
        (
            lambda buffer: buffer.add_batch(create_rows([1], True) | {"n": [1.5]}, [0]),
            "'n' holds float64",
        ),
        (
            lambda buffer: buffer.add_sequence(create_rows([1], True) | {"n": [[1]]}, 0),
            "'n' has shape",
        ),
        (lambda buffer: buffer.extract([4], clear_data=True), "from 0 to 3"),
        (lambda buffer: buffer.as_dataset(2), "requires num_steps"),
        (lambda buffer: buffer.get_next(1, 2, pad_episodes=True), "pad_episodes"),
        (
            lambda buffer: buffer.set_state(create_filled_buffer([1], [2], capacity=1).get_state()),
            "same capacity",
        ),
        (lambda buffer: buffer.set_state(TFUniformReplayBuffer(SPEC, 1).get_state()), "episodic"),
        (lambda _: create_buffer(device="gpu:0"), "must be a CPU"),
    ],
)
def test_invalid_call_raises_and_leaves_buffer_unchanged(call, message):
    buffer = create_filled_buffer([7, 8])
    with pytest.raises(UserError, match=message):
        call(buffer)
    assert get_row_numbers(buffer.gather_all()) == [[7, 8]]
    assert buffer.add_sequence(create_rows([9]), -1) == 1


def test_load_requires_episode_functions_only_for_adding(tmp_path):
    buffer = create_filled_buffer([1, 2], completed_only=True)
    buffer.add_sequence(create_rows([3, 4], end=True), -1)
    buffer.save(tmp_path / "saved")
    loaded = load(tmp_path / "saved")
    assert (read_single_pass(loaded), loaded.num_frames(), loaded.capacity) == ([[3, 4]], 4, 4)
    with pytest.raises(UserError, match="a custom begin_episode_fn"):
        loaded.add_sequence(create_rows([5]), 0)
    flags = {"begin_episode_fn": lambda _: False, "end_episode_fn": lambda _: True}
    loaded = load(tmp_path / "saved", **flags)
    loaded.add_sequence(create_rows([5]), 0)
    assert read_single_pass(loaded) == [[1, 2, 5], [3, 4]]


def test_steps_of_evicted_episode_are_dropped_with_one_warning(caplog):
    buffer = create_filled_buffer([1], [2], capacity=1)
    assert [buffer.add_sequence(create_rows([3]), 0) for _ in range(2)] == [0, 0]
    assert get_row_numbers(buffer.gather_all()) == [[2]]
    assert caplog.text.count("Steps of episode 0 are dropped") == 1
