"""What each gesture on the graph means, as calls of the editor's own methods."""

import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, cast

from regraft.catalog.catalog import Catalog
from regraft.catalog.constructors import ClassFamily
from regraft.editing.edit_methods import EditRecorder
from regraft.errors import EditError, quoted, refusing, some_layers
from regraft.graph.edits import duplicated
from regraft.graph.layer_paths import as_names, find, free_name, holder_of, last_name, stem_of
from regraft.graph.model_config import COPY_OF, unchecked_config_text
from regraft.graph.structure import Graph, Json, Node, Ref
from regraft.graph.sublayers import is_within
from regraft.graph.wiring import call_on, outputs_of, sources_of
from regraft.model.keras_context import own_generators
from regraft.model.remaking import instantiate, lacking_in_config
from regraft.state.editor_state import EditorState
from regraft.state.losses import last_activation
from regraft.widget.graph_view import settings_from_page

_MERGES = ("Add", "Concatenate")


@dataclass(frozen=True)
class Gesture:
    """`perform` records its edits, and does so again whenever its draft changes.

    Attributes:
        wires: Whether it may leave the graph half wired, and so begin a draft.
        selects: The layers that it makes. None if their names are known only once it is made.
        cuts: The source and target of the wire that it cuts.
        mends: The same, of the wire that it adds. In a draft, the two cancel out.
    """

    perform: Callable[[EditRecorder], object]
    wires: bool = False
    selects: tuple[str, ...] | None = ()
    cuts: tuple[str, str] | None = None
    mends: tuple[str, str] | None = None


