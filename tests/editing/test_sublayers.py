"""The sublayers of a block: their paths, and freezing and resetting them."""

import json
import zipfile

import keras
import numpy as np
import pytest
from blocks import Encoder, PreNormBlock, ResidualConvolutions, ResidualRecurrence, TransformerBlock, around
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal

from regraft import EditError, Editor, transfer

FFN = ("block/ffn/dense/kernel", "block/ffn/dense/bias", "block/ffn/dense_1/kernel", "block/ffn/dense_1/bias")


def transformer(**options):
    model, x = around(TransformerBlock(8, 2, 16))
    return Editor(model, (x[:32], x[:32, :, :3]), seed=0, **options), x[:4]


def values(layer):
    return [keras.ops.convert_to_numpy(weight).copy() for weight in layer.weights]


def same(one, other):
    return [np.array_equal(a, b) for a, b in zip(one, other, strict=True)]


def block_of(editor):
    return editor.model.get_layer("block")


def test_sublayers_go_by_their_names_or_else_by_their_attributes():
    class Mixed(layers.Layer):
        def __init__(self):
            super().__init__()
            self._inner = layers.Dense(8)
            self.chosen = layers.Dense(8, name="named")
            self.stack = [layers.Dense(8), layers.ReLU()]
            self.heads = {"left": layers.Dense(8)}
            self.ffn = keras.Sequential([layers.Dense(4), layers.Dense(8)])

        def call(self, x):
            return self.ffn(self.heads["left"](self.stack[1](self.stack[0](self.chosen(self._inner(x))))))

    editor = Editor(around(Mixed())[0])
    inside = ["inner", "named", "stack_0", "stack_1", "heads_left", "ffn", "ffn/dense", "ffn/dense_1"]
    assert editor.layers == ["input", "block", *(f"block/{name}" for name in inside), "head"]
    assert {path.rpartition("/")[0] for path in editor.reset().new} <= set(editor.layers)


def test_the_sublayers_of_keras_own_layers_can_be_named_and_are_not_listed():
    x = keras.Input((3, 4), name="x")
    y = layers.LSTM(2, name="lstm")(layers.MultiHeadAttention(1, 2, name="attention")(x, x))
    editor = Editor(keras.Model(x, y))
    assert editor.layers == ["x", "attention", "lstm"]
    assert editor.reset("attention/query").new == ("attention/query/kernel", "attention/query/bias")


@pytest.mark.core
def test_a_frozen_sublayer_stays_as_it_is_while_the_rest_of_its_block_trains():
    editor, _ = transformer()
    editor.freeze("block/ffn")
    ffn, norm = values(block_of(editor).ffn), values(block_of(editor).norm_1)
    editor.fit(verbose=0)
    assert all(same(ffn, values(block_of(editor).ffn)))
    assert not any(same(norm, values(block_of(editor).norm_1)))

    moments = editor.memory().optimizer_bytes
    editor.undo()
    assert len(block_of(editor).trainable_weights) == len(block_of(editor).weights)
    editor.reset("block/norm_1")
    assert editor.optimizer.built and editor.memory().optimizer_bytes > moments
    for weight, is_reset in ((block_of(editor).norm_1.gamma, True), (block_of(editor).norm_2.gamma, False)):
        place = [id(each) for each in editor.model.trainable_variables].index(id(weight))
        momentum = [each for each in editor.optimizer.variables if "momentum" in each.name][place]
        assert keras.ops.convert_to_numpy(momentum).any() != is_reset


def test_unfreezing_a_sublayer_leaves_the_rest_frozen_even_after_a_new_setting():
    editor = Editor(around(Encoder(2))[0])
    editor.freeze()
    editor.unfreeze("block/block_1/up")
    editor.update("block/block_0/norm_1", trainable=True)
    for _ in range(2):
        first, second = block_of(editor).blocks
        wanted = [*first.norm_1.weights, *second.up.weights]
        assert list(map(id, editor.model.trainable_weights)) == list(map(id, wanted))
        assert block_of(editor).trainable and not second.down.trainable
        editor.update("block", ff_dim=20)


def test_a_frozen_batch_normalization_in_a_block_keeps_its_statistics():
    model, x = around(ResidualConvolutions(2, 3), shape=(4, 4, 2))
    editor = Editor(model)
    editor.freeze("block/norm")
    before = values(block_of(editor).norm)
    editor.model(x[:8], training=True)
    assert all(same(before, values(block_of(editor).norm)))


@pytest.mark.core
def test_reset_draws_only_that_sublayer_and_is_undone_bit_for_bit():
    editor, x = transformer()
    block, before = block_of(editor), editor.predict(x)
    assert editor.preview.reset("block/ffn").new == FFN and block_of(editor) is block
    report = editor.reset("block/ffn")
    assert (report.new, report.notes) == (FFN, ("The function changed.",))
    assert not any(same(values(block.ffn), values(block_of(editor).ffn)))
    assert all(a is b for a, b in zip(block.att.weights, block_of(editor).att.weights, strict=True))
    assert editor.freeze("block/att").new == ()
    editor.undo()
    editor.undo()
    assert_array_equal(editor.predict(x), before)


def test_edits_of_sublayers_in_a_batch_follow_a_rename_and_are_in_the_script():
    editor, x = transformer()
    twin = editor.fork()
    editor.selected = "block/ffn"
    with editor.batch() as result:
        editor.reset("block/ffn/dense_1", "head")
        editor.rename("block", "first")
        editor.freeze("first/att/query")
    assert result.report.new == ("first/ffn/dense_1/kernel", "first/ffn/dense_1/bias", "head/kernel", "head/bias")
    assert editor.selected == ("first/ffn",)
    exec(editor.script(), {"editor": twin})
    assert_array_equal(twin.predict(x), editor.predict(x))
    assert not twin.model.get_layer("first").att.query_dense.trainable


