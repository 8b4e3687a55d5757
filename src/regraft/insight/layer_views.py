"""Finding a layer's weights and outputs by path, and pictures and histograms of them."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypedDict

import keras
import numpy as np
from keras import ops

from regraft.backend import backend
from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import Wire
from regraft.graph.layer_paths import holder_of, listed_paths, located
from regraft.graph.structure import Ref
from regraft.graph.sublayers import is_within
from regraft.insight.data_sample import DataSample
from regraft.insight.pictures import Picture, PictureWindow, activation_window, number, weight_picture
from regraft.model.block_runs import watching
from regraft.model.forward_passes import RepeatedPasses
from regraft.model.variables import fetch, is_small, parts_of
from regraft.state.losses import last_activation
from regraft.weights.revision import Revision, WeightPlace

_BINS = 32
_MOST_COUNTED = 2**22
_MOST_SHOWN = 16
_SMALLEST_FLAT_IMAGE = 25
_BOUNDED = ("sigmoid", "hard_sigmoid", "sparse_sigmoid", "softmax", "sparsemax", "tanh", "hard_tanh", "softsign")


class LayerIndex:
    """Finds a layer's weights and its output by its path."""

    def __init__(self, revision: Revision) -> None:
        self.revision, self.flat = revision, revision.flat
        self.nodes = dict(revision.checked.graph.walk())
        self.paths = dict.fromkeys(listed_paths(revision.checked.graph))
        self._places: dict[str, list[WeightPlace]] = {}

    def places(self, path: str) -> list[WeightPlace]:
        """A layer's weights, or all those in a nested model, each once. Random state is left out."""
        if path not in self._places and (found := located(self.revision.checked.graph, path)):
            _, node, sublayer = found
            nodes = [inner for _, inner in node.inner.walk()] if node.inner else [node]
            keys = [(each.identity, name) for each in nodes for name in self.revision.checked.variables_of(each)]
            keys = [key for key in keys if not sublayer or is_within(key[1], sublayer)]
            distinct = {self.revision.weights[key]: self.revision.places[key] for key in keys}
            self._places[path] = [place for place in distinct.values() if place.spec.is_weight]
        return self._places.get(path, [])

    def wire(self, path: str) -> Wire | None:
        """The first output of a layer's first call."""
        if (node := self.nodes.get(path)) is None:
            return None
        steps = self.flat.calls.get(node.identity)
        return steps[0].outputs[0] if steps else self.flat.passed_on.get(node.identity)

    def is_channels_first(self, wire: Wire) -> bool:
        """A layer with no `data_format` of its own, such as an activation, goes by the rest of the model."""
        own = self.flat.steps[wire.step].node.settings.get("data_format")
        return bool(own == "channels_first") if own else self._has_channels_first

    def is_numeric(self, wire: Wire) -> bool:
        spec = self.flat.spec_of(wire)
        return not (spec.sparse or spec.ragged or spec.dtype == "string" or "complex" in spec.dtype)

    @cached_property
    def _has_channels_first(self) -> bool:
        return any(node.settings.get("data_format") == "channels_first" for node in self.nodes.values())


class Histogram(TypedDict):
    low: float
    high: float
    counts: list[int]


class Spread(TypedDict):
    histogram: Histogram | None
    mean: float | None
    std: float | None


def _no_spread() -> Spread:
    return Spread(histogram=None, mean=None, std=None)


def spread_of(tensor: Any) -> Spread:
    """Of the values that are finite."""
    return _on_host(fetch(tensor)) if is_small(tensor) else _on_device(tensor)


def _on_host(values: Any) -> Spread:
    values = values[np.isfinite(values)]
    if not values.size:
        return _no_spread()
    low, high = _edges(values.min(), values.max())
    bins = np.minimum(((values - low) * (_BINS / (high - low))).astype(int), _BINS - 1)
    return _spread(low, high, np.bincount(bins, minlength=_BINS), values.mean(), values.std())


