"""The function of a `map` with `chat`."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from ...base.errors import Reject
from ...base.io.records import Json
from ...base.metrics import CUT_OFF
from ...base.recording import record
from ...base.taskid import substitute, unset_in
from ...base.text import shorten, some_of
from ...protocol.body import Chat
from ...protocol.programs import SERVICE_KEY, SERVICE_URL
from ..map.failures import SetupError

try:
    import aiohttp
    import jsonschema
    import referencing
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    from .prompts import Prompts, as_fields
except ImportError as missing:
    raise SetupError(
        f"`chat` needs {missing.name}, which {sys.executable} lacks. Install it: pip install 'outlast[chat]'"
    ) from None

API_KEY = "OPENAI_API_KEY"
TRIES_TO_MEET_THE_SCHEMA = 3
CONNECT_SECONDS = LISTING_SECONDS = 30.0
KEEP_ALIVE = 2.0  # less than servers allow, so that none closes a connection just as it is used again
_LONGEST_QUOTE = 400
_KEY_REFUSED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_OF_THE_ROW = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_MAY_PASS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class ServerError(Exception):
    """An answer that may be otherwise the next time."""

    def __init__(self, text: str, status: int, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.headers = status, headers


class Server:
    """Make it on an event loop. Its coroutines raise SetupError, Reject, ServerError or ConnectionError."""

    def __init__(self, url: str | None) -> None:
        """Without a `url`, it is the stage's service. Neither kind is ever sent the other's key."""
        self._key = os.environ.get(API_KEY if url else SERVICE_KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError(f"${API_KEY} holds characters that no key has. Set it again")
        base = (url or os.environ[SERVICE_URL]).rstrip("/").removesuffix("/chat/completions")
        self._base = base if urlsplit(base).path else f"{base}/v1"
        self._name, self._key_name = (self._base, f"${API_KEY}") if url else ("its service", f"${SERVICE_KEY}")
        has_a_proxy = any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS),
            trust_env=bool(url) and has_a_proxy,  # which costs a look at files for each request
        )

    async def close(self) -> None:
        await self._session.close()

    async def choose_model(self, named: str | None) -> str:
        """It asks in any case, to hear early of a key that is refused. Not every server lists its models."""
        try:
            listing = await self._ask("GET", "/models", timeout=aiohttp.ClientTimeout(LISTING_SECONDS))
        except (Reject, _NotFoundError, ServerError) as error:
            if named:
                return named
            raise error if isinstance(error, ServerError) else SetupError(f"{error}. Give `chat` a `model`") from None
        models = [str(each.get("id")) for each in listing.get("data") or () if isinstance(each, dict)]
        if not named and len(models) != 1:
            raise SetupError(f"{self._name} has {some_of(models) or 'no models'}. Give `chat` a `model`")
        return named or models[0]

    async def complete(self, request: Json) -> Json:
        return await self._ask("POST", "/chat/completions", json=request)

    async def _ask(self, method: str, path: str, **options: Any) -> Json:
        try:
            async with self._session.request(method, self._base + path, **options) as response:
                status, body = response.status, await response.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise ConnectionError(f"{self._name} cannot be reached: {error or 'it did not answer'}") from None
        if status == HTTPStatus.OK:
            with contextlib.suppress(ValueError):
                if isinstance(answer := json.loads(body), dict):
                    return answer
            raise ServerError(f"{self._name} did not answer in JSON: {self._quote(body)}", HTTPStatus.BAD_GATEWAY)
        said = f"{self._name} answered {status} for {path}: {self._quote(body)}"
        if status in _KEY_REFUSED:
            raise SetupError(f"{said}. {'Check' if self._key else 'Set'} the key in {self._key_name}")
        if status in _OF_THE_ROW:
            raise Reject(said)
        if status in _MAY_PASS or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ServerError(said, status, response.headers)
        raise _NotFoundError(f"{said}. Check its `url` and its `model`")

    def _quote(self, body: bytes) -> str:
        """Its error's message, if it has the usual form. Some servers repeat the key that they refuse."""
        text = body.decode(errors="replace")
        with contextlib.suppress(ValueError, LookupError, TypeError):
            found = json.loads(text)
            text = str((found["error"] if isinstance(found.get("error"), dict) else found)["message"])
        return shorten(" ".join((text.replace(self._key, "***") if self._key else text).split()), _LONGEST_QUOTE)


class _NotFoundError(SetupError):
    """Any other refusal, such as a 404."""


