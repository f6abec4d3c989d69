"""From what was asked to a plan. Everything that can be found wrong before running is found here."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from ..backends import gateway_for
from ..backends.gateway import Say
from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..base.taskid import substitute, variables_in
from ..base.text import HIDDEN, some_of
from ..core.graph import pairing
from ..core.graph.selection import Choice, choose, matches
from ..protocol.plan import Expansion, Filter, Notify, Plan, Site, Stage, full_params
from ..recipe.code import commit_of
from ..recipe.expand.counts import check_stated_counts, check_total
from ..recipe.expand.products import set_products
from ..recipe.expand.tasks import Lister, sizes_of
from ..recipe.importers import megatron
from ..recipe.importers.sbatch import is_batch_script
from ..recipe.stages import unset_variables
from ..recipe.syntax.document import Problems
from ..rundir.folder import RunFolder
from ..shards.surroundings import as_listed
from . import preflight, trial
from .filters import check_filter
from .freezing import Snapshot, take_snapshots
from .liveness import Liveness
from .sources import Invocation, WorkSource
from .target import Target


@dataclass
class Prepared:
    """A plan that has passed every check that can be made before running."""

    plan: Plan
    folder: str
    target: Target
    expansions: dict[str, Expansion]  # of the stages whose tasks are known already
    chosen: dict[str, Expansion]  # the part of those that --only wants
    late: list[Stage]  # the chosen stages whose tasks are listed only once their needs are met
    warnings: list[str]
    code: list[Snapshot] = field(default_factory=list)


def prepare(source: WorkSource, say: Say, to_run: bool = True, now: bool = False) -> Prepared:
    """Raises OutlastError with every problem that it finds. What the request leaves out is as in the folder's last run.

    `to_run` is False for `plan`. With `now`, the plan may be for an edit of the live run.
    """
    request, recipes, name, path = source.request, source.recipes, source.name, source.folder
    problems = recipes.problems
    earlier = remembered_request(path)
    _check_owner(request, earlier, path)
    on = source.on(earlier.get("on"))
    site_options = request.site_options
    if site_options is None and on == earlier.get("on"):
        site_options = earlier.get("site_options")
    if now and request.cpus is None and earlier and Liveness(RunFolder.open(path)).summary().is_live:
        request.cpus = earlier.get("cpus")
    home = os.path.dirname(os.path.abspath(recipes.own[0][0])) if recipes.own else request.cwd
    try:
        site = source.site(on or "local", home, site_options or ())
    except OutlastError as error:
        problems.include(*error.problems)
        site = Site()
    shows_exports = bool(earlier) and earlier.get("shows_exports", True)  # a run of format 1 keeps its ids
    stages = source.stages(site, path, earlier.get("axes", {}), shows_exports)
    if request.limit and not problems:
        stages = trial.as_a_trial(stages, request.limit, path, problems.warnings)
    only = _on_served_platforms(request.only, site) if recipes.megatron else request.only
    plan = Plan(name, stages, site, os.urandom(8).hex(), only=only, redo=request.redo, retry=request.retry)
    plan.keep_going, plan.budget = request.keep_going, recipes.budget
    plan.notify, plan.stale, plan.retries_rejects = recipes.notify, request.stale, request.retries_rejects
    check_listeners(plan.listeners, problems)
    split_inputs = not to_run or any({"shard", "shard!"} & each.keys() for each in [only, *plan.redo])
    listed = _shards_so_far(stages, path) if split_inputs and earlier else {}
    expansions = _expand_all(plan, problems, listed, split_inputs)
    if problems and not site.is_local:
        problems.raise_any()
    site.survey = gateway_for(site).survey(say)
    late = [stage for stage in stages if stage.is_late]
    prepared = Prepared(plan, path, Target(site), expansions, chosen=expansions, late=late, warnings=problems.warnings)
    if not problems:
        _narrow(prepared)
        prepared.code = take_snapshots(recipes, stages, expansions, path)
        set_products(stages, expansions)
        _check_variables(prepared, problems)
        preflight.check(plan, prepared.chosen, prepared.late, problems)
    prepared.warnings += _warnings(prepared, to_run)
    if only != request.only:
        prepared.warnings += _unserved_warnings(prepared, request.only)
    _check_fit(prepared, problems, say, is_binding=to_run or on is not None)
    workloads = [d["workload"] for found in prepared.chosen.values() for d in found.details.values() if "workload" in d]
    if to_run and (errors := megatron.validate_for_site(workloads, site, request.options.get("no_container", False))):
        raise OutlastError(*errors)
    axes = {key: values for key, values in (earlier.get("axes", {}) | request.axes).items() if values}
    plan.request = _to_remember(request, plan) | {
        "on": on,
        "site_options": site_options,
        "axes": axes,
        "run_path": os.path.relpath(path, request.cwd),
        "commit": commit_of(home),
        "shows_exports": shows_exports,
        "from_environment": _from_environment(plan),
    }
    return prepared


def _warnings(prepared: Prepared, to_run: bool) -> Iterator[str]:
    if not to_run:  # a run gives these itself, once it has read its inputs
        yield from (warning for found in prepared.expansions.values() for warning in found.warnings)
    if "gpu" in prepared.plan.budget and not prepared.plan.may_want_gpus:
        yield "The `budget` is of GPU time, and no stage asks for `gpus`, so it limits nothing. Did you mean `cpu`?"


def _check_owner(request: Invocation, earlier: Json, path: str) -> None:
    """Two files of one name, in different folders or of different kinds, must not take each other's results.

    Nor must a trial and a real run.
    """
    if earlier and request.limit and not earlier.get("limit"):
        raise OutlastError(f"{path} holds a real run, which a trial would undo. Give --limit another --dir, or none.")
    if request.folder:
        return
    given = [os.path.relpath(each) for each in request.recipes or filter(None, [request.commands])]
    before = earlier.get("recipes") or filter(None, [earlier.get("commands")])
    before = [os.path.relpath(each, earlier["cwd"]) for each in before if each != "-"]
    if not set(given).isdisjoint(before):
        return
    for old, new in itertools.product(before, given):
        is_a_namesake = os.path.basename(old) == os.path.basename(new) or is_batch_script(old) or is_batch_script(new)
        if is_a_namesake and os.path.exists(old) and not os.path.samefile(old, new):
            raise OutlastError(f"{path} is the run of {old}, not of {new}. Name a folder for this one with --dir.")


def remembered_request(path: str) -> Json:
    if not os.path.exists(RunFolder(path).marker):
        return {}
    liveness = Liveness(RunFolder.open(path))
    request = (liveness.saved_summary() or liveness.summary()).request
    if not any(HIDDEN in option for option in request.get("site_options") or ()):
        return request
    from ..store.replay import read_state

    return read_state(RunFolder.open(path))[0].plan.request


def _to_remember(request: Invocation, plan: Plan) -> Json:
    """The request, for later commands. By its `digest`, another `run` tells whether it asks for the same work."""
    work = [
        [{**replace(stage, not_before=None).to_json(), "where": None} for stage in plan.stages],
        plan.only,
        plan.redo,
        plan.retry or None,
        *filter(None, [plan.budget]),
    ]
    remembered = asdict(request) | {"recipes": [os.path.abspath(path) for path in request.recipes], "folder": None}
    if request.commands and request.commands != "-":
        remembered["commands"] = os.path.abspath(request.commands)
    return remembered | {"digest": hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()}


def _from_environment(plan: Plan) -> list[str]:
    """The names of the variables that the plan takes from this command. On an SSH host, tasks have the host's."""
    texts = [url for listener in plan.listeners for url in listener.get("to", ())]
    for stage in plan.stages if not plan.site.is_remote else ():
        texts += (*stage.env.values(), *stage.wrap)
    return sorted({name for text in texts for name in variables_in(text) if name in os.environ})


