"""Commands added one by one, from Python, to a run that stays open for more."""

from __future__ import annotations

import os
import shlex
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any

from ..base import procs
from ..base.errors import OutlastError, did_you_mean
from ..base.patience import patiently
from ..base.taskid import format_id
from ..client import control
from ..client.prepare import remembered_request
from ..client.sites import plan_for, surveyed_site
from ..client.target import Target
from ..core.entities import ACTIVE, FAILED, SKIPPED, SUCCEEDED
from ..protocol import requests
from ..protocol.causes import NodeState
from ..protocol.folder import DEFAULT_PARENT
from ..protocol.plan import Stage, TaskDetails
from ..protocol.resources import Resources
from ..protocol.summary import Summary
from ..recipe import units
from ..recipe.commands import STAGE, command_details, command_id
from ..recipe.fields import MAX_TEXT
from ..report.plain import status_lines
from ..report.progress import say
from ..store import inbox
from .run import Path, Records, Task
from .run import open as open_run

_KEEP_ALIVE_SECONDS = 20.0
_BLAME_SECONDS = 2.0  # a failure may yet be put down to its node, and tried again

Callback = Callable[[Task], object]


class Pool:
    """Runs commands on a site. Leaving the `with` block waits for them all.

    Failures show in `ok` and on stderr, not as exceptions. The same program with the same `dir` resumes: a command
    that has succeeded there, known by its `name` or else its text, does not run again. Without `dir` it starts afresh.
    """

    def __init__(self, on: str | None = None, dir: Path | None = None, *, cpus: int | None = None) -> None:
        path = os.fspath(dir) if dir else os.path.join(DEFAULT_PARENT, f"pool-{os.urandom(4).hex()}")
        earlier, holder = remembered_request(path), procs.identity(os.getpid())
        if earlier.get("holder") == holder and open_run(path).state == "running":
            raise OutlastError(f"This program already has a pool open in {path}. Close it, or give another `dir`.")
        on = on or earlier.get("on")
        self._site = surveyed_site(on or "local", (), say, cpus)
        self._topology = Target(self._site).topology
        self._stage = Stage(STAGE, tasks={}, folder=os.getcwd())
        self._fitting: set[Resources] = set()
        plan = plan_for(os.path.basename(os.path.abspath(path)), [self._stage], self._site)
        plan.held_open = True
        plan.request |= {"on": on, "holder": holder}
        self._session_id = plan.session
        self._session = control.Session(path, plan.to_json(), say)
        self._session.start()
        self._records = Records(self._session.folder)
        self._tasks: dict[str, Task] = {}
        self._open: dict[str, tuple[Task, Callback | None, Callback | None]] = {}
        self._unsent: dict[str, TaskDetails] = {}
        self._failed_at: dict[str, float] = {}
        self._occurrences = Counter[str]()
        self._is_closing = self._is_closed = self._callback_failed = self._is_quiet = False
        self._summary: Summary | None = None
        self._error: BaseException | None = None
        self._done = threading.Event()
        self.dir = self._session.folder.path
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def add(
        self,
        command: str | Sequence[Path],
        name: str | None = None,
        cpus: int | None = None,
        mem: str | None = None,
        gpus: int | None = None,
        profile: str | None = None,
        host: str | None = None,
        retries: int = 0,
        needs: Task | Iterable[Task | str] | str = (),
        on_done: Callback | None = None,
        time: str | None = None,
    ) -> Task:
        """Add a bash command, or a list of arguments. This may be called at any time, from `on_done` too.

        `needs` are tasks of this pool, or their names. `on_done` is called once, on the pool's thread, when the
        task has succeeded, failed or been skipped, also if it succeeded in an earlier run.
        """
        text = command if isinstance(command, str) else shlex.join(map(str, command))
        if not text.strip() or "\0" in text or len(text.encode(errors="replace")) > MAX_TEXT:
            raise OutlastError(f"add: a command must be text, not empty, and at most {MAX_TEXT:,} bytes.")
        size = self._size(profile, cpus=cpus, mem=mem, gpus=gpus, host=host, time=time)
        details = command_details(text)
        details.update({"resources": size.to_json(), "retries": parse_argument("retries", retries)})
        with self._records.lock:
            if after := [self._id_of(need) for need in ([needs] if isinstance(needs, Task | str) else needs)]:
                details["after"] = list(dict.fromkeys(after))
            self._occurrences[text] += name is None
            task_id = command_id(text, self._occurrences[text]) if name is None else _named(name)
            return self._add(task_id, details, on_done)

    @property
    def tasks(self) -> list[Task]:
        return list(self._tasks.values())

    @property
    def ok(self) -> bool:
        """Whether every task added so far has succeeded, and no `on_done` has raised."""
        return not self._callback_failed and all(task.state == "succeeded" for task in self.tasks)

    def wait(self) -> bool:
        """Wait for the tasks added so far, and any that their `on_done` adds. Returns `ok`."""
        self._check_thread()
        while self._open and not self._done.wait(0.02):
            pass
        return self.ok

    def close(self) -> None:
        """Wait for every task, then give the nodes back. Raises OutlastError if the site refused the work."""
        self._check_thread()
        self._is_closing = True
        try:
            self._done.wait()
        except KeyboardInterrupt:
            self.cancel()
            raise
        if self._error:
            raise self._error
        if summary := self._summary:
            self._summary = None
            control.raise_if_refused(summary)
            if summary.state != "succeeded" and not self._is_quiet:
                say(
                    "\n".join(
                        status_lines(summary, f" --dir {shlex.quote(self._session.folder.shown)}", with_notes=False)
                    )
                )

    def cancel(self) -> None:
        """Stop every task, and give the nodes back."""
        self._is_closed = True
        control.stop(self._session.folder)

    def __enter__(self) -> Pool:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.cancel()
        self.close()

    def _check_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise OutlastError("A callback cannot wait for its own pool, which is waiting for the callback.")

    def _add(
        self, task_id: str, details: TaskDetails, on_done: Callback | None, on_start: Callback | None = None
    ) -> Task:
        with self._records.lock:
            if self._is_closed:
                problems = self._summary.problems if self._summary else []
                raise OutlastError(*problems, "add: this pool has ended. Make a new one.")
            if task_id in self._tasks:
                raise OutlastError(f"add: there is already a task {task_id}. Give each its own name.")
            task = self._tasks[task_id] = Task(self._records, task_id)
            self._open[task_id], self._unsent[task_id] = (task, on_done, on_start), details
        return task

    def _size(self, profile: str | None = None, **given: object) -> Resources:
        if profile is not None and profile not in self._site.profiles:
            raise OutlastError(
                f'add: the site has no profile "{profile}". {did_you_mean(profile, self._site.profiles)}'
            )
        own = {key: parse_argument(key, value) for key, value in given.items() if value is not None}
        size = Resources(**self._site.profiles.get(profile or "", {}) | own)
        if size not in self._fitting:
            if error := self._topology.validate(self._stage, size):
                raise OutlastError(error)
            self._fitting.add(size)
        return size

    def _id_of(self, need: Task | str) -> str:
        task_id = _named(need) if isinstance(need, str) else need.id
        if task_id not in self._tasks:
            raise OutlastError(f"add: `needs` names {task_id}, which is not in this pool. Add that first.")
        return task_id

    def _tell(self, request: requests.Request) -> None:
        patiently(lambda: inbox.send(self._session.folder, request), self._site.outage)

    def _follow(self) -> None:
        told, last_word = set[str](), time.monotonic()
        try:
            for summary in self._session.follow(slowest=0.02):
                for note in (note for note in summary.notes if note not in told):
                    told.add(note)
                    say(note)
                if has_ended := not summary.is_live:
                    self._summary, self._is_closed, self._records.is_live = summary, True, False
                self._call_back(has_ended)
                request = self._next_request()
                if not has_ended and (request or time.monotonic() - last_word > _KEEP_ALIVE_SECONDS):
                    last_word = time.monotonic()
                    self._tell(request or requests.KeepOpenRequest(self._session_id))
        except Exception as error:
            self._error, self._is_closed = error, True
            self._call_back(has_ended=True)
        finally:
            self._done.set()

    def _next_request(self) -> requests.Request | None:
        with self._records.lock:
            batch, self._unsent = self._unsent, {}
            if batch:
                return requests.AddRequest(self._session_id, STAGE, batch)
            if self._is_closing and not self._open and not self._is_closed:
                self._is_closed = True
                return requests.CloseRequest(self._session_id)
        return None

    def _learn_numbers(self) -> None:
        """Of the tasks that the run has now taken in."""
        history = self._records.history
        if history.state.plan.session != self._session_id:
            return
        numbers = history.index.by_id(history.state.stages[STAGE])
        for task, _, _ in self._open.values():
            if (number := numbers.get(task.id)) is not None and history.state.membership[number] == ACTIVE:
                task._number = number

    def _call_back(self, has_ended: bool) -> None:
        with self._records.lock:
            history = self._records.history
            if not (patiently(history.refresh, self._site.outage) or self._failed_at or has_ended):
                return
            self._learn_numbers()
            run_state, entries = history.state, list(self._open.values())
        for task, on_done, on_start in entries:
            if on_start and task._number in run_state.assigned and run_state.assigned[task._number].started:
                on_start(task)
            if has_ended or self._is_settled(task):
                try:
                    if on_done and (self._is_quiet or task.state in ("succeeded", "failed", "skipped")):
                        on_done(task)
                except BaseException:
                    self._callback_failed = True
                    say(f"on_done of {task.id} raised:\n{traceback.format_exc()}")
                self._forget(task.id)

    def _forget(self, task_id: str) -> None:
        with self._records.lock:
            self._open.pop(task_id, None)
            self._failed_at.pop(task_id, None)

    def _is_settled(self, task: Task) -> bool:
        run_state = self._records.history.state
        state = None if task._number is None else run_state.status[task._number]
        if state not in (FAILED, SKIPPED) or self._site.backend == "local":
            self._failed_at.pop(task.id, None)
            return state in (SUCCEEDED, FAILED, SKIPPED)
        is_in_doubt = run_state.node_stats.in_state(NodeState.PAUSED) or run_state.stages[STAGE].slump.outage
        waited = time.monotonic() - self._failed_at.setdefault(task.id, time.monotonic())
        return waited > _BLAME_SECONDS and not is_in_doubt


def _named(name: str) -> str:
    return format_id(STAGE, {"name": str(name)})


def parse_argument(key: str, value: object) -> Any:
    parsers: dict[str, Callable[[str], object]] = {"mem": units.parse_memory, "time": units.parse_duration, "host": str}
    try:
        return parsers[key](str(value)) if key in parsers else units.parse_count(str(value), int(key == "cpus"))
    except ValueError as error:
        raise OutlastError(f"add: {key}: {error}") from None
