"""The rows that a model is inspected on: how many it can afford, their arrays, and the loss of each output."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.data.data_checks import kind_of_loss
from regraft.data.preprocessing import preprocessed_like, raw_of
from regraft.data.sources import Arrays, Batch, Source, rows_in
from regraft.errors import EditError
from regraft.graph.flat_graph import FlatGraph, Step
from regraft.graph.nests import substitute
from regraft.graph.shapes import Shape
from regraft.model.internals import function_arguments
from regraft.state.compile_settings import CompileSettings
from regraft.state.editor_state import EditorState

MOST_ROWS = 1024
# In multiply-adds: about 20 ms and a second on two CPU cores.
_LIGHT, _HEAVY = 5e8, 3e10
_ACCELERATOR = 20
_PER_VALUE = 50  # Writing a value costs about that many.
_PER_EAGER_LAYER = 2e7
_VALUES_AT_ONCE = 2**24


@dataclass(frozen=True, eq=False)
class DataSample:
    """Rows as NumPy arrays, one for each input and output. `numbers` are the rows' places in the data."""

    numbers: Any
    inputs: list[Any]
    labels: list[Any | None]
    weights: list[Any | None]

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Any) -> "DataSample":
        inputs, labels, weights = (
            [None if array is None else array[rows] for array in arrays]
            for arrays in (self.inputs, self.labels, self.weights)
        )
        return DataSample(self.numbers[rows], inputs, labels, weights)

    def first(self, rows: int, fixed_batch: int | None) -> "DataSample":
        """As one batch: for a model with a fixed batch size, they are cut or repeated to fill that."""
        rows = min(rows, len(self))
        return self.take(np.arange(fixed_batch or rows) % rows)


def row_count(source: Source) -> int:
    return raw.rows if isinstance(raw := raw_of(source), Arrays) else sum(map(rows_in, source.excerpt(MOST_ROWS)))


def sample_of(source: Source, compile_settings: CompileSettings, rows: int) -> DataSample:
    """The same rows each time, in an order in which the first few are a fair sample too."""
    count = row_count(source)
    return rows_of(source, compile_settings, np.random.default_rng(0).choice(count, min(rows, count), replace=False))


def rows_of(source: Source, compile_settings: CompileSettings, numbers: Any) -> DataSample:
    """Raises `EditError` if the model cannot take them."""
    compile_settings.check_inputs(source.sample.x)
    if isinstance(raw := raw_of(source), Arrays):
        chosen = Arrays(Batch(*substitute(tuple(raw.sample), _is_array, lambda array: array[numbers])))
        return _arranged(next(preprocessed_like(source, chosen).batches(len(numbers), None)), compile_settings, numbers)
    # Batches that are padded to different lengths cannot be joined, so the commonest length is taken.
    by_shape: dict[object, list[DataSample]] = defaultdict(list)
    start = 0
    for batch in source.excerpt(MOST_ROWS):
        own = np.arange(start, start := start + rows_in(batch))
        if (wanted := np.isin(own, numbers)).any():
            part = _arranged(batch, compile_settings, own).take(wanted)
            by_shape[tuple(each.shape[1:] for each in (*part.inputs, *part.labels) if each is not None)].append(part)
    whole = _joined(max(by_shape.values(), key=lambda parts: sum(map(len, parts))))
    return whole.take(np.searchsorted(whole.numbers, numbers[np.isin(numbers, whole.numbers)]))


def _arranged(batch: Batch, compile_settings: CompileSettings, numbers: Any) -> DataSample:
    batch = compile_settings.labelled(batch)
    arrays = map(_on_host, keras.tree.flatten(compile_settings.inputs.arranged(batch.x, "inputs")))
    specs = map(compile_settings.checked.spec_of, compile_settings.checked.graph.input_refs)
    inputs = []
    for array, spec in zip(arrays, specs, strict=True):
        array = array.reshape((*array.shape, 1)[: len(spec.shape)])  # Keras adds or drops a last axis of 1.
        inputs.append(array if spec.dtype == "string" else array.astype(spec.dtype, copy=False))
    return DataSample(
        numbers, inputs, _per_output(batch.y, compile_settings), _per_output(batch.sample_weight, compile_settings)
    )


def _per_output(value: Any, compile_settings: CompileSettings) -> list[Any | None]:
    return [_on_host(part) if _is_array(part) else None for part in compile_settings.outputs.spread(value)]


