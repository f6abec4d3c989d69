"""What the tests of manual share between layers."""

import re
import subprocess

from harness import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = r"(?ms)^```(\w+)\n(.*?)^```"


def sections_of(page):
    return dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "docs" / page).read_text()))


SWITCHING, TOOLS = sections_of("switching.md"), sections_of("tools.md")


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
