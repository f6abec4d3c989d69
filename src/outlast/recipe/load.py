"""Reading the files named on the command line into stages and a site."""

from __future__ import annotations

import os
import re
import shlex
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..base.text import some_of
from ..formats.text.textfile import shown
from ..protocol.body import Map
from ..protocol.plan import Filter, Need, Notify, Site, Stage, Upstream
from .batch_stages import take_script
from .code import CodeKey
from .importers import megatron
from .searches import add_trials, note_rankings
from .sites import build_sites
from .stages import build_stage, check_stage, folder_of, in_order
from .syntax import document, grammar
from .syntax.document import Node, Problems

_MOST_NAMES, _LONGEST_NAME = 3, 100
_SHEBANG_BYTES = 100


@dataclass
class Recipes:
    """Parsed, but not yet fitted to a site, whose profiles may override theirs."""

    problems: Problems = field(default_factory=Problems)
    sites: dict[str, Site] = field(default_factory=dict)
    own: list[tuple[str, Node, Json]] = field(default_factory=list)  # in outlast's format: path, root and checked keys
    megatron: list[tuple[str, Node]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    code: list[CodeKey] = field(default_factory=list)
    notify: list[Notify] = field(default_factory=list)
    budget: dict[str, float] = field(default_factory=dict)  # the least that any of them allows

    @property
    def name(self) -> str:
        joined = "+".join(self.names) if len(self.names) <= _MOST_NAMES else f"{self.names[0]}+{len(self.names) - 1}"
        return re.sub(r"[^\w.+-]+", "_", joined).lstrip(".")[:_LONGEST_NAME] or "run"


def read_recipes(paths: list[str]) -> Recipes:
    recipes = Recipes()
    seen = set()
    for given in paths:
        name = os.path.splitext(os.path.basename(os.path.abspath(given)))[0]
        for path in _files_in(given):
            if os.path.realpath(path) not in seen:
                seen.add(os.path.realpath(path))
                try:
                    name = _read_one(path, recipes) or name
                except OutlastError as error:
                    recipes.problems.include(*error.problems)
        recipes.names.append(name)
    if not (recipes.own or recipes.megatron):
        recipes.problems.raise_any()
    return recipes


def _files_in(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    files: list[str] = []
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if name[0] != ".")
        files += (os.path.join(parent, name) for name in sorted(names) if re.fullmatch(r"[^.].*\.ya?ml", name))
    if not files:
        raise OutlastError(f"{shown(path)} holds no .yaml files. Name a recipe.")
    return files


def _is_a_plain_script(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)) or path.endswith((".yaml", ".yml")):
        return False
    with open(path, "rb") as file:
        return re.match(rb"#!.*\b(ba)?sh\b", file.read(_SHEBANG_BYTES)) is not None


def _read_one(path: str, recipes: Recipes) -> str | None:
    """Adds a file to the recipes, and returns its `name` if it has one."""
    problems = recipes.problems
    if _is_a_plain_script(path):
        raise OutlastError(
            f"{shown(path)} is a script with no #SBATCH line, and not a recipe. "
            f"Add one to run it as a batch script, or run it with --script {shlex.quote('bash ' + shown(path))}."
        )
    root = document.load(path, problems)
    if megatron.is_megatron(root):
        recipes.megatron.append((path, root))
        return None
    before = len(problems)
    values = grammar.RECIPE.read(root, "", problems) or {}
    if not values.get("stages") and not values.get("sites") and len(problems) == before:
        problems.add(root, "", "there are no stages. Start with `stages: {hello: {run: echo hello}}`.")
    recipes.sites |= build_sites(values.get("sites", {}), root.get("sites"), folder_of(path), problems)
    if values.get("code"):
        recipes.code.append(
            CodeKey(values["code"], folder_of(path), root.at_key("code").where, list(values.get("stages", ())))
        )
    if "notify" in values:
        recipes.notify.append(values["notify"] | {"folder": folder_of(path)})
    for kind, seconds in values.get("budget", {}).items():
        recipes.budget[kind] = min(seconds, recipes.budget.get(kind, seconds))
    recipes.own.append((path, root, values))
    return values.get("name")


def build_stages(recipes: Recipes, site: Site, axes: Filter, remembered: Filter, options: Json) -> list[Stage]:
    """`axes` and `remembered` are this run's and earlier runs' `--set`. Problems are left in `recipes.problems`."""
    problems, stages = recipes.problems, _own_stages(recipes, site)
    link_chains(stages, problems)
    note_rankings(stages)
    for stage in stages.values():
        check_stage(stage, stages, site, problems)
    settable = {key for stage in stages.values() for product in stage.matrix for key in product}
    still_set = {key: values for key, values in remembered.items() if key not in axes}
    problems.warnings += _hidden_values(stages, still_set)
    for product in (product for stage in stages.values() for product in stage.matrix):
        product |= {key: values for key, values in (remembered | axes).items() if key in product and values}
    if recipes.megatron:
        settable |= set(megatron.SETTABLE)
        for stage in megatron.build_stages(recipes.megatron, site, remembered | axes, options, problems):
            if stages.setdefault(stage.name, stage) is not stage:
                problems.include(f"{stages[stage.name].at()}: a Megatron model has this name too. Rename the stage.")
    if not problems:
        for key in axes.keys() - settable:
            problems.include(f'--set: no matrix has an axis "{key}". {did_you_mean(key, settable)}')
    _check_site_stages(recipes, site, stages)
    if not stages and not problems:
        problems.include("There is nothing to run: these files hold no stages or workloads. Name a recipe that does.")
    return in_order(stages, problems)


