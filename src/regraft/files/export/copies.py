"""A private copy of the model, taken between two batches.

Keras' exporters change the model that they are given, and they take long. With a copy, training goes on meanwhile.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from regraft.files.export.twins import first_twins, opened_up
from regraft.graph.nests import substitute
from regraft.graph.shapes import CheckedGraph
from regraft.keras_bridge import optimizers
from regraft.keras_bridge.build import build_model
from regraft.keras_bridge.check import check
from regraft.keras_bridge.describe import LiveLayers, variables_in
from regraft.keras_bridge.internals import TORCH_OPTIMIZERS_PACKAGE, state_of
from regraft.keras_bridge.variables import copy_of
from regraft.training.editor_state import EditorState
from regraft.training.rates import count_from_restart


@dataclass(frozen=True)
class PrivateCopy:
    checked: CheckedGraph
    model: Any
    layers: LiveLayers


def private_copy(state: EditorState, *, compiled: bool = False) -> PrivateCopy:
    """A copy that is `compiled` is for a `.keras` file, from which Keras cannot load a layer that is in two models."""
    with state.locked(), state.context.without_side_effects(), state.context.local():
        original = state.model() if compiled else None
        checked, originals = state.revision.checked, state.revision.variables()
        if compiled and first_twins(state.revision):
            checked = check(opened_up(state.revision), checked)
        copies = {key: copy_of(variable) for key, variable in originals.items()}
        model, layers = build_model(checked, copies)
        if original is not None:
            origins = {id(each): id(originals[key]) for key, each in variables_in(checked.graph, layers).items()}
            _compile_like(state, original, model, layers, origins)
        return PrivateCopy(checked, model, layers)


def _compile_like(
    state: EditorState, original: Any, model: Any, layers: LiveLayers, origins: Mapping[int, int]
) -> None:
    if not original.compiled or not state.recipe.resolves(state.sample):
        return
    slots = {(id(weight), key): slot for weight, key, slot in state_of(original.optimizer)}

    def earlier(weight: Any, key: str) -> Any:
        slot = slots.get((origins.get(id(weight), id(None)), key))
        return None if slot is None else copy_of(slot)

    state.recipe.compile(model, layers, state.sample, optimizer=optimizers.successor(original.optimizer, share=False))
    # Also one that has never stepped, since Keras builds it when it loads the file, and warns of what is missing.
    optimizers.build_optimizer(model.optimizer, model.trainable_variables, (), earlier, {})
    count_from_restart(model.optimizer)
    config = substitute(model.get_compile_config(), _is_torch_module, lambda _: "keras.optimizers")
    model.get_compile_config = lambda: config


def _is_torch_module(part: Any) -> bool:
    """On PyTorch, Keras swaps in classes of its own, with which a file would open nowhere else."""
    return isinstance(part, str) and part.startswith(TORCH_OPTIMIZERS_PACKAGE)
