"""Which weight is which, within two layers that are paired."""

import re
from collections.abc import Mapping
from typing import Any

from regraft.files.read.legacy.weights import in_new_layout
from regraft.files.read.pairing import AmbiguousError, Named, names_within, pair_by_name, role_of
from regraft.keras_bridge.storage import stored_paths
from regraft.keras_bridge.variables import variables_of
from regraft.transplants.anatomy import MODEL, STOCK_CLASSES, Held, Part, is_numbered, without_number

Weights = Mapping[str, Held]


def counterparts(target: Part, ours: Weights, theirs: Weights) -> Weights:
    """The source's weights under the target's names, as far as that is certain."""
    if any(weight.stored_as for weight in theirs.values()):
        return _in_new_layout(target, ours, _by_stored_name(target, ours, theirs))
    if ours.keys() == theirs.keys() or len(ours) != len(theirs):
        return theirs
    if all(map(is_numbered, theirs)):
        # Keras 3 numbers a layer's arrays, and lists sublayers by the alphabet of their attributes.
        stored = {_public(name): weight for name, weight in theirs.items()}
        paths = stored_paths(target.layer()) if target.origin is not None else {}
        if all(_public(paths.get(name, "")) in stored for name in ours):
            return {name: stored[_public(paths[name])] for name in ours}
        return theirs
    return dict(zip(ours, theirs.values(), strict=True)) if _in_same_order(ours, theirs) else theirs


def _by_stored_name(target: Part, ours: Weights, theirs: Weights) -> Weights:
    """For a weights file of Keras 2."""
    if len(ours) != len(theirs):  # Then only names tell, other than those that Keras numbered.
        return {
            name: weight
            for name, weight in theirs.items()
            if STOCK_CLASSES.keys().isdisjoint(map(without_number, name.split("/")[:-1]))
        }
    real: dict[str, str] = {}
    for part, layer in _layers(target):
        names = names_within(layer)
        real |= {weight.path: f"{part.path}/{names[key]}" for key, weight in part.weights.items()}
    weights, arrays = (
        [Named(real.get(weight.path, weight.path), weight.shape) for weight in ours.values()],
        [*theirs.values()],
    )
    try:
        places = pair_by_name(weights, [Named(weight.stored_as, weight.shape) for weight in arrays])
    except AmbiguousError:
        return {}
    pairs = zip(ours, (arrays[place] for place in places), strict=True)
    return {name: weight for name, weight in pairs if role_of(name) == role_of(weight.stored_as)}


def _in_new_layout(target: Part, ours: Weights, theirs: Weights) -> Weights:
    found, names = dict(theirs), {weight.path: name for name, weight in ours.items() if name in theirs}
    for part, layer in _layers(target):
        variables = variables_of(layer)
        own = {id(variables[key]): names[weight.path] for key, weight in part.weights.items() if weight.path in names}
        backend = next((theirs[name].backend for name in own.values()), "")
        for key, value in in_new_layout(layer, {key: theirs[name].value for key, name in own.items()}, backend).items():
            found[own[key]] = theirs[own[key]]._replace(value=value, shape=value.shape)
    return found


def _layers(target: Part) -> list[tuple[Part, Any]]:
    parts = (target, *target.walk())
    return [(part, part.layer()) for part in parts if part.weights and part.origin is not None and part.kind != MODEL]


def _in_same_order(ours: Weights, theirs: Weights) -> bool:
    """Sublayers may be named after their layer."""
    for (name, one), (other_name, other) in zip(ours.items(), theirs.items(), strict=True):
        moved = name != other_name and (name in theirs or other_name in ours)
        if moved or one.shape != other.shape or not other_name.endswith(name.rpartition("/")[2]):
            return False
    return True


def _public(path: str) -> str:
    """Releases differ in whether a sublayer's attribute is private."""
    return re.sub(r"(^|/)_", r"\1", path)
