"""The files that a run's own tasks declare, where those lie among a stage's `inputs`. They do not count as inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ...base.taskid import substitute, variables_in
from ...protocol.plan import Expansion, Stage, full_params
from ...provenance.files import name_in

MOST_VALUES = 2000  # of one parameter. With more, the files are left to count
_NUMBER = "[-+.e0-9]+"
_SLOT = re.compile("\0(\\w+)\0")


def set_products(stages: list[Stage], expansions: dict[str, Expansion]) -> None:
    """What the stages above it make is a true input of a stage, so only the others' files are left out."""
    above: dict[str, set[str]] = {}
    for stage in stages if any(each.inputs for each in stages) else ():
        above[stage.name] = {name for need in stage.needs for name in (need.stage, *above.get(need.stage, ()))}
    for stage in (each for each in stages if each.inputs):
        folders = tuple(_fixed_start(_template(stage, text, stage.workdir)) for text in stage.inputs or ())
        patterns = [
            _pattern(name_in(stage.folder, path), other, expansions.get(other.name))
            for other in stages
            if other.name not in above[stage.name]
            for path in _declared(other)
            if path.startswith(folders)
        ]
        stage.products = [each for each in patterns if each] or None


def _declared(stage: Stage) -> Iterator[str]:
    yield from (_template(stage, text, stage.workdir) for text in stage.outputs)
    yield from (_template(stage, text, None) for text in stage.shard_targets.values())


def _template(stage: Stage, text: str, workdir: str | None) -> str:
    """A whole path, with a slot for each parameter."""
    parts = (substitute(each, {name: f"\0{name}\0" for name in variables_in(each)}) for each in (workdir or "", text))
    return os.path.normpath(os.path.join(stage.folder, *map(os.path.expanduser, parts)))


def _fixed_start(template: str) -> str:
    return re.split(r"[\0*?[]", template)[0]


def _pattern(template: str, stage: Stage, found: Expansion | None) -> str | None:
    """Only the parameters' own values fill its slots. A wildcard could take in a true input, and hide its changes."""
    space = stage.search.space if stage.search else []
    sampled = {each.name: "|".join(map(re.escape, each.choices)) or _NUMBER for each in space}
    values: dict[str, set[str]] = {name: set() for name in _SLOT.findall(template) if name not in sampled}
    for task_id, details in found.tasks() if found and values else ():
        params = full_params(task_id, details)
        for name, own in values.items():
            own.update([params[name]] if name in params else ())
            if len(own) > MOST_VALUES:
                return None
    if not all(values.values()):
        return None
    parts = _SLOT.split(template)
    choices = sampled | {name: "|".join(map(re.escape, sorted(own))) for name, own in values.items()}
    return "".join(f"(?:{choices[part]})" if place % 2 else re.escape(part) for place, part in enumerate(parts))
