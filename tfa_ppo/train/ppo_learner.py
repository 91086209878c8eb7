"""Trains a PPO agent on what was just collected, in epochs and minibatches."""

import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api
from tfa_ppo._core.nests import Nest
from tfa_ppo._optimization import strategies
from tfa_ppo.agents.ppo._for_learner import LearnerView
from tfa_ppo.agents.ppo._update import UpdateSchedule
from tfa_ppo.agents.ppo.ppo_agent import PPOAgent
from tfa_ppo.agents.tf_agent import LossInfo
from tfa_ppo.errors import UserError
from tfa_ppo.train import _minibatches, learner
from tfa_ppo.train._reader import DatasetReader
from tfa_ppo.trajectories.trajectory import Trajectory
from tfa_ppo.utils import common

__all__ = ["PPOLearner"]


class PPOLearner:
    """A `Learner` for PPO, which also updates the agent's normalizers.

    A run adds `batches * num_epochs // replicas` to the train step, times the agent's own
    `num_epochs`. `batches` is `rows // minibatch_size`, or without minibatches `num_samples`.

    Differences from TF-Agents:

    - Each epoch shuffles all rows, not a window that spans epochs.
    - Rows after the last full minibatch are trained on, not dropped, so a batch may be larger.
    - The observation normalizer is updated after training, not before.
    - Both datasets are read from the start in each run, and need `num_samples` elements. In
      TF-Agents, a short one repeats, and the normalization dataset continues.
    - The train step, and schedules that read it, advance once per run by the same total, not per
      minibatch.
    - Loss summaries and the result of `run` are means over the last epoch, not one minibatch's
      values.

    The last two apply because all epochs run in one compiled call. `train` is instead called per
    batch without minibatches or shuffling, with `after_train_strategy_step_fn` or
    `use_kwargs_in_agent_train`, or if a subclass overrides `train`. If the row count varies, each
    growth of about 40% recompiles the update, which takes seconds.

    Args:
        root_dir: As for `Learner`.
        train_step: As for `Learner`.
        agent: Built with `update_normalizers_in_train=False`, and for minibatches with
            `compute_value_and_advantage_in_train=False`.
        experience_dataset_fn: Returns a dataset of `(trajectory, info)` pairs with `[B, T]` rows.
            For minibatches, map `agent.preprocess_sequence` over the trajectories.
        normalization_dataset_fn: Returns a dataset of the same rows, for the normalizers.
        num_samples: The number of elements that a run reads from the start of each dataset.
        num_epochs: The number of passes over those elements.
        minibatch_size: The rows of a step, for each replica. None trains on entire elements,
            as recurrent networks require.
        shuffle_buffer_size: Required with minibatches. 1 keeps the rows in order; a larger value
            reshuffles all of them in each epoch.
        after_train_strategy_step_fn: As for `Learner`.
        triggers: As for `Learner`.
        checkpoint_interval: As for `Learner`.
        summary_interval: As for `Learner`.
        use_kwargs_in_agent_train: As for `Learner`.
        strategy: As for `Learner`.

    Attributes:
        num_replicas: The number of replicas of the strategy.
        num_frames_for_training: A variable that holds the number of rows in the last run.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        train_step: tf.Variable,
        agent: PPOAgent,
        experience_dataset_fn: Callable[[], tf.data.Dataset],
        normalization_dataset_fn: Callable[[], tf.data.Dataset],
        num_samples: int,
        num_epochs: int = 1,
        minibatch_size: int | None = None,
        shuffle_buffer_size: int | None = None,
        after_train_strategy_step_fn: Callable[..., object] | None = None,
        triggers: Sequence[Callable[[int], object]] | None = None,
        checkpoint_interval: int = 100000,
        summary_interval: int = 1000,
        use_kwargs_in_agent_train: bool = False,
        strategy: tf.distribute.Strategy | None = None,
    ) -> None:
        sizes: dict[str, int | None] = {"num_samples": num_samples, "num_epochs": num_epochs}
        if minibatch_size:
            sizes |= {"minibatch_size": minibatch_size, "shuffle_buffer_size": shuffle_buffer_size}
        self._view = view = _create_validated_view(agent, sizes)
        self._agent = agent
        self._num_samples, self._num_epochs = int(num_samples), int(num_epochs)
        self._minibatch_size = int(minibatch_size or 0)
        self._shuffles = shuffle_buffer_size != 1
        self._summary_interval = summary_interval
        # The agent's update splits the minibatches, unless user code must receive each one.
        self._agent_splits_minibatches = (
            bool(minibatch_size and self._shuffles and view.has_builtin_train)
            and after_train_strategy_step_fn is None
            and not use_kwargs_in_agent_train
        )
        self._experience_reader = DatasetReader(
            experience_dataset_fn, self._num_samples, "experience"
        )
        self._normalization_reader = DatasetReader(
            normalization_dataset_fn, self._num_samples, "normalization"
        )
        self._pending_trajectories: list[Trajectory] = []  # Not yet in the observation normalizer.
        self._observe_rewards = common.function(view.update_reward_normalizer)
        self._observe_observations = common.function(view.update_observation_normalizer)
        self._generic_learner = learner.Learner(
            root_dir,
            train_step,
            agent,
            after_train_strategy_step_fn=after_train_strategy_step_fn,
            triggers=[self._update_observation_normalizer, *(triggers or ())],
            checkpoint_interval=checkpoint_interval,
            summary_interval=summary_interval,
            use_kwargs_in_agent_train=use_kwargs_in_agent_train,
            strategy=strategy,
        )
        self._strategy = self._generic_learner.strategy
        self._replicas = strategies.create_replicas(self._strategy)
        self.num_replicas = self._strategy.num_replicas_in_sync
        self.num_frames_for_training = tf.Variable(0, trainable=False)

    @property
    def train_step_numpy(self) -> np.integer:
        """The current value of `train_step`."""
        return self._generic_learner.train_step_numpy

    def run(self, parallel_iterations: int = 10) -> LossInfo:
        """Trains on the next `num_samples` elements, and then calls the triggers.

        Args:
            parallel_iterations: Ignored, since each step depends on the previous one.

        Returns:
            The last epoch's mean losses; if `train` is called for each batch, the last call's.
        """
        generic_learner = self._generic_learner
        with private_api.suspend_strategy(), generic_learner.train_summary_writer.as_default():
            normalization_samples = self._normalization_reader.read_pass()
            self._pending_trajectories = [
                _ensure_batch_dim(_minibatches.get_trajectory(sample))
                for sample in normalization_samples
            ]
            # Returns are computed as the experience is read, so update the reward scale first.
            for rows in self._pending_trajectories:
                self._observe_rewards(rows)
            samples = self._experience_reader.read_pass()
            steps = self._count_steps(samples)
            if not self._agent_splits_minibatches:
                return generic_learner.run(steps, self._generate_batches(samples, steps))
            loss_info = self._train_in_single_update(samples, steps)
            for trigger in generic_learner.triggers:
                trigger(self.train_step_numpy)
            return loss_info

    def _update_observation_normalizer(self, _: int) -> None:
        """Moves the pending trajectories into the agent's observation normalizer.

        It runs as the first trigger, so that training uses the statistics of collection.
        """
        while self._pending_trajectories:
            self._observe_observations(self._pending_trajectories.pop(0))

    def _count_steps(self, samples: list[Nest]) -> int:
        """Returns the number of batches per replica over all epochs, equal on all workers.

        Also stores the row count of `samples` in `num_frames_for_training`.
        """
        shapes = [_minibatches.get_trajectory(sample).step_type.shape for sample in samples]
        if invalid_shapes := [shape for shape in shapes if len(shape) != 2]:
            raise UserError(
                f"experience_dataset_fn gives rows of shape {invalid_shapes[0]}; make them [batch, "
                "time], as as_dataset(sample_batch_size=1) does."
            )
        row_count = sum(shape.num_elements() for shape in shapes)
        self.num_frames_for_training.assign(row_count)
        batch_count = row_count // self._minibatch_size if self._minibatch_size else len(samples)
        # The minimum over the workers.
        batch_count = -int(self._replicas.reduce_max(tf.constant(-batch_count)))
        if batch_count * self._num_epochs < self.num_replicas:
            raise UserError(
                f"{row_count} rows give {batch_count * self._num_epochs} batches for "
                f"{self.num_replicas} replicas; raise num_samples or num_epochs, or lower "
                "minibatch_size."
            )
        return batch_count * self._num_epochs // self.num_replicas

    def _train_in_single_update(self, samples: list[Nest], steps: int) -> LossInfo:
        """Runs every epoch and minibatch in one call of the agent's update."""
        flat, _ = _minibatches.flatten_samples([(rows, ()) for rows, _ in samples])
        rows = tf.nest.map_structure(lambda leaf: leaf.swapaxes(0, 1), flat)
        agent_epochs, initial_step = self._view.settings.num_epochs, int(self.train_step_numpy)
        global_minibatch_size = self._minibatch_size * self.num_replicas
        step_count = tf.constant(steps * agent_epochs, self._agent.train_step_counter.dtype)
        schedule = UpdateSchedule(
            global_minibatch_size, self._num_epochs * agent_epochs, step_count
        )
        interval = self._summary_interval
        is_due = (
            bool(interval)
            and (initial_step + steps * agent_epochs) // interval > initial_step // interval
        )
        with tf.summary.record_if(is_due):
            return PPOAgent.train(self._agent, rows, _schedule=schedule)

    def _generate_batches(self, samples: list[Nest], steps: int) -> Iterator[Nest]:
        """Yields, for each step, the batches of the replicas of this process."""
        local_replica_count = strategies.count_local_replicas(self._strategy)
        if self._minibatch_size:
            flat = _minibatches.flatten_samples(samples)
            row_count = len(_minibatches.get_trajectory(flat).step_type)
            epochs = [tf.range(row_count)] * self._num_epochs
            order = np.concatenate([tf.random.shuffle(x) if self._shuffles else x for x in epochs])
        else:
            order = np.tile(np.arange(len(samples)), self._num_epochs)
            length = max(
                _minibatches.get_trajectory(sample).step_type.shape[1] for sample in samples
            )

        def gather_batch(indices: np.ndarray) -> Nest:
            if self._minibatch_size:
                selected = tf.nest.map_structure(lambda leaf: leaf[indices], flat)
            elif self.num_replicas > 1:
                selected = _minibatches.stack_samples([samples[index] for index in indices], length)
            else:
                selected = samples[indices[0]]
            return tf.nest.map_structure(tf.convert_to_tensor, selected)

        for indices in np.array_split(order, steps):  # A remainder makes some batches larger.
            replica_batches = [
                gather_batch(replica_indices)
                for replica_indices in np.array_split(indices, local_replica_count)
            ]
            yield strategies.distribute_values(self._strategy, replica_batches.__getitem__)


