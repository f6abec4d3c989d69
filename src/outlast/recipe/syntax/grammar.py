"""Every key of a recipe and of a sites file."""

from __future__ import annotations

import itertools
import re
from typing import Any

from ...base import hostlist
from ...base.io.records import Json
from ...base.taskid import variables_in
from ...protocol.notices import Occasion
from . import units
from .data_keys import MAP, SERVICE, SHARDS
from .document import Node, Problems
from .fields import (
    DURATION,
    FLAG,
    MEMORY,
    REGEX,
    TEXT,
    Field,
    choice,
    count,
    either,
    list_of,
    mapping,
    record,
    scalar,
    then,
)
from .search_keys import BEST, BUDGET, search_field

_SHADOWED = re.compile(
    r"stage|tag|_|PATH|HOME|USER|LOGNAME|SHELL|PWD|OLDPWD|IFS|ENV|LANG|TERM|TMPDIR|HOSTNAME|[EP]?UID|PPID|GROUPS|RANDOM"
    r"|SECONDS|LINENO|SHLVL|SHELLOPTS|CDPATH|GLOBIGNORE|OPTIND|PS4|POSIXLY_CORRECT|PYTHON(PATH|HOME)|NNODES"
    r"|(NODE_|LOCAL_)?RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|CUDA_VISIBLE_DEVICES|(BASH|LD_|LC_|OUTLAST_|SLURM_)\w*"
)
_OURS_TO_SET = re.compile(r"--(array|wrap|job-name|output|error|wait|requeue|test-only)(=|$)|-[aJoeW]")


def check_variable(name: str) -> str | None:
    if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        return None
    better = re.sub(r"[^A-Za-z0-9_]+", "_", name).strip("_")
    better = better if better[:1].isalpha() else f"x{better}"
    return f'"{name}" cannot be a variable\'s name. Use letters, digits and _, as in "{better}".'


def check_parameter(name: str) -> str | None:
    if _SHADOWED.fullmatch(name):
        return f'a parameter called "{name}" would shadow a name that is in use. Rename it, say to "my_{name.lower()}".'
    return check_variable(name)


def check_name(name: str) -> str | None:
    if re.fullmatch(r"\w[\w.+-]{0,99}", name):
        return None
    return f'"{name}" cannot be a name. Use up to 100 letters, digits and _ . + -, starting with a letter or digit.'


def _name(text: str) -> str:
    if complaint := check_name(text):
        raise ValueError(complaint)
    return text


def _or_parameter(field: Field) -> Field:
    """A value that names a parameter is read later, for each task."""

    def read(node: Node, path: str, problems: Problems) -> Any:
        is_template = isinstance(node.value, str) and variables_in(node.value)
        return node.value if is_template else field.read(node, path, problems)

    template = {"type": "string", "pattern": r"\$"}
    return Field(read, {"anyOf": [field.schema, template]}).doc(field.schema["description"])


def _variable(node: Node, path: str, problems: Problems) -> Any:
    if node.is_null and node.value:
        problems.warnings.append(
            f'{node.where}: {path}: this sets the text "{node.value}". '
            'Write "" for an empty value, or put quotes around it.'
        )
    return TEXT.read(node, path, problems)


def _bounds(words: list[str], _node: Node) -> list[int]:
    if len(words) not in (2, 3) or not all(re.fullmatch(r"-?[0-9]{1,18}", word) for word in words):
        raise ValueError("this takes whole numbers: [first, last] or [first, last, step].")
    first, last, step = [*map(int, words), 1][:3]
    if step == 0 or (last - first) * step < 0:
        raise ValueError(f"there is nothing from {first} to {last} in steps of {step}, so the matrix is empty.")
    is_padded = words[0].startswith("0") and words[0] != "0"
    width = len(words[0]) if is_padded else 0  # to fill with zeros
    return [first, last, step, width]


def _source(values: Json, node: Node) -> Json:
    if len(values) != 1:
        raise ValueError("this takes exactly one of `range`, `glob` and `lines`.")
    return values | {"where": node.where}


def _not_empty(values: Any, node: Node) -> Any:
    if not values or (node.is_null and node.value == ""):
        raise ValueError("this is empty, so the matrix has no tasks. Give it a value, or remove it.")
    return values


def _rule(values: Json, _node: Node) -> Json:
    if "match" not in values and "exit_code" not in values:
        raise ValueError("a rule needs `match` or `exit_code`. Add one.")
    if values.get("stop") and "exit_code" in values:
        raise ValueError("`stop` acts before there is an exit code. Use it with `match` alone.")
    return values


