"""Exports as such: choosing the format, what Keras writes, and what stays as it was."""

import json
import os
import zipfile
from pathlib import Path

import internals
import keras
import numpy as np
import pytest
import zoo
from keras import layers
from models import LOSS, after_batch, array, cnn, keras_config, mlp, same, steps, values
from numpy.testing import assert_allclose

from regraft import Editor, FormatError

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="needs the TensorFlow backend")
OWN = ["m.keras", "m.weights.h5", "m.json", "m.py", "m.svg", "m.html"]


def contents(folder):
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_keras_file_goes_on_training_as_the_editor_does(editor, few, tmp_path):
    editor.fit(epochs=2, verbose=0)
    editor.update("hidden_2", units=20)
    editor.freeze("hidden_1")
    editor.learning_rate = 0.02
    editor.export(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert set(loaded.train_on_batch(*few, return_dict=True)) == {"loss", "accuracy"}
    editor.model.train_on_batch(*few)
    for one, other in zip(values(loaded), values(editor.model), strict=True):
        assert_allclose(one, other, atol=1e-6)
    assert int(array(loaded.optimizer.iterations)) == 9


def test_a_schedule_that_began_late_goes_on_with_no_class_of_ours(editor, tmp_path):
    editor.fit(verbose=0)
    editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.08, 4, 0.5)
    editor.fit(epochs=2, verbose=0)
    editor.export(tmp_path / "m.keras")
    with zipfile.ZipFile(tmp_path / "m.keras") as archive:
        config = archive.read("config.json").decode()
    assert "regraft" not in config
    assert "torch" not in config
    optimizer = keras.saving.load_model(tmp_path / "m.keras").optimizer
    assert float(array(optimizer.learning_rate)) == pytest.approx(0.02)
    assert (steps(editor), editor.learning_rate) == (12, pytest.approx(0.02))


@on_tensorflow
def test_a_model_exports_itself_after_a_schedule_has_come_and_gone(few, tmp_path):
    import tensorflow as tf

    editor = Editor(mlp())
    editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.1, 4, 0.5)
    editor.learning_rate = 0.01
    editor.model.export(tmp_path, verbose=False)
    loaded = tf.saved_model.load(tmp_path)
    assert_allclose(loaded.serve(few[0]), editor.model(few[0]), rtol=1e-5)


def two_towers():
    shared, x = layers.Dense(4, "tanh", name="shared"), keras.Input((5,))
    towers = [keras.Sequential([keras.Input((5,)), shared, layers.Dense(4)], name=name) for name in ("left", "right")]
    return keras.Model(x, [tower(x) for tower in towers])


