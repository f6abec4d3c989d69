"""A run that a Python program holds open and adds tasks to. `Pool` and `Executor` are its two faces."""

from __future__ import annotations

import atexit
import functools
import os
import select
import sys
import threading
import time
from collections.abc import Callable

from ..base.backoff import WHEN_WORK_WAITS, Backoff
from ..base.errors import OutlastError
from ..base.io import bell
from ..base.io.retry import patiently
from ..base.io.spool import Spool
from ..base.process import procs
from ..client import control
from ..client.prepare import remembered_request
from ..client.sites import plan_for
from ..core.state.records import ACTIVE, FAILED, SKIPPED, SUCCEEDED, WAITING
from ..protocol import requests
from ..protocol.plan import MAX_TASKS, Site, Stage, TaskDetails
from ..protocol.summary import Summary
from ..report.progress import say
from ..store import inbox
from ..store.change_feed import ChangeFeed
from .reuse import Reuse
from .run import Records
from .run import open as open_run

_KEEP_ALIVE_SECONDS = 20.0

_POLL_EVERY, _SLOWEST_POLL, _POLL_WHILE_CLOSING = 0.02, 2.0, 0.005  # where no bell rings
_MANY = 100  # open tasks


class Ticket:
    """A task that has been added, until its end has been told. Its methods are called on the run's thread."""

    number: int | None = None  # once the run has taken it in

    def __init__(self, task_id: str, details: TaskDetails) -> None:
        self.id, self.details = task_id, details

    def taken_in(self, number: int | None) -> None:
        self.number = number

    def started(self) -> None:
        """Perhaps more than once."""

    def ended(self) -> None:
        """Once: when it has succeeded, failed, been skipped or cancelled, or when the run has ended."""


def earlier_site(path: str) -> str | None:
    """The `on` of the last run in this folder. Raises OutlastError if this program still holds that run open."""
    earlier = remembered_request(path)
    if earlier.get("holder") == procs.identity(os.getpid()) and open_run(path).state == "running":
        raise OutlastError(f"This program already has a pool open in {path}. Close it, or give another `dir`.")
    return earlier.get("on")


