"""Times one eager action of a PPO policy on either package, and prints one JSON object.

python -m benchmarks.eager_action --package={tf_agents,tfa_ppo}
"""

import argparse
import importlib
import json
import time
from collections.abc import Callable
from typing import Any

import tfa_ppo  # noqa: F401  # Patches TF-Agents' discrete actor for NumPy 2.5.

_WARM_UP_CALLS, _SECONDS = 40, 1.0


def measure_microseconds(call: Callable[[], object]) -> float:
    for _ in range(_WARM_UP_CALLS):
        call()
    call_count, start_time = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < _SECONDS:
        call()
        call_count += 1
    return 1e6 * elapsed / call_count


def measure_actions(package: str) -> dict[str, float]:
    def import_module(module: str) -> Any:
        return importlib.import_module(f"{package}.{module}")

    python_env = import_module("environments.suite_gym").load("CartPole-v1")
    env = import_module("environments").TFPyEnvironment(python_env)
    specs, layers = (env.observation_spec(), env.action_spec()), {"fc_layer_params": (64, 64)}
    agent = import_module("agents").PPOClipAgent(
        env.time_step_spec(),
        env.action_spec(),
        None,
        import_module("networks.actor_distribution_network").ActorDistributionNetwork(
            *specs, **layers
        ),
        import_module("networks.value_network").ValueNetwork(specs[0], **layers),
        importance_ratio_clipping=0.2,
    )
    eager_policy = import_module("policies.py_tf_eager_policy").PyTFEagerPolicy(agent.policy, True)
    tensors, arrays = env.reset(), python_env.reset()
    return {
        "policy.action": measure_microseconds(lambda: agent.policy.action(tensors)),
        "collect_policy.action": measure_microseconds(lambda: agent.collect_policy.action(tensors)),
        "PyTFEagerPolicy.action": measure_microseconds(lambda: eager_policy.action(arrays)),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--package", choices=("tf_agents", "tfa_ppo"), required=True)
    print(json.dumps(measure_actions(parser.parse_args().package)))