@pytest.mark.parametrize("make", [zoo.shared_with_nested, two_towers])
def test_a_layer_that_is_in_two_models_stays_one_and_trains_as_one(make, tmp_path):
    model = make()
    model.compile("adam", dict.fromkeys(model.output_names, "mse"))
    x, y = zoo.inputs_for(model), {name: np.ones((8, 4), "float32") for name in model.output_names}
    y = y if len(y) > 1 else y[model.output_names[0]]
    model.train_on_batch(x, y)
    editor = Editor(model)
    editor.export(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert (loaded.count_params(), loaded.output_names) == (model.count_params(), model.output_names)
    for each in (model, loaded):
        each.train_on_batch(x, y)
    assert_allclose(loaded.predict(x, verbose=0), model.predict(x, verbose=0), atol=1e-6)
    with pytest.raises(FormatError, match="are one layer, which an architecture cannot say"):
        editor.export(tmp_path / "m.json")
    assert list(contents(tmp_path)) == ["m.keras"]


def map_array(variables):
    return [array(each) for each in variables]


def test_architecture_and_weights_make_the_model_again(tmp_path):
    model = zoo.resnet()
    editor = Editor(model)
    editor.export(tmp_path / "m.json")
    editor.export(tmp_path / "m.weights.h5")
    text = (tmp_path / "m.json").read_text(encoding="utf-8")
    assert json.loads(text) == keras_config(model)
    again = keras.models.model_from_json(text)
    again.load_weights(tmp_path / "m.weights.h5")
    assert same(values(again), values(model))


def test_exporting_in_mid_run_changes_nothing_about_the_training(few, tmp_path):
    def trained(act):
        keras.utils.set_random_seed(0)
        editor = Editor(cnn(), data=few)
        editor.fit(epochs=2, verbose=0, callbacks=[after_batch(2, lambda: act(editor))])
        editor.insert(layers.Dense(10), after="out")  # Its name and weights show the generators' state.
        return editor.script(), values(editor.model)

    def export_all(editor):
        model = editor.model
        for name in OWN:
            editor.export(tmp_path / name)
        editor.export(tmp_path / "web", format="tfjs")
        assert editor.model is model

    (script, weights), (plain_script, plain_weights) = trained(export_all), trained(lambda editor: None)
    assert same(weights, plain_weights)
    assert script.count("\n") == plain_script.count("\n")


def test_an_export_during_background_training_is_from_between_two_batches(few, tmp_path):
    editor, seen = Editor(mlp(), data=few), {}
    watch = keras.callbacks.LambdaCallback(
        on_train_begin=lambda logs: seen.update({0: values(editor.model)}),
        on_train_batch_end=lambda batch, logs: seen.update({steps(editor): values(editor.model)}),
    )
    editor.fit(epochs=10**6, background=True, verbose=0, callbacks=[watch])
    try:
        while not any(list(seen)):  # Taking the lock again and again must not keep the trace from ending.
            editor.export(tmp_path / "0.keras")
        for number in range(4):
            editor.export(tmp_path / f"{number}.keras")
    finally:
        editor.stop()
        editor.wait()
    loaded = [keras.saving.load_model(tmp_path / f"{number}.keras") for number in range(4)]
    counts = [int(array(each.optimizer.iterations)) for each in loaded]
    assert counts[-1] > 0
    assert all(same(values(each), seen[count]) for each, count in zip(loaded, counts, strict=True))


@on_tensorflow
def test_a_saved_model_replaces_the_earlier_one_and_spares_other_files(tmp_path):
    import tensorflow as tf

    parts = layers.Embedding(9, 3), layers.SimpleRNN(3), layers.Dropout(0.5), layers.Dense(3, "silu")
    model = zoo.chain((4,), *parts, dtype="int32")
    editor, sizes = Editor(model), []
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets" / "logo.png").write_bytes(b"mine")
    for _ in range(3):
        editor.export(tmp_path, format="tf_saved_model")
        sizes.append({name: len(data) for name, data in contents(tmp_path).items() if name != "fingerprint.pb"})
    # TensorFlow's names hold a counter, which may gain a digit. Nothing else of an earlier export may add up.
    assert sizes[-1] == pytest.approx(sizes[0], rel=0.02)
    assert contents(tmp_path)["assets/logo.png"] == b"mine"
    x, loaded = zoo.inputs_for(model), tf.saved_model.load(tmp_path)
    assert_allclose(loaded.serve(x), zoo.outputs(model, x), atol=1e-5)
    [served] = loaded.signatures["serving_default"](x=tf.constant(x)).values()
    assert_allclose(served, zoo.outputs(model, x), atol=1e-5)


@pytest.mark.parametrize("format", internals.formats_of_other_tools(), ids=lambda each: each.name)
def test_keras_own_formats_are_written_or_say_what_is_missing(format, tmp_path):
    editor, path = Editor(mlp()), tmp_path / f"m{format.suffix}"
    if format.obstacle is None:
        editor.export(path)
        assert sum(map(len, contents(tmp_path).values())) > 4 * editor.model.count_params()
    else:
        with pytest.raises(FormatError, match=rf'"{format.name}".*(pip install|KERAS_BACKEND)'):
            editor.export(path)
        assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("m.h5", None, r'gives no format.*\.keras.*"tfjs"'),
        ("m", "tfjs_", 'no format "tfjs_". Did you mean "tfjs"'),
        ("m", "pickle", 'The formats are "keras"'),
        ("m.regraft", None, r"editor\.save"),
        ("m.keras", "tfjs", "another format"),
        ("folder.keras", None, "it is a folder"),
        ("file", "tfjs", "it is a file"),
        ("file/m.keras", None, "cannot be written"),
    ],
)
def test_a_bad_target_is_refused(name, format, message, editor, tmp_path):
    (tmp_path / "folder.keras").mkdir()
    (tmp_path / "file").write_bytes(b"mine")
    with pytest.raises(FormatError, match=message) as refusal:
        editor.export(tmp_path / name, format)
    assert str(refusal.value).startswith(f'Cannot export "{tmp_path / name}": ')
    assert contents(tmp_path) == {"file": b"mine"}


def test_an_empty_canvas_is_refused(tmp_path):
    with pytest.raises(FormatError, match="no layers yet"):
        Editor().export(tmp_path / "m.svg")


def test_home_is_expanded_folders_are_made_and_a_format_needs_no_suffix(editor, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    editor.export("~/new/model", format="keras")
    assert list(contents(tmp_path)) == ["new/model"]
    assert zipfile.is_zipfile(tmp_path / "new/model")


@pytest.mark.parametrize("name", [*OWN, "web"])
def test_a_full_disk_leaves_the_old_export_whole(name, editor, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    format = "tfjs" if name == "web" else None
    editor.export(tmp_path / name, format)
    before = contents(tmp_path)
    editor.remove("hidden_2")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(FormatError, match="No space left"):
        editor.export(tmp_path / name, format)
    assert contents(tmp_path) == before


def test_a_folder_is_put_back_if_its_last_file_cannot_be_moved_in(editor, tmp_path, monkeypatch):
    def locked(source, target, replace=Path.replace):
        if source.match("new/model.json"):
            raise PermissionError(13, "In use")
        return replace(source, target)

    editor.export(tmp_path, "tfjs")
    before = contents(tmp_path)
    editor.remove("hidden_2")
    monkeypatch.setattr(Path, "replace", locked)
    with pytest.raises(FormatError, match="In use"):
        editor.export(tmp_path, "tfjs")
    assert contents(tmp_path) == before


def test_loss_scaling_is_kept(few, tmp_path):
    model = mlp(optimizer=None)
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, 0.9), initial_scale=64.0), LOSS)
    editor = Editor(model, data=few)
    editor.fit(verbose=0)
    editor.export(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert same(map_array(loaded.optimizer.variables), map_array(editor.optimizer.variables))
