"""An `Executor`'s calls, from a function and its arguments to the outcome of a future."""

from __future__ import annotations

import binascii
import contextlib
import glob
import itertools
import os
import pathlib
import pickle
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, InvalidStateError
from typing import Any, TypeVar

from ..base.errors import OutlastError
from ..base.io.records import make_folders
from ..base.io.retry import VISIBLE_WITHIN, patiently
from ..base.taskid import format_id
from ..core.state.records import FAILED, SUCCEEDED
from ..protocol.plan import Site, Stage, TaskDetails
from ..store.attempts import AttemptRecord
from .open_run import OpenRun, Ticket
from .serialize import unpicklable
from .serialize.digests import digest_of
from .serialize.imported import IMPORTED
from .serialize.packing import CallArguments, Packer, Part, Raised, pickled

T = TypeVar("T")

FAILURES_TO_BE_BROKEN = 8  # of the initializer, while no call has got past it
_LOG_BYTES = 2000

Initializer = tuple[Callable[..., object], tuple[Any, ...]]


class TaskError(Exception):
    """A call that ended with neither a result nor an exception that can be raised here."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised on a node."""


class CallFuture(Future[Any]):
    """Cancelling it takes its task out of the run."""

    call: CallTicket | None = None  # until it is done

    def cancel(self) -> bool:
        is_cancelled = super().cancel()
        if is_cancelled and (call := self.call):
            call.withdraw()
        return is_cancelled


class CallTicket(Ticket):
    """One task of an executor."""

    def __init__(self, calls: CallBook, task_id: str, details: TaskDetails) -> None:
        super().__init__(task_id, details)
        self._calls, self._has_begun = calls, False
        self.future = CallFuture()
        self.future.call = self

    @property
    def is_named(self) -> bool:
        """Only a named call has a digest of what it was given, and only its result may be asked for again."""
        return "given" in self.details

    def started(self) -> None:
        """A future must be told so exactly once, even if it is cancelled."""
        with self._calls.lock:
            has_begun, self._has_begun = self._has_begun, True
            if not has_begun:
                self.future.set_running_or_notify_cancel()

    def ended(self) -> None:
        if self.is_named:  # first, so that whoever is told of its end may use its name again
            self._calls.run.forget(self)
        try:
            result = self._calls.result_of(self)
        except BaseException as error:
            self.settle(self.future.set_exception, error)
        else:
            self.settle(self.future.set_result, result)

    def withdraw(self, error: BaseException | None = None, prunes: bool = False) -> None:
        """Without an `error`, its future has been cancelled already."""
        self._calls.run.withdraw(self, prunes)
        self.settle(self.future.set_exception, error)

    def settle(self, how: Callable[[Any], None], outcome: object) -> None:
        self.future.call = None
        self.started()
        with contextlib.suppress(InvalidStateError):  # it has been cancelled or stopped
            how(outcome)


