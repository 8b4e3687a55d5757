"""A private copy of the model for an exporter."""

from dataclasses import dataclass
from typing import Any

from regraft.graph.nests import substitute
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph
from regraft.model.build import build_model
from regraft.model.describe import LiveLayers, variables_in
from regraft.model.internals import TORCH_OPTIMIZERS_PACKAGE
from regraft.model.optimizer_routes import starts_in_file
from regraft.model.plain_models import for_keras_file, trains_alike
from regraft.model.variables import copy_of
from regraft.state.editor_state import EditorState
from regraft.state.learning_rate import count_from_restart
from regraft.weights.weight_cache import Weight


@dataclass(frozen=True)
class PrivateCopy:
    checked: CheckedGraph
    model: Any
    layers: LiveLayers


def private_copy(state: EditorState, *, compiled: bool = False) -> PrivateCopy:
    """The model as it is between two batches. Keras' exporters change it and take long, while training goes on.

    A copy that is `compiled` is for a `.keras` file, and has the form in which Keras loads that.
    """
    with state.locked(), state.context.without_side_effects(), state.context.local():
        original = state.model() if compiled else None
        checked, originals = state.revision.checked, state.revision.variables()
        if compiled:
            checked = for_keras_file(checked, originals)
        by_id = {id(each): copy_of(each) for each in {id(each): each for each in originals.values()}.values()}
        copies = {key: by_id[id(variable)] for key, variable in originals.items()}
        model, layers = build_model(checked, copies)
        if original is not None and trains_alike(checked.graph, state.revision.checked.graph):
            _compile_like(state, original, checked.graph, model, layers)
        return PrivateCopy(checked, model, layers)


def _compile_like(state: EditorState, original: Any, graph: Graph, model: Any, layers: LiveLayers) -> None:
    state.gather_slots()
    variables = variables_in(graph, layers)
    owners = [(each, _copy_for(each, state.revision.weights[key])) for key, each in variables.items()]
    optimizers = state.optimizers.copy()
    compiles = original.compiled and state.compile_settings.resolves(state.sample)
    if compiles:
        state.compile_settings.compile(model, layers, state.sample, optimizer=optimizers.main().optimizer)
    optimizers.give_to(model, owners, starts_in_file(graph, variables))
    if not compiles:
        return
    # Also one that has never stepped, since Keras builds it when it loads the file, and warns of what is missing.
    optimizers.main().build(model.trainable_variables, owners)
    for each in optimizers:
        count_from_restart(each.optimizer)
    config = substitute(model.get_compile_config(), _is_torch_module, lambda _: "keras.optimizers")
    model.get_compile_config = lambda: config


def _copy_for(variable: Any, weight: Weight) -> Weight:
    return Weight(variable, {key: copy_of(slot) for key, slot in weight.slots.items()})


def _is_torch_module(part: Any) -> bool:
    """On PyTorch, Keras swaps in classes of its own, with which a file would open nowhere else."""
    return isinstance(part, str) and part.startswith(TORCH_OPTIMIZERS_PACKAGE)
