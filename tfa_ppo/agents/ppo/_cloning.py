"""Behavioral cloning: fits a PPO agent's actor to logged actions and its critic to the returns.

The actor must remain stochastic, or PPO could not improve on it. For continuous actions only the
mean is fitted, because the maximum-likelihood standard deviation for a scripted policy is 0.
Discrete targets use label smoothing over the legal actions.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp
import tree
from tensorflow_probability.python.distributions import Categorical, Distribution

from tfa_ppo._core import model_variables, spec_checks
from tfa_ppo._core.intervals import compute_mean_interval
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.random_stream import RandomStream
from tfa_ppo._core.reductions import sum_per_row
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._core.tracing import make_tf_function
from tfa_ppo._optimization import compilation, numeric_checks, optimizers, training_batch
from tfa_ppo._optimization.gradient_step import GradientStep, Metrics
from tfa_ppo._optimization.minibatches import Minibatches
from tfa_ppo._optimization.replicas import Replicas
from tfa_ppo.agents.ppo import _methods, _targets
from tfa_ppo.agents.ppo._cloning_data import FORWARD_PASS_ROWS, Labels, LogStore, Shards
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.distributions import _categorical, ops
from tfa_ppo.errors import TrainingError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory

_LEARNING_RATE = 2e-3
_LABEL_SMOOTHING = 0.04  # The probability mass that is spread over the legal actions.
# How many times the value targets and recurrent states are recomputed, and the fit is measured.
_TARGET_UPDATES = 30
_MIN_GRADIENT_STEPS = 4000


class CloningResult(NamedTuple):
    """How well the networks match the held-out rows, or the training rows if there are none.

    A head is measured on the rows where it is fitted, given the logged choices of other heads.
    """

    epochs: int
    selected_epoch: int  # The actor has the weights of this epoch.
    held_out_steps: int
    accuracies: dict[str, float]  # By discrete head, the fraction of actions that equal the mode.
    relative_errors: dict[str, float]  # By continuous head, the RMSE in standard deviations.
    unmeasured_heads: list[str]  # Those that are fitted on none of the rows.
    returns_explained: float | None  # None without rewards.


class _CloningBatch(NamedTuple):
    time_steps: TimeStep
    actions: Nest
    has_action: tf.Tensor  # As in `Labels`.
    returns: tf.Tensor
    has_return: tf.Tensor  # A row without a next step still has an action to fit.
    weights: tf.Tensor
    state: Nest


class _Measurement(NamedTuple):
    """The fit of each row, as tensors or as arrays. The first three have a last axis of heads."""

    losses: Nest
    errors: Nest  # The fraction of wrong choices, or the mean of the scaled squared errors.
    has_action: Nest
    values: Nest
    returns: Nest
    has_return: Nest


def fit_normalizers(agent: PPOAgent, store: LogStore, rollout_steps: int) -> None:
    """Adds logged rows to the statistics of the agent's normalizers.

    Args:
        agent: The agent whose normalizers are updated.
        store: The rows.
        rollout_steps: The length into which rewards are split, because the reward scale depends on
            the length of a rollout.
    """
    chunk_rows = min(FORWARD_PASS_ROWS, store.max_shard_rows)
    for rows in store.iterate_chunks(rollout_steps * max(chunk_rows // rollout_steps, 1)):
        is_step = rows.step_type != LAST
        if is_step.any():
            agent.update_observation_normalizer(_select_rows(rows.observation, is_step))
        if not (has_reward := is_step & rows.policy_info.has_reward).any():
            continue
        padding = -len(rows.reward) % rollout_steps
        reward, valid_mask, is_first = (
            tf.constant(np.pad(leaf, (0, padding)).reshape(-1, rollout_steps))
            for leaf in (rows.reward, has_reward, rows.step_type == FIRST)
        )
        with agent._extra_inputs.set_temporarily(valid_mask=valid_mask, is_first=is_first):
            agent.update_reward_normalizer(reward)


class BehavioralCloning:
    """Trains `agent`'s networks with a separate optimizer, which leaves PPO's untouched.

    Args:
        agent: An agent on one device. Its minibatch size, sequence length and value settings apply.
        store: The logged rows, of which some episodes are held out.
        epochs: The number of passes over the others. None derives it from a minimum number of
            gradient steps.
        seed: The seed of the held-out episodes and of the minibatch order.
    """

    def __init__(self, agent: PPOAgent, store: LogStore, epochs: int | None, seed: int) -> None:
        self._agent, self._networks, self._settings = agent, agent._networks, agent._settings
        self._recurrent = bool(self._networks.state_spec)
        self._random, self._rng = RandomStream(seed, "cloning"), np.random.default_rng(seed)
        self._action_scales = _compute_action_scales(store)
        training, held_out = store.split_segments(self._recurrent, self._rng)
        self._has_held_out = bool(len(held_out.starts))
        length = None
        if self._recurrent:
            length = self._settings.sequence_length or int(training.lengths.max())
        self._shards = Shards(store, training, store.max_shard_rows, length)
        self._sequence_length = self._shards.sequence_length
        measured_rows = min(FORWARD_PASS_ROWS, store.max_shard_rows)
        self._measured_shards = Shards(
            store, held_out if self._has_held_out else training, measured_rows, None
        )
        self._measure_rollout = make_tf_function(self._compute_measurement)

        steps_per_epoch = sum(map(self._count_minibatches, self._shards.iterate(self._rng)))
        if epochs is None:
            epochs = _TARGET_UPDATES * math.ceil(
                _MIN_GRADIENT_STEPS / steps_per_epoch / _TARGET_UPDATES
            )
        self._epochs = epochs
        rate = keras.optimizers.schedules.CosineDecay(_LEARNING_RATE, epochs * steps_per_epoch)
        networks = {"actor": self._networks.actor, "value": self._networks.critic}
        optimizer = optimizers.wrap_optimizer(keras.optimizers.Adam(rate), list(networks.values()))
        self._step = GradientStep(self._compute_loss, networks, optimizer, Replicas(), max_norm=1.0)

    def run(self) -> CloningResult:
        """Trains for all epochs. If the actor overfits, restores its best held-out epoch.

        Raises:
            TrainingError: If the loss, a gradient or a weight is not finite.
        """
        variables = self._get_actor_variables()
        best_epoch, best_losses, best_values = self._epochs, None, []
        for epoch in self._train():
            if self._has_held_out:
                losses = self._measure().losses.sum(-1)
                if best_losses is None or losses.mean() < best_losses.mean():
                    best_epoch, best_losses = epoch, losses
                    best_values = [variable.numpy() for variable in variables]
        if best_losses is not None:
            excess_loss, half_width = compute_mean_interval(losses - best_losses)
            if excess_loss > half_width:
                for variable, value in zip(variables, best_values, strict=True):
                    variable.assign(value)
                return self._create_result(best_epoch)
        return self._create_result(self._epochs)

    def _train(self) -> Iterator[int]:
        """Trains for all epochs, and yields their count at up to `_TARGET_UPDATES` points."""
        probe = compilation.Probe(self._probe_networks, self._agent.training_data_spec)
        update = compilation.CompiledUpdate(
            self._train_epochs, self._agent._jit_compile, probe, False, self._step.device
        )
        boundaries = np.arange(_TARGET_UPDATES + 1) * self._epochs // _TARGET_UPDATES
        for start, stop in itertools.pairwise(np.unique(boundaries).tolist()):
            self._current_epochs = stop - start if self._shards.count == 1 else 1
            for _ in range(start, stop, self._current_epochs):
                for rollout in self._shards.iterate(self._rng):
                    error_code = update(rollout, variant=self._current_epochs)
                    if error_code != numeric_checks.NONE:
                        message = numeric_checks.MESSAGES[int(error_code)]
                        raise TrainingError(f"Cloning failed. {message}.")
            yield stop

    def _count_minibatches(self, rollout: training_batch.Rollout) -> int:
        """Returns the number of gradient steps in one epoch on `rollout`."""
        if not (size := self._settings.minibatch_size):
            return 1
        length = self._sequence_length if self._recurrent else 1
        unit_count = np.asarray(rollout.weights).reshape(-1, length).any(1).sum()
        return math.ceil(unit_count / max(size // length, 1))

    def _get_actor_variables(self) -> list[tf.Variable]:
        """Returns the actor's variables, and the critic's if it shares any of them."""
        actor, critic = self._networks.actor, self._networks.critic
        actor_variables, critic_variables = map(model_variables.collect_variables, (actor, critic))
        variables = model_variables.collect_variables(actor, critic)
        is_shared = len(variables) < len(actor_variables) + len(critic_variables)
        return variables if is_shared else actor_variables

    def _measure(self) -> _Measurement:
        """Returns the fit of the measured rows, in the same order at every call."""
        chunks = [
            tree.map_structure(np.asarray, self._measure_rollout(rollout))
            for rollout in self._measured_shards.iterate(np.random.default_rng(0))
        ]
        return tree.map_structure(lambda *leaves: np.concatenate(leaves), *chunks)

    def _create_result(self, selected_epoch: int) -> CloningResult:
        """Measures the current networks, and returns their accuracies and errors by head."""
        fit = self._measure()
        accuracies, relative_errors, unmeasured_heads = {}, {}, []
        for head, (path, spec) in enumerate(tree.flatten_with_path(self._agent.action_spec)):
            name = spec_checks.join_path(path) or "action"
            errors = fit.errors[fit.has_action[:, head], head].astype(np.float64)
            if not errors.size:
                unmeasured_heads.append(name)
            elif spec.dtype.is_floating:
                relative_errors[name] = math.sqrt(errors.mean())
            else:
                accuracies[name] = 1 - float(errors.mean())
        returns_explained = None
        if (returns := fit.returns[fit.has_return]).size:
            value_error = np.square(fit.values[fit.has_return] - returns).mean()
            returns_explained = 1 - float(value_error / max(returns.var(), 1e-12))
        held_out_steps = len(fit.losses) if self._has_held_out else 0
        return CloningResult(
            self._epochs,
            selected_epoch,
            held_out_steps,
            accuracies,
            relative_errors,
            unmeasured_heads,
            returns_explained,
        )

    def _compute_measurement(self, rollout: training_batch.Rollout) -> _Measurement:
        """Runs the networks on whole segments, and returns the fit of the rows that have weight."""
        rows = rollout.rows
        steps = TimeStep(rows.step_type, rows.reward, rows.discount, rows.observation)
        distributions, values, _ = self._networks.predict(steps, (), with_values=True)
        has_action = rows.policy_info.has_action
        losses, errors = self._compute_head_losses(distributions, rows.action, has_action)
        fit = _Measurement(
            losses, errors, has_action, values, *self._estimate_returns(rollout, values)
        )
        return tf.nest.map_structure(lambda leaf: leaf[tf.not_equal(rollout.weights, 0)], fit)

    def _estimate_returns(
        self, rollout: training_batch.Rollout, values: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the critic's `[B, T]` targets given its `values`, and where they are valid."""
        rows = rollout.rows
        with_values = rollout._replace(rows=rows._replace(policy_info={"value_prediction": values}))
        targets = _targets.estimate_targets(self._agent, self._networks, with_values)
        return targets["return"], targets["valid"] & rows.policy_info.has_reward

    def _train_epochs(
        self, boundary: compilation.CompileBoundary, rollout: training_batch.Rollout
    ) -> tf.Tensor:
        """Trains `_current_epochs` epochs on new targets and states. Returns the error code."""
        rows = rollout.rows
        labels: Labels = rows.policy_info
        steps = self._split_sequences(
            TimeStep(rows.step_type, rows.reward, rows.discount, rows.observation)
        )
        states, values = self._unroll_networks(steps)
        values = tf.reshape(tf.transpose(values, [1, 0, 2]), rows.step_type.shape)
        targets = self._split_sequences(
            (rows.action, labels.has_action, *self._estimate_returns(rollout, values))
        )
        actions, has_action, returns, has_return = targets
        weights = self._split_sequences(rollout.weights)
        state = tf.nest.map_structure(lambda leaf: leaf[:, :, None], states)
        batch = _CloningBatch(steps, actions, has_action, returns, has_return, weights, state)
        seed = self._random.next()
        minibatches: Minibatches[Nest] = Minibatches(
            tf.nest.map_structure(lambda leaf: tf.reshape(leaf, [-1, *leaf.shape[2:]]), batch),
            size=self._settings.minibatch_size,
            sequence_length=None,
            recurrent=self._recurrent,
            epochs=self._current_epochs,
            seed=seed,
        )
        no_error = tf.constant(numeric_checks.NONE)
        return self._step.run_epochs(minibatches, seed, no_error, boundary).error_code

    def _split_sequences(self, nest: Nest) -> Nest:
        """Splits `[B, T]` leaves into K consecutive sequences, as `[K, B, sequence length]`."""

        def split_leaf(leaf: tf.Tensor) -> tf.Tensor:
            leaf = tf.reshape(leaf, [leaf.shape[0], -1, self._sequence_length, *leaf.shape[2:]])
            return tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)])

        return tf.nest.map_structure(split_leaf, nest)

    def _unroll_networks(self, steps: TimeStep) -> tuple[Nest, tf.Tensor]:
        """Returns the state before each of the `[K, B]` sequences, and their current values."""

        def advance(carry: Nest, sequences: TimeStep) -> Nest:
            state = carry[1]
            _, values, next_state = self._networks.predict(sequences, state, with_values=True)
            return state, tf.nest.pack_sequence_as(state, tf.nest.flatten(next_state)), values

        start = tensor_spec.zero_spec_nest(self._networks.state_spec, steps.step_type.shape[1:2])
        states, _, values = tf.scan(
            advance, steps, (start, start, tf.zeros(steps.reward.shape[1:]))
        )
        return tf.nest.map_structure(tf.stop_gradient, (states, values))

    def _compute_loss(self, batch: _CloningBatch, seed: tf.Tensor) -> Metrics:
        """Returns the sum of the action, value and regularization losses of `batch` as "loss"."""
        forward = _methods.run_forward_pass(
            self._networks, batch.time_steps, batch.state, seed, self._settings.training
        )
        losses, _ = self._compute_head_losses(
            forward.distributions, batch.actions, batch.has_action
        )
        # The zero-weighted entropy connects the standard deviations, which avoids a warning.
        row_losses = tf.reduce_sum(losses, -1) + 0 * forward.entropies
        value_error = training_batch.compute_masked_mean(
            tf.square(forward.values - batch.returns),
            tf.where(batch.has_return, batch.weights, 0.0),
        )
        loss = training_batch.compute_masked_mean(row_losses, batch.weights)
        loss += self._settings.value_pred_loss_coef * value_error
        weight_losses = model_variables.compute_regularization_losses(
            self._networks.actor, self._networks.critic
        )
        penalties = [*forward.layer_losses, *weight_losses]
        return {"loss": loss + sum(tf.cast(tf.reduce_sum(x), tf.float32) for x in penalties)}

    def _compute_head_losses(
        self, distributions: Nest, actions: Nest, has_action: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the `losses` and `errors` of a `_Measurement`. A loss is 0 without an action."""
        rank, losses, errors = has_action.shape.rank - 1, [], []
        heads = tf.nest.flatten(ops.condition(distributions, actions))
        for head, action, scale in zip(
            heads, tf.nest.flatten(actions), self._action_scales, strict=True
        ):
            difference = tf.cast(ops.mode(head), tf.float32) - tf.cast(action, tf.float32)
            if action.dtype.is_floating:
                loss = error = tf.square(difference / scale)
            else:
                loss = _compute_smoothed_cross_entropy(head, action)
                error = tf.cast(tf.not_equal(difference, 0), tf.float32)
            losses.append(sum_per_row([loss], rank))
            errors.append(sum_per_row([error], rank) / error.shape[rank:].num_elements())
        return tf.where(has_action, tf.stack(losses, -1), 0.0), tf.stack(errors, -1)

    def _probe_networks(self, rows: Trajectory) -> Nest:
        """Runs both networks on `rows`, as the `compilation.Probe` that is only traced."""
        steps = TimeStep(rows.step_type, rows.reward, rows.discount, rows.observation)
        distributions, values, _ = self._networks.predict(steps, (), with_values=True)
        return tf.nest.flatten(ops.mode(distributions)), values


def _compute_smoothed_cross_entropy(head: Distribution, action: tf.Tensor) -> tf.Tensor:
    """Returns each element's cross-entropy between `head` and the label-smoothed `action`."""
    while isinstance(head, tfp.distributions.Independent):
        head = head.distribution
    if not isinstance(head, Categorical):
        return -head.log_prob(action)
    logits = _categorical.get_logits(head)
    legal = logits > 0.75 * _categorical.MASKED
    legal_count = tf.maximum(tf.reduce_sum(tf.cast(legal, logits.dtype), -1), 1)
    uniform = tf.reduce_sum(tf.where(legal, tf.nn.log_softmax(logits), 0), -1) / legal_count
    return (
        -(1 - _LABEL_SMOOTHING) * _categorical.log_prob(head, action) - _LABEL_SMOOTHING * uniform
    )


def _compute_action_scales(store: LogStore) -> list[np.ndarray]:
    """Returns, by head, each element's standard deviation over the rows where it is fitted.

    For a constant element that is its magnitude, or else 1.
    """
    chunks = []
    for rows in store.iterate_chunks(store.max_shard_rows):
        has_action, moments = rows.policy_info.has_action, []
        for head, leaf in enumerate(tree.flatten(rows.action)):
            values = leaf[has_action[:, head]].astype(np.float64)
            moments.append([np.sum(values**power, 0) for power in range(3)])
        chunks.append(moments)
    scales = []
    for count, total, square_total in tree.map_structure(lambda *sums: sum(sums), *chunks):
        mean, mean_square = total / np.maximum(count, 1), square_total / np.maximum(count, 1)
        deviation, size = np.sqrt(np.maximum(mean_square - mean**2, 0)), np.sqrt(mean_square)
        scale = np.where(deviation > 1e-3 * size, deviation, np.where(size > 0, size, 1))
        scales.append(scale.astype(np.float32))
    return scales


def _select_rows(nest: Nest, mask: np.ndarray) -> Nest:
    """Returns the rows of each array in `nest` where `mask` is True, as tensors."""
    return tree.map_structure(lambda leaf: tf.constant(leaf[mask]), nest)
