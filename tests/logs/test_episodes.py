"""Tests how the rows of a table become episodes, and `LogReader`."""

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tree

import tfa_ppo
from tests.logs.tables import CONTEXT_SPEC, SCALAR_SPEC, assert_nests_equal
from tfa_ppo import replay_buffers
from tfa_ppo._logs import batches, sources, table_files
from tfa_ppo.environments._frame_stack import _LeafStacker
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.specs.array_spec import ArraySpec

FIRST, MID, LAST = 0, 1, 2
TABLE = "episode,obs,action,reward,terminated\na,1,0,5,0\na,2,1,6,1\nb,3,2,7,0\nb,4,,,\n"


def list_rows(rows):
    """Returns each row's step type, observation, reward, discount and next step type."""
    fields = (rows.step_type, rows.observation, rows.reward, rows.discount, rows.next_step_type)
    return list(map(tuple, np.column_stack(fields).tolist()))


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 4), st.booleans(), st.booleans()), min_size=1, max_size=5),
    st.sampled_from([1, 10, 1000]),
    st.none() | st.randoms(),
)
def test_reader_matches_python_model(tmp_path_factory, episodes, batch_values, random):
    lines, expected = [], {}
    for episode, (length, is_terminated, has_final) in enumerate(episodes):
        for step in range(length):
            is_terminal = is_terminated and step == length - 1
            lines.append(f"e{episode},{step},{10 * episode + step},1,{step + 1},{is_terminal}")
        if has_final:
            lines.append(f"e{episode},{length},{10 * episode + length},,,")
        count = length if has_final or is_terminated else length - 1
        rows = [
            (MID if step else FIRST, 10 * episode + step, step + 1, 1, MID) for step in range(count)
        ]
        if rows:
            rows[-1] = (*rows[-1][:3], 0 if is_terminated else 1, LAST)
            rows.append((LAST, 10 * episode + length - (not has_final), 0, 1, FIRST))
        expected[f"e{episode}"] = rows
    if random:
        random.shuffle(lines)
    path = tmp_path_factory.getbasetemp() / "model.csv"
    path.write_text("\n".join(["episode,step,obs,action,reward,terminated", *lines]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_files, "_BATCH_VALUES", batch_values)
        actual = [row for rows in tfa_ppo.LogReader(path, SCALAR_SPEC) for row in list_rows(rows)]
    names = dict.fromkeys(line.partition(",")[0] for line in lines)
    assert actual == [row for name in names for row in expected[name]]


def test_cloning_keeps_last_decision_without_final_observation(read_text, batch_sizes):
    batch = read_text("t,obs,action,reward\n0,1,0,5\n1,2,0,6\n\n0,3,0,7\n")
    assert list_rows(batch.rows) == [(0, 1, 5, 1, 1), (1, 2, 6, 1, 2), (0, 3, 7, 1, 2)]
    assert batch.row_numbers.tolist() == [2, 3, 5]


def test_next_observation_columns_give_final_observation(read_text, batch_sizes):
    rows = read_text("obs,action,next_obs,timeout\n1,0,2,0\n2,0,3,1\n7,0,8,0\n").rows
    assert rows.observation.ravel().tolist() == [1, 2, 3, 7, 8]
    assert rows.step_type.tolist() == [FIRST, MID, LAST, FIRST, LAST]
    assert rows.discount.all()


@pytest.mark.parametrize(
    ("header", "cells", "columns", "discount"),
    [
        ("done", "1", None, 0),
        ("done", "1", {"truncated": "done"}, 1),
        ("done,truncated", "1,1", None, 1),
        ("done,terminated", "1,0", None, 1),
        ("terminated,truncated", "1,1", None, 0),
        ("truncated,discount", "1,0.2", None, 1),
    ],
)
def test_end_flags_set_discount(read_text, header, cells, columns, discount):
    rows = read_text(f"obs,action,{header}\n1,0,{cells}\n", columns=columns).rows
    assert (rows.next_step_type[0], rows.discount[0]) == (LAST, discount)


def test_composite_keys_order_rows(read_text, batch_sizes):
    text = "store,year,day,shift,obs,action\nA,1,2,1,3,0\nA,2,1,1,4,0\nA,1,1,2,2,0\nA,1,1,1,1,0\n"
    rows = read_text(text, columns={"episode": ["store", "year"], "step": ["day", "shift"]}).rows
    assert rows.observation.ravel().tolist() == [1, 2, 3, 4]
    assert rows.step_type.tolist() == [FIRST, MID, MID, FIRST]


def test_repeated_step_warns_if_sorted_and_raises_otherwise(read_text, batch_sizes, caplog):
    assert read_text("t,obs,action\n1,1,0\n2,2,0\n2,3,0\n").rows.step_type.tolist() == [0, 1, 1]
    assert "the same 't' in rows 3 and 4" in caplog.text
    unsorted = "step,obs,action\n3,1,0\n2,2,0\n2,3,0\n"
    with pytest.raises(UserError, match="not sorted and has the same 'step' in rows 3 and 4"):
        read_text(unsorted)
    assert read_text(unsorted, columns={"step": None}).row_numbers.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("name", "first", "second"), [("time", 2.5, 0.5), ("T", 21, 19), ("timestamp", "23:00", "0:00")]
)
def test_unsorted_time_column_requires_mapping(read_text, caplog, name, first, second):
    text = f"{name},obs,action\n{first},1,0\n{second},2,0\n"
    with pytest.raises(UserError, match=f"'{name}', which may be a duration"):
        read_text(text)
    assert read_text(text, columns={"step": name}).row_numbers.tolist() == [3, 2]
    assert f"rows are sorted by '{name}'" in caplog.text


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "f4"), ((2, 3), "f4"), ((2, 3), "u1"), ((5, 5, 2), "u1"), ((2, 5, 5), "f4")],
)
def test_single_frames_are_stacked_as_in_training(read_text, batch_sizes, shape, dtype):
    stacker = _LeafStacker(ArraySpec(shape, dtype), 3)
    frames = np.random.randint(0, 99, (6, 1, *shape)).astype(dtype)
    steps, expected = (0, 1, 2, 3, 0, 1), []
    for step, frame in zip(steps, frames, strict=True):
        expected.append(stacker.push(expected[-1], frame) if step else stacker.repeat(frame))
    spec = SCALAR_SPEC._replace(observation=stacker.spec)
    for cells in (frames, expected):
        lines = [f'{t},"{cell[0].tolist()}",0' for t, cell in zip(steps, cells, strict=True)]
        rows = read_text("\n".join(["t,obs,action", *lines]), spec, frame_stack=3).rows
        np.testing.assert_array_equal(rows.observation, np.concatenate(expected))


