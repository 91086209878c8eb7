"""Exposes a pool of environments as a batched PyEnvironment."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tree

from tfa_ppo._core import clipping
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._env_runtime import step_info
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.episode_plan import EpisodePlan, order_by_episode_index
from tfa_ppo._env_runtime.pools.pool import Pool
from tfa_ppo._env_runtime.pools.process_pool import ProcessPool
from tfa_ppo._env_runtime.state import episode_restore
from tfa_ppo._storage import migrations
from tfa_ppo.environments.py_environment import PyEnvironment
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep


class PooledEnvironment(PyEnvironment):
    """Steps a pool, which it owns and closes."""

    returns_new_arrays = True

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self._pool = pool
        self._time_step_spec, self._action_spec = pool.specs()

    @property
    def batched(self) -> bool:
        return True

    @property
    def batch_size(self) -> int:
        return self._pool.size

    def observation_spec(self) -> Nest:
        return self._time_step_spec.observation

    def action_spec(self) -> Nest:
        return self._action_spec

    def reward_spec(self) -> Nest:
        return self._time_step_spec.reward

    def time_step_spec(self) -> TimeStep:
        return self._time_step_spec

    def render(self, mode: str = "rgb_array") -> np.ndarray | None:
        """Returns `[B, height, width, 3]` images, or None if the environments return none."""
        frames = self._pool.call("render", mode)
        if frames[0] is None:
            return None
        return frames[0] if self._pool.is_vector else np.stack(frames)

    def close(self) -> None:
        self._pool.close()

    @property
    def can_collect_in_workers(self) -> bool:
        """Whether stepping in the workers is equivalent to `step`, which is then not overridden."""
        builtin_step_methods = (PooledEnvironment._step, TrainingBatch._step)
        return (
            isinstance(self._pool, ProcessPool)
            and self._current_time_step is not None
            and getattr(self.step, "__func__", None) is PyEnvironment.step
            and type(self)._step in builtin_step_methods
        )

    def run_in_workers[Result](
        self, function: Callable[["PooledEnvironment", slice], Result]
    ) -> list[Result]:
        """Runs a multi-step function in every worker, and returns the results in worker order.

        Args:
            function: Receives the worker's shard as an environment, and its slice of this batch.
        """
        assert isinstance(self._pool, ProcessPool)
        env_class = TrainingBatch if isinstance(self, TrainingBatch) else PooledEnvironment
        responses = self._pool.run_in_workers(functools.partial(_run_on_shard, env_class, function))
        self._current_time_step = self._pool.join([time_step for time_step, _ in responses])
        return [result for _, result in responses]

    def _reset(self) -> TimeStep:
        return self._pool.gather("reset")

    def _step(self, action: ValueNest) -> TimeStep:
        return self._pool.step(action)


def _run_on_shard[Result](
    env_class: type[PooledEnvironment],
    function: Callable[[PooledEnvironment, slice], Result],
    pool: Pool,
    env_indices: slice,
) -> tuple[TimeStep, Result]:
    """Runs `function` in a worker. Returns the shard's final time step and the result."""
    shard = env_class(pool)
    shard._current_time_step = ()  # Already reset, so the first step must not reset.
    result = function(shard, env_indices)
    return shard.current_time_step(), result


class PyEnvironmentBatch(PooledEnvironment):
    """A batch of the user's PyEnvironments, which the pool holds without adapters."""

    def get_info(self) -> Nest:
        """Returns the environments' infos, stacked leaf by leaf."""
        return tree.map_structure(lambda *leaves: np.stack(leaves), *self._pool.call("get_info"))

    def get_state(self) -> list[Nest]:
        """Returns the list of the environments' states."""
        return self._pool.call("get_state")

    def set_state(self, state: Sequence[Nest]) -> None:
        self._pool.call_each("set_state", state)


class TrainingBatch(PooledEnvironment):
    """A pool of `EnvAdapter`s: it clips continuous actions, totals info scalars and can resume.

    Its state is a list with an item for each environment, so the number of workers may change
    between a save and a restore.
    """

    follows_plan = False  # Whether `plan_episodes` has seeded its episodes.
    clips_actions = True

    def __init__(self, pool: Pool) -> None:
        super().__init__(pool)
        self._clip = clipping.make_array_clipper(self._action_spec)

    def _step(self, action: ValueNest) -> TimeStep:
        """Steps the pool with a copy of `action` whose continuous leaves are clipped."""
        # Clipping also copies, so the caller cannot modify the actions recorded for replay.
        return self._pool.step(self._clip(action))

    def map_envs[Result](self, function: Callable[[Env], Result]) -> list[Result]:
        """Applies `function` to each of the user's environments, in the process that holds it."""
        return self._pool.map_envs(function)

    def call_envs(self, method: str, *args: object, **kwargs: object) -> list[object]:
        """Calls `method` of each of the user's environments, on the outermost layer that has it."""
        return self._pool.call_envs(method, *args, **kwargs)

    def plan_episodes(self, plans: Sequence[EpisodePlan]) -> bool:
        """Sets each environment's episodes from the next reset on. Only their info is totaled.

        Returns:
            Whether the seeds in `plans` will be used. A vector environment ignores them.
        """
        if self._pool.is_vector:
            self._pool.call("plan_episodes", plans)
        else:
            self._pool.call_each("plan_episodes", plans)
            self.follows_plan = True
        return not self._pool.is_vector

    def pop_info_scalars(self) -> dict[str, float]:
        """Returns the mean of each scalar in `info` since the last call.

        `key` averages over the steps that report it, `final/key` over episodes' last steps.
        """
        return step_info.compute_means(self._pool.call("pop_totals"))

    def pop_episode_totals(self) -> list[step_info.ScalarTotals]:
        """Returns the sums of the scalars in `info` by planned episode, and ends the plan."""
        totals = self._pool.call("pop_episode_totals")
        return order_by_episode_index(totals[0] if self._pool.is_vector else totals)

    def get_state(self) -> episode_restore.BatchState:
        """Returns the versioned states of the environments, resetting them if never reset."""
        if self._current_time_step is None:
            self.reset()
        states = self._pool.call("get_state") * (self.batch_size if self._pool.is_vector else 1)
        return {"version": migrations.ENVIRONMENT_STATE.version, "environments": states}

    def set_state(self, state: episode_restore.BatchState) -> str | None:
        """Restores the environments and `current_time_step()` from a result of `get_state`.

        Returns:
            A warning if the episodes had to restart, or else None.
        """
        migrations.ENVIRONMENT_STATE.check_version(state["version"], "The state")
        state = migrations.ENVIRONMENT_STATE.migrate(state, state["version"])
        states = state["environments"]
        if len(states) != self.batch_size:
            raise UserError(f"the state is of {len(states)} environments, not {self.batch_size}")
        restart_message = self._pool.restore(states)
        self._current_time_step = self._pool.gather("restart" if restart_message else "current")
        return restart_message
