"""The work around each iteration: evaluation, callbacks, logging and checkpoints."""

import contextlib
import copy
import logging
import numbers
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, SupportsFloat

from tfa_ppo._rollout import episode_length_monitor
from tfa_ppo._storage.checkpoint_schema import BestPolicy, Checkpoint
from tfa_ppo.errors import UserError
from tfa_ppo.training import ranking, restore, saving
from tfa_ppo.training.callbacks import Controls
from tfa_ppo.training.components.trainer_protocol import Trainable
from tfa_ppo.training.engine.callback_list import CallbackList
from tfa_ppo.training.run_directory.directory import RunStorage
from tfa_ppo.training.run_directory.metrics_log import MetricsRow, to_json_number
from tfa_ppo.training.runtime import global_random
from tfa_ppo.training.runtime.stop_signals import StopSignals

if TYPE_CHECKING:
    from tfa_ppo.agents.ppo.ppo_agent import PPOAgent

_CHECKPOINT_INTERVAL_SECONDS = 30.0
# Differs from the seed of `tfa-ppo evaluate`, whose score the selection would otherwise bias.
_EVALUATION_SEED = restore.EVALUATION_SEED // 2
_LOG = logging.getLogger(__name__)


class Supervisor:
    """Drives a trainer, and holds the run's other state: metrics, best policy and callbacks."""

    def __init__(
        self,
        trainer: Trainable,
        storage: RunStorage,
        signals: StopSignals,
        callbacks: CallbackList,
    ) -> None:
        self._trainer, self._storage, self._signals = trainer, storage, signals
        self._callbacks = callbacks
        self._controls = Controls(trainer, self._begin_storage)
        self._config = trainer.config
        self._description = trainer.describe()
        self._metrics_row: dict[str, Any] = {}
        self._best: BestPolicy | None = None
        self._has_begun = False
        self._checkpoint: Checkpoint | None = None  # The newest one.
        self._flags = self._config.to_flags()
        self._last_save_time = self._start_time = time.perf_counter()

    def resume(self, checkpoint: Checkpoint) -> None:
        """Restores the trainer, the callbacks and the global generators from `checkpoint`."""
        changed = self._storage.changed_settings
        if not {"env", "wrappers"}.isdisjoint(changed):  # An object's arguments have changed.
            changed = [*changed, "env_kwargs"]
        try:
            warnings = self._trainer.set_state({**checkpoint["learner"], "changed": changed})
        except ValueError as error:
            raise UserError(
                f"The checkpoint in {self._config.root_dir} no longer fits the environment or the "
                f"networks ({str(error).rstrip('.')}). Undo the change to their code, or choose "
                "another --root_dir."
            ) from None
        for warning in warnings:
            _LOG.warning("%s", warning)
        self._metrics_row, self._best = checkpoint["metrics"], checkpoint["best"]
        is_new_task = not {"env_kwargs", "eval_env_kwargs"}.isdisjoint(changed)
        if is_new_task and self._best:
            _LOG.warning("The task has changed, so the best policy is chosen anew from this step.")
            self._best = None
        self._callbacks.set_state(checkpoint["callbacks"], include_builtin=not is_new_task)
        self._controls.resumed = True
        if self._storage.exported_step != checkpoint["step"]:  # It was killed during shutdown.
            self._controls.stop_reason = checkpoint["stop_reason"]
        global_random.set_state(checkpoint["global_random"])
        if not changed:
            self._checkpoint = checkpoint

    @property
    def is_running(self) -> bool:
        """Whether another iteration is due."""
        stopped = self._signals.received or self._controls.stop_reason
        return self._trainer.step < self._config.total_steps and not stopped

    def start(self, initial_metrics: Mapping[str, float] | None = None) -> None:
        """Starts the clock, calls `on_start`, and evaluates a warm-started policy if requested.

        `on_start` runs under a fixed seed, so that its random draws cannot alter a resume.

        Args:
            initial_metrics: The metrics of step 0, which are logged with the first iteration.
        """
        # Starting the clock here excludes pretraining.
        self._start_time = time.perf_counter() - self._metrics_row.get("wall_s", 0.0)
        if initial_metrics:
            self._metrics_row = self._create_row(initial_metrics)
        with global_random.use_seed(self._config.seed):
            self._callbacks.on_start(self._controls)
        self._evaluate_initial_policy()
        if self._controls._save_requested:
            self._save_checkpoint()

    def run_iteration(self) -> MetricsRow | None:
        """Trains once, then evaluates, calls the callbacks, logs and checkpoints, each if due.

        Returns the metrics row, or None if the rollout had only resets.
        """
        config, previous_step = self._config, self._trainer.step
        metrics = self._trainer.train_one_step()
        step = self._trainer.step
        if step == previous_step:
            return None
        if not previous_step:
            metrics |= {k: v for k, v in self._metrics_row.items() if k.startswith("pretrain/")}
        self._metrics_row = self._create_row(metrics)
        # The last policy is a candidate for the best one too.
        is_last = bool(config.eval_every) and step >= config.total_steps
        evaluation_due = is_last or _crosses_multiple(previous_step, step, config.eval_every)
        result: dict[str, object] = {}
        if evaluation_due:
            try:
                result, scores = self._evaluate_policy()
                self._metrics_row = self._create_row(metrics | scores)
            except Exception:  # The update succeeded, so save it.
                self._log_row()
                self._save_checkpoint()
                raise
        try:
            self._call_iteration_hooks(result)
        except BaseException:
            with self.finish_on_error():
                self._log_row()
                self._update_best_policy(self._metrics_row)
                raise
        self._log_row()
        if config.checkpoint_every:
            checkpoint_due = _crosses_multiple(previous_step, step, config.checkpoint_every)
        else:
            elapsed_seconds = time.perf_counter() - self._last_save_time
            checkpoint_due = elapsed_seconds >= _CHECKPOINT_INTERVAL_SECONDS
        is_best = self._update_best_policy(self._metrics_row)
        if is_best or checkpoint_due or self._controls._save_requested:
            self._save_checkpoint()
        return self._metrics_row

    def finish(self) -> None:
        """Saves and exports, then calls `on_end`, which may request both again."""
        self._save_and_export()
        if self._best and self._best["metrics"].get("eval_violation"):
            _LOG.warning(
                "No evaluated policy satisfies --constraints=%s. The best checkpoint, at step %s, "
                "has the least violation.",
                ",".join(self._config.constraints),
                f"{self._best['step']:,}",
            )
        self._callbacks.on_end(self._controls)
        if self._controls._save_requested:
            self._save_and_export()

    @contextlib.contextmanager
    def finish_on_error(self) -> Iterator[None]:
        """Calls `finish` if user code in the `with` body raises between two iterations."""
        try:
            yield
        except BaseException as error:
            is_second_ctrl_c = isinstance(error, KeyboardInterrupt) and self._signals.received
            # After an environment or a worker fails, there is no consistent state to save.
            if not is_second_ctrl_c and not self._controls._envs_failed:
                self.finish()
            raise

    def create_run(self) -> restore.Run:
        """Returns a `Run` of the current step, which shares the trainer's agents."""
        checkpoint = self._checkpoint
        return restore.Run(
            config=self._config,
            step=self._trainer.step,
            metrics=self._metrics_row,
            description=self._description,
            stop_reason=self._controls.stop_reason,
            changes=self._storage.changes,
            _agents=self._trainer.agents,
            _records=self._storage.rows,
            _checkpoint=(self._flags, checkpoint)
            if checkpoint and checkpoint["step"] == self._trainer.step
            else None,
            _snapshots=self._trainer.snapshots,
        )

    def _evaluate_initial_policy(self) -> None:
        """Makes a cloned or inherited policy the first candidate for the best one.

        Step 0 is not an iteration, so the score is not logged and no callback receives it.
        """
        config = self._config
        if (
            config._is_warm_start
            and config.eval_every
            and not self._trainer.step
            and not self._best
        ):
            self._update_best_policy(
                self._metrics_row | self._create_row(self._evaluate_policy()[1])
            )

    def _call_iteration_hooks(self, evaluation: dict[str, object]) -> None:
        """Calls the callbacks with `evaluation`, and keeps the values that they add to the row."""
        self._metrics_row = dict(self._metrics_row)
        self._callbacks.call_iteration_hooks(self._controls, evaluation, self._metrics_row)

    def _save_and_export(self) -> None:
        """Writes a checkpoint and the SavedModel; at step 0, only if `total_steps` is 0."""
        trainer, step = self._trainer, self._trainer.step
        if step or not self._config.total_steps:
            self._begin_storage()
            is_saved = self._checkpoint and self._checkpoint["step"] == step
            if not is_saved or self._controls._save_requested:
                self._save_checkpoint()
            saving.export_policies(
                self._storage, trainer.agents, self._config, self._description, step
            )

    def _create_row(self, metrics: Mapping[str, SupportsFloat | None]) -> MetricsRow:
        """Returns `metrics` as JSON numbers, with `step`, `wall_s` and `workers` added."""
        return {
            "step": int(self._trainer.step),
            "wall_s": round(time.perf_counter() - self._start_time, 6),
            "workers": self._config.workers,
            **{name: to_json_number(value) for name, value in metrics.items()},
        }

    def _begin_storage(self) -> None:
        """Initializes the storage once. It is deferred, so that a failed start writes nothing."""
        if not self._has_begun:
            self._storage.initialize(self._config, self._description)
            self._has_begun = True

    def _log_row(self) -> None:
        self._begin_storage()
        self._storage.log(self._metrics_row)

    def _save_checkpoint(self) -> None:
        """Stores the run's state and clears any save request; raises for non-finite weights."""
        self._begin_storage()
        step, state = int(self._trainer.step), self._trainer.get_state()
        saving.require_finite_policies(state["agents"], step)
        checkpoint: Checkpoint = {
            "step": step,
            "metrics": self._metrics_row,
            "best": self._best,
            "learner": state,
            "global_random": global_random.get_state(),
            "callbacks": self._callbacks.get_state(),
            "stop_reason": self._controls.stop_reason,
        }
        self._storage.save(checkpoint)
        self._checkpoint, self._last_save_time = checkpoint, time.perf_counter()
        self._controls._save_requested = False

    def _evaluate_policy(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the evaluation result, and its scalars under their logged names."""
        start_time = time.perf_counter()
        result: dict[str, object] = {}  # It stays empty if a stop signal ends the evaluation.
        abort_on_signal = episode_length_monitor.skip_unfinished_evaluation(
            lambda: bool(self._signals.received)
        )
        with _preserve_random_streams(self._trainer.agents), abort_on_signal:
            result = self.create_run().evaluate(self._config.eval_episodes, seed=_EVALUATION_SEED)
        scores = {
            "eval_return" if name == "mean_return" else f"eval_{name}": value
            for name, value in result.items()
            if value is None or isinstance(value, numbers.Real)
        }
        return result, {**scores, "eval_s": time.perf_counter() - start_time}

    def _update_best_policy(self, row: dict[str, Any]) -> bool:
        """Keeps the policies if `row` has the best evaluation score, and returns whether it did.

        The best policy is stored inside every checkpoint, so the two are always consistent.
        """
        score = ranking.get_logged_score(row)
        best_score = ranking.get_logged_score(self._best["metrics"]) if self._best else None
        if score is None or (best_score and score < best_score):
            return False
        policies = copy.deepcopy(restore.get_policy_states(self._trainer.agents))
        self._best = {"step": row["step"], "metrics": row, "policies": policies}
        return True


@contextlib.contextmanager
def _preserve_random_streams(agents: Mapping[str, "PPOAgent"]) -> Iterator[None]:
    """Restores the agents' random counters, which acting in the `with` body may advance."""
    states = {group: agent.get_state() for group, agent in agents.items()}
    try:
        yield
    finally:
        for group, agent in agents.items():
            agent.set_state(states[group])


def _crosses_multiple(previous_step: int, step: int, period: int) -> bool:
    """Returns whether `(previous_step, step]` has a multiple of `period`; False if that is 0."""
    return bool(period) and step // period > previous_step // period
