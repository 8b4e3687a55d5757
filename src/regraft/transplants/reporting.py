"""What a transfer did, or why it can do nothing."""

import json
import math
from dataclasses import dataclass, field

from regraft.errors import EditError, some
from regraft.report import Report
from regraft.transplants.aligning import by_structure, in_common
from regraft.transplants.anatomy import MODEL, Part
from regraft.transplants.matching import Matching

_SHOWN = 12


@dataclass(frozen=True, repr=False)
class TransferReport(Report):
    """The `Report` of a transfer, with three more attributes.

    `kept` are the target's weights that were copied, and `new` those that were not. `dropped` is `unused` without the
    paths that the target has too, so that each path is in one group.

    Attributes:
        copied: `{target path: source path}` for each of `kept`.
        skipped: `{target path: reason}` for each of `new`.
        unused: All the weights of the source that went nowhere.
    """

    copied: dict[str, str] = field(default_factory=dict, hash=False)
    skipped: dict[str, str] = field(default_factory=dict, hash=False)
    unused: tuple[str, ...] = ()

    def _headline(self) -> str:
        return f"{self._title}: copied {len(self.kept)} of {len(self.kept) + len(self.new)} weights"

    def _rows(self) -> list[tuple[str, str]]:
        pairs = [path if path == source else f"{path} ← {source}" for path, source in self.copied.items()]
        by_reason: dict[str, list[str]] = {}
        for path, reason in self.skipped.items():
            by_reason.setdefault(reason, []).append(path)
        skipped = [f"{_listed(paths)}: {reason}" for reason, paths in by_reason.items()]
        if len(skipped) > _SHOWN:
            skipped[_SHOWN:] = [f"for {len(skipped) - _SHOWN} more reasons, see report.skipped"]
        rows = [("copied", _listed(pairs)), *(("skipped", text) for text in skipped)]
        rows += [("unused", _listed(list(self.unused)))] * bool(self.unused)
        return rows + [("note", note) for note in self.notes]


def report_of(matching: Matching, title: str, notes: list[str]) -> TransferReport:
    """Raises `EditError` if there is nothing to copy."""
    if not matching.sources:
        raise EditError(_why_nothing(matching))
    weights = matching.target.all_weights
    taken, theirs = {weight.path for weight in matching.sources.values()}, matching.source.all_weights
    used = {id(weight.value) for weight in theirs.values() if weight.path in taken}
    unused = tuple(path for path, weight in theirs.items() if id(weight.value) not in used)
    params = sum({id(weight.value): math.prod(weight.shape) for weight in weights.values()}.values())
    return TransferReport(
        kept=tuple(matching.sources),
        new=tuple(matching.reasons),
        dropped=tuple(path for path in unused if path not in weights),
        params_before=params,
        params_after=params,
        notes=(*_notes(matching), *notes),
        _title=title,
        copied=_paths(matching),
        skipped=matching.reasons,
        unused=unused,
    )


def _notes(matching: Matching) -> list[str]:
    notes, sources, weights = [], matching.sources, matching.target.all_weights
    if matching.placed:
        names = some([target.path for target, _ in matching.placed])
        notes.append(f"Matched by their place, since Keras numbered them differently: {names}.")
    layers = [part for part in matching.target.walk() if part.kind != MODEL]
    if half := [part.path for part in layers if len({weight.path in sources for weight in part.weights.values()}) > 1]:
        notes.append(f"Only some of their weights were copied, so these do not compute what they did: {some(half)}.")
    if cast := [
        path for path, weight in sources.items() if weight.dtype != weights[path].dtype and "int" not in weight.dtype
    ]:
        notes.append(f"Converted from {sources[cast[0]].dtype} to {weights[cast[0]].dtype}: {some(cast)}.")
    return notes


def _why_nothing(matching: Matching) -> str:
    for role, root in (("source", matching.source), ("target", matching.target)):
        if not root.all_weights:
            return f'the {role} "{root.name}" has no weights.'
    path, reason = next(iter(matching.reasons.items()))
    opening = f'no weight matches. For "{path}", {reason}.'
    if mapping := _likely_mapping(matching.target, matching.source):
        return f"{opening} By their shapes, try mapping={json.dumps(mapping, ensure_ascii=False)}."
    ours, theirs = (some([part.path for part in _layers(root)]) for root in (matching.target, matching.source))
    return (
        f"{opening} No layers have the same shapes either: the target has {ours}, and the source {theirs}. "
        'Make them equally wide, or copy what fits of a layer with mapping={"target layer": "source layer"}.'
    )


def _likely_mapping(target: Part, source: Part) -> dict[str, str]:
    """Only what would be copied. A whole model is offered where it says the same in one entry."""
    ours, theirs = _layers(target), _layers(source)
    pairs = [(one, other) for one, other in by_structure(ours, theirs) if one.shapes == other.shapes]
    pairs = pairs or list(in_common(ours, theirs, lambda part: part.shapes))
    mapping = {one.path: other.path for one, other in pairs}
    copied = _paths(Matching(target, source, mapping))
    nested = [
        [part.path for part in root.walk() if part.kind == MODEL and part.all_weights] for root in (target, source)
    ]
    for short in (*({path: source.name} for path in nested[0]), *({target.name: path} for path in nested[1])):
        if copied and _paths(Matching(target, source, short)) == copied:
            return short
    return {
        one.path: other.path for one, other in pairs if any(weight.path in copied for weight in one.weights.values())
    }


def _paths(matching: Matching) -> dict[str, str]:
    return {path: weight.path for path, weight in matching.sources.items()}


def _layers(root: Part) -> list[Part]:
    return [part for part in root.walk() if part.weights and part.kind != MODEL]


def _listed(items: list[str]) -> str:
    return ", ".join(items[:_SHOWN]) + (f" and {len(items) - _SHOWN} more" if len(items) > _SHOWN else "")
