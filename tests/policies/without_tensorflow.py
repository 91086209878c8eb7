"""What a spawned process runs. It imports no TensorFlow, and neither may what it imports."""

import sys

import numpy as np

import tfa_ppo._rollout.host_loop  # noqa: F401
from tfa_ppo._numpy_inference.program import Runner


def act(program, weights, seed, inputs, calls):
    runner = Runner(program)
    runner.load(weights, np.random.default_rng(seed))
    return [list(runner(inputs)) for _ in range(calls)], "tensorflow" in sys.modules
