import dataclasses
import json
import subprocess
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
import tree

from tfa_ppo import PPOConfig
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.policies import policy_loader
from tfa_ppo.specs.array_spec import BoundedArraySpec, as_array_spec, sample_spec_nest
from tfa_ppo.training import export
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.export import _formats
from tfa_ppo.trajectories import time_step as ts


def make_box_spec(*shape, limit=2.0):
    return BoundedArraySpec(shape, np.float32, -limit, limit)


def make_discrete_spec(count, start=0):
    return BoundedArraySpec((), np.int64, start, start + count - 1)


def make_mask_spec(count):
    return BoundedArraySpec([count], np.int8, 0, 1)


# name: observation spec, action spec, settings
CASES = {
    "plain": (make_box_spec(4), make_discrete_spec(2), {}),
    "lstm": (
        {"observation": make_box_spec(3), "action_mask": make_mask_spec(3)},
        make_discrete_spec(3, 5),
        {"memory": "lstm"},
    ),
    "nested": (
        {
            "arm/Pos": make_box_spec(2),
            "action_move": make_discrete_spec(4),
            "in": (make_box_spec(3), make_box_spec(1)),
        },
        {"move": make_box_spec(2, limit=0.5), "keys": BoundedArraySpec([2], np.int64, 0, [1, 3])},
        {"memory": "gru", "shared_trunk": True},
    ),
    "image": (
        BoundedArraySpec([36, 36, 1], np.uint8, 0, 255),
        make_box_spec(1),
        {"frame_stack": 4},
    ),
}


def make_run(observation_spec, action_spec, settings, *, groups=("policy",), critic_key=None):
    """Returns a fake run whose agents have random weights and normalizer statistics."""
    config = PPOConfig(env="Toy-v0", hidden_sizes=(8,), memory_size=4, **settings)
    rng, agents = np.random.default_rng(0), {}
    for group in groups:
        agent = agents[group] = agent_factory.build_agent(
            config,
            ts.time_step_spec(observation_spec),
            action_spec,
            critic_observation_key=critic_key,
        )
        for name, variable in agent.collect_policy.named_variables().items():
            if not name.startswith("normalizer"):
                variable.assign_add(rng.normal(0, 0.3, variable.shape).astype(np.float32))
        agent.update_observation_normalizer(sample_spec_nest(observation_spec, rng, (5,)))
    description = {g: agent_factory.describe_group(a, None, critic_key) for g, a in agents.items()}
    return types.SimpleNamespace(
        config=config, agents=agents, description={"groups": description}, step=12
    )


@pytest.fixture(scope="module")
def runs():
    return {name: make_run(*case) for name, case in CASES.items()}


