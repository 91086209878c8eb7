"""Selectors, rate limiters and addresses."""

import collections
import gc
import importlib
import math
import pickle
import socket

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.reverb.helpers import drain_table, sample_item
from tfa_ppo import reverb
from tfa_ppo.errors import UserError
from tfa_ppo.reverb import rate_limiters, selectors

# The entry that each selector selects from a list in insertion order.
REFERENCE_SELECTORS = {
    selectors.Fifo(): lambda entries: entries[0],
    selectors.Lifo(): lambda entries: entries[-1],
    selectors.MinHeap(): lambda entries: min(
        entries, key=lambda entry: (entry["priority"], entry["set_at"])
    ),
    selectors.MaxHeap(): lambda entries: min(
        entries, key=lambda entry: (-entry["priority"], entry["set_at"])
    ),
}
CALLS = st.sampled_from(["insert"] * 5 + ["sample"] * 4 + ["update", "update", "delete", "reset"])


@given(
    sampler=st.sampled_from(list(REFERENCE_SELECTORS)),
    remover=st.sampled_from(list(REFERENCE_SELECTORS)),
    max_size=st.integers(2, 4),
    max_times_sampled=st.integers(0, 2),
    calls=st.lists(st.tuples(CALLS, st.integers(0, 2)), min_size=20, max_size=60),
)
def test_table_matches_list_model(sampler, remover, max_size, max_times_sampled, calls):
    table = reverb.Table(
        "t", sampler, remover, max_size, rate_limiters.MinSize(2), max_times_sampled
    )
    server = reverb.Server([table])
    client, entries, last_entry, last_key = server.localhost_client(), [], {}, 0
    for call_index, (call, priority) in enumerate(calls):
        if call == "insert":
            client.insert(call_index, {"t": priority})
            entries.append(
                {"value": call_index, "priority": priority, "set_at": call_index, "times": 0}
            )
            if len(entries) > max_size:
                entries.remove(REFERENCE_SELECTORS[remover](entries))
        elif call == "sample" and len(entries) >= 2:
            last_entry, (info, data) = REFERENCE_SELECTORS[sampler](entries), sample_item(client)
            last_entry["times"], last_key = last_entry["times"] + 1, info.key
            assert data[0].tolist() == [last_entry["value"]]
            assert info[1:] == (1.0, len(entries), last_entry["priority"], last_entry["times"])
            if last_entry["times"] == max_times_sampled:
                entries.remove(last_entry)
        elif call == "update":
            client.mutate_priorities("t", {last_key: priority})
            last_entry.update(priority=priority, set_at=call_index)
        elif call == "delete":
            client.mutate_priorities("t", deletes=[last_key])
            entries = [entry for entry in entries if entry is not last_entry]
        elif call == "reset":
            client.reset("t")
            entries = []
        assert table.info.current_size == table.info.num_episodes == len(entries)
        assert table.can_sample(1) == (len(entries) >= 2)


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (selectors.Uniform(), [1, 1, 1, 1]),
        (selectors.Prioritized(0.5), [0, 1, 2, 5]),
        (selectors.Prioritized(0), [0, 1, 1, 1]),
    ],
)
def test_sample_frequencies_match_weights_after_removals_and_updates(
    start_server, sampler, weights
):
    _, client = start_server(sampler, max_size=4)
    for value, priority in enumerate([9, 9, 9, 0, 1, 4, 9], -3):
        client.insert(value, {"t": priority})
    key = next(s.info.key for (s,) in client.sample("t", 1000) if s.data[0] == 3)
    client.mutate_priorities("t", {key: 25})
    samples = [step for (step,) in client.sample("t", 2000)]
    probabilities = np.divide(weights, sum(weights))
    values = [int(step.data[0]) for step in samples]
    np.testing.assert_allclose(np.bincount(values) / 2000, probabilities, atol=0.05)
    np.testing.assert_allclose([step.info.probability for step in samples], probabilities[values])


def test_zero_priority_items_are_sampled_last(start_server):
    table, client = start_server(selectors.Prioritized(1), max_times_sampled=1)
    for priority in (0, 3, 0):
        client.insert(priority, {"t": priority})
    assert drain_table(table, client) == [[3], [0], [0]]


@pytest.mark.parametrize(("exponent", "priority"), [(1, 5e-324), (2, 1e-200)])
def test_tiny_priority_is_drawn_before_priority_zero(start_server, exponent, priority):
    _, client = start_server(selectors.Prioritized(exponent))
    client.insert(0, {"t": 0})
    client.insert(1, {"t": priority})
    assert {int(step.data[0]) for (step,) in client.sample("t", 30)} == {1}


def test_seed_determines_samples(start_server):
    def sample_values(**options):
        _, client = start_server(selectors.Uniform(), **options)
        for value in range(20):
            client.insert(value, {"t": 1})
        return [int(step.data[0]) for (step,) in client.sample("t", 20)]

    assert sample_values(seed=1) == sample_values(seed=1) != sample_values(seed=2)
    tf.random.set_seed(5)
    first, second = sample_values(), sample_values()
    tf.random.set_seed(5)
    assert sample_values() == first != second


