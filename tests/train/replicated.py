"""Trains under a strategy, and compares with one device on the same data.

python -m tests.train.replicated DIRECTORY  # Two devices; with TF_CONFIG, one of two workers.
"""

import gc
import itertools
import os
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.agents.ppo.fakes import make_agent
from tests.tensorflow_settings import configure_tensorflow
from tests.train import fakes
from tfa_ppo._optimization import strategies
from tfa_ppo.environments import suite_gym
from tfa_ppo.errors import UserError
from tfa_ppo.policies.random_py_policy import RandomPyPolicy
from tfa_ppo.train import Learner, actor
from tfa_ppo.train.utils import train_utils
from tfa_ppo.training.distributed import network

NORMALIZING = {"normalize_rewards": True, "normalize_observations": True, "jit_compile": "auto"}
_directory_indices = itertools.count()


def get_next_directory():
    return Path(sys.argv[1], str(next(_directory_indices)))


def concatenate_batches(*batches):
    return tf.nest.map_structure(lambda *leaves: np.concatenate(leaves), *batches)


def assert_agents_match(agent, expected):
    assert agent.train_step_counter.numpy() == expected.train_step_counter.numpy()
    for variable, expected_variable in zip(
        agent.policy.variables(), expected.policy.variables(), strict=True
    ):
        np.testing.assert_allclose(
            variable.numpy(), expected_variable.numpy(), rtol=1e-4, atol=1e-6
        )
    for weight, expected_variable in zip(
        agent.trainable_variables, expected.trainable_variables, strict=True
    ):
        for mirror in weight.values:
            np.testing.assert_allclose(
                mirror.numpy(), expected_variable.numpy(), rtol=1e-4, atol=1e-6
            )


def compare_learners(strategy, build, halves):
    """Each replica takes one of `halves` at every step. The run is stopped and resumed."""
    local_values = halves[strategies.get_worker_rank(strategy) :][
        : strategies.count_local_replicas(strategy)
    ]
    directory = get_next_directory()
    for steps in (2, 1):
        with strategy.scope():
            agent = build()
        learner = Learner(
            *(
                directory,
                agent.train_step_counter,
                agent,
                fakes.create_dataset(*local_values).repeat,
            ),
            checkpoint_interval=1,
            strategy=strategy,
        )
        info = learner.run(steps)
    reference = build()
    dataset = fakes.create_dataset(concatenate_batches(*halves)).repeat
    before = fakes.get_flat_weights(reference)
    learner = Learner(get_next_directory(), reference.train_step_counter, reference, dataset)
    for _ in range(3):  # Single steps, since the graph of `run(3)` has the update twice.
        expected = learner.run(1)
    assert not np.allclose(fakes.get_flat_weights(reference), before)
    assert_agents_match(agent, reference)
    np.testing.assert_allclose(tf.nest.flatten(info), tf.nest.flatten(expected), 1e-3, 1e-5)


def check_custom_agent(strategy):
    halves = [fakes.create_trajectory(seed, 2, 6)._replace(policy_info=()) for seed in (0, 1)]
    compare_learners(strategy, fakes.MeanAgent, halves)


def check_ppo_agent(strategy):
    optimizer_classes = (
        keras.optimizers.Adam,
        tf_keras.optimizers.Adam,
        tf.compat.v1.train.AdamOptimizer,
    )
    for optimizer_class in (
        optimizer_classes
        if strategies.count_local_replicas(strategy) > 1
        else optimizer_classes[:1]
    ):

        def build(optimizer_class=optimizer_class):
            step = train_utils.create_train_step()
            return make_agent(
                optimizer=optimizer_class(0.1), num_epochs=2, train_step_counter=step, **NORMALIZING
            )

        compare_learners(strategy, build, [fakes.create_trajectory(seed, 2, 6) for seed in (0, 1)])


