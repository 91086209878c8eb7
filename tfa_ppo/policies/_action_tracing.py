"""Runs a policy's eager `action` as one graph call, if that skips no user code."""

import collections
import gc
import sys
from collections.abc import Callable, Hashable
from types import FrameType

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import tracing
from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.private_api.calls import enable_fast_path, is_plain_eager
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

Action = Callable[[TimeStep, ValueNest], PolicyStep]

_INITIAL_EAGER_CALL_LIMIT = 16  # This many eager calls take about as long as tracing.
_MAX_SHAPE_COUNT = 64
# Packages whose code gives the same results in a graph as in eager mode.
_TRACEABLE_PACKAGES = {
    *("tfa_ppo", "tensorflow", "tensorflow_probability", "keras", "tf_keras", "numpy"),
    *("absl", "decorator", "google", "ml_dtypes", "optree", "six", "tree", "wrapt"),
    *(sys.stdlib_module_names - {"random"}),
}


class ActionTracer:
    """Traces one policy's `action` after enough eager calls with the same input shapes.

    One eager call is profiled to detect user code. That covers networks, layers, activations, mask
    splitters and schedules.
    """

    def __init__(self) -> None:
        self._snapshot: tracing.PolicySnapshot | None = None
        self._call_counts: collections.Counter[Hashable] = collections.Counter()
        self._eager_call_limit = _INITIAL_EAGER_CALL_LIMIT
        self._traced: Action | None = None
        self._must_stay_eager = False

    def __reduce__(self) -> tuple[object, ...]:
        return ActionTracer, ()  # A copy of the policy gets its own trace.

    def __call__(
        self, policy: object, eager_action: Action, time_step: TimeStep, state: ValueNest
    ) -> PolicyStep:
        """Returns the policy step, from the trace if there is one or else from `eager_action`.

        Args:
            policy: The policy that owns this object.
            eager_action: Its untraced action function.
            time_step: The first argument of `eager_action`.
            state: The policy state, its second argument.
        """
        if self._must_stay_eager or not is_plain_eager():
            return eager_action(time_step, state)
        self._invalidate_stale_trace(policy)
        leaves = tree.flatten((time_step, state))
        are_all_arrays = all(
            isinstance(leaf, tf.Tensor | np.ndarray | np.generic) for leaf in leaves
        )
        if not are_all_arrays or len(self._call_counts) > _MAX_SHAPE_COUNT:
            return eager_action(time_step, state)
        shapes = tuple(tuple(leaf.shape) for leaf in leaves)
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] <= self._eager_call_limit:
            return eager_action(time_step, state)
        if self._traced is None:
            step, packages = _profile_action(eager_action, time_step, state)
            self._must_stay_eager = not (
                packages <= _TRACEABLE_PACKAGES and tracing.is_library_policy(policy)
            )
            self._traced = enable_fast_path(
                tracing.make_tf_function(lambda *args: eager_action(*args))
            )
            return step
        return self._traced(time_step, state)

    def _invalidate_stale_trace(self, policy: object) -> None:
        """Discards the trace if an attribute of `policy`, such as epsilon, was reassigned."""
        if self._snapshot is None or self._snapshot.is_stale():
            if self._traced:  # Exponential backoff for a policy that changes often.
                self._eager_call_limit *= 4
            self._snapshot, self._traced = tracing.PolicySnapshot(policy), None
            self._call_counts.clear()


def _profile_action(
    action: Action, time_step: TimeStep, state: ValueNest
) -> tuple[PolicyStep, set[str]]:
    """Calls `action`, and returns its result and the packages whose Python code it ran."""
    modules: set[str] = set()

    def record_module(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            modules.add(frame.f_globals.get("__name__") or "?")

    previous_profiler, was_gc_enabled = sys.getprofile(), gc.isenabled()
    gc.disable()  # A collection runs unrelated callbacks and finalizers, which would be recorded.
    sys.setprofile(record_module)
    try:
        step = action(time_step, state)
    finally:
        sys.setprofile(previous_profiler)
        if was_gc_enabled:
            gc.enable()
    # A namedtuple's constructor has a synthetic module name.
    return step, {name.partition(".")[0] for name in modules if not name.startswith("namedtuple_")}
