"""From a Keras 3 model config to a graph, and back to the config that Keras would write."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from regraft.errors import EditError, quoted, suggest
from regraft.graph.layer_paths import FreeNames, check_new_name, stem_of
from regraft.graph.nests import as_json, flaw_in, substitute
from regraft.graph.shapes import CheckedGraph, ConfigFormat
from regraft.graph.structure import Call, Graph, Json, Node, Ref, map_refs
from regraft.graph.wiring import main_input

HEADER_KEYS = ("module", "class_name", "registered_name")
COPY_OF = "copy_of"

_GRAPH_KEYS = ("name", "trainable", "dtype", "layers", "input_layers", "output_layers", "build_input_shape")
KnownObjects = Mapping[str, Node]
"""The layers that a model has or has had, by name, for their live objects."""


def read_config(config: object, previous: Graph | None = None, known: KnownObjects | None = None) -> Graph:
    """Reads a config, as a dict or JSON text.

    Against a `previous` graph, layers of the same name and type keep their identity and live objects, and the
    neighbours of layers that are gone are joined.
    """
    plain = config_json(config) if previous else _as_model_json(config)
    return _read_model(plain, previous, known or {})


def config_json(config: object) -> Json:
    """A copy of a config that someone has given, as a dict or JSON text."""
    if flaw := flaw_in(plain := _as_model_json(config)):
        raise EditError(f"the config {flaw}.")
    return plain


def has_copies(config: object) -> bool:
    """Of a config that has been read."""

    def within(entry: Json) -> bool:
        return COPY_OF in entry or (is_model(entry) and any(map(within, entry["config"]["layers"])))

    return within(_as_model_json(config))


def config_text(checked: CheckedGraph) -> str:
    if not (written := checked.written):
        written.append(json.dumps(_ConfigWriter(checked.config_format, checked).model(checked.graph)))
    return written[0]


def unchecked_config_text(graph: Graph, config_format: ConfigFormat) -> str:
    """For a graph that does not work yet, and so has no shapes."""
    return json.dumps(_ConfigWriter(config_format, None).model(graph))


def is_model(entry: Any) -> bool:
    """Whether a serialized object is a Sequential or Functional model, or a subclass that is written like one."""
    if not (isinstance(entry, dict) and isinstance(entry.get("class_name"), str)):
        return False
    config = entry.get("config")
    if not (isinstance(config, dict) and isinstance(config.get("layers"), list | tuple)):
        return False
    first = config["layers"][0] if config["layers"] else None
    has_input = isinstance(first, dict) and first.get("class_name") == "InputLayer"
    return has_input or "input_layers" in config or entry["class_name"] in ("Sequential", "Functional")


def arguments_in(config: Json) -> Json:
    """What a subclass has added to a model's config."""
    return {key: value for key, value in config.items() if key not in _GRAPH_KEYS}


def _as_model_json(config: object) -> Json:
    try:
        plain = json.loads(config.lstrip("\ufeff")) if isinstance(config, str) else as_json(config)
    except (ValueError, TypeError, RecursionError) as error:
        raise EditError(f"the config is not JSON: {error}.") from None
    if not is_model(plain):
        raise EditError(
            'a config is a dict with "class_name", and a "config" that has a list of "layers", '
            "as json.loads(model.to_json()) gives."
        )
    return dict(plain)


