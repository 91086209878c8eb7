"""Prunes trials by `ranking.Score`, since Optuna's pruners ignore constraints."""

import optuna
from optuna.trial import FrozenTrial, TrialState

from tfa_ppo.training.ranking import Score

_STARTUP_TRIAL_COUNT = 3


class MedianScorePruner(optuna.pruners.BasePruner):
    """Prunes a trial whose best score is below the median of the complete trials at its step.

    Args:
        warmup_steps: No trial is pruned before this step.
    """

    def __init__(self, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps

    def prune(self, study: optuna.Study, trial: FrozenTrial) -> bool:
        complete = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        step = trial.last_step
        if len(complete) < _STARTUP_TRIAL_COUNT or step is None or step < self._warmup_steps:
            return False
        scores = sorted(
            _get_score(other, step) for other in complete if step in other.intermediate_values
        )
        if not scores:
            return False
        low, high = scores[(len(scores) - 1) // 2], scores[len(scores) // 2]
        median = Score(
            (low.mean_return + high.mean_return) / 2, (low.violation + high.violation) / 2
        )
        return max(_get_score(trial, reported) for reported in trial.intermediate_values) < median


def report_score(trial: optuna.Trial, score: Score, step: int) -> None:
    """Stores the `score` of the evaluation at `step`."""
    if score.violation:
        trial.set_user_attr(f"violation/{step}", score.violation)
    trial.report(score.mean_return, step)


def get_last_score(trial: FrozenTrial) -> Score | None:
    """Returns the score that `trial` reported last, if it has reported any."""
    return None if trial.last_step is None else _get_score(trial, trial.last_step)


def _get_score(trial: FrozenTrial, step: int) -> Score:
    return Score(trial.intermediate_values[step], trial.user_attrs.get(f"violation/{step}", 0.0))
