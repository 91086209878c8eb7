"""An in-process implementation of Reverb's interface. It opens no sockets."""

from tfa_ppo import _lazy as lazy
from tfa_ppo.reverb import checkpointers, item_selectors, platform, rate_limiters, selectors
from tfa_ppo.reverb.client import Client, Writer
from tfa_ppo.reverb.errors import DeadlineExceededError, DeadlockError, ReverbError
from tfa_ppo.reverb.replay_sample import ReplaySample, SampleInfo
from tfa_ppo.reverb.server import Server, Table
from tfa_ppo.reverb.tf_client import TFClient
from tfa_ppo.reverb.timestep_dataset import TimestepDataset
from tfa_ppo.reverb.trajectory_dataset import TrajectoryDataset
from tfa_ppo.reverb.trajectory_writer import TrajectoryColumn, TrajectoryWriter

# Raises an explanatory error for the unsupported names.
__getattr__ = lazy.exports(__name__)
__all__ = [
    "Client",
    "DeadlineExceededError",
    "DeadlockError",
    "ReplaySample",
    "ReverbError",
    "SampleInfo",
    "Server",
    "TFClient",
    "Table",
    "TimestepDataset",
    "TrajectoryColumn",
    "TrajectoryDataset",
    "TrajectoryWriter",
    "Writer",
    "checkpointers",
    "item_selectors",
    "platform",
    "rate_limiters",
    "selectors",
]
