"""Rules for layers that keep each channel in its place, as normalisation does, and the guess for those with none."""

from regraft.channels.axes import Axes, Fixed, Layout, grid, size_of
from regraft.channels.rule_context import RuleContext, RuleMismatch
from regraft.graph.shapes import sizes_agree

IDLE = (
    "Identity Dropout AlphaDropout GaussianDropout GaussianNoise ActivityRegularization StochasticDepth "
    "SpatialDropout1D SpatialDropout2D SpatialDropout3D"
)
"""The layers that give their input back unchanged, except in training."""
AUGMENTATIONS = (
    "AugMix CutMix MixUp RandAugment RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast "
    "RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert "
    "RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness RandomShear "
    "RandomTranslation RandomZoom Solarization"
)
"""So do these, of images."""

_ACROSS_CHANNELS = ("softmax", "log_softmax", "sparsemax")


def activated(layer: RuleContext, axes: Axes) -> list[Axes]:
    """The one output of a layer that ends with its `activation`."""
    activation = layer.settings.get("activation")
    if activation in _ACROSS_CHANNELS:
        layer.mixes(axes[-1])
    elif isinstance(activation, dict):  # The user's function, or a layer.
        layer.found.guessed = True
        layer.mixes(*axes)
    return [axes]


def unchanged(layer: RuleContext) -> list[Axes]:
    for axis, size in enumerate(layer.settings.get("noise_shape") or ()):
        if size not in (None, 1) and len(layer.settings["noise_shape"]) == len(layer.x):
            layer.setting(("noise_shape", axis), layer.x[axis])
    return activated(layer, layer.x) if len(layer.shapes) == 1 else list(layer.operands)


def across(layer: RuleContext) -> list[Axes]:
    layer.mixes(*(layer.x[axis] for axis in axes_named(layer, layer.settings.get("axis", -1))))
    return [layer.x]


def broadcast(layer: RuleContext) -> list[Axes]:
    """Ties the operands together, wherever one is not stretched to fit another."""
    axes: list[Layout] = []
    for back, size in enumerate(reversed(layer.shapes[0][1:]), start=1):
        given = [operand[-back] for operand in layer.operands if back < len(operand)]
        first, *others = [layout for layout in given if size_of(layout) == (size or 0)] or [Fixed(size)]
        for other in others:
            layer.tie(first, other)
        stretched = [layout for layout in given if size_of(layout) == 1 != size and not isinstance(layout, Fixed)]
        layer.found.stretched += stretched
        layer.mixes(*stretched)
        axes.insert(0, first)
    return [(layer.x[0], *axes)]


def rescaling(layer: RuleContext) -> list[Axes]:
    _per_channel_constants(layer, scale=1.0, offset=0.0)
    return [layer.x]


def prelu(layer: RuleContext) -> list[Axes]:
    shared = layer.settings["shared_axes"] or ()
    layer.weight("alpha", *(Fixed(1) if axis in shared else layer.x[axis] for axis in range(1, len(layer.x))))
    return [layer.x]


def layer_scale(layer: RuleContext) -> list[Axes]:
    if len(layer.variables) != 1:
        raise RuleMismatch
    layer.setting(("projection_dim",), layer.x[-1])
    layer.weight(next(iter(layer.variables)), layer.x[-1])
    return [layer.x]


def per_channel(layer: RuleContext) -> list[Axes]:
    """Each weight has an entry for each channel of the setting `axis`."""
    named = axes_named(layer, layer.settings["axis"]) if layer.settings["axis"] is not None else []
    axes = [layer.x[axis] for axis in named]
    for path, spec in layer.variables.items():
        if spec.is_weight and spec.shape:
            spread = [layout if axis in named else Fixed(1) for axis, layout in enumerate(layer.x)]
            layer.weight(path, *(axes if len(spec.shape) == len(axes) else spread))
    return [layer.x]


def adapted(layer: RuleContext) -> list[Axes]:
    _per_channel_constants(layer, mean=0.0, variance=1.0)
    return per_channel(layer)


def across_channels(layer: RuleContext) -> list[Axes]:
    layer.mixes(*(layer.x[axis] for axis in axes_named(layer, layer.settings["axis"])))
    return per_channel(layer)


def in_groups(layer: RuleContext) -> list[Axes]:
    """Whole groups come and go if the width allows it, since that leaves the other groups as they are."""
    channels, count = layer.x[layer.settings["axis"]], layer.settings["groups"]
    layer.slides_over(*(layout for layout in layer.x[1:] if layout is not channels))
    if count != -1:
        groups, each = (
            layer.units("groups", count),
            layer.units("in a group", size_of(channels) // count, minor=True, steady=True),
        )
        if layer.tie(channels, grid(groups, each)):
            layer.setting(("groups",), groups)
            layer.mixes(each)
    return per_channel(layer)


def guess(layer: RuleContext) -> list[Axes]:
    """Takes an axis that keeps its size to keep its channels."""
    layer.found.guessed = True
    layer.mixes(*(layout for operand in layer.operands for layout in operand[1:]))
    outputs = []
    for index, shape in enumerate(layer.shapes):
        alike = [axes for axes in layer.operands if sizes_agree([size_of(each) or None for each in axes], shape)]
        if len(alike) == len(layer.operands) > 1 and not layer.variables:
            for other in alike[1:]:
                for pair in zip(alike[0][1:], other[1:], strict=True):
                    layer.ties.tie(*pair)
        x = alike[0] if alike else layer.x
        sources = (
            x if len(x) == len(shape) else [x[-1] if x and at == len(shape) - 1 else None for at in range(len(shape))]
        )
        outputs.append(
            tuple(
                source if source and size_of(source) == size else layer.opaque(index, axis)
                for axis, (source, size) in enumerate(zip(sources, shape, strict=True))
            )
        )
    return outputs


def axes_named(layer: RuleContext, axis: int | list[int] | None) -> list[int]:
    """A setting such as `axis`, as numbers from 0 up."""
    rank = len(layer.x)
    return list(range(rank)) if axis is None else [each % rank for each in ([axis] if isinstance(axis, int) else axis)]


def _per_channel_constants(layer: RuleContext, **fillers: float) -> None:
    for key, filler in fillers.items():
        values = layer.settings.get(key)
        if isinstance(values, list) and len(values) == size_of(layer.x[-1]) and not isinstance(values[0], list):
            layer.setting((key,), layer.x[-1], filler=filler)
            layer.keeps_order(layer.x[-1])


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
    "BatchNormalization": per_channel,
    "Normalization": adapted,
    "LayerNormalization RMSNormalization": across_channels,
    "GroupNormalization": in_groups,
}
