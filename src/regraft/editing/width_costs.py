"""A model's parameters or FLOPs as a function of its hidden widths, with no layer made anew."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from regraft.channels.axes import KernelAxis, Layout, Units, size_of, units_in
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.rule_context import layout_of
from regraft.graph.flat_graph import Step
from regraft.repair.block_widths import BlockWidth
from regraft.repair.width_errors import Width

Sizes = dict[Width, int]


class _Product(NamedTuple):
    """A cost that is `factor` times the sizes of some axes."""

    factor: float
    axes: tuple[Layout, ...]


class WidthCosts:
    """It is exact for the weights of stock layers. For the rest it is close, and its user corrects by a real count.

    Args:
        by_layer: The present cost of each layer, by identity.
        per_unit: What one unit of each width inside a block costs.
        backward: As `ModelWidths` has it.
        is_flops: Whether a layer with no kernel costs by the sizes of its tensors.
    """

    def __init__(
        self,
        channel_layout: ChannelLayout,
        by_layer: Mapping[int, int],
        per_unit: Mapping[BlockWidth, float],
        backward: Mapping[Units, Units],
        is_flops: bool,
    ) -> None:
        self._per_unit, self._by_root = per_unit, dict[Width, list[_Product]]()
        self._backward, forward = backward, {other: one for one, other in backward.items()}
        for identity, (step, *_) in channel_layout.flat.calls.items():
            shapes = list(_shapes(channel_layout, step, is_flops))
            whole = sum(size * _size(axes, {}) for size, axes in shapes)
            for size, axes in shapes if whole else ():
                product = _Product(by_layer.get(identity, 0) * size / whole, axes)
                for root in {forward.get(root, root) for axis in axes for root in units_in(axis)}:
                    self._by_root.setdefault(root, []).append(product)

    def change(self, sizes: Sizes, width: Width, size: int) -> float:
        """Of the cost, if one width goes from what `sizes` has to `size`."""
        if isinstance(width, BlockWidth):
            return self._per_unit[width] * (size - sizes[width])
        products, was = self._by_root.get(width, ()), sizes[width]
        before = self._cost(products, sizes)
        sizes[width] = size
        after = self._cost(products, sizes)
        sizes[width] = was
        return after - before

    def _cost(self, products: Sequence[_Product], sizes: Sizes) -> float:
        if self._backward:
            sizes = {**sizes, **{other: sizes[one] for one, other in self._backward.items() if one in sizes}}
        return sum(each.factor * _size(each.axes, sizes) for each in products)


def _shapes(channel_layout: ChannelLayout, step: Step, is_flops: bool) -> Iterator[tuple[int, tuple[Layout, ...]]]:
    """What a layer's cost goes by: each weight's window and its other axes, or else all axes of its tensors."""
    weights, resolve = channel_layout.by_step[step.key].weights.values(), channel_layout.ties.resolve
    if is_flops and not any(len(weight.axes) > 1 for weight in weights):
        axes = (axis for wire in (*step.operands, step.outputs[0]) for axis in channel_layout.axes[wire])
        yield 1, tuple(dict.fromkeys(map(resolve, axes)))
        return
    for weight in weights:
        window = math.prod(axis.size for axis in weight.axes if isinstance(axis, KernelAxis))
        yield window, tuple(resolve(layout_of(axis)) for axis in weight.axes if not isinstance(axis, KernelAxis))


def _size(axes: Sequence[Layout], sizes: Any) -> int:
    return math.prod(size_of(axis, sizes) or 1 for axis in axes)
