"""`stats`, and the JUnit, CSV and HTML reports."""

import csv
import html
import json
import re

import gpu_tools
import junitparser
import pytest
from browser import dom_after

HOSTILE = '</script><script>document.title="pwned"</script><img src=x onerror=document.title="pwned">]]>&\x1b[2J'


def test_stats_count_successes_alone(project):
    gpu_tools.install(project)
    project.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    project.write(
        "work.py",
        """
        import os, time, outlast
        shard = int(os.environ["OUTLAST_SHARD"])
        outlast.record(model_load_seconds=0.5, note="first")
        for _ in range(2):
            outlast.record(rows=10 + 20 * shard, input_tokens=100, output_tokens=1000, note="last", loss=float("nan"))
        time.sleep(1.5)
        assert shard == 0 or os.environ["OUTLAST_ATTEMPT"] == "2"
    """,
    )
    project.recipe(
        "stages: {fetch: {run: 'true'}, t: {shards: {count: 2}, resources: {gpus: 1}, retries: 1, run: python work.py}}"
    )
    project.run("-j", 2)
    stats = project.json("stats", code=0)
    total, shards = stats["aggregate"], stats["per_shard"]
    inference = sum(shard["runtime_seconds"] for shard in shards) - 1
    sampled = [shard for shard in shards if shard["gpu_util_pct"] is not None]
    assert sampled and {shard["gpu_util_pct"] for shard in sampled} <= {80, 20}
    expected = {
        **{"total_shards": 2, "completed_shards": 2, "total_rows_processed": 80, "num_gpus": 1},
        **{"total_input_tokens": 400, "total_output_tokens": 4000, "sum_model_load_seconds": 1},
        **{"sum_inference_runtime_seconds": inference, "input_tps_per_gpu": 400 / inference},
        **dict.fromkeys(("tokens_per_sec_per_gpu", "output_tps_per_gpu"), 4000 / inference),
        **dict.fromkeys(
            ("gpu_days_per_billion_tokens", "gpu_days_to_process_1b_tokens"), 1e9 / 4000 * inference / 86400
        ),
        "overall_throughput_rows_per_sec": 80 / total["wall_clock_runtime_seconds"],
        "mean_gpu_util_pct": sum(s["gpu_util_pct"] * s["rows_processed"] for s in sampled)
        / sum(s["rows_processed"] for s in sampled),
    }
    assert {key: total[key] for key in expected} == pytest.approx(expected, rel=1e-3)
    assert shards[0]["metrics"]["note"] == "last" and shards[0]["metrics"]["loss"] is None
    gpu = stats["time"]["gpu"]
    assert gpu["lost_seconds"]["error"] >= 1.5
    assert gpu["held_seconds"] == pytest.approx(
        gpu["useful_seconds"] + gpu["idle_seconds"] + gpu["lost_seconds"]["error"], abs=0.01
    )
    assert "resources: {cpus: 1, mem: 64M, gpus: 1, time: 1m}" in project.outlast("stats").stdout
    unknown = project.json("stats", "--only", "stage=fetch")["aggregate"]
    assert {unknown[key] for key in ("total_rows_processed", "mean_gpu_util_pct", "tokens_per_sec_per_gpu")} == {None}


def test_stragglers_are_named(project):
    project.recipe("stages: {t: {matrix: {i: [1, 2, 3, 4]}, run: '[ $i != 3 ] || sleep 3'}}")
    project.run()
    assert project.json("stats")["stragglers"][0]["id"] == "t[i=3]"


@pytest.fixture
def hostile(project):
    stages = {
        "bad": {"matrix": {"name": [HOSTILE, "=1+1"]}, "run": r'printf "%s\0\377" "$name"; false'},
        "flaky": {
            "retries": 1,
            "run": """echo '{"score": -2, "who": "@SUM(A1)"}' >> $OUTLAST_METRICS; test $OUTLAST_ATTEMPT = 2""",
        },
        "after": {"needs": ["bad"], "run": "true"},
    }
    project.recipe(json.dumps({"stages": stages}))
    project.run(code=1)
    project.outlast("report", "--html", "r.html", "--junit", "r.xml", "--csv", "r.csv")
    return project


def test_junit_and_csv(hostile):
    report = junitparser.JUnitXml.fromfile(str(hostile.path / "r.xml"))
    assert (report.tests, report.failures, report.skipped, report.errors) == (4, 2, 1, 0)
    cases = [case for suite in report for case in suite]
    assert "<img src=x" in cases[0].name and "]]>&" in cases[0].result[0].text
    assert (
        cases[2].is_passed and "<flakyFailure" in hostile.read("r.xml") and "passed_on_retry" in hostile.read("r.xml")
    )
    rows = list(csv.DictReader(hostile.read("r.csv").splitlines()))
    assert [row["state"] for row in rows] == ["failed", "failed", "succeeded", "skipped"]
    assert (rows[1]["name"], rows[2]["who"], rows[2]["score"]) == ("'=1+1", "'@SUM(A1)", "-2")


def test_an_unfinished_run_is_not_green(project):
    project.recipe("stages: {t: {run: await never}}")
    project.run("--detach")
    assert junitparser.JUnitXml.fromstring(project.outlast("report", "--junit", "-").stdout.encode()).errors == 1
    project.outlast("report", "--html", "live.html")
    project.outlast("cancel")


def test_the_page_draws_and_searches_in_chromium_and_hostile_text_stays_text(hostile, tmp_path):
    probe = """
        const pixels = byId("timeline").getContext("2d").getImageData(0, 0, byId("timeline").width, 60).data;
        const before = byId("tasks").rows.length;
        byId("search").value = "flaky"; byId("search").oninput();
        const found = byId("tasks").rows.length;
        byId("search").value = ""; byId("search").oninput();
        document.body.dataset.seen = [before, found, pixels.some((value, at) => at % 4 == 0 && value == 0xd7), document.images.length];
    """
    dom = dom_after(hostile.read("r.html"), probe, tmp_path)
    assert 'data-seen="4,1,true,0"' in dom and "<title>r: failed</title>" in dom
    assert any(HOSTILE[:60] in html.unescape(text) for text in re.findall(r"(?s)<pre[^>]*>(.*?)</pre>", dom))
    assert not re.search(r'(src|href)="?https?:', hostile.read("r.html"))
