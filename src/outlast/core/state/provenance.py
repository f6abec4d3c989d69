"""The record of what made each result, and each task's saved progress. Tasks share equal records."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from ...protocol.plan import Plan, Stage, TaskDetails
from ...protocol.provenance import Manifest

NOTHING = 0  # in place of a record's number


class StageSettings(NamedTuple):
    """What the recipe and the site give every task of a stage, as far as results depend on it."""

    digests: tuple[tuple[str, str], ...] = ()  # each under the name by which the user is told of it
    code: str = ""  # the digest of the frozen code
    variables: tuple[str, ...] = ()  # that the frozen code reads
    old_variables: tuple[tuple[str, int], ...] = ()  # in format 1: checksums of those that a batch script named


class Provenance(NamedTuple):
    """What an attempt was made from. Progress that was resumed adds the manifests of the attempts before."""

    settings: StageSettings
    environment: int  # a place in `Provenances.environments`
    manifests: tuple[str, ...] = ()
    old_programs: str = ""  # in format 1: a fingerprint of the programs that the script named
    old_inputs: str = ""  # in format 1: one digest of all its `inputs`


class Provenances:
    """Each record once, under a number. What is particular to one task is in its `own_digest` instead."""

    def __init__(self) -> None:
        self._records = [Provenance(StageSettings(), 0)]
        self._numbers: dict[Provenance, int] = {}
        self.manifests: dict[str, Manifest] = {}
        self.environments: list[dict[str, str] | None] = [None]  # as `Plan.environment`, of each run so far
        self.written: set[str] = set()  # files that the run's own tasks write, and that so never count

    def __getitem__(self, number: int) -> Provenance:
        return self._records[number]

    def number_of(self, record: Provenance) -> int:
        number = self._numbers.get(record)
        if number is None:
            number = self._numbers[record] = len(self._records)
            self._records.append(record)
        return number

    def manifests_of(self, record: Provenance) -> Iterator[Manifest]:
        return map(self.manifests.__getitem__, record.manifests)


def settings_of(spec: Stage, plan: Plan) -> StageSettings:
    needs = sorted((need.stage, need.same, need.partial) for need in spec.needs)
    values: dict[str, object] = {
        spec.body.change_label: spec.body.result_inputs(spec.run),
        "`setup`": spec.setup,
        "the site's `setup`": plan.site.setup,
        "`wrap`": spec.wrap,
        "`workdir`": spec.workdir,
        "`needs`": needs,
        "the `best` of its `needs`": sorted((need.stage, need.best) for need in spec.needs if need.best),
        "the `service`": spec.service and spec.service["run"],
    }
    values |= {env_subject(name): [value] for name, value in spec.env.items()}
    digests = tuple((name, _checksum(value)) for name, value in values.items() if value)
    old_variables = tuple(plan.request.get("variables", {}).items())
    return StageSettings(digests, spec.code or "", tuple(spec.code_variables or ()), old_variables)


def env_subject(name: str) -> str:
    return f"{name} in `env`"


def own_digest(details: TaskDetails | None) -> int:
    """Of what one task has beyond its stage: its row of a table, its command, its image or its function."""
    if not details:
        return 0
    params, image = sorted(details.get("params", {}).items()), details.get("wrap_values", {}).get("image")
    own = params, details.get("run"), details.get("wrap"), image, details.get("function"), details.get("after")
    return zlib.crc32(ascii(own).encode()) if any(own) else 0


def _checksum(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
