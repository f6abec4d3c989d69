"""Writes the reference of keys from the recipe's grammar, and that of commands from the commands. Run `make docs`."""

import inspect
import re
from pathlib import Path

import click

from outlast.cli.group import COMMANDS_BY_PURPOSE, outlast
from outlast.recipe.syntax.grammar import json_schema

REFERENCE = Path(__file__).parent / "reference"
NOTICE = "<!-- Written by docs/generate.py. -->"
COMMANDS_INTRODUCTION = """\
`outlast COMMAND --help` has examples, and `outlast --help` says how to turn on completion.
Commands that only read need no write access.

With `--only`, a task must match every key, and one of that key's values.
`run` and `plan` bring along what the chosen tasks need. Selecting nothing is an error."""
SHARED_FROM = 3  # a flag that so many commands have is described once


def marked(text):
    """Variables and flags as code, or GitHub would take two $ for a formula."""
    parts = text.split("`")
    parts[::2] = (re.sub(r"(?<![\w=-])(\$\w+|--[a-z][\w=-]*)", r"`\1`", part) for part in parts[::2])
    return "`".join(parts)


def keys_of(schema):
    """Its own, or those of its long form or its entries."""
    inner = [*schema.get("anyOf", ()), *filter(None, [schema.get("items")])]
    return schema.get("properties") or next(filter(None, map(keys_of, inner)), {})


def key_lines(keys, depth=0, described_elsewhere=()):
    for name, schema in keys.items():
        assert "description" in schema, f"the key {name} has no description"
        words = "" if name == "signal" else ", ".join(f"`{each}`" for each in schema.get("enum", ()))
        yield f"{'  ' * depth}- `{name}`{f' ({words})' if words else ''}: {marked(schema['description'])}"
        if name not in (*described_elsewhere, "matrix"):
            yield from key_lines(keys_of(schema), depth + 1)


def keys_page():
    top = json_schema()["properties"]
    stage, site = (keys_of(top[name]["additionalProperties"]) for name in ("stages", "sites"))
    return [
        *("# Keys", "", NOTICE, ""),
        "For completion in an editor, save the output of `outlast schema`, and start the recipe with",
        "`# yaml-language-server: $schema=FILE`. [Recipes and tasks](recipes.md) has the rules that span several keys.",
        *("", "## A recipe", "", *key_lines(top, described_elsewhere=["defaults"])),
        *("", "## A stage", "", *key_lines(stage)),
        *("", "## A site", "", *key_lines(site, described_elsewhere=["notify"])),
    ]


def flags_of(command):
    context = click.Context(command)
    records = (each.get_help_record(context) for each in command.params if isinstance(each, click.Option))
    return [(names, text.partition("  [x")[0].partition("  [1<=")[0].replace("  [", " [")) for names, text in records]


def commands_page():
    context = click.Context(outlast)
    commands = {name: outlast.get_command(context, name) for names in COMMANDS_BY_PURPOSE.values() for name in names}
    every = [flag for command in commands.values() for flag in flags_of(command)]
    shared = [flag for flag in dict.fromkeys(every) if every.count(flag) >= SHARED_FROM]
    lines = ["# Commands", "", NOTICE, "", COMMANDS_INTRODUCTION]
    described = set(shared)
    for purpose, names in COMMANDS_BY_PURPOSE.items():
        lines += ["", f"## {purpose}", ""]
        for name in names:
            command, flags = commands[name], flags_of(commands[name])
            arguments = (each.human_readable_name for each in command.params if isinstance(each, click.Argument))
            about = " ".join(inspect.cleandoc(command.help).partition("\b")[0].split())
            known = " ".join(next(w for w in flag[0].split() if w[:2] == "--") for flag in flags if flag in described)
            lines.append(
                f"- **`{' '.join([name, *arguments])}`**: {marked(about)}"
                + (f" Also takes `{known}`." if known else "")
            )
            lines += (f"  - `{flag[0]}`: {marked(flag[1])}" for flag in flags if flag not in described)
            described.update(flags)
    return [
        *lines,
        "",
        "## Flags that many commands take",
        "",
        *(f"- `{names}`: {marked(text)}" for names, text in shared),
    ]


def pages():
    made = {"keys.md": keys_page(), "commands.md": commands_page()}
    return {REFERENCE / name: "\n".join(lines) + "\n" for name, lines in made.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
