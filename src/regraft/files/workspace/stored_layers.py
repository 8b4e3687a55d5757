"""The layers of a graph that their configs would not bring back, and what its models hold besides their layers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras

from regraft.errors import EditError, FormatError, cause_of
from regraft.files.workspace.object_reading import ObjectReader
from regraft.files.workspace.object_writing import ObjectWriter
from regraft.files.workspace.stored_code import has_assets
from regraft.files.workspace.workspace_members import (
    FileIdentities,
    TensorReader,
    TensorWriter,
    damaged,
    json_field,
    typed,
)
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import OUTERMOST, Graph, Json, Node, Original, Reference
from regraft.model.build import blank_builder
from regraft.model.check import blank_parts, check, check_uses
from regraft.model.config_names import live_objects
from regraft.model.copying import unallocated_copy
from regraft.model.describe import describe_layer
from regraft.model.internals import layers_within
from regraft.model.keras_context import default_policy, own_generators
from regraft.model.remaking import lacking_in_config


class LayerWriter:
    """For all the states of one file, which mostly have the same layers."""

    def __init__(self, identities: FileIdentities, tensors: TensorWriter) -> None:
        self.identities, self.tensors = identities, tensors
        self._written: dict[Original, Json | None] = {}

    def layer(self, node: Node, whole: Graph) -> Json | None:
        """None if its config is all of it."""
        if (original := node.original) is None:
            return None
        if original not in self._written:
            self._written[original] = None
            is_more = original.uses or any(map(has_assets, layers_within(original.layer)))
            if is_more or lacking_in_config(node, blank_parts(whole), strict=False):
                writer = self._writer(original, whole.paths[node.identity], keras.Model, whole)
                self._written[original] = {"objects": writer.records, "calls": writer.value(original.calls, "")}
        return self._written[original]

    def own(self, graph: Graph, whole: Graph) -> Json | None:
        if graph.own is None or (original := graph.own.original) is None:
            return None
        if original not in self._written:
            writer = self._writer(original, graph.settings["name"], graph.model_class or keras.Model, whole)
            self._written[original] = {"id": self.identities.in_file(graph.own.identity), "objects": writer.records}
        return self._written[original]

    def _writer(self, original: Original, owner: str, model_class: type, whole: Graph) -> ObjectWriter:
        def write(reference: Reference) -> list[Any]:
            if reference.identity == OUTERMOST:
                return [None, reference.path]
            return [self.identities.in_file(whole.by_identity[reference.identity].identity), reference.path]

        return ObjectWriter(original.layer, owner, model_class, self.tensors, write)


class LayerReader:
    def __init__(self, identities: FileIdentities, tensors: TensorReader) -> None:
        self.identities, self._tensors = identities, tensors

    def layer(self, node: Node, written: Json) -> Node:
        """The node with its layer, which checking the graph then need not make."""
        with _making(node.name):
            reader = self._reader(written, None, _refuse_to_resolve)
            described = describe_layer(reader.root())[0]
            calls = tuple((call, tuple(outputs)) for call, outputs in reader.value(written["calls"]))
        assert described.original is not None
        if not calls or described.class_name != node.class_name:
            raise damaged(f'"{node.name}" and its "objects" disagree')
        original = replace(described.original, calls=calls, flags=node.flags)
        return replace(node, spec=described.spec, objects=described.objects, original=original)

    def with_own(self, checked: CheckedGraph, extras: Json) -> CheckedGraph:
        """Gives each model what it holds besides its graph. `extras` is the state's "graph"."""
        builder = functools.cache(lambda: blank_builder(checked))

        def visit(graph: Graph, extras: Json) -> Graph:
            graph = graph.with_nodes(
                node.with_inner(visit(node.inner, extras["layers"][node.name]["model"])) if node.inner else node
                for node in graph.nodes.values()
            )
            if not extras.get("own") or (extras["own_class"] and not graph.model_class):
                return graph
            own = self._own(graph, extras["own"], lambda reference: builder()(reference))
            assert own.original is not None
            check_uses(checked.graph, f'an attribute of "{own.name}"', own.original.uses)
            return replace(graph, own=own)

        graph = visit(checked.graph, extras)
        return checked if graph is checked.graph else check(graph, checked)

    def _own(self, graph: Graph, written: Json, resolve: Callable[[Reference], Any]) -> Node:
        name = graph.settings["name"]
        with _making(name):
            reader = self._reader(written, graph.model_class or keras.Model, resolve)
            holder = reader.root()
            layer, uses = unallocated_copy(holder, reader.outside)
        spec = {"class_name": graph.header["class_name"], "config": {}}
        objects = live_objects([*layers_within(holder)[1:], *holder.attributes.values()])
        identity = self.identities.here(written["id"])
        return Node(name, spec, objects=objects, original=Original(layer, spec, uses=uses), identity=identity)

    def _reader(self, written: Json, model_class: type | None, resolve: Callable[[Reference], Any]) -> ObjectReader:
        def read(content: Any) -> Reference:
            number, path = content
            return Reference(OUTERMOST if number is None else self.identities.here(number), typed(path, str, "layer"))

        return ObjectReader(json_field(written, "objects", list), model_class, self._tensors, read, resolve)


def _refuse_to_resolve(reference: Reference) -> Any:
    raise damaged("a model within a layer calls a layer outside it")


@contextmanager
def _making(name: str) -> Iterator[None]:
    """Layers are made as they were when the file was checked against them."""
    try:
        with default_policy("float32"), own_generators(name):
            yield
    except (EditError, FormatError):
        raise
    except Exception as error:
        raise FormatError(
            f'"{name}" cannot be made from what was saved. {cause_of(error)} The file is damaged, or a class is not '
            "as it was."
        ) from error
