"""A resume restores state that outlives an episode. The reference is the uninterrupted batch."""

import collections
import contextlib
import dataclasses
import enum
import io
import itertools
import random
import weakref

import gymnasium
import numpy as np
import pytest
import tree

from tests.environments import fake_envs
from tests.environments.test_resume import run_with_resumes
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._env_runtime.pool_factory import MultiAgentOptions
from tfa_ppo._storage import state_file
from tfa_ppo._storage.migrations import FileFormat
from tfa_ppo.environments import suite_gym
from tfa_ppo.environments.loading import EnvironmentSource

RESUME_INTERVALS = [1, 6, 7, 9, 5]


class Difficulty(enum.Enum):
    EASY = 1
    HARD = 2


@dataclasses.dataclass(slots=True)
class Level:
    value: int


class Curriculum(fake_envs.Counter):
    """Its last reward is `get_level()`, which the verification of a replay does not cover."""

    def __init__(self):
        super().__init__(length=3)
        self.episode_count = 0

    def reset(self, *, seed=None, options=None):
        self.advance_level()
        return super().reset(seed=seed)

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(terminated * self.get_level()), terminated, truncated, info

    def advance_level(self):
        self.episode_count += 1

    def get_level(self):
        return self.episode_count


class VisibleCurriculum(Curriculum):
    def observe(self):
        return np.float32([self.episode_count])


class IncompleteState(Curriculum):
    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


class Containers(Curriculum):
    def __init__(self):
        super().__init__()
        self.queue, self.history = list(range(2000)), collections.deque(maxlen=3)
        self.visits, self.seen = collections.defaultdict(int), set()
        self.table, self.difficulty = np.zeros(5), Difficulty.EASY
        self.nested = {"generator": random.Random(0), "level": Level(0)}

    def advance_level(self):
        self.history.append(self.queue.pop())
        self.visits[len(self.queue) % 3] += 1
        self.seen.add(len(self.queue))
        self.table[len(self.queue) % 5] += self.nested["generator"].random()
        self.nested["level"] = Level(self.nested["level"].value + 1)
        self.difficulty = Difficulty.HARD if len(self.seen) > 2 else Difficulty.EASY

    def get_level(self):
        totals = [self.history, self.visits.values(), self.seen, self.table]
        return sum(map(sum, totals)) + self.nested["level"].value + self.difficulty.value


class AliasedScenarios(Curriculum):
    """Writing the stored `scenario` into the first one would corrupt `scenarios`."""

    def __init__(self):
        super().__init__()
        self.scenarios = [np.float32([index]) for index in range(3)]

    def advance_level(self):
        self.scenario = self.scenarios[self.episode_count % 3]
        self.episode_count += 1

    def get_level(self):
        return self.scenario[0]


class CyclingScenarios(Curriculum):
    def __init__(self):
        super().__init__()
        self.scenarios = itertools.cycle(range(7))

    def advance_level(self):
        self.episode_count = next(self.scenarios)


class UnreadableAttributes(Curriculum):
    def __init__(self):
        super().__init__()
        self.envs = [random.SystemRandom(), weakref.proxy(set()), np.ma.zeros(2)]
        self.envs.append(self.envs)


class RisingGravity(gymnasium.Wrapper):
    def reset(self, **kwargs):
        self.unwrapped.gravity += 1
        return self.env.reset(**kwargs)


@pytest.mark.parametrize(
    "env",
    [
        Curriculum,
        VisibleCurriculum,
        IncompleteState,
        Containers,
        AliasedScenarios,
        CyclingScenarios,
        UnreadableAttributes,
        lambda: suite_gym.wrap_env(Containers()),
        lambda: RisingGravity(gymnasium.make("CartPole-v1", max_episode_steps=3)),
    ],
)
def test_resume_restores_cross_episode_state(tmp_path, caplog, env):
    assert run_with_resumes(tmp_path, env, RESUME_INTERVALS) is None
    assert not caplog.text


def make_shared_counter_class():
    closure_count = 0

    class SharedCounter(Curriculum):
        class_count = 0

        def advance_level(self):
            nonlocal closure_count
            closure_count += 1
            SharedCounter.class_count += 1000

        def get_level(self):
            return closure_count + self.class_count

    return SharedCounter


def collect_rewards(batch, step_count):
    return [batch.step(np.zeros(2, int)).reward.tolist() for _ in range(step_count)]


def test_resume_restores_counters_that_instances_share():
    with EnvironmentSource(make_shared_counter_class()).batched(2) as batch:
        fake_envs.collect_time_steps(batch, 13)
        state = batch.get_state()
        expected = collect_rewards(batch, 9)
    with EnvironmentSource(make_shared_counter_class()).batched(2) as batch:
        assert batch.set_state(state) is None
        assert collect_rewards(batch, 9) == expected


