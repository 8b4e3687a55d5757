"""Rules for operations that cut the channels into parts, as for a gate or for queries, keys and values."""

from itertools import pairwise
from typing import Any

from regraft.channels.axes import Axes, Fixed, Layout, Units, grid, joined, size_of
from regraft.channels.rule_context import IN_CALL, RuleContext, RuleMismatch
from regraft.graph.flat_graph import Step
from regraft.graph.structure import SettingPath, setting_at

_BOUNDS = ("start", "stop", "step")


def split(layer: RuleContext) -> list[Axes]:
    axis, cuts = layer.settings["axis"] % len(layer.x), layer.settings["indices_or_sections"]
    if isinstance(cuts, int):
        return [_with(layer.x, axis, _equal_parts(layer, axis, cuts))] * cuts
    parts = [layer.units(f"part {at}", shape[axis] or 0) for at, shape in enumerate(layer.shapes)]
    if not all(part.size for part in parts) or min(cuts) < 0 or not layer.tie(layer.x[axis], joined(*parts)):
        raise RuleMismatch
    for at in range(len(cuts)):
        layer.setting(("indices_or_sections", at), joined(*parts[: at + 1]))
    return [_with(layer.x, axis, part) for part in parts]


def glu(layer: RuleContext) -> list[Axes]:
    axis = layer.settings["axis"] % len(layer.x)
    return [_with(layer.x, axis, _equal_parts(layer, axis, 2))]


def unstack(layer: RuleContext) -> list[Axes]:
    axis = layer.settings["axis"] % len(layer.x)
    layer.tie(layer.x[axis], Fixed(len(layer.shapes)))
    return [(*layer.x[:axis], *layer.x[axis + 1 :])] * len(layer.shapes)


def _equal_parts(layer: RuleContext, axis: int, count: int) -> Layout:
    part = layer.units("part", size_of(layer.x[axis]) // count)
    if not part.size or not layer.tie(layer.x[axis], grid(Fixed(count), part)):
        raise RuleMismatch
    return part


def _with(axes: Axes, axis: int, layout: Layout) -> Axes:
    return (*axes[:axis], layout, *axes[axis + 1 :])


def get_item(layer: RuleContext) -> list[Axes]:
    items, given, axes = _items(layer.step, len(layer.x)), list(layer.x), list[Layout]()
    for item in items.values():
        if item is None:
            axes.append(Fixed(1))
        elif _takes_all(item):
            axes.append(given.pop(0))
        elif len(given) == 1 and (part := _part_among_slices(layer)):
            axes.append(part)
            given.pop(0)
        elif _is(item, "__slice__") or isinstance(item, int):
            layer.keeps_order(given[0])
            layer.mixes(given.pop(0))
            axes += [] if isinstance(item, int) else [layer.opaque(0, len(axes))]
        else:
            raise RuleMismatch
    return [tuple(axes)]


def _part_among_slices(layer: RuleContext) -> Layout | None:
    """Where several slices share out the last axis, a new width is shared out too, and their bounds follow."""
    size, slices = size_of(layer.x[-1]), {}
    for step in layer.slices:
        *others, (path, item) = _items(step, len(layer.x)).items()
        if all(_takes_all(each) for _, each in others) and _is(item, "__slice__") and not _takes_all(item):
            if len(step.node.calls) > 1 or not all(isinstance(item["config"][key], int | None) for key in _BOUNDS):
                return None
            slices[step] = path, item["config"], range(size)[slice(*(item["config"][key] for key in _BOUNDS))]
    ranges = sorted({taken for *_, taken in slices.values()}, key=lambda taken: taken.start)
    if layer.step not in slices or len(ranges) < 2 or not all(ranges):
        return None
    path, bounds, own = slices[layer.step]
    owner = min(step.node.identity for step in slices)
    if all(taken == range(at, size, len(ranges)) for at, taken in enumerate(ranges)) and not size % len(ranges):
        if any(each["stop"] is not None for _, each, _ in slices.values()):
            return None
        layer.found.units.append(part := Units(owner, "part", len(own)))
        return part if layer.tie(layer.x[-1], grid(part, Fixed(len(ranges)))) else None
    is_contiguous = all(one.stop == other.start for one, other in pairwise([range(0), *ranges, range(size, size)]))
    if not is_contiguous or any(taken.step != 1 for taken in ranges):
        return None
    parts = [Units(owner, f"part {at}", len(taken)) for at, taken in enumerate(ranges)]
    layer.found.units += parts
    if not layer.tie(layer.x[-1], joined(*parts)):
        return None
    for key, count in (("start", ranges.index(own)), ("stop", ranges.index(own) + 1)):
        if bounds[key] and count:
            layer.setting((*path, "config", key), joined(*parts[:count]))
    return parts[ranges.index(own)]


def _items(step: Step, rank: int) -> dict[SettingPath, Any]:
    """What stands between the brackets, by where it is written, with a slice for each axis that it leaves out."""
    path: SettingPath = (IN_CALL, 1) if len(step.args) > 1 else ("key",)
    key = setting_at({**step.node.settings, IN_CALL: step.args}, path)
    if _is(key, "__tuple__"):
        path, key = (*path, "config", "value"), key["config"]["value"]
    written = {(*path, at): item for at, item in enumerate(key)} if isinstance(key, list) else {path: key}
    if not any(_is(item, "__ellipsis__") for item in written.values()):
        written[()] = {"class_name": "__ellipsis__"}
    rest = rank - sum(item is not None and not _is(item, "__ellipsis__") for item in written.values())
    whole = {("…", at): {"class_name": "__slice__", "config": dict.fromkeys(_BOUNDS)} for at in range(rest)}
    found: dict[SettingPath, Any] = {}
    for place, item in written.items():
        found.update(whole.items() if _is(item, "__ellipsis__") else [(place, item)])
    return found


def _takes_all(item: Any) -> bool:
    return _is(item, "__slice__") and all(value is None for value in item["config"].values())


def _is(item: Any, class_name: str) -> bool:
    return isinstance(item, dict) and item.get("class_name") == class_name


RULES = {"Split": split, "Glu": glu, "Unstack": unstack, "GetItem": get_item}
