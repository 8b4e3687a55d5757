import keras
import pytest
from keras import callbacks
from models import after_batch, same, values


class Recorder(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events = []

    def on_train_begin(self, logs=None):
        self.events.append(f"begin {len(self.model.layers)}")

    def on_train_end(self, logs=None):
        self.events.append(f"end {len(self.model.layers)}")

    def on_epoch_end(self, epoch, logs=None):
        self.events.append(f"epoch {epoch}")


def test_an_architecture_edit_restarts_the_callbacks_and_a_freeze_does_not(editor):
    recorder = Recorder()
    edits = [after_batch(2, lambda: editor.freeze("out")), after_batch(6, lambda: editor.remove("hidden_2"))]
    editor.fit(epochs=3, verbose=0, callbacks=[recorder, *edits])
    assert recorder.events == ["begin 4", "epoch 0", "end 4", "begin 3", "epoch 1", "epoch 2", "end 3"]
    assert recorder.model is editor.model


def test_early_stopping_starts_again_and_restores_only_the_new_models_weights(editor):
    scores, weights = iter([0.1, 0.2, 0.9, 0.5, 0.6, 0.7, 0.0]), []

    def score(epoch, logs):
        logs["score"] = next(scores)
        weights.append(values(editor.model))

    stopping = callbacks.EarlyStopping("score", mode="min", patience=2, restore_best_weights=True)
    widen = after_batch(9, lambda: editor.update("hidden_2", units=40))
    history = editor.fit(epochs=7, verbose=0, callbacks=[callbacks.LambdaCallback(on_epoch_end=score), stopping, widen])
    assert history["score"] == [0.1, 0.2, 0.9, 0.5, 0.6, 0.7]
    assert same(values(editor.model), weights[3])


def test_an_edit_does_not_wind_the_weights_back_to_early_stoppings_best(editor):
    at_edit = []

    def edit(epoch, logs):
        logs["score"] = epoch
        if epoch == 1:
            editor.remove("hidden_2")
            at_edit.extend(values(editor.model))

    stopping = callbacks.EarlyStopping("score", mode="min", patience=5, restore_best_weights=True)
    editor.fit(epochs=2, verbose=0, callbacks=[callbacks.LambdaCallback(on_epoch_end=edit), stopping])
    assert same(values(editor.model), at_edit)


def test_a_scheduler_takes_one_step_per_epoch_across_an_edit(editor):
    halve = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    history = editor.fit(epochs=3, verbose=0, callbacks=[halve, after_batch(6, lambda: editor.remove("hidden_2"))])
    assert history["learning_rate"] == pytest.approx([0.0005, 0.00025, 0.000125])


def test_a_csv_log_keeps_the_epochs_from_before_an_edit(editor, tmp_path):
    logger = callbacks.CSVLogger(tmp_path / "log.csv")
    editor.fit(epochs=3, verbose=0, callbacks=[logger, after_batch(6, lambda: editor.remove("hidden_2"))])
    assert [line.split(",")[0] for line in (tmp_path / "log.csv").read_text("utf-8").split()] == [
        "epoch",
        "0",
        "1",
        "2",
    ]
    assert not logger.append


def test_a_best_score_from_before_an_edit_does_not_stand_for_the_new_model(editor, tmp_path):
    def saved_layers():
        return len(keras.saving.load_model(tmp_path / "best.keras").layers)

    checkpoint = callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True)
    editor.fit(verbose=0, callbacks=[checkpoint])
    checkpoint.best = 0.0
    editor.fit(verbose=0, callbacks=[checkpoint])
    assert saved_layers() == 4 and checkpoint.best == 0
    editor.remove("hidden_2")
    history = editor.fit(verbose=0, callbacks=[checkpoint])
    assert saved_layers() == 3 and checkpoint.best == pytest.approx(history["val_loss"][-1])


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
def test_an_edit_at_the_beginning_of_an_epoch_or_batch_is_made_once(editor, hook):
    def grow(index, logs):
        if index == 1 and len(editor.layers) < 9:
            editor.insert(keras.layers.Identity(), after="pixels")

    editor.fit(epochs=2, callbacks=[callbacks.LambdaCallback(**{hook: grow})])
    assert len(editor.layers) == {"on_epoch_begin": 6, "on_train_batch_begin": 7}[hook]
