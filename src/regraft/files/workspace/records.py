"""The history and the script in a workspace."""

import ast

from regraft.files.workspace.fields import count, damaged, field, finite, number_for_json, typed
from regraft.graph.structure import Json
from regraft.training.curve import Means
from regraft.training.history import History, Mark
from regraft.training.journal import Prologue


def write_history(history: History) -> Json:
    curve = history.curve()
    return {
        "epochs": history.epochs,
        "batches": history.batches_done,
        "reached": history.reached,
        "metrics": {name: list(map(number_for_json, column)) for name, column in history.columns().items()},
        "batch_loss": {"width": curve.width, "points": [[float(x), number_for_json(y), n] for x, y, n in curve]},
        "marks": [mark._asdict() for mark in history.marks],
    }


def read_history(written: Json) -> History:
    columns = {name: list(map(float, column)) for name, column in field(written, "metrics", dict).items()}
    epochs, curve = count(written, "epochs"), field(written, "batch_loss", dict)
    if {len(column) for column in columns.values()} not in ({epochs}, set()) or (epochs and not columns):
        raise damaged('the "metrics" do not have a value for each epoch')
    points = [(finite(x), float(y), max(1, int(n))) for x, y, n in curve["points"]]
    marks = [
        Mark(count(mark, "epochs_before"), field(mark, "title", str), finite(mark["at"])) for mark in written["marks"]
    ]
    reached, batches = finite(written["reached"]), count(written, "batches")
    return History(columns, epochs, reached, batches, Means(points, finite(curve["width"])), marks)


def write_script(script: Prologue) -> Json:
    return {
        "lines": list(script.lines),
        "imports": dict(script.imports),
        "wanted": dict(script.wanted),
        "numbered": [[place, *layer] for place, layer in script.numbered.items()],
    }


def read_script(written: Json) -> Prologue:
    lines = [typed(line, str, "lines") for line in field(written, "lines", list)]
    imports, wanted = (
        {name: typed(text, str, key) for name, text in field(written, key, dict).items()}
        for key in ("imports", "wanted")
    )
    try:
        for part in ("\n".join(lines), *imports.values()):
            ast.parse(part)
    except (SyntaxError, ValueError, MemoryError, RecursionError) as error:
        raise damaged("its script is not Python") from error
    numbered = {int(place): (str(name), str(kind)) for place, name, kind in written["numbered"]}
    return Prologue(numbered, lines, imports, wanted)
