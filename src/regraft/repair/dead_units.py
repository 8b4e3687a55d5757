"""Having each new unit before a ReLU fire on the data, since one that never does can never learn.

On inputs that are not negative, drawn weights often give a sum that is negative for every row. The same weights with
the other sign are as likely a draw, and what reads the new unit is zero, so no output changes.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from keras import layers, ops

from regraft.channels.channel_maps import AxisMap
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire
from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import LayerRunner
from regraft.model.variables import parts_of
from regraft.repair.graph_match import GraphMatch, WeightMap
from regraft.repair.identity_start import StartValues
from regraft.repair.linear_maps import LinearMap, class_within, linear_maps
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Key

_RELUS = ("relu", "relu6")
_MOST_ROWS, _FEWEST_ROWS, _VALUES = 32, 4, 2**22
_RARELY = 0.25  # Well above never, so that a sum of such units, as in a residual network, fires too.
_SUBLAYERS = {
    (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D): ("kernel", (-1,)),
    (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose): ("kernel", (-2,)),
    (layers.DepthwiseConv1D, layers.DepthwiseConv2D): ("kernel", (-2, -1)),
    (layers.SeparableConv1D, layers.SeparableConv2D): ("pointwise_kernel", (-1,)),
}
"""For those of a block: the kernel that makes the output's channels, and its axes of those."""


class _Widened(NamedTuple):
    """A layer, or the `sublayer` of a block, that has new units. Weights go by path.

    Attributes:
        channels: The output's axes that hold the units, from the end.
        places: The number of the unit that each entry of the kernel is for, in a shape that broadcasts to it.
    """

    step: Step
    kernel: str
    bias: str
    channels: tuple[int, ...]
    places: Any
    is_new: Any
    sublayer: str = ""


