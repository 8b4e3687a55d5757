"""A model's `train_step` or `test_step` as a TensorFlow graph, traced once and called with little overhead.

Keras' own function, given batches one by one, is traced again for a smaller last batch.
"""

import sys
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np

_MOST_SHAPES = 64


class GraphStep:
    def __init__(self, step: Callable[[Any], Any], jit_compile: bool) -> None:
        self._tf = tf = sys.modules["tensorflow"]
        self._function = tf.function(step, autograph=False, reduce_retracing=True, jit_compile=jit_compile)
        self._by_shapes: dict[Hashable, Any] = {}

    def __call__(self, batch: Any, rows_vary: bool) -> Any:
        """With `rows_vary`, the trace serves batches of any number of rows."""
        nest = self._tf.nest
        batch = as_tensors(batch)
        parts = keras.tree.flatten_with_path(batch)
        shapes = tuple((path, self._spec(part)) for path, part in parts)
        if (concrete := self._by_shapes.get(shapes)) is None:
            if len(self._by_shapes) == _MOST_SHAPES:
                self._by_shapes.clear()
            example = nest.map_structure(self._of_any_rows, batch) if rows_vary else batch
            concrete = self._by_shapes[shapes] = self._function.get_concrete_function(example)
        return concrete(batch)

    def _spec(self, part: Any) -> Hashable:
        if isinstance(part, self._tf.Tensor):
            return part.dtype, part._shape_tuple()
        return None if part is None else self._tf.type_spec_from_value(part)

    def _of_any_rows(self, part: Any) -> Any:
        if isinstance(part, self._tf.Tensor) and part.shape.rank:
            return self._tf.TensorSpec((None, *part.shape[1:]), part.dtype)
        return part


def as_tensors(batch: Any) -> Any:
    tf = sys.modules["tensorflow"]

    def tensor(part: Any) -> Any:
        if isinstance(part, np.ndarray | np.generic):
            return tf.constant(part)
        if part is None or isinstance(part, tf.experimental.Optional):
            return None
        return part if tf.is_tensor(part) else tf.convert_to_tensor(part)

    return tf.nest.map_structure(tensor, batch)
