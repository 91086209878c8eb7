"""Per-episode seeds for evaluation, so that every policy is evaluated on the same episodes."""

import contextlib
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfa_ppo._env_runtime.step_info import ScalarTotals

# One seed per episode of one environment. None leaves that episode's seeding to the adapter.
type EpisodePlan = Sequence[int | None]


class EpisodePlanMixin:
    """Lets an adapter follow an `EpisodePlan`, and holds the totals of its info scalars.

    A batch steps until its slowest environment completes its plan, so the others run extra
    episodes. Only the planned episodes have totals of their own.
    """

    _totals: ScalarTotals
    _plan: list[int | None] | None = None
    _episode_totals: list[ScalarTotals]  # Of each planned episode that has started.
    # The states of `random` and `np.random` after an initial reset with a planned seed.
    _initial_random_states: tuple[Any, Any] | None = None

    def plan_episodes(self, plan: EpisodePlan) -> None:
        """Sets the seeds of the episodes from the next reset on."""
        self._plan, self._episode_totals = list(plan), []

    def pop_totals(self) -> ScalarTotals:
        """Returns and clears the sums of info scalars."""
        totals, self._totals = self._totals, {}
        return totals

    def pop_episode_totals(self) -> list[ScalarTotals]:
        """Returns the sums of info scalars in each planned episode, and ends the plan."""
        totals, self._episode_totals = self._episode_totals, []
        self._plan, self._totals = None, {}
        return totals

    def _pop_planned_seed(self) -> int | None:
        """Pops the next episode's seed, if any, and seeds the global generators with it.

        Call it at the start of each episode.
        """
        if self._plan is None:
            return None
        self._totals = {}
        if not self._plan:
            self._plan = None
            return None
        self._episode_totals.append(self._totals)
        if (seed := self._plan.pop(0)) is not None:
            _seed_global_generators(seed)
        return seed

    @contextlib.contextmanager
    def _seed_initial_reset(self, planned_seed: int | None) -> Iterator[None]:
        """Wraps the reset that precedes `plan_episodes`, and seeds it as the plan will."""
        if planned_seed is not None:
            _seed_global_generators(planned_seed)
        yield
        if planned_seed is not None:
            self._initial_random_states = random.getstate(), np.random.get_state()

    def _restore_initial_random_states(self) -> None:
        """Sets the global generators to their state after the initial reset."""
        if self._initial_random_states:
            random.setstate(self._initial_random_states[0])
            np.random.set_state(self._initial_random_states[1])


def order_by_episode_index(totals_by_env: Iterable[Sequence[ScalarTotals]]) -> list[ScalarTotals]:
    """Merges the episodes of environments to which they were assigned round-robin."""
    episodes = itertools.chain.from_iterable(itertools.zip_longest(*totals_by_env))
    return [totals for totals in episodes if totals is not None]


def _seed_global_generators(seed: int) -> None:
    """Seeds `random` and `np.random`, from which many environments draw their initial state."""
    random.seed(seed)
    np.random.seed(seed)