class OpenRun:
    """Its thread sends what has been added, and follows the journal. Each poll costs only what has changed.

    `finish` is called when the program ends, unless the run has been closed by then.
    """

    def __init__(
        self, path: str, on: str | None, site: Site, stage: Stage, stale: str, finish: Callable[[], None]
    ) -> None:
        plan = plan_for(os.path.basename(os.path.abspath(path)), [stage], site)
        plan.held_open, plan.stale = True, stale
        plan.request |= {"on": on, "holder": procs.identity(os.getpid())}
        self.site, self._stage, self._finish, self._pid = site, stage.name, finish, os.getpid()
        self._session = control.Session(path, plan.to_json(), say)
        self._session.start()
        self.id, self.folder = plan.session, self._session.folder
        self._history = ChangeFeed(self.folder, self.id)
        self.records, self._reuse = Records(self._history), Reuse(self._history, stage)
        self.has_stale_results = False  # since their code was edited while the run was live
        self.summary: Summary | None = None  # the last
        self.error: BaseException | None = None

        # The lock guards this group, which the program's threads share with ours.
        self._lock = threading.Lock()
        self._has_emptied = threading.Condition(self._lock)
        self._open: dict[str, Ticket] = {}  # whose end has not been told
        self._unsent: dict[str, TaskDetails] = {}
        self._withdrawn: list[str] = []
        self._pruned: dict[str, None] = {}
        self._spool = Spool(self.folder.calls(self.id), mode=0o600)  # an executor's calls, pickled
        self._added = 0
        self._is_closed = False  # nothing more may be added

        self._is_closing = False  # it is to close once nothing is open
        self._not_final: dict[int, Ticket] = {}  # by task: failures that may yet be put down to their node
        self._last_sent = time.monotonic()
        self._polls = Backoff(time.monotonic(), _POLL_EVERY, _SLOWEST_POLL)
        self._bell, self._done = bell.Bell(self.folder.id, bell.PROGRAM), threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()
        atexit.register(self._at_exit)

    def add(self, ticket: Ticket, call: bytes = b"") -> None:
        with self._lock:
            if self._is_closed:
                problems = self.summary.problems if self.summary else []
                raise OutlastError(*problems, "add: this pool has ended. Make a new one.")
            if ticket.id in self._open:
                raise OutlastError(f"There is already a task {ticket.id}. Give each its own name.")
            if self._added >= MAX_TASKS:
                raise OutlastError(f"add: this passes the limit of {MAX_TASKS:,} tasks in a run. Make another pool.")
            if call:
                ticket.details["call"] = [self._spool.size, len(call)]
                self._spool.add(call)
            if ticket.id in self._pruned:
                del self._pruned[ticket.id]
                self._withdrawn.append(ticket.id)
            is_first = not self._unsent
            self._open[ticket.id], self._unsent[ticket.id] = ticket, ticket.details
            self._added += 1
        if is_first:
            bell.ring(self.folder.id, bell.PROGRAM)

    def withdraw(self, ticket: Ticket, prunes: bool = False) -> None:
        """Its attempt is stopped, and its end is not told."""
        with self._lock:
            is_open = self._forget(ticket)
            if is_open and prunes:
                self._pruned[ticket.id] = None
            elif is_open:
                self._unsent.pop(ticket.id, None)
                self._withdrawn.append(ticket.id)
        bell.ring(self.folder.id, bell.PROGRAM)

    def forget(self, ticket: Ticket) -> None:
        with self._lock:
            self._forget(ticket)

    def tickets(self) -> list[Ticket]:
        with self._lock:
            return list(self._open.values())

    def wait(self) -> None:
        """For the tasks added so far, and any that their ends add."""
        self._check_thread()
        with self._lock:
            self._has_emptied.wait_for(lambda: not self._open)

    def close(self) -> Summary | None:
        """Wait for every task, then give the nodes back. The first call gets the last summary."""
        self._check_thread()
        self._is_closing = True
        bell.ring(self.folder.id, bell.PROGRAM)
        try:
            self._done.wait()
        except KeyboardInterrupt:
            self.cancel()
            raise
        finally:
            atexit.unregister(self._at_exit)
        if self.error:
            raise self.error
        summary, self.summary = self.summary, None
        if summary:
            self.has_stale_results = bool(summary.counts.stale)
            for line in self._reuse.lines():
                say(line)
            control.raise_if_refused(summary)
        return summary

    def cancel(self) -> None:
        self._is_closed = True
        control.stop(self.folder)

    def _check_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise OutlastError("A callback cannot wait for its own pool, which is waiting for the callback.")

    def _at_exit(self) -> None:
        if os.getpid() != self._pid:  # a fork of the program
            return
        try:
            is_interactive = hasattr(sys, "ps1")  # where that may have been long ago
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not is_interactive:
                self.cancel()
            self._finish()
        except OutlastError as error:
            say(str(error))

    def _forget(self, ticket: Ticket) -> bool:
        if self._open.get(ticket.id) is not ticket:
            return False
        del self._open[ticket.id]
        if not self._open:
            self._has_emptied.notify_all()
        return True

    def _follow(self) -> None:
        told = set[str]()
        try:
            for summary in self._session.follow(rest=self._serve):
                for note in (note for note in summary.notes if note not in told):
                    told.add(note)
                    say(note)
                if not summary.is_live:
                    self.summary, self._is_closed, self.records.is_live = summary, True, False
                    self._take_changes()
        except Exception as error:
            self.error = error
        finally:
            with self._lock:
                self._is_closed = True
            for ticket in self.tickets():
                self._end(ticket)
            self._bell.close()
            self._done.set()

    def _serve(self, seconds: float) -> None:
        """Send requests and take in news for this long, in place of the sleep between two polls of the summary."""
        until = time.monotonic() + (_POLL_WHILE_CLOSING if self._is_closed else seconds)
        poller, was_closed = select.poll(), self._is_closed
        poller.register(self._bell, select.POLLIN)
        while (left := until - time.monotonic()) > 0 and self._is_closed == was_closed:
            if len(self._open) > _MANY:  # large batches then matter more than a quick answer
                time.sleep(_POLL_EVERY)
            if poller.poll(max(0, min(left, self._polls.due - time.monotonic())) * 1000) or self._not_final:
                self._polls.reset(time.monotonic())
            elif time.monotonic() < self._polls.due:
                continue
            self._polls.polled(time.monotonic(), WHEN_WORK_WAITS)
            self._bell.silence()
            self._send()
            self._take_changes()
            if self._is_closing:
                self._send()

    def _send(self) -> None:
        for request in patiently(self._take_requests, self.site.outage):
            if isinstance(request, requests.AddRequest):
                with self.records.lock:
                    request.changed = patiently(functools.partial(self._reuse.changed, request.tasks), self.site.outage)
            patiently(lambda: inbox.send(self.folder, request), self.site.outage)  # noqa: B023 (it is called at once)
            self._last_sent = time.monotonic()

    def _take_requests(self) -> list[requests.Request]:
        due: list[requests.Request] = []
        with self._lock:
            self._spool.close()
            if self._withdrawn:  # first, since one may have been added again
                due.append(requests.WithdrawRequest(self.id, self._stage, self._withdrawn))
            if self._unsent:
                due.append(requests.AddRequest(self.id, self._stage, self._unsent))
            if self._pruned:  # last, so that one which has only just been added shows as pruned too
                due.append(requests.WithdrawRequest(self.id, self._stage, list(self._pruned), prunes=True))
            self._withdrawn, self._unsent, self._pruned = [], {}, {}
            if self._is_closing and not self._open and not self._is_closed:
                self._is_closed = True
                due.append(requests.CloseRequest(self.id))
        is_overdue = time.monotonic() - self._last_sent > _KEEP_ALIVE_SECONDS
        return due or ([requests.KeepOpenRequest(self.id)] if is_overdue else [])

    def _take_changes(self) -> None:
        with self.records.lock:
            news = patiently(self._history.news, self.site.outage)
            if news.added or news.changed != []:
                self._polls.reset(time.monotonic())
            state, find = self._history.state, self._open.get
            for ticket in self.tickets() if news.has_started_over else ():
                ticket.taken_in(None)
            for task in news.added:
                added = find(state.ids[task])
                if added and added.details.get("call") == state.details_of(task).get("call"):
                    added.taken_in(task)
        changed = self.tickets() if news.changed is None else [find(state.ids[task]) for task in news.changed]
        due = {each.number: each for each in (*self._not_final.values(), *changed) if each and each.number is not None}
        for task, ticket in sorted(due.items()):  # so each comes after those that it needs
            if (assignment := state.assigned.get(task)) and assignment.started:
                ticket.started()
            if self._is_settled(ticket, task):
                self._end(ticket)

    def _end(self, ticket: Ticket) -> None:
        if self._open.get(ticket.id) is ticket:
            if ticket.number is not None:
                with self.records.lock:
                    self._reuse.count(ticket.number)
            ticket.ended()
            self.forget(ticket)

    def _is_settled(self, ticket: Ticket, task: int) -> bool:
        """Whether its end may be told. A failure waits until it is final, and so does what it has caused to skip."""
        state = self._history.state
        status = state.status[task]
        self._not_final.pop(task, None)
        if status == SUCCEEDED:
            return task not in state.unpublished
        if status not in (FAILED, SKIPPED):
            return status == WAITING and state.membership[task] != ACTIVE
        causes = [task, *(state.details_of(task).get("after", ()) if status == SKIPPED else ())]
        if any(each in state.provisional_failures or each in self._not_final for each in causes):
            self._not_final[task] = ticket
        return task not in self._not_final
