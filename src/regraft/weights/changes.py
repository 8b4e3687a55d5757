"""The report of what two revisions have in common."""

from collections.abc import Collection, Sequence

from regraft.errors import quoted
from regraft.report import Report
from regraft.weights.cache import Weight
from regraft.weights.revision import Revision


def report_change(
    title: str, before: Revision, after: Revision, restored: Collection[Weight] = (), notes: Sequence[str] = ()
) -> Report:
    """`restored` are the weights that came back from the cache."""
    old, new = _weights_by_path(before), _weights_by_path(after)
    back = [path for path, weight in new.items() if weight in restored]
    return Report(
        kept=tuple(path for path, weight in new.items() if weight in before.tags or weight in restored),
        new=tuple(path for path, weight in new.items() if weight not in before.tags and weight not in restored),
        dropped=tuple(path for path, weight in old.items() if weight not in after.tags and path not in new),
        params_before=before.params,
        params_after=after.params,
        notes=(*([f"Back from the cache: {some(back)}."] if back else []), *notes),
        _title=title,
    )


def some(paths: Sequence[str]) -> str:
    return quoted(paths[:8]) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")


def _weights_by_path(revision: Revision) -> dict[str, Weight]:
    return {place.path: revision.weights[key] for key, place in revision.places.items() if place.spec.is_weight}
