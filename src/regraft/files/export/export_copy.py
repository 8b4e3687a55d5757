"""A private copy of the model for an exporter, and what becomes of a layer that is in several of its models."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from regraft.errors import FormatError, some
from regraft.files.read.stored_configs import layer_entry
from regraft.graph.flat_graph import Wire
from regraft.graph.layer_paths import free_name
from regraft.graph.nests import substitute
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Call, Graph, Node, Ref, map_refs
from regraft.graph.wiring import pruned
from regraft.model.build import build_model
from regraft.model.check import check
from regraft.model.describe import LiveLayers, variables_in
from regraft.model.internals import TORCH_OPTIMIZERS_PACKAGE
from regraft.model.variables import copy_of
from regraft.state.editor_state import EditorState
from regraft.state.learning_rate import count_from_restart
from regraft.weights.revision import Revision
from regraft.weights.weight_cache import Weight


@dataclass(frozen=True)
class PrivateCopy:
    checked: CheckedGraph
    model: Any
    layers: LiveLayers


def private_copy(state: EditorState, *, compiled: bool = False) -> PrivateCopy:
    """The model as it is between two batches. Keras' exporters change it and take long, while training goes on.

    A copy that is `compiled` is for a `.keras` file, from which Keras cannot load a layer that is in two models.
    """
    with state.locked(), state.context.without_side_effects(), state.context.local():
        original = state.model() if compiled else None
        checked, originals = state.revision.checked, state.revision.variables()
        if compiled and shared_layers(state.revision):
            checked = check(_without_nested_models(state.revision), checked)
        copies = {key: copy_of(variable) for key, variable in originals.items()}
        model, layers = build_model(checked, copies)
        if original is not None:
            origins = [(each, id(originals[key])) for key, each in variables_in(checked.graph, layers).items()]
            _compile_like(state, original, model, layers, origins)
        return PrivateCopy(checked, model, layers)


def shared_layers(revision: Revision) -> dict[int, int]:
    """For nodes with weights that are one layer in several models: the identity of the first, by that of each."""
    groups: dict[Hashable, list[int]] = {}
    for _, node in revision.checked.graph.walk():
        if weights := tuple(revision.weights[node.identity, name] for name in revision.checked.variables_of(node)):
            groups.setdefault((weights, repr(node.spec)), []).append(node.identity)
    return {identity: group[0] for group in groups.values() if len(group) > 1 for identity in group}


def refuse_shared_layers(revision: Revision, cause: str) -> None:
    shared = shared_layers(revision)
    if paths := [path for path, node in revision.checked.graph.walk() if node.identity in shared]:
        raise FormatError(f"{some(paths)} are one layer, {cause}. Export a .py file, in which they stay one.")


def _without_nested_models(revision: Revision) -> Graph:
    """The graph with its nested models opened, so that a shared layer is one node that is called several times."""
    graph, flat, shared = revision.checked.graph, revision.flat, shared_layers(revision)
    for path, node in graph.walk():
        arguments = [value for call in node.calls for key, value in call.kwargs.items() if key != "inputs"]
        if node.inner and (node.inner.model_class or node.inner.own or any(each is not None for each in arguments)):
            refuse_shared_layers(
                revision, f'and Keras loads that only without nested models, but "{path}" cannot be opened up'
            )
    nodes: dict[str, Node] = {}
    names: dict[int, str] = {}
    refs: dict[Wire, Ref] = {}
    taken = set(graph.nodes)
    # A layer that is in the outermost model too keeps the name that it has there.
    outermost = {shared.get(node.identity, node.identity): name for name, node in graph.nodes.items()}
    for step in flat.steps.values():
        if (first := shared.get(step.node.identity, step.node.identity)) not in names:
            name = names[first] = outermost.get(first) or free_name(step.path.replace("/", "_"), taken)
            nodes[name] = replace(step.node.named(name), calls=())
            taken.add(name)
        node = nodes[names[first]]
        call = Call(*substitute([step.args, dict(step.kwargs)], lambda part: isinstance(part, Wire), refs.get))
        nodes[node.name] = replace(node, calls=(*node.calls, call))
        refs |= {wire: Ref(node.name, len(node.calls), wire.output) for wire in step.outputs}
    outputs = {}
    for old, wire in zip(graph.output_refs, flat.outputs, strict=True):
        outputs[old] = refs[wire]
        if refs[wire].layer != old.layer:  # Losses and labels go by an output's name.
            node = nodes.get(old.layer) or Node(old.layer, layer_entry("Identity", name=old.layer))
            nodes[old.layer] = replace(node, calls=(*node.calls, Call.on(refs[wire])))
            outputs[old] = Ref(old.layer, len(node.calls))
    return pruned(replace(graph, nodes=nodes, outputs=map_refs(graph.outputs, outputs.get)))


def _compile_like(
    state: EditorState, original: Any, model: Any, layers: LiveLayers, origins: Sequence[tuple[Any, int]]
) -> None:
    state.gather_slots()
    by_id = {id(weight.variable): weight for weight in state.revision.tags}
    owners = [(variable, _copy_for(variable, by_id[origin])) for variable, origin in origins]
    optimizers = state.optimizers.copy()
    compiles = original.compiled and state.compile_settings.resolves(state.sample)
    if compiles:
        state.compile_settings.compile(model, layers, state.sample, optimizer=optimizers.main().optimizer)
    optimizers.give_to(model, owners)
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
