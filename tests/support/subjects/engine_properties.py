"""What the tests of engine properties share between layers."""

import dataclasses
import random

from bare_core import Run, numbers

from outlast.core import events
from outlast.core.state.records import SUCCEEDED
from outlast.protocol import facts, requests
from outlast.protocol.plan import Need, Stage
from outlast.protocol.resources import Resources

SEEDS, MOVES = 60, 80
CAUSES = ["error", "oom", "timeout", "hang", "transient", "node_fault", "preempted", "not_started"]
CHECKPOINT = {"signal": "USR2", "grace": 1.0, "max_resumes": 2, "done": "done"}
TWO_NODES = Resources(cpus=2, nodes=2)


def stages(chance):
    """A few at a time, so that each gets its turn within a run."""
    chains = [
        [
            Stage("a", matrix=numbers(6), retries=1, infra_retries=2, resources=Resources(mem=100, max_mem=400)),
            Stage("b", matrix=numbers(6), needs=[Need("a", ("x",))], max_parallel=2),
            Stage("last", needs=[Need("b")]),
        ],
        [Stage("wide", matrix=numbers(3), resources=TWO_NODES, retries=1, checkpoint=CHECKPOINT)],
        [Stage("head", matrix=numbers(3), resources=TWO_NODES, launch="head", checkpoint=CHECKPOINT)],
        [Stage("fenced", matrix=numbers(8), no_overlap=True, checkpoint=CHECKPOINT)],
        [Stage("short", matrix=numbers(30))],
    ]
    return [stage for chain in chance.sample(chains, 2) for stage in chain] + [Stage("pool", tasks={})]


class Moves:
    """What agents, nodes and users can do. A move that is not possible just now does nothing."""

    def __init__(self, run, chance):
        self.run, self.chance = run, chance

    def _ranks(self, wanted=lambda rank: not rank.is_holder):
        ranks = list(filter(wanted, self.run.running))
        return self.chance.sample(ranks, min(len(ranks), 1))

    def _agents(self):
        return self.chance.sample(list(self.run.agents.values()), min(len(self.run.agents), 1))

    def succeed(self):
        for rank in self._ranks():  # even one that has been told to stop
            self.run.finish(rank, printed_done=self.chance.random() < 0.5)

    def fail(self):
        for rank in self._ranks():
            self.run.finish(rank, self.chance.choice(CAUSES))

    def save_a_checkpoint(self):
        for rank in self._ranks(lambda rank: self.run.state.stage_of[rank.task].spec.checkpoint):
            self.run.finish(rank, self.chance.choice(["timeout", "preempted"]), resume=True)

    def obey(self):
        for rank in self._ranks(lambda rank: rank.stop):
            self.run.obey(rank)

    def give_back(self):
        for agent in self._agents():
            agent.give_back([rank.task for rank in agent.queue])

    def cut_off(self):
        for agent in self._agents():
            agent.is_cut_off = True

    def kill(self):
        for agent in self._agents():
            self.run.kill(agent)

    def take_over(self):
        self.run.take_over()

    def cancel(self):
        self.run.handle(events.CancelTasks([self.chance.randrange(len(self.run.state.ids))]))

    def run_again(self):
        self.run.begin(redo=[{"x": [str(self.chance.randrange(6))]}] if self.chance.random() < 0.5 else [])

    def add(self):
        """A new task or a known one, which may need earlier ones; or more of a stage that others need."""
        state, number = self.run.state, self.chance.randrange(8)
        if "a" in state.stages and not state.edits and self.chance.random() < 0.3:
            name = self.chance.choice("ab")
            self.run.handle(events.AddTasks(name, {f"{name}[x={number}]": {}}))
            return
        if state.edits:  # a run that a program adds to cannot be edited
            return
        earlier = [state.ids[task] for task in state.stages["pool"].members if state.ids[task] < f"pool[n={number}]"]
        details = {"resources": {"cpus": self.chance.choice([1, 2])}}
        details["after"] = self.chance.sample(earlier, min(len(earlier), self.chance.randrange(3)))
        self.run.handle(events.AddTasks("pool", {f"pool[n={number}]": details}))

    def revise(self):
        spec = self.chance.choice(list(self.run.state.stages.values())).spec
        size = spec.resources._replace(cpus=self.chance.choice([1, 2]))
        self.run.handle(events.ReviseStage(dataclasses.replace(spec, run=str(self.chance.random()), resources=size)))

    def edit(self):
        """Stages grow, shrink or get another script, and the last may be dropped."""
        if self.run.state.stages["pool"].members:
            return
        chance, stages = self.chance, self.run.stages[: self.chance.choice([-1, -2])]
        count, script = chance.choice([2, 6, 7]), chance.choice(["", "mended"])
        stages = [dataclasses.replace(each, run=script, matrix=each.matrix and numbers(count)) for each in stages]
        redo = [{"x": ["1"]}] if chance.random() < 0.2 else []
        answer = self.run.edit(stages, redo)
        assert not answer.facts[-1].is_refused
        assert redo or not any(isinstance(fact, facts.AttemptStopping) for fact in answer.facts)

    def hold(self):
        only = self.chance.choice([{}, {"x": ["0", "3"]}, {"x!": ["1"]}])
        self.run.handle(requests.HoldRequest("", "hold", only, is_held=self.chance.random() < 0.4))

    def prioritize(self):
        self.run.handle(requests.PrioritizeRequest("", "first", {"x": [str(self.chance.randrange(6))]}))


WEIGHTS = {"succeed": 12, "fail": 5, "save_a_checkpoint": 3, "obey": 6, "give_back": 1, "cut_off": 1, "kill": 2}
WEIGHTS |= {"take_over": 1, "cancel": 1, "run_again": 1, "add": 3, "revise": 1, "edit": 2, "hold": 1, "prioritize": 1}


def play(seed):
    chance = random.Random(seed)
    run = Run(*stages(chance), wall=chance.choice([0.1, 5]))
    moves = Moves(run, chance)
    for _ in range(MOVES):
        run.step(slow=[agent for agent in run.agents.values() if chance.random() < 0.2])
        for name in chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=chance.randint(1, 3)):
            getattr(moves, name)()
    for agent in [agent for agent in run.agents.values() if agent.is_cut_off]:
        run.kill(agent)
    for _ in range(2):  # the second gives a fresh budget, and runs what was cancelled
        run.begin()
        run.drain()
    run.assert_replays_alike()
    for task in (task for stage in run.state.stages.values() for task in stage.members):
        assert run.state.status[task] == SUCCEEDED
        assert 1 <= run.accepted[task] <= 1 + run.state.generation.get(task, 0)
    return run
