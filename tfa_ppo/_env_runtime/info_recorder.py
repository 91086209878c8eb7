"""Records selected scalars of `info` at every step, in the process that holds the environment."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

from tfa_ppo._env_runtime import step_info


class InfoRecorder:
    """The values of `keys` at each step of one adapter's environments. A reset is not a step.

    Args:
        keys: Keys of `info`, with `/` between nested keys.

    Attributes:
        steps: By the environment's index in the adapter, each step's values of the `keys` present.
        seen_keys: The keys of all scalars in those steps.
    """

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys = keys
        self.steps: dict[int, list[dict[str, float]]] = defaultdict(list)
        self.seen_keys: set[str] = set()

    def add(self, env_index: int, info: step_info.Info) -> None:
        """Appends a step of the environment `env_index`."""
        totals: step_info.ScalarTotals = {}
        step_info.add_scalars(totals, info, final=False)
        self.seen_keys.update(totals)
        self.steps[env_index].append({key: totals[key][0] for key in self._keys if key in totals})


class RecordingAdapter(Protocol):
    """An adapter that adds each step's `info` to `info_recorder`, unless that is None."""

    info_recorder: InfoRecorder | None


def start_recording(keys: Sequence[str], adapter: RecordingAdapter) -> None:
    """Makes `adapter` record `keys` from its next step on."""
    adapter.info_recorder = InfoRecorder(keys)


def stop_recording(adapter: RecordingAdapter) -> InfoRecorder:
    """Returns what `adapter` has recorded since `start_recording`."""
    recorder, adapter.info_recorder = adapter.info_recorder, None
    assert recorder is not None
    return recorder
