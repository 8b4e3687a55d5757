"""The editor's state as the JSON that the page draws."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from regraft.catalog.catalog import Catalog
from regraft.catalog.fields import Field
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json
from regraft.graph.write import config_text
from regraft.report import Report
from regraft.training.editor_state import EditorState
from regraft.training.history import History
from regraft.widget.drafts import Draft
from regraft.widget.graph_view import GraphViewer, fields_for_page
from regraft.widget.hints import hints_of
from regraft.widget.messages import (
    BatchLosses,
    CatalogView,
    ColumnsView,
    CurvesView,
    DraftView,
    EditsView,
    JsonText,
    MarkView,
    ProgressView,
    ReportView,
    TroubleView,
)
from regraft.widget.watching import is_light

_MOST_EPOCHS, _STRETCHES, _MOST_MARKS = 300, 40, 200


def config_of(checked: CheckedGraph) -> tuple[str, Json]:
    """As text and as a dict. JSON has no infinity, so a page could not read one."""
    text = config_text(checked)
    value = json.loads(text, parse_constant=str)
    return json.dumps(value) if "Infinity" in text or "NaN" in text else text, value


def draft_of(draft: Draft | None) -> DraftView | None:
    if draft is None:
        return None
    troubles = {path: TroubleView(kind=kind, text=text) for path, (kind, text) in draft.problems.items()}
    return DraftView(model=GraphViewer().view(draft.graph, draft.checked), troubles=troubles)


def edits_of(state: EditorState) -> EditsView:
    return {
        "params": state.revision.params,
        "light": is_light(state.revision.checked),
        "done": [step.action for step in state.undoable],
        "undone": [step.action for step in reversed(state.redoable)],
        "report": report_of(state.last_report),
    }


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
        "notes": list(report.notes),
        "before": _finite(report.before or {}),
        "after": _finite(report.after or {}),
    }


def setup_of(state: EditorState, version: int) -> Json:
    recipe = state.recipe
    losses = (
        [] if recipe.checked.graph.is_bare else zip(recipe.outputs.present, recipe.losses(state.sample), strict=True)
    )
    return {
        "version": version,
        "optimizer": state.course.optimizer_name,
        "losses": [{"output": output, "name": name} for output, name in losses],
        "inferred": recipe.infers_loss(state.sample),
        "hints": hints_of(state),
    }


def catalog_of(catalog: Catalog) -> CatalogView:
    return {
        "layers": catalog.entries(),
        "initializers": catalog.names("initializers"),
        "regularizers": catalog.names("regularizers"),
        "constraints": catalog.names("constraints"),
        "optimizers": catalog.names("optimizers"),
        "losses": catalog.names("losses"),
    }


def kinds_in(graph: Graph) -> list[tuple[str, str]]:
    """The module and class of each type of layer."""
    layers = (node for _, node in graph.walk() if not (node.inner or node.is_operation))
    return sorted({(str(node.spec["module"]), node.class_name) for node in layers})


def fields_of(catalog: Catalog, kinds: list[tuple[str, str]]) -> dict[str, list[Field]]:
    """These are sent ahead, so that no control changes its form under someone who has begun to type."""
    return {f"{module}.{name}": fields_for_page(catalog.layer_fields(module, name)) for module, name in kinds}


def progress_of(state: EditorState) -> ProgressView:
    progress = state.run.progress
    return {
        "state": progress.state,
        "epoch": progress.epoch,
        "last_epoch": progress.last_epoch,
        "batch": progress.batch,
        "batches": progress.batches,
        "seconds_left": progress.seconds_left,
        "preparing": progress.preparing,
        "stopping": progress.stopping,
        "error": progress.error,
        "logs": _finite(progress.logs),
        "warnings": list(progress.warnings),
        "learning_rate": rounded(state.known_rate),
        "scheduled": state.course.has_schedule,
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
        "columns": {name: [rounded(column[index]) for index in chosen] for name, column in columns.items()},
    }


def batches_of(history: History) -> JsonText[BatchLosses]:
    places, losses = history.batches()
    return JsonText.of(([round(place, 5) for place in places], list(map(rounded, losses))))


def _finite(logs: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in logs.items() if isinstance(value, float) and math.isfinite(value)}


def rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None
