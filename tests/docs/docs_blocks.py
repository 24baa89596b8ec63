"""A page's examples, and the HTML comments before them. docs/development.md lists those."""

import re
import subprocess
from dataclasses import dataclass, field

from markdown_it import MarkdownIt

RUN = ("sh", "python")
SHOWN = ("", "text", "cpp", "js", "json", "mermaid", "toml")
_COMMENT = re.compile(r"<!--\s*(.*?)\s*-->", re.DOTALL)


@dataclass
class Block:
    language: str = ""
    text: str = ""
    place: str = ""
    real: bool = False  # whether it gets the published models
    given: list = field(default_factory=list)
    file: str = ""
    says: list = field(default_factory=list)
    not_run: str = ""  # the reason
    left_out: list = field(default_factory=list)  # texts, each of a command that is not run
    statuses: dict = field(default_factory=dict)  # by a text of the command

    def read(self, comment):
        if comment == "real models":
            self.real = True
        elif found := re.fullmatch(r"given: (.+)", comment):
            self.given += found[1].split()
        elif found := re.fullmatch(r"file: (\S+)", comment):
            self.file = found[1]
        elif found := re.fullmatch(r"says: (.+)", comment):
            self.says.append(found[1])
        elif found := re.fullmatch(r"status (\d+): `(.+)`", comment):
            self.statuses[found[2]] = int(found[1])
        elif found := re.fullmatch(r"not run: `(.+?)` \S.*", comment, re.DOTALL):
            self.left_out.append(found[1])
        elif found := re.fullmatch(r"not run: ([^`].*)", comment, re.DOTALL):
            self.not_run = found[1]
        else:
            raise AssertionError(f"unknown comment, or one with no reason: <!-- {comment} -->")

    def commands(self):
        """Those to run. Each is as many lines as bash needs for a whole command."""
        found, pending = [], ""
        for line in self.text.splitlines(keepends=True):
            pending += line
            if not line.endswith("\\\n") and _is_whole(pending):
                found.append(pending.strip())
                pending = ""
        assert not pending, f"{self.place}: bash cannot parse {pending}"
        for text in (*self.left_out, *self.statuses):
            assert any(text in one for one in found), f"{self.place}: no command has `{text}`"
        return [one for one in found if one and not any(text in one for text in self.left_out)]


def blocks(page):
    block = Block()
    for token in _tokens(page):
        if token.type == "html_block":
            for comment in _COMMENT.findall(token.content):
                block.read(comment)
        elif token.type == "fence":
            block.language, block.text = token.info, token.content
            block.place = f"{page.name}:{token.map[0] + 1}"
            assert token.info in RUN + SHOWN, f"{block.place}: is `{token.info}` run or only shown?"
            yield block
            block = Block()
    assert block == Block(), f"{page.name} has a comment after its last block"


def prose(page):
    """What a reader sees outside the blocks."""
    return " ".join(token.content for token in _tokens(page) if token.type == "inline")


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def _is_whole(script):
    parsed = subprocess.run(["bash", "-n"], input=script, text=True, capture_output=True)
    return not parsed.returncode and not parsed.stderr  # an open here-document only warns