def _ensure_batch_dim(trajectory: Trajectory) -> Trajectory:
    """Adds a batch dimension to a `[T]` trajectory."""
    return (
        trajectory
        if len(trajectory.step_type.shape) > 1
        else tf.nest.map_structure(lambda x: x[None], trajectory)
    )


def _create_validated_view(agent: PPOAgent, sizes: dict[str, int | None]) -> LearnerView:
    """Validates `agent` and `sizes`, a dict by argument name, and returns the agent's view."""
    for name, size in sizes.items():
        if size is None or size < 1 or size != int(size):
            raise UserError(f"{name} is {size}; pass an integer of at least 1.")
    if not isinstance(agent, PPOAgent):
        raise UserError(f"PPOLearner got a {type(agent).__name__}; use Learner for that agent.")
    if agent.update_normalizers_in_train:
        raise UserError(
            "PPOLearner updates the normalizers; build the agent with "
            "update_normalizers_in_train=False."
        )
    view = LearnerView(agent)
    if size := sizes.get("minibatch_size"):
        if view.is_recurrent:
            raise UserError(f"minibatch_size is {size}, but RNNs need whole sequences; pass None.")
        if view.settings.minibatch_size:
            raise UserError("Both the agent and PPOLearner have a minibatch_size; omit one.")
        if view.settings.compute_value_and_advantage_in_train:
            raise UserError(
                f"minibatch_size is {size}, which needs returns computed beforehand; build the "
                "agent with compute_value_and_advantage_in_train=False."
            )
    return view
