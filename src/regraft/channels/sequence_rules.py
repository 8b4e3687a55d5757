"""Rules for recurrent layers and their wrappers, attention and products of tensors."""

import math
from dataclasses import replace
from functools import partial

from regraft.channels.axes import Axes, Fixed, Layout, grid, joined, size_of
from regraft.channels.linear_rules import window_of
from regraft.channels.rule_context import Reads, Recurrence, RuleContext, RuleMismatch
from regraft.graph.flat_graph import Wire
from regraft.graph.structure import setting_at

_ARGUMENTS = ("query", "value", "key")


def cell(layer: RuleContext, gates: int) -> list[Axes]:
    """The weights of one step. Its outputs are those of the layer that runs it."""
    units = layer.width("units")
    columns = grid(Fixed(gates), units)
    layer.weight("kernel", Reads(layer.x[-1]), columns)
    layer.weight("recurrent_kernel", Reads(units), columns)
    layer.weight("bias", *([Fixed(2)] if layer.settings.get("reset_after") else []), columns)
    layer.projects(0, "kernel", "bias", recurrence=_recurrence(layer, gates))
    return _outputs(layer, -1, units)


def _recurrence(layer: RuleContext, gates: int) -> Recurrence | None:
    """None with an activation of the user's."""
    first, second = (layer.settings.get(name) or "linear" for name in ("activation", "recurrent_activation"))
    if not (isinstance(first, str) and isinstance(second, str)):
        return None
    holders = layer.within, layer.within[:-2]  # A cell's direction is that of the RNN that runs it.
    go_backwards = any(setting_at(layer.step.node.settings, (*path, "go_backwards")) for path in holders)
    reset_after = bool(layer.settings.get("reset_after"))
    return Recurrence(f"{layer.prefix}recurrent_kernel", gates, first, second, reset_after, go_backwards)


def convolutional(layer: RuleContext) -> list[Axes]:
    axis, window = window_of(layer)
    units = layer.width("filters")
    columns = grid(Fixed(4), units)
    layer.weight("kernel", *window, Reads(layer.x[axis]), columns)
    within_state = [replace(each, stride=1, dilation=1, padding="same") for each in window]
    layer.weight("recurrent_kernel", *within_state, Reads(units), columns)
    layer.weight("bias", columns)
    return _outputs(layer, axis, units)


def _outputs(layer: RuleContext, axis: int, units: Layout) -> list[Axes]:
    layer.slides_over(*(layout for at, layout in enumerate(layer.x) if at not in (0, axis % len(layer.x))))
    for state in layer.operands[1:]:
        layer.tie(units, state[axis])
    outputs = []
    for shape in layer.shapes:
        axes: list[Layout] = [Fixed(size) for size in shape]
        if len(shape) == len(layer.x):
            axes[1] = layer.x[1]
        axes[axis] = units
        outputs.append(tuple(axes))
    return outputs


