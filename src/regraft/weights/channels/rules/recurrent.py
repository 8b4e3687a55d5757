"""Recurrent layers and their wrappers."""

from dataclasses import replace
from functools import partial

from regraft.weights.channels.layouts import Axes, Fixed, Layout, grid, joined
from regraft.weights.channels.rules.linear import window_of
from regraft.weights.channels.site import Reads, Site


def cell(site: Site, gates: int) -> list[Axes]:
    """The weights of one step. Its outputs are those of the layer that runs it."""
    units = site.width("units")
    columns = grid(Fixed(gates), units)
    site.weight("kernel", Reads(site.x[-1]), columns)
    site.weight("recurrent_kernel", Reads(units), columns)
    site.weight("bias", *([Fixed(2)] if site.settings.get("reset_after") else []), columns)
    site.projects(0, "kernel", "bias")
    return _outputs(site, -1, units)


def convolutional(site: Site) -> list[Axes]:
    axis, window = window_of(site)
    units = site.width("filters")
    columns = grid(Fixed(4), units)
    site.weight("kernel", *window, Reads(site.x[axis]), columns)
    within_state = [replace(taps, stride=1, dilation=1, padding="same") for taps in window]
    site.weight("recurrent_kernel", *within_state, Reads(units), columns)
    site.weight("bias", columns)
    return _outputs(site, axis, units)


def _outputs(site: Site, axis: int, units: Layout) -> list[Axes]:
    site.slides_over(*(layout for at, layout in enumerate(site.x) if at not in (0, axis % len(site.x))))
    for state in site.operands[1:]:
        site.tie(units, state[axis])
    outputs = []
    for shape in site.shapes:
        axes: list[Layout] = [Fixed(size) for size in shape]
        if len(shape) == len(site.x):
            axes[1] = site.x[1]
        axes[axis] = units
        outputs.append(tuple(axes))
    return outputs


def bidirectional(site: Site) -> list[Axes]:
    mode, states = site.settings["merge_mode"], site.operands[1:]
    main = 2 if mode is None else 1
    shapes = [site.shapes[0], *site.shapes[main:][: (len(site.shapes) - main) // 2]]
    halves = states[: len(states) // 2], states[len(states) // 2 :]
    forward = site.wrapped("layer", "forward", operands=[site.x, *halves[0]], shapes=shapes)
    backward = site.wrapped("backward_layer", "backward", operands=[site.x, *halves[1]], shapes=shapes)
    if mode is None:
        merged = [forward[0], backward[0]]
    elif mode == "concat":
        merged = [(*forward[0][:-1], joined(forward[0][-1], backward[0][-1]))]
    else:
        site.tie(forward[0][-1], backward[0][-1])
        merged = forward[:1]
    return [*merged, *forward[1:], *backward[1:]]


def time_distributed(site: Site) -> list[Axes]:
    x, shape = site.x, site.shapes[0]
    (axes,) = site.wrapped("layer", operands=[(x[0], *x[2:])], shapes=[(shape[0], *shape[2:])])
    return [(*x[:2], *axes[1:])]


RULES = {
    "SimpleRNN SimpleRNNCell": partial(cell, gates=1),
    "GRU GRUCell": partial(cell, gates=3),
    "LSTM LSTMCell": partial(cell, gates=4),
    "RNN": lambda site: site.wrapped("cell"),
    "ConvLSTM1D ConvLSTM2D ConvLSTM3D": convolutional,
    "Bidirectional": bidirectional,
    "TimeDistributed": time_distributed,
}
