"""What a policy returns at each step."""

from collections.abc import Mapping
from typing import NamedTuple

from tfa_ppo._core.nests import Nest, ValueNest

__all__ = ["CommonFields", "PolicyInfo", "PolicyStep", "get_log_probability", "set_log_probability"]

type ActionType = Nest


class PolicyStep(NamedTuple):
    """An action, the state to pass to the next call, and side information to store."""

    action: Nest = ()
    state: Nest = ()
    info: Nest = ()

    def replace(self, **kwargs: ValueNest) -> "PolicyStep":
        return self._replace(**kwargs)


class CommonFields:
    """Names of the fields of `PolicyStep.info` that several policies share."""

    LOG_PROBABILITY = "log_probability"


class PolicyInfo(NamedTuple):
    """The info of a policy that emits only the log-probability of its action."""

    log_probability: Nest


def set_log_probability(info: Nest, log_probability: ValueNest) -> Nest:
    """Returns `info` (empty, a dict or a namedtuple) with its log-probability set."""
    if info is None or (isinstance(info, tuple) and not info):
        return PolicyInfo(log_probability)
    if isinstance(info, Mapping):
        return {**info, CommonFields.LOG_PROBABILITY: log_probability}
    return info._replace(log_probability=log_probability)


def get_log_probability(info: Nest, default_log_probability: ValueNest = None) -> Nest:
    """Returns the log-probability that `info` holds, or the default."""
    if isinstance(info, Mapping):
        return info.get(CommonFields.LOG_PROBABILITY, default_log_probability)
    return getattr(info, CommonFields.LOG_PROBABILITY, default_log_probability)
