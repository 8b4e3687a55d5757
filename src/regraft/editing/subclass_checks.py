"""Whether an edit leaves a subclassed model's own code doing what the graph shows."""

from regraft.errors import EditError, some
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import OUTERMOST, Graph, Reference, without_masks
from regraft.model.build import blank_builder
from regraft.model.class_source import methods_from, methods_of, reads_from, reads_in
from regraft.model.copying import references_in
from regraft.model.forward_passes import takes_training
from regraft.model.keras_context import own_generators
from regraft.model.parts import STEPS
from regraft.model.wiring_methods import WiringMethods

_STEPS = (*STEPS, "predict_step", "compute_metrics")


def check_still_one_block(before: Graph, after: Graph) -> None:
    """A model whose `call` cannot be followed is its one layer, so nothing can come before, after or in its place."""
    if (block := before.block) is None:
        return
    now = after.by_identity.get(block.identity)
    is_itself = now is not None and (now.identity == block.identity or now.was_reset)
    if not is_itself or _wiring(before) != _wiring(after):
        raise EditError(
            f"{block.label} is the whole model, as one block. Its settings can be updated, and its sublayers frozen "
            f"and reset. {block.unfollowed}",
            layer=block.name,
        )


def _wiring(graph: Graph) -> object:
    """Whatever the names are."""
    places = {ref.layer: place for place, ref in enumerate(graph.input_refs)}
    feeds = [[places.get(name) for name in node.feeders] for node in graph.nodes.values() if not node.is_input]
    options = [without_masks(call.kwargs) for node in graph.nodes.values() for call in node.calls if call.refs]
    return len(places), feeds, options, [(places.get(ref.layer), ref.output) for ref in graph.output_refs]


def check_steps_follow(checked: CheckedGraph) -> None:
    """Refuses a graph that a model's own step would pass by, since it calls the layers of a traced model itself."""
    graph = checked.graph
    traced = {identity: each for _, identity, each in graph.models() if each.subclassed == "traced"}
    if not traced or not graph.model_class:
        return
    outer = list(reads_from(graph.model_class, _STEPS, skipping=["call"]))
    for identity, model in traced.items():
        assert model.model_class is not None
        through = [] if identity == OUTERMOST else [read for read in outer if not read.is_own]
        names = _STEPS if identity == OUTERMOST else [read.name for read in through if read.name != "call"]
        used = set(methods_from(model.model_class, names, skipping=["call"]))
        reads = [*through, *(read for function in used for read in reads_in(function) if read.is_own)]
        if any(references_in(model.attributes.get(read.name)) for read in reads):
            with own_generators():
                methods = WiringMethods(blank_builder(checked)(Reference(identity)))
            functions = methods_of(model.model_class)
            unfollowed = (
                read
                for name, read, stretch in methods.stale()
                if not used.isdisjoint(functions[name]) and (not stretch or name in _STEPS)
            )
            if read := methods.stale_read(through) or next(unfollowed, None):
                raise EditError(
                    f'the model\'s own step calls "{read.name}" itself ({read}), and would pass this edit by. '
                    "Let it call the model, or a method that call uses once and on the outputs of layers."
                )


def notes_on_training(before: Graph, after: Graph) -> list[str]:
    """On new layers that would wait in vain to be told that it is training."""
    new = (
        []
        if after.takes_training
        else [(path, node) for path, node in after.walk() if node.identity not in before.by_identity]
    )
    if paths := [path for path, node in new if node.original and takes_training(node.original.layer.__class__)]:
        return [
            f"As for its other layers, fit does not put {some(paths)} in training mode: the call of "
            f"{after.header['class_name']} has no `training`. Give it that parameter."
        ]
    return []
