"""The parts of TF-Agents that this library omits, with the reason and alternative for each.

Importing one raises an error with that text, and `tfa-ppo migrate` reports the same error.
"""

import sys

_IMPORT_HINT = (
    "Import it from tf_agents, whose agents work with this package's buffers and drivers "
    "(pip install 'tfa-ppo[tf-agents]' && pip install --no-deps tf-agents==0.19.0, and set "
    "TF_USE_LEGACY_KERAS=1)."
)
_AGENTS_REASON = f"the agents here are PPO, DQN, SAC and REINFORCE. {_IMPORT_HINT}"

# Reason -> the omitted paths under `tf_agents`, each including its submodules and members.
_OMITTED_PATHS = {
    f"it has no bandits. {_IMPORT_HINT}": """
        bandits specs.bandit_spec_utils drivers.dynamic_episode_driver.is_bandit_env
        drivers.dynamic_step_driver.is_bandit_env policies.utils.PerArmPolicyInfo
        policies.utils.bandit_policy_uniform_mask policies.utils.check_no_mask_with_arm_features
        policies.utils.create_bandit_policy_type_tensor_spec policies.utils.get_model_index
        policies.utils.create_chosen_arm_features_info_spec policies.utils.populate_policy_info
        policies.utils.set_bandit_policy_type
    """,
    _AGENTS_REASON: """
        agents.behavioral_cloning agents.BehavioralCloningAgent agents.categorical_dqn
        agents.CategoricalDqnAgent agents.cql agents.CqlSacAgent agents.ddpg.ddpg_agent
        agents.DdpgAgent agents.qtopt agents.random agents.td3 agents.Td3Agent
        agents.ddpg.actor_network agents.ddpg.actor_rnn_network networks.categorical_q_network
        policies.categorical_q_policy policies.qtopt_cem_policy policies.samplers
    """,
    "it has no XLA helpers. Use tf.function(jit_compile=True).": "utils.xla",
    "workers get gin's bindings by themselves. Set any other state up in "
    "the environment's constructor.": """
        system.default.multiprocessing_core.StateSaver system.system_multiprocessing.StateSaver
        system.system_multiprocessing.GinStateSaver
        system.system_multiprocessing.OpenAIGymStateSaver
    """,
    "a buffer's storage is private here. Use the buffer's own methods.": """
        replay_buffers.episodic_table
        replay_buffers.py_hashed_replay_buffer.FrameBuffer
    """,
    "its workers are private. Use ParallelPyEnvironment with one constructor.": """
        environments.parallel_py_environment.ProcessPyEnvironment
    """,
    "it runs no TF1 sessions. Use py_tf_eager_policy.PyTFEagerPolicy, and run eagerly.": """
        policies.py_tf_policy utils.session_utils
    """,
    "it runs no TF1 sessions. Drop this, and run eagerly or in tf.function.": """
        metrics.py_metric.run_summaries specs.tensor_spec.to_nest_placeholder
        specs.tensor_spec.to_placeholder specs.tensor_spec.to_placeholder_with_default
        utils.common.MISSING_RESOURCE_VARIABLES_ERROR
        utils.common.initialize_uninitialized_variables
    """,
    "it runs no TF1 optimization steps. Use tf.GradientTape and optimizer.apply_gradients.": """
        utils.eager_utils.create_train_op utils.eager_utils.create_train_step
    """,
    "it has no network replay server. Use `tfa-ppo train --workers` (docs/distributed.md).": """
        experimental replay_buffers.rlds_to_reverb
    """,
    "its Reverb has no patterns. Use Client.trajectory_writer, or an observer of reverb_utils.": """
        reverb.PatternDataset reverb.pattern_dataset reverb.structured reverb.structured_writer
    """,
    "it loads environments through Gymnasium. Register yours there, and use suite_gym.load.": """
        environments.dm_control_wrapper environments.py_to_dm_wrapper environments.suite_bsuite
        environments.suite_dm_control
    """,
    "it ships none of TF-Agents' examples or benchmarks. Copy the file into your project, and "
    "run `tfa-ppo migrate` on it.": """
        examples benchmark environments.examples.tic_tac_toe_environment agents.ddpg.examples
        agents.dqn.examples agents.ppo.examples agents.reinforce.examples agents.sac.examples
    """,
    "it ships none of TF-Agents' test helpers. Use tf.test.TestCase, or copy the helper.": """
        agents.test_util drivers.test_utils environments.test_envs networks.test_utils
        train.ppo_learner_test_utils train.utils.test_utils trajectories.test_utils
        utils.test_utils
    """,
}
_REASONS = {path: reason for reason, paths in _OMITTED_PATHS.items() for path in paths.split()}

# A path of TF-Agents' early releases -> its path in 0.19, and so here.
_MOVED = {
    "environments.time_step": "trajectories.time_step",
    "environments.trajectory": "trajectories.trajectory",
    "experimental.train": "train",
    "metrics.metric_utils": "eval.metric_utils",
    "policies.policy_step": "trajectories.policy_step",
}


def resolve_moved_path(name: str) -> str:
    """Returns the current path of `name`, a path under `tfa_ppo` that TF-Agents may have moved."""
    for old_path, new_path in _MOVED.items():
        if f"{name}.".startswith(f"tfa_ppo.{old_path}."):
            return name.replace(old_path, new_path, 1)
    return name


def get_absence_reason(name: str) -> str | None:
    """Returns why `name`, a nonexistent path under `tfa_ppo`, is absent, or None if unknown."""
    path = name.removeprefix("tfa_ppo.")
    if (new_path := resolve_moved_path(name)) != name:
        return f"TF-Agents moved {path} before release 0.19. Import {new_path} instead."
    if any(component.endswith("_test") for component in path.split(".")):
        return f"TF-Agents' {path} is out of scope for tfa_ppo: it ships none of its tests."
    for omitted_path, reason in _REASONS.items():
        if f"{path}.".startswith(f"{omitted_path}."):
            owner = "" if omitted_path.startswith("reverb.") else "TF-Agents' "
            return f"{owner}{omitted_path} is out of scope for tfa_ppo: {reason}"
    return None


def requires_tf_agents(name: str) -> bool:
    """Returns whether `name`, a path under `tf_agents`, is to be imported from there."""
    root, _, path = name.partition(".")
    return root == "tf_agents" and (get_absence_reason(f"tfa_ppo.{path}") or "").endswith(
        _IMPORT_HINT
    )


class _OmittedModuleFinder:
    """The last finder on `sys.meta_path`, so it is called only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Raises `ModuleNotFoundError` with the reason if the module `name` is out of scope."""
        if name.startswith("tfa_ppo.") and (reason := get_absence_reason(name)):
            # Given a `name`, `from package import module` would replace this message with its own.
            raise ModuleNotFoundError(reason)


def install_finder() -> None:
    """Makes the import of an omitted module raise an error that gives the reason."""
    sys.meta_path.append(_OmittedModuleFinder())
