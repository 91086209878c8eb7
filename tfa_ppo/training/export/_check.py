"""Compares an exported model, run in its own runtime, with the live policy."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo.distributions import ops
from tfa_ppo.errors import UserError
from tfa_ppo.networks import _keras_rules
from tfa_ppo.specs import array_spec
from tfa_ppo.training.export import _entities, _formats
from tfa_ppo.training.export._interface import Interface, Tensors

_BATCH_SIZES = (1, 7, 26)
_STEP_COUNT = 3
_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 5e-2
_UNBOUNDED_SAMPLE_LIMIT = 3  # The maximum magnitude of a sampled unbounded observation.


def verify_model(interface: Interface, format_name: str, directory: Path) -> dict[str, float]:
    """Compares an exported model with the live policy, on a few steps of random observations.

    Args:
        interface: The serving functions of the live policy.
        format_name: A key of `_formats.FORMATS`.
        directory: The directory that contains the model.

    Returns:
        The number of `observations` tested, and the `largest_difference` in any float output.

    Raises:
        UserError: If the runtime rejects the model, or an output differs.
    """
    with _wrap_runtime_errors(format_name):
        run_model = _formats.FORMATS[format_name].load(directory)
    half_precision_dtypes = {"float16", "bfloat16"} & _keras_rules.get_compute_dtypes(
        interface.agent.collect_policy
    )
    tolerance = _HALF_PRECISION_TOLERANCE if half_precision_dtypes else _TOLERANCE
    specs = {key: spec for key, (_, spec) in interface.observations.items()}
    rng, max_difference = np.random.default_rng(0), 0.0
    for batch_size in _BATCH_SIZES:
        initial_state = tree.flatten(interface.policy.get_initial_state(batch_size))
        state = {key: x.numpy() for key, x in zip(interface.states, initial_state, strict=True)}
        for _ in range(_STEP_COUNT):
            samples = array_spec.sample_spec_nest(
                specs, rng, [batch_size], _reach=_UNBOUNDED_SAMPLE_LIMIT
            )
            inputs = _entities.pad_samples(interface, samples, rng) | state
            with _disable_tensor_float_32():
                with _wrap_runtime_errors(format_name):
                    exported_outputs = run_model(inputs)
                max_difference = max(
                    max_difference,
                    _compare_outputs(interface, format_name, inputs, exported_outputs, tolerance),
                )
            state = {key: exported_outputs[f"next_{key}"] for key in state}
    return {"observations": _STEP_COUNT * sum(_BATCH_SIZES), "largest_difference": max_difference}


@contextlib.contextmanager
def _wrap_runtime_errors(format_name: str) -> Iterator[None]:
    """Converts any exception in the `with` body to a `UserError` that names `format_name`."""
    try:
        yield
    except Exception as error:  # Each runtime defines its own exception classes.
        raise UserError(
            f"The {format_name} runtime cannot run this policy: {_formats.summarize_error(error)}. "
            "Nothing was written; try another format."
        ) from error


@contextlib.contextmanager
def _disable_tensor_float_32() -> Iterator[None]:
    """Disables TF32, the default on recent GPUs, whose three digits no CPU runtime would match."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def _compare_outputs(
    interface: Interface,
    format_name: str,
    inputs: _formats.Arrays,
    exported_outputs: _formats.Arrays,
    tolerance: float,
) -> float:
    """Returns the maximum float output difference; raises if an output differs beyond tolerance."""
    tensors = {key: tf.constant(x) for key, x in inputs.items()}
    live_outputs = interface.flatten_outputs(
        interface.policy.action(*interface.unpack_inputs(tensors))
    )
    max_difference = 0.0
    for key, tensor in live_outputs.items():
        expected, actual = tensor.numpy(), exported_outputs[key]
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            is_equal = False
        elif expected.dtype.kind == "f":
            max_difference = max(max_difference, float(np.abs(actual - expected).max(initial=0)))
            scale = max(1.0, np.abs(expected).max(initial=0))
            is_equal = np.allclose(actual, expected, 0, tolerance * scale)
        else:
            is_equal = np.array_equal(actual, expected) or (
                _compute_log_probability_gap(interface, tensors, key, actual, expected)
                <= tolerance / 10
            )
        if not is_equal:
            raise UserError(
                f"The {format_name} model's {key} differs from the live policy's, so nothing was "
                "written. Try another format; a network that is random outside training cannot "
                "be checked in any."
            )
    return max_difference


def _compute_log_probability_gap(
    interface: Interface, inputs: Tensors, key: str, actual: np.ndarray, expected: np.ndarray
) -> float:
    """Returns the log-probability difference of two greedy actions. Near 0, they are a tie."""
    if key not in interface.actions:
        return np.inf
    heads = interface.distribution(inputs).action
    distributions = tf.nest.flatten(ops.condition(heads, ops.mode(heads)))
    distribution = distributions[list(interface.actions).index(key)]
    actual_log_prob, expected_log_prob = (
        ops.log_prob(distribution, tf.constant(x), 1) for x in (actual, expected)
    )
    return float(np.abs(actual_log_prob - expected_log_prob).max())
