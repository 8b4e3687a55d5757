"""What is done to `editor.model` itself is taken up, and outlives edits, undo and files."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, keras_config, mlp, same, values
from numpy.testing import assert_allclose, assert_array_equal

import regraft
from regraft import Editor

CHANGES = {
    "freeze": lambda model: setattr(model.get_layer("hidden_2"), "trainable", False),
    "activation": lambda model: setattr(model.get_layer("hidden_2"), "activation", keras.activations.tanh),
    "lora": lambda model: (
        model.get_layer("hidden_2").enable_lora(2),
        model.get_layer("hidden_2").lora_kernel_b.assign(np.ones((2, 16))),
    ),
    "quantize": lambda model: model.quantize("int8"),
    "add": lambda model: model.add(layers.Rescaling(2.0, name="twice")),
}


def everywhere(editor, x, folder):
    """Its predictions now, from each kind of file, and after an edit."""
    found = [editor.predict(x)]
    editor.save(folder / "a.regraft")
    editor.export(folder / "a.keras")
    found += [
        regraft.load(folder / "a.regraft").predict(x),
        keras.saving.load_model(folder / "a.keras").predict(x, verbose=0),
    ]
    editor.rename(editor.layers[-1], "renamed")
    return [*found, editor.predict(x), editor.fork().predict(x)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_predictions_files_and_later_models(change, few, tmp_path):
    editor = Editor(mlp(), few)
    editor.fit(verbose=0)
    editor.predict(few[0])
    model = editor.model
    CHANGES[change](model)
    expected, trainable = array(model(few[0])), [each.path for each in model.trainable_weights]
    assert editor.config == keras_config(model) and editor.model is model
    for found in everywhere(editor, few[0], tmp_path):
        assert_allclose(found, expected, atol=1e-5)
    assert [each.path for each in editor.model.trainable_weights] == trainable


@pytest.mark.core
@pytest.mark.parametrize("change", ["freeze", "lora"])
def test_training_goes_on_with_what_now_trains(change, few):
    editor = Editor(mlp(), few)
    editor.fit(verbose=0)
    CHANGES[change](editor.model)
    layer = editor.model.get_layer("hidden_2")
    frozen, others = [array(each) for each in layer.non_trainable_weights], values(editor.model)
    editor.fit(verbose=0)
    assert frozen and same(frozen, [array(each) for each in layer.non_trainable_weights])
    moved = sum(not np.array_equal(*pair) for pair in zip(others, values(editor.model), strict=True))
    assert moved == len(editor.model.trainable_weights) and int(array(editor.optimizer.iterations)) == 8


def test_freezing_and_unfreezing_leaves_the_kernel_under_a_lora_frozen(few):
    editor = Editor(mlp(), few)
    CHANGES["lora"](editor.model)
    editor.freeze()
    editor.unfreeze()
    names = [each.name for each in editor.model.get_layer("hidden_2").trainable_weights]
    assert names == ["bias", "lora_kernel_a", "lora_kernel_b"]


@pytest.mark.parametrize("change", ["freeze", "activation", "lora"])
def test_undo_takes_back_the_edit_and_not_the_change(change, few):
    expected, editor = mlp(), Editor(mlp(), few)
    editor.update("out", units=12)
    for model in (expected, editor.model):
        keras.utils.set_random_seed(1)
        CHANGES[change](model)
    editor.undo()
    assert_allclose(editor.predict(few[0]), array(expected(few[0])), atol=1e-6)
    assert len(editor.model.trainable_weights) == len(expected.trainable_weights)
    editor.redo()
    assert len(editor.model.trainable_weights) == len(expected.trainable_weights)


def test_a_change_inside_a_batch_stays(few):
    editor = Editor(mlp(), few)
    with editor.batch():
        editor.update("hidden_3", units=20)
        editor.model.get_layer("hidden_1").trainable = False
    assert not editor.model.get_layer("hidden_1").trainable and editor.model.get_layer("hidden_3").units == 20


def test_observers_and_the_script_hear_of_it(few):
    editor, heard = Editor(mlp(), few), []
    editor.observe(lambda change: heard.append(change.new["config"]["layers"][2]["config"]["trainable"]), "config")
    CHANGES["freeze"](editor.model)
    editor.predict(few[0])
    editor.predict(few[0])
    assert heard == [False] and editor.last_report is None
    assert 'changed "hidden_2"' in editor.script()


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="text goes through a model only on TensorFlow")
@pytest.mark.parametrize("way", ["set_vocabulary", "adapt"])
def test_a_new_vocabulary(way, tmp_path):
    words = layers.TextVectorization(5, output_mode="count", pad_to_max_tokens=True, name="words")
    words.adapt(["a b c"])
    editor = Editor(keras.Sequential([keras.Input((1,), dtype="string"), words, layers.Identity()]))
    x = keras.ops.convert_to_tensor([["x x y a"]])
    editor.predict(x)
    getattr(editor.model.get_layer("words"), way)(["x", "y"] if way == "set_vocabulary" else ["x x y"])
    for found in everywhere(editor, x, tmp_path):
        assert_array_equal(found, [[1, 2, 1, 0, 0]])
    assert len(words.get_vocabulary()) == 4


def test_a_vocabulary_set_over_one_that_was_given(tmp_path):
    lookup = layers.IntegerLookup(vocabulary=[1, 2, 3], name="lookup")
    editor = Editor(keras.Sequential([keras.Input((1,), dtype="int64"), lookup, layers.Identity()]))
    editor.model.get_layer("lookup").set_vocabulary([3, 9])
    for found in everywhere(editor, np.array([[9], [3], [1]]), tmp_path):
        assert_array_equal(found, [[2], [1], [0]])


@pytest.mark.core
def test_adapted_statistics(few, tmp_path):
    x = few[0][:, 20:24] * 5 + 3
    editor = Editor(keras.Sequential([keras.Input((4,)), layers.Normalization(name="scale"), layers.Identity()]))
    editor.predict(x)
    editor.model.get_layer("scale").adapt(x)
    for found in everywhere(editor, x, tmp_path):
        assert_allclose(found, (x - x.mean(0)) / np.maximum(x.std(0), 1e-7), atol=1e-4)


def test_loaded_weights_and_a_fit_of_the_model_itself(few, tmp_path):
    other = mlp()
    other.fit(*few, verbose=0)
    other.save_weights(tmp_path / "a.weights.h5")
    editor = Editor(mlp(), few)
    assert editor.optimizer.built
    editor.model.load_weights(tmp_path / "a.weights.h5")
    for model in (other, editor.model):
        model.fit(*few, shuffle=False, verbose=0)
    for found in everywhere(editor, few[0], tmp_path):
        assert_allclose(found, other.predict(few[0], verbose=0), atol=1e-5)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: mlp().get_weights(),
        lambda weights: [-each for each in weights],
        lambda weights: [*weights[:-2], *(np.roll(each, 1, axis=-1) for each in weights[-2:])],
    ],
    ids=["others", "negated", "classes in another order"],
)
def test_the_page_follows(change, editor, page, few):
    editor.fit(epochs=15, verbose=0)
    page.watch(outcome=0)
    editor.predict(few[0])
    trained = page.insight("outcome")
    editor.model.set_weights(change(editor.model.get_weights()))
    editor.predict(few[0])
    page.watch(outcome=0)
    right = np.mean(editor.predict(few[0]).argmax(1) == few[1])
    assert (
        page.insight("outcome")["confusion"]["accuracy"]
        == pytest.approx(right, abs=0.005)
        != trained["confusion"]["accuracy"]
    )
    CHANGES["freeze"](editor.model)
    editor.evaluate()
    assert page.widget.config == keras_config(editor.model)
