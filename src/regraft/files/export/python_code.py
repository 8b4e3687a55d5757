"""The model as a `.py` file that builds it with the Functional API, and the weights beside it.

The weights are saved from a model that this very code has built. So the code is known to run, and they to fit it.
"""

import ast
import builtins
import importlib
import inspect
import itertools
import keyword
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import keras

from regraft.backend import backend
from regraft.errors import FormatError, cause_of
from regraft.files.atomic_writing import replacing
from regraft.files.export.export_formats import with_checksum
from regraft.files.export.export_result import bytes_in
from regraft.graph.layer_paths import free_name, looks_automatic
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Call, Graph, Json, Node, Ref
from regraft.graph.wiring import CallKey, upstream
from regraft.model.copying import serialize
from regraft.model.internals import ACTIVATIONS_PACKAGE, operation_of
from regraft.model.plain_models import shared_layers
from regraft.model.remaking import arguments, instantiate, symbolic
from regraft.model.variables import make_unallocated, variables_of
from regraft.state.editor_state import EditorState
from regraft.versions.python_source import (
    SourceNames,
    SourceWriter,
    Unwritable,
    call,
    indented,
    keywords,
    literal,
    statement,
    text_literal,
)
from regraft.weights.revision import Revision

_PASSING_TENSOR = "x"
"""The name of a tensor that only the next line uses."""

_RESERVED = {_PASSING_TENSOR, "model", "keras", "np", "Path", "WEIGHTS", "build_model", "load_model"}
_RESERVED |= {*keyword.kwlist, *vars(builtins)}

_WIDTH = 116  # 120, inside a function.

Write = Callable[[Any], str]

_OPERATORS = {"Add": "+", "Subtract": "-", "Multiply": "*", "Divide": "/", "TrueDivide": "/", "Matmul": "@"}
_LEFT_OPERANDS = (keras.KerasTensor, int, float)  # An array there would try to take the tensor in.
_FUNCTION_MODULES = ("keras.ops", "keras.ops.image", "keras.ops.linalg", "keras.activations")

_OWNER = "written_for"  # An attribute of the weights file: the name of the code that it belongs to.
_DOCSTRING = '"""A Keras model. `build_model()` makes it with new weights, and `load_model()` with the trained ones."""'
_LOADER = [
    "def load_model(weights=None):",
    "    weights = Path(weights or WEIGHTS).absolute()",
    "    if not weights.is_file():",
    "        raise FileNotFoundError(",
    '            f"The trained weights are not at {weights}. Put the file that was exported with this code there, "',
    '            "or give its path to load_model(). build_model() makes the model without them."',
    "        )",
    *indented(["model = build_model()", "model.load_weights(weights)", "return model"]),
]
_MAIN = [
    'if __name__ == "__main__":',
    "    try:",
    "        load_model().summary()",
    "    except FileNotFoundError as no_weights:",
    "        print(no_weights)",
]


def write_code(state: EditorState, path: Path) -> int:
    """Returns the bytes of both files."""
    path, context, names = Path(os.path.realpath(path)), state.context, SourceNames()
    values = SourceWriter(context, names)
    with state.locked(), context.without_side_effects(), context.local():
        revision = state.revision
        program = _Program(revision.checked, values, shared_layers(revision.checked, revision.variables()))
        model = _built(program, names)
        _copy_weights(model, revision)
        frozen = list(_freezing(model, revision))
    weights = _weights_path(path)
    body = _joined([*_functions(program, frozen), _LOADER, _MAIN])
    head = [_DOCSTRING, "", "from pathlib import Path", "", *names.preamble(body), ""]
    head.append("# Beside this file. In a notebook's cell, which has none, in the working folder.")
    head.append(f'WEIGHTS = Path(globals().get("__file__", "")).parent / {text_literal(weights.name)}')
    with replacing(path) as code_draft, replacing(weights) as weights_draft:
        code_draft.write_text(with_checksum(_joined([head, [body]]) + "\n\n"), encoding="utf-8")
        named = weights_draft.with_name("draft.weights.h5")
        with context.local():
            model.save_weights(named)
        with h5py.File(named, "r+") as file:
            file.attrs[_OWNER] = ascii(path.name)
        named.replace(weights_draft)
        return bytes_in(code_draft) + bytes_in(weights_draft)


