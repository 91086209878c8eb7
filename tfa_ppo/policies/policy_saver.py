"""Writes a policy as a SavedModel that TF-Agents' loaders, or TensorFlow itself, can run."""

import contextvars
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from tfa_ppo._core import private_api, spec_checks
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo.policies import _model_directory, _signatures
from tfa_ppo.policies._signatures import ConcreteFunction, restore_keys, stringify_keys
from tfa_ppo.policies.tf_policy import TFPolicy
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories import policy_step
from tfa_ppo.trajectories import time_step as ts

__all__ = [
    "POLICY_SPECS_PBTXT",
    "PolicySaver",
    "add_batch_dim",
    "rename_spec_with_nest_paths",
    "specs_from_collect_data_spec",
]

POLICY_SPECS_PBTXT = "policy_specs.pbtxt"
type InputFnType = Callable[[Nest], tuple[Nest, Nest]]
type InputFnAndSpecType = tuple[InputFnType, Nest]

# Copies of a model's variables, which a save in this context writes in place of the current values.
_snapshot = contextvars.ContextVar[tf.Module | None]("snapshot", default=None)


class PolicySaver:
    """Traces a policy once, and saves it with its current weights any number of times.

    The loaded model has the functions `action(time_step, policy_state=())`, `distribution`,
    `get_initial_state`, `get_train_step` and `get_metadata`, and the attributes `model_variables`,
    `train_step` and `metadata`. All the functions but `distribution` are also flat signatures.

    Differences from TF-Agents:

    - Dict keys are saved as strings. In flat signatures, invalid characters in input names become
      `_`, and colliding names are numbered.
    - `get_metadata` names its outputs by key, not by dtype.
    - `save` replaces all previous files, and adds `assets.extra/checksums.json`, which
      `policy_loader` verifies.
    - A loaded policy's `update_from_checkpoint` restores all variables or none, and also accepts
      the checkpoint's directory.
    - `policy_loader.materialize_saved_model` rejects an existing directory or a mismatched
      checkpoint.

    Args:
        policy: a `TFPolicy`, of this library or of TF-Agents.
        batch_size: fixes the batch dimension; None leaves it dynamic.
        use_nest_path_signatures: name the signatures' inputs and outputs by their path in the
            nest, as in `0/observation/pos`. If false, by their specs' names.
        seed: makes every loaded copy sample the same sequence of actions.
        train_step: the variable that `get_train_step` reads. Without one it gives -1.
        input_fn_and_spec: `(fn, spec)`. The saved `action` and `distribution` then take one
            argument that matches `spec`, which `fn` maps to `(time_step, policy_state)`.
        metadata: the variables, by name, that `get_metadata` reads.
        save_distribution: whether to save `distribution`. A model that has it needs TensorFlow
            Probability imported before it is loaded.
    """

    def __init__(
        self,
        policy: TFPolicy,
        batch_size: int | None = None,
        use_nest_path_signatures: bool = True,
        seed: int | None = None,
        train_step: tf.Variable | None = None,
        input_fn_and_spec: tuple[Callable[[Nest], Nest], Any] | None = None,
        metadata: Mapping[str, tf.Variable] | None = None,
        *,
        save_distribution: bool = True,
    ) -> None:
        metadata = dict(metadata or {})
        _check_arguments(policy, batch_size, train_step, metadata)
        self._policy = policy
        self._batch_size = batch_size
        self._use_paths = use_nest_path_signatures
        self._lock = threading.Lock()
        self._functions: list[ConcreteFunction] = []
        self._signatures: dict[str, ConcreteFunction] = {}

        # The policy itself stays out of the saved object, or Keras would trace every layer again.
        self._model = model = tf.Module()
        model.model_variables = list(policy.variables())
        if train_step is None:
            train_step = tf.Variable(-1, dtype=tf.int64, trainable=False, name="train_step")
        model.train_step = train_step
        model.metadata = metadata

        inputs = (policy.time_step_spec, policy.policy_state_spec)
        self._input_fn = input_fn_and_spec[0] if input_fn_and_spec else None
        self._original_input_spec = input_fn_and_spec[1] if input_fn_and_spec else inputs
        self._action_input_spec = stringify_keys(self._original_input_spec)
        if use_nest_path_signatures:
            self._action_input_spec = rename_spec_with_nest_paths(self._action_input_spec)
        else:
            _check_unique_names(self._action_input_spec)

        self._add_action(seed)
        self._add_initial_state()
        self._add_function("get_train_step", lambda: tf.identity(train_step), [])
        self._add_function(
            "get_metadata", lambda: {k: tf.identity(v) for k, v in metadata.items()}, []
        )
        self._signatures["get_train_step"] = _signatures.trace_flat_signature(
            model.get_train_step, [], _name_by_dtype
        )
        self._signatures["get_metadata"] = _signatures.trace_flat_signature(model.get_metadata, [])
        if save_distribution:
            self._add_distribution()

    @property
    def policy(self) -> tf.Module:
        """The object that is saved, with the functions that a loaded model has."""
        return self._model

    @property
    def action_input_spec(self) -> Nest:
        return self._action_input_spec

    @property
    def policy_step_spec(self) -> Nest:
        return self._policy.policy_step_spec

    @property
    def policy_state_spec(self) -> Nest:
        return self._policy.policy_state_spec

    @property
    def signatures(self) -> dict[str, ConcreteFunction]:
        """The flat signatures by name. A concrete function added here is saved too."""
        return self._signatures

    def get_train_step(self) -> Any:
        """Returns the value of `train_step`, or -1 if the saver has none."""
        return self._model.train_step.numpy()

    def get_metadata(self) -> dict[str, Any]:
        """Returns the values of the metadata variables, by name."""
        return {name: variable.numpy() for name, variable in self._model.metadata.items()}

    def register_function(
        self,
        name: str,
        fn: Callable[[Nest], Nest],
        input_spec: Nest,
        outer_dims: Sequence[int | None] = (None,),
    ) -> None:
        """Traces a function, and adds it to the saved model.

        Args:
            name: Its attribute name on the loaded model.
            fn: Takes one nest of tensors.
            input_spec: The specs of that nest, without outer dimensions.
            outer_dims: The outer dimensions of the input.
        """
        self._check_name_unused(name)
        self._add_function(
            name, lambda inputs: fn(inputs), [_add_outer_dims(input_spec, outer_dims)]
        )

    def register_concrete_function(
        self, name: str, fn: ConcreteFunction, assets: Nest = None
    ) -> None:
        """Adds an already traced function to the saved model.

        Args:
            name: Its attribute name on the loaded model.
            fn: A concrete function, or a `tf.function` that has been traced.
            assets: The lookup tables or files that it reads.
        """
        self._check_name_unused(name)
        setattr(self._model, name, fn)
        self._functions += private_api.list_concrete_functions(fn)
        if assets is not None:
            setattr(self._model, f"{name}__assets", assets)

    def save(
        self, export_dir: str | os.PathLike[str], options: tf.saved_model.SaveOptions | None = None
    ) -> None:
        """Writes the SavedModel and `policy_specs.pbtxt`. A kill leaves the old or the new one."""
        specs = {
            "collect_data_spec": self._policy.collect_data_spec,
            "policy_state_spec": self._policy.policy_state_spec,
        }
        snapshot = _snapshot.get()
        _validate_finite(snapshot or self._model)
        with self._lock, _model_directory.write_model(os.fspath(export_dir)) as directory:
            self._track_captures()
            # Readers treat the graph file as the completion marker, so the specs are written first.
            tf.io.gfile.makedirs(directory)
            tensor_spec.to_pbtxt_file(
                os.path.join(directory, POLICY_SPECS_PBTXT), stringify_keys(specs)
            )
            with private_api.suppress_input_name_warnings():
                tf.saved_model.save(self._model, directory, self._signatures, options)
            if snapshot is not None:
                _write_variables(snapshot, directory, None)

    def save_checkpoint(
        self, export_dir: str | os.PathLike[str], options: tf.train.CheckpointOptions | None = None
    ) -> None:
        """Writes only the variables, for `update_from_checkpoint`.

        The files can also replace the `variables` directory of a model that `save` wrote.
        """
        model = _snapshot.get() or self._model
        _validate_finite(model)
        if not tf.executing_eagerly():  # The graph writes when it runs, after this call returns.
            self._track_captures()
            _write_variables(model, os.fspath(export_dir), options)
            return
        with self._lock, _model_directory.write_model(os.fspath(export_dir)) as directory:
            self._track_captures()
            _write_variables(model, directory, options)

    def _create_snapshot_context(self) -> contextvars.Context:
        """Returns a context in which the save methods write the variables' current values."""

        def copy_variable(value: object) -> object:
            if not isinstance(value, tf.Variable):
                return value
            return tf.Variable(value.read_value(), trainable=False, name=value.name.split(":")[0])

        snapshot = tf.Module()
        children = tf.train.TrackableView.children(self._model)
        with private_api.suspend_strategy(), tf.device("CPU"):
            for name, child in (children | {"captured": self._find_captures()}).items():
                setattr(snapshot, name, tf.nest.map_structure(copy_variable, child))
        context = contextvars.Context()
        context.run(_snapshot.set, snapshot)
        return context

    def _check_name_unused(self, name: str) -> None:
        if hasattr(self._model, name):
            raise ValueError(f"The saved policy already has {name!r}; choose another name.")

    def _add_function(self, name: str, fn: Callable[..., Nest], specs: Sequence[Nest]) -> None:
        """Traces `fn` on `specs`, and sets it as the model's attribute `name`."""
        function = tf.function(fn, autograph=False)
        self._functions.append(function.get_concrete_function(*specs))
        setattr(self._model, name, function)

    def _add_step_function(self, name: str, fn: Callable[[ts.TimeStep, Nest], Nest]) -> list[Nest]:
        """Adds `fn(time_step, state)`, preceded by any `input_fn`. Returns its argument specs."""
        spec = _add_outer_dims(self._action_input_spec, [self._batch_size])
        input_fn = self._input_fn
        if input_fn is None:

            def from_step(time_step: ts.TimeStep, policy_state: ValueNest = ()) -> Nest:
                inputs = restore_keys(self._original_input_spec, (time_step, policy_state))
                return stringify_keys(fn(*inputs))

            self._add_function(name, from_step, spec)
            return list(spec)

        def from_example(example: Nest) -> Nest:
            inputs = input_fn(restore_keys(self._original_input_spec, example))
            expected = (self._policy.time_step_spec, self._policy.policy_state_spec)
            spec_checks.flatten_checked(
                expected, inputs, [None], label="input_fn's", check_dtypes=True
            )
            return stringify_keys(fn(*inputs))

        self._add_function(name, from_example, [spec])
        return [spec]

    def _add_action(self, seed: int | None) -> None:
        """Adds `action` to the model as a function and a flat signature, sampling with `seed`."""

        def action(time_step: ts.TimeStep, state: ValueNest) -> Nest:
            with _signatures.use_serving_seeds(seed):
                return self._policy.action(time_step, state, seed=seed)

        specs = self._add_step_function("action", action)
        self._add_signature("action", specs, self.policy_step_spec)

    def _add_initial_state(self) -> None:
        """Adds `get_initial_state` to the model as a function and a flat signature."""

        def get_state(batch_size: int | tf.Tensor) -> Nest:
            return stringify_keys(self._policy.get_initial_state(batch_size))

        fixed_batch_size = self._batch_size
        specs = [] if fixed_batch_size else [tf.TensorSpec([], tf.int32, "batch_size")]
        if fixed_batch_size:
            self._add_function("get_initial_state", lambda: get_state(fixed_batch_size), specs)
        else:
            self._add_function("get_initial_state", get_state, specs)
        self._add_signature("get_initial_state", specs, self.policy_state_spec)

    def _add_signature(self, name: str, specs: list[Nest], output_spec: Nest) -> None:
        """Adds the flat signature of the model's function `name`, which takes `specs`."""

        def name_outputs(outputs: ValueNest) -> dict[str, tf.Tensor]:
            names = [spec.name for spec in tf.nest.flatten(stringify_keys(output_spec))]
            if self._use_paths or not all(names) or len(set(names)) < len(names):
                return _signatures.flatten_by_path(outputs)
            return dict(zip(names, tf.nest.flatten(outputs), strict=True))

        self._signatures[name] = _signatures.trace_flat_signature(
            getattr(self._model, name), specs, name_outputs
        )

    def _add_distribution(self) -> None:
        """Adds `distribution` to the model; if tracing fails, warns and adds one that raises."""
        try:
            self._add_step_function("distribution", self._policy.distribution)
        except (NotImplementedError, TypeError) as error:
            message = f"The policy's `distribution` could not be saved: {error}"
            logging.warning("%s", message)

            def fail(*_: object) -> tuple[()]:
                tf.debugging.Assert(tf.constant(False), [message])
                return ()

            self._add_step_function("distribution", fail)

    def _track_captures(self) -> None:
        """Sets the result of `_find_captures` as the model's `captured`, so that it is saved."""
        self._model.captured = self._find_captures()

    def _find_captures(self) -> list[private_api.Trackable]:
        """Returns the counters and tables that the graphs read, besides `policy.variables()`."""
        functions = [*self._functions, *self._signatures.values()]
        functions = [fn for fn in functions if hasattr(fn, "graph")]
        tracked_ids = {id(variable) for variable in self._model.model_variables}
        tracked_ids.update(id(v) for v in (self._model.train_step, *self._model.metadata.values()))
        read_variables = {id(variable): variable for fn in functions for variable in fn.variables}
        captures = [variable for key, variable in read_variables.items() if key not in tracked_ids]
        handles = {id(x) for fn in functions for x in fn.captured_inputs if x.dtype == tf.resource}
        if len(handles) > len(read_variables):
            captures += _find_tables(self._policy)
        return captures


