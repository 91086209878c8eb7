"""NumPy wrappers of in-memory and saved TensorFlow policies."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import tree

from tfa_ppo._core import spec_checks, tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo._numpy_inference.protocols import TensorPolicy
from tfa_ppo._tf_agents_compat import tf_agents_bridge
from tfa_ppo.distributions import _categorical
from tfa_ppo.errors import UserError
from tfa_ppo.policies import _model_directory, policy_saver
from tfa_ppo.policies.py_policy import PyPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.typing.types import Seed
from tfa_ppo.utils import _checkpoint_validation, nest_utils

__all__ = ["PyTFEagerPolicy", "PyTFEagerPolicyBase", "SavedModelPyTFEagerPolicy"]


class PyTFEagerPolicyBase(PyPolicy):
    """Calls an object with a TF policy's `action` and `get_initial_state` on NumPy arrays.

    Args:
        policy: A TensorFlow policy or a loaded SavedModel.
        time_step_spec: A `TimeStep` of specs.
        action_spec: The specs of an action.
        policy_state_spec: The specs of the state, which always has a batch dimension.
        info_spec: The specs of `PolicyStep.info`.
        use_tf_function: Whether to trace `action` instead of running it eagerly.
        batch_time_steps: Whether an unbatched time step gives an unbatched action and info.
    """

    def __init__(
        self,
        policy: Any,
        time_step_spec: TimeStep,
        action_spec: SpecNest,
        policy_state_spec: SpecNest,
        info_spec: SpecNest,
        use_tf_function: bool = False,
        batch_time_steps: bool = True,
    ) -> None:
        specs = (time_step_spec, action_spec, policy_state_spec, info_spec)
        super().__init__(*map(tensor_spec.to_array_spec, specs))
        self._policy = policy
        self._batch_time_steps = batch_time_steps
        self._tf_action = tf.function(policy.action) if use_tf_function else policy.action

    def variables(self) -> list[tf.Variable]:
        return self._policy.variables()

    def _get_initial_state(self, batch_size: int | None) -> ValueNest:
        return tf.nest.map_structure(np.asarray, self._policy.get_initial_state(batch_size or 1))

    def _action(
        self, time_step: TimeStep, policy_state: ValueNest, seed: Seed | None = None
    ) -> PolicyStep:
        """Returns the policy step; with `batch_time_steps`, batches and unbatches a single step."""
        if not self._batch_time_steps or np.ndim(time_step.step_type):
            return self._compute_step(time_step, policy_state, seed)
        step = self._compute_step(nest_utils.batch_nested_array(time_step), policy_state, seed)
        action, info = nest_utils.unbatch_nested_array((step.action, step.info))
        return PolicyStep(action, step.state, info)

    def _compute_step(self, time_step: TimeStep, state: Nest, seed: Seed | None) -> PolicyStep:
        """Returns the policy step for a time step that needs no further batching."""
        if tree.flatten(self.policy_state_spec) and not tree.flatten(state):
            raise UserError(
                "policy_state is missing, and this policy is recurrent. Start from "
                "policy.get_initial_state(batch_size) and pass on each step's state."
            )
        observation_spec = self.time_step_spec.observation
        observation = nest_utils.prune_extra_keys(observation_spec, time_step.observation)
        time_step = _convert_to_tensors(
            self.time_step_spec, time_step._replace(observation=observation)
        )
        state = _convert_to_tensors(self.policy_state_spec, state) if tree.flatten(state) else state
        step = self._tf_action(time_step, state, **({} if seed is None else {"seed": seed}))
        return PolicyStep(*tf.nest.map_structure(np.asarray, step))


class PyTFEagerPolicy(PyTFEagerPolicyBase):
    """A `TFPolicy` as a `PyPolicy`. Outside a driver, each action reads the current weights.

    The built-in policies run in NumPy, as does any other with `use_tf_function`. Without it, a
    user's policy runs eagerly, so that its Python code runs at every step.
    """

    def __init__(
        self, policy: TensorPolicy, use_tf_function: bool = False, batch_time_steps: bool = True
    ) -> None:
        super().__init__(
            policy,
            policy.time_step_spec,
            policy.action_spec,
            policy.policy_state_spec,
            policy.info_spec,
            use_tf_function,
            batch_time_steps,
        )
        self._use_tf_function, self._traced_policy = use_tf_function, HostPolicy(policy)
        self._refresh_each_call = True

    @property
    def _host_policy(self) -> HostPolicy | None:
        """The NumPy policy, or None if the policy runs user code that a trace would freeze."""
        is_traceable = self._use_tf_function or tracing.is_library_policy(self._policy)
        return self._traced_policy if is_traceable else None

    @property
    def tf_policy(self) -> Any:
        """The wrapped policy."""
        return self._policy

    @contextlib.contextmanager
    def weights_held(self) -> Iterator[None]:
        """Reads the weights once for the `with` body, since that costs more than an action."""
        if self._host_policy is not None:
            self._host_policy.refresh()
        previous, self._refresh_each_call = self._refresh_each_call, False
        try:
            yield
        finally:
            self._refresh_each_call = previous

    def _compute_step(self, time_step: TimeStep, state: Nest, seed: Seed | None) -> PolicyStep:
        """Uses any host policy for a `[B]` time step without `seed`; else runs in TensorFlow."""
        host_policy = self._host_policy
        if host_policy is None or seed is not None or np.ndim(time_step.step_type) != 1:
            return super()._compute_step(time_step, state, seed)
        if self._refresh_each_call:
            host_policy.refresh()
        return host_policy.action(time_step, state)


class SavedModelPyTFEagerPolicy(PyTFEagerPolicyBase):
    """A model that either package's `PolicySaver` wrote, as a `PyPolicy`.

    Pass the specs, or `load_specs_from_pbtxt=True` to read them from the model's directory.
    Functions that were registered with the saver are attributes.
    """

    def __init__(
        self,
        model_path: str | os.PathLike[str],
        time_step_spec: TimeStep | None = None,
        action_spec: SpecNest | None = None,
        policy_state_spec: SpecNest = (),
        info_spec: SpecNest = (),
        load_specs_from_pbtxt: bool = False,
        use_tf_function: bool = False,
        batch_time_steps: bool = True,
    ) -> None:
        if time_step_spec is None and not load_specs_from_pbtxt:
            raise UserError("Pass time_step_spec and action_spec, or load_specs_from_pbtxt=True.")
        model = _load_saved_model(os.fspath(model_path))
        specs: list[Nest] = [time_step_spec, action_spec, policy_state_spec, info_spec]
        if load_specs_from_pbtxt:
            path = os.path.join(model_path, policy_saver.POLICY_SPECS_PBTXT)
            stored = policy_saver.specs_from_collect_data_spec(tensor_spec.from_pbtxt_file(path))
            specs = [stored[f"{x}_spec"] for x in ("time_step", "action", "policy_state", "info")]
        super().__init__(model, specs[0], specs[1], specs[2], specs[3], use_tf_function)
        self._batch_time_steps = batch_time_steps
        self._checkpoint_path: str | None = None

    def variables(self) -> list[tf.Variable]:
        return self._policy.model_variables

    def _get_initial_state(self, batch_size: int | None) -> ValueNest:
        """Returns the initial state as arrays; ignores `batch_size` if the saver fixed it."""
        function = self._policy.get_initial_state
        if function.concrete_functions[0].structured_input_signature[0]:
            return super()._get_initial_state(batch_size)
        return tf.nest.map_structure(np.asarray, function())  # The saver fixed the batch size.

    def get_train_step(self) -> Any:
        """Returns the saver's `train_step` as of the last checkpoint read, or -1 if it had none."""
        return self._policy.get_train_step().numpy()

    def get_train_step_from_last_restored_checkpoint_path(self) -> int | None:
        """Returns the number that ends the last checkpoint's name (`policy_checkpoint_0012`)."""
        match = re.search(r"(\d+)/*(variables/variables)?$", self._checkpoint_path or "")
        return int(match[1]) if match else None

    def get_metadata(self) -> Any:
        """Returns the saver's metadata variables, by name."""
        return self._policy.metadata

    def update_from_checkpoint(self, checkpoint_path: str | os.PathLike[str]) -> None:
        """Reads the variables that `PolicySaver.save_checkpoint` wrote: all of them, or none.

        Args:
            checkpoint_path: The saver's `export_dir`, or the `variables/variables` in it.
        """
        path = os.fspath(checkpoint_path)
        directory, name = path, os.path.join("variables", "variables")
        if not tf.io.gfile.isdir(path):
            is_standard = path.endswith(os.sep + name)
            directory, name = (
                (path.removesuffix(name), name) if is_standard else os.path.split(path)
            )
        with _model_directory.read_model(directory) as readable_directory:
            self._restore_variables(os.path.join(readable_directory, name), path)
        self._checkpoint_path = path

    def _restore_variables(self, prefix: str, path: str) -> None:
        """Reads the checkpoint at `prefix`, and rolls back on failure. Errors name `path`."""
        if not tf.io.gfile.exists(f"{prefix}.index"):
            raise UserError(f"{path} holds no checkpoint; write one with save_checkpoint.")
        stored_count = _count_stored_variables(prefix)
        if stored_count > len(self.variables()):
            raise UserError(
                f"The checkpoint {path} does not fit this model: it has {stored_count} variables, "
                f"and the model has {len(self.variables())}."
            )
        trackables = tf.train.TrackableView(self._policy).descendants()
        previous_values = [(v, v.numpy()) for v in trackables if isinstance(v, tf.Variable)]
        try:
            status = tf.train.Checkpoint(policy=self._policy).read(prefix)
            status.expect_partial().assert_existing_objects_matched()
        except (AssertionError, ValueError, tf.errors.OpError) as error:
            for variable, value in previous_values:
                variable.assign(value)
            reason = str(error).splitlines()[0]
            raise UserError(f"The checkpoint {path} does not fit this model: {reason}") from error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._policy, name)