def _read_model(entry: Json, previous: Graph | None, known: KnownObjects) -> Graph:
    config, class_name = entry["config"], entry["class_name"]
    sequential = "input_layers" not in config and class_name != "Functional"
    same_class = previous is not None and previous.header["class_name"] == class_name
    if previous and not same_class and class_name not in ("Sequential", "Functional"):
        raise EditError(f'the model\'s "class_name" must be "Sequential" or "Functional", not "{class_name}".')
    settings = {key: config[key] for key in ("name", "trainable", "dtype") if key in config}
    if not isinstance(settings.get("name", ""), str) or not isinstance(settings.get("trainable", True), bool):
        raise EditError('the model\'s "name" must be text, and its "trainable" true or false.')
    if previous and settings.get("name", previous.settings["name"]) != previous.settings["name"]:
        check_new_name(settings["name"], ())
    nodes: dict[str, Node] = {}
    names = FreeNames()
    for position, layer in enumerate(config["layers"]):
        node = _read_node(layer, position, nodes, names, previous, known)
        if node.is_input:
            calls: tuple[Call, ...] = (Call(),)
        elif sequential:
            calls = (Call.on(Ref(_last_in_chain(nodes))),)
        else:
            calls = _read_calls(layer.get("inbound_nodes"), node.name)
        nodes[node.name] = replace(node, calls=calls)
    if sequential:
        outputs, inputs = Ref(_last_in_chain(nodes)), Ref(next(iter(nodes)))
    else:
        inputs, outputs = (
            _read_ports(config.get(key), key, nodes, previous) for key in ("input_layers", "output_layers")
        )
        if previous:
            inputs, outputs = _shaped_like(previous.inputs, inputs), _shaped_like(previous.outputs, outputs)
    graph = Graph(
        header={key: entry.get(key) for key in HEADER_KEYS},
        settings={
            "name": previous.settings["name"] if previous else stem_of(class_name),
            "trainable": True,
            **({"dtype": previous.settings["dtype"]} if previous and "dtype" in previous.settings else {}),
            **settings,
        },
        nodes=nodes,
        inputs=inputs,
        outputs=outputs,
        began_sequential=sequential,
        arguments=arguments_in(config),
    )
    if previous and previous.began_sequential and not previous.is_sequential and not sequential:
        graph, same_class = replace(graph, header=previous.header, began_sequential=True), True
    elif previous and same_class and graph.arguments != previous.arguments:
        raise EditError(f'a config cannot change what "{class_name}" was made with. Set it on editor.model.')
    if previous and same_class:
        kept = ("model_class", "own", "arguments", "config_has_graph", "subclassed", "takes_training")
        graph = replace(graph, **{name: getattr(previous, name) for name in kept})
    elif previous and previous.model_class is None:
        graph = replace(graph, own=previous.own)
    graph = graph.rewired(lambda ref: _resolve(ref, nodes, previous))
    declared = sorted(ref.layer for ref in graph.input_refs)
    if declared != (present := sorted(name for name, node in nodes.items() if node.is_input)):
        raise EditError(f"the model's inputs are {quoted(declared)}, but its InputLayers are {quoted(present)}.")
    return graph


def _last_in_chain(nodes: dict[str, Node]) -> str:
    if not nodes:
        raise EditError("a Sequential must start with an input. Add keras.Input(shape) as its first layer.")
    return next(reversed(nodes))


def _read_node(
    entry: Any, position: int, taken: Mapping[str, Node], names: FreeNames, previous: Graph | None, known: KnownObjects
) -> Node:
    if not (
        isinstance(entry, dict) and isinstance(entry.get("class_name"), str) and isinstance(entry.get("config"), dict)
    ):
        raise EditError(f'entry {position} of "layers" must be a dict with a "class_name" and a "config" dict.')
    name = entry["config"].get("name", entry.get("name"))
    if name is None:
        name = names.next(stem_of(entry["class_name"]), taken, previous.nodes if previous else ())
    if entry.get("name", name) != name:
        raise EditError(f'one entry is named both "{entry["name"]}" and "{name}". Use rename to change a name.')
    if not isinstance(name, str) or name in taken or (previous and name not in previous.nodes):
        check_new_name(name, taken)
    old = previous.nodes.get(name) if previous else None
    if is_model(entry):
        node = Node(name, {}, inner=_read_model(entry, old.inner if old else None, known))
    else:
        header = {"module": "keras.layers", "registered_name": None} | {k: entry[k] for k in HEADER_KEYS if k in entry}
        spec = {**header, "config": entry["config"]}
        namesakes = [each for each in (known.get(name), _copied(entry, previous), old) if each]
        objects = {key: thing for each in (*known.values(), *namesakes) for key, thing in each.objects.items()}
        originals = [each.original for each in namesakes if each.class_name == entry["class_name"]]
        node = Node(name, spec, objects=objects, original=originals[-1] if originals else None)
    if old and (old.class_name == node.class_name or (old.inner and node.inner)):
        flags = old.flags if old.settings.get("trainable") == node.settings.get("trainable") else {}
        node = replace(node, identity=old.identity, flags=flags, shared_as=old.shared_as, resets=old.resets)
        node = replace(node, replaces=old.replaces, was_reset=old.was_reset, ends_branch=old.ends_branch)
        node = replace(node, unfollowed=old.unfollowed)
    elif old:
        node = node.in_place_of(old)
    return node.named(name)


