"""A dataset of the steps of a table's items."""

from typing import Any

import tensorflow as tf

from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.reverb import _datasets, trajectory_dataset


class TimestepDataset(trajectory_dataset.TrajectoryDataset):
    """A `TrajectoryDataset` that yields each item step by step. `shapes` describes one step."""

    def _create_dataset(
        self, address: str, table: str, specs: SpecNest, **limits: Any
    ) -> tf.data.Dataset:
        """Returns a dataset with a `ReplaySample` for each step of each sampled item."""
        specs = _datasets.add_outer_dimension(specs, None)
        return (
            _datasets.create_block_dataset(
                address, table, specs, repeat_info_per_step=True, **limits
            )
            .unbatch()
            .unbatch()
        )
