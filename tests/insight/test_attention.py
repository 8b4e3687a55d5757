"""Attention maps, against NumPy."""

# ruff: noqa: RUF001
import keras
import numpy as np
import pytest
from keras import layers
from models import array
from test_layer_views import assert_shows

from regraft import Editor

RANDOM = np.random.default_rng(0)
IDS = np.array([[1, 2, 3, 4, 5, 6], [3, 1, 4, 2, 0, 0]])
CAUSAL = np.tril(np.ones((6, 6), bool))


def softmax(scores, allowed=True):
    shares = np.exp(scores - scores.max(-1, keepdims=True)) * allowed
    return shares / shares.sum(-1, keepdims=True)


def maps_of(layer, queries, keys, allowed=True):
    """Heads by queries by keys, for one row of a MultiHeadAttention or a GroupQueryAttention."""
    to_query, query_bias, to_key, key_bias = layer.get_weights()[:4]
    query = np.einsum("td,dhk->htk", queries, to_query) + query_bias[:, None]
    key = np.einsum("td,dhk->htk", keys, to_key) + key_bias[:, None]
    key = np.repeat(key, len(query) // len(key), axis=0)
    return softmax(query @ key.swapaxes(1, 2) / np.sqrt(query.shape[-1]), allowed)


def assert_maps(view, expected):
    assert len(view["heads"]) == len(expected)
    for picture, cells in zip(view["heads"], expected, strict=True):
        assert_shows(picture, cells)


def shaken(model):
    model.set_weights([RANDOM.normal(0, 0.6, each.shape) for each in model.get_weights()])
    return model


def around(attend, mask_zero=False):
    """A model, and its embedded rows."""
    ids, embed = keras.Input((6,), dtype="int32"), layers.Embedding(7, 8, mask_zero=mask_zero)
    model = shaken(keras.Model(ids, layers.Dense(7, name="out")(attend(embed(ids)))))
    return model, array(embed.embeddings)[IDS]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=pytest.mark.core)])
def test_each_head_has_its_map_under_the_padding_and_the_causal_flag(grouped, causal, view_of):
    layer = layers.GroupQueryAttention(3, 4, 2, name="a") if grouped else layers.MultiHeadAttention(4, 3, name="a")
    model, x = around(lambda x: layer(x, x, use_causal_mask=causal), mask_zero=True)
    [view] = view_of(model, (IDS, IDS)).inside("a", row=1)["attention"]
    assert_maps(view, maps_of(layer, x[1, :4], x[1, :4], CAUSAL[:4, :4] | (not causal)))
    assert view["queries"] == view["keys"] == ["3", "1", "4", "2"]


def test_dot_product_attention_has_one_map(view_of):
    layer = layers.Attention(use_scale=True, name="a")
    model, x = around(lambda x: layer([x, x], use_causal_mask=True))
    [view] = view_of(model, (IDS, IDS)).inside("a")["attention"]
    assert_maps(view, [softmax(x[0] @ x[0].T * array(layer.scale), CAUSAL)])


class CausalAttention(layers.MultiHeadAttention):
    def build(self, shape):
        super().build(shape, shape)

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape)

    def call(self, x):
        return super().call(x, x, use_causal_mask=True)


class Block(keras.Layer):
    """The second attention sees only its neighbours, of what the first has made."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = CausalAttention(2, 4), layers.MultiHeadAttention(3, 2, dropout=0.5)

    def call(self, x):
        x = self.first(x)
        return self.second(x, x, attention_mask=keras.ops.convert_to_tensor(NEAR[None]))


NEAR = abs(np.arange(6) - np.arange(6)[:, None]) < 2


def test_a_block_shows_the_attention_within_it_with_its_own_masks(view_of):
    block = Block(name="block")
    model, x = around(block)
    model.letters = layers.StringLookup(vocabulary=list("_<b>&é "), num_oov_indices=0)
    view, between = view_of(model, (IDS, IDS)), array(block.first(x))[0]
    first, second = view.inside("block")["attention"]
    assert (first["path"], second["path"], second["keys"]) == ("block/first", "block/second", list("<b>&é "))
    assert_maps(first, maps_of(block.first, x[0], x[0], CAUSAL))
    assert_maps(second, maps_of(block.second, between, between, NEAR))
    [alone] = view.inside("block/second")["attention"]
    assert_maps(alone, maps_of(block.second, between, between, NEAR))
    assert view.inside("out")["attention"] == []


def test_cross_attention_has_one_text_down_and_the_other_across(view_of):
    inputs = [keras.Input((6,), dtype="int32", name=name) for name in ("source", "target")]
    embed, layer = layers.Embedding(7, 8), layers.MultiHeadAttention(2, 4, name="a")
    model = shaken(keras.Model(inputs, layer(value=embed(inputs[0]), query=embed(inputs[1]))))
    [view] = view_of(model, ([IDS, IDS[::-1]], None)).inside("a")["attention"]
    x = array(embed.embeddings)[IDS]
    assert_maps(view, maps_of(layer, x[1], x[0]))
    assert (view["queries"], view["keys"]) == (list("314200"), list("123456"))


def test_attention_over_an_image_has_a_position_for_each_pixel_up_to_a_limit(view_of):
    image, layer, x = (
        keras.Input((9, 8, 3)),
        layers.MultiHeadAttention(2, 4, name="a"),
        RANDOM.normal(size=(1, 9, 8, 3)),
    )
    [view] = view_of(shaken(keras.Model(image, layer(image, image))), (x, x)).inside("a")["attention"]
    assert_maps(view, maps_of(layer, x.reshape(72, 3), x.reshape(72, 3))[:, :64, :64])
    assert (view["queries"], view["note"]) == (None, "first 64 of 72 queries down × first 64 of 72 keys across")


def test_maps_follow_an_edit_and_stay_right_once_compiled(view_of):
    model, x = around(lambda x: layers.MultiHeadAttention(4, 3, name="a")(x, x, use_causal_mask=True))
    editor = Editor(model, (IDS, IDS))
    view = view_of(editor)
    assert len(view.inside("a")["attention"][0]["heads"]) == 4
    editor.update("a", num_heads=2)
    for row in (0, 1, 0, 1, 0, 1):
        expected = maps_of(editor.model.get_layer("a"), x[row], x[row], CAUSAL)
        assert_maps(view.inside("a", row=row)["attention"][0], expected)
