"""Tests that conftest.py seeds every random number generator that the tests use."""

import random

import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests import conftest

SAMPLERS = {
    "random": random.random,
    "numpy": np.random.random,
    "numpy_generator": lambda: np.random.default_rng().random(),
    "gymnasium": lambda: gymnasium.spaces.Box(0, 1, ()).sample(),
    "tensorflow": lambda: tf.random.uniform([]),
    "keras_3": lambda: keras.initializers.RandomNormal()([]),
    "keras_2": lambda: tf_keras.initializers.RandomNormal()([]),
}


@pytest.mark.parametrize("sample", SAMPLERS.values(), ids=SAMPLERS)
def test_samples_depend_only_on_test_name_and_seed(sample, request, monkeypatch):
    def seed_and_sample(name):
        conftest.seed_generators(name)
        return float(sample())

    first, second = float(sample()), float(sample())
    assert first != second
    assert seed_and_sample(request.node.nodeid) == first
    assert seed_and_sample("another test") != first
    monkeypatch.setattr(conftest, "TEST_SEED", conftest.TEST_SEED + 1)
    assert seed_and_sample(request.node.nodeid) != first
