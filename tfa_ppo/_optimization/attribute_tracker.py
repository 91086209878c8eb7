"""Applies to a traced update what a program assigns between `train` calls.

A trace stores Python values as constants. The tracker compares the attributes that the trace
depends on before each call. A changed float becomes a variable, which costs one more trace however
often it changes. Any other change discards the traces.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator, MutableMapping

import numpy as np
import tensorflow as tf

from tfa_ppo._core import model_variables, private_api, tracing
from tfa_ppo._optimization.compilation import CompileMode

# By the `id` of each agent whose update is being traced.
ACTIVE_TRACKERS: dict[int, AttributeTracker] = {}

_MISSING = object()
_MAX_RECOMPILATIONS = 5
_TRAINABLE_FLAGS = ("trainable", "_trainable")


@dataclasses.dataclass(slots=True, eq=False)
class _Attribute:
    mapping: MutableMapping[str, object]
    name: str
    value: object  # The value that the traces compute with.
    variable: tf.Variable | None = None  # Holds `value`, and replaces it while tracing.
    requires_constant: bool = False  # Whether tracing failed with a variable.

    def get_current_value(self) -> object:
        return self.mapping.get(self.name, _MISSING)


class AttributeTracker:
    """Tracks the attributes that one agent's update reads.

    Attributes:
        is_in_outer_graph: Whether the update was traced into a caller's `tf.function`.
    """

    def __init__(self) -> None:
        self.is_in_outer_graph = False
        self._attributes: dict[tuple[int, str], _Attribute] = {}
        self._written_names: set[str] = set()  # Results that the update stores on the agent.
        self._retrace_count = 0

    def limit_compilation(self, request: CompileMode) -> CompileMode:
        """Turns "auto" into "off" after frequent retraces: XLA never frees a compiled program."""
        return "off" if request == "auto" and self._retrace_count > _MAX_RECOMPILATIONS else request

    def track(self, mapping: MutableMapping[str, object], names: Iterable[str]) -> None:
        """Tracks the entries `names` of `mapping`, which is typically `vars` of an object."""
        for name in names:
            if (key := (id(mapping), name)) not in self._attributes:
                self._attributes[key] = _Attribute(mapping, name, mapping.get(name, _MISSING))

    def track_networks(self, *networks: object) -> None:
        """Tracks `trainable` and the float attributes of each network and layer."""
        for attributes in map(vars, model_variables.get_modules(*networks)):
            self._track_floats(attributes)
            self.track(attributes, attributes.keys() & _TRAINABLE_FLAGS)

    def record_read(self, attributes: MutableMapping[str, object], name: str) -> None:
        """Tracks an attribute of the agent, whose `vars` are `attributes`.

        If it is a dict or a user's configuration object, its float entries are tracked too.
        """
        is_internal = name.startswith(("__", private_api.TRACKING_PREFIX))
        if is_internal or name in self._written_names:
            return
        self.track(attributes, [name])
        value = attributes.get(name)
        if isinstance(value, dict):  # `tf.Module` stores a proxy, which would track a variable.
            self._track_floats(getattr(value, "__wrapped__", value))
        elif not (callable(value) or tf.is_tensor(value) or tracing.is_library_code(type(value))):
            self._track_floats(getattr(value, "__dict__", {}))

    def record_write(self, name: str) -> None:
        """Excludes an attribute of the agent that the update assigns before it reads it."""
        self._written_names.add(name)

    def warn_if_ineffective(
        self, mapping: MutableMapping[str, object], name: str, value: object
    ) -> None:
        """Warns if assigning `value` changes a constant of a caller's `tf.function`."""
        attribute = self.is_in_outer_graph and self._attributes.get((id(mapping), name))
        if attribute and not _is_equal(attribute.value, value):
            warnings.warn(
                f"agent.train was traced into a tf.function, which keeps the previous value of "
                f"{name}, as in TF-Agents. Call agent.train without tf.function or "
                "common.function, or pass a tf.Variable to the constructor and assign that.",
                stacklevel=3,
            )

    @contextlib.contextmanager
    def tracing(self, agent: object) -> Iterator[None]:
        """Within the block, substitutes variables for floats and records reads of `agent`.

        It must enclose all code that builds or traces the update.
        """
        if id(agent) in ACTIVE_TRACKERS:
            yield
            return
        for attribute in self._attributes.values():
            if attribute.variable is not None and attribute.get_current_value() is attribute.value:
                attribute.mapping[attribute.name] = attribute.variable
        ACTIVE_TRACKERS[id(agent)] = self
        before = {
            attribute: attribute.get_current_value() for attribute in self._attributes.values()
        }
        try:
            yield
        finally:
            ACTIVE_TRACKERS.pop(id(agent), None)
            for attribute in self._attributes.values():
                value = attribute.get_current_value()
                if attribute.variable is not None and value is attribute.variable:
                    attribute.mapping[attribute.name] = attribute.value
                elif value is not before.get(attribute, attribute.value):
                    attribute.value = value  # The update's own assignment needs no new trace.

    def run_update[Result](
        self, update: Callable[[], Result], discard_traces: Callable[[], None]
    ) -> Result:
        """Returns `update()`, after `discard_traces()` if a tracked value is out of date.

        A changed float becomes a variable. If `update` then fails, it is retried with constants.
        """
        self.is_in_outer_graph |= not tf.executing_eagerly()
        changed = [
            attribute
            for attribute in self._attributes.values()
            if attribute.mapping.get(attribute.name, _MISSING) is not attribute.value
        ]
        stale = [attribute for attribute in changed if not _update_value(attribute)]
        if not stale:
            return update()
        self._count_retrace(stale)
        # The next trace tracks its own attributes, so a replaced optimizer can be freed.
        self._attributes = {
            key: attribute
            for key, attribute in self._attributes.items()
            if attribute.variable is not None or attribute.requires_constant
        }
        discard_traces()
        promoted = [attribute for attribute in stale if attribute.variable is not None]
        try:
            return update()
        except AttributeError, NotImplementedError, TypeError, ValueError:
            if not promoted:
                raise
        for attribute in promoted:  # Code such as `math.exp(self.coefficient)` needs the number.
            attribute.variable, attribute.requires_constant = None, True
        discard_traces()
        return update()

    def _track_floats(self, mapping: MutableMapping[str, object]) -> None:
        self.track(mapping, [name for name, value in mapping.items() if isinstance(value, float)])

    def _count_retrace(self, stale: list[_Attribute]) -> None:
        """Counts a retrace if a `stale` attribute has no variable; warns once above the limit."""
        if names := [str(attribute.name) for attribute in stale if attribute.variable is None]:
            self._retrace_count += 1
            if self._retrace_count == _MAX_RECOMPILATIONS + 1:
                warnings.warn(
                    f"Each assignment to {', '.join(names)} makes train trace the update again, "
                    "which is slow. Assign it less often, or use a tf.Variable.",
                    stacklevel=5,
                )


