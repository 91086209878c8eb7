"""Tests the private TensorFlow and Keras members in use. A failure names the affected feature."""

import ast
import inspect
import re
from pathlib import Path

import keras
import pytest
import tensorflow as tf
import tf_keras
from absl import logging
from tensorflow.core.function.polymorphism import function_type
from tensorflow.python.distribute import collective_all_reduce_strategy, cross_device_utils
from tensorflow.python.eager import context

import tfa_ppo
from tfa_ppo._core import private_api

PACKAGE = Path(tfa_ppo.__file__).parent
PRIVATE_API_FILES = sorted(PACKAGE.glob("_core/private_api/*.py"))


def test_call_flat_accepts_replacement_captures():
    first, second = tf.Variable(2.0), tf.Variable(5.0)
    traced = tf.function(lambda x: x * first).get_concrete_function(tf.TensorSpec([]))
    results = [private_api.call_flat(traced, [tf.ones([])], c) for c in (None, [second.handle])]
    assert results == [2, 5], "Acting, the update and the copies for other devices call this way."


def test_concrete_functions_are_listed():
    function = tf.function(lambda x: x)
    traces = [function.get_concrete_function(tf.TensorSpec([size])) for size in (1, 2)]
    actual = [len(private_api.list_concrete_functions(item)) for item in (function, traces[0])]
    assert actual == [2, 1], "PolicySaver would miss the variables of a registered function."


def test_default_summary_writer_is_returned(tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path))
    with writer.as_default():
        assert private_api.get_summary_writer() is writer, "Summaries in a loss would be dropped."
    assert private_api.get_summary_writer() is None


@pytest.mark.parametrize("jit_compile", [False, True])
def test_xla_context_is_detected(jit_compile):
    traced = tf.function(
        lambda: tf.constant(private_api.is_in_xla_context()), jit_compile=jit_compile
    )
    assert bool(traced()) == jit_compile, "Buffers and agents would put locks and asserts in XLA."


def test_autograph_converts_function_inside_trace_without_autograph():
    def absolute(x):
        return x if x > 0 else -x

    traced = tf.function(lambda x: private_api.convert_with_autograph(absolute)(x), autograph=False)
    assert traced(tf.constant(-1)) == 1, "Users' networks and losses could not branch on tensors."


def test_encoded_specs_preserve_bounds():
    spec = {"a": private_api.BoundedTensorSpec([2], tf.int32, 0, 3)}
    decoded = private_api.decode_structure(private_api.encode_structure(spec))
    assert decoded == spec and decoded["a"].maximum == 3, "Saved policies would lose their specs."


def test_save_context_is_detected(tmp_path):
    in_save_context, module = [], tf.Module()
    assert isinstance(module, private_api.AutoTrackable), "No module's variables would be found."
    assert isinstance(tf.Variable(0), private_api.Trackable), "Buffers could not be checkpointed."
    module.f = tf.function(
        lambda: in_save_context.append(private_api.in_save_context()), input_signature=[]
    )
    tf.saved_model.save(module, str(tmp_path))
    assert any(in_save_context) and not private_api.in_save_context(), (
        "Buffers would be exported wrongly."
    )


def test_keras_tracking_attributes_exist():
    models = [api.Sequential([api.Input((1,)), api.layers.Dense(1)]) for api in (keras, tf_keras)]
    for model in models:
        model.compile("sgd", "mse")
    names = {name for module in (*models, *models[1].layers) for name in vars(module)}
    missing = {*private_api.LAYER_REGISTRIES, *private_api.FIT_ATTRIBUTES} - names
    assert not missing, "Weights would be missed, or stored under other names."
    assert any(name.startswith(private_api.TRACKING_PREFIX) for name in names)
    is_functional = [
        private_api.is_keras_2_graph(item) for item in (models[1], models[1].layers[0])
    ]
    assert is_functional == [True, False], (
        "A Keras 2 model's weights would be stored under other names."
    )


def test_softmax_logits_are_returned():
    logits = tf.constant([[1.0, 2.0]])
    actual = private_api.get_keras_logits(keras.activations.softmax(logits))
    assert actual is logits, "An actor that ends in a softmax would have it applied twice."


def test_keras_2_regularizers_are_returned():
    layer = tf_keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
    layer.build((None, 1))
    losses = [float(loss()) for loss in private_api.get_keras_2_regularizers(layer)]
    assert losses == [pytest.approx(0.01)], "Keras 2 regularizers would be ignored."


