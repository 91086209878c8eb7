"""Environments with random spaces, whose outputs have unusual but valid types."""

import copy
import dataclasses
import functools

import gymnasium
import numpy as np
from gymnasium import spaces

KEYS = [
    *["", " ", "a b", "a/b", "a.b", "a_b", "A_b", "1st", "_hidden", "é", "位置", "x:0"],
    *["class", "self", "name", "inputs", "action", "observation", "reward", "state_0"],
]
SHAPES = [(), (1,), (3,), (2, 3), (1, 1, 2), (3, 4, 3), (2, 1, 2, 2)]
FLOATS = [np.float16, np.float32, np.float64]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64]
REWARD_FORMS = [float, int, bool, np.float16, np.float64, np.int64, np.array, np.atleast_1d]
FLAG_FORMS = [bool, int, np.bool_, np.array]
MASK_FORMS = [np.int8, np.bool_, np.float32, np.ndarray.tolist]


def choose_item(rng, choices):
    return choices[rng.integers(len(choices))]


def make_float_box(rng):
    dtype, shape = choose_item(rng, FLOATS), choose_item(rng, SHAPES)
    ranges = [(-1, 1), (0, 255), (-0.1, 0.3), (-np.inf, np.inf), (0, np.inf)]
    if dtype != np.float16:
        ranges += [(-1e-6, 1e-6), (-1e6, 1e6), (1000, 1010)]
    low, high = choose_item(rng, ranges)
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), shape, dtype)


