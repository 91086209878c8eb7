"""Runs an object in a spawned child process, and calls its methods there."""

import contextlib
import multiprocessing
import multiprocessing.connection
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import cloudpickle

from tfa_ppo._core import importing, messages
from tfa_ppo._core.process_settings import IsolatedSettings
from tfa_ppo._core.service_thread import ServiceThread
from tfa_ppo._multiprocessing.inheritance import main_script, module_client, state_pickling
from tfa_ppo._multiprocessing.inheritance.module_server import ChildInheritance, ModuleServer
from tfa_ppo._multiprocessing.shared_memory_buffer import SharedMemoryBuffer
from tfa_ppo._storage.storage_errors import StorageError, is_storage_error
from tfa_ppo.errors import TrainingError, UserError

_POSIX = os.name == "posix"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_CLOSE_TIMEOUT_SECONDS, _BUSY_CLOSE_TIMEOUT_SECONDS = 30.0, 3.0
_POLL_SECONDS = 0.25
_HEARTBEAT_INTERVAL_SECONDS = 0.5
_RESULT, _ERROR, _MESSAGE, _HEARTBEAT = range(4)  # A child sends (message type, content).
_PICKLABLE_ERRORS = (UserError, TrainingError, StorageError, NotImplementedError, AttributeError)
_start_lock = threading.Lock()
_send_lock = threading.RLock()
_parent_connection: Connection | None = None  # Set in a worker.
_last_heartbeat_time = 0.0


class _Pipes(NamedTuple):
    """The child's ends of the pipes."""

    calls: Connection
    modules: Connection  # Connected to the parent's `ModuleServer`.
    stop_requests: Connection


class Worker:
    """Constructs an object in a new process, and calls its methods there.

    Every `send` needs one `receive`; the first `receive` waits for the construction. Messages are
    pickled, which is safe because both ends are this program. The large arrays of a result use
    shared memory. The worker does not run the main script, but inherits its changes to modules and
    registries (see `inheritance/`).

    Args:
        factory: Constructs the object. It may be a lambda or a closure.
        name: The worker's name in error messages.
        on_message: Called with each message from the child, while the parent waits for it.
        dies_with_parent: If False, the child must exit by itself when sending a message fails.
    """

    def __init__(
        self,
        factory: Callable[[], object],
        name: str,
        *,
        on_message: Callable[[Any], object] = print,
        dies_with_parent: bool = True,
    ) -> None:
        self.name = name
        self._on_message = on_message
        self._response: tuple[int, Any] | None = None  # Read, but not yet returned by `receive`.
        self._deadline: float | None = None  # When `close` kills the process.
        # A count instead of a duration, so that a suspended process does not time out.
        self._idle_poll_count = 0
        try:
            payload = state_pickling.dumps_definition(factory)
        except Exception as error:
            raise UserError(
                f"cannot send {name} to a worker: {messages.format_error_with_type(error)}"
            ) from error
        context = multiprocessing.get_context("spawn")  # TensorFlow deadlocks after a fork.
        self._connection, child_end = context.Pipe()
        self._shared_buffer = SharedMemoryBuffer.create()
        weakref.finalize(self, self._shared_buffer.close)
        server_end, client_end = context.Pipe()
        self._modules = ModuleServer(server_end)
        stop_end, self._stop_connection = context.Pipe(duplex=False)
        pipes = _Pipes(child_end, client_end, stop_end)
        self._process = context.Process(
            target=_serve_calls, args=(pipes, self._shared_buffer, payload, name, dies_with_parent)
        )
        # The child inherits from this process, not its parent.
        ChildInheritance.disable_for(self._process)
        with (
            child_end,
            client_end,
            stop_end,
            _start_lock,
            _hide_main_module(),
            _block_stop_signals(),
        ):
            self._process.start()
        self._pending_call_count = 1
        # Also runs on garbage collection, and at exit before multiprocessing joins its children.
        self._finalize = multiprocessing.util.Finalize(
            self, _stop_process, (self._process, self._connection), exitpriority=10
        )

    @property
    def closed(self) -> bool:
        """Whether the worker accepts no more calls."""
        return self._connection.closed

    def send(self, method: str | Callable[..., object], *args: object) -> None:
        """Starts a call in the worker. `receive` returns its result.

        Args:
            method: The name of a method of the object, or a function that takes the object first.
            *args: The arguments of the call.
        """
        if self.closed:
            raise TrainingError(f"the worker of {self.name} is closed")
        message = state_pickling.dumps_message((method, args), self._modules.script_names)
        if changes := self._modules.find_changes(is_step=method == "step"):
            message = pickle.dumps((_apply_changes_and_call, (changes, message)))
        self._pending_call_count += 1
        with contextlib.suppress(OSError):  # `receive` reports the process's exit, with its cause.
            self._connection.send_bytes(message)

    def is_ready(self, timeout: float = 0) -> bool:
        """Reads at most one message, and returns whether `receive` would return without blocking.

        Args:
            timeout: The seconds to wait for a message.
        """
        try:
            if self._response is None and self._connection.poll(timeout):
                message_type, content = pickle.loads(self._connection.recv_bytes())
                if message_type == _RESULT:
                    content = self._shared_buffer.take(*content)
            # An environment's subprocesses may keep the pipe open, so the process is polled too.
            elif self._response or self._process.is_alive() or self._connection.poll():
                return self._response is not None
            else:
                raise EOFError
        except EOFError, OSError:
            self._process.join(1)
            exit_message = (
                f"the worker of {self.name} died ({_describe_exit_code(self._process.exitcode)})"
            )
            message_type, content = _ERROR, (TrainingError(exit_message), None)
            self.kill()
        if message_type == _MESSAGE:
            self._on_message(content)
        elif message_type == _HEARTBEAT:
            self._idle_poll_count = 0
        else:
            self._response = message_type, content
        return self._response is not None

    def receive(self, timeout: float | None = None, other_workers: Iterable["Worker"] = ()) -> Any:
        """Returns the result of the oldest pending call, or raises its error.

        Args:
            timeout: The seconds to wait for a response or a heartbeat. None waits indefinitely.
            other_workers: Workers whose pipes are drained meanwhile, since a full pipe blocks them.

        Raises:
            TimeoutError: If `timeout` expires. The worker is killed first.
        """
        self._idle_poll_count = 0
        while not self.is_ready(_POLL_SECONDS):
            for other in other_workers:
                if other is not self:
                    other._drain_messages()
            self._idle_poll_count += 1
            if timeout and self._idle_poll_count * _POLL_SECONDS >= timeout:
                self.kill()
                raise TimeoutError
        assert self._response is not None
        (message_type, content), self._response = self._response, None
        self._pending_call_count -= 1
        if message_type == _ERROR:
            error, traceback_text = content
            raise error from (_RemoteError(traceback_text) if traceback_text else None)
        return content

    def _drain_messages(self) -> None:
        """Reads the queued messages without blocking, up to the next response."""
        while self._pending_call_count and self._response is None and self._connection.poll():
            self.is_ready()

    def request_stop(self) -> None:
        """Raises SIGTERM in the child, which ignores it until it installs its own handler.

        The request goes through a pipe, since `Process.terminate` kills a process on Windows.
        """
        with contextlib.suppress(OSError):  # `receive` reports the process's exit, with its cause.
            self._stop_connection.send_bytes(b"")

    def request_close(self, timeout: float | None = None) -> None:
        """Starts the shutdown without waiting, so that several workers can close in parallel.

        Args:
            timeout: The seconds after which `close` kills the process; 30 by default. It is always
                3 if a call is pending.
        """
        if self._deadline is None:
            timeout = (
                _BUSY_CLOSE_TIMEOUT_SECONDS
                if self._pending_call_count
                else timeout or _CLOSE_TIMEOUT_SECONDS
            )
            self._deadline = time.monotonic() + timeout
        self._connection.close()  # The child then reads EOF, or fails to write.

    def close(self) -> None:
        """Closes the object and waits for the process to exit, killing it at the deadline."""
        self.request_close()
        assert self._deadline is not None
        if self._finalize.still_active():
            _stop_process(self._process, self._connection, self._deadline - time.monotonic())
            self._finalize.cancel()
        self._shared_buffer.close()
        self._stop_connection.close()

    def kill(self) -> None:
        """Kills the process immediately."""
        self._deadline = time.monotonic()
        self.close()


