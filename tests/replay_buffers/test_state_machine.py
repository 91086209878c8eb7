"""Compares every ring buffer with a list model across wraparound, clears, saves and threads."""

import functools
import itertools
import pathlib
import tempfile
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import numpy as np
import pytest
import tensorflow as tf
import tree
from hypothesis import stateful
from hypothesis import strategies as st

from tests.replay_buffers import episodes
from tests.replay_buffers.episodes import SPEC, stack_rows
from tests.replay_buffers.helpers import assert_nests_equal
from tfa_ppo import replay_buffers as buffers
from tfa_ppo.errors import UserError

EXPONENT, SAMPLE_COUNT = 0.5, 400
FRAMES = {"frame_stacks": {"observation": -1}}
EXPECTED_ERRORS = (UserError, tf.errors.InvalidArgumentError)
BOUNDARY_OPTIONS = st.sampled_from([None, "within_episodes", "pad_episodes"])
SERIALS = itertools.count()


def create_buffer(variant, batch_size, length, directory=None):
    options = {"seed": 0} | (FRAMES if "frames" in variant else {})
    options |= {"directory": directory} if "files" in variant else {}
    options |= {"priority_exponent": EXPONENT} if "prioritized" in variant else {}
    sampling_name = "Prioritized" if "prioritized" in variant else "Uniform"
    if variant == "hashed":
        return buffers.PyHashedReplayBuffer(SPEC, length)
    if variant.startswith("py"):
        return getattr(buffers, f"Py{sampling_name}ReplayBuffer")(
            SPEC, length, batch_size=batch_size, **options
        )
    return getattr(buffers, f"TF{sampling_name}ReplayBuffer")(SPEC, batch_size, length, **options)


@functools.cache
def get_cached_tf_buffers(variant):
    """Returns two TensorFlow buffers that all examples share, since they are slow to compile."""
    return create_buffer(variant, 2, 5), create_buffer(variant, 2, 5)


@functools.cache
def get_traced_method(method, variant):
    if variant.endswith(("graph", "xla")):
        return tf.function(method, autograph=False, jit_compile=variant.endswith("xla"))
    return method


