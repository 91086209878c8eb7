import dataclasses
import functools
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfa_ppo
from tests.training import own_agent
from tfa_ppo.agents import PPOAgent, PPOClipAgent
from tfa_ppo.errors import UserError
from tfa_ppo.specs import BoundedTensorSpec
from tfa_ppo.training import export
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.components.schedules import Schedules
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.trajectories import time_step as ts


class AdamSubclass(keras.optimizers.Adam):
    def __init__(self, learning_rate, epsilon=1.0):
        super().__init__(learning_rate, epsilon=epsilon)


def build_agent(progress=None, **settings):
    config = tfa_ppo.PPOConfig(hidden_sizes=(2,), **settings)
    specs = ts.time_step_spec(tf.TensorSpec([3])), BoundedTensorSpec([], tf.int64, 0, 1)
    return agent_factory.build_agent(config, *specs, progress=progress)


def get_custom_variables(agent):
    return {k: v for k, v in agent.get_state()["policy"].items() if k.startswith("agent/")}


@pytest.mark.slow
def test_agent_subclass_trains_logs_and_loads_with_in_graph_schedule(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "export_agents", lambda *_: [])
    kernels = []

    class KernelRecorder(tfa_ppo.Callback):
        def on_iteration(self, trainer, row):
            kernels.append(trainer.agents["policy"].head.kernel.numpy())

    config = tfa_ppo.PPOConfig(
        env="CartPole-v1",
        env_backend="graph",
        root_dir=tmp_path,
        agent=f"{own_agent.__file__}:Predicting(weight=2)",
        optimizer=lambda rate: keras.optimizers.SGD(rate),
        learning_rate_schedule=lambda fraction: 0 if fraction > 0.4 else 1,
        total_steps=32,
        num_envs=2,
        rollout_steps=4,
        epochs=3,
        hidden_sizes=(2,),
        jit_compile="off",
    )
    run = tfa_ppo.train(config, verbose=False, callbacks=[KernelRecorder])
    kernel_changed = [bool((a != b).any()) for a, b in itertools.pairwise(kernels)]
    assert kernel_changed[0] and not any(kernel_changed[1:]) and run.metrics["prediction_loss"] > 0
    loaded = tfa_ppo.load_run(tmp_path).agents["policy"]
    assert (loaded.weight, float(loaded.minibatches)) == (2, 3 * len(kernels))
    np.testing.assert_array_equal(loaded.head.kernel, kernels[-1])


def test_subclass_variables_are_deduplicated_and_seeded():
    first_agent, same_seed_agent, other_seed_agent = (
        build_agent(agent=own_agent.Predicting, seed=seed) for seed in (1, 1, 2)
    )
    assert list(get_custom_variables(first_agent)) == [
        "agent/head/bias",
        "agent/head/kernel",
        "agent/minibatches",
    ]
    np.testing.assert_array_equal(first_agent.head.kernel, same_seed_agent.head.kernel)
    assert (first_agent.head.kernel.numpy() != other_seed_agent.head.kernel.numpy()).all()
    assert get_custom_variables(build_agent()) == {}

    class EarlyVariableAgent(PPOClipAgent):
        def __init__(self, *args, **kwargs):
            self.before = tf.Variable(0.0)
            super().__init__(*args, **kwargs)

    assert list(get_custom_variables(build_agent(agent=EarlyVariableAgent))) == ["agent/before"]


def test_agent_arguments_override_trainer_arguments():
    agent = build_agent(agent=functools.partial(PPOAgent, initial_adaptive_kl_beta=3.0))
    assert float(agent.adaptive_kl_loss(1.0)) == 3


def test_lazily_built_layer_is_rejected():
    class LazyLayerAgent(PPOClipAgent):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.head = keras.layers.Dense(1)

    agent = build_agent(agent=LazyLayerAgent)
    agent.head(np.ones((1, 3)))
    with pytest.raises(UserError, match="agent/head/bias was made after"):
        agent.get_state()


@pytest.mark.parametrize(
    ("optimizer_setting", "optimizer_type", "settings"),
    [
        ("adam", keras.optimizers.Adam, {"epsilon": 1e-5}),
        ("AdamW(weight_decay=0.5)", keras.optimizers.AdamW, {"epsilon": 1e-5, "weight_decay": 0.5}),
        ("adamax", keras.optimizers.Adamax, {"epsilon": 1e-5}),
        ("lamb", keras.optimizers.Lamb, {"epsilon": 1e-7}),
        (AdamSubclass, AdamSubclass, {"epsilon": 1e-5}),
        ("nadam(epsilon=0.1)", keras.optimizers.Nadam, {"epsilon": 0.1}),
        ("keras.optimizers:SGD(momentum=0.5)", keras.optimizers.SGD, {"momentum": 0.5}),
        (keras.optimizers.RMSprop, keras.optimizers.RMSprop, {"epsilon": 1e-7}),
    ],
)
def test_optimizer_receives_arguments_and_scheduled_learning_rate(
    optimizer_setting, optimizer_type, settings
):
    schedules = Schedules()
    optimizer = build_agent(
        schedules,
        optimizer=optimizer_setting,
        learning_rate=2,
        learning_rate_schedule=own_agent.steps,
    )._optimizer
    assert type(optimizer) is optimizer_type
    assert {name: getattr(optimizer, name) for name in settings} == settings
    schedules.set_custom_progress(0.75)
    assert float(optimizer.learning_rate) == 0.5


def test_group_accepts_custom_agent_and_optimizer():
    config = tfa_ppo.PPOConfig(
        env="tests.training.levels:DriftPair",
        groups={"left": ["left"], "right": ["right"]},
        group_settings={"left": {"agent": own_agent.Predicting, "optimizer": "sgd"}},
        hidden_sizes=(2,),
    )
    trainer = trainer_factory.create_trainer(config)
    trainer.close()
    stored = tfa_ppo.PPOConfig.from_dict(dataclasses.replace(trainer.config).to_flags())
    for agents in (
        trainer.agents,
        agent_factory.build_agents_from_description(stored, trainer.describe()),
    ):
        component_types = [
            (type(agent), type(agent._optimizer).__name__) for agent in agents.values()
        ]
        assert component_types == [(own_agent.Predicting, "SGD"), (PPOAgent, "Adam")]


class Narrow(PPOClipAgent):
    def __init__(self, time_step_spec, action_spec):
        pass


class Counting(PPOClipAgent):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.count = tf.Variable(0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"agent": dict}, "name a subclass"),
        ({"agent": Narrow}, r"Narrow, which must pass on \*args and \*\*kwargs"),
        ({"agent": Counting}, "agent/count holds no floats"),
        ({"agent": f"{__name__}:Counting(1)"}, "by name"),
        ({"optimizer": "adamm"}, "Unknown optimizer 'adamm'; choose from .*adamw"),
        ({"optimizer": "sgd(speed=1)"}, "Cannot make the optimizer"),
        ({"optimizer": 3}, "optimizer is a int"),
        ({"optimizer": lambda rate: "sgd"}, "returned a str"),
        ({"entropy_schedule": "square"}, "constant, linear, cosine, file.py:name"),
        ({"entropy_schedule": lambda: 1}, "entropy_schedule must turn the share"),
        ({"entropy_schedule": lambda fraction: float("nan")}, "gave nan at 0"),
        ({"entropy_schedule": own_agent.steps, "entropy_coef": 0}, "a setting that is 0"),
    ],
)
def test_invalid_component_raises_descriptive_error(settings, message):
    with pytest.raises(UserError, match=message):
        build_agent(**settings)
