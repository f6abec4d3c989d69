"""What Slurm's commands say, and what it means."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple, TypedDict

from ...base import hostlist
from ...base.text import printable
from ...protocol import backend
from ...protocol.backend import JobEnd, JobEndKind, JobPhase, JobStatus, SubmitAnswer


class ErrorKind(enum.Enum):
    """What one of Slurm's error messages means for us."""

    NO_ANSWER = enum.auto()  # so a job may have been submitted
    PASSING = enum.auto()
    QUOTA = enum.auto()
    CLOSED = enum.auto()
    ARRAY_TOO_BIG = enum.auto()
    REFUSED = enum.auto()


_NO_ANSWER = r"Socket timed out|Zero Bytes were transmitted|Unable to contact.*(send|receive) failure"
_ERRORS = {
    ErrorKind.NO_ANSWER: _NO_ANSWER,
    ErrorKind.QUOTA: r"(QOS|Assoc)(Max|Grp)SubmitJob",
    ErrorKind.CLOSED: r"System submissions disabled|Required partition not available|Requested reservation not usable "
    r"now|Required node not available|Requested nodes are busy|Nodes required for job are DOWN",
    ErrorKind.PASSING: r"connect failure|Connection refused|standby mode|Rate limit exceeded|temporarily|try again"
    r"|MaxJobCount",
    ErrorKind.ARRAY_TOO_BIG: r"Invalid job array specification",
}
_REMEDIES = (
    (r"account", "Put a valid --account in the site's `options`; `sacctmgr show assoc user=$USER` lists yours."),
    (r"invalid partition", "Put a valid --partition in the site's `options`; `sinfo -s` lists them."),
    (r"time ?limit|Wall", "Lower the site's `time`, or the stage's."),
    (r"qos spec|InvalidQOS", "Put a valid --qos in the site's `options`; `sacctmgr show qos` lists them."),
    (
        r"configuration|Config|gres|processors|memory|node ?(count|limit)|PerJob",
        "Ask for less, or for another partition.",
    ),
)
NO_SUCH_NODES = "Requested node configuration is not available"
# A job with one of these reasons was accepted, but will wait for ever.
NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|(Account|QOS)NotAllowed"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin|MaxMemPerLimit"
)
_REASONS = (
    (r"Resources", "the nodes that it needs are busy"),
    (r"Priority", "other jobs are ahead in the queue"),
    (r"ReqNodeNotAvail|Nodes required", "the nodes that it needs are down, drained or reserved"),
    (r"(QOS|Assoc)\w*|MaxJobs\w*", "you or your group are at a limit on running jobs or resources"),
    (r"Partition(Down|Inactive)", "the partition is closed"),
    (r"JobHeld\w*", "it is held; `scontrol release` lets it go"),
    (r"Reservation", "its reservation has not begun"),
    (r"BeginTime", "its start time has not come"),
    (r"Licenses", "a licence is in use"),
    (r"None", "Slurm has not looked at it yet"),
)
# Any other word, known or not, means that the job is alive.
ENDED_STATES = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)


_PHASES = {
    **dict.fromkeys(("PENDING", "REQUEUED", "REQUEUE_HOLD"), JobPhase.PENDING),
    **dict.fromkeys(("SUSPENDED", "STOPPED"), JobPhase.SUSPENDED),
    **dict.fromkeys(ENDED_STATES, JobPhase.ENDED),
    "RUNNING": JobPhase.RUNNING,
    "COMPLETING": JobPhase.COMPLETING,
}
_LINES_QUOTED = 3
_QUEUE_CELLS, _ACCOUNT_CELLS, _PARTITION_CELLS, _STATE_CELLS = 6, 3, 7, 3  # as `commands` asks for them


class Reply(NamedTuple):
    """How one of Slurm's commands ended."""

    code: int
    out: str
    err: str
    timed_out: bool = False  # we gave up on it
    never_started: bool = False

    @property
    def words(self) -> str:
        """What Slurm said of an error, each line once."""
        lines = dict.fromkeys(printable(line).strip() for line in (self.err or self.out).splitlines() if line.strip())
        return "; ".join(list(lines)[-_LINES_QUOTED:])

    @property
    def error(self) -> ErrorKind | None:
        """sbatch prints the errors that it retried by itself too, so the last lines count most."""
        if self.code == 0:
            return None
        if self.never_started:
            return ErrorKind.PASSING
        last_lines = "\n".join(self.err.strip().splitlines()[-2:])
        for kind, pattern in _ERRORS.items():
            if re.search(pattern, last_lines, re.I):
                return kind
        return ErrorKind.NO_ANSWER if self.timed_out or re.search(_NO_ANSWER, self.err) else ErrorKind.REFUSED


class PartitionKind(TypedDict):
    """Equal nodes of one partition, as a plan's survey stores them."""

    partition: str
    is_default: bool
    nodes: str
    cpus: int
    mem: int
    gpus: dict[str, int]
    limit: float | None
    preemptible: bool


def submit_answer(reply: Reply, is_array: bool) -> SubmitAnswer:
    error = reply.error
    if error is None:
        return _submitted(reply.out)
    if error is ErrorKind.NO_ANSWER:
        return backend.MaybeSubmitted(reply.words)
    if error is ErrorKind.QUOTA:
        return backend.OverQuota(reply.words)
    if error in (ErrorKind.PASSING, ErrorKind.CLOSED):
        return backend.TryLater(reply.words)
    if error is ErrorKind.ARRAY_TOO_BIG and is_array:
        return backend.ArrayTooBig(reply.words)
    return backend.Rejected(reply.words, remedy_for(reply.words))


