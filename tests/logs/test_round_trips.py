"""Tests that written tables and Minari datasets read back equal."""

import json

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tree
from gymnasium import spaces

import tfa_ppo
from tests.logs.tables import ORDER_SPACE, assert_nests_equal, create_box, create_spec, read_log
from tfa_ppo._core.nests import Layout
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo._logs import batches, sources, table_writer
from tfa_ppo.environments import suite_gym
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.trajectory import Trajectory

OBSERVATION_SPACES = [
    create_box(),
    create_box(2, 3),
    spaces.Box(0, 255, (20, 20, 3), np.uint8),
    spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(2)]),
    spaces.Dict(x=create_box(2), x1=create_box(), step=spaces.Discrete(9), reward=create_box(1)),
    spaces.Dict(a=spaces.Dict(b=create_box(1)), action_mask=spaces.MultiBinary(3)),
    spaces.Sequence(create_box(2), stack=True),
    spaces.Sequence(spaces.Dict(due=create_box(), machine=spaces.MultiDiscrete([2, 3]))),
    spaces.Graph(create_box(2), spaces.Discrete(3)),
    spaces.Graph(spaces.Discrete(3), None),
]
ACTION_SPACES = [spaces.Discrete(3, start=2), spaces.MultiDiscrete([2, 3]), ORDER_SPACE]


def sample_observation(space, generator):
    if isinstance(space, spaces.Sequence):
        return space.sample((int(generator.integers(space.stack, 4)), None))
    if isinstance(space, spaces.Graph):
        graph = space.sample(num_nodes=2, num_edges=space.edge_space and int(generator.integers(5)))
        return graph if space.edge_space else graph._replace(edge_links=np.array([[0, 0], [1, 0]]))
    return space.sample()


@pytest.mark.parametrize("observation_space", OBSERVATION_SPACES, ids=range(10))
@hypothesis.settings(max_examples=5)
@hypothesis.given(
    action_space=st.sampled_from(ACTION_SPACES),
    suffix=st.sampled_from([".csv", ".parquet", ".tsv.gz", ".csv.zst", ".csv.bz2", ".csv.lz4"]),
    episodes=st.lists(
        st.tuples(st.integers(1, 3), st.sampled_from([0, 0.5, 1])), min_size=1, max_size=3
    ),
    batch_size=st.sampled_from([2, 100]),
    seed=st.integers(0, 2**31),
)
def test_written_table_reads_back_equal(
    tmp_path_factory, observation_space, action_space, suffix, episodes, batch_size, seed
):
    spec, generator = create_spec(observation_space, action_space), np.random.default_rng(seed)
    observation_space.seed(seed)
    action_space.seed(seed)
    padder, rows = EntityPadder(spec.observation), []
    for length, final_discount in episodes:
        for step in range(length + 1):
            observation = padder.pad(sample_observation(observation_space, generator))
            if step < length:
                action, reward = action_space.sample(), generator.normal()
                next_type, discount = (1, 1) if step < length - 1 else (2, final_discount)
                row = Trajectory(min(step, 1), observation, action, (), next_type, reward, discount)
            else:
                row = Trajectory(2, observation, action, (), 0, 0, 1)
            rows.append(
                tree.map_structure(
                    lambda x, leaf: np.asarray(x, leaf.dtype), row, spec, check_types=False
                )
            )
    path = tmp_path_factory.getbasetemp() / f"log{suffix}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_writer, "_MAX_BATCH_SIZE", batch_size)
        with path.open("wb") as file, table_writer.TableWriter(file, path, spec) as writer:
            for row in rows:
                writer(row)
    actual = read_log(path, spec).rows
    assert_nests_equal(actual, Layout(spec).stack(rows))
    assert [x.dtype for x in tree.flatten(actual)] == [x.dtype for x in tree.flatten(spec)]


def select_lean_action(observation):
    return int(observation[2] > 0)


@pytest.mark.parametrize("name", ["new/log.csv", "log.parquet"])
def test_collect_writes_table_equal_to_tfrecords(tmp_path, name):
    env = suite_gym.load("CartPole-v1")
    spec = create_spec(create_box(4), spaces.Discrete(2))._replace(action=env.action_spec())
    logs = []
    for output in (tmp_path / "records", tmp_path / name):
        result = tfa_ppo.collect(select_lean_action, output, 3, env="CartPole-v1", seed=0)
        logs.append(batches.concatenate_rows(list(tfa_ppo.LogReader(output, spec))))
        assert len(logs[-1].reward) == result["logged_steps"]["policy"] + 3
    assert_nests_equal(*logs)
    with pytest.raises(UserError, match="exists already"):
        tfa_ppo.collect(select_lean_action, tmp_path / name, 3, env="CartPole-v1")


