"""Which weight is which, within two layers that are paired."""

import re
from collections.abc import Mapping

from regraft.keras_bridge.storage import stored_paths
from regraft.transplants.anatomy import Held, Part

Weights = Mapping[str, Held]


def counterparts(target: Part, ours: Weights, theirs: Weights) -> Weights:
    """The source's weights under the target's names, as far as that is certain."""
    if ours.keys() == theirs.keys() or len(ours) != len(theirs):
        return theirs
    if all(re.search(r"(^|/)vars/\d+$", name) for name in theirs):
        # Keras 3 numbers a layer's arrays, and lists sublayers by the alphabet of their attributes.
        stored = {_public(name): held for name, held in theirs.items()}
        paths = stored_paths(target.layer()) if target.origin is not None else {}
        if all(_public(paths.get(name, "")) in stored for name in ours):
            return {name: stored[_public(paths[name])] for name in ours}
        return theirs
    return dict(zip(ours, theirs.values(), strict=True)) if _in_same_order(ours, theirs) else theirs


def _in_same_order(ours: Weights, theirs: Weights) -> bool:
    """Sublayers may be named after their layer, and Keras 2 says "depthwise_kernel" for "kernel"."""
    for (name, one), (other_name, other) in zip(ours.items(), theirs.items(), strict=True):
        moved = name != other_name and (name in theirs or other_name in ours)
        if moved or one.shape != other.shape or not other_name.endswith(name.rpartition("/")[2]):
            return False
    return True


def _public(path: str) -> str:
    """Releases differ in whether a sublayer's attribute is private."""
    return re.sub(r"(^|/)_", r"\1", path)
