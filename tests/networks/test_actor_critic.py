import math

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfa_ppo._core import model_variables
from tfa_ppo.distributions import masks, ops
from tfa_ppo.errors import UserError
from tfa_ppo.networks import actor_critic
from tfa_ppo.specs import tensor_spec
from tfa_ppo.specs.array_spec import ArraySpec, BoundedArraySpec
from tfa_ppo.utils import common

VECTOR_SPEC = ArraySpec([4], np.float32)
DISCRETE_SPEC = BoundedArraySpec([], np.int64, 0, 2)


def sample_inputs(spec, *outer):
    generator = np.random.default_rng(0)

    def sample_leaf(leaf_spec):
        low, high = getattr(leaf_spec, "minimum", -1), getattr(leaf_spec, "maximum", 1)
        return (
            generator.uniform(low, high, (*outer, *leaf_spec.shape))
            .round(2)
            .astype(leaf_spec.dtype)
        )

    return tf.nest.map_structure(sample_leaf, spec)


def test_initial_weights_are_orthogonal_with_the_documented_gains():
    actor, critic = actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC, hidden_sizes=(8, 8))
    for net, path, gain in [
        (actor, "trunk/hidden/1/kernel", math.sqrt(2)),
        (actor, "outputs/0/kernel", 0.01),
        (critic, "output/kernel", 1),
    ]:
        kernel = model_variables.get_variables_by_path(net)[path].numpy() / gain
        np.testing.assert_allclose(kernel.T @ kernel, np.eye(kernel.shape[1]), atol=1e-5)


def test_layer_norm_critic_matches_numpy_reference():
    _, critic = actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC, hidden_sizes=(8, 5), layer_norm=True)
    weights = {
        path: variable.numpy()
        for path, variable in model_variables.get_variables_by_path(critic).items()
    }
    features = observation = 30 * sample_inputs(VECTOR_SPEC, 6)
    for layer in ("trunk/hidden/0", "trunk/hidden/1"):
        sums = features @ weights[f"{layer}/kernel"]
        features = np.tanh(sums / np.sqrt(np.mean(sums**2, -1, keepdims=True) + 1e-5))
    expected = features @ weights["output/kernel"]
    np.testing.assert_allclose(critic(observation)[0], expected[:, 0], atol=1e-5)


@pytest.mark.parametrize("layer_norm_values", [(False, True), (True, False)])
def test_restore_with_different_layer_norm_raises(tmp_path, layer_norm_values):
    saved, other = (
        actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC, layer_norm=layer_norm)[1]
        for layer_norm in layer_norm_values
    )
    state = model_variables.get_state(model_variables.get_variables_by_path(saved))
    with pytest.raises(UserError, match="layer_norm"):
        model_variables.set_state(model_variables.get_variables_by_path(other), state)
    common.Checkpointer(tmp_path, critic=saved).save(1)
    assert common.Checkpointer(tmp_path, critic=saved).checkpoint_exists
    with pytest.raises(UserError, match="layer_norm"):
        common.Checkpointer(tmp_path, critic=other)


def test_seed_determines_initial_weights():
    def build_kernels(seed):
        nets = actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC, memory="gru", seed=seed)
        return [kernel.numpy() for kernel in model_variables.get_kernels(nets)]

    for first, repeated, other in zip(
        build_kernels(0), build_kernels(0), build_kernels(1), strict=True
    ):
        assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_gaussians_are_centered_and_scaled_only_for_finite_bounds():
    spec = BoundedArraySpec([3], np.float32, [2, -np.inf, 0], [10, np.inf, np.inf])
    actor, _ = actor_critic.build(VECTOR_SPEC, spec, log_std_init=math.log(0.5))
    stored = ops.parameters(actor(np.zeros((1, 4)))[0], 1)
    np.testing.assert_allclose(stored["loc"], [[6, 0, 0]])
    np.testing.assert_allclose(stored["scale"], [[2, 0.5, 0.5]], rtol=1e-6)


@pytest.mark.parametrize("outer", [(), (3,), (3, 2)])
def test_nested_actions_match_spec_shapes_and_dtypes(outer):
    spec = {
        "bits": BoundedArraySpec([2, 2], np.int8, 0, 1),
        "rest": (BoundedArraySpec([], np.float32, -1, 1), ArraySpec([2, 3], np.float32)),
        "shifted": BoundedArraySpec([2], np.int64, [-1, 5], [1, 6]),
    }
    actor, critic = actor_critic.build(VECTOR_SPEC, spec)
    distributions, _ = actor(sample_inputs(VECTOR_SPEC, *outer))
    action = ops.sample(distributions, [0, 0])
    for value, leaf in zip(tf.nest.flatten(action), tf.nest.flatten(spec), strict=True):
        assert value.shape == outer + leaf.shape and value.dtype == leaf.dtype
    assert ops.log_prob(distributions, action, len(outer)).shape == outer
    assert critic(sample_inputs(VECTOR_SPEC, *outer))[0].shape == outer


