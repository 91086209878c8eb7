"""Synthetic episodes with stacked frames, and a reference implementation of their windows."""

import numpy as np
import tree

from tfa_ppo.specs import ArraySpec
from tfa_ppo.trajectories import Trajectory

FIRST, MID, LAST = 0, 1, 2
DEPTH, FRAME = 3, (2, 2)
PADDINGS = ("zeros", "repeat", "constant", "fresh", "carried")
_INT, _FLOAT = ArraySpec((), np.int32), ArraySpec((), np.float32)
# `action` is a serial number that identifies the row.
SPEC = Trajectory(_INT, ArraySpec((*FRAME, DEPTH), np.uint8), _INT, (), _INT, _FLOAT, _FLOAT)


def generate_rows(rng, serial_numbers, paddings=PADDINGS, frame=FRAME, end_probability=0.35):
    """Yields one environment's rows. Episodes terminate, are truncated, or are reset early."""

    def create_frame():
        return rng.integers(0, 256, frame, np.uint8)

    frames = [create_frame()] * DEPTH
    while True:
        first_frame = create_frame()
        frames = {
            "zeros": [first_frame * 0] * (DEPTH - 1),
            "repeat": [first_frame] * (DEPTH - 1),
            "constant": [first_frame * 0 + 7] * (DEPTH - 1),
            "fresh": [create_frame() for _ in range(DEPTH - 1)],
            "carried": frames[1:],
        }[rng.choice(paddings)] + [first_frame]
        step_type = FIRST
        while True:
            ending = (
                rng.choice(["end", "limit", "reset"]) if rng.random() < end_probability else None
            )
            next_step_type = (
                FIRST if step_type == LAST else LAST if ending in ("end", "limit") else MID
            )
            discount = 0 if next_step_type == LAST and ending == "end" else 1
            integers = np.array([step_type, next(serial_numbers), next_step_type], np.int32)
            floats = np.array([rng.integers(1, 9), discount], np.float32)
            yield Trajectory(
                integers[0], np.stack(frames, -1), integers[1], (), integers[2], *floats
            )
            if step_type == LAST or ending == "reset":
                break
            step_type, frames = next_step_type, [*frames[1:], create_frame()]


def stack_rows(rows):
    return tree.map_structure(lambda *leaves: np.stack(leaves), *rows)


def get_expected_window(rows, start, step_count, boundary_option):
    """Returns the window that starts at `rows[start]`, or None if `boundary_option` forbids it."""
    window_rows = [rows[start]]
    while len(window_rows) < step_count:
        next_row = rows[start + len(window_rows)] if start + len(window_rows) < len(rows) else None
        is_episode_end = window_rows[-1].step_type == LAST or (
            next_row and next_row.step_type == FIRST
        )
        if is_episode_end and boundary_option == "pad_episodes":
            break
        if next_row is None or (is_episode_end and boundary_option == "within_episodes"):
            return None
        window_rows.append(next_row)
    if boundary_option != "pad_episodes":
        return window_rows
    is_next_first = start + 1 < len(rows) and rows[start + 1].step_type == FIRST
    if rows[start].step_type == LAST or is_next_first:
        return None
    if len(window_rows) < step_count and window_rows[-1].step_type != LAST:
        window_rows[-2] = window_rows[-2]._replace(next_step_type=np.int32(LAST))
        window_rows[-1] = window_rows[-1]._replace(
            step_type=np.int32(LAST), next_step_type=np.int32(FIRST)
        )
    return window_rows + [window_rows[-1]] * (step_count - len(window_rows))


def get_expected_windows(histories, step_count, boundary_option):
    """Returns every valid window of each environment's rows, by its first serial number."""
    rows_by_serial = {
        int(row.action): get_expected_window(rows, start, step_count, boundary_option)
        for rows in histories
        for start, row in enumerate(rows)
    }
    return {serial: stack_rows(rows) for serial, rows in rows_by_serial.items() if rows}


def assert_frequencies(sampled_serials, probabilities):
    """Asserts that each serial number's count is within five standard deviations of its mean."""
    assert set(np.unique(sampled_serials)) <= {
        serial for serial, probability in probabilities.items() if probability
    }
    for serial, probability in probabilities.items():
        deviation = np.sqrt(len(sampled_serials) * probability * max(1 - probability, 0))
        assert (
            abs(np.sum(sampled_serials == serial) - len(sampled_serials) * probability)
            <= 5 * deviation + 2
        )
