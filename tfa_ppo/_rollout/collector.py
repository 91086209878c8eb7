"""Selects the fastest collection loop that a TensorFlow driver's observers allow."""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from tfa_ppo._core.nests import ValueNest
from tfa_ppo._core.tracing import (
    PolicySnapshot,
    is_library_code,
    is_library_policy,
    make_tf_function,
)
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._numpy_inference.protocols import (
    ActionFunction,
    Environment,
    Listener,
    Observer,
    TensorPolicy,
    TransitionObserver,
)
from tfa_ppo._rollout import graph_loop, tensor_conversion, worker_rollouts
from tfa_ppo._rollout.host_loop import HostLoop
from tfa_ppo._rollout.observer_dispatch import Observers
from tfa_ppo._rollout.stop_conditions import Limits
from tfa_ppo._tf_agents_compat import tf_agents_bridge
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import from_transition


class _Driver(Protocol):
    @property
    def env(self) -> Environment: ...
    @property
    def policy(self) -> TensorPolicy: ...
    @property
    def observers(self) -> Sequence[Observer]: ...
    @property
    def transition_observers(self) -> Sequence[TransitionObserver]: ...


class Collector:
    """Runs `driver.policy` in `driver.env`, a TensorFlow environment.

    A `TFPyEnvironment` is stepped on the host, where an action costs no TensorFlow call. Inside a
    `tf.function` the whole host loop is one op, which reads the current weights each time it runs.
    For a run of a few steps, or a policy without a NumPy program, the policy runs in the graph.

    Args:
        driver: Provides the environment, the policy and the observers.
        compile_graph: If False, an eager run traces nothing.
        trace_user_code: If False, an eager run traces only this package's policies and
            environments. Others may keep state in Python, which a trace would freeze.
    """

    def __init__(
        self, driver: _Driver, compile_graph: bool = True, trace_user_code: bool = True
    ) -> None:
        env = driver.env
        if not tensor_conversion.is_tensor_spec(env.time_step_spec()):
            raise UserError(
                f"{type(driver).__name__} needs a TFEnvironment, not a {type(env).__name__}; "
                "wrap it in TFPyEnvironment, or use PyDriver."
            )
        self._driver = driver
        self._wraps_python_env = hasattr(
            env, "pyenv"
        )  # TF-Agents' convention, which wrappers forward.
        self._compile_graph, self._trace_user_code = compile_graph, trace_user_code
        self._traces_env = trace_user_code or is_library_code(type(env)) or self._wraps_python_env
        self._reset_traces()
        self._host_policy = HostPolicy(driver.policy)
        self._host_loop = None
        python_env = tensor_conversion.unwrap_python_environment(env)
        if python_env is not None and compile_graph and not tf_agents_bridge.is_bandit(env):
            self._host_loop = HostLoop(python_env)
        self._collect_in_workers = functools.partial(
            worker_rollouts.collect_in_workers, python_env, self._host_policy
        )

    def _reset_traces(self) -> None:
        """Discards the traced loop and action, and decides again whether the policy is traced."""
        policy = self._driver.policy
        self._snapshot = PolicySnapshot(policy)
        is_traceable = self._trace_user_code or is_library_policy(policy)
        self._traces_policy = self._compile_graph and is_traceable
        self._compiled_loop = make_tf_function(self._run_graph_loop)
        self._eager_act = make_tf_function(self._act) if self._traces_policy else self._act

    @tf.autograph.experimental.do_not_convert
    def run(
        self, time_step: TimeStep | None, state: ValueNest, limits: Limits
    ) -> tuple[TimeStep, ValueNest]:
        """Collects until one of `limits` is reached, and calls the driver's observers.

        Args:
            time_step: The first time step, or None for the environment's current one.
            state: The first policy state. If None or empty, the policy's initial state is used.
            limits: When to stop.

        Returns:
            The last time step and policy state, as tensors.
        """
        driver = self._driver
        start = driver.env.current_time_step() if time_step is None else time_step
        assert start is not None, "A TensorFlow environment resets on first use."
        if state is None or not tf.nest.flatten(state):
            state = driver.policy.get_initial_state(driver.env.batch_size)
        block_observers, row_observers = Observers.partition(
            driver.observers, driver.transition_observers
        )
        # Row and transition observers may run any Python code, so they are called at each step.
        has_step_observers = bool(row_observers or driver.transition_observers)
        if not tf.executing_eagerly():
            if not has_step_observers and self._can_run_as_host_op(limits):
                return self._run_as_host_op(start, state, limits, block_observers)
            return self._run_graph_loop(start, state, limits)
        if self._snapshot.is_stale():
            self._reset_traces()
        if self._host_loop is not None:
            action_fn = (
                self._host_policy.action
                if self._traces_policy
                else tensor_conversion.wrap_for_arrays(self._act)
            )
            listeners: list[Listener] = []
            if has_step_observers:
                notify = functools.partial(self._notify_observers, row_observers)
                listeners.append(tensor_conversion.wrap_listener(notify))
            return tensor_conversion.as_tensors(
                self._run_host_loop(action_fn, start, state, limits, block_observers, listeners)
            )
        if self._traces_policy and self._traces_env and not has_step_observers:
            return self._compiled_loop(start, state, limits)
        notify = functools.partial(self._notify_observers, driver.observers)
        return graph_loop.run(driver.env, self._eager_act, start, state, limits, (), notify)

    def _run_graph_loop(
        self, time_step: TimeStep, state: ValueNest, limits: Limits
    ) -> tuple[TimeStep, ValueNest]:
        """Collects in a `tf.while_loop`, and returns the last time step and policy state."""
        driver = self._driver
        observers = Observers(rows=driver.observers)
        if limits.has_fixed_length:
            observers = Observers.partition(driver.observers, driver.transition_observers)
        block_observers, row_observers = map(graph_loop.wrap_host_observers, observers)
        notify = functools.partial(self._notify_observers, row_observers)
        action_fn = self._act if self._host_loop is None else self._act_with_spec_dtypes
        return graph_loop.run(
            driver.env, action_fn, time_step, state, limits, block_observers, notify
        )

    def _act(self, time_step: TimeStep, state: ValueNest) -> PolicyStep:
        """Calls `policy.action`, after validating the input if the environment is in Python."""
        policy = self._driver.policy
        assertions = (
            graph_loop.create_input_assertions(policy, time_step) if self._wraps_python_env else []
        )
        with tf.control_dependencies(assertions):
            step = policy.action(time_step, state)
            return step._replace(action=tf.nest.map_structure(tf.identity, step.action))

    def _act_with_spec_dtypes(self, time_step: TimeStep, state: ValueNest) -> PolicyStep:
        """Calls `_act` and casts the result to the policy's specs, as the host op does."""
        policy = self._driver.policy
        specs = PolicyStep(policy.action_spec, policy.policy_state_spec, policy.info_spec)
        step = self._act(time_step, state)
        pairs = zip(tf.nest.flatten(step), tf.nest.flatten(specs), strict=True)
        return tf.nest.pack_sequence_as(step, [tf.cast(leaf, spec.dtype) for leaf, spec in pairs])

    def _run_host_loop(
        self,
        action_fn: ActionFunction,
        time_step: TimeStep,
        state: ValueNest,
        limits: Limits,
        block_observers: Sequence[Observer],
        listeners: Sequence[Listener] = (),
    ) -> tuple[TimeStep, ValueNest]:
        """Collects on NumPy arrays, and returns the last time step and policy state."""
        assert self._host_loop is not None
        self._host_policy.refresh()
        time_step, state = tensor_conversion.as_arrays((time_step, state))
        limits = Limits._make(n if n is None else np.asarray(n).item() for n in limits)
        collect_in_workers = (
            self._collect_in_workers if action_fn == self._host_policy.action else None
        )
        sync_weights = self._host_policy.sync_weights
        return self._host_loop.collect(
            action_fn,
            time_step,
            state,
            limits,
            Observers(block_observers),
            listeners,
            collect_in_workers,
            sync_weights,
        )

    def _can_run_as_host_op(self, limits: Limits) -> bool:
        """Returns whether the host loop can, and should, run as one op in a graph.

        The op blocks one TensorFlow thread, which may be the only one. The policy must therefore
        run in NumPy: a graph called from the op would deadlock.
        """
        batch_size = self._driver.env.batch_size or 1
        if self._host_loop is None or limits.is_short(batch_size):
            return False
        with tf.init_scope():
            return self._host_policy.uses_numpy(batch_size)

    def _run_as_host_op(
        self,
        time_step: TimeStep,
        state: ValueNest,
        limits: Limits,
        block_observers: Sequence[Observer],
    ) -> tuple[TimeStep, ValueNest]:
        """Runs the host loop as one op, then passes its rows to the observers in the graph."""
        env, policy = self._driver.env, self._driver.policy
        inputs = (time_step, state, {k: n for k, n in limits._asdict().items() if n is not None})
        step_spec = PolicyStep(policy.action_spec, policy.policy_state_spec, policy.info_spec)
        row_spec = from_transition(env.time_step_spec(), step_spec, env.time_step_spec())
        specs = (
            tensor_spec.add_outer_dims_nest(env.time_step_spec(), [env.batch_size]),
            tensor_spec.add_outer_dims_nest(policy.policy_state_spec, [env.batch_size]),
            tensor_spec.add_outer_dims_nest(row_spec, [env.batch_size, None])
            if block_observers
            else (),
        )
        flat_specs = tf.nest.flatten(specs)

        def collect(*leaves: tf.Tensor) -> list[np.ndarray]:
            start, start_state, limit_values = tf.nest.pack_sequence_as(inputs, leaves)
            blocks: list[ValueNest] = []
            recorders: list[Observer] = [blocks.append] if block_observers else []
            action_fn = self._host_policy.action
            outputs = tf.nest.flatten(
                self._run_host_loop(
                    action_fn, start, start_state, Limits(**limit_values), recorders
                )
            )
            outputs += [
                np.concatenate(x, 1) for x in zip(*map(tf.nest.flatten, blocks), strict=True)
            ]
            # A run of zero steps produces no block, so its rows are empty arrays.
            outputs += [np.zeros([n or 0 for n in s.shape]) for s in flat_specs[len(outputs) :]]
            pairs = zip(outputs, flat_specs, strict=True)
            return [np.asarray(leaf, spec.dtype.as_numpy_dtype) for leaf, spec in pairs]

        # The graph cannot see that the op reads the weights. A read on each side of it orders it
        # after earlier writes and before later ones.
        weights = policy.variables()
        with tf.control_dependencies([tf.identity(v) for v in weights]):
            leaves = tf.py_function(collect, tf.nest.flatten(inputs), [s.dtype for s in flat_specs])
        with tf.control_dependencies(leaves[:1]):
            reads = [tf.identity(v) for v in weights]
        with tf.control_dependencies(reads):
            leaves = [tf.ensure_shape(x, s.shape) for x, s in zip(leaves, flat_specs, strict=True)]
        time_step, state, block = tf.nest.pack_sequence_as(specs, leaves)
        for observer in graph_loop.wrap_host_observers(block_observers):
            observer(block)
        return time_step, state

    def _notify_observers(
        self,
        row_observers: Sequence[Observer],
        time_step: TimeStep,
        action: PolicyStep,
        next_time_step: TimeStep,
    ) -> None:
        """Passes one step to `row_observers` and to the driver's transition observers."""
        Observers(rows=row_observers).notify_row_observers(time_step, action, next_time_step)
        for observer in self._driver.transition_observers:
            observer((time_step, action, next_time_step))
