"""What the tests of manual share between layers."""

import re
import subprocess

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = r"(?ms)^```(\w+)\n(.*?)^```"


def sections_of(page):
    return dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text()))


TOOLS = sections_of("guides/tools.md")


def run_example(project, section):
    """Writes each file under the name in its first comment, runs the `sh` block, and compares with the `text` block."""
    blocks = re.findall(BLOCK, section)
    for language, code in blocks:
        if language in ("yaml", "python", "bash"):
            project.write(re.search(r"(?m)^# (\S+)$", code)[1], code)
    script, printed = dict(blocks)["sh"], dict(blocks)["text"]
    done = subprocess.run(["bash", "-ec", script], cwd=project.path, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(printed), done.stdout


def follow_page(project, name, replacing=()):
    """Does as a reader does, block by block. A file's name is in its first comment, and `...` stands for any output.

    `replacing` has pairs of a text of the page and what stands in for it here.
    """
    text, printed, compared = (ROOT / "docs" / name).read_text(), "", 0
    for old, new in replacing:
        assert old in text
        text = text.replace(old, new)
    for language, code in re.findall(BLOCK, text):
        if language == "sh":
            printed = "".join(_typed(project, line) for line in code.splitlines())
        elif language == "text":
            assert re.search(".*".join(map(re.escape, code.rstrip().split("..."))), printed, re.S), f"{code}\n{printed}"
            compared += 1
        elif named := re.match(r"(?:#!.*\n)?# (\S+)\n", code):
            project.write(named[1], code)
    assert compared


def _typed(project, line):
    options = {"cwd": project.path, "env": project.env, "stdin": subprocess.DEVNULL, "text": True}
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", line], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )
    stated = re.search(r"# exits (\d)", line)
    assert done.returncode == (int(stated[1]) if stated else 0), f"{line}\n{done.stdout}"
    return done.stdout
