"""Tests that `Run.predict` matches the training environments combined with the policy."""

import contextlib

import gymnasium
import numpy as np
import pytest
import tree

import tfa_ppo
from tests.training import levels
from tfa_ppo.errors import UserError
from tfa_ppo.training.components import environments


class MaskedEnv(levels.Drift):
    """Has a nested action and a mask in `info`, and records its last observation and mask."""

    action_space = gymnasium.spaces.Tuple(
        (gymnasium.spaces.Discrete(3, start=5), gymnasium.spaces.Box(0, 0.01, (2,)))
    )
    last_output = None

    def _record_output(self, observation):
        MaskedEnv.last_output = observation, np.int8(np.arange(3) != self.time % 3)
        return {"action_mask": MaskedEnv.last_output[1]}

    def reset(self, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        return observation, self._record_output(observation)

    def step(self, action):
        *step_result, _ = super().step(action[0] % 2)
        return *step_result, self._record_output(step_result[0])


class GlobalStateEnv(levels.DriftPair):
    def state(self):
        return np.zeros(3, np.float32)


def build_run(**settings):
    config = tfa_ppo.PPOConfig(total_steps=0, num_envs=1, hidden_sizes=(4,), **settings)
    run = tfa_ppo.train(config, verbose=False)
    generator = np.random.default_rng(0)
    for agent in run.agents.values():
        for variable in agent.collect_policy.trainable_variables:
            variable.assign(generator.normal(0, 0.5, variable.shape))
    return run


@pytest.fixture(scope="module")
def masked_run():
    return build_run(
        env=MaskedEnv, env_kwargs={"length": 5}, memory="gru", memory_size=3, frame_stack=2
    )


def test_predict_matches_training_memory_frame_stack_and_masks(masked_run):
    with contextlib.closing(
        environments.create_training_source(masked_run.config).batched(1)
    ) as env:
        step, memory, forces = env.reset(), masked_run.policy.get_initial_state(1), set()
        for _ in range(11):
            expected, memory, _ = masked_run.policy.action(step, memory)
            if step.is_first():
                state = None
            if not step.is_last():
                action, state = masked_run.predict(
                    MaskedEnv.last_output[0], state, action_mask=MaskedEnv.last_output[1]
                )
                assert MaskedEnv.action_space.contains(action) and type(action[0]) is int
                assert action[0] == expected[0][0]
                np.testing.assert_allclose(action[1], expected[1][0], rtol=1e-5)
                np.testing.assert_allclose(*map(tree.flatten, (state.memory, memory)), rtol=1e-5)
                forces.add(action[1].tobytes())
            step = env.step(tree.map_structure(np.array, expected))
    assert len(forces) > 3


def test_batched_predict_keeps_state_per_row(masked_run):
    rows, masks = np.random.default_rng(0).normal(size=(2, 2, 2)), np.ones((2, 3))
    _, state = masked_run.predict(rows[0], action_mask=masks)
    _, state = masked_run.predict(rows[1], state, action_mask=masks, first=[False, True])
    _, continued_state = masked_run.predict(rows[0, 0], action_mask=masks[0])
    for row, previous_state in enumerate((continued_state, None)):
        _, unbatched_state = masked_run.predict(rows[1, row], previous_state, action_mask=masks[0])
        for actual, expected in zip(
            tree.flatten(state), tree.flatten(unbatched_state), strict=True
        ):
            np.testing.assert_allclose(actual[row], expected[0], rtol=1e-5)


def test_sampled_actions_vary_and_respect_mask(masked_run):
    masks = np.tile([1, 0, 1], (200, 1))
    (choices, _), _ = masked_run.predict(np.zeros((200, 2)), action_mask=masks, greedy=False)
    assert set(choices) == {5, 7}


@pytest.mark.parametrize(
    ("observation", "keywords", "message"),
    [
        ([0, 0], {"action_mask": None}, "pass action_mask="),
        ([0, 0], {"action_mask": [0, 0, 0]}, "allows no action"),
        ([0, 0, 0], {}, r"has shape \(3,\); give one frame"),
        ([0, np.nan], {}, "NaN"),
        ([0, 0], {"state": np.zeros(3)}, "state must be"),
        ([0, 0], {"first": [True, False]}, "one flag an observation"),
        ([0, 0], {"group": "left"}, "one of policy"),
    ],
)
def test_predict_rejects_invalid_input(masked_run, observation, keywords, message):
    with pytest.raises(UserError, match=message):
        masked_run.predict(observation, **{"action_mask": [1, 1, 1], **keywords})


def test_multi_agent_predict_needs_no_critic_state():
    run = build_run(
        env=GlobalStateEnv, groups={"a": ["left"], "b": ["right"]}, centralized_critic=True
    )
    rows = np.random.default_rng(0).normal(0, 3, (50, 2))
    actions = {name: run.predict(rows, group=name)[0].tolist() for name in ("a", "left", "b")}
    assert actions["a"] == actions["left"] != actions["b"]
    assert run.predict(rows[0], group="b") == (actions["b"][0], None)
    with pytest.raises(UserError, match="one of a, b"):
        run.predict(rows[0])
