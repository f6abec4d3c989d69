"""The slots in which a worker, a service or both stay alive between attempts."""

from __future__ import annotations

import itertools
import os
from collections.abc import Hashable
from dataclasses import dataclass, field

from ...base.process.ownership import Child, Exit
from ...base.process.procs import Process
from ...protocol.causes import Cause, Hint
from ...protocol.outcomes import Diagnosis
from ...protocol.resources import Resources
from ..attempts.allocator import Allocator
from ..attempts.attempt import Attempt, Slot
from ..attempts.capture import Logs
from ..attempts.processes import ABANDON_AFTER, KILL_AFTER
from ..attempts.service import Phase, Service
from ..launch.containers import Containers
from ..launch.work import Work
from ..node import memory
from ..poller import Poller
from .attempt import WorkerAttempt
from .launcher import WorkerLauncher
from .worker import Worker

MOST_ATTEMPTS_AT_ONCE = 32  # in one slot: shards that each wait only for their last rows
_SPOILING = (Cause.NODE_FAULT, Cause.OOM)  # after which nothing in a slot is used again
_SPOILING_A_SERVICE = (Cause.HANG, Cause.TRANSIENT)  # which may pass its probes, and yet serve no task


@dataclass(eq=False)
class WarmSlot:
    """One task's share of the node, for the attempts that have its `key`."""

    key: Hashable
    size: Resources
    slot: Slot
    worker: Worker | None = None
    service: Service | None = None
    attempts: list[Attempt] = field(default_factory=list)  # that have not been reported, the oldest first
    last: Attempt | None = None  # that was
    has_asked_for_more: bool = False
    is_spoiled: bool = False  # it gets no more attempts
    idle_since: float = 0
    kill_at: float = 0

    @property
    def processes(self) -> list[Process]:
        return [*(self.worker.tree if self.worker else ()), *(self.service.processes.tree if self.service else ())]

    @property
    def is_usable(self) -> bool:
        return not (self.is_spoiled or (self.service and self.service.phase is Phase.ENDING))

    @property
    def has_room_for_more(self) -> bool:
        """Whether its worker can start on another attempt before those that it is on have ended."""
        latest = self.attempts[-1] if self.attempts else None
        if not (self.worker and isinstance(latest, WorkerAttempt) and latest.is_running_out):
            return False
        is_stopping = any(each.stopped_for for each in self.attempts)
        return self.is_usable and len(self.attempts) < MOST_ATTEMPTS_AT_ONCE and not is_stopping


