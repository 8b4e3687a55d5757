"""A task learns from a teacher on raw text, which goes through the teacher's own preprocessor if it has another."""

import hub_models
import keras
import numpy as np
import pytest
from hub_models import SENTENCES, SENTIMENTS
from models import values
from numpy.testing import assert_allclose

from regraft import EditError, Editor


def compiled(task):
    task.compile(keras.optimizers.SGD(1.0), keras.losses.SparseCategoricalCrossentropy(True), run_eagerly=True)
    return task


def test_a_model_that_is_its_own_teacher_learns_from_the_labels_alone():
    task = compiled(hub_models.causal_lm(num_layers=1, dropout=0.0))
    editor = Editor(task, SENTENCES)
    editor.checkpoint("before")
    editor.fit(teacher="before", verbose=0)
    task.optimizer.learning_rate = 0.25  # The labels' share.
    assert editor.history["loss"] == [pytest.approx(task.train_on_batch(SENTENCES, return_dict=True)["loss"])]
    for ours, theirs in zip(values(editor.model), values(task), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_a_teacher_with_another_preprocessor_is_given_the_raw_rows():
    task, teacher = (hub_models.text_classifier(num_layers=1, dropout=0.0) for _ in range(2))
    task.output_dropout.rate, teacher.preprocessor.sequence_length = 0.0, 3
    for weight in teacher.trainable_weights:
        weight.assign(np.random.normal(0, 0.5, weight.shape))
    editor = Editor(compiled(task), (SENTENCES, SENTIMENTS))
    editor.fit(teacher=teacher, verbose=0)
    own, taught = (np.exp(each.predict(SENTENCES, verbose=0) / 2) for each in (task, teacher))
    plain, own, taught = (each / each.sum(1, keepdims=True) for each in (own**2, own, taught))
    gradient = 0.25 * (plain - np.eye(2)[SENTIMENTS]) + 0.75 * 2 * (own - taught)
    assert_allclose(values(editor.model.output_dense)[1], -gradient.mean(0), atol=1e-5)


def test_a_teacher_that_cuts_the_text_otherwise_is_refused():
    task, teacher = (hub_models.causal_lm(num_layers=1) for _ in range(2))
    teacher.preprocessor.add_start_token = False
    with pytest.raises(EditError, match="preprocessor makes other labels"):
        Editor(compiled(task), SENTENCES).fit(teacher=teacher, verbose=0)
