"""The README and the pages under docs/, taken apart."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", ">", ">>", "<"}


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"


class CommandLine(NamedTuple):
    """`words` follow `evenhand`, `into` follows `>`, and `output` is what a console block shows below it."""

    block: Block
    words: list[str]
    into: str
    output: str

    def __str__(self):
        return f"{self.block}: evenhand {shlex.join(self.words)}"


def tokens(page):
    return MarkdownIt().enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


_TOKENS = {page: tokens(page) for page in PAGES}


def blocks(*languages, page=None):
    return [
        Block(name, token.map[0] + 1, token.info, token.content)
        for name in ([page] if page else PAGES)
        for token in _TOKENS[name]
        if token.type == "fence" and token.info in languages
    ]


def block(page, language, containing=""):
    (found,) = (each for each in blocks(language, page=page) if containing in each.text)
    return found


def inline(page, *kinds):
    return [child for token in _TOKENS[page] for child in token.children or () if child.type in kinds]


def command_lines(page=None):
    """Also those behind `runuser`, a variable or `ExecStart=`."""
    for each in blocks("sh", "console", "ini", page=page):
        text = each.text.replace("\\\n", " ")
        if each.language == "console":
            lines = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE)
        else:
            lines = [(line, "") for line in text.splitlines()]
        for line, output in lines:
            if words := _arguments(line):
                into = re.search(r" > (\S+)", line)
                yield CommandLine(each, words, into[1] if into else "", output)


def _arguments(line):
    if not re.search(r"\bevenhand ", line):
        return []
    words = shlex.split(line, comments=True)
    for index, word in enumerate(words):
        # After -u and -o it is the Unix user of that name.
        is_program = word == "evenhand" or word.endswith("bin/evenhand")
        if is_program and (index == 0 or words[index - 1] not in ("-u", "-o", "-s")):
            rest = words[index + 1 :]
            return rest[: next((at for at, each in enumerate(rest) if each in _SHELL_OPERATORS), len(rest))]
    return []
