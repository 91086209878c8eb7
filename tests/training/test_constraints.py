"""Tests training under constraints, against closed-form optima and NumPy models."""

import contextlib
import dataclasses
import functools

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tests.multi_agent.fake_envs import Nim
from tests.training.production_env import PRICES, ProductionEnv
from tfa_ppo._core.step_types import FIRST, LAST, MID
from tfa_ppo._optimization import training_batch
from tfa_ppo._storage import migrations, state_file
from tfa_ppo.errors import TrainingError, UserError
from tfa_ppo.training.components import agent_factory
from tfa_ppo.training.config import PPOConfig
from tfa_ppo.training.config.constraints import parse_constraints
from tfa_ppo.training.engine import trainer_factory
from tfa_ppo.training.engine.constraints import costs, multiplier
from tfa_ppo.training.engine.constraints.episode_buffer import EpisodeBuffer
from tfa_ppo.training.engine.constraints.final_costs import FinalCostRedistributor
from tfa_ppo.training.engine.rollouts.protocol import Rollout
from tfa_ppo.trajectories import time_step as ts
from tfa_ppo.trajectories.trajectory import Trajectory


def open_trainer(**settings):
    defaults = {
        "env": ProductionEnv,
        "num_envs": 2,
        "rollout_steps": 12,
        "hidden_sizes": (8,),
        "jit_compile": "off",
    }
    return contextlib.closing(trainer_factory.create_trainer(PPOConfig(**defaults | settings)))


@pytest.fixture
def create_trainer():
    with contextlib.ExitStack() as cleanup:
        yield lambda **settings: cleanup.enter_context(open_trainer(**settings))


def train_iterations(trainer, count):
    rows = [trainer.train_one_step() for _ in range(count)]
    return [{name: value for name, value in row.items() if name[-2:] != "_s"} for row in rows]


@pytest.fixture(
    scope="module",
    params=[("info/sum/cost<=4e8,mean_length>=3", 1e9), ("info/final/mean_cost>=-1e-10", -1e-9)],
    ids=["large summed cost", "small final value"],
)
def trained(request):
    """A trainer under the constraint `E[a] <= 0.1` in some unit, and its metrics."""
    constraints, cost_scale = request.param
    with open_trainer(
        constraints=constraints,
        env_kwargs={"cost_scale": cost_scale},
        num_envs=4,
        rollout_steps=51,  # Episodes span rollouts.
        epochs=4,
        learning_rate=0.01,
        total_steps=20_000,
    ) as trainer:
        yield trainer, train_iterations(trainer, 116)


def test_policy_reaches_closed_form_optimum_in_any_cost_unit(trained):
    trainer, rows = trained
    actions = trainer.agents["policy"].policy.action(ts.restart(PRICES, 2)).action
    np.testing.assert_allclose(actions, PRICES - 0.4, atol=0.08)
    active, *inactive = parse_constraints(trainer.config.constraints)
    assert 0.5 < np.mean([row[active.metric] / active.bound for row in rows[-25:]]) <= 1
    assert rows[-1][f"multiplier/{active}"] > 0
    assert all(row[f"multiplier/{other}"] == 0 for row in rows for other in inactive)


def test_restored_state_reproduces_iterations(trained):
    trainer, _ = trained
    message = state_file.to_bytes(trainer.get_state(), migrations.WORKER_MESSAGE)
    expected = train_iterations(trainer, 3)
    assert trainer.set_state(state_file.from_bytes(message, migrations.WORKER_MESSAGE)) == []
    assert train_iterations(trainer, 3) == expected


