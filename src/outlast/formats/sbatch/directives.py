"""The #SBATCH lines of a batch script, read as sbatch reads them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...base.errors import OutlastError
from . import pbs

_SHORT = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "H": "hold", "h": "help",
    "i": "input", "J": "job-name", "k": "no-kill", "L": "licenses", "M": "clusters", "m": "distribution",
    "N": "nodes", "n": "ntasks", "O": "overcommit", "o": "output", "p": "partition", "Q": "quiet", "q": "qos",
    "S": "core-spec", "s": "oversubscribe", "t": "time", "V": "version", "v": "verbose", "W": "wait",
    "w": "nodelist", "x": "exclude",
}  # fmt: skip
# These take no value, or take one only after =.
_FLAGS = frozenset(
    [
        "contiguous",
        "exclusive",
        "get-user-env",
        "help",
        "hold",
        "ignore-pbs",
        "nice",
        "no-kill",
        "no-requeue",
        "overcommit",
        "oversubscribe",
        "parsable",
        "propagate",
        "quiet",
        "reboot",
        "requeue",
        "spread-job",
        "test-only",
        "usage",
        "use-min-nodes",
        "verbose",
        "version",
        "wait",
    ]
)
# Only to tell which option an abbreviation means. Any other is left to sbatch.
_OTHERS = frozenset(
    [
        "acctg-freq",
        "batch",
        "bb",
        "bbf",
        "cluster-constraint",
        "comment",
        "container",
        "container-id",
        "cores-per-socket",
        "cpu-freq",
        "cpus-per-gpu",
        "deadline",
        "delay-boot",
        "export",
        "export-file",
        "gid",
        "gpu-bind",
        "gpu-freq",
        "gpus-per-node",
        "gpus-per-socket",
        "gpus-per-task",
        "gres",
        "gres-flags",
        "hint",
        "kill-on-invalid-dep",
        "mail-type",
        "mail-user",
        "mcs-label",
        "mem",
        "mem-bind",
        "mem-per-cpu",
        "mem-per-gpu",
        "mincpus",
        "network",
        "ntasks-per-core",
        "ntasks-per-gpu",
        "ntasks-per-node",
        "ntasks-per-socket",
        "open-mode",
        "prefer",
        "priority",
        "profile",
        "reservation",
        "signal",
        "sockets-per-node",
        "switches",
        "thread-spec",
        "threads-per-core",
        "time-min",
        "tmp",
        "uid",
        "wait-all-nodes",
        "wckey",
        "wrap",
    ]
)
_KNOWN = _FLAGS | _OTHERS | set(_SHORT.values())
_OLD_NAMES = {"workdir": "chdir", "tasks-per-node": "ntasks-per-node", "cluster": "clusters"}
# These win over the script's lines.
_FROM_ENVIRONMENT = {
    "ACCOUNT": "account", "ARRAY_INX": "array", "CLUSTERS": "clusters", "CONSTRAINT": "constraint", "ERROR": "error",
    "EXPORT": "export", "GPUS": "gpus", "GPUS_PER_NODE": "gpus-per-node", "GRES": "gres", "INPUT": "input",
    "JOB_NAME": "job-name", "MEM_PER_NODE": "mem", "OPEN_MODE": "open-mode", "OUTPUT": "output",
    "PARTITION": "partition", "QOS": "qos", "RESERVATION": "reservation", "SIGNAL": "signal", "TIMELIMIT": "time",
    "WCKEY": "wckey",
}  # fmt: skip
_WORD = re.compile(r"""(?:\\.|"[^"]*"|'[^']*'|[^\s"'#\\])+|[#"']""")


class Directive(NamedTuple):
    """One option, by its whole name."""

    name: str
    value: str | None
    where: str

    def __str__(self) -> str:
        return f"--{self.name}" + ("" if self.value is None else f"={self.value}")


class Header(NamedTuple):
    """A script's options, in order; and where it has #SBATCH lines that sbatch would pass over."""

    directives: list[Directive]
    ignored: list[str]
    is_for_pbs: bool  # some of them are from #PBS lines, which sbatch reads too


