"""The settings that earlier releases stored become today's flags and `RunOptions`."""

import json
import shutil

import pytest

import tfa_ppo
from tests.release.stored_files import STORED
from tfa_ppo._storage import migrations
from tfa_ppo.errors import UserError
from tfa_ppo.training import restore
from tfa_ppo.training.config import PPOConfig, compatibility, flagfile, groups
from tfa_ppo.training.config.run_options import EncodingOptions, RunOptions, TaskOptions
from tfa_ppo.training.multi_run import seeds
from tfa_ppo.training.run_directory import metadata
from tfa_ppo.training.warm_start import sources

OPTIONS = {
    "1.0.0": RunOptions(
        TaskOptions(True, True, True, True), EncodingOptions("float_vectors", False, 1e-8)
    ),
    "1.1.0": RunOptions(TaskOptions(keep_nested_max_cycles=True, round_float64_observations=True)),
}


def copy_run(source, directory, **flags):
    """Copies the stored run `source` to `directory`, with `flags` replaced in its run.json."""
    path = shutil.copytree(STORED / source, directory) / "run.json"
    document = json.loads(path.read_text())
    path.write_text(json.dumps({**document, "flags": document["flags"] | flags}))
    return directory


def read_flags(path):
    return {entry.name: entry.value for entry in flagfile.read(path)}


@pytest.mark.parametrize("release", OPTIONS)
def test_run_gets_options_of_its_release_and_passes_them_to_workers(release):
    config = tfa_ppo.load_run(STORED / release / "graph").config
    assert config._options == OPTIONS[release]
    assert restore.replace_objects_with_text(config)._options == OPTIONS[release]
    worker_config = PPOConfig.from_dict(config.to_flags())
    assert worker_config._options == RunOptions()
    assert (
        compatibility.reconcile_with_chief(worker_config, config._to_json())._options
        == OPTIONS[release]
    )


def test_deleted_flags_are_translated_by_value_and_not_by_release(tmp_path):
    run = copy_run("1.1.0/graph", tmp_path / "run", env_rules_version="1", encoding_version="1")
    assert metadata.read(run)["options"] == OPTIONS["1.0.0"]


def test_group_keeps_its_own_encoding(tmp_path):
    text = '{"speaker": {"hidden_sizes": [3], "encoding_version": 1}}'
    run = tfa_ppo.load_run(copy_run("1.1.0/tasks/groups", tmp_path / "run", group_settings=text))
    assert run.config.group_settings == {"speaker": {"hidden_sizes": [3]}}
    expected = {"speaker": OPTIONS["1.0.0"].encoding, "listener": EncodingOptions()}
    for name, config in groups.create_group_configs(run.config, list(expected)).items():
        assert config._options.encoding == expected[name]
        stored_config = groups.get_stored_group_config(run.config, run.description, name)
        assert stored_config._options.encoding == expected[name]


def test_init_from_copies_encoding_but_not_task():
    config = PPOConfig(env="CartPole-v1", init_from=STORED / "1.0.0/graph")
    options = sources.apply_source_settings(sources.load(config), config)._options
    assert options == RunOptions(encoding=OPTIONS["1.0.0"].encoding)


@pytest.mark.slow
def test_run_saved_to_new_directory_keeps_options(tmp_path):
    tfa_ppo.load_run(STORED / "1.0.0/graph").save(tmp_path / "copy")
    assert tfa_ppo.load_run(tmp_path / "copy").config._options == OPTIONS["1.0.0"]


def test_new_seed_gets_options_of_stored_seeds_which_must_agree(tmp_path):
    copy_run("1.1.0/graph", tmp_path / "seed_0", encoding_version="1")
    flags = metadata.read(tmp_path / "seed_0")["flags"]
    config = PPOConfig.from_dict({**flags, "root_dir": tmp_path})
    options = seeds.MultiSeedTrainer(config, [0, 1], seeds.OverwriteOptions(), None).config._options
    assert options == RunOptions(OPTIONS["1.1.0"].task, OPTIONS["1.0.0"].encoding)
    copy_run("1.1.0/graph", tmp_path / "seed_1", seed="1")
    with pytest.raises(UserError, match="have different options"):
        seeds.MultiSeedTrainer(config, [0, 1], seeds.OverwriteOptions(), None)


def test_study_gets_options_and_loses_deleted_flags():
    terms = {
        "flags": {"seed": "0", "env_rules_version": "", "encoding_version": "1"},
        "space": {"gamma": [0.5], "encoding_version": [1, 2]},
        "defaults": {"gamma": "0.99", "encoding_version": "1"},
    }
    assert migrations.STUDY.migrate(terms, 1) == {
        "flags": {"seed": "0"},
        "space": {"gamma": [0.5]},
        "defaults": {"gamma": "0.99"},
        "fingerprints": {},
        "options": RunOptions(OPTIONS["1.1.0"].task, OPTIONS["1.0.0"].encoding).to_json(),
    }


def test_study_with_warm_start_gets_no_critic_warmup():
    terms = {"flags": {"pretrain_from": "logs"}, "space": {}, "defaults": {}}
    assert migrations.STUDY.migrate(terms, 1)["flags"]["critic_warmup_steps"] == "0"


@pytest.mark.parametrize("version", [1, 2])
def test_flagfile_loses_deleted_flags_and_warns_of_version_1(version, tmp_path, caplog):
    path = tmp_path / "best.flags"
    path.write_text(f"--env_rules_version={version}\n--seed=3\n--encoding_version {version}\n")
    assert read_flags(path) == {"seed": "3"}
    assert ("line 3: --encoding_version=1 is ignored" in caplog.text) == (version == 1)


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ('"encoding_version": 1', {}),
        ("'encoding_version': 1, 'epochs': 2", {"epochs": 2}),
        ('"gamma": 0.5, "encoding_version": 1, "epochs": 2', {"gamma": 0.5, "epochs": 2}),
    ],
)
def test_flagfile_loses_encoding_version_of_group(items, expected, tmp_path):
    path = tmp_path / "groups.flags"
    path.write_text(f'--group_settings={{"a": {{{items}}}, "b": {{"epochs": 3}}}}')
    assert PPOConfig(**read_flags(path)).group_settings == {"a": expected, "b": {"epochs": 3}}


def test_only_flagfile_of_version_1_run_gets_implied_flags(tmp_path):
    path = STORED / "1.0.0/graph/flags.txt"
    assert read_flags(path)["reward_clip"] == "10"
    assert "reward_clip" not in read_flags(shutil.copy(path, tmp_path))


@pytest.mark.parametrize("options", [[], {"task": {"unknown": True}}, {"group_encodings": 1}])
def test_read_raises_for_damaged_options(options, tmp_path):
    metadata.write(tmp_path, {}, {}, None, [])
    path = tmp_path / "run.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "options": options}))
    with pytest.raises(UserError, match="is damaged: invalid options"):
        metadata.read(tmp_path)
