"""Megatron-LM's CI recipes, as they are. Each model becomes a stage, and each workload a task."""

from __future__ import annotations

import difflib
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ...base.errors import OutlastError, did_you_mean
from ...base.io.records import Json
from ...base.taskid import format_id
from ...protocol.body import Script
from ...protocol.causes import Hint
from ...protocol.plan import Filter, Flaky, Site, Stage, TaskDetails
from ...protocol.resources import Resources
from ..syntax import document, units
from ..syntax.document import Node, Problems
from ..syntax.fields import TEXT, list_of

SETTABLE = ("n_repeat", "time_limit", "gpus", "nodes")
MAX_WORKLOADS = 200_000
_DEFAULTS = {"n_repeat": "1", "time_limit": "1800", "nodes": "1", "gpus": "0"}
_USUAL_CADENCES = ("pr", "nightly", "mergegroup")  # of a workload that names none
_CADENCES = (*_USUAL_CADENCES, "weekly")
_TIERS = {"mr-github-slim": "L0", "mr-github": "L1", "nightly": "L2", "weekly": "L3"}
_OTHER_NAME = _TIERS | {tier: scope for scope, tier in _TIERS.items()}
_COMMON_PLATFORMS = ("dgx_a100", "dgx_h100", "dgx_gb200")
_COMMON_USES, _MOST_USES_OF_A_TYPO, _SHORTEST_TYPO = 10, 2, 4
_PARAMS = ("test_case", "model", "environment", "scope", "platforms", "tag")
_NOT_IN_ID = ("model", "n_repeat", "time_limit", "allow_failure")
_FOLDERS = {"assets_dir": "${OUTLAST_TASK_DIR}/assets", "artifacts_dir": "${OUTLAST_TASK_DIR}/artifacts"}
# What Megatron's own CI tries again, and how often.
FLAKY = Flaky(
    signatures=[
        [
            r"Call to CUDA function failed|CUDA_LAUNCH_BLOCKING=1|invalid pointer|unaligned tcache chunk"
            r"|corrupted unsorted chunks|Segfault encountered|Fatal glibc error|Unpack failed: incomplete input"
            r"|iostream error",
            "its log shows an error that Megatron's CI counts as flaky",
            Hint.FLAKY,
        ],
        ["Throughput is slower than expected!", "it ran slower than expected", Hint.SLOW],
    ],
    tries={Hint.FLAKY: 9, Hint.EITHER: 9, Hint.SLOW: 3},
)
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}|[{}]")


@dataclass
class _Row:
    """One combination of a product's axes, and where in its file it came from."""

    path: str
    spec: Node
    block: Node
    axes: dict[str, str]
    cadence: list[str] | None


def is_megatron(root: Node) -> bool:
    return root.get("spec") is not None and root.get("type") is not None and root.get("stages") is None


def build_stages(
    files: list[tuple[str, Node]], site: Site, overrides: Filter, options: Json, problems: Problems
) -> list[Stage]:
    builder = _Workloads(_images(files, problems), site, _overrides(overrides), options, problems)
    rows: list[_Row] = []
    for path, root in files:
        if (kind := _text(root, "type")) == "basic":
            rows += _rows(path, root, problems)
        elif kind != "build":
            problems.add(
                root.at_key("type"), "type", f'"{kind}" is not known. {did_you_mean(kind, ["basic", "build"])}'
            )
    for row in rows:
        builder.add(row)
    _warn_of_typos(rows, problems)
    return list(builder.stages.values())


def _text(node: Node | None, key: str) -> str:
    found = node and node.get(key)
    return found.value if found and isinstance(found.value, str) else ""


def _parse_count(key: str, text: str) -> int:
    return units.parse_count(text, least=0 if key == "gpus" else 1)


def _overrides(given: Filter) -> dict[str, str]:
    values = {key: given[key] for key in SETTABLE if given.get(key)}
    try:
        if "time_limit" in values and not values["time_limit"][0].isdigit():
            values["time_limit"] = [str(math.ceil(units.parse_duration(",".join(values["time_limit"]))))]
        return {key: str(_parse_count(key, ",".join(value))) for key, value in values.items()}
    except ValueError as error:
        raise OutlastError(f"--set: {error}") from None


def _images(files: list[tuple[str, Node]], problems: Problems) -> dict[str, str]:
    """By build name. Builds are also looked for beside each recipe and one folder up, where Megatron keeps them."""
    roots = {os.path.abspath(path): root for path, root in files}
    beside = {os.path.dirname(path) for path in roots}
    for folder in sorted(beside) + sorted({os.path.dirname(folder) for folder in beside} - beside):
        if not os.access(folder, os.R_OK):
            continue
        for name in sorted(os.listdir(folder)):
            if re.fullmatch(r"_build-.*\.ya?ml", name) and (path := os.path.join(folder, name)) not in roots:
                roots[path] = document.load(path, problems)
    specs = [root.get("spec") for root in roots.values() if _text(root, "type") == "build"]
    return {_text(spec, "name"): _text(spec.get("source"), "image") for spec in reversed(specs) if spec}


