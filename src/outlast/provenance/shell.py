"""The words of a shell script that may name a program or a settings file. The script is read, and never run."""

from __future__ import annotations

import enum
import functools
import re
from typing import NamedTuple

from . import python, variables

UNKNOWN = "${?}"  # stands for text that only running the script would give

_COMMENT = re.compile(r"(?m)(?:^|(?<=\s))#(?=[\s!#A-Z]|$)[^\n\"']*$|^[ \t]*#.*")
_AFTER_A_COMMAND = re.compile(r"""([)`])["']?/""")  # as in $(dirname "$0")/train.py
_ARRAY = re.compile(r"\b([A-Za-z_]\w*)\+?=\(([^()]*)\)")
_QUOTED_NAME = re.compile(r"""(["'])([^"'\n;|&<>]*\.\w+)\1""")
_TOKEN = re.compile(r"(?:\$\{[^}\n]*\}|[^\s;|&()<>`])+|>+|[;|&()`\n]")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)")
_INTERPRETER = re.compile(r"source|(?:.*/)?(?:(?:ba|z|da)?sh|python[\d.]*|perl|ruby|node|julia|Rscript)")
_BEFORE_A_COMMAND = ("exec", "time", "env", "nohup", "then", "do", "else", "if", "while", "until", "!", "{", "export")
_SETTINGS_FLAG = re.compile(r"--(?:[\w-]+[-_])?(?:config|cfg|settings)(?:[-_]?(?:file|path))?")
_OUTPUT_FLAG = re.compile(
    r"-o|--(?:out(?:put)?(?:[-_][\w-]+)?|(?:save|log|results?|report|dest)(?:[-_]?(?:to|file|path))?)"
)
_OUTPUT_VARIABLE = re.compile(r"(?i)(?:\w+_)?(?:out(?:put)?|results?|log)(?:_?(?:file|path|json))?")
_LAUNCHERS = ("srun", "mpirun", "mpiexec", "timeout", "nice", "numactl", "taskset", "stdbuf", "xargs")
_WRITES_ALL_ARGUMENTS, _WRITES_LAST_ARGUMENT = ("tee", "touch", "rm"), ("cp", "mv", "ln", "rsync")


class Role(enum.Enum):
    """What the words around a word say of it."""

    ARGUMENT = enum.auto()  # it counts if it has the ending of a program or of settings, or can be executed
    COMMAND = enum.auto()  # the same, and it may be found on the PATH
    FILE = enum.auto()  # it is given to an interpreter or as settings, so it counts whatever its ending
    MODULE = enum.auto()  # after -m
    INSTALLED_MODULE = enum.auto()  # after -P -m, which does not look in the working folder
    OUTPUT = enum.auto()
    VALUE = enum.auto()  # of a variable
    FOLDER = enum.auto()  # after cd
    SUBSHELL_START = enum.auto()
    SUBSHELL_END = enum.auto()


class Word(NamedTuple):
    """Without its quotes. Its variables have not been replaced."""

    role: Role
    text: str = ""
    variable: str = ""  # that it is a `VALUE` of


class ShellScript(NamedTuple):
    """What a script names."""

    words: list[Word]
    variables: list[str]  # that it takes from its environment
    imports: list[str]  # of Python code within it


@functools.lru_cache(256)
def parse(text: str) -> ShellScript:
    text = _COMMENT.sub("", text).replace("\\\n", " ") if "#" in text or "\\" in text else text
    words = [Word(Role.VALUE, item, name) for name, items in _ARRAY.findall(text) for item in _unquoted(items).split()]
    command: list[str] = []
    for token in [*_TOKEN.findall(_unquoted(_AFTER_A_COMMAND.sub(rf"\1 {UNKNOWN}/", text))), "\n"]:
        if token not in ";|&()`\n":
            command.append(token)
            continue
        words += _words_of(command)
        command = []
        if token in "()":
            words.append(Word(Role.SUBSHELL_START if token == "(" else Role.SUBSHELL_END))
    words += (Word(Role.ARGUMENT, name) for _, name in _QUOTED_NAME.findall(text) if " " in name)
    names = [*variables.read_by_shell(text), *variables.read_by_python(text)]
    return ShellScript(words, names, python.imports_in_text(text))


def _unquoted(text: str) -> str:
    """What is in quotes may itself be a command, as for `bash -c`, so it is split into words like the rest."""
    return text.replace('"', "").replace("'", "")


def _words_of(command: list[str]) -> list[Word]:
    """For one simple command, with the assignments and keywords before it."""
    words, start = [], 0
    for token in command:
        if assignment := _ASSIGNMENT.fullmatch(token):
            words += _assigned(*assignment.groups())
        elif token not in _BEFORE_A_COMMAND:
            break
        start += 1
    name, *arguments = command[start:] or [""]
    if name == "for" and arguments:
        return words + [word for item in arguments[2:] for word in _assigned(arguments[0], item)]
    if name in ("cd", "pushd"):
        return words + [Word(Role.FOLDER, text) for text in arguments[-1:]]
    if name:
        words.append(Word(Role.COMMAND, name))
        words += _arguments(command[start:])
    return words


def _assigned(variable: str, value: str) -> list[Word]:
    """The value may name a file itself, for a program that reads the variable."""
    if value.endswith("$"):  # a command's output follows
        return [Word(Role.VALUE, UNKNOWN, variable)]
    role = Role.OUTPUT if _OUTPUT_VARIABLE.fullmatch(variable) else Role.ARGUMENT
    return [Word(role, value), Word(Role.VALUE, value, variable)] if value else []


def _arguments(command: list[str]) -> list[Word]:
    words, name = [], command[0]
    awaits_a_command, skips_the_working_folder = name in _LAUNCHERS, False
    for place, text in enumerate(command[1:], 1):
        before = command[place - 1]
        skips_the_working_folder |= before in ("-P", "-I")
        if "=" in text.partition("${")[0]:
            before, _, text = text.partition("=")
        role = Role.FILE if name == "." and place == 1 else _role_after(before)
        if name in _WRITES_ALL_ARGUMENTS or (name in _WRITES_LAST_ARGUMENT and place == len(command) - 1):
            role = Role.OUTPUT
        elif before == "-m":
            role = Role.INSTALLED_MODULE if skips_the_working_folder else Role.MODULE
        elif awaits_a_command and role is Role.ARGUMENT and "/" in text:
            role, awaits_a_command = Role.COMMAND, False
        if not text.startswith(("-", ">")):
            words.append(Word(role, text))
    return words


def _role_after(before: str) -> Role:
    if before.startswith(">") or _OUTPUT_FLAG.fullmatch(before) or _OUTPUT_VARIABLE.fullmatch(before):
        return Role.OUTPUT
    return Role.FILE if _INTERPRETER.fullmatch(before) or _SETTINGS_FLAG.fullmatch(before) else Role.ARGUMENT
