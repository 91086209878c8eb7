"""Creates the optimizer and the agent that the settings `optimizer` and `agent` name."""

import functools
import inspect
import logging
from typing import Any

import keras

from tfa_ppo._core import importing, messages
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.agents.ppo.ppo_kl_penalty_agent import PPOKLPenaltyAgent
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _layers
from tfa_ppo.training.config import SETTINGS, PPOConfig
from tfa_ppo.typing import types

_LOG = logging.getLogger(__name__)
_NO_KL_PENALTY: dict[str, Any] = {"kl_cutoff_factor": 0.0, "initial_adaptive_kl_beta": 0.0}


def make_optimizer(
    config: PPOConfig, learning_rate: types.FloatOrReturningFloat
) -> types.Optimizer:
    """Creates the optimizer.

    Args:
        config: Its `optimizer` is a Keras name, or a class or function of the learning rate.
        learning_rate: A number, or a function that returns the current one.
    """
    factory = config.optimizer
    keywords: dict[str, object] = {}
    if isinstance(factory, str):
        name, args, keywords = importing.split_arguments(factory)
        if args:
            raise UserError(f"Give the arguments of --optimizer={factory} by name.")
        factory = importing.load_object(name) if ":" in name else _find_keras_optimizer(name)
    if not callable(factory):
        raise UserError(
            f"optimizer is a {type(factory).__name__}; pass a name, a class, or a function from "
            "the learning rate to a new optimizer."
        )
    if _is_adam(factory) and "epsilon" in inspect.signature(factory).parameters.keys() - keywords:
        keywords["epsilon"] = config.adam_epsilon
    elif config.adam_epsilon != SETTINGS["adam_epsilon"]["default"]:
        _LOG.warning("--adam_epsilon has no effect with this --optimizer.")
    with messages.wrap_user_errors("Cannot make the optimizer"):
        optimizer = factory(learning_rate, **keywords)
    if not hasattr(optimizer, "apply_gradients"):
        raise UserError(f"optimizer returned a {type(optimizer).__name__}, not an optimizer.")
    return optimizer


def make_agent(config: PPOConfig, *specs: Any, **arguments: Any) -> PPOAgent:
    """Creates a `PPOAgent`, or an instance of the subclass that `config.agent` names.

    Args:
        config: The settings. Keyword arguments that `config.agent` binds override `arguments`.
        *specs: The time step spec and the action spec.
        **arguments: `PPOAgent`'s keyword arguments.
    """
    if config.agent is None:
        return PPOAgent(*specs, **arguments | _NO_KL_PENALTY)
    reference = config.agent
    loaded = importing.load_with_arguments(reference) if isinstance(reference, str) else reference
    partial = loaded if isinstance(loaded, functools.partial) else None
    agent_class = partial.func if partial else loaded
    if not (isinstance(agent_class, type) and issubclass(agent_class, PPOAgent)):
        raise UserError(f"agent is {reference!r}; name a subclass of PPOClipAgent or PPOAgent.")
    if partial and partial.args:
        raise UserError(f"Give the arguments of the agent {agent_class.__name__} by name.")
    if issubclass(agent_class, PPOKLPenaltyAgent):
        del arguments["importance_ratio_clipping"]
    elif not issubclass(agent_class, PPOClipAgent):
        arguments |= _NO_KL_PENALTY
    arguments |= {"store_dist_params": True, "_defers_optimizer": True}  # Its loss may read them.
    error_context = f"Cannot make {agent_class.__name__}, which must pass on *args and **kwargs"
    with _layers.seed_initializers(config.seed), messages.wrap_user_errors(error_context):
        agent = agent_class(*specs, **arguments | (partial.keywords if partial else {}))
        agent._register_subclass_variables()
    return agent


def _is_adam(factory: object) -> bool:
    """Returns whether `factory` is a class with Adam's `beta_2`. Lamb needs its own epsilon."""
    if not isinstance(factory, type) or issubclass(factory, keras.optimizers.Lamb):
        return False
    constructors = [vars(base)["__init__"] for base in factory.__mro__ if "__init__" in vars(base)]
    return any(
        {"beta_2", "beta2"} & set(inspect.signature(constructor).parameters)
        for constructor in constructors
    )


def _find_keras_optimizer(name: str) -> type[keras.optimizers.Optimizer]:
    """Returns the Keras optimizer class called `name`, ignoring case, or raises a `UserError`."""
    classes_by_name = {
        key.lower(): member
        for key, member in vars(keras.optimizers).items()
        if isinstance(member, type) and "Optimizer" not in key
    }
    if name.lower() not in classes_by_name:
        raise UserError(
            f"Unknown optimizer {name!r}; choose from {', '.join(classes_by_name)}, or give "
            "file.py:name."
        )
    return classes_by_name[name.lower()]
