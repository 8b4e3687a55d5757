"""The report of what two revisions have in common."""

from collections.abc import Collection, Mapping, Sequence

from regraft.errors import some
from regraft.report import Report
from regraft.weights.cache import Weight, WeightCache
from regraft.weights.revision import Revision


def report_change(
    title: str,
    before: Revision,
    after: Revision,
    restored: Collection[Weight] = (),
    notes: Sequence[str] = (),
    fates: Mapping[Weight, str] | None = None,
) -> Report:
    """`restored` are the weights that come back from the cache, and `fates` those that are resized or refitted."""
    old, new = _weights_by_path(before), _weights_by_path(after)
    groups: dict[str, list[str]] = {"kept": [], "resized": [], "refitted": [], "new": []}
    for path, weight in new.items():
        groups["kept" if weight in before.tags or weight in restored else (fates or {}).get(weight, "new")].append(path)
    back = [path for path, weight in new.items() if weight in restored]
    stayed = {before.places[key].path for key in before.places.keys() & after.places.keys()}
    return Report(
        kept=tuple(groups["kept"]),
        resized=tuple(groups["resized"]),
        refitted=tuple(groups["refitted"]),
        new=tuple(groups["new"]),
        dropped=tuple(
            path for path, weight in old.items() if weight not in after.tags and path not in new and path not in stayed
        ),
        params_before=before.params,
        params_after=after.params,
        notes=(*([f"Back from the cache: {some(back)}."] if back else []), *notes),
        _title=title,
    )


def restored_in(revision: Revision, cache: WeightCache) -> set[Weight]:
    return {weight for weight in revision.tags if cache.holds(weight)}


def _weights_by_path(revision: Revision) -> dict[str, Weight]:
    return {place.path: revision.weights[key] for key, place in revision.places.items() if place.spec.is_weight}
