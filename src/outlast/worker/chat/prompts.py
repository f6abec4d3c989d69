"""From a row to its messages. The row's own text is never read as a template."""

from __future__ import annotations

from typing import Any

import jinja2

from ...base.errors import Reject, did_you_mean
from ...base.io.records import Json
from ...protocol.body import Chat


class _Null(jinja2.Undefined):
    """A field that is null. It can be tested, but not shown, or the model would be asked about "None"."""

    def __str__(self) -> str:
        raise ValueError('a field that it shows is null. To allow that, write {{ NAME or "" }}')

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _Null)

    __hash__ = jinja2.Undefined.__hash__


def _guarded(value: object) -> object:
    return _Null() if value is None else value


def _shown(value: object) -> object:
    if callable(value) and not isinstance(value, jinja2.Undefined):
        raise ValueError(f'"{getattr(value, "__name__", value)}" is not a field there')
    return _guarded(value)


class _Environment(jinja2.Environment):
    """A field wins over a method of the same name, as in `order.items`."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        return _guarded(
            obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)
        )

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _guarded(super().getitem(obj, argument))


_ENVIRONMENT = _Environment(undefined=jinja2.StrictUndefined, finalize=_shown, autoescape=False)
_ENVIRONMENT.tests["none"] = lambda value: value is None or isinstance(value, _Null)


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
        values, messages = (
            {**self._params, "row": fields, **{name: _guarded(each) for name, each in fields.items()}},
            [],
        )
        for (role, key), template in self._templates.items():
            try:
                messages.append({"role": role, "content": template.render(values)})
            except jinja2.UndefinedError as error:
                hint = did_you_mean(str(error).split("'")[1] if "'" in str(error) else "", fields)
                raise Reject(f"`{key}` needs a field that the row lacks: {error}. {hint}") from None
            except Exception as error:
                raise Reject(f"`{key}` cannot be filled in from the row: {error}") from None
        return messages
