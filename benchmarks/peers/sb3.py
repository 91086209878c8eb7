"""Times Stable-Baselines3, or a library with its interface.

python -m benchmarks.peers.sb3 WORKLOAD ITERATIONS [stable_baselines3 | sb3_contrib | sbx]
"""

import importlib
import json
import sys
import time

from stable_baselines3.common import env_util, vec_env

from benchmarks.workloads import WORKLOADS


def main(name: str, iterations: str, package: str = "stable_baselines3") -> None:
    library = importlib.import_module(package)
    workload = WORKLOADS[name]
    if workload.is_atari:
        atari_envs = env_util.make_atari_env(
            f"ale_py:{workload.env}", workload.num_envs, env_kwargs={"frameskip": 1}
        )
        env, policy, policy_kwargs = vec_env.VecFrameStack(atari_envs, 4), "CnnPolicy", {}
    else:
        env, policy = env_util.make_vec_env(workload.env, workload.num_envs), "MlpPolicy"
        policy_kwargs = {"net_arch": list(workload.hidden_sizes)}
    if workload.memory_size:
        policy, policy_kwargs = (
            "MlpLstmPolicy",
            policy_kwargs | {"lstm_hidden_size": workload.memory_size},
        )
    model = (library.RecurrentPPO if workload.memory_size else library.PPO)(
        policy,
        env,
        n_steps=workload.rollout_steps,
        batch_size=workload.batch_size,
        n_epochs=workload.epochs,
        policy_kwargs=policy_kwargs,
        seed=0,
    )
    start = time.perf_counter()
    model.learn(workload.rows)
    warm_up_end = time.perf_counter()
    model.learn(int(iterations) * workload.rows, reset_num_timesteps=False)
    rate = int(iterations) * workload.rows / (time.perf_counter() - warm_up_end)
    version = library.__version__
    print(json.dumps({"steps_per_s": rate, "first_s": warm_up_end - start, "version": version}))


if __name__ == "__main__":
    main(*sys.argv[1:])
