"""Progress bars that update in place: on a terminal, or in a notebook's output."""

import html
import sys
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import rich.console
    import rich.progress


class ProgressBars(Protocol):
    """A set of progress bars, keyed by label."""

    def show(self, label: str, step: int, total: int, text: str) -> None: ...

    def remove(self, label: str) -> None: ...

    def log_message(self, text: str) -> None: ...

    def close(self) -> None: ...


def create_progress_bars() -> ProgressBars | None:
    """Returns bars for a notebook or an interactive terminal; None if stderr is a file or pipe."""
    ipython = sys.modules.get("IPython")
    if ipython and getattr(ipython.get_ipython(), "kernel", None) is not None:
        return _NotebookBars()
    if not sys.stderr.isatty():
        return None
    from rich import console

    terminal = console.Console(stderr=True)
    return _TerminalBars(terminal) if terminal.is_interactive else None


class _TerminalBars:
    def __init__(self, terminal: "rich.console.Console") -> None:
        from rich import progress, table

        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._progress = progress.Progress(
            progress.BarColumn(bar_width=None),
            progress.TextColumn(
                "{task.description}", markup=False, table_column=table.Column(no_wrap=True)
            ),
            console=terminal,
            auto_refresh=False,
            redirect_stdout=sys.stdout.isatty(),
        )

    def show(self, label: str, step: int, total: int, text: str) -> None:
        if label not in self._tasks:
            self._tasks[label] = self._progress.add_task(text, total=total)
            self._progress.start()
        self._progress.update(self._tasks[label], completed=step, description=text, refresh=True)

    def remove(self, label: str) -> None:
        if label in self._tasks:
            self._progress.remove_task(self._tasks.pop(label))
            self._progress.refresh()

    def log_message(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        self._progress.stop()


class _NotebookBars:
    """Updates one HTML output in place. It needs no widgets, and persists in a saved notebook."""

    def __init__(self) -> None:
        self._bars: dict[str, tuple[int, int, str]] = {}
        self._display_handle: Any = None

    def show(self, label: str, step: int, total: int, text: str) -> None:
        self._bars[label] = min(step, total), total, text
        self._render()

    def remove(self, label: str) -> None:
        if self._bars.pop(label, None):
            self._render()

    def log_message(self, text: str) -> None:
        print(text, flush=True)  # A notebook shows stderr as an error.

    def close(self) -> None:
        self._display_handle = None

    def _render(self) -> None:
        from IPython import display

        rows = (
            f'<div><progress value="{step}" max="{total}"></progress> '
            f'<samp style="white-space: pre">{html.escape(text)}</samp></div>'
            for step, total, text in self._bars.values()
        )
        plain_text = "\n".join(text for _, _, text in self._bars.values())
        content = {"text/html": "".join(rows), "text/plain": plain_text}
        if self._display_handle is None:
            self._display_handle = display.display(content, raw=True, display_id=True)
        else:
            self._display_handle.update(content, raw=True)
