"""The part of `apply` that is about agents, nodes and GPUs."""

from __future__ import annotations

from ...protocol import facts
from ...protocol.causes import NodeState
from ...protocol.messages import WrittenOff
from ...protocol.resources import Capacity
from .records import AgentState, JobState
from .run import RunState


def job_ordered(state: RunState, fact: facts.JobOrdered) -> None:
    state.jobs[fact.job] = JobState(fact, len(state.provenances.environments) - 1)
    for name in fact.agents:
        state.agents[name] = AgentState(name, fact.job, fact.pool, fact.capacity, fact.at, fact.once, fact.node)


def job_submitted(state: RunState, fact: facts.JobSubmitted) -> None:
    job = state.jobs[fact.job]
    job.id, job.cluster = fact.id, fact.cluster


def agent_up(state: RunState, fact: facts.AgentUp) -> None:
    agent = state.agents[fact.agent]
    agent.hello, agent.node, agent.up_at, agent.ends_at = fact.hello, fact.hello.node, fact.at, fact.ends_at
    state.node_stats.node(agent.node)
    refit(state, agent)


def agent_gone(state: RunState, fact: facts.AgentGone) -> None:
    agent = state.departed[fact.agent] = state.agents.pop(fact.agent)
    agent.gone, agent.is_dead = fact, fact.dead
    if not fact.dead:
        state.unconfirmed[agent.id] = agent


def agent_dead(state: RunState, fact: facts.AgentDead) -> None:
    state.unconfirmed.pop(fact.agent).is_dead = True
    for task, trouble in state.troubles.items():
        trouble.fenced_by.discard(fact.agent)
        if not trouble.fenced_by:
            state.stage_of[task].fenced.discard(task)


def node_judged(state: RunState, fact: facts.NodeJudged) -> None:
    node = state.node_stats.node(fact.node)
    if fact.state is NodeState.HEALTHY and not (fact.on_probation or node.check):
        node.judged_to = node.attempts
        node.acquittals += fact.acquitted
    if fact.forgiven:
        state.node_stats.clear(node)
        _refit_on(state, node.name)
    state.serial += 1
    state.node_stats.set_state(node, fact.state, state.serial if fact.on_probation else None)
    node.since, node.why, node.check = fact.at, fact.why, fact.check
    node.is_to_be_remembered = not (fact.remembered or fact.for_this_run)


def gpu_set_aside(state: RunState, fact: facts.GpuSetAside) -> None:
    stats = state.node_stats
    stats.sick_gpus.setdefault(fact.node, {})[fact.gpu] = fact.why
    stats.forget(stats.node(fact.node), lambda strike: fact.gpu in strike.gpus)
    _refit_on(state, fact.node)


def written_off(state: RunState, fact: facts.ResourcesWrittenOff) -> None:
    state.agents[fact.agent].written_off = fact.held
    refit(state, state.agents[fact.agent])


def refit(state: RunState, agent: AgentState) -> None:
    """Its capacity is what it has, less its sick GPUs and what it has written off."""
    if agent.hello is None:
        return
    has, held = agent.hello.capacity, agent.written_off or WrittenOff(0, 0, [])
    lost_gpus = {*held.gpus, *state.node_stats.sick_gpus.get(agent.node, ())}.intersection(agent.hello.gpus.values())
    agent.capacity = agent.free = Capacity(
        (agent.cpus or has.cpus) - held.cpus, has.mem - held.mem, has.gpus - len(lost_gpus)
    )
    for task in agent.tasks:
        agent.free = agent.free.less(state.assigned[task].size)


def _refit_on(state: RunState, node: str) -> None:
    for agent in state.agents.values():
        if agent.node == node:
            refit(state, agent)
