"""Constructs a replay buffer from a saved file."""

import functools
import os
from collections.abc import Callable
from typing import NoReturn

from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import UserError
from tfa_ppo.replay_buffers.episodic_replay_buffer import EpisodicReplayBuffer
from tfa_ppo.replay_buffers.py_prioritized_replay_buffer import PyPrioritizedReplayBuffer
from tfa_ppo.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer
from tfa_ppo.replay_buffers.replay_buffer import ReplayBuffer
from tfa_ppo.replay_buffers.tf_prioritized_replay_buffer import TFPrioritizedReplayBuffer
from tfa_ppo.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tfa_ppo.specs import _serialization
from tfa_ppo.trajectories import PolicyStep, TimeStep, Trajectory, Transition

_CLASSES: dict[str, Callable[..., ReplayBuffer]] = {
    "EpisodicReplayBuffer": EpisodicReplayBuffer,
    "PyPrioritizedReplayBuffer": PyPrioritizedReplayBuffer,
    "PyUniformReplayBuffer": PyUniformReplayBuffer,
    "TFPrioritizedReplayBuffer": TFPrioritizedReplayBuffer,
    "TFUniformReplayBuffer": TFUniformReplayBuffer,
}


def load(path: str | os.PathLike[str], **arguments: object) -> ReplayBuffer:
    """Returns the buffer that `save` wrote to `path`, with its class, spec and arguments.

    Args:
        path: The saved file.
        **arguments: Constructor arguments that override the saved ones. `directory`, `device` and
            functions are never saved.
    """
    with state_file.open_lazily(path, migrations.REPLAY_BUFFER) as state:
        saved_arguments = dict(state.get("recipe", {}))
        if saved_arguments.get("class") not in _CLASSES:
            raise UserError(f"{path} holds no spec; build the buffer and call its restore(path)")
        namedtuple_classes = (PolicyStep, TimeStep, Trajectory, Transition)
        saved_arguments["data_spec"] = _serialization.from_json(
            saved_arguments["data_spec"], namedtuple_classes
        )
        # These functions are required only to add steps.
        for name in saved_arguments.pop("functions", ()):
            saved_arguments[name] = functools.partial(_raise_missing_function, name)
        buffer = _CLASSES[saved_arguments.pop("class")](**saved_arguments | arguments)
        excluded_keys = ("generator", "stream") if "seed" in arguments else ()
        buffer.set_state({key: value for key, value in state.items() if key not in excluded_keys})
    return buffer


def _raise_missing_function(name: str, items: object) -> NoReturn:
    """Replaces the constructor argument `name`, a function that was not saved."""
    raise UserError(f"the saved buffer had a custom {name}; to add steps, pass {name} to load")
