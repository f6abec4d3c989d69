"""Faults injected under an unmodified batch script."""

from __future__ import annotations

import os
import re
import sys
import time

from ..agent.health.injection import dcgm_error, dcgm_injection
from ..agent.schedulers.slurm import drill_step
from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..base.text import some_of
from ..formats.text.textfile import missing
from ..protocol.causes import FaultKind
from ..protocol.programs import python_command
from .faults import DrillFailed, DrillVerdict, Fault, Settings, in_order_of_trial
from .injector import run_injector
from .job import ScriptJob
from .waiting import LogWatch, wait_for

KINDS = (FaultKind.KILL_TASK, FaultKind.HANG_TASK, FaultKind.PREEMPT, FaultKind.DCGM, FaultKind.COMMAND)
_SIGNALS = {FaultKind.KILL_TASK: "SIGKILL", FaultKind.HANG_TASK: "SIGSTOP"}
_DYING_SECONDS = 5.0  # for which ranks that were not hit may still print as if all were well


class ScriptDrill:
    """Each fault gets a job of its own, which is then cancelled. DCGM's errors share one for as long as it runs."""

    def __init__(self, script: str, options: list[str], faults: list[Fault], settings: Settings, say: Say) -> None:
        if not os.path.isfile(script):
            raise missing(script, "--sbatch: ")
        self._script, self._faults, self._settings, self._say = script, faults, settings, say
        self._options = [*options, *([f"--nodelist={settings.node}"] if settings.node else [])]
        self._job: ScriptJob | None = None
        self._on_this_job: list[DrillVerdict] = []  # they all fail if the job cannot be cancelled

    def run(self) -> list[DrillVerdict]:
        verdicts = [DrillVerdict(fault.name) for fault in self._faults]
        unready: DrillFailed | None = None  # which another job would only repeat
        try:
            for turn, (place, fault) in enumerate(in_order_of_trial(self._faults)):
                self._say(f"Drilling {fault.name}...")
                verdict = verdicts[place]
                verdict.recovered = None if fault.dcgm and not self._settings.expect else False
                unready = unready or self._have_a_job_ready(verdict, is_first=not turn)
                if failure := unready or self._try(fault, verdict):
                    verdict.why, verdict.evidence = str(failure), failure.evidence
                if unready or not fault.dcgm:
                    self._cancel()
        finally:
            self._cancel()
        return verdicts

    def _have_a_job_ready(self, verdict: DrillVerdict, is_first: bool) -> DrillFailed | None:
        ready, expect, timeout = self._settings.ready, self._settings.expect, self._settings.timeout
        if self._job and not self._job.is_running:
            self._cancel()
        self._on_this_job.append(verdict)
        if self._job:
            return None
        log = LogWatch([ready, expect, *(re.escape(fault.dcgm.message) for fault in self._faults if fault.dcgm)])
        try:
            job = self._job = ScriptJob(self._script, self._options, log)
            job.release(timeout)
            what = f"/{ready}/" if ready else "any output"
            wait_for(f"{what} in the log of job {job.id}", lambda: job.has_printed(ready), timeout, log.tail)
            if not job.is_running:
                raise DrillFailed(f"job {job.id} ended before it was ready for a fault", log.tail())
        except OutlastError as error:
            if is_first:
                raise
            return DrillFailed("the workload could not be run", str(error).splitlines())
        except DrillFailed as failure:
            return failure
        return None

    def _try(self, fault: Fault, verdict: DrillVerdict) -> DrillFailed | None:
        job, timeout = self._job, self._settings.timeout
        assert job is not None
        try:
            where = self._inject(job, fault)
            began, verdict.injected = time.monotonic(), True
            if fault.dcgm:
                pattern = re.escape(fault.dcgm.message)
                wait_for(f'"{fault.dcgm.message}" in the log', lambda: job.has_printed(pattern), timeout, job.log.tail)
                verdict.detected, verdict.detect_seconds = True, round(time.monotonic() - began, 1)
            if verdict.recovered is not None:
                self._await_recovery(job)
                verdict.detected = verdict.recovered = True
                verdict.recover_seconds = round(time.monotonic() - began, 1)
        except DrillFailed as failure:
            return failure
        verdict.passed, verdict.why = True, where
        return None

    def _inject(self, job: ScriptJob, fault: Fault) -> str:
        """Returns where the fault went, as words for the verdict."""
        node = self._settings.node or job.head
        if node not in job.nodes:
            raise DrillFailed(f"job {job.id} runs on {some_of(job.nodes)}, and not on {node}")
        gpu = self._gpu_of(job, node) if fault.dcgm else ""
        job.skip_log()
        if fault.dcgm:
            reply = job.step(node, dcgm_injection(gpu, fault.dcgm.field, fault.dcgm.value))
            if error := dcgm_error(reply.code, reply.out + reply.err):
                raise DrillFailed(f"the injection failed: {error}")
            return f"on GPU {gpu} of {node}"
        if fault.kind is FaultKind.COMMAND:
            run_injector(fault.command, node, self._settings.timeout)
        elif fault.kind is FaultKind.PREEMPT:
            job.requeue(self._settings.timeout)
        else:
            reply = job.step(node, [*python_command(sys.executable, drill_step.__name__), _SIGNALS[fault.kind]])
            if not (hit := re.search(f"{drill_step.HIT}(.*)", reply.out)):
                raise DrillFailed(f"the injection failed: {reply.words}")
            return f"it hit {hit[1]} on {node}"
        return f"on {node}"

    def _gpu_of(self, job: ScriptJob, node: str) -> str:
        # Slurm's own numbering, which is DCGM's, even where the job sees its GPUs from 0.
        listed = job.step(node, ["sh", "-c", 'echo "gpus=${SLURM_STEP_GPUS:-$CUDA_VISIBLE_DEVICES}"'])
        if not (found := re.search(r"gpus=(\d[\d,]*)", listed.out)):
            raise DrillFailed(
                f"job {job.id} has no GPU of its own to inject into", [listed.words] if listed.code else []
            )
        own = found[1].split(",")
        if (gpu := self._settings.gpu or own[0]) not in own:
            raise DrillFailed(f"job {job.id} has GPU {', '.join(own)} of {node}, and not GPU {gpu}")
        return gpu

    def _await_recovery(self, job: ScriptJob) -> None:
        """Nothing but its log can tell, and without --expect only by going on."""
        pattern = self._settings.expect or self._settings.ready
        if not self._settings.expect:
            time.sleep(_DYING_SECONDS)
            job.skip_log()
        what = f"job {job.id} to recover and print {f'/{pattern}/' if pattern else 'anything'}"
        wait_for(what, lambda: job.has_printed(pattern), self._settings.timeout, job.log.tail)

    def _cancel(self) -> None:
        job, verdicts, self._job, self._on_this_job = self._job, self._on_this_job, None, []
        if left := job and job.cancel():
            for verdict in verdicts:
                verdict.fail_for_leftovers(left)


def check_faults(faults: list[Fault]) -> None:
    if not faults or any(fault.kind not in KINDS for fault in faults):
        raise OutlastError(
            "--sbatch: name its faults, with --dcgm or --fault. A script has no agent or coordinator, so it takes only "
            "kill-task, hang-task, preempt, dcgm:NAME and command:CMD."
        )
