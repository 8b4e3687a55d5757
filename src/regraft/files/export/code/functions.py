"""A graph as functions that build it with the Functional API: one for the model, and one for each nested model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.export.code.naming import RUNNING, Scope, is_operation, layer_names
from regraft.files.export.code.operations import expression
from regraft.files.export.code.wrapping import wrapped
from regraft.graph.order import upstream
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Call, Graph, Node, Ref
from regraft.keras_bridge.hollow import make_hollow
from regraft.keras_bridge.instantiate import arguments, instantiate, symbolic
from regraft.keras_bridge.originals import serialize
from regraft.versions.script.syntax import call, indented, keywords, literal, statement, text
from regraft.versions.script.values import Unwritable, Values

Source = tuple[str, int]


class Program:
    """`twins` are the nodes that stand for one layer in several models. It is made once, and passed down."""

    def __init__(self, checked: CheckedGraph, values: Values, twins: Mapping[int, int]) -> None:
        self.checked, self.values, self.twins = checked, values, twins
        self.functions: list[list[str]] = []
        # First, since they claim the names of the user's classes and functions.
        self.constructors = dict(self._constructors(checked.graph))
        self.scope = Scope(values.names.live)
        nodes = {node.identity: node for _, node in checked.graph.walk()}
        self.shared = {first: self.scope.new(f"{nodes[first].name}_layer") for first in dict.fromkeys(twins.values())}
        self.body = [f"{name} = {self.constructors[first]}" for first, name in self.shared.items()]
        lines, self.result = _Function(self, checked.graph).write(checked.graph.settings["name"], nested=False)
        self.body += lines

    def nested(self, node: Node, name: str) -> str:
        """Defines the function for a nested model, and returns its call."""
        assert node.inner is not None
        function = self.scope.new(f"build_{node.name}")
        inside = (self.twins[each.identity] for _, each in node.inner.walk() if each.identity in self.twins)
        head = call(function, [self.shared[first] for first in dict.fromkeys(inside)])
        lines, result = _Function(self, node.inner).write(name, nested=True)
        self.functions.append([f"def {head}:", *indented([*lines, f"return {result[0]}", *result[1:]])])
        return head

    def _constructors(self, graph: Graph) -> Iterator[tuple[int, str]]:
        names = layer_names(graph)
        if graph.model_class:
            self.values.names.of_object(graph.model_class, "the model")
        for name, node in graph.nodes.items():
            if node.inner:
                yield from self._constructors(node.inner)
            elif node.is_input:
                yield node.identity, _input(node, names[name])
            elif name in names:
                yield node.identity, self.entry(node.named(names[name]))

    def entry(self, node: Node) -> str:
        try:
            return self.values.of_entry(node.spec, node.objects, text(node.name))
        except Unwritable as error:
            raise FormatError(
                f"no code makes {node.label} again from its config. Check its get_config(), or export a .keras file."
            ) from error


class _Function:
    def __init__(self, program: Program, graph: Graph) -> None:
        self._program, self._graph = program, graph
        self._names = layer_names(graph)
        self._scope = Scope(program.scope.taken)
        self._layers: dict[str, str] = {}
        self._tensors: dict[Ref, str] = {}
        self._lines: list[str] = []
        # Depth first, so that each branch is written in one piece.
        self._order = upstream(graph, [*graph.input_refs, *graph.output_refs])[1]
        self._uses = Counter([*graph.output_refs, *(ref for at in self._order for ref in graph.call_at(at).refs)])

    def write(self, name: str, *, nested: bool) -> tuple[list[str], list[str]]:
        """The statements, and the lines of the expression that gives the model."""
        graph = self._graph
        own = graph.model_class if graph.is_sequential or not graph.began_sequential else None
        kind = own and self._program.values.names.of_object(own, "the model")
        settings = [f"name={text(name)}"]
        for key, value in graph.arguments.items() if own else ():
            objects = graph.own.objects if graph.own else {}
            settings += keywords({key: self._program.values.of_entry(value, objects, text(name))})
        # Weights are filed under the class of a nested model, so a Sequential stays one there.
        if graph.is_sequential and (nested or kind):
            layers = [line for each, _ in self._order for line in wrapped(f"{self._layer(graph.nodes[each])},")]
            return [], [
                f"{kind or 'keras.Sequential'}(",
                *indented(["[", *indented(layers), "],", *(f"{each}," for each in settings)]),
                ")",
            ]
        for source, following in zip(self._order, [*self._order[1:], None], strict=True):
            self._statement(source, following)
        last = graph.output_refs[0]
        outputs = self._results(last.source) if graph.is_sequential else graph.outputs
        outputs = outputs[0] if graph.is_sequential and len(outputs) == 1 else outputs
        ports = [literal(each, self._tensor) for each in (graph.inputs, outputs)]
        return self._lines, statement(kind or "keras.Model", [*ports, *settings])

    def _statement(self, source: Source, following: Source | None) -> None:
        node, refs = self._graph.nodes[source[0]], self._results(source)
        if node.is_input:
            self._tensors[refs[0]] = name = self._scope.new(node.name if node.name != RUNNING else "inputs")
            self._lines.append(f"{name} = {self._program.constructors[node.identity]}")
            return
        code, result = self._call(node, self._graph.call_at(source))
        next_uses = self._graph.call_at(following).refs if following else ()
        for ref in refs:
            passing = len(refs) == 1 and 0 < self._uses[ref] == next_uses.count(ref)
            used = self._uses[ref] or self._graph.is_sequential
            self._tensors[ref] = RUNNING if passing else self._scope.new(node.name) if used else "_"
        targets = ", ".join(self._tensors[ref] for ref in refs)
        if keras.tree.is_nested(result):
            is_flat = isinstance(result, list | tuple) and not any(map(keras.tree.is_nested, result))
            targets, code = (
                f"[{targets}]" if len(refs) == 1 else targets,
                code if is_flat else f"keras.tree.flatten({code})",
            )
        self._lines += wrapped(f"{targets} = {code}")

    def _call(self, node: Node, given: Call) -> tuple[str, Any]:
        """The code, and something with the structure of its result."""
        names: dict[int, str] = {}

        def tensor(ref: Ref) -> Any:
            made = symbolic(self._program.checked.spec_of(ref, self._graph))
            names[id(made)] = self._tensors[ref]
            return made

        def special(part: Any) -> str | None:
            if id(part) in names or isinstance(part, str | int | float | list | tuple | dict | None):
                return names.get(id(part))
            return self._program.values.of_entry(serialize(part), node.objects, text(node.name))

        def write(value: Any) -> str:
            return literal(value, special)

        args, kwargs = arguments(given.args, dict(given.kwargs), Ref, tensor)
        if is_operation(node):
            operation = instantiate(node)
            if code := expression(operation, list(args), kwargs, write):
                return code, operation(*args, **kwargs)
        result = self._structure(node, args, kwargs)
        named = {key: write(value) for key, value in kwargs.items() if not _is_no_mask(key, value)}
        return call(self._layer(node), [*map(write, args), *keywords(named)]), result

    def _structure(self, node: Node, args: Any, kwargs: Any) -> Any:
        count = len(self._results((node.name, 0)))
        if node.inner:
            return [None] * count if node.inner.is_sequential and count > 1 else node.inner.outputs
        if count == 1 and node.spec["module"] == "keras.layers":
            return None
        return make_hollow(lambda: instantiate(node)(*args, **kwargs))[0]

    def _layer(self, node: Node) -> str:
        program = self._program
        if node.identity in program.twins:
            return program.shared[program.twins[node.identity]]
        if node.name in self._layers:
            return self._layers[node.name]
        if node.inner:
            code = program.nested(node, self._names[node.name])
        else:
            code = program.constructors.get(node.identity) or program.entry(node)
        if len(node.calls) == 1:
            return code
        self._layers[node.name] = name = self._scope.new(node.name if node.inner else f"{node.name}_layer")
        self._lines += wrapped(f"{name} = {code}")
        return name

    def _results(self, source: Source) -> list[Ref]:
        tensors = self._program.checked.tensors[self._graph.nodes[source[0]].identity][source[1]]
        return [Ref(*source, index) for index in range(len(tensors))]

    def _tensor(self, part: Any) -> str | None:
        return self._tensors[part] if isinstance(part, Ref) else None


def _input(node: Node, name: str) -> str:
    settings = node.settings
    batch, *shape = settings["batch_shape"] or (None,)
    written = {"shape": tuple(shape), "batch_size": batch, "dtype": settings["dtype"], "name": name}
    written |= {key: settings.get(key) for key in ("sparse", "ragged", "optional")}
    defaults = {"batch_size": None, "dtype": "float32"}
    needed = {key: value for key, value in written.items() if value not in (defaults.get(key), False)}
    return call("keras.Input", keywords({key: literal(value) for key, value in needed.items()}))


def _is_no_mask(key: str, value: Any) -> bool:
    """Keras 3.13 writes one into calls that had none."""
    return key.endswith("mask") and all(each is None for each in keras.tree.flatten(value))
