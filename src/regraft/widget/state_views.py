"""The editor's state, apart from its graph, as the JSON that the page draws."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from regraft.catalog.catalog import Catalog
from regraft.catalog.setting_fields import SettingField
from regraft.data.sources import Arrays
from regraft.editing.activations import is_only_activation
from regraft.editing.edit_checks import mismatches, missing_classes
from regraft.errors import EditError
from regraft.graph.flops import DataShapes, total_flops
from regraft.graph.model_config import config_text
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json
from regraft.insight.profile import Profile
from regraft.report import Report
from regraft.state.checkpoints import Checkpoint
from regraft.state.editor_state import EditorState
from regraft.state.history import History
from regraft.state.plan import Plan
from regraft.training.loop import INTERRUPTED
from regraft.versions.comparison import Comparison, metric_rank
from regraft.widget.drafts import Draft
from regraft.widget.graph_view import GraphViewer, fields_for_page, setting_for_page
from regraft.widget.loss_menus import losses_of
from regraft.widget.messages import (
    BatchLosses,
    CatalogView,
    CheckpointView,
    ColumnsView,
    ComparisonView,
    CurvesView,
    DraftView,
    EditsView,
    HintView,
    InsertRequest,
    JsonText,
    LossRequest,
    MarkView,
    OverlayView,
    ProblemView,
    ProfileView,
    ProgressView,
    ReportView,
    SetupView,
    UpdateRequest,
)
from regraft.widget.sublayer_views import BlockViewer
from regraft.widget.watching import is_light

_MOST_EPOCHS, _STRETCHES, _MOST_MARKS = 300, 40, 200
_MOST_OVERLAYS = 6
"""`js/src/overlays.ts` has a look for each."""


def config_of(checked: CheckedGraph) -> tuple[str, Json]:
    """As text and as a dict. JSON has no infinity, so a page could not read one."""
    text = config_text(checked)
    value = json.loads(text, parse_constant=str)
    return json.dumps(value) if "Infinity" in text or "NaN" in text else text, value


def draft_of(draft: Draft | None, blocks: BlockViewer, data: DataShapes) -> DraftView | None:
    if draft is None:
        return None
    problems = {path: ProblemView(kind=kind, text=text) for path, (kind, text) in draft.problems.items()}
    return DraftView(model=GraphViewer(blocks).view(draft.graph, draft.checked, data), problems=problems)


def edits_of(state: EditorState) -> EditsView:
    revision = state.revision
    data = state.data_shapes(revision.checked)
    return {
        "params": revision.params,
        "flops": total_flops(revision.checked, data),
        "light": is_light(revision.checked, data),
        "undo_changes": _changed_by(state.undoable[-1:], revision.checked.graph),
        "redo_changes": _changed_by(state.redoable[-1:], revision.checked.graph),
        "done": [step.action for step in state.undoable],
        "undone": [step.action for step in reversed(state.redoable)],
        "report": report_of(state.last_report),
    }


def _changed_by(steps: Sequence[Plan], graph: Graph) -> list[str]:
    others = [dict(step.revision.checked.graph.walk()) for step in steps]
    return [path for other in others for path, node in graph.walk() if other.get(path) is not node]


def report_of(report: Report | None) -> ReportView | None:
    if report is None:
        return None
    return {
        "title": report._title,
        "kept": list(report.kept),
        "resized": list(report.resized),
        "refitted": list(report.refitted),
        "new": list(report.new),
        "dropped": list(report.dropped),
        "params_before": report.params_before,
        "params_after": report.params_after,
        "flops_before": report.flops_before,
        "flops_after": report.flops_after,
        "notes": list(report.notes),
        "before": _finite(report.before or {}),
        "after": _finite(report.after or {}),
    }


def profile_view(profile: Profile) -> ProfileView:
    rows = profile.rows.items()
    times = {path: time for path, row in rows if (time := _rounded(row["milliseconds"])) is not None}
    rises = {path: rise for path, row in rows if (rise := _rounded(row["importance"])) is not None}
    reasons = [] if rises else list(dict.fromkeys(row["note"] for _, row in rows))
    return ProfileView(milliseconds=times, importance=rises, notes=[*reasons, *profile._remarks], outdated=False)


def setup_of(state: EditorState, version: int) -> SetupView:
    return {
        "version": version,
        "optimizer": state.training.optimizer_name,
        "losses": losses_of(state),
        "inferred": state.compile_settings.infers_loss(state.sample),
        "hints": list(_hints(state)),
    }


def _hints(state: EditorState) -> Iterator[HintView]:
    for mismatch in mismatches(state.compile_settings, state.sample):
        loss = mismatch.loss
        class_name = loss.title().replace("_", "") if isinstance(loss, str) else type(loss).__name__
        request = LossRequest(type="loss", class_name=class_name, output=mismatch.output)
        yield HintView(text=mismatch.text, button="Adapt the loss", request=request)
    # A stream's first batch may not have every class.
    if isinstance(state.data, Arrays) and (classes := missing_classes(state.compile_settings, state.data.sample)):
        yield _last_layer_hint(state.compile_settings.checked, classes)


def _last_layer_hint(checked: CheckedGraph, classes: int) -> HintView:
    (end,) = checked.graph.output_refs
    width, last = checked.spec_of(end).shape[-1], checked.graph.nodes[end.layer]
    units, activation = (1, "sigmoid") if width == 1 and classes == 2 else (classes, "softmax")
    text = f"For {classes} classes, end with Dense({units}, {activation})."
    settings = {"units": units, "activation": activation}
    if last.class_name == "Dense" and width == units:
        update = UpdateRequest(type="update", name=last.name, settings=settings)
        return HintView(text=text, button=f"Use {activation}", request=update)
    insert = InsertRequest(type="insert", class_name="Dense", settings=settings, after=last.name, before=None)
    return HintView(text=text, button="Add that layer", request=insert)


def catalog_of(catalog: Catalog) -> CatalogView:
    return {
        "layers": catalog.entries(),
        "initializers": catalog.names("initializers"),
        "regularizers": catalog.names("regularizers"),
        "constraints": catalog.names("constraints"),
        "optimizers": catalog.names("optimizers"),
        "losses": catalog.names("losses"),
    }


def kinds_in(graph: Graph) -> list[tuple[str, str, bool]]:
    """The module and class of each type of layer, and whether it is only an activation, as a ReLU is."""
    layers = (node for _, node in graph.walk() if not (node.inner or node.is_operation))
    return sorted({(str(node.spec["module"]), node.class_name, is_only_activation(node)) for node in layers})


def fields_of(catalog: Catalog, kinds: list[tuple[str, str, bool]]) -> dict[str, list[SettingField]]:
    """These are sent ahead, so that no control changes its form under someone who has begun to type."""
    activation = [field for field in catalog.fields("layers", "Activation") if field["name"] == "activation"]
    return {
        f"{module}.{name}": fields_for_page(activation * activates + catalog.layer_fields(module, name))
        for module, name, activates in kinds
    }


def progress_of(state: EditorState) -> ProgressView:
    progress = state.progress
    return {
        "state": progress.state,
        "epoch": progress.epoch,
        "last_epoch": progress.last_epoch,
        "batch": progress.batch,
        "batches": progress.batches,
        "seconds_left": progress.seconds_left,
        "compiling": progress.compiling,
        "stopping": progress.stopping,
        "error": progress.error,
        "interrupted": progress.error == INTERRUPTED,
        "logs": _finite(progress.logs),
        "warnings": list(progress.warnings),
        "learning_rate": _rounded(state.known_rate),
        "scheduled": state.training.has_schedule,
        "batch_size": state.last_options.batch_size or state.batch_size,
        "repair": state.repair,
        "has_data": (state.last_options.x or state.data) is not None,
        "data_version": f"{id(state.data)} {id(state.validation_data)}",
    }


def curves_of(history: History) -> CurvesView:
    marks = [MarkView(at=mark.at, title=mark.title) for mark in history.marks[-_MOST_MARKS:]]
    return {**columns_of(history), "marks": marks}


def columns_of(history: History) -> ColumnsView:
    """Of many epochs, evenly spaced ones up to the last, and in each stretch every metric's highest and lowest."""
    columns = history.columns()
    count = max(map(len, columns.values()), default=0)
    kept = set(range(count - 1, -1, -math.ceil(count / _MOST_EPOCHS) or -1))
    for values in map(np.array, columns.values() if count > _MOST_EPOCHS else ()):
        for stretch in np.array_split(np.flatnonzero(np.isfinite(values)), _STRETCHES):
            if stretch.size:
                kept.update(stretch[[values[stretch].argmin(), values[stretch].argmax()]].tolist())
    chosen = sorted(kept)
    return {
        "epochs": [index + 1 for index in chosen],
        "columns": {name: [_rounded(column[index]) for index in chosen] for name, column in columns.items()},
    }


