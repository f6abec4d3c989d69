"""Users' patterns, however slow, hold up no other task."""

import contextlib
import json
import signal

from bare_agent import BareAgent
from testbed import command_line, descendants, until

from outlast.base.process import ownership
from outlast.protocol import messages

LONG_LINE = "head -c 1000000 /dev/zero | tr '\\0' x"
ENDLESS = {"match": "(x+x+)+y", "cause": "transient"}  # on a line of many an x


def test_a_wildcard_before_a_rule_is_quick_on_a_line_of_a_megabyte(project):
    rules = [{"match": ".*CUDA error.*", "cause": "oom"}]
    stage = {"rules": rules, "resources": {"time": "20s"}, "run": f"{LONG_LINE}; echo ' CUDA error: x'; exit 1"}
    project.recipe(json.dumps({"stages": {"t": stage}}))
    project.run(code=1)
    assert project.causes() == {"t": ["oom"]}


def test_a_pattern_that_never_ends_costs_only_the_task_that_needs_its_answer(project):
    script = "if [ $line = long ]; then printf %0200d 0 | tr 0 x; echo; else echo xxy; fi; exit $code"
    stages = {
        "t": {
            "matrix": {"line": ["long", "short"], "code": [0, 1]},
            "rules": [ENDLESS | {"cause": "oom"}],
            "resources": {"time": "3s"},
            "run": script,
        },
        "other": {"matrix": {"i": {"range": [1, 20]}}, "run": "mark done"},
    }
    project.recipe(json.dumps({"stages": stages}))
    assert "its patterns were still searching its log" in project.run("-j", 4, code=1).text
    causes = {name: each for name, each in project.causes().items() if name.startswith("t[")}
    assert causes == {
        "t[code=0,line=long]": [None],
        "t[code=0,line=short]": [None],
        "t[code=1,line=long]": ["timeout"],
        "t[code=1,line=short]": ["oom"],
    }
    project.assert_each_done_once(20)


def test_a_stop_rule_sees_the_last_line_of_a_log_that_outruns_its_matcher(project):
    rules = [{"match": r"(\d+ ){3}diverged", "cause": "error", "stop": True}]
    project.recipe(json.dumps({"stages": {"t": {"rules": rules, "run": "seq 2000000; echo 1 2 3 diverged"}}}))
    assert "matched the rule" in project.run(code=1).text


def test_a_matcher_that_is_killed_is_replaced(project):
    rules = [{"match": "^second$", "cause": "oom"}]
    project.recipe(json.dumps({"stages": {"t": {"rules": rules, "run": "echo first; await go; echo second; exit 1"}}}))
    project.run("--detach")
    ((agent, _),) = until(project.agents)
    (matcher,) = until(lambda: [each for each in descendants(agent.pid) if "match_lines import" in command_line(each)])
    ownership.send(matcher, signal.SIGKILL)
    project.touch("go")
    project.outlast("wait", code=1)
    assert project.causes() == {"t": ["oom"]}


def test_a_pattern_that_this_python_cannot_run_ends_no_task_that_can_do_without_it(project):
    rules = [{"match": "(?P<broken", "cause": "oom"}]  # as one of a newer Python is to an old one
    with contextlib.closing(BareAgent(project)) as agent:
        task = agent.start("echo words; exit 1", rules=rules)
        assert until(lambda: agent.failure(task)).why == "exit 1"
        assert "its patterns failed" in agent.heard(messages.HealthWarning)[0].text
