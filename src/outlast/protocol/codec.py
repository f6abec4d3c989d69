"""Records as JSON, derived from their dataclass fields.

Stored data outlives the code that wrote it, so there are two rules. A field with a default is left out while it has
that value, and so may be added at any time. A key that the reader does not know is ignored.

Field types are read at run time, by Python 3.9 too, so records spell them `Optional[X]`.
"""

import dataclasses
import enum
import types
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, Optional, TypeVar, Union, get_args, get_origin

from ..base.io.records import Json

R = TypeVar("R", bound="Record")
Convert = Optional[Callable[[Any], Any]]  # None for a value that is JSON already

_REQUIRED = object()
_UNIONS = (Union, getattr(types, "UnionType", Union))


class ProtocolError(Exception):
    """Data that this version of outlast cannot read."""


class Code(str, enum.Enum):
    """One of a fixed set of words. It is stored and printed as the word."""

    def __str__(self) -> str:
        return str(self.value)

    def __reduce_ex__(self, _protocol: object) -> tuple[type["Code"], tuple[str]]:
        return type(self), (self.value,)  # Python 3.11 would pickle a call of `getattr`, which no snapshot may hold


class Record:
    """The base of a dataclass that is stored as a JSON object."""

    TAG: ClassVar[str] = ""  # stored under "t", to tell the members of a union apart
    STORED_AS: ClassVar[dict[str, str]] = {}  # the keys of fields that have been renamed
    INLINED: ClassVar[tuple[str, ...]] = ()  # fields whose own keys stand beside this record's

    def to_json(self) -> Json:
        data: Json = {}
        for name, key, default, encode, _ in _fields_of(type(self)):
            value = getattr(self, name)
            if default is not _REQUIRED and value == default:
                continue
            if encode is not None:
                value = encode(value)
            if key:
                data[key] = value
            else:
                data.update(value)
        if self.TAG:
            data["t"] = self.TAG
        return data

    @classmethod
    def from_json(cls: type[R], data: Json) -> R:
        values = {}
        for name, key, default, _, decode in _fields_of(cls):
            if key and key not in data:
                if default is _REQUIRED:
                    raise ProtocolError(f'"{key}" is missing from a record of {cls.__name__}')
                continue
            value = data[key] if key else data
            values[name] = value if decode is None else decode(value)
        return cls(**values)


class Decoder(Generic[R]):
    """Reads any member of a union of records, by its tag."""

    def __init__(self, union: object) -> None:
        self.by_tag: dict[str, type[R]] = {member.TAG: member for member in get_args(union)}

    def __call__(self, data: Json) -> R:
        kind = self.by_tag.get(data.get("t", ""))
        if kind is None:
            raise ProtocolError(f'there is no record of the kind "{data.get("t")}"')
        try:
            return kind.from_json(data)
        except (TypeError, ValueError) as error:
            raise ProtocolError(f'a record of the kind "{kind.TAG}" cannot be read ({error})') from None


class _FieldCodec(NamedTuple):
    """How one field is stored. An inlined one has no key."""

    name: str
    key: str
    default: object
    encode: Convert
    decode: Convert


_FIELDS: dict[type, list[_FieldCodec]] = {}


def _fields_of(kind: Any) -> list[_FieldCodec]:
    if kind not in _FIELDS:
        _FIELDS[kind] = _derive_fields(kind)
    return _FIELDS[kind]


def _derive_fields(kind: Any) -> list[_FieldCodec]:
    codecs = []
    for field in dataclasses.fields(kind):
        default = _REQUIRED if field.default is dataclasses.MISSING else field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        key = "" if field.name in kind.INLINED else kind.STORED_AS.get(field.name, field.name)
        codecs.append(_FieldCodec(field.name, key, default, *_converters(field.type)))
    return codecs


def _converters(kind: Any) -> tuple[Convert, Convert]:
    """To JSON, and from it."""
    if get_origin(kind) is list:
        encode, decode = _converters(get_args(kind)[0])
        return _for_each(encode), _for_each(decode)
    if get_origin(kind) in _UNIONS and type(None) not in get_args(kind):
        return Record.to_json, Decoder(kind)
    if get_origin(kind) in _UNIONS:
        encode, decode = _converters(get_args(kind)[0])
        return _unless_none(encode), _unless_none(decode)
    if hasattr(kind, "from_json"):
        return kind.to_json, kind.from_json
    if hasattr(kind, "_make"):  # a plain NamedTuple is stored as a list
        return None, kind._make
    if isinstance(kind, enum.EnumMeta):
        return None, kind
    return None, None


def _for_each(convert: Convert) -> Convert:
    if convert is None:
        return None
    return lambda values: list(map(convert, values))


def _unless_none(convert: Convert) -> Convert:
    if convert is None:
        return None
    return lambda value: None if value is None else convert(value)
