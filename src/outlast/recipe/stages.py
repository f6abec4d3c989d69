"""From a recipe's checked keys to stages, with the checks that span several keys."""

from __future__ import annotations

import graphlib
import os
import re
import shlex
from collections.abc import Iterator

from ..base.errors import did_you_mean
from ..base.io.records import Json
from ..base.taskid import unset_in, variables_in
from ..base.text import duration
from ..protocol.body import BatchScript, Map, Script
from ..protocol.plan import Expansion, Need, Site, Stage, full_params, with_setup
from ..protocol.resources import Resources
from ..provenance.variables import is_set_for_tasks
from . import batch_stages, searches
from .syntax.document import Node, Problems

KINDS = ("run", "map", "sbatch")  # the keys of which a stage has one
MAX_SCRIPT_BYTES = 130_000  # bash keeps it in memory, and every agent is sent it


def build_stage(
    name: str, own: Json, defaults: Json, root: Node, profiles: dict[str, Json], folder: str
) -> tuple[Stage, list[str] | None]:
    """With the value of its `sbatch`, which is still to be read."""
    # A key that the stage sets to null undoes its default.
    defaults = {key: value for key, value in defaults.items() if value is not None and own.get(key, "") is not None}
    own = {key: value for key, value in own.items() if value is not None}
    if own.keys() & KINDS:
        defaults = {key: value for key, value in defaults.items() if key not in KINDS}
    if "sbatch" in own or "sbatch" in defaults:
        defaults = {key: value for key, value in defaults.items() if key not in batch_stages.SAID_BY_THE_SCRIPT}
    keys = defaults | own
    script = keys.pop("sbatch", None)
    keys["env"] = defaults.get("env", {}) | own.get("env", {})
    # A stage that the defaults make all others need does not need itself.
    needs = [need for need in keys.pop("needs", ()) if "needs" in own or need["stage"] != name]
    keys.pop("resources", None)
    keys.pop("profile", None)
    # Later layers win. A profile is named by a string.
    layers = [layer for level in (defaults, own) for layer in (level.get("profile"), level.get("resources")) if layer]
    if "profile" in own and "profile" in defaults:
        layers.remove(defaults["profile"])
    if table := keys.get("table"):
        answers = {key: value for key, value in table.items() if key != "file"}
        keys |= {"table": table["file"], "table_keys": answers or None}
    needs = [Need(**need | {"same": tuple(need.get("same", ()))}) for need in needs]
    body = keys.pop("map", None) or Script()
    stage = Stage(name, body=body, needs=needs, folder=folder, **keys)
    stage.sizing = {"layers": layers, "profiles": profiles}
    stage.task_dir = stage.task_dir or _needs_task_dir(stage)
    stage.where = _places_of_keys(name, root)
    return stage, script


def _needs_task_dir(stage: Stage) -> bool:
    texts = [stage.run, stage.setup, stage.workdir or "", *stage.env.values(), *stage.wrap]
    texts += [stage.service["run"]] if stage.service else []
    texts += [*stage.outputs, *(stage.inputs or ())]
    has_files_to_keep = bool(stage.checkpoint or stage.search) or isinstance(stage.body, Map)
    return has_files_to_keep or any("OUTLAST_TASK_DIR" in text for text in texts)


def _places_of_keys(name: str, root: Node) -> dict[str, str]:
    """A stage's `where`."""
    stages = root.get("stages") or root
    where = {"": stages.at_key(name).where}
    for node in filter(None, (root.get("defaults"), stages.get(name))):
        if isinstance(node.value, dict):
            where |= {key: node.at_key(key).where for key in node.value}
    where.setdefault("resources", where.get("profile", where[""]))
    return where


def layered(sizing: Json) -> Json:
    """The keys of `resources`, from a stage's layers and profiles. Raises ValueError for an unknown profile."""
    values: Json = {}
    for layer in sizing["layers"]:
        if isinstance(layer, str) and layer not in sizing["profiles"]:
            raise ValueError(f'there is no profile "{layer}". {did_you_mean(layer, sizing["profiles"])}')
        values |= sizing["profiles"][layer] if isinstance(layer, str) else layer
    return {key: value for key, value in values.items() if value is not None}