def _on_served_platforms(only: Filter, site: Site) -> Filter:
    """`only`, kept to the Megatron platforms that the site serves."""
    if not site.platforms:
        return only
    if others := [platform for platform in only.get("platforms", ()) if platform not in site.platforms]:
        raise OutlastError(
            f'--only: the site "{site.name}" does not serve {others[0]}. {did_you_mean(others[0], site.platforms)}'
        )
    return {"platforms": site.platforms} | only


def _unserved_warnings(prepared: Prepared, asked: Filter) -> list[str]:
    """A warning, if that has left out workloads that were asked for."""
    site = prepared.plan.site
    platforms = [
        details["workload"].get("platforms")
        for stage in prepared.plan.stages
        for id_, details in (stage.tasks or {}).items()
        if "workload" in details and matches(asked, stage, id_, details)
    ]
    others = [str(each) for each in platforms if each not in site.platforms]
    text = (
        f"{len(others):,} of the {len(platforms):,} chosen workloads are left out, since the site "
        f'"{site.name}" does not serve {some_of(sorted(set(others)))}.'
    )
    return [text] if others else []


def _shards_so_far(stages: list[Stage], path: str) -> dict[str, Expansion]:
    """An incremental stage numbers its new shards after those that the run already has."""
    if not any((stage.shards or {}).get("incremental") for stage in stages):
        return {}
    from ..store.replay import replay

    return as_listed(replay(RunFolder.open(path)))


