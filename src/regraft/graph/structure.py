"""The graph that Sequential and Functional models share."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from regraft.graph.nests import leaves, substitute

_MOST_REPLACED = 8  # Only the replacements within one batch matter, and the first, which a `Reference` may name.
OUTERMOST = -1
"""The identity of the model that is not nested in any."""
_OPERAND_ORDER = ("query", "value", "key")
_WRAPPED = ("layer", "backward_layer", "cell")

Json = dict[str, Any]

new_identity: Callable[[], int] = itertools.count().__next__


@dataclass(frozen=True)
class Ref:
    """One tensor: an output of one call of a layer."""

    layer: str
    call: int = 0
    output: int = 0

    @cached_property
    def source(self) -> tuple[str, int]:
        return self.layer, self.call


def map_refs(nest: Any, change: Callable[[Ref], Any]) -> Any:
    return substitute(nest, lambda part: isinstance(part, Ref), change)


def without_masks(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in kwargs.items() if not key.endswith("mask")}


def is_keras_class(entry: Mapping[str, Any]) -> bool:
    """Whether a serialized object is of one of Keras' own classes, and not of a user's class with the same name."""
    return str(entry.get("module")).partition(".")[0] == "keras"


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a layer: JSON, with a `Ref` for each tensor."""

    args: Any = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def on(inputs: Ref | Sequence[Ref]) -> Call:
        return Call([inputs])

    @cached_property
    def refs(self) -> tuple[Ref, ...]:
        return tuple(leaves([self.args, self.kwargs], Ref))

    @cached_property
    def is_chained(self) -> bool:
        """Whether it is a call as a Sequential makes them."""
        return bool(self.refs) and self == Call.on(self.refs[0])

    def with_operands(self, refs: Sequence[Ref]) -> Call | None:
        """The same call on other tensors, if it takes that many. Masks that are given by name stay."""
        named = {key: self.kwargs[key] for key in _OPERAND_ORDER if key in self.kwargs}
        named |= without_masks(self.kwargs)
        if len(list(leaves([self.args, named], Ref))) != len(refs):
            return None
        rest = iter(refs)
        args, named = map_refs([self.args, named], lambda _: next(rest))
        return Call(args, {**self.kwargs, **named})

    def with_argument(self, name: str, place: int, value: Any) -> Call:
        """`place` is where the parameter comes, if it is given by position. None leaves it to its default."""
        if place < len(self.args):
            return Call([*self.args[:place], value, *self.args[place + 1 :]], self.kwargs)
        if value is None and name not in self.kwargs:
            return self
        kwargs = {key: each for key, each in self.kwargs.items() if key != name}
        return Call(self.args, kwargs if value is None else {**kwargs, name: value})

    def rewired(self, change: Callable[[Ref], Ref]) -> Call:
        if all(change(ref) == ref for ref in self.refs):
            return self
        return Call(map_refs(self.args, change), map_refs(self.kwargs, change))


class Reference(NamedTuple):
    """Stands for a layer, a part of one or a model, in an object that uses it from outside, as a closure does."""

    identity: int
    path: str = ""


class Parts(NamedTuple):
    """What a layer holds, by path within it.

    Attributes:
        sublayers: At any depth, each before those that it holds.
        freezable: The layer itself, its sublayers, and the weights that train unless they are frozen.
        are_listed: Whether the sublayers are among a model's layers. Those of Keras' own layers are not.
    """

    sublayers: tuple[str, ...] = ()
    freezable: tuple[str, ...] = ()
    are_listed: bool = False


@dataclass(frozen=True, eq=False)
class Original:
    """A layer object that is in no model, and whose variables have no values. Each model gets a copy of it.

    Attributes:
        spec: Its serialized form. If it has no config, that holds only what all layers have.
        calls: Arguments that it is known to take, with a `TensorSpec` for each tensor, and the outputs for them. The
            first built it.
        uses: What it uses of the rest of the model.
        is_its_config: Whether it is known to hold nothing that `spec` leaves out.
    """

    layer: Any
    spec: Json
    build_config: Json | None = None
    flags: Mapping[str, bool] = field(default_factory=dict)
    calls: tuple[tuple[Any, Any], ...] = ()
    uses: frozenset[Reference] = frozenset()
    is_its_config: bool = False
    parts: Parts = Parts()  # noqa: RUF009


