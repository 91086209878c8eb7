"""The sources that `init_from` can name, and how a new run loads its policies from them."""

import dataclasses
import inspect
import os
import re
from pathlib import Path
from typing import Any, Protocol, Self, runtime_checkable

from tfa_ppo.errors import UserError
from tfa_ppo.training import restore
from tfa_ppo.training.components.trainer_protocol import Trainable
from tfa_ppo.training.config import PPOConfig, compatibility, groups, setting_types
from tfa_ppo.training.run_directory import metadata as run_metadata
from tfa_ppo.training.runtime import process


@runtime_checkable
class WarmStartSource(Protocol):
    """Policies to start from. Unlike an agent, it can be sent to another process."""

    @property
    def name(self) -> str:
        """What messages call it."""

    @property
    def log_std_init(self) -> float | None:
        """The setting that the policies began with; None if no such setting built them."""

    def adapt_config(self, config: PPOConfig) -> PPOConfig:
        """Returns `config` with the networks that the policies need."""

    def assign_weights(self, trainer: Trainable) -> None:
        """Assigns the weights and the observation statistics."""


def detach_source(config: PPOConfig) -> PPOConfig:
    """Returns `config` with a run or agent in `init_from` replaced by a copy of its weights.

    The networks are inherited immediately, since a resume needs those that cannot be stored as
    text.
    """
    init_from = config.init_from
    if init_from is None or isinstance(init_from, str | WarmStartSource):
        return config
    warm_start_source: WarmStartSource
    if isinstance(init_from, restore.Run):
        warm_start_source, source = (
            _RunSource.from_run(init_from, "the given run"),
            init_from.config,
        )
    elif getattr(init_from, "_built_from", None):
        source = init_from._built_from
        policies = {"policy": init_from.get_state()["policy"]}
        configs = {"policy": restore.replace_objects_with_text(source)}
        warm_start_source = _RunSource("the given agent", policies, configs, None)
    else:
        from tfa_ppo.training.warm_start import external_sources

        warm_start_source, config = external_sources.create_source_from_agent(init_from, config)
        return dataclasses.replace(config, init_from=warm_start_source)
    return dataclasses.replace(_inherit_networks(source, config), init_from=warm_start_source)


def load(config: PPOConfig) -> WarmStartSource:
    """Returns the source that `config.init_from` names. Call it after `detach_source`."""
    if isinstance(config.init_from, WarmStartSource):
        return config.init_from
    if setting_types.is_placeholder(config.init_from):
        raise UserError("This run's init_from was a Python object; pass it again, or a directory.")
    directory, checkpoint = _split_checkpoint_reference(config.init_from)
    if not run_metadata.is_run(directory) and _is_tensorflow_checkpoint(directory):
        if checkpoint != "last":
            raise UserError(
                f"@{checkpoint} requires a run directory; name a file, as {directory}/ckpt-7."
            )
        process.load_tensorflow()
        from tfa_ppo.training.warm_start import external_sources

        return external_sources.TFAgentsCheckpoint(directory)
    if run_metadata.is_run(seed_directory := os.path.join(directory, f"seed_{config.seed}")):
        directory = directory if run_metadata.is_run(directory) else seed_directory
    return _RunSource.from_run(restore.load_run(directory, checkpoint), directory)


def apply_source_settings(
    warm_start_source: WarmStartSource | None, config: PPOConfig
) -> PPOConfig:
    """Returns `config` with the networks of `warm_start_source`, and `init_from` as text."""
    config = dataclasses.replace(config, init_from=setting_types.to_text(config.init_from))
    if warm_start_source is None:
        return config
    _check_log_std_init(config.log_std_init, warm_start_source.log_std_init, warm_start_source.name)
    return warm_start_source.adapt_config(
        dataclasses.replace(config, log_std_init=warm_start_source.log_std_init)
    )


def clear_unused_defaults(resolved: PPOConfig, requested: PPOConfig) -> PPOConfig:
    """Unsets the defaults in `resolved` that have no effect on the policy of `init_from`.

    `requested` is the config before its defaults were filled in.
    """
    if not requested.init_from:
        return resolved
    names = ["log_std_init"]
    if all(getattr(requested, name) is not None for name in compatibility.NETWORK_SETTINGS):
        names += ["hidden_sizes", "activation", "layer_norm"]
    return dataclasses.replace(resolved, **{name: getattr(requested, name) for name in names})


