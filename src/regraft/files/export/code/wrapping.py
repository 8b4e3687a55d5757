"""Breaking a long statement of generated code into lines."""

import ast

from regraft.versions.script.syntax import indented

_WIDTH = 116  # 120, inside a function.


def wrapped(line: str) -> list[str]:
    """If it is too long, the call with the most arguments gets a line for each."""
    if len(line) <= _WIDTH:
        return [line]
    calls = (node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call))
    arguments: list[ast.expr | ast.keyword] = max(([*each.args, *each.keywords] for each in calls), key=len, default=[])
    if not arguments:
        return [line]
    source = line.encode()  # The offsets are in bytes.
    middle = (f"{source[each.col_offset : each.end_col_offset].decode()}," for each in arguments)
    return [
        source[: arguments[0].col_offset].decode(),
        *indented(middle),
        source[arguments[-1].end_col_offset :].decode(),
    ]
