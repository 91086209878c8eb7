import numpy as np
import pytest

from tfa_ppo import PPOConfig
from tfa_ppo.specs import ArraySpec, BoundedArraySpec
from tfa_ppo.training.components import defaults

VECTOR, IMAGE = ArraySpec((4,), np.float32), BoundedArraySpec((40, 40, 1), np.uint8, 0, 255)
BASIC_PPO_SETTINGS = {"layer_norm": False, "desired_kl": 0, "advantage_decay": 1}


def make_float_spec(count):
    return BoundedArraySpec((count,), np.float32, -1, 1)


@pytest.mark.parametrize(
    ("observation", "action", "settings", "expected"),
    [
        (make_float_spec(4), BoundedArraySpec((), np.int64, 0, 1), {}, (False, "tanh", 0, 1, -0.7)),
        (make_float_spec(5), BoundedArraySpec((), np.int64, 0, 1), {}, (True, "swish", 0, 1, -0.7)),
        (VECTOR, make_float_spec(2), {}, (True, "swish", 0.025, 1, -1)),
        (
            VECTOR,
            {"a": make_float_spec(2), "b": make_float_spec(4)},
            {},
            (True, "swish", 0.025, 0.94, -1),
        ),
        (VECTOR, make_float_spec(40), {"noise_correlation": 0.5}, (True, "swish", 0.025, 0.9, 0)),
        (VECTOR, make_float_spec(40), BASIC_PPO_SETTINGS, (False, "tanh", 0, 1, -1)),
        (VECTOR, make_float_spec(40), {"agent": "my:Agent"}, (True, "swish", 0.025, 1, -1)),
        (IMAGE, make_float_spec(40), {}, (False, "relu", 0, 1, -1)),
    ],
)
def test_defaults_depend_on_observation_and_action_specs(observation, action, settings, expected):
    config = defaults.resolve(PPOConfig(**settings), observation, action)
    names = ("layer_norm", "activation", "desired_kl", "advantage_decay", "log_std_init")
    assert tuple(getattr(config, name) for name in names) == expected


@pytest.mark.parametrize(
    ("observation", "settings", "one_thread"),
    [
        (VECTOR, {}, True),
        (VECTOR, {"hidden_sizes": ()}, True),
        (VECTOR, {"hidden_sizes": (256, 256)}, False),
        (VECTOR, {"batch_size": 2048}, False),
        (VECTOR, {"memory": "lstm", "memory_size": 256}, False),
        (VECTOR, {"actor_network": "module:name"}, False),
        (ArraySpec((5000,), np.float32), {}, False),
        ({"camera": IMAGE}, {"hidden_sizes": (2,), "batch_size": 8}, False),
    ],
)
def test_only_small_dense_networks_use_one_thread(observation, settings, one_thread):
    action = BoundedArraySpec((), np.int64, 0, 1)
    assert defaults.should_use_one_thread(PPOConfig(**settings), observation, action) == one_thread