def _load_saved_model(path: str) -> Any:
    """Loads a SavedModel, which needs the classes of the distributions that it returns."""
    tf_agents_bridge.register_greedy_distribution(_categorical.tfp.distributions.Deterministic)
    with _model_directory.read_model(path) as readable_path:
        if not tf.saved_model.contains_saved_model(readable_path):
            raise UserError(
                f"{path} holds no SavedModel; give the directory that PolicySaver.save wrote."
            )
        _model_directory.verify_checksums(path)
        try:
            return tf.saved_model.load(readable_path)
        except tf.errors.DataLossError as error:
            raise UserError(f"Cannot read the variables in {path}; they may be damaged.") from error


def _count_stored_variables(prefix: str) -> int:
    """Returns the length of `policy.model_variables` in a checkpoint, or 0 if it has none."""
    nodes = _checkpoint_validation.read_object_graph(prefix)[1].nodes
    children = nodes[0].children
    for name in ("policy", "model_variables"):
        children = next(
            (nodes[edge.node_id].children for edge in children if edge.local_name == name), ()
        )
    return len(children)


def _convert_to_tensors(spec: SpecNest, values: ValueNest) -> Nest:
    """Returns `values` with the structure and dtypes of `spec`, which saved functions require."""
    pairs = zip(spec_checks.flatten_like(spec, values, "input"), tree.flatten(spec), strict=True)
    return tree.unflatten_as(spec, [tf.constant(np.asarray(x, leaf.dtype)) for x, leaf in pairs])
