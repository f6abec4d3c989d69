"""Trying each stage's job with `sbatch --test-only`, so that a refusal comes before anything has run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from ...base.errors import OutlastError
from ...base.text import some_of
from ...protocol.plan import Site, Stage
from ...protocol.resources import Resources
from ..base import Say
from . import client, commands, replies
from .cluster import Cluster
from .submitter import refusal

SIZES_REHEARSED = 5  # of each stage


def rehearse(site: Site, cluster: Cluster, sizes: list[tuple[Stage, Resources]], say: Say) -> None:
    jobs: dict[tuple[str, ...], list[tuple[Stage, Resources]]] = {}
    for stage, size in sizes:
        request = cluster.request(stage, size, 1, ())._replace(is_array=False)
        jobs.setdefault(tuple(commands.sbatch(request, "outlast-check", "/dev/null")), []).append((stage, size))
    refused: dict[client.Reply, dict[str, None]] = {}
    unchecked: dict[str, None] = {}
    tried: Counter[str] = Counter()
    for argv, users in jobs.items():
        names = dict.fromkeys(stage.name for stage, _ in users)
        tried.update(names.keys())
        if all(tried[name] > SIZES_REHEARSED for name in names):
            continue
        reply = _try(site, [*argv, "--test-only"], cluster.eligible(*users[0]), say)
        if reply is None:
            unchecked |= names
        elif reply.code and replies.kind_of_error(reply.err) in (replies.REFUSED, replies.BAD_NODE_NAME):
            refused.setdefault(reply, {}).update(names)
    if refused:
        raise OutlastError(*(refusal(some_of(list(names)), reply) for reply, names in refused.items()))
    if unchecked:
        say(f"Slurm cannot place a job for {some_of(list(unchecked))} now; some of its nodes are down or drained.")


def _try(site: Site, argv: list[str], nodes: Collection[str], say: Say) -> client.Reply | None:
    """None if there is no telling: --test-only says the same of nodes that do not exist and of nodes that are down."""
    reply = client.call_patiently(argv, say, "#!/bin/sh\n", site.folder)
    if replies.NO_SUCH_NODES not in reply.err:
        return reply
    states = client.call_patiently(commands.node_states(commands.cluster_in(site.options)), say)
    if not replies.unusable_nodes(states.out).isdisjoint(nodes):
        return None
    return client.call_patiently(argv, say, "#!/bin/sh\n", site.folder)  # they may only just have come back
