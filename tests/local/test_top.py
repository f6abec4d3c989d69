"""`outlast top`, in tmux."""

import json
import sys

import pytest
from harness import lines_run
from subjects.search import REPORT
from terminal import terminal
from testbed import until

from bench.scale import run_with_stand_in
from outlast.top import viewer
from outlast.top.pictures import Page, View

RUN = r"""
    mark start; report 1 4; report 2 3
    printf '[bold]as typed[/] \033]0;title\a\033[2Jafter\n'
    [ $name != broken ] || [ -e fixed ] || { echo no such model; exit 1; }
    await more; echo "more of $name"; await go
"""


def start(project, **keys):
    stage = {"matrix": {"name": ["broken", "one", "two", "late", "last"]}, "setup": REPORT, "run": RUN, **keys}
    project.recipe(
        json.dumps({"stages": {"t": stage, "after": {"needs": [{"stage": "t", "partial": True}], "run": "true"}}})
    )
    project.run("-j", 2, "--detach")
    project.await_marks("start", 3)


@pytest.mark.parametrize("columns", [80, 160])
def test_it_leads_from_the_tasks_to_a_log_its_curves_why_nodes_and_other_runs(project, columns):
    project.outlast("run", "--script", "true", "--dir", "older")
    start(project)
    with terminal(project, "top", columns=columns) as top:
        screen = top.shows("r is running", "loss=3 step=2", "exit 1: no such model", "for room: 1 CPU", "for t")
        assert screen.index("t[name=one]") < screen.index("t[name=broken]") < screen.index("t[name=late]")
        top.press("Down", "Enter")
        top.shows("t[name=two]: log", "[bold]as typed[/] after")
        project.touch("more")
        top.shows("more of two")
        top.press("m")
        top.shows("loss: 3 at step 2", "\u2588")
        top.press("t", "/", "failed", "Enter", "w")
        top.shows("t[name=broken]: why", "Attempt 1 on")
        top.press("n")
        top.shows("CPUs", "2/2")
        top.press("o", "/", "older", "Enter", "Enter")
        top.shows("1 of 1 succeeded", without=["t[name="])
        top.press("q")
        top.shows("exit 0")
        assert top.tmux("display-message", "-p", "#{pane_title}").strip() != "title"
    project.touch("go")
    project.outlast("wait", code=1)


def test_its_keys_steer_the_run_and_ask_before_they_stop_anything(project):
    start(project)
    with terminal(project, "top") as top:
        top.shows("no such model")
        top.press("C")
        top.shows("Cancel all of .outlast/r?")
        top.press("n")
        top.shows(without=["Cancel all"])
        top.press("/", "last", "Enter", "p")
        top.shows("1 task", "next")
        top.press("Escape")
        top.shows("t[name=one]")
        top.press("Home", "c")
        top.shows("Cancel t[name=one]?")
        top.press("y")
        assert project.await_marks("start", 4)[3][0] == "t[name=last]" and project.tasks()["t[name=one]"]["cancelled"]
        top.press("h")
        top.shows("Holding", "held")
        project.touch("fixed")
        top.press("/", "broken", "Enter", "r")
        top.shows("Retry t[name=broken]")
        top.press("y")
        until(lambda: not project.status()["counts"]["failed"], "the retry", every=0.3)
        top.press("C")
        top.shows("Cancel all of")
        top.press("y")
        top.shows("r was cancelled")
    assert project.counts("start")["t[name=two]"] == 1


def test_it_says_what_it_lacks(project):
    assert "needs a terminal" in project.outlast("top", code=2).stderr
    with terminal(project, "top") as top:
        top.shows("There is no run", "exit 2")


def test_a_key_never_reaches_another_task_that_has_the_same_values_and_more(project):
    project.recipe("stages: {t: {matrix: [{a: [1]}, {a: [1], b: [2]}], run: 'true'}}")
    project.run()
    flags = viewer.Viewer().picture(View(project.folder.path, Page.WHY, selected="0")).task_flags
    assert [task["id"] for task in project.json("status", "--tasks", *flags)["tasks"]] == ["t[a=1]"]


def test_a_picture_of_100000_tasks_costs_what_one_of_a_few_does_and_opens_no_journal(project, monkeypatch):
    project.env["OUTLAST_VALIDATE"] = ""
    run_with_stand_in(project, 100_000)
    monkeypatch.setattr(viewer, "POLL_EVERY", 0)
    own, view, opened = viewer.Viewer(), View(project.folder.path, move=70_000), []
    assert own.picture(view).total == 100_000
    own.picture(view)
    watching = [True]
    sys.addaudithook(lambda event, args: watching and event == "open" and opened.append(str(args[0])))
    cost = lines_run(lambda: own.picture(view))
    watching.clear()
    assert cost < 30_000 and 0 < len(opened) <= 3 and not any("journal" in path for path in opened), (cost, opened)
    assert [row.cells[0] for row in own.picture(View(view.folder, search="i=54321]")).rows] == ["t[i=54321]"]
