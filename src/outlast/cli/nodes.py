from __future__ import annotations

import os

import click

from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..base.text import some_of
from ..client.liveness import Liveness
from ..client.sites import surveyed_site
from ..client.target import Target
from ..protocol.requests import AvoidRequest, ForgiveRequest
from ..recipe.syntax.grammar import parse_hosts
from ..report.nodes import node_rows
from ..report.plain import table
from ..report.progress import say
from ..report.tasks import iso
from ..store import inbox
from ..store.history import History
from ..store.node_memory import NodeMemory
from .forwarding import forward_to_a_site
from .shared import dir_option, json_option, open_run, print_json, print_lines

_BY_HAND = "it was named with `outlast nodes --avoid`"


@click.command()
@click.option("--forgive", multiple=True, metavar="NODE", help="Use this node again.")
@click.option("--avoid", multiple=True, metavar="NODE", help="Keep off this node until it is forgiven.")
@click.option("--on", metavar="SITE", help="The site. Default: the run's.")
@dir_option
@json_option
def nodes(forgive: tuple[str, ...], avoid: tuple[str, ...], on: str | None, folder: str | None, as_json: bool) -> int:
    """List the nodes seen, and those quarantined and why.

    \b
    Examples:
      outlast nodes
      outlast nodes --forgive n2
      outlast nodes --on slurm --avoid 'n[7-9]'
    """
    if on and (status := forward_to_a_site(on)) is not None:
        return status
    history = History(open_run(folder)) if folder or not on else None
    target = Target(history.state.plan.site if history and not on else surveyed_site(on or "", (), say))
    memory = NodeMemory(target.gateway.memory_key) if target.gateway.memory_key else None
    is_live = history is not None and Liveness(history.folder).summary().is_live
    for change, names in ((_forgive, forgive), (_avoid, avoid)):
        for name in _hosts(names):
            request = change(name, memory, target)
            if history and is_live and os.access(history.folder.requests, os.W_OK):
                inbox.send(history.folder, request)
    remembered = memory.recall() if memory else {}
    rows = node_rows(history, {name: entry for name, entry in remembered.items() if name in target.topology.node_names})
    for row in rows:
        row["until"] = iso(row["until"])
        if memory and row["why"] and row["node"] not in remembered and (not is_live or row["node"] in _hosts(forgive)):
            row |= {"state": "healthy", "why": f"free to be used again; in this run, {row['why']}"}
    if as_json:
        print_json({"nodes": rows})
        return 0
    cells = [
        [row["node"], row["state"].replace("set_aside", "quarantined"), row["succeeded"], row["failed"], _why(row)]
        for row in rows
    ]
    print_lines(table([["node", "state", "succeeded", "failed", "why"], *cells]))
    if quarantined := [row["node"] for row in rows if row["node"] in remembered]:
        remedy = f"`outlast nodes --forgive {quarantined[0]}` lets it back in."
        say(f"Later runs keep off {some_of(quarantined)} too. {remedy}")
    return 0


def _why(row: Json) -> str:
    gpus = (f"GPU {gpu} is quarantined: {why}" for gpu, why in row["sick_gpus"].items())
    return "; ".join(filter(None, [row["why"], *gpus]))


def _forgive(name: str, memory: NodeMemory | None, target: Target) -> ForgiveRequest:
    """Tells later runs, and returns the request that tells a live one."""
    _memory_of("--forgive", name, memory, target).forget(name)
    return ForgiveRequest(name)


def _avoid(name: str, memory: NodeMemory | None, target: Target) -> AvoidRequest:
    """Tells later runs, and returns the request that tells a live one."""
    _memory_of("--avoid", name, memory, target).remember(name, _BY_HAND, expires=False)
    return AvoidRequest(name, _BY_HAND)


def _memory_of(flag: str, name: str, memory: NodeMemory | None, target: Target) -> NodeMemory:
    """Raises OutlastError if the site remembers no nodes, or has none of this name."""
    if memory is None:
        raise OutlastError(f"{flag}: nodes are remembered only for Slurm and SSH sites. Name one with --on.")
    known = target.topology.node_names
    if name not in known and name not in memory.recall():
        raise OutlastError(f'{flag}: the site has no node "{name}". {did_you_mean(name, known)}')
    return memory


def _hosts(texts: tuple[str, ...]) -> list[str]:
    try:
        return parse_hosts(",".join(texts)) if texts else []
    except ValueError as error:
        raise OutlastError(str(error)) from None
