"""`outlast shell`: what an attempt of a task would get, for a person. The run itself is told nothing."""

from __future__ import annotations

import dataclasses
import os
import shutil
import signal
import subprocess
import sys

from ..backends import gateway_for
from ..backends.gateway import Say
from ..backends.slurm import commands as slurm
from ..backends.slurm import current_job
from ..backends.ssh.shell import shell_command
from ..base.errors import OutlastError
from ..base.io import records
from ..core.provision.batch.cluster import JOBS, ClusterTopology
from ..core.provision.batch.packing import TaskGroup
from ..core.provision.batch.sizing import size_jobs
from ..core.provision.batch.tuning import USUAL_WALLTIME
from ..core.state.records import SUCCEEDED
from ..protocol import messages
from ..protocol.messages import ORDER, ShellOrder
from ..protocol.plan import Site
from ..protocol.programs import python_command
from ..store.history import History
from ..store.orders import TaskOrders, setup_for
from .target import Target


def open_shell(history: History, task: int, say: Say) -> int:
    """Returns its exit status."""
    run, state, site = history.folder, history.state, history.state.plan.site
    if site.allocation not in (None, current_job()):  # that job is over, or not at hand
        site = dataclasses.replace(site, allocation=None)
        site.survey = gateway_for(site).survey(say)
    host = _host_for(history, task) if site.is_remote else ""
    folder, is_terminal = run.agent(f"shell-{os.urandom(4).hex()}").path, sys.stdin.isatty()
    argv, env = [*python_command(sys.executable, "outlast.agent.tools.shell"), folder], dict(os.environ)
    try:
        records.make_folders(folder)
        records.replace_file(os.path.join(folder, ORDER), records.encode(_order(history, task, site, host).to_json()))
        if host:
            argv = shell_command(site, host, run, folder, state.spec(task).code, is_terminal)
        elif site.allocation:
            argv = [*slurm.step_in_allocation(state.size(task), is_terminal), *argv]
        elif site.backend == "slurm":
            argv, env = [*_allocate(history, task, site, is_terminal), *argv], slurm.clean_environment(env)
        signal.signal(signal.SIGINT, lambda *_: None)  # it is for the shell, or for salloc while that waits
        return subprocess.run(argv, env=env, cwd=site.folder if os.path.isdir(site.folder) else None).returncode
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _order(history: History, task: int, site: Site, host: str) -> ShellOrder:
    state, size = history.state, history.state.size(task)
    orders, split = TaskOrders(history.folder, state, history.dependencies), state.details_of(task).get("piece")
    if state.lacks_values(task):
        raise OutlastError(f"{state.ids[task]} has no values yet, since it has not started. Name a trial that has.")
    if state.spec(task).shards_from:
        if any(state.status[each] != SUCCEEDED for each in history.dependencies.sources(task)):
            raise OutlastError(f"{state.ids[task]} has no input yet, since the shard that makes it has not succeeded.")
        split = orders.output_above(task)
    extras, needs = orders.extras(task, split), orders.needs_file(task)
    extras.needs = needs.name if needs else None
    setup = dataclasses.replace(setup_for(history.folder, state, gateway_for(site)), node=host, mem=size.mem or 0)
    order = messages.TaskOrder(task, state.attempts[task] + 1, state.ids[task], extras)
    return ShellOrder(setup, messages.StageSpec.of(state.spec(task)), size, order, needs)


def _host_for(history: History, task: int) -> str:
    """Where it last ran, since its files may be there."""
    state = history.state
    last = [attempt.node for attempt in history.attempts(task)[-1:] if attempt.node in state.plan.site.hosts]
    sound = [host for host in state.plan.site.hosts if host not in state.node_history.out_of_service]
    return state.size(task).host or (last or sound or state.plan.site.hosts)[0]


def _allocate(history: History, task: int, site: Site, is_terminal: bool) -> list[str]:
    state = history.state
    spec, size = state.spec(task), state.size(task)
    own = site.stages.get(spec.name, {}) | {"mode": JOBS}
    cluster = Target(dataclasses.replace(site, stages={spec.name: own})).topology
    assert isinstance(cluster, ClusterTopology)
    request = size_jobs(cluster, spec, TaskGroup(size, 1)).request
    seconds = min(request.seconds, max(size.time or 0, USUAL_WALLTIME))
    avoided = tuple(name for name in state.node_history.out_of_service if name != size.host)
    request = request._replace(seconds=seconds, exclude=avoided, label=state.plan.name)
    return slurm.salloc(request, is_terminal)
