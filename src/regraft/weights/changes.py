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
    groups: dict[str, list[str]] = {"kept": [], "resized": [], "refitted": [], "new": []}
    had, back = before.tags, []
    for key, place in after.places.items():
        if place.spec.is_weight:
            weight = after.weights[key]
            groups["kept" if weight in had or weight in restored else (fates or {}).get(weight, "new")].append(
                place.path
            )
            if restored and weight in restored:
                back.append(place.path)
    gone = (place for key, place in before.places.items() if key not in after.places and place.spec.is_weight)
    dropped = [place.path for place in gone if before.weights[place.key] not in after.tags]
    present = {path for group in groups.values() for path in group} if dropped else set()
    return Report(
        kept=tuple(groups["kept"]),
        resized=tuple(groups["resized"]),
        refitted=tuple(groups["refitted"]),
        new=tuple(groups["new"]),
        dropped=tuple(path for path in dropped if path not in present),
        params_before=before.params,
        params_after=after.params,
        notes=(*([f"Back from the cache: {some(back)}."] if back else []), *notes),
        _title=title,
    )


def restored_in(revision: Revision, cache: WeightCache) -> set[Weight]:
    return set(filter(cache.holds, revision.tags))
