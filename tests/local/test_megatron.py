"""Megatron-LM's CI recipes. The real ones are not ours to ship, so their tests skip when they are absent."""

import json

import pytest
import yaml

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