def _on_device(tensor: Any) -> Spread:
    values = ops.reshape(tensor, (-1,))
    if (step := math.ceil(values.shape[0] / _MOST_COUNTED)) > 1:
        while math.gcd(step, tensor.shape[-1]) > 1:  # Or some units would never be counted.
            step += 1
        values = values[::step]
    values = ops.cast(values, "float32")
    least, most = fetch(ops.stack([ops.min(values), ops.max(values)]))
    if not np.isfinite(fetch(ops.sum(values))):
        if not (values := values[ops.isfinite(values)]).shape[0]:
            return _no_spread()
        least, most = fetch(ops.stack([ops.min(values), ops.max(values)]))
    low, high = _edges(least, most)
    bins = ops.cast(ops.clip((values - low) * (_BINS / (high - low)), 0, _BINS - 1), "int32")
    mean, std = fetch(ops.stack([ops.mean(values), ops.std(values)]))
    counts = ops.segment_sum(ops.ones_like(values), bins, _BINS)  # TensorFlow's `bincount` takes them to the host.
    return _spread(low, high, fetch(counts), mean, std)


def _edges(least: float, most: float) -> tuple[float, float]:
    margin = 0.0 if least < most else max(0.5, abs(least) / 2)
    return float(least - margin), float(most + margin)


def _spread(low: float, high: float, counts: Any, mean: float, std: float) -> Spread:
    histogram = Histogram(low=low, high=high, counts=counts.astype(int).tolist())
    return Spread(histogram=histogram, mean=number(mean), std=number(std))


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
        picture, spread = None, _no_spread()
        if position < _MOST_SHOWN and _can_be_shown(place):
            tensor = _tensor(index, place)
            picture, spread = _picture(place, tensor, size), spread_of(tensor)
        name = place.path.removeprefix(f"{path}/")
        views.append(WeightView(name=name, shape=list(map(int, place.spec.shape)), picture=picture, **spread))
    return views


def _can_be_shown(place: WeightPlace) -> bool:
    return place.spec.dtype != "string" and math.prod(place.spec.shape) > 0


def _tensor(index: LayerIndex, place: WeightPlace) -> Any:
    return backend.tensor_of(index.revision.weights[place.key].variable)


def _picture(place: WeightPlace, tensor: Any, size: int) -> Picture:
    holder = place.key[1].rpartition("/")[0] if place.node.parts.are_listed else ""
    kind = type(parts_of(place.node.original.layer)[holder]).__name__ if holder and place.node.original else None
    return weight_picture(tensor, place.key[1], kind or place.node.class_name, size)


def activations(
    index: LayerIndex, passes: RepeatedPasses, row: DataSample, paths: Sequence[str], size: int
) -> dict[str, Picture]:
    wires = {path: wire for path in paths if (wire := index.wire(path)) and index.is_numeric(wire)}
    fed = dict(zip(index.flat.inputs, row.inputs, strict=True))
    pictures = {wire: input_picture(index, wire, fed[wire][0], size) for wire in wires.values() if wire in fed}
    if inner := tuple(sorted(set(wires.values()) - fed.keys())):
        inputs = as_batch(index, row)
        parts, windows = passes.run(
            ("activations", inner, size), lambda: _window_function(index, passes, inner, size), inputs
        )
        bounded = {wire for path, wire in wires.items() if _activation_of(index, path) in _BOUNDED}
        for (wire, (window, was_cut)), part in zip(windows.items(), parts, strict=True):
            part = part[0] if part.ndim else part
            pictures[wire] = window.draw(part if was_cut else part[window.slices], wire in bounded)
    return {path: picture for path, wire in wires.items() if (picture := pictures.get(wire))}


