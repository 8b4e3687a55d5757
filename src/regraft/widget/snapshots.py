"""The editor's state as the JSON that the page draws. `js/src/kernel/protocol.ts` has the types."""

import json
import math
from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from regraft.catalog.catalog import Catalog
from regraft.graph.flops import flops_of
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Json
from regraft.graph.write import config_text, unchecked_config_text
from regraft.report import Report
from regraft.training.history import History
from regraft.training.progress import Progress
from regraft.versions.surgery import Surgery
from regraft.widget.drafts import Sketch
from regraft.widget.hints import hints_of
from regraft.widget.watching import is_light

_MOST_EPOCHS, _STRETCHES, _MOST_MARKS = 300, 40, 200
_FAMILIES: Final = ("initializers", "regularizers", "constraints", "optimizers", "losses")


def config_of(checked: CheckedGraph) -> tuple[str, Json]:
    return _strict(config_text(checked))


def facts_of(checked: CheckedGraph) -> str:
    """What the config does not say of each layer, by path. It is text, which ipywidgets does not search for buffers."""
    flops, facts = flops_of(checked), {}
    for path, node in checked.graph.walk():
        weights = {name: spec for name, spec in checked.variables_of(node).items() if spec.is_weight}
        facts[path] = {
            "shapes": [spec.shape for spec in checked.tensors[node.identity][0]],
            "flops": flops.get(node.identity),
            "weights": [(name, spec.shape, spec.nbytes) for name, spec in weights.items()],
        }
    return json.dumps(facts, separators=(",", ":"))


def draft_of(sketch: Sketch | None) -> Json | None:
    if sketch is None:
        return None
    return {
        "config": _strict(unchecked_config_text(sketch.graph, sketch.base.dialect))[0],
        "facts": facts_of(sketch.checked) if sketch.checked else "{}",
        "troubles": sketch.troubles,
    }


def edits_of(surgery: Surgery) -> Json:
    return {
        "params": surgery.revision.params,
        "light": is_light(surgery.revision.checked),
        "done": [step.action for step in surgery.undoable],
        "undone": [step.action for step in reversed(surgery.redoable)],
        "report": report_of(surgery.last_report),
    }


def report_of(report: Report | None) -> Json | None:
    if report is None:
        return None
    fields = {key.lstrip("_"): value for key, value in vars(report).items()}
    return fields | {moment: _finite(fields[moment] or {}) for moment in ("before", "after")}


def setup_of(surgery: Surgery) -> Json:
    live = surgery.trainer.live
    recipe = live.recipe
    losses = (
        [] if recipe.checked.graph.is_bare else zip(recipe.outputs.present, recipe.losses(live.sample), strict=True)
    )
    return {
        "version": live.version,
        "optimizer": live.optimizer_name,
        "losses": [{"output": output, "name": name} for output, name in losses],
        "inferred": recipe.infers_loss(live.sample),
        "hints": hints_of(surgery.trainer),
    }


def catalog_of(catalog: Catalog) -> Json:
    return {"layers": catalog.entries(), **{family: catalog.names(family) for family in _FAMILIES}}


def kinds_in(graph: Graph) -> list[tuple[str, str]]:
    """The module and class of each type of layer."""
    layers = (node for _, node in graph.walk() if not (node.inner or node.is_operation))
    return sorted({(str(node.spec["module"]), node.class_name) for node in layers})


def fields_of(catalog: Catalog, kinds: list[tuple[str, str]]) -> Json:
    """These are sent ahead, so that no control changes its form under someone who has begun to type."""
    return {f"{module}.{name}": catalog.layer_fields(module, name) for module, name in kinds}


def progress_of(surgery: Surgery) -> Json:
    trainer = surgery.trainer
    progress: Progress = trainer.progress
    return {
        **vars(progress),
        "logs": _finite(progress.logs),
        "warnings": list(progress.warnings),
        "learning_rate": rounded(trainer.known_rate),
        "scheduled": trainer.live.has_schedule,
        "batch_size": trainer.last_options.batch_size or trainer.batch_size,
        "repair": surgery.repairs,
        "has_data": (trainer.last_options.x or trainer.data) is not None,
        "data_version": f"{id(trainer.data)} {id(trainer.validation_data)}",
    }


def curves_of(history: History) -> Json:
    marks = [{"at": mark.at, "title": mark.title} for mark in history.marks[-_MOST_MARKS:]]
    return {**columns_of(history), "marks": marks}


def columns_of(history: History) -> Json:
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


def batches_of(history: History) -> str:
    """Text, as with the facts."""
    places, losses = history.batches()
    return json.dumps([[round(place, 5) for place in places], list(map(rounded, losses))], separators=(",", ":"))


def _strict(text: str) -> tuple[str, Json]:
    """JSON has no infinity, so a page could not read one."""
    value = json.loads(text, parse_constant=str)
    return json.dumps(value) if "Infinity" in text or "NaN" in text else text, value


def _finite(logs: Mapping[str, Any]) -> Json:
    return {name: value for name, value in logs.items() if isinstance(value, float) and math.isfinite(value)}


def rounded(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None
