"""Trains, checks and evaluates policies with entity actions and conditional masks."""

import contextlib
import copy

import gymnasium
import numpy as np
import pytest
import tree
from gymnasium import spaces

import tfa_ppo
from tests.training.dispatch_env import Dispatch
from tfa_ppo._numpy_inference.host_policy import HostPolicy
from tfa_ppo.environments.check import check
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.components import environments
from tfa_ppo.training.engine import trainer_factory

SMALL_SETTINGS = {"hidden_sizes": (8,), "entity_size": 8, "jit_compile": "off"}


class LabelEnv(gymnasium.Env):
    """Rewards the class and the size of the selected item, in episodes of one step.

    The observation is constant, and the mask, which the networks do not read, allows one random
    item. So a policy that is not conditioned on the selection has an expected return of at most 0.
    """

    observation_space = spaces.Box(-1, 1, (3, 2))
    action_space = spaces.Dict(
        item=spaces.Discrete(3), label=spaces.Discrete(2), size=spaces.Box(-1, 1, ())
    )
    items = np.float32([[1, -0.5], [0, 0], [1, 0.5]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.index = 2 * int(self.np_random.integers(2))
        mask = {"item": np.arange(3) == self.index, "label": np.ones(2, bool)}
        return self.items, {"action_mask": mask}

    def step(self, action):
        assert action["item"] == self.index
        size_error = abs(action["size"] - self.items[self.index, 1])
        return self.items, float(action["label"] == self.index // 2) - size_error, True, False, {}


class TransferEnv(gymnasium.Env):
    """Selects two different present rows. Only the observation shows which rows are absent."""

    observation_space = spaces.Dict(rows=spaces.Box(0, 500, (4, 2)))
    action_space = spaces.Dict(
        amount=spaces.Box(-0.1, 0.1, (2,)),
        destination=spaces.Discrete(4),
        source=spaces.Discrete(4, start=1),
    )

    def __init__(self, present_count=3):
        self.present_count = present_count

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), self.get_info()

    def step(self, action):
        source, destination = action["source"] - 1, action["destination"]
        assert self.presence[[source, destination]].all()
        assert destination not in (source, (source + 1) % 4)
        reward = float(self.rows[source, 0] * action["amount"][0])
        return (
            self.sample_observation(),
            reward,
            self.np_random.random() < 0.2,
            False,
            self.get_info(),
        )

    def sample_observation(self):
        self.presence = self.np_random.permutation(4) < self.present_count
        self.rows = np.float32(self.np_random.uniform(1, 500, (4, 2)) * self.presence[:, None])
        return {"rows": self.rows}

    def get_info(self):
        destinations = 1 - np.eye(4, dtype=int) - np.roll(np.eye(4, dtype=int), 1, 1)
        return {"action_mask": {"source": [1] * 4, "destination": destinations.tolist()}}


def create_trainer(**settings):
    config = tfa_ppo.PPOConfig(
        env=TransferEnv, num_envs=2, rollout_steps=24, **SMALL_SETTINGS, **settings
    )
    return contextlib.closing(trainer_factory.create_trainer(config))


def test_conditioned_heads_solve_task_that_independent_heads_cannot():
    config = tfa_ppo.PPOConfig(
        env=LabelEnv,
        entity_actions=("item:observation",),
        total_steps=4_000,
        rollout_steps=32,
        epochs=4,
        learning_rate=1e-2,
        **SMALL_SETTINGS,
    )
    run = tfa_ppo.train(config)
    assert run.evaluate(episodes=20)["mean_return"] > 0.8
    mask = {"item": [0, 1, 0], "label": [1, 1]}
    with pytest.raises(UserError, match="allows no action"):
        run.predict(LabelEnv.items, action_mask=mask)


def test_actions_are_legal_and_initial_ratio_is_one():
    settings = {
        "entity_actions": ("destination:rows", "source:rows"),  # The reverse of the mask's order.
        "frame_stack": 2,
        "memory": "gru",
        "memory_size": 4,
        "sequence_length": 5,
        "shared_trunk": True,
        "noise_correlation": 0.9,
    }
    update = {"epochs": 1, "batch_size": 1000, "learning_rate": 0.1, "epsilon_clip": 1e-4}
    with create_trainer(**update, **settings) as trainer:
        for _ in range(4):
            metrics = trainer.train_one_step()
            assert (metrics["gradient_steps"], metrics["clip_fraction"]) == (1, 0)
            assert metrics["gradient_norm"] > 0
        assert HostPolicy(trainer.agents["policy"].collect_policy).uses_numpy(2)


def test_training_with_empty_sets_resumes_exactly():
    config = tfa_ppo.PPOConfig(
        env=Dispatch,
        entity_actions=("job:jobs", "machine:machines"),
        num_envs=2,
        env_workers=0,
        rollout_steps=20,
        epochs=1,
        batch_size=1000,
        epsilon_clip=1e-4,
        **SMALL_SETTINGS,
    )
    with contextlib.closing(trainer_factory.create_trainer(config)) as trainer:
        trainer.train_one_step()
        state, results = copy.deepcopy(trainer.get_state()), []
        for _ in range(2):
            assert trainer.train_one_step()["clip_fraction"] == 0
            results.append(tree.flatten(trainer.agents["policy"].get_state()))
            assert not trainer.set_state(copy.deepcopy(state))
    np.testing.assert_equal(*results)


def test_step_without_legal_pair_of_entities_raises():
    entity_actions = ("source:rows", "destination:rows")
    with (
        create_trainer(entity_actions=entity_actions, env_kwargs={"present_count": 1}) as trainer,
        pytest.raises(TrainingError, match="allows no action on a live step"),
    ):
        trainer.train_one_step()


def test_check_and_baselines_select_only_legal_present_entities():
    settings = {"env": TransferEnv, "entity_actions": ("source:rows", "destination:rows")}
    source = environments.create_probe_source(tfa_ppo.PPOConfig(**settings))
    assert {finding.severity for finding in check(source, steps=60)} == {"note"}
    assert tfa_ppo.evaluate("random", episodes=10, **settings)["episodes"] == 10

    def select_absent_source(observation):
        index = observation["observation"]["rows"][:, 0].argmin()
        return {"amount": [0, 0], "source": index + 1, "destination": (index + 2) % 4}

    with pytest.raises(UserError, match=r"source.*its mask forbids"):
        tfa_ppo.evaluate(select_absent_source, episodes=1, **settings)


def test_check_warns_of_allowed_choice_with_empty_mask_row():
    class EmptyRowEnv(TransferEnv):
        def get_info(self):
            info = super().get_info()
            info["action_mask"]["destination"][2] = [0] * 4
            return info

    config = tfa_ppo.PPOConfig(env=EmptyRowEnv, env_kwargs={"present_count": 4})
    findings = check(environments.create_probe_source(config), steps=30)
    (warning,) = (finding.message for finding in findings if finding.severity != "note")
    assert "allows 3 for action field 'source', but that row of the mask" in warning
