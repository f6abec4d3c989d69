"""`run job.sbatch`: a batch script as it is, with a task for each index of its array.

On Slurm its options go to sbatch unchanged, so the job that it finds itself in is the one that it asked for.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ...backends.slurm.directives import Directive, read_header, read_options
from ...backends.slurm.options import SbatchSizeOptions
from ...backends.slurm.replies import parse_time
from ...base.errors import OutlastError
from ...base.io.records import Json
from ...base.text import shorten
from ...formats.text.textfile import read_text, shown
from ...protocol.body import BatchScript
from ...protocol.plan import INDEX, MAX_TASKS, Site, Stage
from ...protocol.resources import Capacity, Resources

MAX_BYTES = 4 << 20  # as for sbatch
_SNIFFED_BYTES, _LONGEST_ARGS, _LONGEST_COMMAND = 1 << 16, 80, 1000
_EACH_JOB = "it would hold for each retry anew"
_REFUSED = {
    "begin": f"{_EACH_JOB}. Start outlast at that time, or use `outlast hold`",
    "dependency": f"{_EACH_JOB}. Use `needs` in a recipe",
    "hold": f"{_EACH_JOB}. Use `outlast hold`",
    "signal": "outlast could not tell a script that stops on it from one that is done. Use `checkpoint` in a recipe",
    "no-kill": "a script that has lost a node could then pass for a success. Remove it",
    "hetjob": "a task has one kind of node. Submit this script with sbatch",
    "container": "outlast's own agent would start in the container. Start the container in the script, with srun",
    "export-file": "that file would be read again for each job. Use --export",
} | dict.fromkeys(["wrap", "test-only", "uid", "gid", "help", "usage", "version"], "it makes no sense here. Remove it")
_OWN_JOB = r"\$\{?SLURM_(ARRAY_)?JOB_?ID"
_REFUSED_COMMANDS = {
    r"\bscontrol\s+requeue": "scontrol requeue cannot be honoured. Use `checkpoint` in a recipe",
    rf"\bafter\w*:.*{_OWN_JOB}": "a job that depends on this one cannot be honoured, since a retry is another job. "
    "Use `needs` in a recipe",
    r"\b(scancel|scontrol(?!(\s+-\S+)*\s+show))\s.*\$\{?SLURM_ARRAY_JOB_ID": "$SLURM_ARRAY_JOB_ID names no job "
    "under outlast, so this cannot be honoured. Use `outlast cancel`, or `exit`",
    rf'\bscancel\s+"?{_OWN_JOB}\}}?"?(?![.\w"}}])': "outlast would start a job that cancels itself again. Use `exit`",
}
OPTION = "--option"
# What these ask for is done without sbatch, or does not bear on the job.
_OURS = {"array", "job-name", "output", "error", "input", "open-mode", "chdir", "requeue", "no-requeue"}
_OURS |= {"wait", "parsable", "quiet", "verbose", "ignore-pbs"}
# Any job of the run needs these to be accepted, its standby too.
_FOR_THE_SITE = {"account", "partition", "qos", "reservation", "clusters", "wckey", "comment", "constraint", "exclude"}


@dataclass
class Script:
    """A batch script that has been read, and not yet fitted to a site."""

    path: str
    text: str
    args: list[str]
    directives: list[Directive]
    warnings: list[str]
    shows_exports: bool = False  # in its tasks' ids, as a run of format 1 does for good

    @property
    def stem(self) -> str:
        return re.sub(r"[^\w.+-]+", "_", os.path.splitext(os.path.basename(self.path))[0]).strip(".+-")[:80] or "job"

    def name(self, options: Sequence[str]) -> str:
        """The name of its run. Other arguments are other work, and so are other values given to it by --export."""
        given = [*self.args, *(option for option in options if re.match("--export=.*=", option))]
        return f"{self.stem}-{short_digest(shlex.join(given))}" if given else self.stem

    def last(self, name: str) -> Directive | None:
        return next((each for each in reversed(self.directives) if each.name == name), None)

    def value(self, name: str) -> str:
        directive = self.last(name)
        return (directive.value or "") if directive else ""


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def is_batch_script(path: str) -> bool:
    """Whether the file has #SBATCH lines. A recipe may have such lines too, as comments."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(_SNIFFED_BYTES).replace(b"\0", b"").replace(b"\r", b"\n").lstrip(b"\xef\xbb\xbf\xff\xfe")
    has_keys = re.search(rb"(?m)^\W*(stages|sites|products|spec)\W?\s*:", start)
    is_recipe = has_keys and (path.endswith((".yaml", ".yml")) or not re.match(rb"#!(?!.*outlast)", start))
    return not is_recipe and re.search(rb"(?m)^#SBATCH", start) is not None


