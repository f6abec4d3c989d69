"""The keys of a stage that works through rows: `shards`, `map` and `service`."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any
from urllib.parse import urlsplit

from ...base.io.records import Json
from ...base.taskid import variables_in
from ...formats import kinds, urls
from ...protocol.body import Chat, Map
from .document import Node, Problems
from .fields import DURATION, FLAG, TEXT, Field, count, record, scalar, then

MOST_CONCURRENCY = 16384
USUAL_BATCH, USUAL_CHAT_CONCURRENCY = 32, 256
USUAL_CHAT_TIMEOUT, USUAL_READY_TIMEOUT = 3600.0, 1800.0
_SET_BY_CHAT = {"messages": "Use `prompt` and `system`", "model": "Move it up, beside `prompt`", "stream": "Remove it"}
_NUMBER = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=[eE]))([eE][-+]?\d{1,2})?", re.ASCII)


def _shards(values: Json, _node: Node) -> Json:
    ways = [key for key in ("count", "rows", "files", "from") if key in values]
    if len(ways) != 1:
        raise ValueError("this takes exactly one of `count`, `rows`, `files` and `from`.")
    if "from" in values and (extra := sorted(values.keys() & {"input", "incremental"})):
        raise ValueError(f"with `from`, the shards follow those of that stage. Remove `{extra[0]}`.")
    needy = [key for key in ("rows", "files", "keeps_rows", "incremental") if values.get(key)]
    if needy and not values.keys() & {"input", "from"}:
        raise ValueError(f"`{needy[0]}` needs an `input`. Add it, or use `count` alone.")
    if values.get("keeps_rows") and "files" in values:
        raise ValueError("`keeps_rows` counts the rows of a shard, and `files` makes shards of whole files. Keep one.")
    _check_places(values)
    return values


def _check_places(values: Json) -> None:
    for key in ("input", "merge", "output"):
        if urls.holds_a_secret(values.get(key, "")):
            raise ValueError(
                f"`{key}` holds a password or a token, which would be stored. Pass that in the environment."
            )
    if complaint := kinds.target_complaint(values.get("merge", "")):
        raise ValueError(f"`merge` {complaint}")
    if "output" in values:
        _check_output(values["output"], values.get("merge", ""))


def _call(text: str) -> str:
    module, _, name = text.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{name}".split(".")) or module.endswith(".py"):
        raise ValueError(f'"{text}" is not `module:name`. For Scorer in score.py, write "score:Scorer".')
    return text


def _check_output(output: str, merge: str) -> None:
    if complaint := kinds.output_complaint(output):
        raise ValueError(f"`output` {complaint}")
    if "shard" not in variables_in(output):
        raise ValueError("`output` names a file for each shard. Put $shard in it, as in out/part-$shard.parquet.")
    if merge and not merge.endswith("/") and kinds.kind_named(merge) != kinds.kind_named(output):
        raise ValueError("`merge` and `output` are of different formats, and a shard writes one. Give them one ending.")


def _as_json(node: Node) -> Any:
    """Unlike elsewhere in a recipe, a bare number, `true`, `false` or `null` is no text."""
    if isinstance(node.value, dict):
        return {key: _as_json(each) for key, each in node.value.items()}
    if isinstance(node.value, list):
        return list(map(_as_json, node.value))
    if not node.is_plain:
        return node.value
    if _NUMBER.fullmatch(node.value):
        return float(node.value)
    is_literal = re.fullmatch(r"(?i)true|false|-?(0|[1-9][0-9]{0,30})", node.value)
    return None if node.is_null else json.loads(node.value.lower()) if is_literal else node.value


def _read_object(node: Node, path: str, problems: Problems) -> Any:
    if isinstance(node.value, dict):
        return _as_json(node)
    problems.add(node, path, "this takes keys with values. Write it like {name: value}.")
    return None


def _params(values: Json, _node: Node) -> Json:
    for name in (each for each in _SET_BY_CHAT if values.get(each)):
        raise ValueError(f"`chat` sets `{name}` itself. {_SET_BY_CHAT[name]}.")
    if values.get("n", 1) != 1:
        raise ValueError("a row has one answer, so `n` would waste the others. Use a `matrix` with a `seed`.")
    return values


def _template(text: str) -> str:
    from ...worker.chat.prompts import compiled

    compiled(text)
    return text


def _url(text: str) -> str:
    if not re.match(r"https?://|\$", text):
        raise ValueError(f'"{text}" is not a URL. Write it like http://HOST:8000/v1.')
    with contextlib.suppress(ValueError):
        if not urlsplit(text).password:
            return text
    raise ValueError("this is not a URL, or holds a password, which would be stored. Put the key in $OPENAI_API_KEY.")


def _map(values: Json, _node: Node) -> Map:
    if ("call" in values) == ("chat" in values):
        raise ValueError("this takes exactly one of `call` and `chat`.")
    if values.get("concurrency", 1) > MOST_CONCURRENCY:
        raise ValueError(f"`concurrency` passes the limit of {MOST_CONCURRENCY:,}. Lower it.")
    if "call" in values:
        values = {"batch": USUAL_BATCH, "max_rejects": 0} | values
        return Map(**values)
    if values.get("batch", 1) != 1:
        raise ValueError("`chat` makes one request for each row. Remove `batch`; `concurrency` says how many at once.")
    usual: Json = {"batch": 1, "max_rejects": 0, "concurrency": USUAL_CHAT_CONCURRENCY, "timeout": USUAL_CHAT_TIMEOUT}
    values = usual | values | {"chat": Chat(**values["chat"])}
    return Map("", **values)


def _path(text: str) -> str:
    if not re.fullmatch(r"/[!-~]*", text):
        raise ValueError(f'"{text}" is not the path of a URL. Write it like /health.')
    return text


_SHARDS = record(
    {
        "input": TEXT.doc("A file, a glob, a Hugging Face dataset, or a folder of Parquet or Arrow. It may be a URL."),
        "count": count(1).doc("How many shards."),
        "rows": count(1).doc("Rows to a shard."),
        "files": count(1).doc("Whole files to a shard. $OUTLAST_INPUT lists their paths."),
        "from": TEXT.doc("Instead of `input`: a sharded stage, whose outputs are the inputs."),
        "merge": TEXT.doc("Where the outputs are joined."),
        "output": TEXT.doc("Where each shard's output is published, with $shard in its name."),
        "keeps_rows": FLAG.doc("A shard must write as many rows as it was given."),
        "incremental": FLAG.doc("When the input changes, run only the shards whose rows did."),
        "header": FLAG.doc("Whether each CSV or TSV output starts with a header, where the merge cannot tell."),
    }
)
SHARDS = then(_SHARDS, _shards)

_OBJECT = Field(_read_object, {"type": "object"})
_TEMPLATE = scalar(_template, {"type": "string"})
_CHAT = record(
    {
        "prompt": _TEMPLATE.doc("A Jinja template over the row's fields."),
        "system": _TEMPLATE.doc("The same, for the system message."),
        "into": TEXT.doc("The column for the answer."),
        "schema": _OBJECT.doc("A JSON Schema that the answer must meet. It is then stored parsed."),
        "params": then(_OBJECT, _params).doc("Passed on in each request, such as max_tokens."),
        "url": scalar(_url, {"type": "string"}).doc(
            "Of an OpenAI-style server, which gets $OPENAI_API_KEY. Default: the `service`."
        ),
        "model": TEXT.doc("Default: the server's only one."),
    },
    ["prompt", "into"],
)
_MAP = record(
    {
        "call": scalar(_call, {"type": "string"}).doc(
            "module:name of a function, or of a class built once for each worker."
        ),
        "chat": _CHAT.doc("Instead of `call`: one chat request for each row."),
        "batch": count(1).doc("The most rows in one call. Default: 32."),
        "concurrency": count(1).doc(
            "The most calls in flight at once, for each worker. Default: 1, or 256 with `chat`."
        ),
        "timeout": DURATION.doc("For one call. Default: none, or 1h with `chat`."),
        "max_rejects": count(0).doc("The most rows of a shard that may fail, and be rejected. Default: 0."),
    }
)
MAP = then(_MAP, _map)

_SERVICE = record(
    {
        "run": TEXT.doc("The bash script that starts it, on 127.0.0.1 and $OUTLAST_SERVICE_PORT."),
        "ready": scalar(_path, {"type": "string"}).doc("An HTTP path that answers 200 when it can serve."),
        "ready_timeout": DURATION.doc("How long to wait for that. Default: 30m."),
    },
    ["run"],
)
SERVICE = then(_SERVICE, lambda given, _: {"ready_timeout": USUAL_READY_TIMEOUT} | given)