def size_complaint(stage: Stage, size: Resources) -> str | None:
    for key, value, most in (("mem", size.mem, size.max_mem), ("time", size.time, size.max_time)):
        if most is not None and (value is None or value > most):
            return f"`max_{key}` needs a `{key}` no larger than itself, to start from. Set one."
    if isinstance(stage.body, Map) and size.nodes > 1:
        return "a `map`'s worker runs on one node. Remove `nodes`; its shards spread by themselves."
    if stage.service and size.nodes > 1:
        return "a `service` runs on one node. Remove `nodes`."
    if stage.launch == "per_gpu" and not size.gpus:
        return "`launch: per_gpu` needs GPUs. Set `gpus`."
    if size.shares_a_gpu and size.nodes > 1:
        return "a task on several nodes cannot share GPUs. Give `gpus` a whole number."
    if size.host and size.nodes > 1:
        return "`host` pins a task to one node, but `nodes` asks for more. Keep one of them."
    if stage.follows_a_host and (size.host or size.nodes > 1):
        return f"`same_host` chooses this task's one node. Remove `{'host' if size.host else 'nodes'}`."
    if stage.checkpoint and size.time and stage.checkpoint["grace"] >= size.time:
        grace = duration(stage.checkpoint["grace"])
        return f"`time` must be longer than the checkpoint's `grace` of {grace}. Shorten that."
    return None


def parameter_names(stage: Stage) -> set[str] | None:
    """None when a table will add more."""
    names = {name for product in stage.matrix for name in product} | ({"shard"} if stage.shards else set())
    if stage.table or (stage.upstream and stage.upstream["has_table"]):
        return None
    return names.union(stage.upstream["names"] if stage.upstream else (), stage.search.names if stage.search else ())


def check_stage(stage: Stage, stages: dict[str, Stage], site: Site, problems: Problems) -> None:
    _settle_size(stage, problems)
    script = stage.setup if isinstance(stage.body, BatchScript) else with_setup(stage.setup, stage.run)
    whole = with_setup(site.setup, shlex.quote(script) if site.setup and stage.wrap else script)
    if len(whole.encode(errors="replace")) > MAX_SCRIPT_BYTES:
        problems.include(
            f"{stage.at('run')}: with its `setup`, this passes the limit of {MAX_SCRIPT_BYTES:,} bytes. "
            "Move it to a file of its own."
        )
    problems.warnings += _miscased(stage, script)
    for key, text in _complaints(stage, stages):
        problems.include(f"{stage.at(key)}: {text}")


def _miscased(stage: Stage, script: str) -> Iterator[str]:
    """Warnings of a $name that differs from a parameter's only in case."""
    names = {name for product in stage.matrix for name in product}.union(
        stage.key, stage.search.names if stage.search else ()
    )
    by_case = {name.lower(): name for name in names}
    for used in dict.fromkeys(variables_in(script)):
        name = by_case.get(used.lower())
        if name is None or used in (*names, *stage.env, *os.environ):
            continue
        if not re.search(rf"(?<![\w${{]){used}\b", script):  # where it would be given a value
            yield f"{stage.at('run')}: ${used} is not set, but the parameter ${name} is. Write that."


def _complaints(stage: Stage, stages: dict[str, Stage]) -> Iterator[tuple[str, str]]:
    """Each with the key that it is about."""
    if stage.key and not stage.table:
        yield "key", "this names columns of a `table`, and there is none. Add one, or remove `key`."
    if stage.shards and any("shard" in product for product in stage.matrix):
        yield "matrix", '"shard" is taken by `shards`. Rename the parameter.'
    if isinstance(stage.body, Map):
        yield from _bad_map(stage, stage.body)
    if stage.service and stage.launch != "per_node":
        yield "launch", "a stage with a `service` runs its script once. Remove this."
    if isinstance(stage.body, Script) and (mistake := batch_stages.mistaken_command(stage.run, stage)):
        yield "run", mistake
    yield from _bad_needs(stage, stages)
    yield from searches.complaints(stage, stages, _size_texts(stage))
    if sum(need.same_host for need in stage.needs) > 1:
        yield "needs", "a task runs on one host, and several of these have `same_host`. Keep it on one."
    names = parameter_names(stage)
    if names is not None:
        yield from _bad_excludes(stage, names)
        yield from _unknown_variables(stage, names)


def _bad_map(stage: Stage, body: Map) -> Iterator[tuple[str, str]]:
    if body.chat and not (body.chat.url or stage.service):
        yield "map", "`chat` needs a server. Give the stage a `service`, or `chat` a `url`."
    if stage.run.strip():
        yield "map", "this stands in place of `run`. Keep one of them; lines that come first belong in `setup`."
    if not (stage.shards or {}).keys() & {"input", "from"}:
        yield "map", "this takes its rows from `shards`. Add those, with an `input` or `from`."
    if stage.checkpoint:
        yield "checkpoint", "a `map` saves its progress by itself. Remove this, or set it to null."
    if stage.launch != "per_node":
        yield "launch", "a `map` has one worker for each task's resources. Remove this, and ask for `gpus: 1`."


