"""Creates the configured callbacks, calls them in order, and collects their states."""

import copy
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tfa_ppo._core import importing, messages
from tfa_ppo._core.nests import Nest
from tfa_ppo._core.process_settings import IsolatedSettings
from tfa_ppo._storage import state_file
from tfa_ppo.errors import UserError
from tfa_ppo.training.callbacks import Callback, Controls
from tfa_ppo.training.components import stored_names
from tfa_ppo.training.config import PPOConfig, setting_types
from tfa_ppo.training.engine import early_stopping, health_checks
from tfa_ppo.training.run_directory import metrics_log
from tfa_ppo.training.run_directory.metrics_log import MetricsRow

_LOG = logging.getLogger(__name__)
_READ_ONLY_METRICS = ("step", "wall_s")


class CallbackList:
    """The user's callbacks, keyed by class name as in checkpoints, and then the built-in ones."""

    def __init__(self, config: PPOConfig) -> None:
        self._user_callbacks: dict[str, Callback] = {}
        self._settings = IsolatedSettings()  # An `os.chdir` must not move the run directory.
        for source in config.callbacks:
            with self._settings.capture_changes():
                callback = _create_callback(source)
            name = type(callback).__name__
            while name in self._user_callbacks:
                name += "'"
            self._user_callbacks[name] = callback
        stop_callbacks = early_stopping.create_stop_callbacks(config)
        self._callbacks = (
            self._user_callbacks | stop_callbacks | {"--health": health_checks.HealthMonitor()}
        )

    def on_start(self, trainer: Controls) -> None:
        """Calls every callback's `on_start`, then validates the state that it would checkpoint."""
        for callback in self._callbacks.values():
            with self._settings:
                callback.on_start(trainer)
        self.get_state()  # Rejects an invalid state before the first checkpoint.

    def call_iteration_hooks(
        self, trainer: Controls, result: dict[str, object], metrics: MetricsRow
    ) -> None:
        """Calls every `on_evaluation` and then every `on_iteration`.

        Args:
            trainer: Passed to the hooks.
            result: The evaluation result. If it is empty, `on_evaluation` is skipped.
            metrics: The iteration's row. It receives the values that the callbacks set.
        """

        def on_evaluation(name: str) -> None:
            self._callbacks[name].on_evaluation(trainer, copy.deepcopy(result))

        def on_iteration(name: str) -> None:
            row = dict(metrics)
            self._callbacks[name].on_iteration(trainer, row)
            added = {k: v for k, v in row.items() if k not in metrics or v is not metrics[k]}
            metrics.update(
                {key: _to_metric_value(name, key, value) for key, value in added.items()}
            )

        self._call_hooks(trainer, [on_evaluation, on_iteration] if result else [on_iteration])

    def on_end(self, trainer: Controls) -> None:
        """Calls every callback's `on_end`, even after one fails, then raises the first error."""
        self._call_hooks(trainer, [lambda name: self._callbacks[name].on_end(trainer)])

    def get_state(self) -> dict[str, object]:
        """Returns a validated copy of each callback's state, by name, omitting None."""
        states = {}
        for name, callback in self._callbacks.items():
            if (state := callback.get_state()) is not None:
                if type(callback).set_state is Callback.set_state:
                    raise UserError(f"The callback {name} has get_state; add set_state(state).")
                try:
                    state_file.check_serializable(state)
                except TypeError as error:
                    raise UserError(f"The callback {name}'s {error}") from None
                states[name] = copy.deepcopy(state)
        return states

    def set_state(self, states: Mapping[str, Nest], include_builtin: bool) -> None:
        """Restores the user's callbacks, and with `include_builtin` the built-in ones too."""
        for name, state in states.items():
            if name in (self._callbacks if include_builtin else self._user_callbacks):
                with messages.wrap_user_errors(f"The callback {name} cannot restore its state"):
                    self._callbacks[name].set_state(state)
            elif not name.startswith("--"):
                _LOG.warning("The run had the callback %s, and goes on without it.", name)

    def _call_hooks(self, trainer: Controls, hooks: Sequence[Callable[[str], None]]) -> None:
        """Calls every hook with every callback's name, and then raises the first error.

        The run is saved after an error, so every callback's state must include the iteration.
        """
        first_error: BaseException | None = None
        for hook, name in itertools.product(hooks, self._callbacks):
            try:
                with self._settings:
                    hook(name)
            except (Exception, SystemExit) as error:
                if trainer._envs_failed:  # Nothing will be saved.
                    raise
                if first_error is None:
                    first_error = error
                else:
                    _LOG.warning(
                        "The callback %s failed too: %s",
                        name,
                        messages.format_error_with_location(error),
                    )
        if first_error is not None:
            raise first_error


def _create_callback(source: object) -> Callback:
    """Returns the callback for `source`: an instance, a class, a factory or the name of one."""
    if setting_types.is_placeholder(source):
        raise UserError("This run's callbacks held a Python object; pass them again.")
    stored_names.check_setting("callbacks", source)
    callback = importing.load_with_arguments(source) if isinstance(source, str) else source
    if callable(callback) and not isinstance(callback, Callback):
        with messages.wrap_user_errors(f"Cannot create the callback {source}"):
            callback = callback()
    if not isinstance(callback, Callback):
        raise UserError(f"The callback {source} is no tfa_ppo.Callback; subclass that.")
    return callback


def _to_metric_value(callback_name: str, key: object, value: object) -> float | None:
    """Validates the `value` that a callback assigned to `row[key]`, and returns a JSON number."""
    if not isinstance(key, str) or key in _READ_ONLY_METRICS:
        raise UserError(
            f"The callback {callback_name} set row[{key!r}]; choose another name, as text."
        )
    if value is None:
        return None
    array = np.asarray(value if np.isscalar(value) or hasattr(value, "shape") else None)
    if array.shape or array.dtype.kind not in "biuf":
        raise UserError(
            f"The callback {callback_name} set row[{key!r}] to a {type(value).__name__}; "
            "only one number, or None, can be logged."
        )
    return metrics_log.to_json_number(array.item())