@pytest.mark.parametrize(
    ("factory_name", "order"), [("queue", [0, 1, 2, 3]), ("stack", [1, 2, 3, 0])]
)
def test_full_queue_or_stack_defers_inserts_without_loss(factory_name, order):
    table = getattr(reverb.Table, factory_name)("t", 2)
    server = reverb.Server([table])
    client = server.localhost_client()
    writer = client.trajectory_writer(1)
    for value in range(4):
        writer.append(value)
        writer.create_item("t", 1, writer.history[-1])
    assert (table.info.current_size, table.can_insert(1)) == (2, False)
    writer.flush(block_until_num_items=2)
    with pytest.raises(reverb.DeadlineExceededError, match="holds 2 items"):
        writer.flush(timeout_ms=10)
    assert drain_table(table, client) == order
    writer.flush(timeout_ms=0)


def test_ratio_limiter_blocks_inserts_and_samples_at_error_buffer(start_server):
    table, client = start_server(limiter=rate_limiters.SampleToInsertRatio(2, 3, error_buffer=4))
    call_counts = collections.Counter()
    while table.can_insert(1):
        assert table.can_sample(1) == (call_counts["inserts"] >= 3)
        client.insert(0, {"t": 1})
        call_counts["inserts"] += 1
    while table.can_sample(1):
        sample_item(client)
        call_counts["samples"] += 1
    # The difference falls from 6 + 4 to 6 - 4.
    assert call_counts == {"inserts": 5, "samples": 8}
    client.reset("t")
    assert table.can_insert(5)
    assert not table.can_insert(6)


def test_replace_returns_empty_table_with_overridden_settings(start_server):
    table, client = start_server(selectors.Prioritized(0.5), max_times_sampled=3)
    client.insert(0, {"t": 1})
    info = table.replace(name="u", max_size=7).info
    assert (info.name, info.max_size, info.max_times_sampled, info.current_size) == ("u", 7, 3, 0)
    assert info.sampler_options == selectors.Prioritized(0.5)


@pytest.mark.parametrize("priority", [-1, math.nan, math.inf, 1e200])
def test_invalid_priority_raises_and_leaves_table_unchanged(start_server, priority):
    table, client = start_server(selectors.Prioritized(2))
    client.insert(0, {"t": 1})
    key = sample_item(client).info.key
    with pytest.raises(UserError, match="priorit"):
        client.insert(1, {"t": priority})
    with pytest.raises(UserError, match="priorit"):
        client.mutate_priorities("t", {key: priority}, deletes=[key])
    assert (table.info.current_size, sample_item(client).info.priority) == (1, 1)


@pytest.mark.parametrize(
    ("create_object", "message"),
    [
        (lambda: reverb.Table.queue("", 1), "name"),
        (lambda: reverb.Table.queue("t", 0), "size"),
        (lambda: reverb.Table.queue("t", 1, extensions=[object()]), "extensions"),
        (lambda: reverb.Table.queue("t", 1, signature={"a": 1}), "signature"),
        (lambda: reverb.Table.queue("t", 1).replace(sampler=selectors.Fifo), "sampler"),
        (lambda: reverb.Server([]), "at least one"),
        (lambda: reverb.Server([reverb.Table.queue("t", 1)] * 2), "named 't'"),
        (lambda: rate_limiters.MinSize(0), "min_size_to_sample"),
        (lambda: rate_limiters.SampleToInsertRatio(4, 1, 3), "error_buffer"),
        (lambda: rate_limiters.SampleToInsertRatio(1, 1, (5, 9)), "error_buffer"),
        (lambda: selectors.Prioritized(-1), "priority_exponent"),
    ],
)
def test_invalid_setting_raises(create_object, message):
    with pytest.raises(UserError, match=message):
        create_object()


def test_client_accepts_only_local_server_address_and_opens_no_socket(monkeypatch):
    for name in ("socket", "getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("It used the network."))
    server = reverb.Server([reverb.Table.queue("t", 1)])
    port = server.port
    for host in ("localhost", "127.0.0.1", "[::1]"):
        assert list(reverb.Client(f"{host}:{port}").server_info()) == ["t"]
    for address in (
        f"replay.invalid:{port}",
        f"localhost:{port + 1}",
        f"localhost {port}",
        "",
        None,
    ):
        with pytest.raises(UserError, match=r"docs/distributed\.md"):
            reverb.Client(address)
    with pytest.raises(UserError, match="taken"):
        reverb.Server([reverb.Table.queue("t", 1)], port)


def test_garbage_collected_server_stops_and_releases_port():
    server = reverb.Server([reverb.Table.queue("t", 1)])
    port, client = server.port, pickle.loads(pickle.dumps(server.localhost_client()))
    del server
    gc.collect()
    with pytest.raises(reverb.ReverbError, match="no longer referred to"):
        client.insert(0, {"t": 1})
    server = reverb.Server([reverb.Table.queue("u", 1)], port)
    assert list(client.server_info()) == ["u"]
    server.stop()


def test_unsupported_api_error_names_alternative():
    with pytest.raises(AttributeError, match="trajectory_writer"):
        _ = reverb.structured
    with pytest.raises(ModuleNotFoundError, match="trajectory_writer"):
        importlib.import_module("tfa_ppo.reverb.structured_writer")