def _bad_needs(stage: Stage, stages: dict[str, Stage]) -> Iterator[tuple[str, str]]:
    for need in stage.needs:
        if need.stage not in stages:
            yield "needs", f'there is no stage "{need.stage}". {did_you_mean(need.stage, stages)}'
            continue
        for side in (stage, stages[need.stage]):
            if "shard" in need.same and side.shards and side.shards.get("incremental") and not stage.shards_from:
                yield (
                    "needs",
                    f"the shards of {side.name} are `incremental`, so their numbers change. Use `shards.from`.",
                )
            known = parameter_names(side)
            for key in need.same:
                if known is not None and key not in known:
                    yield "needs", f'{side.name} has no parameter "{key}". {did_you_mean(key, known)}'


def _bad_excludes(stage: Stage, names: set[str]) -> Iterator[tuple[str, str]]:
    for key, values in (entry for combination in stage.exclude for entry in combination.items()):
        axes = [product[key] for product in stage.matrix if key in product]
        if key not in names - {"shard"}:
            yield "exclude", f'there is no parameter "{key}". {did_you_mean(key, names)}'
        elif axes and all(isinstance(axis, list) for axis in axes):
            known = {value for axis in axes for value in axis}
            for value in set(values) - known:
                yield "exclude", f'{key} is never "{value}"; values match as typed. {did_you_mean(value, known)}'


def _unknown_variables(stage: Stage, names: set[str]) -> Iterator[tuple[str, str]]:
    texts: Json = {
        "inputs": stage.inputs or [],
        "outputs": stage.outputs,
        "workdir": [stage.workdir],
        "tags": stage.tags,
        "map": [stage.body.chat.model] if isinstance(stage.body, Map) and stage.body.chat else [],
        "resources": _size_texts(stage),
        "shards": [(stage.shards or {}).get(key) for key in ("input", "merge", "output")],
    }
    for key, text in [(name, each) for name, own in texts.items() for each in own if each]:
        is_of_one_shard = key != "shards" or text == (stage.shards or {}).get("output")
        allowed = names if is_of_one_shard else names - {"shard"}
        unknown = set(variables_in(text)) - allowed
        if key in ("inputs", "outputs", "workdir"):
            unknown.discard("OUTLAST_TASK_DIR")
        for name in unknown:
            yield key, f"${name} is not a parameter of this stage. {did_you_mean(name, allowed)}"


def _size_texts(stage: Stage) -> list[str]:
    layers = (stage.sizing or {}).get("layers", ())
    values = [value for layer in layers for value in ([layer] if isinstance(layer, str) else layer.values())]
    return [value for value in values if isinstance(value, str) and variables_in(value)]


def _settle_size(stage: Stage, problems: Problems) -> None:
    """Turns `sizing` into `resources`, unless it names parameters and so differs between tasks."""
    if not stage.sizing or _size_texts(stage):
        return
    sizing, stage.sizing = stage.sizing, None
    try:
        stage.resources = Resources(**layered(sizing))
    except ValueError as error:
        problems.include(f"{stage.at('profile')}: {error}")
        return
    if complaint := size_complaint(stage, stage.resources):
        problems.include(f"{stage.at('resources')}: {complaint}")


def in_order(stages: dict[str, Stage], problems: Problems) -> list[Stage]:
    """Each after those that it needs, and otherwise as typed."""
    needs = {name: [need.stage for need in stage.needs if need.stage in stages] for name, stage in stages.items()}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1][::-1]
        problems.include(f"{stages[cycle[0]].at('needs')}: these form a cycle: {' needs '.join(cycle)}. Remove one.")
        return list(stages.values())
    ordered: dict[str, Stage] = {}
    pending = list(reversed(stages))
    while pending:
        if earlier := [name for name in needs[pending[-1]] if name not in ordered]:
            pending += reversed(earlier)
        else:
            name = pending.pop()
            ordered[name] = stages[name]
    return list(ordered.values())


def folder_of(path: str) -> str:
    return os.path.dirname(os.path.abspath(path))


def unset_variables(stage: Stage, site: Site, found: Expansion | None) -> Iterator[str]:
    """Those in `env` and `wrap`. Taken as empty, they would turn $SCRATCH/results into /results.

    What cannot be known here, such as an SSH host's variables, is left to the agent, which fails the task.
    """
    parameters = parameter_names(stage)
    if parameters is None and found:
        parameters = set(full_params(*next(iter(found.tasks())))).union(stage.search.names if stage.search else ())
    if parameters is None or site.is_remote:
        return
    known = parameters.union(os.environ)
    texts = [*(("env", text, name) for name, text in stage.env.items()), *(("wrap", word, "") for word in stage.wrap)]
    for key, text, defined in texts:
        for name in (each for each in unset_in(text, known) if not is_set_for_tasks(each, site.backend == "slurm")):
            remedy = f"Set it, or write ${{{name}:-}} if it may be empty or is set only on the nodes."
            yield f"{stage.at(key)}: ${name} is not set. {remedy}"
        known.add(defined)
