"""The report of an edit that is not made."""

from dataclasses import replace

from regraft.errors import EditError
from regraft.keras_bridge.steps import Logs
from regraft.report import Report
from regraft.training.trainer import Trainer
from regraft.training.trial import trial
from regraft.weights.cache import WeightCache
from regraft.weights.changes import report_change, restored_in
from regraft.weights.repair.repairing import Repair


def preview_of(action: str, planned: Repair, trainer: Trainer, cache: WeightCache) -> Report:
    before, after = trainer.live.revision, planned.revision
    scores: list[Logs] = []
    reasons: dict[str, list[str]] = {}
    for moment, revision in (("before", before), ("after", after)):
        try:
            scores.append(trial(trainer, revision))
        except EditError as error:
            scores.append({})
            reasons.setdefault(str(error), []).append(moment)
    notes = [f"No metrics {' or '.join(moments)} the edit: {reason}" for reason, moments in reasons.items()]
    restored = restored_in(after, cache)
    report = report_change(f"Preview of {action}", before, after, restored, planned.notes + notes, planned.fates)
    return replace(report, before=scores[0], after=scores[1])
