"""Translates a TensorFlow function to a NumPy program, and verifies that they agree."""

import enum
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api, tracing
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.private_api import calls
from tfa_ppo._numpy_inference import program
from tfa_ppo._numpy_inference.op_translation import (
    MATMUL_OPS,
    Slot,
    Unsupported,
    fold_constant_op,
    translate_op,
)
from tfa_ppo._numpy_inference.program import KERNELS, NOISE_ROWS, Op, Program, Runner

_IDENTITY_OPS = {"Identity", "IdentityN", "StopGradient", "EnsureShape", "PreventGradient"}
_RESHAPE_OPS = {"Reshape", "BroadcastTo", "Squeeze", "Tile"}
_SHAPE_OPS: dict[str, program.Kernel] = {"Shape": np.shape, "Size": np.size, "Rank": np.ndim}
_RANDOM_OPS = {
    "StatelessMultinomial": "categorical",
    "StatelessRandomNormalV2": "normal",
    "StatelessRandomUniformV2": "uniform",
}
# These ops can produce a correct result from wrong inputs, so their inputs are compared too.
_ERROR_MASKING_OPS = {"ArgMax", "Maximum", "Minimum", "StatelessMultinomial"}
_ELEMENTWISE_OPS = {
    name for name, k in KERNELS.items() if isinstance(k, np.ufunc) and not k.signature
}
_MAX_SMALL_SIZE = 4096  # Up to this many elements, an op's fixed cost outweighs its arithmetic.
_TOLERANCE = 1e-3  # Far above float32's rounding, and far below the effect of a wrong op.


class _UpdateRate(enum.IntEnum):
    """How often a value changes. An op's result has the maximum rate of its inputs."""

    NEVER = 0
    ON_LOAD = 1
    # Random and independent of the inputs, so precomputed for `NOISE_ROWS` calls along axis 0.
    WITH_NOISE = 2
    ON_CALL = 3
    WITH_SEED = 4  # Never computed: the program draws from a NumPy generator instead.


