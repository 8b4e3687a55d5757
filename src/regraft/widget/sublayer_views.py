"""The inside of a block, as the page draws it. Its wires and settings are worked out only once it is unfolded."""

import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from regraft.graph.shapes import CheckedGraph, VariableSpec
from regraft.graph.structure import Json, Node, Original
from regraft.graph.sublayers import is_within
from regraft.model.check import blank_parts
from regraft.model.copying import entry_of, header_of
from regraft.model.keras_context import KerasContext, throwaway_objects
from regraft.model.sublayer_wiring import WiredStep, Wiring, wirings_in
from regraft.model.variables import parts_of
from regraft.widget.messages import BlockWiring, DetailsView

_NOT_CALLED = WiredStep("layer", "", (), ())


class SublayerView(NamedTuple):
    """Or an input or operation between sublayers. `name` and `sources` are names within the layer that holds it."""

    name: str
    sources: tuple[str, ...]
    details: DetailsView
    spec: Json
    inside: "list[SublayerView] | None" = None


class BlockView(NamedTuple):
    wiring: BlockWiring
    inside: list[SublayerView]


class BlockViewer:
    """`unfolded` has the paths of the blocks that the page shows open."""

    def __init__(self, context: KerasContext) -> None:
        self.unfolded: frozenset[str] = frozenset()
        self._context = context
        self._views = weakref.WeakKeyDictionary[Original, BlockView]()

    def view(self, path: str, node: Node, checked: CheckedGraph) -> BlockView | None:
        """None for any other layer, and for a block in a draft that cannot be made yet."""
        node = checked.graph.by_identity.get(node.identity, node)
        original, facts = node.original, checked.facts.get(node.identity)
        if original is None or facts is None or not original.parts.are_listed:
            return None
        known = self._views.get(original)
        if known is not None and (known.wiring != "unasked" or path not in self.unfolded):
            return known
        with throwaway_objects(self._context):
            is_open = path in self.unfolded
            wirings = wirings_in(original, facts.first_call, blank_parts(checked.graph)) if is_open else None
            known = self._views[original] = _block_view(original, facts.variables, wirings)
        return known


def _block_view(
    original: Original, variables: Mapping[str, VariableSpec], wirings: Mapping[str, Wiring] | None
) -> BlockView:
    parts, held = parts_of(original.layer), dict[str, list[str]]()
    for path in original.parts.sublayers:
        held.setdefault(path.rpartition("/")[0], []).append(path)

    def state(holder: str) -> BlockWiring:
        return "unasked" if wirings is None else "known" if holder in wirings else "unknown"

    def inside(holder: str) -> Iterator[SublayerView]:
        wiring = _without_plain_input((wirings or {}).get(holder, {}))
        for path in held[holder]:
            part, step = parts[path], wiring.get(name := path.rpartition("/")[2], _NOT_CALLED)
            own = {key.removeprefix(f"{path}/"): spec for key, spec in variables.items() if is_within(key, path)}
            details = _details(step._replace(label=type(part).__name__), own)
            details["frozen"], details["wiring"] = not part.trainable, state(path) if path in held else None
            has_settings = wirings is not None and not hasattr(part, "layers")
            spec = entry_of(part) if has_settings else {**header_of(type(part)), "config": {}}
            yield SublayerView(name, step.sources, details, spec, list(inside(path)) if path in held else None)
        for name, step in wiring.items():
            if step.role != "layer":
                yield SublayerView(name, step.sources, _details(step, {}), {"class_name": "", "config": {}})

    return BlockView(state(""), list(inside("")))


def _without_plain_input(wiring: Wiring) -> Wiring:
    """One input that goes to one place says nothing, unless something else starts beside it."""
    starts = [name for name, step in wiring.items() if not step.sources]
    users = [step for step in wiring.values() if any(name in starts for name in step.sources)]
    if len(starts) != 1 or len(users) != 1 or len(users[0].sources) != 1 or wiring[users[0].sources[0]].role != "input":
        return wiring
    rest = ((name, step) for name, step in wiring.items() if name not in starts)
    return {name: step._replace(sources=()) if step is users[0] else step for name, step in rest}


def _details(step: WiredStep, variables: Mapping[str, VariableSpec]) -> DetailsView:
    return DetailsView(
        type=step.label,
        role=step.role,
        frozen=False,
        calls=step.calls,
        shapes=[list(shape) for shape in step.shapes],
        weights=[(name, list(spec.shape), spec.nbytes) for name, spec in variables.items() if spec.is_weight],
        wiring=None,
        flops=None,
        settings=0,
    )
