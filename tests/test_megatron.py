"""Megatron-LM's CI recipes. The real ones are not ours to ship, so their tests skip when they are absent."""

import json
from collections import Counter

import junitparser
import pytest
import yaml
from harness import ROOT

from outlast.base.errors import OutlastError
from outlast.client.prepare import prepare
from outlast.client.sources import Invocation

REAL = ROOT.parent / "shared/megatron"
needs_real_recipes = pytest.mark.skipif(not REAL.is_dir(), reason="Megatron's recipes are not beside this checkout")
TIERS = {"mr-github-slim": "L0", "mr-github": "L1", "nightly": "L2", "weekly": "L3"}

RECIPE = """
    type: basic
    spec:
      name: "{test_case}_{environment}"
      model: tiny
      build: image-{environment}
      nodes: 1
      gpus: 0
      n_repeat: 3
      artifacts: {/data: "text/{platforms}"}
      script: |
        echo "{name} x{n_repeat} ${{IMAGE-}} ${{MOUNTS-}}"
        mkdir "{artifacts_dir}/checkpoints"
    products:
      - test_case: [one, a/b*]
        products:
          - {environment: [dev], scope: [nightly], platforms: [small, large]}
"""


@pytest.fixture
def ci(project):
    project.write("ci/tiny.yaml", RECIPE)
    project.write("ci/_build-dev.yaml", "type: build\nspec: {name: image-dev, source: {image: 'example.org:5000/ci'}}")
    site = {
        "backend": "local",
        "wrap": ["env", "IMAGE=$image", "MOUNTS=$mounts"],
        "platforms": ["small"],
        "artifacts": "/store",
    }
    project.write("config/outlast/sites.yaml", json.dumps({"sites": {"boxed": site}}))
    return project


def workloads(folder, **only):
    prepared = prepare(
        Invocation([str(REAL / folder)], only={key: [value] for key, value in only.items()}), print, to_run=False
    )
    return [details["workload"] for found in prepared.chosen.values() for details in found.details.values()], prepared


def test_a_container_script_needs_a_wrap_or_a_flag_that_insists(ci):
    assert "--no-container" in ci.outlast("run", "ci", code=2).stderr
    ci.outlast("run", "ci/tiny.yaml", "--no-container", "--only", "scope=L2", "--only", "cadence=nightly")
    assert ci.status()["counts"]["succeeded"] == 4


def test_the_site_starts_the_container_and_checkpoints_are_kept_by_name(ci):
    ci.outlast("run", "ci", "--on", "boxed", "--image-tag", "v2", "--set", "n_repeat=1", "--keep-checkpoints")
    run = ci.path / ".outlast/ci"
    assert (
        ci.outlast("logs", "one").stdout == f"one_dev x1 example.org:5000/ci:v2 {run}:{run},/store/text/small:/data\n"
    )
    assert len(ci.tasks()) == 2 and ci.outlast("report", "--csv", "-").stdout.count("artifacts/checkpoints") == 2


def with_script(ci, script):
    ci.write("ci/tiny.yaml", RECIPE.replace('mkdir "{artifacts_dir}/checkpoints"', script))
    return "run", "ci", "--on", "boxed", "--only", "test_case=one"


def test_another_image_is_another_test(ci):
    run = with_script(ci, "mark ran")
    for tag, runs in [("v1", 1), ("v1", 1), ("v2", 2)]:
        ci.outlast(*run, "--image-tag", tag)
        assert len(ci.marks("ran")) == runs
    assert ":v2 " in ci.outlast("logs", "one").stdout


def test_workloads_for_other_platforms_are_counted(ci):
    assert "2 of the 4 chosen workloads are left out" in ci.outlast("run", "ci", "--on", "boxed").stderr


@pytest.mark.parametrize(
    ("line", "flags", "attempts"),
    [
        ("free(): invalid pointer", [], 9),
        ("Throughput is slower than expected!", [], 3),
        ("a wrong loss", [], 1),
        ("a wrong loss", ["--retries", 2], 3),
    ],
)
def test_flaky_workloads_are_tried_again_on_one_host(ci, line, flags, attempts):
    ci.outlast(*with_script(ci, f"mark ran; echo '{line}'; seq 300; false"), *flags, code=1)
    assert len(ci.marks("ran")) == attempts


@pytest.mark.parametrize("folder", ["plain", "it's a $run"])
def test_a_folder_is_a_path_in_any_quotes(ci, folder):
    run = with_script(ci, """touch '{assets_dir}/a' "{assets_dir}/b" {assets_dir}/c; echo $RECORD_CHECKPOINTS""")
    ci.outlast(*run, "--keep-checkpoints", "--dir", folder)
    assert sorted(path.name for path in (ci.path / folder).glob("**/assets/*")) == ["a", "b", "c"]
    assert ci.outlast("logs", "one", "--dir", folder).stdout.endswith("\ntrue\n")


def test_plan_writes_the_workloads_as_yaml(ci):
    written = yaml.safe_load(
        ci.outlast("plan", "ci", "--yaml", "-", "--image", "other", "--set", "time_limit=60").stdout
    )
    assert [(each["image"], each["n_repeat"], each["resources"]["time"]) for each in written] == [
        ("other", "3", 60)
    ] * 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "{artifacts_dir}",
            "{artifact_dir}",
            'tiny.yaml:12: spec.script: {artifact_dir} is not a known placeholder. Did you mean "artifacts_dir"',
        ),
        ("{artifacts_dir}", "{name.__class__}", "Only plain names"),
        ("image-{environment}", "nope", 'tiny.yaml:5: spec.build: there is no build "nope"'),
    ],
)
def test_bad_workloads(ci, old, new, message):
    ci.write("ci/tiny.yaml", RECIPE.replace(old, new))
    assert message in ci.outlast("plan", "ci", code=2).stderr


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
def test_slips_are_warned_of():
    warnings = [
        warning for folder in ("2025-09", "2026-08") for warning in workloads(folder)[1].warnings if "slip" in warning
    ]
    assert len(warnings) == 1 and '"dg  x_h100" looks like a slip for "dgx_h100"' in warnings[0]


@needs_real_recipes
def test_a_selection_runs_on_the_cluster_with_junit_out(site):
    site.define(quick={"wrap": ["env", "IMAGE=$image"], "platforms": ["dgx_h100"], "artifacts": "/store"})
    site.outlast(
        "run", REAL / "2026-08", "--on", "quick", "--only", "scope=L0-smoke", "--set", "gpus=2", "--set", "nodes=1"
    )
    report = junitparser.JUnitXml.fromstring(site.outlast("report", "--junit", "-").stdout.encode())
    assert (report.failures, report.errors) == (0, 0) and report.tests >= 4
    assert "test_case=bert_mcore_tp1_pp2\n" in site.outlast("logs", "bert_mcore_tp1_pp2").stdout
    site.assert_clean()
