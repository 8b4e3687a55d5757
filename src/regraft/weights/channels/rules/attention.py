"""Attention, and the dot product."""

import math

from regraft.graph.flat import Wire
from regraft.weights.channels.layouts import Axes, Fixed, Layout, grid, size_of
from regraft.weights.channels.site import Reads, Site

_ARGUMENTS = ("query", "value", "key")


def multi_head(site: Site) -> list[Axes]:
    heads, keys = site.width("num_heads", name="heads"), site.width("key_dim", name="keys")
    values = site.width("value_dim", name="values") if site.settings["value_dim"] else keys
    return _attention(site, heads, heads, keys, values)


def grouped_query(site: Site) -> list[Axes]:
    shared, keys = site.width("num_key_value_heads", name="heads"), site.width("head_dim", name="keys")
    heads = grid(shared, site.units("queries", site.settings["num_query_heads"] // shared.size))
    site.setting(("num_query_heads",), heads, chosen=True)
    return _attention(site, heads, shared, keys, keys)


def _attention(site: Site, heads: Layout, shared: Layout, keys: Layout, values: Layout) -> list[Axes]:
    call = {**dict(zip(_ARGUMENTS, site.step.args, strict=False)), **site.step.kwargs}
    given = {name: site.step.operands.index(call[name]) for name in _ARGUMENTS if isinstance(call.get(name), Wire)}
    given = {"key": given["value"], "gate": given["query"], **given}
    # Scores are divided by the root of key_dim. A new entry of a key is zero, so that it adds nothing to them.
    columns = {"query": (heads, keys), "key": (shared, Reads(keys)), "value": (shared, values), "gate": (heads, values)}
    for name, axes in columns.items():
        x, gain = site.operands[given[name]], math.sqrt(size_of(keys)) if name == "query" else 1.0
        site.slides_over(*x[1:-1])
        site.weight(f"{name}/kernel", Reads(x[-1]), *axes, gain=gain)
        site.weight(f"{name}/bias", *axes, gain=gain)
        site.projects(given[name], f"{name}/kernel", f"{name}/bias")
    query, wanted = site.operands[given["query"]], site.settings.get("output_shape")
    if isinstance(wanted, list):
        made = [site.width("output_shape", axis, name=f"output {axis}") for axis in range(len(wanted))]
    else:
        made = [site.width("output_shape", name="output 0")] if wanted else []
    last: list[Layout] = [*made] or [query[-1]]
    site.weight("attention_output/kernel", Reads(heads), Reads(values), *last)
    site.weight("attention_output/bias", *last)
    scores = [(query[0], heads, *map(Fixed, shape[2:])) for shape in site.shapes[1:]]
    return [(*query[:-1], *last), *scores]


def by_dot_product(site: Site) -> list[Axes]:
    query, value, *rest = site.operands
    key = rest[0] if rest else value
    site.tie(query[-1], key[-1])
    site.mixes(query[-1])
    site.slides_over(query[1], value[1])
    for path, spec in site.variables.items():
        if spec.is_weight and spec.shape:
            site.weight(path, query[-1])
    return [(*query[:-1], value[-1]), *(tuple(map(Fixed, shape)) for shape in site.shapes[1:])]


def dot(site: Site) -> list[Axes]:
    axes = site.settings["axes"]
    summed = [
        axis % len(x) for axis, x in zip([axes] * 2 if isinstance(axes, int) else axes, site.operands, strict=True)
    ]
    pair = [x[axis] for axis, x in zip(summed, site.operands, strict=True)]
    site.tie(*pair)
    site.mixes(*pair)
    left = [
        each for axis, x in zip(summed, site.operands, strict=True) for at, each in enumerate(x) if at not in (0, axis)
    ]
    return [(site.x[0], *(left or [Fixed(1)]))]


RULES = {
    "MultiHeadAttention": multi_head,
    "GroupedQueryAttention GroupQueryAttention": grouped_query,
    "Attention AdditiveAttention": by_dot_product,
    "Dot": dot,
}
