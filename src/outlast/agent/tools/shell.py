"""`outlast shell` on the node: bash, started as an attempt of the task would be. Run as `shell FOLDER`."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile

from ...base.io import records
from ...base.process.signals import shell_status
from ...protocol.body import Script
from ...protocol.messages import ORDER, PASSED_ENV, Gang, ShellOrder, StageSpec, TaskExtras
from ...protocol.programs import MARK, RUN_SCRIPT, SCRIPT
from ...rundir.paths import AgentFolder
from ..launch.environment import Environment
from ..launch.launch import Launch
from ..launch.rendezvous import Ports
from ..launch.work import StageSetup, Work
from ..node.scratch import Scratch
from ..schedulers.registry import job_for, node_name


def _script(spec: StageSpec, own: str, task_id: str) -> str:
    """`setup` runs in the shell itself, so that its functions are there, and a line of it that fails ends nothing."""
    if not sys.stdin.isatty():
        return f"set +e +o pipefail\n{spec.setup}\nsource <(cat)"
    lines = [spec.setup, f"shell_of={shlex.quote(task_id)}", "PS1='$shell_of \\h:\\W\\$ '", "unset HISTFILE"]
    lines += [] if spec.body.has_own_job else [f"history -s -- {shlex.quote(own.strip())}"]
    return f"exec bash --rcfile <(printf '%s\\n' {shlex.join(lines)}) -i"


def _launch(order: ShellOrder, folder: AgentFolder, scratch: Scratch) -> Launch:
    setup, task, size = order.setup, order.task, order.size
    job = job_for(setup)
    share, name = job.share(), node_name(setup.node)
    environment, extras = Environment(job, folder, scratch, name, share), task.extras or TaskExtras()
    if order.needs:
        environment.store(order.needs)
    script, port = _script(order.spec, extras.run or order.spec.run, task.id), Ports().take(0)
    nodes = job.nodes() if size.nodes > 1 else []
    gang = Gang(0, nodes, name, port) if nodes else None
    body = order.spec.body if order.spec.body.has_own_job else Script()
    spec = dataclasses.replace(order.spec, setup="", run=script, checkpoint=None, body=body)
    extras = dataclasses.replace(extras, run=None, module=None, gang=gang)
    work = Work(task.task, task.attempt, task.id, extras, StageSetup(spec), size)
    files = environment.make_files(work, "shell", None)
    launch = environment.launch(work, "shell", share.gpus[: size.gpus_for(1)], files, port, lambda _: None)
    if spec.body.has_own_job:  # whose output would go to its files
        launch.starts[0].env[SCRIPT] = f"{setup.script_setup}\n{script}"
        launch.starts[0].argv[:] = ["bash", "--norc", "-c", RUN_SCRIPT]
    return launch


def main() -> None:
    folder = AgentFolder(sys.argv[1])
    order = ShellOrder.from_json(records.Tail(os.path.join(folder.path, ORDER)).read()[0])
    with contextlib.suppress(FileNotFoundError), open(os.path.join(folder.path, PASSED_ENV)) as file:
        os.environ.update(json.load(file))
        os.unlink(file.name)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM):  # they are the shell's, and we clear up after it
        signal.signal(number, lambda *_: None)
    try:
        with tempfile.TemporaryDirectory(prefix="outlast-shell-") as temporary:
            launch = _launch(order, folder, Scratch(os.path.join(temporary, "scratch")))
            argv, env, _ = launch.starts[0]
            del env[MARK]  # or the run would take it for what a task has left
            code = subprocess.run(argv, env=env, cwd=launch.folder).returncode
    except OSError as error:
        sys.exit(f"outlast: the shell could not start: {error}")
    finally:
        shutil.rmtree(folder.path, ignore_errors=True)
    sys.exit(shell_status(code))
