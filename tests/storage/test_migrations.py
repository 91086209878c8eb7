import json

import pytest

from tests.release.stored_files import STORED
from tfa_ppo._storage import migrations, state_file, versioned_json
from tfa_ppo._storage.checkpoint_schema import Checkpoint, TrainerState
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.errors import UserError
from tfa_ppo.training.run_directory.checkpoints import Checkpoints

STEPS = (
    lambda state: state | {"applied": [*state["applied"], 1]},
    lambda state: state | {"applied": [*state["applied"], 2]},
)


def write_json(path, state, file_format):
    path.write_text(json.dumps(versioned_json.create_header(file_format) | state))


CONTAINERS = pytest.mark.parametrize(
    ("write", "read"), [(state_file.save, state_file.load), (write_json, versioned_json.read)]
)


@CONTAINERS
@pytest.mark.parametrize(("version", "expected"), [(1, [1, 2]), (2, [2]), (3, [])])
def test_load_applies_later_migrations_in_memory(tmp_path, write, read, version, expected):
    path = tmp_path / "file"
    write(path, {"applied": []}, FileFormat("test", STEPS[: version - 1]))
    stored_bytes = path.read_bytes()
    assert read(path, FileFormat("test", STEPS))["applied"] == expected
    assert path.read_bytes() == stored_bytes


@CONTAINERS
def test_load_rejects_newer_version(tmp_path, write, read):
    write(tmp_path / "file", {}, FileFormat("test", STEPS))
    with pytest.raises(UserError, match="has test format 3, but this tfa_ppo reads up to 2"):
        read(tmp_path / "file", FileFormat("test", STEPS[:1]))


@pytest.mark.parametrize("version", [0, None, "1", 1.0, True])
def test_check_version_rejects_invalid_version(version):
    with pytest.raises(UserError, match="has test format"):
        FileFormat("test").check_version(version, "The file")


def test_migration_error_does_not_fall_back_to_older_checkpoint(tmp_path, monkeypatch):
    checkpoints = Checkpoints(tmp_path)
    state_file.save(checkpoints.path(1), {"applied": []}, FileFormat("checkpoint"))
    state_file.save(checkpoints.path(2), {}, FileFormat("checkpoint"))
    monkeypatch.setattr(migrations, "CHECKPOINT", FileFormat("checkpoint", STEPS))
    with pytest.raises(KeyError, match="while migrating checkpoint format 1"):
        checkpoints.load_newest()


@pytest.mark.parametrize(
    "path", sorted(STORED.rglob("step-*.ckpt")), ids=lambda path: str(path.relative_to(STORED))
)
def test_released_checkpoint_matches_schema_after_migration(path):
    checkpoint = state_file.load(path, migrations.CHECKPOINT)
    assert Checkpoint.__required_keys__ <= checkpoint.keys() <= Checkpoint.__annotations__.keys()
    for state in (checkpoint["learner"], *checkpoint["learner"].get("workers", ())):
        assert {"agents", "env_calls"} <= state.keys() <= TrainerState.__annotations__.keys()
        assert ("step" in state) == ("global_random" in checkpoint)


def test_trainer_migration_preserves_existing_values():
    game = {"paid_by_last": {0: 1.0}, "attributes": {"env": {}}}
    state = {"step": 8, "env_calls": ["call"], "arena": {"steps": 4, "games": [game]}}
    assert migrations.checkpoint.migrate_trainer_state(state) == state


def test_checkpoint_with_undoable_evaluation_keeps_the_evaluation(tmp_path):
    stored = {"metrics": {"eval_return": 1.0}, "if_extended": {"metrics": {}}, "learner": {}}
    state_file.save(tmp_path / "file", stored, FileFormat("checkpoint"))
    checkpoint = state_file.load(tmp_path / "file", migrations.CHECKPOINT)
    assert checkpoint["metrics"] == {"eval_return": 1.0} and "if_extended" not in checkpoint


def test_format_names_are_unique():
    names = [value.name for value in vars(migrations).values() if isinstance(value, FileFormat)]
    assert len(set(names)) == len(names) > 1
