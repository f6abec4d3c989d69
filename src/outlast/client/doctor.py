"""Checks a site from one of its nodes, by running a real task there."""

from __future__ import annotations

import dataclasses
import getpass
import glob
import json
import os
import re
import resource
import shlex
import subprocess
import time
from collections.abc import Iterator
from typing import NamedTuple

from ..agent.tools import probe
from ..backends import gateway_for
from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..base.io.records import Json, replace_file
from ..base.taskid import format_id
from ..base.text import duration, plural, some_of
from ..protocol.facts import JobOrdered
from ..protocol.plan import Need, Site, Stage
from ..protocol.resources import Resources
from ..store.history import History
from .control import Session
from .everywhere import LONGEST_TIME_REQUEST, Patience, hosts_for, run_on_each
from .sites import ad_hoc_folder, ad_hoc_run, plan_for

OK, WARNING, PROBLEM = "ok", "warning", "problem"
_LONGEST_FILE_DELAY = 60.0
_TASKS_TO_FILL_A_NODE = 512
_MOST_NODES = 256  # whose health is checked
_NEXT_NODE_SECONDS = 30.0  # to wait for one more of them to be free
_FEWEST_OPEN_FILES, _FEWEST_PROCESSES = 1024, 512
_FOLDERS = ("/usr/lib/systemd", "/run/systemd", "/etc/systemd")  # the later win
_SECONDS = 5


class Check(NamedTuple):
    """One line of `doctor`. These fields are in its JSON."""

    name: str
    result: str
    detail: str
    remedy: str = ""


class _Visit(NamedTuple):
    """What came of running the probe."""

    findings: list[Json]
    trouble: list[str]
    was_refused: bool = False  # by the scheduler
    job: JobOrdered | None = None  # that it ran in
    notes: tuple[str, ...] = ()


def examine(site: Site, parent: str | None, patience: float, say: Say) -> list[Check]:
    visit, checks = _visit(site, Resources(), parent, patience, say), []
    if visit.was_refused and any(kind["gpus"] for kind in site.survey.get("kinds", ())):
        with_gpu = _visit(site, Resources(gpus=1), parent, patience, say)
        if with_gpu.findings:
            remedy = "Give every stage `gpus`, or other `options` under the site's `stages`."
            checks.append(Check("jobs without a GPU", WARNING, visit.trouble[0].splitlines()[0], remedy))
            visit = with_gpu
    checks += [Check("start a task", PROBLEM, text) for text in visit.trouble]
    for found in visit.findings:
        prefix = f"{found['node']}: " if len(visit.findings) > 1 else ""
        checks += (check._replace(name=prefix + check.name) for check in _judge(site, found))
    if site.backend == "slurm" and not site.allocation:
        checks += _slurm_checks(site, visit)
        if site.health and visit.job:
            checks += _health_of_every_node(site, Resources(gpus=min(1, visit.job.capacity.gpus)), parent, patience)
    return checks + list(_login_checks())


def _visit(site: Site, size: Resources, parent: str | None, patience: float, say: Say) -> _Visit:
    stage = Stage("doctor", infra_retries=1, folder=os.getcwd(), resources=size)
    sbatch = ["sbatch", "--test-only", "--time=1", *site.options] if site.backend == "slurm" else []
    sbatch += ["--gres=gpu:1"] if size.gpus else []
    plan = plan_for("doctor", [stage], site)
    if site.backend == "slurm" and not site.allocation and not size.gpus:
        plan.stages.append(_more_work())
        plan.site = dataclasses.replace(site, nodes=1)
    folder = os.path.abspath(ad_hoc_folder(plan, parent))
    stage.tasks = {
        format_id("doctor", {"host": host} if host else {}): {
            "resources": size._replace(host=host or None).to_json(),
            "literal": True,
            "module": ["outlast.agent.tools.probe", folder, os.getcwd(), *sbatch],
        }
        for host in site.hosts or [""]
    }
    try:
        with ad_hoc_run(plan, parent, say) as session:
            return _follow(session, folder, patience, say)
    except OutlastError as error:
        return _Visit([], [str(error)], was_refused=True)


def _more_work() -> Stage:
    """It follows the probe, so that the job is asked for as a real run's is: as large and as long as may be."""
    tasks = [str(number) for number in range(_TASKS_TO_FILL_A_NODE)]
    return Stage("more", run=":", needs=[Need("doctor")], matrix=[{"i": tasks}], folder=os.getcwd())


