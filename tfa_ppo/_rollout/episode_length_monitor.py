"""Stops an evaluation whose episode does not end, as when a greedy policy cycles."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Iterator

from tfa_ppo._env_runtime import env_wrappers
from tfa_ppo.errors import TrainingError

# Above the Atari emulator's internal limit of 108,000 frames, and a year of 5-minute steps.
MAX_EPISODE_LENGTH = 120_000

_expects_time_limit = contextvars.ContextVar("expects_time_limit", default=False)
_should_stop = contextvars.ContextVar[Callable[[], bool]]("should_stop", default=lambda: False)


class EpisodeLengthError(TrainingError):
    """An episode of an environment without a time limit exceeded `MAX_EPISODE_LENGTH`."""


class _StopRequested(Exception):
    pass


def check_episode_length(length: int, has_time_limit: bool) -> None:
    """Interrupts an evaluation whose longest unfinished episode exceeds the maximum length.

    Args:
        length: The number of steps in that episode.
        has_time_limit: Whether the environment has a time limit, which allows any length.

    Raises:
        EpisodeLengthError: If `length` exceeds `MAX_EPISODE_LENGTH` and there is no time limit.
    """
    if length <= MAX_EPISODE_LENGTH:
        return
    if _should_stop.get()():
        raise _StopRequested
    if not (has_time_limit or _expects_time_limit.get()):
        raise EpisodeLengthError(
            f"An evaluation episode did not end within {MAX_EPISODE_LENGTH:,} steps, and the "
            "environment has no time limit. Set max_episode_steps, or add a TimeLimit wrapper; "
            "either also allows longer episodes."
        )


def has_time_limit(env: object) -> bool:
    """Returns whether `env`, or each environment of a batch, has a known time limit."""
    if map_envs := getattr(env, "map_envs", None):
        return all(map_envs(_has_time_limit_layer))
    return _has_time_limit_layer(env)


def _has_time_limit_layer(env: object) -> bool:
    """Returns whether `env`, or an environment that it wraps, has a time limit."""
    return any(env_wrappers.iterate_time_limits(env))


@contextlib.contextmanager
def expect_time_limit() -> Iterator[None]:
    """Allows episodes of any length, for a time limit that no layer of the environment shows."""
    with _expects_time_limit.set(True):
        yield


@contextlib.contextmanager
def skip_unfinished_evaluation(should_stop: Callable[[], bool]) -> Iterator[None]:
    """Skips the rest of a periodic evaluation if one of its episodes does not end.

    An episode that exceeds `MAX_EPISODE_LENGTH` under a time limit continues until `should_stop()`.
    """
    try:
        with _should_stop.set(should_stop), contextlib.suppress(_StopRequested):
            yield
    except EpisodeLengthError as error:
        logging.getLogger(__name__).warning("This evaluation has no score. %s", error)
