"""Pools: batches of environments that are called together, and whose time steps are stacked.

`InlinePool` calls them sequentially, `ThreadPool` in one thread each, and
`process_pool.ProcessPool` in worker processes, each of which holds an `InlinePool`.
"""

import abc
import contextlib
import copy
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import tree

from tfa_ppo._core import nests, spec_checks
from tfa_ppo._core.nests import Layout, Nest, ValueNest
from tfa_ppo._core.process_settings import IsolatedSettings
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._env_runtime import env_state, watchdog
from tfa_ppo._env_runtime.adapters import env_adapter
from tfa_ppo._env_runtime.env_state import Env
from tfa_ppo._env_runtime.spec_validator import SpecValidator
from tfa_ppo._env_runtime.state.episode_restore import AdapterState, EnvCall
from tfa_ppo.errors import UserError
from tfa_ppo.trajectories.time_step import TimeStep

# An `EnvAdapter`, a `MultiAgentEnvAdapter` or a PyEnvironment. `Pool.step` and `Pool.gather`
# require its `step`, `time_step_spec` and `action_spec`; `Pool.run` requires no method.
type PooledEnv = Any
type Specs = tuple[TimeStep, SpecNest]  # The time step spec and the action spec.


class Pool(abc.ABC):
    """The interface of all pools. Errors name the environment that failed.

    Attributes:
        size: The number of environments.
        first_index: The index of the first environment in error messages.
        is_vector: Whether one vector adapter runs all environments, so that a call has one result.
        changes: The calls made through `change_envs`. Set it before `restore`, which repeats them.
        restart_reason: Set it before `restore` to restart the stored episodes instead of continuing
            them.
    """

    size: int
    first_index = 0
    is_vector = False
    changes: tuple[EnvCall, ...] = ()
    restart_reason: str | None = None
    _specs: Specs = (TimeStep((), (), (), ()), ())  # Empty in a multi-agent pool.

    def specs(self) -> Specs:
        """Returns the specs of one environment's time step and action."""
        return self._specs

    @abc.abstractmethod
    def run[Result](
        self, method: str, functions: Sequence[Callable[[PooledEnv], Result]], *, slow: bool = False
    ) -> list[Result]:
        """Returns `functions[i](env)` for each environment, called in the process that holds it.

        Args:
            method: The name of the operation in error messages.
            functions: One function per environment. It receives the adapter, if there is one.
            slow: Whether a function takes many steps, and calls `watchdog.report_progress` at each.
        """

    @abc.abstractmethod
    def gather(self, method: str) -> TimeStep:
        """Calls `method`, such as "reset", on every environment and stacks the time steps."""

    @abc.abstractmethod
    def step(self, actions: ValueNest) -> TimeStep:
        """Steps each environment with its row of the `[size, ...]` actions. Returns new arrays."""

    @abc.abstractmethod
    def close(self) -> None:
        """Closes every environment, within the timeout. It is idempotent."""

    def call(self, method: str, *args: object, **kwargs: object) -> list[Any]:
        """Calls `method` of every pooled environment with the same arguments."""
        return self._run_preserving_errors(
            method, [operator.methodcaller(method, *args, **kwargs)] * self.size
        )

    def call_each(self, method: str, arguments: Sequence[object]) -> list[Any]:
        """Calls `method` of pooled environment `i` with `arguments[i]`."""
        if len(arguments) != self.size:
            raise UserError(f"{method} got {len(arguments)} items for {self.size} environments")
        return self._run_preserving_errors(
            method, [operator.methodcaller(method, item) for item in arguments]
        )

    def call_one(self, index: int, function: Callable[[PooledEnv], object]) -> Any:
        """Returns `function(env)` for the pooled environment at `index`."""
        functions = [function if i == index else lambda _: None for i in range(self.size)]
        return self._run_preserving_errors(
            "a call", functions, (NotImplementedError, AttributeError)
        )[index]

    def map_envs[Result](
        self, function: Callable[[Env], Result], method: str = "a call"
    ) -> list[Result]:
        """Applies `function` to the user's environment in each adapter. Errors name `method`."""
        return self.run(method, [lambda adapter: function(adapter.env)] * self.size)

    def call_envs(self, method: str, /, *args: object, **kwargs: object) -> list[object]:
        """Calls `method` of each user's environment, on the outermost layer that has it."""
        return self.map_envs(
            lambda env: env_state.find_method(env, method)(*args, **kwargs), method
        )

    def change_envs(self, call: EnvCall) -> list[object]:
        """Like `call_envs`, but records `call` so that `restore` repeats it at the same step."""
        apply_change = operator.methodcaller("apply_change", len(self.changes), call)
        results = self.run(call[0], [apply_change] * self.size)
        self.changes += (copy.deepcopy(call),)
        return results

    def restore(self, states: Sequence[AdapterState]) -> str | None:
        """Restores adapter `i` from `states[i]`. Returns a warning if the episodes must restart."""
        pool_state: AdapterState = {"changes": self.changes, "restart_reason": self.restart_reason}
        calls = [operator.methodcaller("restore", state | pool_state) for state in states]
        for index, restore_error in enumerate(
            self.run("set_state", calls, slow=True), self.first_index
        ):
            if restore_error:
                prefix = "" if self.is_vector else f"environment {index}: "
                return f"Episodes restart, so the resume is not exact: {prefix}{restore_error}."
        return None

    @contextlib.contextmanager
    def close_on_error(self) -> Iterator[None]:
        """Closes the pool if the `with` body raises."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _run_preserving_errors(
        self,
        method: str,
        functions: Sequence[Callable[[PooledEnv], object]],
        expected_errors: tuple[type[Exception], ...] = (NotImplementedError,),
    ) -> list[object]:
        """Like `run`, but errors of `expected_errors` keep their type instead of being wrapped.

        Callers use the type to detect a missing method.
        """
        outcomes = self.run(
            method,
            [
                functools.partial(_call_catching_errors, function, expected_errors)
                for function in functions
            ],
        )
        for _, error in outcomes:
            if error:
                raise error
        return [result for result, _ in outcomes]


def _call_catching_errors(
    function: Callable[[PooledEnv], object],
    expected_errors: tuple[type[Exception], ...],
    env: PooledEnv,
) -> tuple[object, Exception | None]:
    """Returns `(function(env), None)`, or `(None, error)` for one of `expected_errors`."""
    try:
        return function(env), None
    except expected_errors as error:
        return None, next(
            error_type(str(error))
            for error_type in expected_errors
            if isinstance(error, error_type)
        )


class InlinePool(Pool):
    """A pool that calls its environments sequentially in the calling thread.

    Args:
        create_env: Creates the environment of an index. If it raises, the earlier ones are closed.
        indices: The indices of the environments, which error messages show.
        timeout: Seconds after which one call of one environment counts as hung.
        settings: The process settings under which the environments are called.
    """

    def __init__(
        self,
        create_env: Callable[[int], PooledEnv],
        indices: range,
        timeout: float | None,
        settings: IsolatedSettings | None = None,
    ) -> None:
        self._settings = settings or contextlib.nullcontext()
        self.size, self.first_index = len(indices), indices.start
        self.envs: list[PooledEnv] = []
        self._names = [f"environment {index}" for index in indices]
        self._timeout, self._watchdog = timeout, watchdog.Watchdog(timeout)
        self._closed = False
        with self.close_on_error():
            self.envs.extend(map(create_env, indices))

    def read_specs(self, *, for_training: bool = False) -> None:
        """Reads the environments' specs and prepares `gather` and `step`.

        Args:
            for_training: Whether the environments are `EnvAdapter`s. Those take Python integers as
                actions and validate all but their observations, whose bounds the pool checks.
        """
        specs = [(env.time_step_spec(), env.action_spec()) for env in self.envs]
        require_same_specs(specs, self._names)
        self._specs = time_step_spec, action_spec = specs[0]
        self._validators = [
            SpecValidator(spec, name, bounds=for_training)
            for name, spec in zip(TimeStep._fields, time_step_spec, strict=True)
        ]
        self._stack_steps: Callable[[Any], TimeStep] = self._stack_time_steps
        if for_training:
            stack = functools.partial(self._validators[-1].stack, owners=self._names)
            self._stack_steps = lambda steps: env_adapter.stack_steps(steps, stack)
        self._step_methods = [env.step for env in self.envs]
        self._action_layout = Layout(action_spec)
        self._split_actions: Callable[[Nest], Any] = self._split_nest
        if not tree.is_nested(action_spec):
            is_scalar_integer = (
                for_training and not action_spec.shape and action_spec.dtype.kind in "iu"
            )
            self._split_actions = np.asarray
            if is_scalar_integer:
                self._split_actions = np.ndarray.tolist  # Much faster than creating NumPy scalars.

    def run[Result](
        self, method: str, functions: Sequence[Callable[[PooledEnv], Result]], *, slow: bool = False
    ) -> list[Result]:
        with self._settings:
            return self._watchdog.run(method, self._names, functions, self.envs)

    def gather(self, method: str) -> TimeStep:
        functions = [operator.methodcaller(method)] * self.size
        return self._stack_steps(self._execute(method, functions, self.envs))

    def step(self, actions: ValueNest) -> TimeStep:
        try:
            env_actions = self._split_actions(actions)
            has_batch_size = len(env_actions) == self.size
        except nests.STRUCTURE_ERRORS:
            has_batch_size = False
        if not has_batch_size:
            env_actions = self._action_layout.split(
                validate_batched_actions(self._action_layout, actions, self.size)
            )
        return self._stack_steps(self._execute("step", self._step_methods, env_actions))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._watchdog.close()
            with self._settings:
                watchdog.close_envs(self.envs, self._timeout)

    def _execute[Result](
        self, method: str, functions: Sequence[Callable[[Any], Result]], arguments: Sequence[object]
    ) -> list[Result]:
        """Returns `functions[i](arguments[i])` for each environment, under the watchdog."""
        with self._settings:
            return self._watchdog.run(method, self._names, functions, arguments)

    def _split_nest(self, actions: ValueNest) -> list[ValueNest]:
        """Splits the nest of `[size, ...]` `actions` into one nest for each environment."""
        leaves = map(np.asarray, self._action_layout.flatten(actions))
        return [self._action_layout.pack(action) for action in zip(*leaves, strict=True)]

    def _stack_time_steps(self, time_steps: Sequence[TimeStep]) -> TimeStep:
        """Validates `time_steps` against the specs, and stacks them into one `TimeStep`."""
        try:
            columns = TimeStep(*zip(*time_steps, strict=True))
        except TypeError, ValueError:
            raise UserError("an environment's reset and step must return a TimeStep") from None
        fields = map(SpecValidator.stack, self._validators, columns, itertools.repeat(self._names))
        return type(self._specs[0])(*fields)


class ThreadPool(InlinePool):
    """A pool that resets and steps its environments concurrently in threads, with no timeout."""

    def __init__(self, create_env: Callable[[int], PooledEnv], indices: range) -> None:
        self._threads = ThreadPoolExecutor(len(indices))
        super().__init__(create_env, indices, None)

    def close(self) -> None:
        self._threads.shutdown()
        super().close()

    def _execute[Result](
        self, method: str, functions: Sequence[Callable[[Any], Result]], arguments: Sequence[object]
    ) -> list[Result]:
        """Runs each `functions[i](arguments[i])` in a thread, and returns the results in order."""
        futures = [self._threads.submit(*call) for call in zip(functions, arguments, strict=True)]
        return super()._execute(method, [Future.result] * self.size, futures)


def validate_batched_actions(layout: Layout, actions: ValueNest, size: int) -> ValueNest:
    """Returns `actions` as `[size, ...]` arrays in `layout`, or raises `UserError`."""
    leaves = [
        np.asarray(leaf) for leaf in spec_checks.flatten_like(layout.structure, actions, "action")
    ]
    if size == 1:  # A batch of one takes scalars, as it does in TF-Agents.
        leaves = [np.atleast_1d(leaf) for leaf in leaves]
    if any(leaf.shape[:1] != (size,) for leaf in leaves):
        raise UserError(f"actions need a leading dimension of {size}, the batch size")
    return layout.pack(leaves)


def require_same_specs(specs: Sequence[Specs], names: Sequence[str]) -> None:
    """Raises `UserError` unless all `specs` are equal. `names` identifies their environments."""
    for name, other in zip(names, specs, strict=True):
        if other != specs[0]:
            difference = " ".join(f"{other} versus {specs[0]}".split())
            raise UserError(f"{name} has other specs than {names[0]}: {difference}")
