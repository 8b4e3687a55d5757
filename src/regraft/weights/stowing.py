"""Taking what only undo and checkpoints need off a device that is full, without losing it."""

import tempfile
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

import keras
import numpy as np

from regraft.keras_bridge.context import Context
from regraft.keras_bridge.frozen import Frozen, traits_of
from regraft.weights.cache import Thaw, Weight, WeightCache
from regraft.weights.freezing import FrozenWeight


def stow(cache: WeightCache, others: Collection[Frozen], context: Context) -> None:
    """Moves the cached weights and `others` to the host or, if the host is the device, into a temporary file."""
    parts = [part for part in set(others) if not part.on_host]
    for part in parts:
        part.move_to_host()

    def off_the_device(weight: Weight) -> Thaw:
        slots = {key: _on_host(slot) for key, slot in weight.slots.items()}
        frozen = FrozenWeight(_on_host(weight.variable), slots, weight.skips_decay, weight.guessed_moments)
        parts.extend(frozen.parts())
        return partial(_thaw, frozen, context)

    cache.stow(off_the_device)
    if context.device.startswith("cpu"):
        with suppress(OSError):  # With no room on the disk either, they stay where they are.
            _page_out([part for part in parts if part.value.size and part.value.dtype != object])


def _on_host(variable: Any) -> Frozen:
    """With no copy on the device, for which there is no room."""
    return Frozen(np.asarray(keras.ops.convert_to_numpy(variable)), variable.dtype, traits_of(variable))


def _thaw(frozen: FrozenWeight, context: Context, weight: Weight, with_slots: bool) -> None:
    with context.active():
        thawed = frozen.thaw_into(Weight(None), slots=with_slots)
    weight.variable, weight.slots = thawed.variable, thawed.slots


def _page_out(parts: list[Frozen]) -> None:
    if not parts:
        return
    with tempfile.TemporaryFile() as file:
        starts = []
        for part in parts:
            starts.append(file.seek(-file.tell() % 64, 1))
            file.write(np.ascontiguousarray(part.value).reshape(-1).view(np.uint8).data)
        file.flush()
        pages = np.memmap(file, np.uint8, "c")  # The mapping keeps the file until its last value goes.
    for part, start in zip(parts, starts, strict=True):
        part.value = np.ndarray(part.value.shape, part.value.dtype, pages, start)