@pytest.mark.parametrize(
    ("spec", "value", "features"),
    [
        (ArraySpec([2, 2], np.float64), [[1, 2], [3, 400]], [1, 2, 3, 400]),
        (BoundedArraySpec([], np.int64, 5, 7), 6, [0, 1, 0]),
        (BoundedArraySpec([2], np.int32, 0, [1, 2]), [0, 2], [1, 0, 0, 0, 1]),
        (BoundedArraySpec([2], np.int8, 0, 1), [1, 0], [1, 0]),
        (ArraySpec([], bool), True, [1]),
        (ArraySpec([2], np.uint8), [51, 255], [0.2, 1]),
        (ArraySpec([2], np.int32), [-9, 999], [-math.log(10), math.log(1000)]),
    ],
)
def test_observation_fields_are_encoded_by_dtype_and_bounds(spec, value, features):
    actor, _ = actor_critic.build(spec, DISCRETE_SPEC, hidden_sizes=())
    np.testing.assert_allclose(actor.trunk(np.array([value], spec.dtype))[0], [features], 1e-6)


@pytest.mark.parametrize("nest", [list, tuple, lambda x: dict(zip("ab", x, strict=True))])
def test_list_tuple_and_dict_fields_are_concatenated(nest):
    spec = nest([ArraySpec([2], np.float32), ArraySpec([3], np.float32)])
    actor, _ = actor_critic.build(spec, DISCRETE_SPEC, hidden_sizes=())
    features, _ = actor.trunk(nest([np.zeros((1, 2)), np.ones((1, 3))]))
    np.testing.assert_array_equal(features, [[0, 0, 1, 1, 1]])


def test_shape_mismatch_error_names_field_and_both_shapes():
    actor, _ = actor_critic.build({"pos": ArraySpec([3], np.float32)}, DISCRETE_SPEC)
    with pytest.raises(UserError, match=r"pos.*\(1, 4\).*\(3,\)"):
        actor({"pos": np.zeros((1, 4))})


@pytest.mark.parametrize(
    ("shape", "dtype", "first_kernel"),
    [
        ((3, 3, 2), np.int8, (3, 3, 2, 32)),
        ((6, 7, 2), np.int8, (3, 3, 2, 32)),
        ((46, 9, 9), np.float32, (3, 3, 46, 32)),
        ((8, 8, 111), np.int8, (3, 3, 111, 32)),
        ((24, 24), np.uint8, (4, 4, 1, 32)),
        ((4, 84, 84), np.uint8, (8, 8, 4, 32)),
        ((2, 40, 50, 3), np.uint8, (8, 8, 6, 32)),
    ],
)
def test_cnn_kernel_shape_depends_on_image_shape(shape, dtype, first_kernel):
    spec = BoundedArraySpec(shape, dtype, 0, 1)
    actor, _ = actor_critic.build(spec, DISCRETE_SPEC, hidden_sizes=(4,), shared_trunk=True)
    assert model_variables.get_kernels(actor.trunk)[0].shape == first_kernel


