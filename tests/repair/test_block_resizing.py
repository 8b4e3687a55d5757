"""Changing the settings of a layer that has no rule."""

import keras
import numpy as np
import pytest
from blocks import (
    Adapter,
    Encoder,
    FusedAttention,
    GatedFeedForward,
    GroupedAttention,
    Linear,
    PreNormBlock,
    ResidualConvolutions,
    ResidualRecurrence,
    TransformerBlock,
    around,
)
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal

from regraft import Editor

IMAGES = (5, 5, 3)


def outputs(model, x):
    return ops.convert_to_numpy(model(x))


def error(model, x, expected):
    return np.mean(np.square(outputs(model, x) - expected)) / np.var(expected)


def opened(model, x):
    return Editor(model, data=(x, outputs(model, x)))


def widening(name, make, shape=(6, 8), core=False, **settings):
    return pytest.param(make, shape, settings, id=name, marks=[pytest.mark.core] * core)


@pytest.mark.parametrize(
    ("make", "shape", "settings"),
    [
        widening("feed-forward and heads", lambda: TransformerBlock(8, 2, 12), ff_dim=20, num_heads=3),
        widening("two by the same factor", PreNormBlock, ff_dim=32, num_heads=8),
        widening("a head's size", PreNormBlock, head_dim=6),
        widening("fused heads", lambda: FusedAttention(8, 2, 4), num_heads=3),
        widening("fused by head", lambda: FusedAttention(8, 1, 4, by_head=True), num_heads=3),
        widening("a fused head's size", lambda: FusedAttention(8, 2, 4), head_dim=6),
        widening("query heads", lambda: GroupedAttention(8, 2, 2), query_heads=6),
        widening("shared heads", lambda: GroupedAttention(8, 4, 2), shared_heads=4),
        widening("both kinds of head", lambda: GroupedAttention(8, 4, 2), query_heads=6, shared_heads=3),
        widening("GLU", lambda: GatedFeedForward(8, 6), core=True, ff_dim=9),
        widening("interleaved", lambda: GatedFeedForward(8, 6, "every other"), ff_dim=9),
        widening("SwiGLU", lambda: GatedFeedForward(8, 6, "own"), ff_dim=9),
        widening("convolutions", lambda: ResidualConvolutions(3, 4), IMAGES, hidden=6, kernel_size=5),
        widening("recurrent layers", ResidualRecurrence, units=6),
        widening("by hand", Adapter, hidden=12),
        widening("an output as wide as the input", Linear, units=12),
        widening("an output that becomes so", lambda: Linear(5), units=8),
    ],
)
def test_widening_keeps_the_outputs_and_the_new_units_can_learn(make, shape, settings):
    model, x = around(make(), shape=shape)
    editor, x = opened(model, x), x[:32]
    report = editor.update("block", **settings)
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=2e-5)
    assert report.params_after > report.params_before and report.resized and not report.new + report.refitted
    assert report.notes == ('Checked on 8 rows: the outputs of "block" are unchanged.',)
    editor.compile(optimizer=keras.optimizers.SGD(0.1), loss="mse", run_eagerly=True)
    editor.data = x, -outputs(model, x)
    editor.fit(batch_size=16, verbose=0)
    kernels = [ops.convert_to_numpy(each) for each in editor.model.weights if each.ndim > 1 and "bias" not in each.name]
    for kernel in kernels:
        for axis in range(kernel.ndim):
            assert np.moveaxis(kernel, axis, 0).reshape(kernel.shape[axis], -1).any(axis=1).all()


def silence(weight, axis, entries):
    value = ops.convert_to_numpy(weight).copy()
    np.moveaxis(value, axis, 0)[entries] = 0
    weight.assign(value)


