"""Confidence intervals of means. Imports no TensorFlow, so that plots and summaries can use it."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from tfa_ppo.errors import UserError


def compute_mean_interval(values: ArrayLike) -> tuple[float, float]:
    """Returns the mean and the half-width of its 95% Student-t interval (inf for one value)."""
    values = np.asarray(values, np.float64).ravel()
    if not values.size:
        raise UserError("values is empty; a mean needs at least one value.")
    if values.size == 1:
        return float(values[0]), math.inf
    standard_error = values.std(ddof=1) / math.sqrt(values.size)
    return float(values.mean()), float(_compute_t_critical_value(values.size - 1) * standard_error)


def compute_combined_half_width(samples: Iterable[ArrayLike]) -> float:
    """Returns the 95% half-width of an estimate whose error is the sum of several means' errors.

    The degrees of freedom follow the Welch-Satterthwaite equation.

    Args:
        samples: The values behind each mean. The result is infinite if one has a single value.
    """
    arrays = [np.asarray(sample, np.float64) for sample in samples]
    if any(array.size < 2 for array in arrays):
        return math.inf
    variances = np.array([array.var(ddof=1) / array.size for array in arrays])
    if not variances.any():
        return 0.0
    fractions = variances / variances.sum()
    degrees_of_freedom = 1 / np.sum(fractions**2 / [array.size - 1 for array in arrays])
    return _compute_t_critical_value(max(degrees_of_freedom, 1)) * math.sqrt(variances.sum())


def _compute_t_critical_value(degrees_of_freedom: float) -> float:
    """Returns the two-sided 95% critical value of Student's t, without depending on SciPy.

    For n degrees of freedom and t = sqrt(n) tan(a), the density of a is proportional to
    cos(a)^(n - 1).
    """
    angles = np.linspace(0, min(math.pi / 2, 10 / math.sqrt(degrees_of_freedom)), 4001)
    density = np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1)
    cumulative_mass = np.append(0, np.cumsum(density))
    return math.sqrt(degrees_of_freedom) * math.tan(
        np.interp(0.95 * cumulative_mass[-1], cumulative_mass, angles)
    )