class Translation:
    """The NumPy program that computes `function(seed, *tensors)`, a flat list of tensors.

    Args:
        function: Draws random numbers only from `seed`, an int32[2].
        examples: A valid array for each argument after the seed. They fix the shapes.

    Raises:
        Unsupported: If the graph has a side effect, or an op without a NumPy kernel.
    """

    def __init__(
        self, function: Callable[..., list[tf.Tensor]], examples: Sequence[np.ndarray]
    ) -> None:
        self._arguments = [np.array([1, 2], np.int32), *examples]
        self._function = tracing.make_tf_function(
            _expose_intermediates(function)
        ).get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in self._arguments))
        self._slots: list[Slot] = []
        self._update_rates: list[_UpdateRate] = []
        self._ops: list[Op] = []
        self._variables: dict[int, calls.VariableHandle] = {}  # By the slot of the value.
        self._random_slots: dict[str, Slot] = {}
        self._generator = self._add_slot(np.random.default_rng(0), _UpdateRate.ON_CALL)
        self._noise_row = self._add_slot(0, _UpdateRate.ON_CALL)
        inputs = [self._add_slot(example, _UpdateRate.ON_CALL) for example in examples]
        self._inputs = slice(len(self._slots) - len(inputs), len(self._slots))
        try:
            with np.errstate(all="ignore"):
                results = self._translate(self._function.graph, inputs)
        except Unsupported:
            raise
        except Exception as error:  # The graph is valid, so the caller can run that instead.
            raise Unsupported(f"an op that raised {error!r}") from error
        outputs, intermediates, _ = tf.nest.pack_sequence_as(
            self._function.structured_outputs, results
        )
        self._compared_slots = [*outputs, *intermediates]
        self.program = self._build_program(outputs, self._ops)
        self._weight_reader = self._create_weight_reader(self.program)

    def read_weights(self) -> list[np.ndarray]:
        """Returns the current values of the variables, for `Runner.load`."""
        return self._weight_reader()

    def read_weight_views(self) -> list[np.ndarray]:
        """Like `read_weights`, but returns the views of `calls.VariableReader.read_views`."""
        return self._weight_reader.read_views()

    def _create_weight_reader(self, numpy_program: Program) -> calls.VariableReader:
        """Returns a reader of the variables that fill the weight slots of `numpy_program`."""
        return calls.VariableReader([self._variables[slot] for slot in numpy_program.weights])

    def find_mismatch(self) -> str | None:
        """Runs the graph and the program on the examples, and describes a mismatch, if any.

        The two use different random generators, so the program receives the graph's samples.
        """
        try:
            with tf.device("CPU:0"):  # A GPU may multiply in a lower precision.
                tensors = [tf.constant(argument) for argument in self._arguments]
                outputs, intermediates, random_values = private_api.call_flat(
                    self._function, tensors
                )
        except tf.errors.OpError as error:
            return f"its graph raised {type(error).__name__} on a sample of its specs"
        fixed_values = {}
        for name, slot in self._random_slots.items():
            fixed_values[slot.slot_id] = np.broadcast_to(random_values[name], slot.example.shape)
        test_program = self._build_program(
            self._compared_slots, [op for op in self._ops if op.result not in fixed_values]
        )
        runner = Runner(
            test_program._replace(
                slots=[fixed_values.get(n, x) for n, x in enumerate(test_program.slots)]
            )
        )
        # Rounding grows with the products, and those can be huge for unusual examples.
        products = [
            self._slots[op.result].example for op in test_program.on_call if op.kernel in MATMUL_OPS
        ]
        largest = max((np.abs(x).max(where=np.isfinite(x), initial=0) for x in products), default=0)
        absolute_tolerance = _TOLERANCE * max(1, largest / 10)
        with np.errstate(all="ignore"):
            runner.load(self._create_weight_reader(test_program)(), None)
            numpy_outputs = runner(self._arguments[1:])
            for actual, expected in zip(numpy_outputs, [*outputs, *intermediates], strict=True):
                if not _are_close(np.asarray(actual), np.asarray(expected), absolute_tolerance):
                    return "the outputs of its NumPy program differ from those of its graph"
        return None

    def _translate(self, graph: tf.Graph, inputs: list[Slot]) -> list[Slot]:
        """Translates the ops that the outputs of `graph` need, and returns the output slots."""
        for op in graph.get_operations():
            if op.op_def.is_stateful and op.type not in ("ReadVariableOp", "Assert"):
                raise Unsupported(op.type)
        arguments = [self._add_slot(None, _UpdateRate.WITH_SEED), *inputs]
        slots_by_name = {
            tensor.name: slot for tensor, slot in zip(graph.inputs, arguments, strict=False)
        }
        for outer, inner in graph.captures:
            slots_by_name[inner.name] = self._add_slot(
                outer if outer.dtype == tf.resource else outer.numpy()
            )
        for op in tracing.get_ancestor_ops(graph):
            if any(tensor.name not in slots_by_name for tensor in op.inputs):
                raise Unsupported(f"an input of {op.type}")  # A gradient that a loss op gives.
            if op.outputs[0].name not in slots_by_name:
                results = self._add_op(op, [slots_by_name[tensor.name] for tensor in op.inputs])
                slots_by_name.update(
                    zip((tensor.name for tensor in op.outputs), results, strict=False)
                )
        outputs = [self._select_noise_row(slots_by_name[tensor.name]) for tensor in graph.outputs]
        if self._get_max_update_rate(outputs) == _UpdateRate.WITH_SEED:
            raise Unsupported("a random op")
        return outputs

    def _add_op(self, op: tf.Operation, inputs: list[Slot]) -> list[Slot]:
        """Translates one op, and returns the slots of its outputs."""
        update_rate = self._get_max_update_rate(inputs)
        if op.type in _IDENTITY_OPS:
            return inputs
        if op.type == "ReadVariableOp":
            handle = calls.VariableHandle(inputs[0].example, op.outputs[0].dtype)
            slot = self._add_slot(handle.read().numpy(), _UpdateRate.ON_LOAD)
            self._variables[slot.slot_id] = handle
            return [slot]
        if update_rate == _UpdateRate.WITH_SEED:
            if op.type not in _RANDOM_OPS:
                return [self._add_slot(None, update_rate) for _ in op.outputs]
            self._random_slots[op.name] = self._add_random_op(op, inputs)
            return [self._random_slots[op.name]]
        if update_rate > _UpdateRate.ON_LOAD and op.type in _ELEMENTWISE_OPS:
            translate_op(op, inputs)  # Raises for variants that NumPy does not support.
            return [self._add_elementwise(op.type, inputs)]
        inputs = [self._select_noise_row(slot) for slot in inputs]
        if op.type in _SHAPE_OPS:
            shape = _SHAPE_OPS[op.type](inputs[0].example)
            return [self._add_slot(np.array(shape, op.outputs[0].dtype.as_numpy_dtype))]
        if update_rate == _UpdateRate.NEVER:
            return [self._add_slot(value) for value in fold_constant_op(op, inputs)]
        results = [self._emit(*call) for call in translate_op(op, inputs)]
        if op.type in _RESHAPE_OPS and results[0].example.shape == inputs[0].example.shape:
            return inputs[:1]
        return results

    def _add_random_op(self, op: tf.Operation, inputs: list[Slot]) -> Slot:
        """Translates one of `_RANDOM_OPS` to a call of the NumPy generator."""
        kernel, dtype = _RANDOM_OPS[op.type], np.dtype(op.outputs[0].dtype.as_numpy_dtype)
        if self._get_max_update_rate(inputs[:1]) == _UpdateRate.WITH_SEED:
            raise Unsupported("a random op")
        if kernel == "categorical":
            logits = self._select_noise_row(inputs[0])
            rows, classes = logits.example.shape
            size = (rows, int(inputs[1].example), classes)
            return self._emit(kernel, self._generator, logits, size, dtype)
        if dtype not in (np.float32, np.float64):
            raise Unsupported(f"{op.type} in {dtype}")
        shape = tuple(inputs[0].example.tolist())
        if math.prod(shape) > _MAX_SMALL_SIZE:
            return self._emit(kernel, self._generator, shape, dtype)
        noise_shape = (NOISE_ROWS, *shape)
        return self._emit(
            kernel, self._generator, noise_shape, dtype, update_rate=_UpdateRate.WITH_NOISE
        )

    def _add_elementwise(self, kernel: str, inputs: list[Slot]) -> Slot:
        """Emits the elementwise op `kernel` on `inputs`, and returns the slot of its result.

        An op on only noise, weights and constants is precomputed with the noise if shapes allow.
        Otherwise, small weights and constants are broadcast to the result's shape at load time.
        """
        call_inputs = [self._select_noise_row(slot) for slot in inputs]
        shape = np.broadcast_shapes(*(np.shape(slot.example) for slot in call_inputs))
        if self._get_max_update_rate(inputs) == _UpdateRate.WITH_NOISE:
            noise = [
                slot
                for slot in inputs
                if self._get_max_update_rate([slot]) == _UpdateRate.WITH_NOISE
            ]
            if all(slot.example.shape[1:] == shape for slot in noise):
                return self._emit(kernel, *inputs)
        for index, slot in enumerate(call_inputs):
            # Broadcasting doubles the cost of a small op, so weights are expanded beforehand.
            is_fixed = self._get_max_update_rate([slot]) <= _UpdateRate.ON_LOAD
            if is_fixed and np.shape(slot.example) != shape and math.prod(shape) <= _MAX_SMALL_SIZE:
                call_inputs[index] = self._emit(
                    "expand", slot, shape, update_rate=_UpdateRate.ON_LOAD
                )
        return self._emit(kernel, *call_inputs)

    def _select_noise_row(self, slot: Slot) -> Slot:
        """Returns a slot with the current call's row if `slot` holds noise, or else `slot`."""
        if self._get_max_update_rate([slot]) != _UpdateRate.WITH_NOISE:
            return slot
        return self._emit("index", slot, self._noise_row)

    def _get_max_update_rate(self, slots: Sequence[Slot]) -> _UpdateRate:
        return max((self._update_rates[slot.slot_id] for slot in slots), default=_UpdateRate.NEVER)

    def _add_slot(self, example: Nest, update_rate: _UpdateRate = _UpdateRate.NEVER) -> Slot:
        """Appends and returns a slot with the value `example`; by default it is a constant."""
        self._slots.append(Slot(len(self._slots), example, update_rate == _UpdateRate.NEVER))
        self._update_rates.append(update_rate)
        return self._slots[-1]

    def _emit(
        self, kernel: str, *arguments: object, update_rate: _UpdateRate | None = None
    ) -> Slot:
        """Appends an op, and runs it on the examples. An argument is a slot or a constant."""
        slots = [
            argument if isinstance(argument, Slot) else self._add_slot(argument)
            for argument in arguments
        ]
        example = KERNELS[kernel](*(slot.example for slot in slots))
        result = self._add_slot(example, update_rate or self._get_max_update_rate(slots))
        self._ops.append(Op(kernel, tuple(slot.slot_id for slot in slots), result.slot_id))
        return result

    def _build_program(self, outputs: Sequence[Slot], ops: list[Op]) -> Program:
        """Returns a program with only those `ops` and constants that `outputs` depend on."""
        needed = {slot.slot_id for slot in outputs}
        for op in reversed(ops):
            if op.result in needed:
                needed.update(op.arguments)
        ops = [op for op in ops if op.result in needed]
        return Program(
            slots=[
                x.example if x.is_constant and x.slot_id in needed else None for x in self._slots
            ],
            weights=[slot for slot in self._variables if slot in needed],
            inputs=self._inputs,
            outputs=[slot.slot_id for slot in outputs],
            on_load=[op for op in ops if self._update_rates[op.result] == _UpdateRate.ON_LOAD],
            on_noise=[op for op in ops if self._update_rates[op.result] == _UpdateRate.WITH_NOISE],
            on_call=[op for op in ops if self._update_rates[op.result] == _UpdateRate.ON_CALL],
        )


