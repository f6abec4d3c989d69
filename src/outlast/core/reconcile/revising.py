"""The plan that a live run goes on by, made from the one that it has and the one that an edit asks for."""

from __future__ import annotations

import dataclasses

from ...base.errors import OutlastError
from ...base.text import some_of
from ...protocol.messages import StageSpec
from ...protocol.plan import Plan, Site, Stage

# Agents that are at work go by these, and would not learn of a change.
_FIXED_KEYS = ("lost_after", "health", "health_timeout", "gpu_checks", "outage")
_FIXED_SSH_KEYS = ("options", "python", "pass_env")
_SHOWN_LIMITS = {"nodes": "`nodes`", "cpus": "`cpus` (-j)", "nodes_per_job": "`nodes_per_job`", "mode": "`mode`"}
_OTHER_KEYS = ("time", "idle", "options", "stages", "setup")


def revised_plan(live: Plan, asked: Plan, wants_gpus: bool) -> Plan:
    """It has the stages that the edit drops too, since their tasks still finish."""
    if live.held_open or live.drill or live.is_ad_hoc:
        raise OutlastError(f"--now: {live.name} is run by a program or a drill. Wait for its end, or cancel it.")
    if not live.site.is_same_place(dataclasses.replace(asked.site, cpus=live.site.cpus)):
        raise OutlastError(
            f"--now: {live.name} is running on {live.site.name}, and cannot move or change its hosts while it does. "
            "Leave out --now to start on the new ones when it ends, or stop it first with `outlast cancel`."
        )
    if wants_gpus and not live.may_want_gpus and not live.site.is_batch:
        raise OutlastError(
            f"--now: {live.name} was started without GPUs, so it has neither looked for any nor checked them. "
            "Leave out --now to start this when it ends, or stop it first with `outlast cancel`."
        )
    kept = {key: getattr(live.site, key) for key in _fixed_keys(live.site)}
    names, is_narrowed = {stage.name for stage in asked.stages}, bool(live.only and asked.only)
    return dataclasses.replace(
        asked,
        name=live.name,
        session=live.session,
        stages=[
            *(_with_its_start(stage, live) for stage in asked.stages),
            *(stage for stage in live.stages if stage.name not in names),
        ],
        site=dataclasses.replace(asked.site, **kept),
        only=asked.only if is_narrowed else {},
        also=[each for each in (*live.also, live.only) if each != asked.only] if is_narrowed else [],
        redo=[],
        changed=[],
        environment=live.environment,
        retry=live.retry if asked.retry else None,
        keep_going=live.keep_going or asked.keep_going,
        request=asked.request | ({"owner": live.request["owner"]} if "owner" in live.request else {}),
    )


def _with_its_start(stage: Stage, live: Plan) -> Stage:
    """A --begin such as now+1hour counts from the run's start, and not from each edit."""
    earlier = (
        next((each.not_before for each in live.stages if each.name == stage.name), None) if stage.not_before else None
    )
    return dataclasses.replace(stage, not_before=earlier) if earlier else stage


def site_changes(live: Site, asked: Site) -> list[str]:
    fixed = _fixed_keys(live)
    keys = dict.fromkeys([*_SHOWN_LIMITS, *_OTHER_KEYS, *fixed])
    differing = [key for key in keys if getattr(live, key) != getattr(asked, key)]
    lines = [
        f"The site's {name} is now {getattr(asked, key) or 'unset'}; it was {getattr(live, key) or 'unset'}."
        for key, name in _SHOWN_LIMITS.items()
        if key in differing
    ]
    if others := [f"`{key}`" for key in differing if key in _OTHER_KEYS and key not in fixed]:
        lines.append(f"What starts from now on uses the site's new {some_of(others, len(others))}.")
    if unchanged := [f"`{key}`" for key in differing if key in fixed]:
        lines.append(f"Not changed, since a live run keeps them: the site's {some_of(unchanged, len(unchanged))}.")
    return lines


def spec_changes(live: Stage, asked: Stage) -> list[str]:
    """What its attempts are given otherwise, in words."""
    script = (live.setup, live.run) != (asked.setup, asked.run)
    plain = dataclasses.replace(StageSpec.of(live), setup=asked.setup, run=asked.run, code=asked.code)
    limits = ("retries", "infra_retries", "max_parallel", "allow_failure", "no_overlap", "needs", "task_dir")
    changes = {
        "script": script,
        "code": live.code != asked.code,
        "resources": (live.resources, live.sizing) != (asked.resources, asked.sizing),
        "settings": plain != StageSpec.of(asked) or any(getattr(live, key) != getattr(asked, key) for key in limits),
    }
    return [name for name, has_changed in changes.items() if has_changed]


def _fixed_keys(site: Site) -> tuple[str, ...]:
    return _FIXED_KEYS + (_FIXED_SSH_KEYS if site.is_remote else ())
