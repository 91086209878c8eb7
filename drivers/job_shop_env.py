"""A job shop whose observation is a `Sequence` of jobs, and the apparent tardiness cost rule.

Each job visits every machine once, in its own order. Whenever an idle machine has several jobs in
its queue, the policy selects the one to start. The return is the negative weighted tardiness.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

type Observation = dict[str, Any]

MACHINE_COUNT = 4
MEAN_DURATION = 5.0
JOB_FEATURES = (
    "is_queued_here",
    "weight",
    "duration",  # Of the job's next operation.
    "remaining_work",
    "remaining_operations",
    "slack",  # The time to the due date, minus the remaining work.
    "time_to_ready",
    "next_machine_load",  # The work that waits at the machine of the operation after the next.
)


class JobShop(gymnasium.Env):
    """Dispatches between `min_jobs` and `max_jobs` jobs, with random routes and due dates."""

    def __init__(self, min_jobs: int = 8, max_jobs: int = 12) -> None:
        self.min_jobs, self.max_jobs = min_jobs, max_jobs
        job_space = spaces.Box(-np.inf, np.inf, (len(JOB_FEATURES),), np.float32)
        self.observation_space = spaces.Dict(
            jobs=spaces.Sequence(job_space, stack=True), action_mask=spaces.MultiBinary(max_jobs)
        )
        self.action_space = spaces.Discrete(max_jobs)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, float]]:
        super().reset(seed=seed)
        rng = self.np_random
        job_count = int(rng.integers(self.min_jobs, self.max_jobs + 1))
        # Finished jobs go to an extra machine, for operations of duration 0.
        self.routes = np.full((job_count, MACHINE_COUNT + 1), MACHINE_COUNT)
        self.routes[:, :-1] = np.argsort(rng.random((job_count, MACHINE_COUNT)))
        self.durations = np.zeros(self.routes.shape)
        self.durations[:, :-1] = rng.integers(1, 2 * int(MEAN_DURATION), (job_count, MACHINE_COUNT))
        self.remaining_work = self.durations.sum(1)
        self.due_dates = self.remaining_work * rng.uniform(1.2, 2.4, job_count)
        self.weights = rng.choice([1.0, 2.0, 4.0], job_count, p=[0.2, 0.6, 0.2])
        self.operation_indices = np.zeros(job_count, np.int64)
        self.job_ready_times = np.zeros(job_count)
        self.machine_ready_times = np.zeros(MACHINE_COUNT)
        self.weighted_tardiness = 0.0
        self._advance_to_decision()  # There are more jobs than machines, so some machine has two.
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, float]]:
        job = self.open_jobs[action]
        if not self.is_queued[action]:
            raise ValueError(f"action={action} is masked.")
        self._start_operation(job)
        self._advance_to_decision()
        # The reward is the increase in the tardiness that can no longer be avoided.
        start_times = self.job_ready_times.copy()
        start_times[self.open_jobs] = np.maximum(start_times[self.open_jobs], self.time)
        tardiness = np.maximum(start_times + self.remaining_work - self.due_dates, 0)
        previous, self.weighted_tardiness = self.weighted_tardiness, float(tardiness @ self.weights)
        terminated = not len(self.open_jobs)
        info = {"late_fraction": float(np.mean(tardiness > 0))} if terminated else {}
        return self._get_observation(), previous - self.weighted_tardiness, terminated, False, info

    def _start_operation(self, job: int) -> None:
        operation = job, self.operation_indices[job]
        end_time = self.time + self.durations[operation]
        self.job_ready_times[job] = self.machine_ready_times[self.routes[operation]] = end_time
        self.remaining_work[job] -= self.durations[operation]
        self.operation_indices[job] += 1

    def _advance_to_decision(self) -> None:
        """Starts the operations that have no competitor, until a machine has a choice."""
        while True:
            jobs = self.open_jobs = np.flatnonzero(self.operation_indices < MACHINE_COUNT)
            self.is_queued = np.zeros(len(jobs), bool)
            if not len(jobs):
                return
            machines = self.routes[jobs, self.operation_indices[jobs]]
            start_times = np.maximum(self.job_ready_times[jobs], self.machine_ready_times[machines])
            first = start_times.argmin()
            self.time = start_times[first]
            self.is_queued = (machines == machines[first]) & (start_times == self.time)
            if self.is_queued.sum() > 1:
                return
            self._start_operation(jobs[first])

    def _get_observation(self) -> Observation:
        jobs = self.open_jobs
        indices = self.operation_indices[jobs]
        durations = self.durations[jobs, indices]
        loads = np.bincount(self.routes[jobs, indices], durations, MACHINE_COUNT + 1).astype(float)
        loads[:-1] += np.maximum(self.machine_ready_times - self.time, 0)
        features = [
            self.is_queued,
            self.weights[jobs],
            durations,
            self.remaining_work[jobs],
            MACHINE_COUNT - indices,
            self.due_dates[jobs] - self.time - self.remaining_work[jobs],
            np.maximum(self.job_ready_times[jobs] - self.time, 0),
            loads[self.routes[jobs, indices + 1]],
        ]
        action_mask = np.zeros(self.max_jobs, np.int8)
        action_mask[: len(jobs)] = self.is_queued
        return {"jobs": np.array(features, np.float32).T, "action_mask": action_mask}


def select_job(observation: Observation, lookahead: float = 2.0) -> int:
    """Selects the queued job of the highest apparent tardiness cost.

    This is the rule of Vepsalainen and Morton (1987). Of the lookaheads 1, 2, 3 and 5, the
    default gives the least weighted tardiness.

    Args:
        observation: An observation of `JobShop`.
        lookahead: The slack, in mean durations, at which a job's priority falls to 1/e.
    """
    jobs = dict(zip(JOB_FEATURES, observation["jobs"].T, strict=True))
    urgency = np.exp(-np.maximum(jobs["slack"], 0) / (lookahead * MEAN_DURATION))
    return int(np.argmax(jobs["is_queued_here"] * jobs["weight"] / jobs["duration"] * urgency))
