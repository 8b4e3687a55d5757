"""An editor takes raw text and images where its task does, and gets the task's own results."""

import hub_models
import keras
import numpy as np
import pytest
import tensorflow as tf
from hub_models import SENTENCES, SENTIMENTS
from numpy.testing import assert_allclose

from regraft import EditError, Editor

SMALL = {"num_layers": 1, "dropout": 0.0}


def eager(task, **arguments):
    """With weights so large that each token matters to the loss."""
    for weight in task.trainable_weights:
        weight.assign(weight + np.random.normal(0, 0.2, weight.shape).astype("float32"))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    task.compile(keras.optimizers.SGD(0.1), loss, run_eagerly=True, **arguments)
    return task


@pytest.fixture
def classifier():
    task = hub_models.text_classifier(name="bert", **SMALL)
    task.output_dropout.rate = 0.0
    return eager(task)


def loss_of(task):
    task.reset_metrics()
    return task.test_on_batch(SENTENCES, SENTIMENTS, return_dict=True)["loss"]


def assert_same_weights(editor, task):
    for ours, theirs in zip(editor.model.get_weights(), task.get_weights(), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_the_labels_and_weights_that_a_preprocessor_makes_are_trained_on():
    task = eager(hub_models.causal_lm(**SMALL), weighted_metrics=["accuracy"])
    editor = Editor(task, SENTENCES, SENTENCES[:3], batch_size=4)
    assert editor.evaluate() == pytest.approx(task.test_on_batch(SENTENCES[:3], return_dict=True))

    editor.fit(shuffle=False, verbose=0)
    for batch in (SENTENCES[:4], SENTENCES[4:]):
        task.train_on_batch(batch)
    assert_same_weights(editor, task)
    assert_allclose(editor.predict(SENTENCES), task.predict_on_batch(SENTENCES), atol=1e-5)


def test_text_comes_in_any_form(classifier):
    editor, wanted = Editor(classifier), classifier.predict(SENTENCES, verbose=0)
    loss = loss_of(classifier)
    for text in (SENTENCES, np.array(SENTENCES), np.array(SENTENCES, object), tf.constant(SENTENCES)):
        assert_allclose(editor.predict(text), wanted, atol=1e-5)
    dataset = tf.data.Dataset.from_tensor_slices((SENTENCES, SENTIMENTS)).batch(4)
    for data in (dataset, (SENTENCES, SENTIMENTS.tolist()), iter([(SENTENCES, SENTIMENTS)])):
        assert editor.evaluate(data)["loss"] == pytest.approx(loss)
    assert_allclose(editor.predict(dataset), wanted, atol=1e-5)

    pairs = (SENTENCES, SENTENCES[::-1])
    assert_allclose(editor.predict(pairs), classifier.predict_on_batch(pairs), atol=1e-5)


def test_the_arguments_of_fit_apply_to_raw_rows(classifier):
    editor, text, weights = Editor(classifier), np.array(SENTENCES), np.linspace(0, 2, 8)
    arguments = {"x": text, "y": SENTIMENTS, "sample_weight": weights, "validation_split": 0.25, "verbose": 0}
    history = editor.fit(shuffle=False, **arguments)
    assert history["val_loss"] == pytest.approx(classifier.fit(**arguments).history["val_loss"])
    assert_same_weights(editor, classifier)


def test_images_are_preprocessed_once():
    task, (x, y) = eager(hub_models.image_classifier(stackwise_num_blocks=[1, 1])), hub_models.photos()
    editor = Editor(task, validation_data=(x, y))
    assert_allclose(editor.predict(x), task.predict(x, verbose=0), atol=1e-5)
    assert editor.evaluate()["loss"] == pytest.approx(task.evaluate(x, y, verbose=0, return_dict=True)["loss"])


def test_previews_comparisons_and_forks_score_raw_data(classifier):
    data = SENTENCES, SENTIMENTS
    editor, loss = Editor(classifier, data, data), loss_of(classifier)
    editor.checkpoint("before")
    previewed = editor.preview.update("bert/pooled_dense", units=4)
    assert editor.update("bert/pooled_dense", units=4).refitted
    after = editor.fork().evaluate()["loss"]
    assert (previewed.before["loss"], previewed.after["loss"]) == pytest.approx((loss, after))
    assert editor.compare("before").metrics["loss"] == pytest.approx((loss, after))


@pytest.mark.parametrize("name", ["task.keras", "task.regraft"])
def test_raw_data_still_fits_after_a_round_trip_through_a_file(classifier, name, tmp_path):
    data = SENTENCES, SENTIMENTS
    editor = Editor(classifier, data)
    editor.update("bert/transformer_layer_0", intermediate_dim=12)
    (editor.export if name.endswith(".keras") else editor.save)(tmp_path / name)
    assert Editor(tmp_path / name, validation_data=data).evaluate() == pytest.approx(editor.evaluate(data))


def test_the_page_shows_the_rows_of_raw_data(classifier, view_of):
    view = view_of(classifier, (SENTENCES, SENTIMENTS))
    assert view.outcome()["rows"] == len(SENTENCES) and view.outcome()["reason"] is None
    first, second = (view.activations(["bert/token_embedding"], row) for row in (0, 1))
    assert first != second


def test_the_data_follows_the_models_preprocessor(classifier):
    editor = Editor(classifier, validation_data=(SENTENCES, SENTIMENTS))
    whole, tokens = editor.evaluate()["loss"], classifier.preprocessor(SENTENCES)
    editor.model.preprocessor.sequence_length = 3
    cut = loss_of(editor.model)
    assert editor.evaluate()["loss"] == pytest.approx(cut) != whole

    with pytest.raises(EditError, match=r"preprocessor fails on this data.*preprocessor = None"):
        editor.data = tokens, SENTIMENTS
    editor.model.preprocessor = None
    assert editor.evaluate((tokens, SENTIMENTS))["loss"] == pytest.approx(whole)


def test_a_second_head_learns_from_the_labels_and_weights_that_the_preprocessor_makes():
    task = eager(hub_models.causal_lm(**SMALL))
    editor = Editor(task, SENTENCES, SENTENCES)
    before = editor.evaluate()["loss"]
    editor.insert(keras.layers.Dense(task.output_shape[-1], name="early"), inputs=editor.layers[-1].split("/")[0])
    editor.compile(labels={"early": "y"})
    _, labels, weights = task.preprocessor(SENTENCES)
    wanted = keras.losses.SparseCategoricalCrossentropy(True)(labels, editor.predict(SENTENCES)[1], weights)
    assert editor.evaluate()["loss"] == pytest.approx(before + float(wanted), rel=1e-4)
