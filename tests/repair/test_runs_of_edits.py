"""Edits that are made one by one are refitted to the model before the first of them."""

import keras
import numpy as np
import pytest
from blocks import Adapter, around
from models import array, mlp, same, values

from regraft import Editor

NARROWINGS = [lambda editor, at=at: editor.update(f"hidden_{at}", units=10) for at in (1, 2, 3)]
MIXED = [
    lambda editor: editor.update("hidden_3", units=20),
    lambda editor: editor.freeze("out"),
    lambda editor: editor.remove("hidden_2"),
    lambda editor: editor.insert(keras.layers.Dropout(0.1), after="hidden_3"),
    lambda editor: editor.update("hidden_1", units=12),
]


@pytest.fixture(scope="module")
def trained(digits):
    model = mlp(48)
    model.optimizer.learning_rate = 0.01
    model.fit(*digits[0], batch_size=128, epochs=10, verbose=0)
    return model


def logits(model, x):
    head = model.get_layer("out")
    return np.asarray(keras.Model(model.inputs[0], head.input).predict(x, verbose=0) @ head.get_weights()[0])


def error_of(editor, original, x):
    """The variance of what the logits are off by, since a bias makes up for its mean."""
    return np.var(logits(editor.model, x) - logits(original, x), axis=0).mean()


@pytest.mark.parametrize("edits", [NARROWINGS, NARROWINGS[::-1], MIXED], ids=["forward", "backward", "mixed"])
def test_one_by_one_ends_as_well_as_a_batch(edits, trained, digits):
    single, batched, apart = (Editor(trained, digits[0], seed=0) for _ in range(3))
    with batched.batch():
        for edit in edits:
            edit(batched)
    for edit in edits:
        edit(single)
        edit(apart)
        apart = apart.fork()  # It knows only the last model.
    errors = [error_of(each, trained, digits[1][0]) for each in (single, batched, apart)]
    assert errors[0] < 1.1 * errors[1]
    assert errors[0] < errors[2]


def test_layers_before_an_edit_keep_their_variables(trained, digits):
    editor = Editor(trained, digits[0])
    editor.update("hidden_1", units=10)
    report = editor.update("hidden_3", units=10)
    assert {"hidden_1/kernel", "hidden_2/kernel"} <= set(report.kept)


@pytest.mark.parametrize(
    "between",
    [
        lambda editor: editor.fit(verbose=0),
        lambda editor: editor.model.get_layer("out").kernel.assign(editor.model.get_layer("out").kernel * -1),
        lambda editor: editor.reset("out"),
        lambda editor: editor.update("hidden_1", units=30),
    ],
    ids=["training", "assigning", "reset", "widening"],
)
def test_other_weights_end_the_run(between, trained, digits):
    editor = Editor(trained, digits[0], seed=0)
    editor.update("hidden_1", units=10)
    between(editor)
    fork = editor.fork()
    for each in (editor, fork):
        each.update("hidden_3", units=10)
    assert same(values(editor.model), values(fork.model))


def test_an_edit_that_reverses_another_is_refitted(trained, digits):
    editor = Editor(trained, *digits, seed=0)
    before = editor.evaluate()["accuracy"]
    editor.update("hidden_2", activation="sigmoid")
    assert "hidden_3/kernel" in editor.update("hidden_2", activation="relu").refitted
    assert editor.evaluate()["accuracy"] > before - 0.03


def test_undo_and_a_workspaces_script_follow_the_run(trained, digits, tmp_path):
    editor, other = (Editor(trained, digits[0], seed=0) for _ in range(2))
    for edit in NARROWINGS[:2]:
        edit(editor)
    once = values(editor.model)
    editor.undo()
    NARROWINGS[1](editor)
    assert same(values(editor.model), once)
    editor.save(tmp_path / "model.regraft")
    loaded = Editor(tmp_path / "model.regraft", digits[0])
    NARROWINGS[2](loaded)
    exec(loaded.script(), {"editor": other})
    assert same(values(other.model), values(loaded.model))


def test_blocks_one_by_one_end_as_well_as_a_batch():
    """From the last block to the first, each keeps the units that it keeps in a batch."""
    (model, x), names = around(*(Adapter(48) for _ in range(3))), ["block", "block_2", "block_3"]
    single, batched, apart = (Editor(model, (x[:200],), seed=0) for _ in range(3))
    batched.update(names, hidden=12)
    for name in reversed(names):
        single.update(name, hidden=12)
        apart.update(name, hidden=12)
        apart = apart.fork()
    errors = [np.var(array(each.model(x[200:])) - array(model(x[200:]))) for each in (single, batched, apart)]
    assert errors[0] < 1.02 * errors[1]
    assert errors[0] < 0.95 * errors[2]
    report = single.update("block_3", hidden=6)
    assert {path.partition("/")[0] for path in (*report.resized, *report.refitted)} <= {"block_3", "head"}
    assert "block_3/variable" in report.refitted