@dataclass(frozen=True)
class Node:
    """A layer, an input, an operation or a nested model.

    Attributes:
        spec: Keras' serialized form, without wiring and `build_config`. Empty for a nested model.
        inner: The graph of a nested model.
        objects: The live classes and functions that `spec` names.
        original: The live layer as it last was. After an edit, checking the graph brings it up to date.
        assigned: The settings that an edit has given since then, each with its live value if JSON cannot hold that.
        flags: `trainable` where `spec` does not give it, by path within the layer. The layer's own is at "".
        shared_as: The same in each node that stands for one layer object, in a model and in one nested in it.
        identity: Weights belong to this number: it survives a rename, and changes with a reset.
        replaces: The identities of the layers whose place this one took, by replacement or reset, latest first.
        was_reset: Whether the identity comes from a reset.
        resets: For each sublayer that has been reset, by path within the layer, a number that is new each time.
        removed: The sublayers that an edit takes out of the layer's lists. Planning does so, and empties this.
        moved: The path that each part had before blocks were last taken out. It is another object each time.
        ends_branch: Whether it is an output only because it was inserted with nowhere to go.
        unfollowed: For a subclassed model that is one layer, the sentences that name the line which keeps it so.
    """

    name: str
    spec: Json
    calls: tuple[Call, ...] = ()
    inner: Graph | None = None
    objects: Mapping[str, Any] = field(default_factory=dict)
    original: Original | None = None
    assigned: Mapping[str, Any] = field(default_factory=dict)
    flags: Mapping[str, bool] = field(default_factory=dict)
    shared_as: int | None = None
    identity: int = field(default_factory=new_identity)
    replaces: tuple[int, ...] = ()
    was_reset: bool = False
    resets: Mapping[str, int] = field(default_factory=dict)
    removed: tuple[str, ...] = ()
    moved: Mapping[str, str] | None = None
    ends_branch: bool = False
    unfollowed: str = ""

    @cached_property
    def class_name(self) -> str:
        return str((self.inner.header if self.inner else self.spec)["class_name"])

    @property
    def settings(self) -> Json:
        return self.inner.settings if self.inner else dict(self.spec["config"])

    @property
    def own_settings(self) -> Json:
        """Of a TimeDistributed, those of the layer that it wraps."""
        wrapped = setting_at(self.settings, ("layer", "config")) if self.class_name == "TimeDistributed" else None
        return dict(wrapped) if wrapped else self.settings

    @property
    def trainable(self) -> bool:
        return bool(self.flags.get("", self.settings.get("trainable", True)))

    @cached_property
    def is_input(self) -> bool:
        return self.class_name == "InputLayer"

    @cached_property
    def is_loose(self) -> bool:
        """Whether it waits for an input. Only an open batch can hold such a layer."""
        return not self.is_input and not all(call.refs for call in self.calls)

    @cached_property
    def feeders(self) -> tuple[str, ...]:
        """The names of the layers that feed it."""
        return tuple(ref.layer for call in self.calls for ref in call.refs)

    @cached_property
    def is_operation(self) -> bool:
        return ".ops." in str(self.spec.get("module"))

    @property
    def parts(self) -> Parts:
        return self.original.parts if self.original else Parts()

    def moved_since(self, earlier: Node) -> Mapping[str, str]:
        """The path that each part had in `earlier`. Empty unless blocks have been taken out since."""
        return self.moved if self.moved and self.moved is not earlier.moved else {}

    @property
    def is_block(self) -> bool:
        """Whether it is a nested model, or a layer with weights whose class is not Keras' own."""
        if self.inner or self.original is None or is_keras_class(self.spec):
            return bool(self.inner)
        return bool(self.parts.sublayers or getattr(self.original.layer, "weights", None))

    @property
    def label(self) -> str:
        return f'"{self.name}" ({self.class_name})'

    def with_settings(self, settings: Mapping[str, Any]) -> Node:
        if self.inner:
            return replace(self, inner=replace(self.inner, settings={**self.inner.settings, **settings}))
        return replace(self, spec={**self.spec, "config": {**self.settings, **settings}})

    def with_inner(self, inner: Graph) -> Node:
        return self if inner is self.inner else replace(self, inner=inner)

    def named(self, name: str) -> Node:
        node = replace(self, name=name)
        return node.with_settings({"name": name}) if "name" in self.settings or self.is_input else node

    def in_place_of(self, old: Node) -> Node:
        replaced = dict.fromkeys((old.identity, *old.replaces[:_MOST_REPLACED], *old.replaces[-1:]))
        return replace(self, replaces=tuple(replaced), ends_branch=old.ends_branch)

    def rewired(self, change: Callable[[Ref], Ref]) -> Node:
        calls = tuple(call.rewired(change) for call in self.calls)
        return self if calls == self.calls else replace(self, calls=calls)


