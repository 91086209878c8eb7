"""Tests how columns map to fields, and the layouts of entities in a table."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from gymnasium import spaces

from tests.logs.tables import (
    CONTEXT_SPEC,
    PRODUCTS_SPEC,
    create_box,
    create_spec,
    read_log,
)
from tfa_ppo._env_runtime.entity_padding import EntityPadder
from tfa_ppo.errors import UserError

WIDE = "cash,{},product,quantity\n7,1,2,3,4,2,5\n8,5,6,,,0,\n"
LONG = "step,cash,stock,cost,product,quantity\n0,7,1,2,2,5\n0,7,3,4,2,5\n1,8,5,6,0,\n"
FLAGGED = """\
date,product,cash,stock,cost,chosen,quantity,action_mask
2024-01-01,tea,7,1,2,no,0,1
2024-01-02,tea,8,5,6,no,0,0
2024-01-01,rice,,3,4,yes,5,1
"""
FEATURES = {"products": ["stock", "cost"]}
LAYOUTS = {
    "indices": (WIDE.format("products_0_0,products_0_1,products_1_0,products_1_1"), None),
    "one_based": (WIDE.format("products_1_1,products_1_2,products_2_1,products_2_2"), None),
    "flat": (WIDE.format("products0,products1,products2,products3"), None),
    "prefix": (WIDE.format("p_0_0,p_0_1,p_1_0,p_1_1"), {"products": "p"}),
    "glob": (WIDE.format("x_a,x_b,x_c,x_d"), {"products": "x_*"}),
    "list": (WIDE.format("a,b,c,d"), {"observation/products": ["A", "b", "c", "d"]}),
    "patterns": (
        WIDE.format("sku1 stock,sku1 cost,sku2 stock,sku2 cost"),
        {"products": ["sku{} stock", "sku{} cost"]},
    ),
    "zero_quantity": (WIDE.format("a,b,c,d").replace("0,\n", "0,0\n"), {"products": list("abcd")}),
    "labels": (
        WIDE.format("a,b,c,d").replace("2,5\n", "Rice,5\n").replace(",0,\n", ",,\n"),
        {"products": list("abcd"), "product": {"labels": {"": 0, "tea": 1, "rice": 2}}},
    ),
    "json_lists": ('cash,products,product,quantity\n7,"[[1,2],[3,4]]",2,[5]\n8,"[[5,6]]",0,', None),
    "numpy_lists": (
        'cash,products,product,quantity\n7,"[[1. 2.]\n [3. 4.]]",2,5\n8,[5 6],0,',
        None,
    ),
    "json_objects": (
        "state\taction\n"
        '{"cash": 7, "products": [[1, 2], [3, 4]]}\t{"product": 2, "quantity": [5]}\n'
        '{"cash": 8, "products": [[5, 6]]}\t{"product": 0, "quantity": null}\n',
        {"action_mask": None},
    ),
    "entity_rows": (LONG, FEATURES),
    "selected_rows": (FLAGGED, FEATURES),
}


def assert_orders(batch):
    rows = batch.rows
    assert rows.observation["products"].tolist() == [
        [[1, 2], [3, 4], [0, 0]],
        [[5, 6], [0, 0], [0, 0]],
    ]
    assert rows.observation["cash"].tolist() == [7, 8]
    assert rows.action["product"].tolist() == [2, 0]
    assert rows.action["quantity"][0].tolist() == [5]
    assert batch.has_action["quantity"].tolist() == [True, False]
    assert not batch.has_rewards


@pytest.mark.parametrize("layout", LAYOUTS)
def test_entity_layouts_read_equal(read_text, batch_sizes, layout):
    text, columns = LAYOUTS[layout]
    assert_orders(read_text(text, PRODUCTS_SPEC, columns))


def test_parquet_lists_and_structs_are_read(tmp_path):
    table = {
        "obs": [{"cash": 7, "products": [[1, 2], [3, 4]]}, {"cash": 8, "products": [[5, 6]]}],
        "Product": pa.array(["2", "0"]).dictionary_encode(),
        "quantity": [5.0, np.nan],
        "timestamp": np.array(["2024-01-01", "2024-01-02"], "datetime64[ns]"),
        "episode": pa.array([b"\xff" * 16] * 2, pa.uuid()),
        "image": [b"\xff", b"\xfe"],
    }
    pyarrow.parquet.write_table(pa.table(table).take([1, 0]), tmp_path / "log.parquet")
    assert_orders(read_log(tmp_path / "log.parquet", PRODUCTS_SPEC))


def test_mask_column_of_entity_rows_follows_options(read_text):
    masks = read_text(FLAGGED, PRODUCTS_SPEC, FEATURES).rows.observation["action_mask"]
    assert masks.tolist() == [[1, 1, 1, 0], [1, 0, 0, 0]]


def test_missing_mask_allows_all_actions_with_warning(read_text, caplog):
    assert read_text(LONG, PRODUCTS_SPEC, FEATURES).rows.observation["action_mask"].all()
    assert "no column for observation/action_mask" in caplog.text


def test_observation_column_is_not_read_as_step(read_text):
    spec = create_spec(spaces.Dict(time=create_box(), reward=create_box()), spaces.Discrete(2))
    rows = read_text("time,obs_reward,reward,action\n9,0,5,1\n8,5,6,0\n", spec).rows
    assert rows.observation["time"].tolist() == [9, 8]
    assert rows.observation["reward"].tolist() == [0, 5]
    assert rows.reward.tolist() == [5, 6]


@pytest.mark.parametrize("columns", ["s", "s*", ["s0", "s1"]])
def test_root_name_maps_only_field_beside_mask(read_text, columns):
    space = spaces.Dict(observation=create_box(2), action_mask=spaces.MultiBinary(3))
    spec = create_spec(space, spaces.Discrete(3))
    rows = read_text("s0,s1,action\n4,5,0\n", spec, {"observation": columns}).rows
    assert rows.observation["observation"].tolist() == [[4, 5]]


@pytest.mark.parametrize(("header", "reward"), [("cost", -5), ("-cost", 5)])
def test_minus_sign_negates_reward_unless_column_name_has_it(read_text, header, reward):
    batch = read_text(f"obs,action,{header}\n1,0,5\n", columns={"reward": "-cost"})
    assert batch.rows.reward.tolist() == [reward]


def test_numeric_labels_match_floats(read_text):
    columns = {"action": {"labels": {"1": 0, "2": 1, "3": 2}}}
    assert read_text("obs,action\n0,1.0\n0,2\n", columns=columns).rows.action.tolist() == [0, 1]


def test_mapped_episode_column_is_not_read_as_step(read_text):
    text = "date,obs,action\n2024-01-01,1,0\n2024-01-02,2,0\n2024-01-01,3,0\n"
    assert read_text(text, columns={"episode": "date"}).row_numbers.tolist() == [2, 4, 3]


def test_unread_column_that_resembles_missing_role_warns(read_text, caplog):
    text = "Episode No,obs,action,reward,reward_total\n1,1,0,5,5\n"
    read_text(text, columns={"episode": None})
    assert not caplog.text
    read_text(text)
    assert """--pretrain_columns='{"episode": "Episode No"}'""" in caplog.text


JOB = spaces.Dict(due=create_box(), machine=spaces.Discrete(3, start=1))
JOBS_SPEC = create_spec(spaces.Dict(jobs=spaces.Sequence(JOB)), spaces.Discrete(3))


@pytest.mark.parametrize(
    "text",
    [
        'jobs,action\n"[[0,1],[2.5,3]]",1\n"[[4,2]]",0\n',
        "jobs_0_machine,jobs_0_due,jobs_1_due,jobs_1_machine,action\n1,0,2.5,3,1\n2,4,,,0\n",
        'jobs\taction\n[{"machine": 1, "due": 0}, {"due": 2.5, "machine": 3}]\t1\n'
        '[{"due": 4, "machine": 2, "id": "x"}]\t0\n',
        "step,machine,due,action\n0,1,0,1\n0,3,2.5,1\n1,2,4,0\n",
    ],
)
def test_sequence_is_encoded_like_environment_observation(read_text, text):
    padder = EntityPadder(JOBS_SPEC.observation)
    expected = [
        padder.pad({"jobs": [{"due": due, "machine": machine} for due, machine in jobs]})["jobs"]
        for jobs in ([(0, 1), (2.5, 3)], [(4, 2)])
    ]
    np.testing.assert_array_equal(read_text(text, JOBS_SPEC).rows.observation["jobs"], expected)


GRAPH_SPEC = create_spec(spaces.Graph(create_box(1), create_box(1)), spaces.Discrete(3))
CELL = 'cash,products,product,quantity\n7,"{}",0,\n'
ERRORS = [
    (CELL.format("[[1,2,3],[4]]"), PRODUCTS_SPEC, None, "Row 2 .* inner list of 3 values"),
    (CELL.format("[1,2,3]"), PRODUCTS_SPEC, None, "has 3 values; .* 2 for each entity"),
    (CELL.format("[1,2,...,4]"), PRODUCTS_SPEC, None, r"'products', has '\.\.\.'"),
    (CELL.format(list(range(8))), PRODUCTS_SPEC, None, "entity number 4, but .* only 3 rows"),
    (LAYOUTS["flat"][0].replace(",,", ",9,"), PRODUCTS_SPEC, None, "Row 3 .*'products3', lacks"),
    (LONG.replace("0,7,3", "0,6,3"), PRODUCTS_SPEC, FEATURES, "Row 3 .*'cash', has 6, but .* 7"),
    (LONG + "1,8,5,6,0,\n" * 3, PRODUCTS_SPEC, FEATURES, "row 4 .* more rows than the 3"),
    (LONG.replace("step", "shift"), PRODUCTS_SPEC, FEATURES, "needs a step column"),
    (FLAGGED.replace("2,no", "2,yes"), PRODUCTS_SPEC, FEATURES, "several selected rows"),
    (LONG, PRODUCTS_SPEC, {"products": ["stok", "cost"]}, "no column 'stok'.* mean stock"),
    (LONG, PRODUCTS_SPEC, {"products": "x*"}, r"no column that matches 'x\*'"),
    (LONG, PRODUCTS_SPEC, {"rewrd": "cash"}, "'rewrd', which is not a field.* mean reward"),
    (LONG, PRODUCTS_SPEC, {"reward": 3}, "maps 'reward' to 3; expected a column name"),
    (LONG, CONTEXT_SPEC, {"context": {"columns": "cash", "labels": {"": 0}}}, r"shape \(2,\)"),
    (LONG, CONTEXT_SPEC, {"action": {"labels": {"": 0}}}, "such as 'action/product'"),
    (
        "cash,products0,products1,products2,products3,action_mask1,action_mask2,product,quantity\n"
        "7,1,2,3,4,0,1,2,5\n",
        PRODUCTS_SPEC,
        None,
        "2 columns for observation/action_mask; expected 3",
    ),
    (LONG, CONTEXT_SPEC, {"context": ["cash", "cost"], "selected": "stock"}, "entity_actions"),
    ('jobs,action\n"[[0,4]]",1\n', JOBS_SPEC, None, r"has 4; expected an integer in \[1, 3\]"),
    ("nodes,edges,edge_links,action\n[1 2],[5],[0 2],0\n", GRAPH_SPEC, None, "links a node"),
    ("nodes,edges,edge_links,action\n[1 2],[],[0 1],0\n", GRAPH_SPEC, None, "one link for each"),
]


@pytest.mark.parametrize(("text", "spec", "columns", "message"), ERRORS, ids=range(len(ERRORS)))
def test_invalid_layout_raises(read_text, text, spec, columns, message):
    with pytest.raises(UserError, match=message):
        read_text(text, spec, columns)
