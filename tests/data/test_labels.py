"""Each output chooses its labels: an array of the data's, the input itself, or none."""

import itertools

import keras
import numpy as np
import pytest
from data_forms import Batches, dataset, loader
from keras import layers
from models import LOSS, mlp, same, two_heads, values
from numpy.testing import assert_allclose
from page import shown

import regraft
from regraft import EditError, Editor

CHOICES = {"second": "y", "decoder": "x", "spare": None}
EAGERLY = keras.backend.backend() == "tensorflow"  # Tracing would be most of a test's time.


def opened(data, validation=None, eagerly=EAGERLY, **options):
    model = mlp()
    model.compile("sgd", LOSS, metrics=["accuracy"], run_eagerly=eagerly, **options)
    return Editor(model, data, validation, seed=0, repair=False)


def with_heads(editor, *names):
    heads = {"second": (10, "softmax"), "decoder": (64, "sigmoid"), "spare": (3, None)}
    for name in names or heads:
        editor.insert(layers.Dense(*heads[name], name=name), inputs="hidden_2")
    return editor


def chosen(editor):
    losses = shown(editor, "_setup")["losses"]
    return {each["output"]: "open" if each["labels"]["open"] else each["labels"]["chosen"] for each in losses}


def problems(editor):
    return " ".join(each["labels"]["problem"] for each in shown(editor, "_setup")["losses"]).strip()


def cross_entropy(y, probabilities):
    return -np.log(probabilities[np.arange(len(y)), y])


@pytest.fixture(scope="module")
def trained_by_keras(few):
    x, y = few
    model = with_heads(opened(few)).model
    model = keras.Model(model.input, model.outputs[:3])
    model.compile("sgd", [LOSS, LOSS, "mse"])
    model.fit(x, [y, y, x], shuffle=False, verbose=0)
    return model


FORMS = {
    "arrays": lambda x, y: (x, y),
    "dicts": lambda x, y: ({"pixels": x}, {"out": y}),
    "PyDataset": Batches,
    "generator": lambda x, y: (Batches(x, y)[index] for index in range(4)),
    "tf.data": dataset,
    "DataLoader": loader,
}


@pytest.mark.filterwarnings("error:Gradients do not exist")
@pytest.mark.parametrize("form", [pytest.param(form, marks=[pytest.mark.core] * (form == "arrays")) for form in FORMS])
def test_heads_train_as_they_do_in_keras_on_the_chosen_arrays(form, few, trained_by_keras):
    editor = with_heads(opened(FORMS[form](*few), few, EAGERLY and form not in ("arrays", "tf.data")))
    spare = values(editor.model.get_layer("spare"))
    editor.compile(labels=CHOICES | {"second": "y[out]" if form == "dicts" else "y"})
    history = editor.fit(shuffle=False, verbose=0)
    for layer in trained_by_keras.layers:
        for got, wanted in zip(values(editor.model.get_layer(layer.name)), values(layer), strict=True):
            assert_allclose(got, wanted, atol=1e-6)
    assert same(values(editor.model.get_layer("spare")), spare)
    error = np.mean((keras.ops.convert_to_numpy(trained_by_keras(few[0])[2]) - few[0]) ** 2)
    assert history["val_decoder_loss"] == pytest.approx([error], rel=1e-4)
    assert editor.evaluate(FORMS[form](*few))["decoder_loss"] == pytest.approx(error, rel=1e-4)


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:The learning rate has run down")
@pytest.mark.parametrize("by", ["row", "class", "output"])
def test_weights_go_with_the_labels_that_they_were_given_for(by, few):
    x, y = few
    images, weights = x.reshape(-1, 8, 8, 1), 1 + y.astype("float32")
    image = keras.Input((8, 8, 1))
    editor = Editor(keras.Model(image, layers.Dense(10, "softmax", name="out")(layers.Flatten(name="flat")(image))))
    editor.data = {"row": (images, y, weights), "class": (images, y), "output": (images, y, {"out": weights})}[by]
    editor.insert(layers.Dense(10, "softmax", name="second"), inputs="flat")
    editor.insert(layers.Conv2D(1, 1, name="decoder"), inputs=editor.layers[0])
    editor.compile(keras.optimizers.SGD(0.0), steps_per_execution=2, labels={"second": "y", "decoder": "x"})
    out, second, decoded = editor.predict(images)
    history = editor.fit(class_weight={each: 1.0 + each for each in range(10)} if by == "class" else None, verbose=0)
    errors = np.mean((decoded - images) ** 2, axis=(1, 2, 3)) * (weights if by == "row" else 1)
    wanted = np.mean(weights * cross_entropy(y, out)), np.mean(weights * cross_entropy(y, second)), errors.mean()
    assert [history[f"{name}_loss"][0] for name in ("out", "second", "decoder")] == pytest.approx(wanted, rel=1e-4)