@dataclass(frozen=True)
class Graph:
    """A model. An input has one call, with no arguments.

    Attributes:
        header: The model's `module`, `class_name` and `registered_name`.
        settings: The model's own config, such as its name.
        inputs: `Ref`s in the structure that the model takes.
        outputs: `Ref`s in the structure that the model gives.
        began_sequential: Whether it is to be built as a Sequential whenever it is a chain.
        model_class: The user's class, for a subclass of a Sequential or Functional model.
        began_empty: Whether it may be bare, as it was at first.
        own: A node with no calls, for what the model object itself holds: attributes, weights, other layers.
        arguments: What the user's class adds to the config.
        config_has_graph: Whether Keras writes the layers into that class's config.
        subclassed: How a subclassed model came to have a graph. With "parts", the nodes are the models and layers that
            it holds, side by side: each is called once, on inputs of its own, and all their outputs are the graph's.
            With "traced", they are what its `call` does. With "block", the one layer is the model itself.
        takes_training: Whether Keras' own steps give it `training`, which they do only if its `call` names that.
    """

    header: Json
    settings: Json
    nodes: Mapping[str, Node]
    inputs: Any
    outputs: Any
    began_sequential: bool = False
    model_class: type | None = None
    began_empty: bool = False
    own: Node | None = None
    arguments: Json = field(default_factory=dict)
    config_has_graph: bool = True
    subclassed: str = ""
    takes_training: bool = True

    @property
    def block(self) -> Node | None:
        """The layer that is the model itself, where its `call` cannot be followed."""
        return self.nodes[self.output_refs[0].layer] if self.subclassed == "block" else None

    @property
    def trained_class(self) -> type | None:
        """The user's class, whose methods train the model."""
        return type(self.block.original.layer) if self.block and self.block.original else self.model_class

    @property
    def attributes(self) -> Mapping[str, Any]:
        """Those of the model object, with a `Reference` for each layer of the graph."""
        return self.own.original.layer.attributes if self.own and self.own.original else {}

    @property
    def has_parts(self) -> bool:
        """If so, its inputs and outputs are not those of the model, whose own code hands the data to the parts."""
        return self.subclassed == "parts"

    @property
    def is_bare(self) -> bool:
        """Whether it has nothing but inputs, if any."""
        return all(node.is_input for node in self.nodes.values())

    @property
    def input_refs(self) -> list[Ref]:
        return list(leaves(self.inputs, Ref))

    @property
    def output_refs(self) -> list[Ref]:
        return list(leaves(self.outputs, Ref))

    @cached_property
    def is_sequential(self) -> bool:
        if not self.began_sequential or not isinstance(self.outputs, Ref):
            return False
        ref = self.outputs
        for _ in range(len(self.nodes) - 1):
            calls = self.nodes[ref.layer].calls
            if ref.call or ref.output or len(calls) != 1 or not calls[0].is_chained:
                return False
            ref = calls[0].refs[0]
        return bool(ref == self.inputs)

    def call_at(self, source: tuple[str, int]) -> Call:
        return self.nodes[source[0]].calls[source[1]]

    def with_node(self, node: Node) -> Graph:
        graph, old = replace(self, nodes={**self.nodes, node.name: node}), self.nodes.get(node.name)
        return graph._wired_like(self) if old is not None and old.calls is node.calls else graph

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        """The same object if these are its nodes already, so that what is known of it stays."""
        listed = list(nodes)
        if len(listed) == len(self.nodes) and all(map(operator.is_, listed, self.nodes.values())):
            return self
        graph = replace(self, nodes={node.name: node for node in listed})
        pairs = zip(listed, self.nodes.values(), strict=False)
        alike = len(listed) == len(self.nodes) and all(a.calls is b.calls and a.name == b.name for a, b in pairs)
        return graph._wired_like(self) if alike else graph

    def rewired(self, change: Callable[[Ref], Ref], only: str | None = None) -> Graph:
        """`only` names the layer whose tensors `change` changes, if there is just one."""
        nodes = {
            name: node.rewired(change) if only is None or only in node.feeders else node
            for name, node in self.nodes.items()
        }
        return replace(self, nodes=nodes, inputs=map_refs(self.inputs, change), outputs=map_refs(self.outputs, change))

    def walk(self) -> Iterator[tuple[str, Node]]:
        """Every node with its path, those inside nested models included."""
        return iter(self._by_path.items())

    def models(self) -> Iterator[tuple[str, int, Graph]]:
        """Itself and each nested model, with its path and identity, outer ones first."""
        yield "", OUTERMOST, self
        yield from ((path, node.identity, node.inner) for path, node in self.walk() if node.inner)

    def layers(self) -> Iterator[tuple[str, Node]]:
        """Each node that stands for one layer, and each model's `own`, with what its weights' paths begin with."""
        if self.own:
            yield "", self.own
        for path, node in self.walk():
            if layer := node.inner.own if node.inner else node:
                yield f"{path}/", layer

    @cached_property
    def by_identity(self) -> dict[int, Node]:
        """Those of `walk` and `layers`, also under the identities of those whose place they took."""
        nodes = [node for _, node in (*self.walk(), *self.layers())]
        return {was: node for node in nodes for was in node.replaces} | {node.identity: node for node in nodes}

    @cached_property
    def paths(self) -> dict[int, str]:
        """By identity."""
        return {node.identity: path for path, node in self.walk()}

    @cached_property
    def memo(self) -> dict[str, Any]:
        """For what other modules work out from the wiring alone. Graphs that are wired alike share it."""
        return {}

    def drop_derived(self) -> None:
        """Lets go of what can be worked out again."""
        for name in ("paths", "by_identity", "memo", "_by_path"):
            vars(self).pop(name, None)
        for node in self.nodes.values():
            if node.inner:
                node.inner.drop_derived()

    def _wired_like(self, other: Graph) -> Graph:
        vars(self)["memo"] = other.memo
        return self

    @cached_property
    def _by_path(self) -> Mapping[str, Node]:
        if not any(node.inner for node in self.nodes.values()):
            return self.nodes
        found = {}
        for name, node in self.nodes.items():
            found[name] = node
            if node.inner:
                found.update({f"{name}/{path}": inner for path, inner in node.inner.walk()})
        return found


