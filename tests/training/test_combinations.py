"""Tests combinations of observation, action, mask and memory types, from training to serving."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tree

import tfa_ppo
from tests.training.quiz import Quiz, QuizWithMaskMethod
from tfa_ppo.training.components import environments

COMBINATIONS = [
    ("nested", "binary_and_unbounded", None, "none"),
    ("image", "discrete", "info", "none"),
    ("planes_first", "multi_discrete", "method", "gru"),
    ("discrete", "dict", "key", "lstm"),
    ("float64", "box", None, "lstm"),
    ("multi_discrete", "discrete", "key", "frame_stack"),
]


def compute_served_returns(saved_model, env, episodes):
    """Returns episode returns obtained with only the SavedModel's signatures, as in deployment."""
    signatures = tf.saved_model.load(str(saved_model)).signatures
    serve = signatures["serving_default"]
    inputs = serve.structured_input_signature[1]
    state_names = [name for name in inputs if name.startswith("state_")]
    returns = []
    for _ in range(episodes):
        time_step, episode_return = env.reset(), 0.0
        state = signatures["initial_state"](batch_size=tf.constant(1)) if state_names else {}
        while not time_step.is_last().all():
            observation = {
                "_".join(map(str, path)) or "observation": tf.constant(leaf)
                for path, leaf in tree.flatten_with_path(time_step.observation)
            }
            observation = {name: tf.cast(x, inputs[name].dtype) for name, x in observation.items()}
            outputs = serve(**observation, **{name: state[name] for name in state_names})
            state = {name: outputs[f"next_{name}"] for name in state_names}
            heads = [outputs[name].numpy() for name in sorted(outputs) if name.startswith("action")]
            time_step = env.step(tree.unflatten_as(env.action_spec(), heads))
            episode_return += time_step.reward.item()
        returns.append(episode_return)
    return returns


@pytest.mark.parametrize(("observation", "action", "mask", "memory"), COMBINATIONS)
def test_combination_trains_evaluates_and_serves(observation, action, mask, memory, tmp_path):
    env_kwargs = {"observation": observation, "action": action, "delay": int(memory != "none")}
    config = tfa_ppo.PPOConfig(
        env=QuizWithMaskMethod if mask == "method" else Quiz,
        env_kwargs=env_kwargs if mask == "method" else {**env_kwargs, "mask": mask},
        root_dir=tmp_path,
        total_steps=3_000 if observation == "image" else 12_000 if action == "dict" else 8_000,
        rollout_steps=32,
        epochs=4,
        batch_size=64,
        learning_rate=1e-3 if observation == "image" else 3e-3,
        hidden_sizes=(32,),
        memory_size=16,
        sequence_length=4,
        # Compilation takes longer than training, so only the most complex case enables it.
        jit_compile="auto" if action == "dict" else "off",
        **({"frame_stack": 2} if memory == "frame_stack" else {"memory": memory}),
    )
    tfa_ppo.train(config)

    assert tfa_ppo.load_run(tmp_path).evaluate(episodes=60)["mean_return"] > 0.95
    env = environments.create_training_source(dataclasses.replace(config, seed=1)).batched(1)
    try:
        assert np.mean(compute_served_returns(tmp_path / "saved_model", env, episodes=60)) > 0.95
    finally:
        env.close()
