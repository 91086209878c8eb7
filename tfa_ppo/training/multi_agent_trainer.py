"""Trains a policy for each group of a PettingZoo environment's agents, without a run directory."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Self

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._storage import migrations
from tfa_ppo._storage.checkpoint_schema import TrainerState
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError
from tfa_ppo.multi_agent._by_agent import ActionsByAgent
from tfa_ppo.training.components import auto_workers, defaults, environments
from tfa_ppo.training.config import PPOConfig, preflight
from tfa_ppo.training.config import groups as group_settings
from tfa_ppo.training.config.run_options import RunOptions
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.engine.rollouts.multi_agent import MultiAgentRollouts
from tfa_ppo.training.engine.trainer import Trainer
from tfa_ppo.training.runtime import global_random, process

_LOG = logging.getLogger(__name__)


class MultiAgentTrainer(Trainer):
    """The environments of `config`, and a `PPOAgent` for each group of their agents.

    It iterates as `tfa_ppo.train` does, which adds a run directory. Close it, or use it in `with`.

    Attributes:
        config: The settings, with the defaults that all groups share filled in.
        groups: The agent ids of each group.
        agents: The `PPOAgent` of each group.
    """

    config: PPOConfig
    agents: dict[str, PPOAgent]

    def __init__(self, config: PPOConfig, source: EnvironmentSource | None = None) -> None:
        if not isinstance(config, PPOConfig) or config.env is None:
            raise UserError("MultiAgentTrainer takes a PPOConfig with an env.")
        group_settings.reject_single_agent_settings(config)
        for name in ("workers", "devices"):
            if getattr(config, name) > 1:
                raise UserError(f"MultiAgentTrainer does not take {name}; use tfa_ppo.train.")
        if not config.total_steps:
            raise UserError("MultiAgentTrainer's schedules follow total_steps; set it above 0.")
        if source is None:
            _validate_standalone_config(config)
        process.limit_threads(config.threads)
        config = auto_workers.resolve_env_workers(config, config.total_steps)
        # Environments that draw from `random` or `np.random` use this trainer's generators.
        self._generators = global_random.IsolatedRandomState(config.seed)
        with self._generators.activate(), contextlib.ExitStack() as cleanup_on_error:
            with contextlib.closing(
                source or environments.create_training_source(config)
            ) as source:
                pool = environments.start_workers(config, source, config.num_envs, cleanup_on_error)
                if not source.kind.is_multi_agent:
                    raise UserError(
                        f"{source.name} is not a PettingZoo environment; use tfa_ppo.train."
                    )
                rollouts, self._reward_wrappers = trainer_factory.open_multi_agent_rollouts(
                    config, source, pool, cleanup_on_error
                )
            self._requested_config = config
            self._create_agents(rollouts)
            cleanup_on_error.pop_all()
        self.groups = {name: self._multi_agent_rollouts.get_agent_ids(name) for name in self.agents}

    @property
    def storage_bytes(self) -> int:
        """The size of all groups' rollout buffers."""
        return self._multi_agent_rollouts.storage_bytes

    def get_actions(
        self,
        observations: Mapping[Any, ValueNest],
        *,
        infos: Mapping[Any, Any] | None = None,
        state: ValueNest = None,
        first: bool = False,
        greedy: bool = False,
    ) -> tuple[dict[Any, Any], dict[Any, Any], dict[Any, float]]:
        """Runs each group's policy once on `observations`, without affecting training.

        Args:
            observations: By agent id, for the agents that are to act.
            infos: By agent id; needed if that is where the masks are.
            state: The environment's `state()`; needed by a centralized critic.
            first: Whether an episode begins, which clears every agent's recurrent state.
            greedy: Whether to take the most probable actions, instead of sampling.

        Returns:
            Actions, distributions and values, each by agent id. A discrete distribution is an
            array of probabilities, and a continuous one a dict of its parameters.
        """
        return self._by_agent.get(observations, infos or {}, state, first, greedy)

    def train_one_step(self) -> dict[str, Any]:
        """Collects one rollout, updates each group on its own rows, and returns metrics."""
        with self._generators.activate():
            return super().train_one_step()

    def get_state(self) -> TrainerState:
        """Returns all the state that an exact resume needs."""
        groups = self._multi_agent_rollouts.groups
        return {
            **super().get_state(),
            "global_random": self._generators.state,
            "settings": {
                name: {key: getattr(group.config, key) for key in defaults.STATE_SETTINGS}
                for name, group in groups.items()
            },
            "options": self.config._options.to_json(),
        }

    def set_state(self, state: TrainerState) -> list[str]:
        """Restores `state`, and returns a warning for each component that was not restored.

        If the config left them unset, `state` determines `layer_norm`, `activation`, `desired_kl`,
        `advantage_decay`, `observation_clip` and `reward_clip`. If that changes one, `agents` and
        `config` are replaced.

        Args:
            state: A result of `get_state`.
        """
        state = migrations.checkpoint.migrate_multi_agent_trainer_state(state)
        with self._generators.activate():
            self._apply_stored_settings(state)
            warnings = super().set_state(state)
        if "global_random" in state:
            self._generators.state = state["global_random"]
        return warnings

    def _create_agents(self, rollouts: MultiAgentRollouts) -> None:
        """Initializes the base `Trainer` for `rollouts`, which replaces `agents` and `config`."""
        super().__init__(rollouts, reward_wrappers=self._reward_wrappers)
        self._multi_agent_rollouts = rollouts
        self._by_agent = ActionsByAgent(rollouts.env_batch, self.agents, self.config.seed)

    def _apply_stored_settings(self, state: TrainerState) -> None:
        """Creates the agents again if `state` has other values for settings that were unset."""
        current = self._multi_agent_rollouts
        options = self._requested_config._options
        encoding = RunOptions.from_json(state["options"]).encoding
        config = dataclasses.replace(
            group_settings.inherit_unset_settings(self._requested_config, state["settings"]),
            _options=dataclasses.replace(options, encoding=encoding),
        )
        rollouts = MultiAgentRollouts(config, current.env_batch)
        if encoding != self.config._options.encoding or any(
            getattr(group.config, key) != getattr(current.groups[name].config, key)
            for name, group in rollouts.groups.items()
            for key in defaults.STATE_SETTINGS
        ):
            self._create_agents(rollouts)
            _LOG.warning(
                "The state has other default settings, so trainer.agents holds new agents: %s.",
                state["settings"],
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _validate_standalone_config(config: PPOConfig) -> None:
    """Runs the checks of `tfa_ppo.train`, and rejects the settings that only it supports."""
    preflight.validate_config(config)
    for name in (
        "init_from",
        "pretrain_from",
        "callbacks",
        "stop_at_return",
        "stop_patience",
        "stop_after_seconds",
    ):
        if getattr(config, name) not in (None, ()):
            raise UserError(f"MultiAgentTrainer does not take {name}; use tfa_ppo.train.")
    for name in ("root_dir", "checkpoint_every", "eval_every"):
        if getattr(config, name):
            _LOG.warning(
                "MultiAgentTrainer neither saves nor evaluates, so %s needs tfa_ppo.train.", name
            )
