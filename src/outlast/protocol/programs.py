"""How one part of outlast starts another, and how their processes are recognised.

Queued jobs and stored plans hold these command lines, so the modules named here keep their names and arguments.
"""

from __future__ import annotations

import functools
import os
import signal

from ..base.process import procs

MARK = "OUTLAST_MARK"  # RUN/AGENT/ATTEMPT, in the environment of every process of a task
PEER = "OUTLAST_PEER"  # the run's id, in the environment of its coordinators and agents
# By which NVIDIA's, AMD's and Intel's runtimes are told their GPUs. The first that is set names them.
GPU_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
)
# A side command reaches bash in this variable. On its command line, other users could read a token in it with `ps`.
SCRIPT = "OUTLAST_SCRIPT"
RUN_SCRIPT = f'eval "unset {SCRIPT}; ${SCRIPT}"'
# A process of a task takes this name to have the agent end that task, in place of cancelling the whole job.
CANCELS_ITS_TASK = "outlast-scancel"  # Linux allows 15 characters
# Slurm sends this to an agent in place of a batch script's --signal. Unlike most, it is harmless without a handler.
TIME_IS_ENDING = signal.SIGURG
SERVICE_URL, SERVICE_PORT, SERVICE_KEY = "OUTLAST_SERVICE_URL", "OUTLAST_SERVICE_PORT", "OUTLAST_SERVICE_KEY"
SERVERS_KEYS = ("VLLM_API_KEY", "LLAMA_API_KEY")  # in which vLLM and llama.cpp look for theirs
ON_VACANCY = "vacancy"  # in place of the lease for a coordinator to succeed
AWAIT_ARGUMENTS = "--await"
ACQUIRED = "acquired"  # what a coordinator prints, for the command that started it, once it has the lease
# A job may lack the loader's path that our Python needs, as after --export=NONE or `module purge`. So that is added
# until Python has started, and then put back as it was, for whatever the program starts.
_ADD_LIBRARIES = (
    "set +p; OUTLAST_LIBRARIES=${LD_LIBRARY_PATH+=$LD_LIBRARY_PATH} "
    'LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$0 exec "$@"'
)
_WITH_LIBRARIES = ("/bin/bash", "--norc", "-p", "-c", _ADD_LIBRARIES)
_RESTORE_LIBRARIES = (
    "import os; del os.environ['LD_LIBRARY_PATH']; was = os.environ.pop('OUTLAST_LIBRARIES'); "
    "os.environ.update({'LD_LIBRARY_PATH': was[1:]} if was else {})"
)


def python_command(python: str, module: str, isolated: bool = True, root: str = "") -> list[str]:
    """Run one of our modules, by default from where this code is, with nothing of the current folder on the path."""
    # Importing makes no garbage, and collecting would add a fifth to its time.
    load = f"gc.disable(); from {module} import main; gc.freeze(); gc.enable()"
    code = f"import gc, sys; sys.path[:1] = [sys.argv.pop(1)]; {load}; main()"
    argv = [python, *(["-ES"] if isolated else []), "-c"]
    if libraries := _own_libraries():
        return [*_WITH_LIBRARIES, libraries, *argv, f"{_RESTORE_LIBRARIES}; {code}", root or code_root()]
    return [*argv, code, root or code_root()]


@functools.cache
def _own_libraries() -> str:
    """The loader's path as this process started with it. Its Python may not start without that."""
    path = procs.variable(os.getpid(), "LD_LIBRARY_PATH") or ""
    return ":".join(dict.fromkeys(filter(None, path.split(":"))))


def guest_arguments(root: str, module: str) -> list[str]:
    """The same for a Python of the user's choice, which must find nothing but us in `root`."""
    load = f"sys.path.insert(0, sys.argv.pop(1)); import outlast; del sys.path[0]; from {module} import main"
    return ["-c", f"import sys; sys.path = list(filter(None, sys.path)); {load}; main()", root]


@functools.cache
def code_root() -> str:
    """The folder, or the bundle, that we were imported from."""
    return os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def agent_command(python: str) -> list[str]:
    """Its one argument, the agent's folder, is still to be added."""
    return python_command(python, "outlast.agent.guardian")


def coordinator_command(python: str, run_folder: str, after: int | str, host: str | None = None) -> list[str]:
    """`host` is the agent or the standby job that starts it, if one does."""
    argv = [*python_command(python, "outlast.coordinator.main", isolated=False), run_folder, str(after)]
    return [*argv, f"--host={host}"] if host else argv


def waiting_coordinator_command(python: str, folder: str) -> list[str]:
    """It reads those arguments from its input. The folder only tells, in `ps`, where it was started."""
    return [*python_command(python, "outlast.coordinator.main", isolated=False), AWAIT_ARGUMENTS, folder]
