"""A test environment parameterized by observation type, action type, mask location and delay.

Each episode samples a cue from 0 to 2. Its last step has reward 1 if every action component
matches the answer: the cue, or the next number when the cue is masked. With a delay, only the
first observation contains the cue. The mask is not a network input, so a policy that cannot decode
the cue, remember it or apply the mask averages at most 0.5, or fails an assertion.
"""

import dataclasses
from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium import spaces

BLANK = 3  # The observed value after the cue is hidden.


@dataclasses.dataclass
class Observations:
    space: gymnasium.Space
    encode: Callable  # Maps a cue or BLANK to an observation.


@dataclasses.dataclass
class Actions:
    space: gymnasium.Space
    is_correct: Callable  # Returns whether each action component matches an answer.
    get_masked_answer: Callable | None = None  # Returns the answer of an action's masked head.
    mask: Callable | None = None  # Maps the three-answer mask to a flat mask over all heads.


def _make_image(shape, dtype, value, index):
    image = np.zeros(shape, dtype)
    image[index] = value
    return image


OBSERVATIONS = {
    "discrete": Observations(spaces.Discrete(4, start=5), lambda cue: cue + 5),
    "multi_discrete": Observations(
        spaces.MultiDiscrete([2, 3]), lambda cue: np.array(divmod(cue, 2))
    ),
    # Has a large offset, so learning requires observation normalization.
    "float64": Observations(
        spaces.Box(0, 2000, (4,), np.float64), lambda cue: 1000 + 10 * np.eye(4)[cue]
    ),
    # Each entry encodes one bit of the cue.
    "nested": Observations(
        spaces.Dict(high=spaces.Discrete(2), low=spaces.Tuple([spaces.MultiBinary(1)])),
        lambda cue: {"high": cue // 2, "low": (np.array([cue % 2], np.int8),)},
    ),
    "image": Observations(
        spaces.Box(0, 255, (36, 36, 1), np.uint8),
        lambda cue: _make_image((36, 36, 1), np.uint8, 255, slice(9 * cue, 9 * cue + 9)),
    ),
    "planes_first": Observations(
        spaces.Box(0, 1, (2, 4, 4), np.int8),
        lambda cue: _make_image((2, 4, 4), np.int8, 1, (1, cue)),
    ),
}

ACTIONS = {
    "discrete": Actions(
        spaces.Discrete(3, start=-1),
        is_correct=lambda action, answer: [action == answer - 1],
        get_masked_answer=lambda action: action + 1,
        mask=lambda legal: legal,
    ),
    "multi_discrete": Actions(
        spaces.MultiDiscrete([2, 3]),
        is_correct=lambda action, answer: [action[0] == 1, action[1] == answer],
        get_masked_answer=lambda action: action[1],
        mask=lambda legal: np.append(np.ones(2, np.int8), legal),
    ),
    "box": Actions(
        spaces.Box(2, 5, (1, 1)),
        is_correct=lambda action, answer: [abs(action - 2.5 - answer) < 0.5],
    ),
    "binary_and_unbounded": Actions(
        spaces.Tuple([spaces.MultiBinary(2), spaces.Box(-np.inf, np.inf, (1,))]),
        is_correct=lambda action, answer: [
            action[0] == divmod(answer, 2),
            (action[1] > 0) == (answer == 1),
        ],
    ),
    "dict": Actions(
        spaces.Dict(choice=spaces.Discrete(3), force=spaces.Box(-1, 1, (1,))),
        is_correct=lambda action, answer: [action["choice"] == answer, action["force"] > 0],
        get_masked_answer=lambda action: action["choice"],
        mask=lambda legal: legal,
    ),
}


class Quiz(gymnasium.Env):
    """`mask` is the location of the action mask: "key", "info" or None."""

    def __init__(self, observation, action, mask=None, delay=0):
        self._observations, self._actions = OBSERVATIONS[observation], ACTIONS[action]
        self._mask, self._delay = mask, delay
        self.observation_space, self.action_space = self._observations.space, self._actions.space
        self._legal = np.ones(3, np.int8)
        if mask == "key":
            self.observation_space = spaces.Dict(
                observation=self.observation_space,
                action_mask=spaces.MultiBinary(len(self.get_flat_mask())),
            )

    def get_flat_mask(self):
        return self._actions.mask(self._legal.copy())

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._cue, self._time = int(self.np_random.integers(3)), 0
        return self._observe()

    def step(self, action):
        assert action in self.action_space, f"{action} is outside {self.action_space}"
        assert not self._mask or self._legal[self._actions.get_masked_answer(action)], (
            "illegal action"
        )
        is_last_step = self._time == self._delay
        answer = self._cue if self._legal[self._cue] else (self._cue + 1) % 3
        reward = float(
            is_last_step
            and all(np.all(component) for component in self._actions.is_correct(action, answer))
        )
        self._time += 1
        observation, info = self._observe()
        return observation, reward, is_last_step, False, info

    def _observe(self):
        self._legal[:] = 1
        if self._mask and self._time == self._delay and self.np_random.random() < 0.5:
            self._legal[self._cue] = 0
        observation = self._observations.encode(BLANK if self._time else self._cue)
        if self._mask == "key":
            observation = {"observation": observation, "action_mask": self.get_flat_mask()}
        return observation, {"action_mask": self.get_flat_mask()} if self._mask == "info" else {}


class QuizWithMaskMethod(Quiz):
    def __init__(self, observation, action, delay=0):
        super().__init__(observation, action, "method", delay)

    def action_masks(self):
        return self.get_flat_mask().astype(bool)
