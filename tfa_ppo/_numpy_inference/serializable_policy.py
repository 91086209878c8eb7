"""A serializable policy that a worker runs on its shard of a batch. Imports no TensorFlow.

A row's action must not depend on how the batch is sharded. BLAS rounding depends on the number of
matrix rows, and a batch's noise is sampled at once. Every worker therefore runs the program for the
whole batch, with its own rows at their usual indices and stale values in the others. The result is
bitwise identical to that of one process, and the cost is small while inference is cheaper than an
environment step.

Workers run inference on one thread each. A single process does too, if more threads would change
the rounding.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import threadpoolctl
import tree

from tfa_ppo._core.nests import Layout
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._numpy_inference.input_checks import Arrays, InputValidator
from tfa_ppo._numpy_inference.program import Noise, Program, Runner
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep


class SerializablePolicy(NamedTuple):
    """A policy's NumPy program, with a snapshot of its weights and random state."""

    program: Program
    validator: InputValidator
    weights: Arrays
    noise: Noise
    # True if more threads would change the rounding or compete with other workers.
    requires_single_thread: bool


class ShardPolicy:
    """Computes actions for a shard of a batch. Its state and info are flat lists of arrays.

    Args:
        policy: The policy of the whole batch.
        inputs: Valid inputs for the whole batch. They are overwritten.
        rows: The shard's rows in the whole batch.
        action_spec: The structure of an action.
    """

    def __init__(
        self, policy: SerializablePolicy, inputs: Arrays, rows: slice, action_spec: SpecNest
    ) -> None:
        self.runner = Runner(policy.program)
        self.runner.load(policy.weights, None)
        self.runner.set_noise(policy.noise)
        self._checks, self._inputs, self._rows = policy.validator, inputs, rows
        self._shard_inputs = [leaf[rows] for leaf in inputs]
        self._action_layout = Layout(action_spec)
        self._info_end = -1 if policy.validator.has_mask else None
        # The thread limit applies only during inference, since it would change the rounding of the
        # environment's own BLAS calls.
        self._blas_threads = [
            (library, library.num_threads)
            for library in get_blas_controller().lib_controllers
            if policy.requires_single_thread and library.num_threads != 1
        ]

    def action(self, time_step: TimeStep, state: list[np.ndarray]) -> PolicyStep:
        """Writes the shard's inputs into the batch, runs it, and returns the shard's outputs."""
        *step_leaves, observation = time_step
        observation_leaves = (
            [observation] if type(observation) is np.ndarray else tree.flatten(observation)
        )
        if type(time_step.reward) is not np.ndarray:
            step_leaves = tree.flatten(step_leaves)
        for view, leaf in zip(
            self._shard_inputs, [*step_leaves, *observation_leaves, *state], strict=True
        ):
            view[...] = leaf
        rows = self._rows
        # Copies, since an output may be an input, which the next step overwrites.
        outputs = [leaf[rows].copy() for leaf in self._run_program()]
        state_start = len(self._action_layout.leaves)
        info_start = state_start + len(state)
        return PolicyStep(
            self._action_layout.pack(outputs),
            outputs[state_start:info_start],
            outputs[info_start : self._info_end],
        )

    def _run_program(self) -> Arrays:
        """Validates the whole batch's inputs and runs them, on one BLAS thread if required."""
        # The controller's `limit` method takes longer than a small network.
        for library, _ in self._blas_threads:
            library.set_num_threads(1)
        try:
            return self._checks.run_policy(self.runner, self._inputs)
        finally:
            for library, threads in self._blas_threads:
                library.set_num_threads(threads)


@functools.cache
def get_blas_controller() -> threadpoolctl.ThreadpoolController:
    """Returns the controller of the loaded BLAS libraries; cached, as finding them is slow."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class ShardingTest:
    """Runs a program on sample inputs to test whether workers would get identical results.

    Args:
        program: The NumPy program.
        weights: Its current weights.
        samples: Two different sets of inputs.
    """

    def __init__(self, program: Program, weights: Arrays, samples: Sequence[Arrays]) -> None:
        self._samples, self._batch_size = samples, len(samples[0][0])
        input_dependent_slots = set(range(program.inputs.start, program.inputs.stop))
        for op in program.on_call:
            if input_dependent_slots.intersection(op.arguments):
                input_dependent_slots.add(op.result)
        self._output_count = len(program.outputs)
        self._program = program._replace(outputs=[*program.outputs, *sorted(input_dependent_slots)])
        # Zero-initialized weights would hide dependencies between rows.
        generator = np.random.default_rng(0)
        self._weights = [
            w + generator.uniform(0, 0.01, w.shape).astype(w.dtype) if w.dtype.kind == "f" else w
            for w in map(np.asarray, weights)
        ]
        self._expected = self._run_program(samples[0])

    def are_rows_independent(self) -> bool:
        """Returns whether every value computed for a row is independent of the other rows."""
        batch_size = self._batch_size
        if any(x.shape[:1] != (batch_size,) for x in self._expected[: self._output_count]):
            return False
        if any(x.size % batch_size for x in self._expected):
            return False
        return all(
            map(
                self._is_independent_of_other_rows,
                (np.arange(batch_size) % 2 == 0, np.arange(batch_size) % 2 == 1),
            )
        )

    def is_thread_invariant(self) -> bool:
        """Returns whether one BLAS thread gives bitwise the same results as the default."""
        with get_blas_controller().limit(limits=1):
            pairs = zip(self._run_program(self._samples[0]), self._expected, strict=True)
        return all(actual.tobytes() == expected.tobytes() for actual, expected in pairs)

    def _is_independent_of_other_rows(self, row_mask: np.ndarray) -> bool:
        """Returns whether the rows in `row_mask` keep their values when other rows change."""
        inputs = [np.array(leaf) for leaf in self._samples[1]]
        for leaf, original in zip(inputs, self._samples[0], strict=True):
            leaf[row_mask] = original[row_mask]
        return all(
            actual.reshape(len(row_mask), -1)[row_mask].tobytes()
            == expected.reshape(len(row_mask), -1)[row_mask].tobytes()
            for actual, expected in zip(self._run_program(inputs), self._expected, strict=True)
        )

    def _run_program(self, inputs: Arrays) -> list[np.ndarray]:
        """Returns the outputs and input-dependent intermediates for `inputs`, with a fixed seed."""
        runner = Runner(self._program)
        with np.errstate(all="ignore"):
            runner.load(self._weights, np.random.default_rng(0))
            return [np.asarray(value) for value in runner(inputs)]