class Gestures:
    def __init__(self, state: EditorState, catalog: Catalog) -> None:
        self._state, self._catalog = state, catalog

    def read(self, kind: str, fields: dict[str, Any], graph: Graph) -> Gesture:
        """`graph` is the one that the page shows."""
        if "settings" in fields:
            fields = {**fields, "settings": settings_from_page(self._completed(fields["settings"]))}
        match kind:
            case "insert":
                first, *others = as_names(fields["after"]) or ("",)
                layer, path = self._new(fields["class_name"], fields["settings"], graph, first)
                wires = self.merges(fields["class_name"]) or (graph.is_bare and len(graph.nodes) > 1)
                insert = methodcaller("insert", layer, after=fields["after"], before=fields["before"])
                return Gesture(insert, wires, None if others else (path,))
            case "place":
                layer, path = self._new(fields["class_name"], fields["settings"], graph)
                return Gesture(partial(self._place, layer, fields["source"]), True, (path,))
            case "replace":
                made = partial(self._replacement, fields["class_name"], fields["settings"], graph)
                layers = {path: made(path) for path in as_names(fields["name"])}
                return Gesture(
                    lambda edits: [edits.replace(*each) for each in layers.items()], self.merges(fields["class_name"])
                )
            case "update":  # A width on which parts must agree waits in a draft until the others have it too.
                return Gesture(lambda edits: edits.update(fields["name"], **fields["settings"]), graph.has_parts)
            case "rename":
                parent, slash, _ = fields["name"].rpartition("/")
                rename = methodcaller("rename", fields["name"], fields["to"])
                return Gesture(rename, selects=(parent + slash + fields["to"],))
            case "duplicate":
                with refusing(f"duplicate {some_layers(fields['names'])}"):
                    copies = duplicated(graph, fields["names"])[1]
                return Gesture(partial(self._duplicate, fields["names"]), True, tuple(copies))
            case "wire" if fields["how"] in _MERGES:
                layer, path = self._new(fields["how"], {}, graph, fields["target"])
                return Gesture(partial(self._merge, layer, fields["source"], fields["target"]), True, (path,))
            case "wire":
                return Gesture(
                    partial(self._wire, **fields), True, mends=_ends(graph, fields) if fields["how"] == "also" else None
                )
            case "unwire":
                return Gesture(partial(self._unwire, **fields), True, cuts=_ends(graph, fields))
            case "output":
                return Gesture(partial(self._output, **fields), True)
            case _:
                return Gesture(methodcaller(kind, *fields["names"]))

    def inherited(self, graph: Graph, class_name: str, name: str) -> Json:
        """The settings with which a layer of that type starts in the place of the named one."""
        node = find(graph, name)
        activation = "" if node.is_loose else last_activation(holder_of(graph, name), Ref(node.name))
        return self._catalog.inherited(class_name, node, activation)

    def merges(self, class_name: str) -> bool:
        return any(entry["merges"] for entry in self._catalog.entries() if entry["name"] == class_name)

    def _completed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The page sends the class of an object as soon as it is chosen, before it knows what settings that has."""
        completed = dict(settings)
        for name, value in settings.items():
            match value:
                case {"made_from": str(family), "label": str(label), "settings": dict(given)}:
                    known, is_layer = self._catalog.fields(cast(ClassFamily, family), label), family == "layers"
                    main = [each for each in known if each["required"] or (is_layer and each["common"])]
                    starts = {each["name"]: given.get(each["name"], each["start"]) for each in main}
                    completed[name] = {**value, "settings": self._completed(starts if is_layer else starts | given)}
        return completed

    def _new(self, class_name: str, settings: dict[str, Any], graph: Graph, beside: str = "") -> tuple[Any, str]:
        """A layer and its path. It is named here, since on the page's thread Keras' names start again at `dense`."""
        parent, slash, _ = beside.rpartition("/")
        with refusing(f"insert {class_name}"):
            name = free_name(
                stem_of(class_name.partition(" ")[0]).removesuffix("_layer"), holder_of(graph, beside).nodes
            )
            return self._catalog.make(class_name, settings, name), parent + slash + name

    def _replacement(self, class_name: str, settings: dict[str, Any], graph: Graph, path: str) -> Any:
        with refusing(f'replace "{path}"'):
            name = find(graph, path).name
            return self._catalog.make(class_name, self.inherited(graph, class_name, path) | settings, name)

    def _place(self, layer: Any, source: str | None, edits: EditRecorder) -> None:
        edits.insert(layer, inputs=None if type(layer).__name__ == "InputLayer" else [])
        if source is not None:
            edits.connect(layer.name, [source])

    def _duplicate(self, paths: list[str], edits: EditRecorder) -> None:
        """Plain layers are inserted, which reads best in a script. Only a config can say the rest."""
        graph, copies = duplicated(edits.pending.graph, paths)
        nodes = [find(graph, path) for path in copies]
        is_block = len(nodes) == 1 and nodes[0].is_block and not nodes[0].inner  # `insert` gives it its side inputs.
        is_plain = all((is_block or _is_plain(node)) and _is_its_config(node) for node in nodes)
        with self._state.context.active(), own_generators():
            made = [_unbuilt(node) for node in nodes if is_plain]
        if not made or any(layer.weights for layer in made):  # `insert` would keep the weights that it has made.
            config = json.loads(unchecked_config_text(graph, self._state.revision.checked.config_format))
            for path, copy in copies.items():
                _entry(config, path)[COPY_OF] = last_name(copy.source)
            edits.assign(json.dumps(config))
            return
        for layer, (path, (_, after)) in zip(made, copies.items(), strict=True):
            sources = sources_of(graph, path)
            edits.insert(layer, after=after, inputs=None if is_block or sources == [after] else sources)

    def _sources(self, edits: EditRecorder, target: str) -> list[str]:
        with refusing(f'connect "{target}"'):
            return sources_of(edits.pending.graph, target)

    def _merge(self, layer: Any, source: str, target: str, edits: EditRecorder) -> None:
        sources = self._sources(edits, target)
        if len(sources) != 1 or sources == [source]:
            raise EditError(f'Cannot merge "{source}" into "{target}", which takes {quoted(sources) or "nothing"}.')
        edits.insert(layer, before=target, inputs=[*sources, source])

    def _wire(self, edits: EditRecorder, source: str, target: str, how: str) -> None:
        sources = [] if how == "instead" else self._sources(edits, target)
        if source in sources:
            raise EditError(f'Cannot connect "{target}" to "{source}": it takes that input already.')
        # It takes the place of an input that the draft has cut, since a merge's order matters.
        valid = self._state.revision.checked.graph
        before = sources_of(valid, target) if target in dict(valid.walk()) else []
        place = next((at for at, path in enumerate(before) if path not in sources), len(sources))
        edits.connect(target, [*sources[:place], source, *sources[place:]])

    def _unwire(self, edits: EditRecorder, source: str, target: str | None) -> None:
        sources = outputs_of(edits.pending.graph) if target is None else self._sources(edits, target)
        rest = [path for path in sources if not is_within(source, path)]
        if rest == sources:
            place = "an output" if target is None else f'an input of "{target}"'
            raise EditError(f'Cannot disconnect "{source}": it is not {place}.')
        if target is None:
            edits.set_outputs(rest)
        else:
            edits.connect(target, rest)

    def _output(self, edits: EditRecorder, name: str, instead: str | None) -> None:
        graph = edits.pending.graph
        outputs = [path for path in outputs_of(graph) if not find(graph, path).is_input]
        swapped = [name if instead and is_within(instead, path) else path for path in outputs]
        edits.set_outputs(list(dict.fromkeys([*swapped, name])))


def _ends(graph: Graph, fields: dict[str, Any]) -> tuple[str, str]:
    """A nested model's only output and the model itself are one source."""
    source = fields["source"]
    while (parent := source.rpartition("/")[0]) and outputs_of(holder_of(graph, source)) == [source[len(parent) + 1 :]]:
        source = parent
    return source, fields["target"]


def _unbuilt(node: Node) -> Any:
    """A layer from the node's config. Some note there the shapes that they were built for, and would build at once."""
    layer = instantiate(node)
    shapes = {key for key in node.settings if key.endswith("_shape")} - set(
        inspect.signature(layer.__init__).parameters
    )
    return instantiate(node.with_settings(dict.fromkeys(shapes))) if layer.weights and shapes else layer


def _entry(config: Json, path: str) -> Json:
    for name in path.split("/"):
        config = next(each for each in config["config"]["layers"] if each["config"].get("name") == name)
    return config


def _is_its_config(node: Node) -> bool:
    """Under the name that it was made with, since it may have named its sublayers after that."""
    name = node.original.spec["config"].get("name", node.name) if node.original else node.name
    return not lacking_in_config(node.named(name), strict=False)


def _is_plain(node: Node) -> bool:
    """Whether `insert` would make the same call."""
    (call,) = node.calls
    refs = [Ref(name) for name in dict.fromkeys(ref.layer for ref in call.refs)]
    options = [value for value in call.kwargs.values() if value is not None]
    return not (node.inner or node.is_operation or options) and list(call.args) == call_on(node, refs).args
