"""Tests of the observers, `ReverbReplayBuffer` and Reverb's datasets."""

import numpy as np
import pytest
import tensorflow as tf

from tests.reverb.helpers import FIRST, LAST, SPEC, create_rows, drain_table, sample_item
from tfa_ppo import reverb
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers import reverb_replay_buffer, reverb_utils
from tfa_ppo.specs import ArraySpec
from tfa_ppo.utils import common

TrajectoryObserver = reverb_utils.ReverbAddTrajectoryObserver
SequenceObserver = reverb_utils.ReverbTrajectorySequenceObserver
EpisodeObserver = reverb_utils.ReverbAddEpisodeObserver
PAD = {"pad_end_of_episodes": True}
TILE = {**PAD, "tile_end_of_episodes": True}


def write_rows(client, observer_class, rows, *arguments, **options):
    """Passes `rows` to a new observer of table "t", and returns the observer."""
    observer = observer_class(client, "t", *arguments, **options)
    for row in rows:
        observer(row)
    return observer


def create_buffer(client, length, spec=SPEC, **options):
    options = {"server_address": client.server_address, "rate_limiter_timeout_ms": 0, **options}
    return reverb_replay_buffer.ReverbReplayBuffer(spec, "t", length, **options)


def get_observations(dataset):
    return [data.observation.numpy().tolist() for data, _ in dataset]


@pytest.mark.parametrize(
    ("observer_class", "options", "items"),
    [
        (TrajectoryObserver, {}, [[3, 4, 5], [4, 5, 6]]),
        (TrajectoryObserver, PAD, [[1, 2, 0], [3, 4, 5], [4, 5, 6]]),
        (TrajectoryObserver, {**TILE, "stride_length": 2}, [[1, 2, 0], [3, 4, 5], [5, 6, 0]]),
        (
            TrajectoryObserver,
            TILE,
            [[1, 2, 0], [2, 0, 0], [3, 4, 5], [4, 5, 6], [5, 6, 0], [6, 0, 0]],
        ),
        (SequenceObserver, {"stride_length": 2}, [[1, 2, 3], [3, 4, 5]]),
        (EpisodeObserver, {"bypass_partial_episodes": True}, [[1, 2]]),
    ],
)
def test_observers_write_expected_items_for_two_episodes(
    start_server, observer_class, options, items
):
    table, client = start_server(max_times_sampled=1)
    write_rows(client, observer_class, create_rows(1, 3), 3, **options).close()
    assert drain_table(table, client, leaf_index=1) == items


def stack_rows(*rows_by_env):
    stack = lambda *leaves: np.stack(leaves)  # noqa: E731
    return [tf.nest.map_structure(stack, *row) for row in zip(*rows_by_env, strict=True)]


@pytest.mark.parametrize(
    ("observer_class", "options"),
    [(TrajectoryObserver, PAD), (SequenceObserver, PAD), (EpisodeObserver, {})],
)
@pytest.mark.parametrize("batch_size", [1, 2])
def test_batched_rows_give_same_items_as_one_observer_per_environment(
    start_server, observer_class, options, batch_size
):
    offset_rows = [row._replace(observation=row.observation + 10) for row in create_rows(2, 2)]
    rows_by_env = [create_rows(1, 3)[:5], offset_rows[:5]][:batch_size]
    table, client = start_server(max_times_sampled=1)
    for env_rows in rows_by_env:
        write_rows(client, observer_class, env_rows, 4, **options).reset()
    expected = sorted(drain_table(table, client, leaf_index=1))
    observer = write_rows(client, observer_class, stack_rows(*rows_by_env), 4, **options)
    with pytest.raises(UserError, match=r"shape \(3,\)"):
        observer(stack_rows(*[create_rows(1)] * 3)[0])
    observer.reset()
    assert sorted(drain_table(table, client, leaf_index=1)) == expected


def test_batched_rows_are_not_unstacked_if_data_spec_is_batched(start_server):
    _, client = start_server(max_times_sampled=1)
    batched_spec = tf.nest.map_structure(lambda spec: tf.TensorSpec([2], spec.dtype), SPEC)
    buffer = create_buffer(client, 2, batched_spec)
    write_rows(client, SequenceObserver, stack_rows(create_rows(1), create_rows(1)), 2)
    assert get_observations(buffer.as_dataset()) == [[[1, 1], [2, 2]]]


