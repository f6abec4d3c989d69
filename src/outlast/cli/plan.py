from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator
from typing import Any

import click

from ..base.errors import OutlastError
from ..base.io.records import Json
from ..base.text import duration, plural, shorten
from ..client.prepare import Prepared, prepare
from ..client.preview import Preview, Tally
from ..client.review import environment_of
from ..client.sources import WorkSource
from ..core.reconcile import wording
from ..core.scheduling import budget
from ..protocol.body import Map
from ..protocol.plan import Expansion, Need, Stage, full_params, with_setup
from ..protocol.provenance import Verdict
from ..protocol.resources import Resources
from ..recipe.expand.tasks import sizes_of
from ..report.progress import say
from ..rundir.folder import RunFolder
from ..shards.merge.merged_files import altered
from .forwarding import forward_work
from .run import redo_filters, request_from
from .shared import json_option, print_lines, recipe_options, stale_option, write_file, yes_option

_SHOWN_IDS = 6


@click.command()
@recipe_options
@click.option("--yaml", "yaml_file", type=click.Path(allow_dash=True), metavar="FILE", help="Write the tasks as YAML.")
@click.option("--redo", multiple=True, metavar="KEY=A,B", help="Count these as stale, with all that need them.")
@click.option("--fresh", is_flag=True, help="Count everything as stale.")
@stale_option
@yes_option
@json_option
def plan(
    redo: tuple[str, ...], fresh: bool, stale: str | None, yaml_file: str | None, as_json: bool, **flags: Any
) -> int:
    """Check a recipe and show what would run, without running it.

    \b
    Examples:
      outlast plan sweep.yaml
      outlast plan sweep.yaml --on slurm
      outlast plan recipes/ --only scope=mr --yaml workloads.yaml
    """
    request = request_from(flags)
    request.redo, request.stale = redo_filters(redo, fresh), stale
    source = WorkSource(request)
    if (code := forward_work(source)) is not None:
        return code
    prepared = prepare(source, say, to_run=False)
    tallies, notes = _forecast(prepared)
    for warning in prepared.warnings + notes:
        say(warning)
    stages = [stage for stage in prepared.plan.stages if stage.name in prepared.chosen or stage in prepared.late]
    described = [_describe(prepared, stage) | tallies[stage.name]._asdict() for stage in stages]
    if yaml_file:
        import yaml

        tasks = [task.pop("workload", {}) | task for task in _tasks(prepared)]
        plain = json.loads(json.dumps(tasks))  # shared lists would become aliases
        write_file(yaml_file, yaml.safe_dump(plain, sort_keys=False, allow_unicode=True).encode())
    if as_json:
        _print_json(described, _tasks(prepared))
    elif yaml_file != "-":
        print_lines(_lines(prepared, stages, described))
    return 0


def _forecast(prepared: Prepared) -> tuple[dict[str, Tally], list[str]]:
    """For each stage, and what `run` would say."""
    plan, folder = prepared.plan, RunFolder(prepared.folder)
    if not os.path.exists(folder.marker):
        tallies = {name: Tally(0, 0, len(found.ids)) for name, found in prepared.chosen.items()}
        return tallies | {stage.name: Tally(0, 0, None) for stage in prepared.late}, []
    plan.environment = environment_of(folder, may_write=False)
    preview, refusal = Preview(RunFolder.open(prepared.folder), plan, prepared.code), []
    try:
        found = preview.diff(Verdict(plan.stale or Verdict.RERUN), prepared.expansions)
    except OutlastError as error:
        found, refusal = preview.diff(Verdict.RERUN, prepared.expansions), [f"`run` would refuse this: {error}"]
    notes = [*preview.warnings, *wording.lines(preview.state, found), *refusal]
    merged = (altered(stage.merged_targets) for stage in preview.state.stages.values())
    notes += [f"{each.describe()}, so it is merged again." for own in merged for each in own]
    if not plan.is_fresh and budget.is_exhausted(preview.state, plan.budget, time.time()):
        notes.append("The `budget` is spent, so `run` would start nothing and replace nothing.")
    elif found.is_costly and not plan.stale:
        notes.append(
            f"That repeats {duration(found.seconds)} of task time, so `run` asks first, unless --stale answers."
        )
    return {stage.name: preview.tally(found.stages[stage.name]) for stage in plan.stages}, notes


