"""Adding, duplicating and removing blocks for which there is no rule."""

import keras
import numpy as np
import pytest
from blocks import Adapter, Encoder, Linear, PreNormBlock, ResidualConvolutions, TransformerBlock, around
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from regraft import EditError, Editor


class Decoder(layers.Layer):
    """Reads an encoder's output, and hands a state on to the next block."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.attention, self.norm = layers.MultiHeadAttention(2, 4), layers.LayerNormalization()

    def call(self, x, memory, state, memory_mask=None):
        return x + self.attention(self.norm(x) * state, memory, attention_mask=memory_mask[:, None, :]), state


class Residual(layers.Layer):
    def __init__(self, activation=None, norm=False, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(8, activation=activation, bias_initializer=keras.initializers.Constant(0.1))
        self.norm = layers.BatchNormalization() if norm else layers.Identity()

    def call(self, x):
        return x + self.norm(self.dense(x))


class Dilated(layers.Layer):
    """What each block computes depends on its place."""

    def __init__(self, width=3, depth=3, **kwargs):
        super().__init__(**kwargs)
        self.convolutions = [layers.Conv1D(8, width, padding="causal", dilation_rate=2**at) for at in range(depth)]
        self.norms = [layers.LayerNormalization() for _ in range(depth)]

    def call(self, x):
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = x + convolution(norm(x))
        return x


class Stack(layers.Layer):
    def __init__(self, num_layers=3, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Residual("tanh", name=f"block_{at}") for at in range(num_layers)]

    def call(self, x):
        for block in self.blocks:
            x = block(x)
        return x


class Three(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks = [Residual() for _ in range(3)]

    def call(self, x):
        return self.blocks[2](self.blocks[1](self.blocks[0](x)))


def outputs(model, x):
    return ops.convert_to_numpy(model(x))


def distance(model, x, expected):
    return np.mean(np.square(outputs(model, x) - expected))


def notes(report):
    return " ".join(report.notes)


def decoders():
    inputs = x, memory, mask = keras.Input((6, 8)), keras.Input((5, 8)), keras.Input((5,), dtype="bool")
    memory = layers.Dense(8)(layers.Dense(8)(layers.Dense(8)(memory)))
    state = layers.Dense(8, name="state")(x)
    for at in range(3):
        x, state = Decoder(name=f"block_{at}")(x, memory, state, memory_mask=mask)
    generator = np.random.default_rng(0)
    rows = [generator.standard_normal((8, length, 8)).astype("float32") for length in (6, 5)]
    return keras.Model(list(inputs), x), [*rows, np.arange(5) < generator.integers(1, 6, (8, 1))]


def padded(blocks=2):
    """A model with no head, and rows of which the last half is padding."""
    inputs = x, mask = keras.Input((6, 8)), keras.Input((6,), dtype="bool")
    for at in range(blocks):
        x = PreNormBlock(2, 32, name=f"block_{at}")(x, padding_mask=mask)
    rows = np.random.default_rng(0).standard_normal((256, 6, 8)).astype("float32")
    return keras.Model(list(inputs), x), rows, np.broadcast_to(np.arange(6) < 3, (256, 6))


# Adding


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(PreNormBlock, marks=pytest.mark.core),
        Adapter,
        Residual,
        lambda: Residual(norm=True),
        pytest.param(lambda: Encoder(2), marks=pytest.mark.thorough),
    ],
)
def test_a_new_block_starts_as_the_identity(make):
    model, x = around(make())
    editor = Editor(model)
    report = editor.insert(make(), after="block")
    assert_array_equal(outputs(editor.model, x), outputs(model, x))
    assert "On random inputs, the values after it are unchanged" in notes(report)
    assert not report.refitted and "function changed" not in notes(report)


def test_only_the_last_weights_of_each_branch_start_at_zero_and_they_learn():
    model, x = around(PreNormBlock())
    editor = Editor(model, (x, x[..., :3]))
    editor.insert(PreNormBlock(name="new"), after="block")

    def zero():
        block = editor.model.get_layer("new")
        named = {"out": block.attention.output_dense, "value": block.attention.value_dense, "up": block.up}
        return {name for name, each in {**named, "down": block.down}.items() if not ops.any(each.kernel != 0)}

    assert zero() == {"out", "down"}
    editor.fit(epochs=1, steps_per_epoch=1)
    assert zero() == set()


def test_a_branch_that_ends_in_a_relu_starts_small_so_that_it_can_learn():
    model, x = around(Residual("relu"))
    editor = Editor(model)
    report = editor.insert(Residual("relu", name="new"), after="block")
    assert "close to the identity" in notes(report) and "start small" in notes(report)
    assert 0 < np.abs(editor.model.get_layer("new").dense.kernel.numpy()).max() < 0.01
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=0.2)


def test_a_post_norm_block_takes_over_the_gains_of_the_one_before(page_of):
    model, x = around(TransformerBlock(8, 2, 16))
    editor = Editor(model)
    page_of(editor).ask("duplicate", names=["block"])
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=1e-2)
    assert set(editor.last_report.refitted) == {"block/norm_2/gamma", "block/norm_2/beta"}
    assert "close to the identity" in notes(editor.last_report)
    editor.undo()
    assert_array_equal(outputs(editor.model, x), outputs(model, x))


def test_a_layer_that_cannot_be_the_identity_keeps_its_drawn_weights():
    editor = Editor(around(Adapter())[0])
    report = editor.insert(Linear(name="new"), after="block")
    assert "cannot start as the identity" in notes(report) and editor.model.get_layer("new").w.numpy().all()


@pytest.mark.parametrize("how", ["duplicate", pytest.param("duplicate two", marks=pytest.mark.thorough), "before"])
def test_a_new_block_gets_the_side_inputs_of_its_neighbour(page_of, how):
    model, x = decoders()
    editor = Editor(model)
    if how.startswith("duplicate"):
        page_of(editor).ask("duplicate", names=["block_0", "block_1"] if how.endswith("two") else ["block_1"])
    else:
        editor.insert(Decoder(name="block_1_copy"), before="block_1")
    assert len(editor.model.get_layer("block_1_copy").input) == 4
    assert_array_equal(outputs(editor.model, x), outputs(model, x))


# Removing


@pytest.mark.parametrize("gone", [0, 1])
def test_a_removed_block_hands_on_what_it_was_handed(gone):
    model, x = decoders()
    editor = Editor(model)
    editor.remove(f"block_{gone}")
    stream, memory = x[0], keras.Model(model.inputs[1], model.get_layer("block_0").input[1])(x[1])
    for at in {0, 1, 2} - {gone}:
        stream, _ = model.get_layer(f"block_{at}")(stream, memory, model.get_layer("state")(x[0]), memory_mask=x[2])
    assert_allclose(outputs(editor.model, x), ops.convert_to_numpy(stream), atol=1e-5)


@pytest.mark.parametrize(
    ("make", "gone", "refitted", "shape"),
    [
        pytest.param(lambda: PreNormBlock(2, 32), "block_2", "block/down/kernel", (6, 8), marks=pytest.mark.core),
        pytest.param(lambda: PreNormBlock(2, 32), "block", "block_2/down/kernel", (6, 8), marks=pytest.mark.thorough),
        (lambda: TransformerBlock(8, 2, 32), "block_2", "block/ffn/dense_1/kernel", (6, 8)),
        (lambda: ResidualConvolutions(4, 12), "block_2", "block/second/kernel", (5, 5, 4)),
    ],
)
def test_a_refit_makes_up_for_a_removed_block(make, gone, refitted, shape):
    model, x = around(make(), make(), shape=shape)
    model = keras.Model(model.input, model.get_layer("block_2").output)
    editor, plain = Editor(model, (x[:192], x[:192])), Editor(model)
    report, _ = editor.remove(gone), plain.remove(gone)
    expected = outputs(model, x[192:])
    assert refitted in report.refitted and "fell from" in notes(report)
    assert distance(editor.model, x[192:], expected) < 0.8 * distance(plain.model, x[192:], expected)


def test_a_refit_that_does_not_help_on_held_out_rows_is_left_out():
    model, x = around(PreNormBlock(2, 64), Residual(ops.sin))
    model = keras.Model(model.input, model.get_layer("block_2").output)
    kernel = model.get_layer("block_2").dense.kernel
    kernel.assign(kernel * 1000)  # So the block adds noise.
    report = Editor(model, (x[:16], x[:16])).remove("block_2")
    assert not report.refitted and "no better than none" in notes(report)


def test_padding_does_not_count_as_data():
    model, x, mask = padded()
    kernels = []
    for rows in (x, np.where(mask[..., None], x, 100 * x)):
        editor = Editor(model, ([rows, mask], rows))
        assert "block_0/down/kernel" in editor.remove("block_1").refitted
        kernels.append(editor.model.get_layer("block_0").down.kernel.numpy())
    assert_allclose(*kernels, atol=1e-4)


def test_a_preview_splits_a_batch_whose_outputs_would_take_much_memory():
    sizes = []

    def loss(labels, logits):
        sizes.append(logits.shape[0])
        return ops.mean(logits[:, :1, 0], axis=1)

    ids = keras.Input((None,), dtype="int32")
    model = keras.Model(ids, layers.Dense(2**15)(layers.Dropout(0.1, name="dropout")(layers.Embedding(4, 1)(ids))))
    model.compile(loss=loss)
    rows = np.ones((4, 512), "int32")
    report = Editor(model, (rows, rows)).preview.remove("dropout")
    assert report.before["loss"] == pytest.approx(report.after["loss"]) and max(filter(None, sizes)) == 1


# In a list


@pytest.mark.parametrize("repair", [pytest.param(True, marks=pytest.mark.core), False])
def test_removing_from_a_list_keeps_the_variables_of_the_other_blocks(repair):
    model, x = around(Stack(4))
    editor, old = Editor(model, copy=False), model.get_layer("block").blocks
    editor.repair = repair
    editor.freeze("block/block_3")
    report = editor.remove("block/block_0", "block/block_2")
    blocks = editor.model.get_layer("block").blocks
    assert [id(each) for block in blocks for each in block.weights] == [
        id(each) for at in (1, 3) for each in old[at].weights
    ]
    assert [block.trainable for block in blocks] == [True, False] and "num_layers=2" in notes(report)
    assert not report.new and len(report.dropped) == 2 * len(old[0].weights)
    assert_allclose(outputs(editor.model, x), outputs(model.get_layer("head"), old[3](old[1](x))), atol=1e-5)
    editor.rename("block", "encoder")
    assert editor.model.get_layer("encoder").blocks[0].dense.kernel is old[1].dense.kernel
    editor.undo(), editor.undo()
    assert_array_equal(outputs(editor.model, x), outputs(model, x))


def test_a_block_that_moves_up_computes_as_before():
    model, x = around(Dilated())
    editor, old = Editor(model), model.get_layer("block")
    editor.remove("block/convolutions_1")
    y = x + outputs(old.convolutions[0], old.norms[0](x))
    y = y + outputs(old.convolutions[2], old.norms[2](y))
    assert_allclose(outputs(editor.model, x), outputs(model.get_layer("head"), y), atol=1e-5)


@pytest.mark.thorough
def test_a_refit_makes_up_for_a_block_removed_from_a_list():
    model, x = around(Encoder(3, 32))
    model = keras.Model(model.input, model.get_layer("block").output)
    editor, plain = Editor(model, (x[:192], x[:192])), Editor(model)
    report, _ = editor.remove("block/block_1"), plain.remove("block/block_1")
    expected = outputs(model, x[192:])
    assert set(report.refitted) == {"block/block_0/down/kernel", "block/block_0/down/bias"}
    assert distance(editor.model, x[192:], expected) < 0.8 * distance(plain.model, x[192:], expected)


def test_a_longer_list_ends_in_blocks_that_start_as_the_identity():
    model, x = around(Encoder(1))
    editor = Editor(model)
    report = editor.update("block", num_layers=2)
    assert_array_equal(outputs(editor.model, x), outputs(model, x))
    assert report.notes == (
        'Starts as the identity: "block/block_1". On random inputs, the values after it are unchanged.',
    )


def test_what_would_lose_weights_is_refused():
    editor = Editor(around(Three(), Encoder(1))[0])
    config = editor.config
    with pytest.raises(EditError, match='no setting of "block"'):
        editor.remove("block/blocks_1")
    with pytest.raises(EditError, match="is a sublayer"):
        editor.remove("block_2/block_0/up")
    with pytest.raises(EditError, match="one after the other"):
        editor.update("block_2", num_layers=2, ff_dim=8)
    assert editor.config == config


def test_a_second_duplicate_does_not_get_the_weights_of_a_deleted_one(page_of):
    (block := PreNormBlock()).label = "which its config does not hold"
    model, x = around(block)
    editor = Editor(model, (x[:32], np.ones((32, 6, 3))))
    editor.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    page = page_of(editor)
    page.ask("duplicate", names=["block"])
    editor.fit(verbose=0)
    editor.remove("block_copy")
    before = ops.convert_to_numpy(editor.model(x))
    page.ask("duplicate", names=["block"])
    assert editor.model.get_layer("block_copy").label == block.label
    assert_allclose(ops.convert_to_numpy(editor.model(x)), before, atol=1e-5)
