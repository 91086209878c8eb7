"""Blocked calls resume or raise on deadlock, and do not prevent the process from exiting."""

import contextlib
import io
import logging.handlers
import multiprocessing
import queue
import subprocess
import sys
import threading
import time
from concurrent import futures
from multiprocessing.pool import ThreadPool

import pytest
import rich.console
import rich.live
import tensorflow as tf
from tensorflow.python.data.experimental.ops import testing

from tests.reverb.helpers import sample_item
from tfa_ppo import reverb
from tfa_ppo._env_runtime.watchdog import Watchdog
from tfa_ppo.reverb import _waiting

pytestmark = pytest.mark.usefixtures("short_deadlock_delay")
SLOW_CALL_SECONDS = 0.6


def create_value_dataset(client, max_in_flight=1, **options):
    dataset = reverb.TrajectoryDataset(
        client.server_address, "t", tf.int64, [1], max_in_flight, **options
    )
    return dataset.map(lambda sample: sample.data[0])


def test_deadlocked_sample_and_insert_raise(start_server):
    _, client = start_server(limiter=reverb.rate_limiters.Queue(1), max_times_sampled=1)
    with (
        futures.ThreadPoolExecutor(1) as pool,
        pytest.raises(reverb.DeadlockError, match="0 items"),
    ):
        pool.submit(sample_item, client).result()
    client.insert(0, {"t": 1})
    with pytest.raises(reverb.DeadlockError, match="an insert needs more samples"):
        client.insert(1, {"t": 1})


def test_sample_waits_for_busy_thread_pool_and_raises_if_idle(start_server):
    _, client = start_server(max_times_sampled=1)
    with ThreadPool(1) as pool:
        pool.apply_async(lambda: time.sleep(SLOW_CALL_SECONDS) or client.insert(7, {"t": 1}))
        assert sample_item(client).data[0] == 7
        with pytest.raises(reverb.DeadlockError):
            pool.apply(sample_item, (client,))


@contextlib.contextmanager
def start_idle_process_executor():
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(int).result()
        yield


@pytest.mark.parametrize(
    "start_threads",
    [
        lambda: contextlib.closing(Watchdog(60)),
        lambda: rich.live.Live(console=rich.console.Console(file=io.StringIO())),
        lambda: multiprocessing.get_context("spawn").Pool(1),
        start_idle_process_executor,
        lambda: logging.handlers.QueueListener(queue.SimpleQueue()),
    ],
    ids=["watchdog", "progress_bar", "process_pool", "process_executor", "log_listener"],
)
def test_deadlock_is_reported_despite_service_threads(start_threads):
    waiter = _waiting.Waiter(lambda: "no items", None)
    deadline = time.monotonic() + 20
    with start_threads(), pytest.raises(reverb.DeadlockError):
        waiter.wait_until(lambda: time.monotonic() > deadline)


def insert_after_executor_task(insert):
    with futures.ThreadPoolExecutor(1) as executor:
        executor.submit(time.sleep, SLOW_CALL_SECONDS).result()
    insert()


def insert_after_pool_task(insert):
    with ThreadPool(1) as pool:
        pool.apply(time.sleep, (SLOW_CALL_SECONDS,))
    insert()


def insert_after_thread_join(insert):
    thread = threading.Thread(target=time.sleep, args=(SLOW_CALL_SECONDS,))
    thread.start()
    thread.join()
    insert()


def insert_after_dataset_read(insert):
    delay = testing.sleep(int(SLOW_CALL_SECONDS * 1e6))
    next(iter(tf.data.Dataset.range(1).apply(delay)))
    insert()


@pytest.mark.parametrize(
    "produce",
    [
        insert_after_executor_task,
        insert_after_pool_task,
        insert_after_thread_join,
        insert_after_dataset_read,
    ],
)
def test_sample_waits_for_thread_in_native_call(start_server, produce):
    _, client = start_server()
    producer = threading.Thread(target=produce, args=(lambda: client.insert(7, {"t": 1}),))
    producer.start()
    try:
        assert sample_item(client).data[0] == 7
    finally:
        producer.join()


