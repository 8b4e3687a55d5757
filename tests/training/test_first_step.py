"""The steps after an edit are traced on a copy of the model, and must give the weights of plain Keras."""

import keras
import numpy as np
import pytest
from counting import Counting
from keras import layers
from models import LOSS, cnn, state, values

import regraft
from regraft import Editor

pytestmark = pytest.mark.core

on_tensorflow = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="JAX compiles each size of batch, and PyTorch none."
)


class Penalised(layers.Layer):
    def call(self, x):
        self.add_loss(0.1 * keras.ops.mean(keras.ops.square(x - 1)))
        return x


def chain(*hidden, dtype="float32", **compiled):
    model = keras.Sequential([keras.Input((64,), dtype=dtype), *hidden, layers.Dense(10, "softmax", name="out")])
    model.compile(**{"optimizer": keras.optimizers.SGD(0.1, momentum=0.9), "loss": LOSS, **compiled})
    return model


def mixed():
    scaled = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.9))
    return chain(layers.Dense(16, "tanh", dtype="mixed_float16"), optimizer=scaled)


MODELS = {
    "activity": lambda: chain(*(layers.Dense(16, "tanh", activity_regularizer="l2") for _ in range(2))),
    "add_loss": lambda: chain(layers.Dense(16, "tanh", kernel_regularizer="l1"), Penalised()),
    "mask": lambda: chain(layers.Embedding(17, 4, mask_zero=True), layers.GlobalAveragePooling1D(), dtype="int32"),
    "mixed": mixed,
    "state": lambda: chain(layers.Dense(16), layers.BatchNormalization(), layers.Dropout(0.5, seed=1)),
    "xla": lambda: chain(layers.Dense(16), layers.Dropout(0.5, seed=1), jit_compile=keras.backend.backend() != "torch"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_steps_after_an_edit_give_the_weights_of_plain_keras(kind, few):
    x, y = few[0][:100], few[1][:100]  # The last batch is smaller.
    x = (x * 16).astype("int32") if kind == "mask" else x
    stock = MODELS[kind]()
    editor = Editor(stock, (x, y))
    editor.rename("out", "last")
    history = editor.fit(shuffle=False, verbose=0)
    wanted = stock.fit(x, y, shuffle=False, verbose=0).history
    tolerance = 2e-3 if kind == "mixed" else 1e-5
    for ours, theirs in zip(values(editor.model), values(stock), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)
    assert history["loss"] == pytest.approx(wanted["loss"], rel=tolerance)


@on_tensorflow
def test_one_trace_serves_all_steps(few):
    editor = Editor(chain(layers.Dense(16, name="hidden"), Counting(name="count")), (few[0][:100], few[1][:100]))
    editor.update("hidden", units=24)
    traces, start = [], Counting.traces
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: traces.append(Counting.traces - start))
    editor.fit(callbacks=[note], verbose=0)
    assert traces == [1, 1, 1, 1]


def test_what_is_kept_between_an_edit_and_its_first_step_goes_on_bit_for_bit(few, tmp_path):
    editor = Editor(cnn(), few, seed=0)
    editor.fit(verbose=0)
    editor.update("conv", filters=6)
    editor.checkpoint("edited")
    editor.save(tmp_path / "edited.regraft")
    others = [editor.fork(), regraft.load(tmp_path / "edited.regraft", few)]
    editor.fit(verbose=0)
    wanted = state(editor)
    editor.rewind("edited")
    for each in (editor, *others):
        each.fit(verbose=0)
        assert state(each) == wanted