class _VariableNames:
    def __init__(self, taken: Iterable[str]) -> None:
        self.taken = {*taken, *_RESERVED}

    def new(self, preferred: str) -> str:
        stem = re.sub(r"\W+", "_", preferred, flags=re.ASCII).strip("_")
        name = free_name(stem if stem[:1].isalpha() else f"layer_{stem}".rstrip("_"), self.taken)
        self.taken.add(name)
        return name


class _Program:
    """A graph as functions that build it: one for the model, and one for each nested model.

    `shared` are the nodes that stand for one layer in several models. It is made once, and passed down.
    """

    def __init__(self, checked: CheckedGraph, values: SourceWriter, shared: Mapping[int, int]) -> None:
        self.checked, self.values, self.shared = checked, values, shared
        self.functions: list[list[str]] = []
        # First, since they claim the names of the user's classes and functions.
        self.constructors = dict(self._constructors(checked.graph))
        self.scope = _VariableNames(values.names.live)
        nodes = {node.identity: node for _, node in checked.graph.walk()}
        self.shared_names = {
            first: self.scope.new(f"{nodes[first].name}_layer") for first in dict.fromkeys(shared.values())
        }
        self.body = [f"{name} = {self.constructors[first]}" for first, name in self.shared_names.items()]
        lines, self.result = _Function(self, checked.graph).write(checked.graph.settings["name"], nested=False)
        self.body += lines

    def nested(self, node: Node, name: str) -> str:
        """Defines the function for a nested model, and returns its call."""
        assert node.inner is not None
        function = self.scope.new(f"build_{node.name}")
        inside = (self.shared[each.identity] for _, each in node.inner.walk() if each.identity in self.shared)
        head = call(function, [self.shared_names[first] for first in dict.fromkeys(inside)])
        lines, result = _Function(self, node.inner).write(name, nested=True)
        self.functions.append([f"def {head}:", *indented([*lines, f"return {result[0]}", *result[1:]])])
        return head

    def _constructors(self, graph: Graph) -> Iterator[tuple[int, str]]:
        names = _layer_names(graph)
        if graph.model_class:
            self.values.names.of_object(graph.model_class, "the model")
        for name, node in graph.nodes.items():
            if node.inner:
                yield from self._constructors(node.inner)
            elif node.is_input:
                yield node.identity, _input_code(node, names[name])
            elif name in names:
                yield node.identity, self.entry(node.named(names[name]))

    def entry(self, node: Node) -> str:
        try:
            return self.values.of_entry(node.spec, node.objects, text_literal(node.name))
        except Unwritable as error:
            raise FormatError(
                f"no code makes {node.label} again from its config. Check its get_config(), or export a .keras file."
            ) from error


class _Function:
    """The body of the function that builds one model."""

    def __init__(self, program: _Program, graph: Graph) -> None:
        self._program, self._graph = program, graph
        self._names = _layer_names(graph)
        self._scope = _VariableNames(program.scope.taken)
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
        settings = [f"name={text_literal(name)}"]
        for key, value in graph.arguments.items() if own else ():
            objects = graph.own.objects if graph.own else {}
            settings += keywords({key: self._program.values.of_entry(value, objects, text_literal(name))})
        # Weights are filed under the class of a nested model, so a Sequential stays one there.
        if graph.is_sequential and (nested or kind):
            layers = [line for each, _ in self._order for line in _wrapped(f"{self._layer(graph.nodes[each])},")]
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

    def _statement(self, source: CallKey, following: CallKey | None) -> None:
        node, refs = self._graph.nodes[source[0]], self._results(source)
        if node.is_input:
            self._tensors[refs[0]] = name = self._scope.new(node.name if node.name != _PASSING_TENSOR else "inputs")
            self._lines.append(f"{name} = {self._program.constructors[node.identity]}")
            return
        code, result = self._call(node, self._graph.call_at(source))
        next_uses = self._graph.call_at(following).refs if following else ()
        for ref in refs:
            passing = len(refs) == 1 and 0 < self._uses[ref] == next_uses.count(ref)
            used = self._uses[ref] or self._graph.is_sequential
            self._tensors[ref] = _PASSING_TENSOR if passing else self._scope.new(node.name) if used else "_"
        targets = ", ".join(self._tensors[ref] for ref in refs)
        if keras.tree.is_nested(result):
            is_flat = isinstance(result, list | tuple) and not any(map(keras.tree.is_nested, result))
            targets, code = (
                f"[{targets}]" if len(refs) == 1 else targets,
                code if is_flat else f"keras.tree.flatten({code})",
            )
        self._lines += _wrapped(f"{targets} = {code}")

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
            return self._program.values.of_entry(serialize(part), node.objects, text_literal(node.name))

        def write(value: Any) -> str:
            return literal(value, special)

        args, kwargs = arguments(given.args, dict(given.kwargs), Ref, tensor)
        if _is_operation(node):
            operation = instantiate(node)
            if code := _operation_code(operation, list(args), kwargs, write):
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
        return make_unallocated(lambda: instantiate(node)(*args, **kwargs))[0]

    def _layer(self, node: Node) -> str:
        program = self._program
        if node.identity in program.shared:
            return program.shared_names[program.shared[node.identity]]
        if node.name in self._layers:
            return self._layers[node.name]
        if node.inner:
            code = program.nested(node, self._names[node.name])
        else:
            code = program.constructors.get(node.identity) or program.entry(node)
        if len(node.calls) == 1:
            return code
        self._layers[node.name] = name = self._scope.new(node.name if node.inner else f"{node.name}_layer")
        self._lines += _wrapped(f"{name} = {code}")
        return name

    def _results(self, source: CallKey) -> list[Ref]:
        tensors = self._program.checked.tensors[self._graph.nodes[source[0]].identity][source[1]]
        return [Ref(*source, index) for index in range(len(tensors))]

    def _tensor(self, part: Any) -> str | None:
        return self._tensors[part] if isinstance(part, Ref) else None