def test_a_new_head_is_given_no_labels_unasked_and_the_first_keeps_its_own(few, page_of):
    editor = with_heads(opened(few), "second")
    page = page_of(editor)
    assert chosen(editor) == {"out": "y", "second": "open"} and '"second" has no labels yet' in problems(editor)
    assert 'data does not fit: the model needs labels for "out", "second"' in page.refusal("train", epochs=1)
    editor.set_outputs(["second", "out"])
    editor.rename("out", "digit")
    assert chosen(editor) == {"second": "open", "digit": "y"}
    editor.remove("digit")
    with_heads(editor, "spare")
    assert chosen(editor) == {"second": "y", "spare": "open"}
    editor.undo(), editor.undo()
    assert chosen(editor) == {"second": "open", "digit": "y"}


GESTURES = [
    ("labels", {"output": 2, "array": "x"}),
    ("loss", {"output": 2, "class_name": "Huber"}),
    ("loss", {"output": 0, "class_name": "SparseCategoricalCrossentropy"}),
]


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_labels_and_losses_are_chosen_in_any_order(order, few, page_of):
    editor = with_heads(Editor(mlp(optimizer=None if order[0] else "adam"), few, few))
    page = page_of(editor)
    page.ask("labels", output=3, array=None)
    if order[1] == 1:
        page.ask("labels", output=2, array="y")  # By mistake. It fits a cross-entropy over 64 classes.
    for kind, fields in (GESTURES[each] for each in order):
        page.ask(kind, **fields)
    page.ask("labels", output=1, array="y")
    assert chosen(editor) == {"out": "y", **CHOICES} and not problems(editor)
    assert [each["name"] for each in shown(editor, "_setup")["losses"]] == [LOSS, LOSS, "huber_loss", ""]


def test_a_loss_gives_way_to_labels_that_it_cannot_take_and_outlasts_none(few, page_of):
    editor = with_heads(opened(few), "decoder")
    page, loss = page_of(editor), lambda: shown(editor, "_setup")["losses"][1]["name"]
    page.ask("loss", output=1, class_name="SparseCategoricalCrossentropy")
    page.ask("labels", output=1, array="y")
    assert "decoder_accuracy" in editor.evaluate(few)
    page.ask("labels", output=1, array="x")
    assert loss() == "mean_squared_error" and "decoder_accuracy" not in editor.evaluate(few)
    page.ask("loss", output=1, class_name="Huber")
    page.ask("labels", output=1, array=None)
    page.ask("loss", output=0, class_name="SparseCategoricalCrossentropy")
    assert (chosen(editor)["decoder"], loss()) == (None, "")
    page.ask("labels", output=0, array=None)
    assert "no output has labels" in page.refusal("train", epochs=1)
    page.ask("labels", output=1, array="x")
    assert loss() == "huber_loss" and np.isfinite(editor.fit(verbose=0)["loss"]).all()


def test_each_misfit_says_which_data_it_is_in(few, page_of):
    x, y = few
    editor = opened((x, {"out": y, "low": y % 3}), (x, {"out": y, "low": y % 4}))
    page = page_of(with_heads(editor, "spare"))
    page.ask("labels", output=1, array="y[low]")
    for text in (problems(editor), page.refusal("train", epochs=1)):
        assert 'validation_data does not fit: "spare" (Dense) gives shape (None, 3)' in text
    with pytest.raises(EditError, match="evaluate: validation_data does not fit"):
        editor.evaluate()
    editor.update("spare", units=4)
    assert not problems(editor)
    assert "The validation_data no longer fits" in str(editor.update("spare", units=3))
    page.ask("labels", output=1, array="y[out]")
    assert problems(editor).startswith("data does not fit")
    assert "train: data does not fit" in page.refusal("train", epochs=1)
    page.ask("labels", output=1, array="y[low]")
    editor.validation_data = x, y
    assert 'validation_data does not fit: "spare" learns from "y[low]", which is not there' in problems(editor)


def test_choices_follow_edits_and_versions_and_are_in_the_script_and_the_workspace(few, page_of, monkeypatch, tmp_path):
    editor, wanted = with_heads(opened(few, few)), {"out": "y", "other": "y", "decoder": "x", "spare": None}
    page = page_of(editor)
    editor.checkpoint("open")
    page.ask("loss", output=2, class_name="Huber")
    for output, array in enumerate(CHOICES.values(), 1):
        page.ask("labels", output=output, array=array)
    monkeypatch.undo()  # Older ipywidgets makes no more widgets with the page's stand-in for a kernel.
    editor.rename("second", "other")
    editor.rename("pixels", "image")
    editor.fit(verbose=0)
    editor.remove("decoder")
    editor.undo()
    editor.rewind("open")
    assert chosen(editor) == {"out": "y", "second": "open", "decoder": "open", "spare": "open"}
    editor.undo()
    editor.save(tmp_path / "heads.regraft")
    copies = [editor.fork(), regraft.load(tmp_path / "heads.regraft", few, few), opened(few, few)]
    exec(editor.script(), {"editor": copies[-1]})
    for each in (editor, *copies):
        assert chosen(each) == wanted
        each.fit(verbose=0)
        assert same(values(each.model), values(editor.model))
    editor.remove("spare")
    assert chosen(with_heads(editor, "spare"))["spare"] == "open"