def _check_log_std_init(requested: float | None, source_value: float | None, name: str) -> None:
    """Raises a `UserError` if `requested` is set and differs from `source_value`."""
    if requested not in (None, source_value):
        raise UserError(
            f"log_std_init={requested} cannot take effect with init_from: the standard deviation "
            f"is a weight of {name}. Remove log_std_init."
        )


@dataclasses.dataclass(frozen=True)
class _RunSource:
    """Policies that training built, so that the weights go by name.

    Attributes:
        group_configs: The settings of each group, without Python objects.
        config: Those of the run; None for a single agent, which matches a group of any name.
    """

    name: str
    policies: dict[str, Any]
    group_configs: dict[str, PPOConfig]
    config: PPOConfig | None

    @classmethod
    def from_run(cls, run: restore.Run, name: str) -> Self:
        config = restore.replace_objects_with_text(run.config)
        name = f"{name} at step {run.step:,}"
        return cls(
            name,
            restore.get_run_policy_states(run),
            _get_group_configs(config, run.description),
            config,
        )

    @property
    def log_std_init(self) -> float | None:
        return self._get_config().log_std_init

    def adapt_config(self, config: PPOConfig) -> PPOConfig:
        source = self._get_config()
        return compatibility.reconcile_with_source(_inherit_networks(source, config), source)

    def assign_weights(self, trainer: Trainable) -> None:
        """Checks each group's network settings against the source's, then loads the policies."""
        policies, sources = self.policies, self.group_configs
        if self.config is None:
            if len(trainer.agents) > 1:
                raise UserError(
                    f"init_from is one agent, but the run has the groups {sorted(trainer.agents)}; "
                    "pass a run."
                )
            policies = dict.fromkeys(trainer.agents, policies["policy"])
            sources = dict.fromkeys(trainer.agents, sources["policy"])
        for group, config in _get_group_configs(trainer.config, trainer.describe()).items():
            if source := sources.get(group):  # The weights would also fit another activation.
                compatibility.reconcile_with_source(config, source)
                if source.mask_splitter is not None and config.mask_splitter is None:
                    raise UserError(
                        f"The policy of {self.name} has mask_splitter={source.mask_splitter}; "
                        "pass it again, or the new run would ignore the masks."
                    )
                if "log_std_init" in config.group_settings.get(group, {}):
                    _check_log_std_init(config.log_std_init, source.log_std_init, self.name)
        restore.assign_policies(policies, trainer.agents, self.name)

    def _get_config(self) -> PPOConfig:
        """Returns the run's config, or that of the one group if the source is a single agent."""
        return self.config or self.group_configs["policy"]


def _get_group_configs(config: PPOConfig, description: dict[str, Any]) -> dict[str, PPOConfig]:
    return {
        name: groups.get_stored_group_config(config, description, name)
        for name in description["groups"]
    }


def _inherit_networks(source: PPOConfig, config: PPOConfig) -> PPOConfig:
    """Returns `config` with the network names, classes and factories of `source`.

    A model instance is not inherited, since both runs would train it.
    """
    inherited = {}
    for name in compatibility.NETWORK_SETTINGS:
        network = getattr(source, name)
        is_name = isinstance(network, str) and not setting_types.is_placeholder(network)
        is_factory = inspect.isclass(network) or inspect.isfunction(network)
        if getattr(config, name) is None and (is_name or is_factory):
            inherited[name] = network
    return dataclasses.replace(config, **inherited)


def _split_checkpoint_reference(text: str) -> tuple[str, str]:
    """Splits `RUN`, `RUN@best`, `RUN@STEP` or a checkpoint's path into directory and checkpoint."""
    path = Path(text)
    if (step := re.fullmatch(r"step-(\d+)\.ckpt", path.name)) and path.parent.name == "checkpoints":
        return str(path.parent.parent), step[1]
    directory, separator, checkpoint = text.rpartition("@")
    if separator and os.path.isdir(directory) and not os.path.exists(text):
        return directory, checkpoint
    return text, "last"


def _is_tensorflow_checkpoint(path: str) -> bool:
    return os.path.isfile(os.path.join(path, "checkpoint")) or os.path.isfile(f"{path}.index")
