"""Recurrent layers as a loop that LiteRT's own operations can run, for any number of rows and steps.

Keras' loop keeps its inputs and outputs in TensorFlow's tensor lists. Unless every shape is fixed, the converter leaves
those to the Flex delegate, which the standard interpreter lacks.
"""

from functools import partial
from typing import Any

import keras
from keras import ops, tree

from regraft.model.forward_passes import takes_training
from regraft.model.internals import layers_within


def use_plain_loops(model: Any) -> None:
    """Changes how these layer objects compute. Their classes and configs stay as they are."""
    for layer in layers_within(model):
        if isinstance(layer, keras.layers.RNN) and not layer.unroll:
            vars(layer)["inner_loop"] = partial(_loop, layer)


def _loop(layer: Any, sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> tuple[Any, Any, Any]:
    """As `RNN.inner_loop`: the last output, all outputs, and the last states."""
    steps, mask = ops.shape(sequences)[1], tree.flatten(mask)[0]
    cell = partial(layer.cell, training=training) if takes_training(layer.cell.__class__) else layer.cell

    def step(time: Any, before: list[Any], outputs: Any) -> tuple[Any, list[Any], Any]:
        """`before` holds the last step's output, and then its states."""
        at = steps - 1 - time if layer.go_backwards else time
        after = tree.flatten(cell(sequences[:, at], tree.pack_sequence_as(initial_state, before[1:])))
        if mask is not None:
            skipped = [ops.zeros_like(before[0]) if layer.zero_output_for_mask else before[0], *before[1:]]
            counts = ops.cast(mask[:, at], "bool")
            after = [
                ops.where(ops.reshape(counts, (-1, *[1] * (new.ndim - 1))), new, old)
                for new, old in zip(after, skipped, strict=True)
            ]
        if layer.return_sequences:
            outputs = ops.slice_update(outputs, [0, time, *[0] * (outputs.ndim - 2)], ops.expand_dims(after[0], 1))
        return time + 1, after, outputs

    blank = ops.zeros_like(cell(sequences[:, 0], initial_state)[0])
    outputs = ops.repeat(ops.expand_dims(blank, 1), steps if layer.return_sequences else 1, axis=1)
    first = [blank, *tree.flatten(initial_state)]
    _, last, outputs = ops.while_loop(lambda time, *_: time < steps, step, (0, first, outputs))
    return last[0], outputs, tree.pack_sequence_as(initial_state, last[1:])
