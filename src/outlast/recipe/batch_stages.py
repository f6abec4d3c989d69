"""A stage's `sbatch`, and the commands in `run` that are a mistake for it."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator

from ..base.errors import OutlastError, did_you_mean
from ..base.io.records import Json
from ..base.taskid import variables_in
from ..protocol.plan import INDEX, Site, Stage
from ..protocol.resources import Resources
from .importers import sbatch
from .syntax.document import Problems

# A stage's own are refused. These of its `defaults` are for the other stages.
SAID_BY_THE_SCRIPT = {
    "resources": "its #SBATCH lines give its size",
    "profile": "its #SBATCH lines give its size",
    "launch": "it starts its own processes, with srun",
    "checkpoint": "its --signal says how it is warned",
}
_NOT_WITH_A_SCRIPT = {
    "run": "`sbatch` stands in place of `run`, and lines that come first belong in `setup`",
    "map": "`sbatch` stands in place of `map`",
    "wrap": "it would have no Slurm inside a container",
    "service": "it starts its own processes",
    "shards": "its --array divides its work",
}
_BEFORE_A_COMMAND = ("do", "then", "else", "if", "while", "until", "!", "{", "exec", "time", "env", "nohup")
# If only these follow an `sbatch`, the job that it submits was the task's work.
_DOES_NO_WORK = re.compile(r"sbatch|squeue|done|fi|esac|}|cd|echo|printf|sleep|wait|exit|awk|cut|sed|tee|touch")
_SHELLS = ("bash", "sh", "source", ".")
_QUOTED_SUBSTITUTION = re.compile(r'"(\$\(sbatch [^()]*\))"')
_HERE_DOCUMENT = re.compile(r"""(?ms)(<<-?\s*['"]?(\w+)['"]?[^\n]*\n).*?^\s*\2$""")
_COMMENT = re.compile(r"""(?m)^[ \t]*#.*|(?<=\s)#[^"'\n]*$""")
_MAY_RUN_A_SCRIPT = re.compile(r"\bsbatch\b|\b(ba)?sh\s|\./|\bsource\s")
# A script with these follows its jobs by itself.
_WAITS = re.compile(r"(?s)\b(scancel|scontrol)\b|\b(while|until|watch)\b.*\b(squeue|sacct)\b")


def take_script(stage: Stage, words: list[str], own_keys: Json, site: Site, problems: Problems) -> None:
    """`words` are the value of its `sbatch`, and `own_keys` those that it does not have from the `defaults`."""
    unwanted = {key: why for key, why in SAID_BY_THE_SCRIPT.items() if own_keys.get(key) is not None}
    unwanted |= {key: why for key, why in _NOT_WITH_A_SCRIPT.items() if own_keys.get(key) or getattr(stage, key, None)}
    for key, why in unwanted.items():
        problems.include(
            f"{stage.at(key)}: a batch script has no use for this, since {why}. Remove it, or set it to null."
        )
    stage.sizing, stage.resources = None, Resources()
    path = os.path.join(stage.folder, os.path.expanduser(words[0]))
    try:
        if not os.path.isfile(path):
            hint = did_you_mean(words[0], os.listdir(stage.folder)) if "/" not in words[0] else "Check its name."
            if os.path.isfile(os.path.join(stage.folder, words[0].split()[0])):
                hint = "Give a script and its arguments as a list, as in [job.sbatch, --seed, $seed]."
            raise OutlastError(f'{stage.at("sbatch")}: there is no file "{words[0]}" in {stage.folder}. {hint}')
        script = sbatch.read_script(path, words[1:], has_needs=bool(stage.needs))
        _fit(script, stage, site)
        problems.warnings += script.warnings
    except OutlastError as error:
        problems.include(*error.problems)


def _fit(script: sbatch.Script, stage: Stage, site: Site) -> None:
    if script.last("array") and any(INDEX in product for product in stage.matrix):
        raise OutlastError(f'{stage.at("matrix")}: "{INDEX}" is taken by the script\'s --array. Rename the parameter.')
    sbatch.fit(script, stage, site, stage.folder).in_a_recipe = True
    stage.workdir = stage.workdir or script.value("chdir") or None
    stage.task_dir |= any("OUTLAST_TASK_DIR" in text for text in (script.text, *script.args))
    if site.backend == "slurm" and (options := sbatch.options_for_the_site(script)):
        keys = site.stages.setdefault(stage.name, {})
        keys["options"] = [*options, *keys.get("options", ())]


def mistaken_command(text: str, stage: Stage) -> str | None:
    """Why this `run` would succeed without doing its work, if it would."""
    commands = list(_commands(text)) if _MAY_RUN_A_SCRIPT.search(text) else []
    for place, (name, *arguments) in enumerate(commands):
        if name in ("xargs", "srun") and (inner := [each for each in arguments if each in ("sbatch", *_SHELLS)]):
            name, arguments = inner[0], arguments[arguments.index(inner[0]) + 1 :]
        if os.path.basename(name) == "sbatch":
            may_wait = {"--wait", "-W", "--test-only", "--version", "--help"} & set(arguments) or _WAITS.search(text)
            if not may_wait and all(_DOES_NO_WORK.fullmatch(later[0]) for later in commands[place + 1 :]):
                return "this would succeed as soon as sbatch has queued its job. Use the stage key `sbatch: FILE`."
            continue
        file = (
            next((each for each in arguments if each[:1] != "-" and each != "pipefail"), "")
            if name in _SHELLS
            else name
        )
        if (name in _SHELLS or "/" in name) and (lost := _ignored_lines(file, text, stage)):
            return f"this would ignore {lost} of {file}. Use the stage key `sbatch: {file}` in place of `run`."
    return None


def _commands(text: str) -> Iterator[list[str]]:
    """The simple commands of a shell script, without their quotes. What is in quotes is no command."""
    text = _COMMENT.sub("", _HERE_DOCUMENT.sub(r"\1", text)).replace("\\\n", " ")
    lexer = shlex.shlex(_QUOTED_SUBSTITUTION.sub(r"\1", text), posix=True, punctuation_chars="();|&`\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    command: list[str] = []
    try:
        for word in [*lexer, "\n"]:
            if word and not word.strip(lexer.punctuation_chars):
                yield from [command] if command else []
                command = []
            elif command or not (word in _BEFORE_A_COMMAND or re.match(r"\w+=", word)):
                command.append(word)
    except ValueError:  # a quote that is never closed, such as one in a comment
        return


def _ignored_lines(file: str, text: str, stage: Stage) -> str:
    """Empty unless the file is a batch script, and the stage has not taken over what its #SBATCH lines ask for."""
    path = os.path.join(stage.folder, stage.workdir or "", file)
    if variables_in(path) or not sbatch.is_batch_script(path):
        return ""
    try:
        script = sbatch.read_script(path, [], has_needs=True)
    except OutlastError:
        return ""
    index = "SLURM_ARRAY_TASK_ID"
    if script.last("array") and index not in stage.env and index not in stage.setup + text:
        return "the --array"
    has_a_size = stage.sizing or stage.resources != Resources()
    asks_for_gpus = any("gpu" in str(each) for each in script.directives if each.name.startswith(("gres", "gpus")))
    if asks_for_gpus and not (stage.resources.gpus or stage.sizing):
        return "the GPUs"
    return "" if has_a_size else "the #SBATCH lines"
