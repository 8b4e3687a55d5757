"""Layers and operations that keep each channel in its place, and the guess for those that have no rule."""

from regraft.graph.shapes import sizes_agree
from regraft.weights.channels.layouts import Axes, Fixed, Layout, size_of
from regraft.weights.channels.site import NoFit, Site

IDLE = "Identity Dropout AlphaDropout GaussianDropout GaussianNoise ActivityRegularization StochasticDepth"
IDLE += " SpatialDropout1D SpatialDropout2D SpatialDropout3D"
"""The layers that give their input back unchanged, except in training."""
AUGMENTATIONS = (
    "AugMix CutMix MixUp RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast"
)
AUGMENTATIONS += (
    " RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert"
)
AUGMENTATIONS += " RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear"
AUGMENTATIONS += " RandomTranslation RandomZoom Solarization"
"""So do these, of images."""

_ACROSS_CHANNELS = ("softmax", "log_softmax", "sparsemax")


def activated(site: Site, axes: Axes) -> list[Axes]:
    activation = site.settings.get("activation")
    if activation in _ACROSS_CHANNELS:
        site.mixes(axes[-1])
    elif isinstance(activation, dict):  # The user's function, or a layer.
        site.found.guessed = True
        site.mixes(*axes)
    return [axes]


def unchanged(site: Site) -> list[Axes]:
    for axis, size in enumerate(site.settings.get("noise_shape") or ()):
        if size not in (None, 1) and len(site.settings["noise_shape"]) == len(site.x):
            site.setting(("noise_shape", axis), site.x[axis])
    return activated(site, site.x) if len(site.shapes) == 1 else list(site.operands)


def across(site: Site) -> list[Axes]:
    site.mixes(*(site.x[axis] for axis in axes_named(site, site.settings.get("axis", -1))))
    return [site.x]


def broadcast(site: Site) -> list[Axes]:
    """Ties the operands together, wherever one is not stretched to fit another."""
    axes: list[Layout] = []
    for back, size in enumerate(reversed(site.shapes[0][1:]), start=1):
        given = [operand[-back] for operand in site.operands if back < len(operand)]
        first, *others = [layout for layout in given if size_of(layout) == (size or 0)] or [Fixed(size)]
        for other in others:
            site.tie(first, other)
        stretched = [layout for layout in given if size_of(layout) == 1 != size and not isinstance(layout, Fixed)]
        site.found.stretched += stretched
        site.mixes(*stretched)
        axes.insert(0, first)
    return [(site.x[0], *axes)]


def per_channel_constants(site: Site, **fillers: float) -> None:
    for key, filler in fillers.items():
        values = site.settings.get(key)
        if isinstance(values, list) and len(values) == size_of(site.x[-1]) and not isinstance(values[0], list):
            site.setting((key,), site.x[-1], filler=filler)
            site.keeps_order(site.x[-1])


def rescaling(site: Site) -> list[Axes]:
    per_channel_constants(site, scale=1.0, offset=0.0)
    return [site.x]


def prelu(site: Site) -> list[Axes]:
    shared = site.settings["shared_axes"] or ()
    site.weight("alpha", *(Fixed(1) if axis in shared else site.x[axis] for axis in range(1, len(site.x))))
    return [site.x]


def layer_scale(site: Site) -> list[Axes]:
    if len(site.variables) != 1:
        raise NoFit
    site.setting(("projection_dim",), site.x[-1])
    site.weight(next(iter(site.variables)), site.x[-1])
    return [site.x]


def guess(site: Site) -> list[Axes]:
    """Takes an axis that keeps its size to keep its channels."""
    site.found.guessed = True
    site.mixes(*(layout for operand in site.operands for layout in operand[1:]))
    outputs = []
    for index, shape in enumerate(site.shapes):
        alike = [axes for axes in site.operands if sizes_agree([size_of(each) or None for each in axes], shape)]
        if len(alike) == len(site.operands) > 1 and not site.variables:
            for other in alike[1:]:
                for pair in zip(alike[0][1:], other[1:], strict=True):
                    site.ties.tie(*pair)
        x = alike[0] if alike else site.x
        sources = (
            x if len(x) == len(shape) else [x[-1] if x and at == len(shape) - 1 else None for at in range(len(shape))]
        )
        outputs.append(
            tuple(
                source if source and size_of(source) == size else site.opaque(index, axis)
                for axis, (source, size) in enumerate(zip(sources, shape, strict=True))
            )
        )
    return outputs


def axes_named(site: Site, axis: int | list[int] | None) -> list[int]:
    """A setting such as `axis`, as numbers from 0 up."""
    rank = len(site.x)
    return list(range(rank)) if axis is None else [each % rank for each in ([axis] if isinstance(axis, int) else axis)]


RULES = {
    f"{IDLE} Activation ReLU LeakyReLU ELU": unchanged,
    "Abs Absolute Cast Ceil Celu Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSilu HardTanh LeakyRelu Log Log1p "
    "LogSigmoid Negative Reciprocal Relu Relu6 Round Rsqrt Selu Sigmoid Sign Silu Sin Softplus Softsign Sqrt Square "
    "StopGradient Tanh": unchanged,
    "Softmax LogSoftmax Masking UnitNormalization Normalize": across,
    "Add Subtract Multiply Maximum Minimum CustomScaleLayer": broadcast,
    "Divide TrueDivide Power Where Equal NotEqual Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr": broadcast,
    "Rescaling": rescaling,
    "PReLU": prelu,
    "LayerScale": layer_scale,
}
