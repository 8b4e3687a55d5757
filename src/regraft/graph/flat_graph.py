"""A graph with its nested models opened up: one list of calls, in an order in which they can run."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from regraft.graph.nests import leaves
from regraft.graph.shapes import CheckedGraph, TensorSpec
from regraft.graph.structure import Graph, Node, Ref, map_refs, without_masks
from regraft.graph.wiring import call_order

StepKey = tuple[int, int]


class Wire(NamedTuple):
    """One tensor. It has the same name in every revision in which its layer has the same identity."""

    identity: int
    call: int
    output: int = 0

    @property
    def step(self) -> StepKey:
        return self.identity, self.call


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a layer, with a `Wire` for each tensor in its arguments."""

    key: StepKey
    path: str
    node: Node
    args: Any
    kwargs: Mapping[str, Any]
    specs: tuple[TensorSpec, ...]

    @cached_property
    def inputs(self) -> tuple[Wire, ...]:
        return tuple(leaves([self.args, dict(self.kwargs)], Wire))

    @cached_property
    def operands(self) -> tuple[Wire, ...]:
        """The inputs other than masks."""
        return tuple(leaves([self.args, without_masks(self.kwargs)], Wire))

    @property
    def main(self) -> Wire:
        """The first operand as the call is written. Of a block's, the others are its side inputs."""
        return next(leaves([self.args, *without_masks(self.kwargs).values()], Wire), self.inputs[0])

    @cached_property
    def outputs(self) -> tuple[Wire, ...]:
        return tuple(Wire(*self.key, index) for index in range(len(self.specs)))

    @property
    def label(self) -> str:
        return f'"{self.path}" ({self.node.class_name})'


@dataclass(frozen=True, eq=False)
class FlatGraph:
    """A graph's calls. Nested models and their inputs only pass tensors on, so they have no steps.

    Attributes:
        passed_on: By the identity of such a node, the first tensor that it gives.
    """

    checked: CheckedGraph
    steps: Mapping[StepKey, Step]
    inputs: tuple[Wire, ...]
    outputs: tuple[Wire, ...]
    passed_on: Mapping[int, Wire]

    @cached_property
    def calls(self) -> dict[int, list[Step]]:
        """The steps of each layer, by identity."""
        calls: dict[int, list[Step]] = {}
        for step in self.steps.values():
            calls.setdefault(step.key[0], []).append(step)
        return calls

    @cached_property
    def users(self) -> dict[Wire, list[Step]]:
        users: dict[Wire, list[Step]] = {wire: [] for step in self.steps.values() for wire in step.outputs}
        for step in self.steps.values():
            for wire in dict.fromkeys(step.inputs):
                users[wire].append(step)
        return users

    def spec_of(self, wire: Wire) -> TensorSpec:
        return self.steps[wire.step].specs[wire.output]

    def leading_to(self, wires: Iterable[Wire], given: Container[Wire] = ()) -> list[Step]:
        """The steps that must run to get `wires` from those that are `given`, in order."""
        needed: set[StepKey] = set()
        pending = list(wires)
        while pending:
            wire = pending.pop()
            if wire not in given and wire.step not in needed:
                needed.add(wire.step)
                pending.extend(self.steps[wire.step].inputs)
        return [step for key, step in self.steps.items() if key in needed]


def flatten(checked: CheckedGraph, earlier: FlatGraph | None = None) -> FlatGraph:
    """A step that is as it was in `earlier` is the same object."""
    steps: dict[StepKey, Step] = {}
    counts: dict[int, int] = {}
    passed_on: dict[int, Wire] = {}
    known = earlier.steps if earlier else {}

    def visit(graph: Graph, prefix: str, given: Mapping[str, Wire]) -> Callable[[Ref], Wire]:
        found: dict[tuple[str, int], tuple[Wire, ...]] = {}

        def wire(ref: Ref) -> Wire:
            return found[ref.source][ref.output]

        for name, index in call_order(graph):
            node = graph.nodes[name]
            call = node.calls[index]
            if name in given:
                found[name, index] = (given[name],)
                passed_on.setdefault(node.identity, given[name])
            elif node.inner:
                args, kwargs = map_refs([call.args, call.kwargs], wire)
                names = (ref.layer for ref in node.inner.input_refs)
                feeds = dict(zip(names, leaves(args[:1] or kwargs.get("inputs"), Wire), strict=True))
                inner_wire = visit(node.inner, f"{prefix}{name}/", feeds)
                refs = node.inner.output_refs
                if node.inner.is_sequential:  # It gives every output of its last layer.
                    refs = [Ref(refs[0].layer, 0, at) for at in range(len(checked.tensors[node.identity][index]))]
                found[name, index] = tuple(map(inner_wire, refs))
                passed_on.setdefault(node.identity, found[name, index][0])
            else:
                key = (node.identity, counts.get(node.identity, 0))
                counts[node.identity] = key[1] + 1
                step, path, specs = known.get(key), prefix + name, checked.tensors[node.identity][index]
                stays = step and step.node is node and (step.path, step.specs) == (path, specs)
                if not (step and stays and step.inputs == tuple(map(wire, call.refs))):
                    args, kwargs = map_refs([call.args, call.kwargs], wire)
                    step = Step(key, path, node, args, kwargs, specs)
                steps[key], found[name, index] = step, step.outputs
        return wire

    outer = visit(checked.graph, "", {})
    inputs, outputs = (tuple(map(outer, refs)) for refs in (checked.graph.input_refs, checked.graph.output_refs))
    return FlatGraph(checked, steps, inputs, outputs, passed_on)
