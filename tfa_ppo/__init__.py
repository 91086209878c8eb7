"""Replay buffers, drivers and PPO for TensorFlow, compatible with TF-Agents.

The names below, and the subpackages, load on first use.
"""

from typing import TYPE_CHECKING

from tfa_ppo import _lazy
from tfa_ppo._tf_agents_compat import gin_bindings as _gin_bindings
from tfa_ppo._tf_agents_compat import module_attributes as _reachable
from tfa_ppo._tf_agents_compat import out_of_scope as _out_of_scope
from tfa_ppo._tf_agents_compat import tf_agents_bridge as _tf_agents_bridge

if TYPE_CHECKING:
    from tfa_ppo._logs.log_reader import LogReader as LogReader
    from tfa_ppo.cli.flags import define_flags as define_flags
    from tfa_ppo.multi_agent.memory import MultiAgentMemory as MultiAgentMemory
    from tfa_ppo.replay_buffers.ppo_buffer import PPOBuffer as PPOBuffer
    from tfa_ppo.training.callbacks import Callback as Callback
    from tfa_ppo.training.commands.collect import collect as collect
    from tfa_ppo.training.commands.policy_sources import evaluate as evaluate
    from tfa_ppo.training.comparison import compare as compare
    from tfa_ppo.training.config import PPOConfig as PPOConfig
    from tfa_ppo.training.engine.loop import train as train
    from tfa_ppo.training.multi_agent_trainer import MultiAgentTrainer as MultiAgentTrainer
    from tfa_ppo.training.multi_run.seeds import train_seeds as train_seeds
    from tfa_ppo.training.reporting.plotting import plot as plot
    from tfa_ppo.training.restore import load_run as load_run
    from tfa_ppo.training.stepwise.agent import StepwiseAgent as StepwiseAgent
    from tfa_ppo.training.tuning.tuner import tune as tune

__version__ = "1.1.0"

_PUBLIC = {
    "Callback": "training.callbacks",
    "LogReader": "_logs.log_reader",
    "MultiAgentMemory": "multi_agent.memory",
    "MultiAgentTrainer": "training.multi_agent_trainer",
    "PPOBuffer": "replay_buffers.ppo_buffer",
    "PPOConfig": "training.config",
    "StepwiseAgent": "training.stepwise.agent",
    "collect": "training.commands.collect",
    "compare": "training.comparison",
    "define_flags": "cli.flags",
    "evaluate": "training.commands.policy_sources",
    "load_run": "training.restore",
    "plot": "training.reporting.plotting",
    "train_seeds": "training.multi_run.seeds",
    "tune": "training.tuning.tuner",
}
_out_of_scope.install_finder()
_reachable.install_hook()
_gin_bindings.install_hooks()
_tf_agents_bridge.install_numpy_patch()
__all__ = [*_PUBLIC, "train"]  # `train` is a package that can be called.
__getattr__ = _lazy.exports(__name__, _PUBLIC)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