@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.parametrize(
    ("make", "reader", "idle", "settings"),
    [
        (PreNormBlock, lambda block: block.down.kernel, [0, 3, 4, 9], {"ff_dim": 12}),
        (PreNormBlock, lambda block: block.attention.output_dense.kernel, [0, 2], {"num_heads": 2}),
        (lambda: FusedAttention(8, 3, 4), lambda block: block.out.kernel, range(4), {"num_heads": 2}),
        (lambda: FusedAttention(8, 4), lambda block: block.out.kernel, [0, 1, 4, 5], {"num_heads": 2}),
        (lambda: GroupedAttention(8, 4, 2, 2), lambda block: block.out.kernel, [0, 1, 4, 5], {"query_heads": 2}),
        (lambda: GatedFeedForward(8, 6), lambda block: block.down.kernel, [1, 2], {"ff_dim": 4}),
        (Adapter, lambda block: block.down, [0, 5], {"hidden": 6}),
    ],
    ids=["units", "heads", "fused heads", "heads that share a width", "query heads", "GLU", "by hand"],
)
def test_narrowing_drops_the_units_that_do_nothing(make, reader, idle, settings, with_data):
    model, x = around(block := make())
    silence(reader(block), 0, list(idle))
    editor = opened(model, x) if with_data else Editor(model)
    report = editor.update("block", **settings)
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=2e-5)
    assert f'on {"32 rows" if with_data else "random inputs"}: the outputs of "block" are unchanged' in report.notes[0]


def test_each_block_in_a_list_keeps_its_own_best_units():
    model, x = around(encoder := Encoder(2, ff_dim=8))
    silence(encoder.blocks[0].down.kernel, 0, [0, 1, 2])
    silence(encoder.blocks[1].down.kernel, 0, [3, 5, 7])
    editor = opened(model, x)
    editor.update("block", ff_dim=5)
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=2e-5)


@pytest.mark.parametrize(
    ("make", "shape", "settings", "refitted"),
    [
        pytest.param(PreNormBlock, (6, 8), {"ff_dim": 10}, "block/down/kernel", marks=pytest.mark.core),
        (PreNormBlock, (6, 8), {"num_heads": 2}, "block/attention/attention_output/kernel"),
        (PreNormBlock, (6, 8), {"activation": "relu"}, "block/down/kernel"),
        (lambda: GroupedAttention(8, 4, 4), (6, 8), {"shared_heads": 2}, "block/out/kernel"),
        (lambda: ResidualConvolutions(3, 8), IMAGES, {"hidden": 5}, "block/second/kernel"),
        (lambda: Adapter(24), (6, 8), {"hidden": 16}, "block/variable"),
    ],
    ids=["units", "heads", "activation", "shared heads", "convolutions", "by hand"],
)
def test_a_refit_inside_the_block_does_better_than_carrying_over(make, shape, settings, refitted):
    model, x = around(make(), shape=shape)
    model = keras.Model(model.input, model.get_layer("block").output)
    repaired, carried, unseen = opened(model, x[:192]), Editor(model), x[192:]
    report = repaired.update("block", **settings)
    carried.update("block", **settings)
    expected = outputs(model, unseen)
    assert error(repaired.model, unseen, expected) < 0.9 * error(carried.model, unseen, expected)
    assert refitted in report.refitted and not report.new
    said = float(report.notes[0].partition("differ by ")[2].partition("%")[0]) / 100
    assert said == pytest.approx(error(repaired.model, unseen, expected) ** 0.5, rel=0.3)


@pytest.mark.parametrize("between", [[], [layers.LayerNormalization]], ids=["next", "past a layer"])
def test_a_narrowed_block_makes_up_for_the_error_of_the_one_before(between):
    """The last block loses two units too, and has enough others to give back much of what the first loses."""
    last = GatedFeedForward(8, 72, "own")
    model, x = around(GatedFeedForward(8, 8), *(each() for each in between), last)
    model = keras.Model(model.input, last.output)
    both, first, expected = opened(model, x[:192]), opened(model, x[:192]), outputs(model, x[192:])
    with both.batch():
        both.update("block", ff_dim=4)
        both.update(last.name, ff_dim=70)
    first.update("block", ff_dim=4)
    assert error(both.model, x[192:], expected) < 0.8 * error(first.model, x[192:], expected)


