"""Recurrent layers and their wrappers."""

from dataclasses import replace
from functools import partial

from regraft.weights.channels.layouts import Axes, Fixed, Layout, grid, joined
from regraft.weights.channels.rules.linear import window_of
from regraft.weights.channels.site import Reads, Site


def cell(layer: Site, gates: int) -> list[Axes]:
    """The weights of one step. Its outputs are those of the layer that runs it."""
    units = layer.width("units")
    columns = grid(Fixed(gates), units)
    layer.weight("kernel", Reads(layer.x[-1]), columns)
    layer.weight("recurrent_kernel", Reads(units), columns)
    layer.weight("bias", *([Fixed(2)] if layer.settings.get("reset_after") else []), columns)
    layer.projects(0, "kernel", "bias")
    return _outputs(layer, -1, units)


def convolutional(layer: Site) -> list[Axes]:
    axis, window = window_of(layer)
    units = layer.width("filters")
    columns = grid(Fixed(4), units)
    layer.weight("kernel", *window, Reads(layer.x[axis]), columns)
    within_state = [replace(each, stride=1, dilation=1, padding="same") for each in window]
    layer.weight("recurrent_kernel", *within_state, Reads(units), columns)
    layer.weight("bias", columns)
    return _outputs(layer, axis, units)


def _outputs(layer: Site, axis: int, units: Layout) -> list[Axes]:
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


def bidirectional(layer: Site) -> list[Axes]:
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


def time_distributed(layer: Site) -> list[Axes]:
    x, shape = layer.x, layer.shapes[0]
    (axes,) = layer.wrapped("layer", operands=[(x[0], *x[2:])], shapes=[(shape[0], *shape[2:])])
    return [(*x[:2], *axes[1:])]


RULES = {
    "SimpleRNN SimpleRNNCell": partial(cell, gates=1),
    "GRU GRUCell": partial(cell, gates=3),
    "LSTM LSTMCell": partial(cell, gates=4),
    "RNN": lambda layer: layer.wrapped("cell"),
    "ConvLSTM1D ConvLSTM2D ConvLSTM3D": convolutional,
    "Bidirectional": bidirectional,
    "TimeDistributed": time_distributed,
}
