"""Health checks: before a node gets work, after a suspicious failure, and now and then."""

from __future__ import annotations

import shutil
from collections.abc import Callable

from ..base.text import last_lines
from ..protocol.causes import HealthCheck
from ..protocol.messages import Setup
from . import gpus
from .helpers import Call, Helpers, Routine

CHECK_EVERY = 300.0
RECHECK_AFTER = 10.0  # the least time between checks that plain failures bring on
SAMPLE_EVERY = 5.0
DCGM_EVERY, DCGM_IN_A_DRILL = 30.0, 1.0


class Health:
    """Runs one check at a time, and tells what it finds through the callbacks."""

    def __init__(
        self,
        setup: Setup,
        own_gpus: list[str],
        helpers: Helpers,
        fault: Callable[[HealthCheck, str, list[str]], None],
        sampled: Callable[[dict[str, gpus.GpuReading]], None],
        warn: Callable[[HealthCheck, str], None],
    ) -> None:
        self._command = setup.health
        self._folder = setup.health_folder
        self._deadline = setup.health_deadline
        self._dcgm_every = DCGM_IN_A_DRILL if setup.drill else DCGM_EVERY
        self._gpus = own_gpus
        self._helpers = helpers
        self._fault, self._sampled, self._warn = fault, sampled, warn
        self._has_smi = bool(own_gpus and shutil.which("nvidia-smi"))
        self._has_dcgm = bool(own_gpus and shutil.which("dcgmi"))
        self._fields = gpus.BASIC_FIELDS + gpus.HEALTH_FIELDS
        self._is_watching = self._is_busy = False
        self._checked_at = self._sampled_at = self._dcgm_at = -CHECK_EVERY
        self._last_warning = ""
        self._has_checks = bool(self._command or self._has_smi or self._has_dcgm)
        self.is_awaited = self._has_checks  # no task starts until the check has passed

    def suspect(self, now: float, strongly: bool) -> None:
        if self._has_checks and (strongly or now - self._checked_at > RECHECK_AFTER):
            self.is_awaited = True

    def tick(self, now: float, gpus_in_use: bool) -> None:
        if self._is_busy or not self._has_checks:
            return
        if self.is_awaited or now - self._checked_at > CHECK_EVERY:
            self._checked_at = self._dcgm_at = now
            self._start([self._site(), self._nvidia_smi(), self._dcgm()], is_full=True)
        elif gpus_in_use and now - self._sampled_at > SAMPLE_EVERY:
            self._sampled_at = now
            self._start([self._nvidia_smi()])
        elif gpus_in_use and now - self._dcgm_at > self._dcgm_every:
            self._dcgm_at = now
            self._start([self._dcgm()])

    def _start(self, steps: list[Routine], is_full: bool = False) -> None:
        def routine() -> Routine:
            for step in steps:
                yield from step
            self._is_busy = False
            self.is_awaited = self.is_awaited and not is_full

        self._is_busy = True
        self._helpers.start(routine())

    def _site(self) -> Routine:
        if not self._command:
            return
        script = 'cd "$1" 2>/dev/null || cd; shift\n' + self._command
        answer = yield Call(["bash", "--norc", "-eo", "pipefail", "-c", script, "health", self._folder], self._deadline)
        if answer.code != 0:
            outcome = f"exited {answer.code}" if answer.code else f"did not end within {self._deadline:g}s"
            said = "".join(f": {line}" for line in last_lines(answer.output.encode(), 1))
            self._fault(HealthCheck.SITE, f"the site's `health` command {outcome}{said}", [])

    def _nvidia_smi(self) -> Routine:
        if not self._has_smi:
            return
        answer = yield Call(gpus.query(self._fields), self._deadline)
        if answer.code == gpus.UNKNOWN_FIELD:
            self._fields = list(gpus.BASIC_FIELDS)
            for field in gpus.HEALTH_FIELDS:
                if (yield Call(gpus.query([field]), self._deadline)).code == 0:
                    self._fields.append(field)
            answer = yield Call(gpus.query(self._fields), self._deadline)
            self._has_smi = answer.code != gpus.UNKNOWN_FIELD
        if answer.code is None:
            self._fault(HealthCheck.NVIDIA_SMI, f"nvidia-smi did not answer within {self._deadline:g}s", self._gpus)
        elif answer.code in gpus.FAULTY_EXITS:
            self._fault(
                HealthCheck.NVIDIA_SMI, f"nvidia-smi exited {answer.code}: {gpus.FAULTY_EXITS[answer.code]}", self._gpus
            )
        readings = {name: reading for reading in gpus.parse_readings(answer.output) for name in reading.names}
        own = {gpu: readings[gpu] for gpu in self._gpus if gpu in readings}
        self._sampled(own)
        for gpu, reading in own.items():
            if reading.fault:
                self._fault(HealthCheck.NVIDIA_SMI, f"nvidia-smi reports {reading.fault}", [gpu])

    def _dcgm(self) -> Routine:
        if self._has_dcgm and not self._is_watching:
            self._is_watching = (yield Call(["dcgmi", "health", "-s", "a"], self._deadline)).code == 0
        if not self._is_watching:  # no host engine, or no permission: that is no fault of the GPUs
            return
        report = gpus.parse_dcgm_health((yield Call(["dcgmi", "health", "-c"], self._deadline)).output)
        if report and report.is_fault:
            self._fault(HealthCheck.DCGM, report.text, self._gpus)
        elif report and report.text != self._last_warning:
            self._last_warning = report.text
            self._warn(HealthCheck.DCGM, report.text)
