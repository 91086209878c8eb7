"""Reads a Minari dataset through Minari's library."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import tree

from tfa_ppo._core import importing, memory_limit, messages, spec_checks
from tfa_ppo._core.nests import Nest
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._env_runtime.step_info import MASK_KEY
from tfa_ppo._logs import formats, steps
from tfa_ppo._logs.batches import LogBatch, concatenate_rows
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.trajectory import Trajectory

if TYPE_CHECKING:
    from minari import EpisodeData

_CHUNK_BYTES = 1 << 22


def find_dataset(dataset_id: str) -> Path:
    """Returns the directory of the local dataset `dataset_id`. Nothing is downloaded."""
    module = importing.import_optional_module("minari.storage.datasets_root_dir", "minari")
    directory = Path(module.get_dataset_path(dataset_id))
    if not formats.is_minari_dataset(directory):
        raise UserError(
            f"There are no logs at {dataset_id}, and no Minari dataset at {directory}; "
            f"`minari download {dataset_id}` fetches a published one."
        )
    return directory


def read_batches(directory: Path, spec: Trajectory) -> Iterator[LogBatch]:
    """Yields the rows of the dataset in `directory`, numbered by decision from 0."""
    return steps.convert_steps(_read_chunks(directory, spec), spec, True, directory)


def _read_chunks(directory: Path, spec: Trajectory) -> Iterator[steps.Steps]:
    """Yields the steps of whole non-empty episodes, in chunks of about `_CHUNK_BYTES`."""
    row_limit = _CHUNK_BYTES // memory_limit.get_spec_bytes(spec)
    episodes: list[steps.Steps] = []
    step_count = chunk_start = 0
    for episode in _read_episodes(directory):
        if not len(episode):
            continue
        try:
            episodes.append(_convert_episode(episode, spec, step_count))
        except UserError as error:
            raise UserError(
                f"Episode {episode.id} of {directory} does not fit this run: {error}."
            ) from None
        step_count += len(episode)
        if step_count - chunk_start > row_limit:
            yield concatenate_rows(episodes)
            episodes, chunk_start = [], step_count
    if episodes:
        yield concatenate_rows(episodes)


def _read_episodes(directory: Path) -> Iterator["EpisodeData"]:
    minari = importing.import_optional_module("minari", "minari")
    with _wrap_errors(directory):
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(directory / "data")
        if not {"observation_space", "action_space"} <= set(metadata):
            # Minari would import and call the entry point that the stored file names.
            raise ValueError("its metadata.json lacks observation_space or action_space")
        yield from minari.MinariDataset(directory / "data").iterate_episodes()


@contextlib.contextmanager
def _wrap_errors(directory: Path) -> Iterator[None]:
    """Re-raises an import or read error in the `with` body as a `UserError` about `directory`."""
    try:
        yield
    except ImportError as error:
        raise importing.make_missing_extra_error(f"Reading {directory}", "minari") from error
    except (OSError, ValueError, LookupError, AssertionError) as error:
        reason = messages.format_error_with_type(error).rstrip(".")
        raise UserError(f"Cannot read the Minari dataset {directory}: {reason}.") from None


def _attach_masks(episode: "EpisodeData", observation_spec: Nest) -> Nest:
    """Returns the observations of `episode`, with the masks in its infos if the spec has those."""
    keys = set(observation_spec) if isinstance(observation_spec, Mapping) else set()
    has_mask = isinstance(episode.observations, Mapping) and MASK_KEY in episode.observations
    if has_mask or keys != {"observation", MASK_KEY}:
        return episode.observations
    if MASK_KEY not in (episode.infos or {}):
        raise UserError(f"its infos have no {MASK_KEY!r}; record it with record_infos=True")
    masks = (episode.infos or {})[MASK_KEY]
    if not tree.is_nested(observation_spec[MASK_KEY]):
        leaves = tree.flatten(masks)
        masks = np.concatenate([np.reshape(leaf, (len(leaf), -1)) for leaf in leaves], 1)
    return {"observation": episode.observations, MASK_KEY: masks}


def _convert_episode(episode: "EpisodeData", spec: Trajectory, first_row: int) -> steps.Steps:
    """Returns the T decisions of `episode`, and one more step with its final observation."""
    count = len(episode)
    observations = _attach_masks(episode, spec.observation)
    observation = SpecValidator(spec.observation).convert(observations, (count + 1,))
    action = SpecValidator(spec.action, "action").convert(episode.actions, (count,))
    reward = SpecValidator(spec.reward, "reward").convert(np.ravel(episode.rewards), (count,))
    for path, leaf in tree.flatten_with_path(
        {"observation": observation, "action": action, "reward": reward}
    ):
        for index in np.argwhere(~np.isfinite(leaf))[:1]:
            raise UserError(f"step {index[0]} has {leaf[*index]} in {spec_checks.join_path(path)}")
    is_decision = np.arange(count + 1) < count
    return steps.Steps(
        row_number=first_row + np.arange(count + 1),
        episode=np.full(count + 1, first_row),
        observation=observation,
        action=tree.map_structure(lambda leaf: np.concatenate([leaf, leaf[-1:]]), action),
        has_action=tree.map_structure(lambda _: is_decision, action),
        reward=np.append(reward, 0),
        discount=np.ones(count + 1),
        # Some environments report termination and continue, so only the last flag counts.
        is_terminated=~is_decision & bool(np.ravel(episode.terminations)[-1]),
        is_truncated=~is_decision,
        next_observation=(),
        has_next_observation=np.zeros(count + 1, bool),
    )
