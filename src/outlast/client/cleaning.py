"""Deleting a run, and what of the user's would go with it."""

from __future__ import annotations

import glob
import os
import shutil
from collections.abc import Iterator

from ..agent.launch.places import TASK_DIR, declared_outputs, workdir_of
from ..base.compact.spans import from_spans
from ..base.errors import OutlastError
from ..base.process import procs
from ..formats.urls import is_url
from ..rundir.folder import RunFolder
from ..rundir.lease import Lease, LeaseState
from ..store import registry
from ..store.attempt_files import task_dir
from ..store.replay import replay
from .liveness import Liveness

_LEASE_SECONDS = 30.0
_DELETED = ".deleted-"


def belongings(run: RunFolder) -> dict[str, list[str]]:
    """What tasks and the user have made that lies inside the run folder, by its kind."""
    state, outputs, targets = replay(run), [], []
    for stage in state.every_stage():
        spec = stage.spec
        targets += [shard_set["merge"] for shard_set in stage.shard_sets if shard_set["merge"]]
        targets = [path for path in (*targets, *stage.exports) if not is_url(path)]
        for task in from_spans(stage.known) if spec.outputs else ():
            values = state.params(task) | {TASK_DIR: task_dir(run, state, task) or ""}
            folder = workdir_of(spec.folder, spec.workdir, values)
            outputs += [os.path.join(folder, path) for path in declared_outputs(spec.outputs, values)]
    found = {
        "task folder": [path for path in _listed(run.tasks) if os.path.isfile(path) or _listed(path)],
        "output": [path for path in dict.fromkeys(outputs) if _is_inside(path, run)] + _listed(run.output("")),
        "merge target": [path for path in targets if _is_inside(path, run)],
    }
    named = {os.path.realpath(path) for paths in found.values() for path in paths}
    found["other file"] = [path for path in run.strangers() if os.path.realpath(path) not in named]
    return {kind: paths for kind, paths in found.items() if paths}


def delete(run: RunFolder) -> str | None:
    """It takes the lease first, so that no `run` can start there meanwhile.

    Returns the folder of what could not be deleted, if there is any. On NFS, a file that is open cannot be.
    """
    liveness = Liveness(run)
    state = liveness.lease_state()
    check_not_live(run, liveness, state)
    if not Lease.acquire(run.leases, liveness.lease, _LEASE_SECONDS, procs.identity(os.getpid())):
        raise OutlastError(f"{run.shown} has just been started again, so it is kept.")
    real = os.path.realpath(run.path)
    doomed = os.path.join(os.path.dirname(real), f"{_DELETED}{os.urandom(4).hex()}")
    os.rename(real, doomed)  # at once, so that it is never seen half gone
    os.unlink(RunFolder(doomed).marker)
    if os.path.islink(run.path):
        os.unlink(run.path)
    registry.forget(run.path)
    shutil.rmtree(doomed, ignore_errors=True)
    return doomed if os.path.exists(doomed) else None


def delete_remains(parent: str) -> None:
    """Of the runs that `delete` has left in this folder."""
    for path in glob.glob(os.path.join(glob.escape(parent), _DELETED + "[0-9a-f]" * 8)):
        shutil.rmtree(path, ignore_errors=True)


def check_not_live(run: RunFolder, liveness: Liveness, state: LeaseState | None = None) -> None:
    for inner in _runs_within(run):
        if Liveness(inner).summary().is_live:
            raise OutlastError(f"{run.shown} holds {inner.shown}, which is live, so it is kept. Wait for that one.")
    summary = liveness.summary(state)
    if summary.is_live:
        raise OutlastError(f"{run.shown} is live, so it is kept. Wait for it, or stop it with `outlast cancel`.")
    if summary.unconfirmed or (summary.reason is None and summary.nodes):
        raise OutlastError(f"Tasks of {run.shown} may still be running, so it is kept. `outlast cancel` checks.")


def _runs_within(run: RunFolder) -> Iterator[RunFolder]:
    """Such as one that a task has started in its own folder."""
    for folder, folders, files in os.walk(run.path):
        if folder != run.path and "run.json" in files and {"journal", "leases"} <= set(folders):
            yield RunFolder.open(folder)


def _listed(folder: str) -> list[str]:
    return sorted(os.path.join(folder, name) for name in os.listdir(folder)) if os.path.isdir(folder) else []


def _is_inside(path: str, run: RunFolder) -> bool:
    return os.path.lexists(path) and os.path.realpath(path).startswith(os.path.realpath(run.path) + os.sep)
