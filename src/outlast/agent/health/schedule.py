"""When health checks run: before a node gets work, after a suspicious failure, on request, and now and then."""

from __future__ import annotations

from ...base.text import last_lines
from ...protocol.causes import HealthCheck
from ...protocol.programs import RUN_SCRIPT, SCRIPT
from ..helpers import Call, Routine
from ..launch.script_files import BASH_FLAGS
from ..runner.parts import AgentParts
from .gpu_checks import Check, GpuChecks, Symptom
from .gpu_sampling import GpuSampler
from .monitor import HealthMonitor

CHECK_EVERY = 300.0
RECHECK_AFTER = 10.0  # the least time between checks that plain failures bring on
# An unhealthy node is checked again after a share of the time for which it has been so, within these bounds.
QUICKEST_WHILE_UNHEALTHY, SLOWEST_WHILE_UNHEALTHY, SHARE_OF_UNHEALTHY = 1.0, 30.0, 0.2
SAMPLE_EVERY = 5.0
DCGM_EVERY, DCGM_IN_A_DRILL = 30.0, 1.0


class HealthSchedule:
    """Runs one check at a time, and passes what it finds to `HealthMonitor`."""

    def __init__(self, parts: AgentParts, monitor: HealthMonitor, sampler: GpuSampler) -> None:
        setup, self._clock, self._sampler = parts.job.setup, parts.clock, sampler
        gpu_checks = GpuChecks(parts.allocator.numbers if setup.gpu_checks else {}, setup.health_deadline, self._clock)
        self._command = setup.health
        self._folder = setup.health_folder
        self._timeout = setup.health_deadline
        self._dcgm_every = DCGM_IN_A_DRILL if setup.drill else DCGM_EVERY
        self._gpu_checks, self._helpers, self._monitor = gpu_checks, parts.helpers, monitor
        self._is_busy = self._is_asked = False
        self._checked_at = self._sampled_at = self._dcgm_at = -CHECK_EVERY
        self._has_checks = bool(self._command or gpu_checks.has_tools)
        self.is_awaited = self._has_checks  # no task starts until the checks have run

    def suspect(self, now: float, strongly: bool) -> None:
        if self._has_checks and (strongly or now - self._checked_at > RECHECK_AFTER):
            self.is_awaited = True

    def ask(self) -> None:
        """For the coordinator, which gets an answer even if all is well."""
        self._is_asked = True

    def tick(self, now: float, gpus_in_use: bool) -> None:
        if self._is_busy:
            return
        checks, own = self._gpu_checks, self._monitor.good_gpus()
        if self._is_due(now):
            self._dcgm_at = now
            self._start([self._site(), checks.nvidia_smi(own), checks.dcgm(own)], is_full=True)
        elif gpus_in_use and now - self._sampled_at > SAMPLE_EVERY:
            self._sampled_at = now
            self._start([self._sample(own)])
        elif gpus_in_use and now - self._dcgm_at > self._dcgm_every:
            self._dcgm_at = now
            self._start([checks.dcgm(own)])

    def _is_due(self, now: float) -> bool:
        since = self._monitor.unhealthy_since
        if since is not None or self._gpu_checks.doubted_since:
            pause = min(
                max(QUICKEST_WHILE_UNHEALTHY, (now - (since or now)) * SHARE_OF_UNHEALTHY), SLOWEST_WHILE_UNHEALTHY
            )
            return now - self._checked_at > pause
        return self.is_awaited or self._is_asked or (self._has_checks and now - self._checked_at > CHECK_EVERY)

    def _start(self, checks: list[Check], is_full: bool = False) -> None:
        was_asked = self._is_asked
        self._is_asked = was_asked and not is_full

        def routine() -> Routine:
            symptoms = []
            for check in checks:
                symptoms += yield from check
            self._is_busy = False
            self._monitor.take(symptoms, is_full, must_answer=was_asked)
            if is_full:
                self._checked_at = self._clock.monotonic()
            self.is_awaited = bool(self._gpu_checks.doubted_since) or (self.is_awaited and not is_full)

        self._is_busy = True
        self._helpers.start(routine())

    def _sample(self, own: list[str]) -> Check:
        symptoms = yield from self._gpu_checks.nvidia_smi(own)
        if not (symptoms or self._gpu_checks.doubted_since):  # a sick GPU could hang the questions about processes
            yield from self._sampler.sample(self._gpu_checks.readings)
        return symptoms

    def _site(self) -> Check:
        if not self._command:
            return []
        script = 'cd "$1" 2>/dev/null || cd; shift\n' + self._command
        answer = yield Call(["bash", *BASH_FLAGS, RUN_SCRIPT, "health", self._folder], self._timeout, {SCRIPT: script})
        if answer.code == 0:
            return []
        outcome = f"exited {answer.code}" if answer.code else f"did not end within {self._timeout:g}s"
        said = "".join(f": {line}" for line in last_lines(answer.output.encode(), 1))
        return [Symptom(HealthCheck.SITE, f"the site's `health` command {outcome}{said}")]
