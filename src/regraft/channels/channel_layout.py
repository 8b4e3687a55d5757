"""The table of layer rules, and the layout of every tensor and weight in a graph that comes of applying them."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from regraft.channels import elementwise_rules, linear_rules, reshaping_rules, sequence_rules, splitting_rules
from regraft.channels.axes import Axes, Fixed, KernelAxis, Layout, Ties, Units, size_of
from regraft.channels.elementwise_rules import guess
from regraft.channels.rule_context import LayerLayout, Rule, RuleContext, RuleMismatch, layout_of
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire
from regraft.graph.shapes import VariableSpec
from regraft.graph.structure import is_keras_class

_RULES: dict[str, Rule] = {
    name: rule
    for family in (elementwise_rules, linear_rules, reshaping_rules, sequence_rules, splitting_rules)
    for names, rule in family.RULES.items()
    for name in names.split()
}
"""By class name. A key in a family's `RULES` may hold several names, with spaces between them."""


def rule_for(entry: Any) -> Rule | None:
    """The rule for a serialized layer or operation. A user's class has none, whatever its name."""
    return _RULES.get(entry["class_name"]) if is_keras_class(entry) else None


class _RuleResult(NamedTuple):
    """What a rule was shown, what it said, and the ties that it asked for, with their answers."""

    step: Step
    variables: Mapping[str, VariableSpec]
    operands: list[Axes]
    slices: list[Step]
    found: LayerLayout
    outputs: dict[Wire, Axes]
    ties: list[tuple[Layout, Layout, bool]]


