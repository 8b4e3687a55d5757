"""The editor's state as the JSON that the page draws. `js/src/protocol.ts` has the types."""

import dataclasses
import json
import math
from typing import Any

from regraft.graph.nests import substitute
from regraft.graph.structure import Json
from regraft.graph.write import config_text
from regraft.report import Report
from regraft.training.history import History
from regraft.training.progress import Progress
from regraft.versions.surgery import Surgery
from regraft.weights.revision import Revision


def config_of(revision: Revision) -> Json:
    # JSON has no infinity, and a message with one is never delivered.
    return dict(json.loads(config_text(revision.checked), parse_constant=str))


def details_of(surgery: Surgery, revision: Revision, report: Report | None, setup: str) -> Json:
    """What the config does not say."""
    checked = revision.checked
    return {
        "layers": [
            {
                "name": name,
                "shapes": [list(spec.shape) for spec in checked.tensors[node.identity][0]],
                "params": checked.params_of(node),
            }
            for name, node in checked.graph.nodes.items()
        ],
        "params": revision.params,
        "undo": next((step.action for step in surgery.undoable[-1:]), None),
        "redo": next((step.action for step in surgery.redoable[-1:]), None),
        "report": report
        and {key.lstrip("_"): value for key, value in dataclasses.asdict(report).items() if value is not None},
        "setup": setup,
    }


def progress_of(progress: Progress) -> Json:
    logs = {name: value for name, value in progress.logs.items() if isinstance(value, float) and math.isfinite(value)}
    return {**vars(progress), "logs": logs, "warnings": list(progress.warnings)}


def curves_of(history: History) -> Json:
    return {
        "columns": substitute(history.columns(), _is_not_finite, lambda _: None),
        "marks": [mark._asdict() for mark in history.marks],
    }


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
