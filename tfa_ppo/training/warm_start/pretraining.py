"""`pretrain_from`: behavior cloning of a new run's agents from logs."""

import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from tfa_ppo._core import entities
from tfa_ppo._logs import sources
from tfa_ppo.agents.ppo import _cloning
from tfa_ppo.agents.ppo._cloning_data import LogStore
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.components.trainer_protocol import Trainable
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.warm_start import log_validation

_LOG = logging.getLogger(__name__)
_MIN_GOOD_FIT = 0.8  # An accuracy, or a fraction of the variance that is explained.


def pretrain(trainer: Trainable, log_message: Callable[[str], object]) -> dict[str, float]:
    """Fits the normalizers, the actor and the critic of each group that has logs.

    Args:
        trainer: Its `config.pretrain_from` names the logs, and its agents are updated.
        log_message: Shows a line of progress.

    Returns:
        The `pretrain/` metrics.
    """
    config, source = trainer.config, Path(str(trainer.config.pretrain_from))
    files = _group_files(sources.find_logs(source, trainer.agents), source, trainer.agents)
    # Copies on one device, which need no other worker or replica to take part.
    local_agents = agent_factory.build_agents_from_description(
        config, trainer.describe(), for_training=True
    )
    metrics: dict[str, float] = {}
    with contextlib.ExitStack() as cleanup:
        stores = {
            group: _load_logs(paths, local_agents[group], config, cleanup)
            for group, paths in files.items()
            if paths
        }
        for group, agent in trainer.agents.items():
            if group not in stores:
                _LOG.warning(
                    "%s has no logs of the group %s, which starts untrained.", source, group
                )
                continue
            store, local_agent = stores[group], local_agents[group]
            suffix, prefix = (f" for {group}", f"{group}/") if len(local_agents) > 1 else ("", "")
            log_message(f"Cloning {store.step_count:,} logged steps from {source}{suffix}.")
            local_agent.set_state(agent.get_state())
            assert config.rollout_steps is not None
            _cloning.fit_normalizers(local_agent, store, config.rollout_steps)
            cloning = _cloning.BehavioralCloning(
                local_agent, store, config.pretrain_epochs, config.seed
            )
            result = cloning.run()
            agent.set_state(local_agent.get_state())
            log_message(_describe_result(result))
            _warn_of_poor_fit(result)
            metrics |= {f"pretrain/{prefix}{k}": v for k, v in _get_metrics(result).items()}
    return metrics


def _group_files(
    files: Sequence[Path], source: Path, groups: Collection[str]
) -> dict[str, list[Path]]:
    """Returns `files` by group. With several groups, a file's or directory's name selects one."""
    files_by_group: dict[str, list[Path]] = {group: [] for group in groups}
    for file in files:
        group = sources.find_group(file, groups)
        if len(groups) > 1 and not group:
            raise UserError(
                f"{file} is named after none of the groups ({', '.join(groups)}); collect with "
                f"the run's --groups, or move it to {source / 'GROUP'}."
            )
        files_by_group[group or next(iter(groups))].append(file)
    return files_by_group


def _load_logs(
    files: Sequence[Path], agent: PPOAgent, config: PPOConfig, cleanup: contextlib.ExitStack
) -> LogStore:
    """Returns the validated rows of `files`, in a store that `cleanup` closes."""
    settings, action_spec = agent._built_from, array_spec.as_array_spec(agent.action_spec)
    layout = entities.resolve_layout(
        agent.time_step_spec.observation,
        agent.action_spec,
        settings.entity_fields,
        settings.entity_actions,
    )
    store = cleanup.enter_context(contextlib.closing(LogStore(action_spec, layout.actions)))
    for file in files:
        for rows in log_validation.read_valid_rows(file, agent, config, layout):
            store.append(rows)
    return store


def _get_metrics(result: _cloning.CloningResult) -> dict[str, float]:
    metrics = {"epochs": result.selected_epoch, "held_out_steps": result.held_out_steps}
    fit = {f"accuracy/{head}": value for head, value in result.accuracies.items()}
    fit |= {f"relative_error/{head}": value for head, value in result.relative_errors.items()}
    if result.returns_explained is not None:
        fit["explained_variance"] = result.returns_explained
    return {**metrics, **fit}


def _describe_result(result: _cloning.CloningResult) -> str:
    parts = [f"{head} has {value:.1%} accuracy" for head, value in result.accuracies.items()]
    parts += [
        f"{head} has an error of {value:.1%} of its standard deviation"
        for head, value in result.relative_errors.items()
    ]
    parts += [
        f"{head} is empty or has no effect in all of them" for head in result.unmeasured_heads
    ]
    parts.append(
        "the critic is untrained, for lack of rewards"
        if result.returns_explained is None
        else f"the critic explains {max(result.returns_explained, 0):.0%} of the returns' variance"
    )
    epochs = f"After {result.epochs:,} epochs"
    if result.selected_epoch < result.epochs:
        epochs = f"At epoch {result.selected_epoch:,} of {result.epochs:,} (later ones overfit)"
    steps = (
        f"{result.held_out_steps:,} held-out steps"
        if result.held_out_steps
        else "the training steps (too few episodes to hold any out)"
    )
    return f"{epochs}, on {steps}: {'; '.join(parts)}."


def _warn_of_poor_fit(result: _cloning.CloningResult) -> None:
    fits = result.accuracies | {head: 1 - e**2 for head, e in result.relative_errors.items()}
    if heads := [head for head, fit in fits.items() if fit < _MIN_GOOD_FIT]:
        _LOG.warning(
            "The policy fits the logs poorly in %s. Unless they are of random or sampled actions, "
            "try more episodes, more --pretrain_epochs, wider --hidden_sizes or, for a stateful "
            "policy, --memory.",
            ", ".join(heads),
        )
