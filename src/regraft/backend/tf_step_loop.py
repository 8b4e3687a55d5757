"""Several steps in one call of TensorFlow, for `steps_per_execution`."""

from collections.abc import Hashable, Mapping
from typing import Any

import tensorflow as tf

from regraft.backend.interface import StepFunction
from regraft.backend.tf_steps import call_options, called_with


class StepLoop:
    """A graph that calls a traced step on each batch of a stack, and gives the last logs. No model is traced again."""

    def __init__(self, step: StepFunction) -> None:
        self._step, self._options = step, call_options()
        self._by_specs: dict[Hashable, Any] = {}

    def __call__(self, stack: Any, full_rows: int | None) -> Mapping[str, Any]:
        def spec_of_batch(part: Any) -> Any:
            rows, *rest = part.shape[1:]
            return tf.TensorSpec((None if full_rows else rows, *rest), part.dtype)

        specs = _of_tensors(spec_of_batch, stack)
        if (key := tuple(tf.nest.flatten(specs))) not in self._by_specs:
            self._by_specs[key] = self._traced(specs, full_rows)
        with called_with(self._options):
            return dict(self._by_specs[key](stack))

    def _traced(self, specs: Any, full_rows: int | None) -> Any:
        step = tf.function(lambda batch: self._step(batch, full_rows), autograph=False).get_concrete_function(specs)

        def loop(stack: Any) -> Any:
            def body(index: Any, _: Any) -> Any:
                return index + 1, step(_of_tensors(lambda part: tf.gather(part, index), stack))

            count = tf.shape(next(filter(tf.is_tensor, tf.nest.flatten(stack))))[0]
            start = 0, _of_tensors(lambda log: tf.zeros((), log.dtype), step.structured_outputs)
            shapes = _of_tensors(lambda _: tf.TensorShape(None), start)
            return tf.while_loop(lambda index, _: index < count, body, start, shapes, parallel_iterations=1)[1]

        stacked = _of_tensors(lambda spec: tf.TensorSpec((None, *spec.shape), spec.dtype), specs)
        return tf.function(loop, autograph=False).get_concrete_function(stacked)


def _of_tensors(change: Any, nest: Any) -> Any:
    return tf.nest.map_structure(lambda part: None if part is None else change(part), nest)
