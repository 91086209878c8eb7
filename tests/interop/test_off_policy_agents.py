"""Compares DQN, SAC and REINFORCE with TF-Agents', including the documented differences.

Each agent has its package's built-in networks, with equal weights. SGD with a learning rate of 1
changes a weight by its gradient, so equal weights after the update imply equal gradients.
"""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras
from tensorflow_probability.python.internal import samplers
from tf_agents.networks import network
from tf_agents.trajectories import Trajectory, restart

from tests.agents.off_policy import fakes
from tests.agents.off_policy.fakes import (
    CONTINUOUS_ACTION_SPEC,
    DISCRETE_ACTION_SPEC,
    FIRST,
    LAST,
    MASKED_SPEC,
    MID,
    VECTOR_SPEC,
)
from tests.interop import packages
from tests.interop.packages import ACTUAL, REFERENCE, assert_close, import_symbol


def make_agent(package, path, action, observation=VECTOR_SPEC, **settings):
    if package == ACTUAL:
        settings.setdefault("jit_compile", "off")
    else:
        settings.pop("jit_compile", None)
    spec = import_symbol(package, "trajectories.time_step_spec")(observation)
    counter = tf.Variable(0, dtype=tf.int64)
    return import_symbol(package, f"agents.{path}")(
        spec, action, train_step_counter=counter, **settings
    )


def make_sgd():
    return tf_keras.optimizers.legacy.SGD(1.0)


def to_reference_trajectory(rows):
    return Trajectory(*fakes.convert_to_tensors(rows))


def train_both_agents(build_agent, rows, weights, call_count=1):
    """Returns the losses and updated weights of the actual agent, then the reference agent."""
    results = []
    for package in (ACTUAL, REFERENCE):
        agent, networks = build_agent(package)
        # The packages list a layer's weights in different orders.
        variables = sorted(
            packages.list_trainable_variables(*networks), key=lambda v: tuple(v.shape)
        )
        rng = np.random.default_rng(0)
        for variable in variables:
            variable.assign(rng.normal(0, 0.4, variable.shape))
        before = [variable.numpy() for variable in variables]
        infos = [
            agent.train(to_reference_trajectory(rows), tf.constant(weights, tf.float32))
            for _ in range(call_count)
        ]
        assert not any(map(np.array_equal, before, variables)), "A weight was not compared."
        results.append(([(info.loss, *info.extra) for info in infos], variables))
    return results


@pytest.mark.parametrize(
    ("cls", "variant", "settings"),
    [
        ("DqnAgent", "plain", {"gradient_clipping": 0.1}),
        ("DdqnAgent", "masked", {"n_step_update": 3, "jit_compile": "auto"}),
        ("DdqnAgent", "recurrent", {"td_errors_loss_fn": tf.math.squared_difference}),
    ],
)
def test_dqn_losses_errors_gradients_and_targets_match_reference(cls, variant, settings):
    def build_agent(package):
        def make_q_network():
            if variant == "recurrent":
                rnn = import_symbol(package, "networks.q_rnn_network.QRnnNetwork")
                return rnn(VECTOR_SPEC, DISCRETE_ACTION_SPEC, None, None, None, (5,), (4,), None)
            return import_symbol(package, "networks.q_network.QNetwork")(
                VECTOR_SPEC, DISCRETE_ACTION_SPEC, None, None, None, [5]
            )

        networks = make_q_network(), make_q_network()
        agent = make_agent(
            *(
                package,
                f"dqn.dqn_agent.{cls}",
                DISCRETE_ACTION_SPEC,
                MASKED_SPEC if variant == "masked" else VECTOR_SPEC,
            ),
            q_network=networks[0],
            target_q_network=networks[1],
            optimizer=make_sgd(),
            observation_and_action_constraint_splitter=fakes.split_observation
            if variant == "masked"
            else None,
            target_update_tau=0.3,
            gamma=0.9,
            reward_scale_factor=0.5,
            **settings,
        )
        return agent, networks

    rows = fakes.make_random_rows(16, 2 if variant == "plain" else 4, masked=variant == "masked")
    if variant == "masked":  # TF-Agents' n-step returns are correct if the final discount is 0.
        rows = rows._replace(discount=(rows.next_step_type != LAST).astype(np.float32))
    assert_close(*train_both_agents(build_agent, rows, np.random.random(16), call_count=2), 1e-4)