def batches_of(history: History) -> JsonText[BatchLosses]:
    curves = history.batches().items()
    return JsonText.of([(name, [round(at, 5) for at in x], list(map(_rounded, y))) for name, (x, y) in curves])


def _finite(logs: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if isinstance(value, float) and math.isfinite(value)}


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None


class Overlays:
    """`slots` holds names. One keeps its slot, and so its look, while others come and go."""

    def __init__(self) -> None:
        self.slots: tuple[str | None, ...] = (None,) * _MOST_OVERLAYS

    def choose(self, name: str, shown: bool, checkpoints: Sequence[Checkpoint]) -> None:
        self.keep_to(checkpoints)
        if shown == (name in self.slots):
            return
        if shown and all(each.name != name for each in checkpoints):
            raise EditError(f'Cannot overlay "{name}": there is no such checkpoint.')
        if shown and None not in self.slots:
            raise EditError(f'Cannot overlay "{name}": the chart takes {_MOST_OVERLAYS} checkpoints. Untick one first.')
        slot = self.slots.index(None if shown else name)
        self.slots = (*self.slots[:slot], name if shown else None, *self.slots[slot + 1 :])

    def keep_to(self, checkpoints: Sequence[Checkpoint]) -> None:
        names = {each.name for each in checkpoints}
        if not names.issuperset(filter(None, self.slots)):
            self.slots = tuple(name if name in names else None for name in self.slots)

    def curves(self, checkpoints: Sequence[Checkpoint]) -> JsonText[list[OverlayView]]:
        slots = self.slots
        overlays: list[OverlayView] = [
            {"title": each.title, "slot": slots.index(each.name), **columns_of(each.history)}
            for each in checkpoints
            if each.name in slots
        ]
        return JsonText.of(overlays)