def test_of_a_wide_layer_one_unit_of_each_like_pair_stays():
    model, x = around(block := PreNormBlock(1, 1100), shape=(16, 48))
    for weight in (block.up.kernel, block.up.bias):
        weight.assign(np.repeat(ops.convert_to_numpy(weight)[..., ::2], 2, axis=-1))
    editor = opened(model, x)
    editor.update("block", ff_dim=550)
    assert len(np.unique(ops.convert_to_numpy(editor.model.get_layer("block").up.bias))) > 510


def test_a_layer_by_hand_follows_the_width_of_its_input_and_keeps_its_best_units():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(8, name="first"), Linear(name="own"), layers.Dense(2)])
    x = np.random.default_rng(0).standard_normal((128, 5)).astype("float32")
    silence(model.get_layer("own").w, 0, [0, 1])
    silence(model.get_layer("first").kernel, 1, [0, 1])
    silence(model.layers[-1].kernel, 0, [0, 2, 4])
    editor = Editor(model)
    for name, units in [("first", 6), ("own", 5), ("first", 12)]:
        assert not editor.update(name, units=units).new
        assert_allclose(outputs(editor.model, x), outputs(model, x), atol=1e-4)


def test_a_setting_that_repeats_the_width_of_the_input_follows_it():
    model, x = around(layers.Dense(8), GatedFeedForward(8, 8), GatedFeedForward(8, 5))
    editor = Editor(model)
    report = editor.update("block", units=12)
    assert 'A setting follows the new width of the input: "block_2", "block_3".' in report.notes
    assert tuple(editor.model.get_layer("block_2").down.kernel.shape) == (8, 12)
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=2e-5)


def test_a_block_that_takes_no_noise_is_tried_on_the_data():
    class Positioned(GatedFeedForward):
        def __init__(self, ff_dim):
            super().__init__(8, ff_dim, name="block")
            self.positions = ops.reshape(ops.arange(6, dtype="float32"), (6, 1))

        def build(self, shape):
            self.up.build(shape)
            self.down.build((*shape[:-1], self.ff_dim))

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return super().call(x + self.positions)

    model = keras.Sequential([keras.Input((None, 8)), Positioned(6)])
    x = np.random.default_rng(0).standard_normal((8, 6, 8)).astype("float32")
    editor = opened(model, x)
    assert not editor.update("block", ff_dim=9).new
    assert_allclose(outputs(editor.model, x), outputs(model, x), atol=2e-5)


def test_the_report_says_so_where_widening_cannot_keep_the_outputs():
    class Normalised(layers.Layer):
        def __init__(self, hidden):
            super().__init__()
            self.steps = keras.Sequential([layers.Dense(hidden), layers.LayerNormalization(), layers.Dense(8)])

        def call(self, x):
            return self.steps(x)

    model, _ = around(Normalised(6))
    report = Editor(model).update("block", hidden=12)
    assert 'on random inputs: the outputs of "block" differ by' in report.notes[0]
    assert report.notes[1].startswith("The function changed") and not report.new


def test_moments_follow_their_units_and_undo_is_exact():
    model, x = around(GatedFeedForward(8, 3))
    editor = Editor(model, data=(x, np.zeros((256, 6, 3), "float32")))
    editor.compile(optimizer="adam", loss="mse", run_eagerly=True)
    editor.fit(batch_size=256, verbose=0)

    def momentum():
        return next(ops.convert_to_numpy(v) for v in editor.model.optimizer.variables if "up_kernel_momentum" in v.path)

    weights, before = editor.model.get_weights(), momentum()
    editor.update("block", ff_dim=5)
    assert_array_equal(momentum()[:, [0, 1, 2, 5, 6, 7]], before)
    assert before.all() and not momentum()[:, [3, 4, 8, 9]].any()
    editor.undo()
    for one, other in zip(editor.model.get_weights(), weights, strict=True):
        assert_array_equal(one, other)
