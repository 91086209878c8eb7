"""Uniformly random actions, in NumPy."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tree

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.errors import UserError
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed, Splitter

__all__ = ["RandomPyPolicy"]


def get_maskable_spec(action_spec: SpecNest) -> Any:
    """Returns the only leaf of `action_spec`, or raises unless it is one bounded integer."""
    head, *other_heads = tree.flatten(array_spec.as_array_spec(action_spec))
    is_discrete = array_spec.is_bounded(head) and array_spec.is_discrete(head)
    if other_heads or not is_discrete or np.prod(head.shape) != 1:
        raise NotImplementedError(
            f"A random policy takes a mask only for one bounded integer action, not {action_spec}."
        )
    return head


def check_mask_size(size: int | None, head: array_spec.BoundedArraySpec) -> None:
    """Raises unless a mask of `size` entries has one for each action of `head`."""
    action_count = head.maximum.item() - head.minimum.item() + 1
    if size not in (None, action_count):
        raise UserError(
            f"The action mask has {size} entries; give one for each of {action_count} actions."
        )


class RandomPyPolicy(PyPolicy):
    """Samples the action spec uniformly; given a splitter, only the actions that its mask allows.

    Args:
        time_step_spec: A `TimeStep` of specs, or None for one without an observation.
        action_spec: The specs to sample.
        policy_state_spec: The specs of the state, which is returned unchanged.
        info_spec: The specs of the info, which is also sampled.
        seed: Seeds the NumPy generator.
        outer_dims: The leading dimensions of the actions. By default, those of the observation.
        observation_and_action_constraint_splitter: Splits an observation into an unused input and a
            mask of legal actions.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        policy_state_spec: SpecNest = (),
        info_spec: SpecNest = (),
        seed: int | None = None,
        outer_dims: Sequence[int] | None = None,
        observation_and_action_constraint_splitter: Splitter | None = None,
    ) -> None:
        splitter = observation_and_action_constraint_splitter
        time_step_spec = ts.time_step_spec() if time_step_spec is None else time_step_spec
        super().__init__(time_step_spec, action_spec, policy_state_spec, info_spec, splitter)
        self._head: Any = get_maskable_spec(action_spec) if splitter else None
        self._outer_dims = outer_dims
        self._rng = np.random.default_rng(seed)

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        rng = self._rng if seed is None else np.random.default_rng(seed)
        outer_shape = self._get_outer_shape(time_step)
        splitter = self.observation_and_action_constraint_splitter
        if splitter is None:
            action = array_spec.sample_spec_nest(self.action_spec, rng, outer_shape)
        else:
            action = self._sample_legal_action(
                time_step, splitter(time_step.observation)[1], outer_shape, rng
            )
        info = array_spec.sample_spec_nest(self.info_spec, rng, outer_shape)
        return PolicyStep(action, policy_state, info)

    def _get_outer_shape(self, time_step: TimeStep) -> tuple[int, ...]:
        """Returns `outer_dims` if set; else the outer shape of the observation or step type."""
        if self._outer_dims is not None:
            return tuple(self._outer_dims)
        specs = tree.flatten(self.time_step_spec.observation)
        if time_step is None or not specs:
            return np.shape(getattr(time_step, "step_type", 0))
        shape = np.shape(tree.flatten(time_step.observation)[0])
        return shape[: len(shape) - len(specs[0].shape)]

    def _sample_legal_action(
        self,
        time_step: TimeStep,
        mask: ValueNest,
        outer_shape: tuple[int, ...],
        rng: np.random.Generator,
    ) -> Any:
        """Returns a uniform sample of the actions that `mask` allows, for each outer index."""
        head, legal = self._head, np.asarray(mask, bool)
        check_mask_size(legal.shape[-1], head)
        has_empty_mask = ~legal.any(-1) & (np.asarray(time_step.step_type) != ts.StepType.LAST)
        if has_empty_mask.any():
            raise UserError(
                f"The action mask of environment {has_empty_mask.argmax()} allows no action on a "
                "live step; allow at least one, or end the episode."
            )
        outer_shape = np.broadcast_shapes(outer_shape, legal.shape[:-1])
        index = np.argmax(rng.random((*outer_shape, legal.shape[-1])) + legal, -1)
        action = np.reshape(index + head.minimum.item(), (*outer_shape, *head.shape)).astype(
            head.dtype
        )
        return tree.unflatten_as(self.action_spec, [action])
