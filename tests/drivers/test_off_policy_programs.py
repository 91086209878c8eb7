"""Short runs of the off-policy programs. docs/agents.md has the results of full runs."""

import functools

import pytest

from drivers import cartpole_dqn, cartpole_reinforce, pendulum_sac, solving


# A random policy scores about 22 on CartPole, and about -1200 on Pendulum.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("main", "goal", "min_return"),
    [
        (functools.partial(cartpole_dqn.main, prioritized=True), 100, 80),
        (cartpole_reinforce.main, 100, 80),
        (pendulum_sac.main, -600, -700),
    ],
    ids=["dqn", "reinforce", "sac"],
)
def test_program_reaches_minimum_return(main, goal, min_return, monkeypatch):
    monkeypatch.setattr(solving, "CHECK_EPISODES", 5)
    monkeypatch.setattr(solving, "FINAL_EPISODES", 5)
    assert main(goal=goal) >= min_return
