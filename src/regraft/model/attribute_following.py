"""Keeping a model's own attributes true after an edit: those that hold its layers, and those that say their sizes."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from typing import Any

import keras

from regraft.errors import EditError
from regraft.graph.structure import OUTERMOST, Graph, Node, Reference
from regraft.graph.wiring import call_order, main_input
from regraft.model.class_source import argument_uses, methods_of, reads_from
from regraft.model.copying import references_in, unallocated_copy
from regraft.model.held_outputs import held_output, is_held_output
from regraft.model.hub_classes import in_hub
from regraft.model.internals import TRACKED_CONTAINERS, Functional
from regraft.model.layer_attributes import same
from regraft.model.variables import parts_of

LAYER_ORDER = "_regraft_layer_order"
"""Among a model's attributes: its layers as its constructor lists them, which is the order of its weights."""

_PLAIN = (int, float, str)
_NOT_RUN = ("build", "build_from_config", "get_config", "get_build_config", "compute_output_shape")


def with_attributes_followed(graph: Graph, before: Graph | None) -> Graph:
    """Both have been checked. Raises `EditError` if a method of the user's needs a layer that is gone."""
    if before is None:
        return graph

    def follow(model: Graph, was: Graph | None, outer: tuple[Graph, ...]) -> Graph:
        if model is was and not (model.own and model.own.original and model.own.original.uses):
            return model
        nested = (
            node.with_inner(follow(node.inner, _inner_of(before, node), (model, *outer))) if node.inner else node
            for node in model.nodes.values()
        )
        model = model.with_nodes(nested)
        own = _Follower(graph, before, model, was, outer).own() if model.own and model.own.original and was else None
        return replace(model, own=own) if own else model

    return follow(graph, before, ())


def with_attributes(own: Node, attributes: Mapping[str, Any]) -> Node:
    """A model's `own`, with these in the place of those that it has."""
    assert own.original is not None
    holder = object.__new__(type(own.original.layer))
    vars(holder).update(vars(own.original.layer), attributes=attributes)
    for wrapper in ("build", "quantize"):  # They close over the old holder, and so over its attributes.
        vars(holder).pop(wrapper, None)
    layer, uses = unallocated_copy(holder, {})
    return replace(own, original=replace(own.original, layer=layer, uses=uses))


def with_direct_changes(own: Node | None, then: Node | None, now: Node | None) -> Node | None:
    """For undo: what has been done to a model's attributes from `then` to `now`, with the rest as `own` has them."""
    if now is then or own is then or not (own and own.original and then and then.original and now and now.original):
        return own if now is then else now
    wanted, were, are = (each.layer.attributes for each in (own.original, then.original, now.original))
    followed = {
        name: value
        for name, value in wanted.items()
        if name == LAYER_ORDER or (name in were and name in are and same(were[name], are[name], {}))
        if _is_followed(value)
    }
    return with_attributes(now, are | followed)


