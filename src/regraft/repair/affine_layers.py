"""What a normalisation, a rescaling or a pointwise linear layer computes, and the layers that it commutes with."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from regraft.graph.flat_graph import Step
from regraft.graph.shapes import Shape
from regraft.repair.linear_maps import LinearMap, class_within, linear_maps
from regraft.weights.revision import Revision

_AVERAGING = ("AveragePooling", "UpSampling", "Cropping", "CenterCrop", "RandomCrop", "Resizing")
_REORDERING = ("Flatten", "Reshape", "Permute")
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Affine:
    """`x * scale + shift` or, with a `matrix`, `x @ matrix + shift`.

    Attributes:
        shape: That of the tensor on the side that faces the layer it is to be folded into.
        scale: Like `shift`, it has that tensor's rank, and a size of 1 on each axis along which it is the same.
        axis: The one that `matrix` is applied to, from the end.
    """

    shape: Shape
    scale: Any
    shift: Any
    matrix: LinearMap | None = None
    axis: int = -1

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    @property
    def is_identity(self) -> bool:
        """But for rounding, as a layer is that has been inserted and not trained."""
        return not self.matrix and max(np.abs(self.scale - 1).max(), np.abs(self.shift).max()) < _ROUNDING

    def equals(self, other: Affine) -> bool:
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.shift, other.shift)

    def is_only_along(self, axes: tuple[int, ...]) -> bool:
        sizes = np.broadcast_shapes(self.scale.shape, self.shift.shape)
        if self.matrix and axes != (self.axis,):
            return False
        return all(sizes[at] == 1 or at in axes for at in range(-len(sizes), 0))

    def flattened(self, axes: tuple[int, ...]) -> list[Any]:
        """The scale and the shift of each channel, where those are the `axes` in that order."""
        last, sizes = range(-len(axes), 0), [1] * (len(self.shape) - len(axes)) + [self.shape[at] or 1 for at in axes]
        return [np.broadcast_to(np.moveaxis(each, axes, last), sizes).ravel() for each in (self.scale, self.shift)]

    def with_values(self, shape: Shape, scale: Any, shift: Any) -> Affine:
        return replace(self, shape=shape, scale=_collapsed(scale, len(shape)), shift=_collapsed(shift, len(shape)))


def weight_on_host(revision: Revision, identity: int, role: str) -> Any | None:
    weight = revision.channel_layout.layer(identity).weights.get(role)
    return weight and _float64(revision.weights[identity, weight.path].variable)


def affine_of(revision: Revision, step: Step) -> Affine | None:
    """In inference. None for any other layer."""
    if revision.channel_layout.by_step[step.key].guessed or len(step.operands) != 1:
        return None
    shape, maps = step.specs[0].shape, linear_maps(revision.channel_layout, step)
    blank = Affine(shape, None, None)
    if len(maps) == 1 and maps[0].is_pointwise and maps[0].activation == "linear":
        bias, axis = weight_on_host(revision, step.node.identity, maps[0].bias), maps[0].gives[0]
        shift = 0.0 if bias is None else bias.reshape(-1, *[1] * (-axis - 1))
        return replace(blank, matrix=maps[0], axis=axis).with_values(shape, 1.0, shift)
    with np.errstate(all="ignore"):
        values = _scale_and_shift(revision, step)
    return blank.with_values(shape, *values) if values and all(np.isfinite(each).all() for each in values) else None


def moved_past(affine: Affine, step: Step, given: Shape, *, forward: bool) -> Affine | None:
    """The same map on the other side of a layer with no weights, whose input has the shape `given`.

    None unless the two give the same in either order.
    """
    name, settings = class_within(step), step.node.own_settings
    near, far = (given, step.specs[0].shape) if forward else (step.specs[0].shape, given)
    if affine.shape != near:
        return None
    if name in _REORDERING:
        return None if step.node.class_name != name else _reordered(affine, step, given, far, forward)
    keeps_constants = any(word in name for word in _AVERAGING) and not settings.get("pad_to_aspect_ratio")
    keeps_order = "MaxPooling" in name and not affine.matrix and bool((affine.scale >= 0).all())
    if not (keeps_constants or keeps_order or (name.startswith("ZeroPadding") and not affine.shifts)):
        return None
    first = 1 if step.node.class_name == name else 2
    axis, other = (first - len(each) if settings.get("data_format") == "channels_first" else -1 for each in (near, far))
    if not affine.is_only_along((axis,)):
        return None
    values = (each.reshape(-1, *[1] * (-other - 1)) for each in (affine.scale, affine.shift))
    return replace(affine, axis=other).with_values(far, *values)


def _reordered(affine: Affine, step: Step, given: Shape, far: Shape, forward: bool) -> Affine | None:
    name, settings = step.node.class_name, step.node.settings
    order = [0, *settings["dims"]] if name == "Permute" else list(range(len(given)))
    if settings.get("data_format") == "channels_first":
        order.append(order.pop(1))
    keeps_last = order[-1] == len(given) - 1
    if affine.matrix and not (forward and name == "Flatten" and order[-1] == affine.axis % len(given)):
        return None
    if None in given[1:]:
        is_known = affine.is_only_along((-1,) if keeps_last and far[-1] == affine.shape[-1] else ())
        return affine.with_values(far, affine.scale.ravel(), affine.shift.ravel()) if is_known else None
    near_sizes, far_sizes = ([1, *(size or 0 for size in shape[1:])] for shape in (affine.shape, far))
    sizes = near_sizes if forward else far_sizes
    sources = np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()
    index = (sources if forward else np.argsort(sources)).reshape(far_sizes)
    values = (np.broadcast_to(each, near_sizes).ravel()[index] for each in (affine.scale, affine.shift))
    return replace(affine, axis=-1).with_values(far, *values)


def _scale_and_shift(revision: Revision, step: Step) -> tuple[Any, Any] | None:
    name, settings, shape = class_within(step), step.node.own_settings, step.specs[0].shape
    if name not in ("BatchNormalization", "Normalization", "Rescaling") or step.node.original is None:
        return None
    is_wrapped = step.node.class_name != name
    layer = step.node.original.layer.layer if is_wrapped else step.node.original.layer
    if name == "Rescaling":
        scale = _float64(layer.scale)
        is_first = scale.ndim and keras.config.image_data_format() == "channels_first"
        return scale.reshape(scale.shape + (1,) * (3 - scale.ndim)) if is_first else scale, _float64(layer.offset)
    named = np.atleast_1d(settings["axis"] if settings["axis"] is not None else [])
    axes = sorted(int(axis if axis < 0 else axis + is_wrapped) % len(shape) for axis in named)

    roles = {role.rpartition("/")[2]: role for role in revision.channel_layout.by_step[step.key].weights}

    def spread(weight: str, default: Any) -> Any:
        values = weight_on_host(revision, step.node.identity, roles.get(weight, ""))
        values = _float64(default) if values is None else values
        sizes = [shape[axis] or 1 for axis in axes]
        values = values if values.size == math.prod(sizes) else np.broadcast_to(values, sizes)
        return values.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])

    if name == "BatchNormalization":
        scale = spread("gamma", 1) / np.sqrt(spread("moving_variance", 1) + settings["epsilon"])
        return scale, spread("beta", 0) - spread("moving_mean", 0) * scale
    mean, variance = spread("mean", layer.input_mean), spread("variance", layer.input_variance)
    deviation = np.maximum(np.sqrt(variance), keras.config.epsilon())
    return (deviation, mean) if settings.get("invert") else (1 / deviation, -mean / deviation)


def _float64(values: Any) -> Any:
    is_tensor = isinstance(values, keras.Variable) or keras.ops.is_tensor(values)
    return np.array(keras.ops.convert_to_numpy(values) if is_tensor else values, np.float64)


def _collapsed(values: Any, rank: int) -> Any:
    values = np.reshape(values, (1,) * (rank - np.ndim(values)) + np.shape(values))
    for axis in range(rank):
        if (values == (first := values.take([0], axis))).all():
            values = first
    return values
