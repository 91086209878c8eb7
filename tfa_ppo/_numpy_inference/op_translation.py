"""Maps each TensorFlow op to kernels of the NumPy program."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core.private_api import calls
from tfa_ppo._numpy_inference.program import DIRECT_KERNELS, REDUCTIONS

# The matrix products, with the attributes that transpose their inputs.
MATMUL_OPS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}
# Per batch. Up to this size, NumPy takes less time than one TensorFlow call.
_MAX_CONVOLUTION_MULTIPLICATIONS = 5_000_000


class Unsupported(Exception):
    """The graph has an op that cannot be translated to NumPy. The message names it."""


class Slot(NamedTuple):
    """A value in the program under construction, with its value for the example inputs."""

    slot_id: int
    example: np.ndarray
    is_constant: bool


def translate_op(op: tf.Operation, inputs: Sequence[Slot]) -> list[tuple]:
    """Returns `(kernel_name, *arguments)` for each output of `op` that inference can need.

    An argument is one of `inputs` or a constant. Shapes are the same in every call.

    Args:
        op: The op to translate.
        inputs: The slot of each input of `op`.

    Raises:
        Unsupported: If no kernel computes `op` with these attributes.
    """
    op_type, get_attr, first = op.type, op.get_attr, inputs[0]
    dtype = np.dtype(op.outputs[0].dtype.as_numpy_dtype)

    def get_constant(input_index: int) -> np.ndarray:
        if not inputs[input_index].is_constant:
            raise Unsupported(f"{op_type} with a computed argument")
        return np.asarray(inputs[input_index].example)

    accumulates = op_type in MATMUL_OPS or op_type in ("Sum", "Mean", "Conv2D")
    if accumulates and op.outputs[0].dtype in (tf.float16, tf.bfloat16):
        raise Unsupported(f"{op_type} in half precision")  # NumPy would round it differently.
    if any(get_attr(flag) for flag in MATMUL_OPS.get(op_type, ())):
        raise Unsupported(f"a transposed {op_type}")
    if op_type == "BiasAdd" and get_attr("data_format") != b"NHWC":
        raise Unsupported("BiasAdd over another axis than the last")
    if op_type in DIRECT_KERNELS:
        return [(op_type, *inputs)]
    if op_type in REDUCTIONS:
        axes = tuple(get_constant(1).reshape(-1).tolist())
        return [(op_type, first, axes, dtype, None, get_attr("keep_dims"))]
    match op_type:
        case "ArgMax":
            return [("argmax", first, get_constant(1).item(), dtype)]
        case "Cast":
            return [("cast", first, dtype)]
        case "ConcatV2":
            return [("concatenate", get_constant(-1).item(), *inputs[:-1])]
        case "Conv2D":
            return [("convolve", first, inputs[1], _compute_patch_indices(op, first, inputs[1]))]
        case "ExpandDims":
            return [("reshape", first, np.expand_dims(first.example, get_constant(1).item()).shape)]
        case "GatherV2" if not get_attr("batch_dims"):
            return [("take", first, inputs[1], get_constant(2).item())]
        case "LeakyRelu":
            return [("leaky_relu", first, get_attr("alpha"))]
        case "OneHot" if get_attr("axis") == -1:
            return [
                (
                    "one_hot",
                    first,
                    np.arange(get_constant(1).item()),
                    get_constant(2),
                    get_constant(3),
                )
            ]
        case "Pack":
            return [("stack", get_attr("axis"), *inputs)]
        case "Pad":
            before, after = get_constant(1).T
            shape = np.add(first.example.shape, before + after).tolist()
            interior = tuple(map(slice, before.tolist(), (shape - after).tolist()))
            return [("pad", first, tuple(shape), interior)]
        case "Reshape":
            return [("reshape", first, tuple(get_constant(1).tolist()))]
        case "Split":
            axis, count = get_constant(0).item(), len(op.outputs)
            return _translate_split(
                inputs[1], axis, np.full(count, inputs[1].example.shape[axis] // count)
            )
        case "SplitV":
            return _translate_split(first, get_constant(2).item(), get_constant(1))
        case "Squeeze":
            squeezed = np.squeeze(first.example, tuple(get_attr("squeeze_dims")) or None)
            return [("reshape", first, squeezed.shape)]
        case "StridedSlice":
            return [
                (
                    "index",
                    first,
                    _decode_strided_slice(op, get_constant(1), get_constant(2), get_constant(3)),
                )
            ]
        case "UnsortedSegmentSum" if inputs[1].example.ndim == 1 and dtype.kind == "f":
            return [("segment_sum", first, inputs[1], get_constant(2).item())]
        case "Unpack":
            return _translate_indexing(first, get_attr("axis"), range(len(op.outputs)))
    raise Unsupported(op_type)


def fold_constant_op(op: tf.Operation, inputs: Sequence[Slot]) -> list[np.ndarray]:
    """Evaluates `op` in TensorFlow on constant `inputs`, and returns its outputs."""
    if op.type == "Const":
        return [np.asarray(tf.make_ndarray(op.get_attr("value")))]
    calls_function = any(attr.type in ("func", "list(func)") for attr in op.op_def.attr)
    tensors = (*op.inputs, *op.outputs)
    if calls_function or not all(tensor.dtype.is_numpy_compatible for tensor in tensors):
        raise Unsupported(op.type)
    values = [tf.constant(x.example, t.dtype) for x, t in zip(inputs, op.inputs, strict=True)]
    return [np.asarray(result) for result in calls.execute_op(op, values)]


def _compute_patch_indices(op: tf.Operation, images: Slot, kernel: Slot) -> np.ndarray:
    """Returns the `patches` argument of the "convolve" kernel for the Conv2D `op`."""
    batch_size, *shape = images.example.shape
    height, width, channels, _ = kernel.example.shape
    padding = op.get_attr("padding").decode()
    if op.get_attr("data_format") != b"NHWC" or padding == "EXPLICIT" or channels != shape[-1]:
        raise Unsupported("a convolution that is grouped, explicitly padded or not NHWC")
    strides, dilations = op.get_attr("strides"), op.get_attr("dilations")
    if batch_size * math.prod(
        shape[:2]
    ) * kernel.example.size > _MAX_CONVOLUTION_MULTIPLICATIONS * math.prod(strides):
        raise Unsupported("a large convolution")
    pixel_indices = np.arange(1, math.prod(shape) + 1).reshape(1, *shape)  # Padding will be 0.
    window = [1, height, width, 1]
    patches = tf.image.extract_patches(pixel_indices, window, strides, dilations, padding).numpy()[
        0
    ]
    return (patches - 1) % (pixel_indices.size + 1)


def _translate_split(source: Slot, axis: int, sizes: np.ndarray) -> list[tuple]:
    """Returns kernel calls that split `source` along `axis`. A size of -1 is inferred."""
    inferred_size = source.example.shape[axis] - sizes[sizes >= 0].sum()
    ends = np.cumsum(np.where(sizes < 0, inferred_size, sizes)).tolist()
    return _translate_indexing(source, axis, list(map(slice, [0, *ends], ends)))


def _translate_indexing(source: Slot, axis: int, indices: Sequence[int | slice]) -> list[tuple]:
    """Returns one "index" kernel call along `axis` for each of `indices`."""
    leading_slices = (slice(None),) * (axis % source.example.ndim)
    return [("index", source, (*leading_slices, index)) for index in indices]


def _decode_strided_slice(
    op: tf.Operation, begin: np.ndarray, end: np.ndarray, strides: np.ndarray
) -> tuple[object, ...]:
    """Returns the NumPy index that a StridedSlice `op` encodes in its bounds and bit masks."""
    index: list[object] = []
    for axis in range(len(begin)):
        set_masks = {
            name
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
            if op.get_attr(f"{name}_mask") >> axis & 1
        }
        start, stop = int(begin[axis]), int(end[axis])
        if "ellipsis" in set_masks:
            index.append(...)
        elif "new_axis" in set_masks:
            index.append(None)
        elif "shrink_axis" in set_masks:
            index.append(start)
        else:
            bounds = (None if "begin" in set_masks else start, None if "end" in set_masks else stop)
            index.append(slice(*bounds, int(strides[axis])))
    return tuple(index)
