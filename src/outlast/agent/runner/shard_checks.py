"""Looks at a shard's output once its task has ended. It can be large, so a helper does any reading of it."""

from __future__ import annotations

import os
import stat
from collections.abc import Generator

from ...base.text import printable
from ...formats import kinds
from ...formats.compression import codec_in
from ...formats.counting import ends_plainly
from ...protocol.causes import Cause
from ...protocol.outcomes import Diagnosis
from ..attempts.attempt import Attempt
from ..helpers import Answer, Call
from ..node.own_code import OwnCode
from ..staging.verify import VERDICT

OUTPUT_CHECK_SECONDS = 3600.0


def fault_of_its_kind(attempt: Attempt) -> Diagnosis | None:
    """If the output is a kind of file that cannot be one."""
    path = attempt.files.output
    if os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode):
        return Diagnosis(Cause.BAD_OUTPUT, "it exited 0, but $OUTLAST_OUTPUT is a pipe")
    if _is_a_link_that_would_break(attempt):
        why = "it exited 0, but $OUTLAST_OUTPUT is a link that would break once it is published. Use `mv` or `cp`"
        return Diagnosis(Cause.BAD_OUTPUT, why)
    return None


def is_plainly_sound(attempt: Attempt) -> bool:
    """Whether a glance is enough, as it is for most outputs."""
    path = attempt.files.output
    if attempt.rank > 0 or not os.path.exists(path):
        return True
    if attempt.work.extras.keeps_rows or kinds.columnar_kind_in(path):
        return False
    return not os.path.isfile(path) or (not codec_in(path) and ends_plainly(path))


def verify(attempt: Attempt, code: OwnCode) -> Generator[Call, Answer, Diagnosis | None]:
    """Returns what is wrong with the output, if anything is."""
    split, files, rows_in = attempt.work.extras.split, attempt.files, []
    if attempt.work.extras.keeps_rows and split:
        rows_in = [str(split["rows"]) if "rows" in split else files.input]
    try:
        command = code.command("outlast.agent.staging.verify", isolated=False)
    except OSError as error:
        return Diagnosis(Cause.TRANSIENT, f"its output could not be checked: {error}")
    answer = yield Call([*command, files.output, *rows_in], OUTPUT_CHECK_SECONDS)
    _, has_verdict, complaint = answer.output.rpartition(VERDICT)
    if answer.code != 0 or not has_verdict:
        said = answer.output.strip().rpartition("\n")[2] or "the check did not end by itself"
        return Diagnosis(Cause.TRANSIENT, f"its output could not be checked: {printable(said)}")
    if complaint.strip():
        return Diagnosis(Cause.BAD_OUTPUT, f"it exited 0, but {printable(complaint.strip())}")
    return None


def _is_a_link_that_would_break(attempt: Attempt) -> bool:
    """The output is moved, and the folders that held it and the shard's input are removed."""
    files = attempt.files
    if attempt.rank > 0 or not os.path.islink(files.output):
        return False
    removed = tuple(os.path.realpath(os.path.dirname(path)) + "/" for path in (files.output, files.input) if path)
    target = os.readlink(files.output)
    return not os.path.isabs(target) or f"{os.path.realpath(os.path.dirname(target))}/".startswith(removed)