def _sbatch(words: list[str], _node: Node) -> list[str]:
    if not words or not words[0].strip():
        raise ValueError("this is empty. Name a batch script.")
    if words[0].startswith("-"):
        raise ValueError("the script comes first here. Put options in it, or under the site's `stages`.")
    return words


def _need(values: Json, _node: Node) -> Json:
    if values.get("same_host") and not values.get("same"):
        raise ValueError("`same_host` needs `same`, to say which task's host. Add it.")
    return values


def _notify(values: Json, _node: Node) -> Json:
    if not (values.get("run", "").strip() or values.get("to")):
        raise ValueError("this needs a command as `run`, or URLs as `to`. Add one.")
    return {"when": [Occasion.END.value, Occasion.STUCK.value]} | values


def _hosts(words: list[str], _node: Node) -> list[str]:
    return parse_hosts(",".join(words))


def parse_hosts(text: str) -> list[str]:
    hosts = hostlist.expand(text)
    if bad := [host for host in hosts if not re.fullmatch(r"\w[\w.@:%-]*", host)]:
        raise ValueError(f'"{bad[0]}" is not a host name. Write hosts like n[1-4] or me@host.')
    if not hosts:
        raise ValueError("no host is named. Write hosts like n[1-4].")
    return hosts


def check_sbatch_options(options: list[str]) -> str | None:
    if taken := next(filter(_OURS_TO_SET.match, options), None):
        return f"outlast sets {taken} itself, to keep track of its jobs. Remove it."
    for before, word in itertools.pairwise(["=", *options]):
        is_a_value = before.startswith("-") and "=" not in before
        if not word.startswith("-") and not is_a_value:  # sbatch would take it for the script
            return f'"{word}" is not an option of sbatch. Write it like --partition=gpu.'
    return None


_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "ALRM", "URG", "WINCH", "XCPU")
_SIGNAL = then(choice(*_SIGNALS, *(f"SIG{name}" for name in _SIGNALS)), lambda name, _: name.removeprefix("SIG"))
_WORDS = list_of(TEXT, or_one=False)
_LINES = then(list_of(TEXT), lambda lines, _: "\n".join(lines))
_RANGE = Field(
    then(_WORDS, _bounds).read, {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 3}
)
_AXIS = either(then(list_of(TEXT), _not_empty), then(record({"range": _RANGE, "glob": TEXT, "lines": TEXT}), _source))
_CAUSE = choice("error", "bad_output", "timeout", "oom", "hang", "transient", "node_fault")
_NEED = record(
    {
        "stage": TEXT.doc("Its name."),
        "same": list_of(TEXT).doc("Wait only for its tasks that have the same values of these parameters."),
        "partial": FLAG.doc("Start once they have ended, if one has succeeded."),
        "same_host": FLAG.doc("Run on the node where the needed task ran. This needs `same`."),
        "best": BEST.doc("List only its best successes in $OUTLAST_NEEDS."),
    },
    ["stage"],
)
_TABLE = record(
    {
        "file": TEXT.doc("Its path."),
        "decimal": choice(",", ".").doc('With ",", 1,5 becomes 1.5. With ".", it is passed on as typed.'),
        "odd_rows": choice("drop", "keep").doc("What becomes of rows that look like units or totals."),
    },
    ["file"],
)

_RULE = record(
    {
        "match": REGEX.doc("A regular expression for a line of the log."),
        "exit_code": count(1).doc("Or an exit code."),
        "cause": _CAUSE.doc("The cause to give."),
        "stop": FLAG.doc("End the attempt as soon as a line matches."),
    },
    ["cause"],
)
_STALL = record({"after": DURATION.doc("How long."), "progress": REGEX.doc("Only matching lines count.")}, ["after"])
_CHECKPOINT = record(
    {
        "signal": _SIGNAL.doc("Default: USR2."),
        "grace": DURATION.doc("The time that it gets to save. Default: 2m."),
        "done": REGEX.doc("What its log says when it has finished for good."),
        "max_resumes": count(0).doc("Default: 100."),
        "ignore_term": FLAG.doc("Start with TERM ignored. Default: where a preemption would send it."),
    }
)

_NOTIFY_FIELDS = {
    "run": TEXT.doc("A command. It gets `status --json` on stdin, and $OUTLAST_EVENT and $OUTLAST_MESSAGE."),
    "to": list_of(TEXT).doc("Apprise URLs, with the extra `notify`. $NAME is read at sending, and never stored."),
    "when": list_of(choice(*(each.value for each in Occasion))).doc(
        "Any of `end`, `stuck` and `first_failure`. Default: the first two."
    ),
}
_NOTIFY = then(record(_NOTIFY_FIELDS), _notify).doc("Who is told when the run ends, or needs a person.")

