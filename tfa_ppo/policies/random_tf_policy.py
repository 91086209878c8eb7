"""Uniformly random actions, in TensorFlow."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.policies import random_py_policy
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import _sampling, array_spec, tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep, set_log_probability
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed

__all__ = ["RandomTFPolicy"]


class RandomTFPolicy(TFPolicy):
    """Samples the action spec uniformly; given a splitter, only the actions that its mask allows.

    It takes the arguments of `TFPolicy`. Its info is zeros, apart from the log-probability.

    TF-Agents' bandit arguments `stationary_mask` and `accepts_per_arm_features` are rejected.
    """

    def __init__(
        self, time_step_spec: TimeStep, action_spec: Nest, *args: Any, **kwargs: Any
    ) -> None:
        for name in ("accepts_per_arm_features", "stationary_mask"):
            value = kwargs.pop(name, None)
            if value is not None and value is not False:
                raise NotImplementedError(
                    f"{name} is not supported; give the mask through "
                    "observation_and_action_constraint_splitter."
                )
        super().__init__(time_step_spec, action_spec, *args, **kwargs)
        if self._splitter is not None:
            random_py_policy.get_maskable_spec(self.action_spec)

    def _action(
        self, time_step: TimeStep, policy_state: Nest, seed: Seed | None = None
    ) -> PolicyStep:
        seed = self._get_stateless_seed(seed)
        outer_shape = tf.shape(time_step.step_type)
        heads = tf.nest.flatten(array_spec.as_array_spec(self.action_spec))
        if self._splitter is None:
            seeds = tf.unstack(tf.random.split(seed, len(heads)))
            samples = [
                _sample_uniform(head, outer_shape, head_seed)
                for head, head_seed in zip(heads, seeds, strict=True)
            ]
        else:
            samples = [
                _sample_legal(heads[0], outer_shape, seed, self._splitter(time_step.observation)[1])
            ]
        action, log_probability = (
            tf.nest.pack_sequence_as(self.action_spec, leaves)
            for leaves in zip(*samples, strict=True)
        )
        info = tensor_spec.zero_spec_nest(self.info_spec, outer_shape)
        if self.emit_log_probability:
            info = set_log_probability(info, log_probability)
        return PolicyStep(action, policy_state, info)


def _sample_uniform(
    spec: array_spec.BoundedArraySpec, outer_shape: tf.Tensor, seed: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a uniform sample within `spec`'s bounds, and its log-probability or log-density."""
    spec = array_spec.BoundedArraySpec.from_spec(spec)
    # Half widths, because the width of an unbounded float64 overflows.
    half_width = spec.maximum.astype(np.float64) / 2 - spec.minimum.astype(np.float64) / 2
    if not array_spec.is_continuous(spec):
        half_width += 0.5
    widths = np.broadcast_to(half_width, spec.shape)
    log_volume = np.sum(np.log(widths[widths > 0]) + np.log(2))
    action = _sampling.sample_tensor(
        spec, outer_shape, functools.partial(tf.random.stateless_uniform, seed=seed)
    )
    return action, tf.fill(outer_shape, np.float32(-log_volume))


def _sample_legal(
    spec: array_spec.BoundedArraySpec, outer_shape: tf.Tensor, seed: tf.Tensor, mask: ValueNest
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns a uniform sample of the actions that `mask` allows, and its log-probability."""
    legal = tf.cast(tf.cast(mask, tf.bool), tf.float32)
    random_py_policy.check_mask_size(legal.shape[-1], spec)
    # The mask of a final observation may be empty; its action is never used.
    legal += 1 - tf.reduce_max(legal, -1, keepdims=True)
    scores = tf.random.stateless_uniform(tf.concat([outer_shape, tf.shape(legal)[-1:]], 0), seed)
    index = tf.argmax(scores + legal, -1) + spec.minimum.item()
    action = tf.reshape(tf.cast(index, spec.dtype), _sampling.get_full_shape(outer_shape, spec))
    return action, tf.broadcast_to(-tf.math.log(tf.reduce_sum(legal, -1)), outer_shape)
