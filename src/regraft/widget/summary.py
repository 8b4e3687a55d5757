"""The table that stands in for the widget where widgets do not render, as on GitHub."""

from html import escape

from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Node

Row = tuple[str, ...]
_HEADINGS = ("Layer", "Type", "Output shape", "Parameters", "Fed by")
_NUMBERS = _HEADINGS.index("Parameters")
_MOST_ROWS, _FIRST_ROWS, _LAST_ROWS = 40, 24, 12
_MOST_FEEDS = 4


def summary_of(checked: CheckedGraph, params: int) -> dict[str, str]:
    """Entries for a mime bundle. `params` counts a weight once, though several layers hold it."""
    nodes = list(checked.graph.nodes.values())
    if not nodes:
        return {"text/plain": "An empty model.", "text/html": "<p>An empty model.</p>"}
    above: list[Node | None] = [None, *nodes[:-1]]
    if len(nodes) > _MOST_ROWS:
        above[-_LAST_ROWS] = None
        hidden = nodes[_FIRST_ROWS:-_LAST_ROWS]
        gap = ("…", f"{len(hidden):,} more layers", "", f"{sum(map(checked.params_of, hidden)):,}", "")
        rows = [_row(checked, nodes[at], above[at]) for at in (*range(_FIRST_ROWS), *range(-_LAST_ROWS, 0))]
        rows.insert(_FIRST_ROWS, gap)
    else:
        rows = [_row(checked, node, before) for node, before in zip(nodes, above, strict=True)]
    total = ("Total", "", "", f"{params:,}", "")
    columns = len(_HEADINGS) if any(row[-1] for row in rows) else -1
    table = [row[:columns] for row in (_HEADINGS, *rows, total)]
    return {"text/plain": _as_text(table), "text/html": _as_html(table)}


def _row(checked: CheckedGraph, node: Node, above: Node | None) -> Row:
    calls = checked.tensors.get(node.identity, {}).values()
    shapes = dict.fromkeys(", ".join(str(spec.shape) for spec in outputs) for outputs in calls)
    feeds = list(dict.fromkeys(ref.layer for call in node.calls for ref in call.refs))
    if above and feeds == [above.name]:
        feeds = []
    elif len(feeds) > _MOST_FEEDS:
        feeds[_MOST_FEEDS - 1 :] = [f"{len(feeds) - _MOST_FEEDS + 1} more"]
    row = (node.name, node.class_name, "; ".join(shapes), f"{checked.params_of(node):,}", ", ".join(feeds))
    return tuple(" ".join(cell.split()) for cell in row)


def _as_text(table: list[Row]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]

    def line(row: Row) -> str:
        cells = (cell.rjust(widths[at]) if at == _NUMBERS else cell.ljust(widths[at]) for at, cell in enumerate(row))
        return "  ".join(cells).rstrip()

    rule = tuple("-" * width for width in widths)
    return "\n".join(map(line, [table[0], rule, *table[1:-1], rule, table[-1]]))


def _as_html(table: list[Row]) -> str:
    def line(row: Row, tag: str) -> str:
        sides = ("right" if at == _NUMBERS else "left" for at in range(len(row)))
        # Notebooks typeset what lies between two dollar signs, unless each is in an element of its own.
        cells = (escape(cell).replace("$", "<span>$</span>") for cell in row)
        return "<tr>" + "".join(f'<{tag} align="{s}">{c}</{tag}>' for s, c in zip(sides, cells, strict=True)) + "</tr>"

    body = "".join(line(row, "td") for row in table[1:-1])
    return f"<table><thead>{line(table[0], 'th')}</thead><tbody>{body}{line(table[-1], 'th')}</tbody></table>"
