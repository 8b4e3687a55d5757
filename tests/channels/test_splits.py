"""Widths through splits, slices, gates and attention that is wired by hand."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from numpy.testing import assert_allclose

from regraft import Editor


def attention(q, k, v):
    q, k, v = (ops.reshape(each, (-1, 5, 3, 2)) for each in (q, k, v))
    scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", q, k) / 2**0.5)
    return ops.reshape(ops.swapaxes(ops.matmul(scores, ops.swapaxes(v, 1, 2)), 1, 2), (-1, 5, 6))


def gated(value, gate):
    return value * ops.silu(gate)


@pytest.mark.parametrize(
    ("between", "idle", "narrower"),
    [
        (lambda h: gated(*ops.split(h, 2, axis=-1)), [0, 3], 14),
        (lambda h: gated(*ops.split(h, [9], axis=-1)), [0, 3], 14),
        (lambda h: gated(h[..., :9], h[:, :, 9:]), [0, 3], 14),
        (lambda h: gated(h[..., :-9], h[..., -9:]), [0, 3], 14),
        (lambda h: gated(h[..., ::2], h[..., 1::2]), [0, 3], 14),
        (lambda h: attention(*ops.split(h, 3, axis=-1)), [0, 1], 12),
        (lambda h: attention(h[..., :6], h[..., 6:12], h[..., 12:18]), [0, 1], 12),
    ],
    ids=["split", "split at", "slices", "from the end", "every other", "fused heads", "sliced heads"],
)
def test_the_parts_of_a_fused_layer_grow_and_shrink_together(between, idle, narrower):
    inputs, out = keras.Input((5, 3)), layers.Dense(2, name="out")
    model = keras.Model(inputs, out(between(layers.Dense(18, name="fused")(inputs))))
    out.kernel.assign(ops.scatter_update(out.kernel, [[each] for each in idle], ops.zeros((2, 2))))
    x = np.random.default_rng(0).standard_normal((16, 5, 3)).astype("float32")
    editor, expected = Editor(model), ops.convert_to_numpy(model(x))

    report = editor.update("fused", units=24)
    assert_allclose(ops.convert_to_numpy(editor.model(x)), expected, atol=1e-5)
    assert "out/kernel" in report.resized and not any("function changed" in note for note in report.notes)

    editor.undo()
    editor.update("fused", units=narrower)
    assert_allclose(ops.convert_to_numpy(editor.model(x)), expected, atol=1e-5)