def _blocks(node: Node, problems: Problems) -> list[Node]:
    found = node.get("products")
    if found and not (isinstance(found.value, list) and all(isinstance(each.value, dict) for each in found.value)):
        problems.add(found, "products", "this takes a list of mappings. Start each with a dash.")
        return []
    return found.value if found and isinstance(found.value, list) else []


def _lists(node: Node, problems: Problems) -> dict[str, list[str]]:
    assert isinstance(node.value, dict)
    entries = {key: value for key, value in node.value.items() if key != "products" and not value.is_null}
    lists = {key: list_of(TEXT).read(value, key, problems) for key, value in entries.items()}
    for value in set(lists.get("cadence", ())) - set(_CADENCES):
        problems.add(entries["cadence"], "cadence", f'"{value}" is not known. {did_you_mean(value, _CADENCES)}')
    return lists


def _rows(path: str, root: Node, problems: Problems) -> Iterator[_Row]:
    spec, count = root.get("spec") or root, 0
    if not _text(spec, "script"):
        problems.add(spec, "spec", "`script` is missing. Add it.")
        return
    for entry in _blocks(root, problems):
        outer = _lists(entry, problems)
        for block in _blocks(entry, problems):
            lists = outer | _lists(block, problems)
            cadence = lists.pop("cadence", None)
            if "test_case" not in lists:
                problems.add(entry, "products", "`test_case` is missing. Add it.")
            elif (count := count + math.prod(map(len, lists.values()))) > MAX_WORKLOADS:
                raise OutlastError(f"{block.where}: this passes the limit of {MAX_WORKLOADS:,} workloads in a file.")
            else:
                for values in itertools.product(*lists.values()):
                    yield _Row(path, spec, block, dict(zip(lists, values, strict=True)), cadence)


def _warn_of_typos(rows: list[_Row], problems: Problems) -> None:
    """A rare value that is nearly a common one would keep its workload out of every selection."""
    for key in ("platforms", "environment", "scope"):
        counts = Counter(row.axes[key] for row in rows if key in row.axes)
        common = [value for value, count in counts.items() if count >= _COMMON_USES] + list(_COMMON_PLATFORMS)
        for row in rows:
            value = row.axes.get(key, "")
            if counts[value] > _MOST_USES_OF_A_TYPO or value in common or len(value) < _SHORTEST_TYPO:
                continue
            if near := difflib.get_close_matches("".join(value.split()), common, n=1, cutoff=0.9):
                problems.warnings.append(
                    f'{row.block.at_key(key).where}: {key}: "{value}" looks like a typo for "{near[0]}".'
                )


