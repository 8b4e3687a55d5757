"""Attention maps. They are read from the layers as the model runs, so its own masks and causal flags apply."""

# ruff: noqa: RUF001
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import keras
import numpy as np
from keras import ops

from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import Step, Wire
from regraft.graph.layer_paths import located
from regraft.graph.sublayers import is_within
from regraft.insight.data_sample import DataSample
from regraft.insight.layer_views import LayerIndex, as_batch
from regraft.insight.pictures import Picture, picture
from regraft.insight.tokens import TokenRows, Tokens, query_of
from regraft.model.block_runs import watching, wrapping
from regraft.model.forward_passes import RepeatedPasses, stateless
from regraft.model.internals import unfused_attention
from regraft.model.variables import parts_of

_MOST_LAYERS, _MOST_HEADS, _MOST_POSITIONS = 4, 32, 64
_WITH_HEADS = (keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention)
_NO_SCORES = "No maps: they are read from a Softmax sublayer, and this layer did not call one."


class AttentionView(TypedDict):
    """In a head's map, each row is a query and each column a key. Their tokens are given where they are known."""

    path: str
    heads: list[Picture]
    queries: list[str] | None
    keys: list[str] | None
    note: str


class AttentionLayer(NamedTuple):
    """`sublayer` is its path within the layer that `step` calls, or "" for that layer itself."""

    step: Step
    sublayer: str

    @property
    def path(self) -> str:
        return f"{self.step.path}/{self.sublayer}".rstrip("/")


class _Scores(NamedTuple):
    """What is noted of a layer's first call. `keys` is the tensor that they come from, if that is known."""

    shape: tuple[int, int, int]
    keys: Wire | None


def attention_layers(index: LayerIndex, path: str) -> list[AttentionLayer]:
    """Those at `path` or within it, in the order in which they run."""
    if (found := located(index.flat.checked.graph, path)) is None:
        return []
    layers = []
    for step, *_ in index.flat.calls.values():
        if step.node.original and is_within(step.path, found.path):
            parts = parts_of(step.node.original.layer)
            names = [name for name, part in parts.items() if _is_attention(part)]
            # A block that is named for the attention which it holds is not one more.
            inmost = (name for name in names if not any(_holds(name, other) for other in names))
            layers += [AttentionLayer(step, name) for name in inmost]
    return [layer for layer in layers if is_within(layer.path, path)]


def _is_attention(part: Any) -> bool:
    is_named_so = isinstance(part, keras.Layer) and type(part).__name__.endswith("Attention")
    return is_named_so or isinstance(part, (*_WITH_HEADS, keras.layers.Attention))


def _holds(name: str, other: str) -> bool:
    return name != other and (not name or is_within(other, name))


def no_maps(path: str, note: str) -> AttentionView:
    return AttentionView(path=path, heads=[], queries=None, keys=None, note=note)


def attention_views(
    index: LayerIndex, tokens: Tokens, row: DataSample, layers: Sequence[AttentionLayer]
) -> list[AttentionView]:
    shown, rest = layers[:_MOST_LAYERS], layers[_MOST_LAYERS:]
    inputs, passes = as_batch(index, row), tokens.passes
    purpose = ("attention", *(layer.path for layer in shown))
    parts, noted = passes.run(purpose, lambda: _scores_function(passes, shown), inputs)
    found, maps = tokens.of(inputs), iter(parts)
    heads = {path: [next(maps) for _ in range(min(scores.shape[0], _MOST_HEADS))] for path, scores in noted.items()}
    views = []
    for layer in shown:
        if (scores := noted.get(layer.path)) is None:
            views.append(no_maps(layer.path, _NO_SCORES))
            continue
        step = layer.step
        sources = {each.wire: each for wire in step.operands if (each := tokens.behind(wire, found))}
        # Of a block that is given two texts as ids, there is no telling which one a sublayer reads.
        is_clear = len(sources) == 1 or query_of(step) not in found
        queries = tokens.behind(query_of(step), found) if is_clear else None
        keys = tokens.behind(scores.keys, found) if scores.keys else queries if len(sources) == 1 else None
        views.append(_view(layer.path, heads[layer.path], scores.shape, queries, keys if is_clear else None))
    if rest:
        views.append(no_maps(rest[0].path, f"Select it for its maps. {len(shown)} of {len(layers)} layers are shown."))
    return views


