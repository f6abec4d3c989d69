"""A batch script as it is, with a task for each index of its array: `run job.sbatch`, or a stage's `sbatch`.

On Slurm its options go to sbatch unchanged, so the job that it finds itself in is the one that it asked for.
"""

from __future__ import annotations

import hashlib
import os
import re
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ...agent.node import share
from ...backends.slurm.options import SbatchSizeOptions
from ...backends.slurm.replies import parse_time
from ...base.errors import OutlastError
from ...base.io.records import Json
from ...base.text import shorten
from ...formats.sbatch.directives import Directive, read_header, read_options
from ...formats.sbatch.values import read_array, read_begin, read_signal
from ...formats.text.textfile import read_text, shown
from ...protocol.body import BatchScript, WarningSignal
from ...protocol.plan import INDEX, MAX_TASKS, Site, Stage
from ...protocol.programs import TIME_IS_ENDING
from ...protocol.resources import Capacity, Resources

T = TypeVar("T")

MAX_BYTES = 4 << 20  # as for sbatch
_SNIFFED_BYTES, _LONGEST_ARGS = 1 << 16, 80
_REFUSED = {
    "dependency": "the run would not know that job. Make both stages of a recipe, with `sbatch` and `needs`",
    "hold": "it would hold for each retry anew. Use `outlast hold`",
    "no-kill": "a script that has lost a node could then pass for a success. Remove it",
    "hetjob": "a task has one kind of node. Submit this script with sbatch",
    "container": "outlast's own agent would start in the container. Start the container in the script, with srun",
    "export-file": "that file would be read again for each job. Use --export",
} | dict.fromkeys(["wrap", "test-only", "uid", "gid", "help", "usage", "version"], "it makes no sense here. Remove it")
OPTION = "--option"
# What these ask for is done without sbatch, or does not bear on the job.
_OURS = {"array", "job-name", "output", "error", "input", "open-mode", "chdir", "requeue", "no-requeue"}
_OURS |= {"begin", "dependency", "signal", "wait", "parsable", "quiet", "verbose", "ignore-pbs"}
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
    is_for_pbs: bool = False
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

    def read(self, name: str, reader: Callable[[str], T]) -> T | None:
        """The option's value, if it is given. `reader` may raise ValueError with the rest of a sentence."""
        if (directive := self.last(name)) is None:
            return None
        try:
            return reader(directive.value or "")
        except ValueError as error:
            raise OutlastError(f"{directive.where}: {directive} {error}.") from None


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:8]


