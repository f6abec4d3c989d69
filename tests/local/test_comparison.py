"""`--against`: one run beside another, or beside what it has replaced."""

import csv
import io
import json

from browser import dom_after
from subjects.search import REPORT, search_stage, write_search

NIGHTLY = """
    case $test-$night in
        breaks-2 | mends-1 | broken-*) exit 1;;
        flaky-2) [ $OUTLAST_ATTEMPT -gt $((night - 1 + ${earlier:-0})) ];;
        slows-2) sleep 2;;
    esac
    case $test in improves) report 1 $((5 - night));; '<b>') report 1 $night;; *) report 1 1;; esac
"""
TESTS = ["breaks", "mends", "broken", "flaky", "slows", "improves", "<b>", "same"]


def night(project, number, *flags, tests=TESTS, **env):
    stage = {"matrix": {"test": tests}, "env": {"night": number, **env}, "setup": REPORT, "run": NIGHTLY, "retries": 1}
    project.recipe(json.dumps({"stages": {"t": stage}}))
    project.run("--keep-going", *flags, code=1)


def named(changes):
    ids = {kind: [each if isinstance(each, str) else each["id"] for each in own] for kind, own in changes.items()}
    return {kind: [each[len("t[test=") : -1] for each in own] for kind, own in ids.items() if own}


EXPECTED = {
    "new_failures": ["breaks"],
    "fixed": ["mends"],
    "flaky": ["flaky"],
    "better": ["improves"],
    "worse": ["<b>"],
}


def test_two_runs_are_joined_by_id_in_every_format(project, tmp_path):
    night(project, 1, "--dir", "monday", tests=[*TESTS, "old"])
    night(project, 2, "--dir", "tuesday", tests=[*TESTS, "new"])
    flags = "--dir", "tuesday", "--against", "monday"
    found = project.json("results", *flags, code=0)
    changes = named(found["changes"])
    assert "slows" in changes.pop("slower") and changes == EXPECTED | {"added": ["new"], "removed": ["old"]}
    against = {row["params"]["test"]: row["against"] for row in found["results"]}
    assert against["improves"] == {"state": "succeeded", "metrics": {"step": 1, "loss": 4}} and against["new"] is None
    assert named(project.json("results", *flags, "--max", "loss", "--top", 1)["changes"])["better"] == ["<b>"]
    text = project.outlast("results", *flags).stdout
    assert text.startswith("Against monday:\n  New failures (1):\n    t[test=breaks]\n")
    assert "failed (was succeeded)" in text and "3 (was 4)" in text
    sheet = {
        row["test"]: row for row in csv.DictReader(io.StringIO(project.outlast("report", "--csv", "-", *flags).stdout))
    }
    assert (sheet["mends"]["against.state"], sheet["improves"]["against.loss"]) == ("failed", "4")
    dom = dom_after(project.outlast("report", "--html", "-", *flags).stdout, "", tmp_path)
    assert "<li>t[test=&lt;b&gt;] " in dom and ">3 (was 4)</td>" in dom and ">succeeded (was failed)</td>" in dom
    assert (
        "is the run that is shown"
        in project.outlast("results", "--dir", "monday", "--against", "monday", code=2).stderr
    )
    assert project.outlast("results", "--dir", "monday", "--against", "friday", code=2).stderr.count("--against: ") == 1


def test_earlier_is_what_the_last_rerun_replaced(project):
    night(project, 1)
    assert "has been replaced" in project.outlast("results", "--against", "earlier", code=2).stderr
    night(project, 2, "--fresh", earlier=1)
    changes = named(project.json("results", "--against", "earlier")["changes"])
    assert "slows" in changes.pop("slower") and changes == EXPECTED
    night(project, 2, "--only", "test=same", "--redo", "test=same", "--only", "test=broken", earlier=1)
    compared = [
        row["params"]["test"] for row in project.json("results", "--against", "earlier")["results"] if row["against"]
    ]
    assert compared == ["broken", "same"]


def test_means_are_compared_with_means(project):
    for folder, shift in (("a", 0), ("b", 10)):
        project.recipe(
            json.dumps(
                {"stages": {"t": {"matrix": {"seed": [1, 3]}, "setup": REPORT, "run": f"report 1 $((seed + {shift}))"}}}
            )
        )
        project.run("--dir", folder)
    (row,) = project.json("results", "--dir", "b", "--against", "a", "--mean-over", "seed")["results"]
    assert (row["metrics"]["loss"], row["against"]["metrics"]["loss"]) == (12, 2)


def test_searches_are_compared_by_their_best_trial(project):
    for seed, run in enumerate(["report 1 1$x", "report 1 $x"]):
        write_search(project, run, 3, seed=seed, space={"x": {"uniform": [0.1, 0.9]}})
        project.run()
    found = project.json("results", "--against", "earlier", "--min", "loss")
    assert [each["id"] for each in found["changes"]["better"]] == [found["results"][0]["id"]] and not found["changes"][
        "worse"
    ]
    assert all(row["against"]["params"]["x"] != row["params"]["x"] for row in found["results"])


def test_a_metric_that_has_become_nan_is_worse_and_a_longer_search_counts_whole(project):
    for folder, loss, trials in (("a", "1", 4), ("b", "NaN", 1)):
        stages = {
            "plain": {"setup": REPORT, "run": f"report 1 {loss}"},
            "t": search_stage("report 1 $((9 - trial))", trials),
        }
        project.recipe(json.dumps({"stages": stages}))
        project.run("--dir", folder)
    worse = project.json("results", "--dir", "b", "--against", "a")["changes"]["worse"]
    assert [(each["id"], each["before"], each["now"]) for each in worse] == [("plain", 1, None), ("t[trial=0]", 6, 9)]
    assert "loss 1 to not finite" in project.outlast("results", "--dir", "b", "--against", "a").stdout


def test_last_nights_failure_does_not_make_tonights_pass_flaky_in_junit(project):
    project.recipe("stages: {t: {run: test -e fixed}}")
    project.run(code=1)
    project.touch("fixed")
    project.run("--fresh")
    junit = project.outlast("report", "--junit", "-").stdout
    assert "flakyFailure" not in junit and '<property name="attempts" value="1"' in junit
