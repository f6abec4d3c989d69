"""From a row to its messages. The row's own text is never read as a template."""

from __future__ import annotations

from typing import Any

import jinja2

from ...base.errors import Reject, did_you_mean
from ...base.io.records import Json
from ...protocol.body import Chat


def _refuse_null(value: object) -> object:
    """In a table that is how a field is missing, and the model would be asked about "None"."""
    if value is None:
        raise ValueError('a field that it shows is null. To allow that, write {{ NAME or "" }}')
    return value


_ENVIRONMENT = jinja2.Environment(undefined=jinja2.StrictUndefined, finalize=_refuse_null, autoescape=False)


def compiled(text: str) -> jinja2.Template:
    """Raises ValueError."""
    try:
        return _ENVIRONMENT.from_string(text)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of this template cannot be read: {error.message}") from None


def as_fields(row: Any) -> Json:
    """A line of text is the field `text`."""
    return row if isinstance(row, dict) else {"text": row}


class Prompts:
    """A template sees the row's fields, the whole of it as `row`, and the task's parameters."""

    def __init__(self, chat: Chat, params: dict[str, str]) -> None:
        texts = {("system", "system"): chat.system, ("user", "prompt"): chat.prompt}
        self._templates = {names: compiled(text) for names, text in texts.items() if text is not None}
        self._params = params

    def messages(self, fields: Json) -> list[Json]:
        """Raises Reject."""
        values, messages = {**self._params, "row": fields, **fields}, []
        for (role, key), template in self._templates.items():
            try:
                messages.append({"role": role, "content": template.render(values)})
            except jinja2.UndefinedError as error:
                hint = did_you_mean(str(error).split("'")[1] if "'" in str(error) else "", fields)
                raise Reject(f"`{key}` needs a field that the row lacks: {error}. {hint}") from None
            except Exception as error:
                raise Reject(f"`{key}` cannot be filled in from the row: {error}") from None
        return messages
