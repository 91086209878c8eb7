"""A call that is interrupted at any line either has its full effect or none."""

import contextlib
import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tree

from tests import interrupts
from tfa_ppo import replay_buffers
from tfa_ppo.specs import ArraySpec

SPEC = {"step_type": ArraySpec((), np.int32), "frames": ArraySpec((2,), np.int64)}
WRITER_FILES = ("_store.py", "_priorities.py", "_buffer.py", "_checkpointing.py", "interrupts.py")


def call_with_interrupt(function, line_index):
    """Raises `KeyboardInterrupt` at the buffers' `line_index`th line. Returns whether it did."""
    return interrupts.call_with_interrupt(
        function, line_index, lambda code: code.co_filename.endswith(WRITER_FILES)
    )


def assert_all_or_nothing(make_buffer, mutate, read, line_stride=1):
    def read_values(buffer):
        return [np.asarray(leaf).tolist() for leaf in tree.flatten(read(buffer))]

    expected = [read_values(make_buffer())]
    mutate(buffer := make_buffer())
    expected.append(read_values(buffer))
    for line_index in itertools.count(0, line_stride):
        buffer = make_buffer()
        if not call_with_interrupt(lambda: mutate(buffer), line_index):  # noqa: B023
            break
        assert read_values(buffer) in expected, f"interrupted at line event {line_index}"
    assert line_index > line_stride


def make_block(start, stop):
    step_indices = np.arange(start, stop)[None]
    return {
        "step_type": np.int32(step_indices % 3),
        "frames": step_indices[..., None] + np.arange(2),
    }


def make_step(step_index):
    return {name: leaf[:, 0] for name, leaf in make_block(step_index, step_index + 1).items()}


def make_ring(buffer_class, start=0, stop=6, **options):
    buffer = buffer_class(SPEC, capacity=4, seed=start, **options)
    buffer.add_block(make_block(start, stop))
    buffer.get_next(seed=0)
    return buffer


def read_ring(buffer):
    # Equal frame stacks can have different encodings, so compare the decoded rows.
    state = buffer.get_state() | {"items": buffer.gather_all()}
    sample = buffer.get_next(20, seed=0) if buffer.num_frames() else ()
    buffer.add_batch(make_step(7))
    return state, sample, buffer.gather_all(), buffer.get_next(20, seed=0)


@pytest.mark.parametrize(
    ("buffer_class", "options"),
    [
        (replay_buffers.PyUniformReplayBuffer, {}),
        (replay_buffers.PyPrioritizedReplayBuffer, {"frame_stacks": {"frames": 0}}),
    ],
)
@pytest.mark.parametrize("method", ["add_batch", "add_block", "clear", "set_state"])
def test_numpy_ring_write_is_atomic(buffer_class, options, method):
    arguments = {
        "add_batch": [make_step(6)],
        "add_block": [make_block(6, 9)],
        "clear": [],
        "set_state": [make_ring(buffer_class, 20, 25).get_state()],
    }[method]
    assert_all_or_nothing(
        lambda: make_ring(buffer_class, **options),
        lambda buffer: getattr(buffer, method)(*arguments),
        read_ring,
    )


@pytest.mark.parametrize(
    "mutate",
    [
        lambda buffer: buffer.update_priorities([3, 4], [9.0, 0.0]),
        lambda buffer: buffer.get_next(1, 3, within_episodes=True, seed=0),
    ],
)
def test_interrupt_keeps_sum_tree_consistent_with_priorities(mutate):
    assert_all_or_nothing(
        lambda: make_ring(replay_buffers.PyPrioritizedReplayBuffer), mutate, read_ring
    )


def test_signal_during_add_does_not_leave_lock_held():
    buffer, step = make_ring(replay_buffers.PyUniformReplayBuffer), make_step(6)
    # A settrace interrupt cannot reach the instruction between `__enter__` and the `with` body.
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for _ in range(1000):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 5e-5)
                for _ in range(1000):
                    buffer.add_batch(step)
                signal.setitimer(signal.ITIMER_REAL, 0)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(buffer._store.lock.acquire, blocking=False).result()


def test_second_interrupt_of_restore_leaves_buffer_empty(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    buffer = make_ring(replay_buffers.PyUniformReplayBuffer)
    state = buffer.get_state()
    monkeypatch.setattr(buffer._store, "add_block", interrupt)
    with pytest.raises(KeyboardInterrupt):
        buffer.set_state(state)
    assert buffer.num_frames() == 0


def test_tf_restore_is_atomic():
    buffer = replay_buffers.TFPrioritizedReplayBuffer(SPEC, 1, 4)
    old_state, new_state = (
        make_ring(replay_buffers.PyPrioritizedReplayBuffer, start, start + 5).get_state()
        for start in (0, 20)
    )
    new_state["priorities"]["values"] /= 2

    def reset_buffer():
        buffer.set_state(old_state)
        return buffer

    assert_all_or_nothing(
        reset_buffer, lambda _: buffer.set_state(new_state), lambda _: buffer.get_state(), 5
    )


def make_episodic(step_count=3):
    buffer = replay_buffers.EpisodicReplayBuffer(
        SPEC,
        capacity=2,
        begin_episode_fn=lambda items: items["step_type"] == 0,
        end_episode_fn=lambda items: items["step_type"] == 2,
    )
    writer = replay_buffers.StatefulEpisodicReplayBuffer(buffer, 2)
    for step_index in range(step_count):
        add_episodic_step(writer, step_index)
    return writer


def add_episodic_step(writer, step_index):
    writer.add_batch({name: leaf.repeat(2, 0) for name, leaf in make_step(step_index).items()})


@pytest.mark.parametrize("method", ["add_batch", "set_state"])
def test_episodic_write_is_atomic_with_its_episode_ids(method):
    writer = make_episodic()
    old_state, new_state = writer.get_state(), make_episodic(5).get_state()

    def reset_writer():
        writer.set_state(old_state)
        return writer

    def mutate(writer):
        add_episodic_step(writer, 3) if method == "add_batch" else writer.set_state(new_state)

    assert_all_or_nothing(reset_writer, mutate, lambda writer: writer.get_state())


@pytest.mark.parametrize("method", ["insert", "merge", "clear"])
def test_ppo_buffer_write_is_atomic(method):
    def make_buffer():
        buffer = replay_buffers.PPOBuffer((), (), 4)
        buffer.insert(1, 1, 1, 0, 1, 1)
        return buffer

    def read(buffer):
        buffer.insert(3, 3, 3, 0, 3, 3)
        return buffer.rollout()

    arguments = {"insert": [2, 2, 2, 0, 2, 2], "merge": [make_buffer().rollout()], "clear": []}
    assert_all_or_nothing(make_buffer, lambda x: getattr(x, method)(*arguments[method]), read)