RESOURCE_FIELDS = {
    "cpus": count(1).doc("Default: 1."),
    "mem": MEMORY.doc("Such as 8G."),
    "gpus": scalar(units.parse_gpus, {"type": "number", "minimum": 0}).doc(
        "A whole number, or a part of one to share, from 0.01."
    ),
    "gpu_type": scalar(_name, {"type": "string"}).doc("On Slurm, such as h100."),
    "nodes": count(1).doc("Default: 1."),
    "time": DURATION.doc("The limit for an attempt."),
    "host": TEXT.doc("The one host to run on."),
    "max_mem": MEMORY.doc("A task that runs out gets more, up to this."),
    "max_time": DURATION.doc("The same, for time."),
}
_PROFILES = mapping(record(RESOURCE_FIELDS), check_name).doc(
    "Named sets of `resources`. A site's win over the recipe's."
)

STAGE_FIELDS = {
    "run": TEXT.doc("The bash script of each task."),
    "sbatch": then(list_of(TEXT), _sbatch).doc("Instead of `run`: a batch script, or a list of it and its arguments."),
    "setup": _LINES.doc("Lines put before the script."),
    "env": mapping(Field(_variable, TEXT.schema), check_variable).doc("Variables to set."),
    "workdir": TEXT.doc("Where tasks start. Default: the recipe's folder."),
    "wrap": _WORDS.doc("Arguments put before the shell, such as [apptainer, exec, --nv, image.sif]."),
    "matrix": then(list_of(then(mapping(_AXIS, check_parameter), _not_empty)), _not_empty).doc(
        "A task for each combination of its axes. An axis is a list, {range: [first, last, step]}, "
        "{glob: PATTERN} or {lines: FILE}. A list of matrices joins them."
    ),
    "exclude": list_of(then(mapping(list_of(TEXT)), _not_empty)).doc("Combinations to leave out."),
    "table": either(then(TEXT, lambda file, _: {"file": file}), _TABLE).doc(
        "A CSV, TSV or JSON Lines file with a task in each row, crossed with `matrix`."
    ),
    "key": list_of(TEXT).doc("The table's columns that make a task's id. Default: all."),
    "search": search_field(check_parameter).doc("Have a sampler choose each task's values, to optimise a metric."),
    "needs": list_of(either(then(TEXT, lambda name, _: {"stage": name}), then(_NEED, _need))).doc(
        "Stages that must succeed first."
    ),
    "tags": list_of(TEXT).doc("Labels for --only."),
    "resources": record({key: _or_parameter(field) for key, field in RESOURCE_FIELDS.items()}, keeps_nulls=True).doc(
        "What a task gets on each node."
    ),
    "profile": TEXT.doc("A name from `profiles`."),
    "launch": choice("per_node", "per_gpu", "head").doc(
        "How many copies of the script start. `head` starts one, for `srun` or `mpirun`."
    ),
    "retries": count(0).doc("More attempts after the task's own failure. Default: 0."),
    "infra_retries": count(0).doc("More attempts after failures that are not its fault. Default: 8."),
    "rules": list_of(then(_RULE, _rule)).doc("They give failures their cause. The first that fits counts."),
    "stall": either(then(DURATION, lambda after, _: {"after": after}), _STALL).doc(
        "A task is hung after this long without output."
    ),
    "checkpoint": then(
        _CHECKPOINT,
        lambda given, _: {"signal": "USR2", "grace": 120.0, "max_resumes": 100} | given,
    ).doc("Warn the task before its time ends, and resume it."),
    "inputs": list_of(TEXT).doc("Files, folders or globs that a task reads. It runs again when they change."),
    "untracked": list_of(TEXT).doc("Variables and files whose changes do not make a result stale."),
    "outputs": list_of(TEXT).doc("Files that a task must write. A script that skips finished work can `touch` them."),
    "shards": SHARDS.doc("Split an input, with a task for each part."),
    "map": MAP.doc("Instead of `run`: pass each shard's rows through Python, or through a served model."),
    "service": SERVICE.doc("A server that is kept running beside the stage's tasks."),
    "task_dir": FLAG.doc(
        "Give each task a folder that is kept across attempts. It is on with `checkpoint` or `search`, "
        "or if the stage names OUTLAST_TASK_DIR."
    ),
    "allow_failure": FLAG.doc("Its failure does not fail the run. What needs it is still skipped."),
    "no_overlap": FLAG.doc("Start no attempt until the one before is known to be dead."),
    "max_parallel": count(1).doc("The most tasks of this stage at a time."),
}
_MISPLACED = dict.fromkeys(RESOURCE_FIELDS, "It belongs under `resources`.")
_MISPLACED |= dict.fromkeys(("space", "trials", "sampler", "prune"), "It belongs under `search`.")
_MISPLACED["budget"] = "It belongs at the top of the recipe, since it is the whole run's."
STAGE = record(STAGE_FIELDS, hints=_MISPLACED, keeps_nulls=True)


