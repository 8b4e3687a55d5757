"""Reads the manual's Markdown."""

import re
from typing import NamedTuple

from project import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


class Block(NamedTuple):
    heading: str
    language: str
    text: str


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_of(page):
    heading, blocks = "", []
    for found in re.finditer(r"^#+ ([^\n]*)|^( *)```([^\n]*)\n(.*?)^ *```$", read(page), re.MULTILINE | re.DOTALL):
        if found[1] is None:
            blocks.append(Block(heading, found[3], re.sub(f"(?m)^{found[2]}", "", found[4])))
        else:
            heading = found[1]
    return blocks


def table_under(heading, page):
    """Its rows, as lists of cells."""
    section = read(page).partition(f"# {heading}\n")[2].partition("\n#")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("|")]
    assert rows[2:], f'{page} has no table under "{heading}"'
    return rows[2:]


def names_in(cell):
    """What is in backticks, with `Conv{1,2}D` as two names."""

    def expanded(name):
        if not (found := re.search(r"\{(.*?)\}", name)):
            return [name]
        return [each for choice in found[1].split(",") for each in expanded(name.replace(found[0], choice, 1))]

    return [each for name in re.findall("`(.*?)`", cell) for each in expanded(name)]