def _follow(session: Session, folder: str, patience: float, say: Say) -> _Visit:
    """Run the probe. Once it is ready, a new file is made here, and it times how long that stays hidden."""
    deadline, tells_from = time.monotonic() + patience, time.monotonic() + _SECONDS
    ready, answer = (os.path.join(folder, name) for name in (probe.READY, probe.ANSWER))
    replace_file(ready, b"")
    session.start()
    told = set[str]()
    for summary in session.follow():
        waits = [f"Waiting for {why}." for why in summary.waiting_for if time.monotonic() > tells_from]
        for line in (line for line in [*summary.notes, *waits] if line not in told):
            told.add(line)
            say(line)
        with open(ready) as file:
            if file.read() and not os.path.exists(answer):
                replace_file(answer, b"")
        if summary.stages and summary.stages[0].counts.succeeded == summary.stages[0].counts.total > 0:
            break
        if time.monotonic() > deadline:
            reasons = "".join(f" It waits for {why}." for why in summary.waiting_for)
            return _Visit([], [f"No node ran the check within {duration(patience)}.{reasons} Try a longer --timeout."])
    history, findings, trouble, job = History(session.folder), [], list(summary.problems), None
    state = history.state
    probes = state.stages["doctor"].members if "doctor" in state.stages else ()
    for attempt in (each for task in probes for each in history.attempts(task)[-1:]):
        if attempt.succeeded:
            findings.append(json.loads(history.logs(attempt)[0].tail().splitlines()[-1]))
            job = state.jobs[state.agent(attempt.agent).job].order
        else:
            trouble.append(f"On {attempt.node}: {attempt.why}. {' '.join(attempt.tail[-1:])}")
    reached_no_node = not state.node_history.out_of_service and not any(state.attempts)
    return _Visit(findings, trouble, bool(trouble) and reached_no_node, job, tuple(summary.notes))


def _judge(site: Site, found: Json) -> Iterator[Check]:
    yield Check("start a task", OK, f"it ran on {found['node']}")
    yield Check("Python", OK, f"{found['python']} on the node")
    if site.health:
        yield Check("health", OK, f"{shlex.quote(site.health)} passed")
    if not found["has_project"]:
        remedy = "Copy or mount the project there, or give the recipe's scripts and inputs by their paths on the host."
        yield Check("project folder", WARNING, f"the host has no {os.getcwd()}, so tasks start at home", remedy)
    yield from _shared_folder_checks(found)
    yield _limits_check(found)
    yield _scratch_check(found)
    yield Check(
        "tools", OK, f"found {', '.join(found['tools']) or 'none'} of nvidia-smi, dcgmi and py-spy; each is optional"
    )
    if found.get("cannot_submit"):
        remedy = "If the login node dies, the run stops when its running jobs end. Then run it again."
        yield Check("nodes can submit", WARNING, f"no: {found['cannot_submit']}", remedy)
    elif "cannot_submit" in found:
        yield Check("nodes can submit", OK, "yes, so a run outlives the login node")


def _shared_folder_checks(found: Json) -> Iterator[Check]:
    if not found["shared"]:
        remedy = "No fix is needed. Task folders are copied between hosts when they are needed, by way of this machine."
        yield Check("shared folder", WARNING, "the host does not see the run folder", remedy)
        return
    delay = found["delay"]
    if delay is None or delay > _LONGEST_FILE_DELAY:
        remedy = "Use another filesystem for --dir."
        yield Check("shared folder", PROBLEM, "new files stay hidden for over a minute", remedy)
    else:
        yield Check("shared folder", OK, f"a new file shows on the node after {duration(delay)}")
    if found["link"]:
        yield Check("link()", OK, "works")
    else:
        remedy = "Put --dir on a filesystem with hard links, such as NFS, Lustre or GPFS."
        yield Check("link()", PROBLEM, "fails on the node", remedy)


def _limits_check(found: Json) -> Check:
    files, processes = ("unlimited" if found[key] < 0 else f"{found[key]:,}" for key in ("open_files", "processes"))
    detail = f"{files} open files, {processes} processes"
    if 0 <= found["open_files"] < _FEWEST_OPEN_FILES or 0 <= found["processes"] < _FEWEST_PROCESSES:
        return Check("limits", WARNING, detail, "Raise `ulimit -n` and `ulimit -u`, or use -j.")
    return Check("limits", OK, detail)