def test_agent_state_loads_into_agent_without_constraints(trained):
    trainer, _ = trained
    config = dataclasses.replace(trainer.config, constraints=())
    agent = agent_factory.build_agents_from_description(config, trainer.describe())["policy"]
    agent.set_state(trainer.agents["policy"].get_state())


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_controller_matches_numpy_pid_in_any_unit(unit):
    rng = np.random.default_rng(0)
    means = np.repeat([-1.0, 5.0, -5.0], [5, 600, 800])
    batches = [rng.normal(mean, 0.1, rng.integers(1, 6)) for mean in means]
    counts = np.array([len(batch) for batch in batches])
    batch_means = np.array([batch.mean() for batch in batches])
    squares = np.array([np.mean(batch**2) for batch in batches])

    def compute_moving_average(values, decay):
        kernel = decay ** np.arange(len(values))
        return (np.convolve(counts * values, kernel) / np.convolve(counts, kernel))[: len(values)]

    errors = compute_moving_average(
        batch_means + multiplier.SAFETY_MARGIN * np.sqrt(squares), multiplier.MEAN_DECAY
    ) / np.sqrt(compute_moving_average(squares, multiplier.SQUARE_DECAY))
    controller, integral, multipliers = multiplier.MultiplierController(), 0.0, []
    for batch, error, change in zip(batches, errors, np.diff(errors, prepend=0), strict=True):
        integral = np.clip(
            integral + multiplier.INTEGRAL_GAIN * error, 0, multiplier.MAX_MULTIPLIER
        )
        expected = multiplier.PROPORTIONAL_GAIN * error + multiplier.DERIVATIVE_GAIN * max(
            change, 0
        )
        controller.update_multiplier(len(batch), unit * batch.sum(), np.sum((unit * batch) ** 2))
        controller.update_multiplier(0, 0.0, 0.0)  # An iteration in which no episode ends.
        multipliers.append(controller.multiplier)
        assert multipliers[-1] == pytest.approx(
            np.clip(expected + integral, 0, multiplier.MAX_MULTIPLIER)
        )
    assert (multipliers[0], max(multipliers), multipliers[-1]) == (0, multiplier.MAX_MULTIPLIER, 0)


def test_cost_model_attributes_final_value_to_the_observations_that_cause_it(create_trainer):
    agent, rng = create_trainer().agents["policy"], np.random.default_rng(0)
    redistributor = FinalCostRedistributor(agent, env_count=32, rollout_steps=20, seed=0)
    step_type = np.tile([FIRST, *[MID] * 19, LAST], (32, 1))
    is_last_step = step_type[:, 1:] == LAST
    for _ in range(30):
        observation = rng.normal(size=(32, 21, 1)).astype(np.float32)
        true_costs = np.maximum(observation[:, 1:, 0], 0)
        values = is_last_step * (1000 + true_costs.sum(1, keepdims=True))
        rows = Trajectory(step_type[:, :-1], observation[:, :-1], (), (), step_type[:, 1:], (), ())
        actual = redistributor.redistribute_costs(
            Rollout(rows, None, ts.TimeStep((), (), (), observation[:, -1])),
            costs.RolloutCosts(values, is_last_step, (), 0, 0),
            has_final_value=True,
        )
    assert np.corrcoef(actual[:, :-1].ravel(), true_costs[:, :-1].ravel())[0, 1] > 0.9
    assert np.corrcoef(actual.sum(1), values[:, -1])[0, 1] == pytest.approx(1, abs=0.01)


def test_episode_buffer_samples_whole_episodes_newest_first():
    lengths = [3, 30, 1, 9, 4]
    step_type = np.concatenate([[FIRST, *[MID] * (length - 1), LAST] for length in lengths])
    episode_indices = np.repeat(np.arange(5.0), np.add(lengths, 1))
    values = np.where(episode_indices == 3, np.nan, 10 * episode_indices)
    buffer, rng, last_steps = EpisodeBuffer(1, 4), np.random.default_rng(0), []
    columns = np.stack([step_type, np.roll(step_type, -1), episode_indices, values])[:, None]
    for types, next_types, observation, block_values in np.split(columns, 13, axis=2):
        rows = Trajectory(types, observation, (), (), next_types, (), ())
        last_steps += buffer.add_rollout(rows, block_values, rng)
    assert last_steps == [(0, 2), (0, 1), (0, 3), (0, 2)]
    batch = buffer.pack_episodes(observation)
    np.testing.assert_equal(batch.observation[batch.weights > 0], [4] * 4 + [2] + [1] * 4 + [0] * 3)
    step_counts = np.bincount(batch.episode_ids[0], batch.weights[0])
    np.testing.assert_equal(step_counts[step_counts > 0], [4, 1, 30, 3])
    np.testing.assert_equal(batch.values[0, np.flatnonzero(step_counts)], [40, 20, 10, 0])


