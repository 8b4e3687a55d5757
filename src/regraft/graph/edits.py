"""Edits: each is a value that turns one graph into another. None of them looks at shapes."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from regraft.errors import EditError, quoted, some_layers
from regraft.graph.layer_paths import check_new_name, find, free_name, last_name, locate, relative, stem_of, within
from regraft.graph.model_config import KnownObjects, has_copies, read_config
from regraft.graph.nests import leaves
from regraft.graph.side_inputs import call_like_neighbour, ways_in
from regraft.graph.structure import Call, Graph, Node, Ref, new_identity, paths_of, with_flag, with_updates
from regraft.graph.sublayers import with_sublayer_flag, with_sublayer_reset, without_sublayer
from regraft.graph.wiring import (
    bypass,
    call_on,
    call_order,
    main_input,
    outputs_at,
    upstream,
    with_port,
    without_branch_outputs,
    without_idle_inputs,
    without_input,
    without_ports,
    without_unused_outputs,
)

FIRST_INPUT = "input"
_STATES = {"SimpleRNN": 1, "GRU": 1, "LSTM": 2}


class Edit(Protocol):
    @property
    def action(self) -> str:
        """What it does, to follow "Cannot": `remove "hidden_2"`."""

    def apply(self, graph: Graph) -> Graph: ...


@dataclass(frozen=True)
class Insert:
    node: Node
    after: str | None = None
    before: str | None = None
    inputs: tuple[str, ...] = ()
    automatic_name: bool = False
    loose: bool = False

    @property
    def action(self) -> str:
        place = f' after "{self.after}"' if self.after else f' before "{self.before}"' if self.before else ""
        return f"insert {self.node.class_name if self.automatic_name else self.node.label}{place}"

    def apply(self, graph: Graph) -> Graph:
        places = [path for path in (self.after, self.before) if path is not None]
        for path in (*places, *self.inputs):
            find(graph, path)
        if self.node.is_input:
            if places or self.inputs:
                raise EditError("an input cannot be spliced between layers. Use replace to change an input.")
            return self._input(graph)
        if not graph.nodes:
            raise EditError("there is no input yet. Insert keras.Input(shape) first, or assign editor.data.")
        if self.loose and not places:
            return _with_trainable_models(graph.with_node(replace(self._named(graph), calls=(Call(),))))
        if self.inputs and not places:
            return _with_trainable_models(self._branch(graph))
        if not places and len(graph.output_refs) > 1:
            raise EditError("say where it goes, with after=, before= or inputs=.")
        places = places or [graph.output_refs[0].layer]
        if len({path.rpartition("/")[0] for path in places}) > 1:
            raise EditError(f"{some_layers(places)} are not in the same model.")
        splice = partial(self._splice, inputs=relative(self.inputs, places[0]))
        return _with_trainable_models(within(graph, places[0], splice))

    def _named(self, graph: Graph) -> Node:
        node = self.node
        if self.automatic_name and node.name in graph.nodes:
            node = node.named(free_name(stem_of(node.class_name), graph.nodes))
        check_new_name(node.name, graph.nodes)
        return node

    def _input(self, graph: Graph) -> Graph:
        """On an empty canvas, it takes the place of the one input that was made from the data."""
        graph = replace(graph, nodes={}) if list(graph.nodes) == [FIRST_INPUT] else graph
        node = replace(self._named(graph), calls=(Call(),))
        if not graph.nodes:
            return replace(graph, inputs=Ref(node.name), outputs=Ref(node.name)).with_node(node)
        return replace(graph, inputs=with_port(graph.inputs, Ref(node.name))).with_node(node)

    def _branch(self, graph: Graph) -> Graph:
        """A layer that starts a branch is an output, so that it stays until it is connected."""
        graph, feeds = outputs_at(graph, self.inputs)
        node = self._named(graph)
        outputs = Ref(node.name) if graph.is_bare else with_port(graph.outputs, Ref(node.name))
        graph = graph.with_node(replace(node, calls=(call_on(node, feeds),), ends_branch=True))
        return without_branch_outputs(replace(graph, outputs=outputs), feeds)

    def _splice(self, graph: Graph, place: str, inputs: list[str]) -> Graph:
        graph, feeds = outputs_at(graph, inputs)
        node = self._named(graph)
        if self.before is None:
            target, cut = None, [Ref(place, index) for index in range(len(graph.nodes[place].calls))]
            node = replace(node, ends_branch=graph.nodes[place].ends_branch)
        else:
            target = graph.nodes[last_name(self.before)]
            cut = self._edges_into(graph, target)
        spliced = {ref: Ref(node.name, index) for index, ref in enumerate(cut)}

        def through(ref: Ref) -> Ref:
            return spliced.get(ref, ref)

        rewired = graph.with_node(target.rewired(through)) if target else graph.rewired(through, place)
        # A side branch that starts at the cut and feeds the new layer must not come after it too.
        side = upstream(graph, [ref for ref in feeds if graph.nodes[ref.layer].ends_branch and target is None])[0]
        nodes = {**rewired.nodes, **{name: graph.nodes[name] for name, _ in side}}
        calls = (call_on(node, feeds) if feeds else call_like_neighbour(graph, node, ref) for ref in cut)
        node = replace(node, calls=tuple(calls))
        return without_branch_outputs(replace(rewired, nodes=nodes, inputs=graph.inputs).with_node(node), feeds)

    def _edges_into(self, graph: Graph, target: Node) -> list[Ref]:
        if target.is_input:
            raise EditError(f'nothing comes before the input "{target.name}". Insert after it instead.')
        if target.is_loose:
            raise EditError(f'"{target.name}" has no input yet. Connect it first.')
        feeds = [list(dict.fromkeys(leaves(call.args, Ref))) or list(call.refs) for call in target.calls]
        if target.parts.are_listed and self.after is None:
            feeds = [ways_in(graph, (target.name, index)) for index in range(len(target.calls))]
        if self.after is None:
            if merged := next((refs for refs in feeds if len(refs) > 1), None):
                sources = quoted(ref.layer for ref in merged)
                raise EditError(f'"{target.name}" has several inputs: {sources}. Name one with after=.')
            return list(dict.fromkeys(refs[0] for refs in feeds))
        cut = dict.fromkeys(ref for call in target.calls for ref in call.refs if ref.layer == last_name(self.after))
        if not cut:
            sources = quoted(ref.layer for refs in feeds for ref in refs)
            raise EditError(f'"{self.after}" does not feed "{self.before}", whose input comes from {sources}.')
        return [ref for ref in cut if not (ref.output and target.is_block and replace(ref, output=0) in cut)]


@dataclass(frozen=True)
class Remove:
    paths: tuple[str, ...]

    @property
    def action(self) -> str:
        return f"remove {some_layers(self.paths)}".strip()

    def apply(self, graph: Graph) -> Graph:
        if not self.paths:
            raise EditError("name at least one layer.")
        if any(locate(graph, path).sublayer for path in self.paths):
            layers = tuple(path for path in self.paths if not locate(graph, path).sublayer)
            sublayers = tuple(path for path in self.paths if path not in layers)
            graph = _change_parts(graph, sublayers, lambda node: node, without_sublayer)
            return Remove(layers).apply(graph) if layers else graph
        for path in self.paths:
            if find(graph, path).is_input and "/" in path:
                raise EditError(f'"{path}" is an input, and the layers after it would have nothing to work on.')
        start, heads = graph, [ref for ref in graph.output_refs if ref.layer in self.paths]
        if heads and len(graph.output_refs) > 1:
            if (outputs := without_ports(graph.outputs, heads)) is None:
                raise EditError("no output would be left. Use set_outputs to choose others.")
            graph = replace(graph, outputs=outputs)
        # Inner layers go before their model, and earlier ones first, so that a merge sees what is left of its branches.
        order = {name: place for place, (name, _) in enumerate(call_order(graph)) if name in self.paths}
        for path in sorted(dict.fromkeys(self.paths), key=lambda path: order.get(path, -path.count("/"))):
            if path.partition("/")[0] in graph.nodes:  # It may have gone with an input.
                graph = within(graph, path, without_input if find(graph, path).is_input else bypass)
        return (
            without_idle_inputs(start, without_unused_outputs(start, graph))
            if heads and len(start.output_refs) > 1
            else graph
        )


@dataclass(frozen=True)
class Replace:
    path: str
    node: Node
    automatic_name: bool = False

    @property
    def action(self) -> str:
        return f'replace "{self.path}" with {self.node.class_name}'

    def apply(self, graph: Graph) -> Graph:
        return _with_trainable_models(within(graph, self.path, self._swap))

    def _swap(self, graph: Graph, name: str) -> Graph:
        old = graph.nodes[name]
        if old.is_input != self.node.is_input:
            raise EditError("an input can replace, and be replaced by, only another input.")
        calls = old.calls
        if old.class_name != self.node.class_name and not old.is_loose:
            calls = tuple(_call_for(self.node, graph, (name, index)) for index in range(len(calls)))
        calls = tuple(call.with_argument("training", len(call.args), None) for call in calls)
        graph = graph.with_node(replace(self.node.named(name).in_place_of(old), calls=calls))
        return graph if self.automatic_name else _rename(graph, name, self.node.name)


@dataclass(frozen=True)
class Update:
    """`assigned` is for `Node.assigned`. A setting that is among the `parameters` of its call is an argument.

    For a nested subclassed model, `inner` is the graph that the settings come to.
    """

    path: str
    settings: Mapping[str, Any]
    objects: Mapping[str, Any] = field(default_factory=dict)
    assigned: Mapping[str, Any] = field(default_factory=dict)
    parameters: tuple[str, ...] = ()
    inner: Graph | None = None

    @property
    def action(self) -> str:
        shown = (f"{key}={value!r}" if len(repr(value)) < 24 else key for key, value in self.settings.items())
        return f'update "{self.path}" ({", ".join(shown)})'

    def apply(self, graph: Graph) -> Graph:
        settings = dict(self.settings)
        if inner := self.inner:
            graph = within(graph, self.path, lambda held, name: held.with_node(held.nodes[name].with_inner(inner)))
            settings = {key: settings[key] for key in ("name", "trainable", *self.parameters[1:]) if key in settings}
        if "trainable" in settings:
            trainable = settings.pop("trainable")
            if not isinstance(trainable, bool):
                raise EditError('"trainable" must be True or False.')
            graph = SetTrainable((self.path,), trainable).apply(graph)
            if not settings:
                return graph

        node = find(graph, self.path)
        new_name = settings.pop("name", node.name)
        for key in [key for key in settings if key in self.parameters[1:] and not paths_of(key, node.settings)]:
            value, place = settings.pop(key), self.parameters.index(key)
            calls = tuple(call.with_argument(key, place, value) for call in find(graph, self.path).calls)
            graph = within(graph, self.path, partial(_with_calls, calls=calls))
        if node.inner and settings:
            raise EditError(f'"{node.name}" is a nested model. Update a layer inside it, as "{self.path}/<layer>".')

        def change(node: Node) -> Node:
            assigned = {**node.assigned, **{key: self.assigned.get(key) for key in settings}}
            return replace(with_updates(node, settings), objects={**node.objects, **self.objects}, assigned=assigned)

        graph = _change_layers(graph, (self.path,), change) if settings else graph
        return Rename(self.path, new_name).apply(graph)


@dataclass(frozen=True)
class Rename:
    path: str
    new: str

    @property
    def action(self) -> str:
        return f'rename "{self.path}" to "{self.new}"'

    def apply(self, graph: Graph) -> Graph:
        return within(graph, self.path, partial(_rename, new=self.new))


@dataclass(frozen=True)
class SetTrainable:
    paths: tuple[str, ...]
    trainable: bool

    @property
    def action(self) -> str:
        return f"{'unfreeze' if self.trainable else 'freeze'} {some_layers(self.paths) or 'all layers'}"

    def apply(self, graph: Graph) -> Graph:
        of_sublayer = partial(with_sublayer_flag, trainable=self.trainable)
        return _with_trainable_models(_change_parts(graph, self.paths, self._set, of_sublayer))

    def _set(self, node: Node) -> Node:
        if node.is_input or node.is_operation:
            return node
        flags = {} if self.trainable or "trainable" in node.settings else {"": False}
        return replace(node.with_settings(with_flag(node.settings, self.trainable)), flags=flags)


@dataclass(frozen=True)
class Reset:
    paths: tuple[str, ...]

    @property
    def action(self) -> str:
        return f"reset {some_layers(self.paths) or 'all layers'}"

    def apply(self, graph: Graph) -> Graph:
        return _change_parts(graph, self.paths, self._anew, with_sublayer_reset)

    @staticmethod
    def _anew(node: Node) -> Node:
        return replace(node.in_place_of(node), identity=new_identity(), was_reset=True)


@dataclass(frozen=True)
class Connect:
    path: str
    inputs: tuple[str, ...]

    @property
    def action(self) -> str:
        return f'connect "{self.path}" to {some_layers(self.inputs) or "nothing"}'

    def apply(self, graph: Graph) -> Graph:
        node = find(graph, self.path)
        for path in self.inputs:
            find(graph, path)
        if node.is_input:
            raise EditError(f'"{self.path}" is an input, so nothing can feed it.')
        if len(node.calls) > 1:
            raise EditError(f"{node.label} is called {len(node.calls)} times. Assign the config to rewire one call.")
        return within(graph, self.path, self._feed)

    def _feed(self, before: Graph, name: str) -> Graph:
        graph, refs = outputs_at(before, relative(self.inputs, self.path))
        node = graph.nodes[name]
        old = node.calls[0]
        # Of a layer with several outputs, the one that it takes now.
        taken = {ref.layer: ref for ref in reversed(old.refs) if graph.nodes[ref.layer].inner is None}
        refs = [taken.get(ref.layer, ref) for ref in refs]
        call = old.with_operands(refs)
        if call is None:
            options = {key: value for key, value in old.kwargs.items() if not Call([value]).refs}
            call = Call(call_on(node, refs).args if refs else (), options)
        return without_unused_outputs(
            before, without_branch_outputs(graph.with_node(replace(node, calls=(call,))), refs)
        )


@dataclass(frozen=True)
class SetOutputs:
    """`paths` is a mapping for a model that is to give a dict."""

    paths: tuple[str, ...] | Mapping[str, str]

    @property
    def action(self) -> str:
        return f"set the outputs to {some_layers(self._layers) or 'nothing'}"

    @property
    def _layers(self) -> list[str]:
        return list(self.paths.values() if isinstance(self.paths, Mapping) else self.paths)

    def apply(self, before: Graph) -> Graph:
        graph, refs = outputs_at(before, self._layers)
        if not refs:
            raise EditError("name at least one layer.")
        if twice := [path for path, ref in zip(self._layers, refs, strict=True) if refs.count(ref) > 1]:
            raise EditError(f'"{twice[0]}" would be an output twice. Name it once.')
        known = before.outputs.items() if isinstance(before.outputs, dict) else ()
        keys = {ref: key for key, ref in known if isinstance(ref, Ref)}
        outputs: object = refs if len(refs) > 1 else refs[0]
        if isinstance(self.paths, Mapping):
            if not all(isinstance(key, str) for key in self.paths):
                raise EditError("the keys of a dict of outputs must be text.")
            outputs = dict(zip(self.paths, refs, strict=True))
        elif keys.keys() & refs:
            names = [keys.get(ref, path.replace("/", "_")) for path, ref in zip(self.paths, refs, strict=True)]
            if len(set(names)) < len(names):
                raise EditError("two outputs would have the same key. Give a dict from keys to layers.")
            outputs = dict(zip(names, refs, strict=True))
        nodes = {
            name: replace(node, ends_branch=False) if node.ends_branch else node for name, node in graph.nodes.items()
        }
        return without_idle_inputs(before, without_unused_outputs(before, replace(graph, nodes=nodes, outputs=outputs)))


@dataclass(frozen=True)
class Assign:
    config: object
    known_objects: KnownObjects

    @property
    def action(self) -> str:
        return "assign the config"

    @property
    def adds_copies(self) -> bool:
        return has_copies(self.config)

    def apply(self, graph: Graph) -> Graph:
        assigned = replace(read_config(self.config, graph, self.known_objects), began_empty=graph.began_empty)
        return assigned if graph.settings["trainable"] else _with_trainable_models(assigned)


class Copy(NamedTuple):
    """The paths of the layer that it repeats, and of the one before it."""

    source: str
    after: str


def duplicated(graph: Graph, paths: Sequence[str]) -> tuple[Graph, dict[str, Copy]]:
    """The graph, and the copies by path. Joined layers are repeated as a block."""
    if not paths:
        raise EditError("name at least one layer.")
    for path in paths:
        if find(graph, path).is_input or find(graph, path).is_loose:
            raise EditError(f'nothing feeds "{path}", so its copy would have no place.')
    names, copies = relative(paths, paths[0]), dict[str, Copy]()
    if any("/" in name for name in names):
        raise EditError(f"{some_layers(paths)} are not in the same model.")

    def repeat(holder: Graph, _: str) -> Graph:
        for block in _blocks(holder, names):
            holder, made = _with_copy(holder, block)
            copies.update(made)
        return holder

    prefix = paths[0].removesuffix(names[0])
    result = within(graph, paths[0], repeat)
    return result, {prefix + name: Copy(prefix + each.source, prefix + each.after) for name, each in copies.items()}


def _with_calls(graph: Graph, name: str, calls: tuple[Call, ...]) -> Graph:
    return graph.with_node(replace(graph.nodes[name], calls=calls))


def _rename(graph: Graph, name: str, new: str) -> Graph:
    if new == name:
        return graph
    check_new_name(new, graph.nodes)
    nodes = [node.named(new) if node.name == name else node for node in graph.nodes.values()]
    renamed = replace(graph, nodes={node.name: node for node in nodes})
    return renamed.rewired(lambda ref: replace(ref, layer=new) if ref.layer == name else ref, name)


def _call_for(node: Node, graph: Graph, source: tuple[str, int]) -> Call:
    """Only the inputs mean the same to every type of layer. Recurrent ones share more."""
    call = graph.call_at(source)
    merged = call.args[:1] and isinstance(call.args[0], list)
    kwargs = {}
    if node.class_name in _STATES and graph.nodes[source[0]].class_name in _STATES:
        kwargs = dict(call.kwargs)
        if states := list(leaves(kwargs.get("initial_state"), Ref)):
            # An LSTM's second state is the next output of the layer that gives the first.
            states += [replace(states[-1], output=states[-1].output + 1)]
            kwargs["initial_state"] = states[: _STATES[node.class_name]]
    return Call([call.args[0]] if merged else call_on(node, [main_input(graph, source)]).args, kwargs)


def _change_layers(graph: Graph, paths: tuple[str, ...], change: Callable[[Node], Node]) -> Graph:
    """Changes the named layers, or all, whatever is nested in them, and the same layers wherever else they are."""

    def deeply(node: Node) -> Node:
        return change(replace(node, inner=_change_layers(node.inner, (), change)) if node.inner else node)

    if not paths:
        return replace(graph, nodes={name: deeply(node) for name, node in graph.nodes.items()})
    for path in paths:
        find(graph, path)
    nodes = dict(graph.walk())
    inside = tuple(f"{path}/" for path in paths)
    named = {path for path in nodes if f"{path}/".startswith(inside)}
    shared = {nodes[path].shared_as for path in named} - {None}
    copies = [path for path, node in nodes.items() if node.shared_as in shared and path not in named]
    for path in (*paths, *copies):
        graph = within(graph, path, lambda graph, name: graph.with_node(deeply(graph.nodes[name])))
    return graph


def _change_parts(
    graph: Graph, paths: tuple[str, ...], of_layer: Callable[[Node], Node], of_sublayer: Callable[..., Node]
) -> Graph:
    """As `_change_layers`, for paths that may be those of sublayers."""
    places = [locate(graph, path) for path in paths]
    for path, _, sublayer in places:
        if sublayer:
            graph = _change_layers(graph, (path,), partial(of_sublayer, sublayer=sublayer))
    whole = tuple(place.path for place in places if not place.sublayer)
    return _change_layers(graph, whole, of_layer) if whole or not paths else graph


def _with_trainable_models(graph: Graph) -> Graph:
    """A frozen model trains nothing, so a model is unfrozen as soon as one of its layers is."""
    nodes = graph.nodes.values()
    graph = graph.with_nodes(
        node.with_inner(_with_trainable_models(node.inner)) if node.inner else node for node in nodes
    )
    if graph.settings["trainable"]:
        return graph
    layers = (node for node in graph.nodes.values() if not (node.is_input or node.is_operation))
    unfrozen = any(node.trainable for node in layers)
    return replace(graph, settings={**graph.settings, "trainable": True}) if unfrozen else graph


def _blocks(graph: Graph, names: Sequence[str]) -> list[list[str]]:
    blocks: list[list[str]] = []
    for name in (name for name in graph.nodes if name in names):
        fed_by = set(graph.nodes[name].feeders)
        joined = [block for block in blocks if fed_by.intersection(block)]
        blocks = [block for block in blocks if block not in joined] + [[*(n for block in joined for n in block), name]]
    return blocks


def _with_copy(graph: Graph, block: list[str]) -> tuple[Graph, dict[str, Copy]]:
    feeds = {ref for name in block for call in graph.nodes[name].calls for ref in call.refs}
    ends = [name for name in block if Ref(name) not in feeds]
    if any(len(graph.nodes[name].calls) > 1 for name in block):
        raise EditError("a layer that is called more than once has no single place for its copy.")
    entries = {ref for name in block for ref in ways_in(graph, (name, 0)) if ref.layer not in block}
    if len(ends) != 1 or len(entries) != 1:
        raise EditError("a block needs one way in and one way out. Select all the layers between two others.")
    names: dict[str, str] = {}
    for name in block:
        names[name] = _copy_name(name, {*graph.nodes, *names.values()})
    end = ends[0]

    def after_copy(ref: Ref) -> Ref:
        """Only the first output of a block's copy starts as that of the block."""
        is_moved = ref.layer == end and not (ref.output and graph.nodes[end].is_block)
        return replace(ref, layer=names[end]) if is_moved else ref

    def into_copy(ref: Ref) -> Ref:
        return replace(ref, layer=names[ref.layer]) if ref.layer in names else Ref(end) if ref in entries else ref

    result = graph.rewired(after_copy)
    for name in block:
        copy = replace(graph.nodes[name].named(names[name]), identity=new_identity(), shared_as=None)
        result = result.with_node(copy.rewired(into_copy))
    return result, dict(zip(names.values(), map(Copy, names, [end, *names.values()]), strict=True))


def _copy_name(name: str, taken: Container[str]) -> str:
    return free_name(f"{name.partition('_copy')[0]}_copy", taken)
