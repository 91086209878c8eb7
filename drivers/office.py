"""The curriculum and the loss term of docs/tutorial.md."""

from typing import Any

import tensorflow as tf

import tfa_ppo
from tfa_ppo.agents import PPOClipAgent
from tfa_ppo.training.callbacks import Controls


class Winter(tfa_ppo.Callback):
    """Starts in mild weather, and lets it get colder while the office stays comfortable."""

    coldest = 4.0

    def on_start(self, trainer: Controls) -> None:
        trainer.call_envs("set_coldest", self.coldest)

    def on_iteration(self, trainer: Controls, row: dict[str, Any]) -> None:
        discomfort = row.get("info/final/degree_hours")
        if discomfort is not None and discomfort < 2 and self.coldest > -8:
            self.coldest -= 0.5
            trainer.call_envs("set_coldest", self.coldest)
        row["coldest"] = self.coldest

    def get_state(self) -> float:
        return self.coldest

    def set_state(self, state: float) -> None:
        self.coldest = state


class Gentle(PPOClipAgent):
    """Spares the compressor: the power that the policy intends should be near the last one."""

    def __init__(self, *args: Any, weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight = weight

    def get_loss(self, time_steps: Any, *args: Any, **kwargs: Any) -> Any:
        loss, terms = super().get_loss(time_steps, *args, **kwargs)
        _actions, _log_probs, _returns, _advantages, _old, weights, *_ = args
        power = self.collect_policy.distribution(time_steps).action.mean()
        changes = tf.square(power - time_steps.observation["power"])[..., 0]
        change = tf.math.divide_no_nan(tf.reduce_sum(weights * changes), tf.reduce_sum(weights))
        return loss + self.weight * change, {**terms._asdict(), "change_loss": change}
