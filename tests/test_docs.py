"""The manual's links lead somewhere, and its command lines are ones that the commands take."""

import re
import shlex
import sys
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt
from typer.core import TyperCommand

ROOT = Path(__file__).resolve().parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *DOCS, *sorted(ROOT.glob("examples/*/README.md"))]
SCRIPTS = {
    script.name: script
    for script in entry_points(group="console_scripts")
    if script.module.startswith("modelkiln.")
}


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub names them, where a repeated heading gets a number."""
    found = []
    for opening, heading in zip(tokens(page), tokens(page)[1:], strict=False):
        if opening.type == "heading_open":
            text = "".join(part.content for part in heading.children)
            found.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    repeats = [found[:place].count(name) for place, name in enumerate(found)]
    return {f"{name}-{n}" if n else name for name, n in zip(found, repeats, strict=True)}


def relative_links(page):
    """Each as it is written, with the file and the anchor that it names."""
    for part in (part for token in tokens(page) for part in token.children or ()):
        link = part.attrGet("href") or part.attrGet("src")
        if link and not (url := urlsplit(link)).scheme:
            target = (page.parent / unquote(url.path)).resolve() if url.path else page
            yield link, target, url.fragment


def command_lines(page):
    blocks = [token.content for token in tokens(page) if token.info == "sh"]
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        for command in re.split(r" (?:&&|\|) ", line):
            words = shlex.split(command, comments=True)
            if words and (script := Path(words[0]).name) in SCRIPTS:
                yield [script, *words[1:]]


def is_taken(words):
    """Whether the script's own parser gets as far as the command's function, which is not run."""
    with (
        mock.patch.object(sys, "argv", words),
        mock.patch.object(TyperCommand, "invoke") as invoke,
        pytest.raises(SystemExit),
    ):
        SCRIPTS[words[0]].load()()
    return invoke.called


def test_every_relative_link_resolves():
    links = [(page, *link) for page in PAGES for link in relative_links(page)]
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page, link, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert links
    assert not broken


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert not {*DOCS} - {index, *(target for _, target, _ in relative_links(index))}


def test_every_command_line_is_taken():
    lines = [(page, words) for page in PAGES for words in command_lines(page)]
    refused = [
        f"{page.relative_to(ROOT)}: {shlex.join(words)}"
        for page, words in lines
        if not is_taken(words)
    ]
    assert {"modelkiln", "llm_build"} <= {words[0] for _, words in lines}
    assert not refused


@pytest.mark.parametrize("line", ["bake", "graph bake", "doctor --bake", "inspect", "doctor kiln"])
def test_a_wrong_command_line_is_not_taken(line):
    assert not is_taken(["modelkiln", *line.split()])
