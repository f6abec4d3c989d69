"""`outlast top` and a search, for a run that lives on a login node."""

import json

from subjects.search import write_search
from terminal import terminal


def test_top_follows_and_steers_a_run_there_and_outlasts_its_connection(laptop):
    laptop.recipe(json.dumps({"stages": {"t": {"matrix": {"i": [1, 2]}, "run": "echo hello from $i; await never"}}}))
    laptop.run("--on", "hpc", "--detach")
    with terminal(laptop, "top") as top:
        top.shows("2 running")
        top.press("/", "i=2", "Enter", "Enter")
        top.shows("hello from 2")
        laptop.drop_the_connection()
        top.press("n")
        top.shows("CPUs", "2/")
        top.press("C")
        top.shows("Cancel all of .outlast/r?")
        top.press("y")
        top.shows("was cancelled")
        top.press("q")
        top.shows("exit 0")


def test_a_search_names_the_python_there_that_lacks_optuna(laptop):
    write_search(laptop)
    said = laptop.run("--on", "box", code=2).stderr
    assert "this needs optuna, which /usr/bin/python3" in said and "outlast[search]" in said
