"""Helpers for policies over discrete actions, and the fields that their infos may have."""

import enum
from typing import NamedTuple

import tensorflow as tf

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import UserError
from tfa_ppo.specs import BoundedTensorSpec
from tfa_ppo.trajectories.policy_step import CommonFields

__all__ = [
    "BanditPolicyType",
    "InfoFields",
    "PolicyInfo",
    "get_num_actions_from_tensor_spec",
    "has_bandit_policy_type",
    "has_chosen_arm_features",
    "masked_argmax",
]


class InfoFields:
    """The names of the fields of `PolicyInfo`, and of a bandit's arm features."""

    LOG_PROBABILITY = CommonFields.LOG_PROBABILITY
    PREDICTED_REWARDS_MEAN = "predicted_rewards_mean"
    MULTIOBJECTIVE_SCALARIZED_PREDICTED_REWARDS_MEAN = (
        "multiobjective_scalarized_predicted_rewards_mean"
    )
    PREDICTED_REWARDS_OPTIMISTIC = "predicted_rewards_optimistic"
    PREDICTED_REWARDS_SAMPLED = "predicted_rewards_sampled"
    BANDIT_POLICY_TYPE = "bandit_policy_type"
    CHOSEN_ARM_FEATURES = "chosen_arm_features"


class PolicyInfo(NamedTuple):
    log_probability: Nest = ()
    predicted_rewards_mean: Nest = ()
    multiobjective_scalarized_predicted_rewards_mean: Nest = ()
    predicted_rewards_optimistic: Nest = ()
    predicted_rewards_sampled: Nest = ()
    bandit_policy_type: Nest = ()


class BanditPolicyType(enum.IntEnum):
    """How an action was chosen."""

    UNKNOWN = 0
    GREEDY = 1
    UNIFORM = 2
    BOLTZMANN = 3
    FALCON = 4


def get_num_actions_from_tensor_spec(action_spec: BoundedTensorSpec) -> int:
    """Returns the number of values of a scalar integer action whose minimum is 0."""
    is_scalar = isinstance(action_spec, BoundedTensorSpec) and action_spec.shape.rank == 0
    if not is_scalar or action_spec.dtype not in (tf.int32, tf.int64) or action_spec.minimum != 0:
        raise UserError(
            f"action_spec must be a bounded int32 or int64 scalar from 0, not {action_spec}."
        )
    return int(action_spec.maximum) + 1


def masked_argmax(
    input_tensor: tf.Tensor, mask: tf.Tensor, output_type: tf.DType = tf.int32
) -> tf.Tensor:
    """Returns the index of each row's largest value that `mask` allows, or -1 if there is none.

    Args:
        input_tensor: The values, with the candidates on the last axis.
        mask: Nonzero for the allowed values. It has the shape of `input_tensor`.
        output_type: The dtype of the result.
    """
    values, allowed = tf.convert_to_tensor(input_tensor), tf.cast(mask, tf.bool)
    if not values.shape.is_compatible_with(allowed.shape):
        raise UserError(f"mask must have the values' shape {values.shape}, not {allowed.shape}.")
    maximum = tf.reduce_max(tf.where(allowed, values, tf.reduce_min(values)), -1, keepdims=True)
    index = tf.argmax(allowed & (values == maximum), -1, output_type)
    return tf.where(tf.reduce_any(allowed, -1), index, tf.constant(-1, output_type))


def has_bandit_policy_type(info: ValueNest, check_for_tensor: bool = False) -> bool:
    """Whether `info` has `bandit_policy_type`, as a tensor if `check_for_tensor`."""
    return _has_field(info, InfoFields.BANDIT_POLICY_TYPE, check_for_tensor)


def has_chosen_arm_features(info: ValueNest, check_for_tensor: bool = False) -> bool:
    """Whether `info` has `chosen_arm_features`, as a tensor if `check_for_tensor`."""
    return _has_field(info, InfoFields.CHOSEN_ARM_FEATURES, check_for_tensor)


def _has_field(info: ValueNest, field: str, as_tensor: bool) -> bool:
    """Returns whether the named tuple `info` has `field`, as a tensor if `as_tensor`."""
    has_field = field in getattr(info, "_fields", ())
    return has_field and (not as_tensor or isinstance(getattr(info, field), tf.Tensor))
