"""What an edit would do, and notes on harm that raises no error."""

import keras
import numpy as np
import pytest
from keras import layers
from models import cnn, mlp, moments, same, values
from zoo import chain, inputs_for

from regraft import EditError, Editor

EDITS = {
    "remove": lambda e: e.remove("hidden_2"),
    "narrow": lambda e: e.update("hidden_1", units=4),
    "widen": lambda e: e.update("hidden_1", units=40),
    "insert": lambda e: e.insert(layers.Dense(9, "tanh", name="extra"), after="hidden_1"),
    "replace": lambda e: e.replace("hidden_2", layers.Dense(5, "relu", name="hidden_2")),
    "connect": lambda e: e.connect("out", "hidden_1"),
    "set_outputs": lambda e: e.set_outputs("hidden_3"),
    "rename": lambda e: e.rename("out", "digit"),
    "freeze": lambda e: e.freeze(),
    "reset": lambda e: e.reset("hidden_2"),
}


@pytest.fixture(scope="module")
def trained(few, digits):
    editor = Editor(mlp(), few, tuple(part[:64] for part in digits[1]), seed=0)
    editor.fit(epochs=2, verbose=0)
    return editor.model, editor.data, editor.validation_data


@pytest.mark.parametrize("edit", EDITS)
def test_a_preview_changes_nothing_and_foretells_the_edit(edit, trained):
    editor, heard = Editor(*trained, seed=0), []
    model, memory, slots, before = editor.model, editor.memory(), moments(editor, "hidden_2"), editor.evaluate()
    editor.observe(heard.append)
    preview = EDITS[edit](editor.preview)
    assert (editor.model, editor.memory(), editor.last_report, heard) == (model, memory, None, [])
    assert same(values(model), values(trained[0])) and same(moments(editor, "hidden_2"), slots)
    assert len(model.trainable_weights) == 8
    with pytest.raises(EditError, match="nothing to undo"):
        editor.undo()

    report = EDITS[edit](editor)
    for field in ("kept", "resized", "refitted", "new", "dropped", "params_after", "notes"):
        assert getattr(preview, field) == getattr(report, field)
    assert preview.before == pytest.approx(before, rel=1e-5)
    assert preview.after == pytest.approx(editor.evaluate(), rel=1e-5)
    assert "accuracy" in repr(preview) and report.before is None


def test_a_whole_batch_is_previewed(trained):
    editor = Editor(*trained, seed=0)
    config, reports = editor.config, []
    for preview in (True, False):
        assert editor.config == config
        with editor.batch(preview=preview) as result:
            editor.remove("hidden_2")
            editor.update("hidden_1", units=6)
            assert "hidden_2" not in editor.layers
        reports.append(result.report)
    assert reports[0].after == pytest.approx(editor.evaluate(), rel=1e-5)
    assert reports[0].dropped == reports[1].dropped != ()


def test_training_goes_on_after_a_preview_as_if_there_had_been_none(few):
    def run(previews):
        editor = Editor(cnn(), few, seed=0)
        editor.fit(verbose=0)
        if previews:
            editor.preview.update("conv", filters=2)
            editor.preview.remove("norm")
        editor.fit(verbose=0)
        return values(editor.model)

    keras.utils.set_random_seed(0)
    with_previews = run(True)
    keras.utils.set_random_seed(0)
    assert same(with_previews, run(False))


def test_a_preview_says_why_it_has_no_metrics(few):
    report = Editor(mlp()).preview.remove("hidden_2")
    assert (report.before, report.after) == ({}, {}) and "there is no data" in " ".join(report.notes)
    report = Editor(mlp(), few).preview.update("out", units=3)
    assert "loss" in report.before and report.after == {} and "No metrics after" in " ".join(report.notes)


def test_a_preview_of_an_edit_that_cannot_work_is_refused(editor):
    with pytest.raises(EditError, match=r'"hidden_1".*unit'):
        editor.preview.update("hidden_1", unit=3)


def masked():
    parts = layers.Embedding(9, 4, mask_zero=True, name="embed"), layers.Dense(4, name="mix"), layers.GRU(3, name="gru")
    return chain((6,), *parts, dtype="int32")


MASK_EDITS = {
    '"local" (Conv1D) does not pass': lambda e: e.insert(layers.Conv1D(4, 1, name="local"), after="mix"),
    '"mix" (Conv1D) does not pass': lambda e: e.replace("mix", layers.Conv1D(4, 1)),
    "No layer before that makes one": lambda e: e.update("embed", mask_zero=False),
}


@pytest.mark.parametrize("culprit", MASK_EDITS)
def test_the_report_warns_of_a_mask_that_is_lost(culprit):
    editor = Editor(model := masked(), inputs_for(model, 64))
    notes = " ".join(MASK_EDITS[culprit](editor).notes)
    assert 'The mask no longer reaches "gru"' in notes and culprit in notes
    assert "The function changed" in notes and "unchanged" not in notes
    assert not padding_is_ignored(editor.model) and padding_is_ignored(model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda e: e.insert(layers.Dense(4), after="mix"),
        lambda e: e.update("embed", output_dim=7),
        lambda e: e.remove("mix"),
        lambda e: e.replace("gru", layers.LSTM(3)),
        lambda e: e.replace("embed", layers.Embedding(9, 4, mask_zero=True)),
    ],
)
def test_a_mask_that_still_gets_through_is_not_warned_of(edit):
    editor = Editor(masked())
    assert "mask" not in " ".join(edit(editor).notes)
    assert padding_is_ignored(editor.model)


def test_the_report_warns_of_ids_that_an_embedding_no_longer_takes():
    assert '"embed" now takes only ids below 5' in " ".join(Editor(masked()).update("embed", input_dim=5).notes)


def test_a_class_of_the_users_may_have_the_name_of_one_of_keras():
    class Embedding(keras.Layer):
        def call(self, x):
            return x * 2

    assert "out/kernel" in Editor(chain((3,), Embedding(), layers.Dense(2, name="a"))).update("a", units=5).resized


def padding_is_ignored(model):
    words = np.maximum(inputs_for(model)[:, :4], 1)
    one, other = (keras.ops.convert_to_numpy(model(np.pad(words, ((0, 0), pad)))) for pad in ((0, 2), (2, 0)))
    return np.allclose(one, other, atol=1e-6)


def test_the_report_warns_of_a_mask_that_no_longer_reaches_the_output():
    parts = [keras.Input((6,), dtype="int32"), layers.Embedding(9, 4, mask_zero=True), layers.Dense(2, name="tags")]
    report = Editor(keras.Sequential(parts)).preview.insert(layers.Conv1D(4, 1), before="tags")
    assert 'The mask no longer reaches the output "tags"' in " ".join(report.notes)
