"""Drives the real core through weeks of faults on a simulated cluster, beside two other policies.

The assumptions are the constants below; docs/internals/performance.md puts them in words.
"""

import argparse
import heapq
import itertools
import json
import math
import random
import time
from collections import Counter, deque
from dataclasses import dataclass

from outlast.core import events
from outlast.core.decisions import Moment, SendTasks
from outlast.core.engine import Engine
from outlast.core.graph.selection import Choice
from outlast.core.reconcile.proposal import Proposal, Trigger
from outlast.core.scheduling.topology import Topology
from outlast.core.state.apply import apply
from outlast.core.state.records import FAILED
from outlast.core.state.run import RunState
from outlast.protocol import facts, messages, requests
from outlast.protocol.backend import StartAgent
from outlast.protocol.causes import Cause, NodeState
from outlast.protocol.outcomes import Diagnosis, Outcome, Success
from outlast.protocol.plan import Expansion, Plan, Site, Stage
from outlast.protocol.resources import Capacity
from outlast.rundir.folder import FORMAT

HOUR, DAY = 3600, 86400
RETRIES = 3
LOST_AFTER = 90
FOR_EVER = 1e9
# Counts for 2,048 nodes in 54 days. The first five are Llama 3's 419 interruptions (arXiv 2407.21783, Table 5).
FAULTS = {"hardware": 262, "bug": 60, "network": 42, "hang": 7, "down": 48}
FAULTS |= {"black_hole": 40, "flaky": 40, "silence": 200}
COORDINATOR_DEATHS = 6
OUTAGES, OUTAGE_SECONDS = 20, (10, 1500)  # of the whole site, in which no task can start
OUTAGE_ENDS = 0.05  # of the running attempts too
POISON_SHARE = 0.001
HEALTH_CHECK_CATCHES = 0.5
LASTS = {"hardware": DAY, "black_hole": DAY, "flaky": 14 * DAY}  # if nobody notices
REPAIR = DAY  # from being quarantined


@dataclass(eq=False)
class Node:
    name: str
    defect: str | None = None
    episode: int = 0
    running: tuple | None = None  # task, attempt, start
    is_up: bool = True
    is_aside: bool = False


class World:
    """What really happens. Task lengths and faults depend on the seed alone, so each policy meets the same ones."""

    def __init__(self, policy, nodes, days, seed, fault_scale=1):
        self.chance, self.now, self.end = random.Random(seed), 0.0, days * DAY
        self.nodes = [Node(f"n{number}") for number in range(nodes)]
        self.lengths = [self.chance.uniform(2, 6) * HOUR for _ in range(int(nodes * days * 6 * 1.3))]
        self.poison = {task for task in range(len(self.lengths)) if self.chance.random() < POISON_SHARE}
        self.accepted, self.tally, self.useful = Counter(), Counter(), 0.0
        self._events, self._order = [], itertools.count()
        scale = nodes * days / (2048 * 54) * fault_scale
        for kind, count in FAULTS.items():
            for _ in range(round(count * scale)):
                # A bad node gets time to show itself before the end.
                latest = self.end - min(LASTS.get(kind, 0), self.end * 0.7)
                self.at(self.chance.uniform(0, latest), self._fault, kind, self.chance.choice(self.nodes))
        self.outage = None  # how tasks fail just now
        for number in range(OUTAGES):
            seconds = math.exp(self.chance.uniform(*map(math.log, OUTAGE_SECONDS)))
            began = self.end * (number + self.chance.uniform(0.1, 0.8)) / OUTAGES
            self.at(began, self._begin_outage, ("no_network", "no_licence")[number % 2], seconds)
        self.policy = policy(self)
        for _ in range(COORDINATOR_DEATHS):
            self.at(self.chance.uniform(0, self.end), self.policy.coordinator_dies)

    def at(self, moment, action, *args):
        heapq.heappush(self._events, (moment, next(self._order), action, args))

    def run(self):
        for node in self.nodes:
            self.policy.node_up(node)
        self.policy.step()
        while self._events and self._events[0][0] < self.end:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
            self.policy.step()
        return self

    def start(self, node, task, attempt):
        running = node.running = (task, attempt, self.now)
        length, cause = self.lengths[task], None
        if node.defect in ("hardware", "black_hole"):
            length, cause = 30, "node_fault" if node.defect == "hardware" else "error"
        elif self.outage:
            length, cause = 5, self.outage
        elif task in self.poison:  # half of them print what looks like a hardware error
            length, cause = length * 0.1, "node_fault" if task % 2 else "error"
        elif node.defect == "flaky" and self.chance.random() < 0.2:
            length, cause = length * self.chance.random(), "error"
        self.at(self.now + length, self._finish, node, running, cause)

    def accept(self, task):
        self.accepted[task] += 1
        self.useful += self.lengths[task] * (self.accepted[task] == 1)

    def quarantined(self, node):
        if not node.is_aside:
            node.is_aside = True
            self.tally["set_aside"] += 1
            self.tally["caught" if node.defect else "wrongly"] += 1
            node.episode += 1
            self.at(self.now + REPAIR, self._repair, node, node.episode)

    def _finish(self, node, running, cause):
        if node.running is running:
            node.running = None
            delay = self.chance.uniform(0, 80) if self.chance.random() < 0.01 else 0.1
            self.at(self.now + delay, self.policy.ended, node, *running, cause)

    def _fault(self, kind, node):
        if node.defect or node.is_aside or not node.is_up:
            return
        if kind in LASTS:
            node.defect, node.episode = kind, node.episode + 1
            self.tally["bad"] += 1
            self.at(self.now + LASTS[kind], self._repair, node, node.episode)
            self.policy.went_bad(node, kind == "hardware" and self.chance.random() < HEALTH_CHECK_CATCHES)
        if kind in ("down", "silence"):
            running, node.running, node.is_up = node.running, None, False
            self.at(self.now + LOST_AFTER, self.policy.node_lost, node, running)
            if kind == "silence" and running and running[0] not in self.poison:  # it reports after being given up
                self.at(self.now + 2 * LOST_AFTER, self.policy.ended_late, node, *running)
            self.at(self.now + (4 * HOUR if kind == "down" else 600), self._boot, node)
        elif kind != "flaky" and node.running:
            cause = {"hardware": "node_fault", "network": "transient", "hang": "hang"}.get(kind, "error")
            self._finish(node, node.running, cause)

    def _begin_outage(self, kind, seconds):
        self.outage = kind
        self.at(self.now + seconds, setattr, self, "outage", None)
        for node in self.nodes:
            if node.running and self.chance.random() < OUTAGE_ENDS:
                self.at(self.now + self.chance.uniform(0, seconds), self._finish, node, node.running, kind)
        for second in range(0, int(seconds) + 300, 3):  # time for the policy to act while nothing else happens
            self.at(self.now + second, list)

    def _boot(self, node):
        node.is_up = True
        self.policy.node_up(node)

    def _repair(self, node, episode):
        if node.episode == episode:
            node.defect = None
            if node.is_aside:
                node.is_aside = False
                self.policy.repaired(node)