def _copied(entry: Json, previous: Graph | None) -> Node | None:
    """The layer that a new one takes after, in all that a config leaves out."""
    if (source := entry.get(COPY_OF)) is None:
        return None
    if not (previous and isinstance(source, str) and source in previous.nodes):
        raise EditError(f'"{COPY_OF}" is "{source}", and must name a layer that is in the same model already.')
    return previous.nodes[source]


def _read_calls(inbound: Any, name: str) -> tuple[Call, ...]:
    def tensor(part: Json) -> Ref:
        history = part["config"].get("keras_history") if isinstance(part.get("config"), dict) else None
        if not _is_ref(history):
            raise EditError(f'an input of "{name}" has no "keras_history" of the form [layer, call, output].')
        assert history is not None
        return Ref(*history)

    calls = []
    for entry in inbound if isinstance(inbound, list) else ():
        if not (isinstance(entry, dict) and isinstance(entry.get("kwargs", {}), dict)):
            raise EditError(f'the "inbound_nodes" of "{name}" must be dicts with "args" and "kwargs", as in Keras 3.')
        args = entry.get("args", [])
        if isinstance(args, dict) and args.get("class_name") == "__tuple__":
            args = args.get("config", {}).get("value")
        if not isinstance(args, list):
            raise EditError(f'the "args" of "{name}" must be a list.')
        calls.append(Call(*substitute([args, entry.get("kwargs", {})], _is_tensor, tensor)))
    if not calls or not all(call.refs for call in calls):
        raise EditError(f'"{name}" has no input. Give it "inbound_nodes", or add it with insert.')
    return tuple(calls)


def _read_ports(ports: Any, key: str, nodes: Mapping[str, Node], previous: Graph | None) -> Any:
    if _is_ref(ports):
        node = nodes.get(ports[0]) or (previous.nodes.get(ports[0]) if previous else None)
        return Ref(ports[0], max(0, ports[1] - _port_offset(node)), ports[2])
    if isinstance(ports, list) and ports:
        return [_read_ports(port, key, nodes, previous) for port in ports]
    if isinstance(ports, dict) and ports:
        if ports.get("class_name") == "__tuple__" and isinstance(ports.get("config"), dict):
            return _read_ports(ports["config"].get("value"), key, nodes, previous)
        return {name: _read_ports(port, key, nodes, previous) for name, port in ports.items()}
    raise EditError(f'"{key}" must be [layer, call, output], or a list or dict of those.')


def _shaped_like(earlier: Any, ports: Any) -> Any:
    """JSON does not tell a tuple from a list, and an old config has a list of one in the place of one tensor."""
    if isinstance(ports, list) and isinstance(earlier, Ref) and len(ports) == 1:
        return ports[0]
    return tuple(ports) if isinstance(ports, list) and isinstance(earlier, tuple) else ports


def _port_offset(node: Node | None) -> int:
    """In `output_layers`, and only there, Keras counts the calls of a nested Functional model from one."""
    return int(node is not None and node.inner is not None and not node.inner.is_sequential)