def _hidden_values(stages: dict[str, Stage], remembered: Filter) -> Iterator[str]:
    """Warnings of a recipe's values that an earlier run's `--set` still keeps out."""
    for key, kept in sorted(remembered.items()):
        axes = (product[key] for stage in stages.values() for product in stage.matrix if key in product)
        if any(not isinstance(axis, list) or set(axis) - set(kept) for axis in axes):
            yield (
                f"An earlier --set keeps {key} at {some_of(kept)}, and the recipe has other values. "
                f"`--set {key}=` undoes that."
            )


def _own_stages(recipes: Recipes, site: Site) -> dict[str, Stage]:
    """Those of the recipes in outlast's own format."""
    problems, stages = recipes.problems, dict[str, Stage]()
    for path, root, values in recipes.own:
        own_profiles = values.get("profiles", {})
        profiles = {
            name: own_profiles.get(name, {}) | site.profiles.get(name, {}) for name in own_profiles | site.profiles
        }
        for name, keys in values.get("stages", {}).items():
            stage, script = build_stage(name, keys, values.get("defaults", {}), root, profiles, folder_of(path))
            if script:
                take_script(stage, script, keys, site, problems)
            add_trials(stage, problems)
            if name in stages:
                problems.include(f"{stage.at()}: this stage is also at {stages[name].where['']}. Rename one.")
            if not (script or stage.run.strip() or isinstance(stage.body, Map)) and not _was_refused(root, name):
                problems.include(f"{stage.at()}: `run` is missing. Add the command that its tasks run.")
            stages[name] = stage
    return stages


def _check_site_stages(recipes: Recipes, site: Site, stages: dict[str, Stage]) -> None:
    if site.name not in recipes.sites:  # a site in the user's own file serves other recipes too
        return
    for name in site.stages.keys() - stages.keys():
        recipes.problems.include(f'sites.{site.name}.stages: there is no stage "{name}". {did_you_mean(name, stages)}')


def _was_refused(root: Node, name: str) -> bool:
    """Whether a missing `run` has been reported already, as a misspelt key or a bad value."""
    node = (root.get("stages") or root).get(name)
    if node is None or not isinstance(node.value, dict):
        return False
    if node.value.keys() - grammar.STAGE_FIELDS.keys() or node.get("map") or node.get("sbatch"):
        return True
    run = node.get("run")
    return run is not None and (not isinstance(run.value, str) or bool(run.value.strip()))


def link_chains(stages: dict[str, Stage], problems: Problems) -> None:
    """`shards.from`: a stage takes over the parameters and the shards of another, and needs each of them."""
    pending = {name: stage for name, stage in stages.items() if stage.shards_from}
    followers: dict[str | None, list[Stage]] = {}
    for stage in pending.values():
        followers.setdefault(stage.shards_from, []).append(stage)
    ready = deque(stage for stage in pending.values() if stage.shards_from not in pending)
    while ready:
        stage = pending.pop(ready.popleft().name)
        ready += followers.get(stage.name, ())
        if complaint := _complaint(stage, stages):
            problems.include(f"{stage.at('shards')}: {complaint}")
        else:
            _link(stage, stages[stage.shards_from or ""])
    if pending:
        stage = next(iter(pending.values()))
        problems.include(f"{stage.at('shards')}: `from` goes round in a cycle. Give the first stage an `input`.")


def _complaint(stage: Stage, stages: dict[str, Stage]) -> str | None:
    name = stage.shards_from or ""
    if name not in stages:
        return f'there is no stage "{name}". {did_you_mean(name, stages)}'
    if not stages[name].shards:
        return f"{name} has no `shards` for `from` to follow. Name its output as `input`, and put it in `needs`."
    if stages[name].table and not stages[name].key:
        return f"{name} has a `table`, and `from` must know which columns name its tasks. Give it a `key`."
    return None


def _link(stage: Stage, above: Stage) -> None:
    inherited = above.upstream or Upstream(names=[], has_table=False, is_late=False)
    names = sorted({*inherited["names"], *above.key, *(name for product in above.matrix for name in product)})
    stage.upstream = Upstream(names=names, has_table=bool(above.table) or inherited["has_table"], is_late=above.is_late)
    above.feeds_shards = True
    spelt_out = [need for need in stage.needs if need.stage == above.name and "shard" in need.same]
    implied = Need(above.name, (*names, "shard"), same_host=any(need.same_host for need in spelt_out))
    stage.needs = [implied, *(need for need in stage.needs if need not in spelt_out)]
