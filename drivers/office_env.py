"""The office heating environment and the scripted thermostat policy of docs/tutorial.md."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict

HOURS_PER_STEP = 0.5
STEPS_PER_DAY = 48
OPENS, CLOSES = 8, 18
# Degrees Celsius.
MIN_OPEN_TEMPERATURE, MIN_CLOSED_TEMPERATURE, MAX_TEMPERATURE = 20.0, 14.0, 24.0
EUROS_PER_DEGREE_HOUR = 1.0  # The penalty outside these limits.

AIR, WALLS = 3.0, 15.0  # Heat capacities, in kWh per degree.
AIR_TO_WALLS, AIR_TO_OUTSIDE = 1.2, 0.2  # Conductances, in kW per degree.
PUMP, PEOPLE, SUN = 10.0, 0.8, 2.5  # Maximum heat outputs, in kW.
FORECAST_OFFSETS = (0, 2, 4, 8, 12)  # Step offsets of the observed prices.

Observation = dict[str, np.ndarray]


class Office(gymnasium.Env):
    """Each half hour, set the pump's power from 0 to 1. The reward is minus the cost in euros.

    The cost is electricity plus discomfort. The walls store heat, and no sensor shows how much.
    The pump is less efficient in the cold and at high power. Prices peak twice a day, by an
    amount that differs from day to day.
    """

    action_space = Box(0, 1, (1,))
    observation_space = Dict(
        indoor=Box(-np.inf, np.inf, (1,)),
        outdoor=Box(-np.inf, np.inf, (1,)),
        sun=Box(0, 1, (1,)),
        hour=Box(0, 24, (1,)),
        clock=Box(-1, 1, (2,)),  # Sine and cosine of the hour, continuous at midnight.
        prices=Box(0, np.inf, (len(FORECAST_OFFSETS),)),
        power=Box(0, 1, (1,)),  # The last action.
    )

    def __init__(self, days: int = 3, coldest: float = -8.0) -> None:
        self._days, self._coldest = days, coldest

    def set_coldest(self, degrees: float) -> None:
        """Sets the minimum of the mean outdoor temperature that later episodes sample."""
        self._coldest = degrees

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        # All random values are sampled here, so weather and prices do not depend on the policy.
        rng, days = self.np_random, self._days + 1
        hours = np.arange(days * STEPS_PER_DAY) * HOURS_PER_STEP % 24

        def sample_daily(low: float, high: float) -> np.ndarray:
            return rng.uniform(low, high, days).repeat(STEPS_PER_DAY)

        def compute_peak(hour: float) -> np.ndarray:
            return np.exp(-(((hours - hour) / 2) ** 2))

        drift = rng.normal(0, 0.2, len(hours)).cumsum()
        swing = 4 * np.cos((hours - 15) * np.pi / 12)
        self._outdoor = (rng.uniform(self._coldest, 10) + swing + drift).tolist()
        self._sun = (sample_daily(0, 1) * (1 - ((hours - 12) / 4.5) ** 2).clip(0)).tolist()
        self._prices = (
            sample_daily(0.08, 0.2)
            + sample_daily(0, 0.8) * compute_peak(9)
            + sample_daily(0, 0.8) * compute_peak(17)
        )
        self._air = self._walls = rng.uniform(17, 20)
        self._step, self._power = 0, 0.0
        self._totals = {"euros": 0.0, "kwh": 0.0, "degree_hours": 0.0, "wear": 0.0}
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict]:
        power, outdoor = float(action[0]), self._outdoor[self._step]
        water = 30 + 20 * power
        efficiency = 0.4 * (water + 273) / max(water - outdoor, 15)
        kwh = PUMP * power / efficiency * HOURS_PER_STEP
        euros = kwh * float(self._prices[self._step])

        gains = PUMP * power + SUN * self._sun[self._step] + PEOPLE * self._is_open()
        stored = AIR_TO_WALLS * (self._air - self._walls)
        self._air += (
            (gains - stored - AIR_TO_OUTSIDE * (self._air - outdoor)) * HOURS_PER_STEP / AIR
        )
        self._walls += stored * HOURS_PER_STEP / WALLS
        self._step += 1
        min_temperature = MIN_OPEN_TEMPERATURE if self._is_open() else MIN_CLOSED_TEMPERATURE
        degree_hours = (
            max(min_temperature - self._air, self._air - MAX_TEMPERATURE, 0) * HOURS_PER_STEP
        )

        wear, self._power = abs(power - self._power), power
        for name, amount in zip(self._totals, (euros, kwh, degree_hours, wear), strict=True):
            self._totals[name] += amount
        truncated = self._step == self._days * STEPS_PER_DAY
        reward = -euros - EUROS_PER_DEGREE_HOUR * degree_hours
        return self._observe(), reward, False, truncated, dict(self._totals) if truncated else {}

    def _hour(self) -> float:
        return self._step * HOURS_PER_STEP % 24

    def _is_open(self) -> bool:
        return OPENS <= self._hour() < CLOSES

    def _observe(self) -> Observation:
        angle = self._hour() * math.pi / 12
        values = {
            "indoor": [self._air],
            "outdoor": [self._outdoor[self._step]],
            "sun": [self._sun[self._step]],
            "hour": [self._hour()],
            "clock": [math.sin(angle), math.cos(angle)],
            "prices": [self._prices[self._step + offset] for offset in FORECAST_OFFSETS],
            "power": [self._power],
        }
        return {name: np.array(value, np.float32) for name, value in values.items()}


def thermostat(observation: Observation) -> list[float]:
    """A heating curve and a proportional term. It preheats at night, when power is cheap."""
    indoor, outdoor, hour = (observation[name][0] for name in ("indoor", "outdoor", "hour"))
    target = 21.0 if hour < OPENS else 20.0 if hour < 17.5 else 17.0
    return [AIR_TO_OUTSIDE * (target - outdoor) / PUMP + 0.8 * (target - indoor)]
