import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import tree

from tfa_ppo.agents.ppo.ppo_clip_agent import PPOClipAgent
from tfa_ppo.environments import graph
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.networks.actor_distribution_network import ActorDistributionNetwork
from tfa_ppo.networks.sequential import Sequential
from tfa_ppo.networks.value_network import ValueNetwork
from tfa_ppo.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tfa_ppo.utils.common import Checkpointer
from tfa_ppo.utils.tensor_normalizer import EMATensorNormalizer, StreamingTensorNormalizer

OPTIMIZERS = [keras.optimizers.Adam, tf_keras.optimizers.Adam, tf.compat.v1.train.AdamOptimizer]


class Model(tf.Module):
    def __init__(self, attribute="layer", units=2, built=True):
        layer = keras.layers.Dense(units)
        if built:
            layer.build((None, 3))
        setattr(self, attribute, layer)

    def train(self, optimizer):
        weights = [weight.value for weight in self.layer.weights]
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((self.layer(tf.ones([1, 3])) - 1) ** 2)
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


@pytest.fixture
def saved(tmp_path):
    """A checkpoint directory with a model and a step count of 7."""
    Checkpointer(tmp_path, model=Model(), step=tf.Variable(7)).save(7)
    return tmp_path


@pytest.mark.parametrize("optimizer_class", OPTIMIZERS[:2])
def test_restored_training_matches_uninterrupted_without_warnings(
    optimizer_class, tmp_path, caplog
):
    model, optimizer = Model(), optimizer_class(0.1)
    model.train(optimizer)
    model.train(optimizer)
    checkpointer = Checkpointer(tmp_path, model=model, optimizer=optimizer)
    assert not checkpointer.checkpoint_exists
    checkpointer.save(2)

    restored, restored_optimizer = Model(), optimizer_class(0.1)
    assert Checkpointer(tmp_path, model=restored, optimizer=restored_optimizer).checkpoint_exists
    gc.collect()
    model.train(optimizer)
    restored.train(restored_optimizer)
    np.testing.assert_array_equal(restored.layer.kernel, model.layer.kernel)
    assert not caplog.messages


@pytest.mark.parametrize("optimizer_class", OPTIMIZERS)
def test_agent_state_is_restored_without_warnings(optimizer_class, tmp_path, caplog):
    def build():
        env = graph.make("CartPole-v1")
        agent = PPOClipAgent(
            env.time_step_spec(),
            env.action_spec(),
            optimizer_class(0.1),
            ActorDistributionNetwork(
                env.observation_spec(), env.action_spec(), fc_layer_params=[4]
            ),
            ValueNetwork(env.observation_spec(), fc_layer_params=[4]),
            importance_ratio_clipping=0.2,
            train_step_counter=tf.Variable(0, dtype=tf.int64, trainable=False),
        )
        buffer = TFUniformReplayBuffer(agent.collect_data_spec, 1, 4)
        return {"agent": agent, "policy": agent.policy, "buffer": buffer, "env": env.variables}

    saved, restored = build(), build()
    state = tree.map_structure(lambda x: x + 1, saved["agent"].get_state())
    saved["agent"].set_state(state)
    Checkpointer(tmp_path, **saved).save(1)
    Checkpointer(tmp_path, **restored)
    tree.map_structure(np.testing.assert_array_equal, restored["agent"].get_state(), state)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: Model(attribute="renamed"), "no value for model/renamed/"),
        (lambda: Model(units=5), r"has shape \(.*5.*\) but \(.*2.*\)"),
    ],
)
def test_unmatched_weights_raise_before_the_step_count_is_restored(saved, model, message):
    step = tf.Variable(0)
    with pytest.raises(UserError, match=message):
        Checkpointer(saved, model=model(), step=step)
    assert step.numpy() == 0


def test_stored_weights_without_live_variable_log_warning(saved, caplog):
    Checkpointer(saved, model=Model("renamed", built=False), step=tf.Variable(0))
    assert "holds model/layer/" in caplog.text


def test_non_weight_variable_without_stored_value_logs_warning(saved, caplog):
    Checkpointer(saved, model=Model(), visits=tf.Variable(3, trainable=False))
    assert "no value for visits" in caplog.text


