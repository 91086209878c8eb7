"""A delivery tour whose observation is a `Graph` of customers, and the nearest neighbor rule.

A vehicle leaves a depot, visits each customer once and returns. The nodes are the customers that
remain, and edges join each to its nearest ones. The return is the negative tour length.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

NEIGHBOR_COUNT = 3
NODE_FEATURES = ("distance_to_vehicle", "distance_to_depot", "x", "y")


class Routing(gymnasium.Env):
    """Visits between `min_customers` and `max_customers` random points of the unit square."""

    def __init__(self, min_customers: int = 10, max_customers: int = 16) -> None:
        self.min_customers, self.max_customers = min_customers, max_customers
        self.observation_space = spaces.Graph(
            node_space=spaces.Box(0, 2, (len(NODE_FEATURES),), np.float32),
            edge_space=spaces.Box(0, 2, (1,), np.float32),
        )
        self.action_space = spaces.Discrete(max_customers)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[spaces.GraphInstance, dict[str, float]]:
        super().reset(seed=seed)
        count = int(self.np_random.integers(self.min_customers, self.max_customers + 1))
        self.points = self.np_random.random((count + 1, 2), np.float32)  # The depot is point 0.
        self.distances = np.linalg.norm(self.points[:, None] - self.points, axis=-1)
        self.vehicle_point = 0
        self.customers = np.arange(1, count + 1)
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[spaces.GraphInstance, float, bool, bool, dict[str, float]]:
        customer = int(self.customers[action])
        distance = self.distances[self.vehicle_point, customer]
        self.vehicle_point = customer
        self.customers = self.customers[self.customers != customer]
        terminated = len(self.customers) == 1
        if terminated:
            last = self.customers[0]
            distance += self.distances[customer, last] + self.distances[last, 0]
        return self._get_observation(), -float(distance), terminated, False, {}

    def _get_observation(self) -> spaces.GraphInstance:
        customers = self.customers
        distances = self.distances[customers]
        nodes = np.column_stack([distances[:, [self.vehicle_point, 0]], self.points[customers]])
        distances = distances[:, customers]
        neighbors = np.argsort(distances)[:, 1 : NEIGHBOR_COUNT + 1]
        sources, targets = np.arange(len(customers)).repeat(neighbors.shape[1]), neighbors.ravel()
        links = np.column_stack([sources, targets]).astype(np.int32)
        return spaces.GraphInstance(nodes, distances[sources, targets][:, None], links)


def select_nearest_customer(observation: spaces.GraphInstance) -> int:
    """Selects the customer nearest to the vehicle."""
    return int(np.argmin(observation.nodes[:, NODE_FEATURES.index("distance_to_vehicle")]))
