"""A simulator with two entity fields, either of which may be empty, and no action mask."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Dispatch(gymnasium.Env):
    """Assigns a job to a machine. It ignores the action if either set is empty."""

    def __init__(self, job_limit=4, machine_limit=3):
        self.job_limit, self.machine_limit = job_limit, machine_limit
        job_space = spaces.Dict(
            due=spaces.Box(0, 2e9, (), np.float64), priority=spaces.Discrete(3, start=1)
        )
        self.observation_space = spaces.Dict(
            jobs=spaces.Sequence(job_space),
            machines=spaces.Box(0, 1000, (machine_limit, 2), np.int64),
            forecast=spaces.Box(0, np.inf, (2, 2), np.float64),
        )
        self.action_space = spaces.Dict(
            job=spaces.Discrete(job_limit),
            machine=spaces.Discrete(machine_limit),
            speed=spaces.MultiDiscrete([3, 2]),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def step(self, action):
        reward = 0.0
        job = self.jobs[action["job"]] if self.jobs else None
        machine = self.machines[action["machine"]]
        assert machine.any() == self.machines.any()
        if job and machine.any():
            reward = machine[0] / 1000 * (action["speed"][0] + 1 == job["priority"])
        self.step_count += 1
        return self.sample_observation(), float(reward), False, self.step_count == 7, {}

    def sample_observation(self):
        rng = self.np_random
        self.jobs = tuple(
            {"due": np.float64(1.7e9 + rng.random()), "priority": int(rng.integers(1, 4))}
            for _ in range(rng.integers(self.job_limit + 1))
        )
        presence = rng.random((self.machine_limit, 1)) < 0.5
        self.machines = rng.integers(1, 1000, (self.machine_limit, 2)) * presence
        forecast = rng.random((2, 2)) * (rng.random((2, 1)) < 0.5)
        return {"jobs": self.jobs, "machines": self.machines, "forecast": forecast}
