"""`shrink` and `scale` on KerasHub's tasks."""

import keras
import numpy as np
from hub_models import gpt2, image_classifier, inputs_for, photos
from keras_hub import models
from numpy.testing import assert_allclose

from regraft import Editor


def test_a_language_model_is_cut_inside_its_blocks():
    task = models.GPT2CausalLM(gpt2(intermediate_dim=64), preprocessor=None)
    x = inputs_for(task, rows=32)
    editor = Editor(task, (x, np.roll(x["token_ids"], -1, axis=1)), seed=0)
    report = editor.shrink(params=0.8)
    assert 0.98 * 0.8 <= editor.model.count_params() / task.count_params() <= 0.8
    assert "worth on 32 rows" in " ".join(report.notes)
    assert editor.model.backbone.hidden_dim == task.backbone.hidden_dim
    shrunk = editor.model(x)
    editor.scale(2.0)
    assert_allclose(keras.ops.convert_to_numpy(editor.model(x)), keras.ops.convert_to_numpy(shrunk), atol=1e-5)


def test_an_image_classifier_is_cut_on_raw_photos():
    editor = Editor(image_classifier(), photos(), seed=0)
    report = editor.shrink(flops=0.6)
    assert 0.55 < report.flops_after / report.flops_before <= 0.6
    assert "worth on 8 rows" in " ".join(report.notes)
    assert np.isfinite(editor.predict(photos()[0])).all()