class RetryAnywhere:
    """Three more attempts after any failure, on whichever node is free."""

    def __init__(self, world):
        self.world, self.queue, self.idle = world, deque(range(len(world.lengths))), {}
        self.tries, self.given_up, self.events = Counter(), set(), 0

    def node_up(self, node):
        self.idle[node] = None

    repaired = node_up

    def went_bad(self, node, is_caught):
        pass

    def coordinator_dies(self):
        pass

    def ended_late(self, node, task, attempt, start):
        pass

    def node_lost(self, node, running):
        if running:
            self.ended(node, *running, "node_lost")

    def ended(self, node, task, attempt, start, cause):
        self.idle[node] = None
        if cause is None:
            self.world.accept(task)
        elif self.may_retry(task):
            self.queue.appendleft(task)
        else:
            self.given_up.add(task)

    def may_retry(self, task):
        return self.tries[task] <= RETRIES

    def step(self):
        while self.idle and self.queue:
            node, _ = self.idle.popitem()
            if node.is_up and not node.is_aside and not node.running:
                self.tries[task := self.queue.popleft()] += 1
                self.world.start(node, task, self.tries[task])

    def lost(self):
        return self.given_up - self.world.poison


class KnowsTheTruth(RetryAnywhere):
    """Quarantines a node the moment that it goes bad, tries a poison task once, and sits out an outage."""

    def went_bad(self, node, is_caught):
        self.world.quarantined(node)

    def may_retry(self, task):
        return task not in self.world.poison

    def step(self):
        if not self.world.outage:
            super().step()