def _variable_name(text: str) -> str:
    if "=" in text or text.startswith("$"):
        raise ValueError("this takes a variable's bare name, such as HF_TOKEN. Its value comes from the environment.")
    return text


def parse_login(text: str) -> str:
    if re.fullmatch(r"ssh://[^\s/]+|[^\s:/-][^\s:/]*|(\S+@)?[\da-fA-F]*:[\da-fA-F:]*:[\da-fA-F]+", text):
        return text
    raise ValueError(
        f'"{text}" is not a host. Write it like me@hpc.example.org. A port or a jump host belongs in ~/.ssh/config, '
        "and a folder in the site's `dir`."
    )


_MODE = choice("auto", "pool", "jobs")
SITE_FIELDS = {
    "backend": choice("local", "slurm", "ssh").doc("The kind of site."),
    "mode": _MODE.doc("On Slurm, whether tasks share jobs or each has its own."),
    "nodes": count(1).doc("The most nodes held at once. Default on Slurm: about 32 for each pool."),
    "nodes_per_job": count(1).doc("Ask for wide jobs, where few jobs are allowed."),
    "cpus": count(1).doc("The most CPUs to use on each host."),
    "time": DURATION.doc("Of each Slurm job."),
    "idle": DURATION.doc("A node or a worker with no work is given up after this. Default: 2m."),
    "lost_after": DURATION.doc("The silence after which a node counts as lost. Default: 90s."),
    "options": _WORDS.doc("Passed to sbatch or ssh as they are."),
    "stages": mapping(record({"options": _WORDS, "mode": _MODE, "time": DURATION})).doc(
        "More `options`, a `mode` and a `time`, by stage."
    ),
    "profiles": _PROFILES,
    "setup": _LINES.doc("Lines put before every script on this site, such as `module load`."),
    "health": TEXT.doc("A command run on each node before it gets work."),
    "health_timeout": DURATION.doc("For each check. Default: 60s."),
    "gpu_checks": FLAG.doc("false turns the built-in nvidia-smi and DCGM checks off."),
    "outage": DURATION.doc(
        "How long to wait when tasks fail on every node at once, or a filesystem fails. Default: 30m."
    ),
    "notify": _NOTIFY,
    "hosts": then(list_of(TEXT), _hosts).doc("For SSH, such as n[1-4]."),
    "login": scalar(parse_login, {"type": "string"}).doc("Where the run lives, such as me@hpc.example.org."),
    "dir": TEXT.doc("The project's copy on that host, on a filesystem that the nodes share. Default: under ~/outlast."),
    "prepare": _LINES.doc("A command to run in `dir` after files have changed, before any job is submitted."),
    "pass_env": list_of(scalar(_variable_name, {"type": "string"})).doc("Variables to carry over SSH."),
    "python": TEXT.doc("The Python of the SSH hosts, or of the `login` host. Default: python3."),
    "wrap": _WORDS.doc("How to start a Megatron workload's container, with $image and $mounts."),
    "platforms": list_of(TEXT).doc("The Megatron platforms that it serves."),
    "artifacts": TEXT.doc("The folder that holds Megatron artifacts."),
}
_WHICH_HOST = "A cluster's login node goes in `login`, and SSH hosts in `hosts`."
SITES = mapping(record(SITE_FIELDS, ["backend"], hints={"host": _WHICH_HOST}), check_name).doc(
    "Places to run, for --on."
)

RECIPE = record(
    {
        "name": scalar(_name, {"type": "string"}).doc("The run's name. Default: the file's stem."),
        "code": list_of(TEXT).doc(
            "Files, folders or globs to freeze, as $OUTLAST_CODE; or `git` for all that it tracks."
        ),
        "notify": _NOTIFY,
        "budget": BUDGET.doc("Nothing new starts once the run's attempts have held this much."),
        "defaults": STAGE.doc("Any stage key, for every stage."),
        "profiles": _PROFILES,
        "stages": mapping(STAGE, check_name, in_path=False).doc("The stages, by name."),
        "sites": SITES,
    },
    hints=dict.fromkeys(STAGE_FIELDS, "It belongs in a stage, under `stages`, or under `defaults`."),
    ignored_prefix="x-",
)


def json_schema() -> Json:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "outlast recipe", **RECIPE.schema}
