"""What Slurm's commands say, and what it means."""

from __future__ import annotations

import enum
import re
from dataclasses import replace
from typing import NamedTuple

from ...base import hostlist
from ...base.text import printable
from ...protocol import backend
from ...protocol.backend import JobEnd, JobEndKind, JobPhase, JobStatus, Obstacle, SubmitAnswer
from ..batch.scheduler import by_key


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
    # Slurm's own phrases only: a submit filter's refusal may well end in "try again".
    ErrorKind.PASSING: r"connect failure|Connection refused|standby mode|Rate limit exceeded|MaxJobCount"
    r"|Resource temporarily unavailable|Slurm temporarily unable|Unable to create job record, try again",
    ErrorKind.ARRAY_TOO_BIG: r"Invalid job array specification",
}
_REMEDIES = (
    (r"configuration source", "Slurm is not set up on this host. Use one where `sinfo` works, or add --on local."),
    (r"account", "Put a valid --account in the site's `options`; `sacctmgr show assoc user=$USER` lists yours."),
    (r"invalid partition", "Put a valid --partition in the site's `options`; `sinfo -s` lists them."),
    (r"QOSMin|MinPer", "Ask for at least what the QOS demands, under `resources`, or name another --qos."),
    (r"time ?limit|Wall", "Lower the site's `time`, or the stage's."),
    (r"qos spec|InvalidQOS", "Put a valid --qos in the site's `options`; `sacctmgr show qos` lists them."),
    (
        r"configuration|Config|gres|processors|memory|node ?(count|limit)|PerJob",
        "Ask for less, or for another partition.",
    ),
)
TOO_FEW_NODES = "PartitionNodeLimit"  # which is also said while some of a partition's nodes are drained
NO_SUCH_JOB = "Invalid job id"
NO_SUCH_NODES = "Requested node configuration is not available"
_ANY_POLICY = "(job submit limit, user's size and/or time limits)"  # it follows the name of the one that was broken
# In a refusal. Any other words, such as a submit filter's, may be about anything.
_OBSTACLES = (
    (r"Invalid (account|partition|qos|node name|feature|user)|unrecognized option|NotAllowed|QOSMin|no sbatch", None),
    (r"^(sbatch: )?(error: )?(Batch job submission failed: |allocation failure: )?Access/permission denied$", None),
    (r"Requested time limit is invalid|TimeLimit|WallDuration", Obstacle.TIME),
    (r"(QOS|Assoc)\w*Minutes", Obstacle.BOTH),
    (
        r"node configuration is not available|More processors requested|Node count specification|MaxMemPer"
        r"|Memory required by task|(QOS|Assoc)(Max|Grp)|Partition(Config|NodeLimit)|BadConstraints",
        Obstacle.SIZE,
    ),
)
# A job with one of these reasons was accepted, but will wait for ever. InvalidAccount is not among them: some releases
# give it for a while to every job of a cluster without accounting.
NEVER_STARTS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|(Account|QOS)NotAllowed"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)|QOSMin|MaxMemPerLimit"
)
# What a pending job waits for, and what to ask less of so that it might not.
_REASONS = (
    (r"Resources", "the nodes that it needs are busy", Obstacle.SIZE),
    (r"No suitable topology", "no switch or block has enough free nodes for it", Obstacle.SIZE),
    (r"Priority", "other jobs are ahead in the queue", Obstacle.SIZE),
    (r"ReqNodeNotAvail.*maintenance", "it would not end before the maintenance that is planned", Obstacle.SIZE),
    (r"ReqNodeNotAvail|Nodes required", "the nodes that it needs are down, drained, reserved or busy", Obstacle.SIZE),
    (r"(QOS|Assoc)?(Max|Grp)Jobs", "you or your group are at a limit on running jobs", Obstacle.JOBS),
    (r"(QOS|Assoc|Max)\w*(Minutes|Wall)", "your group has too little time left for it", Obstacle.TIME),
    (r"QOS|Assoc|Max\w+PerAccount", "you or your group are at a limit on resources in use", Obstacle.SIZE),
    (
        r"Invalid(Account|QOS)",
        "Slurm calls its account or QOS invalid. That often passes; if not, check `options`",
        None,
    ),
    (r"Partition(Down|Inactive)", "the partition is closed", None),
    (r"JobHeld\w*", "it is held; `scontrol release` lets it go", None),
    (r"Reservation", "its reservation has not begun, or is full", Obstacle.SIZE),
    (r"BeginTime", "its start time has not come", None),
    (r"Dependency", "a job that it depends on has not ended", None),
    (r"Licenses", "a licence is in use", None),
    (r"None", "Slurm has not looked at it yet", Obstacle.UNKNOWN),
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
_QUEUE_CELLS, _SACCT_CELLS, _STATE_CELLS = 8, 3, 3  # as `commands` asks for them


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
    return backend.Rejected(reply.words, remedy_for(reply.words), _obstacle_in(reply.words))


def _obstacle_in(words: str) -> Obstacle | None:
    return next((obstacle for pattern, obstacle in _OBSTACLES if re.search(pattern, words, re.I)), Obstacle.UNKNOWN)


def remedy_for(text: str) -> str:
    text = text.replace("accounting", "").replace(_ANY_POLICY, "")
    found = (remedy for pattern, remedy in _REMEDIES if re.search(pattern, text, re.I))
    return next(found, "Check the site's `options`; `outlast plan` shows the sbatch command.")


def chosen_partition(reply: Reply) -> str | None:
    """The partition that a dry run says the job would go to."""
    found = re.search(r" to start at .* in partition (\S+)", reply.err + reply.out)
    return found[1] if found else None


def _submitted(output: str) -> backend.Submitted:
    """With the job's id and cluster, unless a site's own lines leave them in doubt."""
    found = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", output)
    return backend.Submitted(found[0][0], found[0][1] or None) if len(found) == 1 else backend.Submitted(None)


def parse_queue(output: str, mark: str) -> dict[str, JobStatus]:
    jobs = []
    for line in output.splitlines():
        cells = line.strip().split("|", _QUEUE_CELLS - 1)
        if len(cells) != _QUEUE_CELLS:
            continue
        base, index, state, nodes, left, partitions, name, reason = cells
        if not (base.isdigit() and mark in name):
            continue
        token, state = name.rpartition(mark)[2], state.partition(" ")[0]
        job, key = (f"{base}_{index}", f"{token}-{index}") if index.isdigit() else (base, token)
        phase = _PHASES.get(state, JobPhase.OTHER)
        if phase is JobPhase.PENDING:
            status = _waiting(job, state, reason, has_several_partitions="," in partitions)
        else:
            seconds_left = parse_time(left) if phase is JobPhase.RUNNING else None
            status = JobStatus(job, phase, state, tuple(nodes_in(nodes)), seconds_left=seconds_left)
        jobs.append((key, status))
    return by_key(jobs)


def _waiting(job: str, state: str, reason: str, has_several_partitions: bool) -> JobStatus:
    status = JobStatus(job, JobPhase.PENDING, state, reason=reason, explanation=reason)
    if "launch failed" in reason.replace("_", " "):
        return replace(status, phase=JobPhase.LAUNCH_FAILED)
    if NEVER_STARTS.match(reason) and has_several_partitions:  # each in turn overwrites the reason
        words = f"one of its partitions cannot run it ({reason}), and the others have not yet"
        if reason.startswith(("QOS", "Assoc")):
            return replace(status, explanation=words, obstacle=_obstacle_in(reason), is_over_a_limit=True)
        return replace(status, explanation=words, obstacle=Obstacle.SIZE)
    if NEVER_STARTS.match(reason):
        return replace(
            status, phase=JobPhase.NEVER_STARTS, explanation=remedy_for(reason), obstacle=_obstacle_in(reason)
        )
    for pattern, words, obstacle in _REASONS:
        if re.match(pattern, reason):
            is_behind = reason == "Priority"
            return replace(status, explanation=f"{words} ({reason})", obstacle=obstacle, is_behind_others=is_behind)
    return status


class ShownJob(NamedTuple):
    """As `scontrol show job` has it."""

    phase: JobPhase
    restarts: int


def parse_job(output: str, mark: str) -> ShownJob | None:
    """None unless it is one of the run's, since ids are reused."""
    state, restarts = re.search(r"\bJobState=(\w+)", output), re.search(r"\bRestarts=(\d+)", output)
    if not (state and restarts and mark in output):
        return None
    return ShownJob(_PHASES.get(state[1], JobPhase.OTHER), int(restarts[1]))


def parse_sacct(output: str, mark: str) -> dict[str, str]:
    """States by job id. The name is checked, since sacct can show an older job of the same id."""
    rows = [line.split("|", 2) for line in output.splitlines()]
    return {row[0]: row[1].partition(" ")[0] for row in rows if len(row) == _SACCT_CELLS and mark in row[2]}


def parse_time(text: str) -> float | None:
    """Seconds, from any of Slurm's forms. None is no limit."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text.strip())
    if not found:
        return None
    parts = [int(part) for part in found.groups()[1:] if part is not None]
    scales = (3600, 60, 1) if found[1] or found[4] else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * scale for part, scale in zip(parts, scales, strict=False))
    return float(seconds) or None


def unusable_nodes(output: str) -> set[str]:
    """Those that are, or whose partition is, in any state but a plainly working one."""
    rows = [row for line in output.splitlines() if len(row := line.strip().split("|")) == _STATE_CELLS]
    working = ("idle", "mixed", "allocated", "completing")
    return {node for nodes, up, state in rows if up != "up" or state not in working for node in nodes_in(nodes)}


def out_of_service(output: str) -> dict[str, str]:
    """Unlike `unusable_nodes`, it leaves out those that may yet take a job, as when they are only powered down."""
    found: dict[str, str] = {}
    for nodes, state, reason in re.findall(r"(?m)^([^|\s]+)\|((?:down|drain|fail|inval|future)\w*)\W?\|(.*)$", output):
        why = f"Slurm says that it is {state}" + ("" if reason.strip() in ("", "none") else f": {reason.strip()}")
        found |= dict.fromkeys(nodes_in(nodes), printable(why))
    return found


def job_end(state: str, console: bytes) -> JobEnd:
    state = state if state in ENDED_STATES else ""
    if state == "OUT_OF_MEMORY" or re.search(rb"oom[-_]kill event|[Ee]xceeded (job )?memory limit", console):
        return JobEnd(JobEndKind.OUT_OF_MEMORY, state)
    if state == "PREEMPTED" or b"DUE TO PREEMPTION" in console or b"DUE TO JOB REQUEUE" in console:
        return JobEnd(JobEndKind.PREEMPTED, state)
    if state in ("TIMEOUT", "DEADLINE") or b"DUE TO TIME LIMIT" in console:
        return JobEnd(JobEndKind.TIME_LIMIT, state)
    return JobEnd(JobEndKind.FAILED if state == "FAILED" else JobEndKind.OTHER, state, wrote_nothing=not console)


def nodes_in(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError:
        return []