class _Workloads:
    """Gathers rows into one stage for each model. Equal workloads run once; others of one id get a `variant`."""

    def __init__(
        self, images: dict[str, str], site: Site, overrides: dict[str, str], options: Json, problems: Problems
    ):
        self._images, self._site, self._overrides = images, site, overrides
        self._options, self._problems = options, problems
        self._seen: dict[tuple[str, str], str] = {}
        self.stages: dict[str, Stage] = {}

    def add(self, row: _Row) -> None:
        values = self._values_of(row)
        scripts = [self._fill(row.spec.get(key), f"spec.{key}", values) for key in ("script_setup", "script")]
        params = {key: values[key] for key in (*_PARAMS, *row.axes) if key in values}
        try:
            nodes, gpus, seconds = (_parse_count(key, values[key]) for key in ("nodes", "gpus", "time_limit"))
            allow_failure = units.parse_flag(values.get("allow_failure", "false"))
        except ValueError as error:
            self._problems.add(row.block, params["test_case"], str(error))
            return
        scope = params.get("scope", "")
        cadence = row.cadence or ([scope] if scope in ("nightly", "weekly") else list(_USUAL_CADENCES))
        workload: Json = {"name": values["name"], **params, "cadence": cadence, "build": values["build"] or None}
        workload |= {"nodes": nodes, "gpus": gpus, "time_limit": seconds, "n_repeat": values["n_repeat"]}
        workload |= self._container(row, values)
        size = Resources(gpus=gpus, nodes=nodes, time=float(seconds), cpus=self._options.get("cpus") or 1)
        script = "\n".join(filter(None, scripts))
        details: TaskDetails = {
            "params": params,
            "literal": True,
            "run": f'mkdir -p "{_FOLDERS["assets_dir"]}" "{_FOLDERS["artifacts_dir"]}"\n{script}',
            "resources": size.to_json(),
            "allow_failure": allow_failure,
            "labels": {"cadence": cadence, "scope": [_OTHER_NAME[scope]] if scope in _OTHER_NAME else []},
            "workload": workload,
        }
        if workload["build"] and self._site.wrap:
            details["wrap"] = self._site.wrap
            details["wrap_values"] = {"image": workload["image"], "mounts": self._mounts(workload)}
        if self._options.get("keep_checkpoints"):
            details["keep"] = {"checkpoints": "*/checkpoints"}
            details["run"] = "export RECORD_CHECKPOINTS=true\n" + details["run"]
        self._place(row, params, details)

    def _values_of(self, row: _Row) -> dict[str, str]:
        """What its {placeholders} stand for."""
        assert isinstance(row.spec.value, dict)
        fixed = {key: text for key in row.spec.value if (text := _text(row.spec, key))}
        values = _DEFAULTS | fixed | row.axes | self._overrides | _FOLDERS
        for key in ("name", "build"):
            values[key] = self._fill(row.spec.get(key), f"spec.{key}", values)
        return values

    def _place(self, row: _Row, params: dict[str, str], details: TaskDetails) -> None:
        name = re.sub(r"[^\w.+-]+", "_", params.get("model", "workloads"))
        if name not in self.stages:
            self.stages[name] = Stage(
                name,
                tasks={},
                task_dir=True,
                body=Script(is_generated=True),
                flaky=FLAKY,
                retries=self._options.get("retries", 0),
                folder=os.getcwd(),
                where={"": row.spec.where},
            )
        tasks = self.stages[name].tasks
        assert tasks is not None
        named = {key: value for key, value in params.items() if key not in _NOT_IN_ID}
        task_id = format_id(name, named)
        sameness = (task_id, repr(details))
        if sameness in self._seen:
            self._problems.warnings.append(
                f"{row.block.where}: {task_id} is also at {self._seen[sameness]}. It runs once."
            )
            return
        self._seen[sameness] = row.block.where
        variants = (format_id(name, named | {"variant": str(number)}) for number in itertools.count(2))
        tasks[next(each for each in itertools.chain([task_id], variants) if each not in tasks)] = details

    def _container(self, row: _Row, values: dict[str, str]) -> Json:
        build, image = values["build"], self._options.get("image")
        if build and not (image := image or self._images.get(build)):
            hint = did_you_mean(build, self._images) if self._images else "Add its _build-*.yaml file, or give --image."
            self._problems.add(row.spec.at_key("build"), "spec.build", f'there is no build "{build}". {hint}')
        if image and (tag := self._options.get("image_tag")):
            image = re.sub(r":[^:/]*$", "", image) + ":" + tag
        found = row.spec.get("artifacts")
        entries = found.value if found and isinstance(found.value, dict) else {}
        artifacts = {mount: self._fill(key, "spec.artifacts", values) for mount, key in entries.items()}
        return {"image": image if build else None, "artifacts": artifacts}

    def _mounts(self, workload: Json) -> str:
        root, run = os.path.join(self._site.folder, self._site.artifacts or ""), self._options.get("run_folder", "RUN")
        mounts = [f"{os.path.join(root, key)}:{mount}" for mount, key in workload["artifacts"].items()]
        return ",".join([f"{run}:{run}", *mounts])

    def _fill(self, node: Node | None, path: str, values: dict[str, str]) -> str:
        """The node's text, with its {placeholders} replaced as `str.format` would."""
        if node is None or not isinstance(text := node.value, str):
            return ""

        def replace(found: re.Match[str]) -> str:
            if found[0] in ("{{", "}}"):
                return found[0][0]
            if found[1] in values and found[1].isidentifier():
                return values[found[1]]
            # A block's text starts on the line after its key.
            line = node.line + text.count("\n", 0, found.start()) + ("\n" in text and not node.is_plain)
            hint = (
                did_you_mean(found[1], values) if (found[1] or "").isidentifier() else "Only plain names are filled in."
            )
            self._problems.add(
                Node("", node.file, line),
                path,
                f"{found[0]} is not a known placeholder. {hint} Write {{{{ }}}} for braces.",
            )
            return ""

        return _PLACEHOLDER.sub(replace, text)


def validate_for_site(workloads: list[Json], site: Site, is_insisted: bool) -> list[str]:
    contained = [workload for workload in workloads if workload["build"]]
    if contained and not site.wrap and not is_insisted:
        return [
            f'{contained[0]["name"]} is written for the container "{contained[0]["build"]}", and such scripts can '
            f'delete system folders, but the site "{site.name}" has no `wrap` to start one. Add a `wrap`, or insist '
            "with --no-container."
        ]
    if site.wrap and not site.artifacts and (needy := [each for each in contained if each["artifacts"]]):
        return [
            f'{needy[0]["name"]} mounts artifacts, but the site "{site.name}" does not say where they are. Add '
            "`artifacts`."
        ]
    return []
