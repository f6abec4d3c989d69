"""One script, run once on each of a site's hosts."""

from __future__ import annotations

import math
import os
import time
from typing import NamedTuple

from ..backends.gateway import Say
from ..base.errors import OutlastError
from ..base.taskid import format_id
from ..core.state.records import FAILED, SUCCEEDED
from ..protocol.causes import NodeState
from ..protocol.plan import Site, Stage
from ..protocol.resources import Resources
from ..store.history import History
from .sites import ad_hoc_run, plan_for
from .target import Target

_MOST_BYTES = 1 << 20
LONGEST_TIME_REQUEST = 600.0  # seconds, which nearly every site grants


class HostAnswer(NamedTuple):
    """What came of it on one host. With no exit code and no error, the host did not answer in time."""

    exit_code: int | None
    output: str
    error: str | None


class Patience(NamedTuple):
    """Seconds to wait for the hosts' answers."""

    in_all: float
    for_the_next: float = math.inf  # since the latest answer


def hosts_for(site: Site, size: Resources) -> list[str]:
    return sorted(Target(site).topology.eligible(Stage("each"), size))


def run_on_each(
    site: Site, hosts: list[str], size: Resources, script: str, parent: str | None, patience: Patience, say: Say
) -> dict[str, HostAnswer]:
    site.mode, site.nodes_per_job = "jobs", 1
    stage = Stage("each", run=script, infra_retries=0, folder=os.getcwd(), resources=size)
    stage.tasks = {
        format_id("each", {"host": host}): {"resources": size._replace(host=host).to_json(), "literal": True}
        for host in hosts
    }
    began = answered_at = time.monotonic()
    answers = 0
    with ad_hoc_run(plan_for("each", [stage], site), parent, say) as session:
        session.start()
        for summary in session.follow():
            now, count = time.monotonic(), summary.counts.succeeded + summary.counts.failed + len(summary.quarantined)
            if count > answers:
                answers, answered_at = count, now
            if now - began > patience.in_all or now - answered_at > patience.for_the_next:
                break
        history = History(session.folder)
        tasks = history.state.stages["each"].members
        if not tasks:
            raise OutlastError(*summary.problems or ["The site has no hosts."])
        return {history.state.params(task)["host"]: _answer(history, task) for task in tasks}


def _answer(history: History, task: int) -> HostAnswer:
    state, attempts = history.state, history.attempts(task)
    output = history.logs(attempts[-1])[0].tail(_MOST_BYTES).decode(errors="replace") if attempts else ""
    if state.status[task] in (SUCCEEDED, FAILED):
        return HostAnswer(attempts[-1].exit_code, output, attempts[-1].why)
    host = state.params(task)["host"]
    unusable = {node.name: node.why for node in state.node_history.in_state(NodeState.QUARANTINED)}
    return HostAnswer(None, output, (unusable | (state.ending.unusable_nodes if state.ending else {})).get(host))
