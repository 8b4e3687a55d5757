"""Looking for each private name, and then trying out what rests on them, since one may stay and mean something else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

import keras

from regraft.keras_bridge import optimizers
from regraft.keras_bridge.build import build_model, draw_variables, model_of
from regraft.keras_bridge.check import check
from regraft.keras_bridge.describe import describe_model, variables_in
from regraft.keras_bridge.devices import on_device
from regraft.keras_bridge.innards import innards
from regraft.keras_bridge.optimizer_parts import state_of
from regraft.keras_bridge.privates import ATTRIBUTES, IMPORTED, Use
from regraft.keras_bridge.specimens import specimens


def find_faults(faults: dict[Use, str]) -> None:
    """Notes why each use that cannot be trusted cannot. What is noted counts for the later trials."""
    with ExitStack() as scopes:
        with suppress(Exception):  # JAX can be kept from the CPU.
            scopes.enter_context(on_device("cpu:0"))
        try:
            for use, name in _missing():
                faults.setdefault(use, f'"{name}" is gone')
        except Exception as error:
            faults |= dict.fromkeys(Use, f"a small model cannot be made ({error!r})")
        if faults.keys() & {Use.SHARING, Use.ROUTINES}:
            faults.setdefault(Use.SHORT_CUTS, "")
        if Use.SHARING not in faults:
            # With the short cuts first, since nearly always both hold, and one trial then shows it.
            if Use.SHORT_CUTS not in faults and not _passes(_short_cuts_hold):
                faults[Use.SHORT_CUTS] = "a copy of a layer or model is not like one that Keras makes"
            if not _passes(_sharing_holds):
                faults[Use.SHARING] = "a new model or optimizer does not take variables that exist"
                faults.setdefault(Use.SHORT_CUTS, "")


def _missing() -> Iterator[tuple[Use, str]]:
    made = specimens()
    for use in Use:
        for path, names in IMPORTED[use].items():
            yield from ((use, f"{path}.{name}") for name in names if not hasattr(sys.modules.get(path), name))
        for kind, spaced in ATTRIBUTES[use].items():
            yield from ((use, name) for name in spaced.split() if kind in made and not hasattr(made[kind], name))


def _passes(trial: Callable[[], bool]) -> bool:
    try:
        return trial()
    except Exception:
        return False


def _short_cuts_hold() -> bool:
    """A small model is built both ways, and must come out the same."""
    x, twice = keras.Input((2,), name="x"), keras.layers.Identity(name="twice")
    y = keras.layers.Add(name="add")([twice(twice(x)), _chain()(x)])
    graph, layers = describe_model(keras.Model(x, [keras.layers.Identity(name="last")(y), y], name="probe"), None)
    checked, variables = check(graph), variables_in(layers)
    quick, plain = (innards(model_of(checked, variables, quick)[0]) for quick in (True, False))
    return quick == plain


def _sharing_holds() -> bool:
    """What is written through a new model and its optimizer must be read through the variables that they were given."""
    checked = check(describe_model(_chain(), None)[0])
    node = checked.graph.nodes["dense"]
    drawn = draw_variables(node, checked.facts[node.identity], checked.variables_of(node))
    model, _ = build_model(checked, {(node.identity, name): each for name, each in drawn.items()})
    first = keras.optimizers.Adam(name="adam")
    optimizers.build_optimizer(first, model.trainable_variables, (), lambda weight, key: None, {})
    slots = {(id(weight), key): slot for weight, key, slot in state_of(first) if weight is not None}
    second = optimizers.successor(first)
    optimizers.build_optimizer(second, model.trainable_variables, (), lambda at, key: slots.get((id(at), key)), {})
    for variable in (model.layers[0].kernel, *second.variables):
        variable.assign(keras.ops.ones(variable.shape, variable.dtype))
    shared = (drawn["kernel"], *first.variables)
    return model.weights[0] is drawn["kernel"] and all(keras.ops.all(keras.ops.equal(each, 1)) for each in shared)


def _chain() -> Any:
    dense = keras.layers.Dense(2, kernel_initializer="zeros", name="dense")
    return keras.Sequential([keras.Input((2,), name="in"), dense], name="chain")
