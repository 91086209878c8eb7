import numpy as np
import pytest

from drivers import economy
from drivers.economy_env import Economy


def test_economy_env_follows_parallel_api():
    env = Economy()
    random = np.random.default_rng(0)
    observations, _ = env.reset(seed=0)
    while env.agents:
        assert all(env.observation_space(a).contains(o) for a, o in observations.items())
        actions = {
            agent: economy.sample_legal_action(o, random) for agent, o in observations.items()
        }
        assert all(env.action_space(agent).contains(a) for agent, a in actions.items())
        observations, *_ = env.step(actions)


@pytest.mark.slow
def test_each_group_outperforms_random_policy():
    returns = economy.main(steps=8000, episodes=10, jit_compile="off", hidden_sizes=(32,))
    assert returns[True, True]["a"] > returns[False, True]["a"] + 2
    assert returns[True, True]["p"] > returns[True, False]["p"] + 2
