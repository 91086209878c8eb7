"""A PID controller of a Lagrange multiplier (Stooke et al., 2020, arXiv:2007.03964).

Its error is the recent mean violation divided by the recent root mean square violation. That ratio
is of order 1 and does not depend on the cost's units, so the gains are constants.
"""

import dataclasses
import math

PROPORTIONAL_GAIN, INTEGRAL_GAIN, DERIVATIVE_GAIN = 0.6, 0.02, 0.2
# Per iteration, of the averages of the violation and of its square.
MEAN_DECAY, SQUARE_DECAY = 0.7, 0.9
# In standard deviations of a sample. It covers the error of the recent mean and the difference
# between the sampling and the greedy policy, either of which can leave a run just infeasible.
SAFETY_MARGIN = 0.2
# Bounds the integral's windup while no policy is feasible.
MAX_MULTIPLIER = 10.0


@dataclasses.dataclass
class MultiplierController:
    """The multiplier of one constraint. The field names are checkpoint keys.

    The averages are ratios of decayed sums, so that each sample has the same weight however many
    others end in its iteration.
    """

    multiplier: float = 0.0
    integral: float = 0.0
    error: float = 0.0
    violation_sum: float = 0.0
    violation_count: float = 0.0
    square_sum: float = 0.0
    square_count: float = 0.0

    def update_multiplier(self, count: float, violation_sum: float, square_sum: float) -> None:
        """Advances the controller by one iteration.

        Args:
            count: The number of samples in the iteration. With 0, nothing changes.
            violation_sum: The sum of their violations, each positive if the bound is violated.
            square_sum: The sum of their squared violations.
        """
        if not count:
            return
        violation_sum += SAFETY_MARGIN * math.sqrt(count * square_sum)
        self.violation_sum = MEAN_DECAY * self.violation_sum + violation_sum
        self.violation_count = MEAN_DECAY * self.violation_count + count
        self.square_sum = SQUARE_DECAY * self.square_sum + square_sum
        self.square_count = SQUARE_DECAY * self.square_count + count
        if not self.square_sum:
            return
        scale = math.sqrt(self.square_sum / self.square_count)
        error = self.violation_sum / self.violation_count / scale
        increase, self.error = max(error - self.error, 0.0), error
        self.integral = _clip_multiplier(self.integral + INTEGRAL_GAIN * error)
        self.multiplier = _clip_multiplier(
            PROPORTIONAL_GAIN * error + self.integral + DERIVATIVE_GAIN * increase
        )


def _clip_multiplier(value: float) -> float:
    return min(max(value, 0.0), MAX_MULTIPLIER)
