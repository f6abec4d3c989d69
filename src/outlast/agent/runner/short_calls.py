"""The quick way for Python calls that return at once: hand each to a warm worker, and pass on its reply.

Such a call has no `Attempt`. It exists only from `ShortCalls.start` to the end of the next `run`, which hands back
whatever fails, lasts or does anything more. So no other part of the agent has to know of it.
"""

from __future__ import annotations

import functools
import os
import select
from collections import deque
from typing import NamedTuple

from ...protocol.body import Calls
from ...protocol.outcomes import Findings, Success
from ...protocol.worker import Report, WorkerReply
from ..attempts.attempt import Moment
from ..attempts.capture import TAIL_BYTES
from ..launch.templates import has_no_files_gpus_or_peers
from ..launch.work import StageSetup, Work
from ..schedulers.registry import STEP_COMMANDS
from ..workers.pool import WarmSlot
from ..workers.worker import Worker
from .diagnosis import WORDS_TO_JUDGE
from .outcome import rounded, time_of_day
from .parts import AgentParts
from .progress import ProgressReport

LONGEST_RUN = 0.02  # in which calls are started. Only between runs does the agent read its inbox and sync its files
LAST_REPLIES_WAIT = 0.002  # once no more may start. The rest of the agent waits meanwhile
_MOST_STAGES = 256


class ShortCall(NamedTuple):
    """All that is kept of one that runs."""

    work: Work
    warm: WarmSlot
    worker: Worker
    began: Moment
    variables: dict[str, str]
    heard: list[bytes | Report]  # from its worker, so far


class Leftovers(NamedTuple):
    """What `run` leaves to its caller."""

    calls: list[ShortCall]
    at: float


