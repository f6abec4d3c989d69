"""What a cluster says of itself when a run begins. A site may keep any of it private."""

from __future__ import annotations

import contextlib
import getpass
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from typing import TypedDict

from ..gateway import Say
from . import client, commands
from .replies import parse_time

USUAL_MAX_ARRAY = 1000  # where the site does not say
USUAL_KILL_WAIT = 30
EXTRAS_SECONDS = 20.0  # for what a run can do without
_PARTITION_CELLS = 7  # as `commands` asks for them


class PartitionKind(TypedDict):
    """Equal nodes of one partition."""

    partition: str
    is_default: bool
    nodes: str
    cpus: int
    mem: int
    gpus: dict[str, int]
    limit: float | None
    preemptible: bool


class _FirstSurvey(TypedDict):
    """What every release has stored."""

    kinds: list[PartitionKind]
    max_array: int
    cluster: str


class Survey(_FirstSurvey, total=False):
    """As a plan stores it."""

    exclusive: list[str]  # partitions that give a job whole nodes
    default_mem: dict[str, int]  # of a job of any size, by partition
    time_limits: list[float]  # of the QOS and of the user's associations
    maintenance: list[tuple[float, str]]  # when it begins, and on which nodes
    busy_nodes: list[str]  # as host lists
    has_prolog: bool
    signals_all: bool
    binds_cpus: bool
    kill_wait: float
    oom_kills_step: bool  # one process that is killed for memory ends its whole step, unless the job says otherwise


def take_survey(clusters: list[str | None], say: Say) -> Survey:
    """Of several clusters, the nodes of all and the settings of the first."""
    listing = client.call_patiently(commands.node_kinds(",".join(filter(None, clusters))), say)
    first = clusters[0] if clusters else None

    def show(what: tuple[str, ...]) -> str:
        return client.call(commands.show(first, *what), deadline=EXTRAS_SECONDS).out

    with ThreadPoolExecutor() as threads:
        states = threads.submit(client.call, commands.node_states(first), deadline=EXTRAS_SECONDS)
        settings, partitions, reservations = threads.map(show, [("config",), ("partition",), ("reservation",)])
    config, kinds = parse_config(settings), parse_partitions(listing.out)
    limits = ""
    if "limits" in config.get("AccountingStorageEnforce", ""):
        limits = show(("assoc_mgr", "flags=assoc,qos", f"users={getpass.getuser()}"))
    max_array, kill_wait = config.get("MaxArraySize", ""), config.get("KillWait", "").partition(" ")[0]
    described: dict[str, dict[str, str]] = {kind["partition"]: {} for kind in kinds}
    described |= {keys["PartitionName"]: keys for keys in parse_records(partitions, "PartitionName")}
    return {
        "kinds": kinds,
        "max_array": int(max_array) if max_array.isdigit() else USUAL_MAX_ARRAY,
        "cluster": config.get("ClusterName", ""),
        "exclusive": [name for name, keys in described.items() if _is_exclusive(keys, config)],
        "default_mem": {name: mem for name, keys in described.items() if (mem := _default_mem(keys, config))},
        "time_limits": sorted({60.0 * int(minutes) for minutes in re.findall(r"MaxWallPJ=([1-9]\d*)", limits)}),
        "maintenance": parse_maintenance(reservations),
        "busy_nodes": re.findall(r"(?m)^([^|\s]+)\|\w+\|(?:mixed|allocated|completing)", states.result().out),
        "has_prolog": re.search(r"(?m)^Prolog(Slurmctld)?(\[\d+\])? += /", settings) is not None,
        "signals_all": config.get("ProctrackType") != "proctrack/cgroup",
        "kill_wait": int(kill_wait) if kill_wait.isdigit() else USUAL_KILL_WAIT,
        "oom_kills_step": "oomkillstep" in config.get("TaskPluginParam", "").lower(),
        "binds_cpus": re.search("affinity|cgroup", config.get("TaskPlugin", "affinity")) is not None,
    }


def _is_exclusive(partition: dict[str, str], config: dict[str, str]) -> bool:
    sharing = partition.get("OverSubscribe", "NO")
    if config.get("SelectType") == "select/linear":
        return not sharing.startswith("FORCE")
    return sharing == "EXCLUSIVE" or partition.get("Exclusive") in ("NODE", "TOPO")


def _default_mem(partition: dict[str, str], config: dict[str, str]) -> int | None:
    for keys in (partition, config):
        if keys.get("DefMemPerCPU", "").isdigit():
            return None
        if keys.get("DefMemPerNode", "").isdigit():
            return int(keys["DefMemPerNode"])
    return None


def parse_config(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+)\s+= (.*)$", output))


def parse_records(output: str, first_key: str) -> list[dict[str, str]]:
    """What `scontrol show` prints of partitions, reservations and the like."""
    texts = re.split(rf"(?m)^(?={first_key}=)", output)[1:]
    return [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", text)) for text in texts]


def parse_maintenance(output: str) -> list[tuple[float, str]]:
    windows = []
    for keys in parse_records(output, "ReservationName"):
        if "MAINT" in keys.get("Flags", "").split(","):
            with contextlib.suppress(ValueError):  # Slurm's word for a time that it does not know
                windows.append((datetime.fromisoformat(keys.get("StartTime", "")).timestamp(), keys.get("Nodes", "")))
    return windows


def parse_partitions(output: str) -> list[PartitionKind]:
    """One entry for each kind of node in each partition."""
    kinds: list[PartitionKind] = []
    for line in output.splitlines():
        cells = line.strip().split("|")
        if len(cells) != _PARTITION_CELLS or not cells[2].rstrip("+").isdigit():
            continue
        partition, nodes, cpus, mem, gres, limit, preempt = cells
        gpus: dict[str, int] = {}
        for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?(?:no_consume:)?(\d+)(?=[(,]|$)", gres):
            gpus[kind] = gpus.get(kind, 0) + int(count)
        kinds.append(
            {
                "partition": partition.rstrip("*"),
                "is_default": partition.endswith("*"),
                "nodes": nodes,
                "cpus": int(cpus.rstrip("+")),
                "mem": int(mem.rstrip("+")),
                "gpus": gpus,
                "limit": parse_time(limit),
                "preemptible": preempt.upper() not in ("OFF", "NO", "N/A", ""),
            }
        )
    return kinds
