"""The public interface of `StepwiseAgent`, and its file format."""

import dataclasses
import logging
import os
from typing import Any

import numpy as np
import numpy.typing as npt

from tfa_ppo._storage import migrations, state_file
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.specs import _serialization, array_spec
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.training.components import defaults
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.stepwise.model import Model
from tfa_ppo.training.stepwise.transitions import TransitionStore
from tfa_ppo.training.stepwise.validation import convert_to_array, create_config
from tfa_ppo.trajectories import time_step as ts

# A file's variables are valid only with its values of these settings.
_STRUCTURAL_SETTINGS = ("layer_norm", "activation", "desired_kl")
_SCALAR_SPEC = ArraySpec((), np.float32)
_MAX_EXACT_INTEGER = 2**24  # In float32.
# The step type, reward and discount of the time step for inference. The policy reads none.
_UNUSED_TIME_STEP_FIELDS = (
    np.full(1, ts.StepType.MID),
    np.zeros(1, np.float32),
    np.ones(1, np.float32),
)
_LOG = logging.getLogger(__name__)


class StepwiseAgent:
    """A `PPOAgent` and its rollout buffer behind `select_action`, `store_transition` and `update`.

    Args:
        config: The PPO and network settings, with `state_size` and `action_size`. The settings of
            environments and run directories are ignored. An integer is taken as `state_size`.
        action_size: The number of actions, so that `StepwiseAgent(4, 2)` needs no config.
        continuous: Whether an action is `action_size` floats, not one of `action_size` choices.
        action_bounds: `(low, high)` of continuous actions. It implies `continuous`.
        capacity: The maximum rows between updates: one per transition, and one per episode.
        **settings: Fields of `PPOConfig`, which override those of `config`. `actor_network` is a
            Keras model, or a class that is called with `(state_size, action_size)`.
    """

    def __init__(
        self,
        config: PPOConfig | int | None = None,
        action_size: int | None = None,
        *,
        continuous: bool = False,
        action_bounds: tuple[npt.ArrayLike, npt.ArrayLike] | None = None,
        capacity: int = 100_000,
        **settings: object,
    ) -> None:
        if isinstance(config, int | np.integer):
            settings["state_size"] = int(config)
            config = None
        if action_size is not None:
            settings["action_size"] = action_size
        self._requested_config = config = create_config(config, settings)
        assert config.action_size is not None
        self._is_continuous = continuous or action_bounds is not None
        self._action_spec = (
            BoundedArraySpec([config.action_size], np.float32, *action_bounds or (-np.inf, np.inf))
            if self._is_continuous
            else BoundedArraySpec((), np.int64, 0, config.action_size - 1)
        )
        self._capacity = capacity
        state_spec = ArraySpec([config.state_size], np.float32)
        self._set_model(Model(config, state_spec, self._action_spec))
        self._is_agent_shared = False  # Once the caller has the `PPOAgent`, it is never replaced.
        self._has_fixed_dtype = False  # The first state, or a loaded file, fixes the state dtype.
        self._progress = 0.0
        self._statistics: dict[str, float] = {}

    @property
    def config(self) -> PPOConfig:
        """The settings, with every default filled in."""
        return self._model.config

    @property
    def agent(self) -> PPOAgent:
        """The `PPOAgent`, whose `policy` a `PolicySaver` takes."""
        self._is_agent_shared = True
        return self._model.agent

    def select_action(self, state: npt.ArrayLike, *, greedy: bool = False) -> Any:
        """Returns an int, or for continuous actions an array within the bounds.

        Args:
            state: One observation, of length `state_size`.
            greedy: Whether to return the most probable action, instead of sampling.
        """
        state = self._convert_state(state)
        policy = self._model.greedy_policy if greedy else self._model.sampling_policy
        unclipped = policy.action(ts.TimeStep(*_UNUSED_TIME_STEP_FIELDS, state[None])).action[0]
        if not self._is_continuous:
            return int(unclipped)
        action = np.clip(unclipped, self._action_spec.minimum, self._action_spec.maximum)
        if (action != unclipped).any():  # PPO's probability ratio is that of the unclipped action.
            self._transitions.record_clipping(state, action, unclipped)
        return action

    def store_transition(
        self,
        state: npt.ArrayLike,
        action: npt.ArrayLike,
        reward: float,
        done: bool,
        *,
        truncated: bool = False,
        next_state: npt.ArrayLike | None = None,
    ) -> None:
        """Stores one transition. If it raises, nothing is stored.

        Args:
            state: The observation for which `action` was selected.
            action: The result of `select_action`.
            reward: The action's reward.
            done: Whether the episode ended.
            truncated: Whether a time limit ended the episode, regardless of `done`. The return is
                then bootstrapped from the value of `next_state`.
            next_state: The next observation. Required with `truncated`.
        """
        state = self._convert_state(state)
        action = convert_to_array("action", action, self._action_spec)
        reward_array = convert_to_array("reward", reward, _SCALAR_SPEC)
        if next_state is not None:
            next_state = convert_to_array("next_state", next_state, self._model.state_spec)
        elif truncated:
            raise UserError("truncated=True requires next_state, the episode's final observation.")
        self._transitions.add(
            state,
            action,
            reward_array,
            next_state,
            is_episode_end=bool(convert_to_array("done", done, _SCALAR_SPEC) or truncated),
            discount=float(truncated or not done),
        )

    def update(self, progress: float | None = None) -> dict[str, float]:
        """Trains on the stored transitions, removes them, and returns `get_statistics()`.

        In mid-episode, a last transition without `next_state` has no return yet. Its state
        bootstraps this update, and the next update trains on it.

        Args:
            progress: The completed fraction of training, from 0 to 1, for the config's schedules.
                None keeps the previous value, which is initially 0.
        """
        if progress is not None and not 0 <= progress <= 1:
            raise UserError(f"progress is {progress!r}; pass a number from 0 to 1.")
        rows, final_time_step = self._transitions.get_rollout()
        if progress is not None:
            self._progress = float(progress)
        self._statistics = self._model.train(rows, final_time_step, self._progress)
        self._transitions.remove_rollout()
        return self.get_statistics()

    def get_statistics(self) -> dict[str, float]:
        """Returns the last update's metrics, such as `policy_loss`; empty before the first."""
        return dict(self._statistics)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the whole state, including the stored transitions, to the file `path`."""
        flags = self.config.to_flags()
        state = {
            "specs": _serialization.to_json((self._model.state_spec, self._action_spec)),
            "settings": {name: flags[name] for name in defaults.STATE_SETTINGS},
            "options": self.config._options.to_json(),
            "agent": self._model.agent.get_state(),
            "progress": self._progress,
            "statistics": self._statistics,
            **self._transitions.get_state(),
        }
        state_file.save(path, state, migrations.STEPWISE_AGENT)
        self._model.refresh_policies()  # This agent then samples the same actions as a loaded one.

    def load(self, path: str | os.PathLike[str]) -> None:
        """Restores a file that `save` wrote from an agent with the same sizes and networks.

        If the constructor left them unset, the file determines `layer_norm`, `activation`,
        `desired_kl`, `advantage_decay`, `observation_clip` and `reward_clip`. A different value
        requires a new `PPOAgent`, so it raises a `UserError` if `agent` has been read.

        Args:
            path: The file.
        """
        state = state_file.load(path, migrations.STEPWISE_AGENT)
        stored_specs = array_spec.as_array_spec(_serialization.from_json(state["specs"]))
        state_spec = self._model.state_spec
        if not self._is_agent_shared:
            state_spec = state_spec.replace(dtype=stored_specs[0].dtype)
        if state["specs"] != _serialization.to_json((state_spec, self._action_spec)):
            specs = (self._model.state_spec, self._action_spec)
            raise UserError(f"{path} holds an agent for {stored_specs}; this one is for {specs}.")
        row_count = 0 if state["rows"] is None else state["rows"]["step_type"].shape[1]
        if row_count > self._capacity:
            raise UserError(f"{path} holds {row_count} rows; raise capacity from {self._capacity}.")
        stored_config = PPOConfig.from_dict({**state["settings"], "_options": state["options"]})
        model = self._get_model_for_file(path, stored_config, state_spec)
        previous_state = self._model.agent.get_state()
        try:
            model.agent.set_state(state["agent"])
        except ValueError as error:
            self._model.agent.set_state(previous_state)
            raise UserError(f"The agent in {path} does not fit these networks: {error}") from None
        self._set_model(model)
        self._has_fixed_dtype = True
        model.refresh_policies()
        self._transitions.set_state(state)
        self._progress, self._statistics = state["progress"], state["statistics"]

    def _set_model(self, model: Model) -> None:
        """Replaces the model, and creates an empty transition store for its specs."""
        row_spec = array_spec.as_array_spec(model.agent.collect_data_spec._replace(policy_info=()))
        self._model, self._transitions = model, TransitionStore(row_spec, self._capacity)

    def _convert_state(self, state: npt.ArrayLike) -> np.ndarray:
        """Validates `state`. If the first one is too large for float32, all are kept as float64."""
        converted = convert_to_array("state", state, self._model.state_spec)
        if self._has_fixed_dtype:
            return converted
        self._has_fixed_dtype = True
        is_large = np.abs(converted).max() > _MAX_EXACT_INTEGER
        if not is_large or np.asarray(state).dtype == np.float32:
            return converted
        if self._is_agent_shared:
            _LOG.warning(
                "state exceeds 2**24 and is rounded to float32, because `agent` was read before "
                "the first state. Call select_action first to keep float64."
            )
            return converted
        state_spec = self._model.state_spec.replace(dtype=np.float64)
        self._set_model(Model(self.config, state_spec, self._action_spec))
        return convert_to_array("state", state, state_spec)

    def _get_model_for_file(
        self, path: str | os.PathLike[str], stored: PPOConfig, state_spec: ArraySpec
    ) -> Model:
        """Returns the current model if it matches a file's settings, and otherwise a new one.

        Args:
            path: The file, for messages.
            stored: The file's settings. Those that it lacks are None.
            state_spec: The spec of the file's states.
        """
        inherited = {}
        for name in defaults.STATE_SETTINGS:
            requested, value = getattr(self._requested_config, name), getattr(stored, name)
            if requested is None:
                inherited[name] = value
            elif value not in (None, requested) and name in _STRUCTURAL_SETTINGS:
                raise UserError(
                    f"{path} holds an agent with {name}={value}, not {requested}; omit {name}, or "
                    "pass the same value."
                )
            elif value not in (None, requested):
                _LOG.warning(
                    "%s was saved with %s=%s; the constructor's value applies.", path, name, value
                )
        config = dataclasses.replace(self._requested_config, _options=stored._options, **inherited)
        config = defaults.resolve(config, state_spec, self._action_spec)
        changes = [
            f"{name}={getattr(config, name)}"
            for name in inherited
            if getattr(config, name) != getattr(self.config, name)
        ]
        if config._options.encoding != self.config._options.encoding:
            changes.append(str(config._options.encoding))
        if changes and self._is_agent_shared:
            raise UserError(
                f"{path} was saved with {', '.join(changes)}, which requires a new PPOAgent, but "
                "`agent` is in use; call load before reading `agent`."
            )
        if changes or state_spec != self._model.state_spec:
            return Model(config, state_spec, self._action_spec)
        return self._model
