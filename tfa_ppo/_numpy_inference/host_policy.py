"""Runs a TensorFlow policy on NumPy arrays, as cheaply as its network allows."""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import private_api, random_stream, spec_checks
from tfa_ppo._core.nests import Layout, ValueNest
from tfa_ppo._core.step_types import FIRST, MID
from tfa_ppo._core.tracing import PolicySnapshot, make_tf_function
from tfa_ppo._numpy_inference import serializable_policy
from tfa_ppo._numpy_inference.input_checks import Arrays, InputValidator
from tfa_ppo._numpy_inference.op_translation import Unsupported
from tfa_ppo._numpy_inference.program import Noise, Runner
from tfa_ppo._numpy_inference.protocols import TensorPolicy, find_rows_without_legal_action
from tfa_ppo._numpy_inference.serializable_policy import SerializablePolicy, ShardingTest
from tfa_ppo._numpy_inference.translation import Translation
from tfa_ppo.specs import array_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep

_logger = logging.getLogger(__name__)
# Up to this many multiplications BLAS starts no threads, so limiting them would only cost time.
_MAX_UNTHREADED_MULTIPLICATIONS = 2**16


class HostPolicy:
    """Runs `policy` as a NumPy program if it can be translated, else as one graph call per step.

    The program keeps a copy of the weights, so call `refresh` or `sync_weights` after they change.
    """

    def __init__(self, policy: TensorPolicy) -> None:
        self.policy = policy
        self._traces: dict[int, _Trace] = {}
        self._loaded: dict[int, _Trace] = {}
        self._weight_views: dict[int, list[np.ndarray]] = {}  # From the last `sync_weights`.
        self._generator: np.random.Generator | None = None
        self._snapshot = PolicySnapshot(policy)

    def refresh(self) -> None:
        """Makes the next action read the current weights and start a new random stream."""
        self._loaded, self._weight_views = {}, {}
        self._generator = None

    def sync_weights(self, *_: object) -> None:
        """Reloads the weights if they have changed, and keeps the random stream.

        It ignores its arguments, so that it can be a listener of the host loop.
        """
        for batch_size, trace in self._loaded.items():
            if trace.translation is None:
                continue
            previous_views = self._weight_views.get(batch_size)
            views = self._weight_views[batch_size] = trace.translation.read_weight_views()
            if previous_views and all(map(np.may_share_memory, views, previous_views)):
                continue
            if not all(map(np.array_equal, views, trace.runner.get_weights())):
                trace.runner.load([view.copy() for view in views], self._generator)

    def get_initial_state(self, batch_size: int | None) -> ValueNest:
        """Returns the policy's state at the start of an episode, as arrays."""
        return tf.nest.map_structure(np.asarray, self.policy.get_initial_state(batch_size))

    def get_translation(self, batch_size: int) -> Translation | None:
        """Returns the NumPy program for `batch_size`, or None if the policy runs in TensorFlow."""
        return self._get_trace(batch_size).translation

    def uses_numpy(self, batch_size: int) -> bool:
        """Returns whether an action at `batch_size` needs no TensorFlow call."""
        return self.get_translation(batch_size) is not None

    def action(self, time_step: TimeStep, state: ValueNest = ()) -> PolicyStep:
        """Chooses actions for a batched time step.

        Raises:
            RowError: If an observation is not finite, or a non-final step has no legal action.
        """
        batch_size = len(time_step.step_type)
        return (self._loaded.get(batch_size) or self._load(batch_size)).action(time_step, state)

    def to_serializable(self, batch_size: int) -> SerializablePolicy | None:
        """Returns the policy with its current weights and random state, for worker processes.

        The result is None if workers could not reproduce its actions exactly at `batch_size`.
        """
        trace = self._loaded.get(batch_size) or self._load(batch_size)
        if trace.translation is None or not trace.is_shardable:
            return None
        weights, noise = trace.runner.get_weights(), trace.runner.get_noise()
        program = trace.translation.program
        return SerializablePolicy(
            program, trace.validator, weights, noise, trace.requires_single_thread
        )

    def set_noise(self, batch_size: int, noise: Noise) -> None:
        """Continues from `noise`, the random state that the workers returned for `batch_size`."""
        self._traces[batch_size].runner.set_noise(noise)
        self._generator = noise.generator

    def get_step_layout(self, batch_size: int) -> Layout:
        """Returns the structure of the `PolicyStep` that `action` returns."""
        return self._get_trace(batch_size).outputs

    def _get_trace(self, batch_size: int) -> "_Trace":
        """Returns the cached trace for `batch_size`; traces again if the policy was modified."""
        if self._snapshot.is_stale():
            self._traces = {}
        if batch_size not in self._traces:
            self._traces[batch_size] = _Trace(self.policy, batch_size)
            self._snapshot = PolicySnapshot(self.policy)
        return self._traces[batch_size]

    def _load(self, batch_size: int) -> "_Trace":
        """Loads the current weights into the trace for `batch_size`, and returns that trace."""
        trace = self._loaded[batch_size] = self._get_trace(batch_size)
        if trace.translation is not None:
            if self._generator is None and trace.stream is not None:
                self._generator = trace.stream.create_next_generator()
            trace.runner.load(trace.translation.read_weights(), self._generator)
        return trace


