"""What checking a graph finds out, as plain data."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from regraft.graph.nests import leaves
from regraft.graph.structure import Graph, Json, Node, Ref

Shape = tuple[int | None, ...]


def sizes_agree(one: Sequence[int | None], other: Sequence[int | None]) -> bool:
    """The same rank, and the same size on each axis where both are known."""
    return len(one) == len(other) and all(None in pair or pair[0] == pair[1] for pair in zip(one, other, strict=True))


def sized_like(shape: Shape, other: Shape) -> Shape:
    """With the other's size wherever its own is open."""
    return tuple(size or (*other[axis : axis + 1], 1)[0] for axis, size in enumerate(shape))


@dataclass(frozen=True, slots=True)
class TensorSpec:
    shape: Shape
    dtype: str
    sparse: bool = False
    ragged: bool = False


@dataclass(frozen=True, slots=True)
class VariableSpec:
    """One variable of a layer. Random state is carried like a weight, but is not counted or reported as one."""

    shape: tuple[int, ...]
    dtype: str
    nbytes: int
    trainable: bool
    is_weight: bool

    @property
    def params(self) -> int:
        return math.prod(self.shape) if self.is_weight else 0


@dataclass(frozen=True)
class LayerFacts:
    """What one layer does with the inputs that it has.

    Attributes:
        spec: The layer's serialized form, with defaults filled in.
        first_call: The arguments that built it, with a `TensorSpec` for each tensor.
        variables: By path within the layer.
        unquantized: What they would be with nothing quantised, if anything is.
    """

    spec: Json
    build_config: Json | None
    first_call: object
    first_outputs: tuple[TensorSpec, ...]
    variables: Mapping[str, VariableSpec]
    unquantized: Mapping[str, VariableSpec] | None = None

    @cached_property
    def first_inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(leaves(self.first_call, TensorSpec))

    @cached_property
    def flop_counts(self) -> dict[Hashable, Any]:
        """For `graph.flops`. Facts pass from one graph to the next, so a layer that is left alone is counted once."""
        return {}


class InnerCall(NamedTuple):
    """One call of a layer or operation. `class_name` is that of Keras' own class, and empty for any other."""

    class_name: str
    settings: Json
    inputs: Sequence[Shape]
    output: Shape
    weights: Mapping[str, tuple[int, ...]]


class Trace(NamedTuple):
    """What a layer gives, and the calls that it makes. Unless it `has_operations`, those are only of layers."""

    outputs: tuple[Shape, ...]
    calls: tuple[InnerCall, ...]
    has_operations: bool


@dataclass(frozen=True)
class ConfigFormat:
    """What a model's config takes from the installed Keras, and not from the graph."""

    functional_header: Json
    writes_build_input_shape: bool


@dataclass(frozen=True)
class CheckedGraph:
    """A graph that is known to work.

    Attributes:
        facts: By node identity, for each of the graph's `layers`.
        tensors: By node identity, the outputs of each call.
        trace: Follows a node's call on other `TensorSpec`s than it was checked with. That takes Keras, and time.
    """

    graph: Graph
    facts: Mapping[int, LayerFacts]
    tensors: Mapping[int, Mapping[int, tuple[TensorSpec, ...]]]
    config_format: ConfigFormat
    trace: Callable[[Graph, Node, Any], Trace | None]

    @cached_property
    def flop_counts(self) -> dict[Hashable, Any]:
        """For `graph.flops`."""
        return {}

    @cached_property
    def written(self) -> list[str]:
        """For `graph.model_config`: its config, once that has been asked for."""
        return []

    def drop_derived(self) -> None:
        for name in ("flop_counts", "written"):
            vars(self).pop(name, None)
        self.graph.drop_derived()

    def spec_of(self, ref: Ref, graph: Graph | None = None) -> TensorSpec:
        return self.tensors[(graph or self.graph).nodes[ref.layer].identity][ref.call][ref.output]

    def variables_of(self, node: Node) -> Mapping[str, VariableSpec]:
        return {} if node.inner else self.facts[node.identity].variables

    def params_of(self, node: Node) -> int:
        if node.inner:
            return sum(self.params_of(inner) for inner in node.inner.nodes.values())
        return sum(variable.params for variable in self.variables_of(node).values())


def is_shape(part: object) -> bool:
    return isinstance(part, list | tuple) and all(isinstance(size, int | None) for size in part)
