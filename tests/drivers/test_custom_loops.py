from drivers import ppo_buffer_loop, stepwise_loop


def test_ppo_buffer_loop_solves_cartpole():
    assert ppo_buffer_loop.main() >= 475


def test_stepwise_agent_loop_solves_cartpole():
    assert stepwise_loop.main() >= 475
