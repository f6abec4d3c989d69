"""What a coordinator does with a lease that it has just taken: read the journal, and begin a new plan if it has one."""

from __future__ import annotations

from collections.abc import Callable

from ..core.engine import Engine
from ..core.events import Begin, Moment
from ..core.topology import Topology
from ..protocol.causes import EndKind
from ..protocol.gateway import Context, Gateway
from ..protocol.lease import Lease
from ..protocol.plan import Plan, Site
from ..store.replay import open_segment
from . import disk
from .loop import Coordinator
from .storage import Storage

MAX_BARREN_LEASES = 20
SHORTEST_LEASE, LONGEST_LEASE = 5.0, 30.0  # the silence after which others take over
LEASES_TO_BE_LOST = 4  # so that a takeover is done before an agent could be missed


def take_office(
    context: Context, lease: Lease, storage: Storage, plan: Plan | None, gateway_for: Callable[[Site], Gateway]
) -> Coordinator | None:
    """None if there is no run to coordinate, as when the first coordinator died before it wrote the plan down."""
    state, writer = storage.insist(lambda: open_segment(context.folder, lease.number, context.clock.time()))
    storage.state = state
    storage.insist(writer.flush)
    if plan and plan.session != state.plan.session:
        if state.agents and (state.ending or not state.plan.site.is_same_place(plan.site)):
            outgoing = Coordinator(context, lease, storage, state, writer, gateway_for(state.plan.site))
            outgoing.end(EndKind.STOPPED)
            outgoing.run()
        now = Moment(context.clock.time(), context.clock.monotonic())
        # Its commands are dropped: an agent is told again what to stop, once it is in step.
        writer.add(Engine(state, Topology()).handle(Begin(plan), now).facts)
        storage.insist(writer.sync)
    disk.keep_reserve(context.folder)
    if not state.plan.session:
        return None
    lease.content.timeout = min(max(state.plan.site.lost_after / LEASES_TO_BE_LOST, SHORTEST_LEASE), LONGEST_LEASE)
    coordinator = Coordinator(context, lease, storage, state, writer, gateway_for(state.plan.site))
    if state.barren_leases >= MAX_BARREN_LEASES:
        coordinator.end(EndKind.STOPPED, f"{MAX_BARREN_LEASES} coordinators in a row died young. Run again to resume.")
    return coordinator