class _Trace:
    """A policy traced for one batch size, with the validator of its inputs."""

    def __init__(self, policy: TensorPolicy, batch_size: int) -> None:
        self._policy, self._batch_size = policy, batch_size
        self._inputs = Layout((policy.time_step_spec, policy.policy_state_spec))
        paths = self._inputs.paths
        shapes_and_dtypes = [
            ((batch_size, *spec.shape), spec_checks.to_numpy_dtype(spec.dtype))
            for spec in self._inputs.leaves
        ]
        self.validator = InputValidator(
            names=["/".join(map(str, path[1:])) or "policy_state" for path in paths],
            shapes_and_dtypes=shapes_and_dtypes,
            float_observation_indices=[
                index
                for index, path in enumerate(paths)
                if path[:2] == (0, "observation") and shapes_and_dtypes[index][1].kind == "f"
            ],
        )
        # Most policies have one observation array and no state, so their input needs no flattening.
        self._is_flat = len(shapes_and_dtypes) == 4 and (0, "observation") in paths
        # Tracing sets these two, and `validator.has_mask`.
        self.outputs: Layout
        self.stream: random_stream.RandomStream | None = None
        self.translation = self._translate()
        self._run: Callable[[Arrays], Arrays] = self._call_graph
        if self.translation is not None:
            self._run = self.runner = Runner(self.translation.program)
            if not self._is_thread_invariant:
                self._run = self._run_on_one_thread
        else:
            signature = [tf.TensorSpec(*form) for form in shapes_and_dtypes]
            self._graph = make_tf_function(self._act).get_concrete_function(*signature)

    def action(self, time_step: TimeStep, state: ValueNest) -> PolicyStep:
        """Validates the inputs, and returns the step that the NumPy program or graph computes."""
        leaves: Sequence = time_step if self._is_flat else tree.flatten((time_step, state))
        return self.outputs.pack(self.validator.run_policy(self._run, leaves))

    @functools.cached_property
    def is_shardable(self) -> bool:
        """Whether a worker with one thread and a shard of the rows gets identical results."""
        with serializable_policy.get_blas_controller().limit(limits=1):
            return self._create_sharding_test().are_rows_independent()

    @functools.cached_property
    def requires_single_thread(self) -> bool:
        """Whether a worker must limit BLAS to one thread. Valid once the runner is loaded."""
        assert self.translation is not None
        is_small = not self.translation.program.has_convolution and all(
            self._batch_size * np.size(weight) <= _MAX_UNTHREADED_MULTIPLICATIONS
            for weight in self.runner.get_weights()
        )
        return not (is_small and self._is_thread_invariant)

    @functools.cached_property
    def _is_thread_invariant(self) -> bool:
        """Whether one BLAS thread gives bitwise the same results as the default thread count."""
        return self._create_sharding_test().is_thread_invariant()

    def _create_sharding_test(self) -> ShardingTest:
        assert self.translation is not None
        samples = [self._sample_inputs(seed) for seed in (0, 1)]
        return ShardingTest(self.translation.program, self.translation.read_weights(), samples)

    def _run_on_one_thread(self, leaves: Arrays) -> Arrays:
        with serializable_policy.get_blas_controller().limit(limits=1):
            return self.runner(leaves)

    def _call_graph(self, leaves: Arrays) -> Arrays:
        """Runs the policy's TensorFlow graph on the flat `leaves`, and returns NumPy arrays."""
        tensors = private_api.call_flat(self._graph, [*map(tf.constant, leaves)])
        return [tensor.numpy() for tensor in tensors]

    def _translate(self) -> Translation | None:
        """Returns the policy's verified NumPy translation, or None if there is none."""
        try:
            translation = Translation(self._act_from_seed, self._sample_inputs(0))
        except Unsupported as error:
            _logger.debug("The policy runs in TensorFlow: %s has no NumPy kernel.", error)
            return None
        if mismatch := translation.find_mismatch():
            _logger.warning("The policy runs in TensorFlow, which is slower: %s.", mismatch)
            return None
        return translation

    def _sample_inputs(self, seed: int) -> list[np.ndarray]:
        """Returns flat inputs sampled from the specs with `seed`, for verifying the program."""
        generator, batch_size = np.random.default_rng(seed), self._batch_size

        def sample(spec: spec_checks.Spec) -> np.ndarray:
            values = array_spec.sample_spec_nest(spec, generator, (batch_size,), _reach=2)
            is_index = values.dtype.kind == "i" and not array_spec.is_bounded(spec)
            return np.abs(values) if is_index else values

        time_step, state = self._inputs.pack(map(sample, self._inputs.leaves))
        time_step = time_step._replace(step_type=np.resize(np.roll([MID, FIRST], seed), batch_size))
        return self.validator.convert_inputs(tree.flatten((time_step, state)))

    def _act_from_seed(self, seed: tf.Tensor, *leaves: tf.Tensor) -> list[tf.Tensor]:
        """Calls `_act` with `seed` in place of the policy's random stream, which it records."""

        def substitute_seed(stream: random_stream.RandomStream) -> tf.Tensor:
            self.stream = stream
            return seed

        with random_stream.override_seeds(substitute_seed):
            return self._act(*leaves)

    def _act(self, *leaves: tf.Tensor) -> list[tf.Tensor]:
        """Returns the policy step's leaves, then any mask of rows without a legal action."""
        time_step, state = self._inputs.pack(leaves)
        step = PolicyStep(*self._policy.action(time_step, state))
        self.outputs = Layout(step)
        has_no_legal_action = find_rows_without_legal_action(self._policy, time_step)
        self.validator = self.validator._replace(has_mask=has_no_legal_action is not None)
        outputs = self.outputs.leaves + (
            [] if has_no_legal_action is None else [has_no_legal_action]
        )
        return [tf.convert_to_tensor(output) for output in outputs]
