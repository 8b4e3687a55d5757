"""Text and attention maps of KerasHub's models."""

import base64

import hub_models
import keras
import numpy as np
import pytest
from keras import ops
from numpy.testing import assert_allclose

from regraft import Editor


def shaken(model):
    random = np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, each.shape) for each in model.get_weights()])
    return model


def cells_of(picture):
    levels = np.frombuffer(base64.b64decode(picture["data"]), np.uint8).reshape(picture["height"], -1)
    return (levels - 1) / 254 * picture["high"]


def test_a_causal_lm_goes_on_in_its_tokenizers_text_as_generate_does(view_of):
    task = shaken(hub_models.causal_lm(num_layers=1))
    task.compile(sampler="greedy", run_eagerly=True)
    row = view_of(task, ["boil a lamp"]).outcome()["text"]["rows"][0]
    assert "".join(row["input"]).startswith("<|endoftext|>boil a lamp")
    assert row["target"][:-1] == row["input"][1:]
    start, whole = (text.removeprefix("<|endoftext|>") for text in (row["prompt"], row["prompt"] + row["continuation"]))
    generated = task.generate(start, stop_token_ids=None)
    assert len(generated) > len(start)
    assert whole.startswith(generated)


def test_a_decoder_block_shows_its_causal_attention_without_the_padding(view_of):
    task = shaken(hub_models.causal_lm(num_layers=1))
    editor, backbone = Editor(task, ["a cool"]), task.backbone
    [path] = editor.find("*transformer_layer_0")
    [view] = view_of(editor).inside(path)["attention"]
    assert view["keys"] == ["<|endoftext|>", "a", " ", "c", "oo", "l", "<|endoftext|>"]
    block = backbone.transformer_layers[0]
    before = keras.Model(backbone.input, backbone.embeddings_dropout.output)(task.preprocessor(["a cool"])[0])
    x = ops.convert_to_numpy(block._self_attention_layer_norm(before))[0, :7]
    to_query, query_bias, to_key, key_bias = block._self_attention_layer.get_weights()[:4]
    query, key = np.tensordot(x, to_query, 1) + query_bias, np.tensordot(x, to_key, 1) + key_bias
    shares = np.tril(np.exp(np.einsum("thk,shk->hts", query, key) / np.sqrt(query.shape[-1])))
    assert_allclose([cells_of(head) for head in view["heads"]], shares / shares.sum(-1, keepdims=True), atol=0.004)


@pytest.mark.parametrize("family", ["bert", "gemma", "vit"])
def test_other_families_show_a_map_for_each_head(family, view_of):
    model = shaken(hub_models.BACKBONES[family](num_layers=1))
    editor = Editor(model, (hub_models.inputs_for(model), None))
    [view] = view_of(editor).inside(editor.find(type="*Attention")[0])["attention"]
    assert_allclose(
        [cells_of(head).sum(1) for head in view["heads"]], np.ones((4, view["heads"][0]["height"])), atol=0.02
    )


def test_a_block_whose_scores_cannot_be_read_says_so(view_of):
    model = hub_models.t5(num_layers=1)
    editor = Editor(model, (hub_models.inputs_for(model), None))
    [view] = view_of(editor).inside("transformer_encoder_layer_0")["attention"]
    assert (view["heads"], view["note"][:8]) == ([], "No maps:")