def check_ppo_learner(strategy):
    """A step takes `minibatch_size` rows for each replica, from the rows of each process."""
    halves = [fakes.create_trajectory(seed, 1, 24, with_values=True) for seed in (0, 1)]
    full_batch = concatenate_batches(*halves)
    if strategies.count_local_replicas(strategy) > 1:
        cases = [([full_batch], 6, 12), ([full_batch], 24, 48), (halves, None, None)]
    else:  # Workers shuffle independently, so only a minibatch of all rows matches one device.
        cases = [([halves[strategies.get_worker_rank(strategy)]], 12, 48)]
    for elements, size, reference_size in cases:
        hook = {"after_train_strategy_step_fn": lambda *_: None, "shuffle_buffer_size": 1}
        settings = {"num_epochs": 2, **(hook if size == 24 else {})}
        with strategy.scope():  # Here the learner is built and run in the scope too.
            agent = fakes.create_ppo_agent(**NORMALIZING)
            learner = fakes.create_ppo_learner(
                get_next_directory(), agent, *elements, minibatch_size=size, **settings
            )
            learner.run(), learner.run()
        reference = fakes.create_ppo_agent(**NORMALIZING)
        learner = fakes.create_ppo_learner(
            get_next_directory(), reference, full_batch, minibatch_size=reference_size, **settings
        )
        learner.run(), learner.run()
        assert_agents_match(agent, reference)


def check_unequal_rollout_lengths(strategy):
    """Replicas with episodes of different lengths, which also change from run to run."""
    rank, length = strategies.get_worker_rank(strategy), tf.Variable(0)
    long_trajectory = fakes.create_trajectory(rank, 1, 70, with_values=True)
    with strategy.scope():
        agent = fakes.create_ppo_agent(**NORMALIZING)

    def dataset():
        rows = tf.nest.map_structure(lambda leaf: tf.constant(leaf)[:, :length], long_trajectory)
        return tf.data.Dataset.from_tensors((agent.preprocess_sequence(rows), ()))

    learner = fakes.ppo_learner.PPOLearner(
        *(get_next_directory(), agent.train_step_counter, agent, dataset, dataset, 1, 2, 4, 100),
        strategy=strategy,
    )
    for lengths in ((20, 20), (20, 70), (20, 20)):
        length.assign(lengths[rank])
        learner.run()
    assert learner.train_step_numpy == 3 * (20 // 4 * 2 // 2)
    local_values = tf.constant(fakes.get_flat_weights(agent))
    total = strategy.reduce("SUM", strategy.run(tf.identity, (local_values,)), None)
    assert local_values.numpy().all() and np.array_equal(total, 2 * local_values)


def check_actor_summaries_use_mirrored_step(strategy):
    with strategy.scope():
        step = train_utils.create_train_step()
    step.assign(7)
    env = suite_gym.load("CartPole-v1")
    directory = get_next_directory() / str(strategies.get_worker_rank(strategy))
    policy = RandomPyPolicy(env.time_step_spec(), env.action_spec())
    actor.Actor(env, policy, step, 1, metrics=actor.eval_metrics(1), summary_dir=directory).run()
    assert fakes.read_summary_steps(directory)["Metrics/AverageReturn"] == [7]


def check_agent_outside_strategy_raises(strategy):
    agent = make_agent()
    with pytest.raises(UserError, match="outside the strategy"):
        Learner(get_next_directory(), agent.train_step_counter, agent, strategy=strategy)


def main():
    # Deleting a learner's tf.data iterators can block for a minute, so they are never collected.
    gc.disable()
    configure_tensorflow()
    if "TF_CONFIG" in os.environ:
        network.bypass_proxy(["127.0.0.1:0"])
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    else:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * 2
        )
        strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert strategy.num_replicas_in_sync == 2
    checks = (
        check_custom_agent,
        check_ppo_agent,
        check_ppo_learner,
        check_unequal_rollout_lengths,
        check_agent_outside_strategy_raises,
        check_actor_summaries_use_mirrored_step,
    )
    for check in checks:
        if check.__name__ in sys.argv[2:] or not sys.argv[2:]:
            check(strategy)
            print("passed:", check.__name__, flush=True)
    strategy.reduce("SUM", strategy.run(lambda: tf.ones([])), None)  # No worker leaves early.
    gc.freeze()  # Excludes the iterators from the collection at exit.


if __name__ == "__main__":
    main()