def test_skipped_steps_warn(read_text, caplog):
    read_text("t,obs,action\n0,1,0\n10,2,0\n20,3,0\n")
    assert not caplog.text
    read_text("t,obs,action\n0,1,0\n1,2,0\n5,3,0\n")
    assert "skips steps before row 4" in caplog.text


def test_empty_action_within_episode_raises(read_text, batch_sizes):
    with pytest.raises(UserError, match=r"Row 3 of .* has no action.*labels"):
        read_text("obs,action\n1,1\n2,\n3,1\n")


@pytest.fixture
def reader(tmp_path):
    (tmp_path / "log.csv").write_text(TABLE)
    return tfa_ppo.LogReader(tmp_path, tensor_spec.from_spec(SCALAR_SPEC))


def test_dataset_yields_rows_on_each_pass(reader):
    dataset = reader.as_dataset().batch(10)
    for _ in range(2):
        [rows] = dataset.as_numpy_iterator()
        assert list_rows(rows) == [
            (FIRST, 1, 5, 1, MID),
            (MID, 2, 6, 0, LAST),
            (LAST, 2, 0, 1, FIRST),
            (FIRST, 3, 7, 1, LAST),
            (LAST, 4, 0, 1, FIRST),
        ]


@pytest.mark.parametrize("name", ["PyUniformReplayBuffer", "TFUniformReplayBuffer"])
def test_fill_buffer_adds_all_rows(reader, name):
    size = {"capacity" if name.startswith("Py") else "max_length": 8}
    spec = tensor_spec.from_spec(SCALAR_SPEC)
    buffer = getattr(replay_buffers, name)(spec, batch_size=1, **size)
    assert reader.fill_buffer(buffer) == 5
    actual = tree.map_structure(lambda leaf: np.asarray(leaf)[0], buffer.gather_all())
    assert_nests_equal(actual, batches.concatenate_rows(list(reader)))


def test_fill_buffer_splits_episodes(reader):
    buffer = replay_buffers.EpisodicReplayBuffer(tensor_spec.from_spec(SCALAR_SPEC), capacity=4)
    reader.fill_buffer(buffer)
    assert buffer.extract([0, 1]).length.numpy().tolist() == [3, 2]


def test_fill_buffer_reports_small_or_batched_buffer(reader, caplog):
    reader.fill_buffer(replay_buffers.PyUniformReplayBuffer(SCALAR_SPEC, 3))
    assert "keeps the last 3 of 5" in caplog.text
    with pytest.raises(UserError, match="batch_size=2"):
        reader.fill_buffer(replay_buffers.PyUniformReplayBuffer(SCALAR_SPEC, 3, batch_size=2))


def test_reader_reports_each_value_that_table_lacks(tmp_path, caplog):
    (tmp_path / "log.csv").write_text("context,product,quantity\n[1 2],0,\n[3 4],1,2\n")
    with pytest.raises(UserError, match="has no reward column"):
        tfa_ppo.LogReader(tmp_path, CONTEXT_SPEC).as_dataset()
    list(tfa_ppo.LogReader(tmp_path, CONTEXT_SPEC, columns={"reward": None}))
    assert "have an empty action cell" in caplog.text
    assert "neither terminate nor have a final observation" in caplog.text
    with pytest.raises(UserError, match="policy_info"):
        tfa_ppo.LogReader(tmp_path, CONTEXT_SPEC._replace(policy_info=ArraySpec((), np.float32)))


def test_find_logs_lists_tables_unless_directory_has_tfrecords(tmp_path, caplog):
    (tmp_path / "a").mkdir()
    names = ["a/x.parquet", "b.CSV", "c.tsv.gz"]
    for name in [*names, "notes.txt", "~$b.csv", ".b.csv", "b.xlsx"]:
        (tmp_path / name).touch()
    assert sources.find_logs(tmp_path) == [tmp_path / name for name in names]
    with pytest.raises(UserError, match="is a workbook"):
        sources.find_logs(tmp_path / "b.xlsx")
    for name in ("log", "log.spec"):
        (tmp_path / name).touch()
    assert sources.find_logs(tmp_path) == [tmp_path / "log"]
    assert "are skipped" in caplog.text
