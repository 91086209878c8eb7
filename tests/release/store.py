"""Writes a file of each stored format, for later releases to open: `python -m tests.release.store`.

Run it for each release. The directories of earlier releases are never rewritten.
"""

import contextlib
import json
import os
import pathlib
import shutil
import tempfile

import keras
import numpy as np
import tensorflow as tf
import tree

import tfa_ppo
from tests.release import api_reference, store_added, store_tasks
from tests.release.stored_files import STORED
from tests.training.distributed import processes
from tfa_ppo.agents import PPOClipAgent
from tfa_ppo.cli import main as cli
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.replay_buffers import PyUniformReplayBuffer, TFUniformReplayBuffer
from tfa_ppo.specs import ArraySpec, BoundedArraySpec, tensor_spec
from tfa_ppo.trajectories import time_step
from tfa_ppo.utils import common

_SETTINGS = {"total_steps": 64, "num_envs": 2, "rollout_steps": 16, "epochs": 2, "hidden_sizes": 4}
_SETTINGS |= {
    "jit_compile": "off",
    "keep_checkpoints": 1,
    "eval_episodes": 2,
    "learning_rate": 0.02,
}
RUNS = {
    "recurrent": {"env": "Pendulum-v1", "memory": "gru", "memory_size": 3, "eval_every": 64}
    | {"noise_correlation": 0.5, "desired_kl": 1e-4},
    "graph": {"env": "CartPole-v1", "env_backend": "graph"},
    "workers": {"env": "CartPole-v1", "workers": 2},
    "self_play": {"env": "pettingzoo.classic.tictactoe.tictactoe:raw_env", "snapshot_every": 1},
    "extended": {
        "env": "tests.training.levels:Drift",
        "callbacks": "tests.training.levels:Curriculum",
        "agent": "tests.training.own_agent:Predicting",
        "eval_every": 32,
        "stop_patience": 9,
        "stop_at_return": 1,
    },
}
SPEC = {"frame": ArraySpec((2,), np.uint8), "reward": ArraySpec((), np.float32)}
# Five steps of two environments, so that a ring of three has wrapped.
ROWS = {
    "frame": np.arange(20, dtype=np.uint8).reshape(2, 5, 2),
    "reward": np.arange(10, dtype=np.float32).reshape(2, 5) / 4,
}


def create_buffers():
    return {
        "py": PyUniformReplayBuffer(SPEC, 3, batch_size=2, seed=1),
        "tf": TFUniformReplayBuffer(SPEC, 2, 3, seed=1),
    }


def create_stepwise_agent(seed):
    sizes = {"state_size": 3, "action_size": 2, "hidden_sizes": [4]}
    return tfa_ppo.StepwiseAgent(continuous=True, seed=seed, jit_compile="off", **sizes)


def create_ported_agent(seed):
    """Returns an agent that is built as in a TF-Agents script."""
    keras.utils.set_random_seed(seed)
    observation = tf.TensorSpec([3])
    action = tensor_spec.from_spec(BoundedArraySpec((), np.int64, 0, 1))
    return PPOClipAgent(
        time_step.time_step_spec(observation),
        action,
        keras.optimizers.Adam(0.01),
        ActorDistributionNetwork(observation, action, fc_layer_params=[4]),
        ValueNetwork(observation, fc_layer_params=[4]),
        importance_ratio_clipping=0.2,
        num_epochs=2,
        train_step_counter=tf.Variable(0, dtype=tf.int64),
        jit_compile="off",
    )


def train_ported_agent(agent):
    rows = tensor_spec.zero_spec_nest(agent.collect_data_spec, [2, 4])
    numbers = np.arange(24, dtype=np.float32).reshape(2, 4, 3)
    mid_step_types = rows.step_type + time_step.StepType.MID
    rows = rows._replace(
        step_type=mid_step_types, next_step_type=mid_step_types, discount=rows.discount + 1
    )
    agent.train(rows._replace(observation=np.sin(numbers), reward=np.cos(numbers[..., 0])))


def train_with_cli(name, *flags):
    """Runs `tfa-ppo train` in the directory `name`, in a subprocess if it has several workers."""
    command = ["train", f"--root_dir={name}", *flags]
    if "workers" not in RUNS[name]:
        assert cli.main(command) == 0
        return
    with processes.launcher(os.getcwd()) as start:
        status, output = processes.finish(start("-m", "tfa_ppo", *command))
    assert status == 0, output


def extend_run(name):
    """Resumes the run in the directory `name` from its own flagfile."""
    train_with_cli(name, f"--flagfile={name}/flags.txt", "--total_steps=192")
    return tfa_ppo.load_run(name)


def compute_distribution_parameters(agent):
    """Returns the parameters of the policy's distribution for a fixed observation."""
    policy = agent.collect_policy
    step = tensor_spec.zero_spec_nest(policy.time_step_spec, [2])
    step = step._replace(observation=tree.map_structure(tf.ones_like, step.observation))
    parameters = policy.distribution(step, policy.get_initial_state(2)).action.parameters
    values = [parameters[name] for name in ("loc", "scale", "logits") if name in parameters]
    return np.concatenate([np.ravel(value) for value in values]).tolist()


def main():
    directory = STORED / tfa_ppo.__version__
    directory.mkdir(parents=True)
    os.chdir(directory)
    expected = {}
    for name, settings in RUNS.items():
        train_with_cli(
            name, *(f"--{flag}={value}" for flag, value in (_SETTINGS | settings).items())
        )
        if name == "extended":
            train_with_cli(name, "--total_steps=128", "--learning_rate=0.01", "--allow_changes")
        run = tfa_ppo.load_run(name)
        expected[name] = {
            "step": run.step,
            "answers": compute_distribution_parameters(run.agents["policy"]),
        }
        with (
            tempfile.TemporaryDirectory() as temporary_directory,
            contextlib.chdir(temporary_directory),
        ):
            shutil.copytree(directory / name, name)
            expected[name]["later"] = compute_distribution_parameters(
                extend_run(name).agents["policy"]
            )
    expected["best"] = compute_distribution_parameters(
        tfa_ppo.load_run("recurrent", "best").agents["policy"]
    )
    agent = create_ported_agent(seed=1)
    train_ported_agent(agent)
    common.Checkpointer("ported_checkpoint", agent=agent).save(2)
    train_ported_agent(agent)
    expected["ported_later"] = compute_distribution_parameters(agent)
    for name, buffer in create_buffers().items():
        for step in range(5):
            buffer.add_batch({field: rows[:, step] for field, rows in ROWS.items()})
        buffer.save(f"{name}.buffer")
        tf.train.Checkpoint(buffer=buffer).write(f"{name}_checkpoint/buffer")
    agent = create_stepwise_agent(seed=1)
    for step in range(12):
        state = np.full(3, step / 10)
        agent.store_transition(state, agent.select_action(state), step, step % 4 == 3)
        if step == 7:
            agent.update()
    agent.save("stepwise.agent")
    expected["stepwise"] = agent.select_action(np.ones(3), greedy=True).tolist()
    agent.update()
    expected["stepwise_later"] = agent.select_action(np.ones(3), greedy=True).tolist()
    expected |= store_added.write_files()
    for lock in directory.rglob(".lock"):
        lock.unlink()
    pathlib.Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    store_tasks.main()
    api_reference.store_release_api()


if __name__ == "__main__":
    main()
