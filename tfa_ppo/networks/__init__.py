"""Networks: the default actor and critic, and TF-Agents' network classes."""

from tfa_ppo import _lazy as lazy

__getattr__ = lazy.exports(
    __name__,
    {
        "Network": "network",
        "NestFlatten": "nest_map",
        "NestMap": "nest_map",
        "Sequential": "sequential",
    },
)
