"""Measuring how two checkpoints or editors differ."""

import math
from typing import NamedTuple

from regraft.errors import EditError
from regraft.graph.differences import changes, counterparts
from regraft.graph.structure import Node
from regraft.keras_bridge.frozen import Frozen, distance
from regraft.training.editor_state import EditorState
from regraft.training.sampling import held_out_rows
from regraft.training.snapshot import Snapshot
from regraft.training.trial import trial
from regraft.versions.comparison import Comparison

_MOST_ROWS = 10_000


class Side(NamedTuple):
    """`state` has the data that it is scored on."""

    name: str
    snapshot: Snapshot
    state: EditorState

    @staticmethod
    def present(name: str, state: EditorState) -> "Side":
        with state.locked():
            return Side(name, state.snapshot(), state)

    @staticmethod
    def checkpoint(name: str, state: EditorState) -> "Side":
        return Side(name, state.checkpoints.find(name).snapshot, state)


def compare(first: Side, second: Side) -> Comparison:
    a, b = first.snapshot, second.snapshot
    pairs = counterparts(a.checked.graph, b.checked.graph)
    these, those = dict(a.checked.graph.walk()), dict(b.checked.graph.walk())
    weights = {twin: (_weights(a, these[path]), _weights(b, those[twin])) for path, twin in pairs.items()}
    (scores, note), (other_scores, other_note) = _scores(first), _scores(second)
    return Comparison(
        names=(first.name, second.name),
        added=tuple(path for path in those if path not in weights),
        removed=tuple(path for path in these if path not in pairs),
        renamed={path: twin for path, twin in pairs.items() if these[path].name != those[twin].name},
        changed=changes(a.checked.graph, b.checked.graph, pairs),
        moved={path: _moved(*both) for path, both in weights.items() if any(both)},
        params=(a.params, b.params),
        epochs=(a.course.history.epochs, b.course.history.epochs),
        metrics={name: (scores.get(name), other_scores.get(name)) for name in scores | other_scores},
        notes=(f"Metrics {note}",)
        if note == other_note
        else (f'Metrics of "{first.name}" {note}', f'Metrics of "{second.name}" {other_note}'),
    )


def _weights(snapshot: Snapshot, node: Node) -> list[Frozen]:
    specs = snapshot.checked.variables_of(node).items()
    return [snapshot.weights[node.identity, name].value for name, spec in specs if spec.is_weight]


def _moved(these: list[Frozen], those: list[Frozen]) -> float | None:
    if [each.shape for each in these] != [each.shape for each in those]:
        return None
    return 0.0 if these == those else distance(list(zip(these, those, strict=True)))


def _scores(side: Side) -> tuple[dict[str, float], str]:
    state, course = side.state, side.snapshot.course
    try:
        with state.locked():
            if side.snapshot.checked.graph.is_bare:
                raise EditError("there are no layers.")
            logs = trial(state, side.snapshot.thaw(state.context, slots=False), course.recipe, _MOST_ROWS)
            where = "training" if held_out_rows(state) is None else "validation"
    except EditError as error:
        last = {name: column[-1] for name, column in course.history.columns().items() if not math.isnan(column[-1])}
        return last, f"{'are those of the last epoch' if last else 'cannot be had'}: {error}"
    return {name: value for name, value in logs.items() if isinstance(value, float)}, f"are on the {where} data."