class ChannelLayout:
    """What each axis of every tensor and weight in a graph is made of.

    Where a rule would be shown just what it was for the `earlier` layout, its `LayerLayout` is the same object.
    `found_rules` are for layers whose type has none, by identity.
    """

    def __init__(
        self, flat: FlatGraph, earlier: "ChannelLayout | None" = None, found_rules: Mapping[int, Rule] | None = None
    ) -> None:
        self.flat, self.checked, self._found_rules = flat, flat.checked, found_rules or {}
        self.ties = Ties()
        self.axes: dict[Wire, Axes] = {}
        self.by_step: dict[StepKey, LayerLayout] = {}
        self._results: dict[StepKey, _RuleResult] = {}
        known = earlier._results if earlier else {}
        first_of_layer: dict[int, LayerLayout] = {}
        for key, step in self.flat.steps.items():
            operands = [self.axes[wire] for wire in step.operands or step.inputs]
            facts = self.checked.facts[key[0]]
            variables, result = facts.unquantized or facts.variables, known.get(key)
            if result is None or key[0] in self._found_rules or not self._holds(result, step, variables, operands):
                result = self._apply_rule(step, variables, operands)
            self._results[key] = result
            self.axes.update(result.outputs)
            layer, found = key[0] if step.node.shared_as is None else step.node.shared_as, result.found
            first = first_of_layer.setdefault(layer, found)
            self.by_step[key] = found if first is found else self._tie_calls(first, found)

    @cached_property
    def units(self) -> dict[tuple[int, str], Units]:
        return {units.key: units for found in self.by_step.values() for units in found.units}

    @cached_property
    def positions(self) -> set[Units]:
        return self._roots(layout for found in self.by_step.values() for layout in found.positions)

    @cached_property
    def at_outputs(self) -> set[Units]:
        return self._roots(layout for wire in self.flat.outputs for layout in self.axes[wire])

    @cached_property
    def ordered(self) -> set[Units]:
        """The units of which a narrowing keeps the first, since the user's data or a slice counts on their places."""
        given = (layout for wire in self.flat.inputs for layout in self.axes[wire])
        named = (layout for found in self.by_step.values() for layout in found.ordered)
        return self._roots(given) | self._roots(named) | self.at_outputs | self.positions

    @cached_property
    def stretched(self) -> set[Layout]:
        """The units of one channel that a broadcast repeats, such as a gate's."""
        roots = self._roots(layout for found in self.by_step.values() for layout in found.stretched)
        return {units for units in self.units.values() if self.ties.resolve(units) in roots} if roots else set()

    def layer(self, identity: int) -> LayerLayout:
        return self.by_step[identity, 0]

    def _roots(self, layouts: Iterator[Layout]) -> set[Units]:
        return {root for layout in layouts if not isinstance(layout, Fixed) for root in self.ties.roots(layout)}

    def _holds(
        self, result: _RuleResult, step: Step, variables: Mapping[str, VariableSpec], operands: list[Axes]
    ) -> bool:
        """Makes its ties again. If one comes out otherwise, the rule asks for those up to there once more."""
        if result.step is not step or result.variables is not variables or result.operands != operands:
            return False
        if result.slices != self._slices_beside(step):
            return False
        return not result.ties or all(self.ties.tie(one, other) == tied for one, other, tied in result.ties)

    def _apply_rule(self, step: Step, variables: Mapping[str, VariableSpec], operands: list[Axes]) -> _RuleResult:
        shapes, logged = [spec.shape for spec in step.specs], len(self.ties.log)
        weights = sum(spec.is_weight and bool(spec.shape) for spec in variables.values())
        fallback = self._found_rules.get(step.key[0], guess)
        for rule in (_input if step.node.is_input else rule_for(step.node.spec) or fallback, fallback, guess):
            layer = RuleContext(step, operands, shapes, variables, self.ties, rule_for, step.node.spec["config"])
            layer.slices = self._slices_beside(step)
            try:
                outputs = rule(layer)
            except (RuleMismatch, LookupError, TypeError, ValueError):
                # A form of the layer that the rule does not know, as a new Keras may bring.
                logging.getLogger("regraft").debug("The rule for %s failed", step.path, exc_info=True)
                continue
            described = sum(bool(weight.axes) for weight in layer.found.weights.values())
            if rule in (fallback, guess) or (described == weights and _agree(outputs, step)):
                break
        if self.checked.facts[step.key[0]].unquantized:  # It rounds its input by the largest of all channels.
            layer.found.projections.clear()
            layer.mixes(*(axes[-1] for axes in operands if step.node.class_name != "Embedding"))
        axes = dict(zip(step.outputs, outputs, strict=True))
        ties = [tie for tie in self.ties.log[logged:] if tie[0] != tie[1]]
        return _RuleResult(step, variables, operands, self._slices_beside(step), layer.found, axes, ties)

    def _slices_beside(self, step: Step) -> list[Step]:
        if step.node.class_name != "GetItem":
            return []
        return [each for each in self.flat.users[step.inputs[0]] if each.node.class_name == "GetItem"]

    def _tie_calls(self, first: LayerLayout, later: LayerLayout) -> LayerLayout:
        """One set of weights serves all calls of a layer."""
        for role in first.weights.keys() & later.weights.keys():
            for one, other in zip(first.weights[role].axes, later.weights[role].axes, strict=False):
                if not isinstance(one, KernelAxis) and not isinstance(other, KernelAxis):
                    pair = layout_of(one), layout_of(other)
                    if not self.ties.tie(*pair):
                        later = replace(later, mixes=[*later.mixes, *pair])
        return later


def _input(layer: RuleContext) -> list[Axes]:
    sizes = enumerate(layer.shapes[0])
    return [tuple(layer.width("batch_shape", at, name=f"axis {at}") if at and n else Fixed(n) for at, n in sizes)]


def _agree(outputs: list[Axes], step: Step) -> bool:
    return len(outputs) == len(step.specs) and all(
        len(axes) == len(spec.shape)
        and all(not size or size_of(layout) in (0, size) for layout, size in zip(axes[1:], spec.shape[1:], strict=True))
        for axes, spec in zip(outputs, step.specs, strict=True)
    )
