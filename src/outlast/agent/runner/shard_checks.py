"""Looks at a shard's output once its task has ended. It can be large, so a helper does the reading."""

from __future__ import annotations

import os
import stat
import sys

from ...base.text import printable
from ...formats import kinds
from ...formats.compression import codec_in
from ...formats.counting import ends_plainly
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ...protocol.programs import python_command
from ..attempts.attempt import Attempt
from ..helpers import Call, Helpers, Routine
from ..staging.verify import VERDICT

OUTPUT_CHECK_SECONDS = 3600.0


def await_output_check(attempt: Attempt, helpers: Helpers) -> bool:
    """Start the check if this output calls for one. Returns whether to come back for its answer."""
    if not attempt.output or attempt.is_output_sound or attempt.output_fault:
        return False
    if _is_a_pipe(attempt.output):
        attempt.output_fault = Diagnosis(Cause.BAD_OUTPUT, "it exited 0, but $OUTLAST_OUTPUT is a pipe")
        return False
    if _is_a_link_that_would_break(attempt):
        why = "it exited 0, but $OUTLAST_OUTPUT is a link that would break once it is published. Use `mv` or `cp`"
        attempt.output_fault = Diagnosis(Cause.BAD_OUTPUT, why)
        return False
    if not attempt.is_output_being_checked:
        if _is_plainly_sound(attempt):
            return False
        attempt.is_output_being_checked = True
        helpers.start(_check_output(attempt))
    return True


def _is_a_pipe(path: str) -> bool:
    """Opening one would hold the agent for ever."""
    return os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode)


def _is_a_link_that_would_break(attempt: Attempt) -> bool:
    """The output is moved, and the folders that held it and the shard's input are removed."""
    if attempt.rank > 0 or not os.path.islink(attempt.output):
        return False
    removed = tuple(os.path.realpath(os.path.dirname(path)) + "/" for path in (attempt.output, attempt.input) if path)
    target = os.readlink(attempt.output)
    return not os.path.isabs(target) or f"{os.path.realpath(os.path.dirname(target))}/".startswith(removed)


def _is_plainly_sound(attempt: Attempt) -> bool:
    """Whether a glance is enough, as it is for most outputs."""
    path = attempt.output
    if attempt.rank > 0 or not os.path.exists(path):
        return True
    if attempt.work.extras.keeps_rows or kinds.columnar_kind_in(path):
        return False
    return not os.path.isfile(path) or (not codec_in(path) and ends_plainly(path))


def _check_output(attempt: Attempt) -> Routine:
    split, rows_in = attempt.work.extras.split, []
    if attempt.work.extras.keeps_rows and split:
        rows_in = [str(split["rows"]) if "rows" in split else attempt.input]
    verify = python_command(sys.executable, "outlast.agent.staging.verify", isolated=False)
    answer = yield Call([*verify, attempt.output, *rows_in], OUTPUT_CHECK_SECONDS)
    _, has_verdict, complaint = answer.output.rpartition(VERDICT)
    if answer.code != 0 or not has_verdict:
        said = answer.output.strip().rpartition("\n")[2] or "the check did not end by itself"
        attempt.output_fault = Diagnosis(Cause.TRANSIENT, f"its output could not be checked: {printable(said)}")
    elif complaint.strip():
        attempt.output_fault = Diagnosis(Cause.BAD_OUTPUT, f"it exited 0, but {printable(complaint.strip())}")
    else:
        attempt.is_output_sound = True
