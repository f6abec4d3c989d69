"""A `map`'s function, as the worker sees it: loaded when first needed, and again if it has died."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pickle
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

from ...agent.runner.diagnosis import describe_exit
from ...base.process.ownership import Child, Children, adopt_orphans
from ...base.process.signals import shell_status
from ...base.recording import record
from ...protocol.programs import code_root, guest_arguments
from ...protocol.worker import FilesRead, MapOrder
from ...provenance import files
from .failures import Failed, timed_out
from .host.exchange import LENGTH_BYTES, Loaded, Request, Returned, Start, framed, length_in

LOOK_EVERY_MS = 200  # whether the host lives, since what it has forked may keep its pipe open
TIME_TO_END = 3.0  # by itself, with its `atexit` handlers
_SET_PIPE_SIZE, _GET_PIPE_SIZE = 1031, 1032  # for which Python 3.9 has no names
_PIPE_BYTES = 1 << 20


class LoadError(Exception):
    """The function could not be loaded."""

    def __init__(self, failure: Failed) -> None:
        self.failure = failure


class CodeChangedError(Exception):
    """It had to be loaded again within a shard, and its files were no longer the same."""


class Host(NamedTuple):
    """The function's process."""

    child: Child
    requests: BinaryIO
    answers: BinaryIO
    poller: select.poll
    pipe_bytes: int  # that each of the two holds


def _enlarge(pipe: int) -> int:
    """Returns how many bytes it holds."""
    with contextlib.suppress(OSError):  # then a large batch only takes more turns
        fcntl.fcntl(pipe, _SET_PIPE_SIZE, _PIPE_BYTES)
    return fcntl.fcntl(pipe, _GET_PIPE_SIZE)


def _write(process: Host, message: Start | Request) -> None:
    with contextlib.suppress(BrokenPipeError):
        process.requests.write(framed(message))
        process.requests.flush()


def _read_part(process: Host) -> bytes:
    return _read(process, length_in(_read(process, LENGTH_BYTES)))


def _read(process: Host, size: int) -> bytes:
    parts = []
    while size:
        if not (part := process.answers.read(min(size, _PIPE_BYTES))):
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