def wait_for_workers(workers: Iterable[Worker], timeout: float) -> list[Worker]:
    """Waits up to `timeout` seconds for any of `workers`, and returns those with a response."""
    workers = list(workers)
    pipes = [worker._connection for worker in workers if not worker.closed]
    multiprocessing.connection.wait(pipes, timeout)
    return [worker for worker in workers if worker.is_ready()]


def send_to_parent(message: object) -> bool:
    """Sends `message` from a worker to its `on_message`. Returns False if the parent exited."""
    try:
        _send_bytes(cloudpickle.dumps((_MESSAGE, message)))
    except OSError:
        return False
    return True


def send_heartbeat() -> None:
    """Sends a heartbeat from a worker, which resets the timeout of `receive`. Rate-limited."""
    global _last_heartbeat_time
    if time.monotonic() - _last_heartbeat_time > _HEARTBEAT_INTERVAL_SECONDS:
        _last_heartbeat_time = time.monotonic()
        _send_bytes(pickle.dumps((_HEARTBEAT, None)))


def _send_bytes(data: bytes) -> None:
    """Sends `data` from this worker to its parent, under a lock."""
    assert _parent_connection is not None, "this process is not a worker"
    with _send_lock:
        _parent_connection.send_bytes(data)


class _RemoteError(Exception):
    """Shows the worker's traceback as the cause of an error."""


def _describe_exit_code(code: int | None) -> str:
    if code is not None and code < 0:
        return f"signal {-code}, {signal.strsignal(-code)}"
    return f"exit code {code}"


