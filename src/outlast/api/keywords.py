"""The keywords of `Pool.add` and `Executor`, read as a recipe's keys of the same names are."""

from __future__ import annotations

import re
import signal
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..client.review import check_answer
from ..client.sites import surveyed_site
from ..client.target import Target
from ..protocol.plan import Site, Stage
from ..protocol.provenance import Verdict
from ..protocol.resources import Resources
from ..recipe import stages
from ..recipe.expand.tasks import MAX_VALUE
from ..recipe.stages import size_complaint
from ..recipe.syntax.document import Node, Problems
from ..recipe.syntax.grammar import RESOURCE_FIELDS, SITE_FIELDS, STAGE_FIELDS
from ..report.progress import say

Lines = str | Sequence[str]
Keys = Mapping[str, object]

_FIELDS = {**STAGE_FIELDS, **RESOURCE_FIELDS, "options": SITE_FIELDS["options"]}


def read(caller: str, given: Keys) -> Json:
    """The parsed values of the keywords that are not None. `caller` begins each error message."""
    problems = Problems()
    values = {key: _FIELDS[key].read(_node(value), key, problems) for key, value in given.items() if value is not None}
    try:
        problems.raise_any()
    except OutlastError as error:
        raise OutlastError(*(f"{caller}: {problem.removeprefix(':0: ')}" for problem in error.problems)) from None
    return values


def _node(value: Any) -> Node:
    if isinstance(value, Mapping):
        return Node({str(key): _node(each) for key, each in value.items() if each is not None}, "", 0)
    if isinstance(value, list | tuple):
        return Node(list(map(_node, value)), "", 0)
    if isinstance(value, signal.Signals):
        return Node(value.name, "", 0)
    return Node(str(value).lower() if isinstance(value, bool) else str(value), "", 0)


def columns_for(caller: str, params: Keys | None) -> dict[str, str]:
    """As text, which is what --only compares."""
    if params is not None and not isinstance(params, Mapping):
        raise OutlastError(f'{caller}: `params` takes a dict, such as {{"lr": 0.1}}.')
    for key, value in (params or {}).items():
        if not (isinstance(key, str) and re.fullmatch(r"[^=\s]*[^=!\s]", key)):
            raise OutlastError(f"{caller}: params: {key!r} cannot be a key of --only. Use a name without spaces or =.")
        if len(str(value)) > MAX_VALUE:
            raise OutlastError(f'{caller}: params: "{key}" passes the limit of {MAX_VALUE:,} characters. Shorten it.')
    return {key: str(value) for key, value in (params or {}).items()}


def site_for(caller: str, on: str | None, cpus: int | None, options: Lines | None) -> Site:
    words = read(caller, {"options": [options] if isinstance(options, str) else options}).get("options", [])
    return surveyed_site(on or "local", (), say, cpus, words)


def answer_for(caller: str, stale: str | None) -> str:
    """A program cannot be asked, so what is stale runs again unless it says otherwise."""
    return check_answer(caller, stale) or Verdict.RERUN.value


def check_variables(caller: str, keys: Json, site: Site) -> None:
    stage = Stage(caller, env=keys.get("env", {}), wrap=keys.get("wrap", []))
    if (stage.env or stage.wrap) and (problems := list(stages.unset_variables(stage, site, None))):
        raise OutlastError(*problems)


def needs_a_task_dir(keys: Json) -> bool:
    texts = [keys.get("setup", ""), *keys.get("wrap", ()), *keys.get("env", {}).values()]
    return "checkpoint" in keys or any("OUTLAST_TASK_DIR" in text for text in texts)


class Sizes:
    """Refuses at once what the site could never run."""

    def __init__(self, site: Site) -> None:
        self._site, self._topology = site, Target(site).topology
        self._fitting: set[tuple[Resources, str]] = set()

    def take(self, caller: str, keys: Json, stage: Stage) -> Resources:
        """Remove the resources and the profile from `keys`, and return the size that they ask for."""
        profile, profiles = keys.pop("profile", None), self._site.profiles
        if profile is not None and profile not in profiles:
            raise OutlastError(f'{caller}: the site has no profile "{profile}". {did_you_mean(profile, profiles)}')
        check_variables(caller, keys, self._site)
        own = {key: keys.pop(key) for key in RESOURCE_FIELDS if key in keys}
        size, checkpoint = Resources(**profiles.get(profile or "", {}) | own), keys.get("checkpoint")
        if (size, repr(checkpoint)) not in self._fitting:
            spec = Stage(stage.name, checkpoint=checkpoint, body=stage.body)
            may_conflict = checkpoint or not own.keys().isdisjoint(("nodes", "max_mem", "max_time"))
            if may_conflict and (complaint := size_complaint(spec, size)):
                raise OutlastError(f"{caller}: {complaint}")
            if error := self._topology.validate(spec, size):
                raise OutlastError(error)
            self._fitting.add((size, repr(checkpoint)))
        return size