class BufferStateMachine(stateful.RuleBasedStateMachine):
    def __init__(self, variant):
        super().__init__()
        self.variant, self.directory = variant, tempfile.TemporaryDirectory()
        self.prioritized, self.is_numpy_buffer = (
            "prioritized" in variant,
            not variant.startswith("tf"),
        )

    def teardown(self):
        self.directory.cleanup()

    @stateful.initialize(batch=st.integers(1, 3), length=st.integers(1, 9), seed=st.integers(0, 99))
    def create_buffers(self, batch, length, seed):
        if self.is_numpy_buffer:
            batch = 1 if self.variant == "hashed" else batch
            self.buffers = [
                create_buffer(self.variant, batch, length, self.directory.name) for _ in range(2)
            ]
        else:
            batch, length = 2, 5
            self.buffers = list(
                get_cached_tf_buffers("tf prioritized" if self.prioritized else "tf")
            )
        self.length, self.rng = length, np.random.default_rng(seed)
        self.streams = [episodes.generate_rows(self.rng, SERIALS) for _ in range(batch)]
        self.rows, self.serial_by_id = [[] for _ in range(batch)], {}
        self.clear()

    def call_method(self, name, *arguments, **keywords):
        method = getattr(self.buffers[0], name)
        return (method if self.is_numpy_buffer else get_traced_method(method, self.variant))(
            *arguments, **keywords
        )

    def generate_step(self):
        step = [next(stream) for stream in self.streams]
        self.rows = [
            [*rows, row][-self.length :] for rows, row in zip(self.rows, step, strict=True)
        ]
        self.priorities |= {int(row.action): self.max_priority for row in step}
        return stack_rows(step)

    def get_stored_serials(self):
        return {int(row.action) for rows in self.rows for row in rows}

    @stateful.rule(steps=st.integers(1, 4))
    def add(self, steps):
        for _ in range(steps):
            self.call_method("add_batch", self.generate_step())

    @stateful.rule(steps=st.sampled_from([3, 11]))
    def add_block(self, steps):
        block = stack_rows([self.generate_step() for _ in range(steps)])
        self.buffers[0].add_block(tree.map_structure(lambda leaf: leaf.swapaxes(0, 1), block))

    @stateful.precondition(lambda self: len(self.rows[0]) > 3)
    @stateful.rule()
    def clear(self):
        self.call_method("clear")
        self.rows, self.priorities, self.max_priority = [[] for _ in self.rows], {}, 1.0

    def draw_sample(self, steps, rule):
        sample = self.call_method("get_next", SAMPLE_COUNT, steps, **({rule: True} if rule else {}))
        data, info = (sample, None) if self.is_numpy_buffer and not self.prioritized else sample
        # XLA reports an empty buffer this way.
        if info is not None and not np.all(info.probabilities):
            raise UserError("nothing to draw")
        return tree.map_structure(np.asarray, data), info

    @stateful.rule(steps=st.integers(1, 4), rule=BOUNDARY_OPTIONS)
    def sample(self, steps, rule):
        if not self.is_numpy_buffer:
            steps = 2 if rule is None else 3
        expected_windows = episodes.get_expected_windows(self.rows, steps, rule)
        weights = {serial: self.priorities[serial] ** EXPONENT for serial in expected_windows}
        if not sum(weights.values()):
            with pytest.raises(EXPECTED_ERRORS):
                self.draw_sample(steps, rule)
            return
        data, info = self.draw_sample(steps, rule)
        serials = data.action[:, 0]
        probabilities = {
            serial: weight / sum(weights.values()) for serial, weight in weights.items()
        }
        episodes.assert_frequencies(serials, probabilities)
        assert_nests_equal(data, stack_rows([expected_windows[serial] for serial in serials]))
        if info is not None:
            expected = [probabilities[serial] for serial in serials]
            np.testing.assert_allclose(info.probabilities, expected, 1e-5)
        if self.prioritized:
            for row_id, serial in zip(np.asarray(info.ids), serials, strict=True):
                assert self.serial_by_id.setdefault(row_id, serial) == serial

    @stateful.precondition(lambda self: len(self.serial_by_id) >= 2)
    @stateful.rule(
        priorities=st.tuples(*[st.sampled_from([0, 0.25, 1, 9, 100])] * 2), rule=BOUNDARY_OPTIONS
    )
    def update(self, priorities, rule):
        ids = self.rng.choice(list(self.serial_by_id)[-12:], 2, replace=False)
        self.call_method("update_priorities", ids, np.array(priorities, np.float32))
        for row_id, priority in zip(ids, priorities, strict=True):
            if self.serial_by_id[row_id] in self.get_stored_serials():
                self.priorities[self.serial_by_id[row_id]] = priority
                self.max_priority = max(self.max_priority, priority)
        self.sample(2, rule)

    @stateful.precondition(lambda self: len(self.serial_by_id) >= 2)
    @stateful.rule(invalid_priority=st.sampled_from([np.nan, -1, np.inf]))
    def reject_invalid_update(self, invalid_priority):
        arguments = (
            np.array(list(self.serial_by_id)[-2:]),
            np.array([1000, invalid_priority], np.float32),
        )
        if self.variant.endswith("xla"):
            assert not self.call_method("update_priorities", *arguments)
        else:
            with pytest.raises(EXPECTED_ERRORS, match="priorities must be"):
                self.call_method("update_priorities", *arguments)
        self.sample(2, None)

    @stateful.rule(transfer_method=st.sampled_from(["state", "file", "load", "checkpoint"]))
    def transfer_state(self, transfer_method):
        (source, target), path = self.buffers, pathlib.Path(self.directory.name, "saved")
        if transfer_method == "state":
            target.set_state(source.get_state())
        elif transfer_method == "checkpoint":
            tf.train.Checkpoint(buffer=source).write(str(path))
            tf.train.Checkpoint(buffer=target).read(str(path)).assert_consumed()
        else:
            source.save(path)
            if transfer_method == "load" and self.is_numpy_buffer:
                target = buffers.load(path)
            else:
                target.restore(path)
        self.buffers = [target, source] if self.is_numpy_buffer else self.buffers
        # Copy back, to avoid compiling the second buffer's sampler.
        if not self.is_numpy_buffer:
            source.clear()
            source.set_state(target.get_state())

    @stateful.precondition(lambda self: len(self.rows[0]) == self.length)
    @stateful.rule()
    def read_during_concurrent_adds(self):
        history = [list(rows) for rows in self.rows]
        steps = [self.generate_step() for _ in range(8)]
        for env, rows in enumerate(history):
            rows += [tree.map_structure(lambda leaf, env=env: leaf[env], step) for step in steps]
        width = min(2, self.length)
        expected_windows = episodes.get_expected_windows(history, width, None)
        path = pathlib.Path(self.directory.name, "beside")
        with ThreadPoolExecutor() as pool:
            write_future = pool.submit(
                lambda: [self.call_method("add_batch", step) for step in steps]
            )
            sample_future = pool.submit(
                lambda: [self.draw_sample(width, None)[0] for _ in range(2)]
            )
            self.buffers[0].save(path)
        write_future.result()
        for data in sample_future.result():
            assert_nests_equal(
                data, stack_rows([expected_windows[serial] for serial in data.action[:, 0]])
            )
        self.buffers[1].restore(path)
        saved = tree.map_structure(np.asarray, self.buffers[1].gather_all())
        spans = episodes.get_expected_windows(history, saved.action.shape[1], None)
        assert_nests_equal(saved, stack_rows([spans[serial] for serial in saved.action[:, 0]]))

    @stateful.invariant()
    def assert_newest_rows_are_stored(self):
        assert self.buffers[0].num_frames() == len(self.get_stored_serials())
        if self.rows[0]:
            assert_nests_equal(
                self.buffers[0].gather_all(), stack_rows(list(map(stack_rows, self.rows)))
            )


NUMPY_VARIANTS = [
    "py",
    "py frames files",
    "hashed",
    "py prioritized files",
    "py prioritized frames",
]
TF_VARIANTS = ["tf", "tf xla", "tf prioritized", "tf prioritized graph", "tf prioritized xla"]


@pytest.mark.parametrize(
    "variant",
    [*NUMPY_VARIANTS, *(pytest.param(variant, marks=pytest.mark.slow) for variant in TF_VARIANTS)],
)
def test_random_call_sequences_match_list_model(variant):
    settings = hypothesis.settings(
        max_examples=10 if variant in NUMPY_VARIANTS else 3,
        stateful_step_count=25,
        phases=[hypothesis.Phase.generate],
    )
    stateful.run_state_machine_as_test(lambda: BufferStateMachine(variant), settings=settings)
