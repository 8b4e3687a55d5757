"""The graph as the page draws it, and settings as its controls show them. The page reads no Keras config."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from regraft.catalog.setting_fields import SettingField
from regraft.editing.activations import activation_of, is_only_activation
from regraft.graph.flops import DataShapes, flops_of
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Graph, Node, Ref
from regraft.insight.profile import tied_layers
from regraft.insight.widths import known_widths
from regraft.model.constructor_arguments import plain_arguments
from regraft.model.copying import serialize
from regraft.weights.revision import Revision
from regraft.widget.messages import (
    BlockWiring,
    DetailsView,
    GraphView,
    JsonText,
    LayerView,
    ModelView,
    ObjectSetting,
    SettingsView,
    TensorView,
)
from regraft.widget.sublayer_views import BlockViewer, SublayerView


class _Described(NamedTuple):
    """One layer, after the three things that it was worked out from. The keys are equal for layers that are alike."""

    node: Node
    facts: object
    outputs: object
    sources: list[TensorView]
    details: DetailsView
    details_key: str
    settings_key: str


class GraphViewer:
    """Describes one graph after another. A layer that is as it was in the last is not described again."""

    def __init__(self, blocks: BlockViewer) -> None:
        self._blocks = blocks
        self._layers: dict[str, _Described] = {}
        self._settings: dict[str, SettingsView] = {}

    def view(
        self, graph: Graph, checked: CheckedGraph, data: DataShapes, revision: Revision | None = None
    ) -> JsonText[ModelView]:
        """`checked` is as much of `graph` as has shapes. A draft has no `revision`, and that may be only a part."""
        flops = flops_of(checked, data)
        layers: dict[str, _Described] = {}
        details: list[DetailsView] = []
        details_at: dict[object, int] = {}
        settings_at: dict[str, int] = {}

        def graph_view(graph: Graph, prefix: str) -> GraphView:
            return GraphView(
                is_fixed=graph.has_parts,
                layers=[layer_view(node, prefix) for node in graph.nodes.values()],
                inputs=[prefix + ref.layer for ref in graph.input_refs],
                outputs=[] if graph.has_parts else _tensor_views(graph.output_refs, prefix),
            )

        def layer_view(node: Node, prefix: str) -> LayerView:
            path = prefix + node.name
            layers[path] = described = _described(node, prefix, checked, self._layers.get(path))
            block = self._blocks.view(path, node, checked) if node.parts.are_listed else None
            shown = described.details, described.details_key, described.settings_key
            place = details_place(*shown, flops.get(node.identity), block.wiring if block else None)
            inner = graph_view(node.inner, f"{path}/") if node.inner else block_view(block and block.inside, path)
            return {"path": path, "sources": described.sources, "details": place, "inner": inner}

        def block_view(inside: Sequence[SublayerView] | None, holder: str) -> GraphView | None:
            sublayers = [sublayer_view(each, holder) for each in inside or ()]
            return GraphView(is_fixed=True, layers=sublayers, inputs=[], outputs=[]) if sublayers else None

        def sublayer_view(each: SublayerView, holder: str) -> LayerView:
            path, settings = f"{holder}/{each.name}", _settings_key(Node("", each.spec))
            return LayerView(
                path=path,
                sources=[TensorView(path=f"{holder}/{name}", output=0) for name in each.sources],
                details=details_place(each.details, repr(each.details), settings, None, each.details["wiring"]),
                inner=block_view(each.inside, path),
            )

        def details_place(own: DetailsView, key: str, of: str, count: int | None, wiring: BlockWiring | None) -> int:
            """`of` is the key of its settings."""
            settings = settings_at.setdefault(of, len(settings_at))
            if (whole := (key, settings, count, wiring)) not in details_at:
                details_at[whole] = len(details)
                details.append({**own, "settings": settings, "flops": count, "wiring": wiring})
            return details_at[whole]

        outermost = graph_view(graph, "")
        self._layers = layers
        self._settings = {key: self._settings.get(key) or _settings_view(key) for key in settings_at}
        unfolded = [name for name, node in graph.nodes.items() if (node.inner and graph.model_class) or node.unfollowed]
        settings = list(self._settings.values())
        widths, ties = (known_widths(revision), tied_layers(revision.channel_layout)) if revision else ([], [])
        return JsonText.of(
            ModelView(graph=outermost, unfolded=unfolded, details=details, settings=settings, widths=widths, ties=ties)
        )


def _described(node: Node, prefix: str, checked: CheckedGraph, earlier: _Described | None) -> _Described:
    facts = checked.facts.get(node.identity)
    outputs = checked.tensors[node.identity][0] if node.identity in checked.tensors else ()
    if earlier and earlier.node is node and earlier.facts is facts and earlier.outputs == outputs:
        return earlier
    role, variables = _role_of(node), facts.variables if facts else {}
    has_left_its_chain = node.inner and node.inner.began_sequential and not node.inner.is_sequential
    details = DetailsView(
        type="Functional" if has_left_its_chain else node.class_name,
        role=role,
        frozen=role in ("layer", "model") and not node.trainable,
        calls=len(node.calls),
        shapes=[list(spec.shape) for spec in outputs],
        weights=[(name, list(spec.shape), spec.nbytes) for name, spec in variables.items() if spec.is_weight],
        # These depend on the rest of the graph, or on what is unfolded.
        wiring=None,
        flops=None,
        settings=0,
    )
    sources = _tensor_views([ref for call in node.calls for ref in call.refs], prefix)
    return _Described(node, facts, outputs, sources, details, repr(details), _settings_key(node))


def _role_of(node: Node) -> Literal["input", "layer", "operation", "model"]:
    if node.inner:
        return "model"
    return "input" if node.is_input else "operation" if node.is_operation else "layer"


def _tensor_views(refs: Sequence[Ref], prefix: str) -> list[TensorView]:
    return [TensorView(path=prefix + ref.layer, output=ref.output) for ref in refs]


def _settings_key(node: Node) -> str:
    """The layer's module, class and settings, as JSON. Its name and `trainable` have controls of their own."""
    settings = {} if node.inner else node.settings
    if node.original and (unwritten := plain_arguments(node.original.layer)).keys() - settings.keys():
        settings = serialize(unwritten) | settings  # A config may leave out what is at its default.
    shown = {key: value for key, value in settings.items() if key not in ("name", "trainable", "batch_shape")}
    if isinstance(shape := settings.get("batch_shape"), list | tuple):
        shown["shape"] = shape[1:]
    if is_only_activation(node) and not node.is_operation:  # `update` takes one, and makes it an Activation.
        shown["activation"] = activation_of(node)
    return json.dumps([str(node.spec.get("module")), node.class_name, shown])


