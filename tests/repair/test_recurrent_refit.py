"""Narrowing a recurrent layer: the units that stay make up for those that no longer feed back."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array
from zoo import SEQUENCE, chain, difference, outputs

from regraft import Editor

HALF = 3


def with_each_unit_twice(model):
    """So half of the units can do exactly what all do, but only with a recurrent kernel that sums the two halves."""
    for weight in (each for each in model.weights if "cell" in each.path):
        value = array(weight) * (2 if weight.name == "recurrent_kernel" else 1)
        pairs = value.reshape(*value.shape[:-1], -1, 2, HALF)
        pairs[..., 1, :] = pairs[..., 0, :]
        weight.assign(pairs.reshape(value.shape))
    return model


def recurrent(kind, name="a", **settings):
    return kind(2 * HALF, name=name, **{"return_sequences": True, **settings})


def decoder(x):
    _, *state = recurrent(layers.LSTM, return_state=True)(x)
    return recurrent(layers.LSTM, "b", return_sequences=False)(x, initial_state=state)


CASES = {
    "LSTM": lambda: [recurrent(layers.LSTM)],
    "GRU": lambda: [recurrent(layers.GRU, return_sequences=False)],
    "GRU that resets first": lambda: [recurrent(layers.GRU, reset_after=False, use_bias=False)],
    "SimpleRNN": lambda: [recurrent(layers.SimpleRNN)],
    "a cell that goes backwards": lambda: [layers.RNN(layers.LSTMCell(2 * HALF), go_backwards=True, name="a")],
    "Bidirectional and masked": lambda: [layers.Masking(9.0), layers.Bidirectional(layers.GRU(2 * HALF), name="a")],
    "stacked": lambda: [recurrent(layers.LSTM), recurrent(layers.GRU, "b")],
    "a state that is handed on": lambda: [decoder],
}


def sequences(rows, seed, padded=False):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, *SEQUENCE)).astype("float32")
    x[padded & (np.arange(SEQUENCE[0]) >= random.integers(3, 7, (rows, 1)))] = 9
    return x


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.core] * ("mask" in case)) for case in CASES])
def test_a_layer_with_each_unit_twice_loses_nothing_by_halving(case):
    model = with_each_unit_twice(chain(SEQUENCE, *CASES[case]()))
    x, held_out = (sequences(rows, rows, "mask" in case) for rows in (256, 32))
    editor = Editor(model, (x, np.zeros((len(x), 4))), seed=0)
    names = [name for name in "ab" if name in editor.layers]
    with editor.batch() as result:
        for name in names:
            editor.update(name, units=HALF)
    assert not any(path.endswith("recurrent_kernel") for path in result.report.resized)
    assert difference(outputs(editor.model, held_out), outputs(model, held_out)) < 0.01


def test_a_refit_stays_within_the_recurrent_constraint():
    model = chain(SEQUENCE, recurrent(layers.LSTM, recurrent_constraint=keras.constraints.MaxNorm(0.5)))
    cell = with_each_unit_twice(model).get_layer("a").cell
    cell.recurrent_kernel.assign(cell.recurrent_constraint(cell.recurrent_kernel))
    editor = Editor(model, (sequences(256, 0), np.zeros((256, 4))), seed=0)
    assert "a/lstm_cell/recurrent_kernel" in editor.update("a", units=HALF).refitted
    assert np.linalg.norm(array(editor.model.get_layer("a").cell.recurrent_kernel), axis=0).max() < 0.501


def test_a_refit_that_does_worse_on_held_out_rows_is_not_kept():
    """The units that are cut feed back only in the rows that are fitted."""
    model = keras.Sequential([keras.Input((4, 2)), layers.SimpleRNN(2, use_bias=False, name="a")])
    model.set_weights([np.eye(2), np.array([[0.5, 0], [0.5, 0]])])
    x = np.random.default_rng(0).normal(size=(200, 4, 1)).repeat(2, axis=-1).astype("float32")
    x[160:, :, 1] = 0
    report = Editor(model, (x, np.zeros((200, 1)))).update("a", units=1)
    assert not report.refitted
