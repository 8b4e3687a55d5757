"""Pictures and histograms of a layer's weights."""

import math
from typing import Any

from regraft.backend import backend
from regraft.insight.histogram import Spread, no_spread, spread_of
from regraft.insight.layers import LayerIndex
from regraft.insight.pictures import Picture
from regraft.insight.windows import weight_window
from regraft.keras_bridge.fetching import fetch_part
from regraft.weights.revision import Place

_MOST_SHOWN = 16


class WeightView(Spread):
    name: str
    shape: list[int]
    picture: Picture | None


def thumbnail(index: LayerIndex, path: str, size: int) -> Picture | None:
    """Of the first among the weights with most axes, which is the kernel where there is one."""
    places = list(filter(_can_be_shown, index.places(path)))
    if not places:
        return None
    place = max(places, key=lambda place: len(place.spec.shape))
    return _picture(place, _tensor(index, place), size)


def weight_views(index: LayerIndex, path: str, size: int) -> list[WeightView]:
    views = []
    for position, place in enumerate(index.places(path)):
        picture, spread = None, no_spread()
        if position < _MOST_SHOWN and _can_be_shown(place):
            tensor = _tensor(index, place)
            picture, spread = _picture(place, tensor, size), spread_of(tensor)
        name = place.path.removeprefix(f"{path}/")
        views.append(WeightView(name=name, shape=list(map(int, place.spec.shape)), picture=picture, **spread))
    return views


def _can_be_shown(place: Place) -> bool:
    return place.spec.dtype != "string" and math.prod(place.spec.shape) > 0


def _tensor(index: LayerIndex, place: Place) -> Any:
    return backend.tensor_of(index.revision.weights[place.key].variable)


def _picture(place: Place, tensor: Any, size: int) -> Picture:
    window = weight_window(tuple(map(int, place.spec.shape)), place.key[1], place.node.class_name, size)
    return window.draw(fetch_part(tensor, window.slices))
