"""A `concurrent.futures.Executor` whose calls are tasks."""

from __future__ import annotations

import base64
import concurrent.futures
import contextlib
import itertools
import os
import pickle
import shlex
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

import cloudpickle

from ..base import records
from ..base.taskid import format_id
from ..protocol.folder import DEFAULT_PARENT
from ..protocol.plan import TaskDetails
from ..protocol.programs import python_command
from ..protocol.requests import WithdrawRequest
from ..recipe.commands import STAGE
from .call import EXCEPTION_MARK
from .pool import Pool, parse_argument
from .run import Path, Task

P = ParamSpec("P")
T = TypeVar("T")


class TaskError(Exception):
    """A call that ended with neither a result nor an exception that can be raised here."""


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that was raised on a node."""


class Executor(concurrent.futures.Executor):
    """Runs functions, lambdas too, on a site. `cpus`, `mem`, `gpus`, `time` and `retries` are for each call.

    A call whose node is lost runs again elsewhere. Nodes need this same Python and its packages, at the same path.
    Without `dir`, the run folder is removed at shutdown.
    """

    def __init__(
        self,
        on: str | None = None,
        dir: Path | None = None,
        *,
        cpus: int | None = None,
        mem: str | None = None,
        gpus: int | None = None,
        time: str | None = None,
        profile: str | None = None,
        retries: int = 0,
    ) -> None:
        self._token = os.urandom(4).hex()
        self._is_temporary = dir is None
        self._pool = pool = Pool(on, dir or os.path.join(DEFAULT_PARENT, "executors", self._token))
        pool._is_quiet = True
        self._futures: dict[str, Future[Any]] = {}
        self._counter = itertools.count()
        self._lock = threading.RLock()
        self._is_shut_down = False
        try:
            size = pool._size(profile, cpus=cpus, mem=mem, gpus=gpus, time=time)
            self._details: TaskDetails = {
                "resources": size.to_json(),
                "retries": parse_argument("retries", retries),
                "literal": True,
            }
        except Exception:
            self.shutdown()
            raise
        self._details["run"] = "exec " + shlex.join(python_command(sys.executable, "outlast.api.call", isolated=False))

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        future: Future[T] = Future()
        try:
            payload = pickle.dumps([os.path.abspath(entry) for entry in sys.path]) + cloudpickle.dumps(
                (fn, args, kwargs)
            )
        except Exception as error:
            future.set_exception(error)
            return future
        name = f"{self._token}-{next(self._counter)}"
        path = self._pool._session.folder.input(name)
        records.make_folders(os.path.dirname(path))
        records.replace_file(path, payload, 0o600)
        details: TaskDetails = {**self._details, "input": name, "output": f"calls/{name}", "output_required": True}
        self._futures[name] = future
        task = self._pool._add(
            format_id(STAGE, {"name": name}),
            details,
            lambda task: self._finish(name, task),
            lambda _: self._begin(future),
        )
        future.add_done_callback(lambda _: self._withdraw(name, task) if future.cancelled() else None)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut_down = True
        if cancel_futures:
            for future in list(self._futures.values()):
                future.cancel()
        if not wait:
            threading.Thread(target=self.shutdown).start()
            return
        self._pool.close()
        if self._is_temporary:
            shutil.rmtree(self._pool.dir, ignore_errors=True)

    def _begin(self, future: Future[Any]) -> bool:
        with self._lock:
            return future.running() or (not future.done() and future.set_running_or_notify_cancel())

    def _withdraw(self, name: str, task: Task) -> None:
        pool = self._pool
        with self._lock:
            self._futures.pop(name).set_running_or_notify_cancel()
        with pool._records.lock:
            pool._forget(task.id)
            if pool._unsent.pop(task.id, None) is None and not pool._is_closed:
                pool._tell(WithdrawRequest(pool._session_id, STAGE, [task.id]))

    def _finish(self, name: str, task: Task) -> None:
        future = self._futures.get(name)
        if future is None or not self._begin(future):
            return
        del self._futures[name]
        try:
            if task.state != "succeeded":
                raise self._failure(task)
            future.set_result(pickle.loads(self._read_result(name)))
        except BaseException as error:
            future.set_exception(error)

    def _read_result(self, name: str) -> bytes:
        """It is published just after its success is recorded, perhaps from another host."""
        path, deadline = self._pool._session.folder.output(f"calls/{name}"), time.monotonic() + 120
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.005)
        with open(path, "rb") as file:
            return file.read()

    def _failure(self, task: Task) -> BaseException:
        log, attempts = task.log, task.attempts
        if task.state != "failed":
            summary = self._pool._summary
            problems = (summary and summary.problems) or [str(self._pool._error or "it was cancelled")]
            return TaskError(f"The run ended before this call did: {' '.join(problems)}")
        encoded = log.rpartition(EXCEPTION_MARK)[2].partition("\n")[0] if EXCEPTION_MARK in log else ""
        if not encoded:
            history = self._pool._records.history
            why = history.attempts(history.find(task.id))[-1].why
            return TaskError(
                f"The call ended on {attempts[-1]['node']} as {attempts[-1]['cause']}: {why}\n{log[-2000:]}".strip()
            )
        pickled, text = pickle.loads(base64.b64decode(encoded))
        error: BaseException = TaskError(text.strip().splitlines()[-1])
        with contextlib.suppress(Exception):
            error = pickle.loads(pickled)
        error.__cause__ = RemoteTraceback(f"on {attempts[-1]['node']}:\n{text}")
        return error