def _settings_view(key: str) -> SettingsView:
    module, class_name, settings = json.loads(key, parse_constant=str)  # JSON has no infinity.
    return SettingsView(
        fields=f"{module}.{class_name}", is_stock=module.startswith("keras."), values=settings_for_page(settings)
    )


def fields_for_page(fields: Sequence[SettingField]) -> list[SettingField]:
    return [{**field, "start": setting_for_page(field["start"])} for field in fields]


def settings_for_page(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: setting_for_page(value) for name, value in settings.items()}


def setting_for_page(value: Any) -> Any:
    """The value, with an `ObjectSetting` for each object that Keras has serialized."""
    if isinstance(value, list | tuple):
        return [setting_for_page(item) for item in value]
    if not (isinstance(value, dict) and isinstance(label := value.get("class_name"), str)):
        return value
    config, is_code = value.get("config"), label == "__lambda__"
    if not isinstance(config, dict):
        return ObjectSetting(
            label=str(config) if label == "function" else label, settings={}, is_code=is_code, made_from=value
        )
    label = str(config.get("name", label)) if label == "DTypePolicy" else label
    return ObjectSetting(
        label=label, settings=settings_for_page(config), is_code=is_code, made_from={**value, "config": {}}
    )


def settings_from_page(settings: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `settings_for_page`. It vets nothing: the edit does that, as for settings from anywhere."""
    return {name: _setting_from_page(value) for name, value in settings.items()}


def _setting_from_page(value: Any) -> Any:
    match value:
        case list():
            return [_setting_from_page(item) for item in value]
        case {"made_from": str(family), "label": label, "settings": dict(settings)}:
            config = settings_from_page(settings)
            return {"module": f"keras.{family}", "class_name": label, "config": config, "registered_name": None}
        case {"made_from": {"config": dict()} as entry, "settings": dict(settings)}:
            return {**entry, "config": settings_from_page(settings)}
        case {"made_from": dict(entry)}:
            return entry
    return value