def _is_operation(node: Node) -> bool:
    """The functions in `keras.activations` make operations too."""
    return node.is_operation or str(node.spec.get("module")).startswith(ACTIVATIONS_PACKAGE)


def _layer_names(graph: Graph) -> dict[str, str]:
    """Code cannot name an operation, so a layer gives way if Keras might hand its name to one."""
    kinds = {node.class_name for node in graph.nodes.values() if _is_operation(node)}
    return {
        name: free_name(f"{name}_layer", graph.nodes) if any(looks_automatic(name, kind) for kind in kinds) else name
        for name, node in graph.nodes.items()
        if not _is_operation(node)
    }


def _wrapped(line: str) -> list[str]:
    """If it is too long, the call with the most arguments gets a line for each."""
    if len(line) <= _WIDTH:
        return [line]
    calls = (node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call))
    arguments: list[ast.expr | ast.keyword] = max(([*each.args, *each.keywords] for each in calls), key=len, default=[])
    if not arguments:
        return [line]
    source = line.encode()  # The offsets are in bytes.
    middle = (f"{source[each.col_offset : each.end_col_offset].decode()}," for each in arguments)
    return [
        source[: arguments[0].col_offset].decode(),
        *indented(middle),
        source[arguments[-1].end_col_offset :].decode(),
    ]


def _operation_code(operation: Any, args: list[Any], kwargs: Json, write: Write) -> str | None:
    """The operator or `keras.ops` function that makes an operation, or None if nothing public does.

    The arguments are live, with symbolic tensors. A function is tried out, and must give the very same operation.
    """
    kind = type(operation).__name__
    if kind in _OPERATORS and len(args) == 2 and not kwargs and isinstance(args[0], _LEFT_OPERANDS):
        return f"{write(args[0])} {_OPERATORS[kind]} {write(args[1])}"
    if kind == "GetItem" and not kwargs:
        keys = args[1] if isinstance(args[1], list | tuple) else [args[1]]
        return f"{write(args[0])}[{', '.join(_index_code(key, write) for key in keys)}]"
    settings = _operation_settings(operation)
    for path, function in _functions_for(type(operation)):
        positional, named = _function_arguments(function, args, {**settings, **kwargs})
        with suppress(Exception):
            made = operation_of(keras.tree.flatten(function(*positional, **named))[0])
            if type(made) is type(operation) and serialize(_operation_settings(made)) == serialize(settings):
                return call(path, [*map(write, positional), *keywords({k: write(v) for k, v in named.items()})])
    return None


def _index_code(key: Any, write: Write) -> str:
    if isinstance(key, slice):
        parts = [key.start, key.stop] + [key.step] * (key.step is not None)
        return ":".join("" if part is None else write(part) for part in parts)
    return "..." if key is Ellipsis else write(key)


