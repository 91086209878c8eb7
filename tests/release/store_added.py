"""Writes the formats that release 1.0.0 did not have. `store.py` calls it."""

import keras
import numpy as np
import tensorflow as tf

import tfa_ppo
from tfa_ppo import replay_buffers, reverb
from tfa_ppo.agents.ddpg.critic_network import CriticNetwork
from tfa_ppo.agents.dqn.dqn_agent import DqnAgent
from tfa_ppo.agents.reinforce.reinforce_agent import ReinforceAgent
from tfa_ppo.agents.sac.sac_agent import SacAgent
from tfa_ppo.metrics import py_metrics
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.q_network import QNetwork
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.specs import ArraySpec, BoundedArraySpec, tensor_spec
from tfa_ppo.trajectories import time_step
from tfa_ppo.utils import common, numpy_storage

SPEC = {"frames": ArraySpec((3, 2), np.uint8)}
# Stacks of two frames that overlap. Five are added, so that a ring of three has wrapped.
STACKS = np.lib.stride_tricks.sliding_window_view(np.arange(18, dtype=np.uint8).reshape(6, 3), 2, 0)
PRIORITIES = np.float32([1, 2, 5])
_SETTINGS = {"env": "CartPole-v1", "num_envs": 2, "rollout_steps": 16, "hidden_sizes": (4,)}
_SETTINGS |= {"epochs": 2, "jit_compile": "off", "keep_checkpoints": 1, "eval_episodes": 2}
_SETTINGS |= {"layer_norm": True, "batch_size": 256}  # Independent of the defaults.
AGENTS = ("dqn", "sac", "reinforce")


def create_ring_buffers():
    return {
        "py_prioritized": replay_buffers.PyPrioritizedReplayBuffer(SPEC, 3, priority_exponent=1),
        "tf_prioritized": replay_buffers.TFPrioritizedReplayBuffer(SPEC, 1, 3, priority_exponent=1),
        "frames": replay_buffers.PyUniformReplayBuffer(SPEC, 3, frame_stacks={"frames": -1}),
    }


def create_string_buffer():
    return replay_buffers.PyUniformReplayBuffer(ArraySpec((), object), 3)


def create_episode_writer():
    """Returns a writer and its buffer. Stack 1 ends an episode, and stack 2 begins another."""
    buffer = replay_buffers.EpisodicReplayBuffer(
        tensor_spec.from_spec(SPEC),
        begin_episode_fn=lambda row: row["frames"][..., 0, 0] == STACKS[2, 0, 0],
        end_episode_fn=lambda row: row["frames"][..., 0, 0] == STACKS[1, 0, 0],
    )
    return replay_buffers.StatefulEpisodicReplayBuffer(buffer, num_episodes=1), buffer


def create_server():
    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    table = reverb.Table("t", selectors.MaxHeap(), selectors.Fifo(), 3, limiter, 1)
    return reverb.Server([table], checkpointer=reverb.checkpointers.DefaultCheckpointer("reverb"))


def create_agent(name, seed):
    keras.utils.set_random_seed(seed)
    observation, layer_options = tf.TensorSpec([3]), {"fc_layer_params": [4]}
    action_arguments = ((1,), np.float32, -1, 1) if name == "sac" else ((), np.int64, 0, 1)
    action = tensor_spec.from_spec(BoundedArraySpec(*action_arguments))
    specs = time_step.time_step_spec(observation), action
    first, second, third = (keras.optimizers.Adam(0.01) for _ in range(3))
    options = {"train_step_counter": tf.Variable(0, dtype=tf.int64), "jit_compile": "off"}
    if name == "dqn":
        return DqnAgent(*specs, QNetwork(observation, action, **layer_options), first, **options)
    actor = ActorDistributionNetwork(observation, action, **layer_options)
    if name == "reinforce":
        return ReinforceAgent(
            *specs, actor, first, ValueNetwork(observation, **layer_options), **options
        )
    critic = CriticNetwork((observation, action), joint_fc_layer_params=[4])
    return SacAgent(*specs, critic, actor, first, second, third, **options)


def train_one_step(agent):
    """Trains on two episodes of one action each, and returns the loss."""
    rows = tensor_spec.zero_spec_nest(agent.collect_data_spec, [2, 2])
    numbers, step_types = np.arange(12, dtype=np.float32).reshape(2, 2, 3), time_step.StepType
    rows = rows._replace(
        step_type=tf.constant([[step_types.FIRST, step_types.LAST]] * 2),
        next_step_type=tf.constant([[step_types.LAST, step_types.FIRST]] * 2),
        observation=np.sin(numbers),
        reward=np.cos(numbers[..., 0]),
    )
    return float(agent.train(rows).loss)


def create_trackables():
    return {"steps": py_metrics.CounterMetric(), "arrays": numpy_storage.NumpyState()}


def compute_cloned_weights():
    config = tfa_ppo.PPOConfig(**_SETTINGS, pretrain_from="logs", pretrain_epochs=2, total_steps=0)
    actor = tfa_ppo.train(config).agents["policy"].actor_net
    return np.concatenate([np.ravel(weight) for weight in actor.trainable_variables]).tolist()


def run_search(trials):
    config = tfa_ppo.PPOConfig(**_SETTINGS, root_dir="search", total_steps=32)
    tuning = tfa_ppo.tune(config, trials, {"gamma": [0.5]}, confirm_seeds=0, verbose=False)
    return tuning.trials


def write_files():
    """Writes into the working directory, and returns the expected values for later releases."""
    expected = {}
    for name, buffer in create_ring_buffers().items():
        for stack in STACKS:
            buffer.add_batch({"frames": stack[None]})
        if name != "frames":
            buffer.update_priorities(np.unique(buffer.get_next(100)[1].ids), PRIORITIES)
        buffer.save(f"{name}.buffer")
        tf.train.Checkpoint(buffer=buffer).write(f"{name}_checkpoint/buffer")
    writer, _ = create_episode_writer()
    for stack in STACKS[:4]:
        writer.add_batch({"frames": stack[None]})
    writer.save("episodic.buffer")
    tf.train.Checkpoint(buffer=writer).write("episodic_checkpoint/buffer")

    server = create_server()
    for stack, priority in zip(STACKS[:3], PRIORITIES, strict=True):
        server.localhost_client().insert([stack], {"t": float(priority)})
    server.localhost_client().checkpoint()
    server.stop()

    for name in AGENTS:
        trained = create_agent(name, seed=1)
        train_one_step(trained)
        common.Checkpointer(f"{name}_checkpoint", agent=trained).save(1)
        expected[name] = [train_one_step(trained) for _ in range(2)]
    trackables = create_trackables()
    trackables["steps"]()
    trackables["arrays"].stacks = STACKS
    tf.train.Checkpoint(**trackables).write("counters_checkpoint/counters")

    string_buffer = create_string_buffer()
    string_buffer.add_batch(np.array(["käse"], object))
    tf.train.Checkpoint(buffer=string_buffer).write("text_checkpoint/buffer")
    tfa_ppo.load_run("recurrent", "best").save("best_policy")

    tfa_ppo.collect(lambda observation: int(observation[2] > 0), "logs", 2, env=_SETTINGS["env"])
    return expected | {"clone": compute_cloned_weights(), "trials": run_search(1)}
