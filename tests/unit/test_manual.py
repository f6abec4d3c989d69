"""The manual's recipes are valid, and its links lead somewhere."""

import re
import runpy

from harness import ROOT
from subjects.manual import BLOCK, PAGES, TOOLS

# docs/guides/tools.md


def test_each_tool_has_a_test_below():
    assert list(TOOLS) == [
        "conda",
        "`module load`",
        "Hydra",
        "Optuna",
        "Weights & Biases",
        "torchrun",
        "Lightning",
        "MPI",
    ]


# Every page


def prose_of(page):
    return re.sub(BLOCK, "", page.read_text())


def anchors_of(page):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_and_anchors_resolve_and_the_readme_lists_every_page():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)})" not in prose_of(PAGES[0])]


def test_the_reference_is_what_the_grammar_and_the_commands_say():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == text, "Run `make docs`."