def _view(
    path: str, heads: Sequence[Any], shape: Sequence[int], queries: TokenRows | None, keys: TokenRows | None
) -> AttentionView:
    def axis(size: int, tokens: TokenRows | None, word: str) -> tuple[int, list[str] | None, str]:
        tokens = tokens if tokens and tokens.ids.shape[1] == size else None
        size = tokens.length(0) if tokens else size
        shown = min(size, _MOST_POSITIONS)
        labels = tokens.vocabulary.tokens(tokens.ids[0, :shown].tolist()) if tokens else None
        return shown, labels, f"first {shown} of {size} {word}" if shown < size else f"{size} {word}"

    height, down, of_queries = axis(shape[1], queries, "queries")
    width, across, of_keys = axis(shape[2], keys, "keys")
    maps = [head[:height, :width] for head in heads]
    pictures = [
        picture(cells, f"head {number}", (0.0, float(cells[np.isfinite(cells)].max(initial=0)) or 1.0))
        for number, cells in enumerate(maps)
    ]
    note = f"{of_queries} down × {of_keys} across" + f", first {len(maps)} of {shape[0]} heads" * (len(maps) < shape[0])
    return AttentionView(path=path, heads=pictures, queries=down, keys=across, note=note)


def _scores_function(
    passes: RepeatedPasses, layers: Sequence[AttentionLayer]
) -> tuple[TensorFunction, dict[str, _Scores]]:
    """A function that gives the map of each head, for one layer after another in the order of its notes."""
    steps = passes.steps_to([layer.step.outputs[0] for layer in layers])
    objects = {layer.path: parts_of(passes.layer_of(layer.step.node))[layer.sublayer] for layer in layers}
    softmaxes = {
        path: part
        for path, layer in objects.items()
        for part in parts_of(layer).values()
        if isinstance(part, keras.layers.Softmax)
    }
    owners, noted = {layer.path: layer.step for layer in layers}, dict[str, _Scores]()
    wanted = {wire for step in owners.values() for wire in step.operands}

    def cut(inputs: Sequence[Any]) -> list[Any]:
        tensors: dict[Wire, Any] = {}
        scores: dict[str, Any] = {}
        keys: dict[str, Wire | None] = {}

        def heard(path: str, call: Callable[..., Any]) -> Callable[..., Any]:
            def heard_call(*args: Any, **kwargs: Any) -> Any:
                keys.setdefault(path, _source_of_keys(owners[path], objects[path], args, kwargs, tensors))
                if not isinstance(objects[path], keras.layers.Attention):
                    return call(*args, **kwargs)
                if "return_attention_scores" not in inspect.signature(call).parameters:
                    return call(*args, **kwargs)
                results = call(*args, **kwargs | {"return_attention_scores": True})
                scores.setdefault(path, results[1])
                return results if kwargs.get("return_attention_scores") else results[0]

            return heard_call

        with (
            unfused_attention(each for each in objects.values() if isinstance(each, _WITH_HEADS)),
            wrapping(objects, heard),
            watching(softmaxes, lambda path, _, result: scores.setdefault(path, result)),
            stateless(),
        ):
            for wire, tensor in passes.forward(steps, inputs, False):
                tensors |= {wire: tensor} if wire in wanted else {}
        parts = []
        for path, tensor in scores.items():
            if len(tensor.shape) > 2:
                maps = _by_head(tensor, objects[path], softmaxes.get(path))
                noted[path] = _Scores(tuple(map(int, maps.shape)), keys.get(path))  # type: ignore[arg-type]
                heads = range(min(maps.shape[0], _MOST_HEADS))
                parts += [maps[head, :_MOST_POSITIONS, :_MOST_POSITIONS] for head in heads]
        return parts

    return cut, noted


def _source_of_keys(
    step: Step, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Mapping[Wire, Any]
) -> Wire | None:
    if isinstance(layer, keras.layers.Attention):
        args = keras.tree.flatten(args[:1] or kwargs.get("inputs"))
    given = dict(zip(("query", "value"), args, strict=False)) | dict(kwargs)
    if (value := given.get("value")) is None:
        return None
    if value is given.get("query"):
        return query_of(step)
    return next((wire for wire in step.operands if tensors.get(wire) is value), None)


def _by_head(scores: Any, layer: Any, softmax: Any | None) -> Any:
    """Of the first row: heads by queries by keys. Attention over an image has two axes for each of those."""
    axes = len(softmax.axis) if softmax and isinstance(softmax.axis, Sequence) else 1
    scores = scores[0]
    while isinstance(layer, _WITH_HEADS) and len(scores.shape) > 2 * axes + 1:  # Axes that it does not attend over.
        scores = scores[0]
    return ops.reshape(scores, (-1, math.prod(scores.shape[-2 * axes : -axes]), math.prod(scores.shape[-axes:])))