def _resolve(ref: Ref, nodes: Mapping[str, Node], previous: Graph | None) -> Ref:
    while ref.layer not in nodes:
        old = previous.nodes.get(ref.layer) if previous else None
        if previous is None or old is None or ref.call >= len(old.calls) or ref.output:
            raise EditError(f'the config uses a layer "{ref.layer}" that it does not have. {suggest(ref.layer, nodes)}')
        if old.is_input:
            raise EditError(f'the input "{ref.layer}" is gone, and the layers after it would have nothing to work on.')
        ref = main_input(previous, ref.source)
    if ref.call >= len(nodes[ref.layer].calls):
        raise EditError(f'the config uses call {ref.call} of "{ref.layer}", which is not called that often.')
    if ref.output and nodes[ref.layer].is_input:
        raise EditError(f'the config uses output {ref.output} of the input "{ref.layer}", which has only output 0.')
    return ref


def _is_tensor(part: Any) -> bool:
    return isinstance(part, dict) and part.get("class_name") == "__keras_tensor__"


def _is_ref(part: Any) -> bool:
    return (
        isinstance(part, list)
        and len(part) == 3
        and isinstance(part[0], str)
        and all(isinstance(number, int) and number >= 0 for number in part[1:])
    )


class _ConfigWriter:
    def __init__(self, config_format: ConfigFormat, checked: CheckedGraph | None) -> None:
        self._config_format = config_format
        self._checked = checked

    def model(self, graph: Graph) -> Json:
        return self._sequential(graph) if graph.is_sequential else self._functional(graph)

    def _sequential(self, graph: Graph) -> Json:
        chain = [graph.nodes[graph.outputs.layer]]
        while not chain[-1].is_input:
            chain.append(graph.nodes[chain[-1].calls[0].refs[0].layer])
        shape = chain[-1].settings.get("batch_shape")
        config = {**graph.settings, "layers": [self._chained(node) for node in reversed(chain)]}
        if self._config_format.writes_build_input_shape:
            config["build_input_shape"] = shape
        return {**graph.header, "config": config | graph.arguments, "build_config": {"input_shape": shape}}

    def _chained(self, node: Node) -> Json:
        """Keras would lose the name of a layer that leaves it out of its config, and layers match by name."""
        return self._node(node) if "name" in node.settings else {**self._node(node), "name": node.name}

    def _functional(self, graph: Graph) -> Json:
        def tensor(ref: Ref) -> Json:
            spec = self._checked.spec_of(ref, graph) if self._checked else None
            known = {"shape": spec.shape, "dtype": spec.dtype} if spec else {}
            history = [ref.layer, ref.call, ref.output]
            return {"class_name": "__keras_tensor__", "config": {**known, "keras_history": history}}

        def ports(refs: Any) -> Any:
            return map_refs(refs, lambda ref: [ref.layer, ref.call + _port_offset(graph.nodes[ref.layer]), ref.output])

        def entry(node: Node) -> Json:
            calls = [{"args": call.args, "kwargs": call.kwargs} for call in node.calls if call.refs]
            return {**self._node(node), "name": node.name, "inbound_nodes": map_refs(calls, tensor)}

        return {
            **(self._config_format.functional_header if graph.began_sequential else graph.header),
            "config": {
                "name": graph.settings["name"],
                "trainable": graph.settings["trainable"],
                "layers": [entry(node) for node in graph.nodes.values()],
                "input_layers": ports(graph.inputs),
                "output_layers": ports(graph.outputs),
                **({} if graph.began_sequential else graph.arguments),
            },
            "build_config": {"input_shape": None},
        }

    def _node(self, node: Node) -> Json:
        if node.inner:
            return {**self.model(node.inner), "compile_config": {}}
        build_config = self._checked.facts[node.identity].build_config if self._checked else None
        return node.spec if build_config is None else {**node.spec, "build_config": build_config}
