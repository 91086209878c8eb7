"""The writer and the loader of each export format."""

import contextlib
import io
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfa_ppo._core import importing, private_api
from tfa_ppo.errors import UserError
from tfa_ppo.policies._signatures import ConcreteFunction
from tfa_ppo.policies.policy_saver import PolicySaver
from tfa_ppo.training.export._interface import Interface

Arrays = Mapping[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]

_ONNX_OPSET = 17


class Format(NamedTuple):
    """An export format.

    Attributes:
        write: `write(interface, directory, step)` saves a model and returns its traced signatures.
        load: Loads the model in a directory, as a function from named inputs to named outputs.
        modules: The optional modules that the format requires.
    """

    write: Callable[[Interface, Path, int], dict[str, ConcreteFunction]]
    load: Callable[[Path], Runner]
    modules: tuple[str, ...] = ()


def require_packages(format_name: str) -> None:
    """Raises a `UserError` unless the packages for `format_name` are installed."""
    for module in FORMATS[format_name].modules:
        importing.import_optional_module(module, format_name)


def _create_saver(interface: Interface, step: int) -> PolicySaver:
    """Returns a `PolicySaver` of the greedy policy, with `step` as its train step."""
    train_step = tf.Variable(step, dtype=tf.int64, trainable=False, name="train_step")
    return PolicySaver(interface.policy, train_step=train_step, save_distribution=False)


def _write_saved_model(
    interface: Interface, directory: Path, step: int
) -> dict[str, ConcreteFunction]:
    """Saves the greedy policy with all serving signatures in `directory`, and returns those."""
    saver, signatures = _create_saver(interface, step), interface.trace_signatures()
    saver.signatures.update(signatures)
    saver.save(directory, _create_save_options())
    return signatures


def _create_save_options() -> tf.saved_model.SaveOptions:
    return tf.saved_model.SaveOptions(experimental_custom_gradients=False)


def has_glob_characters(directory: Path) -> bool:
    """Returns whether TensorFlow, which treats paths as globs, cannot load from `directory`."""
    return any(character in directory.as_posix() for character in "[\\")


def _load_saved_model(directory: Path) -> Runner:
    """Returns a function that runs the `serving_default` signature in `directory` on arrays."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        if has_glob_characters(directory):
            directory = shutil.copytree(directory, Path(temporary_directory, "model"))
        with _suppress_converter_output():  # TensorFlow warns that swish has no saved gradient.
            model = tf.saved_model.load(str(directory))

    def run(inputs: Arrays) -> Arrays:
        tensors = {name: tf.constant(x) for name, x in inputs.items()}
        return {k: x.numpy() for k, x in model.signatures["serving_default"](**tensors).items()}

    return run


def _write_litert(interface: Interface, directory: Path, step: int) -> dict[str, ConcreteFunction]:
    """Writes `policy.tflite` with only `serving_default`, and returns that signature by name."""
    if names := interface.get_float64_inputs():
        raise UserError(
            f"litert cannot hold this policy: the input {', '.join(names)} requires float64 "
            "arithmetic, which LiteRT lacks. Export it as saved_model or onnx."
        )
    saver, signatures = (
        _create_saver(interface, step),
        {"serving_default": interface.trace_greedy_function()},
    )
    saver.signatures.clear()
    saver.signatures.update(signatures)
    with tempfile.TemporaryDirectory() as saved_model_directory, _suppress_converter_output():
        saver.save(saved_model_directory, _create_save_options())
        converter = tf.lite.TFLiteConverter.from_saved_model(saved_model_directory)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
        try:
            model = converter.convert()
        except Exception as error:  # The converter's exception class is not public.
            raise _create_conversion_error(
                "litert", private_api.get_unconverted_ops(error), error
            ) from error
    (directory / "policy.tflite").write_bytes(model)
    return signatures


def _load_litert(directory: Path) -> Runner:
    runtime = importing.import_optional_module("ai_edge_litert.interpreter", "litert")
    interpreter = runtime.Interpreter(model_content=(directory / "policy.tflite").read_bytes())
    run = interpreter.get_signature_runner("serving_default")
    return lambda inputs: run(**inputs)


def _write_onnx(interface: Interface, directory: Path, step: int) -> dict[str, ConcreteFunction]:
    """Writes the greedy function as `policy.onnx`, and returns it as `serving_default`."""
    onnx, tf2onnx = (
        importing.import_optional_module("onnx", "onnx"),
        importing.import_optional_module("tf2onnx", "onnx"),
    )
    greedy, specs = interface.trace_greedy_function(), interface.get_input_specs()
    function = tf.function(lambda *leaves: greedy(*leaves), autograph=False)
    try:
        with _suppress_converter_output():
            model, _ = tf2onnx.convert.from_function(function, specs, opset=_ONNX_OPSET)
    except Exception as error:  # tf2onnx propagates any exception of its op handlers.
        raise _create_conversion_error("onnx", [], error) from error
    # tf2onnx leaves an op that it cannot convert in the graph as it is.
    unsupported_ops = [
        n.op_type for n in model.graph.node if not onnx.defs.has(n.op_type, n.domain)
    ]
    if unsupported_ops:
        raise _create_conversion_error("onnx", unsupported_ops, None)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    (directory / "policy.onnx").write_bytes(model.SerializeToString())
    return {"serving_default": greedy}


def _load_onnx(directory: Path) -> Runner:
    runtime = importing.import_optional_module("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    session = runtime.InferenceSession(directory / "policy.onnx", options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, dict(inputs)), strict=True))


def _create_conversion_error(
    format_name: str, unsupported_ops: list[str], error: Exception | None
) -> UserError:
    reason = (
        f"it has no op for {', '.join(sorted(set(unsupported_ops)))}"
        if unsupported_ops
        else summarize_error(error)
    )
    return UserError(f"{format_name} cannot hold this policy: {reason}. Export it as saved_model.")


def summarize_error(error: Exception | None) -> str:
    """Returns the first line of a converter's or runtime's `error`, up to 300 characters."""
    return (str(error).strip() or repr(error)).splitlines()[0][:300].rstrip(".")


@contextlib.contextmanager
def _suppress_converter_output() -> Iterator[None]:
    """Suppresses the converters' stdout, logs and warnings. Their failures are still raised."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


FORMATS = {
    "saved_model": Format(_write_saved_model, _load_saved_model),
    "litert": Format(_write_litert, _load_litert, ("ai_edge_litert",)),
    "onnx": Format(_write_onnx, _load_onnx, ("tf2onnx", "onnxruntime")),
}