def make_sac_agent(package, critics, actor, **settings):
    names = "critic_network critic_network_2 target_critic_network target_critic_network_2"
    optimizers = {
        f"{component}_optimizer": make_sgd() for component in ("actor", "critic", "alpha")
    }
    settings |= dict(zip(names.split(), critics, strict=False)) | optimizers
    return make_agent(
        package, "sac.sac_agent.SacAgent", CONTINUOUS_ACTION_SPEC, actor_network=actor, **settings
    )


@pytest.fixture
def fixed_noise(monkeypatch):
    """Makes Gaussian samples constant, because the packages order their samples differently."""

    def sample_constant(shape, *_, **__):
        return tf.fill(shape, 0.7)

    monkeypatch.setattr(tf.random, "stateless_normal", sample_constant)
    monkeypatch.setattr(samplers, "normal", sample_constant)


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize("settings", [{}, {"use_log_alpha_in_alpha_loss": False}])
def test_sac_losses_gradients_and_targets_match_reference(settings):
    alphas = []

    def build_agent(package):
        critic = import_symbol(package, "agents.ddpg.critic_network.CriticNetwork")
        critics = [
            critic((VECTOR_SPEC, CONTINUOUS_ACTION_SPEC), None, (5,), None, (6,), None, (8,))
            for _ in range(4)
        ]
        head = "agents.sac.tanh_normal_projection_network.TanhNormalProjectionNetwork"
        actor = packages.make_actor(
            package,
            VECTOR_SPEC,
            CONTINUOUS_ACTION_SPEC,
            continuous_projection_net=import_symbol(package, head),
        )
        hyperparameters = {"target_update_tau": 0.3, "gamma": 0.9, "initial_log_alpha": -1.0}
        agent = make_sac_agent(
            package, critics, actor, gradient_clipping=0.5, **hyperparameters, **settings
        )
        alphas.append(agent._log_alpha)
        return agent, [*critics, actor]

    rows = fakes.make_random_rows(16, 2, CONTINUOUS_ACTION_SPEC)
    weights = np.random.random(16) * (rows.step_type[:, 0] != LAST)
    (actual_losses, actual), (reference_losses, reference) = train_both_agents(
        build_agent, rows, weights
    )
    assert_close(
        (actual_losses[0][:4], actual, alphas[0]), (reference_losses[0], reference, alphas[1]), 1e-4
    )


@pytest.mark.parametrize(
    ("action", "baseline"),
    [(DISCRETE_ACTION_SPEC, False), (CONTINUOUS_ACTION_SPEC, False), (DISCRETE_ACTION_SPEC, True)],
)
def test_reinforce_losses_and_gradients_match_reference(action, baseline):
    def build_agent(package):
        networks = {"actor_network": packages.make_actor(package, VECTOR_SPEC, action)}
        if baseline:
            networks["value_network"] = packages.make_critic(package, VECTOR_SPEC)
        agent = make_agent(
            *(package, "reinforce.reinforce_agent.ReinforceAgent", action),
            optimizer=make_sgd(),
            gamma=0.9,
            entropy_regularization=0.1,
            advantage_fn=(lambda g, v: g - tf.stop_gradient(v)) if baseline else None,
            **networks,
        )
        return agent, networks.values()

    rows = fakes.make_random_rows(4, 9, action)
    weights = np.random.random((4, 9)) * ((rows.step_type != LAST) | (not baseline))
    assert_close(*train_both_agents(build_agent, rows, weights), 1e-4)


