"""Requests from commands and Python programs, to the coordinator of a live run."""

from __future__ import annotations

import itertools
import signal
from collections.abc import Callable

from ..base.backoff import WHEN_NOTHING_WAITS, WHEN_WORK_WAITS, Backoff
from ..base.clock import Clock
from ..base.errors import assert_never
from ..base.process import procs
from ..base.taskid import stage_in
from ..core import events
from ..core.engine import Engine
from ..core.events import Event
from ..core.graph.selection import select
from ..protocol import facts, requests
from ..protocol.causes import EndKind, FaultKind
from ..protocol.messages import InjectFault
from ..protocol.requests import Request
from ..rundir.folder import RunFolder
from ..store import inbox
from .background.edits import Edits
from .channels import AgentChannels
from .storage import Storage

HOLD_SECONDS = 90.0  # that a run stays open without a word from a program on another host
OWNER_SILENCE, OUR_OWN_PAUSE = 30.0, 5.0  # the same for `--stop-on-exit`
POLL_EVERY = 0.1  # or at every step, while a program is adding tasks
SLOWEST_POLL, SLOWEST_POLL_HERE = 2.0, 4.0  # so that a cancel from another host reaches the tasks within five seconds


class ControlRequests:
    """Turns each request into an event. Its file stays until the effect is in the journal, so a takeover loses none."""

    def __init__(
        self,
        folder: RunFolder,
        engine: Engine,
        handle: Callable[[Event], None],
        channels: AgentChannels,
        clock: Clock,
        edits: Edits,
    ) -> None:
        self._folder, self._engine, self._state = folder, engine, engine.state
        self._handle, self._channels, self._clock = handle, channels, clock
        self._edits = edits
        self._served: list[str] = []
        plan = self._state.plan
        slowest = SLOWEST_POLL_HERE if plan.site.is_local else SLOWEST_POLL
        self._polls = Backoff(clock.monotonic(), 0 if plan.held_open else POLL_EVERY, slowest)
        self._held_until = clock.monotonic() + HOLD_SECONDS
        self._heard_at = self._polled_at = clock.monotonic()

    @property
    def is_held_open(self) -> bool:
        """Whether a Python program may still add tasks."""
        if not self._state.is_open_ended:
            return False
        is_alive = procs.is_alive(self._state.plan.request["holder"])
        return self._clock.monotonic() < self._held_until if is_alive is None else is_alive

    @property
    def has_served(self) -> bool:
        return bool(self._served)

    def serve(self, is_ready: bool, was_rung: bool, storage: Storage) -> None:
        """Until the stages are listed, and so `is_ready`, only a cancel of the whole run is served."""
        now = self._clock.monotonic()
        if answered := self._edits.step():
            self._served.append(answered)
        if was_rung or now >= self._polls.due:
            self._look(is_ready, storage, now)
        self._mind_the_owner(now)

    def _look(self, is_ready: bool, storage: Storage, now: float) -> None:
        taken = {*self._served, *self._edits.paths}
        if pending := storage.retry(lambda: inbox.pending(self._folder, but=taken)):
            storage.make_sure()
        for path, request in pending:
            if not isinstance(request, requests.KeepOpenRequest):
                self._polls.reset(now)
            is_urgent = isinstance(request, requests.CancelRequest) and not request.only
            if (is_ready or is_urgent) and not self._state.ending:
                self._served.append(path)
                if request and self._is_for_us(request):
                    self._held_until, self._heard_at = now + HOLD_SECONDS, now
                    self._serve(request)
        self._polls.polled(now, WHEN_WORK_WAITS if self._state.plan.held_open else WHEN_NOTHING_WAITS)

    def _mind_the_owner(self, now: float) -> None:
        """`--stop-on-exit`."""
        plan = self._state.plan
        owner = plan.request.get("owner")
        if not owner or owner["session"] != plan.session or self._state.ending:
            return
        if now - self._polled_at > OUR_OWN_PAUSE:  # as on a folder that failed, when it could not be heard
            self._heard_at = now
        self._polled_at, is_alive = now, procs.is_alive(owner["process"])
        if is_alive is False or (is_alive is None and now - self._heard_at > OWNER_SILENCE):
            self._handle(events.End(EndKind.CANCELLED, "The command that started it with --stop-on-exit has ended."))

    def acknowledge(self) -> None:
        """Once their effects are in the journal."""
        while self._served:
            inbox.remove(self._served[-1])
            self._served.pop()

    def _is_for_us(self, request: Request) -> bool:
        session = self._state.plan.session
        if isinstance(request, requests.CancelRequest):
            is_about_this_run = request.lease >= self._state.first_lease or request.of == session
            return is_about_this_run and request.session in (None, session)
        if isinstance(request, requests.AvoidRequest | requests.ForgiveRequest | InjectFault):
            return True
        if isinstance(request, requests.EditRequest | requests.HoldRequest | requests.PrioritizeRequest):
            # The last coordinator may have died before it removed the file.
            return request.session == session and all(each.id != request.id for each in self._state.answers)
        return request.session == session

    def _serve(self, request: Request) -> None:  # noqa: C901, PLR0912 (a table, one case to a request)
        match request:
            case requests.CancelRequest(only):
                self._handle(events.CancelTasks(select(self._state, only)) if only else events.End(EndKind.CANCELLED))
            case requests.AddRequest():
                for stage, tasks in itertools.groupby(request.tasks.items(), lambda task: stage_in(task[0])):
                    self._handle(events.AddTasks(stage, dict(tasks), request.stage, request.changed))
            case requests.WithdrawRequest():
                known = self._engine.index.by_id(self._state.stages[request.stage])
                self._handle(events.CancelTasks([known[id_] for id_ in request.ids if id_ in known], request.prunes))
            case requests.KeepOpenRequest():
                pass
            case requests.CloseRequest():
                self._handle(events.Record(facts.AddingClosed()))
            case requests.ReviseRequest():
                for spec in request.stages:
                    self._handle(events.ReviseStage(spec))
            case requests.EditRequest():
                self._edits.take(self._served.pop(), request)
            case requests.HoldRequest() | requests.PrioritizeRequest() | requests.ForgiveRequest():
                self._handle(request)
            case requests.AvoidRequest():
                self._handle(events.AvoidNode(request.node, request.why))
            case InjectFault():
                self._inject(request)
            case _:
                assert_never(request)

    def _inject(self, order: InjectFault) -> None:
        if order.fault is FaultKind.KILL_COORDINATOR:
            inbox.remove(self._served.pop())  # or the next coordinator would die of it too
            signal.raise_signal(signal.SIGKILL)
        elif agent := self._state.agents.get(order.agent):
            self._channels.send(agent, order)