def _validate_finite(model: tf.Module) -> None:
    """In eager mode, raises `TrainingError` if one of `model.model_variables` is not finite."""
    if tf.executing_eagerly():  # Inside a tf.function, variables have no values yet.
        _signatures.validate_finite((v.name, v) for v in model.model_variables)


def _write_variables(
    model: tf.Module, directory: str, options: tf.train.CheckpointOptions | None
) -> None:
    """Writes the variables of `model` as the checkpoint `variables/variables` in `directory`."""
    # A loader finds the model under `policy`; a SavedModel expects it at the root.
    checkpoint = tf.train.Checkpoint(**{**tf.train.TrackableView.children(model), "policy": model})
    checkpoint.write(os.path.join(directory, "variables", "variables"), options)
    checkpoint.sync()


def rename_spec_with_nest_paths(spec: SpecNest) -> Nest:
    """Returns `spec` with each leaf named by its path, as in `observation/pos`."""
    leaves = tf.nest.flatten(spec)
    renamed = [
        tf.TensorSpec(s.shape, s.dtype, n)
        for n, s in zip(_signatures.get_input_names(spec), leaves, strict=True)
    ]
    return tf.nest.pack_sequence_as(spec, renamed)


def add_batch_dim(spec: spec_checks.Spec, outer_dims: Sequence[int | None]) -> tf.TensorSpec:
    """Returns an unbounded spec with `outer_dims` in front."""
    return tf.TensorSpec(tf.TensorShape(outer_dims).concatenate(spec.shape), spec.dtype, spec.name)