def checkpoint_of(state: EditorState, checkpoint: Checkpoint) -> CheckpointView:
    history, checked = checkpoint.history, checkpoint.snapshot.checked
    last = {name: _rounded(column[-1]) for name, column in history.columns().items() if column}
    known = [(name, value) for name, value in last.items() if value is not None and name != "learning_rate"]
    return {
        "name": checkpoint.name,
        "title": checkpoint.title,
        "automatic": checkpoint.automatic,
        "on_host": checkpoint.on_host,
        "params": checkpoint.params,
        "flops": total_flops(checked, state.data_shapes(checked)),
        "epoch": round(history.reached, 2),
        "metric": min(known, key=lambda metric: metric_rank(metric[0]), default=None),
        "changed_since": history.reached > history.epochs or any(mark.at >= history.epochs for mark in history.marks),
    }


def comparison_of(comparison: Comparison) -> ComparisonView:
    changed = [
        (path, setting, _setting(first), _setting(second))
        for path, settings in comparison.changed.items()
        for setting, (first, second) in settings.items()
    ]
    return {
        "names": list(comparison.names),
        "epochs": list(comparison.epochs),
        "params": list(comparison.params),
        "flops": list(comparison.flops),
        "metrics": [(name, list(map(_rounded, values))) for name, values in comparison.metrics.items()],
        "quality": comparison._quality,
        "added": list(comparison.added),
        "removed": list(comparison.removed),
        "renamed": list(comparison.renamed.items()),
        "changed": changed,
        "moved": [(path, _distance(distance)) for path, distance in comparison.moved.items()],
        "notes": list(comparison.notes),
    }


def _setting(value: Any) -> Any:
    return setting_for_page(json.loads(json.dumps(value), parse_constant=str))  # JSON has no infinity.


def _distance(distance: float | None) -> float | str:
    if distance is None:
        return "other shapes"
    return distance if math.isfinite(distance) else "no finite ratio"
