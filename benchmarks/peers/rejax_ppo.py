"""Times rejax: `python -m benchmarks.peers.rejax_ppo WORKLOAD ITERATIONS`."""

import json
import sys
import time

import jax
import rejax

from benchmarks.workloads import WORKLOADS


def main(name: str, iterations: str) -> None:
    workload = WORKLOADS[name]
    steps = int(iterations) * workload.rows
    algorithm = rejax.PPO.create(
        env=workload.env,
        num_envs=workload.num_envs,
        num_steps=workload.rollout_steps,
        num_epochs=workload.epochs,
        num_minibatches=workload.minibatches,
        total_timesteps=steps,
        eval_freq=steps,
        agent_kwargs={"hidden_layer_sizes": workload.hidden_sizes, "activation": "tanh"},
    ).replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(0)
    start = time.perf_counter()
    train = jax.jit(algorithm.train).lower(key).compile()
    compile_end = time.perf_counter()
    state, _ = jax.block_until_ready(train(key))
    rate = int(state.global_step) / (time.perf_counter() - compile_end)
    print(
        json.dumps(
            {"steps_per_s": rate, "first_s": compile_end - start, "version": jax.__version__}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
