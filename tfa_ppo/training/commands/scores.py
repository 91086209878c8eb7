"""Labels and aggregates evaluation results. Imports no NumPy, to keep `tfa-ppo --help` fast."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tfa_ppo.training import ranking
from tfa_ppo.training.config.constraints import parse_constraints

if TYPE_CHECKING:
    from tfa_ppo.training.restore import Run

# These determine a run's network inputs, so only a scripted policy may set them.
SCRIPTED_POLICY_SETTINGS = ("mask_splitter", "groups", "centralized_critic", "entity_actions")
ENTITY_LIMITS = ("max_entities", "max_edges")
# The settings that affect an evaluation's environment.
ENVIRONMENT_SETTINGS = (
    "env",
    "env_backend",
    "env_kwargs",
    "eval_env_kwargs",
    "max_episode_steps",
    "wrappers",
    "frame_stack",
    "atari_preprocessing",
    *ENTITY_LIMITS,
    "num_envs",
    "env_workers",
    "env_timeout",
    *SCRIPTED_POLICY_SETTINGS,
)


def evaluate_run(
    run: "Run", episodes: int, *, greedy: bool = True, **evaluate_kwargs: Any
) -> dict[str, object]:
    """Evaluates `run`, and labels the result with the policy that produced it.

    Args:
        run: The trained run.
        episodes: The number of episodes.
        greedy: Whether to take the most probable actions, instead of sampling.
        **evaluate_kwargs: Passed to `Run.evaluate`.
    """
    return label_result(run.evaluate(episodes, greedy=greedy, **evaluate_kwargs), run, greedy)


def label_result(result: Mapping[str, object], run: "Run", greedy: bool) -> dict[str, object]:
    """Returns `result` with `greedy`, and the step and training seed of `run`."""
    return {**result, "greedy": greedy, "step": run.step, "train_seed": run.config.seed}


def aggregate_seed_results(results: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    """Aggregates `results`, one per training seed, with a confidence interval over the seeds.

    The training seed is what varies when an experiment is repeated.
    """
    from tfa_ppo._core.intervals import compute_mean_interval
    from tfa_ppo.training.evaluation.metric_statistics import check_constraints

    constraints = parse_constraints(
        entry["constraint"] for entry in results[0].get("constraints", ())
    )
    info = compute_info_means(results)
    means, half_widths = {}, {}
    for name in ("mean_return", *info, *(constraint.metric for constraint in constraints)):
        values = [result[name] for result in results if name in result]
        means[name], half_width = compute_mean_interval(values)
        half_widths[name] = half_width if len(values) > 1 else None
    summary: dict[str, object] = {
        "mean_return": means["mean_return"],
        "ci95": half_widths["mean_return"],
        **info,
    }
    summary["episodes"] = sum(result["episodes"] for result in results)
    if info:
        summary["info_ci95"] = {name: half_widths[name] for name in info}
    summary |= check_constraints(means, constraints, half_widths)
    ranked = sorted(results, key=ranking.get_result_score, reverse=True)
    summary["ranked_seeds"] = [result["train_seed"] for result in ranked]
    return {**summary, "seeds": list(results)}


def format_estimate(value: float, half_width: float | None, value_format: str = ",.6g") -> str:
    """Formats a mean and its interval, unless that is undefined or only rounding error."""
    if half_width is None or half_width <= 1e-9 * abs(value):
        return format(value, value_format)
    return f"{value:{value_format}} +/- {half_width:{',.0f' if half_width >= 10 else '.2g'}}"


def compute_info_means(results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns the mean of each `info/` metric over the `results` that contain it."""
    values_by_key: dict[str, list[float]] = {}
    for result in results:
        for name in result:
            if name.startswith("info/"):
                values_by_key.setdefault(name, []).append(result[name])
    return {name: sum(values) / len(values) for name, values in sorted(values_by_key.items())}


def find_duplicate_info_keys(results: Sequence[Mapping[str, object]]) -> set[str]:
    """Returns each key `info/NAME` whose value equals `info/final/NAME` in all `results`.

    That happens when an environment reports the value only on an episode's last step.
    """
    return {
        name
        for name in compute_info_means(results)
        if all(
            result.get(name) == result.get(name.replace("/", "/final/", 1)) for result in results
        )
    }
