"""Trains any agent from a dataset, with checkpoints, summaries and a distribution strategy."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from tfa_ppo._core import private_api, tracing
from tfa_ppo._core.nests import Nest, ValueNest
from tfa_ppo._optimization import strategies
from tfa_ppo.agents.tf_agent import LossInfo, TFAgent
from tfa_ppo.errors import UserError
from tfa_ppo.specs import tensor_spec
from tfa_ppo.train import interval_trigger
from tfa_ppo.utils import common

__all__ = [
    "COLLECT_POLICY_SAVED_MODEL_DIR",
    "GREEDY_POLICY_SAVED_MODEL_DIR",
    "POLICY_CHECKPOINT_DIR",
    "POLICY_SAVED_MODEL_DIR",
    "RAW_POLICY_SAVED_MODEL_DIR",
    "REPLAY_BUFFER_CHECKPOINT_DIR",
    "TRAIN_DIR",
    "Learner",
]

TRAIN_DIR = "train"
POLICY_SAVED_MODEL_DIR = "policies"
COLLECT_POLICY_SAVED_MODEL_DIR = "collect_policy"
GREEDY_POLICY_SAVED_MODEL_DIR = "greedy_policy"
RAW_POLICY_SAVED_MODEL_DIR = "policy"
POLICY_CHECKPOINT_DIR = "checkpoints"
REPLAY_BUFFER_CHECKPOINT_DIR = "replay_buffer_checkpoints"

type ExperienceAndSampleInfo = tuple[Nest, Nest]


class _InvalidIterationsError(UserError, AssertionError):
    """TF-Agents raises an `AssertionError` here."""


class Learner(tf.Module):
    """Trains an agent from a dataset, starting from the latest checkpoint in `root_dir`.

    Args:
        root_dir: Checkpoints go to `train/checkpoints` in it, and summaries to `train`.
        train_step: The agent's step counter. Every interval is measured in it.
        agent: Any `TFAgent`, built in the scope of `strategy`.
        experience_dataset_fn: Returns a dataset of `(experience, info)` pairs. Each replica takes
            one at each step. Without it, `run` needs an iterator.
        after_train_strategy_step_fn: Called on each replica after each step, inside the graph, with
            `(experience, info)` and the `LossInfo`.
        triggers: Each is called with the train step after every `run`.
        checkpoint_interval: The minimum train steps between checkpoints; 0 or less disables them.
        summary_interval: The agent's summaries are written at multiples of this; 0 disables them.
        max_checkpoints_to_keep: Older ones are deleted.
        use_kwargs_in_agent_train: Whether `experience` is a dict of arguments for `train`.
        strategy: A `tf.distribute.Strategy`; by default the current one.
        run_optimizer_variable_init: Whether a custom `train` is traced here, so that its optimizer
            slots are in every checkpoint. Built-in agents create theirs without it.
        use_reverb_v2: Whether the dataset's elements have the fields `data` and `info`.
        direct_sampling: Whether the dataset's elements are experience alone.
        experience_dataset_options: For the strategy's `distribute_datasets_from_function`.
        strategy_run_options: For the strategy's `run`.
        summary_root_dir: Overrides `root_dir` for summaries.
    """

    def __init__(
        self,
        root_dir: str | os.PathLike[str],
        train_step: tf.Variable,
        agent: TFAgent,
        experience_dataset_fn: Callable[[], tf.data.Dataset] | None = None,
        after_train_strategy_step_fn: Callable[..., object] | None = None,
        triggers: Sequence[Callable[[int], object]] | None = None,
        checkpoint_interval: int = 100000,
        summary_interval: int = 1000,
        max_checkpoints_to_keep: int = 3,
        use_kwargs_in_agent_train: bool = False,
        strategy: tf.distribute.Strategy | None = None,
        run_optimizer_variable_init: bool = True,
        use_reverb_v2: bool = False,
        direct_sampling: bool = False,
        experience_dataset_options: tf.distribute.InputOptions | None = None,
        strategy_run_options: tf.distribute.RunOptions | None = None,
        summary_root_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__()
        self.strategy = strategy or tf.distribute.get_strategy()
        strategies.require_in_scope(self.strategy, agent.trainable_variables)
        self.train_step = train_step
        self.use_kwargs_in_agent_train = use_kwargs_in_agent_train
        self.after_train_strategy_step_fn = after_train_strategy_step_fn
        self.summary_interval = tf.constant(summary_interval or 0, tf.int64)
        self._agent = agent
        self._use_reverb_v2, self._direct_sampling = use_reverb_v2, direct_sampling
        self._run_options = strategy_run_options

        self.train_summary_writer = tf.summary.create_noop_writer()
        self._writes_summaries = bool(summary_interval)
        if summary_interval:
            directory = os.path.join(summary_root_dir or root_dir, TRAIN_DIR)
            self.train_summary_writer = tf.summary.create_file_writer(
                strategies.get_worker_directory(self.strategy, directory), flush_millis=10000
            )

        self._experience_iterator = None
        with self.strategy.scope():
            if experience_dataset_fn is not None:
                dataset = self.strategy.distribute_datasets_from_function(
                    lambda _: experience_dataset_fn(), experience_dataset_options
                )
                self._experience_iterator = iter(dataset)
            agent.initialize()
            is_built_in = tracing.is_library_code(agent.train) and tracing.is_library_code(
                agent._train
            )
            if run_optimizer_variable_init and not is_built_in:
                self._trace_train()
            directory = os.path.join(root_dir, TRAIN_DIR, POLICY_CHECKPOINT_DIR)
            self._checkpointer = common.Checkpointer(
                strategies.get_worker_directory(self.strategy, directory),
                max_checkpoints_to_keep,
                agent=agent,
                train_step=train_step,
            )
        restored_step = int(self.train_step_numpy)
        max_restored_step = int(
            strategies.create_replicas(self.strategy).reduce_max(
                tf.constant(restored_step, tf.int64)
            )
        )
        if max_restored_step != restored_step:
            raise UserError(
                f"This worker restored step {restored_step} from {directory}, and another step "
                f"{max_restored_step}; all workers must have the same latest checkpoint."
            )

        def save_checkpoint() -> None:
            self._checkpointer.save(int(self.train_step_numpy))

        self.triggers: list[Callable[..., object]] = [
            *(triggers or ()),
            interval_trigger.IntervalTrigger(checkpoint_interval, save_checkpoint),
        ]
        for trigger in self.triggers:
            if hasattr(trigger, "set_start"):
                trigger.set_start(restored_step)

        # Each is traced once, however many times the loop calls it.
        self._traced_step = common.function(self._run_train_step)
        # Matching an iterator to its trace costs as much as a small step, so bind the iterator.
        self._bound_iterator = bound_iterator = self._experience_iterator
        self._bound_step = common.function(lambda: self._traced_step(bound_iterator))
        self._traced_loop = common.function(self._run_train_loop)
        self._traced_train_on_sample = common.function(self._train_on_sample)
        self._traced_loss = common.function(self._compute_loss)

    @property
    def train_step_numpy(self) -> np.integer:
        """The current value of `train_step`."""
        return self.train_step.numpy()

    def run(
        self,
        iterations: int = 1,
        iterator: Iterator[ValueNest] | None = None,
        parallel_iterations: int = 10,
    ) -> LossInfo:
        """Trains on `iterations` samples, and then calls the triggers.

        Args:
            iterations: The number of calls of the agent's `train`.
            iterator: Overrides the dataset's iterator. With `tf.data`, the loop is one graph; any
                other iterator is stepped from Python.
            parallel_iterations: For that graph's `tf.while_loop`.

        Returns:
            The last step's `LossInfo`, each leaf summed over its elements and the replicas.
        """
        if iterations < 1:
            raise _InvalidIterationsError(
                f"Iterations must be greater or equal to 1, not {iterations}."
            )
        iterator = self._get_iterator(iterator)
        with self._record_summaries():
            if not isinstance(iterator, tf.data.Iterator | tf.distribute.DistributedIterator):
                for _ in range(iterations):
                    loss_info = self._traced_train_on_sample(next(iterator))
            elif iterations == 1 and iterator is self._bound_iterator:
                loss_info = self._bound_step()
            elif iterations == 1:
                loss_info = self._traced_step(iterator)
            else:
                iteration_count = tf.constant(iterations, tf.int64)
                loss_info = self._traced_loop(iteration_count, iterator, parallel_iterations)
            step = self.train_step_numpy
            for trigger in self.triggers:
                trigger(step)
        return loss_info

    def single_train_step(self, iterator: Iterator[ValueNest]) -> LossInfo:
        """Trains on the next sample, and returns each replica's `LossInfo`."""
        return self._run_on_replicas(self._agent.train, self._split_sample(next(iterator)))

    def loss(
        self,
        experience_and_sample_info: ExperienceAndSampleInfo | None = None,
        reduce_op: tf.distribute.ReduceOp = tf.distribute.ReduceOp.SUM,
    ) -> LossInfo:
        """Returns the agent's `loss` on the given pair or on the next sample, without training.

        `after_train_strategy_step_fn` is called, as it is after a step.
        """
        if experience_and_sample_info is None:
            experience_and_sample_info = self._split_sample(next(self._get_iterator(None)))
        with self._record_summaries():
            return self._traced_loss(experience_and_sample_info, reduce_op)

    @contextlib.contextmanager
    def _record_summaries(self) -> Iterator[None]:
        """Sends summaries to this learner's writer, when the train step is at an interval."""

        def is_due() -> tf.Tensor:
            return tf.equal(tf.cast(self.train_step, tf.int64) % self.summary_interval, 0)

        with (
            private_api.suspend_strategy(),
            self.train_summary_writer.as_default(),
            tf.summary.record_if(is_due if self._writes_summaries else False),
        ):
            yield

    def _get_iterator(self, override: Iterator[ValueNest] | None) -> Iterator[ValueNest]:
        """Returns `override`, or else the dataset's iterator. Raises if there is neither."""
        iterator = self._experience_iterator if override is None else override
        if iterator is None:
            raise UserError("The Learner has no data; pass experience_dataset_fn, or an iterator.")
        return iterator

    def _split_sample(self, sample: Nest) -> ExperienceAndSampleInfo:
        """Returns the experience and the info of an element of the dataset."""
        if self._direct_sampling:
            return sample, None
        if self._use_reverb_v2:
            return sample.data, sample.info
        if not isinstance(sample, tuple | list) or len(sample) != 2:
            raise UserError(
                f"The dataset yields a {type(sample).__name__}; make it yield (experience, info) "
                "pairs, or pass direct_sampling=True."
            )
        return sample[0], sample[1]

    def _run_train_step(self, iterator: Iterator[ValueNest]) -> LossInfo:
        """Trains on the next sample, and returns the `LossInfo` summed over the replicas."""
        return self._reduce_loss_info(
            tracing.convert_user_function(self.single_train_step)(iterator)
        )

    def _train_on_sample(self, sample: ValueNest) -> LossInfo:
        return self._run_train_step(iter([sample]))

    def _run_train_loop(
        self, iteration_count: tf.Tensor, iterator: Iterator[ValueNest], parallel_iterations: int
    ) -> LossInfo:
        """Runs `iteration_count` steps in a `tf.while_loop`, and returns the last `LossInfo`."""
        return tf.while_loop(
            lambda iteration, _: iteration < iteration_count,
            lambda iteration, _: (iteration + 1, self._traced_step(iterator)),
            (tf.ones([], tf.int64), self._traced_step(iterator)),
            parallel_iterations=parallel_iterations,
        )[1]

    def _compute_loss(
        self, sample: ExperienceAndSampleInfo, reduce_op: tf.distribute.ReduceOp
    ) -> LossInfo:
        return self._reduce_loss_info(self._run_on_replicas(self._agent.loss, sample), reduce_op)

    def _run_on_replicas(self, method: Callable[..., LossInfo], sample: Nest) -> LossInfo:
        """Runs the agent's `train` or `loss`, and then `after_train_strategy_step_fn`."""
        run = functools.partial(self.strategy.run, options=self._run_options)
        experience, info = sample
        use_kwargs = self.use_kwargs_in_agent_train
        loss_info = run(method, kwargs=experience) if use_kwargs else run(method, (experience,))
        if self.after_train_strategy_step_fn is not None:
            after_step_fn = tracing.convert_user_function(self.after_train_strategy_step_fn)
            arguments = {"experience": (experience, info), "loss_info": loss_info}
            if use_kwargs:
                run(after_step_fn, kwargs=arguments)
            else:
                run(after_step_fn, tuple(arguments.values()))
        return loss_info

    def _reduce_loss_info(
        self, loss_info: LossInfo, op: tf.distribute.ReduceOp = tf.distribute.ReduceOp.SUM
    ) -> LossInfo:
        """Reduces each leaf of `loss_info` with `op`, over its elements and the replicas."""

        def reduce_leaf(leaf: object) -> tf.Tensor | None:
            if leaf is None:
                return None
            rank = tf.convert_to_tensor(
                self.strategy.experimental_local_results(leaf)[0]
            ).shape.rank
            return self.strategy.reduce(op, leaf, axis=tuple(range(rank)) if rank else None)

        return tf.nest.map_structure(reduce_leaf, loss_info)

    def _trace_train(self) -> None:
        """Traces a custom `train` without running it, so that it creates its variables."""
        agent = self._agent
        if self._experience_iterator is not None:
            spec, _ = self._split_sample(self._experience_iterator.element_spec)
        else:
            outer = (None, agent.train_sequence_length)
            spec = tensor_spec.add_outer_dims_nest(agent.training_data_spec, outer)
        if not (self.use_kwargs_in_agent_train and isinstance(spec, dict) and "experience" in spec):
            spec = {"experience": spec}

        def train(arguments: dict[str, Nest]) -> None:
            keyword_arguments = {name: x for name, x in arguments.items() if name != "experience"}
            self.strategy.run(
                agent.train, (arguments["experience"],), keyword_arguments, self._run_options
            )

        common.function(train).get_concrete_function(spec)