def _expose_intermediates(function: Callable[..., list[tf.Tensor]]) -> Callable[..., tuple]:
    """Wraps `function` to also return the values that verification needs.

    The wrapper returns the outputs, the inputs of `_ERROR_MASKING_OPS`, and a dict from the name of
    each seeded random op to its samples.
    """

    def call_with_intermediates(seed: tf.Tensor, *inputs: tf.Tensor) -> tuple:
        outputs = function(seed, *inputs)
        needed, seeded, intermediates, random_values = (
            {x.op.name for x in outputs},
            {seed.op.name},
            [],
            {},
        )
        for op in reversed(seed.graph.get_operations()):
            if op.name in needed:
                needed.update(tensor.op.name for tensor in op.inputs)
        for op in (op for op in seed.graph.get_operations() if op.name in needed):
            if any(tensor.op.name in seeded for tensor in op.inputs):
                seeded.add(op.name)
            if op.type in _RANDOM_OPS and op.name in seeded:  # Other random ops are constant.
                random_values[op.name] = op.outputs[0]
            if op.type in _ERROR_MASKING_OPS and op.inputs[0].dtype.is_floating:
                intermediates.append(op.inputs[0])
        return outputs, intermediates, random_values

    return call_with_intermediates


def _are_close(actual: np.ndarray, expected: np.ndarray, absolute_tolerance: float) -> bool:
    """Returns whether shapes match and values are equal: floats within a tolerance, NaN to NaN."""
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(actual, expected)
    return np.allclose(actual, expected, _TOLERANCE, absolute_tolerance, equal_nan=True)
