"""The NumPy program: a policy's graph as serializable data, and its interpreter.

A TensorFlow call has an overhead of hundreds of microseconds, and a NumPy op of about one.
`translation` generates the program from the policy's own graph, so any dense network gets that
speed without a second implementation. This module imports no TensorFlow.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

type SlotValue = Any  # An array, number, shape, slice, dtype, random generator or None.
Kernel = Callable[..., SlotValue]

# Two slots that the runner fills: the random generator, and this call's row index in the noise.
GENERATOR, NOISE_ROW = 0, 1
# Noise is drawn for this many calls at once.
NOISE_ROWS = 64


class Op(NamedTuple):
    """`slots[result] = KERNELS[kernel](*slots[arguments])`."""

    kernel: str
    arguments: tuple[int, ...]
    result: int


class Program(NamedTuple):
    """Ops on a list of numbered slots, for one batch size.

    Attributes:
        slots: The constants (arrays, numbers, shapes, slices and dtypes), and None elsewhere.
        weights: The slots that `Runner.load` fills.
        inputs: The slots that each call fills. They are consecutive.
        outputs: The slots that each call returns.
        on_load: Ops that depend on the weights alone.
        on_noise: Ops that prepare the noise of the next `NOISE_ROWS` calls.
        on_call: Ops that run on every call.
    """

    slots: list[SlotValue]
    weights: list[int]
    inputs: slice
    outputs: list[int]
    on_load: list[Op]
    on_noise: list[Op]
    on_call: list[Op]

    @property
    def has_convolution(self) -> bool:
        return any(op.kernel == "convolve" for op in self.on_call)


class Noise(NamedTuple):
    """The random state of a `Runner`."""

    generator: np.random.Generator | None
    slot_values: dict[int, object]  # By slot ID: the pregenerated noise and its next row index.


class Runner:
    """Runs a program. Call `load` first, and again whenever the weights have changed."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._slots = list(program.slots)
        self._on_load = _bind_ops(program.on_load)
        self._on_noise = _bind_ops(program.on_noise)
        self._on_call = _bind_ops(program.on_call)
        self._get_outputs = _create_getter(program.outputs)
        read_on_load = {slot for op in program.on_load for slot in op.arguments}
        self._load_input_slots = [slot for slot in program.weights if slot in read_on_load]
        self._cached_load_inputs: list[bytes] | None = None
        # A caller may modify an output in place, so such an output is recomputed at each load.
        self._outputs_load_result = any(op.result in program.outputs for op in program.on_load)

    def load(self, weights: Sequence[np.ndarray], generator: np.random.Generator | None) -> None:
        """Sets the weights, and recomputes the values derived from them if they changed.

        Args:
            weights: One array for each slot in `program.weights`.
            generator: The source of random numbers until the next `load`; None if there are none.
        """
        for slot, weight in zip(self._program.weights, weights, strict=True):
            self._slots[slot] = weight
        self._slots[GENERATOR], self._slots[NOISE_ROW] = generator, 0
        load_inputs = [self._slots[slot].tobytes() for slot in self._load_input_slots]
        if load_inputs != self._cached_load_inputs or self._outputs_load_result:
            self._cached_load_inputs = None  # In case the next line is interrupted.
            with np.errstate(all="ignore"):  # TensorFlow does not warn of log(0) either.
                _run_ops(self._on_load, self._slots)
            self._cached_load_inputs = load_inputs

    def get_weights(self) -> list[np.ndarray]:
        return [self._slots[slot] for slot in self._program.weights]

    def get_noise(self) -> Noise:
        """Returns the generator and the pregenerated noise, without copying them."""
        slots = self._slots
        noise_slots = [op.result for op in self._program.on_noise] if slots[NOISE_ROW] else []
        return Noise(slots[GENERATOR], {slot: slots[slot] for slot in (NOISE_ROW, *noise_slots)})

    def set_noise(self, noise: Noise) -> None:
        """Restores the random state `noise` that `get_noise` returned."""
        for slot, value in {GENERATOR: noise.generator, **noise.slot_values}.items():
            self._slots[slot] = value

    def __call__(self, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Returns the program's outputs for `inputs`; samples noise every `NOISE_ROWS` calls."""
        slots = self._slots
        slots[self._program.inputs] = inputs
        if not slots[NOISE_ROW]:
            _run_ops(self._on_noise, slots)
        _run_ops(self._on_call, slots)
        slots[NOISE_ROW] = (slots[NOISE_ROW] + 1) % NOISE_ROWS
        return self._get_outputs(slots)


def _bind_ops(ops: list[Op]) -> list[tuple[Kernel, Kernel, int]]:
    """Returns each op as `(kernel function, getter of its arguments, result slot)`."""
    return [(KERNELS[op.kernel], _create_getter(op.arguments), op.result) for op in ops]


def _create_getter(slot_ids: Sequence[int]) -> Kernel:
    """Returns an `itemgetter` that returns a sequence, even for zero or one `slot_ids`."""
    if len(slot_ids) > 1:
        return operator.itemgetter(*slot_ids)
    return operator.itemgetter(slice(slot_ids[0], slot_ids[0] + 1) if slot_ids else slice(0))


def _run_ops(ops: list[tuple[Kernel, Kernel, int]], slots: list[SlotValue]) -> None:
    """Runs the bound `ops` in order, and stores each result in `slots`."""
    for kernel, arguments, result in ops:
        slots[result] = kernel(*arguments(slots))


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - np.maximum.reduce(x, -1, keepdims=True)
    return x - np.log(np.add.reduce(np.exp(x), -1, keepdims=True))


def _sample_categorical(
    generator: np.random.Generator, logits: np.ndarray, shape: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """Samples `[rows, samples]` categories, as the largest logit after adding Gumbel noise."""
    return (logits[:, None] + generator.gumbel(size=shape)).argmax(-1).astype(dtype)


def _convolve(x: np.ndarray, kernel: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Convolves the NHWC images `x` with `kernel` as one matrix product.

    `patches[row, column]` lists the indices in a flattened image that this output reads. The index
    one past the end denotes padding.
    """
    flat = np.zeros((len(x), x[0].size + 1), x.dtype)
    flat[:, :-1] = x.reshape(len(x), -1)
    inputs = flat.take(patches, 1)
    outputs = np.dot(inputs.reshape(-1, patches.shape[-1]), kernel.reshape(-1, kernel.shape[-1]))
    return outputs.reshape(*inputs.shape[:-1], -1)


def _pad(x: np.ndarray, shape: tuple[int, ...], interior: tuple[slice, ...]) -> np.ndarray:
    """Returns zeros of `shape` with `x` at `interior`, many times as fast as `np.pad`."""
    padded = np.zeros(shape, x.dtype)
    padded[interior] = x
    return padded


def _sum_segments(x: np.ndarray, segment_ids: np.ndarray, segment_count: int) -> np.ndarray:
    """Sums the rows of `x` by `segment_ids`. As in TensorFlow, a negative ID drops its row."""
    width = math.prod(x.shape[1:])
    offsets = (np.maximum(segment_ids, -1).astype(np.intp) + 1) * width
    indices = offsets[:, None] + np.arange(width)
    sums = np.zeros((segment_count + 1) * width, x.dtype)
    np.add.at(sums, indices.ravel(), x.ravel())  # It is fast only in one dimension.
    return sums[width:].reshape(segment_count, *x.shape[1:])


# These take exactly the inputs of the TensorFlow op of the same name.
DIRECT_KERNELS: dict[str, Kernel] = {
    "Abs": np.abs,
    "Add": np.add,
    "AddN": lambda *terms: functools.reduce(np.add, terms),
    "AddV2": np.add,
    "BatchMatMulV2": np.matmul,
    "BiasAdd": np.add,
    "BroadcastTo": np.broadcast_to,
    "Elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    "Equal": np.equal,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Floor": np.floor,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Log": np.log,
    "Log1p": np.log1p,
    "LogSoftmax": _log_softmax,
    "LogicalAnd": np.logical_and,
    "LogicalNot": np.logical_not,
    "LogicalOr": np.logical_or,
    "MatMul": np.dot,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "NotEqual": np.not_equal,
    "OnesLike": np.ones_like,
    "Pow": np.power,
    "RealDiv": np.divide,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Rsqrt": lambda x: 1 / np.sqrt(x),
    "SelectV2": np.where,
    "Sigmoid": lambda x: 0.5 + 0.5 * np.tanh(0.5 * x),
    "Sign": np.sign,
    "Softmax": lambda x: np.exp(_log_softmax(x)),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "SparseSoftmaxCrossEntropyWithLogits": lambda x, y: -_log_softmax(x)[np.arange(len(y)), y],
    "Sqrt": np.sqrt,
    "Square": np.square,
    "SquaredDifference": lambda x, y: np.square(x - y),
    "Sub": np.subtract,
    "Tanh": np.tanh,
    "Tile": np.tile,
    "Transpose": np.transpose,
    "ZerosLike": np.zeros_like,
}
# These take (array, axes, dtype, out, keepdims).
REDUCTIONS: dict[str, Kernel] = {
    "All": np.logical_and.reduce,
    "Any": np.logical_or.reduce,
    "Max": np.maximum.reduce,
    "Mean": np.mean,
    "Min": np.minimum.reduce,
    "Sum": np.add.reduce,
}
KERNELS: dict[str, Kernel] = {
    **DIRECT_KERNELS,
    **REDUCTIONS,
    "argmax": lambda x, axis, dtype: x.argmax(axis).astype(dtype, copy=False),
    "cast": lambda x, dtype: x.astype(dtype),
    "categorical": _sample_categorical,
    "concatenate": lambda axis, *arrays: np.concatenate(arrays, axis),
    "convolve": _convolve,
    "expand": lambda x, shape: np.full(shape, x),
    "index": operator.getitem,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, x * slope),
    "normal": lambda generator, shape, dtype: generator.standard_normal(shape, dtype),
    "one_hot": lambda x, classes, on, off: np.where(x[..., None] == classes, on, off),
    "pad": _pad,
    "reshape": lambda x, shape: x.reshape(shape),
    "segment_sum": _sum_segments,
    "stack": lambda axis, *arrays: np.stack(arrays, axis),
    "take": lambda x, indices, axis: x.take(indices, axis),
    "uniform": lambda generator, shape, dtype: generator.random(shape, dtype),
}