SettingPath = tuple[str | int, ...]


def with_updates(node: Node, updates: Mapping[str, Any]) -> Node:
    """An input takes `shape` as `keras.Input` does. A wrapper hands on a setting that only its layer has."""
    settings = node.settings
    for key, value in updates.items():
        if node.is_input and key == "shape" and isinstance(value, list) and "batch_shape" in settings:
            key, value = "batch_shape", [settings["batch_shape"][0], *value]
        if key == "vocabulary" and "vocabulary_size" in settings:  # Keras would hold the new one to it.
            settings["vocabulary_size"] = None
        for path in paths_of(key, settings) or [(key,)]:
            settings = with_setting(settings, path, value)
    return node.with_settings(settings)


def paths_of(key: str, settings: Any) -> list[SettingPath]:
    """Where a setting is: in the layer's own config, or else in those of the layers that it wraps."""
    if not isinstance(settings, dict):
        return []
    if key in settings:
        return [(key,)]
    wrapped = {name: setting_at(settings, (name, "config")) for name in _WRAPPED}
    return [(name, "config", *path) for name, inner in wrapped.items() for path in paths_of(key, inner)]


def setting_at(settings: Any, path: SettingPath) -> Any:
    """None if there is no such setting."""
    for key in path:
        try:
            settings = settings[key]
        except (KeyError, IndexError, TypeError):
            return None
    return settings


def with_setting(settings: Any, path: SettingPath, value: Any) -> Any:
    copy = settings.copy()
    copy[path[0]] = with_setting(settings[path[0]], path[1:], value) if path[1:] else value
    return copy


def with_flag(settings: Any, trainable: bool) -> Any:
    """Sets `trainable` wherever it is."""
    if isinstance(settings, list):
        return [with_flag(item, trainable) for item in settings]
    if isinstance(settings, dict):
        return {key: trainable if key == "trainable" else with_flag(item, trainable) for key, item in settings.items()}
    return settings
