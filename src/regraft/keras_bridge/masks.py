"""How far a mask gets. The layers themselves are asked, since releases of Keras differ in which ones pass it on."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import keras

from regraft.graph.flat import Flat, StepKey, Wire
from regraft.graph.settings import setting_at
from regraft.graph.structure import Node
from regraft.keras_bridge.check import blank_parts
from regraft.keras_bridge.hollow import hollow
from regraft.keras_bridge.instantiate import arguments, symbolic
from regraft.keras_bridge.internals import mask_of
from regraft.keras_bridge.originals import blank_copy
from regraft.keras_bridge.randomness import own_generators_for
from regraft.keras_bridge.running import quiet_about_masks


@dataclass
class Masks:
    """The tensors that carry a mask, and the calls that are given one and make use of it."""

    wires: set[Wire] = field(default_factory=set)
    users: set[StepKey] = field(default_factory=set)


def makes_mask(node: Node) -> bool:
    if node.inner:
        return False
    settings = node.spec["config"]
    if "layer" in settings and setting_at(settings, ("layer", "config", "mask_zero")):
        return True
    return node.class_name == "Masking" or bool(settings.get("mask_zero"))


def masks_in(flat: Flat) -> Masks:
    found, tensors = Masks(), dict[Wire, Any]()

    def tensor(wire: Wire) -> Any:
        return tensors[wire] if wire in tensors else symbolic(flat.spec_of(wire))

    for step in flat.steps.values():
        if step.inputs != step.operands:  # It is given a mask as an argument.
            found.users.add(step.key)
        given = not found.wires.isdisjoint(step.inputs)
        if not given and not makes_mask(step.node):
            continue
        assert step.node.original is not None
        layer = blank_copy(step.node.original, blank_parts(flat.checked.graph))
        args, kwargs = arguments(step.args, dict(step.kwargs), Wire, tensor)
        try:
            with own_generators_for([step.node]), hollow(), quiet_about_masks():
                outputs = keras.tree.flatten(layer(*args, **kwargs))
        except Exception:
            continue  # It cannot be called symbolically with a mask, so nothing can be said of it.
        tensors.update(zip(step.outputs, outputs, strict=True))
        found.wires.update(wire for wire in step.outputs if mask_of(tensors[wire]) is not None)
        if given and any(name.endswith("mask") for name in inspect.signature(layer.call).parameters):
            found.users.add(step.key)
    return found
