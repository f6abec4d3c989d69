"""What is stored and sent: that it is all listed, survives JSON, and is refused clearly when it is not understood."""

import subprocess
import sys

from testbed import until

from outlast.base.io import records
from outlast.protocol import messages
from outlast.protocol.causes import Cause
from outlast.protocol.programs import agent_command
from outlast.rundir.folder import RunFolder


def test_a_fact_of_a_later_release_is_refused_by_file_and_line(project):
    project.recipe("stages: {t: {run: 'true'}}")
    project.run()
    with open(project.folder.segment(1), "ab+") as journal:
        journal.write(records.encode([{"t": "dance"}]))
        journal.seek(0)
        line = len(journal.readlines())
    refusal = project.outlast("status", "--tasks", code=2).stderr
    assert f"1.jsonl:{line}: " in refusal and "a newer outlast" in refusal and "Upgrade" in refusal


# Agents of another release


def said_by(agent):
    return [messages.decode_from_agent(data) for data in records.Tail(agent.outbox).read_all()]


def test_an_agent_refuses_to_start_for_a_coordinator_of_another_protocol(project):
    agent = RunFolder.create(str(project.path / "run")).agent("1x1")
    (project.path / "run/agents/1x1").mkdir(parents=True)
    project.write(agent.inbox(1), records.encode({"t": "setup", "protocol": 99, "of": "another shape"}))
    done = subprocess.run([*agent_command(sys.executable), agent.path], env=project.env, capture_output=True, text=True)
    (bye,) = said_by(agent)
    assert done.returncode == 1 and done.stderr == f"outlast: {bye.departure.why}.\n"
    assert (
        f"it speaks protocol 99, and this agent speaks {messages.VERSION}" in done.stderr
        and "same release" in done.stderr
    )
    assert bye.departure.cause is Cause.NOT_STARTED


def test_an_agent_that_is_told_what_it_does_not_understand_leaves_and_its_task_runs_again_for_free(project):
    project.recipe("stages: {t: {run: 'mark start; [ $OUTLAST_ATTEMPT = 2 ] || await never; mark done'}}")
    project.run("--detach")
    project.await_marks("start")
    agent = project.folder.agent("1x1")
    with open(agent.inbox(1), "ab") as inbox:
        inbox.write(records.encode({"t": "dance"}))
    until(lambda: any(isinstance(message, messages.Bye) for message in said_by(agent)), "its last word")
    project.outlast("wait")
    assert project.causes() == {"t": ["preempted", None]}
    assert "of another release of outlast" in project.outlast("why", "t").stdout
    project.assert_each_done_once(1)