def test_partial_restore_logs_no_warning(saved, caplog):
    step = tf.Variable(0)
    Checkpointer(saved, step=step).initialize_or_restore().assert_existing_objects_matched()
    assert step.numpy() == 7
    assert not caplog.messages


def test_corrupt_checkpoint_raises_with_path(saved):
    (saved / "ckpt-7.index").write_bytes(b"not a checkpoint")
    with pytest.raises(UserError, match=r"ckpt-7; it may be damaged"):
        Checkpointer(saved, model=Model())


def test_buffer_size_mismatch_raises_before_restore(tmp_path):
    def create_buffer(length):
        return TFUniformReplayBuffer(tf.TensorSpec(()), 1, length)

    Checkpointer(tmp_path, a=tf.Variable(1), buffer=create_buffer(2)).save(1)
    other = tf.Variable(2)
    with pytest.raises(UserError, match=r"buffer/.* has shape .* use another ckpt_dir"):
        Checkpointer(tmp_path, a=other, buffer=create_buffer(3))
    assert other.numpy() == 2


def test_save_raises_for_nonfinite_weights(tmp_path):
    weight = tf.Variable([1.0], name="kernel")
    checkpointer = Checkpointer(tmp_path, weight=weight, best=tf.Variable(-float("inf")))
    checkpointer.save(1)
    weight.assign([float("nan")])
    with pytest.raises(TrainingError, match="kernel"):
        checkpointer.save(2)
    assert checkpointer.manager.latest_checkpoint.endswith("-1")


def restore_value(directory):
    value = tf.Variable([0.0])
    Checkpointer(directory, value=value)
    return value.numpy().item()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def get_expected_names(*steps):
    suffixes = ("data-00000-of-00001", "index")
    return ["checkpoint", *(f"ckpt-{step}.{suffix}" for step in steps for suffix in suffixes)]


@pytest.mark.parametrize("step", [7, 8])
def test_kill_at_each_file_operation_leaves_old_or_new_checkpoint(step, tmp_path, monkeypatch):
    directory, value, snapshots = tmp_path / "live", tf.Variable([1.0]), []
    checkpointer = Checkpointer(directory, 1, value=value)
    checkpointer.save(7)
    value.assign([2.0])

    def take_snapshot():
        snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))

    def wrap_operation(operation):
        return lambda *args, **kwargs: take_snapshot() or operation(*args, **kwargs)

    def write_in_two_stages(self, prefix, options=None):
        (directory / f"ckpt-{step}_temp").mkdir()
        (directory / f"ckpt-{step}.data-00000-of-00001").write_bytes(b"without its index")
        take_snapshot()
        return write(self, prefix, options)

    write = tf.train.Checkpoint._write
    with monkeypatch.context() as patch:
        for name in ("copy", "rename", "remove"):
            patch.setattr(tf.io.gfile, name, wrap_operation(getattr(tf.io.gfile, name)))
        patch.setattr(tf.train.Checkpoint, "_write", write_in_two_stages)
        checkpointer.save(step)
    take_snapshot()

    values = [restore_value(snapshot) for snapshot in snapshots]
    assert set(values) == {1, 2} and values == sorted(values)
    for snapshot in snapshots:
        Checkpointer(snapshot, 1, value=value).save(9)
        assert list_names(snapshot) == get_expected_names(9)


@pytest.mark.parametrize("name", ["run_[64, 64]", "run_*", "run_?", 'run_\\"é'])
def test_glob_characters_in_directory_are_literal(name, tmp_path):
    Checkpointer(tmp_path / "run_6", value=tf.Variable([6.0])).save(0)
    checkpointer = Checkpointer(tmp_path / name, 2, value=tf.Variable([5.0]))
    for step in range(3):
        checkpointer.save(step)
    assert list_names(tmp_path / name) == get_expected_names(1, 2)
    assert (restore_value(tmp_path / name), restore_value(tmp_path / "run_6")) == (5, 6)


def test_concurrent_saves_through_symbolic_link_keep_directory_consistent(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")

    def save_repeatedly(name):
        checkpointer = Checkpointer(tmp_path / name, 1, value=tf.Variable([3.0]))
        for step in (1, 2, 2, 3):
            checkpointer.manager.save(step)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_repeatedly, ["link", "link", "target"]))
    assert (tmp_path / "link").is_symlink()
    assert list_names(tmp_path / "target") == get_expected_names(3)
    reader = tf.train.load_checkpoint(str(tmp_path / "target"))
    assert reader.get_tensor("value/.ATTRIBUTES/VARIABLE_VALUE") == [3]


