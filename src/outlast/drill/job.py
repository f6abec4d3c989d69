"""A user's batch script in Slurm's queue: its state, its log, and steps inside it."""

from __future__ import annotations

import functools
import glob
import os
import re
import time
from collections.abc import Iterator

from ..backends.slurm import client, replies
from ..backends.slurm.replies import Reply
from ..base import hostlist
from ..base.errors import OutlastError
from ..protocol.backend import MaybeSubmitted, Submitted
from .faults import DrillFailed
from .waiting import LogWatch, wait_for

_POLL_SECONDS, _POLL_WHILE_WAITING = 5.0, 2.0
_CANCEL_SECONDS = 120.0
_NO_ARRAY_INDEX = "4294967294"  # Slurm's NO_VAL, which it shows for %a before an element has its index
_LAST_LINES_SECONDS = 5.0  # for a network filesystem to show what an ended job wrote


class ScriptJob:
    """Submitted held, and appending, so that what its log holds already can be measured and passed over."""

    def __init__(self, script: str, options: list[str], log: LogWatch) -> None:
        reply = client.call(["sbatch", *options, "--parsable", "--hold", "--open-mode=append", script])
        answer = replies.submit_answer(reply, is_array=False)
        if not (isinstance(answer, Submitted) and answer.id):
            remedy = replies.remedy_for(reply.words)
            if isinstance(answer, Submitted | MaybeSubmitted):
                remedy = "It may be in the queue, held; look with `squeue --me`."
            raise OutlastError(f"Slurm did not take {script}: {reply.words}\n{remedy}")
        self.id, self.log = answer.id, log
        # On another cluster, the same id is another job.
        self._cluster = [f"--clusters={answer.cluster}"] if answer.cluster else []
        self._details: dict[str, str] = {}
        self._asked_at = 0.0
        self._ended_at: float | None = None

    @property
    def is_running(self) -> bool:
        return self._look(every=0).get("JobState") == "RUNNING"

    @property
    def head(self) -> str:
        return self._details["BatchHost"]

    @property
    def nodes(self) -> list[str]:
        return hostlist.expand(self._details["NodeList"])

    def release(self, timeout: float) -> None:
        wait_for(f"Slurm to describe job {self.id}", lambda: self._look(every=1), timeout)
        self.skip_log()
        if (reply := self._call("scontrol", "release", self.id)).code:
            raise DrillFailed(f"job {self.id} could not be released: {reply.words}")

    def skip_log(self) -> None:
        self._read()
        self.log.forget()

    def has_printed(self, pattern: str | None) -> bool:
        """Without a pattern, anything. Raises DrillFailed once it no longer can."""
        details = self._look(_POLL_SECONDS if self._details.get("JobState") == "RUNNING" else _POLL_WHILE_WAITING)
        self._read()
        if pattern in self.log.seen if pattern else self.log.has_output:
            return True
        is_over = details["JobState"] in replies.ENDED_STATES or replies.NEVER_STARTS.match(details.get("Reason", ""))
        self._ended_at = (self._ended_at or time.monotonic()) if is_over else None
        if self._ended_at and time.monotonic() - self._ended_at > _LAST_LINES_SECONDS:
            raise DrillFailed(f"job {self.id} is {details['JobState']} ({details.get('Reason')})", self.log.tail())
        return False

    def step(self, node: str, argv: list[str]) -> Reply:
        where = [f"--jobid={self._details['JobId']}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        return self._call("srun", *where, *argv)

    def requeue(self, timeout: float) -> None:
        """As a preemption does. Slurm then holds the job back for two minutes."""
        job = self._details["JobId"]
        if (reply := self._call("scontrol", "requeue", job)).code:
            raise DrillFailed(f"the injection failed: {reply.words}")
        wait_for(f"job {job} to wait again", lambda: self._look(every=1)["JobState"] != "COMPLETING", timeout)
        self.skip_log()

    def cancel(self) -> str | None:
        """Returns None once the job has left the queue, or else why it is not known to have."""

        def is_gone() -> bool:
            self._call("scancel", self.id)
            time.sleep(1)
            reply = self._call("squeue", "--noheader", f"--jobs={self.id}", "--format=%T")
            states = set(re.sub(r"(?m)^CLUSTER:.*", "", reply.out).split())
            return "Invalid job id" in reply.err or (reply.code == 0 and states <= replies.ENDED_STATES)

        try:
            wait_for(f"job {self.id} to leave the queue", is_gone, _CANCEL_SECONDS)
        except DrillFailed as failure:
            return str(failure)
        return None

    def _call(self, program: str, *arguments: str) -> Reply:
        return client.call([program, *self._cluster, *arguments])

    def _look(self, every: float) -> dict[str, str]:
        """The fields of `scontrol show job`, asked for again if they are more than `every` seconds old."""
        if time.monotonic() - self._asked_at > every:
            self._asked_at, reply = time.monotonic(), self._call("scontrol", "show", "job", self.id)
            first = reply.out.split("\n\n")[0]
            words = re.findall(r"(\w+)=(\S*)", first)
            # These values may hold spaces, and run to the end of their lines.
            paths = re.findall(r"(?m)^ +(StdOut|StdErr|WorkDir)=(.*)$", first)
            name = re.findall(r" (JobName)=(.*)", first)
            self._details = self._details | dict(words + paths + name)
            if "Invalid job id" in reply.err:
                self._details["JobState"] = "COMPLETED"
        return self._details

    def _read(self) -> None:
        for path in {path for key in ("StdOut", "StdErr") for path in self._paths(self._details.get(key, ""))}:
            self.log.read(path, functools.partial(_chunks, path))

    def _paths(self, pattern: str) -> list[str]:
        """Slurm fills in only some of a name's fields for us; the others match anything."""

        def fill(found: re.Match[str]) -> str:
            known = {"j": self.id, "A": self.id, "x": self._details.get("JobName", ""), "%": "%"}
            return glob.escape(known[found[2]].zfill(int(found[1] or 0))) if found[2] in known else "*"

        path = glob.escape(os.path.join(self._details.get("WorkDir", ""), pattern.replace(_NO_ARRAY_INDEX, "%a")))
        return glob.glob(re.sub(r"%(\d*)([A-Za-z%])", fill, path)) if pattern and pattern != "/dev/null" else []


def _chunks(path: str, start: int) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            file.seek(start)
            yield from iter(lambda: file.read(1 << 16), b"")
    except OSError:
        return
