"""`PPOConfig`: every setting of a run, declared once for Python and for the command line."""

# ruff: noqa: RUF009  (`_declare_setting` returns a `dataclasses.field`)
import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from absl import flags

from tfa_ppo._core import messages
from tfa_ppo._core.frozen_dict import FrozenDict
from tfa_ppo._env_runtime import backends
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import setting_types, stored_text
from tfa_ppo.training.config.constraints import constraint_list
from tfa_ppo.training.config.run_options import RunOptions
from tfa_ppo.training.config.setting_types import (
    boolean,
    choice,
    integer,
    limit,
    mapping,
    real,
    reference,
    sequence,
)

_COUNT = integer(1)
_COUNT_OR_ZERO = integer(0)
_POSITIVE = real(above=0)
_NOT_NEGATIVE = real(at_least=0)
_FRACTION = real(at_least=0, at_most=1)
_BOUND = real(above=0, no_limit_from=setting_types.LARGEST_REAL)
_BOUND_OR_ZERO = real(at_least=0, no_limit_from=setting_types.LARGEST_REAL)
_TIMEOUT = real(above=0, no_limit_from=9e9)  # Python's maximum timeout, in seconds.
_SCHEDULE = setting_types.choice_or_function(*setting_types.SCHEDULES)


def _declare_setting(
    default: object, convert: setting_types.Converter, help: str, **attributes: str | bool
) -> Any:
    """Returns the dataclass field of a setting.

    Args:
        default: The default value.
        convert: Validates a Python value or flag text, and returns the canonical value.
        help: The flag's help text.
        **attributes: `section` starts a new heading in the help. `auto` marks a setting whose None
            is resolved from the environment's spaces. `free` marks one that may change on a resume.
            `per_group` marks one that `group_settings` may override.
    """
    metadata = {"convert": convert, "help": help, "default": default, **attributes}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