def is_batch_script(path: str) -> bool:
    """Whether the file has #SBATCH lines, or another scheduler's. A recipe may have such lines too, as comments."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        start = file.read(_SNIFFED_BYTES).replace(b"\0", b"").replace(b"\r", b"\n").lstrip(b"\xef\xbb\xbf\xff\xfe")
    has_keys = re.search(rb"(?m)^\W*(stages|sites|products|spec)\W?\s*:", start)
    is_recipe = has_keys and (path.endswith((".yaml", ".yml")) or not re.match(rb"#!(?!.*outlast)", start))
    return not is_recipe and re.search(rb"(?m)^#(SBATCH|PBS |BSUB )", start) is not None


def read_script(path: str, args: list[str], has_needs: bool = False) -> Script:
    """A stage's `needs` take the place of its script's --dependency."""
    text, file = read_text(path, MAX_BYTES), shown(path)
    if not re.match(r"#![ \t]*\S", text):
        raise OutlastError(f"{file}:1: a batch script must start with its interpreter. Make this line #!/bin/bash.")
    header = read_header(text, file, os.environ)
    script = Script(path, text, args, header.directives, [], header.is_for_pbs)
    _check([each for each in header.directives if not (has_needs and each.name == "dependency")])
    if header.ignored:
        script.warnings.append(
            f"{header.ignored[0]}: as under sbatch, this #SBATCH line is ignored, since it is indented or comes after "
            "a command."
        )
    return script


def _check(directives: list[Directive]) -> None:
    problems = [
        f"{each.where}: {'hetjob' if each.name == 'hetjob' else '--' + each.name} cannot be honoured, since {why}."
        for each in directives
        if (why := _REFUSED.get("container" if each.name.startswith("container") else each.name))
        and (each.name, each.value) != ("dependency", "singleton")
    ]
    if problems:
        raise OutlastError(*problems)


def override(script: Script, options: Sequence[str]) -> None:
    """Adds options that win over the script's, as those on sbatch's command line do."""
    directives = read_options(options, OPTION)
    _check(directives)
    script.directives += directives


def as_the_only_stage(script: Script, site: Site, retries: int, cwd: str) -> Stage:
    """For `run job.sbatch`."""
    stage = Stage(script.stem, retries=retries, where={"": shown(script.path)})
    stage.matrix = _matrix(script)
    stage.folder = os.path.normpath(os.path.join(cwd, script.value("chdir")))
    if site.backend == "slurm":
        site.mode, site.nodes_per_job, site.stages, site.time = "jobs", 1, {}, None
        site.options += options_for_the_site(script)
    fit(script, stage, site, cwd)
    return stage


def options_for_the_site(script: Script) -> list[str]:
    return [str(each) for each in script.directives if each.name in _FOR_THE_SITE]


def fit(script: Script, stage: Stage, site: Site, submitted_from: str) -> BatchScript:
    """Give the stage all that the script says: its body, its size, its array and its limits."""
    options = [str(each) for each in script.directives if each.name not in _OURS | _FOR_THE_SITE]
    indices, limit, array_variables = _array(script)
    name = script.value("job-name") or os.path.basename(script.path)
    open_mode = script.value("open-mode").lower()[:1]
    variables = {"SLURM_JOB_NAME": name, "SLURM_SUBMIT_DIR": submitted_from} | array_variables
    variables |= {"PBS_JOBNAME": name, "PBS_O_WORKDIR": submitted_from} if script.is_for_pbs else {}
    stage.run = script.text
    stage.body = batch = BatchScript(
        args=script.args,
        options=options,
        variables=variables | ({"SLURM_OPEN_MODE": open_mode} if open_mode else {}),
        stand_ins={},
        output=script.value("output") or ("slurm-%A_%a.out" if indices else "slurm-%j.out"),
        error=script.value("error"),
        input=script.value("input"),
        appends=open_mode == "a",
        path=os.path.abspath(script.path),
        requeues=not _forbids_requeue(script),
    )
    if indices:
        stage.matrix = [{INDEX: indices} | product for product in stage.matrix or [{}]]
    if script.value("dependency") == "singleton":
        limit, stage.no_overlap = 1, True
    stage.max_parallel = stage.max_parallel or limit
    stage.not_before = script.read("begin", lambda text: read_begin(text, time.time()))
    if not batch.requeues and "infra_retries" not in stage.where:
        stage.infra_retries = 0
    if site.backend == "slurm":
        stage.resources, site.allocation = _least_of_the_first_node(script, options), None
    else:
        stage.resources, batch.stand_ins = _without_slurm(script, options, site)
    if signal := script.read("signal", read_signal):
        # Slurm knows best when it is due. The agent then sends the script's own, and so knows that it was warned.
        batch.warning = WarningSignal(signal.number, signal.lead, signal.is_for_the_shell)
        options.append(f"--signal={'R' * signal.may_overlap_a_reservation}B:{int(TIME_IS_ENDING)}@{signal.lead}")
    return batch


def _matrix(script: Script) -> list[Json]:
    """Arguments, and values given by --export on the command line, are in the ids, since others are other work."""
    axes = {}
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


def _array(script: Script) -> tuple[list[str], int | None, dict[str, str]]:
    """Its indices, its limit on how many run at once, and the variables that all of them share."""
    array, directive = script.read("array", read_array), script.last("array")
    if array is None or directive is None:
        return [], None, {}
    if array.size > MAX_TASKS:
        raise OutlastError(f"{directive.where}: {directive} passes the limit of {MAX_TASKS:,} tasks. Split it up.")
    indices, step = array.indices, re.search(r":(\d+)", directive.value or "")
    figures = {"MIN": indices[0], "MAX": indices[-1], "COUNT": len(indices), "STEP": int(step[1]) if step else 1}
    variables = {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in figures.items()}
    return list(map(str, indices)), array.limit, variables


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


def _without_slurm(script: Script, options: list[str], site: Site) -> tuple[Resources, dict[str, str]]:
    """The task's size, and the variables that Slurm would have set."""
    if _count(script, "nodes") > 1 and (nodes := script.last("nodes")):
        raise OutlastError(f"{nodes.where}: {nodes} cannot be honoured without Slurm. Leave out --on.")
    tasks, each = _count(script, "ntasks") or _count(script, "ntasks-per-node"), _count(script, "cpus-per-task")
    has = SbatchSizeOptions(tuple(options)).applied_to(Capacity((tasks or 1) * (each or 1), 0, 0))
    if exclusive := script.last("exclusive"):
        has = _whole_host(has, site, exclusive, script)
    size = Resources(has.cpus, has.mem or None, has.gpus, time=parse_time(script.value("time")) or None)
    figures = {
        "JOB_NUM_NODES": 1, "NNODES": 1, "CPUS_ON_NODE": has.cpus, "JOB_CPUS_PER_NODE": has.cpus,
        "TASKS_PER_NODE": tasks or 1, "NTASKS": tasks, "NPROCS": tasks, "CPUS_PER_TASK": each,
        "MEM_PER_NODE": has.mem, "GPUS_ON_NODE": has.gpus,
    }  # fmt: skip
    variables = {f"SLURM_{name}": str(value) for name, value in figures.items() if value}
    variables |= dict(re.findall(r"(?:^|,)(\w+)=([^,]*)", script.value("export")))
    return size, variables | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}


def _whole_host(asked: Capacity, site: Site, exclusive: Directive, script: Script) -> Capacity:
    """With a value, such as `user`, the option only keeps other people's jobs away."""
    if exclusive.value:
        return asked
    if site.is_local:
        cpus, gpus = site.cpus or share.cpus_here(), len(share.gpus_here())
        return asked._replace(cpus=max(asked.cpus, cpus), gpus=max(asked.gpus, gpus))
    if not site.cpus:
        script.warnings.append(f"{exclusive.where}: for --exclusive to take whole hosts, give their CPUs with -j.")
    return asked._replace(cpus=max(asked.cpus, site.cpus or 0))
