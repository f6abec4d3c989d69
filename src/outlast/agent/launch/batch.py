"""The parts of a batch script's launch that no other task has."""

from __future__ import annotations

import os
import time

from ...base.io import records
from ...base.io.retry import RETRY_EVERY, SHOWS_WITHIN, look_again_for
from ...protocol.body import BatchScript
from ...protocol.plan import INDEX
from ..schedulers.job import Job
from ..schedulers.slurm.batch import variables
from ..schedulers.slurm.batch.job import Resubmission, ScriptJob
from .work import Work


def job_variables(work: Work, batch: BatchScript, run_id: str) -> dict[str, str]:
    """To set over those of the job that it runs in."""
    array = variables.array_id(batch, run_id, work.stage.spec.name, work.params, work.extras.array_submission)
    restarts = work.number - 1 - work.extras.resubmitted_by
    return variables.of_its_job(batch, work.params[INDEX] if batch.is_an_array else None, restarts, array)


def passed_on(work: Work, folder: str) -> Resubmission | None:
    """By the attempt that last submitted the script again."""
    if not work.extras.resubmitted_by:
        return None
    file, deadline = (
        records.Tail(os.path.join(folder, str(work.extras.resubmitted_by))),
        time.monotonic() + SHOWS_WITHIN,
    )
    while not (lines := file.read_all()):
        if time.monotonic() > deadline:
            raise ValueError("the arguments and variables with which it submitted itself again are not on this host")
        look_again_for(file.path)
        time.sleep(RETRY_EVERY)
    return Resubmission.from_json(lines[0])


def script_job(
    batch: BatchScript, job: Job, folder: str, env: dict[str, str], passed: Resubmission | None
) -> ScriptJob:
    """`folder` is the attempt's own. `env` is the script's, and gets what was `passed` on."""
    checksums, options = variables.checksums(env), passed.options if passed else {}
    has_chdir = env["PWD"] != env["SLURM_SUBMIT_DIR"]
    if passed:
        for name in passed.unset:
            env.pop(name, None)
        env.update(passed.variables, PWD=options.get("chdir", env["PWD"]))
        env["SLURM_JOB_NAME"] = options.get("job-name", env["SLURM_JOB_NAME"])
        env["SLURM_SUBMIT_DIR"] = env["SLURM_SUBMIT_DIR"] if has_chdir else env["PWD"]
    if "PBS_O_WORKDIR" in batch.variables:
        env["PBS_JOBID"] = env["SLURM_JOB_ID"]
    patterns = {"input": batch.input, "output": batch.output, "error": batch.error}
    files = {name: variables.file_name(options.get(name, pattern), env) for name, pattern in patterns.items()}
    exports = [each.upper() for each in batch.options if each.startswith("--export=")]
    return ScriptJob(
        folder=folder,
        id=env["SLURM_JOB_ID"],
        slurm_id=job.unique_id,
        restarts=job.restarts,
        array_id=env.get("SLURM_ARRAY_JOB_ID", ""),
        index=env.get("SLURM_ARRAY_TASK_ID", ""),
        name=env["SLURM_JOB_NAME"],
        path=batch.path or env["SLURM_JOB_NAME"],
        workdir=env["PWD"],
        has_chdir=has_chdir,
        exports_all=not exports or "ALL" in exports[-1].partition("=")[2].split(","),
        input=files["input"] or os.devnull,
        output=files["output"],
        error=files["error"] or files["output"],
        appends=options["open-mode"].lower().startswith("a") if "open-mode" in options else batch.appends,
        requeues=batch.requeues,
        checksums=checksums,
        options=options,
        job_options=batch.options,
    )