def test_save_inside_save_raises_instead_of_deadlocking(tmp_path):
    checkpointer = Checkpointer(tmp_path, value=tf.Variable([1.0]))
    checkpointer.save(1)
    callbacks = [lambda: checkpointer.save(3)]
    with pytest.raises(TrainingError, match="already saving"):
        checkpointer.save(2, tf.train.CheckpointOptions(experimental_write_callbacks=callbacks))
    assert list_names(tmp_path) == get_expected_names(1)


def test_flipped_bit_raises_before_any_assignment(tmp_path):
    module = tf.Module()
    module.value = tf.Variable([123.0])
    Checkpointer(tmp_path, first=tf.Variable(1), module=module).save(1)
    path = tmp_path / "ckpt-1.data-00000-of-00001"
    path.write_bytes(
        path.read_bytes().replace(np.float32(123).tobytes(), np.float32(122).tobytes())
    )
    first = tf.Variable(0)
    with pytest.raises(UserError, match=r"module/value .* may be damaged"):
        Checkpointer(tmp_path, first=first, module=module)
    assert first.numpy() == 0


@pytest.mark.parametrize("contents", [b"", b"model_checkpoint_patx: 1", b"\xff"])
def test_damaged_state_file_raises(saved, contents):
    (saved / "checkpoint").write_bytes(contents)
    with pytest.raises(UserError, match="checkpoint; it may be damaged"):
        Checkpointer(saved, model=Model())


@pytest.mark.parametrize("normalizer_class", [StreamingTensorNormalizer, EMATensorNormalizer])
@pytest.mark.parametrize("is_stored", [True, False])
def test_missing_or_extra_normalizer_raises(normalizer_class, is_stored, tmp_path):
    source, target = Model(), Model()
    (source if is_stored else target).scaler = normalizer_class(tf.TensorSpec([3]))
    Checkpointer(tmp_path, model=source).save(1)
    kernel = target.layer.kernel.numpy()
    with pytest.raises(UserError, match=r"scaler.*nothing was restored"):
        Checkpointer(tmp_path, model=target)
    np.testing.assert_array_equal(target.layer.kernel, kernel)


def create_network(*layers):
    network = Sequential(layers, tf.TensorSpec([1]))
    network.create_variables()
    return network


@pytest.mark.parametrize("library", [keras.layers, tf_keras.layers])
@pytest.mark.parametrize(
    ("create_layers", "message"),
    [
        (lambda layers, is_source: [layers.Dense(1) for _ in range(1 + is_source)], "without it"),
        (lambda layers, is_source: [layers.Dense(1, use_bias=is_source)], "with bias"),
        (lambda layers, is_source: [layers.Dense(1, ["relu", "tanh"][is_source])], "activation"),
        (lambda layers, is_source: [layers.Discretization([float(is_source)])], "bin_boundaries"),
        (
            lambda layers, is_source: [layers.Flatten() if is_source else layers.Normalization()],
            "no value for",
        ),
    ],
)
def test_other_layers_raise(library, create_layers, message, tmp_path):
    Checkpointer(tmp_path, network=create_network(*create_layers(library, True))).save(1)
    with pytest.raises(UserError, match=message):
        Checkpointer(tmp_path, network=create_network(*create_layers(library, False)))


def test_layer_that_was_shared_is_restored_to_each_copy(tmp_path):
    shared = keras.layers.Normalization()
    shared.adapt(np.float32([[90], [110]]))
    Checkpointer(tmp_path, actor=create_network(shared), critic=create_network(shared)).save(1)
    actor, critic = (create_network(keras.layers.Normalization()) for _ in range(2))
    Checkpointer(tmp_path, actor=actor, critic=critic)
    assert [network(np.float32([[120]]))[0].numpy().item() for network in (actor, critic)] == [2, 2]


def test_shared_layer_with_two_stored_values_raises(tmp_path):
    Checkpointer(tmp_path, actor=Model(), critic=Model()).save(1)
    shared = Model()
    with pytest.raises(UserError, match="different values for its copies"):
        Checkpointer(tmp_path, actor=shared, critic=shared)
