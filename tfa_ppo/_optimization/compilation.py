"""Chooses how much of an update XLA compiles, and runs the update that way.

All modes run the same step function and loop, and differ only in the compile boundary: "loop"
compiles the whole update, "gradient" compiles each step inside a graph loop, and "off" compiles
nothing.
"""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Literal, NamedTuple, cast

import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.per_call_values import PerCallValues
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._optimization.traced_functions import TraceCache, on_device
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec

CompileBoundary = Literal["loop", "gradient", "off"]
CompileMode = Literal["auto"] | CompileBoundary

_MODE_ALIASES: dict[object, str] = {None: "auto", True: "loop", False: "off"}
_MODES = ("auto", "loop", "gradient", "off")


def parse_compile_mode(jit_compile: str | bool | None) -> CompileMode:
    """Validates `jit_compile`, and maps None, True and False to "auto", "loop" and "off"."""
    name = _MODE_ALIASES.get(jit_compile, jit_compile)
    if name not in _MODES:
        raise UserError(f"jit_compile is {jit_compile!r}; pass one of {', '.join(_MODES)}.")
    return cast(CompileMode, name)


class Probe(NamedTuple):
    """The part of an update that calls user code. It is traced on zeros and never executed.

    Attributes:
        function: The function to trace.
        spec: The spec of its argument.
        outer_shape: The leading dimensions of the zeros.
    """

    function: Callable[[Nest], Nest]
    spec: SpecNest
    outer_shape: tuple[int, ...] = (2, 2)


class CompiledUpdate:
    """Runs `update(boundary, data)` as a graph, compiled up to the selected boundary.

    Args:
        update: Maps the compile boundary and a nest of tensors to the update's results.
        mode: The requested mode, from `parse_compile_mode`.
        probe: Traced to find out whether XLA can compile the update and whether it has summaries.
        distributed: Whether the update exchanges gradients, which XLA cannot do on a CPU.
        device: The device of the weights; None if a `tf.distribute` strategy mirrors them.
        is_one_step: Whether the update has no loop, so that "gradient" and "loop" are the same.
        has_variable_length: Whether the time axis varies between calls. Only XLA then needs one
            trace per length.
    """

    def __init__(
        self,
        update: Callable[[CompileBoundary, Nest], Nest],
        mode: CompileMode,
        probe: Probe,
        distributed: bool,
        device: str | None,
        *,
        is_one_step: bool = False,
        has_variable_length: bool = False,
    ) -> None:
        if mode == "loop" and distributed:
            raise UserError(
                "jit_compile=loop cannot compile the all-reduce of gradients; use auto or gradient."
            )
        self._update, self._mode, self._probe, self._device = update, mode, probe, device
        self._per_call_values = values = PerCallValues(device)
        if mode == "auto":  # Recompiling for each length would cost more than it saves.
            mode = "off" if has_variable_length else self._choose_boundary(distributed)
        self.boundary: CompileBoundary = "loop" if is_one_step and mode == "gradient" else mode
        compiles_loop = self.boundary == "loop"
        self.trace_cache = TraceCache(
            functools.partial(update, self.boundary),
            compiles_loop,
            device,
            has_variable_length and not compiles_loop,
            values,
        )
        self._summary_trace_cache = TraceCache(
            self._update_with_summaries, False, None, has_variable_length, values
        )

    def __call__(self, data: ValueNest, variant: Hashable = None) -> Nest:
        """Runs the update on `data`. `variant` is a cache key for Python state that it reads."""
        writer = private_api.get_summary_writer()
        if writer is None or not self._writes_summaries:
            return self.trace_cache(data, variant=variant)
        if self._mode not in ("auto", "off"):
            raise UserError(
                f"jit_compile={self._mode} cannot run the tf.summary calls in your loss or "
                "network; use auto or off."
            )
        # A trace is bound to its writer. The condition and the step are inputs, since they vary.
        step = tf.summary.experimental.get_step()
        step = None if step is None else tf.cast(step, tf.int64)
        should_record = tf.convert_to_tensor(tf.summary.should_record_summaries())
        return self._summary_trace_cache(data, should_record, step, variant=(variant, writer))

    def _update_with_summaries(
        self, data: ValueNest, should_record: tf.Tensor, step: tf.Tensor | None
    ) -> ValueNest:
        """Runs the uncompiled update with the caller's summary condition and summary step."""
        outer_step = tf.summary.experimental.get_step()
        tf.summary.experimental.set_step(step)
        try:
            with tf.summary.record_if(should_record):
                return self._update("off", data)
        finally:
            tf.summary.experimental.set_step(outer_step)

    @functools.cached_property
    def _writes_summaries(self) -> bool:
        """Whether the probe has summary ops. Without an active writer, `tf.summary` adds none."""
        with tf.init_scope(), tf.summary.record_if(True):
            traced = make_tf_function(self._run_probe).get_concrete_function(
                self._create_probe_input()
            )
        return _has_summaries(_get_op_types(traced.graph))

    def _choose_boundary(self, distributed: bool) -> CompileBoundary:
        """Resolves the mode "auto" by tracing the probe and lowering it to HLO."""
        if self._device is None:
            return "off"  # A step writes to every device's mirror, and XLA reaches only one.
        probe = make_tf_function(self._run_probe, jit_compile=True)
        with tf.init_scope(), on_device(self._device), tf.summary.record_if(True):
            example = self._create_probe_input()
            op_types = _get_op_types(probe.get_concrete_function(example).graph)
            if _has_summaries(op_types):
                return "off"
            try:
                probe.experimental_get_compiler_ir(example)(stage="hlo")
            except ValueError, TypeError, tf.errors.OpError:
                warnings.warn(
                    "XLA cannot compile this network or loss, so the update runs as a plain graph, "
                    "which is slower. Pass jit_compile='off' to choose that without this warning.",
                    stacklevel=2,
                )
                return "off"
        # On a CPU, XLA's convolutions are slower than TensorFlow's own, and far slower in a loop.
        if any("Conv" in op_type for op_type in op_types):
            return "gradient" if tf.config.get_visible_devices("GPU") else "off"
        return "gradient" if distributed else "loop"

    def _run_probe(self, example: ValueNest) -> ValueNest:
        """Attaches the per-call values to the current graph, and calls the probe on `example`."""
        self._per_call_values.attach_to_graph()
        return self._probe.function(example)

    def _create_probe_input(self) -> ValueNest:
        return tensor_spec.zero_spec_nest(self._probe.spec, self._probe.outer_shape)


def _get_op_types(graph: tf.Graph) -> set[str]:
    """Returns the op types in `graph`, including those in its loops and branches."""
    definition = graph.as_graph_def()
    bodies = [definition.node, *(function.node_def for function in definition.library.function)]
    return {node.op for body in bodies for node in body}


def _has_summaries(op_types: set[str]) -> bool:
    return any(op_type.endswith("Summary") for op_type in op_types)
