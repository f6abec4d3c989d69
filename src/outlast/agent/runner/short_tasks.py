"""The quick way for plain tasks that succeed within milliseconds: start, reap, log and report, and nothing else.

Such a task has no `Attempt`. It exists only during one call of `ShortTasks.run`, which hands back whatever fails,
lasts or does anything more. So no other part of the agent has to know of it.
"""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ...base.process.ownership import Child, Exit
from ...protocol.outcomes import Findings, Success
from ...protocol.resources import Resources
from ..attempts.attempt import Moment, Slot
from ..attempts.processes import PIPE_BYTES, spawn_with_pipe
from ..attempts.script_cache import MOST_ENTRIES, without_numbers
from ..attempts.sources import Sources
from ..attempts.usage import peak_mb
from ..launch.templates import Template, has_no_files_gpus_or_peers
from ..launch.work import StageSetup, Work
from .diagnosis import WORDS_TO_JUDGE
from .outcome import rounded, time_of_day
from .parts import AgentParts
from .progress import ProgressReport

LONGEST_TASK = 0.02  # after this, its pipe has to be watched
LONGEST_RUN = 0.1  # of one call, during which the agent does nothing else
FRESH_FOR = 5.0  # then a task goes the long way again, in case its folder has been replaced


class Precedent(NamedTuple):
    """What an earlier attempt has shown of the tasks that are like it."""

    template: Template
    sources: Sources
    findings: Findings | None  # of a success
    expires_at: float


class ShortTask(NamedTuple):
    """All that is kept of one that runs."""

    work: Work
    slot: Slot
    began: Moment
    precedent: Precedent
    metrics: str
    pipe: int
    output: bytes = b""  # that has been read


@dataclass
class Leftovers:
    """What `run` leaves to its caller."""

    tasks: dict[Child, ShortTask]
    exits: list[Exit]  # of those tasks, and of any other child
    at: float  # when those were reaped


class ShortTasks:
    """Runs the tasks at the head of the queue for which there is a template."""

    def __init__(self, parts: AgentParts, progress: ProgressReport) -> None:
        self._parts, self._progress = parts, progress
        self._precedents: dict[tuple[StageSetup, Resources, str], Precedent] = {}
        self._succeeded_at = 0.0
        self.paused_until = 0.0  # a signal's handler may set it at any time

    def learn(self, work: Work, template: Template, sources: Sources, now: float) -> None:
        if len(self._precedents) >= MOST_ENTRIES:
            self._precedents.clear()
        manifests = self._progress.ids_of(sources.of_script)
        findings = Findings(manifests=manifests) if manifests else None
        self._precedents[work.stage, work.size, without_numbers(work)] = Precedent(
            template, sources, findings, now + FRESH_FOR
        )

    def can_run(self, work: Work, now: float) -> bool:
        return now >= self.paused_until and self._precedent_for(work, now) is not None

    def run(self, queue: deque[Work], own_peak_kb: int, now: float) -> Leftovers:
        """Start and reap them until the agent is needed for something else."""
        parts, left, until = self._parts, Leftovers({}, [], now), now + LONGEST_RUN
        may_start = self._start_what_fits(queue, left.tasks, now)
        # Once no more may start, those that run are still waited for, if such tasks have lately been short. Handed
        # back, each would interrupt the next call when it ends, and so have that hand back more.
        while left.tasks and (may_start or now < self._succeeded_at + LONGEST_RUN):
            oldest = next(iter(left.tasks.values()))
            is_undisturbed = parts.poller.wait_for_a_child(oldest.began.steady + LONGEST_TASK - now)
            now = parts.clock.monotonic()
            if not is_undisturbed or now < self.paused_until or now > until + LONGEST_RUN:
                break
            left.at = now
            left.exits += [each for each in parts.children.reap() if not self._accept(each, left, own_peak_kb, now)]
            if may_start and now < until and not (left.exits or parts.backlog.error):
                may_start = self._start_what_fits(queue, left.tasks, now)
            elif any(each.child in left.tasks for each in left.exits):
                break
            else:
                may_start = False
        self._progress.send(now)
        return left

    def _precedent_for(self, work: Work, now: float) -> Precedent | None:
        if not (self._precedents and has_no_files_gpus_or_peers(work)):
            return None
        precedent = self._precedents.get((work.stage, work.size, without_numbers(work)))
        if precedent is None or now > precedent.expires_at:
            return None
        if precedent.template.site_setup != self._parts.environment.site_setup:
            return None
        for path in precedent.template.files:
            if not os.access(path, os.R_OK):
                return None
        return precedent

    def _start_what_fits(self, queue: deque[Work], running: dict[Child, ShortTask], now: float) -> bool:
        """False if the next task has to go the long way."""
        may_go_on, count = True, len(queue)
        while may_go_on and queue and self._parts.allocator.fits(queue[0].size):
            may_go_on = self._start(queue[0], running, now)
            if may_go_on:
                queue.popleft()
        # Not before they start, so that no core waits for it. A task that kills us first is counted at its next try,
        # since an agent's first tasks go the long way.
        self._progress.send(now, may_wait=bool(queue))
        if count and not queue:
            self._parts.mailbox.expect_reply(now)
        return may_go_on

    def _start(self, work: Work, running: dict[Child, ShortTask], now: float) -> bool:
        if (precedent := self._precedent_for(work, now)) is None:
            return False
        parts, name = self._parts, work.name
        leaders: list[Child] = []
        slot, began = parts.allocator.take(work.size, now), Moment(now, time_of_day(parts.clock))
        try:
            pipe = spawn_with_pipe(parts.children, [precedent.template.start(work, name, slot.port)], leaders)
        except (OSError, ValueError):  # the long way says why
            parts.allocator.put_back(work.size, slot)
            self._precedents.clear()
            return False
        running[leaders[0]] = ShortTask(work, slot, began, precedent, precedent.template.metrics(name), pipe)
        self._progress.add_start(work.task, began.of_day)
        return True

    def _accept(self, ended: Exit, left: Leftovers, own_peak_kb: int, now: float) -> bool:
        """Whether it was a short task's plain success, which is then done with."""
        child, code, usage = ended
        task = left.tasks.get(child)
        if task is None or code or child.has_group or os.access(task.metrics, os.R_OK):
            return False
        output, is_closed = b"", False
        try:
            output = os.read(task.pipe, PIPE_BYTES)
            is_closed = not output or not (more := os.read(task.pipe, PIPE_BYTES))
            output += b"" if is_closed else more
        except BlockingIOError:  # something that it left has the pipe open
            pass
        if not is_closed or WORDS_TO_JUDGE.search(output):
            left.tasks[child] = task._replace(output=output)
            return False
        del left.tasks[child]
        self._succeeded_at = now
        os.close(task.pipe)
        work, parts = task.work, self._parts
        parts.allocator.put_back(work.size, task.slot)
        times = task.began.of_day, rounded(now - task.began.steady), rounded(usage.ru_utime + usage.ru_stime)
        log = parts.logs.pack(output) if output else 0, len(output)
        peak = round(peak_mb(usage, own_peak_kb)) or None
        self._progress.successes.append(Success(work.task, work.number, *times, peak, *log, task.precedent.findings))
        return True
