"""Orders policies: feasible ones by return, then the others by their violation of constraints.

The best checkpoint, the stop conditions, `compare`, `tune` and `--seeds` all use `Score`.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tfa_ppo.training.config.constraints import Constraint

_ROUNDING_TOLERANCE = 1e-9  # The mean of values that equal a bound may round to either side of it.


@functools.total_ordering
@dataclasses.dataclass(frozen=True)
class Score:
    """The standing of a policy. A greater score is better.

    Attributes:
        mean_return: Decides between equal violations.
        violation: The result of `compute_total_violation`; 0 if feasible or unconstrained.
    """

    mean_return: float
    violation: float = 0.0

    def __lt__(self, other: Self) -> bool:
        return (-self.violation, self.mean_return) < (-other.violation, other.mean_return)

    @property
    def is_feasible(self) -> bool:
        return not self.violation


def get_result_score(result: Mapping[str, Any]) -> Score:
    """Returns the score of an evaluation result."""
    return Score(result["mean_return"], result.get("violation", 0.0))


def get_logged_score(row: Mapping[str, Any]) -> Score | None:
    """Returns the score of the evaluation in a metrics row, or None if the row has none."""
    if row.get("eval_return") is None:
        return None
    return Score(row["eval_return"], row.get("eval_violation") or 0.0)


def compute_total_violation(constraints: Iterable[Constraint], means: Mapping[str, float]) -> float:
    """Returns the sum of the violations, each as a fraction of its bound unless that is 0.

    Args:
        constraints: The constraints. One that holds adds 0, so slack offsets no violation.
        means: The value of each constrained metric, by name.
    """
    violations = (
        constraint.compute_violation(means[constraint.metric]) / (abs(constraint.bound) or 1)
        for constraint in constraints
    )
    return math.fsum(violation for violation in violations if violation > _ROUNDING_TOLERANCE)