def test_failed_collection_leaves_no_table(tmp_path):
    with pytest.raises(UserError):
        tfa_ppo.collect(lambda _: 7, tmp_path / "log.parquet", 1, env="CartPole-v1")
    assert not list(tmp_path.iterdir())


MINARI_SPACE = spaces.Dict(x=spaces.Box(-9, 9, (1,), np.float64))


def create_minari_dataset(directory, monkeypatch, data_format):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(directory))
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations={"x": np.arange(count + 1.0)[:, None] + count},
            actions=np.arange(count),
            infos={"action_mask": np.tri(count + 1, 2, dtype=np.int8)},
            rewards=[0.5] * count,
            terminations=[False] * (count - 1) + [is_terminated],
            truncations=[False] * (count - 1) + [not is_terminated],
        )
        for count, is_terminated in ((2, True), (1, False))
    ]
    minari.create_dataset_from_buffers(
        "team/rule-v0",
        episodes,
        observation_space=MINARI_SPACE,
        action_space=spaces.Discrete(2),
        data_format=data_format,
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_dataset_is_read_by_id_or_directory(tmp_path, monkeypatch, data_format):
    create_minari_dataset(tmp_path, monkeypatch, data_format)
    spec = create_spec(MINARI_SPACE, spaces.Discrete(2))
    for source in ("team/rule-v0", tmp_path / "team/rule-v0", tmp_path):
        rows = batches.concatenate_rows(list(tfa_ppo.LogReader(source, spec)))
        assert rows.observation["x"].ravel().tolist() == [2, 3, 4, 1, 2]
        assert rows.step_type.tolist() == [0, 1, 2, 0, 2]
        assert rows.action[rows.step_type != 2].tolist() == [0, 1, 0]
        assert rows.reward.tolist() == [0.5, 0.5, 0, 0.5, 0]
        assert rows.discount.tolist() == [1, 0, 1, 1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_infos_give_action_masks(tmp_path, monkeypatch, caplog):
    create_minari_dataset(tmp_path, monkeypatch, "hdf5")
    space = spaces.Dict(observation=MINARI_SPACE, action_mask=spaces.MultiBinary(2))
    spec = create_spec(space, spaces.Discrete(2))
    rows = batches.concatenate_rows(list(tfa_ppo.LogReader(tmp_path, spec)))
    assert rows.observation["action_mask"].tolist() == [[1, 0], [1, 1], [1, 1], [1, 0], [1, 1]]
    list(tfa_ppo.LogReader(tmp_path, spec, columns={"reward": "profit"}))
    assert "is not a table, so columns does not apply" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_unusable_minari_dataset_raises(tmp_path, monkeypatch):
    create_minari_dataset(tmp_path, monkeypatch, "hdf5")
    spec = create_spec(spaces.Dict(x=create_box(2)), spaces.Discrete(2))
    with pytest.raises(UserError, match="minari download team/other-v0"):
        tfa_ppo.LogReader("team/other-v0", spec)
    with pytest.raises(UserError, match=r"Episode 0 of .* does not fit.*observation/x has shape"):
        list(tfa_ppo.LogReader(tmp_path, spec))
    path = tmp_path / "team/rule-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    del metadata["action_space"]
    path.write_text(json.dumps(metadata))
    with pytest.raises(UserError, match="lacks observation_space or action_space"):
        list(tfa_ppo.LogReader(tmp_path, spec))


def test_collect_writes_table_for_each_group(tmp_path):
    settings = {"env": "mpe2.simple_adversary_v3:parallel_env", "env_kwargs": {"max_cycles": 3}}
    pytest.importorskip("mpe2")
    result = tfa_ppo.collect(lambda _: 1, tmp_path / "log.csv.gz", 2, **settings)
    paths = sources.find_logs(tmp_path / "log.csv.gz")
    assert [path.name for path in paths] == ["adversary.csv.gz", "agent.csv.gz"]
    for path, size in zip(paths, (8, 10), strict=True):
        batch = read_log(path, create_spec(create_box(size), spaces.Discrete(5)))
        group = sources.find_group(path, result["logged_steps"])
        assert batch.has_action.sum() == result["logged_steps"][group]