def read_script(path: str, args: list[str]) -> Script:
    text, file = read_text(path, MAX_BYTES), shown(path)
    if not re.match(r"#![ \t]*\S", text):
        raise OutlastError(f"{file}:1: a batch script must start with its interpreter. Make this line #!/bin/bash.")
    header = read_header(text, file, os.environ)
    script = Script(path, text, args, header.directives, [])
    problems = _refusals(header.directives)
    if header.foreign and not script.last("ignore-pbs"):
        problems.append(
            f"{header.foreign[0]}: sbatch would obey this line, and outlast cannot. Make it an #SBATCH line."
        )
    problems += (
        f"{file}:{number}: {why}."
        for number, line in enumerate(text.split("\n"), 1)
        for pattern, why in _REFUSED_COMMANDS.items()
        if not line.lstrip().startswith("#") and re.search(pattern, line[:_LONGEST_COMMAND])
    )
    if problems:
        raise OutlastError(*problems)
    if header.ignored:
        script.warnings.append(
            f"{header.ignored[0]}: as under sbatch, this #SBATCH line is ignored, since it is indented or comes after "
            "a command."
        )
    return script


def _refusals(directives: list[Directive]) -> list[str]:
    return [
        f"{each.where}: {'hetjob' if each.name == 'hetjob' else '--' + each.name} cannot be honoured, since {why}."
        for each in directives
        if (why := _REFUSED.get("container" if each.name.startswith("container") else each.name))
    ]


def override(script: Script, options: Sequence[str]) -> None:
    """Adds options that win over the script's, as those on sbatch's command line do."""
    directives = read_options(options, OPTION)
    if problems := _refusals(directives):
        raise OutlastError(*problems)
    script.directives += directives


def fit(script: Script, site: Site, retries: int, cwd: str) -> Stage:
    """The script as a stage. On Slurm the site is changed too, to submit each task as the job that was asked for."""
    passed = [each for each in script.directives if each.name not in _OURS]
    options = [str(each) for each in passed if each.name not in _FOR_THE_SITE]
    indices, limit, array_variables = _array(script.last("array"))
    name = script.value("job-name") or os.path.basename(script.path)
    open_mode = script.value("open-mode").lower()[:1]
    variables = {"SLURM_JOB_NAME": name, "SLURM_SUBMIT_DIR": cwd} | array_variables
    batch = BatchScript(
        args=script.args,
        options=options,
        variables=variables | ({"SLURM_OPEN_MODE": open_mode} if open_mode else {}),
        stand_ins={},
        output=script.value("output") or ("slurm-%A_%a.out" if indices else "slurm-%j.out"),
        error=script.value("error"),
        input=script.value("input"),
        appends=open_mode == "a",
    )
    stage = Stage(script.stem, script.text, body=batch, retries=retries, max_parallel=limit)
    stage.folder, stage.where = os.path.normpath(os.path.join(cwd, script.value("chdir"))), {"": shown(script.path)}
    stage.matrix = _matrix(script, indices)
    if _forbids_requeue(script):
        stage.infra_retries = 0
    if site.backend == "slurm":
        site.options += (str(each) for each in passed if each.name in _FOR_THE_SITE)
        site.mode, site.nodes_per_job, site.allocation, site.stages, site.time = "jobs", 1, None, {}, None
        stage.resources = _least_of_the_first_node(script, options)
    else:
        stage.resources, batch.stand_ins = _without_slurm(script, options)
    return stage


def _matrix(script: Script, indices: list[str]) -> list[Json]:
    """Arguments, and values given by --export on the command line, are in the ids, since others are other work."""
    axes = {INDEX: indices} if indices else {}
    if script.args:
        axes["args"] = [_label(script.args)]
    if (export := script.last("export")) and export.where == OPTION and "=" in script.value("export"):
        text = script.value("export")
        axes["export"] = [_label([text]) if script.shows_exports else short_digest(text)]  # which may hold a token
    return [axes] if axes else []


