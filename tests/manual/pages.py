"""Finds the project's Markdown pages, and every block of code in them."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    line: int  # of its first line of code, from 1
    language: str  # empty for an indented block
    code: str

    @property
    def file_name(self):
        """Python that begins with a comment such as ``# train.py`` is for a command to start."""
        named = re.match(r"# (\w+\.py)\n", self.code)
        return named[1] if named and self.language == "python" else None


def tokens_of(page: Path):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks_of(page: Path) -> list[Block]:
    """A real parser also finds the blocks that are indented, in a list, or fenced by tildes."""
    return [
        Block(token.map[0] + 1 + (token.type == "fence"), token.info.strip(), token.content)
        for token in tokens_of(page)
        if token.type in ("fence", "code_block")
    ]


def programs_of(page: Path) -> list[Block]:
    """Returns the Python that runs in the page's own process."""
    return [each for each in blocks_of(page) if each.language == "python" and not each.file_name]


def commands_of(page: Path) -> list[list[str]]:
    """Returns the words of each shell command, less the variables that are set in front of it."""
    text = "".join(block.code for block in blocks_of(page) if block.language == "sh")
    commands = []
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        while words and re.match(r"[A-Z_]+=", words[0]):
            del words[0]
        commands += [words] * bool(words)
    return commands