def specs_from_collect_data_spec(loaded_policy_specs: Mapping[str, Any]) -> dict[str, Any]:
    """Expands the two specs of `policy_specs.pbtxt` to all that a policy declares."""
    data = loaded_policy_specs["collect_data_spec"]
    state = loaded_policy_specs["policy_state_spec"]
    return {
        "collect_data_spec": data,
        "time_step_spec": ts.TimeStep(data.step_type, data.reward, data.discount, data.observation),
        "action_spec": data.action,
        "policy_state_spec": state,
        "info_spec": data.policy_info,
        "policy_step_spec": policy_step.PolicyStep(data.action, state, data.policy_info),
    }


def _add_outer_dims(spec: SpecNest, outer_dims: Sequence[int | None]) -> Nest:
    """Returns the nest `spec` as unbounded tensor specs with `outer_dims` prepended."""
    return tf.nest.map_structure(
        lambda leaf: add_batch_dim(leaf, outer_dims), tensor_spec.from_spec(spec)
    )


def _name_by_dtype(output: tf.Tensor) -> dict[str, tf.Tensor]:
    """Returns `{dtype name: output}`, the flat outputs of the `get_train_step` signature."""
    return {output.dtype.name: output}


def _find_tables(policy: TFPolicy) -> Iterable[private_api.Trackable]:
    """Returns the lookup tables and other trackable resources of `policy`."""
    resource = tf.saved_model.experimental.TrackableResource
    return [x for x in tf.train.TrackableView(policy).descendants() if isinstance(x, resource)]


def _check_arguments(
    policy: TFPolicy, batch_size: object, train_step: object, metadata: Mapping[str, tf.Variable]
) -> None:
    if not (isinstance(policy, tf.Module) and hasattr(policy, "policy_step_spec")):
        raise TypeError(f"PolicySaver needs a TFPolicy, not a {type(policy).__name__}.")
    if batch_size is not None and (not isinstance(batch_size, int) or batch_size < 1):
        raise ValueError(f"batch_size must be None or a positive int, not {batch_size!r}.")
    if train_step is not None and not isinstance(train_step, tf.Variable):
        raise ValueError(f"train_step must be a tf.Variable, not {train_step!r}.")
    for name, variable in metadata.items():
        if not isinstance(name, str) or not isinstance(variable, tf.Variable):
            raise TypeError(f"metadata maps strings to tf.Variables, not {name!r} to {variable!r}.")


def _check_unique_names(spec: SpecNest) -> None:
    """Raises `ValueError` unless every leaf of `spec` has a name, and the names are distinct."""
    names = [leaf.name for leaf in tf.nest.flatten(spec)]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(
            f"Input specs have missing or repeated names ({names}); name them all, or pass "
            "use_nest_path_signatures=True."
        )
