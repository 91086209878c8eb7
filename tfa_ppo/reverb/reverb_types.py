"""The table metadata that `Client.server_info` returns."""

import dataclasses
from typing import NamedTuple

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.reverb import item_selectors

SelectorType = item_selectors.Selector


class RateLimiterCallStats(NamedTuple):
    completed: int


class RateLimiterInfo(NamedTuple):
    samples_per_insert: float
    min_size_to_sample: int
    min_diff: float
    max_diff: float
    insert_stats: RateLimiterCallStats
    sample_stats: RateLimiterCallStats


@dataclasses.dataclass
class TableInfo:
    """A table's settings and counters. `Client.reset` resets the counters.

    Attributes:
        current_size: The number of items.
        num_episodes: The number of distinct episodes among the items.
        num_deleted_episodes: The number of times that an episode's last item was removed.
        num_unique_samples: The number of items that have been sampled at least once.
    """

    name: str
    sampler_options: SelectorType
    remover_options: SelectorType
    max_size: int
    max_times_sampled: int
    rate_limiter_info: RateLimiterInfo
    signature: SpecNest | None
    current_size: int
    num_episodes: int
    num_deleted_episodes: int
    num_unique_samples: int
