"""The aliases that TF-Agents programs annotate with. Imports no TensorFlow.

A type checker sees TensorFlow's and Gymnasium's own classes. At run time those are `Any`, so that
annotating imports neither.
"""

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias
from typing import ForwardRef as ForwardRef

import numpy as np

from tfa_ppo._core import nests, spec_checks
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories import policy_step, time_step, trajectory

if typing.TYPE_CHECKING:
    import gymnasium
    import keras
    import tensorflow as tf
    import tensorflow_probability as tfp

    Tensor: TypeAlias = tf.Tensor
    TensorSpec: TypeAlias = tf.TensorSpec
    Distribution: TypeAlias = tfp.distributions.Distribution
    Optimizer: TypeAlias = keras.optimizers.Optimizer
    GymEnv: TypeAlias = gymnasium.Env
    _TensorShape: TypeAlias = tf.TensorShape
else:
    Tensor = TensorSpec = Distribution = Optimizer = GymEnv = _TensorShape = Any

__all__ = [
    "Array",
    "ArraySpec",
    "Bool",
    "BoundedTensorSpec",
    "ComparatorFn",
    "Distribution",
    "DistributionSpecV2",
    "Float",
    "FloatOrReturningFloat",
    "ForwardRef",
    "GymEnv",
    "GymEnvWrapper",
    "Int",
    "LookupLayer",
    "LossFn",
    "Nested",
    "NestedArray",
    "NestedArraySpec",
    "NestedBoundedTensorSpec",
    "NestedDistribution",
    "NestedLayer",
    "NestedNetwork",
    "NestedPlaceHolder",
    "NestedSpec",
    "NestedSpecTensorOrArray",
    "NestedTensor",
    "NestedTensorOrArray",
    "NestedTensorSpec",
    "NestedVariable",
    "Network",
    "Observer",
    "Optimizer",
    "PolicyStep",
    "PyEnv",
    "PyEnvWrapper",
    "ReverbClient",
    "ReverbReplaySample",
    "ReverbSampleInfo",
    "ReverbServer",
    "ReverbTFClient",
    "ReverbTable",
    "Seed",
    "Shape",
    "ShapeSequence",
    "Spec",
    "SpecTensorOrArray",
    "Splitter",
    "Tensor",
    "TensorOrArray",
    "TensorSpec",
    "TimeStep",
    "Tnest",
    "Trajectory",
    "Trecursive",
]

Array: TypeAlias = np.ndarray | int | float | str | bool
TensorOrArray: TypeAlias = Tensor | np.ndarray
Bool: TypeAlias = bool | TensorOrArray
Float: TypeAlias = float | TensorOrArray
Int: TypeAlias = int | TensorOrArray
FloatOrReturningFloat: TypeAlias = Float | Callable[[], Float]
Seed: TypeAlias = int | Sequence[int] | TensorOrArray
Shape: TypeAlias = Sequence[int | None] | _TensorShape | TensorOrArray
ShapeSequence: TypeAlias = Sequence[Shape]

ArraySpec: TypeAlias = array_spec.ArraySpec
Spec: TypeAlias = spec_checks.Spec
BoundedTensorSpec: TypeAlias = spec_checks.BoundedSpec
SpecTensorOrArray: TypeAlias = Spec | TensorOrArray

# No static type describes a nest, so these say only what its leaves are.
NestedArray: TypeAlias = nests.Nest
NestedArraySpec: TypeAlias = nests.Nest
NestedBoundedTensorSpec: TypeAlias = nests.Nest
NestedDistribution: TypeAlias = nests.Nest
NestedLayer: TypeAlias = nests.Nest
NestedNetwork: TypeAlias = nests.Nest
NestedPlaceHolder: TypeAlias = nests.Nest
NestedSpec: TypeAlias = nests.Nest
NestedSpecTensorOrArray: TypeAlias = nests.Nest
NestedTensor: TypeAlias = nests.Nest
NestedTensorOrArray: TypeAlias = nests.Nest
NestedTensorSpec: TypeAlias = nests.Nest
NestedVariable: TypeAlias = nests.Nest

TimeStep: TypeAlias = time_step.TimeStep
PolicyStep: TypeAlias = policy_step.PolicyStep
Trajectory: TypeAlias = trajectory.Trajectory

# These may be this package's, TF-Agents' or a user's own, which share no base class.
PyEnv: TypeAlias = Any
Network: TypeAlias = Any

# Annotating with these must import nothing, so they say no more.
DistributionSpecV2: TypeAlias = Any
LookupLayer: TypeAlias = Any
ReverbClient: TypeAlias = Any
ReverbReplaySample: TypeAlias = Any
ReverbSampleInfo: TypeAlias = Any
ReverbServer: TypeAlias = Any
ReverbTable: TypeAlias = Any
ReverbTFClient: TypeAlias = Any

Tnest = typing.TypeVar("Tnest")
Trecursive = typing.TypeVar("Trecursive")
Nested: TypeAlias = Tnest | Iterable[Trecursive] | Mapping[str, Trecursive]

GymEnvWrapper: TypeAlias = Callable[[Any], Any]  # Of Gymnasium, or of the old gym.
PyEnvWrapper: TypeAlias = Callable[[PyEnv], PyEnv]
ComparatorFn: TypeAlias = Callable[[Any, Any], Bool]
LossFn: TypeAlias = Callable[..., Tensor]
Observer: TypeAlias = Callable[[Any], object]
Splitter: TypeAlias = Callable[
    [NestedTensorOrArray], tuple[NestedTensorOrArray, NestedTensorOrArray]
]
