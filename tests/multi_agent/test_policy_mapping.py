import numpy as np
import pytest

from tests.multi_agent.fake_envs import Nim, open_env_batch
from tfa_ppo._numpy_inference.input_checks import RowError
from tfa_ppo.errors import TrainingError
from tfa_ppo.multi_agent._policy_mapping import PolicyMapping
from tfa_ppo.trajectories.policy_step import PolicyStep


class ConstantPlayer:
    def act(self, time_step, rows, slot_mask):
        return PolicyStep(np.zeros(len(rows), np.int64))


def test_episode_quota_is_independent_of_episode_length():
    stones = iter([1, 7])
    with open_env_batch(lambda: Nim(next(stones)), num_envs=2) as env_batch:
        episodes = PolicyMapping(env_batch, {"policy": ConstantPlayer()}).run_episodes(5)
    assert sorted(episode.length for episode in episodes) == [1, 1, 1, 7, 7]


def test_row_error_names_agent():
    class FailingPlayer:
        def act(self, time_step, rows, slot_mask):
            raise RowError("the mask of ", 1, " is empty, unlike that of environment 0")

    message = "^The mask of agent B in environment 1 is empty, unlike that of environment 0$"
    with open_env_batch(lambda: Nim(first="B"), num_envs=2) as env_batch:
        policy_mapping = PolicyMapping(env_batch, {"policy": FailingPlayer()})
        with pytest.raises(TrainingError, match=message):
            policy_mapping.run_episodes(1)
