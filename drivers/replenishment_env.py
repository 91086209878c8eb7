"""Multi-product replenishment with one inbound order per shift, and an (s, Q) baseline rule.

An episode has `horizon` shifts and a random product count in [min_products, max_products], padded
to `slot_count` rows. The action selects one product (index 0 places no order, index i + 1 orders
product i) and an order quantity in shifts of that product's mean demand. Unmet demand is lost.

The reward is profit in euros: margin on sales, minus holding and fixed order costs. The service
constraint is E[info["fill_rate"]] >= FILL_RATE_TARGET at the end of an episode. The reward
does not include it.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

type Observation = dict[str, np.ndarray]
type Action = dict[str, Any]

FILL_RATE_TARGET = 0.98
MAX_ORDER_SHIFTS = 24.0
PROMOTION_LOOKAHEAD = 8
FEATURE_NAMES = (
    "present",
    "on_hand_shifts",
    "on_order_shifts",
    "shifts_to_arrival",
    "lead_time",
    "mean_demand",
    "demand_variation",
    "margin",
    "holding_cost",
    "order_cost",
    "lead_time_forecast",
    "lookahead_forecast",
)


class Replenishment(gymnasium.Env):
    """Lost-sales inventory system with promotions and one outstanding order per product."""

    def __init__(
        self, min_products: int = 4, max_products: int = 8, slot_count: int = 16, horizon: int = 120
    ) -> None:
        if not 1 <= min_products <= max_products <= slot_count:
            raise ValueError(
                "expected 1 <= min_products <= max_products <= slot_count, got "
                f"{min_products}, {max_products}, {slot_count}"
            )
        self.min_products, self.max_products = min_products, max_products
        self.slot_count, self.horizon = slot_count, horizon
        self.observation_space = spaces.Dict(
            products=spaces.Box(0, np.inf, (slot_count, len(FEATURE_NAMES)), np.float32),
            context=spaces.Box(0, np.inf, (2,), np.float32),
            action_mask=spaces.MultiBinary(slot_count + 1),
        )
        self.action_space = spaces.Dict(
            product=spaces.Discrete(slot_count + 1),
            quantity=spaces.Box(1.0, MAX_ORDER_SHIFTS, (1,), np.float32),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, float]]:
        super().reset(seed=seed)
        rng = self.np_random
        count = self.product_count = int(rng.integers(self.min_products, self.max_products + 1))
        self.mean_demand = rng.uniform(4, 20, count)
        self.demand_variation = rng.uniform(0.3, 0.9, count)
        self.margin = rng.uniform(0.6, 2.5, count)
        self.holding_cost = rng.uniform(0.03, 0.09, count)
        self.order_cost = rng.uniform(10, 40, count)
        self.lead_time = rng.integers(1, 5, count)

        # All exogenous randomness is sampled here, so equal seeds give paired episodes.
        length = self.horizon + PROMOTION_LOOKAHEAD + 1
        promotion = np.repeat(rng.random((length // 4 + 1, count)) < 0.12, 4, axis=0)[:length]
        uplift = 1.0 + 1.5 * promotion
        shape = self.demand_variation**-2
        self.demand = np.round(rng.gamma(shape, uplift * self.mean_demand / shape))
        cumulative = np.vstack([np.zeros(count), np.cumsum(uplift, axis=0)])
        shifts = np.arange(self.horizon + 1)[:, None]
        columns = np.arange(count)
        self.lead_time_forecast = (
            cumulative[shifts + self.lead_time + 1, columns] - cumulative[shifts, columns]
        )
        self.lookahead_forecast = (
            cumulative[shifts + PROMOTION_LOOKAHEAD, columns] - cumulative[shifts, columns]
        )

        self.on_hand = np.round(self.mean_demand * rng.uniform(5, 14, count))
        self.on_order = np.zeros(count)
        self.shifts_to_arrival = np.zeros(count, np.int64)
        self.shift = 0
        self.total_profit = self.total_demand = self.total_sales = 0.0
        self.static_features = np.zeros((self.slot_count, len(FEATURE_NAMES)), np.float32)
        self.static_features[:count, 0] = 1
        self.static_features[:count, 4:10] = np.transpose(
            [
                self.lead_time,
                self.mean_demand,
                self.demand_variation,
                self.margin,
                self.holding_cost,
                self.order_cost,
            ]
        )
        return self.get_observation(), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict[str, float]]:
        index = int(action["product"]) - 1
        profit = 0.0
        if index >= 0:
            if index >= self.product_count or self.shifts_to_arrival[index]:
                raise ValueError(f"action product={index + 1} is masked")
            order_shifts = min(max(float(action["quantity"][0]), 1.0), MAX_ORDER_SHIFTS)
            self.on_order[index] = round(order_shifts * self.mean_demand[index])
            self.shifts_to_arrival[index] = self.lead_time[index]
            profit -= self.order_cost[index]

        demand = self.demand[self.shift]
        sales = np.minimum(demand, self.on_hand)
        self.on_hand -= sales
        profit += sales @ self.margin - self.on_hand @ self.holding_cost
        arrivals = self.on_order * (self.shifts_to_arrival == 1)
        self.on_hand += arrivals
        self.on_order -= arrivals
        self.shifts_to_arrival -= self.shifts_to_arrival > 0
        self.shift += 1

        demand_units, sales_units = float(demand.sum()), float(sales.sum())
        self.total_profit += profit
        self.total_demand += demand_units
        self.total_sales += sales_units
        truncated = self.shift == self.horizon
        info = {}
        if truncated:
            info = {"profit": self.total_profit, "fill_rate": self.total_sales / self.total_demand}
        return self.get_observation(), float(profit), False, truncated, info

    def get_observation(self) -> Observation:
        count = self.product_count
        products = self.static_features.copy()
        products[:count, 1] = self.on_hand / self.mean_demand
        products[:count, 2] = self.on_order / self.mean_demand
        products[:count, 3] = self.shifts_to_arrival
        products[:count, 10] = self.lead_time_forecast[self.shift]
        products[:count, 11] = self.lookahead_forecast[self.shift]
        action_mask = np.zeros(self.slot_count + 1, np.int8)
        action_mask[0] = 1
        action_mask[1 : count + 1] = self.shifts_to_arrival == 0
        context = np.float32([count, np.count_nonzero(action_mask) - 1])
        return {"products": products, "context": context, "action_mask": action_mask}


def select_order(
    observation: Observation, safety_factor: float = 1.6, quantity_factor: float = 1.1
) -> Action:
    """Orders the economic order quantity of the product that is furthest below its reorder point.

    The defaults maximize profit subject to FILL_RATE_TARGET, in a grid search at 4 to 8 products.
    """
    orderable = np.flatnonzero(observation["action_mask"][1:])
    no_order = {"product": 0, "quantity": np.float32([8.0])}
    if not len(orderable):
        return no_order
    features = dict(zip(FEATURE_NAMES, observation["products"][orderable].T, strict=True))
    forecast = features["lead_time_forecast"]
    safety_stock = safety_factor * features["demand_variation"] * np.sqrt(forecast)
    slack = features["on_hand_shifts"] - forecast - safety_stock
    index = int(np.argmin(slack))
    if slack[index] > 0:
        return no_order
    economic_shifts = np.sqrt(
        2 * features["order_cost"] / (features["holding_cost"] * features["mean_demand"])
    )
    quantity = quantity_factor * economic_shifts[index] - slack[index]
    return {
        "product": int(orderable[index]) + 1,
        "quantity": np.float32([np.clip(quantity, 1.0, MAX_ORDER_SHIFTS)]),
    }
