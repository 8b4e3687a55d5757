"""Plain text from docstrings in Google's style, which Keras uses."""

import inspect
import re
from functools import lru_cache

_ARGUMENTS = re.compile(r"^( *)(?:Args|Arguments|Parameters):[ ]*\n((?:\1 +.*\n|\s*\n)+)", re.MULTILINE)
_ITEM = re.compile(r"\*{0,2}(\w+(?:, \w+)*)(?: \((.*?)\))? ?:(.*)")
_SENTENCE_END = re.compile(r"(?<!e\.g\.)(?<!i\.e\.)(?<!al\.)(?<!etc\.)(?<!vs\.)(?<!a\.k\.a\.)(?<=\.) (?=[A-Z`\"(-])")
_ONLY_A_TYPE = re.compile(
    r"(\W*\b(an?|or|of|to|optional|positive|python|scalar|single|int|integers?|floats?|bool|boolean|str|string|tuple"
    r"|list|none|true|false|defaults?|number|between|and|\d+|two|floating|point|value|keras|tensor|tuples|ints|length"
    r"|dictionary|1e)\b)*\W*|.*a callable that takes no arguments.*|Only (used|valid|applicable|relevant) .*",
    re.IGNORECASE,
)
_LONGEST_SUMMARY = 110
_LONGEST_HELP = 200


def summary_of(cls: type) -> str:
    paragraph = re.split(r"\n\s*\n|\n\s*Args:", (cls.__doc__ or "").strip(), maxsplit=1)[0]
    return _clipped(_plain(_SENTENCE_END.split(" ".join(paragraph.split()))[0]), _LONGEST_SUMMARY)


def descriptions_of(cls: type) -> dict[str, str]:
    """All that is said of each argument, as Markdown on one line. A class overrides its bases."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        for doc in (getattr(vars(base).get("__init__"), "__doc__", None), base.__doc__):
            found |= described_in(doc or "")
    return found


def help_line(description: str) -> str:
    """The first sentence that says more than the argument's type."""
    sentences = _SENTENCE_END.split(description)
    telling = (sentence for sentence in sentences if not _ONLY_A_TYPE.fullmatch(sentence))
    line = _plain(next(telling, description)).removeprefix("- ")
    kind, comma, rest = line.partition(", ")
    if comma and _ONLY_A_TYPE.fullmatch(kind) and not re.match(r"(or|and|\d|default)", rest):
        line = rest.removeprefix("specifying ")
    if re.match(r"[a-z]+ ", line):
        line = line[0].upper() + line[1:]
    return _clipped(line, _LONGEST_HELP)


@lru_cache(maxsize=512)
def described_in(doc: str) -> dict[str, str]:
    section = _ARGUMENTS.search(inspect.cleandoc(doc) + "\n")
    lines = [line for line in section[2].splitlines() if line.strip()] if section else []
    found: dict[str, str] = {}
    names: list[str] = []
    for line in lines:
        if _indent(line) <= _indent(lines[0]) + 1 and (item := _ITEM.match(line.strip())):
            names = item[1].split(", ")
            found |= dict.fromkeys(names, f"{item[2]}, {item[3]}" if item[2] else item[3])
        else:
            found |= {name: f"{found[name]} {line}" for name in names}
    return {name: " ".join(text.split()) for name, text in found.items()}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _plain(markdown: str) -> str:
    return re.sub(r"\[([^\]]*)\]\( ?http[^)]*\)", r"\1", re.sub(r" ?\{\{.*", "", markdown)).replace("`", "")


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length].rsplit(" ", 1)[0].rstrip(",;:") + "…"
