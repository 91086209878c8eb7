"""Writes the episodes that a policy plays, as TFRecords or tables of `Trajectory` rows."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tfa_ppo._core.nests import Layout
from tfa_ppo._core.spec_checks import SpecNest
from tfa_ppo._core.step_types import FIRST, LAST
from tfa_ppo._env_runtime.multi_agent.multi_agent_batch import MultiAgentBatch
from tfa_ppo._logs import formats
from tfa_ppo._numpy_inference.protocols import Listener
from tfa_ppo._storage import atomic_files, output_directories
from tfa_ppo.multi_agent._policy_mapping import TurnRecorder
from tfa_ppo.multi_agent._turn_log import Turns
from tfa_ppo.specs import array_spec, tensor_spec
from tfa_ppo.trajectories.policy_step import PolicyStep
from tfa_ppo.trajectories.time_step import TimeStep
from tfa_ppo.trajectories.trajectory import Trajectory, from_transition
from tfa_ppo.typing.types import PyEnv
from tfa_ppo.utils import example_encoding_dataset

type _RowObserver = Callable[[Trajectory], object]


class LogWriter(contextlib.ExitStack):
    """Writes `GROUP.tfrecord` in the directory `output`: whole episodes with their boundary rows.

    Attributes:
        steps: The actions written so far, by group.
    """

    def __init__(self, output: Path) -> None:
        super().__init__()
        self._output = output
        self._writers: dict[str, _GroupWriter] = {}

    @property
    def steps(self) -> dict[str, int]:
        return {group: file.steps for group, file in self._writers.items()}

    def create_listener(self, env: PyEnv) -> Listener:
        """Opens the log of a single-agent `env`, and returns a function that logs a step."""
        self._open({"policy": _create_row_spec(env.time_step_spec(), env.action_spec())})
        file = self._writers["policy"]
        rows = np.arange(env.batch_size)

        def on_transition(time_step: TimeStep, step: PolicyStep, next_time_step: TimeStep) -> None:
            active_mask = time_step.step_type != LAST
            file.add(Turns(rows, time_step, step.action, ()), active_mask)
            file.add(
                Turns(rows, next_time_step, step.action, ()),
                active_mask & (next_time_step.step_type == LAST),
            )

        return on_transition

    def create_recorder(self, env_batch: MultiAgentBatch) -> TurnRecorder:
        """Opens a log for each group of `env_batch`, and returns a function that records turns."""
        groups = env_batch.groups.items()
        self._open({name: _create_row_spec(x.time_step_spec, x.action_spec) for name, x in groups})
        return lambda name, turns, assigned_mask: self._writers[name].add(turns, assigned_mask)

    def _open(self, specs: Mapping[str, Trajectory]) -> None:
        """Creates the writer of each group in `specs`."""
        for group, spec in specs.items():
            observer = example_encoding_dataset.TFRecordObserver(
                self._output / f"{group}.tfrecord", tensor_spec.from_spec(spec), py_mode=True
            )
            self._writers[group] = _GroupWriter(self.enter_context(observer), spec)


class TableLogWriter(LogWriter):
    """Writes the table `output` atomically. With several groups, it is a directory of tables."""

    def _open(self, specs: Mapping[str, Trajectory]) -> None:
        from tfa_ppo._logs.table_writer import TableWriter

        paths = dict.fromkeys(specs, self._output)
        if len(specs) > 1:
            directory = self.enter_context(output_directories.fill_directory(self._output))
            suffixes = self._output.name.removeprefix(formats.get_log_name(self._output))
            paths = {group: directory / f"{group}{suffixes}" for group in specs}
        for group, spec in specs.items():
            file = self.enter_context(atomic_files.write_atomically(paths[group]))
            writer = self.enter_context(TableWriter(file, paths[group], spec))
            self._writers[group] = _GroupWriter(writer, spec)


class _GroupWriter:
    """Buffers each agent's turns, and writes them when its episode ends."""

    def __init__(self, observer: _RowObserver, spec: Trajectory):
        self._observer, self._actions = observer, Layout(spec.action)
        self._observations = Layout(spec.observation)
        self._pending_turns: dict[int, list[tuple[TimeStep, PolicyStep]]] = {}
        self.steps = 0

    def add(self, turns: Turns, write_mask: np.ndarray) -> None:
        """Buffers the `turns` that `write_mask` selects, and writes each episode that they end."""
        if not write_mask.any():
            return
        step_type, reward, discount, observation = turns.time_step
        observations = self._observations.split(observation)
        actions = self._actions.split(turns.action)
        for index in np.flatnonzero(write_mask):
            row = int(turns.row[index])
            time_step = TimeStep(
                step_type[index], reward[index], discount[index], observations[index]
            )
            self._pending_turns.setdefault(row, []).append(
                (time_step, PolicyStep(actions[index], (), ()))
            )
            if time_step.step_type == LAST:
                self._write(self._pending_turns.pop(row))

    def _write(self, turns: Sequence[tuple[TimeStep, PolicyStep]]) -> None:
        """Writes one episode's `turns` as rows, including its boundary row, and adds to `steps`."""
        reset_time_step = TimeStep(np.int32(FIRST), np.float32(0), np.float32(1), ())
        next_time_steps = [*(time_step for time_step, _ in turns[1:]), reset_time_step]
        for (time_step, step), next_time_step in zip(turns, next_time_steps, strict=True):
            self._observer(from_transition(time_step, step, next_time_step))
        self.steps += len(turns) - 1


def _create_row_spec(time_step_spec: TimeStep, action_spec: SpecNest) -> Trajectory:
    return array_spec.as_array_spec(
        from_transition(time_step_spec, PolicyStep(action_spec, (), ()), time_step_spec)
    )
