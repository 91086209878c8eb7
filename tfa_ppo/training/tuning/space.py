"""The search space: the searched settings and their values. Imports Optuna lazily."""

import dataclasses
import os
import random
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tfa_ppo._core import messages
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import SETTINGS, PPOConfig, setting_types, settings

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

# By setting: a list of choices, or a dict with `low`, `high` and `log`. It is plain JSON.
Space = dict[str, Any]

# The others decide the task, the budget or the machine, so trials could not be compared.
_SEARCHABLE = [
    *(name for name, setting in SETTINGS.items() if setting.get("per_group")),
    *("rollout_steps", "num_envs", "frame_stack", "callbacks", "group_settings"),
    *("centralized_critic", "opponent_pool_size", "snapshot_every", "pool_probability"),
]
# The effective horizon is 1 / (1 - value), so `log` applies to 1 - value.
_DISCOUNT_SETTINGS = ("gamma", "gae_lambda")
_EXPECTED_FORMAT = 'a list of choices, or a range such as {"low": 0.001, "high": 0.1, "log": true}'


def read_space(source: Mapping[str, object] | str | os.PathLike[str]) -> Space:
    """Checks the user's space, which is a dict, its JSON, or a file that holds the JSON."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and "{" not in source):
        try:
            source = Path(source).expanduser().read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8 text")
            raise UserError(f"Cannot read the space from {str(source)!r}: {reason}.") from None
    try:
        space = setting_types.mapping(source)
    except ValueError:
        raise UserError(
            f"The space must be a JSON object that gives settings {_EXPECTED_FORMAT}."
        ) from None
    if not space:
        raise UserError("The space is empty; name a setting, or leave it out for the default one.")
    return {name: _validate_values(name, values) for name, values in space.items()}


def create_default_space(defaults: PPOConfig, continuous: bool, fixed: Collection[str]) -> Space:
    """Returns the default space around `defaults`, without the `fixed` settings."""
    base_config: Any = defaults

    def scale_value(value: int, *factors: float) -> list[int]:
        return sorted({max(1, round(value * factor)) for factor in factors})

    rate = base_config.learning_rate
    space: Space = {
        "learning_rate": {
            "low": _round_to_three_digits(rate / 4),
            "high": _round_to_three_digits(rate * 4),
            "log": True,
        },
        "gamma": {"low": 0.9, "high": 0.9999, "log": True},
        "gae_lambda": {"low": 0.8, "high": 0.99, "log": True},
        "epsilon_clip": {"low": 0.1, "high": 0.3, "log": False},
        "rollout_steps": scale_value(base_config.rollout_steps, 0.5, 1, 2, 4),
        "batch_size": scale_value(base_config.batch_size, 0.5, 1, 2),
        "epochs": scale_value(base_config.epochs, 0.5, 1, 2),
    }
    if not continuous:
        space["entropy_coef"] = {"low": 1e-4, "high": 0.05, "log": True}
    elif (
        not base_config.init_from and base_config.actor_network is None
    ):  # They define their own stddev.
        space["log_std_init"] = {"low": -2.0, "high": 0.0, "log": False}
    if space.keys() <= set(fixed):
        raise UserError(
            f"Every setting of the default space is given ({', '.join(space)}), so none is left to "
            "search. Leave some out, or name them in --space."
        )
    return {name: values for name, values in space.items() if name not in fixed}


def get_changed_settings(config: PPOConfig) -> set[str]:
    """Returns the names of the settings in `config` that differ from their defaults."""
    return {
        name for name, setting in SETTINGS.items() if getattr(config, name) != setting["default"]
    }


def create_distributions(space: Space) -> dict[str, "BaseDistribution"]:
    """Returns Optuna's distribution of each parameter of `space`, by name."""
    from optuna import distributions as optuna_distributions

    distributions_by_name: dict[str, BaseDistribution] = {}
    for name, values in space.items():
        if isinstance(values, list):
            distributions_by_name[name] = optuna_distributions.CategoricalDistribution(values)
        elif _uses_complement(name, values):
            low, high = _compute_complement(values["high"]), _compute_complement(values["low"])
            distributions_by_name[f"1-{name}"] = optuna_distributions.FloatDistribution(
                low, high, log=True
            )
        elif isinstance(values["low"], int):
            distributions_by_name[name] = optuna_distributions.IntDistribution(**values)
        else:
            distributions_by_name[name] = optuna_distributions.FloatDistribution(**values)
    return distributions_by_name


