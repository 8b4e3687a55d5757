"""Dense layers, convolutions and embeddings."""

import string

from regraft.weights.channels.layouts import Axes, Fixed, Layout, grid, size_of
from regraft.weights.channels.rules.elementwise import activated
from regraft.weights.channels.site import NoFit, Reads, Site
from regraft.weights.channels.taps import Taps


def dense(site: Site) -> list[Axes]:
    units = site.width("units")
    site.weight("kernel", Reads(site.x[-1]), units)
    site.weight("bias", units)
    site.projects(0, "kernel", "bias")
    return activated(site, (*site.x[:-1], units))


def einsum_dense(site: Site) -> list[Axes]:
    equation = site.settings["equation"]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    elided = len(site.x) - len(equation.partition(",")[0].replace("...", ""))
    given, kernel, made = equation.replace("...", spare[:elided]).replace("->", ",").split(",")
    layouts = dict(zip(given, site.x, strict=True))
    listed = [letter for letter in made if letter not in spare[:elided]][-len(site.settings["output_shape"]) :]
    for index, letter in enumerate(listed):
        if letter not in layouts:
            layouts[letter] = site.width("output_shape", index, name=letter)
        elif site.settings["output_shape"][index] is not None:
            site.setting(("output_shape", index), layouts[letter])
    site.weight("kernel", *(layouts[letter] if letter in made else Reads(layouts[letter]) for letter in kernel))
    if biased := site.settings["bias_axes"]:
        first = min(made.index(letter) for letter in biased)
        letters = [letter for letter in made[first:] if letter not in spare[:elided] or not equation.endswith("...")]
        site.weight("bias", *(layouts[letter] if letter in biased else Fixed(1) for letter in letters))
    if made == given[:-1] + kernel[1:] and kernel[0] == given[-1] and set(biased or kernel[1:]) == set(kernel[1:]):
        site.projects(0, "kernel", "bias")
    return activated(site, tuple(layouts[letter] for letter in made))


def embedding(site: Site) -> list[Axes]:
    rows, units = site.width("input_dim", name="rows"), site.width("output_dim")
    site.keeps_order(rows)
    site.weight("embeddings", rows, units)
    return [(*site.x, units)]


def convolution(site: Site) -> list[Axes]:
    axis, window = window_of(site)
    channels, groups, filters = site.x[axis], site.settings.get("groups", 1), site.settings["filters"]
    made: Layout
    if groups == 1:
        made = site.width("filters")
        site.weight("kernel", *window, Reads(channels), made)
        site.projects(0, "kernel", "bias", axis=axis, window=window)
    elif groups == size_of(channels):
        made = grid(channels, site.units("multiplier", filters // groups, minor=True))
        site.setting(("groups",), channels)
        site.weight("kernel", *window, Fixed(1), made)
    else:
        read = site.units("read by a group", size_of(channels) // groups)
        made = grid(Fixed(groups), site.units("made by a group", filters // groups))
        site.tie(channels, grid(Fixed(groups), read))
        site.weight("kernel", *window, Reads(read), made)
    site.setting(("filters",), made, chosen=True)
    site.weight("bias", made)
    return activated(site, site.moved(axis, made))


def transposed(site: Site) -> list[Axes]:
    axis, window = window_of(site, transposed=True)
    made = site.width("filters")
    site.weight("kernel", *window, made, Reads(site.x[axis]))
    site.weight("bias", made)
    if site.settings.get("output_padding") is None:
        site.projects(0, "kernel", "bias", axis=axis, window=window)
    return activated(site, site.moved(axis, made))


def depthwise(site: Site) -> list[Axes]:
    axis, window = window_of(site)
    multiplier = site.width("depth_multiplier", name="multiplier", minor=True)
    site.weight("kernel", *window, site.x[axis], multiplier)
    site.weight("bias", made := grid(site.x[axis], multiplier))
    return activated(site, site.moved(axis, made))


def separable(site: Site) -> list[Axes]:
    axis, window = window_of(site)
    multiplier, made = site.width("depth_multiplier", name="multiplier", minor=True), site.width("filters")
    site.weight("depthwise_kernel", *window, site.x[axis], multiplier)
    site.weight("pointwise_kernel", *(Fixed(1) for _ in window), Reads(grid(site.x[axis], multiplier)), made)
    site.weight("bias", made)
    site.projects(0, "pointwise_kernel", "bias", axis=axis, window=window, depthwise="depthwise_kernel")
    return activated(site, site.moved(axis, made))


def spectral(site: Site) -> list[Axes]:
    outputs = site.wrapped("layer")
    kernel = site.found.weights.get("kernel") or site.found.weights.get("embeddings")
    if kernel is None:
        raise NoFit
    site.weight("vector_u", Fixed(1), kernel.axes[-1].layout if isinstance(kernel.axes[-1], Reads) else kernel.axes[-1])
    site.found.projections.clear()  # The next training step would scale a solved kernel down again.
    return outputs


def window_of(site: Site, *, transposed: bool = False) -> tuple[int, tuple[Taps, ...]]:
    """A convolution's axis of channels, and its taps."""
    settings = site.settings
    rank = len(settings["kernel_size"])
    first = settings["data_format"] == "channels_first"
    extents = site.x[-rank:] if first else site.x[-rank - 1 : -1]
    each = zip(settings["kernel_size"], settings["strides"], settings["dilation_rate"], extents, strict=True)
    window = tuple(Taps(k, s, d, settings["padding"], transposed, size_of(extent)) for k, s, d, extent in each)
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
