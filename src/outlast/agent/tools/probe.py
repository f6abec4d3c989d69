"""What `doctor` runs on a node. It prints its findings as one line of JSON.

Run as `probe FOLDER PROJECT [SBATCH...]`, where SBATCH is a command that shows whether the node can submit jobs.
"""

from __future__ import annotations

import json
import os
import resource
import shutil
import subprocess
import sys
import time

from ...base.io.records import Json
from ..schedulers.slurm.job import as_outside_a_job

READY, ANSWER = "doctor-ready", "doctor-answer"
PATIENCE = 90.0


def can_link(folder: str) -> bool:
    source, target = (os.path.join(folder, f".link-{os.urandom(4).hex()}") for _ in range(2))
    try:
        with open(source, "w"):
            os.link(source, target)
        os.unlink(target)
    except OSError:
        return False
    finally:
        if os.path.exists(source):
            os.unlink(source)
    return True


def _delay(folder: str) -> float | None:
    """How long a name that this node once found missing stays hidden after the login node creates it."""
    answer = os.path.join(folder, ANSWER)
    os.path.exists(answer)  # so that this node remembers it as missing
    began = time.monotonic()
    with open(os.path.join(folder, READY), "a") as ready:
        ready.write("ready\n")
    while not os.path.exists(answer):
        if time.monotonic() - began > PATIENCE:
            return None
        time.sleep(0.05)
    return round(time.monotonic() - began, 1)


def _why_it_fails(argv: list[str]) -> str | None:
    """None if it succeeds."""
    env = as_outside_a_job()
    try:
        done = subprocess.run(argv, input="#!/bin/sh\n", capture_output=True, text=True, timeout=60, env=env)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return ((done.stderr.strip().splitlines() or ["it failed"])[-1]) if done.returncode else None


def main() -> None:
    folder, project, *sbatch = sys.argv[1:]
    is_shared = os.path.exists(os.path.join(folder, READY))
    found: Json = {"node": os.environ.get("OUTLAST_NODE"), "python": sys.version.split()[0], "shared": is_shared}
    found["has_project"] = os.path.isdir(project)
    if is_shared:
        found.update(delay=_delay(folder), link=can_link(folder))
    found["open_files"] = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    found["processes"] = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    found["scratch_gb"] = round(shutil.disk_usage(os.path.dirname(os.environ["OUTLAST_METRICS"])).free / 2**30, 1)
    found["tools"] = [tool for tool in ("nvidia-smi", "dcgmi", "py-spy") if shutil.which(tool)]
    if sbatch:
        found["cannot_submit"] = _why_it_fails(sbatch)
    print(json.dumps(found))
