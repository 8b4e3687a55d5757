"""Attention, and the dot product."""

import math

from regraft.graph.flat import Wire
from regraft.weights.channels.layouts import Axes, Fixed, Layout, grid, size_of
from regraft.weights.channels.site import Reads, Site

_ARGUMENTS = ("query", "value", "key")


def multi_head(layer: Site) -> list[Axes]:
    heads, keys = layer.width("num_heads", name="heads"), layer.width("key_dim", name="keys")
    values = layer.width("value_dim", name="values") if layer.settings["value_dim"] else keys
    return _attention(layer, heads, heads, keys, values)


def grouped_query(layer: Site) -> list[Axes]:
    shared, keys = layer.width("num_key_value_heads", name="heads"), layer.width("head_dim", name="keys")
    heads = grid(shared, layer.units("queries", layer.settings["num_query_heads"] // shared.size))
    layer.setting(("num_query_heads",), heads, chosen=True)
    return _attention(layer, heads, shared, keys, keys)


def _attention(layer: Site, heads: Layout, shared: Layout, keys: Layout, values: Layout) -> list[Axes]:
    call = {**dict(zip(_ARGUMENTS, layer.step.args, strict=False)), **layer.step.kwargs}
    given = {name: layer.step.operands.index(call[name]) for name in _ARGUMENTS if isinstance(call.get(name), Wire)}
    given = {"key": given["value"], "gate": given["query"], **given}
    # Scores are divided by the root of key_dim. A new entry of a key is zero, so that it adds nothing to them.
    columns = {"query": (heads, keys), "key": (shared, Reads(keys)), "value": (shared, values), "gate": (heads, values)}
    for name, axes in columns.items():
        x, gain = layer.operands[given[name]], math.sqrt(size_of(keys)) if name == "query" else 1.0
        layer.slides_over(*x[1:-1])
        layer.weight(f"{name}/kernel", Reads(x[-1]), *axes, gain=gain)
        layer.weight(f"{name}/bias", *axes, gain=gain)
        layer.projects(given[name], f"{name}/kernel", f"{name}/bias")
    query, wanted = layer.operands[given["query"]], layer.settings.get("output_shape")
    if isinstance(wanted, list):
        made = [layer.width("output_shape", axis, name=f"output {axis}") for axis in range(len(wanted))]
    else:
        made = [layer.width("output_shape", name="output 0")] if wanted else []
    last: list[Layout] = [*made] or [query[-1]]
    layer.weight("attention_output/kernel", Reads(heads), Reads(values), *last)
    layer.weight("attention_output/bias", *last)
    scores = [(query[0], heads, *map(Fixed, shape[2:])) for shape in layer.shapes[1:]]
    return [(*query[:-1], *last), *scores]


def by_dot_product(layer: Site) -> list[Axes]:
    query, value, *rest = layer.operands
    key = rest[0] if rest else value
    layer.tie(query[-1], key[-1])
    layer.mixes(query[-1])
    layer.slides_over(query[1], value[1])
    for path, spec in layer.variables.items():
        if spec.is_weight and spec.shape:
            layer.weight(path, query[-1])
    return [(*query[:-1], value[-1]), *(tuple(map(Fixed, shape)) for shape in layer.shapes[1:])]


def dot(layer: Site) -> list[Axes]:
    axes = layer.settings["axes"]
    summed = [
        axis % len(x) for axis, x in zip([axes] * 2 if isinstance(axes, int) else axes, layer.operands, strict=True)
    ]
    pair = [x[axis] for axis, x in zip(summed, layer.operands, strict=True)]
    layer.tie(*pair)
    layer.mixes(*pair)
    left = [
        each for axis, x in zip(summed, layer.operands, strict=True) for at, each in enumerate(x) if at not in (0, axis)
    ]
    return [(layer.x[0], *(left or [Fixed(1)]))]


RULES = {
    "MultiHeadAttention": multi_head,
    "GroupedQueryAttention GroupQueryAttention": grouped_query,
    "Attention AdditiveAttention": by_dot_product,
    "Dot": dot,
}
