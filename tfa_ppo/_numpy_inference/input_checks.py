"""Validates a policy's inputs on each call on the host. Imports no TensorFlow."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tfa_ppo.errors import StepError, UserError

Arrays = Sequence[np.ndarray]

_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


class RowError(StepError):
    """An error in one row of a batch. Its message is `prefix`, the row's name and `suffix`."""

    def __init__(self, prefix: str, row: int, suffix: str) -> None:
        super().__init__(prefix, row, suffix)
        self._prefix, self.row, self._suffix = prefix, row, suffix

    def __str__(self) -> str:
        return self.format_message(f"environment {self.row}")

    def format_message(self, row_name: str) -> str:
        """Returns the error message, with `row_name` as the name of the row."""
        message = self._prefix + row_name + self._suffix
        return message[0].upper() + message[1:]


class InputValidator(NamedTuple):
    """Describes a policy's inputs, which are the leaves of a time step and then of its state."""

    names: list[str]
    shapes_and_dtypes: list[
        tuple[tuple[int, ...], np.dtype]
    ]  # Shapes, with the batch size, and dtypes.
    float_observation_indices: list[int]  # Their indices among the inputs.
    # If True, the policy's last output is a mask of the rows that have no legal action.
    has_mask: bool = False

    def run_policy(self, policy: Callable[[Arrays], Arrays], leaves: Arrays) -> Arrays:
        """Validates `leaves`, and returns `policy(leaves)`.

        Args:
            policy: Maps the flat inputs to the flat outputs.
            leaves: The leaves of a time step, followed by those of the policy state.

        Raises:
            RowError: If an observation is not finite, or a non-final step has no legal action.
        """
        try:
            matches_specs = [*map(_SHAPE_AND_DTYPE, leaves)] == self.shapes_and_dtypes
        except AttributeError:
            matches_specs = False
        if not matches_specs:
            leaves = self.convert_inputs(leaves)
        for index in self.float_observation_indices:
            # The dot product is the fastest test, but can overflow, so an exact test follows.
            if not math.isfinite(np.vdot(leaves[index], leaves[index])):
                _check_finite(leaves[index], self.names[index])
        outputs = policy(leaves)
        if self.has_mask and outputs[-1].any():
            suffix = (
                " allows no action on a live step; allow at least one, or end the episode "
                "(entity_actions also masks absent entities)"
            )
            raise RowError("the action mask of ", int(outputs[-1].argmax()), suffix)
        return outputs

    def convert_inputs(self, leaves: Sequence[object]) -> list[np.ndarray]:
        """Casts `leaves` to the input dtypes. Raises `UserError` for a wrong count or shape."""
        if len(leaves) != len(self.names):
            raise UserError(
                f"The policy got {len(leaves)} arrays; pass a time step and a policy_state "
                f"with {', '.join(self.names)}."
            )
        arrays = []
        for name, leaf, (shape, dtype) in zip(
            self.names, leaves, self.shapes_and_dtypes, strict=True
        ):
            arrays.append(np.asarray(leaf, dtype))
            if arrays[-1].shape != shape:
                raise UserError(f"{name} has shape {arrays[-1].shape}; the policy needs {shape}.")
        return arrays


def _check_finite(leaf: np.ndarray, name: str) -> None:
    """Raises `RowError` for the first row of `leaf`, the input `name`, with NaN or infinity."""
    nonfinite_indices = np.argwhere(~np.isfinite(leaf))
    if len(nonfinite_indices):
        raise RowError(
            "", int(nonfinite_indices[0][0]), f" gave {leaf[tuple(nonfinite_indices[0])]} in {name}"
        )
