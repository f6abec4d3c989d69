"""`stats` as tables."""

from __future__ import annotations

from ..base.io.records import Json
from ..base.text import duration, megabytes, plural, shorten
from .plain import table
from .usage import DISCARDED

_MOST_ROWS = 20
_WHOLE_FROM = 1000
_FIGURES = {
    "total_rows_processed": "rows",
    "total_rows_written": "rows written",
    "total_rows_filtered": "rows filtered",
    "total_rows_dropped_by_error": "rows dropped by an error",
    "overall_throughput_rows_per_sec": "rows a second",
    "total_input_tokens": "input tokens",
    "total_output_tokens": "output tokens",
    "sum_model_load_seconds": "seconds loading models",
    "mean_gpu_util_pct": "GPU utilisation, %",
    "tokens_per_sec_per_gpu": "output tokens a second a GPU",
    "gpu_days_per_billion_tokens": "GPU days a billion tokens",
    "gpus_for_1b_tokens_per_hour": "GPUs for a billion tokens an hour",
}
_COLUMNS = {
    "rows_processed": "rows",
    "output_tokens": "tokens out",
    "gpu_util_pct": "GPU %",
    "peak_memory_mb": "peak MB",
}


def figures(aggregate: Json) -> list[tuple[str, str]]:
    rows = [("succeeded", f"{aggregate['completed_shards']:,} of {aggregate['total_shards']:,}")]
    if aggregate["unselected_shards"]:
        rows.append(("never chosen", f"{aggregate['unselected_shards']:,} more"))
    if aggregate["total_rows_all_attempts"] not in (None, aggregate["total_rows_processed"]):
        rows.append(("rows of all attempts", _number_text(aggregate["total_rows_all_attempts"])))
    if aggregate["completed_shards"]:
        rows.append(("wall clock", aggregate["wall_clock_runtime_human"]))
        rows.append(("each took", f"{aggregate['min_shard_runtime_human']} to {aggregate['max_shard_runtime_human']}"))
    return rows + [
        (label, _number_text(aggregate[key])) for key, label in _FIGURES.items() if aggregate[key] is not None
    ]


def stats_lines(stats: Json) -> list[str]:
    shards = stats["per_shard"]
    columns = [key for key in _COLUMNS if any(shard[key] is not None for shard in shards)]
    rows: list[list[object]] = [["task", "state", "node", "time", *map(_COLUMNS.get, columns)]]
    for shard in shards[:_MOST_ROWS]:
        took = None if shard["runtime_seconds"] is None else duration(shard["runtime_seconds"])
        rows.append(
            [
                shorten(shard["id"], 60),
                shard["state"],
                shard["node"],
                took,
                *(_number_text(shard[key]) for key in columns),
            ]
        )
    lines = table(rows) + ([f"and {len(shards) - _MOST_ROWS:,} more, in --json"] if shards[_MOST_ROWS:] else [])
    lines += ["", *table(figures(stats["aggregate"])), ""]
    lines += [f"{kind.upper()} time: {time_text(split)}." for kind, split in stats["time"].items() if time_text(split)]
    if (queued := stats["queued"])["total_seconds"] >= 1:
        waits = f"{duration(queued['total_seconds'])} in all, {duration(queued['longest_seconds'])} at most"
        lines.append(f"Queued: {plural(queued['allocations'], 'allocation')} waited {waits}.")
    lines += [
        f"Straggler: {s['id']} on {s['node']} took {s['times_median']} times the median."
        for s in stats["stragglers"][:5]
    ]
    lines += [
        f"Slow node: tasks on {s['node']} take {s['times_median']} times the median." for s in stats["slow_nodes"]
    ]
    return [*lines, "", *table(fit_rows(stats))] if stats["stages"] else lines


def time_text(split: Json) -> str:
    parts = {name: split[f"{name}_seconds"] for name in ("held", "useful", "loading", "running", "idle")}
    parts |= {name if name == DISCARDED else f"lost to {name}": each for name, each in split["lost_seconds"].items()}
    text = ", ".join(f"{duration(seconds)} {name}" for name, seconds in parts.items() if seconds)
    unused = split["idle_in_tasks_seconds"]
    return f"{text}. For {duration(unused)}, a task held a GPU and left it idle".removeprefix(". ") if unused else text


def fit_rows(stats: Json) -> list[list[str]]:
    rows = [["stage", "CPUs used / asked", "memory peak / asked", "next time"]]
    for fit in stats["stages"]:
        memory = " / ".join(megabytes(fit[key]) if fit[key] else "-" for key in ("peak_memory_mb", "asked_memory_mb"))
        rows.append([fit["stage"], f"{_number_text(fit['used_cpus'])} / {fit['asked_cpus']}", memory, fit["resources"]])
    return rows


def _number_text(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= _WHOLE_FROM else f"{value:.4g}"
