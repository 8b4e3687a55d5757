"""Running a subclassed model on a few made-up rows, to learn what it gives. No variable is written."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.graph.nests import substitute
from regraft.model.copying import Copier
from regraft.model.internals import layers_within, make_seed_generator, record_call
from regraft.model.keras_context import own_generators
from regraft.model.traced_models import is_subclassed

_ROWS = 3
_TOLERANCE = 1e-4  # Of the largest value. The same operations run, though a device may sum in any order.
_UNKNOWN_SIZE = 32  # The least that the usual image networks take.


class Outcome(NamedTuple):
    """All that a call does, on the host. `updates` are the values that it would write, by the variable's id."""

    outputs: Any
    loss: Any
    updates: dict[int, Any]

    def agrees_with(self, other: "Outcome") -> bool:
        ours, theirs = (keras.tree.flatten_with_path(list(each)) for each in (self, other))
        paths = [[path for path, _ in each] for each in (ours, theirs)]
        return paths[0] == paths[1] and all(_close(a, b) for (_, a), (_, b) in zip(ours, theirs, strict=True))


def twin_of(model: Any) -> Any:
    """A copy on the same variables."""
    return Copier([model], {})(model)


def is_symbolic(part: Any) -> bool:
    return isinstance(part, keras.KerasTensor)


def made_up(inputs: Any, rows: int = _ROWS) -> Any:
    """Values for symbolic tensors. They lie between 0 and 2, so that they also serve as ids, and as padding."""
    generator = np.random.default_rng(0)

    def values(tensor: Any) -> Any:
        shape = [size or (_UNKNOWN_SIZE if axis else rows) for axis, size in enumerate(tensor.shape)]
        numbers = generator.uniform(0, 2, shape)
        if tensor.dtype == "string":
            return keras.ops.convert_to_tensor(np.where(numbers < 1, "the", "a word"))
        return keras.ops.cast(keras.ops.convert_to_tensor(numbers.astype("float32")), tensor.dtype)

    return substitute(inputs, is_symbolic, values)


@contextmanager
def trying(seed: int | str = 0) -> Iterator[None]:
    """A scope for the user's code, in which the same is drawn each time, and nothing warns."""
    with own_generators(seed), backend.no_gradients(), warnings.catch_warnings(action="ignore"):
        make_seed_generator()
        yield


def outcome_of(model: Any, inputs: Any, **mode: bool) -> Outcome:
    """`inputs` are symbolic. What the call leaves in attributes stays there, so give it a twin."""
    with trying():
        values = made_up(inputs)
        with keras.StatelessScope(collect_losses=True, initialize_variables=False) as scope:
            outputs = model(values, **mode)
        loss = sum((_on_host(each).sum() for each in scope.losses), np.float32(0))
        own = set(map(id, model.variables))
        updates = {key: _on_host(value) for key, value in scope.state_mapping.items() if key in own}
        return Outcome(keras.tree.map_structure(_on_host, outputs), loss, updates)


def called(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer's call on symbolic tensors. A subclassed model that needs values is run, to learn its outputs' shapes."""
    if not is_subclassed(layer):
        return layer(*args, **kwargs)
    was_built = layer.built
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # A real fault is raised again below.
        outputs = layer(*args, **kwargs)
        if was_built or all(each.built for each in layers_within(layer)):
            return outputs
    runs = []
    for rows in (_ROWS, _ROWS + 1):
        with trying(), keras.StatelessScope(initialize_variables=False):
            runs.append(layer(*made_up(args, rows), **made_up(kwargs, rows)))
    outputs = keras.tree.map_structure(_like_both, *runs)
    record_call(layer, args, kwargs, outputs)
    return outputs


def _like_both(one: Any, other: Any) -> Any:
    shape = [size if size == again else None for size, again in zip(one.shape, other.shape, strict=True)]
    return keras.KerasTensor(tuple(shape), keras.backend.standardize_dtype(one.dtype))


def _on_host(tensor: Any) -> Any:
    return np.asarray(keras.ops.convert_to_numpy(tensor))


def _close(one: Any, other: Any) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if "float" not in one.dtype.name:
        return bool(np.array_equal(one, other))
    one, other = one.astype("float64"), other.astype("float64")
    scale = np.abs(one[np.isfinite(one)]).max(initial=0)
    return bool(np.allclose(one, other, rtol=0, atol=_TOLERANCE * scale, equal_nan=True))
