"""What an edit may do to a graph of parts. How they are wired to one another is in the user's code, and must stay."""

from collections.abc import Iterator
from dataclasses import replace

from regraft.errors import EditError
from regraft.graph.layer_paths import within
from regraft.graph.nests import leaves
from regraft.graph.structure import Graph, Node, Reference
from regraft.model.class_source import methods_of, reads_from
from regraft.model.parts import STEPS, outputs_of_all


def kept_side_by_side(before: Graph, after: Graph) -> Graph:
    """The graph after one edit, with each part's inputs and outputs following those inside it."""
    if not before.has_parts or after is before:
        return after
    if not after.has_parts:
        raise EditError(f'the "class_name" of a model with parts must stay "{before.header["class_name"]}".')
    successors = {was: node for node in after.nodes.values() for was in (*node.replaces, node.identity)}
    parts = [(old, successors.get(old.identity)) for old in before.nodes.values() if not old.is_input]
    staying = {new.name for _, new in parts if new}
    added = [node for node in after.nodes.values() if not node.is_input and node.name not in staying]
    outputs = {ref.layer for ref in after.output_refs}
    for old, new in parts:
        if new is None or (new.name not in outputs and not added):
            raise EditError(
                f'the part "{old.name}" {_use_of(before, old)}. Edit or replace it instead.', layer=old.name
            )
    feeders = [name for _, new in parts if new for name in new.feeders]
    if added or sorted(feeders) != sorted(name for name, node in after.nodes.items() if node.is_input):
        raise EditError(
            f"the code of {before.header['class_name']} says what goes into each part and where its outputs go, so "
            f"layers go inside the parts{_example(before)}."
        )
    after = _with_twins_alike(before, after)
    for old, new in parts:
        assert new is not None
        after = _with_inputs_following(after, old, after.nodes[new.name])
    ends = outputs_of_all([after.nodes[new.name] for _, new in parts if new])
    return after if ends == after.outputs else replace(after, outputs=ends)


def _use_of(graph: Graph, part: Node) -> str:
    assert graph.model_class is not None
    cls, attributes = graph.model_class, graph.attributes
    identities = {part.identity, *part.replaces}
    names = {
        name for name, each in attributes.items() if any(r.identity in identities for r in leaves(each, Reference))
    }
    reads = reads_from(cls, [*STEPS, *(name for name in methods_of(cls) if name != "__init__")])
    read = next((read for read in reads if read.is_own and read.name in names), None)
    return f"is needed by {read}" if read else f"is an attribute of the {cls.__name__}"


def _example(graph: Graph) -> str:
    paths = (f"{node.name}/{node.inner.output_refs[0].layer}" for node in graph.nodes.values() if node.inner)
    return next((f', as with after="{path}"' for path in paths), "")


def _with_inputs_following(graph: Graph, old: Node, new: Node) -> Graph:
    """Checking makes a nested model's inputs like what feeds them. So where the edit changed one, that follows."""
    if not (old.inner and new.inner) or old.identity != new.identity:
        return graph
    for name, then, now in zip(new.feeders, _inputs(old.inner), _inputs(new.inner), strict=False):
        if changed := {key: now.settings[key] for key in ("batch_shape", "dtype") if _differs(then, now, key)}:
            graph = graph.with_node(graph.nodes[name].with_settings(changed))
    return graph


def _inputs(graph: Graph) -> Iterator[Node]:
    return (graph.nodes[ref.layer] for ref in graph.input_refs)


def _differs(then: Node, now: Node, key: str) -> bool:
    return key in now.settings and now.settings[key] != then.settings.get(key)


def _with_twins_alike(before: Graph, after: Graph) -> Graph:
    """A model that is nested in two parts is one object, so an edit in the one place holds for the other."""
    places: dict[frozenset[int], list[int]] = {}
    for _, node in before.walk():
        if node.inner:
            places.setdefault(frozenset(each.identity for each in node.inner.nodes.values()), []).append(node.identity)
    for identities in (each for each in places.values() if len(each) > 1):
        paths = {after.paths[each]: each for each in identities if each in after.paths}
        twins = [(after.by_identity[each].inner, before.by_identity[each].inner) for each in paths.values()]
        if edited := next((now for now, then in twins if now != then), None):
            for path in paths:
                after = within(after, path, lambda holder, name: _with_inner(holder, name, edited))
    return after


def _with_inner(holder: Graph, name: str, inner: Graph) -> Graph:
    return holder.with_node(holder.nodes[name].with_inner(inner).named(name))