def _scratch_check(found: Json) -> Check:
    detail = f"{found['scratch_gb']} GB free for shards"
    if found["scratch_gb"] < 1:
        return Check("scratch", WARNING, detail, "Set TMPDIR to a larger disk.")
    return Check("scratch", OK, detail)


def _slurm_checks(site: Site, visit: _Visit) -> Iterator[Check]:
    from ..backends.slurm import client

    limits = {kind["partition"]: duration(kind["limit"]) if kind["limit"] else "none" for kind in site.survey["kinds"]}
    times = ", ".join(f"{name} {limit}" for name, limit in limits.items()) or "sinfo does not tell"
    yield Check("Slurm's limits", OK, f"arrays of {site.survey['max_array']:,}; partitions' time limits: {times}")
    if job := visit.job:
        size = Resources(job.capacity.cpus, gpus=job.capacity.gpus, time=job.walltime)
        yield Check("a real job", OK, " ".join([f"Slurm started one that asked for {size.describe()}.", *visit.notes]))
    reply = client.call(["sacct", "--noheader", "--allocations", "--starttime=now-1minutes", "--format=JobID"])
    yield Check("accounting", OK, f"off ({reply.words}); outlast does not need it" if reply.code else "on")


def _health_of_every_node(site: Site, size: Resources, parent: str | None, patience: float) -> Iterator[Check]:
    """A node that others have filled is not waited for."""
    hosts, out_of_service = hosts_for(site, size), gateway_for(site).nodes_out_of_service()
    if not (working := [host for host in hosts if host not in out_of_service]):
        return
    waits = Patience(patience, for_the_next=_NEXT_NODE_SECONDS)
    size = size._replace(time=min(patience, LONGEST_TIME_REQUEST))
    try:
        answers = run_on_each(site, working[:_MOST_NODES], size, ":", parent, waits, lambda _: None)
    except OutlastError as error:
        yield Check("health everywhere", WARNING, f"not checked: {error}")
        return
    passed = [host for host, answer in answers.items() if answer.exit_code == 0]
    failed = {host: answer.error for host, answer in answers.items() if answer.error}
    for host, why in failed.items():
        yield Check(f"{host}: health", PROBLEM, why, "Fix the node or the check. Runs quarantine such a node.")
    if unseen := sorted(set(hosts).difference(passed, failed)):
        detail = f"passed on {plural(len(passed), 'node')}; not checked on {some_of(unseen)}"
        yield Check(
            "health everywhere", WARNING, detail, "If they are only busy, do nothing. A run checks each node first."
        )
    elif not failed:
        yield Check("health everywhere", OK, f"passed on {plural(len(passed), 'node')}")


def _login_checks() -> Iterator[Check]:
    takeover = "On Slurm, do nothing, since a node takes over."
    if (seconds := resource.getrlimit(resource.RLIMIT_CPU)[0]) > 0:
        remedy = f"{takeover} Elsewhere, run again if the run stops."
        yield Check("limits here", WARNING, f"a process is killed after {duration(seconds)} of CPU", remedy)
    if kills_at_logout():
        remedy = f"{takeover} Elsewhere, `loginctl enable-linger`, and run under `systemd-run --user --scope`."
        yield Check("logging out", WARNING, "systemd's KillUserProcesses kills the coordinator then", remedy)


def kills_at_logout(folders: tuple[str, ...] = _FOLDERS) -> bool:
    """Whether systemd kills what a user leaves running, even in a new session. Without logind, its files are read."""
    text = _ask_logind() or "\n".join(map(_read, _files(folders)))
    keys = dict(re.findall(r"(?m)^[ \t]*(Kill\w+)[ \t]*=[ \t]*(.*?)[ \t]*$", text))
    user, only = getpass.getuser(), keys.get("KillOnlyUsers", "").split()
    if user in keys.get("KillExcludeUsers", "").split():
        return False
    return user in only if only else keys.get("KillUserProcesses", "").lower() in ("yes", "true", "on", "1")


def _ask_logind() -> str:
    try:
        done = subprocess.run(["loginctl", "show-session"], capture_output=True, text=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if "KillUserProcesses" in done.stdout else ""


def _files(folders: tuple[str, ...]) -> list[str]:
    drop_ins = [path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/logind.conf.d/*.conf")]
    return [*(f"{folder}/logind.conf" for folder in folders), *sorted(drop_ins, key=os.path.basename)]


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
