"""Duplicating and removing the blocks of KerasHub's backbones."""

import keras
import numpy as np
import pytest
from hub_models import BACKBONES, inputs_for
from models import same, values
from numpy.testing import assert_allclose

from regraft import Editor

thorough = pytest.mark.thorough
BLOCKS = [
    ("bert", "transformer_layer_1"),
    ("gpt2", "transformer_layer_1"),
    pytest.param("t5", "transformer_decoder_layer_1", marks=thorough),
    pytest.param("t5", "transformer_encoder_layer_1", marks=thorough),
    pytest.param("llama", "transformer_layer_1", marks=thorough),
    pytest.param("gemma", "decoder_block_1", marks=thorough),
    pytest.param("qwen", "transformer_layer_1", marks=thorough),
    pytest.param("whisper", "transformer_decoder_layer_1", marks=thorough),
    pytest.param("mobilenet", "block_1_1", marks=thorough),
]


def outputs(model, x):
    return np.concatenate([keras.ops.convert_to_numpy(each).ravel() for each in keras.tree.flatten(model(x))])


def trained_looking(family):
    model, generator = BACKBONES[family](), np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(weight + generator.normal(0, 0.1, weight.shape).astype("float32"))
    return model


@pytest.mark.parametrize(
    ("family", "block"), [*BLOCKS, pytest.param("t5", "transformer_encoder_layer_0", marks=thorough)]
)
def test_a_duplicate_changes_nothing(page_of, family, block):
    model = trained_looking(family)
    editor, replay, x = Editor(model, seed=0), Editor(model, seed=0), inputs_for(model)
    page_of(editor).ask("duplicate", names=[block])
    assert f"{block}_copy" in editor.layers and "identity" in editor.last_report.notes[0]
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=1e-4)
    assert ("editor.insert(" in editor.script()) != block.endswith("_0")  # The first of T5 makes a weight at once.
    exec(editor.script(), {"editor": replay})
    assert same(values(replay.model), values(editor.model))


@thorough
@pytest.mark.parametrize(("family", "block"), [*BLOCKS, ("vit", "vit_encoder/transformer_block_2")])
def test_a_refit_brings_the_outputs_closer_after_a_removal(family, block):
    model = trained_looking(family)
    rows, x = inputs_for(model, rows=256), inputs_for(model, rows=32, seed=1)
    editor, plain = Editor(model, (rows, model.predict(rows, verbose=0))), Editor(model)
    report, _ = editor.remove(block), plain.remove(block)
    errors = [np.mean(np.square(outputs(each.model, x) - outputs(model, x))) for each in (editor, plain)]
    assert report.refitted and errors[0] < errors[1]


def test_a_vision_transformer_gets_a_further_block_that_changes_nothing():
    model = trained_looking("vit")
    editor, x = Editor(model), inputs_for(model)
    editor.update("vit_encoder", num_layers=4)
    assert editor.model.num_layers == 4
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=1e-5)
