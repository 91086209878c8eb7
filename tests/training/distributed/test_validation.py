"""Tests cluster resolution and the validation that precedes worker startup."""

import json
import types

import pytest
import tensorflow as tf

from tfa_ppo.cli.main import main
from tfa_ppo.errors import UserError
from tfa_ppo.training.config import PPOConfig, compatibility
from tfa_ppo.training.distributed import cluster_spec
from tfa_ppo.training.engine import loop
from tfa_ppo.training.engine.worker_state import WorkerState
from tfa_ppo.training.runtime import process
from tfa_ppo.training.runtime.stop_signals import StopSignals

A, B, C = (f"127.0.0.1:{port}" for port in (1, 2, 3))


def make_tf_config(job="worker", index=0, **cluster):
    return json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})


def test_chief_is_ranked_before_workers(monkeypatch):
    for job, index, rank in (("chief", 0, 0), ("worker", 0, 1), ("worker", 1, 2)):
        monkeypatch.setenv("TF_CONFIG", make_tf_config(job, index, worker=[B, C], chief=[A]))
        assert cluster_spec.resolve_cluster_spec(PPOConfig()) == cluster_spec.ClusterSpec(
            (A, B, C), rank
        )


@pytest.mark.parametrize("text", ["", "{}", make_tf_config(worker=[A])])
def test_single_task_cluster_resolves_to_none(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert cluster_spec.resolve_cluster_spec(PPOConfig()) is None


def test_local_workers_get_loopback_ports_and_divide_cores(monkeypatch):
    monkeypatch.setattr(process, "get_core_count", lambda: 8)
    spec = cluster_spec.resolve_cluster_spec(PPOConfig(workers=3))
    assert spec.launched and len(set(spec.addresses)) == 3
    assert all(address.startswith("127.0.0.1:") for address in spec.addresses)
    assert [cluster_spec.get_thread_count(PPOConfig(workers=n)) for n in (1, 3, 9)] == [0, 2, 1]
    assert cluster_spec.get_thread_count(PPOConfig(workers=3, threads=5)) == 5


@pytest.mark.parametrize(
    ("text", "settings", "expected_message"),
    [
        ("{cluster", {}, "Cannot read TF_CONFIG"),
        ("[1]", {}, "Cannot read TF_CONFIG"),
        (json.dumps({"cluster": {"worker": [A, B]}}), {}, "Cannot read TF_CONFIG"),
        (make_tf_config(worker=A), {}, "Cannot read TF_CONFIG"),
        (make_tf_config(worker=[A], ps=[B]), {}, "the job 'ps'"),
        (make_tf_config("evaluator", worker=[A, B]), {}, "the job 'evaluator'"),
        (make_tf_config(chief=[A, B], worker=[C]), {}, "2 chiefs"),
        (make_tf_config(worker=[A, "127.0.0.1"]), {}, "host:port"),
        (make_tf_config(worker=[A, A]), {}, "twice"),
        (make_tf_config(index=2, worker=[A, B]), {}, "count from 0"),
        (make_tf_config(worker=[A, B]), {"workers": 3}, "--workers=3 contradicts TF_CONFIG"),
        ("", {"workers": 2, "jit_compile": "loop"}, "loop does not work with workers=2"),
        ("", {"devices": 2, "jit_compile": "loop"}, "loop does not work with devices=2"),
    ],
)
def test_invalid_cluster_spec_raises_descriptive_error(
    monkeypatch, text, settings, expected_message
):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(UserError, match=expected_message):
        cluster_spec.resolve_cluster_spec(PPOConfig(**settings))


def test_train_rejects_seeds_with_tf_config(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TF_CONFIG", make_tf_config(worker=[A, B]))
    assert main(["train", "--env=CartPole-v1", f"--root_dir={tmp_path}", "--seeds=0,1"]) == 2
    assert "--seeds does not work with TF_CONFIG" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["workers", "devices"])
def test_train_rejects_already_initialized_tensorflow(monkeypatch, tmp_path, name):
    if name == "devices" and tf.config.get_visible_devices("GPU"):
        pytest.skip("GPUs need no setting up.")
    monkeypatch.setattr(process, "limit_threads", lambda threads: None)
    tf.constant(0)
    with pytest.raises(UserError, match="TensorFlow has not run yet"):
        loop.train(PPOConfig(env="CartPole-v1", root_dir=tmp_path / "run", **{name: 2}))
    assert not (tmp_path / "run").exists()


def test_worker_rejects_vector_environment_with_mismatched_num_envs():
    import gymnasium

    chief = types.SimpleNamespace(rank=0, size=2)
    config = PPOConfig(
        env=lambda: gymnasium.make_vec("CartPole-v1", 3, "sync"), num_envs=2, workers=2
    )
    with pytest.raises(UserError, match="set num_envs=3"):
        WorkerState(config, chief, StopSignals())


def test_worker_inherits_chief_config_and_rejects_conflicts():
    chief = PPOConfig(env="CartPole-v1", epochs=3, total_steps=999, threads=4).to_flags()
    config = compatibility.reconcile_with_chief(PPOConfig(env="CartPole-v1", threads=2), chief)
    assert (config.epochs, config.total_steps, config.threads) == (3, 999, 2)
    with pytest.raises(UserError, match=r"contradict the chief's: --gamma=0\.5"):
        compatibility.reconcile_with_chief(PPOConfig(env="CartPole-v1", gamma=0.5), chief)
