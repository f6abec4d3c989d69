"""`notify`, with real commands and real Apprise."""

import json

import pytest
from harness import kill
from listener import listening
from testbed import until

from outlast.base.process import procs
from outlast.store import notices

RECORD = 'cat > "status-$OUTLAST_EVENT"; echo "$OUTLAST_EVENT $OUTLAST_MESSAGE" >> told'


def recipe(notify, run="true", count=1, **others):
    return json.dumps(
        {"notify": notify, "stages": {"t": {"matrix": {"i": {"range": [1, count]}}, "run": run}} | others}
    )


def told(project):
    return project.read("told").splitlines() if (project.path / "told").exists() else []


def events(project):
    project.assert_nothing_left()
    return [line.split()[0] for line in told(project)]


def test_the_end_is_told_once_by_both_ways_and_the_url_is_never_stored(project):
    with listening(refusals=1) as (url, posted):
        project.env["HOOK"] = url
        project.recipe(recipe({"to": ["$HOOK"], "run": RECORD}, "[ $i != 2 ]", 3))
        project.run(code=1)
        assert events(project) == ["end"] and json.loads(project.read("status-end")) == project.status()
    assert [(each["title"], "1 failed" in each["message"]) for each in posted] == [("outlast: r: end", True)]
    assert not any(b"s3cret" in path.read_bytes() for path in project.path.glob(".outlast/**/*") if path.is_file())


def test_a_first_failure_is_told_once_through_a_takeover_and_a_slow_command_holds_nothing_up(project):
    notify = {"run": f"{RECORD}; await later", "when": ["first_failure", "end"]}
    project.recipe(recipe(notify, "[ $i = 1 ] || await go; echo oops; [ $i = 3 ]", 3))
    project.run("-j", 3, "--detach")
    assert "t[i=1] failed" in until(lambda: told(project), "the notice")[0]
    kill(project.coordinator())
    project.touch("go")
    project.outlast("wait", code=1)
    project.touch("later")
    assert events(project) == ["first_failure", "end"]


def test_a_notice_whose_sender_dies_is_sent_again(project):
    project.recipe(recipe({"run": f"{RECORD}; await later", "when": ["first_failure"]}, "[ $i = 2 ]; await go", 2))
    project.run("-j", 2, "--detach")
    until(lambda: told(project), "the notice")
    (key,) = notices.keys(project.folder)
    kill(project.coordinator())
    kill(procs.find(notices.load(project.folder, key).sender))
    until(lambda: len(told(project)) == 2, "the second try")
    project.touch("later")
    project.touch("go")
    project.outlast("wait", code=1)
    assert events(project) == ["first_failure"] * 2


def test_a_paused_stage_needs_a_person_while_the_rest_runs_on(project):
    project.recipe(recipe({"run": RECORD}, "no-such-program", 60, slow={"run": "await go"}))
    project.run("-j", 3, "--detach")
    assert "no-such-program" in until(lambda: told(project), "the notice")[0]
    assert json.loads(project.read("status-stuck"))["state"] == "running"
    project.touch("go")
    project.outlast("wait", code=1)
    assert events(project) == ["stuck", "end"]


@pytest.mark.parametrize("failing", ["site", "recipe"])
def test_a_notifier_that_fails_beside_one_that_works_changes_nothing_and_is_reported(project, failing):
    notify = {"site": {"run": RECORD}, "recipe": {"run": RECORD}, failing: {"run": "echo no mail; exit 9"}}
    sites = {"sites": {"here": {"backend": "local", "notify": notify["site"]}}}
    project.write("config/outlast/sites.yaml", json.dumps(sites))
    project.recipe(recipe(notify["recipe"]))
    project.run("--on", "here")
    assert events(project) == ["end"]
    assert "failed for `end`: exit 9: no mail" in project.outlast("status").text


@pytest.mark.parametrize(
    ("notify", "said"),
    [
        ({"to": ["nosuch://x"]}, "not a URL that Apprise knows"),
        ({"run": "true", "when": ["ended"]}, '"end"'),
        ({"when": ["end"]}, "`run`"),
    ],
)
def test_a_fault_in_notify_shows_before_the_run(project, notify, said):
    project.recipe(recipe(notify))
    assert said in project.run(code=2).stderr
