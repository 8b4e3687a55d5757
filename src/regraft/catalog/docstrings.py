"""Plain text from docstrings in Google's style, which Keras uses."""

import inspect
import re
from functools import lru_cache

from docstring_parser import ParseError
from docstring_parser.google import GoogleParser, Section, SectionType

_PARSER = GoogleParser([Section(title, "param", SectionType.MULTIPLE) for title in ("Args", "Arguments", "Parameters")])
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
    """What a docstring says of each argument, on one line. Nothing, if it cannot be parsed."""
    try:
        arguments = _PARSER.parse(_evenly_indented(doc)).params
    except ParseError:
        return {}
    return {
        name.strip("* "): " ".join(", ".join(filter(None, (each.type_name, each.description))).split())
        for each in arguments
        for name in each.arg_name.split(",")
    }


def _evenly_indented(doc: str) -> str:
    """Keras pastes examples in with no indentation, and indents some arguments and their further lines wrongly."""
    doc = inspect.cleandoc(re.sub(r"(?ms)^```.*?^```", "", doc))
    doc = re.sub(r"(?m)^ {2,5}(?=\S)", " " * 4, doc)
    return re.sub(r"(?m)^ {4}(?!\s|\**\w+(, \w+)*( \(.*\))? ?:)", " " * 8, doc)


def _plain(markdown: str) -> str:
    return re.sub(r"\[([^\]]*)\]\( ?http[^)]*\)", r"\1", re.sub(r" ?\{\{.*", "", markdown)).replace("`", "")


def _clipped(text: str, length: int) -> str:
    return text if len(text) <= length else text[:length].rsplit(" ", 1)[0].rstrip(",;:") + "…"