def read_header(text: str, file: str, environment: Mapping[str, str]) -> Header:
    """sbatch stops reading at the first line that is neither blank nor a comment."""
    own, ignored, foreign, is_past = list[Directive](), [], [], False
    for number, line in enumerate(text.split("\n"), 1):
        where = f"{file}:{number}"
        is_past = is_past or not (line.lstrip().startswith("#") or not line.strip())
        if line.startswith(("#SBATCH", "#SLURM")) and not is_past:
            own += read_options(_words(re.sub("^#S[A-Z]+", "", line), where), where)
        elif line.startswith(("#PBS", "#BSUB")) and not is_past:
            foreign.append((line, where))
        elif re.match(r"\s*#SBATCH\s+-", line):
            ignored.append(where)
    if any(each.name == "ignore-pbs" for each in own):
        foreign = []
    own += (each for line, where in foreign for each in _translated(line, where))
    for variable, name in _FROM_ENVIRONMENT.items():
        if value := environment.get(f"SBATCH_{variable}"):
            own.append(Directive(name, value, f"$SBATCH_{variable}"))
    return Header(own, ignored, bool(foreign))


def read_options(words: Sequence[str], where: str) -> list[Directive]:
    """For words that are all options."""
    options, rest = read_command_line(words, where)
    if rest:
        raise OutlastError(f'{where}: "{rest[0]}" is not an option of sbatch. Write it like --partition=gpu.')
    return options


def read_command_line(words: Sequence[str], where: str) -> tuple[list[Directive], list[str]]:
    """The options, and what follows them: the script and its arguments."""
    rest = list(words)
    return list(_take_options(rest, where)), rest


def _translated(line: str, where: str) -> list[Directive]:
    if line.startswith("#BSUB"):
        raise OutlastError(f"{where}: this line is for LSF, and outlast cannot obey it. Write #SBATCH lines instead.")
    try:
        return [Directive(name, value, where) for name, value in pbs.options(_words(line[len("#PBS") :], where))]
    except ValueError as error:
        raise OutlastError(f"{where}: {error} of PBS is not known here. Ask for that in an #SBATCH line.") from None


def _words(text: str, where: str) -> list[str]:
    words = []
    for word in _WORD.findall(text):
        if word == "#":
            break
        if word in ("'", '"'):
            raise OutlastError(f"{where}: this line has a {word} that is never closed. Close it.")
        words.append(re.sub(r"""\\(.)|"([^"]*)"|'([^']*)'""", lambda found: found[found.lastindex or 0], word))
    return words


def _take_options(words: list[str], where: str) -> Iterator[Directive]:
    """Removes them from the start of the list."""
    while words:
        word = words.pop(0)
        if word == "--":
            return
        if word.startswith("--"):
            typed, equals, rest = word[2:].partition("=")
            name, value = _whole_name(typed, where), rest if equals else None
        elif word.startswith("-") and word[1:2] in _SHORT:
            name, value = _SHORT[word[1]], word[2:] or None
            if value and name in _FLAGS:  # several in one word
                words.insert(0, f"-{value}")
                value = None
        elif word.lower() in ("hetjob", "packjob"):
            name, value = "hetjob", ""
        else:
            words.insert(0, word)
            return
        if value is None and name not in _FLAGS and words and (name in _KNOWN or not words[0].startswith("-")):
            value = words.pop(0)
        if value is None and name in _KNOWN - _FLAGS:
            raise OutlastError(f"{where}: --{name} needs a value. Write --{name}=VALUE.")
        yield Directive(name, value, where)


def _whole_name(typed: str, where: str) -> str:
    if typed in _KNOWN or typed in _OLD_NAMES:
        return _OLD_NAMES.get(typed, typed)
    meant = sorted(name for name in _KNOWN if name.startswith(typed))
    if len(meant) > 1:
        raise OutlastError(f"{where}: --{typed} could be --{meant[0]} or --{meant[1]}. Write it out.")
    return meant[0] if meant else typed