def _update_value(attribute: _Attribute) -> bool:
    """Adopts the attribute's current value. Returns whether the traces remain valid."""
    previous, attribute.value = attribute.value, attribute.get_current_value()
    if _is_equal(previous, attribute.value):
        return True
    with tf.init_scope(), private_api.suspend_strategy():
        tensor = None if attribute.requires_constant else _to_float_tensor(attribute.value)
        variable = attribute.variable
        if tensor is None:
            attribute.variable = None
        elif variable is not None and (variable.shape, variable.dtype) == (
            tensor.shape,
            tensor.dtype,
        ):
            variable.assign(tensor, read_value=False)
            return True
        else:
            attribute.variable = tf.Variable(tensor, trainable=False)
    return False


def _to_float_tensor(value: object) -> tf.Tensor | None:
    """Converts a float constant to a tensor; returns None for any other `value`.

    A scalar 0 also gives None, because it disables a feature at trace time.
    """
    if isinstance(value, float | np.floating):
        return tf.constant(value, tf.float32) if value else None
    is_eager_tensor = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
    if is_eager_tensor or (isinstance(value, np.ndarray) and value.dtype.kind == "f"):
        tensor = tf.convert_to_tensor(value)
        if tensor.dtype.is_floating and (tensor.shape.rank or tensor):
            return tensor
    return None


def _is_equal(first: object, second: object) -> bool:
    """Returns whether the arguments are the same object, or equal numbers or strings."""
    are_scalars = all(isinstance(x, int | float | str | np.number) for x in (first, second))
    return first is second or (are_scalars and first == second)