def test_a_workspace_opens_with_its_data_whatever_has_been_chosen(few, tmp_path):
    x, y = few
    data = x, [y, x.mean(1)]
    editor = Editor(two_heads(), data)
    editor.insert(layers.Dense(1, name="copy"), inputs="body")
    editor.compile(loss=[LOSS, "auto", "huber"])
    editor.save(tmp_path / "open.regraft")
    assert chosen(regraft.load(tmp_path / "open.regraft", data)) == {"digit": "y[0]", "ink": "y[1]", "copy": "open"}
    editor.compile(labels={"copy": "y[1]"})
    editor.remove("digit")
    editor.save(tmp_path / "chosen.regraft")
    again = regraft.load(tmp_path / "chosen.regraft", data, data)
    assert again.evaluate()["ink_loss"] == pytest.approx(np.mean((again.predict(x)[0][:, 0] - x.mean(1)) ** 2), 1e-4)
    assert chosen(again) == {"ink": "y[1]", "copy": "y[1]"}


def test_data_that_brings_a_head_labels_of_its_own_overrules_the_choice(few):
    x, y = few
    editor = with_heads(opened(few), "second", "decoder")
    editor.compile(labels={"second": "y", "decoder": "x"})
    editor.data = x, {"out": y, "second": 9 - y}
    assert chosen(editor) == {"out": "y[out]", "second": "y[second]", "decoder": "x"}
    wanted = cross_entropy(9 - y, editor.predict(x)[1]).mean()
    assert editor.evaluate(editor.data)["second_loss"] == pytest.approx(wanted, rel=1e-4)


def test_a_model_that_comes_with_two_heads_takes_one_array_and_asks_whose_it_is(few):
    editor = Editor(two_heads(), few)
    assert chosen(editor) == {"digit": "open", "ink": "open"}
    editor.compile(labels={"digit": "y", "ink": None})
    assert editor.evaluate(few)["loss"] == pytest.approx(cross_entropy(few[1], editor.predict(few[0])[0]).mean(), 1e-4)


def test_rows_with_no_labels_train_an_autoencoder(few):
    editor = Editor(keras.Sequential([keras.Input((64,)), layers.Dense(64)]), few[0])
    editor.compile(run_eagerly=EAGERLY, labels="x")
    assert editor.evaluate(few[0])["loss"] == pytest.approx(np.mean((editor.predict(few[0]) - few[0]) ** 2), rel=1e-4)


def test_results_the_profile_a_shrink_and_a_teacher_go_by_the_choice(few, view_of):
    editor = with_heads(opened(few, few))
    editor.compile(labels=CHOICES)
    view = view_of(editor)
    for output in (0, 1):
        assert view.outcome(output)["confusion"]["totals"] == np.bincount(few[1]).tolist()
    assert "no labels" in view.outcome(3)["reason"]
    without = editor.fork()
    without.remove("hidden_2")
    rise = without.evaluate()["loss"] - editor.evaluate()["loss"]
    assert editor.profile().rows["hidden_2"]["importance"] == pytest.approx(rise, abs=1e-4)
    editor.checkpoint("large")
    editor.repair = True
    report = editor.shrink(params=0.7)
    assert report.params_after < report.params_before
    spare, decoder = (values(editor.model.get_layer(name)) for name in ("spare", "decoder"))
    editor.fit(teacher="large", class_weight={0: 2.0}, verbose=0)
    assert same(values(editor.model.get_layer("spare")), spare)
    assert not same(values(editor.model.get_layer("decoder")), decoder)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({"secnd": "y"}, 'names an output "secnd".*Did you mean "second"'),
        ({"second": "z"}, 'may be "y", "x" or None, not "z"'),
        ({"second": np.zeros(3)}, "not a ndarray. To give other arrays, assign editor.data"),
        ({2: "y"}, 'names an output "2"'),
    ],
)
def test_a_wrong_choice_is_refused_with_all_that_came_with_it(labels, message, few):
    editor = with_heads(opened(few), "second")
    script = editor.script()
    with pytest.raises(EditError, match=message):
        editor.compile("adam", labels=labels)
    assert editor.script() == script
