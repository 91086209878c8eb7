"""The rows that environments, policies, buffers and agents exchange."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(
    __name__,
    {
        "PolicyInfo": "policy_step",
        "PolicyStep": "policy_step",
        "StepType": "time_step",
        "TimeStep": "time_step",
        "restart": "time_step",
        "termination": "time_step",
        "time_step_spec": "time_step",
        "transition": "time_step",
        "truncation": "time_step",
        "Trajectory": "trajectory",
        "Transition": "trajectory",
        "boundary": "trajectory",
        "first": "trajectory",
        "from_transition": "trajectory",
        "last": "trajectory",
        "mid": "trajectory",
        "single_step": "trajectory",
        "to_n_step_transition": "trajectory",
        "to_transition": "trajectory",
        "to_transition_spec": "trajectory",
    },
)
