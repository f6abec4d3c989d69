"""Throughput. Only successes count, and what is unknown is None, never 0."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ..base.io.records import Json
from ..base.metrics import ROW_COUNTS, SUMMED, is_number
from ..base.text import duration
from ..core.graph.selection import select
from ..core.state.run import RunState
from ..protocol.outcomes import Findings
from ..protocol.plan import Filter
from ..store.attempts import AttemptRecord
from ..store.history import History
from .resumed import seconds_resumed, total_seconds
from .tasks import accepted, iso, state_of
from .usage import usage

_MMIRAGE_STATUSES = {"succeeded": "success", "failed": "failed", "running": "running"}


def stats(history: History, only: Filter, is_live: bool) -> Json:
    """Without `only`, a run with sharded stages has its throughput figured on those alone."""
    run_state = history.state
    tasks = select(run_state, only)
    sharded = [] if only else [task for task in tasks if run_state.stage_of[task].spec.shards]
    shards = sharded or tasks
    rows = [_shard(history, task, is_live) for task in shards]
    attempts = [attempt for task in shards for attempt in _since_afresh(history.attempts(task))]
    stages = [stage for stage in run_state.stages.values() if not only and (stage.spec.shards or not sharded)]
    aggregate = _aggregate(rows, attempts, _row_totals(run_state, shards, rows)) | {
        "unselected_shards": sum(stage.unselected for stage in stages)
    }
    return {"per_shard": rows, "aggregate": aggregate, **usage(history, tasks, not only, is_live)}


def _shard(history: History, task: int, is_live: bool) -> Json:
    """One row of `per_shard`. In a run without shards, every task has one."""
    run_state, success = history.state, accepted(history, task)
    found = success.found if success else Findings()
    metrics, runtime = found.metrics, success.wall if success else None
    rows, tokens_in, tokens_out, load, cut_off = map(metrics.get, SUMMED)
    earlier = seconds_resumed(success) if success else 0
    inference = None if runtime is None else round(max(0, runtime + earlier - (load or 0) - found.overlap), 4)
    attempts = history.attempts(task)
    return (
        _as_mmirage_has_it(history, task, is_live)
        | {key: _number(metrics.get(key)) for key in ROW_COUNTS}
        | {
            "id": run_state.ids[task],
            "shard_id": next(iter(run_state.details_of(task).get("shard", ())), None),
            "state": state_of(history, task, is_live),
            "attempts": len(attempts),
            "node": success and success.node,
            "started": iso(success.started if success else None),
            "runtime_seconds": total_seconds(history, task),
            "rows_processed": rows,
            "throughput_rows_per_sec": _ratio(rows, runtime and runtime + earlier),
            "num_gpus": success and success.size.gpus * success.size.nodes,
            "gpu_util_pct": found.gpu_util,
            "gpu_memory_mb": found.gpu_mem,
            "gpu_idle_seconds": None if found.gpu_util is None else found.gpu_idle,
            "input_tokens": tokens_in,
            "output_tokens": tokens_out,
            "answers_cut_off": cut_off,
            "model_load_seconds": load,
            "inference_runtime_seconds": inference,
            "inference_throughput_rows_per_sec": _ratio(rows, inference),
            "rows_all_attempts": max(filter(None, [_sum(map(_own_rows, _since_afresh(attempts))), rows]), default=rows),
            "cpu_seconds": success and success.cpu,
            "peak_memory_mb": success and success.peak_mb,
            "metrics": metrics,
        }
    )


def _own_rows(attempt: AttemptRecord) -> float | None:
    rows = _number(attempt.found.metrics.get("rows"))
    return rows and rows - (_number(attempt.found.metrics.get("rows_resumed")) or 0)


def _since_afresh(attempts: list[AttemptRecord]) -> list[AttemptRecord]:
    """Those that shared a task folder with the latest."""
    return [attempt for attempt in attempts if attempt.generation == attempts[-1].generation]


def _as_mmirage_has_it(history: History, task: int, is_live: bool) -> Json:
    """Of its latest attempt, under the names that users of MMIRAGE expect."""
    state, attempts = state_of(history, task, is_live), _since_afresh(history.attempts(task))
    last = attempts[-1] if attempts else None
    return {
        "status": _MMIRAGE_STATUSES.get(state, "unknown"),
        "retry_count": max(0, len(attempts) - 1),
        "error": last and last.why,
        "started_at": iso(last.started if last else None),
        "finished_at": iso(last.ended if last else None),
        "slurm_job_id": _job_id(history.state, last) if last else None,
    }


def _job_id(state: RunState, attempt: AttemptRecord) -> str | None:
    agent = state.agent(attempt.agent)
    return (agent.hello and agent.hello.job_id) or state.jobs[agent.job].id


def _number(value: Any) -> float | None:
    return value if is_number(value) else None


def _row_totals(state: RunState, shards: list[int], rows: list[Json]) -> Json:
    """A row that goes through a chain of stages is processed once, by the first, and written once, by the last."""
    by_stage: dict[str, list[Json]] = {}
    for task, row in zip(shards, rows, strict=True):
        by_stage.setdefault(state.stage_of[task].spec.name, []).append(row)
    above = {name: set(_stages_above(state, name)) for name in by_stage}
    below = {name: {other for other in by_stage if name in above[other]} for name in by_stage}

    def total(key: str, counted_elsewhere: dict[str, set[str]]) -> float | None:
        sums = {name: _sum(row[key] for row in own) for name, own in by_stage.items()}
        known = {name for name in sums if sums[name] is not None}
        return _sum(sums[name] for name in known if known.isdisjoint(counted_elsewhere.get(name, ())))

    others = {"rows_processed": above, **{key: {} for key in ROW_COUNTS}, "rows_written": below}
    return {f"total_{key}": total(key, each) for key, each in (others | {"rows_all_attempts": above}).items()}


def _stages_above(state: RunState, name: str) -> Iterator[str]:
    while (stage := state.stages.get(name)) and stage.spec.shards_from:
        yield (name := stage.spec.shards_from)


def _aggregate(rows: list[Json], attempts: list[AttemptRecord], totals: Json) -> Json:
    done = [row for row in rows if row["state"] == "succeeded"]
    runtimes = [row["runtime_seconds"] for row in done]
    total_rows, wall_clock = totals["total_rows_processed"], _wall_clock(attempts) if done else None
    out: Json = {"total_shards": len(rows), "completed_shards": len(done), **totals}
    times = {"wall_clock": wall_clock, "sum_shard": _sum(runtimes)}
    times |= {"min_shard": min(runtimes, default=None), "max_shard": max(runtimes, default=None)}
    for name, seconds in times.items():
        out[f"{name}_runtime_seconds"] = seconds
        out[f"{name}_runtime_human"] = None if seconds is None else duration(seconds)
    gpus = {row["num_gpus"] for row in done}
    output_rate = _per_gpu_second(done, "output_tokens")
    gpu_days = _ratio(1e9 / 86400, output_rate)
    return out | {
        "overall_throughput_rows_per_sec": _ratio(total_rows, wall_clock),
        "mean_gpu_util_pct": _mean_utilisation(done),
        "num_gpus": gpus.pop() if len(gpus) == 1 else None,
        "total_input_tokens": _sum(row["input_tokens"] for row in done),
        "total_output_tokens": _sum(row["output_tokens"] for row in done),
        "total_answers_cut_off": _sum(row["answers_cut_off"] for row in done),
        "sum_model_load_seconds": _sum(row["model_load_seconds"] for row in done),
        "sum_inference_runtime_seconds": _sum(row["inference_runtime_seconds"] for row in done),
        "tokens_per_sec_per_gpu": output_rate,
        "gpu_days_per_billion_tokens": gpu_days,
        "input_tps_per_gpu": _per_gpu_second(done, "input_tokens"),
        "output_tps_per_gpu": output_rate,
        "gpu_days_to_process_1b_tokens": gpu_days,
        "gpus_for_1b_tokens_per_hour": math.ceil(1e9 / 3600 / output_rate) if output_rate else None,
    }


def _wall_clock(attempts: list[AttemptRecord]) -> float:
    """First start to last end, without the time between one `run` and the next."""
    spans: dict[int, tuple[float, float]] = {}
    for attempt in attempts:
        if attempt.ended is not None:
            first, last = spans.get(attempt.session, (attempt.started, attempt.ended))
            spans[attempt.session] = min(first, attempt.started), max(last, attempt.ended)
    tasks = {attempt.task: attempt for attempt in attempts}
    counted = {attempt.session for attempt in tasks.values() if attempt.succeeded}
    # The rows of a `map` that resumed include those of its earlier attempts.
    counted |= {each.session for each in attempts if tasks[each.task].succeeded and seconds_resumed(tasks[each.task])}
    return round(sum(last - first for session, (first, last) in spans.items() if session in counted), 4)


def _mean_utilisation(done: list[Json]) -> float | None:
    sampled = [row for row in done if row["gpu_util_pct"] is not None]
    weight = "rows_processed" if any(row["rows_processed"] for row in sampled) else "runtime_seconds"
    return _ratio(
        _sum(row["gpu_util_pct"] * (row[weight] or 0) for row in sampled), _sum(row[weight] for row in sampled)
    )


def _per_gpu_second(done: list[Json], key: str) -> float | None:
    rows = [row for row in done if row[key] is not None and row["num_gpus"]]
    return _ratio(
        _sum(row[key] for row in rows), _sum(row["inference_runtime_seconds"] * row["num_gpus"] for row in rows)
    )


def _sum(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 6) if known else None


def _ratio(top: float | None, bottom: float | None) -> float | None:
    return float(f"{top / bottom:.7g}") if top is not None and bottom else None