def make_integer_box(rng):
    dtype = choose_item(rng, INTEGERS)
    limits = np.iinfo(dtype)
    low, high = choose_item(
        rng, [(0, 1), (3, 9), (limits.min // 2, limits.max // 2), (0, limits.max)]
    )
    return spaces.Box(low, min(high, 2**40), choose_item(rng, SHAPES), dtype)


def make_boolean_box(rng):
    return spaces.Box(0, 1, choose_item(rng, SHAPES), np.bool_)


def make_discrete(rng):
    return spaces.Discrete(int(rng.integers(1, 6)), start=choose_item(rng, [0, 0, 1, -2, 1000]))


def make_multi_discrete(rng):
    sizes = rng.integers(1, 5, choose_item(rng, [(1,), (3,), (2, 2)]))
    return spaces.MultiDiscrete(sizes, start=rng.integers(-2, 3, sizes.shape) * rng.integers(2))


def make_multi_binary(rng):
    return spaces.MultiBinary(choose_item(rng, [1, 3, [2, 2]]))


ACTION_LEAVES = [
    make_float_box,
    make_float_box,
    make_discrete,
    make_discrete,
    make_multi_discrete,
    make_multi_binary,
]
OBSERVATION_LEAVES = [
    *ACTION_LEAVES,
    make_float_box,
    make_integer_box,
    make_integer_box,
    make_boolean_box,
]


def make_random_space(rng, leaves, depth):
    """Returns a leaf space, or Dicts and Tuples of leaves nested at most `depth` deep."""
    if depth == 0 or rng.random() < 0.25:
        return choose_item(rng, leaves)(rng)
    children = [make_random_space(rng, leaves, depth - 1) for _ in range(rng.integers(1, 4))]
    if rng.random() < 0.3:
        return spaces.Tuple(children)
    keys = KEYS if rng.random() < 0.85 else [-1, 0, 2, 10]
    shuffled = [keys[index] for index in rng.permutation(len(keys))]
    return spaces.Dict(list(zip(shuffled, children, strict=False)))  # A list keeps its order.


def iterate_leaves(space, path=()):
    """Yields the path and the space of each leaf, with the keys of a Dict in sorted order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        keys = sorted(space.spaces) if isinstance(space, spaces.Dict) else range(len(space))
        for key in keys:
            yield from iterate_leaves(space[key], (*path, key))
    else:
        yield path, space


def get_at_path(nest, path):
    return functools.reduce(lambda inner, key: inner[key], path, nest)


def iterate_choices(space):
    """Yields `(path, index, values)` for each discrete choice, in the order of a flat mask."""
    for path, leaf in iterate_leaves(space):
        if not isinstance(leaf, spaces.Box):
            sizes = leaf.nvec if isinstance(leaf, spaces.MultiDiscrete) else leaf.n
            sizes = np.broadcast_to(
                2 if isinstance(leaf, spaces.MultiBinary) else sizes, leaf.shape
            )
            starts = np.broadcast_to(getattr(leaf, "start", 0), leaf.shape)
            for index in np.ndindex(leaf.shape):
                yield path, index, starts[index] + np.arange(sizes[index])


@dataclasses.dataclass
class Episode:
    """An episode's expected observations, in the space's dtypes, and the actions received."""

    observations: list = dataclasses.field(default_factory=list)
    actions: list = dataclasses.field(default_factory=list)


class RandomTask(gymnasium.Env):
    """The task generated from the seed `number`. It raises on an invalid or masked action.

    Every episode yields `rewards`, regardless of the actions, and is then appended to `finished`.
    """

    finished: list[Episode] = []  # noqa: RUF012 (All copies share it.)

    def __init__(self, number):
        rng = np.random.default_rng(number)
        self.base_observation_space = make_random_space(rng, OBSERVATION_LEAVES, depth=2)
        self.action_space = make_random_space(rng, ACTION_LEAVES, depth=choose_item(rng, [0, 1, 2]))
        self.choices = list(iterate_choices(self.action_space))
        self.mask_source = (
            choose_item(rng, [None, "key", "method", "info"]) if self.choices else None
        )
        self.observation_space = self.base_observation_space
        if self.mask_source == "key":
            mask = spaces.MultiBinary(sum(len(values) for *_, values in self.choices))
            self.observation_space = spaces.Dict(
                observation=self.base_observation_space, action_mask=mask
            )
        if self.mask_source == "method":
            self.action_masks = lambda: self._mask_form(self._mask)
        self.rewards = [
            choose_item(rng, REWARD_FORMS)(rng.normal(0, 3)) for _ in range(rng.integers(1, 6))
        ]
        self.reward_values = [float(np.asarray(reward).item()) for reward in self.rewards]
        self.truncates = choose_item(rng, [False, True])
        self.array_form = choose_item(
            rng, ["own", "python", "wide", "reused", "read_only", "strided"]
        )
        self._flag_form, self._mask_form = (
            choose_item(rng, FLAG_FORMS),
            choose_item(rng, MASK_FORMS),
        )
        self._reused = {}

    def __repr__(self):
        return (
            f"{self.observation_space} as {self.array_form}, actions {self.action_space}, "
            f"mask in {self.mask_source}, rewards {self.rewards}, flags {self._flag_form}"
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.base_observation_space.seed(int(self.np_random.integers(2**31)))
        self.episode = Episode()
        return self._observe()

    def step(self, action):
        assert self.action_space.contains(action), f"{action} is outside {self.action_space}"
        for (path, index, values), legal in zip(self.choices, self._legal, strict=True):
            assert np.asarray(get_at_path(action, path))[index] in values[legal], (
                f"{action} is masked"
            )
        self.episode.actions.append(copy.deepcopy(action))
        steps = len(self.episode.actions)
        done = steps == len(self.rewards)
        if done:
            self.finished.append(self.episode)
        flags = map(self._flag_form, [done and not self.truncates, done and self.truncates])
        observation, info = self._observe()
        return observation, self.rewards[steps - 1], *flags, info

    def sample_legal_action(self):
        """Returns a random action that the current mask allows."""
        return self._sample_legal(self.action_space, ())

    def _sample_legal(self, space, path):
        if isinstance(space, spaces.Dict):
            return {key: self._sample_legal(space[key], (*path, key)) for key in space.spaces}
        if isinstance(space, spaces.Tuple):
            return tuple(self._sample_legal(space[i], (*path, i)) for i in range(len(space)))
        action = np.array(space.sample(), np.float32 if space.dtype.kind == "f" else space.dtype)
        for (choice_path, index, values), legal in zip(self.choices, self._legal, strict=True):
            if choice_path == path:
                action[index] = np.random.choice(values[legal])
        return action

    def _observe(self):
        rng, expected, info = self.np_random, self.base_observation_space.sample(), {}
        returned = self._convert_representation(self.base_observation_space, expected, ())
        self._legal = [np.ones(len(values), bool) for *_, values in self.choices]
        if self.mask_source:
            for legal in self._legal:
                legal[rng.permutation(len(legal))[: rng.integers(len(legal))]] = False
            self._mask = np.concatenate(self._legal)
            expected = {"observation": expected, "action_mask": self._mask}
        if self.mask_source == "key":
            returned = {"observation": returned, "action_mask": self._mask_form(self._mask)}
        if self.mask_source == "info":
            info["action_mask"] = self._mask_form(self._mask)
        self.episode.observations.append(expected)
        return returned, info

    def _convert_representation(self, space, value, path):
        """Returns the same numbers as `value`, in this task's `array_form`."""
        if isinstance(space, spaces.Dict):
            keys = reversed(list(space.spaces))
            return {
                key: self._convert_representation(space[key], value[key], (*path, key))
                for key in keys
            }
        if isinstance(space, spaces.Tuple):
            components = [
                self._convert_representation(space[i], value[i], (*path, i))
                for i in range(len(space))
            ]
            return components if self.array_form == "python" else tuple(components)
        array = np.array(value)
        match self.array_form:
            case "python":
                return array.tolist()
            case "wide":
                return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
            case "reused":
                self._reused.setdefault(path, array)[...] = array
                return self._reused[path]
            case "read_only":
                array.flags.writeable = False
            case "strided":
                return np.stack([array, array], -1)[..., 0]
        return array
