import numpy as np
import tensorflow as tf

from tfa_ppo.trajectories import Trajectory

FIRST, MID, LAST = np.arange(3, dtype=np.int32)


def create_rows(*episode_lengths):
    """Returns the rows of episodes, with boundary rows. Observations number the rows from 1."""
    step_types = [
        step_type
        for step_count in episode_lengths
        for step_type in [FIRST, *[MID] * (step_count - 1), LAST]
    ]
    one = np.float32(1)
    return [
        Trajectory(step_type, np.float32(number), np.int64(1), (), next_step_type, one, one)
        for number, (step_type, next_step_type) in enumerate(
            zip(step_types, [*step_types[1:], FIRST], strict=True), 1
        )
    ]


SPEC = tf.nest.map_structure(lambda leaf: tf.TensorSpec((), leaf.dtype), create_rows(1)[0])


def sample_item(client):
    """Returns one sampled item of table "t"."""
    return next(client.sample("t", emit_timesteps=False))


def drain_table(table, client, leaf_index=0):
    """Samples a table until it blocks, and returns leaf `leaf_index` of each item."""
    items = []
    while table.can_sample(1):
        items.append(sample_item(client).data[leaf_index].tolist())
    return items