def _expand_all(
    plan: Plan, problems: Problems, earlier: dict[str, Expansion], split_inputs: bool
) -> dict[str, Expansion]:
    lister = Lister(plan.stages, earlier, split_inputs)
    expansions, has_problems = lister.found, bool(problems)
    check_stated_counts(plan.stages)
    for stage in plan.stages:
        try:
            lacks_upstream = stage.shards_from and (stage.shards_from not in expansions or not stage.upstream)
            if not (stage.is_late or lacks_upstream or (has_problems and (stage.sizing or stage.exclude))):
                lister.expand(stage)
        except OutlastError as error:
            problems.include(*error.problems)
        check_total(stage, lister.total)
    if not problems:
        _check_pairs(plan, expansions, problems, split_inputs)
    return expansions


def _check_pairs(plan: Plan, expansions: dict[str, Expansion], problems: Problems, has_every_shard: bool) -> None:
    """A task that needs others with the `same` parameters must have some."""
    for stage in plan.stages:
        for need in (need for need in stage.needs if need.same and {stage.name, need.stage} <= expansions.keys()):
            own, above = (_keys(expansions[name], need.same) for name in (stage.name, need.stage))
            if "shard" not in need.same and (orphan := next((own[key] for key in own if key not in above), None)):
                problems.include(
                    f"{stage.at('needs')}: no task of {need.stage} has the same {', '.join(need.same)} as {orphan}. "
                    "Make the two matrices agree."
                )
            sides = expansions[stage.name].tasks(), expansions[need.stage].tasks()
            if has_every_shard and (why := pairing.mismatch(stage, need, *sides)):
                problems.include(why)


def _keys(found: Expansion, same: tuple[str, ...]) -> dict[tuple[str | None, ...], str]:
    return {tuple(map(full_params(id_, found.details.get(id_)).get, same)): id_ for id_ in found.ids}


def _narrow(prepared: Prepared) -> None:
    """Check --only and --redo, and cut `chosen` and `late` down to what --only wants."""
    plan, expansions = prepared.plan, prepared.expansions
    for flag, wanted in [("--only", plan.only), *(("--redo", each) for each in plan.redo)]:
        if wanted:
            check_filter(flag, wanted, plan.stages, expansions)
    if plan.only:
        choices = choose(plan.stages, plan.only, lambda stage: expansions[stage.name])
        prepared.chosen = {name: _part(found, choices[name]) for name, found in expansions.items() if choices[name]}
        prepared.late = [stage for stage in prepared.late if choices[stage.name]]
        chosen = [stage for stage in plan.stages if choices[stage.name]]
        for wanted in plan.redo:
            check_filter("--redo, within --only", wanted, chosen, prepared.chosen)


def _check_variables(prepared: Prepared, problems: Problems) -> None:
    for stage in prepared.plan.stages:
        if stage.name in prepared.chosen or stage in prepared.late:
            problems.include(*unset_variables(stage, prepared.plan.site, prepared.expansions.get(stage.name)))


def _part(found: Expansion, choice: Choice) -> Expansion:
    ids = [id_ for id_ in found.ids if choice.includes(id_, found.details.get(id_))]
    return Expansion(ids, {id_: found.details[id_] for id_ in ids if id_ in found.details})


def _check_fit(prepared: Prepared, problems: Problems, say: Say, is_binding: bool) -> None:
    """`plan` without a site only warns, since the recipe may be meant for somewhere else."""
    late = {stage.name for stage in prepared.late}
    stages = [stage for stage in prepared.plan.stages if stage.name in prepared.chosen or stage.name in late]
    sizes = [(stage, size) for stage in stages for size in sizes_of(stage, prepared.chosen.get(stage.name))]
    errors, warnings = prepared.target.check(sizes, say)
    prepared.warnings += warnings
    if is_binding:
        problems.include(*errors)
    else:
        prepared.warnings += [f"Warning, if it is to run here: {why}" for why in errors[:1]]
    problems.raise_any()


def check_listeners(listeners: list[Notify], problems: Problems) -> None:
    """A fault in `notify` would otherwise show only as a notice that never comes."""
    urls = [url for listener in listeners for url in listener.get("to", ())]
    if not urls:
        return
    try:
        import apprise
    except ImportError:
        problems.include("notify.to needs Apprise. Install it with: pip install 'outlast[notify]'")
        return
    for place, url in enumerate(urls, 1):
        if unset := [name for name in variables_in(url) if not os.environ.get(name)]:
            problems.warnings.append(f"notify.to: ${unset[0]} is not set, so nothing will be sent there.")
        elif not apprise.Apprise().add(substitute(url, os.environ)):
            problems.include(f"notify.to: entry {place} is not a URL that Apprise knows. Write it like ntfy://TOPIC.")
