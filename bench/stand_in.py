"""An agent that runs nothing. It answers each task at once, with a line of log, and a metric if its script has one.

The task with i=1 fails, which leaves something to resume.
"""

import os
import sys
import time

from outlast.base.io import records
from outlast.base.process import procs
from outlast.protocol import messages
from outlast.protocol.causes import Cause
from outlast.protocol.outcomes import Diagnosis, Findings, Outcome, Success
from outlast.protocol.resources import Capacity
from outlast.rundir.paths import AgentFolder

# The second name is the first release's.
SITE_CUSTOMIZE = f"""
from outlast.backends import local
local.agent_command = local.python_command = lambda python, *_: [python, "-E", {__file__!r}]
"""


class StandIn:
    def __init__(self, folder):
        self.folder, self.logged, self.spec, self.version = folder, 0, None, None

    def run(self):
        records.write_at(self.folder.claim, 0, records.encode(procs.identity(os.getpid())))
        inbox = records.Tail(self.folder.inbox(self.folder.latest_inbox()))
        while True:
            for data in inbox.read_all():
                # It serves earlier releases too, and says little enough for all.
                if data.get("t") == messages.Setup.TAG:
                    self.version, data["protocol"] = data.get("protocol", 1), messages.VERSION
                message = messages.decode_to_agent(data)
                if isinstance(message, messages.Quit):
                    self.say(messages.Bye(messages.Departure(Cause.CANCELLED, "it was dismissed")))
                    return
                self.obey(message)
            time.sleep(0.002)

    def say(self, message):
        records.append_to(self.folder.outbox, records.encode(message.to_json()))

    def obey(self, message):
        if isinstance(message, messages.Setup):
            node, own = procs.host_name(), procs.identity(os.getpid())
            self.say(messages.InStep(message.lease, []))
            greeting = node, Capacity(message.cpus, 1000, 0), time.time(), None, True, node, 0, own
            self.say(messages.Hello(*greeting, self.version))
        elif isinstance(message, messages.DefineStage):
            self.spec = message.spec
        elif isinstance(message, messages.StartTasks):
            self.answer([order for order in message.tasks if not self.fails(order)])

    def fails(self, order):
        if not order.id.endswith("[i=1]"):
            return False
        outcome = Outcome(Diagnosis(Cause.ERROR, "it exited with 1"), 1, time.time(), 0.001)
        self.say(messages.AttemptEnded(order.task, order.attempt, outcome))
        return True

    def answer(self, orders):
        now, successes, lines = round(time.time(), 3), [], [f"{order.id}\n" for order in orders]
        for order, line in zip(orders, lines, strict=True):
            found = (
                Findings({"loss": (order.task * 7919 + 13) % 1_000_003 / 1e6}) if "METRICS" in self.spec.run else None
            )
            successes.append(Success(order.task, order.attempt, now, 0.001, 0.001, None, self.logged, len(line), found))
            self.logged += len(line)
        records.append_to(self.folder.packed_log, "".join(lines).encode())
        self.say(messages.Progress(successes, []))


if __name__ == "__main__":
    StandIn(AgentFolder(sys.argv[1])).run()