def _stop_process(
    process: BaseProcess, connection: Connection, timeout: float = _CLOSE_TIMEOUT_SECONDS
) -> None:
    """Closes `connection`, waits `timeout` seconds for `process` to exit, then kills its group."""
    connection.close()
    deadline = time.monotonic() + timeout
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.005)
    if _POSIX and process.pid:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)  # Also kills the environment's subprocesses.
    process.kill()
    process.join()


@contextlib.contextmanager
def _hide_main_module() -> Iterator[None]:
    """Replaces `__main__`, so that a spawned child imports neither the script nor TensorFlow."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


@contextlib.contextmanager
def _block_stop_signals() -> Iterator[None]:
    """Blocks SIGINT and SIGTERM. A child inherits the mask, so Ctrl-C cannot abort its startup."""
    if not _POSIX:
        yield
        return
    multiprocessing.resource_tracker.ensure_running()  # Starting it would unblock them.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _ignore_stop_signals() -> None:
    """Ignores SIGINT and SIGTERM, and on POSIX starts a new session and unblocks them.

    The parent may need the worker for a final checkpoint.
    """
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, lambda *_: None)  # SIG_IGN would be inherited by subprocesses.
    if _POSIX:
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)


def _forward_stop_requests(connection: Connection) -> None:
    """Raises SIGTERM in this process for each message on `connection`."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            connection.recv_bytes()
            if _POSIX:  # This also interrupts a sleep or a blocked read.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
            else:
                signal.raise_signal(signal.SIGTERM)


def _exit_with_parent() -> None:
    """Arranges for this process and its group to be killed when the parent exits."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        import fcntl

        # The kernel kills this process group when the parent's end of the pipe closes. Unlike
        # the thread below, that works while native code holds the GIL.
        with contextlib.suppress(OSError):
            fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
            fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)

    def wait_for_parent() -> None:
        multiprocessing.connection.wait([parent.sentinel])
        if _POSIX:
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    ServiceThread(wait_for_parent).start()


def _serve_calls(
    pipes: _Pipes,
    shared_buffer: SharedMemoryBuffer,
    payload: bytes,
    name: str,
    dies_with_parent: bool,
) -> None:
    """The child's main function: constructs the object, and serves calls until the pipe closes.

    Args:
        pipes: The child's ends of the pipes.
        shared_buffer: Transfers the large arrays of results.
        payload: The pickled factory of the object.
        name: The worker's name in error messages.
        dies_with_parent: Whether to be killed when the parent exits.
    """
    global _parent_connection
    _parent_connection = connection = pipes.calls
    _ignore_stop_signals()
    ServiceThread(_forward_stop_requests, pipes.stop_requests).start()
    if dies_with_parent:
        _exit_with_parent()
    main_script.create_substitute()
    target = None

    def construct_target() -> None:
        nonlocal target
        with IsolatedSettings():  # These imports must not change the working directory.
            modules = module_client.ModuleClient(pipes.modules)
            if multiprocessing.get_start_method() != "fork":  # A fork has the state already.
                modules.install()
                ChildInheritance().enable()
            create_target = pickle.loads(payload)
            modules.watch_script_globals()
        try:
            target = create_target()
        finally:
            if modules.error:  # Its message is lost if the user's code caught it.
                raise modules.error

    try:
        _send_bytes(_make_response(name, shared_buffer, construct_target))
        while True:
            _send_bytes(
                _make_response(name, shared_buffer, _execute_call, target, connection.recv_bytes())
            )
    except EOFError, OSError:
        pass
    finally:
        if target is not None:
            target.close()


def _execute_call(target: object, message: bytes) -> object:
    """Executes the pickled `(method, args)` in `message` on `target`."""
    method, args = pickle.loads(message)
    return getattr(target, method)(*args) if isinstance(method, str) else method(target, *args)


def _apply_changes_and_call(
    target: object, changes: module_client.Changes, message: bytes
) -> object:
    """Applies the parent's module `changes`, and then executes `message` on `target`."""
    assert module_client.client is not None
    module_client.client.apply_changes(changes)
    return _execute_call(target, message)


@contextlib.contextmanager
def _pickle_files_by_value() -> Iterator[None]:
    """Pickles by value the modules that only this worker imported by path."""
    inherited = importing.inherited_module_files
    modules = [
        module
        for module in importing.get_modules_imported_by_path()
        if module.__name__ not in inherited
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _make_response(
    name: str, shared_buffer: SharedMemoryBuffer, function: Callable[..., object], *args: object
) -> bytes:
    """Calls `function(*args)`, and returns the pickled response with its result or error."""
    try:
        result = function(*args)
        with _pickle_files_by_value():
            return pickle.dumps((_RESULT, shared_buffer.put(result)))
    except Exception as error:
        # Only error types that are known to be picklable keep their type.
        is_picklable = type(error) in _PICKLABLE_ERRORS
        sent_error = (
            error
            if is_picklable
            else TrainingError(f"{name} failed: {messages.format_error_with_type(error)}")
        )
        copy = type(sent_error)(str(sent_error))
        vars(copy)["is_storage_error"] = is_storage_error(error)
        return pickle.dumps((_ERROR, (copy, traceback.format_exc())))
