"""`train` calls a subclass's overrides, with TF-Agents' calling conventions."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from tests.agents.ppo.fakes import (
    ACTION_SPEC,
    LAST,
    MID,
    TIME_STEP_SPEC,
    ConstantActor,
    IdentityCritic,
    make_agent,
    make_random_rollout,
    make_rollout,
)
from tfa_ppo.agents.ppo import _metrics
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.agents.ppo.ppo_policy import PPOPolicy
from tfa_ppo.errors import UserError

HOOKS = [
    "_train",
    "adaptive_kl_loss",
    "compute_advantages",
    "compute_return_and_advantage",
    "entropy_regularization_loss",
    "get_loss",
    "kl_cutoff_loss",
    "kl_penalty_loss",
    "l2_regularization_loss",
    "policy_gradient_loss",
    "update_adaptive_kl_beta",
    "update_observation_normalizer",
    "update_reward_normalizer",
    "value_estimation_loss",
]


def train_once(agent):
    rows, final = make_random_rollout(np.random.default_rng(0), 3, 9)
    return agent.train(rows, final_time_step=final)


def make_recording_subclass(base, calls):
    """Returns a subclass whose overrides record their arguments in `calls` and call `base`."""

    def make_override(name):
        def method(self, *args, **keywords):
            calls[name] = (len(args), sorted(keywords))
            return getattr(base, name)(self, *args, **keywords)

        return method

    return type("Recording", (base,), {name: make_override(name) for name in HOOKS})


@pytest.mark.slow
def test_every_override_is_called_and_delegation_leaves_state_unchanged():
    calls, states = {}, []
    for cls in (PPOAgent, make_recording_subclass(PPOAgent, calls)):
        agent = make_agent(cls, normalize_rewards=True, normalize_observations=True)
        train_once(agent)
        states.append(agent.get_state())
    assert sorted(calls) == HOOKS
    assert calls["get_loss"] == (9, ["old_value_predictions", "training"])
    np.testing.assert_equal(*states)


def test_overridden_advantages_train_actor_and_may_branch_on_tensors():
    class NegatedAdvantageAgent(PPOClipAgent):
        def compute_advantages(self, rewards, returns, discounts, value_preds):
            advantages = super().compute_advantages(rewards, returns, discounts, value_preds)
            if tf.reduce_max(tf.abs(advantages)) > 0:
                advantages = -advantages
            return advantages

    agents = [make_agent(cls) for cls in (PPOClipAgent, NegatedAdvantageAgent)]
    for agent in agents:
        train_once(agent)
    base_logits, negated_logits = (agent.actor_net.logits.numpy() for agent in agents)
    assert base_logits.all()
    np.testing.assert_allclose(negated_logits, -base_logits, rtol=1e-5)


def test_custom_advantages_bootstrap_at_time_limit():
    class OneStepTdAgent(PPOClipAgent):
        def compute_advantages(self, rewards, returns, discounts, value_preds):
            return rewards + discounts * value_preds[:, 1:] - value_preds[:, :-1]

    rows, final = make_rollout([MID, LAST, 0], [2, 10, 100], [1, 0])
    agent = make_agent(OneStepTdAgent, discount_factor=0.9, value_pred_loss_coef=1.0)
    loss = agent.train(rows, final_time_step=final).extra.value_estimation_loss
    assert float(loss) == pytest.approx((1 + 0.9 * 10 - 2) ** 2)


def test_subclass_extra_is_returned_and_recorded():
    Extra = collections.namedtuple("Extra", ["ppo", "bonus"])

    class BonusLossAgent(PPOClipAgent):
        def get_loss(self, *args, **keywords):
            loss, extra = super().get_loss(*args, **keywords)
            return loss + 3.0, Extra(extra, tf.constant(3.0))

    agent, base_agent = make_agent(BonusLossAgent), make_agent()
    loss, extra = train_once(agent)
    assert float(loss) == pytest.approx(float(train_once(base_agent).loss) + 3) and extra.bonus == 3
    assert agent.statistics().keys() == {"bonus", *base_agent.statistics()}
    optional_names = ["rewarded_fraction", "learning_rate", "epsilon_clip", "entropy_coef"]
    assert base_agent.statistics().keys() == {*make_agent().statistics(), *optional_names}
    assert _metrics.convert_to_run_metrics(agent.statistics())["bonus"] == 3


class SummaryAgent(PPOClipAgent):
    def entropy_regularization_loss(self, time_steps, entropy, weights, debug_summaries=False):
        tf.summary.scalar("custom", tf.reduce_mean(entropy))
        return super().entropy_regularization_loss(time_steps, entropy, weights, debug_summaries)


def read_summary_steps(directory):
    (path,) = directory.iterdir()
    events = tf.compat.v1.train.summary_iterator(str(path))
    return [
        event.step for event in events for value in event.summary.value if "custom" in value.tag
    ]


@pytest.mark.slow
def test_summary_in_overridden_loss_uses_current_writer_step_and_condition(tmp_path):
    agent = make_agent(SummaryAgent, jit_compile="auto")
    train_once(agent)
    assert agent.compile_boundary == "loop"
    writer = tf.summary.create_file_writer(str(tmp_path))
    for step in (5, 6, 7):
        with writer.as_default(step), tf.summary.record_if(step != 6):
            train_once(agent)
    with writer.as_default(9):
        tf.function(lambda: train_once(agent), autograph=False)()
        with pytest.raises(UserError, match=r"jit_compile=loop cannot run the tf\.summary"):
            train_once(make_agent(SummaryAgent, jit_compile="loop"))
    writer.close()
    assert read_summary_steps(tmp_path) == [5, 7, 9]


def test_uncompilable_override_falls_back_to_graph():
    shapes = []

    class NumpyFunctionAgent(PPOClipAgent):
        def update_reward_normalizer(self, batched_rewards):
            tf.numpy_function(lambda rewards: shapes.append(rewards.shape), [batched_rewards], [])

    with pytest.warns(UserWarning, match="XLA cannot compile"):
        train_once(make_agent(NumpyFunctionAgent, jit_compile="auto"))
    assert shapes == [(3, 9)]


def test_policy_collects_values_from_overridden_apply_value_network():
    class ShiftedValuePolicy(PPOPolicy):
        def apply_value_network(self, *args, **keywords):
            values, state = super().apply_value_network(*args, **keywords)
            return values + 1, state

    policy = ShiftedValuePolicy(TIME_STEP_SPEC, ACTION_SPEC, ConstantActor(), IdentityCritic())
    _, step = make_rollout([MID] * 2, [0, 4], [0])
    assert policy.action(step).info["value_prediction"].numpy().tolist() == [5]
