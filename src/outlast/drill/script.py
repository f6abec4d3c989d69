"""DCGM errors injected under an unmodified batch script."""

from __future__ import annotations

import functools
import glob
import os
import re
import time
from collections.abc import Iterator

from ..agent.faults import dcgm_error, dcgm_injection
from ..backends.slurm import client, replies
from ..base.errors import OutlastError
from ..formats.textfile import missing
from ..protocol.backend import MaybeSubmitted, Submitted
from .faults import DrillFailed, Fault, Verdict
from .waiting import LogWatch, wait_for

_POLL_SECONDS = 5.0
_CANCEL_SECONDS = 120.0


class ScriptDrill:
    """Submits the script once, tries every fault on that job, and then cancels it."""

    def __init__(self, script: str, options: list[str], faults: list[Fault], ready: str | None, timeout: float) -> None:
        if not os.path.isfile(script):
            raise missing(script, "--sbatch: ")
        self._script, self._options, self._faults, self._ready, self._timeout = script, options, faults, ready, timeout
        self._reading = LogWatch([ready, *(re.escape(fault.dcgm.message) for fault in faults if fault.dcgm)])
        self._job = ""
        self._details: dict[str, str] = {}
        self._asked_at = 0.0

    def run(self) -> list[Verdict]:
        verdicts = [Verdict(fault.name, recovered=None) for fault in self._faults]
        self._submit()
        try:
            self._release()
            ready = f"/{self._ready}/ in" if self._ready else "any output in"
            wait_for(f"{ready} the log of job {self._job}", self._is_ready, self._timeout, self._reading.tail)
            for fault, verdict in zip(self._faults, verdicts, strict=True):
                try:
                    self._try(fault, verdict)
                except DrillFailed as failure:
                    verdict.why, verdict.evidence = str(failure), failure.evidence
        except DrillFailed as failure:
            for verdict in verdicts:
                verdict.why, verdict.evidence = str(failure), failure.evidence
        finally:
            left = self._cancel()
        if left:
            for verdict in verdicts:
                verdict.passed, verdict.why = False, "; ".join(filter(None, [verdict.why, left]))
        return verdicts

    def _submit(self) -> None:
        """Held, and appending, so that what its log holds already can be measured and passed over."""
        reply = client.call(["sbatch", *self._options, "--parsable", "--hold", "--open-mode=append", self._script])
        answer = replies.submit_answer(reply, is_array=False)
        if isinstance(answer, Submitted) and answer.id:
            self._job = answer.id
            return
        remedy = replies.remedy_for(reply.words)
        if isinstance(answer, Submitted | MaybeSubmitted):
            remedy = "It may be in the queue, held; look with `squeue --me`."
        raise OutlastError(f"Slurm did not take {self._script}: {reply.words}\n{remedy}")

    def _release(self) -> None:
        wait_for(f"Slurm to describe job {self._job}", lambda: self._look(every=1), self._timeout)
        self._read()
        self._reading.forget()
        if (reply := client.call(["scontrol", "release", self._job])).code:
            raise DrillFailed(f"job {self._job} could not be released: {reply.words}")

    def _look(self, every: float) -> dict[str, str]:
        if time.monotonic() - self._asked_at > every:
            self._asked_at, reply = time.monotonic(), client.call(["scontrol", "show", "job", self._job])
            first = reply.out.split("\n\n")[0]
            whole_lines = re.findall(r"(?m)^ +(StdOut|StdErr|WorkDir)=(.*)$", first) + re.findall(
                r" (JobName)=(.*)", first
            )
            self._details = {**self._details, **dict(re.findall(r"(\w+)=(\S*)", first)), **dict(whole_lines)}
            if "Invalid job id" in reply.err:
                self._details["JobState"] = "COMPLETED"
        return self._details

    def _read(self) -> None:
        for path in {path for key in ("StdOut", "StdErr") for path in self._paths(self._details.get(key, ""))}:
            self._reading.read(path, functools.partial(_chunks, path))

    def _paths(self, pattern: str) -> list[str]:
        """Slurm fills in only some of a name's fields for us; the others match anything."""

        def fill(found: re.Match[str]) -> str:
            known = {"j": self._job, "A": self._job, "x": self._details.get("JobName", ""), "%": "%"}
            return glob.escape(known[found[2]].zfill(int(found[1] or 0))) if found[2] in known else "*"

        path = glob.escape(os.path.join(self._details.get("WorkDir", ""), pattern.replace("4294967294", "%a")))
        return glob.glob(re.sub(r"%(\d*)([A-Za-z%])", fill, path)) if pattern and pattern != "/dev/null" else []

    def _has(self, pattern: str | None) -> bool:
        details = self._look(every=_POLL_SECONDS if self._details.get("JobState") == "RUNNING" else 2)
        self._read()
        if pattern in self._reading.seen if pattern else self._reading.has_output:
            return True
        if details["JobState"] in replies.ENDED_STATES or replies.NEVER_STARTS.match(details.get("Reason", "")):
            raise DrillFailed(
                f"job {self._job} is {details['JobState']} ({details.get('Reason')})", self._reading.tail()
            )
        return False

    def _is_ready(self) -> bool:
        return self._has(self._ready) and self._look(every=0)["JobState"] == "RUNNING"

    def _try(self, fault: Fault, verdict: Verdict) -> None:
        assert fault.dcgm is not None
        node, job = self._details["BatchHost"], self._details["JobId"]
        step = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        # Slurm's own numbering, which is DCGM's, even where the job sees its GPUs from 0.
        listed = client.call([*step, "sh", "-c", 'echo "gpus=${SLURM_STEP_GPUS:-$CUDA_VISIBLE_DEVICES}"'])
        if not (gpu := re.search(r"gpus=(\d+)", listed.out)):
            raise DrillFailed(f"job {job} has no GPU of its own to inject into", [listed.words] if listed.code else [])
        self._read()
        self._reading.forget()
        began, reply = (
            time.monotonic(),
            client.call([*step, *dcgm_injection(gpu[1], fault.dcgm.field, fault.dcgm.value)]),
        )
        if error := dcgm_error(reply.code, reply.out + reply.err):
            raise DrillFailed(f"the injection failed: {error}")
        verdict.injected, pattern = True, re.escape(fault.dcgm.message)
        wait_for(f'"{fault.dcgm.message}" in the log', lambda: self._has(pattern), self._timeout, self._reading.tail)
        verdict.passed = verdict.detected = True
        verdict.detect_seconds, verdict.why = round(time.monotonic() - began, 1), f"on GPU {gpu[1]} of {node}"

    def _cancel(self) -> str | None:
        def is_gone() -> bool:
            client.call(["scancel", self._job])
            time.sleep(1)
            reply = client.call(["squeue", "--noheader", f"--jobs={self._job}", "--format=%T"])
            return "Invalid job id" in reply.err or (reply.code == 0 and set(reply.out.split()) <= replies.ENDED_STATES)

        try:
            wait_for(f"job {self._job} to leave the queue", is_gone, _CANCEL_SECONDS)
        except DrillFailed as failure:
            return str(failure)
        return None


def _chunks(path: str, start: int) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(1 << 16), b"")
    except OSError:
        return
