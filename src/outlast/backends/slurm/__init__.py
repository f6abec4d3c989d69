"""Slurm's adapter. Building commands and parsing replies are kept apart from running them."""

import os


def current_job() -> str | None:
    """The job that this process was started in, if it was."""
    return os.environ.get("SLURM_JOB_ID")