def test_channels_first_and_last_give_the_same_features():
    pixels = sample_inputs(BoundedArraySpec((3, 6, 7), np.uint8, 0, 255), 2, 2)
    features = [
        actor_critic.build(ArraySpec(x.shape[2:], np.uint8), DISCRETE_SPEC)[0].trunk(x)[0]
        for x in (pixels, np.moveaxis(pixels, 2, -1))
    ]
    np.testing.assert_allclose(*features, atol=1e-6)
    assert not actor_critic.is_image(ArraySpec((3, 4, 5), np.float32))


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_compiled_unroll_matches_single_steps_and_resets_state_at_first(memory):
    _, critic = actor_critic.build(
        VECTOR_SPEC, DISCRETE_SPEC, hidden_sizes=(), memory=memory, memory_size=3
    )
    observations = tf.constant(sample_inputs(VECTOR_SPEC, 2, 4))
    step_types = tf.constant([[1, 2, 0, 1], [1, 1, 1, 1]])
    initial_state = tf.nest.map_structure(lambda x: x + 0.5, critic.get_initial_state(2))

    def run_stepwise(x):
        state, values = initial_state, []
        for t in range(4):
            value, state = critic(x[:, t], step_types[:, t], state)
            values.append(value)
        return tf.stack(values, 1), state

    def run_with_gradients(run, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            values, state = run(x)
            last = values[:, -1]
        return values, state, tape.gradient(last, [x, *critic.trainable_variables])

    def run_unrolled(x):
        return run_with_gradients(lambda x: critic(x, step_types, initial_state), x)

    result = tf.function(run_unrolled, jit_compile=True, autograph=False)(observations)
    expected = run_with_gradients(run_stepwise, observations)
    for actual_leaf, expected_leaf in zip(
        tf.nest.flatten(result), tf.nest.flatten(expected), strict=True
    ):
        np.testing.assert_allclose(actual_leaf, expected_leaf, atol=1e-5)
    influence = np.abs(result[2][0]).sum(-1) > 0
    np.testing.assert_array_equal(influence, [[0, 0, 1, 1], [1, 1, 1, 1]])


def test_one_recurrent_step_builds_no_control_flow():
    actor, _ = actor_critic.build(VECTOR_SPEC, DISCRETE_SPEC, memory="lstm")
    act = tf.function(lambda *x: ops.sample(actor(*x)[0], [0, 0]), autograph=False)
    graph = act.get_concrete_function(
        tf.zeros([2, 4]), tf.zeros([2], tf.int32), actor.get_initial_state(2)
    ).graph
    op_types = " ".join(op.type for op in graph.get_operations())
    assert "MatMul" in op_types
    assert not any(op_name in op_types for op_name in ("While", "If", "TensorList", "Reshape"))


def test_shared_trunk_is_used_by_actor_and_critic():
    actor, critic = actor_critic.build(
        VECTOR_SPEC, DISCRETE_SPEC, hidden_sizes=(8,), shared_trunk=True
    )
    assert len(model_variables.collect_variables(actor, critic)) == 6
    x = sample_inputs(VECTOR_SPEC, 3)
    np.testing.assert_array_equal(critic.head(actor.trunk(x)[0]), critic(x)[0])


def test_only_critic_reads_critic_observation_key():
    spec = {"observation": VECTOR_SPEC, "state": VECTOR_SPEC}
    actor, critic = actor_critic.build(spec, DISCRETE_SPEC, critic_observation_key="state")
    x = sample_inputs(spec, 2)
    np.testing.assert_array_equal(
        actor(x)[0].logits, actor({"observation": x["observation"]})[0].logits
    )
    assert np.all(critic(x)[0] != critic({**x, "state": x["state"] + 1})[0])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"memory": "rnn"}, "memory is 'rnn'"),
        ({"hidden_sizes": (0,)}, "must be positive"),
        ({"action_spec": ArraySpec([], np.int32)}, "no bounds"),
        ({"action_spec": BoundedArraySpec([], np.int32, 0, 2**30)}, "too many"),
        ({"action_spec": {"fire": ArraySpec([], bool)}}, "fire"),
        ({"observation_spec": {"text": tensor_spec.TensorSpec([], tf.string)}}, "text"),
        ({"critic_observation_key": "state"}, "not a key"),
    ],
)
def test_invalid_build_arguments_raise_with_name(overrides, message):
    with pytest.raises(UserError, match=message):
        actor_critic.build(
            **{"observation_spec": VECTOR_SPEC, "action_spec": DISCRETE_SPEC, **overrides}
        )


@pytest.mark.parametrize("target", ["tflite", "onnx"])
def test_masked_recurrent_greedy_step_converts_with_standard_ops(target):
    spec = {
        "board": BoundedArraySpec([2, 3, 3], np.int8, 0, 1),
        "counts": BoundedArraySpec([2], np.int32, 0, [2, 3]),
    }
    action_spec = tensor_spec.BoundedTensorSpec([2], tf.int32, 1, [2, 3])
    actor, _ = actor_critic.build(spec, action_spec, hidden_sizes=(8,), memory="gru")
    generator = np.random.default_rng(0)
    board, counts = (
        generator.integers(0, 2, (20, *s.shape), s.dtype) for s in tf.nest.flatten(spec)
    )
    mask = generator.integers(0, 2, (20, 5), np.int8)

    @tf.function(autograph=False)
    def compute_greedy_action(board, counts, mask):
        distribution, _ = actor({"board": board, "counts": counts}, tf.zeros([20], tf.int32))
        return ops.mode(masks.apply(distribution, mask, action_spec, 1))

    inputs = {"board": board, "counts": counts, "mask": mask}
    signature = [tf.TensorSpec(x.shape, x.dtype, name) for name, x in inputs.items()]
    if target == "tflite":
        runtime = pytest.importorskip("ai_edge_litert.interpreter")
        frozen = convert_variables_to_constants_v2(
            compute_greedy_action.get_concrete_function(*signature)
        )
        model = tf.lite.TFLiteConverter.from_concrete_functions([frozen], tf.Module()).convert()
        (action,) = (
            runtime.Interpreter(model_content=model).get_signature_runner()(**inputs).values()
        )
    else:
        runtime, tf2onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("tf2onnx")
        model, _ = tf2onnx.convert.from_function(compute_greedy_action, signature)
        (action,) = runtime.InferenceSession(model.SerializeToString()).run(None, inputs)
    np.testing.assert_array_equal(action, compute_greedy_action(**inputs))