@pytest.mark.parametrize(
    "make_optimizer",
    [tf_keras.optimizers.Adam, tf_keras.optimizers.legacy.Adam, tf.compat.v1.train.AdamOptimizer],
)
def test_legacy_optimizer_slots_are_created_once(make_optimizer):
    optimizer, weights = make_optimizer(), [tf.Variable([1.0, 2.0])]
    for _ in range(2):
        private_api.build_legacy_optimizer(optimizer, weights)
    actual = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    assert sum(v.shape == [2] for v in actual) == 2, "Slots would be made inside a compiled loop."


def test_v1_optimizer_learning_rate_is_returned():
    optimizer_classes = (
        tf.compat.v1.train.AdamOptimizer,
        tf.compat.v1.train.GradientDescentOptimizer,
    )
    rates = [
        private_api.get_v1_learning_rate(optimizer_class(0.5))
        for optimizer_class in optimizer_classes
    ]
    assert rates == [0.5, 0.5], "ppo_utils.get_learning_rate would raise."


def test_keras_3_optimizer_updates_and_tracks_raw_variable():
    raw, wrapper, optimizer = tf.Variable(1.0), keras.Variable(0.0), keras.optimizers.SGD(0.5)
    private_api.share_storage(wrapper, raw)
    optimizer.build([wrapper])
    private_api.track_raw_weights(optimizer)
    optimizer.apply_gradients([(tf.ones([]), wrapper)])
    assert raw.numpy() == 0.5, "Raw variables and Keras 2 layers would not be trained."
    tracked = tf.train.TrackableView.children(optimizer)["_trainable_variables"]
    assert tracked[0] is raw, "Stored TensorFlow checkpoints of agents would be incompatible."


def test_distributed_training_members_exist():
    tf.zeros([]) + 1
    assert private_api.is_runtime_initialized(), "A worker would join its cluster too late."
    runtime = context.context()
    inspect.signature(runtime.configure_coordination_service).bind(service_type="")
    inspect.signature(runtime.check_collective_ops_peer_health).bind("task", timeout_in_ms=1)
    inspect.signature(runtime.abort_collective_ops).bind(tf.errors.ABORTED, "message")
    extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
    assert hasattr(extended, "_enable_check_health"), (
        "A disconnected worker would block the others."
    )
    launcher = cross_device_utils.CollectiveReplicaLauncher
    assert hasattr(launcher, "_prefer_unique_instance_key"), (
        "Workers would leak memory with each all-reduce."
    )


def test_strategy_is_suspended_inside_context():
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        with private_api.suspend_strategy():
            assert not tf.distribute.has_strategy()
            assert not isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)
        assert isinstance(tf.Variable(0.0), tf.distribute.DistributedValues)


def test_only_input_name_warning_is_suppressed(monkeypatch, caplog):
    monkeypatch.setattr(function_type, "sanitization_warnings_given", 0)
    with private_api.suppress_input_name_warnings():
        function_type.sanitize_arg_name("0/step_type")
        logging.warning("Another")
    assert caplog.messages == ["Another"], "Saving a policy would warn about each of its inputs."
    function_type.sanitize_arg_name("0/step_type")
    assert len(caplog.messages) == 2


def test_converter_error_lists_unsupported_ops():
    function = tf.function(lambda x: tf.math.bessel_i0e(x), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([1]))
    with pytest.raises(Exception, match="BesselI0e") as error_info:
        tf.lite.TFLiteConverter.from_concrete_functions([traced], function).convert()
    actual = set(private_api.get_unconverted_ops(error_info.value))
    assert actual == {"BesselI0e"}, "A failed export would not name the unsupported op."


def iterate_names(path):
    """Yields the attribute names, string constants and imported names in the file at `path`."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    fragments = {
        fragment for node in nodes if isinstance(node, ast.JoinedStr) for fragment in node.values
    }
    for node in set(nodes) - fragments:  # A fragment of an f-string is not a complete name.
        if isinstance(node, ast.Attribute):
            is_self_attribute = isinstance(node.value, ast.Name) and node.value.id in (
                "self",
                "cls",
            )
            yield from () if is_self_attribute else [node.attr]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_private_members_are_referenced_only_in_private_api():
    private = {
        name
        for path in PRIVATE_API_FILES
        for name in iterate_names(path)
        if re.fullmatch(r"_[a-z]\w+", name)
    }
    assert "_call_flat" in private
    internal = re.compile(
        r"(tensorflow\.python|(tf_)?keras\.src|\w+\.python\.internal)\b|__internal__$"
    )
    actual = [
        f"{path.relative_to(PACKAGE)}: {name}"
        for path in PACKAGE.rglob("*.py")
        if path not in PRIVATE_API_FILES
        for name in iterate_names(path)
        if name in private or internal.match(name)
    ]
    assert not actual, "Move these to _core/private_api, with a test here."
