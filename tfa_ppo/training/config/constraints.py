"""Parses constraints: bounds on the mean of a metric over episodes. Imports no NumPy."""

import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Literal

from tfa_ppo.errors import UserError
from tfa_ppo.training.config import setting_types

type Aggregation = Literal["return", "length", "final", "sum", "mean"]

_EXAMPLE = "info/final/fill_rate>=0.98"
_METRIC_FORMS = "mean_return, mean_length, info/final/KEY, info/sum/KEY or info/KEY"
_EPISODE_METRICS: dict[str, Aggregation] = {"mean_return": "return", "mean_length": "length"}
_INFO_PREFIXES: dict[str, Aggregation] = {
    "info/final/": "final",
    "info/sum/": "sum",
    "info/": "mean",
}


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A bound on a metric that evaluation reports. `str` gives its canonical text.

    Attributes:
        metric: One of `mean_return`; `mean_length`; `info/final/KEY`, the value on an episode's
            last step; `info/sum/KEY`, the sum over an episode; or `info/KEY`, the mean over the
            steps that report it.
        operator: The required relation of the metric to `bound`.
        bound: The inclusive limit.
    """

    metric: str
    operator: Literal[">=", "<="]
    bound: float

    def __str__(self) -> str:
        return f"{self.metric}{self.operator}{self.bound!r}".removesuffix(".0")

    @property
    def aggregation(self) -> Aggregation:
        """How the steps of an episode determine the metric."""
        return _split_metric(self.metric)[0]

    @property
    def info_key(self) -> str | None:
        """The key in `info`, with `/` between nested keys; None for the return and the length."""
        return _split_metric(self.metric)[1]

    def compute_violation(self, value: float) -> float:
        """Returns how far `value` is beyond the bound: positive if violated, negative if slack."""
        return self.bound - value if self.operator == ">=" else value - self.bound


def parse_constraints(texts: str | Iterable[str]) -> tuple[Constraint, ...]:
    """Parses constraints such as `info/final/fill_rate>=0.98`.

    Args:
        texts: One text for each constraint, or all of them in one comma-separated text.

    Raises:
        UserError: If a constraint is malformed, repeated, or contradicts another.
    """
    return setting_types.convert_argument("constraints", texts, _parse_list)


def constraint_list(value: object) -> tuple[str, ...]:
    """Converts the `constraints` setting to the canonical text of each constraint."""
    return tuple(map(str, _parse_list(value)))


def _parse_list(value: object) -> tuple[Constraint, ...]:
    """Parses constraints; raises a ValueError if two bound the same side or are contradictory."""
    constraints = setting_types.sequence(_parse_constraint)(value)
    for first, second in itertools.combinations(constraints, 2):
        if first.metric != second.metric:
            continue
        if first.operator == second.operator:
            raise ValueError(f"{first} and {second} bound the same side; keep one")
        if first.compute_violation(second.bound) > 0:
            raise ValueError(f"no value satisfies both {first} and {second}")
    return constraints


def _parse_constraint(value: object) -> Constraint:
    text = str(value).replace("\N{GREATER-THAN OR EQUAL TO}", ">=")
    text = text.replace("\N{LESS-THAN OR EQUAL TO}", "<=")
    metric, *tokens = (token.strip() for token in re.split(r"([<>=!]+)", text))
    if not tokens:
        raise ValueError(
            f"{text!r} has no >= or <=; write it like '{_EXAMPLE}', with the quotes in a shell"
        )
    if len(tokens) > 2:
        raise ValueError(f"{text!r} has several operators; write each bound as one constraint")
    operator, bound = tokens
    if operator not in (">=", "<="):
        raise ValueError(f"the operator of {text!r} must be >= or <=")
    _split_metric(metric)
    try:
        return Constraint(metric, ">=" if operator == ">=" else "<=", setting_types.real()(bound))
    except ValueError as error:
        raise ValueError(f"the bound of {text!r} is invalid: {error}") from None


def _split_metric(metric: str) -> tuple[Aggregation, str | None]:
    """Returns the aggregation of `metric` and its key in `info`, or raises a `UserError`."""
    if metric in _EPISODE_METRICS:
        return _EPISODE_METRICS[metric], None
    prefix = next(filter(metric.startswith, _INFO_PREFIXES), metric)
    if prefix == metric:
        raise UserError(f"the metric {metric!r} must be {_METRIC_FORMS}")
    return _INFO_PREFIXES[prefix], metric.removeprefix(prefix)
