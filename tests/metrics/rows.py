"""Random trajectory rows, and a reference implementation of episode statistics."""

import numpy as np
import tree

from tfa_ppo.trajectories.trajectory import Trajectory

FIRST, MID, LAST = 0, 1, 2


def create_random_rows(seed, batch_size, step_count):
    """`[B, T]` rows with one-step episodes, forced resets, and padding that holds rewards."""
    rng = np.random.default_rng(seed)
    step_type, next_step_type = np.zeros((2, batch_size, step_count), np.int32)
    for b in range(batch_size):
        current = FIRST
        for t in range(step_count):
            choices = [FIRST, FIRST, LAST] if current == LAST else [MID, MID, LAST]
            step_type[b, t], next_step_type[b, t] = current, rng.choice(choices)
            current = FIRST if rng.random() < 0.1 else next_step_type[b, t]
    reward = rng.normal(size=step_type.shape).astype(np.float32)
    action = rng.integers(5, size=step_type.shape, dtype=np.int32)
    return Trajectory(step_type, (), action, (), next_step_type, reward, np.ones_like(reward))


def slice_steps(rows, start, stop):
    return tree.map_structure(lambda x: x[:, start:stop], rows)


def get_step(rows, t):
    return tree.map_structure(lambda x: x[:, t], rows)


def compute_reference_episodes(rows):
    """Returns the episodes' returns and lengths, in completion order."""
    batch_size, step_count = rows.reward.shape
    rewards = [[] for _ in range(batch_size)]
    finished = []
    for t in range(step_count):
        for b in range(batch_size):
            if rows.step_type[b, t] == FIRST:
                rewards[b] = []
            if rows.step_type[b, t] != LAST:
                rewards[b].append(float(rows.reward[b, t]))
                if rows.next_step_type[b, t] == LAST:
                    finished.append(rewards[b])
    return [sum(episode) for episode in finished], [len(episode) for episode in finished]
