"""Solves CartPole with `StepwiseAgent`: your environment loop, the library's PPO.

python -m drivers.stepwise_loop
"""

import gymnasium
import numpy as np

import tfa_ppo

TARGET_RETURN = 475.0
MAX_EPISODES = 1000


def run_episode(agent: tfa_ppo.StepwiseAgent, env: gymnasium.Env, *, learn: bool) -> float:
    """Returns one episode's return. Actions are sampled and stored if `learn`, else greedy."""
    state, _ = env.reset()
    episode_return, done = 0.0, False
    while not done:
        action = agent.select_action(state, greedy=not learn)
        next_state, reward, terminated, truncated, _ = env.step(action)
        done = terminated or truncated
        if learn:
            agent.store_transition(
                state,
                action,
                reward,
                done,
                truncated=not terminated and done,
                next_state=next_state,
            )
        state, episode_return = next_state, episode_return + float(reward)
    return episode_return


def main(seed: int = 0) -> float:
    """Trains until 20 greedy episodes all reach the target; returns the mean of 100 more."""
    config = tfa_ppo.PPOConfig(
        state_size=4, action_size=2, learning_rate=3e-4, batch_size=64, epochs=10, seed=seed
    )
    agent = tfa_ppo.StepwiseAgent(config)
    with gymnasium.make("CartPole-v1") as env:
        env.reset(seed=seed)
        for episode in range(1, MAX_EPISODES + 1):
            episode_return = run_episode(agent, env, learn=True)
            agent.update()
            if episode % 10 == 0:
                loss = agent.get_statistics()["policy_loss"]
                print(f"episode {episode}: return {episode_return:.0f}, policy loss {loss:.4f}")
                if all(run_episode(agent, env, learn=False) >= TARGET_RETURN for _ in range(20)):
                    break
        mean = float(np.mean([run_episode(agent, env, learn=False) for _ in range(100)]))
    print(f"Mean greedy return over 100 episodes: {mean:.1f}")
    return mean


if __name__ == "__main__":
    main()