def test_padding_is_boundary_rows_of_zeros(start_server):
    _, client = start_server()
    write_rows(client, TrajectoryObserver, create_rows(1), 3, **PAD)
    assert [leaf[-1] for leaf in sample_item(client).data] == [LAST, 0, 0, FIRST, 0, 0]


def test_reset_writes_no_duplicate_and_raises_on_incomplete_item(start_server):
    table, client = start_server(max_times_sampled=1)
    observer = write_rows(client, TrajectoryObserver, create_rows(9)[:3], 2)
    observer.reset()
    assert drain_table(table, client, leaf_index=1) == [[1, 2], [2, 3]]
    observer(create_rows(9)[3])
    with pytest.raises(UserError, match="not enough steps"):
        observer.reset()


def test_episode_observer_writes_at_boundary_or_reset_and_rejects_long_episode(start_server):
    table, client = start_server(max_times_sampled=1)
    observer = write_rows(client, EpisodeObserver, create_rows(2, 5)[:5], 3)
    observer.update_priority(4)
    observer.reset()
    assert [
        (s.data[1].tolist(), s.info.priority) for s in (sample_item(client), sample_item(client))
    ] == [
        ([1, 2, 3], 1),
        ([4, 5], 4),
    ]
    observer(create_rows(2)[0])
    observer.close()
    with pytest.raises(UserError, match="closed"):
        observer(create_rows(2)[0])
    observer.open()
    for row in create_rows(2):
        observer(row)
    assert drain_table(table, client, leaf_index=1) == [[1, 2, 3]]
    with pytest.raises(UserError, match="max_sequence_length=3"):
        write_rows(client, EpisodeObserver, create_rows(3), 3)


def test_observer_subclass_feeds_traced_reader_that_recreates_dataset(start_server):
    class RolloutObserver(TrajectoryObserver):
        def __call__(self, row):
            self._writer.append(row)
            self._cached_steps += 1
            self._write_cached_steps()

    table, client = start_server(max_times_sampled=1)
    buffer = create_buffer(client, 3)

    def double_observation(sequence):
        return sequence.replace(observation=2 * sequence.observation)

    def take_one_batch(_):
        return buffer.as_dataset(1, sequence_preprocess_fn=double_observation).take(1)

    write_rows(client, RolloutObserver, create_rows(1, 3, 2), 3, 3)
    options = buffer.as_dataset().options()
    iterator = iter(tf.data.Dataset.counter().flat_map(take_one_batch).with_options(options))
    read = common.function(lambda: next(iterator)[0].observation)
    assert [read().numpy().tolist() for _ in range(2)] == [[[2, 4, 6]], [[8, 10, 12]]]
    assert table.info.current_size == buffer.num_frames() == 1
    buffer.clear()
    assert buffer.num_frames() == 0


