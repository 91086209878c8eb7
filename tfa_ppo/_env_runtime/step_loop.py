"""The loop that acts and steps, for drivers, training, evaluation and `check`."""

from collections.abc import Callable, Sequence

from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo.errors import StepError, TrainingError
from tfa_ppo.trajectories.policy_step import PolicyStep


def run_loop[Step](
    action_fn: Callable[[Step, ValueNest], PolicyStep],
    step_fn: Callable[[Nest], Step],
    start: tuple[Step, Nest],
    should_stop: Callable[[int], bool],
    listeners: Sequence[Callable[[Step, PolicyStep, Step], None]],
    phase: str = "rollout",
    start_step: int = 0,
) -> tuple[Step, ValueNest]:
    """Alternates `action_fn` and `step_fn` until `should_stop` returns True.

    Args:
        action_fn: Maps a `Step` and a policy state to a `PolicyStep`.
        step_fn: Maps an action to the next `Step`: a time step, or its multi-agent equivalent.
        start: The first `Step` and policy state.
        should_stop: Called before each step with the number of batch steps so far.
        listeners: Each receives the `Step`, the policy step and the next `Step`.
        phase: The name of this run in error messages, such as "rollout" or "evaluation".
        start_step: The number of batch steps taken before this call.

    Returns:
        The last `Step` and policy state.
    """
    time_step, state = start
    batch_steps = start_step
    try:
        while not should_stop(batch_steps):
            action = action_fn(time_step, state)
            next_time_step = step_fn(action.action)
            for listener in listeners:
                listener(time_step, action, next_time_step)
            time_step, state = next_time_step, action.state
            batch_steps += 1
    except StepError as error:
        raise TrainingError(f"{error}, {batch_steps} steps into the {phase}") from None
    return time_step, state