def signs_that_fire(
    match: GraphMatch,
    starts: StartValues,
    weight_maps: Mapping[Key, WeightMap],
    same: Mapping[Wire, Wire],
    variables: Mapping[Key, Any],
    sample: RefitSample,
) -> dict[Key, Any]:
    """Values for the weights of widened layers. One pass serves all, since each is set before the next is reached."""
    flat, widened = match.new.flat, dict[StepKey, list[_Widened]]()
    for each in (*_widened_layers(match, starts), *_widened_sublayers(match, weight_maps)):
        widened.setdefault(each.step.key, []).append(each)
    if not widened or not same.keys() >= set(flat.inputs):
        return {}
    steps = flat.leading_to([flat.steps[key].outputs[0] for key in widened], flat.inputs)
    largest = max(math.prod(size or 1 for size in step.specs[0].shape[1:]) for step in steps)
    rows = flat.spec_of(flat.inputs[0]).shape[0] or max(_FEWEST_ROWS, min(_MOST_ROWS, _VALUES // largest))
    arrays = dict(zip(match.old.flat.inputs, sample.inputs(rows), strict=True))
    signs = _Signs(flat, variables, sample)
    tensors = signs.runner.input_tensors([arrays[same[wire]] for wire in flat.inputs])
    for step in signs.runner.each(steps, tensors):
        if step.key in widened:
            signs.choose(widened[step.key], [tensors[wire] for wire in step.inputs])
    return signs.values


class _Signs:
    """`values` are the weights with the signs chosen so far, which `runner` uses."""

    def __init__(self, flat: FlatGraph, variables: Mapping[Key, Any], sample: RefitSample) -> None:
        self._flat, self._variables = flat, variables
        self.values: dict[Key, Any] = {}
        self.runner = LayerRunner(flat, sample.layers, variables, self.values)

    def choose(self, widened: list[_Widened], inputs: list[Any]) -> None:
        """For one step. Sublayers go in the order in which they are called."""
        by_path, step = {each.sublayer: each for each in widened}, widened[0].step
        block = None if "" in by_path else BlockRunner(self._flat, step, self._variables)
        firing = partial(self._firing, by_path, block, inputs)
        shares = firing()
        for path in list(shares):
            each, drawn = by_path[path], shares[path]
            if (rare := each.is_new & (drawn < _RARELY)).any():
                self._negate(each, rare)
                shares = firing()
                if (worse := rare & (shares[path] < drawn)).any():  # Its inputs are mostly zero.
                    self._negate(each, worse)

    def _firing(self, widened: Mapping[str, _Widened], block: BlockRunner | None, inputs: list[Any]) -> dict[str, Any]:
        """By sublayer, the share of rows and positions at which each unit is above zero."""
        shares: dict[str, Any] = {}

        def watch(path: str, _: Any, output: Any) -> None:
            if path in widened and path not in shares:
                rank = len(output.shape)
                others = [axis for axis in range(rank) if axis - rank not in widened[path].channels]
                shares[path] = ops.convert_to_numpy(ops.mean(ops.cast(output > 0, "float32"), others)).ravel()

        if block:
            identity = block.step.node.identity
            block(inputs, {key[1]: value for key, value in self.values.items() if key[0] == identity}, watch)
        else:
            step = widened[""].step
            outputs = self.runner.run([step], dict(zip(step.inputs, inputs, strict=True)), step.outputs)
            watch("", None, outputs[step.outputs[0]])
        return shares

    def _negate(self, widened: _Widened, units: Any) -> None:
        signs = np.where(units, -1.0, 1.0)
        for path in (widened.kernel, widened.bias):
            if (key := (widened.step.node.identity, path)) in self._variables:
                value = self.runner.value(key)
                shaped = signs[widened.places] if path == widened.kernel else signs.reshape(value.shape)
                self.values[key] = ops.multiply(value, ops.convert_to_tensor(shaped, self._variables[key].dtype))


def _widened_layers(match: GraphMatch, starts: StartValues) -> Iterator[_Widened]:
    """Those whose channels reach a ReLU."""
    layout, rectified = match.new, None
    for identity in (match.carried.keys() - match.unaffected) | (starts.values.keys() - starts.zero):
        step, weights = layout.flat.calls[identity][0], layout.layer(identity).weights
        for linear in linear_maps(layout, step):
            if not linear.gives or linear.activation not in (*_RELUS, "linear"):
                continue
            kernel, is_new = weights[linear.kernel].path, _new_channels(match, starts, linear)
            if not is_new.any() or (identity, kernel) in match.given:
                continue
            if rectified is None:
                axes = (layout.axes[each.outputs[0]] for each in layout.flat.steps.values() if _has_relu(each))
                rectified = {root for each in axes for axis in each for root in layout.ties.roots(axis)}
            if any(rectified.intersection(layout.ties.roots(layout.axes[step.outputs[0]][at])) for at in linear.gives):
                bias = weights[linear.bias].path if linear.bias in weights else ""
                yield _Widened(step, kernel, bias, linear.gives, linear.along_outputs(np.arange(is_new.size)), is_new)


def _widened_sublayers(match: GraphMatch, weight_maps: Mapping[Key, WeightMap]) -> Iterator[_Widened]:
    """A block's own code may hold the ReLU, so those with no activation count too."""
    for step in (match.new.flat.calls[identity][0] for identity in match.exact_blocks):
        for path, part in parts_of(step.node.original and step.node.original.layer).items():
            name, made = next((each for kinds, each in _SUBLAYERS.items() if type(part) in kinds), ("", ()))
            weight_map = weight_maps.get((step.node.identity, kernel := f"{path}/{name}"))
            if weight_map is None or getattr(part.activation, "__name__", None) not in (*_RELUS, "linear"):
                continue
            axes = [weight_map.axes[at] for at in made]
            if (is_new := _new_entries(axes)).any():
                places = np.arange(is_new.size).reshape(*(len(axis.entries()) for axis in axes), *[1] * (-made[-1] - 1))
                is_first = getattr(part, "data_format", None) == "channels_first"
                channels = (1 - len(weight_map.axes) if is_first else -1,)
                yield _Widened(step, kernel, f"{path}/bias", channels, places, is_new, path)


def _new_channels(match: GraphMatch, starts: StartValues, linear: LinearMap) -> Any:
    """Of an inserted layer, those that it has beyond the identity."""
    step = linear.step
    if (was := match.old_step(step)) is None:
        return np.isnan(starts.values[step.node.identity].get("bias", 0.0))
    then, now = match.old.axes[was.outputs[0]], match.new.axes[step.outputs[0]]
    return _new_entries([match.between(then[at], now[at]) for at in linear.gives if len(then) == len(now)])


def _new_entries(axes: list[AxisMap]) -> Any:
    """With the axes flattened. Channels that are wholly other ones keep their weights, and so are not new."""
    each = ((axis.entries() < 0) & (not axis.is_foreign) for axis in axes)
    return reduce(np.logical_or.outer, each, np.zeros(1, bool)).ravel()


def _has_relu(step: Step) -> bool:
    return class_within(step).lower() in _RELUS or step.node.own_settings.get("activation") in _RELUS
