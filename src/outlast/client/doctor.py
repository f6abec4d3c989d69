"""Checks a site from one of its nodes, by running a real task there."""

from __future__ import annotations

import json
import os
import resource
import shlex
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..agent import probe
from ..base.errors import OutlastError
from ..base.records import Json, replace_file
from ..base.taskid import format_id
from ..base.text import duration
from ..protocol.gateway import Say
from ..protocol.plan import Site, Stage
from ..protocol.resources import Resources
from ..store.history import History
from .sites import errand, plan_for

OK, WARNING, PROBLEM = "ok", "warning", "problem"
_LONGEST_FILE_DELAY = 60.0
_FEWEST_OPEN_FILES, _FEWEST_PROCESSES = 1024, 512


class Check(NamedTuple):
    """One line of `doctor`. These fields are in its JSON."""

    name: str
    result: str
    detail: str
    remedy: str = ""


def examine(site: Site, parent: str | None, patience: float, say: Say) -> list[Check]:
    try:
        findings, trouble = _probe(site, parent, patience, say)
    except OutlastError as error:
        findings, trouble = [], [str(error)]
    checks = [Check("start a task", PROBLEM, text) for text in trouble]
    for found in findings:
        prefix = f"{found['node']}: " if len(findings) > 1 else ""
        checks += (check._replace(name=prefix + check.name) for check in _judge(site, found))
    return checks + list(_login_checks(site))


def _probe(site: Site, parent: str | None, patience: float, say: Say) -> tuple[list[Json], list[str]]:
    stage = Stage("doctor", infra_retries=1, folder=os.getcwd(), resources=Resources(time=180))
    sbatch = ["sbatch", "--test-only", "--time=1", *site.options] if site.backend == "slurm" else []
    plan = plan_for("doctor", [stage], site)
    folder = os.path.abspath(os.path.join(parent or os.path.join(".outlast", "errands"), f"doctor-{plan.session}"))
    stage.tasks = {
        format_id("doctor", {"host": host} if host else {}): {
            "resources": stage.resources._replace(host=host or None).to_json(),
            "literal": True,
            "module": ["outlast.agent.probe", folder, *sbatch],
        }
        for host in site.hosts or [""]
    }
    deadline = time.monotonic() + patience
    with errand(plan, parent, say) as session:
        ready, answer = (os.path.join(folder, name) for name in (probe.READY, probe.ANSWER))
        replace_file(ready, b"")
        session.start()
        for summary in session.follow():
            with open(ready) as file:
                if file.read() and not os.path.exists(answer):
                    replace_file(answer, b"")
            if time.monotonic() > deadline:
                waits = "".join(f" It waits for {why}." for why in summary.waiting_for)
                return [], [f"No node ran the check within {duration(patience)}.{waits} Try a longer --timeout."]
        history, findings, trouble = History(session.folder), [], list(summary.problems)
        for attempt in (each for task in range(len(history.state.ids)) for each in history.attempts(task)[-1:]):
            if attempt.succeeded:
                findings.append(json.loads(history.logs(attempt)[0].tail().splitlines()[-1]))
            else:
                trouble.append(f"On {attempt.node}: {attempt.why}. {' '.join(attempt.tail[-1:])}")
    return findings, trouble


def _judge(site: Site, found: Json) -> Iterator[Check]:
    yield Check("start a task", OK, f"it ran on {found['node']}")
    yield Check("Python", OK, f"{found['python']} on the node")
    if site.health:
        yield Check("health", OK, f"{shlex.quote(site.health)} passed")
    if not found["shared"]:
        remedy = "Nothing, unless a task reads another's $OUTLAST_TASK_DIR; then put --dir on a shared filesystem."
        yield Check("shared folder", WARNING, "the host does not see the run folder", remedy)
    else:
        delay = found["delay"]
        if delay is None or delay > _LONGEST_FILE_DELAY:
            yield Check(
                "shared folder", PROBLEM, "new files stay hidden for over a minute", "Use another filesystem for --dir."
            )
        else:
            yield Check("shared folder", OK, f"a new file shows on the node after {duration(delay)}")
        remedy = "Put --dir on a filesystem with hard links, such as NFS, Lustre or GPFS."
        yield Check("link()", OK, "works") if found["link"] else Check("link()", PROBLEM, "fails on the node", remedy)
    is_tight = 0 <= found["open_files"] < _FEWEST_OPEN_FILES or 0 <= found["processes"] < _FEWEST_PROCESSES
    amounts = ("unlimited" if found[key] < 0 else f"{found[key]:,}" for key in ("open_files", "processes"))
    limits = "{} open files, {} processes".format(*amounts)
    yield (
        Check("limits", WARNING, limits, "Raise `ulimit -n` and `ulimit -u`, or use -j.")
        if is_tight
        else Check("limits", OK, limits)
    )
    scratch = f"{found['scratch_gb']} GB free for shards"
    yield (
        Check("scratch", OK, scratch)
        if found["scratch_gb"] >= 1
        else Check("scratch", WARNING, scratch, "Set TMPDIR to a larger disk.")
    )
    yield Check(
        "tools", OK, f"found {', '.join(found['tools']) or 'none'} of nvidia-smi, dcgmi and py-spy; each is optional"
    )
    if found.get("cannot_submit"):
        remedy = "If the login node dies, the run finishes what fits and stops. Run it again then."
        yield Check("nodes can submit", WARNING, f"no: {found['cannot_submit']}", remedy)
    elif "cannot_submit" in found:
        yield Check("nodes can submit", OK, "yes, so a run outlives the login node")


def _login_checks(site: Site) -> Iterator[Check]:
    if (seconds := resource.getrlimit(resource.RLIMIT_CPU)[0]) > 0:
        remedy = "Nothing on Slurm, where a node takes over. Elsewhere, run again if the run stops."
        yield Check("limits here", WARNING, f"a process is killed after {duration(seconds)} of CPU", remedy)
    if site.backend != "slurm" or site.allocation:
        return
    from ..backends.slurm import client

    limits = {kind["partition"]: duration(kind["limit"]) if kind["limit"] else "none" for kind in site.survey["kinds"]}
    times = ", ".join(f"{name} {limit}" for name, limit in limits.items())
    yield Check("Slurm's limits", OK, f"arrays of {site.survey['max_array']:,}; time limits: {times}")
    reply = client.call(["sacct", "--noheader", "--allocations", "--starttime=now-1minutes", "--format=JobID"])
    yield Check("accounting", OK, f"off ({reply.words}); outlast does not need it" if reply.code else "on")