def test_a_workspace_keeps_what_is_frozen_and_knows_sublayers_by_their_classes(tmp_path):
    class Swapped(layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense_1, self.dense = layers.Dense(8, activation="tanh"), layers.Dense(8)

        def call(self, x):
            return self.dense(self.dense_1(x))

    model, x = around(Swapped())
    editor = Editor(model)
    editor.freeze("block/dense")
    editor.save(path := tmp_path / "a.regraft")
    with zipfile.ZipFile(path) as archive:
        text = "".join(json.dumps(json.loads(archive.read(name))) for name in archive.namelist() if ".json" in name)
    assert '"dense_1/kernel": false' in text  # The second Dense, as workspaces have always had it.
    again = Editor(path, custom_objects={"Swapped": Swapped})
    assert_array_equal(again.predict(x[:4]), editor.predict(x[:4]))
    assert (len(block_of(again).dense.trainable_weights), len(block_of(again).dense_1.trainable_weights)) == (0, 2)


def test_the_halves_of_a_bidirectional_keep_their_paths_though_keras_numbers_them_anew(tmp_path):
    model, x = around(ResidualRecurrence(), ResidualRecurrence())
    editor = Editor(model)
    editor.freeze("block_2/both/backward_gru")
    editor.save(path := tmp_path / "a.regraft")
    again = Editor(path, custom_objects={"ResidualRecurrence": ResidualRecurrence})
    again.update("block_2", units=5)
    both = again.model.get_layer("block_2").both
    assert again.layers == editor.layers
    assert (len(both.forward_layer.trainable_weights), len(both.backward_layer.trainable_weights)) == (3, 0)
    assert_allclose(again.predict(x[:4]), editor.predict(x[:4]), atol=1e-5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda editor: editor.rename("block/ffn", "other"),
        lambda editor: editor.replace("block/ffn", layers.Dense(8)),
        lambda editor: editor.insert(layers.Dropout(0.1), after="block/ffn"),
        lambda editor: editor.connect("head", "block/ffn"),
        lambda editor: editor.set_outputs("block/ffn"),
    ],
)
def test_other_edits_of_a_sublayer_say_what_to_do_instead(edit):
    editor = Editor(around(TransformerBlock(8, 2, 16))[0])
    with pytest.raises(EditError, match=r'"block/ffn" is a sublayer.*update a setting of "block"'):
        edit(editor)
    assert editor.last_report is None


def test_a_new_width_for_a_sublayer_names_the_setting_of_its_block():
    editor = Editor(around(TransformerBlock(8, 2, 16))[0])
    with pytest.raises(EditError, match=r'as in editor\.update\("block", ff_dim=64\)\.$'):
        editor.update("block/ffn/dense", units=64)
    with pytest.raises(EditError, match='one of those: "embed_dim", "num_heads", "ff_dim", "rate"'):
        editor.update("block/ffn/dense", activation="tanh")


class Holding(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.norm = inner, layers.LayerNormalization()

    def call(self, x):
        return self.norm(self.inner(x))


def test_a_sublayer_that_two_blocks_share_is_reset_in_both_and_frozen_only_in_both():
    shared = layers.Dense(8)
    editor = Editor(around(Holding(shared), Holding(shared))[0])
    with pytest.raises(EditError, match='"block/inner", "block_2/inner" share their weights'):
        editor.freeze("block/inner")
    editor.freeze("block/inner", "block_2/inner")
    editor.reset("block/inner")
    first, second = (editor.model.get_layer(name).inner for name in ("block", "block_2"))
    assert first.kernel is second.kernel and not first.kernel.trainable
    assert not any(same(values(shared), values(first)))


def test_a_mapping_names_a_sublayer_by_its_attribute_or_by_its_class():
    source = around(Holding(layers.Dense(8)), seed=1)[0]
    for name in ("block/inner", "block/dense"):
        target = around(PreNormBlock(ff_dim=8))[0]
        transfer(target=target, source=source, mapping={"block/up": name})
        assert all(same(values(target.get_layer("block").up), values(source.get_layer("block").inner)))


class Scaled(layers.Layer):
    """Keras keeps no record of its arguments, since they are not all plain."""

    def __init__(self, ff_dim, activation, scale, last):
        super().__init__()
        self.ff_dim, self.activation, self.scale = ff_dim, activation, scale
        self.up, self.last = layers.Dense(ff_dim), last

    def call(self, x):
        return keras.ops.multiply(self.last(self.activation(self.up(x))), self.scale)


def test_a_block_that_takes_a_function_an_array_and_a_layer_has_settings_too():
    model, x = around(Scaled(4, lambda x: x * x, np.arange(8, dtype="float32"), layers.Dense(8)))
    editor, before = Editor(model), keras.ops.convert_to_numpy(model(x[:4]))
    editor.update("block", ff_dim=6)
    assert block_of(editor).last.kernel.shape == (6, 8)
    np.testing.assert_allclose(editor.predict(x[:4]), before, atol=1e-4)
    editor.update("block", activation=keras.activations.tanh)
    assert (block_of(editor).activation, block_of(editor).up.units) == (keras.activations.tanh, 6)


def test_an_unknown_setting_is_refused_even_if_the_constructor_would_ignore_it():
    class Careless(Holding):
        def __init__(self, ff_dim=8, **kwargs):
            super().__init__(layers.Dense(ff_dim))

    editor = Editor(around(Careless())[0])
    with pytest.raises(EditError, match=r'has no setting "ffdim". Did you mean "ff_dim"\?'):
        editor.update("block", ffdim=4)
