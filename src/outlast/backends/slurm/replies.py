"""What Slurm's commands say, and what it means."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...base import hostlist
from ...base.records import Json

MAYBE_SUBMITTED, PASSING, QUOTA, CLOSED, ARRAY_TOO_BIG, BAD_NODE_NAME, REFUSED = (
    "maybe_submitted", "passing", "quota", "closed", "array_too_big", "bad_node_name", "refused",
)  # fmt: skip

_ERRORS = (
    (MAYBE_SUBMITTED, r"Socket timed out|Zero Bytes were transmitted|Unable to contact.*(send|receive) failure"),
    (QUOTA, r"(QOS|Assoc)(Max|Grp)SubmitJob"),
    (CLOSED, r"System submissions disabled|Required partition not available|Requested reservation not usable now"),
    (CLOSED, r"Required node not available|Requested nodes are busy|Nodes required for job are DOWN"),
    (PASSING, r"connect failure|Connection refused|standby mode|Rate limit exceeded|temporarily|try again|MaxJobCount"),
    (ARRAY_TOO_BIG, r"Invalid job array specification"),
    (BAD_NODE_NAME, r"Invalid node name specified"),
)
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


class JobRow(NamedTuple):
    id: str  # as scancel takes it
    key: str  # the token, and for an array element its index
    state: str
    nodes: str
    reason: str


def kind_of_error(text: str) -> str:
    """sbatch prints the errors that it retried by itself too, so the last lines count most."""
    lines = text.strip().splitlines()
    for recent in ("\n".join(lines[-2:]), text if re.search(_ERRORS[0][1], text) else ""):
        for kind, pattern in _ERRORS:
            if re.search(pattern, recent, re.I):
                return kind
    return REFUSED


def remedy_for(text: str) -> str:
    found = (remedy for pattern, remedy in _REMEDIES if re.search(pattern, text.replace("accounting", ""), re.I))
    return next(found, "Check the site's `options`; `outlast plan` shows the sbatch command.")


def in_plain_words(reason: str) -> str:
    return next((f"{words} ({reason})" for pattern, words in _REASONS if re.match(pattern, reason)), reason)


def submitted_id(output: str) -> tuple[str, str | None] | None:
    """The job's id and cluster, unless a site's own lines leave it in doubt."""
    found = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;(\S+))?\s*$", output)
    return (found[0][0], found[0][1] or None) if len(found) == 1 else None


def parse_queue(output: str, prefix: str) -> dict[str, JobRow]:
    rows = {}
    for line in output.splitlines():
        cells = line.strip().split("|", 5)
        if len(cells) == 6 and cells[0].isdigit() and cells[4].startswith(prefix):
            base, index, state, nodes, name, reason = cells
            token = name[len(prefix) :]
            job, key = (f"{base}_{index}", f"{token}-{index}") if index.isdigit() else (base, token)
            row = JobRow(job, key, state.partition(" ")[0], nodes, reason)
            rows[key if key not in rows else f"{key} again {job}"] = row
    return rows


def parse_accounts(output: str, prefix: str) -> dict[str, str]:
    """States by job id. The name is checked, since sacct can show an older job of the same id."""
    rows = [line.split("|", 2) for line in output.splitlines()]
    return {row[0]: row[1].partition(" ")[0] for row in rows if len(row) == 3 and row[2].startswith(prefix)}


def parse_time(text: str) -> float | None:
    """Seconds, from any of Slurm's forms. None is no limit."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", text.strip())
    if not found:
        return None
    parts = [int(part) for part in found.groups()[1:] if part is not None]
    scales = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return (
        float(int(found[1] or 0) * 86400 + sum(part * scale for part, scale in zip(parts, scales, strict=False)))
        or None
    )


def parse_partitions(output: str) -> list[Json]:
    """One entry for each kind of node in each partition."""
    kinds = []
    for line in output.splitlines():
        cells = line.strip().split("|")
        if len(cells) != 7 or not cells[2].rstrip("+").isdigit():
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
    rows = [row for line in output.splitlines() if len(row := line.strip().split("|")) == 3]
    working = ("idle", "mixed", "allocated", "completing")
    return {node for nodes, up, state in rows if up != "up" or state not in working for node in nodes_in(nodes)}


def parse_config(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+)\s+= (.*)$", output))


def cause_of_end(state: str, console: bytes, tasks: int) -> tuple[str, str]:
    """The cause to give the tasks of a job that ended without its agent's last word."""
    if state == "OUT_OF_MEMORY" or re.search(rb"oom[-_]kill event|[Ee]xceeded (job )?memory limit", console):
        # With several tasks there is no telling which one it was.
        return "oom" if tasks == 1 else "node_lost", "Slurm killed its job for using too much memory"
    if state == "PREEMPTED" or b"DUE TO PREEMPTION" in console or b"DUE TO JOB REQUEUE" in console:
        return "preempted", "Slurm preempted its job"
    if state in ("TIMEOUT", "DEADLINE") or b"DUE TO TIME LIMIT" in console:
        return "preempted", "its allocation ended"
    return "node_lost", f"Slurm says that its job is {state}" if state else "its job left the queue"


def nodes_in(text: str) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError:
        return []
