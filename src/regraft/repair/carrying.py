"""Taking a weight, and the optimizer's slots for it, through channel maps. It all stays on the device."""

from collections.abc import Collection, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from regraft.backend import backend
from regraft.channels.channel_maps import AxisMap
from regraft.model.build import build_layer
from regraft.model.internals import FACTORED_SLOTS, SECOND_MOMENTS
from regraft.model.quantization import KERNELS, dequantized, quantized_parts
from regraft.model.variables import copy_of, settings_kept
from regraft.weights.optimizer_slots import slot_kind
from regraft.weights.revision import Key, Revision
from regraft.weights.weight_cache import Weight


def carried_value(old: Any, axes: Sequence[AxisMap], drawn: Any, gain: float = 1.0) -> Any:
    """A new unit has `drawn` incoming weights, and what the old units read from it is zero."""
    old = backend.read(old) if isinstance(old, keras.Variable) else old
    moved = [at for at, axis in enumerate(axes) if axis.index is not None]
    if len(moved) == 1 and gain == 1 and axes[moved[0]].only_grows:
        return _grown(ops.cast(old, drawn.dtype), moved[0], axes[moved[0]].reads, drawn)
    value = ops.cast(_gathered(old, axes), drawn.dtype)
    value = value if gain == 1 else value * gain
    for reads in (True, False):
        if (known := _known([axis if axis.reads == reads else None for axis in axes])) is not None:
            value = ops.where(known, value, ops.zeros((), drawn.dtype) if reads else ops.convert_to_tensor(drawn))
    return value


def carried_slots(
    old: Weight, variable: Any, axes: Sequence[AxisMap], gain: float, mirrors: Collection[str]
) -> dict[str, Any]:
    """A new entry has no momentum, and the mean of the old second moments.

    With a second moment of zero, an old step count would make its first steps several times too large. `mirrors` are
    the slots that hold a version of the weight itself.
    """
    slots = {}
    for key, slot in old.slots.items():
        own, kind = list(axes), slot_kind(key)
        if kind in FACTORED_SLOTS and len(slot.shape) < len(own):
            own = [axis for at, axis in enumerate(own) if at != len(own) + FACTORED_SLOTS[kind]] if slot.shape else []
        if tuple(slot.shape) != tuple(axis.old_size for axis in own) or slot.dtype != variable.dtype:
            continue
        value = backend.read(slot)
        if (known := _known(own)) is None:
            value = _gathered(value, own)
        else:
            filler = backend.read(variable) if key in mirrors else ops.mean(value) if kind in SECOND_MOMENTS else 0.0
            value = ops.where(known, _gathered(value, own) * (gain if key in mirrors else 1.0), filler)
        slots[key] = copy_of(slot, value)
    return slots


def is_quantized(revision: Revision, key: Key) -> bool:
    return quantized_part(revision, key)[1] is not None


def quantized_part(revision: Revision, key: Key) -> tuple[str, Any | None]:
    """If the weight is a quantised kernel: what its path begins with, and its layer, which has no values."""
    original = revision.places[key].node.original
    prefix, name = key[1][: key[1].rfind("/") + 1], key[1].rpartition("/")[2]
    if original and name in KERNELS and revision.checked.facts[key[0]].unquantized:
        part = quantized_parts(original.layer).get(prefix)
        return prefix if part else "", part
    return "", None


def as_floats(revision: Revision, key: Key) -> Any:
    """The weight's variable or, if it is a quantised kernel, the values that it stands for."""
    prefix, part = quantized_part(revision, key)
    if part is None:
        return revision.weights[key].variable
    variables = revision.variables()
    with settings_kept(each for (identity, _), each in variables.items() if identity == key[0]):
        return dequantized(quantized_parts(build_layer(revision.checked, revision.places[key].node, variables))[prefix])


def _grown(value: Any, axis: int, reads: bool, drawn: Any) -> Any:
    """The usual widening, which is several times quicker than gathering each entry."""
    added = ops.convert_to_tensor(drawn)[(*[slice(None)] * axis, slice(value.shape[axis], None))]
    return ops.concatenate([value, ops.zeros_like(added) if reads else added], axis)


def _gathered(value: Any, axes: Sequence[AxisMap]) -> Any:
    for at, axis in enumerate(axes):
        if axis.index is not None:
            value = backend.gather(value, np.maximum(axis.index, 0), at)
    return value


def _known(axes: Sequence[AxisMap | None]) -> Any | None:
    """True where the entry was there before, or None if each one was."""
    known = None
    for at, axis in enumerate(axes):
        if axis is not None and axis.index is not None and axis.matches < len(axis.index):
            along = (axis.index >= 0).reshape([-1 if each == at else 1 for each in range(len(axes))])
            known = along if known is None else known & along
    return known