def test_restart_of_vector_environment_keeps_counters():
    def make_env():
        return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([Curriculum] * 2))

    with EnvironmentSource(make_env).batched(2) as batch:
        fake_envs.collect_time_steps(batch, 13)  # Into the fourth episode.
        state = batch.get_state()
    with EnvironmentSource(make_env).batched(2) as batch:
        assert "restart" in batch.set_state(state)
        assert collect_rewards(batch, 3)[-1] == [5, 5]


def test_resume_reports_attribute_that_cannot_be_stored(tmp_path):
    class OpaqueLevel(Curriculum):
        def advance_level(self):
            if self.episode_count == 1:
                self.level_file = io.StringIO("2")
            self.episode_count += 1

    assert "env.level_file changed in an earlier episode" in run_with_resumes(
        tmp_path, OpaqueLevel, [14, 1]
    )


def test_resume_restores_no_attribute_if_one_cannot_be_stored():
    class LateCounts(Curriculum):
        def advance_level(self):
            super().advance_level()
            if self.episode_count == 3:
                self.counts = collections.defaultdict(int)

        def get_level(self):
            return self.counts[0] if self.episode_count >= 3 else -1

    original, resumed = (EnvironmentSource(LateCounts, seed=0).batched(1) for _ in range(2))
    for batch, step_count in ((original, 17), (resumed, 0)):
        batch.reset()
        for _ in range(step_count):
            batch.step(np.zeros(1, np.int64))
    assert "env.counts" in resumed.set_state(original.get_state())
    rewards = [resumed.step(np.zeros(1, np.int64)).reward[0] for _ in range(12)]
    assert min(rewards) == -1


def test_resume_keeps_handles_of_this_process(tmp_path, caplog):
    handles = itertools.count()

    class Session(Curriculum):
        def __init__(self):
            super().__init__()
            open_handles, self.handle = set(), None
            self.open_handle, self.close_handle = open_handles.add, open_handles.remove

        def advance_level(self):
            if self.handle is not None:
                self.close_handle(self.handle)  # Raises for another instance's handle.
            self.handle = next(handles)
            self.open_handle(self.handle)

    assert run_with_resumes(tmp_path, Session, [6, 9]) is None
    assert "env.handle differs from the checkpoint" in caplog.text


def test_resume_keeps_process_specific_attribute_that_get_state_omits():
    class Countdown(IncompleteState):
        def __init__(self, remaining_resets):
            super().__init__()
            self.remaining_resets = remaining_resets

        def advance_level(self):
            self.remaining_resets -= 1

    with EnvironmentSource(lambda: Countdown(10)).batched(1) as batch:
        fake_envs.collect_time_steps(batch, 9)
        state = batch.get_state()
    with EnvironmentSource(lambda: Countdown(100)).batched(1) as batch:
        assert batch.set_state(state) is None
        assert batch.map_envs(lambda env: env.remaining_resets) == [99]


class MultiAgentCurriculum:
    """A parallel environment whose second and last reward is its episode count."""

    possible_agents = ("player",)

    def __init__(self):
        self.episode_count = 0

    def observation_space(self, agent):
        return gymnasium.spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.episode_count += 1
        self.agents, self.step_count = ["player"], 0
        return {"player": 0}, {"player": {}}

    def step(self, actions):
        self.step_count += 1
        is_last = self.step_count == 2
        self.agents = [] if is_last else self.agents
        values = 0, is_last * self.episode_count, is_last, False, {}
        return [{"player": value} for value in values]


def open_multi_agent_batch(source):
    pool = source._open_pool(1, 0, None, True, MultiAgentOptions())
    return contextlib.closing(MultiAgentBatch.open(pool, lambda _: {"policy": [0]}))


def collect_returns(batch, step_count):
    steps = [batch.step({"policy": np.zeros(1, int)}) for _ in range(step_count)]
    return [episode.returns[0] for finished in steps for _, episode in finished]


@pytest.mark.parametrize("step_count", [1, 7])
def test_multi_agent_env_runs_first_episode_and_restores_counter(step_count):
    with open_multi_agent_batch(EnvironmentSource(MultiAgentCurriculum)) as batch:
        returns = collect_returns(batch, step_count)
        data = state_file.to_bytes(batch.get_state(), FileFormat("test"))
    with open_multi_agent_batch(EnvironmentSource(MultiAgentCurriculum)) as batch:
        assert batch.set_state(state_file.from_bytes(data, FileFormat("test"))) is None
        assert returns + collect_returns(batch, 12 - step_count) == [1, 2, 3, 4]


def test_builtin_environment_stores_no_attributes():
    with EnvironmentSource("CartPole-v1").batched(1) as batch:
        fake_envs.collect_time_steps(batch, 30)
        assert not tree.flatten(batch.get_state()["environments"][0]["attributes"])
