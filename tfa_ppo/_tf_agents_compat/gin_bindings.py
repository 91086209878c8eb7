"""Registers TF-Agents' gin configurables for this package, if the program imports gin.

Selectors are TF-Agents' with `tfa_ppo` for `tf_agents`, so both packages can be imported together.
An unknown selector is retried with that substitution, after importing the module that defines it.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tfa_ppo._core import import_hooks

# A base class comes before a class that inherits its constructor.
CONFIGURABLE = {
    "agents.ddpg.critic_network": "CriticNetwork",
    "agents.ddpg.critic_rnn_network": "CriticRnnNetwork",
    "agents.dqn.dqn_agent": "DqnAgent DdqnAgent",
    "agents.ppo.ppo_agent": "PPOAgent",
    "agents.ppo.ppo_clip_agent": "PPOClipAgent",
    "agents.ppo.ppo_kl_penalty_agent": "PPOKLPenaltyAgent",
    "agents.ppo.ppo_policy": "PPOPolicy",
    "agents.reinforce.reinforce_agent": "ReinforceAgent",
    "agents.sac.sac_agent": "SacAgent std_clip_transform",
    "agents.sac.tanh_normal_projection_network": "TanhNormalProjectionNetwork",
    "drivers.dynamic_episode_driver": "DynamicEpisodeDriver",
    "drivers.dynamic_step_driver": "DynamicStepDriver",
    "environments.atari_preprocessing": "AtariPreprocessing",
    "environments.batched_py_environment": "BatchedPyEnvironment",
    "environments.parallel_py_environment": "ParallelPyEnvironment",
    "environments.suite_atari": "game load",
    "environments.suite_gym": "load wrap_env",
    "environments.suite_mujoco": "load",
    "environments.tf_py_environment": "TFPyEnvironment",
    "environments.trajectory_replay": "TrajectoryReplay",
    "environments.wrappers": """
        ActionClipWrapper ActionDiscretizeWrapper ActionRepeat ExtraDisabledActionsWrapper
        FixedLength FlattenActionWrapper FlattenObservationsWrapper HistoryWrapper
        ObservationFilterWrapper OneHotActionWrapper PerformanceProfiler RunStats TimeLimit
    """,
    "eval.metric_utils": "compute compute_summaries eager_compute",
    "metrics.py_metrics": """
        AverageEpisodeLengthMetric AverageReturnMetric CounterMetric EnvironmentSteps
        NumberOfEpisodes
    """,
    "metrics.tf_metrics": """
        AverageEpisodeLengthMetric AverageReturnMetric AverageReturnMultiMetric
        ChosenActionHistogram EnvironmentSteps MaxReturnMetric MinReturnMetric NumberOfEpisodes
    """,
    "networks.actor_distribution_network": "ActorDistributionNetwork",
    "networks.actor_distribution_rnn_network": "ActorDistributionRnnNetwork",
    "networks.categorical_projection_network": "CategoricalProjectionNetwork",
    "networks.encoding_network": "EncodingNetwork",
    "networks.lstm_encoding_network": "LSTMEncodingNetwork",
    "networks.normal_projection_network": "NormalProjectionNetwork",
    "networks.q_network": "QNetwork",
    "networks.q_rnn_network": "QRnnNetwork",
    "networks.value_network": "ValueNetwork",
    "networks.value_rnn_network": "ValueRnnNetwork",
    "policies.actor_policy": "ActorPolicy",
    "policies.batched_py_policy": "BatchedPyPolicy",
    "policies.boltzmann_policy": "BoltzmannPolicy",
    "policies.epsilon_greedy_policy": "EpsilonGreedyPolicy",
    "policies.greedy_policy": "GreedyPolicy",
    "policies.py_tf_eager_policy": "PyTFEagerPolicyBase PyTFEagerPolicy SavedModelPyTFEagerPolicy",
    "policies.q_policy": "QPolicy",
    "replay_buffers.episodic_replay_buffer": "EpisodicReplayBuffer",
    "replay_buffers.reverb_replay_buffer": "ReverbReplayBuffer",
    "replay_buffers.tf_uniform_replay_buffer": """
        TFUniformReplayBuffer TFUniformReplayBuffer.as_dataset
    """,
    "specs.array_spec": "ArraySpec BoundedArraySpec",
    "train.actor": "Actor",
    "train.learner": "Learner",
    "train.ppo_learner": "PPOLearner",
}
_CONSTANTS = {"environments.suite_atari": "DEFAULT_ATARI_GYM_WRAPPERS_WITH_STACKING"}
_WRAPPING_POLICIES = ("policies.epsilon_greedy_policy", "policies.greedy_policy")
_WITHOUT_PATH = ("agents.ppo.ppo_policy", "metrics.tf_metrics", *_WRAPPING_POLICIES)

_gin: Any = None  # The package, once the program has imported it.
_registered: set[str] = set()


def install_hooks() -> None:
    """Installs the import hooks that register the configurables when gin is imported."""
    import_hooks.register_post_import_hook("tfa_ppo.*", _register_module)
    import_hooks.register_post_import_hook("gin", _attach_to_gin)


def get_selector(path: str, name: str) -> str:
    """Returns the full gin selector of the entry `name` of `CONFIGURABLE[path]`."""
    if path in _WITHOUT_PATH:
        return f"tfa_ppo.{name}"
    is_method = "." in name
    return f"tfa_ppo.{path.rpartition('.')[2] if is_method else path}.{name}"


def _attach_to_gin(gin: Any) -> None:
    """Patches the selector lookup of `gin`, and registers the modules already imported."""
    global _gin
    if _gin is not None or not hasattr(gin, "configurable"):  # An unrelated module named gin.
        return
    _gin = gin
    # gin has no hook for an unknown selector, but every lookup goes through this method.
    registry = gin.config._REGISTRY
    registry.matching_selectors = functools.partial(_match_selectors, registry.matching_selectors)
    for path in CONFIGURABLE:
        if module := sys.modules.get(f"tfa_ppo.{path}"):
            _register_module(module, already_in_use=True)


def _match_selectors(find_registered: Callable[[str], list[str]], requested: str) -> list[str]:
    """Returns the selectors that match `requested`, importing the modules that define them.

    Args:
        find_registered: gin's original lookup.
        requested: A full or partial selector, which may start with `tf_agents`.
    """
    if matches := find_registered(requested):
        return matches
    if requested.startswith("tf_agents."):
        requested = requested.replace("tf_agents", "tfa_ppo", 1)
    for path in sorted(CONFIGURABLE.keys() - _registered):
        if any(
            f".{get_selector(path, name)}".endswith(f".{requested}")
            for name in CONFIGURABLE[path].split()
        ):
            importlib.import_module(f"tfa_ppo.{path}")
    return find_registered(requested)


def _register_module(module: ModuleType, already_in_use: bool = False) -> None:
    """Makes the `CONFIGURABLE` entries of `module` configurable, once.

    Args:
        module: Any module of this package.
        already_in_use: Whether other modules may already have imported its functions.
    """
    path = module.__name__.removeprefix("tfa_ppo.")
    if _gin is None or path not in CONFIGURABLE or path in _registered:
        return
    _registered.add(path)
    denylist = ["policy"] if path in _WRAPPING_POLICIES else None
    with _gin.unlock_config():
        for name in CONFIGURABLE[path].split():
            class_name, _, member = name.rpartition(".")
            owner = getattr(module, class_name) if class_name else module
            original = getattr(owner, member, None)
            if original is None:
                continue
            configurable = _gin.configurable(get_selector(path, name), denylist=denylist)(original)
            setattr(owner, member, configurable)
            if already_in_use and configurable is not original:  # A class is changed in place.
                _replace_imported(original, configurable)
    if path in _CONSTANTS:
        with contextlib.suppress(ValueError):  # TF-Agents has defined its own.
            _gin.constant(_CONSTANTS[path], getattr(module, _CONSTANTS[path]))


def _replace_imported(original: object, configurable: object) -> None:
    """Replaces `original` with `configurable` in each module that imported it before gin."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType:
            names = [name for name, value in list(vars(module).items()) if value is original]
            vars(module).update(dict.fromkeys(names, configurable))