# Declares a field that `group_settings` may set for one group of agents.
_declare_group_setting = functools.partial(_declare_setting, per_group=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PPOConfig:
    """The settings of a run. Each field is also a flag of `tfa-ppo train`.

    Values are checked, and flag text is converted, on construction. `env`, `wrappers`, the
    networks, `mask_splitter`, `callbacks`, `agent`, `optimizer` and the schedules take objects
    as well as names, and `init_from` takes a run or an agent. A config and its dict settings are
    immutable; `dataclasses.replace` returns a changed copy.
    """

    # fmt: off
    env: Any = _declare_setting(
        None, reference,
        "A Gymnasium id, package.module:name or path/file.py:name (a class or a factory).",
        section="Run")
    root_dir: str | None = _declare_setting(
        None, setting_types.path, "The run directory. If it contains this run, training resumes.",
        free=True)
    total_steps: int = _declare_setting(
        100_000, _COUNT_OR_ZERO,
        "Environment steps to train for. Raise it to extend a run; 0 only builds and saves one.",
        free=True)
    seed: int = _declare_setting(
        0, integer(0, 2**31 - 1), "Seeds the weights, actions and episodes.")
    init_from: Any = _declare_setting(
        None, setting_types.warm_start_source,
        "Start from the policy of RUN, RUN@best, RUN@STEP or a TF-Agents PPO checkpoint.")
    pretrain_from: str | None = _declare_setting(
        None, setting_types.path,
        "Logs to clone before PPO: from `tfa-ppo collect`, CSV, Parquet or a Minari dataset.")
    pretrain_columns: dict[str, Any] = _declare_setting(
        {}, mapping, "The table columns of each field whose name does not match them, as JSON.")
    pretrain_epochs: int | None = _declare_setting(
        None, _COUNT, "Epochs of behavior cloning; by default 30, or more for short logs.")
    critic_warmup_steps: int | None = _declare_setting(
        None, _COUNT_OR_ZERO,
        "Steps that train only the critics; by default a few iterations after a warm start.")
    constraints: tuple[str, ...] = _declare_setting(
        (), constraint_list,
        "Bounds on means over episodes: info/final/fill_rate>=0.98,info/sum/cost<=25.")
    checkpoint_every: int = _declare_setting(
        0, _COUNT_OR_ZERO, "Steps between checkpoints; 0 saves every 30 seconds.", free=True)
    keep_checkpoints: int = _declare_setting(3, _COUNT, "How many checkpoints to keep.", free=True)
    eval_every: int = _declare_setting(
        0, _COUNT_OR_ZERO, "Steps between greedy evaluations, which keep the best policy; 0: none.",
        free=True)
    eval_episodes: int = _declare_setting(
        10, _COUNT, "Episodes in each evaluation, and in the summary of --seeds.", free=True)
    callbacks: tuple[Any, ...] = _declare_setting(
        (), sequence(reference),
        "Subclasses of tfa_ppo.Callback, in order: file.py:Name,file.py:Other(every=5).", free=True)
    stop_at_return: float | None = _declare_setting(
        None, real(),
        "Stop at this mean return: of an evaluation, or without any, of 100 training episodes. "
        "Constraints must hold too.",
        free=True)
    stop_patience: int | None = _declare_setting(
        None, _COUNT, "Stop after this many consecutive evaluations without a new best policy.",
        free=True)
    stop_after_seconds: float | None = _declare_setting(
        None, _TIMEOUT, "Stop and save after this time; the same command then resumes.", free=True)

    env_backend: str = _declare_setting(
        "gymnasium", choice(*backends.BACKEND_NAMES),
        f"The environment backend: {', '.join(backends.BACKEND_NAMES)} (inside TensorFlow).",
        section="Environment")
    env_kwargs: dict[str, Any] = _declare_setting(
        {}, mapping, "The environment's arguments, as JSON.")
    eval_env_kwargs: dict[str, Any] | None = _declare_setting(
        None, mapping, "The environment's arguments in evaluation, where they differ, as JSON.")
    max_episode_steps: int | None = _declare_setting(
        None, _COUNT, "An episode time limit, which replaces the environment's own.")
    wrappers: tuple[Any, ...] = _declare_setting(
        (), sequence(reference),
        "Gymnasium wrappers, innermost first: ClipAction,ClipReward(-1, 1),module:name.")
    frame_stack: int = _declare_setting(
        1, _COUNT, "The number of recent observations that the policy receives.")
    max_entities: int | None = _declare_setting(
        None, _COUNT,
        "The maximum entities of a Sequence space, or nodes of a Graph space; by default the "
        "choice count of its entity action, or else 32.")
    max_edges: int | None = _declare_setting(
        None, _COUNT, "The maximum edges of a Graph space; by default 8 times max_entities.")
    atari_preprocessing: bool = _declare_setting(
        False, boolean, "Apply the standard Atari frame skip, grayscale and resizing.")
    num_envs: int = _declare_setting(8, _COUNT, "The number of environments in the batch.")
    env_workers: int | Literal["auto"] = _declare_setting(
        0, setting_types.count_or_auto,
        "Processes that step the environments; 0 uses the main process, auto measures first.",
        free=True)
    env_timeout: float = _declare_setting(
        300.0, _TIMEOUT, "The timeout of an environment call, in seconds.", free=True)
    resume_replay: bool = _declare_setting(
        True, boolean,
        "On a resume, replay unfinished episodes' actions. Disable if steps have side effects.",
        free=True)

    rollout_steps: int | None = _declare_setting(
        None, _COUNT, "Steps of each environment in an iteration.", auto=True, section="PPO")
    epochs: int | None = _declare_group_setting(
        None, _COUNT, "Passes over each rollout.", auto=True)
    batch_size: int | None = _declare_group_setting(
        None, _COUNT, "Transitions in a minibatch.", auto=True)
    agent: Any = _declare_group_setting(
        None, reference, "Your own subclass of PPOClipAgent or PPOAgent, as file.py:Name.")
    optimizer: Any = _declare_group_setting(
        "adam", reference,
        "A Keras name, as in adamw(weight_decay=0.01), or a function of the learning rate.")
    learning_rate: float | None = _declare_group_setting(
        None, _POSITIVE, "The step size.", auto=True)
    learning_rate_schedule: Any = _declare_group_setting(
        "linear", _SCHEDULE,
        "How the learning rate changes: constant, linear or cosine (to 0), or file.py:name.")
    desired_kl: float | None = _declare_group_setting(
        None, limit, "Lower the actor's step size while the KL exceeds this; 0 disables it.",
        auto=True)
    gamma: float = _declare_group_setting(0.99, _FRACTION, "The discount factor.")
    gae_lambda: float = _declare_group_setting(
        0.95, _FRACTION, "Lambda of generalized advantage estimation.")
    advantage_decay: float | None = _declare_group_setting(
        None, _FRACTION, "A factor on lambda for the advantages, but not for the value targets.",
        auto=True)
    epsilon_clip: float = _declare_group_setting(
        0.2, _BOUND, "The clip range of the probability ratio.")
    epsilon_clip_schedule: Any = _declare_group_setting(
        "constant", _SCHEDULE, "How the clip range changes, with the same choices.")
    value_coef: float = _declare_group_setting(0.5, _NOT_NEGATIVE, "The weight of the value loss.")
    value_clip: float | None = _declare_group_setting(
        None, _BOUND, "The clip range of value predictions.")
    entropy_coef: float | None = _declare_group_setting(
        None, _NOT_NEGATIVE, "The weight of the entropy bonus.", auto=True)
    entropy_schedule: Any = _declare_group_setting(
        "constant", _SCHEDULE, "How the entropy weight changes, with the same choices.")
    noise_correlation: float = _declare_group_setting(
        0.0, _FRACTION,
        "The step-to-step correlation of continuous action noise. Raise it for sparse rewards.")
    max_grad_norm: float = _declare_group_setting(
        0.5, _BOUND_OR_ZERO, "Gradients are clipped to this global norm; 0 does not clip.")
    target_kl: float | None = _declare_group_setting(
        None, _BOUND, "Stop an update early when the approximate KL exceeds about this.")
    adam_epsilon: float = _declare_group_setting(1e-5, _POSITIVE, "Adam's epsilon.")
    normalize_observations: bool = _declare_group_setting(
        True, boolean, "Standardize observations with running statistics.")
    observation_clip: float | None = _declare_group_setting(
        None, limit,
        "Clip normalized observations at this many standard deviations; 0 disables it.", auto=True)
    normalize_rewards: bool = _declare_group_setting(
        True, boolean, "Scale rewards with running statistics.")
    reward_clip: float | None = _declare_group_setting(
        None, limit, "Clip scaled rewards at this many standard deviations; 0 disables it.",
        auto=True)
    normalize_advantages: bool = _declare_group_setting(True, boolean, "Standardize advantages.")

    hidden_sizes: tuple[int, ...] | None = _declare_group_setting(
        None, sequence(_COUNT), "Widths of the dense layers, such as 64,64.", auto=True,
        section="Networks")
    activation: str | None = _declare_group_setting(
        None, choice("tanh", "relu", "elu", "swish"), "tanh, relu, elu or swish.", auto=True)
    layer_norm: bool | None = _declare_group_setting(
        None, boolean, "Normalize each dense layer's outputs before the activation.", auto=True)
    log_std_init: float | None = _declare_group_setting(
        None, real(), "The initial log standard deviation of continuous actions.", auto=True)
    shared_trunk: bool | None = _declare_group_setting(
        None, boolean, "Share the hidden layers between actor and critic.", auto=True)
    memory: str = _declare_group_setting(
        "none", choice("none", "lstm", "gru"), "A recurrent layer: none, lstm or gru.")
    memory_size: int = _declare_group_setting(64, _COUNT, "Units in the recurrent layer.")
    sequence_length: int = _declare_group_setting(
        16, _COUNT, "Steps in a recurrent training sequence.")
    entity_fields: tuple[str, ...] = _declare_group_setting(
        (), sequence(reference),
        "Observation fields of shape [N, F] with one row for each entity; zero rows are padding.")
    entity_actions: tuple[str, ...] = _declare_group_setting(
        (), sequence(reference), "Discrete actions that select an entity, as ACTION:FIELD.")
    entity_encoder: str = _declare_group_setting(
        "pooling", choice("pooling", "attention"),
        "How entities inform each other: pooling (linear cost) or attention (quadratic cost).")
    entity_size: int = _declare_group_setting(32, _COUNT, "Units in each entity's layers.")
    critic_fields: tuple[str, ...] = _declare_group_setting(
        (), sequence(reference), "Keys of a Dict observation that only the critic reads.")
    actor_network: Any = _declare_group_setting(None, reference, "Your own actor, as module:name.")
    critic_network: Any = _declare_group_setting(
        None, reference, "Your own critic, as module:name.")
    actor_output: str = _declare_group_setting(
        "auto", choice("auto", "logits", "probabilities"),
        "What your own discrete actor returns: auto, logits or probabilities.")
    mask_splitter: Any = _declare_group_setting(
        None, reference, "A function from an observation to (observation, mask), as module:name.")

    jit_compile: str = _declare_group_setting(
        "auto", choice("auto", "loop", "gradient", "off"),
        "What XLA compiles: auto, loop (the whole update), gradient or off.", free=True,
        section="Hardware")
    threads: int = _declare_setting(
        0, integer(0, 4096),
        "Threads for TensorFlow and BLAS; 0 uses all cores, or in tfa-ppo one for small networks.",
        free=True)
    workers: int = _declare_setting(1, _COUNT, "Processes that train one policy together.")
    devices: int = _declare_setting(1, _COUNT, "Devices that each worker trains on.")
    worker_timeout: float = _declare_setting(
        60.0, _TIMEOUT, "The timeout for another worker's response, in seconds.", free=True)

    groups: dict[str, Any] | None = _declare_setting(
        None, mapping, "Which agents share a policy, as JSON.", section="Several agents")
    group_settings: dict[str, Any] = _declare_setting(
        {}, mapping, "Settings that differ for a group, as JSON by group name.")
    centralized_critic: bool = _declare_setting(
        False, boolean, "Give critics the global state as input.")
    opponent_pool_size: int = _declare_setting(
        8, _COUNT_OR_ZERO, "The number of policy snapshots kept for self-play.")
    snapshot_every: int = _declare_setting(10, _COUNT, "Iterations between those snapshots.")
    pool_probability: float = _declare_setting(
        0.25, _FRACTION, "The fraction of episodes played against a snapshot.")

    state_size: int | None = _declare_setting(
        None, _COUNT, "The length of an observation.", section="StepwiseAgent only")
    action_size: int | None = _declare_setting(None, _COUNT, "The number of actions.")
    # fmt: on

    # Not a setting: a resume, `load_run` or `init_from` reads it from a run's metadata.
    _options: RunOptions = dataclasses.field(default_factory=RunOptions, repr=False)

    def __post_init__(self) -> None:
        for name in SETTINGS:
            object.__setattr__(self, name, _freeze_dicts(name, convert(name, getattr(self, name))))
        if isinstance(self._options, Mapping):
            object.__setattr__(self, "_options", RunOptions.from_json(self._options))

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "PPOConfig":
        """As `PPOConfig(**settings)`, with a one-line error for a name that is no setting."""
        for name in settings:
            if name not in SETTINGS and name != "_options":
                raise UserError(
                    f"Unknown setting {name!r}.{messages.format_suggestion(name, SETTINGS)}"
                )
        return cls(**settings)

    @classmethod
    def from_flags(cls, flag_values: flags.FlagValues | None = None) -> "PPOConfig":
        """Reads the flags that `tfa_ppo.define_flags` defined, by default in absl's `FLAGS`."""
        source = flags.FLAGS if flag_values is None else flag_values
        return cls(**{name: getattr(source, name) for name in SETTINGS if name in source})

    def to_flags(self) -> dict[str, str]:
        """Returns each setting as the text of its flag."""
        values = {name: getattr(self, name) for name in SETTINGS}
        values["group_settings"] = _convert_to_json(self.group_settings)
        return {name: setting_types.to_text(value) for name, value in values.items()}

    @property
    def _is_warm_start(self) -> bool:
        """Whether a new run starts from a loaded or cloned policy."""
        return bool(self.init_from or self.pretrain_from)

    def _to_json(self) -> dict[str, object]:
        """Returns `to_flags()` and `_options`, from which `from_dict` rebuilds the config."""
        return {**self.to_flags(), "_options": self._options.to_json()}


if TYPE_CHECKING:

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class ResolvedConfig(PPOConfig):
        """The static type of a config in which `defaults.resolve` has set every `auto` setting."""

        rollout_steps: int
        epochs: int
        batch_size: int
        learning_rate: float
        desired_kl: float
        advantage_decay: float
        entropy_coef: float
        observation_clip: float
        reward_clip: float
        hidden_sizes: tuple[int, ...]
        activation: str
        layer_norm: bool
        log_std_init: float
        shared_trunk: bool

else:  # One class at run time, so that configs with equal settings are equal.
    ResolvedConfig = PPOConfig


SETTINGS: dict[str, Mapping[str, Any]] = {
    field.name: field.metadata for field in dataclasses.fields(PPOConfig) if field.metadata
}


def parse(name: str, value: object) -> Any:
    """Converts `value`, a Python value or flag text, for the setting `name`.

    Raises:
        ValueError: `value` is invalid. The message states the expected form.
    """
    setting = SETTINGS[name]
    is_unset = value is None or (isinstance(value, str) and value in ("", "none", "None"))
    if is_unset and value and setting["convert"] is limit:
        return 0.0  # "none" disables the limit; None would select the default.
    if is_unset and setting["default"] is None:
        return None
    converted = setting["convert"](value)
    if isinstance(value, stored_text.StoredText):
        return stored_text.mark_setting(name, converted, value.directory)
    return converted


def convert(name: str, value: object) -> Any:
    """Like `parse`, but raises a `UserError` that names the setting and the value."""
    return setting_types.convert_argument(name, value, functools.partial(parse, name))


def _freeze_dicts(name: str, value: object) -> object:
    """Returns the converted `value` of setting `name`, as a `FrozenDict` if it is a dict."""
    if SETTINGS[name]["convert"] is not mapping or not isinstance(value, dict):
        return value
    if name != "group_settings":  # An environment receives nested values with their own types.
        return FrozenDict(value)
    return FrozenDict(
        (group, FrozenDict(overrides) if isinstance(overrides, Mapping) else overrides)
        for group, overrides in value.items()
    )


def _convert_to_json(value: object) -> object:
    """Converts `group_settings` to JSON values, with classes as import names.

    Each group's settings are converted again when they are applied.
    """
    import numpy as np  # Imported lazily, so that `tfa-ppo --help` does not load it.

    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        return [_convert_to_json(item) for item in value]
    is_json_scalar = value is None or isinstance(value, str | int | float)
    return value if is_json_scalar else setting_types.to_text(value)