class Function:
    """Calls the user's function in a process of its own, which is kept from one shard to the next."""

    def __init__(self, first: MapOrder, tell: Callable[[FilesRead], None]) -> None:
        metrics = f"{os.path.dirname(first.env['OUTLAST_METRICS'])}/worker-{os.getpid()}.metrics"
        self._start = Start(first.body, first.params, first.code, metrics, first.watched)
        self._tell = tell
        self._children = Children()
        self._process: Host | None = None
        self._exit_code: int | None = None  # once the process has ended
        self._unsent_env: dict[str, str] = {}
        self._read: dict[str, str] = {}  # the digests of the project's files, as they were when it read them
        self._written: set[str] = set()
        self.variables: set[str] = set()  # that those files read
        self._version = ""  # of the modules that it was loaded from
        self._load_metrics = b""  # that were recorded as it loaded
        self._is_busy = False  # its answer to a batch is still to be read
        self._has_queued = False  # another batch, behind that one
        self._cpu_before = self._cpu_told = self.cpu = self.load_seconds = 0.0
        adopt_orphans()

    def set_variables(self, env: dict[str, str]) -> None:
        os.environ.update(env)
        self._unsent_env = {name: value for name, value in env.items() if name != "OUTLAST_METRICS"}

    def clock(self) -> float:
        """It stands still while the function loads."""
        return time.monotonic() - self.load_seconds

    def take_cpu_seconds(self) -> float:
        """The worker's and the function's, since the last call."""
        before, self._cpu_told = self._cpu_told, time.process_time() + self.cpu
        return round(self._cpu_told - before, 4)

    def take_variables(self) -> dict[str, str]:
        """Those to send with the next request."""
        unsent, self._unsent_env = self._unsent_env, {}
        return unsent

    def is_current(self) -> bool:
        return self.is_loaded() and not self._has_changed()

    def ready(self) -> str:
        """Have it loaded as its files now are, and return the version of its modules. Raises LoadError."""
        if not self.is_current():
            self._read = {}
            self._tell(FilesRead({}, [], [], starts_over=True))
            self._load()
        return self._version

    def send(self, rows: bytes) -> None:
        """Start it on these pickled rows. Raises LoadError or CodeChangedError."""
        while self._is_busy:  # with a batch of a shard that has ended
            self.receive()
        _write(self.host(), Request(rows, self.take_variables()))
        self._is_busy = True

    def host(self) -> Host:
        """Loaded again, if it has died. Raises LoadError or CodeChangedError."""
        if not self.is_loaded():
            if self._has_changed():
                raise CodeChangedError
            self._load()
        assert self._process is not None
        return self._process

    def queue(self, rows: bytes) -> bool:
        """Have it start on these as soon as it has answered for those that it is on, unless they fail.

        False if they would not fit the pipe. Both sides could then be writing, and neither reading.
        """
        assert self._process is not None
        self._has_queued = len(rows) < self._process.pipe_bytes // 2
        if self._has_queued:
            _write(self._process, Request(rows, {}, is_queued=True))
        return self._has_queued

    def receive(self) -> Returned | Failed:
        """Wait for its answer to `send`."""
        assert self._process is not None
        answer: Returned | Failed = self._answer(self._process, self._start.body.timeout)
        self._is_busy, self._has_queued = self._has_queued and isinstance(answer, Returned), False
        if isinstance(answer, Failed) and answer.is_deadly:
            self.stop()
        return answer

    def take_answer(self, head: bytes, rows: bytes) -> tuple[int, Any]:
        """From its two parts. With the number of its request."""
        number, answer, reads = pickle.loads(head)
        for each in reads:
            self._read.update(each.files)
            self._written.update(each.written)
            self.variables.update(each.variables)
            self._tell(each)
        if isinstance(answer, Returned):
            self.cpu, metrics, self._load_metrics = (
                self._cpu_before + answer.cpu,
                self._load_metrics + answer.metrics,
                b"",
            )
            answer = Returned(rows, metrics, answer.cpu, answer.rejects)
        return number, answer

    def after_its_death(self) -> Failed:
        self.stop()
        code = shell_status(self._exit_code or 0)
        return Failed(f"the process ended with {describe_exit(code)}", is_deadly=True, code=code or 1)

    def stop(self) -> None:
        """With all that it has started, which may hold a GPU."""
        if process := self._process:
            with contextlib.suppress(BrokenPipeError):
                process.requests.close()
            self._await_its_end(TIME_TO_END)
            process.child.signal_group(signal.SIGKILL)
            self._await_its_end(TIME_TO_END)
            process.answers.close()
            self._process, self._is_busy, self._has_queued = None, False, False

    def _has_changed(self) -> bool:
        own = (path for path in self._read if path not in self._written)
        return not all((now := files.read(path)) and now.agrees_with(self._read[path]) for path in own)

    def _load(self) -> None:
        self.stop()
        began = time.monotonic()
        their_requests, requests = os.pipe()
        answers, their_answers = os.pipe()
        theirs = their_requests, their_answers
        pipe_bytes = min(map(_enlarge, theirs))
        argv = [sys.executable, *guest_arguments(code_root(), "outlast.worker.map.host.main"), *map(str, theirs)]
        try:
            for fd in theirs:
                os.set_inheritable(fd, True)
            child = self._children.spawn(argv, os.environ)
        finally:
            for fd in theirs:
                os.close(fd)
        self._process = Host(child, os.fdopen(requests, "wb"), os.fdopen(answers, "rb", 0), select.poll(), pipe_bytes)
        self._process.poller.register(answers, select.POLLIN)
        self._exit_code, self._cpu_before = None, self.cpu
        _write(self._process, self._start)
        answer: Loaded | Failed = self._answer(self._process)
        self.load_seconds += (took := time.monotonic() - began)
        record(model_load_seconds=round(took, 4))
        if isinstance(answer, Failed):
            self.stop()
            raise LoadError(answer)
        modules = {path: digest for path, digest in self._read.items() if path.endswith(".py")}
        self._version = repr(sorted(digest.rpartition(":")[2] for digest in modules.values()))
        self._load_metrics = answer.metrics

    def _answer(self, process: Host, timeout: float | None = None) -> Any:
        began = time.monotonic()
        while not (is_readable := process.poller.poll(LOOK_EVERY_MS)) and self._is_alive():
            if timeout and time.monotonic() - began > timeout:
                process.child.signal_group(signal.SIGKILL)
                return timed_out(timeout)._replace(is_deadly=True)
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            if is_readable or process.poller.poll(0):
                return self.take_answer(_read_part(process), _read_part(process))[1]
        return self.after_its_death()

    def is_loaded(self) -> bool:
        return self._process is not None and self._is_alive()

    def _is_alive(self) -> bool:
        for ended in self._children.reap():
            if self._process and ended.child is self._process.child:
                self._exit_code = ended.code
        return self._exit_code is None

    def _await_its_end(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._is_alive() and time.monotonic() < deadline:
            time.sleep(0.005)
