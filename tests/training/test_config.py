import collections
import copy
import dataclasses
import json
import pathlib
import pickle
import re

import hypothesis
import numpy as np
import pytest
from absl import flags
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tfa_ppo
from tfa_ppo import PPOConfig
from tfa_ppo._core.frozen_dict import FrozenDict
from tfa_ppo.cli import main
from tfa_ppo.errors import UserError
from tfa_ppo.training import config
from tfa_ppo.training.config import literals, setting_types


@pytest.mark.parametrize(
    ("name", "argument", "expected"),
    [
        ("total_steps", "1e6", 1_000_000),
        ("total_steps", "1_000_000", 1_000_000),
        ("total_steps", 2.5e5, 250_000),
        ("total_steps", "9007199254740993", 2**53 + 1),
        ("seed", np.int64(3), 3),
        ("gamma", 1, 1.0),
        ("hidden_sizes", "[64, 32]", (64, 32)),
        ("hidden_sizes", [64, 32], (64, 32)),
        ("hidden_sizes", 64, (64,)),
        ("wrappers", "A,B(-1, [1, 2]), my.py:C", ("A", "B(-1, [1, 2])", "my.py:C")),
        ("target_kl", "none", None),
        ("observation_clip", "none", 0.0),
        ("reward_clip", 5, 5.0),
        ("max_grad_norm", 1e100, 1e37),
        ("epsilon_clip", "1e100", 1e37),
        ("env_timeout", 1e18, 9e9),
        ("entropy_coef", 1e-50, 1e-50),
        ("memory", "LSTM", "lstm"),
        ("env_kwargs", "{'hard': True}", FrozenDict(hard=True)),
        ("env_kwargs", """{"map": "Path('a')"}""", FrozenDict(map="Path('a')")),
        ("root_dir", pathlib.Path("runs"), "runs"),
        ("normalize_rewards", "False", False),
    ],
)
def test_config_converts_value(name, argument, expected):
    value = getattr(PPOConfig(**{name: argument}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("total_steps", "1.5"),
        ("total_steps", "200.000"),
        ("total_steps", "1,000"),
        ("total_steps", "1e999999999"),
        ("total_steps", True),
        ("num_envs", 0),
        ("num_envs", None),
        ("gamma", "0,99"),
        ("gamma", 1.01),
        ("learning_rate", float("nan")),
        ("learning_rate", "1e-999"),
        ("hidden_sizes", "64,,64"),
        ("hidden_sizes", (64, -1)),
        ("env_kwargs", "[1]"),
        ("env_kwargs", "dict(a=1)"),
        ("memory", "rnn"),
        ("value_coef", 1e100),
        ("log_std_init", -1e39),
        ("adam_epsilon", 1e-50),
        ("env_timeout", 0),
        ("root_dir", "x" * 256),
        ("env_kwargs", "{'a': open('file')}"),
        ("env_kwargs", "{'a': array([1], 'nothing')}"),
    ],
)
def test_config_reports_invalid_value_and_setting(name, argument):
    with pytest.raises(UserError, match=re.escape(f"{argument!r} for {name}: ")):
        PPOConfig(**{name: argument})


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.sampled_from(list(config.SETTINGS)), st.text("0123456789e._-,[]{}\"': na"))
def test_convert_rejects_or_round_trips_any_text(name, text):
    try:
        value = config.convert(name, text)
    except UserError as error:
        assert name in str(error)
    else:
        assert config.convert(name, setting_types.to_text(value)) == value


DTYPES = st.sampled_from(["bool", "uint8", "int64", "float16", "float32", "float64"]).map(np.dtype)
KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary()
VALUES = st.recursive(
    KEYS
    | st.floats()
    | DTYPES.flatmap(arrays.from_dtype)
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_side=2))
    | st.just(pathlib.Path("a b/c"))
    | st.sets(st.integers(), max_size=1),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=6,
)


@hypothesis.settings(max_examples=150)
@hypothesis.given(VALUES)
def test_env_kwargs_round_trip_preserves_types(value):
    text = PPOConfig(env_kwargs={"x": value}).to_flags()["env_kwargs"]
    with np.printoptions(floatmode="unique"):
        assert repr(PPOConfig(env_kwargs=text).env_kwargs) == repr({"x": value})


@pytest.mark.parametrize(
    "value",
    [
        collections.Counter(),
        re.IGNORECASE,
        range(3),
        np.zeros((0, 3)),
        np.array([None]),
        np.int8,
        np.longdouble(1),
    ],
)
def test_unserializable_argument_is_written_as_placeholder(value):
    (text,) = literals.read(literals.write({"x": [value]}))["x"]
    assert text.startswith(literals.OBJECT_PLACEHOLDER)


def test_importable_objects_are_stored_by_name():
    stored = PPOConfig(env=collections.OrderedDict, actor_network=lambda: None).to_flags()
    assert stored["env"] == "collections:OrderedDict"
    assert stored["actor_network"] == setting_types.OBJECT_PLACEHOLDER


def test_define_flags_works_with_user_absl_flags(tmp_path):
    flag_values = flags.FlagValues()
    flags.DEFINE_string("root_dir", "mine", "Defined first.", flag_values=flag_values)
    tfa_ppo.define_flags(flag_values)
    flag_values(["program", "--total_steps=1e3", "--noshared_trunk", "--hidden_sizes", "8,8"])
    expected = PPOConfig(root_dir="mine", total_steps=1000, shared_trunk=False, hidden_sizes=(8, 8))
    assert PPOConfig.from_flags(flag_values) == expected
    assert "--hidden_sizes=8,8\n" in flag_values.flags_into_string()


def test_dict_settings_are_immutable_and_survive_copies():
    arguments = {"sizes": [1, 2], "inner": {"g": 1}}
    settings = PPOConfig(env_kwargs=arguments, group_settings={"a": {"gamma": 0.5}})
    for copied in (settings, copy.deepcopy(settings), pickle.loads(pickle.dumps(settings))):
        with pytest.raises(TypeError, match="immutable"):
            copied.env_kwargs["g"] = 1
        with pytest.raises(TypeError, match="immutable"):
            copied.group_settings["a"].update(gamma=0.9)
        assert copied == settings == PPOConfig.from_dict(copied.to_flags())
    assert json.loads(json.dumps(dataclasses.asdict(settings)["env_kwargs"])) == arguments
    assert type(settings.env_kwargs["inner"]) is dict


def test_train_help_lists_every_setting_with_its_default(capsys):
    assert main.main(["train", "--help"]) == 0
    entries = re.split(r"^  --(?:\[no\])?(\w+)", capsys.readouterr().out, flags=re.MULTILINE)
    help_by_name = dict(zip(entries[1::2], entries[2::2], strict=True))
    for name, setting in config.SETTINGS.items():
        default = (
            "by the spaces" if setting.get("auto") else setting_types.to_text(setting["default"])
        )
        expected = setting["help"] + ("" if default in ("", "[]", "{}") else f" [{default}]")
        assert "".join(help_by_name[name].split()).startswith("".join(expected.split())), name


def test_docs_list_the_flags_that_can_change_on_resume():
    page = (pathlib.Path(__file__).parents[2] / "docs/resuming.md").read_text()
    paragraph = page.split("These flags can always change:")[1].split("\n\n")[0]
    expected_names = [name for name, setting in config.SETTINGS.items() if setting.get("free")]
    assert re.findall(r"`--(\w+)`", paragraph) == expected_names