@pytest.fixture(scope="module")
def export_directory(runs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    for name, run in runs.items():
        export.export_run(run, formats=export.FORMATS, directory=directory / name)
    return directory


def read_manifest(directory):
    return json.loads((directory / "manifest.json").read_text())


def get_by_path(nest, path):
    return get_by_path(nest[path[0]], path[1:]) if path else nest


def generate_steps(run, description, rows, steps=3):
    """Yields the named inputs and the live policy's named actions and values for `steps` steps."""
    agent, rng = run.agents["policy"], np.random.default_rng(rows)
    state, critic = (
        agent.policy.get_initial_state(rows),
        agent.collect_policy.get_initial_state(rows),
    )
    for _ in range(steps):
        observation = sample_spec_nest(
            as_array_spec(agent.time_step_spec.observation), rng, (rows,)
        )
        step = ts.transition(observation, np.zeros(rows, np.float32))
        action, state, _ = agent.policy.action(step, state)
        value = agent.collect_policy.value(step, critic)
        critic = agent.collect_policy.action(step, critic).state
        inputs = {
            name: get_by_path(observation, p)
            for name, p in description["observation_paths"].items()
        }
        yield (
            inputs,
            {name: get_by_path(action, p) for name, p in description["action_paths"].items()},
            value,
        )


SERVER_SOURCE = """
import json, sys
for name in ("tfa_ppo", "tensorflow_probability", "tf_keras", "gymnasium"):
    sys.modules[name] = None
import tensorflow as tf

def run_model(directory, steps):
    model = tf.saved_model.load(directory)
    serve, rows = model.signatures["serving_default"], len(next(iter(steps[0].values())))
    specs = serve.structured_input_signature[1]
    state = {}
    if "initial_state" in model.signatures:
        state = model.signatures["initial_state"](batch_size=tf.constant(rows))
    for step in steps:
        inputs = {k: tf.constant(x, specs[k].dtype) for k, x in step.items()}
        outputs = serve(**inputs, **{k: x for k, x in state.items() if k in specs})
        state = {k[5:]: x for k, x in outputs.items() if k.startswith("next_")}
        yield {k: x.numpy().tolist() for k, x in outputs.items()}

print(json.dumps([list(run_model(*request)) for request in json.load(sys.stdin)]))
"""


def test_saved_model_matches_live_policy_without_library_imports(runs, export_directory):
    requests, expected = [], []
    for name, run in runs.items():
        directory = export_directory / name / "saved_model"
        for rows in (1, 7):
            inputs, actions, _ = zip(
                *generate_steps(run, read_manifest(directory), rows), strict=True
            )
            requests.append([str(directory), tree.map_structure(np.ndarray.tolist, inputs)])
            expected += actions
    process = subprocess.run(
        [sys.executable, "-c", SERVER_SOURCE],
        input=json.dumps(requests),
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    served = [outputs for steps in json.loads(process.stdout) for outputs in steps]
    for outputs, actions in zip(served, expected, strict=True):
        for name, action in actions.items():
            np.testing.assert_allclose(outputs[name], action, atol=1e-5)


def load_runtime(directory):
    if directory.name == "litert":
        from ai_edge_litert.interpreter import Interpreter

        return Interpreter(str(directory / "policy.tflite")).get_signature_runner()
    import onnxruntime

    session = onnxruntime.InferenceSession(directory / "policy.onnx")
    names = [output.name for output in session.get_outputs()]
    return lambda **inputs: dict(zip(names, session.run(None, inputs), strict=True))


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("format_name", ["litert", "onnx"])
def test_litert_and_onnx_match_live_policy_on_100_inputs(runs, export_directory, case, format_name):
    directory = export_directory / case / format_name
    description, serve = read_manifest(directory), load_runtime(directory)
    state = {
        name: np.zeros([100, *spec["shape"][1:]], spec["dtype"])
        for name, spec in description["signatures"]["serving_default"]["inputs"].items()
        if name.startswith("state_")
    }
    for inputs, actions, _ in generate_steps(runs[case], description, 100):
        outputs = serve(**inputs, **state)
        state = {name: outputs[f"next_{name}"] for name in state}
        for name, action in actions.items():
            np.testing.assert_allclose(outputs[name], action, atol=1e-4)
    assert description["check"]["observations"] >= 100


@pytest.mark.parametrize("case", ["plain", "lstm", "nested"])
def test_value_signature_matches_live_critic(runs, export_directory, case):
    directory = export_directory / case / "saved_model"
    model, state = tf.saved_model.load(directory), {}
    if case != "plain":
        state = model.signatures["initial_state"](batch_size=tf.constant(2))
    for inputs, _, value in generate_steps(runs[case], read_manifest(directory), 2):
        state = {name: x for name, x in state.items() if name.startswith("value_")}
        outputs = model.signatures["value"](**tree.map_structure(tf.constant, inputs), **state)
        np.testing.assert_allclose(outputs["value"], value, atol=1e-5)
        state = {name.removeprefix("next_"): x for name, x in outputs.items() if name != "value"}


def test_input_names_are_sanitized_and_missing_state_is_reported(export_directory):
    inputs = read_manifest(export_directory / "nested" / "onnx")["signatures"]["serving_default"][
        "inputs"
    ]
    assert set(inputs) == {"arm_Pos", "observation_action_move", "in_0", "in_1", "state_0"}
    model = tf.saved_model.load(export_directory / "lstm" / "saved_model")
    with pytest.raises(TypeError, match="state_0"):
        model.signatures["serving_default"](
            observation=tf.zeros([1, 3]), action_mask=tf.ones([1, 3], tf.int8)
        )


def test_probabilities_signature_matches_sample_distribution(export_directory):
    model, rows = tf.saved_model.load(export_directory / "nested" / "saved_model"), 4000
    specs = model.signatures["sample"].structured_input_signature[1]
    inputs = {name: tf.zeros([rows, *s.shape[1:]], s.dtype) for name, s in specs.items()}
    samples, distribution = (
        model.signatures[name](**inputs) for name in ("sample", "probabilities")
    )
    frequencies = np.eye(4)[samples["action_keys"]].mean(0)
    np.testing.assert_allclose(frequencies, distribution["probabilities_keys"][0], atol=0.05)
    assert np.abs(samples["action_move"]).max() == 0.5
    normal = np.random.default_rng(0).normal(distribution["mean_move"], distribution["stddev_move"])
    np.testing.assert_allclose(
        np.mean(samples["action_move"], 0), normal.clip(-0.5, 0.5).mean(0), atol=0.05
    )


def make_fixed_logits_actor(*layers):
    bias = keras.initializers.Constant(np.float32([5, 1, 0]))
    head = keras.layers.Dense(3, kernel_initializer="zeros", bias_initializer=bias)
    return keras.Sequential([keras.Input([2]), *layers, head])


def test_exported_model_applies_action_mask(tmp_path):
    spec, actor = (
        {"observation": make_box_spec(2), "action_mask": make_mask_spec(3)},
        make_fixed_logits_actor(),
    )
    run = make_run(spec, make_discrete_spec(3), {"actor_network": actor})
    actor.set_weights(make_fixed_logits_actor().get_weights())
    export.export_agents(run.agents, run.config, run.description, tmp_path / "model", 0)
    model = tf.saved_model.load(tmp_path / "model")
    inputs = {
        "observation": tf.zeros([200, 2]),
        "action_mask": tf.constant([[0, 1, 1]] * 200, tf.int8),
    }
    assert set(model.signatures["serving_default"](**inputs)["action"].numpy()) == {1}
    assert set(model.signatures["sample"](**inputs)["action"].numpy()) == {1, 2}
    probabilities = model.signatures["probabilities"](**inputs)["probabilities"][0]
    np.testing.assert_allclose(probabilities, [0, np.e / (1 + np.e), 1 / (1 + np.e)], atol=1e-6)


def test_group_policies_are_exported_without_critic_input(tmp_path):
    spec = {"observation": make_box_spec(2), "state": make_box_spec(5)}
    run = make_run(spec, make_box_spec(1), {}, groups=("red", "blue"), critic_key="state")
    export.export_run(run, directory=tmp_path)
    observation, state = np.float32([[1, -1]]), np.ones((1, 5), np.float32)
    for group, agent in run.agents.items():
        directory = tmp_path / "saved_model" / group
        signatures = read_manifest(directory)["signatures"]
        assert set(signatures["sample"]["inputs"]) == {"observation"}
        assert set(signatures["value"]["inputs"]) == {"observation", "state"}
        live = agent.policy.action(
            ts.restart({"observation": observation, "state": state}, 1)
        ).action
        loaded = policy_loader.load(directory)
        served = loaded.action(ts.restart({"observation": observation}, 1)).action
        np.testing.assert_allclose(served, live, atol=1e-6)
        assert loaded.get_train_step() == 12


def test_export_reports_preprocessing_and_preserves_training_state(runs, tmp_path):
    run = runs["plain"]
    config = dataclasses.replace(run.config, frame_stack=4, wrappers=["my.module:Crop"])
    before = run.agents["policy"].get_state()
    (warning,) = export.export_agents(run.agents, config, run.description, tmp_path / "model", 3)
    assert "my.module:Crop, frame_stack 4" in warning
    assert read_manifest(tmp_path / "model")["preprocessing"] == [
        {"step": "wrapper", "name": "my.module:Crop"},
        {"step": "frame_stack", "frames": 4},
    ]
    np.testing.assert_equal(run.agents["policy"].get_state(), before)


def test_versioned_export_keeps_versions_and_rejects_foreign_directory(runs, tmp_path):
    run = runs["plain"]
    for step in (5, 9, 9):
        versioned_run = types.SimpleNamespace(**vars(run) | {"step": step})
        export.export_run(versioned_run, formats=["onnx"], directory=tmp_path, versioned=True)
    assert sorted(path.name for path in (tmp_path / "onnx").iterdir()) == ["5", "9"]
    with pytest.raises(UserError, match="holds something other"):
        export.export_run(run, formats=["onnx"], directory=tmp_path)
    with pytest.raises(UserError, match="choose from saved_model, litert, onnx"):
        export.export_run(run, formats=["tflite"], directory=tmp_path)


def read_contents(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_failed_write_or_check_preserves_previous_model(runs, export_directory, monkeypatch):
    directory, onnx = export_directory / "plain", _formats.FORMATS["onnx"]
    before = read_contents(directory)

    def write_partial_file(interface, staging_directory, step):
        (staging_directory / "policy.onnx").write_bytes(b"half")
        raise OSError("No space left on device")

    def load_inverted_model(staging_directory):
        return lambda inputs: {"action": 1 - onnx.load(staging_directory)(inputs)["action"]}

    failure_cases = [
        ({"write": write_partial_file}, TrainingError, "No space"),
        ({"load": load_inverted_model}, UserError, "differs"),
    ]
    for change, error, message in failure_cases:
        monkeypatch.setitem(_formats.FORMATS, "onnx", onnx._replace(**change))
        with pytest.raises(error, match=message):
            export.export_run(runs["plain"], formats=["saved_model", "onnx"], directory=directory)
        assert read_contents(directory) == before


@pytest.mark.parametrize("format_name", ["litert", "onnx"])
def test_export_reports_unsupported_op(tmp_path, format_name):
    actor = make_fixed_logits_actor(keras.layers.Lambda(tf.math.bessel_i0e))
    run = make_run(make_box_spec(2), make_discrete_spec(3), {"actor_network": actor})
    with pytest.raises(UserError, match=f"{format_name} cannot hold this policy.*BesselI0e"):
        export.export_run(run, formats=[format_name], directory=tmp_path)
    assert not list(tmp_path.iterdir())
