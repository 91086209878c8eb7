"""Shared test settings and random seeding.

TEST_SEED=7 make test    # Other weights, samples and Hypothesis examples; the default is 0.
"""

import gc
import importlib.util
import os
import random
import sys
import zlib

import numpy as np
import pytest

from tests.tensorflow_settings import configure_tensorflow

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
configure_tensorflow()
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

TEST_SEED = int(os.environ.get("TEST_SEED", "0"))

# The interoperation tests need TF-Agents, which has its own virtual environment.
collect_ignore = [] if importlib.util.find_spec("tf_agents") else ["interop"]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if not importlib.util.find_spec("hypothesis"):
        return
    import hypothesis

    hypothesis.settings.register_profile(
        "repeatable",
        derandomize=False,  # It would override the seed.
        database=None,
        deadline=None,
        max_examples=50,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )
    hypothesis.settings.load_profile("repeatable")
    config.option.hypothesis_seed = config.option.hypothesis_seed or str(TEST_SEED)


def pytest_collection_finish():
    # Excludes the objects created by importing TensorFlow from every full garbage collection.
    gc.freeze()


def seed_generators(name):
    """Seeds every generator from `TEST_SEED` and `name`, which identifies a test or fixture.

    With `name`, a fixture and its test never sample the same weights, which could hide a bug.
    """
    seed = zlib.crc32(f"{TEST_SEED}:{name}".encode()) >> 1
    random.seed(seed)
    np.random.seed(seed)
    # NumPy asks this function for entropy when it gets no seed, as in `space.sample()`,
    # `env.reset()` and `default_rng()`. Each such generator still differs from the others.
    np.random.bit_generator.randbits = random.Random(seed).getrandbits
    if tensorflow := sys.modules.get("tensorflow"):
        tensorflow.random.set_seed(seed)
    for package in ("keras", "tf_keras"):
        if keras := sys.modules.get(package):
            keras.utils.set_random_seed(seed)


@pytest.fixture(autouse=True)
def _seed_test(request):
    seed_generators(request.node.nodeid)


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    # A shared fixture is built before `_seed_test`, for the first test that requests it.
    if fixturedef.scope != "function":
        seed_generators(f"{request.node.nodeid}:{fixturedef.argname}")