@pytest.mark.parametrize("length", [4, None])
@pytest.mark.parametrize(("batch", "steps"), [(None, None), (2, None), (2, 4), (3, 2), (None, 1)])
def test_single_pass_yields_rows_in_order_with_info_per_step(start_server, length, batch, steps):
    _, client = start_server(max_times_sampled=1)
    write_rows(client, SequenceObserver, create_rows(23), 4, 4)
    dataset = create_buffer(client, length).as_dataset(batch, steps, single_deterministic_pass=True)
    outer_shape = [batch] if batch else []
    data_spec, info_spec = dataset.element_spec
    assert data_spec.reward.shape.as_list() == info_spec.key.shape.as_list()
    assert data_spec.reward.shape.as_list() == [*outer_shape, steps or length]
    data, info = tf.nest.map_structure(lambda *leaves: np.stack(leaves), *dataset)
    expected = np.arange(24).reshape(-1, *outer_shape, steps or 4)
    np.testing.assert_array_equal(data.observation, expected + 1)
    np.testing.assert_array_equal(info.table_size, 6 - expected // 4)


def test_episode_windows_are_shuffled_and_drop_remainder(start_server):
    _, client = start_server(max_times_sampled=1)
    write_rows(client, EpisodeObserver, create_rows(2, 19), 20)
    windows = get_observations(create_buffer(client, None).as_dataset(num_steps=2))
    assert windows != sorted(windows) == [[1, 2], *([n, n + 1] for n in range(4, 24, 2))]


def test_dataset_samples_no_item_beyond_batch(start_server):
    table, client = start_server(limiter=reverb.rate_limiters.Queue(9), max_times_sampled=1)
    write_rows(client, SequenceObserver, create_rows(8), 1)
    buffer = create_buffer(client, 1)
    assert get_observations(buffer.as_dataset(4).take(1)) == [[[1], [2], [3], [4]]]
    assert get_observations(buffer.as_dataset().take(1)) == [[5]]
    assert table.info.current_size == 4


def test_traced_step_updates_priorities_of_prefetched_samples(start_server):
    _, client = start_server(reverb.selectors.Prioritized(1))
    write_rows(client, TrajectoryObserver, create_rows(4), 2)
    buffer = create_buffer(client, 2)
    iterator = iter(buffer.as_dataset(64, 2, num_parallel_calls=3).prefetch(2))

    @common.function
    def step():
        data, info = next(iterator)
        buffer.update_priorities(info.key[:, 0], tf.cast(data.observation[:, 0] == 3, tf.float32))
        return data.observation

    assert len(np.unique(step(), axis=0)) == 4
    assert np.unique([step() for _ in range(6)][-1], axis=0).tolist() == [[3, 4]]


def test_batch_combines_nested_and_string_items_of_different_writers(start_server):
    _, client = start_server(max_times_sampled=1)
    client.insert({"a": ["é", np.ones(2, np.uint8)]}, {"t": 1})
    client.insert([b"x\0", np.zeros(2, np.uint8)], {"t": 1})
    spec = {"a": [tf.TensorSpec([], tf.string), ArraySpec([2], np.uint8)]}
    ((data, _),) = create_buffer(client, 1, spec).as_dataset(2).as_numpy_iterator()
    assert [leaf.tolist() for leaf in data["a"]] == [
        [["é".encode()], [b"x\0"]],
        [[[1, 1]], [[0, 0]]],
    ]


def test_spec_mismatch_error_names_field(start_server):
    _, client = start_server()
    write_rows(client, TrajectoryObserver, create_rows(4), 2)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"`step_type` as int32 of shape \(2,"):
        next(iter(create_buffer(client, 3).as_dataset()))
    spec = SPEC._replace(action=tf.TensorSpec([], tf.int32))
    with pytest.raises(tf.errors.InvalidArgumentError, match="`action` as int64"):
        next(iter(create_buffer(client, 2, spec).as_dataset()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda client: create_buffer(client, 2).as_dataset(num_steps=4), "num_steps > sequence"),
        (lambda client: create_buffer(client, 3).as_dataset(num_steps=2), "not a multiple"),
        (lambda client: create_buffer(client, 2).as_dataset(seed=1), "seed"),
        (
            lambda c: create_buffer(c, 2).as_dataset(single_deterministic_pass=True),
            "not deterministic",
        ),
        (lambda client: create_buffer(client, 2, server_address=None), "exactly one"),
        (lambda client: create_buffer(client, 2, server_address="replay.invalid:1"), "distributed"),
        (
            lambda client: TrajectoryObserver(client, "t", 2, tile_end_of_episodes=True),
            "pad_end_of_episodes",
        ),
    ],
)
def test_invalid_argument_raises(start_server, call, message):
    _, client = start_server(reverb.selectors.Uniform())
    with pytest.raises(UserError, match=message):
        call(client)


def test_timestep_and_trajectory_datasets_end_at_max_samples(start_server):
    table, client = start_server(signature={"x": tf.TensorSpec([], tf.int64)}, max_times_sampled=1)
    with client.writer(2) as writer:
        for step in range(6):
            writer.append({"x": step})
            writer.create_item("t", min(step + 1, 2), priority=step)
    address = client.server_address
    steps = reverb.TimestepDataset.from_table_signature(address, "t", 5, max_samples=2)
    assert [(data["x"], info.priority) for info, data in steps] == [(0, 0), (0, 1), (1, 1)]
    items = reverb.TrajectoryDataset(address, "t", [tf.int64], [[2]], 2, max_samples=3)
    assert [sample.data[0].numpy().tolist() for sample in items] == [[1, 2], [2, 3], [3, 4]]
    assert table.info.current_size == 1


def test_make_reverb_dataset_transforms_each_stream(start_server):
    _, client = start_server()
    write_rows(client, TrajectoryObserver, create_rows(1), 2)
    dataset = reverb_replay_buffer.make_reverb_dataset(
        client.server_address,
        "t",
        SPEC,
        batch_size=2,
        sequence_length=2,
        per_sequence_fn=lambda sample: sample.data.observation * 10,
        dataset_transformation=lambda stream: stream.take(3),
    )
    assert np.stack(list(dataset)).tolist() == [[[10, 20]] * 2] * 3
