"""The agent's limits that take minutes or hours, on a clock that the test moves."""

import contextlib

import pytest
from bare_agent import BareAgent
from flaky_fs import HANG
from testbed import until

from outlast.protocol import messages
from outlast.protocol.causes import Cause
from outlast.protocol.resources import Resources

MANY_AN_X = "printf %0200d 0 | tr 0 x; echo"


@pytest.fixture
def agent(project):
    with contextlib.closing(BareAgent(project, outage=1800)) as agent:
        yield agent


def test_a_time_of_an_hour_ends_a_task_then_and_not_before(project, agent):
    task = agent.start("mark start; sleep 600", Resources(time=3600))
    project.await_marks("start")
    agent.advance(3400)
    assert agent.failure(task) is None
    agent.advance(200)
    assert until(lambda: agent.failure(task)).cause is Cause.TIMEOUT


def test_a_hung_mount_is_waited_for_as_long_as_the_sites_outage(project, data, agent):
    task = agent.start("touch data/out; mark start; await go", outputs=["data/out"])
    project.await_marks("start")
    data.fail(HANG)
    project.touch("go")
    until(lambda: agent.advance(5) or any(beat.hung for beat in agent.heard(messages.Heartbeat)))
    agent.advance(1600)
    assert agent.failure(task) is None
    agent.advance(200)
    failure = until(lambda: agent.failure(task))
    assert failure.cause is Cause.TRANSIENT and "data/out did not answer for 30m" in failure.why
    data.mend()


def test_output_that_a_pattern_cannot_search_is_skipped_unless_a_stop_rule_needs_it(project, agent):
    rule = {"match": "(x+x+)+y", "cause": "error"}
    stopping = agent.start(f"{MANY_AN_X}; mark start; await go", rules=[rule | {"stop": True}])
    plain = agent.start(f"{MANY_AN_X}; mark start; await go", rules=[rule])
    project.await_marks("start", 2)
    assert "`stop` rules could not be applied" in until(lambda: agent.advance(70) or agent.failure(stopping)).why
    agent.advance(70)
    project.touch("go")
    until(lambda: agent.has_succeeded(plain))
    assert any(
        each.text.startswith("t1: its patterns failed, or took over") for each in agent.heard(messages.HealthWarning)
    )
