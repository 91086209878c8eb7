"""Players that choose the actions of a group: a policy with per-agent state, or random sampling."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import LAST
from tfa_ppo._env_runtime import step_info
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.distributions import ops
from tfa_ppo.multi_agent._turns import StatefulPlayer, Turns, index_nest
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Splitter


def make_batched_function(
    function: Callable[..., ValueNest], specs: tuple[SpecNest, ...]
) -> Callable[..., ValueNest]:
    """A `tf.function` that is traced once for all batch sizes of its arguments' `specs`."""
    signature = tree.map_structure(
        lambda spec: tf.TensorSpec([None, *spec.shape], spec.dtype), tensor_spec.from_spec(specs)
    )
    return tf.function(lambda *args: function(*args), input_signature=signature, autograph=False)


class PolicyPlayer(StatefulPlayer):
    """Runs a TensorFlow `policy`, with a policy state for each of `rows` agents."""

    def __init__(self, policy: TFPolicy, rows: int) -> None:
        self.policy, self.host_policy = policy, HostPolicy(policy)
        state = tree.map_structure(np.array, self.host_policy.get_initial_state(rows))
        super().__init__(self.host_policy.action, state)

    def refresh(self) -> None:
        """Makes the next action read the current weights."""
        self.host_policy.refresh()

    def recompute_policy_info(self, turns: Turns) -> Turns:
        """Returns `turns` with the policy info that the current weights give their actions.

        Also overwrites the recurrent state of their rows. The update then finds a probability ratio
        of 1, here and in the turns that follow.
        """
        # A turn records the networks' memory from before it. The rest of the state stays as it is.
        previous_state = self.state and index_nest(self.state, turns.row) | turns.info.get(
            "policy_state", {}
        )
        info, state = tree.map_structure(
            np.asarray,
            self._evaluate_actions(turns.time_step, turns.action, turns.info, previous_state),
        )
        self.remember(turns.row, state)
        return turns._replace(info=info)

    @functools.cached_property
    def _evaluate_actions(self) -> Callable[..., ValueNest]:
        """A traced function from `(time_step, action, info, state)` to the new info and state."""
        policy = self.policy

        def evaluate_actions(
            time_step: TimeStep, action: ValueNest, info: Nest, state: ValueNest
        ) -> ValueNest:
            step = policy.distribution(time_step, state)
            if "log_probability" not in info:  # It holds the distribution's parameters instead.
                return step.info, step.state
            log_probability = ops.log_prob(step.action, action, 1)
            return {**step.info, "log_probability": log_probability}, step.state

        specs = (
            policy.time_step_spec,
            policy.action_spec,
            policy.info_spec,
            policy.policy_state_spec,
        )
        return make_batched_function(evaluate_actions, specs)


class RandomPlayer:
    """Samples each element of an action uniformly from its legal values."""

    def __init__(self, action_spec: SpecNest, splitter: Splitter | None, seed: int) -> None:
        self._spec, self._splitter = action_spec, splitter
        self._stack = Layout(action_spec).stack
        self._random = np.random.default_rng(seed)
        self._placeholder_action = step_info.sample_legal_action(action_spec, None, self._random)

    def act(self, time_step: TimeStep, rows: np.ndarray, slot_mask: np.ndarray) -> PolicyStep:
        """Samples a legal action for each non-LAST turn in `slot_mask`; others get placeholders."""
        masks = self._splitter and self._splitter(time_step.observation)[1]
        masks = tree.map_structure(np.asarray, masks)
        actions = [self._placeholder_action] * len(slot_mask)
        for slot in np.flatnonzero(slot_mask & (time_step.step_type != LAST)):
            mask = index_nest(masks, slot) if self._splitter else None
            actions[slot] = step_info.sample_legal_action(self._spec, mask, self._random)
        return PolicyStep(self._stack(actions), (), ())
