"""Trains the workers and the planner of a small economy, and compares each with a random policy.

python -m drivers.economy
"""

import itertools
from typing import Any

import numpy as np

import tfa_ppo
from drivers.economy_env import Economy
from specs import economy


def sample_legal_action(observation: dict[str, np.ndarray], rng: np.random.Generator) -> Any:
    """Returns a random legal action of a worker or of the planner."""
    scores = observation["action_mask"] + rng.random(len(observation["action_mask"]))
    if "skill" in observation:
        return scores.argmax()
    return scores.reshape(economy.SECTORS, economy.TAX_LEVELS).argmax(1)


def compute_mean_returns(
    trainer: tfa_ppo.MultiAgentTrainer, trained: list[str], episodes: int
) -> dict[str, float]:
    """Returns each group's mean return, with the agents in `trained` greedy and others random."""
    env, rng = Economy(), np.random.default_rng(0)
    totals = dict.fromkeys(env.possible_agents, 0.0)
    for episode in range(episodes):
        observations, _ = env.reset(seed=episode)
        while env.agents:
            actions = {
                agent: sample_legal_action(observation, rng)
                for agent, observation in observations.items()
            }
            trained_observations = {agent: observations[agent] for agent in trained}
            actions |= trainer.get_actions(trained_observations, greedy=True)[0]
            observations, rewards, *_ = env.step(actions)
            for agent, reward in rewards.items():
                totals[agent] += reward / episodes
    return {
        group: float(np.mean([totals[agent] for agent in agents]))
        for group, agents in economy.GROUPS.items()
    }


def main(
    steps: int = 40_000, episodes: int = 100, **settings: Any
) -> dict[tuple[bool, bool], dict[str, float]]:
    """Returns the mean return by group, keyed by (workers are trained, planner is trained)."""
    config = tfa_ppo.PPOConfig(
        env=Economy,
        groups=economy.GROUPS,
        # A worker's action affects only its immediate reward; a tax applies from the next step.
        group_settings={"a": {"gamma": 0.0}, "p": {"gamma": 0.8, "batch_size": 64}},
        total_steps=steps,
        num_envs=8,
        rollout_steps=64,
        epochs=4,
        learning_rate=3e-3,
        **settings,
    )
    results = {}
    with tfa_ppo.MultiAgentTrainer(config) as trainer:
        while trainer.step < steps:
            trainer.train_one_step()
        print("workers  planner  a worker's return  the planner's return")
        for workers, planner in itertools.product([False, True], repeat=2):
            trained = economy.WORKERS * workers + [economy.PLANNER] * planner
            results[workers, planner] = returns = compute_mean_returns(trainer, trained, episodes)
            labels = ["trained" if flag else "random" for flag in (workers, planner)]
            print(f"{labels[0]:9}{labels[1]:9}{returns['a']:17.2f}{returns['p']:22.2f}")
    return results


if __name__ == "__main__":
    main()
