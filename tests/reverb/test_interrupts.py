"""Ctrl-C at any line of an insert or a sample leaves a consistent table and writer."""

import itertools
import linecache
import sys
from concurrent import futures
from pathlib import Path

import pytest

from tests import interrupts
from tests.reverb.helpers import drain_table, sample_item
from tfa_ppo import reverb
from tfa_ppo.reverb import rate_limiters, selectors

PACKAGE_DIRECTORY = str(Path(reverb.__file__).parent)


def call_with_interrupt(function, line_index):
    """Raises `KeyboardInterrupt` at Reverb's `line_index`th line. Returns whether it did."""

    def is_traced(code):
        is_excluded = code.co_name == "__del__" or code.co_qualname == "Step.__init__"
        return code.co_filename.startswith(PACKAGE_DIRECTORY) and not is_excluded

    def is_interruptible(frame):
        # Python runs no signal handler between a `with` body and the release of its lock.
        return "lock:" not in linecache.getline(frame.f_code.co_filename, frame.f_lineno)

    return interrupts.call_with_interrupt(function, line_index, is_traced, is_interruptible)


@pytest.mark.parametrize(
    ("sampler", "limiter"),
    [
        (selectors.Fifo(), rate_limiters.Queue(3)),
        (selectors.Prioritized(1), rate_limiters.MinSize(1)),
        (selectors.MinHeap(), rate_limiters.MinSize(1)),
    ],
)
@pytest.mark.parametrize("operation", ["insert", "sample"])
def test_interrupted_call_has_full_effect_or_none(start_server, sampler, limiter, operation):
    def create_table():
        table, client = start_server(
            sampler, max_size=3, limiter=limiter, max_times_sampled=1, seed=0
        )
        writer = client.trajectory_writer(1)

        def insert(value=4):
            writer.append(value)
            writer.create_item("t", value, writer.history[-1])

        for value in (1, 2, 3):
            insert(value)
        return (
            table,
            client,
            insert,
            insert if operation == "insert" else lambda: sample_item(client),
        )

    def read_values(table, client, insert):
        values = sorted(drain_table(table, client))
        assert (table.info.current_size, table.info.num_episodes) == (0, 0)
        for value in (5, 6, 7):
            insert(value)
        assert sorted(drain_table(table, client)) == [5, 6, 7]
        return values

    *state, call = create_table()
    call()
    expected = [[1, 2, 3], read_values(*state)]
    for line_index in itertools.count():
        *state, call = create_table()
        if not call_with_interrupt(call, line_index):
            break
        assert read_values(*state) in expected, f"interrupted at line event {line_index}"
    assert line_index > 20


def test_interrupted_append_leaves_no_unwritten_step(start_server):
    _, client = start_server()
    for line_index in itertools.count():
        writer = client.trajectory_writer(3)
        writer.append(1)
        if not call_with_interrupt(lambda: writer.append(2), line_index):  # noqa: B023
            break
        writer.append(3)
        assert writer.history[:].numpy().tolist() in ([1, 3], [1, 2, 3])


def test_interrupt_after_acquire_releases_lock(start_server):
    def interrupt_after_acquire(_, event, function):
        if event == "c_return" and function == table.internal_table.lock.acquire:
            raise KeyboardInterrupt

    table, client = start_server()
    client.insert(0, {"t": 1})
    sys.setprofile(interrupt_after_acquire)
    try:
        with pytest.raises(KeyboardInterrupt):
            sample_item(client)
    finally:
        sys.setprofile(None)
    with futures.ThreadPoolExecutor(1) as executor:
        assert executor.submit(table.internal_table.sample, 1).result() is not None