def _print_json(stages: list[Json], tasks: Iterator[Json]) -> None:
    """Task by task, a line each, since there may be too many to hold at once."""
    print(f'{{"stages": {json.dumps(stages)}, "tasks": [', end="")
    for place, task in enumerate(tasks):
        print("," if place else "", json.dumps(task), sep="\n", end="")
    print("]}")


def _describe(prepared: Prepared, stage: Stage) -> Json:
    found = prepared.chosen.get(stage.name)
    count, sizes = len(found.ids) if found else None, sizes_of(stage, found)
    explanation = prepared.target.explain(stage, sizes[0], count or 1) if sizes else None
    return {"name": stage.name, "tasks": count, "rows": _rows(found)} | (explanation._asdict() if explanation else {})


def _rows(found: Expansion | None) -> int | None:
    """None where there is no input, or it is cut without being read."""
    counts = [each["piece"].get("rows") for each in found.details.values() if "piece" in each] if found else []
    return sum(filter(None, counts)) if counts and None not in counts else None


def _tasks(prepared: Prepared) -> Iterator[Json]:
    for stage in prepared.plan.stages:
        script = with_setup(
            stage.setup, f"# map {stage.body.call or 'chat'}" if isinstance(stage.body, Map) else stage.run
        )
        found = prepared.chosen.get(stage.name)
        if found is None:
            continue
        for task_id in found.ids:
            details = found.details.get(task_id, {})
            yield {
                "id": task_id,
                "stage": stage.name,
                "params": full_params(task_id, details),
                "resources": (
                    Resources(**details["resources"]) if "resources" in details else stage.resources
                )._asdict(),
                "script": with_setup(prepared.plan.site.setup, details.get("run", script)),
                "needs": list(map(_need, stage.needs)),
                "rows": details["piece"].get("rows") if "piece" in details else None,
            } | ({"workload": details["workload"]} if "workload" in details else {})


def _need(need: Need) -> Json | str:
    keys = {key: value for key, value in need._asdict().items() if value}
    if best := need.best:
        keys["best"] = {"min" if best.goal.is_lowest else "max": best.goal.metric, "top": best.top, "peak": best.peak}
    return keys if len(keys) > 1 else need.stage


def _lines(prepared: Prepared, stages: list[Stage], described: list[Json]) -> Iterator[str]:
    total = sum(len(found.ids) for found in prepared.chosen.values())
    so_far = " known so far" if prepared.late else ""
    yield f"{prepared.plan.name} on {prepared.plan.site.name}: {plural(total, 'task')}{so_far}"
    for stage, about in zip(stages, described, strict=True):
        found = prepared.chosen.get(stage.name)
        sizes, ids = sizes_of(stage, found), found.ids if found else []
        count = plural(len(ids), "task") if found else "tasks listed once its needs are met"
        needs = ", ".join(need.stage + (f" (same {', '.join(need.same)})" if need.same else "") for need in stage.needs)
        size = sizes[0].describe() if len(sizes) == 1 else "of several sizes"
        rows = f" of {plural(about['rows'], 'row')} in all" if about["rows"] else ""
        yield f"\n{stage.name}: {count}{rows}, {size}" + (needs and f", after {needs}")
        if search := stage.search:
            pruning = f", with {search.prune} pruning" if search.prunes else ""
            yield f"  a {search.sampler} search of {', '.join(search.names)} for the {search.goal.describe()}{pruning}"
        if about["done"] or about["stale"]:
            yield "  " + ", ".join(f"{about[key]:,} {key}" for key in Tally._fields if about[key] is not None)
        if "mode" in about:
            yield f"  mode {about['mode']}, because {about['why']}\n  {about['sbatch']}"
        yield from (f"  {shorten(task_id, 200)}" for task_id in ids[:_SHOWN_IDS] if task_id != stage.name)
        if len(ids) > _SHOWN_IDS:
            yield f"  and {len(ids) - _SHOWN_IDS:,} more; --json lists all"