class Outlast:
    """The real engine. Heartbeats are not simulated: its steady clock only counts the silences that it is told of."""

    def __init__(self, world):
        self.world, self.journal, self.events, self.silences = world, [], 0, 0
        self.by_name = {node.name: node for node in world.nodes}
        self.agents, self.unstarted, self.attempts = {}, {}, {}
        self.engine, self.starts, self.drops_commands = Engine(RunState(), Topology(self.by_name)), [], False
        spec, ids = Stage("t", retries=RETRIES), [f"t[i={task}]" for task in range(len(world.lengths))]
        self._handle(events.Begin(Plan("simulated", [spec], Site(lost_after=FOR_EVER))))
        choices, found = {"t": Choice(spec, whole=True)}, {"t": Expansion(ids)}
        self._handle(events.Reconcile(Proposal(self.engine.state.plan, Trigger.START, choices, found)))
        self._handle(events.Provision())

    def _handle(self, event, steady=None):
        decisions = self.engine.handle(event, Moment(self.world.now, steady or self.silences))
        self.starts += [command for command in decisions.commands if isinstance(command, SendTasks)]
        self.unstarted |= {each.host: each.agent for each in decisions.backend if isinstance(each, StartAgent)}
        for fact in decisions.facts:
            if isinstance(fact, facts.AttemptsSucceeded):
                self.world.accept(fact.successes[0].task)
            elif isinstance(fact, facts.NodeStateChanged) and fact.state is NodeState.QUARANTINED:
                self.world.quarantined(self.by_name[fact.node])
        if decisions.facts:
            self.events += len(decisions.facts)
            self.journal.append(json.dumps([fact.to_json() for fact in decisions.facts]))

    def _say(self, agent, *said):
        self._handle(events.Heard(agent, list(said), 0))

    def node_up(self, node):
        if node.name not in self.unstarted:
            self._handle(events.Provision())
        if node.is_up and (agent := self.unstarted.pop(node.name, None)):
            self.agents[node] = agent
            hello = messages.Hello(
                node.name, Capacity(1, 0, 0), self.world.now, None, True, node.name, 0, None, messages.VERSION
            )
            self._say(agent, hello, messages.InStep(self.engine.state.lease, []))

    def repaired(self, node):
        self._handle(requests.ForgiveRequest(node.name))
        self.node_up(node)

    def went_bad(self, node, is_caught):
        if is_caught:
            self._handle(events.AvoidNode(node.name, "its health check failed"))

    def node_lost(self, node, running):
        self.silences += 1
        self._handle(events.Heard(self.agents[node], [], 0), steady=-2 * FOR_EVER)
        self._handle(events.MailChecked(self.silences))

    def ended(self, node, task, attempt, start, cause):
        agent, wall = self.attempts.pop((node, task, attempt)), self.world.now - start
        if cause is None:
            self._say(agent, messages.Progress([Success(task, attempt, start, wall, wall, None, 0, 0)], []))
        else:
            seen = {"no_network": "transient", "no_licence": "error"}.get(cause, cause)
            outcome = Outcome(Diagnosis(Cause(seen), cause), 1, start, wall, tail=[cause])
            self._say(agent, messages.AttemptEnded(task, attempt, outcome))

    def ended_late(self, node, task, attempt, start):
        self.ended(node, task, attempt, start, None)

    def coordinator_dies(self):
        """At the worst moment: the next assignments reach the journal, but not their agents."""
        self.drops_commands = True

    def _take_over(self):
        header = facts.LeaseOpened(FORMAT, self.engine.state.lease + 1, facts.Position(), self.world.now)
        self.journal.append(json.dumps([header.to_json()]))
        state = RunState()
        for line in self.journal:
            for data in json.loads(line):
                apply(state, facts.decode_fact(data))
        self.engine, self.drops_commands = Engine(state, Topology(self.by_name)), False
        self._handle(events.TakeCharge())
        held = {}
        for (_, task, _), name in self.attempts.items():
            held.setdefault(name, []).append(task)
        for agent in [agent for agent in state.agents.values() if agent.hello]:
            holds = [task for task in held.get(agent.id, ()) if task in agent.tasks]
            self._say(agent.id, messages.InStep(state.lease, holds))

    def step(self):
        self._handle(events.Tick())
        starts, self.starts = self.starts, []
        if starts and self.drops_commands:
            self._take_over()
            return self.step()
        for command in starts:
            (agent,), (task,) = command.agents, command.tasks
            node, attempt = self.by_name[agent.node], self.engine.state.attempts[task]
            if node.is_up:  # otherwise the message is lost
                self.attempts[node, task, attempt] = agent.id
                self._say(agent.id, messages.Progress([], [messages.TaskStart(task, self.world.now)]))
                self.world.start(node, task, attempt)

    def lost(self):
        """Given up though sound, or in no queue and at no agent."""
        state, world = self.engine.state, self.world
        self.engine.validate()
        queued = {task for queue in self.engine.queues.active() for task in (*queue.fresh(), *queue.retries)}
        held = {task for (node, task, _) in self.attempts} | {
            task for task, each in state.assigned.items() if not self.by_name[each.agents[0].node].is_up
        }
        failed_rightly = {task for task in world.poison if state.status[task] == FAILED}
        return set(range(len(world.lengths))) - queued - held - world.accepted.keys() - failed_rightly


def simulate(policy, nodes, days, seed, fault_scale=1):
    began = time.process_time()
    world = World(policy, nodes, days, seed, fault_scale).run()
    return {
        "useful_pct": round(100 * world.useful / (nodes * days * DAY), 2),
        "tasks_done": len(world.accepted),
        "tasks_lost": len(world.policy.lost()),
        "accepted_twice": sum(count > 1 for count in world.accepted.values()),
        "bad_nodes": world.tally["bad"],
        "bad_nodes_missed": world.tally["bad"] - world.tally["caught"],
        "set_aside": world.tally["set_aside"],
        "set_aside_wrongly": world.tally["wrongly"],
        "events_per_second": round(world.policy.events / (time.process_time() - began)) or None,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--nodes", 2048), ("--days", 54), ("--seed", 1)):
        parser.add_argument(flag, type=int, default=default)
    arguments = parser.parse_args()
    print(f"Simulated: {arguments.nodes:,} nodes for {arguments.days} days, seed {arguments.seed}")
    for policy in (RetryAnywhere, KnowsTheTruth, Outlast):
        print(f"{policy.__name__:<14}", json.dumps(simulate(policy, **vars(arguments))), flush=True)
