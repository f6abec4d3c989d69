"""Keeps a connection to every host that answers, and mirrors its agent's folder."""

from __future__ import annotations

import os
import random
import shutil
from dataclasses import dataclass

from ...base.backoff import exponential
from ...base.errors import OutlastError
from ...base.io.records import Json
from ...protocol import backend, frames
from ...protocol.backend import BackendCommand, Observation
from ...protocol.inventory import RemoteHosts
from ...protocol.plan import Site
from ...rundir.folder import RunFolder
from ..gateway import Backend, Context, Gateway, Remains, Say
from .link import Link, LinkDown, LinkUp

CONNECTING_AT_ONCE = 32
FIRST_BACKOFF, LONGEST_BACKOFF, JITTER = 0.25, 30.0, (0.8, 1.2)
FAREWELL_SECONDS = 20.0  # for dismissed agents to be seen to end
CLOSE_SECONDS = 1.0


class SshGateway(Gateway):
    """Hosts reached through the system's OpenSSH."""

    @property
    def memory_key(self) -> str:
        return "ssh"

    def survey(self, say: Say) -> Json:
        if not shutil.which("ssh"):
            raise OutlastError("There is no `ssh` on the PATH. Install the OpenSSH client.")
        return {}

    def inventory(self) -> RemoteHosts:
        return RemoteHosts(self.site.hosts)

    def connect(self, context: Context) -> Backend:
        return SshBackend(self.site, context)

    def has_successors(self, folder: RunFolder, remains: Remains) -> bool:
        return False


@dataclass
class _Host:
    """The connection to one host, or when to try for the next."""

    link: Link | None = None
    failures: int = 0
    next_try: float = 0
    has_been_tried: bool = False


@dataclass
class _RemoteAgent:
    """An agent that has not been seen to be over."""

    host: str
    may_start: bool  # its host starts it at most once, however often it is told to
    ending: backend.EndAgent | None = None
    is_worth_waiting_for: bool = True  # at the end of the run


class SshBackend(Backend):
    """A connection can drop at any moment. The next one picks up each file where the last left off."""

    def __init__(self, site: Site, context: Context) -> None:
        self._site, self._context, self._clock = site, context, context.clock
        self._hosts = {name: _Host() for name in site.hosts}
        self._agents: dict[str, _RemoteAgent] = {}
        self._with_mail: set[str] = set()  # the agents whose inbox has more than has been passed on
        self._avoided: frozenset[str] = frozenset()
        self._to_forget: list[tuple[Link, str]] = []
        self._farewell_ends: float | None = None

    def observe(self) -> list[Observation]:
        observations: list[Observation] = []
        for name, host in self._hosts.items():
            while host.link and not host.link.events.empty():
                observations.append(self._take_event(name, host, host.link))
        # An agent's folder is forgotten only once its end is in the journal, which takes the links one more step.
        if self._farewell_ends is not None and not (self._to_forget or self._awaits_farewell(self._farewell_ends)):
            self._close_links()
            observations.append(backend.ShutDownDone())
        return observations

    def mail_was_sent(self, agent: str) -> None:
        self._with_mail.add(agent)

    def execute(self, commands: list[BackendCommand]) -> None:
        for command in commands:
            self._obey(command)
        while self._to_forget:
            last_link, name = self._to_forget.pop()
            last_link.send(frames.ForgetAgent(name))
        for name, agent in self._agents.items():
            if (link := self._hosts[agent.host].link) and link.is_up:
                try:
                    self._mirror(link, name, agent)
                except OSError:  # the run folder's, so the next call tries again
                    if self._farewell_ends is not None:
                        link.send(frames.KillAgent(name))  # its inbox is no way to reach it
        self._connect()

    def _obey(self, command: BackendCommand) -> None:
        match command:
            case backend.StartAgent(name, host):
                self._agents[name] = _RemoteAgent(host, may_start=True)
            case backend.WatchAgent(name, host) if not any(name == over for _, over in self._to_forget):
                self._agents[name] = _RemoteAgent(host, may_start=not command.has_greeted)
            case backend.EndAgent(name) if name in self._agents:
                agent = self._agents[name]
                agent.may_start, agent.ending = False, command
                # The host of one that an earlier coordinator lost may be back, as when `outlast cancel` checks again.
                agent.is_worth_waiting_for = not (command.is_lost and self._hosts[agent.host].has_been_tried)
            case backend.AvoidHosts(hosts):
                self._avoided = hosts
            case backend.ShutDown():
                self._farewell_ends = self._clock.monotonic() + FAREWELL_SECONDS

    def _take_event(self, name: str, host: _Host, link: Link) -> Observation:
        event = link.events.get()
        if isinstance(event, LinkUp):
            link.is_up, host.failures = True, 0
            return backend.HostUp(name)
        if isinstance(event, LinkDown):
            host.link = None
            host.failures += not link.is_up
            pause = exponential(FIRST_BACKOFF, host.failures, LONGEST_BACKOFF)
            host.next_try = self._clock.monotonic() + pause * random.uniform(*JITTER)
            return backend.HostDown(name, event.why, host.failures)
        self._agents.pop(event.agent, None)
        self._to_forget.append((link, event.agent))
        return backend.AgentEnded(event.agent)

    def _connect(self) -> None:
        busy = {agent.host for agent in self._agents.values()}
        connecting = sum(bool(host.link and not host.link.is_up) for host in self._hosts.values())
        for name, host in self._hosts.items():
            is_due = host.link is None and self._clock.monotonic() >= host.next_try
            if is_due and (name in busy or name not in self._avoided) and connecting < CONNECTING_AT_ONCE:
                host.link = Link(self._site, name, self._context.folder, self._context.workers.wake)
                host.has_been_tried = True
                connecting += 1

    def _mirror(self, link: Link, name: str, agent: _RemoteAgent) -> None:
        """Passes on what is new in the agent's inbox. On a new link, also asks the host to send the agent's files."""
        folder, is_new = self._context.folder.agent(name), name not in link.sent
        if not (is_new or name in self._with_mail or self._farewell_ends is not None):
            return
        inbox, offset = folder.inbox(self._context.lease), link.sent.get(name, 0)
        with open(inbox, "rb") as file:
            file.seek(offset)
            data = file.read()
        have = {each.name: each.stat().st_size for each in os.scandir(folder.path) if each.is_file()} if is_new else {}
        link.sent[name] = offset + len(data)
        self._with_mail.discard(name)
        if data:
            link.send(frames.FileData(name, os.path.basename(inbox), offset), data)
        if is_new:
            link.send(frames.MirrorAgent(name, have, agent.may_start))
        if (is_new or data) and agent.ending and agent.ending.by_force:
            link.send(frames.KillAgent(name))

    def _awaits_farewell(self, deadline: float) -> bool:
        return self._clock.monotonic() < deadline and any(
            agent.is_worth_waiting_for and not self._hosts[agent.host].failures for agent in self._agents.values()
        )

    def _close_links(self) -> None:
        unanswered = {agent.host for agent in self._agents.values()}
        for name, host in self._hosts.items():
            if host.link:
                host.link.close(patience=CLOSE_SECONDS if host.link.is_up and name not in unanswered else 0)
        self._hosts, self._agents, self._farewell_ends = {}, {}, None
