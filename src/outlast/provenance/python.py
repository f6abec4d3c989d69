"""What a Python module means, and what it names: imports, other programs and variables."""

from __future__ import annotations

import ast
import hashlib
import re
import threading
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from . import variables

_FILE_NAME = "<outlast>"
_LAYOUT_FIELDS = ("kind", "ctx", "type_comment")
_MOST_CACHED = 20_000
_IMPORT = re.compile(
    r"""(?:^|[;:"'])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([\w\s,]*|[\w., \t]+)""", re.MULTILINE
)
_PROGRAM = re.compile(r"[\w./-]+\.(py|sh)")
ALL = "*"  # ends the name of an import that may be of any module in a package

_cache: dict[str, Module] = {}
_parsing = threading.Lock()  # some releases of Python cannot parse on two threads at once


class Module(NamedTuple):
    """What matters of one source file."""

    digest: str  # the same whatever its comments and layout
    imports: list[str]  # dotted names, with a leading dot for each level if relative. The last part may be no module
    folders: list[str]  # that it adds to `sys.path`, as far as they are spelt out
    programs: list[str]  # Python and shell files that it names
    variables: list[str]


def parse(checksum: str, source: bytes) -> Module:
    """`checksum` is that of the source, which is parsed only once."""
    with _parsing:
        if checksum not in _cache:
            if len(_cache) >= _MOST_CACHED:
                _cache.clear()
            _cache[checksum] = _parse(checksum, source)
        return _cache[checksum]


def imports_in_text(text: str) -> list[str]:
    """For code that cannot be parsed, such as that of `python -c` within a script."""
    names = []
    for package, listed in _IMPORT.findall(text) if "import" in text else ():
        own = [words[0] for part in listed.lstrip("(").split(",") if (words := part.split())]
        names += [_joined(package, name) for name in own]
    return names


def _parse(checksum: str, source: bytes) -> Module:
    text = source.decode(errors="replace")
    warnings.filterwarnings("ignore", module=_FILE_NAME)
    try:
        tree = ast.parse(source, _FILE_NAME)
        digest = _digest(tree)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # it may be for a newer Python than ours
        return Module(checksum, imports_in_text(text), [], [], variables.read_by_python(text))
    module = Module(digest, [], [], [], variables.read_by_python(text))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            module.imports.extend(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            module.imports.extend(_joined(package, alias.name) for alias in node.names)
        elif isinstance(node, ast.Call):
            _note_call(node, module)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and _PROGRAM.fullmatch(node.value):
            module.programs.append(node.value)
    return module


def _joined(package: str, name: str) -> str:
    return package + name if not package or package.endswith(".") else f"{package}.{name}"


def _note_call(call: ast.Call, module: Module) -> None:
    function = call.func
    name = getattr(function, "attr", None) or getattr(function, "id", None)
    if name in ("import_module", "__import__") and call.args:
        first, text = call.args[0], next(_texts_in(call.args[0]), "")
        if isinstance(first, ast.Constant):
            module.imports.append(text)
        elif "." in text:  # such as f"models.{name}"
            module.imports.append(text[: text.rindex(".") + 1] + ALL)
    elif name in ("append", "insert") and getattr(getattr(function, "value", None), "attr", None) == "path":
        module.folders.append("/".join(text for argument in call.args for text in _texts_in(argument)))


def _texts_in(node: ast.AST) -> Iterator[str]:
    """Its string literals, from left to right."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _texts_in(child)


def _digest(tree: ast.AST) -> str:
    """Empty fields are left out, since each release of Python adds some. `ast.dump` keeps them."""
    parts: list[str] = []
    pending: list[object] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.AST):
            fields = {
                name: value
                for name, value in ast.iter_fields(node)
                if name not in _LAYOUT_FIELDS and value is not None and value != []
            }
            parts.append(f"{type(node).__name__}({','.join(fields)})")
            pending += fields.values()
        elif isinstance(node, list):
            parts.append(f"[{len(node)}]")
            pending += node
        else:
            parts.append(ascii(node))
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]
