"""Brings a stored fact up to the present format, as it is read. The journal itself is never rewritten."""

from __future__ import annotations

from collections.abc import Callable

from ...base.io.records import Json

# Formats 1 and 2 left these judgements to the reader. They are as the releases that wrote them judged.
_BLAMABLE = ("error", "bad_output", "hang", "transient", "node_fault", "timeout")
_MAY_PASS = ("transient", "not_started")
_LONG_SECONDS = 60
_EXCUSED = "again, at no cost, since this failed on every node"


def upgrade(fact: Json) -> Json:
    """For a fact of format 1 or 2, which differ only in what was added."""
    change = _CHANGES.get(fact.get("t", ""))
    return fact | change(fact) if change else fact


def _plan(fact: Json) -> Json:
    plan = fact["plan"]
    return {"plan": plan | {"stages": list(map(_stage, plan["stages"])), "is_ad_hoc": plan.get("is_errand", False)}}


def _stage(stage: Json) -> Json:
    """Each kind of task had a key of its own."""
    for key, tag in (("batch", "sbatch"), ("map", "map"), ("calls", "calls")):
        if stage.get(key):
            return stage | {"body": stage[key] | {"t": tag}}
    return stage | {"body": {"t": "script", "is_generated": stage.get("is_megatron", False)}}


def _failure(fact: Json) -> Json:
    is_blamable, is_excused = fact["cause"] in _BLAMABLE, fact["next"] == _EXCUSED
    is_explained = bool(fact.get("resumes") or fact.get("grown"))
    return {
        "is_blamable": is_blamable,
        "may_pass": fact["likeness"].partition(":")[0] in _MAY_PASS,
        "is_excused": is_excused,
        "is_long": fact.get("wall", 0) >= _LONG_SECONDS,
        "counts_for_stage": not is_explained and (is_blamable or fact["cause"] == "not_started"),
        "counts_for_node": not is_explained and is_blamable and not is_excused,
    }


_CHANGES: dict[str, Callable[[Json], Json]] = {
    "plan": _plan,
    "replanned": _plan,
    "revised": lambda fact: {"spec": _stage(fact["spec"])},
    "stage_added": lambda fact: {"spec": _stage(fact["spec"])},
    "failed": _failure,
    "gone": lambda fact: {"reason": "idle"} if fact["why"] == "it was idle" else {},
    "node": lambda fact: {"state": "unhealthy"} if fact["state"] == "paused" and fact.get("check") else {},
}
