"""What an agent does about its own node's faults. Whether the node is to blame for them is the coordinator's call."""

from __future__ import annotations

from ...protocol import messages
from ...protocol.causes import Cause, HealthCheck
from ...protocol.outcomes import Diagnosis
from ..runner.parts import AgentParts
from ..runner.supervisor import Supervisor
from .gpu_checks import Symptom

DISK_SECONDS = 3.0  # for which writes must fail before that is worth telling


class HealthMonitor:
    """An unhealthy agent starts nothing, and lets its attempts run on. Only one whose GPU is sick is ended."""

    def __init__(self, parts: AgentParts, tasks: Supervisor) -> None:
        self._node, self._clock, self._tasks = parts.environment.node, parts.clock, tasks
        self._mailbox, self._backlog, self._allocator = parts.mailbox, parts.backlog, parts.allocator
        self._unhealthy: messages.Unhealthy | None = None
        self._unheard: dict[str, messages.GpuFault] = {}  # by id, until the coordinator names the GPU itself
        self._warnings: set[str] = set()
        self.unhealthy_since: float | None = None

    def good_gpus(self) -> list[str]:
        return [gpu for gpu in self._allocator.numbers if gpu not in self._allocator.sick]

    def take(self, symptoms: list[Symptom], is_full: bool, must_answer: bool = False) -> None:
        """Act on what some checks have found. Only all of them, with `is_full`, can show that the node is fit again."""
        faults = []
        for symptom in [*symptoms, *self._disk_symptoms()]:
            if symptom.is_warning:
                self.warn(symptom.why, symptom.check)
            elif symptom.gpu is not None:
                self.quarantine_gpu(symptom.gpu, symptom)
            else:
                faults.append(symptom)
        if self._unhealthy and not self._unhealthy.rechecks:
            return
        if faults:
            self._become_unhealthy(messages.Unhealthy(self._node, faults[0].why, faults[0].check, rechecks=True))
        elif is_full and (self._unhealthy or must_answer):
            self._unhealthy = self.unhealthy_since = None
            self._mailbox.send(messages.Healthy())

    def watch_disk(self) -> None:
        if self._unhealthy is None and self._disk_symptoms():
            self.take([], is_full=False)

    def fail_a_drill(self, why: str) -> None:
        self._become_unhealthy(messages.Unhealthy(self._node, why, HealthCheck.DRILL))
        self._stop_attempts(why, None)

    def warn(self, text: str, check: HealthCheck | None = None) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            self._mailbox.send(messages.HealthWarning(f"{self._node}: {text}", check))

    def quarantine_gpu(self, gpu: str, symptom: Symptom) -> None:
        number = self._allocator.numbers[gpu]
        if gpu not in self._allocator.sick:
            self._allocator.sick.add(gpu)
            self._unheard[gpu] = messages.GpuFault(number, symptom.why, symptom.check)
            self._mailbox.send(self._unheard[gpu])
            self._tasks.give_back()
        if symptom.is_fatal:
            self._stop_attempts(f"GPU {number} is sick: {symptom.why}", gpu)

    def avoid_gpus(self, numbers: list[str]) -> None:
        named = {gpu for gpu, number in self._allocator.numbers.items() if number in numbers}
        self._unheard = {gpu: fault for gpu, fault in self._unheard.items() if gpu not in named}
        self._allocator.sick = named | self._unheard.keys()

    def repeat(self) -> None:
        """For a new coordinator."""
        if self._unhealthy:
            self._mailbox.send(self._unhealthy)
        for fault in self._unheard.values():
            self._mailbox.send(fault)

    def _disk_symptoms(self) -> list[Symptom]:
        error = self._backlog.error
        if error is None or self._backlog.failing_for(self._clock.monotonic()) < DISK_SECONDS:
            return []
        return [Symptom(HealthCheck.DISK, f"it cannot write to {self._backlog.folder.path} ({error.strerror})")]

    def _become_unhealthy(self, message: messages.Unhealthy) -> None:
        self._unhealthy, self.unhealthy_since = message, self.unhealthy_since or self._clock.monotonic()
        self._mailbox.send(message)
        self._tasks.give_back()

    def _stop_attempts(self, why: str, gpu: str | None) -> None:
        now = self._clock.monotonic()
        self._tasks.monitor.scan(now)
        for attempt in self._tasks.attempts.values():
            if gpu is None or gpu in attempt.gpus:
                attempt.stop(Diagnosis(Cause.NODE_FAULT, why), now)
