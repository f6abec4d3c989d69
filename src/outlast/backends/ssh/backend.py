"""Keeps a connection and an agent on every host that answers."""

from __future__ import annotations

import math
import os
import random
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass

from ...base.errors import OutlastError, did_you_mean
from ...base.records import Json
from ...base.text import duration, plural, some_of
from ...core.state import Agent
from ...protocol import frames
from ...protocol.plan import Site, Stage
from ...protocol.resources import Capacity, Resources
from ..base import Context, FixedHosts, RunEnded, Say, too_big
from .link import Link

TRIES_AT_FIRST = 3  # before a host that has never answered is no longer waited for
GIVE_UP_AFTER = 3600.0  # with work to do and no host for it
FAREWELL_SECONDS = 20.0
CONNECTING_AT_ONCE = 32
_OVER = -1  # in place of how much of an inbox was sent


@dataclass
class Host:
    name: str
    link: Link | None = None
    failures: int = 0
    next_try: float = 0
    why_down: str = ""
    has_answered: bool = False
    capacity: Capacity | None = None


class SshBackend(FixedHosts):
    memory_key = "ssh"
    remedy = "Check the hosts with `outlast doctor`, then run again."

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.node_names = self._hosts = {name: Host(name) for name in site.hosts}
        self._exiting: set[Agent] = set()  # dismissed, but not yet seen to be over
        self._to_forget: list[tuple[Link, Agent]] = []
        self._stuck_since: float | None = None
        self._farewell_ends: float | None = None
        self._sizes_are_checked = False

    def survey(self, say: Say) -> Json:
        if not shutil.which("ssh"):
            raise OutlastError("There is no `ssh` on the PATH. Install the OpenSSH client.")
        return {}

    def objection(self, stage: Stage, size: Resources) -> str | None:
        if size.host and size.host not in self._hosts:
            hint = did_you_mean(size.host, self._hosts)
            return f'{stage.at("resources")}: "{size.host}" is not one of the site\'s hosts. {hint}'
        if size.nodes > (self.site.nodes or size.nodes):
            return too_big(stage, size, f"the site's `nodes` is {self.site.nodes}")
        if size.nodes > len(self.eligible(stage, size._replace(cpus=0, mem=None, gpus=0))):
            return too_big(stage, size, f"the site has {plural(len(self._hosts), 'host')}")
        if size.nodes > len(self.eligible(stage, size)):
            largest = max((host.capacity for host in self._hosts.values() if host.capacity), default=None)
            return too_big(stage, size, f"the largest host has {largest.describe()}") if largest else None
        return None

    def eligible(self, stage: Stage, size: Resources) -> Collection[str]:
        hosts = [self._hosts[name] for name in super().eligible(stage, size)]
        return {host.name for host in hosts if host.capacity is None or host.capacity.holds(size)}

    def ceiling(self, stage: Stage, size: Resources) -> tuple[int | None, float | None]:
        return max((host.capacity.mem for host in self._hosts.values() if host.capacity), default=None), None

    def attach(self, context: Context) -> None:
        super().attach(context)
        departed = self.ledger.departed.values()
        self._exiting = {
            agent for agent in departed if agent.gone and not agent.gone["dead"] and agent.node in self._hosts
        }

    def setup_for(self, agent: Agent) -> Json:
        # A host may have neither the run folder nor our keys, so its agent never takes over.
        return super().setup_for(agent) | {"python": None, "remote": True}

    def may_start(self) -> bool:
        """Not before every size of task is known to fit a host, or every host has had its chance to say."""
        if not self._sizes_are_checked:
            stages = [stage for stage in self.ledger.stages.values() if stage.wanted and not stage.spec.sizing]
            sizes = [(stage.spec, stage.spec.resources) for stage in stages]
            sizes += [(lane.stage.spec, lane.size) for lane in self.engine.placement.lanes()]
            self._refuse_any_of(sizes)
            known = [host.capacity for host in self._hosts.values() if host.capacity]
            is_settled = all(
                host.capacity or host.failures or host.name in self.ledger.tally.barred for host in self._hosts.values()
            )
            self._sizes_are_checked = is_settled or all(any(each.holds(size) for each in known) for _, size in sizes)
        return self._sizes_are_checked

    def _refuse_any_of(self, sizes: list[tuple[Stage, Resources]]) -> None:
        if problems := {why: None for stage, size in sizes if (why := self.objection(stage, size))}:
            raise RunEnded("refused", "\n".join(problems))

    @property
    def has_plans(self) -> bool:
        return bool(self._to_forget)

    def is_open_for_agent(self, host: str) -> bool:
        link = self._hosts[host].link
        return bool(link and link.is_up) and not any(agent.node == host for agent in self._exiting)

    def is_wanted(self, host: str) -> bool:
        capacity, lanes = self._hosts[host].capacity, self.engine.placement.lanes()
        if not self._sizes_are_checked:
            return capacity is None
        return any(lane.size.host in (None, host) and (capacity is None or capacity.holds(lane.size)) for lane in lanes)

    def _make_room(self, now: float) -> None:
        """At the site's `nodes`, an idle host that the work cannot use gives way to one that it may."""
        agents = list(self.ledger.agents.values())
        if len(agents) >= (self.site.nodes or math.inf) and any(map(self.is_wanted, self._hosts)):
            for agent in agents:
                if (
                    agent.up_at
                    and not agent.tasks
                    and self._hosts[agent.node].capacity
                    and not self.is_wanted(agent.node)
                ):
                    self.engine.agent_gone(agent, "cancelled", "the work needs another host", now)

    def supply(self, now: float) -> None:
        self._make_room(now)
        super().supply(now)
        lanes = [lane for lane in self.engine.placement.lanes() if not self.engine.placement.is_stranded(lane)]
        if self.ledger.assigned or not lanes:
            self._stuck_since = None
            return
        self._refuse_any_of([(lane.stage.spec, lane.size) for lane in lanes])
        down: dict[str, Host] = {}
        for lane in lanes:
            hosts = [self._hosts[name] for name in self.eligible(lane.stage.spec, lane.size)]
            hosts = [host for host in hosts if host.name not in self.ledger.tally.barred]
            if sum(not host.failures for host in hosts) >= lane.size.nodes:
                self._stuck_since = None
                return
            down.update((host.name, host) for host in hosts if host.failures)
        self._stuck_since = self._stuck_since or time.monotonic()
        reasons = "".join(f"\n  {host.name}: {host.why_down}" for host in list(down.values())[:100])
        has_run = any(host.has_answered for host in down.values()) or any(agent.node in down for agent in self._exiting)
        if (
            (self.ledger.plan.is_errand or not has_run)
            and down
            and all(host.failures >= TRIES_AT_FIRST for host in down.values())
        ):
            raise RunEnded(
                "refused",
                f"No host that the work needs could be used:{reasons}\nMake `ssh HOST python3 -V` work without a "
                "prompt.",
            )
        if time.monotonic() - self._stuck_since > GIVE_UP_AFTER:
            raise RunEnded(
                "stopped", f"No host has answered for {duration(GIVE_UP_AFTER)}:{reasons}\nRun again to resume."
            )

    def watch(self, now: float) -> None:
        for host in self._hosts.values():
            while host.link and not host.link.events.empty():
                self._take(host, host.link, host.link.events.get(), now)
        for agent in self.ledger.agents.values():
            if agent.up_at is not None:
                self._hosts[agent.node].capacity = agent.capacity

    def _take(self, host: Host, link: Link, event: Json, now: float) -> None:
        if event["t"] == "up":
            link.is_up = host.has_answered = True
            host.failures = 0
        elif event["t"] == "down":
            host.link, host.why_down = None, event["why"]
            host.failures += not link.is_up
            host.next_try = time.monotonic() + min(0.25 * 2**host.failures, 30) * random.uniform(0.8, 1.2)
            if host.failures == TRIES_AT_FIRST:
                self.engine.note(f"{host.name} cannot be reached ({host.why_down}). It is tried again now and then.")
        elif agent := self.ledger.agents.get(event["agent"]) or self.ledger.departed.get(event["agent"]):
            self.vanished(agent, now)
            self._exiting.discard(agent)
            link.sent[agent.id] = _OVER
            self._to_forget.append((link, agent))

    def agent_left(self, agent: Agent) -> None:
        super().agent_left(agent)
        link = self._hosts[agent.node].link
        if link is None or link.sent.get(agent.id) != _OVER:
            self._exiting.add(agent)

    def is_out_of_reach(self, agent: Agent) -> bool:
        return self._hosts[agent.node].failures > 0 or (self.context.post.silence(agent) or 0) > FAREWELL_SECONDS

    def act(self) -> None:
        self.to_start.clear()
        agents = [*self.ledger.agents.values(), *self._exiting]
        busy = {agent.node for agent in agents}
        connecting = sum(bool(host.link and not host.link.is_up) for host in self._hosts.values())
        for host in self._hosts.values():
            is_wanted = host.name in busy or not (self.ledger.ending or host.name in self.ledger.tally.barred)
            if is_wanted and not host.link and time.monotonic() >= host.next_try and connecting < CONNECTING_AT_ONCE:
                folder = self.context.folder
                host.link = Link(self.site, host.name, folder.id, folder.agent, self.context.wake)
                connecting += 1
        for agent in agents:
            if (link := self._hosts[agent.node].link) and link.is_up and link.sent.get(agent.id) != _OVER:
                self._mirror(link, agent)
        while self._to_forget:
            link, agent = self._to_forget.pop()
            link.send(frames.ForgetAgent(agent.id))

    def _mirror(self, link: Link, agent: Agent) -> None:
        folder, is_new = self.folder_of(agent), agent.id not in link.sent
        inbox, offset = folder.inbox(self.context.post.lease), link.sent.get(agent.id, 0)
        with open(inbox, "rb") as file:
            file.seek(offset)
            data = file.read()
        link.sent[agent.id] = offset + len(data)
        if data:
            link.send(frames.FileData(agent.id, os.path.basename(inbox), offset), data)
        if is_new:
            have = {entry.name: entry.stat().st_size for entry in os.scandir(folder.path) if entry.is_file()}
            link.send(frames.MirrorAgent(agent.id, have, start=not (agent.up_at or agent.gone)))
        if (is_new or data) and agent.gone and not agent.gone["dead"]:
            link.send(frames.KillAgent(agent.id))

    def wind_down(self, now: float) -> bool:
        self._farewell_ends = self._farewell_ends or time.monotonic() + FAREWELL_SECONDS
        awaited = [
            agent
            for agent in self._exiting
            if not self._hosts[agent.node].failures and (agent.gone or {}).get("cause") != "node_lost"
        ]
        if awaited and time.monotonic() < self._farewell_ends:
            return False
        if unconfirmed := sorted({agent.node for agent in self._exiting if agent.gone and not agent.gone["dead"]}):
            self.may_have_left_something = True
            self.engine.note(f"{some_of(unconfirmed)} did not answer, so tasks may still be running there.")
        for host in self._hosts.values():
            if host.link:
                host.link.close(patience=1 if host.link.is_up and host.name not in unconfirmed else 0)
        return True

    def waiting_for(self) -> list[str]:
        down = [host for host in self._hosts.values() if host.failures]
        return [f"{some_of([host.name for host in down])} to answer ({down[0].why_down})"] if down else []
