"""The hyperparameters of a PPO agent, and their validation."""

import dataclasses

import tensorflow as tf

from tfa_ppo._core import per_call_values
from tfa_ppo.errors import UserError
from tfa_ppo.typing.types import FloatOrReturningFloat

_FRACTIONS = ("lambda_value", "discount_factor", "advantage_decay")
_MAY_BE_NEGATIVE = ("entropy_regularization", "initial_adaptive_kl_beta")


@dataclasses.dataclass
class Settings:
    """The arguments of the same names of `PPOAgent`, which documents them.

    While the update is traced, a float that the program has assigned is a variable.
    """

    importance_ratio_clipping: FloatOrReturningFloat
    lambda_value: float
    discount_factor: float
    entropy_regularization: FloatOrReturningFloat
    policy_l2_reg: float
    value_function_l2_reg: float
    shared_vars_l2_reg: float
    value_pred_loss_coef: float
    num_epochs: int
    use_gae: bool
    use_td_lambda_return: bool
    reward_norm_clipping: float
    observation_norm_clipping: float
    log_prob_clipping: float
    kl_cutoff_factor: float | None
    kl_cutoff_coef: float
    initial_adaptive_kl_beta: float
    adaptive_kl_target: float
    adaptive_kl_tolerance: float
    gradient_clipping: float | None
    value_clipping: float | None
    compute_value_and_advantage_in_train: bool
    minibatch_size: int | None
    sequence_length: int | None
    normalize_advantages: bool
    target_kl: float | None
    training_mode: bool | None
    advantage_decay: float

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if not isinstance(value, int | float):
                continue
            if name in ("num_epochs", "minibatch_size", "sequence_length"):
                if value < 1 or value != int(value):
                    raise UserError(f"{name} is {value}; pass a whole number of at least 1.")
            elif name in _FRACTIONS and not 0 <= value <= 1:
                raise UserError(f"{name} is {value}; pass a number from 0 to 1.")
            elif not value >= 0 and name not in _MAY_BE_NEGATIVE:
                raise UserError(f"{name} is {value}; pass a number of at least 0.")
        if self.advantage_decay != 1 and not self.use_gae:
            raise UserError(
                f"advantage_decay applies to GAE, but use_gae={self.use_gae}; pass use_gae=True, "
                f"or omit advantage_decay={self.advantage_decay}."
            )

    @property
    def has_kl_cutoff(self) -> bool:
        return is_enabled(self.kl_cutoff_factor) and is_enabled(self.kl_cutoff_coef)

    @property
    def training(self) -> bool:
        """The `training` argument of the networks in an update."""
        return self.training_mode is None or bool(self.training_mode)

    def get_clip_range(self) -> tf.Tensor | None:
        """Returns the current clip range of the probability ratio, or None without clipping."""
        setting = self.importance_ratio_clipping
        return get_current_value(setting) if is_enabled(setting) else None


def is_enabled(setting: FloatOrReturningFloat | None) -> bool:
    """Returns whether a number, variable or schedule can be non-zero."""
    return callable(setting) or tf.is_tensor(setting) or bool(setting)


def get_current_value(setting: FloatOrReturningFloat) -> tf.Tensor:
    """Returns the current value of a number, a variable, or a function of no arguments."""
    return tf.cast(per_call_values.evaluate(setting) if callable(setting) else setting, tf.float32)