def _operation_settings(operation: Any) -> Json:
    config = operation.get_config().items()
    return {key: tuple(value) if isinstance(value, list) else value for key, value in config if key != "name"}


def _functions_for(kind: type) -> Iterator[tuple[str, Any]]:
    for home in _FUNCTION_MODULES:
        for name, function in vars(importlib.import_module(home)).items():
            is_beside = inspect.isfunction(function) and function.__module__ == kind.__module__
            if is_beside and kind.__name__ in inspect.unwrap(function).__code__.co_names:
                yield f"{home}.{name}", function


def _function_arguments(function: Any, args: list[Any], settings: Json) -> tuple[list[Any], Json]:
    parameters = inspect.signature(function).parameters
    named = {
        key: value
        for key, value in settings.items()
        if key in parameters and not _is_default(value, parameters[key].default)
    }
    if (first := next(iter(parameters))) in named:  # As in einsum.
        args = [named.pop(first), *args]
    return args, named


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


def _input_code(node: Node, name: str) -> str:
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


def _functions(program: _Program, frozen: list[str]) -> list[list[str]]:
    first, *rest = program.result
    ending = [f"model = {first}", *rest, *frozen, "return model"] if frozen else [f"return {first}", *rest]
    return [*program.functions, ["def build_model():", *indented([*program.body, *ending])]]


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n\n".join("\n".join(block) for block in blocks)


def _built(program: _Program, names: SourceNames) -> Any:
    scope = dict(names.live)
    try:
        exec(_joined(_functions(program, [])), scope)  # Written here, with all text in literals.
        return scope["build_model"]()
    except Exception as error:
        raise FormatError(f"its code does not build the model. {cause_of(error)} Export a .keras file.") from error


def _layers(model: Any, graph: Graph, code: str = "model") -> Iterator[tuple[Node, Any, str]]:
    """Each node with its layer, and the code that gets that. A nested model comes before its layers."""
    by_name = {layer.name: layer for layer in model.layers}
    for name, written in _layer_names(graph).items():
        node = graph.nodes[name]
        if written in by_name and not node.is_input:
            yield node, by_name[written], (getter := f"{code}.get_layer({text_literal(written)})")
            if node.inner:
                yield from _layers(by_name[written], node.inner, getter)


def _copy_weights(model: Any, revision: Revision) -> None:
    left = {id(variable): variable for variable in model.weights}
    for node, layer, _ in _layers(model, revision.checked.graph):
        for name, variable in {} if node.inner else variables_of(layer).items():
            if (node.identity, name) in revision.weights:
                variable.assign(backend.read(revision.weights[node.identity, name].variable))
                left.pop(id(variable), None)
    if left:
        path = next(iter(left.values())).path
        raise FormatError(f'its code makes a weight "{path}" that the model does not have. Export a .keras file.')


def _freezing(model: Any, revision: Revision) -> Iterator[str]:
    """Statements for what a constructor's `trainable` does not reach: models, and the parts of a layer."""
    graph = revision.checked.graph
    if not graph.settings["trainable"]:
        model.trainable = False
        yield "model.trainable = False"
    for node, layer, getter in _layers(model, graph):
        wanted = node.trainable
        own = {} if node.inner else variables_of(layer)
        specs = revision.checked.variables_of(node)
        if layer.trainable != wanted or (not wanted and any(each.trainable for each in own.values())):
            layer.trainable = wanted
            yield f"{getter}.trainable = {wanted}"
        for name, variable in own.items():
            if name in specs and specs[name].is_weight and variable.trainable != specs[name].trainable:
                variable.trainable = specs[name].trainable
                place = [id(each) for each in layer.weights].index(id(variable))
                yield f"{getter}.weights[{place}].trainable = {variable.trainable}"


def _weights_path(code: Path) -> Path:
    """The first name that is free, or that holds the weights of the code that is being replaced."""
    stems = itertools.chain([code.stem], (f"{code.stem}-{number}" for number in itertools.count(2)))
    paths = (code.with_name(f"{stem}.weights.h5") for stem in stems)
    # Code that was moved away still loads the weights that it was written with.
    owner = ascii(code.name) if code.exists() else ""
    return next(path for path in paths if not os.path.lexists(path) or _owner_of(path) == owner)


def _owner_of(path: Path) -> object:
    with suppress(OSError), h5py.File(path, "r") as file:
        return file.attrs.get(_OWNER)
    return None
