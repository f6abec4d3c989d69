"""What would otherwise be found wrong only once a server has loaded, or the first shard is done."""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import Any

from ..base.background import Workers
from ..base.errors import OutlastError, Reject
from ..base.taskid import substitute, unset_in, variables_in
from ..formats.urls import is_url
from ..protocol.body import Chat, Map
from ..protocol.plan import MAX_TASKS, Expansion, Plan, Shards, Stage, full_params
from ..recipe.syntax.document import Problems

ROWS_TRIED = 20


def check(plan: Plan, chosen: dict[str, Expansion], late: list[Stage], problems: Problems) -> None:
    for stage in plan.stages:
        found = chosen.get(stage.name)
        if not stage.shards or not (found or stage in late):
            continue
        task = next(iter(found.tasks()), None) if found else None
        params = full_params(*task) if task else {}
        try:
            _check_stores(stage, params, is_late=found is None)
            if isinstance(stage.body, Map) and stage.body.chat:
                _check_prompts(stage, stage.body.chat, params if task else None)
                if not plan.site.is_remote:
                    problems.warnings += _check_client(stage, stage.body.chat, params, bool(plan.site.setup))
        except OutlastError as error:
            problems.include(*error.problems)


def _check_stores(stage: Stage, params: dict[str, str], is_late: bool) -> None:
    """An input that can be listed already has been."""
    texts = stage.shard_targets | ({"input": (stage.shards or {}).get("input", "")} if is_late else {})
    for key, text in texts.items():
        url = substitute(text, params | {"shard": "0"})
        if is_url(url) and not unset_in(text, {*params, "shard"}):
            from ..formats import object_store

            try:
                object_store.check_access(url.partition("*")[0])
            except OSError as error:
                raise OutlastError(f"{stage.at('shards')}: `{key}`: {error.filename}: {error.strerror}.") from None
            except OutlastError as error:
                raise OutlastError(f"{stage.at('shards')}: {error}") from None


def _check_prompts(stage: Stage, chat: Chat, params: dict[str, str] | None) -> None:
    """Some rows may lack a field. If all of the first do, the template is wrong."""
    from ..worker.chat.prompts import Prompts, as_fields

    prompts, faults = Prompts(chat, params or {}), []
    for row in _first_rows(stage, params) if params is not None else ():
        try:
            prompts.messages(as_fields(row))
            return
        except Reject as fault:
            faults.append(str(fault).rstrip(" ."))
    if faults:
        raise OutlastError(
            f"{stage.at('map')}: for the input's first rows, {faults[0]}{'' if faults[0][-1] == '?' else '.'}"
        )


def _first_rows(stage: Stage, params: dict[str, str]) -> list[Any]:
    """None at all if they cannot be read, which the run then says."""
    from ..agent.staging import extract, splits
    from ..formats.urls import resolved
    from ..shards.split import finding, ranges
    from ..worker.map.json_rows import decode
    from ..worker.map.shard_input import ShardInput, for_the_function

    keys = stage.shards or {}
    if "input" not in keys or "files" in keys:
        return []
    with contextlib.suppress(*extract.FAULTS, ValueError), tempfile.TemporaryDirectory() as folder:
        found = finding.find_input(stage, resolved(stage.folder, substitute(keys["input"], params)))
        split = ranges.split(found, Shards(rows=ROWS_TRIED, limit=ROWS_TRIED), MAX_TASKS).splits[0]
        splits.extract(split, path := os.path.join(folder, f"shard{split['suffix']}"))
        return decode(for_the_function(list(ShardInput(split, path).read())))
    return []


def _check_client(stage: Stage, chat: Chat, params: dict[str, str], has_site_setup: bool) -> list[str]:
    """Returns warnings. A server that we cannot reach may yet be in reach of the nodes."""
    from ..worker.map.failures import SetupError

    parameters = {name for product in stage.matrix for name in product}
    try:
        from ..worker.chat import client

        client.check_schema(chat)
        # Otherwise only the node can know its URL, its model or its key.
        named = {client.API_KEY, *variables_in(f"{chat.url} {chat.model}")}
        is_known_here = not (
            has_site_setup
            or stage.setup
            or stage.table
            or named & stage.env.keys()
            or (named & parameters) - params.keys()
        )
        if chat.url and is_known_here:
            Workers().start(lambda: client.try_to_connect(chat, params)).result()  # a notebook has a loop of its own
    except SetupError as error:
        raise OutlastError(f"{stage.at('map')}: {error}.") from None
    except (ConnectionError, client.ServerError) as error:
        return [f"{stage.at('map')}: from here, {error}."]
    return []