def _forbids_requeue(script: Script) -> bool:
    """The last of --requeue and --no-requeue counts."""
    said = [each.name for each in script.directives if each.name.endswith("requeue")]
    return said[-1:] == ["no-requeue"]


def _label(args: list[str]) -> str:
    text = shlex.join(args)
    return text if len(text) <= _LONGEST_ARGS else shorten(text, _LONGEST_ARGS) + short_digest(text)


def _array(directive: Directive | None) -> tuple[list[str], int | None, dict[str, str]]:
    """Its indices, its limit on how many run at once, and the variables that all of them share."""
    if directive is None:
        return [], None, {}
    ranges, _, limit = (directive.value or "").partition("%")
    parts = [
        re.fullmatch(r"(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?", part) for part in ranges.strip("[]").split(",")
    ]
    spans = [range(int(each[1]), int(each[2] or each[1]) + 1, int(each[3] or 1) or -1) for each in parts if each]
    if len(spans) < len(parts) or not all(spans) or not re.fullmatch(r"\d{0,10}", limit):
        raise OutlastError(f"{directive.where}: {directive} is not an array. Write it like 0-15, 1,3,5 or 0-15:4%2.")
    if sum(map(len, spans)) > MAX_TASKS:
        raise OutlastError(f"{directive.where}: {directive} passes the limit of {MAX_TASKS:,} tasks. Split it up.")
    indices = sorted({index for span in spans for index in span})
    step = re.search(r":(\d+)", ranges)
    figures = {"MIN": indices[0], "MAX": indices[-1], "COUNT": len(indices), "STEP": int(step[1]) if step else 1}
    variables = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in figures.items()}
    return list(map(str, indices)), int(limit or 0) or None, variables


def _count(script: Script, name: str) -> int:
    """0 if it is not given. Of a range, the least."""
    if (directive := script.last(name)) is None:
        return 0
    if not (found := re.fullmatch(r"0*([1-9]\d{0,8})(?:[-,][\d,:]+)?", directive.value or "")):
        raise OutlastError(f"{directive.where}: {directive} is not a whole number of 1 or more. Write one.")
    return int(found[1])


def _least_of_the_first_node(script: Script, options: list[str]) -> Resources:
    """The agent runs there alone, as the script would. Slurm itself holds the job to its memory and its time."""
    gpus = SbatchSizeOptions(tuple(options)).gpus
    is_for_each_node = "gpu" in script.value("gres") or script.last("gpus-per-node")
    has_one_node = script.value("nodes") == "1" or not any(script.last(name) for name in ("nodes", "ntasks", "gpus"))
    return Resources(
        _count(script, "cpus-per-task") or 1, gpus=gpus if is_for_each_node or has_one_node else min(gpus, 1)
    )


def _without_slurm(script: Script, options: list[str]) -> tuple[Resources, dict[str, str]]:
    """The task's size, and the variables that Slurm would have set."""
    if _count(script, "nodes") > 1 and (nodes := script.last("nodes")):
        raise OutlastError(f"{nodes.where}: {nodes} cannot be honoured without Slurm. Leave out --on.")
    tasks, each = _count(script, "ntasks") or _count(script, "ntasks-per-node"), _count(script, "cpus-per-task")
    has = SbatchSizeOptions(tuple(options)).applied_to(Capacity((tasks or 1) * (each or 1), 0, 0))
    size = Resources(has.cpus, has.mem or None, has.gpus, time=parse_time(script.value("time")) or None)
    figures = {
        "JOB_NUM_NODES": 1, "NNODES": 1, "CPUS_ON_NODE": has.cpus, "JOB_CPUS_PER_NODE": has.cpus,
        "TASKS_PER_NODE": tasks or 1, "NTASKS": tasks, "NPROCS": tasks, "CPUS_PER_TASK": each,
        "MEM_PER_NODE": has.mem, "GPUS_ON_NODE": has.gpus,
    }  # fmt: skip
    variables = {f"SLURM_{name}": str(value) for name, value in figures.items() if value}
    variables |= dict(re.findall(r"(?:^|,)(\w+)=([^,]*)", script.value("export")))
    if re.search(r"(?m)^[^#\n]*\bsrun\b", script.text):
        script.warnings.append(f"{shown(script.path)}: it calls srun, which works only on Slurm.")
    return size, variables | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
