"""The rows on which an exported file is calibrated and checked, and what the model gives for them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.data.sources import for_keras
from regraft.errors import EditError
from regraft.model.forward_passes import stateless
from regraft.state.editor_state import EditorState
from regraft.training.training_data import input_arrays, training_rows

Arrays = list[Any]
"""One for each input or output, in the order in which Keras flattens them."""

_CALIBRATION_ROWS, _FEWEST_CALIBRATION_ROWS = 256, 32
_BATCH = 8
_MOST_INPUT_VALUES, _MOST_OUTPUT_VALUES = 2**26, 2**23
_MADE_UP_SIDE, _MADE_UP_TOKENS = 32, 8  # For open sizes. Convolutions need room, and positions have a limit.


@dataclass(frozen=True)
class ExportSample:
    """Rows for a model's inputs.

    Attributes:
        signature: As Keras' `input_signature`: a nest of specs for each argument of the call.
        arrays: The training rows, or else made-up ones.
        fixed_batch: The only number of rows that the model or the file takes, if there is one.
    """

    signature: Any
    arrays: Arrays
    is_made_up: bool
    fixed_batch: int | None

    @staticmethod
    def of(state: EditorState, signature: Any, fixed_batch: int | None, rows: int) -> "ExportSample":
        """For a check on that many `rows`."""
        specs = keras.tree.flatten(signature)
        fixed_batch = next((spec.shape[0] for spec in specs if spec.shape[0]), fixed_batch)
        if arrays := _training_arrays(state, specs, rows + _CALIBRATION_ROWS):
            return ExportSample(signature, arrays, False, fixed_batch)
        generator = np.random.default_rng(0)
        return ExportSample(signature, [_made_up(spec, rows, generator) for spec in specs], True, fixed_batch)

    @property
    def names(self) -> list[str]:
        """The specs' own, or else their keys, or else as TensorFlow numbers arguments."""
        return [
            getattr(spec, "name", None) or (path[-1] if isinstance(path[-1], str) else f"args_{place}")
            for place, (path, spec) in enumerate(keras.tree.flatten_with_path(self.signature))
        ]

    def arguments(self, arrays: Sequence[Any]) -> Any:
        return keras.tree.pack_sequence_as(self.signature, arrays)

    def named_signature(self, rows: int | None = None) -> Any:
        """Given a number of `rows`, every size is fixed, as these arrays have it."""
        specs = [
            keras.InputSpec(_dtype_of(spec), (rows, *array.shape[1:]) if rows else tuple(spec.shape), name=name)
            for spec, name, array in zip(keras.tree.flatten(self.signature), self.names, self.arrays, strict=True)
        ]
        return self.arguments(specs)

    def calibration_batches(self) -> list[Arrays]:
        """From the end, so that with enough rows the check has others."""
        size, rows = self.fixed_batch or 1, min(len(self.arrays[0]), _CALIBRATION_ROWS)
        return [self._batch(start, size) for start in range(-rows, 0, size)]

    def check_batches(self, rows: int) -> list[Arrays]:
        """A single row comes first, so that a file is seen to take two sizes of batch."""
        size, rows = self.fixed_batch or _BATCH, min(len(self.arrays[0]), rows)
        first = self.fixed_batch or 1
        return [self._batch(0, first), *(self._batch(start, size) for start in range(first, rows, size))]

    def _batch(self, start: int, size: int) -> Arrays:
        return [array.take(range(start, start + size), axis=0, mode="wrap") for array in self.arrays]


def _training_arrays(state: EditorState, specs: Sequence[Any], rows: int) -> Arrays:
    """Empty if there is no data, or none that fits."""
    try:
        if (source := training_rows(state)) is None:
            return []
        values = sum(array.size for array in input_arrays(source, state.compile_settings, 1))
        rows = min(rows, max(_FEWEST_CALIBRATION_ROWS, _MOST_INPUT_VALUES // max(1, values)))
        arrays = input_arrays(source, state.compile_settings, rows)
        fitted = []
        for array, spec in zip(arrays, specs, strict=True):
            array = array.reshape((*array.shape, 1)[: len(spec.shape)])  # Keras adds or drops a last axis of 1.
            if any(size not in (None, found) for size, found in zip(spec.shape[1:], array.shape[1:], strict=True)):
                return []
            fitted.append(np.asarray(array, object if _dtype_of(spec) == "string" else _dtype_of(spec)))
    except (EditError, ValueError):
        return []
    return fitted


def _made_up(spec: Any, rows: int, generator: np.random.Generator) -> Any:
    """Floats are between 0 and 1, and the rest are 0 or 1, which any vocabulary has."""
    dtype = _dtype_of(spec)
    length = _MADE_UP_TOKENS if len(spec.shape) == 2 and "float" not in dtype else _MADE_UP_SIDE
    shape = (rows, *(size or length for size in spec.shape[1:]))
    if "float" in dtype:
        return generator.random(shape, np.float32).astype(dtype)
    values = generator.integers(0, 2, shape)
    return values.astype(str).astype(object) if dtype == "string" else values.astype(dtype)


def _dtype_of(spec: Any) -> str:
    return str(keras.backend.standardize_dtype(spec.dtype))


@dataclass(frozen=True)
class ModelOutputs:
    """What a model gives for some batches.

    Attributes:
        keys: Those of a dict of outputs, or else none.
        is_random: For each output, whether it differs from call to call.
    """

    batches: list[Arrays]
    outputs: list[Arrays]
    keys: list[str]
    is_random: list[bool]

    @staticmethod
    def of(model: Any, sample: ExportSample, rows: int) -> "ModelOutputs":
        batches, outputs = sample.check_batches(rows), list[Arrays]()
        values = 0
        for batch in batches:
            result, seeds, has_state = _call(model, sample.arguments(batch), {})
            outputs.append(keras.tree.flatten(result))
            values += sum(each.size for each in outputs[-1])
            # With state, the file would go on from the first batch.
            if has_state or (len(outputs) > 1 and values > _MOST_OUTPUT_VALUES):
                break
        again = keras.tree.flatten(_call(model, sample.arguments(batch), seeds).result)
        is_random = [not _are_close(one, other) for one, other in zip(outputs[-1], again, strict=True)]
        keys = sorted(result) if isinstance(result, dict) else []
        return ModelOutputs(batches[: len(outputs)], outputs, keys, is_random)


def keeps_state(model: Any, sample: ExportSample) -> bool:
    """Whether inference writes to a variable, as a stateful RNN does."""
    return _call(model, sample.arguments(sample.check_batches(1)[0]), {}).has_state


class _Call(NamedTuple):
    """`seeds` are those of the random generators afterwards, by the id of their variable."""

    result: Any
    seeds: dict[int, Any]
    has_state: bool


def _call(model: Any, arguments: Any, seeds: dict[int, Any]) -> _Call:
    """No variable is written."""
    with stateless(seeds) as scope, backend.no_gradients():
        result = model(*backend.as_tensors(for_keras(arguments)), training=False)
    written = scope.state_mapping
    seeds = {key: value for key, value in written.items() if "int" in _dtype_of(value) and tuple(value.shape) == (2,)}
    return _Call(keras.tree.map_structure(keras.ops.convert_to_numpy, result), seeds, len(seeds) < len(written))


def _are_close(one: Any, other: Any) -> bool:
    """A GPU may add in another order each time."""
    if one.dtype.kind != "f":
        return bool(np.array_equal(one, other))
    return bool(np.allclose(one, other, rtol=1e-4, atol=1e-6, equal_nan=True))
