"""Work without a recipe. With `--commands` a task's id is its line's text, so lines may move between runs."""

from __future__ import annotations

import hashlib
import os
import sys
from collections import Counter

from ...base.errors import OutlastError
from ...base.taskid import format_id, variables_in
from ...formats.text.textfile import MAX_LIST_BYTES, decode_text, read_text, shown
from ...protocol.plan import MAX_TASKS, Filter, Site, Stage, TaskDetails
from ...protocol.resources import Resources
from ..batch_stages import mistaken_command
from ..stages import check_stage
from ..syntax.document import Problems
from ..syntax.fields import MAX_TEXT
from ..syntax.grammar import check_parameter

STAGE, SCRIPT = "command", "script"
_LONGEST_ID = 200


def command_id(command: str, occurrence: int) -> str:
    text = command
    if len(text) > _LONGEST_ID:
        text = f"{text[:_LONGEST_ID]}...{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:16]}"
    return format_id(STAGE, {"text": text} | ({"n": str(occurrence)} if occurrence > 1 else {}))


def command_details(command: str) -> TaskDetails:
    details = TaskDetails(run=command, literal=True)
    if "OUTLAST_TASK_DIR" in command:
        details["task_dir"] = True
    return details


def read_commands(path: str, size: Resources, retries: int, folder: str) -> Stage:
    name = "stdin" if path == "-" else shown(path)
    text = decode_text(sys.stdin.buffer.read(MAX_LIST_BYTES + 1), name) if path == "-" else read_text(path)
    if len(text) > MAX_LIST_BYTES or text.count("\n") > MAX_TASKS:
        raise OutlastError(
            f"{name}: this passes the limit of {MAX_TASKS:,} lines or {MAX_LIST_BYTES >> 20} MB. Split it up."
        )
    tasks, seen = {}, Counter[str]()
    for number, line in enumerate(text.split("\n"), 1):
        if line.lstrip().upper().startswith("#DISBATCH"):
            raise OutlastError(
                f"{name}:{number}: this is a directive for disBatch, which changes what the lines run. Write each "
                "command in full, and for a barrier use a recipe with `needs`."
            )
        if not (command := line.strip()) or command.startswith("#"):
            continue
        if len(command.encode()) > MAX_TEXT:
            raise OutlastError(f"{name}:{number}: this passes the limit of {MAX_TEXT:,} bytes. Move it to a script.")
        if (len(command) - len(command.rstrip("\\"))) % 2 and line.endswith("\\"):
            raise OutlastError(
                f"{name}:{number}: this line ends with \\, but each line is a whole command. Join the lines."
            )
        if "sbatch" in command and mistaken_command(command, Stage(STAGE, resources=size, folder=folder)):
            raise OutlastError(
                f"{name}:{number}: this would run a batch script without its #SBATCH lines, or without waiting for it. "
                "Use `outlast run FILE`, or the stage key `sbatch`."
            )
        seen[command] += 1
        tasks[command_id(command, seen[command])] = command_details(command)
    if not tasks:
        raise OutlastError(f"{name}:1: there are no commands here. Put one on each line.")
    return Stage(STAGE, resources=size, retries=retries, tasks=tasks, folder=os.path.abspath(folder), where={"": name})


def script_stage(
    text: str, axes: Filter, size: Resources, retries: int, folder: str, site: Site, problems: Problems
) -> Stage:
    """`run --script`."""
    if not text.strip():
        raise OutlastError("--script: this is empty. Give it the command that each task runs.")
    if complaints := [f"--set: {why}" for why in map(check_parameter, axes) if why]:
        raise OutlastError(*complaints)
    stage = Stage(SCRIPT, text, matrix=[dict(axes)] if axes else [], resources=size, retries=retries)
    stage.folder, stage.where, stage.task_dir = os.path.abspath(folder), {"": "--script"}, "OUTLAST_TASK_DIR" in text
    check_stage(stage, {SCRIPT: stage}, site, problems)
    if axes and not variables_in(text):
        problems.warnings.append(
            "--script: it names no parameter, so they reach it only as variables. If you typed $NAME, your shell has "
            "replaced it; put the script in single quotes."
        )
    return stage
