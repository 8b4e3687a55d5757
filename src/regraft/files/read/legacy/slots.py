"""An optimizer's state from a flat list of arrays, whose order depends on the release that wrote it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from regraft.files.read.legacy.hard_sigmoid import Scaling
from regraft.files.read.topology import dicts_in, settings_of
from regraft.files.read.weightfiles import StoredArray
from regraft.graph.structure import Json
from regraft.keras_bridge.internals import NADAM_PRODUCT, SLOTS_BY_OPTIMIZER, STEP_COUNT, core, state_of
from regraft.keras_bridge.variables import write

_TOGETHER = {"RMSprop": 0, "Adafactor": 3}
"""How many of a weight's slots follow each other since Keras 2.11, where that is not two. Ftrl's always did."""


def restore_keras_3(model: Any, arrays: Sequence[StoredArray]) -> bool:
    optimizer = model.optimizer
    if len(arrays) > len(optimizer.variables):  # Else it has no slots, or had not yet taken a step.
        optimizer.build(model.trainable_variables)
    if [tuple(each.shape) for each in optimizer.variables] != [array.value.shape for array in arrays]:
        return False
    write(optimizer.variables, [array.value for array in arrays])
    return True


def restore_keras_2(
    model: Any,
    arrays: Sequence[StoredArray],
    training: Any,
    weights: list[Any],
    sources: Mapping[int, str],
    scalings: list[Scaling],
) -> bool:
    """Whether the arrays fit. `weights` are in the file's order, and `sources` has their names there, by id."""
    # The optimizers of Keras 2.11, known by this setting, alternate two slots. Keras 2.0 sorted the weights by name.
    paired = any("jit_compile" in each for each in dicts_in(training))
    if "learningRate" in (settings := settings_of(training.get("optimizer_config"))):
        arrays = list(_from_tensorflow_js(arrays, type(model.optimizer).__name__, settings))
    orders = (weights, sorted(weights, key=lambda weight: sources.get(id(weight), "")))
    return any(_restore(model, order, arrays, paired, scalings) for order in orders)


def _from_tensorflow_js(arrays: Sequence[StoredArray], kind: str, settings: Json) -> Iterator[StoredArray]:
    for array in arrays:
        if not array.name.endswith("/momentum"):
            yield array
        elif kind == "SGD":  # It sums gradients, where Keras sums steps.
            yield StoredArray(array.name, array.value * -settings["learningRate"])
        elif settings.get("momentum"):  # Its RMSprop keeps the slot even if it has no use for it.
            yield array


def _restore(
    model: Any, weights: list[Any], arrays: Sequence[StoredArray], paired: bool, scalings: list[Scaling]
) -> bool:
    optimizer = core(model.optimizer)
    powers = SLOTS_BY_OPTIMIZER.get(type(optimizer).__name__)
    if powers is None or not weights:
        return False
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    state = list(state_of(optimizer))
    slots = {(id(weight), key): slot for weight, key, slot in state}
    keys = [key for key in powers if (id(weights[0]), key) in slots]
    counters = [array.value for array in arrays if array.value.ndim == 0]
    values = [array.value for array in arrays if array.value.ndim]
    kind = type(optimizer).__name__
    order = _order(weights, keys, _TOGETHER.get(kind, 2) if paired or kind == "Ftrl" else 0)
    wanted = [(weight, key) for weight, key in order if len(slots[id(weight), key].shape)]
    wanted = wanted if values else []  # It had not yet taken a step.
    # More may follow: zeros for slots that the settings leave unused.
    if [tuple(slots[id(weight), key].shape) for weight, key in wanted] != [
        value.shape for value in values[: len(wanted)]
    ]:
        return False
    factors = {id(variable): factor for variable, factor in scalings}
    for (weight, key), value in zip(wanted, values, strict=False):
        factor = factors.get(id(weight), 1.0) ** powers[key] if powers[key] else 1.0
        slots[id(weight), key].assign((value * factor).astype(weight.dtype))
    if counters:
        slots[id(None), STEP_COUNT].assign(int(counters[0]))
    if len(counters) > 1 and (product := slots.get((id(None), NADAM_PRODUCT))) is not None:
        product.assign(np.float32(counters[1]))
    return True


def _order(weights: list[Any], keys: list[str], together: int) -> Iterator[tuple[Any, str]]:
    yield from ((weight, key) for weight in weights for key in keys[:together])
    yield from ((weight, key) for key in keys[together:] for weight in weights)