def _joined(parts: Sequence[DataSample]) -> DataSample:
    def join(columns: Sequence[Sequence[Any]]) -> list[Any]:
        return [None if arrays[0] is None else np.concatenate(arrays) for arrays in zip(*columns, strict=True)]

    inputs, labels, weights = (
        join([getattr(part, name) for part in parts]) for name in ("inputs", "labels", "weights")
    )
    return DataSample(np.concatenate([part.numbers for part in parts]), inputs, labels, weights)


def _is_array(part: Any) -> bool:
    return hasattr(part, "shape")


def _on_host(part: Any) -> Any:
    return part if isinstance(part, np.ndarray) else keras.ops.convert_to_numpy(part)


class RowCost(NamedTuple):
    """The cost of one row's forward pass. `fixed_batch` is the batch size that the model insists on, if it does.

    It goes by shapes and not by the clock, so the sample stays the same.
    """

    work: float
    widest: int
    fixed_batch: int | None

    @staticmethod
    def of(flat: FlatGraph, inputs: Sequence[Any], device: str) -> "RowCost":
        unknown = max(
            size
            for wire, array in zip(flat.inputs, inputs, strict=True)
            for size, given in ((1, None), *zip(array.shape[1:], flat.spec_of(wire).shape[1:], strict=False))
            if given is None
        )

        def values(shape: Shape) -> int:
            return math.prod(unknown if size is None else size for size in shape)

        sizes = [values(spec.shape[1:]) for step in flat.steps.values() for spec in step.specs]
        work = _PER_VALUE * sum(sizes)
        work += sum(_multiplied(flat, step) * values(_positions(flat, step)) for step in flat.steps.values())
        fixed = next((size for wire in flat.inputs if (size := flat.spec_of(wire).shape[0])), None)
        return RowCost(max(work, 1) / (1 if device.startswith("cpu") else _ACCELERATOR), max(1, *sizes), fixed)

    def rows(self, usual: int, most: int, passes: int = 1) -> int:
        """Up to `most` where that is light work, and fewer than `usual` only where that would be heavy."""
        work = self.work * passes
        return int(max(1, min(most, max(usual, _LIGHT / work), _HEAVY / work)))

    def repeats(self, rows: int, share: float, eager_layers: int) -> float:
        """How often that `share` of a pass over `rows` can run before it is heavy work."""
        return _HEAVY / (self.work * (self.fixed_batch or rows) * share + _PER_EAGER_LAYER * eager_layers)

    @property
    def batch(self) -> int:
        return self.fixed_batch or max(1, _VALUES_AT_ONCE // self.widest)


def _multiplied(flat: FlatGraph, step: Step) -> int:
    """The weights that take part at each position. An embedding is only looked up."""
    specs = flat.checked.variables_of(step.node).items()
    return sum(spec.params for name, spec in specs if len(spec.shape) > 1 and "embeddings" not in name)


def _positions(flat: FlatGraph, step: Step) -> Shape:
    """The pixels or time steps at which a layer applies its weights."""
    shape = step.specs[0].shape
    if step.operands and len(source := flat.spec_of(step.operands[0]).shape) > len(shape):
        shape = source  # A recurrent layer that gives only its last step.
    return shape[2:] if step.node.settings.get("data_format") == "channels_first" else shape[1:-1]


class LossTerm(NamedTuple):
    """One output's part of the loss. `loss` is as it was given to `compile`, or None if it has none."""

    loss: Any
    weight: float

    @property
    def kind(self) -> str:
        """The loss's type in lower case, with no underscores."""
        name = self.loss if isinstance(self.loss, str) else getattr(self.loss, "__name__", type(self.loss).__name__)
        return str(name).replace("_", "").lower()

    @property
    def is_cross_entropy(self) -> bool:
        """One of Keras' own, whose settings are known."""
        kind = kind_of_loss(self.loss) or ""
        return kind.endswith("crossentropy") or kind in ("bce", "cce")

    def setting(self, name: str) -> Any:
        """Of a cross-entropy. Any other loss has none."""
        return (function_arguments(self.loss) or {}).get(name) if self.is_cross_entropy else None


def terms_of(state: EditorState, source: Source) -> Sequence[LossTerm]:
    outputs = state.compile_settings.outputs
    try:
        arguments = state.compile_settings.arguments(state.sample or source.sample, {})
    except EditError:
        arguments = {}
    losses, weights = (outputs.spread(arguments.get(key)) for key in ("loss", "loss_weights"))
    return [LossTerm(loss, 1.0 if weight is None else weight) for loss, weight in zip(losses, weights, strict=True)]
