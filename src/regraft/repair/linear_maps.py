"""The kernels that read a layer's input or give its output, in one form for every type of layer."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regraft.channels.axes import KernelAxis, size_of
from regraft.channels.channel_layout import ChannelLayout
from regraft.channels.linear_rules import einsum_letters
from regraft.channels.rule_context import LayerLayout, layout_of
from regraft.graph.flat_graph import Step, Wire
from regraft.graph.structure import SettingPath, paths_of, setting_at


@dataclass(frozen=True)
class LinearMap:
    """A kernel and the bias that goes with it, by role. The layer may have no such bias.

    Attributes:
        summed: The kernel's axes that are summed over, other than those of the `window`, which come first.
        made: Its other axes. Flattened, they are `groups` runs of channels, each of which reads a run of the input's.
        wire: The input that it reads, or None if it reads something within the layer.
        reads: The axes of that input that hold the channels, from the end.
        gives: Those of the layer's output, if it gives that but for the `activation`.
        followed_by: A pointwise kernel that comes before the bias.
        bias_axes: What that setting of an EinsumDense must hold for each channel to have a bias.
    """

    step: Step
    kernel: str
    bias: str
    shape: tuple[int, ...]
    summed: tuple[int, ...]
    made: tuple[int, ...]
    wire: Wire | None = None
    reads: tuple[int, ...] = ()
    gives: tuple[int, ...] = ()
    window: tuple[KernelAxis, ...] = ()
    groups: int = 1
    followed_by: str | None = None
    bias_axes: str = ""

    def as_blocks(self, kernel: Any) -> Any:
        """With the axes (window, channels that a group reads, groups, channels that a group makes)."""
        sizes = [math.prod(self.shape[at] for at in axes) for axes in (range(len(self.window)), self.summed)]
        return kernel.transpose(self._order).reshape(*sizes, self.groups, -1)

    def as_kernel(self, blocks: Any) -> Any:
        return blocks.reshape([self.shape[at] for at in self._order]).transpose(np.argsort(self._order))

    def along_outputs(self, values: Any) -> Any:
        """A value for each channel that it makes, shaped to be multiplied with the kernel."""
        sizes = [self.shape[at] if at in self.made else 1 for at in self._order]
        return values.reshape(sizes).transpose(np.argsort(self._order))

    @property
    def activation(self) -> Any:
        return self.step.node.own_settings.get("activation") or "linear"

    @property
    def is_pointwise(self) -> bool:
        """Whether the whole layer is one matrix that is applied at each position."""
        in_place = all(axis.size == axis.stride == 1 for axis in self.window)
        return in_place and self.groups == len(self.reads) == 1 and self.reads == self.gives

    @property
    def reads_padding(self) -> bool:
        """Whether some outputs sum over fewer inputs than others, so that no bias can stand for a shift of those."""
        return any(map(_reads_padding, self.window))

    def settings_for_bias(self) -> dict[SettingPath, Any]:
        """Empty for a layer that cannot have one."""
        if self.bias_axes:
            return dict.fromkeys(paths_of("bias_axes", self.step.node.settings), self.bias_axes)
        return dict.fromkeys(paths_of("use_bias", self.step.node.settings), True)

    @property
    def _order(self) -> list[int]:
        return [*range(len(self.window)), *self.summed, *self.made]


def class_within(step: Step) -> str:
    """Of a TimeDistributed, that of the layer that it wraps."""
    node = step.node
    return str(setting_at(node.settings, ("layer", "class_name")) or "") if _is_distributed(step) else node.class_name


def linear_maps(channel_layout: ChannelLayout, step: Step) -> list[LinearMap]:
    """None for a layer that is quantised or has a LoRA, since its kernel is not all there is to it."""
    found, name, settings = channel_layout.by_step[step.key], class_within(step), step.node.own_settings
    is_plain = not channel_layout.checked.facts[step.key[0]].unquantized
    if found.guessed or not found.weights or not is_plain or any("lora_" in role for role in found.weights):
        return []
    if name == "EinsumDense":
        return _of_einsum(step, found, len(channel_layout.axes[step.operands[0]]) - _is_distributed(step))
    if name == "Embedding":
        return [replace(_matrix(step, found, "embeddings", ""), gives=(-1,))]
    if name == "Dense":
        return [replace(_matrix(step, found, "kernel", "bias"), wire=step.operands[0], reads=(-1,), gives=(-1,))]
    if "kernel_size" in settings:
        return _of_convolution(step, found, name)
    maps = [
        replace(_matrix(step, found, each.kernel, each.bias), wire=each.wire, reads=(-1,))
        for each in found.projections
        if not each.window
    ]
    if (last := "attention_output/kernel") in found.weights:
        output = _matrix(step, found, last, "attention_output/bias")
        made = output.made[1:]
        maps.append(replace(output, summed=(0, 1), made=made, gives=tuple(range(-len(made), 0))))
    return maps


def _is_distributed(step: Step) -> bool:
    return step.node.class_name == "TimeDistributed"


def _matrix(step: Step, found: LayerLayout, kernel: str, bias: str) -> LinearMap:
    """It sums over its window and the next axis."""
    axes = found.weights[kernel].axes
    shape = tuple(axis.size if isinstance(axis, KernelAxis) else size_of(layout_of(axis)) for axis in axes)
    window = tuple(axis for axis in axes if isinstance(axis, KernelAxis))
    return LinearMap(step, kernel, bias, shape, (len(window),), tuple(range(len(window) + 1, len(axes))), window=window)


def _of_convolution(step: Step, found: LayerLayout, name: str) -> list[LinearMap]:
    settings, is_separable = step.node.own_settings, "pointwise_kernel" in found.weights
    first = _matrix(step, found, "depthwise_kernel" if is_separable else "kernel", "bias")
    rank = len(first.window)
    channels = (-rank - 1 if settings["data_format"] == "channels_first" else -1,)
    first = replace(first, wire=step.operands[0], reads=channels, groups=settings.get("groups", 1))
    if "depth_multiplier" in settings:
        first = replace(first, summed=(), made=(rank, rank + 1), groups=first.shape[rank])
    elif first.window[0].transposed:
        first = replace(first, summed=first.made, made=first.summed)
    if is_separable:
        last = _matrix(step, found, "pointwise_kernel", "bias")
        last = replace(last, summed=tuple(range(rank + 1)), made=(rank + 1,), gives=channels)
        return [replace(first, followed_by=last.kernel), last]
    return [first if name.startswith("ConvLSTM") else replace(first, gives=channels)]


def _of_einsum(step: Step, found: LayerLayout, rank: int) -> list[LinearMap]:
    """Axes that the input, the kernel and the output all have are groups."""
    settings = step.node.own_settings
    given, kernel, output = einsum_letters(settings["equation"], rank)
    read, made = ([letter for letter in each if letter in kernel] for each in (given, output))
    shared, summed = [letter for letter in made if letter in given], [letter for letter in read if letter not in made]
    is_usual = made[: len(shared)] == shared and set(given) <= {*kernel, *output} and set(kernel) == {*read, *made}
    if not is_usual or set(settings["bias_axes"] or made) != set(made):
        return []
    matrix = _matrix(step, found, "kernel", "bias")
    return [
        replace(
            matrix,
            summed=tuple(map(kernel.index, summed)),
            made=tuple(map(kernel.index, made)),
            wire=step.operands[0],
            reads=tuple(given.index(letter) - len(given) for letter in (*shared, *summed)),
            gives=tuple(output.index(letter) - len(output) for letter in made),
            groups=math.prod(matrix.shape[kernel.index(letter)] for letter in shared),
            bias_axes="".join(made),
        )
    ]


def _reads_padding(axis: KernelAxis) -> bool:
    if axis.transposed:
        return not axis.size == axis.stride == 1
    if axis.padding == "valid" or axis.size == 1:
        return False
    return not axis.extent or bool((axis.sources(np.arange(axis.length(axis.extent)), axis.extent) < 0).any())
