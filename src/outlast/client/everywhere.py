"""One script, run once on each of a site's hosts."""

from __future__ import annotations

import math
import os
import time
from typing import NamedTuple

from ..backends import gateway_for
from ..backends.gateway import Say
from ..backends.slurm.options import SbatchSizeOptions, option_value, without_option
from ..backends.slurm.replies import nodes_in
from ..base.errors import OutlastError, did_you_mean
from ..base.taskid import format_id
from ..base.text import plural, some_of
from ..core.state.records import FAILED, SUCCEEDED, WAITING
from ..protocol.causes import NodeState
from ..protocol.plan import Site, Stage
from ..protocol.resources import Resources
from ..store.history import History
from .control import Session
from .sites import ad_hoc_run, plan_for
from .target import Target

_MOST_BYTES = 1 << 20
_RECHECK_EVERY = 20.0  # whether the hosts that have not answered are still in service
LONGEST_TIME_REQUEST = 600.0  # seconds, which nearly every site grants


class HostAnswer(NamedTuple):
    """What came of it on one host. With no exit code and no error, the host did not answer in time."""

    exit_code: int | None
    output: str
    error: str | None
    seconds: float = 0

    @property
    def is_silence(self) -> bool:
        return self.exit_code is None and self.error is None


class Patience(NamedTuple):
    """Seconds to wait for the hosts' answers."""

    in_all: float
    for_the_next: float = math.inf  # since the latest answer


def hosts_for(site: Site, size: Resources) -> list[str]:
    return sorted(Target(site).topology.eligible(Stage("each"), size))


class Choice(NamedTuple):
    """Where to run, and with what."""

    hosts: list[str]
    size: Resources
    unfit: dict[str, HostAnswer]  # hosts that were asked for, and cannot run it


def choose(site: Site, named: list[str], gpus: int, say: Say) -> Choice:
    """On Slurm, --nodelist and GPUs among the site's options say the same. The first is taken out of them."""
    if site.backend == "slurm":
        named = named or nodes_in(option_value(site.options, "--nodelist", "-w") or "")
        site.options = without_option(site.options, "--nodelist", "-w")
        gpus = gpus or SbatchSizeOptions(tuple(site.options)).gpus
    size, known = Resources(gpus=gpus), Target(site).topology.node_names
    if unknown := [host for host in named if known and host not in known]:
        raise OutlastError(f'--nodes: the site has no host "{unknown[0]}". {did_you_mean(unknown[0], known)}')
    offered, fitting = hosts_for(site, Resources()), hosts_for(site, size)
    too_few = f"it has fewer than {plural(gpus, 'GPU')}"
    if not named:
        if offered and not fitting:
            raise OutlastError(f"--gpus: no host has {plural(gpus, 'GPU')}. Ask for fewer, or for another partition.")
        if left_out := sorted(set(offered) - set(fitting)):
            say(f"Leaving out {some_of(left_out)}: each has fewer than {plural(gpus, 'GPU')}.")
        return Choice(fitting, size, {})
    elsewhere = "it is not in the partition, or is excluded. Name its own with --option=--partition=NAME"
    unfit = {host: too_few if host in offered else elsewhere for host in named if known and host not in fitting}
    hosts = [host for host in dict.fromkeys(named) if host not in unfit]
    return Choice(hosts, size, {host: HostAnswer(None, "", why) for host, why in unfit.items()})


def run_on_each(
    site: Site, hosts: list[str], size: Resources, script: str, parent: str | None, patience: Patience, say: Say
) -> dict[str, HostAnswer]:
    """A host that the site has taken out of service is not waited for."""
    down = _out_of_service(site, hosts, say)
    answers = dict(down)
    if working := [host for host in hosts if host not in down]:
        site.mode, site.nodes_per_job = "jobs", 1
        stage = Stage("each", run=script, infra_retries=0, folder=os.getcwd(), resources=size)
        stage.tasks = {
            format_id("each", {"host": host}): {"resources": size._replace(host=host).to_json(), "literal": True}
            for host in working
        }
        with ad_hoc_run(plan_for("each", [stage], site), parent, say) as session:
            answers |= _await_answers(session, site, patience, say)
    elif not hosts:
        raise OutlastError("The site has no hosts. Check its partition.")
    return dict(sorted(answers.items()))


def _out_of_service(site: Site, hosts: list[str], say: Say) -> dict[str, HostAnswer]:
    reasons = gateway_for(site).nodes_out_of_service()
    down = {host: reasons[host] for host in hosts if host in reasons}
    for why in dict.fromkeys(down.values()):
        say(f"Not waiting for {some_of([host for host in down if down[host] == why], 8)}. {why}.")
    return {host: HostAnswer(None, "", why) for host, why in down.items()}


def _await_answers(session: Session, site: Site, patience: Patience, say: Say) -> dict[str, HostAnswer]:
    began = answered_at = checked_at = time.monotonic()
    count, down = 0, dict[str, HostAnswer]()
    session.start()
    for summary in session.follow():
        now, counts = time.monotonic(), summary.counts
        if (latest := counts.succeeded + counts.failed + len(summary.quarantined)) > count:
            count, answered_at = latest, now
        if site.is_batch and now - checked_at > _RECHECK_EVERY:
            state, checked_at = History(session.folder).state, now
            waiting = [state.params(task)["host"] for task, status in enumerate(state.status) if status == WAITING]
            down |= _out_of_service(site, [host for host in waiting if host not in down], say)
            if down and not state.assigned and down.keys() >= set(waiting):
                break
        if now - began > patience.in_all or now - answered_at > patience.for_the_next:
            break
    history = History(session.folder)
    if not (tasks := history.state.stages["each"].members):
        raise OutlastError(*summary.problems or ["The site has no hosts."])
    answers = {history.state.params(task)["host"]: _answer(history, task) for task in tasks}
    return {host: down.get(host, each) if each.is_silence else each for host, each in answers.items()}


def _answer(history: History, task: int) -> HostAnswer:
    state, attempts = history.state, history.attempts(task)
    output = history.logs(attempts[-1])[0].tail(_MOST_BYTES).decode(errors="replace") if attempts else ""
    if state.status[task] in (SUCCEEDED, FAILED):
        return HostAnswer(attempts[-1].exit_code, output, attempts[-1].why, attempts[-1].wall or 0)
    host = state.params(task)["host"]
    unusable = {node.name: node.why for node in state.node_history.in_state(NodeState.QUARANTINED)}
    return HostAnswer(None, output, (unusable | (state.ending.unusable_nodes if state.ending else {})).get(host))
