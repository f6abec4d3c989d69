"""A real agent with real tasks, no coordinator, and a clock that the test sets. Run as `bare_agent.py FOLDER`.

It is a process of its own, since an agent reaps and kills whatever children it does not know.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

from testbed import until

from outlast.base.io import records
from outlast.protocol import messages
from outlast.protocol.plan import Stage
from outlast.protocol.resources import Resources
from outlast.rundir.paths import AgentFolder

_LONGEST_STEP = 2.0  # the agent would take a longer one for a pause of its node


class BareAgent:
    def __init__(self, project, **setup):
        self._project, self._folder = project, AgentFolder(str(project.path / "run/agents/a"))
        os.makedirs(self._folder.path)
        Path(self._folder.outbox).touch()
        self._outbox, self._heard, self._tasks, self._ahead = records.Tail(self._folder.outbox), [], 0, 0
        run = {"lease": 1, "run_folder": str(project.path / "run"), "run_id": os.urandom(5).hex(), "python": None}
        node = {"node": "n", "rank": 0, "cpus": 4, "wants_gpus": False, "idle": 1e6, "beat": 5, "drill": False}
        health = {"health": None, "health_folder": "", "health_deadline": 1e6}
        self.send(messages.Setup(**run, **node, **health, **setup, protocol=messages.VERSION))
        self._set_clock()
        self._process = subprocess.Popen([sys.executable, __file__, self._folder.path], env=project.env)

    def send(self, message):
        records.append_to(self._folder.inbox(1), records.encode(message.to_json()))

    def start(self, run, size=None, **keys):
        """Returns the task's number."""
        stage = Stage(f"t{self._tasks}", run=run, folder=str(self._project.path), **keys)
        self.send(messages.DefineStage(messages.StageSpec.of(stage)))
        self.send(
            messages.StartTasks(stage.name, size or Resources(), [messages.TaskOrder(self._tasks, 1, stage.name)])
        )
        self._tasks += 1
        return self._tasks - 1

    def advance(self, seconds):
        """In steps, with a turn of the agent's loop after each."""
        self._ahead += seconds
        self._set_clock()
        until(lambda: _read_number(f"{self._folder.path}/reached") >= self._ahead, "the clock to be moved on")

    def heard(self, kind):
        self._heard += map(messages.decode_from_agent, self._outbox.read_all())
        return [message for message in self._heard if isinstance(message, kind)]

    def failure(self, task):
        return next((each.outcome.diagnosis for each in self.heard(messages.AttemptEnded) if each.task == task), None)

    def has_succeeded(self, task):
        return any(each.task == task for message in self.heard(messages.Progress) for each in message.succeeded)

    def close(self):
        self.send(messages.Quit())
        assert self._process.wait(60) == 0

    def _set_clock(self):
        records.replace_file(f"{self._folder.path}/ahead", str(self._ahead).encode())


def _read_number(path):
    return float(Path(path).read_text()) if os.path.exists(path) else 0


def _main():
    from outlast.agent.backlog import Backlog
    from outlast.agent.loop import Agent
    from outlast.agent.node.scratch import Scratch
    from outlast.base.process import ownership

    class Clock:
        ahead = 0

        def monotonic(self):
            return time.monotonic() + self.ahead

        def time(self):
            return time.time() + self.ahead

    class SteppedAgent(Agent):
        def _wait(self, before):
            records.replace_file(f"{folder.path}/reached", str(clock.ahead).encode())
            if (wanted := _read_number(f"{folder.path}/ahead")) > clock.ahead:
                clock.ahead = min(wanted, clock.ahead + _LONGEST_STEP)
                before = clock.monotonic()
            return super()._wait(before)

    folder, clock = AgentFolder(sys.argv[1]), Clock()
    setup = messages.decode_to_agent(records.Tail(folder.inbox(1)).read()[0])
    ownership.adopt_orphans()
    backlog, scratch = Backlog(folder, lambda: False, clock), Scratch(f"{folder.path}/scratch")
    SteppedAgent(backlog, setup, scratch, clock, clock.monotonic(), os.getppid()).run()
    os._exit(0)


if __name__ == "__main__":
    _main()
