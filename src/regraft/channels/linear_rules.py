"""Rules for dense layers, convolutions and embeddings."""

import string

from regraft.channels.axes import Axes, Fixed, KernelAxis, Layout, grid, size_of
from regraft.channels.elementwise_rules import activated
from regraft.channels.rule_context import Reads, RuleContext, RuleMismatch


def dense(layer: RuleContext) -> list[Axes]:
    units = layer.width("units")
    layer.weight("kernel", Reads(layer.x[-1]), units)
    layer.weight("bias", units)
    layer.projects(0, "kernel", "bias")
    return activated(layer, (*layer.x[:-1], units))


def einsum_letters(equation: str, rank: int) -> list[str]:
    """Those of an input of that rank, the kernel and the output, with further letters in the place of "..."."""
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    elided = rank - len(equation.partition(",")[0].replace("...", ""))
    return equation.replace("...", spare[:elided]).replace("->", ",").split(",")


def einsum_dense(layer: RuleContext) -> list[Axes]:
    equation = layer.settings["equation"]
    given, kernel, made = einsum_letters(equation, len(layer.x))
    layouts = dict(zip(given, layer.x, strict=True))
    listed = [letter for letter in made if letter in equation][-len(layer.settings["output_shape"]) :]
    for index, letter in enumerate(listed):
        if letter not in layouts:
            layouts[letter] = layer.width("output_shape", index, name=letter)
        elif layer.settings["output_shape"][index] is not None:
            layer.setting(("output_shape", index), layouts[letter])
    layer.weight("kernel", *(layouts[letter] if letter in made else Reads(layouts[letter]) for letter in kernel))
    if biased := layer.settings["bias_axes"]:
        first = min(made.index(letter) for letter in biased)
        letters = [letter for letter in made[first:] if letter in equation or not equation.endswith("...")]
        layer.weight("bias", *(layouts[letter] if letter in biased else Fixed(1) for letter in letters))
    if made == given[:-1] + kernel[1:] and kernel[0] == given[-1] and set(biased or kernel[1:]) == set(kernel[1:]):
        layer.projects(0, "kernel", "bias")
    return activated(layer, tuple(layouts[letter] for letter in made))


def embedding(layer: RuleContext) -> list[Axes]:
    rows, units = layer.width("input_dim", name="rows"), layer.width("output_dim")
    layer.keeps_order(rows)
    layer.weight("embeddings", rows, units)
    return [(*layer.x, units)]


def convolution(layer: RuleContext) -> list[Axes]:
    axis, window = window_of(layer)
    channels, groups, filters = layer.x[axis], layer.settings.get("groups", 1), layer.settings["filters"]
    made: Layout
    if groups == 1:
        made = layer.width("filters")
        layer.weight("kernel", *window, Reads(channels), made)
        layer.projects(0, "kernel", "bias", axis=axis, window=window)
    elif groups == size_of(channels):
        made = grid(channels, layer.units("multiplier", filters // groups, minor=True))
        layer.setting(("groups",), channels)
        layer.weight("kernel", *window, Fixed(1), made)
    else:
        read = layer.units("read by a group", size_of(channels) // groups)
        made = grid(Fixed(groups), layer.units("made by a group", filters // groups))
        layer.tie(channels, grid(Fixed(groups), read))
        layer.weight("kernel", *window, Reads(read), made)
    layer.setting(("filters",), made, chosen=True)
    layer.weight("bias", made)
    return activated(layer, layer.moved(axis, made))


def transposed(layer: RuleContext) -> list[Axes]:
    axis, window = window_of(layer, transposed=True)
    made = layer.width("filters")
    layer.weight("kernel", *window, made, Reads(layer.x[axis]))
    layer.weight("bias", made)
    if layer.settings.get("output_padding") is None:
        layer.projects(0, "kernel", "bias", axis=axis, window=window)
    return activated(layer, layer.moved(axis, made))


def depthwise(layer: RuleContext) -> list[Axes]:
    axis, window = window_of(layer)
    multiplier = layer.width("depth_multiplier", name="multiplier", minor=True)
    layer.weight("kernel", *window, layer.x[axis], multiplier)
    layer.weight("bias", made := grid(layer.x[axis], multiplier))
    return activated(layer, layer.moved(axis, made))


def separable(layer: RuleContext) -> list[Axes]:
    axis, window = window_of(layer)
    multiplier, made = layer.width("depth_multiplier", name="multiplier", minor=True), layer.width("filters")
    layer.weight("depthwise_kernel", *window, layer.x[axis], multiplier)
    layer.weight("pointwise_kernel", *(Fixed(1) for _ in window), Reads(grid(layer.x[axis], multiplier)), made)
    layer.weight("bias", made)
    layer.projects(0, "pointwise_kernel", "bias", axis=axis, window=window, depthwise="depthwise_kernel")
    return activated(layer, layer.moved(axis, made))


def spectral(layer: RuleContext) -> list[Axes]:
    outputs = layer.wrapped("layer")
    kernel = layer.found.weights.get("kernel") or layer.found.weights.get("embeddings")
    if kernel is None:
        raise RuleMismatch
    layer.weight(
        "vector_u", Fixed(1), kernel.axes[-1].layout if isinstance(kernel.axes[-1], Reads) else kernel.axes[-1]
    )
    layer.found.projections.clear()  # The next training step would scale a solved kernel down again.
    return outputs


def window_of(layer: RuleContext, *, transposed: bool = False) -> tuple[int, tuple[KernelAxis, ...]]:
    """A convolution's axis of channels, and the axes of its kernel."""
    settings = layer.settings
    rank = len(settings["kernel_size"])
    first = settings["data_format"] == "channels_first"
    extents = layer.x[-rank:] if first else layer.x[-rank - 1 : -1]
    each = zip(settings["kernel_size"], settings["strides"], settings["dilation_rate"], extents, strict=True)
    window = tuple(KernelAxis(k, s, d, settings["padding"], transposed, size_of(extent)) for k, s, d, extent in each)
    return -rank - 1 if first else -1, window


RULES = {
    "Dense": dense,
    "EinsumDense": einsum_dense,
    "Embedding": embedding,
    "Conv1D Conv2D Conv3D": convolution,
    "Conv1DTranspose Conv2DTranspose Conv3DTranspose": transposed,
    "DepthwiseConv1D DepthwiseConv2D": depthwise,
    "SeparableConv1D SeparableConv2D": separable,
    "SpectralNormalization": spectral,
}
