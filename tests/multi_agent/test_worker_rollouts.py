"""Multi-agent rollouts in workers must be bitwise identical to those of a single process."""

import sys

import numpy as np
import pytest
import tree

from tests.multi_agent.fake_envs import QUICK, Nim, Shifts, Stalemate
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._rollout import worker_dispatch
from tfa_ppo.errors import TrainingError
from tfa_ppo.multi_agent import MultiAgentTrainer
from tfa_ppo.training.config import PPOConfig

pytestmark = pytest.mark.slow

SELF_PLAY = {
    "env": Nim,
    "env_kwargs": {"stones": 7},
    "memory": "lstm",
    "memory_size": 4,
    "groups": {"first": ["A"], "second": ["B"]},
    "opponent_pool_size": 2,
    "snapshot_every": 1,
    "pool_probability": 0.5,
}
VARIABLE_AGENTS = {"env": Shifts, "centralized_critic": True}


@pytest.fixture
def local_steps(monkeypatch):
    """Returns a list with one item for each batch step that this process executes."""
    steps, step = [], MultiAgentBatch.step
    monkeypatch.setattr(MultiAgentBatch, "step", lambda *args: steps.append(1) or step(*args))
    return steps


def collect_iterations(settings, env_workers):
    """Returns the metrics and rollouts of two iterations without updates, and the final state."""
    config = PPOConfig(
        **QUICK | settings | {"num_envs": 5, "rollout_steps": 23}, env_workers=env_workers
    )
    with MultiAgentTrainer(config) as trainer:
        rollouts, rollout_loop = [], trainer._multi_agent_rollouts
        rollout_loop._update = lambda _, blocks: rollouts.append(blocks)
        summaries = []
        for _ in range(2):
            rollout_loop.collect_and_update(np.float32(0))
            summaries.append(rollout_loop.summarize())
        if env_workers:
            assert not any(rollout_loop.env_batch.map_envs(lambda _: "tensorflow" in sys.modules))
        return summaries, rollouts, trainer.get_state()


def assert_nests_equal(first, second):
    tree.map_structure(np.testing.assert_array_equal, first, second)


@pytest.mark.parametrize("settings", [SELF_PLAY, VARIABLE_AGENTS], ids=["turns", "parallel"])
def test_worker_rollouts_and_state_match_single_process(settings, local_steps, monkeypatch):
    *expected, state = collect_iterations(settings, 0)
    assert len(local_steps) == 46 and all(summary.episodes for summary in expected[0])
    local_steps.clear()
    # Each rollout is then two jobs, and three steps in the parent process.
    monkeypatch.setattr(
        worker_dispatch, "get_job_step_count", lambda step_count, _: 10 * (step_count >= 10)
    )
    *actual, worker_state = collect_iterations(settings, 2)
    assert len(local_steps) == 6
    assert_nests_equal(expected, actual)
    assert_nests_equal(state, worker_state)


def test_worker_error_names_agent_and_environment():
    with pytest.raises(TrainingError, match=r"agent B in environment 3 allows no action"):
        collect_iterations({"env": Stalemate}, 2)
