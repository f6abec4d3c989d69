"""Where a run stands, as seen from any host and without write access."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING

from ..base import procs, records
from ..base.records import Json
from ..protocol import lease
from ..protocol.lease import LeaseState
from ..store.folder import RunFolder

if TYPE_CHECKING:
    from ..core.ledger import Ledger

_FRESH = 3 * lease.BEAT_SECONDS


class Presence:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._watcher = lease.Watcher(folder.leases)
        self._rebuilt: tuple[tuple[int, str], float, Json] | None = None
        self._pause = 0.25

    @property
    def lease(self) -> int:
        return self._watcher.number

    def lease_state(self) -> LeaseState:
        """A heartbeat from another host that looks old may be a clock's fault, so it is watched for a moment."""
        watcher = self._watcher
        state, changes = watcher.look(), watcher.changes
        while changes == 1 and watcher.changes == 1 and state is LeaseState.LIVE and watcher.content:
            if abs(time.time() - watcher.content.at) < _FRESH or procs.is_alive(watcher.content.owner):
                break
            if watcher.quiet_for > _FRESH:
                return LeaseState.VACANT
            time.sleep(0.2)
            state = watcher.look()
        return state

    def summary(self, state: str | None = None) -> Json:
        state = state or self.lease_state()
        saved = self.saved_summary()
        if saved and saved["lease"] == self.lease:
            if state is LeaseState.LIVE:
                # It has not ended until the lease says so.
                return saved if saved["state"] == "running" else saved | {"state": "running", "exit_code": 3}
            if state is LeaseState.ENDED and saved["state"] != "running" and self._is_whole(saved):
                return saved
        key = (self.lease, state)
        if not self._rebuilt or self._rebuilt[0] != key or time.monotonic() > self._rebuilt[1]:
            summary = self._rebuild(state)
            self._pause = min(self._pause * 1.5, 30) if self._rebuilt and self._rebuilt[0] == key else 0.25
            self._rebuilt = key, time.monotonic() + self._pause, summary
        return self._rebuilt[2]

    def saved_summary(self) -> Json | None:
        return next(iter(records.Tail(self._folder.summary).read()), None)

    def _is_whole(self, summary: Json) -> bool:
        segment, size = summary["position"]
        path = self._folder.segment(segment)
        return os.path.exists(path) and bool(os.path.getsize(path) == size)

    def _rebuild(self, state: str) -> Json:
        from ..core.summary import summarise
        from ..store.history import replay

        ledger = replay(self._folder)
        is_live = state is LeaseState.LIVE or (state is LeaseState.VACANT and self._has_heirs(ledger))
        if state is LeaseState.VACANT and not is_live and self._watcher.look() is LeaseState.LIVE:
            is_live = self._watcher.quiet_for < _FRESH
        summary = summarise(ledger, is_live)
        message = self._watcher.content and self._watcher.content.message
        if state is LeaseState.VACANT and is_live:
            summary["waiting_for"] = ["one of its nodes to take over from a coordinator that is gone"]
        elif state is LeaseState.VACANT and not ledger.ending:
            summary["problems"].append(
                "Its coordinator is gone, and nothing is left to take over. Run again to resume."
            )
        elif state is LeaseState.ENDED and message and not (ledger.ending or {}).get("message"):
            summary["problems"].append(message)
            summary |= {"state": "stopped", "exit_code": 3, "exit_code_of_selection": 3}
        return summary

    def _has_written_lately(self, agent: str, seconds: float) -> bool:
        try:
            with open(os.path.join(self._folder.agent(agent), "outbox"), "rb") as file:
                status = os.fstat(file.fileno())
        except OSError:
            return False
        return status.st_size > 0 and time.time() - status.st_mtime < seconds

    def _has_heirs(self, ledger: Ledger) -> bool:
        """Whether any agent or job is left that will start a new coordinator."""
        site = ledger.plan.site
        if site.backend == "slurm":
            from ..backends.slurm import client, commands, replies

            cluster = next((job["cluster"] for job in ledger.jobs.values() if "id" in job), None)
            reply = client.call(commands.squeue(cluster, os.stat(self._folder.marker).st_uid))
            if any(self._has_written_lately(name, site.lost_after) for name in ledger.agents):
                return True  # a controller that crashed may have forgotten a job that still runs
            if reply.code == client.NOT_FOUND:
                return any(agent.up_at is None for agent in ledger.agents.values())
            if reply.code:
                return bool(ledger.agents)
            if site.allocation:
                return bool(ledger.agents) and f"\n{site.allocation}|N/A|RUNNING|" in "\n" + reply.out
            rows = replies.parse_queue(reply.out, commands.job_prefix(self._folder.id)).values()
            return any(row.state not in (*replies.ENDED_STATES, "COMPLETING") for row in rows)
        if site.backend == "ssh":
            return False
        claims = (
            os.path.join(self._folder.agent(name), "claim") for name in [*ledger.agents, *list(ledger.departed)[-3:]]
        )
        return any(procs.is_alive(who) for claim in claims for who in records.Tail(claim).read())
