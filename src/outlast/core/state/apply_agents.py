"""The part of `apply` that is about agents, nodes and GPUs."""

from __future__ import annotations

import dataclasses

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


def job_requeued(state: RunState, fact: facts.JobRequeued) -> None:
    job = state.jobs[fact.job]
    job.order = order = dataclasses.replace(job.order, agents=[fact.agent], at=fact.at, excluded=fact.excluded)
    job.requeues.append(fact)
    agent = state.agents[fact.agent] = AgentState(fact.agent, fact.job, order.pool, order.capacity, fact.at, order.once)
    agent.reserved_for, state.retry_states[fact.task].keeps_job_of = fact.task, fact.agent


def agent_up(state: RunState, fact: facts.AgentUp) -> None:
    agent = state.agents[fact.agent]
    agent.hello, agent.node, agent.up_at, agent.ends_at = fact.hello, fact.hello.node, fact.at, fact.ends_at
    state.node_history.node(agent.node)
    refit(state, agent)


def agent_gone(state: RunState, fact: facts.AgentGone) -> None:
    agent = state.departed[fact.agent] = state.agents.pop(fact.agent)
    agent.gone, agent.is_dead = fact, fact.dead
    if not fact.dead:
        state.unconfirmed[agent.id] = agent


def agent_dead(state: RunState, fact: facts.AgentDead) -> None:
    state.unconfirmed.pop(fact.agent).is_dead = True
    for task, retry_state in state.retry_states.items():
        retry_state.fenced_by.discard(fact.agent)
        if not retry_state.fenced_by:
            state.stage_of[task].fenced.discard(task)


def node_state_changed(state: RunState, fact: facts.NodeStateChanged) -> None:
    node = state.node_history.node(fact.node)
    if fact.state is NodeState.HEALTHY and node.state is not NodeState.UNHEALTHY:
        node.judged_to = node.attempts
        node.times_cleared += fact.is_cleared
    if fact.forgiven:
        state.node_history.clear(node)
        _refit_on(state, node.name)
    state.sequence += 1
    state.node_history.set_state(node, fact.state)
    node.since, node.since_sequence, node.why, node.check = fact.at, state.sequence, fact.why, fact.check
    node.is_to_be_remembered = not (fact.remembered or fact.for_this_run)


def gpu_quarantined(state: RunState, fact: facts.GpuQuarantined) -> None:
    stats = state.node_history
    stats.sick_gpus.setdefault(fact.node, {})[fact.gpu] = fact.why
    stats.forget(stats.node(fact.node), lambda record: fact.gpu in record.gpus)
    _refit_on(state, fact.node)


def written_off(state: RunState, fact: facts.ResourcesWrittenOff) -> None:
    state.agents[fact.agent].written_off = fact.held
    refit(state, state.agents[fact.agent])


def refit(state: RunState, agent: AgentState) -> None:
    """Its capacity is what it has, less its sick GPUs and what it has written off."""
    if agent.hello is None:
        return
    has, held = agent.hello.capacity, agent.written_off or WrittenOff(0, 0, [])
    lost_gpus = {*held.gpus, *state.node_history.sick_gpus.get(agent.node, ())}.intersection(agent.hello.gpus.values())
    agent.capacity = agent.free = Capacity(
        (agent.cpus or has.cpus) - held.cpus, has.mem - held.mem, has.gpus - len(lost_gpus)
    )
    for task in agent.tasks:
        agent.free = agent.free.less(state.assigned[task].size)


def _refit_on(state: RunState, node: str) -> None:
    for agent in state.agents.values():
        if agent.node == node:
            refit(state, agent)