def bidirectional(layer: RuleContext) -> list[Axes]:
    mode, states = layer.settings["merge_mode"], layer.operands[1:]
    main = 2 if mode is None else 1
    shapes = [layer.shapes[0], *layer.shapes[main:][: (len(layer.shapes) - main) // 2]]
    halves = states[: len(states) // 2], states[len(states) // 2 :]
    forward = layer.wrapped("layer", "forward", operands=[layer.x, *halves[0]], shapes=shapes)
    backward = layer.wrapped("backward_layer", "backward", operands=[layer.x, *halves[1]], shapes=shapes)
    if mode is None:
        merged = [forward[0], backward[0]]
    elif mode == "concat":
        merged = [(*forward[0][:-1], joined(forward[0][-1], backward[0][-1]))]
    else:
        layer.tie(forward[0][-1], backward[0][-1])
        merged = forward[:1]
    return [*merged, *forward[1:], *backward[1:]]


def time_distributed(layer: RuleContext) -> list[Axes]:
    x, shape = layer.x, layer.shapes[0]
    (axes,) = layer.wrapped("layer", operands=[(x[0], *x[2:])], shapes=[(shape[0], *shape[2:])])
    return [(*x[:2], *axes[1:])]


def multi_head(layer: RuleContext) -> list[Axes]:
    heads, keys = layer.width("num_heads", name="heads"), layer.width("key_dim", name="keys")
    values = layer.width("value_dim", name="values") if layer.settings["value_dim"] else keys
    return _attention(layer, heads, heads, keys, values)


def grouped_query(layer: RuleContext) -> list[Axes]:
    shared, keys = layer.width("num_key_value_heads", name="heads"), layer.width("head_dim", name="keys")
    heads = grid(shared, layer.units("queries", layer.settings["num_query_heads"] // shared.size))
    layer.setting(("num_query_heads",), heads, chosen=True)
    return _attention(layer, heads, shared, keys, keys)


def _attention(layer: RuleContext, heads: Layout, shared: Layout, keys: Layout, values: Layout) -> list[Axes]:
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


def by_dot_product(layer: RuleContext) -> list[Axes]:
    query, value, *rest = layer.operands
    key = rest[0] if rest else value
    layer.tie(query[-1], key[-1])
    layer.mixes(query[-1])
    layer.slides_over(query[1], value[1])
    for path, spec in layer.variables.items():
        if spec.is_weight and spec.shape:
            layer.weight(path, query[-1])
    return [(*query[:-1], value[-1]), *(tuple(map(Fixed, shape)) for shape in layer.shapes[1:])]


def dot(layer: RuleContext) -> list[Axes]:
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


def einsum(layer: RuleContext, subscripts: str | None = None) -> list[Axes]:
    given, made = (subscripts or layer.settings["subscripts"]).replace(" ", "").split("->")
    elided = "".join(map(chr, range(0x100, 0x100 + len(layer.shapes[0]) - len(made.replace("...", "")))))
    layouts: dict[str, Layout] = {}
    for term, axes in zip(given.split(","), layer.operands, strict=True):
        spare = len(axes) - len(term.replace("...", ""))
        for letter, layout in zip(term.replace("...", elided[len(elided) - spare :]), axes, strict=True):
            if layouts.setdefault(letter, layout) != layout and size_of(layout):
                layer.tie(layouts[letter], layout)
    made = made.replace("...", elided)
    for letter in (each for each in layouts if each not in made):
        # Where there is an axis of heads, a new width is to bring more of those, which changes no score.
        (layer.slides_over if len(layer.x) > 3 else layer.mixes)(layouts[letter])
    return [tuple(layouts[letter] for letter in made)]


def dot_product_attention(layer: RuleContext) -> list[Axes]:
    query, key, value = layer.operands
    if not size_of(key[2]):
        raise RuleMismatch
    layer.tie(key[2], value[2])
    layer.tie(query[2], grid(key[2], Fixed(size_of(query[2]) // size_of(key[2]))))
    layer.slides_over(query[1], key[1], query[3], key[3])
    return [(*query[:3], value[3])]


RULES = {
    "SimpleRNN SimpleRNNCell": partial(cell, gates=1),
    "GRU GRUCell": partial(cell, gates=3),
    "LSTM LSTMCell": partial(cell, gates=4),
    "RNN": lambda layer: layer.wrapped("cell"),
    "ConvLSTM1D ConvLSTM2D ConvLSTM3D": convolutional,
    "Bidirectional": bidirectional,
    "TimeDistributed": time_distributed,
    "MultiHeadAttention": multi_head,
    "GroupedQueryAttention GroupQueryAttention": grouped_query,
    "Attention AdditiveAttention": by_dot_product,
    "Dot": dot,
    "Einsum": einsum,
    "Matmul": partial(einsum, subscripts="...ij,...jk->...ik"),
    "DotProductAttention": dot_product_attention,
}