def sublayer_activations(
    index: LayerIndex, passes: RepeatedPasses, row: DataSample, paths: Sequence[str], size: int
) -> dict[str, Picture]:
    """Of those among `paths` that are sublayers: the first output of the first call of each."""
    graph = index.flat.checked.graph
    places = {path: found for path in paths if (found := located(graph, path)) and found.sublayer}
    if not (wires := [wire for found in places.values() if (wire := index.wire(found.path))]):
        return {}
    inputs = as_batch(index, row)

    def make() -> tuple[TensorFunction, dict[str, PictureWindow]]:
        steps, windows = passes.steps_to(wires), dict[str, PictureWindow]()
        sublayers = {path: parts_of(passes.layer_of(node))[sublayer] for path, (_, node, sublayer) in places.items()}

        def cut(tensors: Sequence[Any]) -> list[Any]:
            seen: dict[str, Any] = {}
            with watching(sublayers, lambda path, _, result: seen.setdefault(path, keras.tree.flatten(result)[0])):
                passes.infer(steps, tensors, wires)
            parts = []
            for path, tensor in seen.items():
                if ops.is_tensor(tensor) and keras.backend.is_float_dtype(tensor.dtype) and len(tensor.shape) > 1:
                    tensor = tensor[0] if tensor.shape[0] == len(inputs[0]) else tensor  # Positions have no rows.
                    first = getattr(sublayers[path], "data_format", None) == "channels_first"
                    windows[path] = activation_window(
                        tuple(tensor.shape), size, channels_first=first, may_be_photo=False
                    )
                    parts.append(tensor[windows[path].slices])
            return parts

        return cut, windows

    parts, windows = passes.run(("sublayers", *places, size), make, inputs)
    return {path: window.draw(part) for (path, window), part in zip(windows.items(), parts, strict=True)}


def as_batch(index: LayerIndex, row: DataSample) -> list[Any]:
    """The row's inputs, repeated for a model with a fixed batch size."""
    copies = max(index.flat.spec_of(wire).shape[0] or 1 for wire in index.flat.inputs)
    return [np.repeat(array, copies, axis=0) for array in row.inputs]


def flat_image(shape: Sequence[int]) -> tuple[int, int, int] | None:
    """The shape of the square image that a row of this shape is taken for, if it is."""
    side = math.isqrt(size := math.prod(shape))
    return (side, side, 1) if len(shape) == 1 and side * side == size >= _SMALLEST_FLAT_IMAGE else None


def input_picture(index: LayerIndex, wire: Wire, values: Any, size: int) -> Picture | None:
    """Of one row of an input."""
    if not index.is_numeric(wire) or not values.size:
        return None
    channels_first = index.is_channels_first(wire)
    if square := flat_image(values.shape):
        values, channels_first = values.reshape(square), False
    window = activation_window(values.shape, size, channels_first=channels_first, may_be_photo=True)
    return window.draw(np.asarray(values[window.slices], np.float64))


def _window_function(
    index: LayerIndex, passes: RepeatedPasses, wires: Sequence[Wire], size: int
) -> tuple[TensorFunction, Any]:
    """A function that gives what there is to show of each tensor, and notes its window and whether it was cut to it."""
    steps = passes.steps_to(wires)
    windows: dict[Wire, tuple[PictureWindow, bool]] = {}

    def cut(inputs: Sequence[Any]) -> list[Any]:
        parts = []
        for wire, tensor in passes.infer(steps, inputs, wires).items():
            if math.prod(tensor.shape):
                window = activation_window(
                    tuple(tensor.shape)[1:],
                    size,
                    channels_first=index.is_channels_first(wire),
                    may_be_photo=wire in index.flat.outputs or not _follows_a_kernel(index, wire),
                )
                windows[wire] = window, not is_small(tensor)
                parts.append(tensor if is_small(tensor) else tensor[(slice(1), *window.slices)])
        return parts

    return cut, windows


def _activation_of(index: LayerIndex, path: str) -> str:
    return last_activation(holder_of(index.flat.checked.graph, path), Ref(index.nodes[path].name))


def _follows_a_kernel(index: LayerIndex, wire: Wire) -> bool:
    """After one, three channels are no longer red, green and blue."""
    if index.flat.spec_of(wire).shape[1:].count(3) == 0:
        return True
    return any("kernel" in index.flat.checked.variables_of(step.node) for step in index.flat.leading_to([wire]))
