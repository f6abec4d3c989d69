"""Megatron-LM's CI recipes. The real ones are not ours to ship, so their tests skip when they are absent."""

import json
from collections import Counter

import pytest
from subjects.megatron import REAL, needs_real_recipes

from outlast.base.errors import OutlastError
from outlast.client.prepare import prepare
from outlast.client.sources import Invocation, WorkSource

TIERS = {"mr-github-slim": "L0", "mr-github": "L1", "nightly": "L2", "weekly": "L3"}


def workloads(folder, **only):
    prepared = prepare(
        WorkSource(Invocation([str(REAL / folder)], only={key: [value] for key, value in only.items()})),
        print,
        to_run=False,
    )
    return [details["workload"] for found in prepared.chosen.values() for details in found.details.values()], prepared


@needs_real_recipes
@pytest.mark.parametrize(("folder", "count", "dropped", "added"), [("2025-09", 217, 1, 0), ("2026-08", 625, 0, 2)])
def test_expansions_and_filters_match_megatrons_own(folder, count, dropped, added):
    theirs = [json.loads(line) for line in (REAL / f"{folder}.workloads.jsonl").read_text().splitlines()]
    keys = sorted(set.intersection(*map(set, theirs)) - {"file"} | {"tag"})
    ours, prepared = workloads(folder)

    def tally(rows):
        rows = [row | {"scope": TIERS.get(row["scope"], row["scope"])} for row in rows]  # we keep it as typed
        return Counter(json.dumps([row.get(key) for key in keys]) for row in rows)

    extra, lacking = tally(ours) - tally(theirs), tally(theirs) - tally(ours)
    assert (len(ours), lacking.total(), extra.total()) == (count, dropped, added)
    assert sum("It runs once" in warning for warning in prepared.warnings) == dropped
    for case in map(json.loads, (REAL / f"{folder}.filters.jsonl").read_text().splitlines()):
        only = {key.replace("platform", "platforms"): value for key, value in case["filter"].items()}
        try:
            chosen = tally(workloads(folder, **only)[0])
        except OutlastError:
            chosen = Counter()
        assert chosen.total() + (lacking & chosen).total() - (extra & chosen).total() == case["workloads"], case


@needs_real_recipes
def test_typos_are_warned_of():
    warnings = [
        warning for folder in ("2025-09", "2026-08") for warning in workloads(folder)[1].warnings if "typo" in warning
    ]
    assert len(warnings) == 1 and '"dg  x_h100" looks like a typo for "dgx_h100"' in warnings[0]
