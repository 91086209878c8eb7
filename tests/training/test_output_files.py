"""Tests how `overwrite`, `collect` and log discovery treat the files in a directory."""

import json
import os
import shutil
from pathlib import Path

import pytest
from tensorflow.core.protobuf import saved_model_pb2

import tfa_ppo
from tests.training import fakes
from tests.training.test_loop import train, train_until_crash
from tfa_ppo._logs import sources
from tfa_ppo.errors import UserError
from tfa_ppo.training.run_directory import model_files

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs symbolic links")
STORED = Path(__file__).parents[1] / "release/stored"


@pytest.fixture(autouse=True)
def _change_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stored_run(monkeypatch):
    fakes.install(monkeypatch)
    return shutil.copytree(STORED / "1.1.0/graph", Path("run"))


def overwrite_run():
    config = tfa_ppo.PPOConfig(env="Fake", root_dir="run", total_steps=10)
    tfa_ppo.train(config, verbose=False, overwrite=True)


def write_files(root, names):
    for name in names:
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_text(name)


def write_onnx_model(directory):
    write_files(directory, ["policy.onnx"])
    manifest = {"kind": "tfa_ppo export", "format": "onnx", "group": "red", "step": 7}
    Path(directory, "manifest.json").write_text(json.dumps(manifest))


def list_files(root):
    return {path.relative_to(root).as_posix() for path in Path(root).rglob("*") if path.is_file()}


@pytest.mark.parametrize("release", ["1.0.0", "1.1.0"])
def test_overwrite_removes_only_files_of_previous_run(monkeypatch, release):
    fakes.install(monkeypatch)
    shutil.copytree(STORED / release / "graph", "run")
    shutil.copytree("run/saved_model", "run/export/saved_model")
    write_files("run/export/saved_model", ["assets.extra/checksums.json"])
    for directory in ("7", "red", "red/7"):
        write_onnx_model(f"run/export/onnx/{directory}")
    previous_files = list_files("run") - {"run.json", "flags.txt", "metrics.jsonl"}
    write_onnx_model("run/export/onnx/backup")
    write_files("run/saved_model", ["serve.py", "variables/variables.bak", "assets/notes.txt"])
    write_files("run/saved_model", ["assets.extra/warmup"])
    write_files("run", ["export/results.csv", "export/litert/policy.tflite"])
    write_files("run", ["checkpoints/step-copy.damaged", "events.out.tfevents.copy.tfa_ppo"])
    user_files = list_files("run") - previous_files
    overwrite_run()
    assert list_files("run") >= user_files and list_files("run").isdisjoint(previous_files)
    assert os.listdir("run/export/onnx") == ["backup"]
    model_files.check_replaceable(Path("run/saved_model"))


@pytest.mark.parametrize(
    "link", ["saved_model", "saved_model/variables", "export", "export/onnx", "run.json"]
)
def test_overwrite_changes_nothing_behind_link(stored_run, monkeypatch, link):
    monkeypatch.setattr("tfa_ppo.training.saving.export_policies", lambda *_: None)
    write_onnx_model("run/export/onnx")
    Path("elsewhere").mkdir()
    (stored_run / link).symlink_to((stored_run / link).rename("elsewhere/target").resolve())
    before = fakes.read_contents("elsewhere")
    overwrite_run()
    assert fakes.read_contents("elsewhere") == before


def test_overwrite_rejects_foreign_model_before_training(stored_run):
    (stored_run / "saved_model/manifest.json").unlink()
    before = list_files("run")
    with pytest.raises(UserError, match="saved_model holds something other"):
        overwrite_run()
    assert list_files("run") >= before


def test_user_file_in_saved_model_does_not_prevent_restart(monkeypatch):
    fakes.install(monkeypatch)
    train_until_crash(20, checkpoint_every=1000)
    shutil.rmtree("run/checkpoints", ignore_errors=True)
    write_files("run", ["saved_model/serve.py"])
    assert train().finished


def test_remove_model_removes_only_referenced_assets(stored_run):
    directory, names = stored_run / "saved_model", ["vocabulary.txt", "v" * 200]
    graph = saved_model_pb2.SavedModel()
    for name in names:
        graph.meta_graphs.add().asset_file_def.add(filename=name)
    (directory / "saved_model.pb").write_bytes(graph.SerializeToString())
    write_files(directory / "assets", [*names, "vocabulary"])
    model_files.remove_model(directory)
    assert list_files(directory) == {"assets/vocabulary"}


def test_collect_fills_working_directory():
    Path("lost+found").mkdir()
    tfa_ppo.collect("random", ".", 1, env="CartPole-v1")
    assert list_files(".") == {"collection.json", "policy.tfrecord", "policy.tfrecord.spec"}
    assert sources.find_logs(Path()) == [Path("policy.tfrecord")]


def test_find_follows_links_and_returns_each_log_once_per_group():
    for directory in ("logs/local", "archive", "logs/.staged"):
        write_files(directory, ["red.tfrecord", "red.tfrecord.spec"])
    Path("logs/linked").symlink_to("../archive")
    for suffix in ("", ".spec"):
        Path(f"logs/local/yellow.tfrecord{suffix}").symlink_to(f"red.tfrecord{suffix}")
    expected = [Path("logs/linked/red.tfrecord"), Path("logs/local/red.tfrecord")]
    assert sources.find_logs(Path("logs")) == expected
    expected.append(Path("logs/local/yellow.tfrecord"))
    assert sources.find_logs(Path("logs"), ["red", "yellow"]) == expected
