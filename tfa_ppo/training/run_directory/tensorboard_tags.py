"""The TensorBoard tags of a run's metrics, and its hyperparameter summary."""

import functools

from tensorboard.compat.proto import summary_pb2

from tfa_ppo.training.config import PPOConfig

# TensorBoard groups tags by the text before the first slash, and sorts uppercase names first.
_SECTIONS = {
    "Constraints": ("multiplier", "cost_explained_variance", "mean_return", "mean_length"),
    "Episodes": (
        "episode_return",
        "episode_length",
        "episodes",
        "rewarded_fraction",
        "agent_steps",
    ),
    "Losses": ("loss", "policy_loss", "value_loss", "explained_variance"),
    "Policy": ("entropy", "action_std", "approx_kl", "clip_fraction"),
    "Schedules": ("learning_rate", "epsilon_clip", "entropy_coef"),
    "Time": ("wall_s", "collect_s", "update_s", "eval_s", "workers"),
    "Update": ("gradient_norm", "gradient_steps"),
}
_SECTION_BY_METRIC = {name: section for section, names in _SECTIONS.items() for name in names}
_NOT_HYPERPARAMETERS = ("root_dir", "seed")  # So TensorBoard averages the seeds of one setting.


@functools.cache
def get_tag(name: str) -> bytes:
    """Returns the tag of the metric `name`: the name itself, after its section if it has one."""
    parts = name.split("/")
    # A metric's base name may follow a group's name, and precede an action head's.
    base_name = next((part for part in parts[:2] if part in _SECTION_BY_METRIC), None)
    if name.startswith("eval_") and name != "eval_s":
        tag = f"Evaluation/{name.removeprefix('eval_')}"
    elif base_name is None or parts[0] == "info":
        tag = name
    else:
        tag = f"{_SECTION_BY_METRIC[base_name]}/{name}"
    return tag.encode(errors="replace")


def create_hparams_summary(config: PPOConfig) -> summary_pb2.Summary:
    """Returns the settings in `config` as a summary for the HParams dashboard."""
    from tensorboard.plugins.hparams import summary_v2

    values = {}
    for name, text in config.to_flags().items():
        if text and name not in _NOT_HYPERPARAMETERS:
            value = getattr(config, name)
            is_number = isinstance(value, int | float)
            values[name] = value if is_number else text.encode(errors="replace").decode()
    return summary_v2.hparams_pb(values)
