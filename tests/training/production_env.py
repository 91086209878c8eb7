"""A constrained task with a closed-form optimum. It imports no TensorFlow."""

import gymnasium
import numpy as np
from gymnasium import spaces

PRICES = np.float32([[0.2], [0.8]])


class ProductionEnv(gymnasium.Env):
    """Pays `price * a - a^2 / 2` at each step, for an observed price that is one of `PRICES`.

    Subject to `E[a] <= b`, the optimum is `a = price - max(0.5 - b, 0)`. `info["cost"]` is `a`, and
    the last step's `info["mean_cost"]` is the episode's mean, both multiplied by `cost_scale`.
    """

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, cost_scale=1.0, horizon=4):
        self.cost_scale, self.horizon = cost_scale, horizon

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.costs = []
        return self.sample_price(), {"cost": 1e9}  # A reset is not a step.

    def sample_price(self):
        self.price = self.np_random.choice(PRICES)
        return self.price

    def step(self, action):
        amount = float(action[0])
        reward = float(self.price[0]) * amount - amount**2 / 2
        self.costs.append(self.cost_scale * amount)
        info = {"cost": self.costs[-1], "nested": {"reward": reward}}
        if is_last := len(self.costs) == self.horizon:
            info["mean_cost"] = np.mean(self.costs)
        return self.sample_price(), reward, is_last, False, info