class CallBook:
    """What an executor and all of its views share."""

    def __init__(
        self,
        path: str,
        is_temporary: bool,
        on: str | None,
        site: Site,
        stage: Stage,
        stale: str,
        initializer: Initializer | None,
    ) -> None:
        parts = [("the initializer", initializer[0]), ("initargs", initializer[1])] if initializer else []
        packed = _with_imports(lambda: pickled(initializer), lambda: parts) if initializer else None
        self.lock = threading.Lock()
        self._is_temporary, self._stage, self._initializer = is_temporary, stage.name, initializer
        self._counter = itertools.count()
        self._is_shut_down = self._has_worked = False
        self._initializer_failures = 0
        self._broken: BaseException | None = None
        self._initializer_variables: set[str] = set()
        self._initializer_digests: tuple[str, str] | None = None
        self.run = OpenRun(path, on, site, stage, stale, lambda: self.shut_down(wait=True, cancels=False))
        make_folders(self.run.folder.input(""))
        self.packer = Packer(self.run.folder.calls(self.run.id), site.outage)
        self._packed_initializer: Part | None = self.packer.file(packed) if packed else None

    def submit(self, details: TaskDetails, name: str | None, function: Any, arguments: CallArguments) -> Future[Any]:
        if self._broken:
            raise BrokenExecutor("Its initializer fails.") from self._broken
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        details = details.copy()
        try:
            data, files = _with_imports(
                lambda: self.packer.pack(self._packed_initializer, function, arguments),
                lambda: _named_parts(function, arguments),
                workers_import_the_script=self.packer.prepare is not None,
            )
            if name is not None:
                details.update(self._digests(function, arguments))
            elif "columns" in details:  # so that `results` can tell rows of other code
                details["function"] = self._digests(function, arguments)["function"]
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            return failed
        if files and self.run.site.is_remote:
            details["shared"] = files
        params = {"name": f"{self.run.id[:8]}-{next(self._counter)}" if name is None else name}
        self.run.add(call := CallTicket(self, format_id(self._stage, params), details), data)
        return call.future

    def _digests(self, function: Any, arguments: CallArguments) -> TaskDetails:
        """Of what a call is given, and of its code; and the variables that those read."""
        if self._initializer_digests is None:
            initializer, initargs = self._initializer or (None, ())
            given = digest_of(initargs) + digest_of(initializer, with_code=False)
            self._initializer_digests = given, digest_of(initializer, variables=self._initializer_variables)
        given, code = self._initializer_digests
        in_order = arguments._replace(named=dict(sorted(arguments.named.items())))
        variables = set(self._initializer_variables)
        given = digest_of((given, tuple(in_order), digest_of(function, with_code=False)), variables=variables)
        digests = TaskDetails(given=given, function=int(digest_of((code, function), variables=variables)[:8], 16))
        if variables:
            digests["variables"] = sorted(variables)
        return digests

    def stop(self, future: Future[Any]) -> None:
        call = future.call if isinstance(future, CallFuture) else None
        if call and call._calls is self:
            call.withdraw(TaskError("The call was stopped."), prunes=True)
        elif not future.done():
            raise OutlastError("stop: this future is not one of this executor's.")

    def shut_down(self, wait: bool, cancels: bool) -> None:
        self._is_shut_down = True
        for call in self._open_calls() if cancels else ():
            call.future.cancel()
        if not wait:
            threading.Thread(target=self.shut_down, args=(True, False), daemon=True).start()
            return
        try:
            self.run.close()
        except KeyboardInterrupt:  # which has cancelled the run
            self._clear_up()
            raise
        self._clear_up()

    def _clear_up(self) -> None:
        if self._is_temporary:
            shutil.rmtree(self.run.folder.path, ignore_errors=True)
        for path in glob.glob(glob.escape(self.run.folder.calls(self.run.id)) + "*"):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _open_calls(self) -> list[CallTicket]:
        return [ticket for ticket in self.run.tickets() if isinstance(ticket, CallTicket)]

    def result_of(self, call: CallTicket) -> Any:
        history = self.run.records.history
        status = None if call.number is None else history.state.status[call.number]
        if call.number is None or status not in (SUCCEEDED, FAILED):
            raise self._cut_short()
        attempt = history.attempts(call.number)[-1]
        if status == FAILED:
            raise self._failure(attempt)
        self._has_worked, found = True, attempt.found
        data = self._read(found.output, call) if found.output else binascii.a2b_base64(attempt.result)
        if not call.is_named:  # nobody will ask again
            attempt.result = ""
        return pickle.loads(data)

    def _read(self, name: str, call: CallTicket) -> bytes:
        path, deadline = self.run.folder.output(name), time.monotonic() + VISIBLE_WITHIN
        while self.run.site.is_batch and not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.01)
        try:
            data = patiently(pathlib.Path(path).read_bytes, self.run.site.outage)
        except FileNotFoundError:
            raise TaskError(f"The result of {call.id}, {path}, is gone. Give the call another name.") from None
        if not call.is_named:
            with contextlib.suppress(OSError):
                os.unlink(path)
        return data

    def _cut_short(self) -> TaskError:
        """For a call that has neither succeeded nor failed, and now never will."""
        summary, error = self.run.summary, self.run.error
        if not (summary or error):
            return TaskError("The call was cancelled with `outlast cancel`.")
        problems = (summary and summary.problems) or [str(error or "it was cancelled")]
        return TaskError(f"The run ended before this call did: {' '.join(problems)}")

    def _failure(self, attempt: AttemptRecord) -> BaseException:
        raised = Raised.found_in(attempt.failure.outcome.raised) if attempt.failure else None
        if raised is None:
            log = b"".join(log.tail(_LOG_BYTES) for log in self.run.records.history.logs(attempt))
            said = log.decode(errors="replace")
            return TaskError(f"The call ended on {attempt.node} as {attempt.cause}: {attempt.why}\n{said}".strip())
        error: BaseException = TaskError(raised.text.strip().splitlines()[-1])
        with contextlib.suppress(Exception):
            error = pickle.loads(raised.exception)
        error.__cause__ = RemoteTraceback(f"on {attempt.node}:\n{raised.text}")
        return self._after_failed_initializer(error) if raised.in_initializer else error

    def _after_failed_initializer(self, cause: BaseException) -> BrokenExecutor:
        """A few failures may be one node's. More, and every call would only start a worker in vain."""
        error = BrokenExecutor(f"The initializer raised {cause!r}.")
        error.__cause__ = cause
        self._initializer_failures += 1
        if self._initializer_failures >= FAILURES_TO_BE_BROKEN and not self._has_worked:
            self._broken = cause
            for call in self._open_calls():
                call.withdraw(error)
        return error


def _with_imports(
    pack: Callable[[], T], parts: Callable[[], list[unpicklable.Part]], workers_import_the_script: bool = False
) -> T:
    """A global that cannot be pickled is imported by the worker, if it can be. Otherwise the error names it."""
    while True:
        try:
            return pack()
        except (OSError, RecursionError):
            raise
        except Exception as error:
            if not (trail := unpicklable.trail_in(parts(), pickled)):
                raise
            untried = (each for each in unpicklable.imported_in(trail) if not IMPORTED.reduced(each))
            if not any(IMPORTED.add(each, workers_import_the_script) for each in untried):
                raise unpicklable.explained(error, trail) from error


def _named_parts(function: object, arguments: CallArguments) -> list[unpicklable.Part]:
    positional = [(f"argument {place}", each) for args in arguments.positional for place, each in enumerate(args, 1)]
    return [
        ("the function", function),
        *positional,
        *((f"the argument {key}", each) for key, each in arguments.named.items()),
    ]
