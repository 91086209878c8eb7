import functools

import numpy as np
import pytest
import tree
from gymnasium import spaces as gs

from tests.environments import fake_envs
from tfa_ppo._env_runtime import gym_spaces
from tfa_ppo.environments.loading import EnvironmentSource
from tfa_ppo.errors import UserError
from tfa_ppo.specs import array_spec

SPACES = [
    gs.Discrete(3, start=-1),
    gs.Discrete(4, dtype=np.int16),
    gs.MultiDiscrete([[2, 3], [4, 5]], start=[[0, -2], [1, 7]], dtype=np.int32),
    gs.MultiBinary((2, 3)),
    gs.Box(-0.1, 0.7, (2, 2), np.float64),
    gs.Box(np.float32([-np.inf, 0]), np.float32([1, np.inf])),
    gs.Box(-1, 1, (), np.float32),
    gs.Box(-3, 3, (2,), np.int16),
    gs.Box(0, 1, (2,), bool),
    gs.Box(0, 255, (4, 4, 3), np.uint8),
    gs.Dict(z=gs.Discrete(2), a=gs.Tuple((gs.Box(0, 1, (2,)), gs.MultiBinary(2)))),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_each_space_works_as_observation_and_action(space):
    class Echo(fake_envs.Counter):
        observation_space = action_space = space

        def observe(self):
            assert not self.count or space.contains(self.action)
            return self.action if self.count else space.sample()

    with EnvironmentSource(Echo, env_kwargs={"length": 9}).batched(2) as env:
        env.reset()
        spec = env.action_spec()
        for bound_name in ("minimum", "maximum"):
            action = tree.map_structure(
                lambda leaf_spec, bound_name=bound_name: np.broadcast_to(
                    getattr(leaf_spec, bound_name), (2, *leaf_spec.shape)
                ),
                spec,
            )
            observed = env.step(action).observation
            # A float64 space gets its own bound for an action at the float32 bound.
            tree.map_structure(
                functools.partial(np.testing.assert_allclose, rtol=2**-24), observed, action
            )
            row = tree.map_structure(lambda leaf: leaf[0], observed)
            assert array_spec.check_arrays_nest(row, env.observation_spec())


def test_spec_preserves_start_size_and_dtype():
    spec = gym_spaces.convert_space_to_spec(gs.MultiDiscrete([2, 3], start=[-1, 5], dtype=np.int16))
    assert spec == array_spec.BoundedArraySpec((2,), np.int16, [-1, 5], [0, 7])
    wide_spec = gym_spaces.convert_space_to_spec(gs.Box(-1e300, 1e300, (1,), np.float64))
    assert wide_spec.dtype == np.float32
    assert wide_spec.maximum == np.finfo(np.float32).max


@pytest.mark.parametrize(
    "space", [gs.Text(5), gs.Sequence(gs.Discrete(2)), gs.OneOf([gs.Discrete(2)]), gs.Dict()]
)
def test_unsupported_space_error_names_type_and_path(space):
    with pytest.raises(UserError, match=f"observation/inner is an? .*{type(space).__name__}"):
        gym_spaces.convert_space_to_spec(gs.Dict(inner=space))