class WarmSlots:
    """An idle slot gives up its CPUs, and keeps its memory and GPUs until other work needs them.

    So the coordinator need not know of these at all.
    """

    def __init__(
        self,
        allocator: Allocator,
        launcher: WorkerLauncher,
        poller: Poller,
        logs: Logs,
        containers: Containers,
        most_idle: int,
        longest_idle: float,
    ) -> None:
        self._allocator, self.launcher, self._poller = allocator, launcher, poller
        self._logs, self._containers = logs, containers
        self._most_idle, self._longest_idle = most_idle, longest_idle
        self._numbers = itertools.count(1)
        self._busy: dict[int, WarmSlot] = {}  # by the port of their slot, which no other has
        self._idle: list[WarmSlot] = []  # the longest idle first
        self._retiring: list[WarmSlot] = []
        self.living: dict[Child, WarmSlot] = {}  # by their workers and their services

    @property
    def is_stopping(self) -> bool:
        return bool(self._retiring)

    @property
    def services(self) -> list[Service]:
        return [warm.service for warm in self._all() if warm.service]

    def claim(self, work: Work, now: float) -> WarmSlot | None:
        """An idle one; or a new one, if there is room; or one that is running out of rows. Call `add` next."""
        key = self.launcher.key(work)
        warm = self._idle_one(key, work.size)
        if warm is None and self._allocator.fits(work.size):
            warm = WarmSlot(key, work.size, self._allocator.take(work.size, now))
        warm = warm or next((each for each in self._busy.values() if each.key == key and each.has_room_for_more), None)
        if warm is None:
            return None
        self._busy[warm.slot.port], warm.has_asked_for_more = warm, False
        if work.stage.has_workers and warm.worker is None:
            warm.worker = Worker(f"worker{next(self._numbers)}", self.launcher)
        if (keys := work.stage.spec.service) and warm.service is None:
            port = self._allocator.ports.take(now)
            warm.service = Service(f"service{next(self._numbers)}", keys, port, self._logs, self._poller, now)
        return warm

    def add(self, warm: WarmSlot, attempt: Attempt) -> None:
        attempt.service = warm.service
        warm.attempts.append(attempt)

    def holds(self, attempt: Attempt) -> bool:
        return attempt.slot.port in self._busy

    def watch(self, attempt: Attempt) -> None:
        """Once it has tried to start its worker or its service."""
        warm = self._busy[attempt.slot.port]
        if warm.service:
            self.living.update(dict.fromkeys(warm.service.processes.living, warm))
        if (worker := warm.worker) and worker.child is None:
            self._close(worker)
        elif worker and worker.child and worker.child not in self.living:
            self.living[worker.child] = warm
            self._poller.watch(worker.pipe, lambda now: self._read(worker, now))

    def take_wishes_for_more(self) -> list[int]:
        """The tasks that another could start beside, each only once."""
        wishing = [warm for warm in self._busy.values() if not warm.has_asked_for_more and warm.has_room_for_more]
        for warm in wishing:
            warm.has_asked_for_more = True
        return [warm.attempts[-1].work.task for warm in wishing]

    def note_overlap(self, attempt: Attempt, now: float) -> None:
        """Before it is reported. A slot's time counts for the oldest attempt in it, so that none counts twice."""
        oldest, *others = self._busy[attempt.slot.port].attempts
        ended_at = attempt.ended_at or now
        if attempt is not oldest:
            attempt.overlap = ended_at - attempt.began
        elif others:
            others[0].overlap = max(0, ended_at - others[0].began)

    def release(self, attempt: Attempt, verdict: Diagnosis | None, now: float) -> bool:
        """For an attempt that is being reported. Whether its slot had to be written off."""
        warm = self._busy[attempt.slot.port]
        warm.attempts.remove(attempt)
        warm.last = attempt
        warm.has_asked_for_more = False  # a wish that named this attempt has lapsed
        warm.is_spoiled |= attempt.processes.is_abandoned or _spoils(warm, attempt, verdict)
        if warm.attempts:
            return False
        self.put_back(warm, now)
        if attempt.processes.is_abandoned and warm in self._retiring:
            self._write_off(warm)
            return True
        return False

    def put_back(self, warm: WarmSlot, now: float) -> None:
        """One that was claimed, and has no attempt."""
        del self._busy[warm.slot.port]
        self._allocator.add_cpus(warm.size.cpus)
        self._idle.append(warm)
        warm.idle_since = now
        if not (warm.is_usable and self._is_alive(warm)):
            self._retire(warm, now)
        elif len(self._idle) > self._most_idle:
            self._retire(self._idle[0], now)

    def make_room(self, work: Work, now: float) -> None:
        """For one that does not fit. Its turn comes when the slot is empty, and a GPU's memory is free again."""
        if self._idle and not self._retiring and self._allocator.has_cpus(work.size.cpus):
            lacks_gpus = not self._allocator.has_gpus(work.size)
            if warm := next((each for each in self._idle if each.slot.gpus or not lacks_gpus), None):
                self._retire(warm, now)

    def retire_all(self, now: float) -> None:
        for warm in list(self._idle):
            self._retire(warm, now)

    def exited(self, ended: Exit, now: float) -> list[WorkerAttempt]:
        """For a worker, returns the attempts that it was on."""
        warm, attempts = self.living.pop(ended.child), []
        if warm.service and ended.child in warm.service.processes.living:
            warm.service.exited(ended, now)
        elif worker := warm.worker:
            attempts, warm.worker = self._worker_exited(worker, now), None
        if warm in self._idle and not (warm.is_usable and self._is_alive(warm)):
            self._retire(warm, now)
        elif warm in self._retiring:
            self._let_go_if_empty(warm)
        return attempts

    def tick(self, now: float) -> bool:
        """Whether a slot whose processes cannot be killed has just been written off."""
        for worker in (warm.worker for warm in self._all() if warm.worker):
            worker.send()
            worker.stop_all_if_one_is(now)
        for warm in [each for each in self._idle if now - each.idle_since > self._longest_idle or not each.is_usable]:
            self._retire(warm, now)
        for warm in self._retiring.copy():
            if self._let_go_if_empty(warm):
                continue
            if now > warm.kill_at and warm.worker:
                warm.worker.kill()
            if now > warm.kill_at + ABANDON_AFTER:
                self._write_off(warm)
                return True
        return False

    def leaders(self) -> dict[str, list[Child]]:
        workers = {warm.worker.name: [warm.worker.child] for warm in self._all() if warm.worker and warm.worker.child}
        return workers | {service.name: service.processes.leaders for service in self.services}

    def take_trees(self, trees: dict[str, list[Process]]) -> None:
        for warm in self._all():
            if warm.worker:
                warm.worker.tree = trees.get(warm.worker.name, [])
            if warm.service:
                warm.service.processes.tree = trees.get(warm.service.name, [])

    def review_memory(self, spare_mb: float, now: float) -> None:
        """Idle slots go before any attempt does, when the node fills."""
        for warm in reversed(self._idle.copy()):
            spare_mb -= memory.measure(warm.processes).held
            if spare_mb < 0:
                self._retire(warm, now)
                if warm.worker:
                    warm.worker.kill()

    def _all(self) -> list[WarmSlot]:
        return [*self._busy.values(), *self._idle, *self._retiring]

    def _idle_one(self, key: Hashable, size: Resources) -> WarmSlot | None:
        for warm in reversed(self._idle) if self._allocator.has_cpus(size.cpus) else ():
            if warm.key == key and warm.is_usable and self._allocator.sick.isdisjoint(warm.slot.gpus):
                self._idle.remove(warm)
                self._allocator.add_cpus(-size.cpus)
                return warm
        return None

    def _is_alive(self, warm: WarmSlot) -> bool:
        if warm.worker and warm.worker.child in self.living:
            return True
        service = warm.service
        return service is not None and (service.is_running or self._containers.may_have_one(service.processes.leaders))

    def _worker_exited(self, worker: Worker, now: float) -> list[WorkerAttempt]:
        worker.dismiss()
        is_open = worker.pipe >= 0 and worker.read(now)
        worker.stop_all_if_one_is(now)
        attempts = list(worker.attempts.values())
        if attempts and is_open:  # what it has left running may still print
            attempts[0].processes.pipe = os.dup(worker.pipe)
        self._close(worker)
        if not attempts:
            worker.kill()
        return attempts

    def _read(self, worker: Worker, now: float) -> None:
        if not worker.read(now):
            self._close(worker)
            return
        for attempt in worker.attempts.values():
            if (search := attempt.capture.search) and search.is_far_behind():
                self._poller.pause(worker.pipe, search.is_far_behind)

    def _retire(self, warm: WarmSlot, now: float) -> None:
        self._idle.remove(warm)
        self._retiring.append(warm)
        warm.kill_at = now + KILL_AFTER
        if warm.worker:
            warm.worker.dismiss()
        if warm.service:
            warm.service.stop(now)
        if not (warm.last and warm.last.processes.is_abandoned):
            self._let_go_if_empty(warm)

    def _let_go_if_empty(self, warm: WarmSlot) -> bool:
        if self._is_alive(warm):
            return False
        self._forget(warm)
        self._allocator.put_back(warm.size, warm.slot)
        return True

    def _write_off(self, warm: WarmSlot) -> None:
        assert warm.last is not None
        self._forget(warm)
        warm.last.processes.tree = list(dict.fromkeys(warm.last.processes.tree + warm.processes))
        self._allocator.abandoned.append(warm.last)

    def _forget(self, warm: WarmSlot) -> None:
        """It holds its CPUs again, so that its whole size can be put back or written off."""
        self._retiring.remove(warm)
        self._allocator.add_cpus(-warm.size.cpus)
        if warm.service:
            warm.service.close()
            self._allocator.ports.give_back(warm.service.port)

    def _close(self, worker: Worker) -> None:
        worker.dismiss()
        if worker.pipe >= 0:
            self._poller.close(worker.pipe)
            worker.pipe = -1


def _spoils(warm: WarmSlot, attempt: Attempt, verdict: Diagnosis | None) -> bool:
    if verdict and (verdict.cause in _SPOILING or verdict.hint is Hint.EITHER):
        return True
    if verdict and warm.service and verdict.cause in _SPOILING_A_SERVICE:
        return True
    if not (isinstance(attempt, WorkerAttempt) and attempt.worker is warm.worker and attempt.worker.child):
        return False
    worker, reply = attempt.worker, attempt.reply
    return worker.pipe < 0 or bool(reply and (reply.must_retire or worker.has_leaked(reply, warm.size.mem)))