def _is_followed(value: Any) -> bool:
    """Whether it is made only of what `with_attributes_followed` writes."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_followed, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in _PLAIN


def _inner_of(graph: Graph, node: Node) -> Graph | None:
    was = graph.by_identity.get(node.identity) or next(filter(None, map(graph.by_identity.get, node.replaces)), None)
    return was.inner if was else None


class _Follower:
    """For one `model`, which `was` another. It is within the `outer` models, and all of them within `whole`."""

    def __init__(self, whole: Graph, before: Graph, model: Graph, was: Graph, outer: Sequence[Graph]) -> None:
        self._whole, self._before, self._model, self._was, self._outer = whole, before, model, was, outer
        self._nodes = {node.identity: node for node in model.nodes.values()}
        self._has_grown = False

    def own(self) -> Node | None:
        """None if its attributes stay as they are."""
        own = self._model.own
        assert own is not None and own.original is not None
        given = self._model.attributes
        attributes = {name: self._followed(name, value) for name, value in given.items()}
        self._add_new_layers(attributes)
        sizes = dict(self._sizes(given, attributes)) if self._model.model_class else {}
        if not (self._has_grown or sizes or any(self._present(each) != each for each in own.original.uses)):
            return None
        return with_attributes(own, attributes | sizes)

    # Layers that are gone or replaced

    def _followed(self, name: str, value: Any) -> Any:
        """A container of layers comes back as a new, plain one: Keras' own hold all the layers of their model."""
        if isinstance(value, Reference):
            if (present := self._present(value)) is None:
                self._refuse_if_read(name, value)
            return present
        if is_held_output(value):
            return self._output(*value[1:])
        if isinstance(value, keras.Function):  # A second model on the same layers, such as an encoder, is not rewired.
            if gone := next((each for each in references_in(value) if not self._present(each)), None):
                self._refuse_if_read(name, gone)
            return None if gone else value
        if not isinstance(value, list | tuple | dict | set) or not _holds_layers(value):
            return value
        items = value.items() if isinstance(value, dict) else enumerate(value)
        kept = {
            key: self._followed(name, each)
            for key, each in items
            if not isinstance(each, Reference) or hasattr(value, "_fields") or self._present(each)
        }
        if isinstance(value, dict):
            return kept
        if hasattr(value, "_fields"):
            return type(getattr(value, "__wrapped__", value))(*kept.values())
        return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(kept.values())

    def _present(self, reference: Reference) -> Reference | None:
        if reference.identity == OUTERMOST:
            return reference
        node, path = self._whole.by_identity.get(reference.identity), reference.path
        is_there = node and (not path or path in parts_of(node.original and node.original.layer))
        return Reference(node.identity, path) if node and is_there else None

    def _output(self, layer: Reference, call: int, output: int) -> Any:
        """That of a layer which is gone is what stands in for it."""
        node = next((each for each in self._was.nodes.values() if each.identity == layer.identity), None)
        while node and node.feeders and not self._present(layer):
            ref = main_input(self._was, (node.name, call))
            node, call, output = self._was.nodes[ref.layer], ref.call, ref.output
            layer = Reference(node.identity)
        return held_output(present, call, output) if (present := self._present(layer)) else None

    def _refuse_if_read(self, name: str, gone: Reference) -> None:
        for model in (self._model, *self._outer):
            if cls := model.model_class:
                reads = reads_from(cls, _methods_in_use(cls))
                if read := next((r for r in reads if r.name == name and r.is_own == (model is self._model)), None):
                    path = self._before.paths.get(gone.identity, name)
                    raise EditError(f'"{path}" is needed by {read}. Replace it, or change that line.', layer=path)

    # Layers that are new

    def _add_new_layers(self, attributes: dict[str, Any]) -> None:
        known = self._before.by_identity.keys()
        if not (new := {n.name for n in self._nodes.values() if known.isdisjoint((n.identity, *n.replaces))}):
            return
        for node in (self._model.nodes[name] for name, index in call_order(self._model) if name in new and not index):
            listed = {each for name, value in attributes.items() if name != LAYER_ORDER for each in _listed(value)}
            is_placed = Reference(node.identity) in (*listed, *_listed(attributes.get(LAYER_ORDER)))
            if is_placed or node.is_operation or not node.feeders:
                continue
            earlier, later = self._neighbours(node, listed, new)
            for name, value in attributes.items():
                attributes[name] = self._joined(value, node, earlier, later)

    def _neighbours(self, node: Node, listed: set[Reference], new: set[str]) -> tuple[Node | None, Node | None]:
        """The listed layer of its class that it follows or repeats, or else precedes. Or else the two around it."""
        upstream = list(self._upstream(node))
        chain = takewhile(lambda each: Reference(each.identity) in listed, upstream)  # Of lists that take turns.
        twin = next((each for each in chain if each.class_name == node.class_name), None)
        if twin and (twin is upstream[0] or _settings(twin) == _settings(node)):
            return twin, None
        for user in self._model.nodes.values():
            if user.name not in new and Reference(user.identity) in listed:
                way = next((each for each in self._upstream(user) if each is node or each.name not in new), None)
                if way is node:
                    return (None if user.class_name == node.class_name else upstream[0]), user
        return None, None

    def _upstream(self, node: Node) -> Iterator[Node]:
        """Along each layer's first input."""
        while node.feeders and not node.calls[0].refs[0].call:
            yield (node := self._model.nodes[node.feeders[0]])
        yield node

    def _joined(self, value: Any, node: Node, earlier: Node | None, later: Node | None) -> Any:
        if type(value) not in (list, tuple, dict) or is_held_output(value) or not _holds_layers(value):
            return value
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        items = [(key, self._joined(each, node, earlier, later)) for key, each in items]
        members = [None, *(each.identity if isinstance(each, Reference) and not each.path else -2 for _, each in items)]
        for at, (left, right) in enumerate(pairwise([*members, None])):
            sides = [(each.identity, member) for each, member in ((earlier, left), (later, right)) if each]
            if sides and all(identity == member for identity, member in sides):
                items.insert(at, (node.name, Reference(node.identity)))
                self._has_grown = True
                break
        return dict(items) if isinstance(value, dict) else type(value)(each for _, each in items)

    # Arguments that the constructor keeps

    def _sizes(self, given: Mapping[str, Any], followed: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Each attribute that counts a list's layers or repeats a setting, and has a new value."""
        cls = self._model.model_class
        assert cls is not None
        plain = {name: value for name, value in given.items() if type(value) in _PLAIN and name != "name"}
        lists = {name: len(each) for name, each in given.items() if isinstance(each, list) and _holds_layers(each)}
        for name, length in lists.items():
            if name != LAYER_ORDER and len(followed[name]) != length:
                counts = {key: each for key, each in argument_uses(cls).counts.items() if plain.get(key) == length}
                mentions = [key for key, each in counts.items() if name in each]
                keys = mentions or [key for key, each in counts.items() if each.isdisjoint(lists)]
                if len(keys) == 1:
                    yield keys[0], len(followed[name])
        pairs = [(old, self._whole.by_identity.get(old.identity)) for old in self._was.nodes.values()]
        if all(now and now.spec is old.spec for old, now in pairs):
            return
        for name, value in plain.items():
            given_to = [(old, now, key) for old, now in pairs for key in _keys(cls, name, old) if _has(old, key, value)]
            values = [now.settings.get(key) for _, now, key in given_to if now]
            if not values:  # The last layers with this value are gone, and those of their kind tell the new one.
                kinds = {old.class_name for old, _, key in given_to if key == name}
                values = [each.settings.get(name) for each in self._nodes.values() if each.class_name in kinds]
            new = next(iter(values), value)
            if type(new) is type(value) and new != value and all(each == new for each in values):
                yield name, new


def _keys(cls: type, argument: str, node: Node) -> set[str]:
    """The settings of a layer that may come from that argument."""
    places = [place for called, place in argument_uses(cls).settings.get(argument, ()) if called == node.class_name]
    names = list(inspect.signature(type(node.original.layer).__init__).parameters) if places and node.original else []
    by_position = dict(enumerate(names[1:]))
    return {place if isinstance(place, str) else by_position.get(place, "") for place in places} | {argument}


def _has(node: Node, key: str, value: Any) -> bool:
    return not node.inner and node.spec["config"].get(key) == value


def _settings(node: Node) -> dict[str, Any]:
    return {**node.settings, "name": None}


def _listed(value: Any) -> Iterator[Reference]:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    for item in () if is_held_output(value) else items:
        yield from [item] if isinstance(item, Reference) else _listed(item)


def _holds_layers(value: Any) -> bool:
    if isinstance(value, (Reference, *TRACKED_CONTAINERS)):
        return True
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
    return any(map(_holds_layers, items))


def _methods_in_use(cls: type) -> list[str]:
    """The user's public ones. KerasHub's are guarded, and a `call` that is not a Functional model's is the graph."""
    unused = _NOT_RUN if issubclass(cls, Functional | keras.Sequential) else (*_NOT_RUN, "call")
    public = ((name, each[0]) for name, each in methods_of(cls).items() if name[0] != "_" and name not in unused)
    return [name for name, function in public if not in_hub(function.__module__)]