def remedy_for(text: str) -> str:
    found = (remedy for pattern, remedy in _REMEDIES if re.search(pattern, text.replace("accounting", ""), re.I))
    return next(found, "Check the site's `options`; `outlast plan` shows the sbatch command.")


def in_plain_words(reason: str) -> str:
    return next((f"{words} ({reason})" for pattern, words in _REASONS if re.match(pattern, reason)), reason)


def _submitted(output: str) -> backend.Submitted:
    """With the job's id and cluster, unless a site's own lines leave them in doubt."""
    found = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", output)
    return backend.Submitted(found[0][0], found[0][1] or None) if len(found) == 1 else backend.Submitted(None)


def parse_queue(output: str, prefix: str) -> dict[str, JobStatus]:
    jobs = {}
    for line in output.splitlines():
        cells = line.strip().split("|", _QUEUE_CELLS - 1)
        if len(cells) == _QUEUE_CELLS and cells[0].isdigit() and cells[4].startswith(prefix):
            base, index, state, nodes, name, reason = cells
            token = name[len(prefix) :]
            job, key = (f"{base}_{index}", f"{token}-{index}") if index.isdigit() else (base, token)
            jobs[key if key not in jobs else f"{key} again {job}"] = _status(
                job, state.partition(" ")[0], nodes, reason
            )
    return jobs


def _status(job: str, state: str, nodes: str, reason: str) -> JobStatus:
    phase = _PHASES.get(state, JobPhase.OTHER)
    if phase is not JobPhase.PENDING:
        return JobStatus(job, phase, state, tuple(nodes_in(nodes)))
    if "launch failed" in reason.replace("_", " "):
        return JobStatus(job, JobPhase.LAUNCH_FAILED, state, reason=reason)
    if NEVER_STARTS.match(reason):
        return JobStatus(job, JobPhase.NEVER_STARTS, state, reason=reason, explanation=remedy_for(reason))
    return JobStatus(job, phase, state, reason=reason, explanation=in_plain_words(reason))


def parse_accounts(output: str, prefix: str) -> dict[str, str]:
    """States by job id. The name is checked, since sacct can show an older job of the same id."""
    rows = [line.split("|", 2) for line in output.splitlines()]
    return {
        row[0]: row[1].partition(" ")[0] for row in rows if len(row) == _ACCOUNT_CELLS and row[2].startswith(prefix)
    }


def parse_time(text: str) -> float | None:
    """Seconds, from any of Slurm's forms. None is no limit."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text.strip())
    if not found:
        return None
    parts = [int(part) for part in found.groups()[1:] if part is not None]
    scales = (3600, 60, 1) if found[1] or found[4] else (60, 1)
    return (
        float(int(found[1] or 0) * 86400 + sum(part * scale for part, scale in zip(parts, scales, strict=False)))
        or None
    )


def parse_partitions(output: str) -> list[PartitionKind]:
    """One entry for each kind of node in each partition."""
    kinds: list[PartitionKind] = []
    for line in output.splitlines():
        cells = line.strip().split("|")
        if len(cells) != _PARTITION_CELLS or not cells[2].rstrip("+").isdigit():
            continue
        partition, nodes, cpus, mem, gres, limit, preempt = cells
        gpus: dict[str, int] = {}
        for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)(?=[(,]|$)", gres):
            gpus[kind] = gpus.get(kind, 0) + int(count)
        kinds.append(
            {
                "partition": partition.rstrip("*"),
                "is_default": partition.endswith("*"),
                "nodes": nodes,
                "cpus": int(cpus.rstrip("+")),
                "mem": int(mem.rstrip("+")),
                "gpus": gpus,
                "limit": parse_time(limit),
                "preemptible": preempt.upper() not in ("OFF", "NO", "N/A", ""),
            }
        )
    return kinds


def unusable_nodes(output: str) -> set[str]:
    """Those that are, or whose partition is, in any state but a plainly working one."""
    rows = [row for line in output.splitlines() if len(row := line.strip().split("|")) == _STATE_CELLS]
    working = ("idle", "mixed", "allocated", "completing")
    return {node for nodes, up, state in rows if up != "up" or state not in working for node in nodes_in(nodes)}


def parse_config(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+)\s+= (.*)$", output))


def job_end(state: str, console: bytes) -> JobEnd:
    state = state if state in ENDED_STATES else ""
    if state == "OUT_OF_MEMORY" or re.search(rb"oom[-_]kill event|[Ee]xceeded (job )?memory limit", console):
        return JobEnd(JobEndKind.OUT_OF_MEMORY, state)
    if state == "PREEMPTED" or b"DUE TO PREEMPTION" in console or b"DUE TO JOB REQUEUE" in console:
        return JobEnd(JobEndKind.PREEMPTED, state)
    if state in ("TIMEOUT", "DEADLINE") or b"DUE TO TIME LIMIT" in console:
        return JobEnd(JobEndKind.TIME_LIMIT, state)
    return JobEnd(JobEndKind.OTHER, state)


def nodes_in(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError:
        return []