def sample_latin_hypercube(space: Space, count: int, seed: int) -> list[dict[str, object]]:
    """Samples a Latin hypercube of `count` points: one in each equal stratum of a range."""
    rng = random.Random(seed)
    points: list[dict[str, object]] = [{} for _ in range(count)]
    columns: dict[str, Any] = create_distributions(space)
    for name, distribution in columns.items():
        for point, stratum in zip(points, rng.sample(range(count), count), strict=True):
            fraction = (stratum + rng.random()) / count
            if hasattr(distribution, "choices"):
                point[name] = distribution.choices[int(fraction * len(distribution.choices))]
                continue
            low, high = distribution.low, distribution.high
            value = (
                low * (high / low) ** fraction
                if distribution.log
                else low + fraction * (high - low)
            )
            point[name] = round(value) if isinstance(low, int) else value
    return points


def to_settings(space: Space, parameters: Mapping[str, Any]) -> dict[str, str]:
    """The flag text for Optuna's `parameters`. A real number keeps three digits."""
    texts = {}
    for name, values in space.items():
        if _uses_complement(name, values):
            value = _compute_complement(_round_to_three_digits(parameters[f"1-{name}"]))
        else:
            value = parameters[name]
        if isinstance(values, dict) and isinstance(value, float):
            value = value if _uses_complement(name, values) else _round_to_three_digits(value)
            value = min(max(value, values["low"]), values["high"])
        texts[name] = setting_types.to_text(value)
    return texts


def to_parameters(space: Space, flags: Mapping[str, str]) -> dict[str, Any]:
    """Optuna's parameters for those of `flags` that lie within the space."""
    parameters = {}
    for name, values in space.items():
        value = _to_optuna_value(settings.convert(name, flags[name]))
        if isinstance(values, list):
            is_within = value in values
        else:
            is_within = value != "" and values["low"] <= value <= values["high"]
        if is_within and _uses_complement(name, values):
            parameters[f"1-{name}"] = _compute_complement(value)
        elif is_within:
            parameters[name] = value
    return parameters


def apply_settings(config: PPOConfig, texts: Mapping[str, Any]) -> PPOConfig:
    """Returns a copy of `config` with the settings in `texts`, given as flag text or values."""
    return dataclasses.replace(config, **texts)


def _validate_values(name: str, values: object) -> list[Any] | dict[str, object]:
    """Returns the distinct choices or the range that `values` gives `name`, or raises."""
    if name not in SETTINGS:
        hint = messages.format_suggestion(name, _SEARCHABLE)
        raise UserError(f"The space names {name!r}, which is no setting.{hint}")
    if name not in _SEARCHABLE:
        raise UserError(
            f"{name} cannot be searched, since all trials need the same task, budget and "
            "evaluation. Give it as a flag."
        )
    if isinstance(values, list) and values:
        choices = list(
            dict.fromkeys(_to_optuna_value(settings.convert(name, choice)) for choice in values)
        )
        if setting_types.OBJECT_PLACEHOLDER in repr(choices):
            raise UserError(f"A choice for {name} has no name to store; give it as file.py:Name.")
        return choices
    if not isinstance(values, Mapping) or set(values) - {"log"} != {"low", "high"}:
        raise UserError(f"The space gives {name} {values!r}; give {_EXPECTED_FORMAT}.")
    low, high = (settings.convert(name, values[end]) for end in ("low", "high"))
    log = values.get("log", False)
    if not all(type(end) in (int, float) for end in (low, high)):
        raise UserError(f"{name} is no number, so it has no range; give a list of choices.")
    if not low < high or not isinstance(log, bool):
        raise UserError(f"The range of {name} needs low below high, and log true or false.")
    if log and (high >= 1 if name in _DISCOUNT_SETTINGS else low <= 0):
        bound = "high below 1" if name in _DISCOUNT_SETTINGS else "low above 0"
        raise UserError(f"A log range of {name} needs {bound}.")
    return {"low": low, "high": high, "log": log}


def _to_optuna_value(value: object) -> Any:
    """Returns a number unchanged, and any other `value` as flag text, for Optuna to store."""
    return value if isinstance(value, int | float) else setting_types.to_text(value)


def _uses_complement(name: str, values: object) -> bool:
    """Whether Optuna samples `1 - value`, as it does for a log range of a discount setting."""
    return name in _DISCOUNT_SETTINGS and isinstance(values, dict) and values["log"]


def _compute_complement(value: float) -> float:
    return round(1 - value, 15)


def _round_to_three_digits(value: float) -> float:
    return float(f"{value:.3g}")