class Asker:
    """It takes one row at a time."""

    def __init__(self, chat: Chat, params: dict[str, str], server: Server, model: str) -> None:
        self._into, self._server, self._prompts = chat.into, server, Prompts(chat, params)
        self._request: Json = {"model": model}
        self._validator = None
        if chat.schema is not None:
            self._validator = validator_of(chat.schema)
            self._request["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": chat.schema},
            }
        self._request |= {name: _filled(value, params) for name, value in chat.params.items()}
        self._has_worked = False
        self._greeting: asyncio.Future[Json] | None = None

    async def close(self) -> None:
        await self._server.close()

    async def __call__(self, rows: list[Any]) -> list[Json]:
        fields = as_fields(rows[0])
        request = self._request | {"messages": self._prompts.messages(fields)}
        for _ in range(TRIES_TO_MEET_THE_SCHEMA):
            text, is_cut_off = _read(await self._complete(request))
            if self._validator is None:
                return [fields | {self._into: text}]
            try:
                self._validator.validate(value := json.loads(text, parse_constant=_no_number))
                return [fields | {self._into: value}]
            except (ValueError, jsonschema.ValidationError) as error:
                fault = (
                    "was cut off" if is_cut_off else f"does not meet the `schema` ({getattr(error, 'message', error)})"
                )
        raise Reject(shorten(f"the answer {fault}: {' '.join(text.split())}", 2 * _LONGEST_QUOTE))

    async def _complete(self, request: Json) -> Json:
        try:
            answer = await self._server.complete(request)
        except Reject:
            await self._check_the_request()
            raise
        self._has_worked = True
        return answer

    async def _check_the_request(self) -> None:
        """Until one has worked, a refusal may be of the `params` and not of the row. So a short prompt is tried."""
        if self._has_worked:
            return
        if self._greeting is None or self._greeting.done():
            greeting = self._request | {"messages": [{"role": "user", "content": "Hello"}]}
            self._greeting = asyncio.ensure_future(self._server.complete(greeting))
        try:
            await asyncio.shield(self._greeting)
        except Reject as refusal:
            raise SetupError(f"{refusal}. It refuses any prompt, so check `params` and `schema`") from None
        self._has_worked = True


def validator_of(schema: Json) -> Any:
    """It never fetches a `$ref`."""
    return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())


def check_schema(chat: Chat) -> None:
    try:
        if chat.schema is not None:
            validator_of(chat.schema).check_schema(chat.schema)
    except jsonschema.SchemaError as error:
        raise SetupError(f"`schema` is not a JSON Schema: at {error.json_path}, {error.message}") from None
    resolver = referencing.Registry().resolver_with_root(DRAFT202012.create_resource(chat.schema or {}))
    for reference in _references_in(chat.schema):
        try:
            resolver.lookup(reference)
        except Unresolvable:
            raise SetupError(f'`schema` refers to "{reference}", which it does not define. Add that') from None


def _references_in(part: object) -> Iterator[str]:
    if isinstance(part, dict) and isinstance(part.get("$ref"), str):
        yield part["$ref"]
    for each in part.values() if isinstance(part, dict) else part if isinstance(part, list) else ():
        yield from _references_in(each)


def url_of(chat: Chat, params: dict[str, str]) -> str | None:
    """A variable's value is never shown, since it may hold a password."""
    values = {**os.environ, **params}
    if chat.url is None:
        return None
    for name in unset_in(chat.url, values):
        raise SetupError(f"`url` names ${name}, which is not set. Set it")
    url = substitute(chat.url, values).strip()
    if not re.fullmatch(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?(/[^\s?#]*)?", url):
        raise SetupError(f"`url`: {chat.url} is not like http://HOST:8000/v1. A key belongs in ${API_KEY}")
    return url


def _no_number(text: str) -> None:
    raise ValueError(f"{text} is not a number that JSON allows")


def _read(answer: Json) -> tuple[str, bool]:
    """Its text, and whether that was cut off. It records the tokens."""
    try:
        choice = answer["choices"][0]
        text, ending, refusal = (
            choice["message"].get("content"),
            choice.get("finish_reason"),
            choice["message"].get("refusal"),
        )
    except (LookupError, TypeError, AttributeError):
        raise ServerError(
            f"the answer has no message: {shorten(json.dumps(answer), _LONGEST_QUOTE)}", HTTPStatus.BAD_GATEWAY
        ) from None
    if ending in ("abort", "error"):  # as a server that is going down says
        raise ServerError(f'the answer ended in "{ending}"', HTTPStatus.BAD_GATEWAY)
    is_cut_off, usage = ending == "length", answer.get("usage") or {}
    if ending == "content_filter" or not (isinstance(text, str) or is_cut_off):
        raise Reject(f"the model gave no whole answer: {refusal or ending}")
    record(
        input_tokens=usage.get("prompt_tokens"),
        output_tokens=usage.get("completion_tokens"),
        **{CUT_OFF: int(is_cut_off)},
    )
    return text or "", is_cut_off


def _filled(value: Any, params: dict[str, str]) -> Any:
    """A value that is just a parameter's name, as in `temperature: $t`, is that parameter, as a number if it is one."""
    if not (isinstance(value, str) and value.startswith("$") and (name := value[1:].strip("{}")) in params):
        return value
    with contextlib.suppress(ValueError):
        return json.loads(params[name])
    return params[name]


async def connect(chat: Chat, params: dict[str, str]) -> Asker:
    server = Server(url_of(chat, params))
    try:
        return Asker(chat, params, server, await server.choose_model(chat.model and substitute(chat.model, params)))
    except BaseException:
        await server.close()
        raise


def try_to_connect(chat: Chat, params: dict[str, str]) -> None:
    async def connect_and_close() -> None:
        await (await connect(chat, params)).close()

    asyncio.run(connect_and_close())
