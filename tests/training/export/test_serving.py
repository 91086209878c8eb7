"""Tests exported models with arbitrary keys, extreme inputs and global process state."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree

from tests.training.export.test_export import (
    get_by_path,
    load_runtime,
    make_box_spec,
    make_discrete_spec,
    make_mask_spec,
    make_run,
    read_contents,
    read_manifest,
)
from tfa_ppo import PPOConfig
from tfa_ppo.errors import TrainingError
from tfa_ppo.policies import PolicySaver, policy_loader
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec, as_array_spec, sample_spec_nest
from tfa_ppo.training import export
from tfa_ppo.training.export import _formats, _manifest
from tfa_ppo.trajectories import time_step as ts

KEYS = [
    *("arm.angle", "arm/angle", "arm angle", "arm_angle", "Arm_Angle", "arm_angle_2"),
    *(
        "température",
        "温度",
        "速度",
        "m²",
        "",
        " ",
        "0",
        "_",
        "a:0",
        "^a",
        "a\nb",
        "lambda",
        "None",
    ),
    *("action", "Action_x", "state_0", "State_0", "next_state_0", "value", "self", "batch_size"),
    *("observation", "observation_action", "step_type", "Identity", "Const", "unknown", "args_0"),
]
SPACES = {
    "text": (
        {key: make_box_spec() for key in KEYS} | {"arm": {"angle": make_discrete_spec(3)}},
        {
            "x": make_box_spec(),
            "X": make_discrete_spec(2),
            "a/b": make_discrete_spec(2),
            "a": {"b": make_box_spec(1)},
            "é²": make_box_spec(),
        },
    ),
    "integers": (
        {2: make_box_spec(1), 10: {-1: make_box_spec(2), 1: make_discrete_spec(3)}},
        {2: make_discrete_spec(3), 10: make_box_spec(2)},
    ),
    "dtypes": (
        {
            "time": BoundedArraySpec([1], np.int64, 1_700_000_000_000, 1_700_000_100_000),
            "depth": ArraySpec([4, 4, 1], np.uint16),
            "bytes": ArraySpec([2], np.uint8),
            "stock": BoundedArraySpec([2], np.int16, 0, 99),
        },
        make_box_spec(),
    ),
}


def load_serving_function(directory):
    if directory.name != "saved_model":
        return load_runtime(directory)
    model = tf.saved_model.load(directory)
    return lambda **x: model.signatures["serving_default"](**tree.map_structure(tf.constant, x))


def save_model(run, directory):
    export.export_agents(run.agents, run.config, run.description, directory, run.step)


@pytest.fixture(scope="module")
def run():
    return make_run(make_box_spec(2), make_discrete_spec(5), {})


@pytest.mark.slow
@pytest.mark.parametrize("case", SPACES)
def test_arbitrary_keys_and_dtypes_export_in_every_format(case, tmp_path):
    run = make_run(*SPACES[case], {"memory": "gru"})
    policy = run.agents["policy"].policy
    spec = as_array_spec(policy.time_step_spec.observation)
    observation = sample_spec_nest(spec, np.random.default_rng(1), (3,))
    live = policy.action(ts.restart(observation, 3), policy.get_initial_state(3)).action
    for directory, _ in export.export_run(run, formats=export.FORMATS, directory=tmp_path):
        description = read_manifest(directory)
        inputs = {
            name: get_by_path(observation, p)
            for name, p in description["observation_paths"].items()
        }
        assert len(inputs) == len(tree.flatten(spec))
        outputs = load_serving_function(directory)(**inputs, state_0=np.zeros((3, 4), np.float32))
        for name, path in description["action_paths"].items():
            np.testing.assert_allclose(outputs[name], get_by_path(live, path), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["text", "integers"])
def test_policy_saver_converts_arbitrary_keys_to_strings(case, tmp_path):
    def stringify_keys(nest):
        return (
            {str(k): stringify_keys(x) for k, x in nest.items()} if isinstance(nest, dict) else nest
        )

    policy = make_run(*SPACES[case], {}).agents["policy"].policy
    PolicySaver(policy).save(tmp_path)
    spec = as_array_spec(policy.time_step_spec.observation)
    observation = sample_spec_nest(spec, np.random.default_rng(1), (3,))
    live = stringify_keys(policy.action(ts.restart(observation, 3)).action)
    loaded = policy_loader.load(tmp_path).action(ts.restart(stringify_keys(observation), 3)).action
    tree.map_structure(lambda *x: np.testing.assert_allclose(*x, atol=1e-5), loaded, live)
    flat = tf.saved_model.load(tmp_path).signatures["action"]
    assert len(flat.structured_input_signature[1]) == 3 + len(tree.flatten(spec))
    assert len(flat.structured_outputs) == len(tree.flatten(live))


@pytest.mark.slow
def test_no_format_selects_masked_action_for_nonfinite_input(tmp_path):
    spec = {"observation": ArraySpec([1], np.float32), "action_mask": make_mask_spec(3)}
    run = make_run(
        spec, make_discrete_spec(3), {"normalize_observations": False, "activation": "relu"}
    )
    export.export_run(run, formats=export.FORMATS, directory=tmp_path)
    inputs = {
        "observation": np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30]).repeat(3)[:, None],
        "action_mask": np.tile(np.eye(3, dtype=np.int8), (5, 1)),
    }
    model = tf.saved_model.load(tmp_path / "saved_model")
    outputs = [load_serving_function(tmp_path / name)(**inputs) for name in export.FORMATS]
    outputs.append(model.signatures["sample"](**tree.map_structure(tf.constant, inputs)))
    for output in outputs:
        np.testing.assert_array_equal(output["action"], [0, 1, 2] * 5)


def test_loaded_models_sample_independently_despite_global_seed(run, tmp_path):
    keras.utils.set_random_seed(0)
    save_model(run, tmp_path)
    draws = []
    for _ in range(2):
        keras.utils.set_random_seed(0)  # This also restarts TensorFlow's seeded ops.
        model = tf.saved_model.load(tmp_path)
        draws.append(model.signatures["sample"](observation=tf.zeros([200, 2]))["action"])
    assert np.any(draws[0] != draws[1])


def test_export_preserves_user_files_even_when_interrupted(run, tmp_path, monkeypatch):
    directory = tmp_path / "model"
    save_model(run, directory)
    (directory / "assets.extra").mkdir(exist_ok=True)
    user_files = ["notes.txt", "assets.extra/warmup", "variables/notes.txt"]
    for name in user_files:
        (directory / name).write_text(name)
    save_model(run, directory)
    assert [(directory / name).read_text() for name in user_files] == user_files

    before, replace = sorted(read_contents(tmp_path)), type(directory).replace

    def interrupt_once(path, target):
        if target == directory / "saved_model.pb":
            monkeypatch.undo()
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(type(directory), "replace", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        save_model(run, directory)
    assert sorted(read_contents(tmp_path)) == before
    assert [(directory / name).read_text() for name in user_files] == user_files


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_export_rejects_nonfinite_weights(value, tmp_path):
    run = make_run(make_box_spec(2), make_discrete_spec(2), {})
    agent = run.agents["policy"]
    saver = PolicySaver(agent.policy, save_distribution=False)
    agent.collect_policy.named_variables()["actor/outputs/0/bias"].assign([0, value])
    for write in (
        lambda: export.export_run(run, formats=["onnx"], directory=tmp_path),
        lambda: save_model(run, tmp_path / "model"),
        lambda: saver.save(tmp_path / "model"),
        lambda: saver.save_checkpoint(tmp_path / "model"),
    ):
        with pytest.raises(TrainingError, match=r"bias.* holds NaN or infinity"):
            write()
    assert not list(tmp_path.iterdir())


def test_export_check_disables_and_restores_tensor_float_32(run, tmp_path, monkeypatch):
    enabled, onnx = (
        tf.config.experimental.tensor_float_32_execution_enabled,
        _formats.FORMATS["onnx"],
    )
    tf32_states = set()

    def load_with_spy(directory):
        serve = onnx.load(directory)
        return lambda inputs: tf32_states.add(enabled()) or serve(inputs)

    monkeypatch.setitem(_formats.FORMATS, "onnx", onnx._replace(load=load_with_spy))
    export.export_run(run, formats=["onnx"], directory=tmp_path)
    assert tf32_states == {False} and enabled()


def test_envpool_atari_manifest_lists_preprocessing():
    pytest.importorskip("envpool")
    config = PPOConfig(env="ALE/Pong-v5", env_backend="envpool", frame_stack=4)
    steps = [step["step"] for step in _manifest.describe_preprocessing(config)]
    assert steps == ["atari_preprocessing", "frame_stack"]
    assert (
        "atari_preprocessing, frame_stack 4" in _manifest.format_preprocessing_warnings(config)[0]
    )
    assert not _manifest.describe_preprocessing(PPOConfig(env="CartPole-v1", env_backend="envpool"))
