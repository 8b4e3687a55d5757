"""The layout of every tensor and weight in a graph."""

from collections.abc import Iterator
from functools import cached_property

from regraft.graph.flat import Flat, Step, StepKey, Wire
from regraft.weights.channels.layouts import Axes, Fixed, Layout, Units, size_of
from regraft.weights.channels.rules import rule_for
from regraft.weights.channels.rules.elementwise import guess
from regraft.weights.channels.site import Findings, NoFit, Site, layout_of
from regraft.weights.channels.taps import Taps
from regraft.weights.channels.ties import Ties


class Survey:
    def __init__(self, flat: Flat) -> None:
        self.flat, self.checked = flat, flat.checked
        self.ties = Ties()
        self.axes: dict[Wire, Axes] = {}
        self.findings: dict[StepKey, Findings] = {}
        first_of_layer: dict[int, Findings] = {}
        for key, step in self.flat.steps.items():
            found = self.findings[key] = self._examine(step)
            layer = step.node.identity if step.node.shared_as is None else step.node.shared_as
            if (first := first_of_layer.setdefault(layer, found)) is not found:
                self._tie_calls(first, found)

    @cached_property
    def units(self) -> dict[tuple[int, str], Units]:
        return {units.key: units for found in self.findings.values() for units in found.units}

    @cached_property
    def positions(self) -> set[Units]:
        return self._roots(layout for found in self.findings.values() for layout in found.positions)

    @cached_property
    def at_outputs(self) -> set[Units]:
        return self._roots(layout for wire in self.flat.outputs for layout in self.axes[wire])

    @cached_property
    def ordered(self) -> set[Units]:
        """The units of which a narrowing keeps the first, since the user's data or a slice counts on their places."""
        given = (layout for wire in self.flat.inputs for layout in self.axes[wire])
        named = (layout for found in self.findings.values() for layout in found.ordered)
        return self._roots(given) | self._roots(named) | self.at_outputs | self.positions

    def layer(self, identity: int) -> Findings:
        return self.findings[identity, 0]

    def _roots(self, layouts: Iterator[Layout]) -> set[Units]:
        return {root for layout in layouts for root in self.ties.roots(layout)}

    def _examine(self, step: Step) -> Findings:
        operands = [self.axes[wire] for wire in step.operands or step.inputs]
        variables, shapes = self.checked.variables_of(step.node), [spec.shape for spec in step.specs]
        weights = sum(spec.is_weight and bool(spec.shape) for spec in variables.values())
        for rule in (_input if step.node.is_input else rule_for(step.node.spec) or guess, guess):
            site = Site(step, operands, shapes, variables, self.ties, rule_for, step.node.spec["config"])
            try:
                outputs = rule(site)
            except (NoFit, LookupError, TypeError, ValueError):
                continue  # A form of the layer that the rule does not know, as a new Keras may bring.
            described = sum(bool(weight.axes) for weight in site.found.weights.values())
            if rule is guess or (described == weights and _agree(outputs, step)):
                break
        self.axes.update(zip(step.outputs, outputs, strict=True))
        return site.found

    def _tie_calls(self, first: Findings, later: Findings) -> None:
        """One set of weights serves all calls of a layer."""
        for role in first.weights.keys() & later.weights.keys():
            for one, other in zip(first.weights[role].axes, later.weights[role].axes, strict=False):
                if not isinstance(one, Taps) and not isinstance(other, Taps):
                    pair = layout_of(one), layout_of(other)
                    if not self.ties.tie(*pair):
                        later.mixes += pair


def _input(site: Site) -> list[Axes]:
    sizes = enumerate(site.shapes[0])
    return [tuple(site.width("batch_shape", at, name=f"axis {at}") if at and n else Fixed(n) for at, n in sizes)]


def _agree(outputs: list[Axes], step: Step) -> bool:
    return len(outputs) == len(step.specs) and all(
        len(axes) == len(spec.shape)
        and all(not size or size_of(layout) in (0, size) for layout, size in zip(axes[1:], spec.shape[1:], strict=True))
        for axes, spec in zip(outputs, step.specs, strict=True)
    )