class ConstantNetwork(network.Network):
    """Returns `output_fn` of its only weight, for any input."""

    def __init__(self, value, output_fn=tf.identity):
        super().__init__()
        self.value, self._output_fn = tf.Variable(value), output_fn

    def create_variables(self, input_tensor_spec=None, **keywords):
        return super().create_variables(input_tensor_spec or VECTOR_SPEC, **keywords)

    def call(self, inputs, step_type=None, network_state=(), training=False):
        zeros = 0 * tf.nest.flatten(inputs)[0][..., 0]
        return self._output_fn(zeros[(..., *[None] * self.value.shape.rank)] + self.value), ()


def make_trajectory(step_types, rewards, discounts, action=0):
    """Returns a batch of one trajectory. The last of `step_types` is only a `next_step_type`."""
    actions = [[action] * len(rewards)]
    fields = [step_types[:-1]], tf.zeros([1, len(rewards), 2]), actions, (), [step_types[1:]]
    fields += tf.constant([rewards], tf.float32), tf.constant([discounts], tf.float32)
    return Trajectory(*(x if isinstance(x, tuple) else tf.constant(x) for x in fields))


def make_dqn_agent(package, values, **settings):
    networks = {name: ConstantNetwork(values) for name in ("q_network", "target_q_network")}
    return make_agent(
        package,
        "dqn.dqn_agent.DqnAgent",
        DISCRETE_ACTION_SPEC,
        optimizer=make_sgd(),
        **networks,
        **settings,
    )


def make_reinforce_agent(package, baseline, **settings):
    actor = ConstantNetwork([0.0] * 3, lambda logits: tfp.distributions.Categorical(logits))
    settings |= {"actor_network": actor, "value_network": baseline, "normalize_returns": False}
    return make_agent(
        package,
        "reinforce.reinforce_agent.ReinforceAgent",
        DISCRETE_ACTION_SPEC,
        optimizer=make_sgd(),
        **settings,
    )


def compute_target_across_time_limit(package):
    rows = make_trajectory([MID, LAST, FIRST, MID, MID], [1, 0, 100, 0], [1, 1, 1, 1])
    return make_dqn_agent(package, [0.0] * 3, n_step_update=3).train(rows).extra.td_error[0]


def compute_td_error_from_loss(package):
    rows = make_trajectory([MID] * 3, [0, 0], [1, 1])
    return make_dqn_agent(package, [10.0] * 3, gamma=0.5).loss(rows).extra.td_error[0]


def compute_greedy_probability(package):
    agent = make_dqn_agent(package, [1.0, 0.0, 0.0], epsilon_greedy=0.3, emit_log_probability=True)
    step = agent.collect_policy.action(restart(tf.zeros([100, 2]), 100))
    return np.exp(step.info.log_probability).max()


def compute_critic_loss_of_boundary_row(package):
    actor = ConstantNetwork([0.0] * 4, fakes.make_squashed_gaussian)
    agent = make_sac_agent(package, [ConstantNetwork(2.0) for _ in range(4)], actor, gamma=0.0)
    return agent.train(
        make_trajectory([LAST, FIRST, MID], [0, 0], [1, 1], [0.0, 0.0])
    ).extra.critic_loss


def compute_update_of_exact_baseline(package):
    baseline = ConstantNetwork(1.0)
    make_reinforce_agent(package, baseline).train(make_trajectory([FIRST, LAST], [1], [0]))
    return baseline.value - 1


def compute_value_loss_of_boundary_row(package):
    rows = make_trajectory([LAST, FIRST, LAST], [0, 1], [0, 0])
    return (
        make_reinforce_agent(package, ConstantNetwork(1.0)).train(rows).extra.value_estimation_loss
    )


@pytest.mark.parametrize(
    ("compute", "reference", "actual"),
    [
        (compute_target_across_time_limit, 101, 1),
        (compute_td_error_from_loss, 0, -5),
        (compute_greedy_probability, 0.7, 0.8),
        (compute_critic_loss_of_boundary_row, 4, 0),
        (compute_update_of_exact_baseline, np.log(3), 0),
        (compute_value_loss_of_boundary_row, 0.2, 0),
    ],
)
def test_differences_from_reference_match_documented_values(compute, reference, actual):
    assert_close([compute(REFERENCE), compute(ACTUAL)], [reference, actual])
