"""Validates the settings and the arguments of a `StepwiseAgent`."""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt

from tfa_ppo._core import spec_checks
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.specs.array_spec import ArraySpec
from tfa_ppo.training.config import SETTINGS, PPOConfig

_MAX_FLOAT32 = np.finfo(np.float32).max
# These require the environments or the training loop of `tfa_ppo.train`.
_UNSUPPORTED_SETTINGS = (
    *("memory", "frame_stack", "mask_splitter", "noise_correlation", "constraints"),
    *("entity_fields", "entity_actions", "critic_fields"),
    *("pretrain_from", "pretrain_columns", "critic_warmup_steps", "init_from"),
    *("callbacks", "stop_at_return", "stop_patience", "stop_after_seconds"),
)


def create_config(base_config: PPOConfig | None, settings: Mapping[str, object]) -> PPOConfig:
    """Returns `base_config` with `settings` applied.

    Raises:
        UserError: A size is missing, or `StepwiseAgent` does not support one of the settings.
    """
    if base_config is not None and not isinstance(base_config, PPOConfig):
        raise UserError(
            f"config is {base_config!r}; pass a PPOConfig, or state_size= and action_size=."
        )
    config = PPOConfig.from_dict({**({} if base_config is None else vars(base_config)), **settings})
    if config.state_size is None or config.action_size is None:
        raise UserError(
            "StepwiseAgent requires state_size and action_size, in the config or as arguments."
        )
    for name in _UNSUPPORTED_SETTINGS:
        if (value := getattr(config, name)) != SETTINGS[name]["default"]:
            alternative = "call load(), or use" if name == "init_from" else "use"
            raise UserError(
                f"StepwiseAgent does not support {name}={value!r}; omit it, or {alternative} "
                "tfa_ppo.train."
            )
    return config


def convert_to_array(name: str, value: npt.ArrayLike, spec: ArraySpec) -> np.ndarray:
    """Returns a copy of `value` in the dtype of `spec`.

    Args:
        name: The argument's name, for error messages.
        value: The argument.
        spec: The required shape and dtype, and for a discrete action its bounds.

    Raises:
        UserError: `value` has another shape, is not finite in float32, or is no valid choice.
    """
    try:
        array = np.asarray(value)
    except ValueError:  # Usually the (observation, info) pair that Gymnasium's `reset` returns.
        raise UserError(
            f"{name} is a ragged {type(value).__name__}; pass numbers of shape {spec.shape}."
        ) from None
    if array.shape != spec.shape:
        raise UserError(f"{name} has shape {array.shape}; the agent needs {spec.shape}.")
    # The comparison is false for NaN, for infinities, and for values that overflow float32.
    if not spec_checks.is_numeric(array.dtype) or not (np.abs(array) <= _MAX_FLOAT32).all():
        raise UserError(f"{name} must contain only finite float32 numbers.")
    is_discrete = spec.dtype.kind == "i"
    if (
        is_discrete
        and array_spec.is_bounded(spec)
        and (array % 1 or not 0 <= array <= spec.maximum)
    ):
        raise UserError(f"{name} is {value!s}; pass an integer from 0 to {spec.maximum}.")
    return array.astype(spec.dtype)