def test_server_wait_raises_if_no_other_thread_can_run():
    server = reverb.Server([reverb.Table.queue("t", 1)])
    with pytest.raises(reverb.DeadlockError, match=r"docs/distributed\.md"):
        server.wait()
    threading.Timer(0.01, server.stop).start()
    server.wait()


@pytest.mark.parametrize(("prefetch", "traced"), [(False, False), (True, False), (True, True)])
def test_deadlocked_dataset_read_raises_and_can_be_retried(start_server, prefetch, traced):
    _, client = start_server()
    iterator = iter(
        create_value_dataset(client).prefetch(1) if prefetch else create_value_dataset(client)
    )
    read = tf.function(iterator.get_next) if traced else iterator.get_next
    with pytest.raises(tf.errors.InvalidArgumentError, match="No thread can end this wait"):
        read()
    client.insert(7, {"t": 1})
    assert read() == 7


def test_sample_waits_for_slow_producer_thread(start_server):
    _, client = start_server(max_times_sampled=1)
    for read in (lambda: sample_item(client).data[0], iter(create_value_dataset(client)).get_next):
        threading.Timer(SLOW_CALL_SECONDS, client.insert, (7, {"t": 1})).start()
        assert read() == 7


def test_blocked_prefetch_waits_for_main_thread_and_can_be_deleted(start_server):
    _, client = start_server(max_times_sampled=1)
    iterator = iter(create_value_dataset(client).prefetch(1))
    slow_graph = tf.function(
        lambda: tf.numpy_function(lambda: time.sleep(SLOW_CALL_SECONDS) or True, [], tf.bool)
    )
    for blocking_call in (lambda: None, lambda: time.sleep(SLOW_CALL_SECONDS), slow_graph):
        blocking_call()
        client.insert(7, {"t": 1})
        assert next(iterator) == 7
    del iterator
    client.insert(8, {"t": 1})
    assert sample_item(client).data[0] == 8


def test_short_queue_delivers_all_items_from_producers_to_batched_dataset(start_server):
    _, client = start_server(limiter=reverb.rate_limiters.Queue(3), max_times_sampled=1)
    with futures.ThreadPoolExecutor(4) as pool:
        for value in range(200):
            pool.submit(client.insert, value, {"t": 1})
        batches = list(create_value_dataset(client, 10, max_samples=200).batch(10).prefetch(2))
    assert sorted(tf.concat(batches, 0).numpy()) == list(range(200))


def test_server_stop_aborts_blocked_read(start_server):
    server = reverb.Server([reverb.Table.queue("t", 1)])
    iterator = iter(create_value_dataset(server.localhost_client()))
    threading.Timer(0.05, server.stop).start()
    with pytest.raises(tf.errors.InvalidArgumentError, match="was stopped"):
        next(iterator)


PROGRAM = """
import threading
import tensorflow as tf
from tfa_ppo import reverb

server = reverb.Server([reverb.Table.queue("t", 9)])
client = server.localhost_client()
dataset = reverb.TrajectoryDataset(client.server_address, "t", tf.int64, [1], 1)
endless = tf.data.Dataset.counter().flat_map(lambda _: dataset.take(1))
iterators = [iter(each.prefetch(3)) for each in (dataset, endless)]
for iterator in iterators:
    for _ in range(9):
        client.insert(0, {"t": 1})
    next(iterator)
    client.reset("t")
threading.Thread(target=lambda: list(client.sample("t", 99)), daemon=True).start()
"""


@pytest.mark.slow
def test_process_exits_cleanly_with_blocked_readers():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, timeout=120)
    assert (result.returncode, b"Traceback" in result.stderr) == (0, False), result.stderr.decode()
