"""The registry of stored formats, and the only package that knows about earlier releases.

To change a format, append a pure function to its `migrations`, which increments its version.
Migrations run in memory on load; only a later save writes the current version.
"""

from tfa_ppo._storage.migrations import checkpoint, replay_buffer, reverb_checkpoint, settings
from tfa_ppo._storage.migrations.file_format import FileFormat

# Formats of `state_file`.
CHECKPOINT = FileFormat("checkpoint", (checkpoint.migrate_version_1,))
NUMPY_STATE = FileFormat("numpy_state")
REPLAY_BUFFER = FileFormat("replay_buffer", (replay_buffer.migrate_version_1,))
REPLAY_BUFFER_TABLE = FileFormat("table of a replay buffer")
REVERB_CHECKPOINT = FileFormat("reverb_checkpoint", (reverb_checkpoint.migrate_version_1,))
STEPWISE_AGENT = FileFormat(
    "stepwise agent", (settings.migrate_stepwise_version_1, settings.migrate_stepwise_version_2)
)
WORKER_MESSAGE = FileFormat("message between workers")

# A result of `get_state` that stores its own version.
ENVIRONMENT_STATE = FileFormat("environment state", (checkpoint.migrate_environment_version_1,))

# A user attribute of an Optuna study.
STUDY = FileFormat("study", (settings.migrate_study_version_1,))

# Formats of `versioned_json`.
COLLECTION = FileFormat("collection")
RUN_METADATA = FileFormat(
    "run folder", (settings.migrate_run_version_1, settings.migrate_run_version_2)
)
SEEDS_SUMMARY = FileFormat("summary of seeds")
TUNING_DIRECTORY = FileFormat("tuning folder")
