"""What every backend does, and what those with a fixed set of hosts share."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ..base.records import Json
from ..base.text import last_lines
from ..core.state import SET_ASIDE, Agent
from ..core.topology import Topology
from ..protocol.paths import AgentFolder
from ..protocol.plan import Site, Stage
from ..protocol.resources import Capacity, Resources
from ..store.folder import RunFolder

if TYPE_CHECKING:
    from ..coordinator.post import Post
    from ..core.engine import Engine

MAX_FALSE_STARTS = 5

Say = Callable[[str], None]


class RunEnded(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message


class HandOver(Exception):
    """This coordinator leaves, and another will carry on."""


class Context(NamedTuple):
    folder: RunFolder
    engine: Engine
    post: Post
    wake: threading.Event
    holds_lease: Callable[[], bool]
    host: str | None  # the agent or job that started this coordinator, if one did


class Backend(Topology):
    memory_key: str | None = None  # under which bad nodes are remembered
    cache_seconds = 60.0  # for which a file written on a node may be hidden from the coordinator

    def __init__(self, site: Site) -> None:
        super().__init__(site.hosts)
        self.site = site
        self.may_have_left_something = False
        self.false_starts = 0
        self._orders = 0

    # Before a run

    def survey(self, say: Say) -> Json:
        """Ask the site about its nodes. The answer is frozen into the plan."""
        return {}

    def objection(self, stage: Stage, size: Resources) -> str | None:
        """Why such a task could never run here."""
        return None

    def rehearse(self, sizes: list[tuple[Stage, Resources]], say: Say) -> None:
        """Raise OutlastError if the site would refuse any of these."""

    def explain(self, stage: Stage, size: Resources, count: int | None) -> Json:
        """For `plan`: how the stage would be run."""
        return {}

    # In a coordinator. `supply` and `watch` decide; `act` follows once their facts are safe.

    def attach(self, context: Context) -> None:
        self.context = context
        self.engine = context.engine
        self.ledger = context.engine.ledger

    def setup_for(self, agent: Agent) -> Json:
        site, plan = self.site, self.ledger.plan
        return {
            "run": self.context.folder.path,
            "run_id": self.context.folder.id,
            "python": sys.executable,
            "node": agent.node,
            "rank": self.ledger.jobs[agent.job]["agents"].index(agent.id),
            "cpus": site.cpus,
            "wants_gpus": any(stage.resources.gpus or stage.sizing or stage.tasks is not None for stage in plan.stages),
            "in_slurm": False,
            "idle": site.idle,
            "beat": self.beat,
            "health": site.health,
            "health_folder": site.folder,
            "health_deadline": site.health_timeout,
            "drill": plan.drill,
        }

    @property
    def beat(self) -> float:
        return min(2.0, self.site.lost_after / 6)

    @property
    def has_plans(self) -> bool:
        """Whether `act` has something to do that must be in the journal first."""
        return False

    def may_start(self) -> bool:
        return True

    def supply(self, now: float) -> None:
        raise NotImplementedError

    def watch(self, now: float) -> None:
        raise NotImplementedError

    def act(self) -> None:
        raise NotImplementedError

    def wind_down(self, now: float) -> bool:
        """Called once every agent has been dismissed, until it says that nothing is left."""
        raise NotImplementedError

    def leave(self) -> None:
        """The coordinator's last act."""

    def agent_left(self, agent: Agent) -> None:
        assert agent.gone is not None
        if agent.gone["cause"] == "not_started" or agent.gone["why"] == "its agent crashed":
            self.false_starts += 1
            self._last_false_start = agent
        elif agent.up_at is not None:
            self.false_starts = 0

    def excuses_silence(self, agent: Agent) -> bool:
        return False

    def is_out_of_reach(self, agent: Agent) -> bool:
        return (self.context.post.silence(agent) or 0) > max(4 * self.beat, 5)

    def waiting_for(self) -> list[str]:
        return []

    def new_token(self) -> str:
        self._orders += 1
        while (token := f"{self.context.post.lease}x{self._orders}") in self.ledger.jobs:
            self._orders += 1
        return token

    def folder_of(self, agent: Agent) -> AgentFolder:
        return AgentFolder(self.context.folder.agent(agent.id))

    def console_of(self, agent: Agent) -> bytes:
        try:
            with open(self.folder_of(agent).console, "rb") as file:
                return file.read(1 << 20)
        except OSError:
            return b""

    def give_up_if_nothing_starts(self, remedy: str) -> None:
        if self.false_starts >= MAX_FALSE_STARTS and not any(agent.up_at for agent in self.ledger.agents.values()):
            agent = self._last_false_start
            assert agent.gone is not None
            said = "".join(f"\n  {line}" for line in last_lines(self.console_of(agent), 4))
            raise RunEnded(
                "refused",
                f"{self.false_starts} times in a row a node ended before it could start any work. "
                f"The last time, {agent.gone['why']}.{said}\n{remedy}",
            )


class FixedHosts(Backend):
    """One agent on each host, for as long as there is work."""

    remedy = "Mend that and run again."

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self.to_start: list[Agent] = []
        self._rest_until: dict[str, float] = {}
        self._failures: dict[str, int] = {}

    def is_open_for_agent(self, host: str) -> bool:
        return True

    def is_wanted(self, host: str) -> bool:
        return any(lane.size.host in (None, host) for lane in self.engine.placement.lanes())

    def supply(self, now: float) -> None:
        self.give_up_if_nothing_starts(self.remedy)
        barred = self.ledger.tally.barred
        taken = set()
        for agent in list(self.ledger.agents.values()):
            taken.add(agent.node)
            is_set_aside = agent.node in barred and barred[agent.node].state == SET_ASIDE
            if not agent.tasks and (is_set_aside or (agent.leaving or {}).get("cause") == "node_fault"):
                self.engine.agent_gone(agent, "cancelled", "its node was set aside", now)
        self.engine.refresh()
        for host in self.node_names:
            if host in taken or host in barred or time.monotonic() < self._rest_until.get(host, 0):
                continue
            if self.site.nodes and len(self.ledger.agents) >= self.site.nodes:
                return
            if self.is_open_for_agent(host) and self.is_wanted(host):
                name = self.new_token()
                self.engine.order(name, [name], Capacity(0, 0, 0), now, node=host)
                self.context.post.open(self.ledger.agents[name])
                self.to_start.append(self.ledger.agents[name])

    def agent_left(self, agent: Agent) -> None:
        super().agent_left(agent)
        self._failures[agent.node] = failures = 0 if agent.up_at else self._failures.get(agent.node, 0) + 1
        self._rest_until[agent.node] = time.monotonic() + min(0.1 * (3**failures - 1), 60)

    def vanished(self, agent: Agent, now: float) -> None:
        """Its guardian and its tasks are known to be dead."""
        self.context.post.read(agent, now)
        if agent.up_at is None:
            self.engine.agent_gone(agent, "not_started", f"the agent on {agent.node} ended as it started", now)
        else:
            reason = agent.leaving or {"cause": "node_lost", "why": f"the agent on {agent.node} was killed"}
            self.engine.agent_gone(agent, reason["cause"], reason["why"], now)
        self.engine.agent_dead(agent)


def too_big(stage: Stage, size: Resources, where: str, remedy: str = "Ask for less") -> str:
    return f"{stage.at('resources')}: a task needs {size.describe()}, but {where}. {remedy}."