class ShortCalls:
    """Call `start` for each call that has claimed a slot, and then `run`."""

    def __init__(self, parts: AgentParts, progress: ProgressReport) -> None:
        self._parts, self._progress = parts, progress
        self.running: dict[int, ShortCall] = {}  # by their workers' pipes
        self._to_judge: list[ShortCall] = []  # they have done more than succeed
        self._are_replies_quick = False  # the latest was
        self.paused_until = 0.0  # a signal's handler may set it at any time

    def start(self, work: Work, warm: WarmSlot, now: float) -> bool:
        """False if it has to go the long way."""
        worker, parts = warm.worker, self._parts
        if not (worker and worker.is_warm_and_quiet and now >= self.paused_until and _is_plain(work)):
            return False
        environment = parts.environment
        try:
            variables = environment.make_files(work, work.name, None) | environment.own_variables(work)
            order = worker.launcher.call_order(work, worker.marker, variables)
        except OSError:  # the long way says why
            return False
        began = Moment(now, time_of_day(parts.clock))
        self.running[worker.pipe] = ShortCall(work, warm, worker, began, variables, [])
        self._progress.add_start(work.task, began.of_day)
        worker.give(order)
        return True

    def run(self, queue: deque[Work], now: float, next_tick: float) -> Leftovers:
        """Give each worker its next call as it replies, until the agent is needed for something else."""
        now = self._keep_workers_busy(queue, now, min(now + LONGEST_RUN, next_tick))
        # Handed back, each would interrupt the next run with its reply, and so have that hand back more. But a tick
        # must find them running, since that is when their memory is measured.
        if self._are_replies_quick and now < next_tick:
            now = self._await_last_replies(now)
        if self._progress.send(now, may_wait=bool(queue)) and not queue:
            self._parts.mailbox.expect_reply(now)
        left = Leftovers([*self._to_judge, *self.running.values()], now)
        self._to_judge, self.running = [], {}
        return left

    def _keep_workers_busy(self, queue: deque[Work], now: float, until: float) -> float:
        parts, count, is_undisturbed = self._parts, len(self.running), True
        while is_undisturbed and len(self.running) == count and now < until and not parts.backlog.error:
            ready = parts.poller.wait(until - now)
            now = parts.clock.monotonic()
            if self._must_hand_back(until, now):
                break
            is_undisturbed = all(pipe in self.running for pipe in ready)
            for call in self._take_successes(ready, now):
                if (
                    queue
                    and call.warm.key == call.worker.launcher.key(queue[0])
                    and self.start(queue[0], call.warm, now)
                ):
                    queue.popleft()
                else:
                    parts.warm_slots.put_back(call.warm, now)
            if self._progress.send(now, may_wait=bool(queue)) and not queue:
                parts.mailbox.expect_reply(now)
        return now

    def _await_last_replies(self, now: float) -> float:
        until = now + LAST_REPLIES_WAIT
        while self.running and now < until:
            pipes = select.poll()
            for pipe in self.running:
                pipes.register(pipe, select.POLLIN)
            ready = [pipe for pipe, _ in pipes.poll((until - now) * 1000)]
            now = self._parts.clock.monotonic()
            if self._must_hand_back(until, now):
                break
            for call in self._take_successes(ready, now):
                self._parts.warm_slots.put_back(call.warm, now)
        self._are_replies_quick = not self.running
        return now

    def _must_hand_back(self, until: float, now: float) -> bool:
        """Whether the node has stood still, or its job may be ending."""
        return now > until + LONGEST_RUN or now < self.paused_until

    def _take_successes(self, ready: list[int], now: float) -> list[ShortCall]:
        """Read those of the pipes that are ours. Returns the calls that are done with, whose slots are still held."""
        succeeded = []
        for call in [self.running[pipe] for pipe in ready if pipe in self.running]:
            heard = call.worker.read_once()
            call.heard.extend(heard or ())
            printed = [part for part in call.heard if isinstance(part, bytes)]
            output, reports = b"".join(printed), len(call.heard) - len(printed)
            if heard is not None and not reports and len(output) < TAIL_BYTES:
                continue
            del self.running[call.worker.pipe]
            reply = call.heard[-1] if reports == 1 else None
            if isinstance(reply, WorkerReply) and _is_a_plain_success(call, reply, output):
                self._report(call, reply, output, now)
                succeeded.append(call)
            else:
                self._to_judge.append(call)
        return succeeded

    def _report(self, call: ShortCall, reply: WorkerReply, output: bytes, now: float) -> None:
        work, spec, wall = call.work, call.work.stage.spec, now - call.began.steady
        self._are_replies_quick = wall < LAST_REPLIES_WAIT
        is_kept = isinstance(spec.body, Calls) and spec.body.is_kept
        manifests = self._progress.ids_of(call.worker.manifests(spec.folder, set(spec.env))) if is_kept else []
        findings = Findings(manifests=manifests) if manifests else None
        times = call.began.of_day, rounded(wall), rounded(reply.cpu)
        log = self._parts.logs.pack(output) if output else 0, len(output)
        self._progress.successes.append(Success(work.task, work.number, *times, None, *log, findings, reply.result))


def _is_a_plain_success(call: ShortCall, reply: WorkerReply, output: bytes) -> bool:
    limit = call.work.size.mem
    if reply.code or reply.has_output or reply.must_retire or (limit and reply.peak_mb > limit):
        return False
    if len(output) >= TAIL_BYTES or WORDS_TO_JUDGE.search(output):
        return False
    return not os.access(call.variables["OUTLAST_METRICS"], os.R_OK)


def _is_plain(work: Work) -> bool:
    return has_no_files_gpus_or_peers(work) and _has_plain_calls(work.stage)


@functools.lru_cache(_MOST_STAGES)
def _has_plain_calls(stage: StageSetup) -> bool:
    spec = stage.spec
    has_more = spec.outputs or spec.inputs or spec.service or spec.checkpoint or stage.patterns.all
    return isinstance(spec.body, Calls) and not (has_more or any(command in stage.script for command in STEP_COMMANDS))
