"""Descriptions of arrays and tensors: shape, dtype and bounds."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(
    __name__,
    {
        "ArraySpec": "array_spec",
        "BoundedArraySpec": "array_spec",
        "BoundedTensorSpec": "tensor_spec",
        "TensorSpec": "tensor_spec",
        "from_spec": "tensor_spec",
        "is_bounded": "array_spec",
        "is_continuous": "array_spec",
        "is_discrete": "array_spec",
        "sample_spec_nest": "tensor_spec",
        "zero_spec_nest": "tensor_spec",
    },
)
