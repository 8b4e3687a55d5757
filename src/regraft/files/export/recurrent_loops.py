"""Recurrent layers as a loop of plain operations, which an exported file runs on any number of rows.

On TensorFlow, Keras' loop keeps its inputs and outputs in tensor lists. Unless every shape is fixed, LiteRT leaves
those to the Flex delegate, which the standard interpreter lacks. On PyTorch, a mask fixes the number of rows.
"""

from functools import partial
from typing import Any

import keras
from keras import ops, tree

from regraft.model.forward_passes import takes_training


def use_plain_loop(layer: Any, *, unroll: bool) -> None:
    """Changes how this one object computes, if it is recurrent. PyTorch can trace a loop only if it is to `unroll`."""
    if isinstance(layer, keras.layers.RNN) and not layer.unroll:
        vars(layer)["inner_loop"] = partial(_loop, layer, unroll)


def _loop(
    layer: Any, unroll: bool, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> tuple[Any, ...]:
    """As `RNN.inner_loop`: the last output, all outputs, and the last states."""
    steps, mask = ops.shape(sequences)[1], tree.flatten(mask)[0]
    if unroll and mask is None:  # Keras' own makes a smaller file.
        return tuple(type(layer).inner_loop(layer, sequences, initial_state, None, training))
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
    last = [blank, *tree.flatten(initial_state)]
    if unroll:
        for time in range(steps):
            _, last, outputs = step(time, last, outputs)
    else:
        _, last, outputs = ops.while_loop(lambda time, *_: time < steps, step, (0, last, outputs))
    return last[0], outputs, tree.pack_sequence_as(initial_state, last[1:])