@pytest.mark.parametrize("normalize_advantages", [True, False])
def test_update_combines_advantages_like_numpy(create_trainer, normalize_advantages):
    trainer = create_trainer(normalize_advantages=normalize_advantages)
    agent, rollouts = trainer.agents["policy"], []
    trainer._rollouts._update = lambda _, by_group: rollouts.append(by_group["policy"])
    trainer._rollouts.collect_and_update(np.float32(0))
    rollout = training_batch.read_rollout(*rollouts[0], agent.collect_data_spec)
    cost_advantages = np.random.default_rng(0).normal(size=(2, 2, 12)).astype(np.float32)
    multipliers = np.float32([0.5, 2.0])
    terms = training_batch.CostAdvantages(cost_advantages, multipliers)

    build_inputs = agent._get_update()._build_loss_inputs
    valid_mask = rollouts[0].experience.step_type != LAST
    advantages = build_inputs(rollout).advantages.numpy()[valid_mask]
    penalties = np.tensordot(multipliers, cost_advantages, 1)[valid_mask]
    padded = training_batch.pad_rollout(rollout._replace(costs=terms))
    actual = build_inputs(padded).advantages.numpy()[:, :12][valid_mask]
    np.testing.assert_allclose(actual, (advantages - advantages.std() * penalties) / 3.5, atol=1e-5)


@pytest.mark.parametrize("text", ["mean_return", "mean_length", "info/final/x", "info/sum/x"])
def test_tracker_matches_episode_loop_across_rollouts(text):
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 9, 30)
    step_type = np.concatenate([[FIRST, *[MID] * (length - 1), LAST] for length in lengths])
    reward, values = rng.normal(size=(2, len(step_type)))
    values[rng.random(len(values)) < 0.3] = np.nan
    starts = np.flatnonzero(step_type == FIRST)
    episodes = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    expected = {
        "mean_return": [reward[episode].sum() for episode in episodes],
        "mean_length": lengths,
        "info/final/x": [x for episode in episodes if not np.isnan(x := values[episode][-1])],
        "info/sum/x": [np.nansum(values[episode]) for episode in episodes],
    }[text]

    tracker = costs.CostTracker(*parse_constraints(f"{text}>=0.5"))
    columns = np.stack([step_type, np.roll(step_type, -1), reward, values])[:, None]
    results = [
        tracker.measure_rollout(Trajectory(types, (), (), (), next_types, rewards, ()), {"x": x})
        for types, next_types, rewards, x in np.array_split(columns, 25, axis=2)
    ]
    violations = np.concatenate([result.violations for result in results])
    np.testing.assert_allclose(violations, 0.5 - np.array(expected), atol=1e-12)
    assert sum(result.value_sum for result in results) == pytest.approx(np.sum(expected))
    assert sum(result.value_count for result in results) == len(expected)


def create_vector_env(mode):
    factories = [functools.partial(ProductionEnv, horizon=horizon) for horizon in (3, 4)]
    return SyncVectorEnv(factories, autoreset_mode=mode)


@pytest.mark.parametrize(
    "settings",
    [{}, {"env_workers": 2}]
    + [{"env": functools.partial(create_vector_env, mode)} for mode in AutoresetMode],
)
def test_recorded_info_is_aligned_with_rollout_rows(create_trainer, settings):
    rollouts, keys = create_trainer(**settings)._rollouts, ["nested/reward", "mean_cost"]
    blocks = []
    rollouts._update = lambda _, by_group: blocks.append(by_group["policy"].experience)
    for _ in range(2):
        costs.start_recording(rollouts.pool, keys)
        rollouts.collect_and_update(np.float32(0))
        rows = blocks.pop()
        info = costs.read_recorded_info(rollouts.pool, keys, rows.step_type)
        expected = np.where(rows.step_type == LAST, np.nan, rows.reward)
        np.testing.assert_allclose(info.values["nested/reward"], expected, rtol=1e-6)
        np.testing.assert_equal(np.isfinite(info.values["mean_cost"]), rows.next_step_type == LAST)
        assert info.seen_keys == {"cost", *keys}


@pytest.mark.parametrize(
    ("settings", "error_type", "message"),
    [
        (
            {"constraints": "info/sum/costs<=1"},
            UserError,
            r"info\['costs'\].*keys seen are cost, mean_cost, nested/reward\. Did you mean cost",
        ),
        (
            {"constraints": "info/sum/cost<=1", "env_kwargs": {"cost_scale": np.nan}},
            TrainingError,
            r"info\['cost'\] of environment 0 is nan",
        ),
        (
            {"constraints": "mean_length<=9", "env": "CartPole-v1", "env_backend": "graph"},
            UserError,
            "constraints=mean_length<=9.*env_backend=graph",
        ),
        ({"constraints": "mean_length<=9", "env": Nim}, UserError, "constraints=.*several agents"),
    ],
)
def test_unusable_constraint_raises_in_first_iteration(
    create_trainer, settings, error_type, message
):
    with pytest.raises(error_type, match=message):
        create_trainer(**settings).train_one_step()
