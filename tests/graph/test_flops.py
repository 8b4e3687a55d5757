import keras
import numpy as np
import pytest
from keras import layers
from models import nested
from page import layers_on_screen

from regraft import Editor, transfer


def flops(model):
    return {path: layer["flops"] for path, layer in layers_on_screen(Editor(model, copy=False)).items()}


def flops_on(shapes, call):
    inputs = [keras.Input(shape) for shape in shapes]
    return [count for path, count in flops(keras.Model(inputs, call(*inputs))).items() if "/" not in path][-1]


class Dense(layers.Layer):
    def call(self, x):
        return x

    def compute_output_shape(self, shape):
        return shape


class Described(layers.Dense):
    description = "It only adds an attribute."


class Projection(layers.Layer):
    def build(self, shape):
        self.matrix = self.add_weight(shape=(4, shape[-1]))

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.matrix))

    def compute_output_shape(self, shape):
        return (*shape[:-1], 4)


class SelfAttention(layers.Layer):
    def __init__(self, hidden=8, **kwargs):
        super().__init__(**kwargs)
        self.query, self.key = layers.Dense(6, use_bias=False), layers.Dense(6, use_bias=False)
        self.feed = keras.Sequential([layers.Dense(hidden, use_bias=False), layers.Dense(3, use_bias=False)])

    def call(self, x):
        scores = keras.ops.einsum("bqd,bkd->bqk", self.query(x), self.key(x))
        return self.feed(keras.ops.matmul(scores, x))


def self_attention_flops(length, hidden=8):
    return 2 * length * (2 * 3 * 6 + length * 6 + length * 3 + 2 * 3 * hidden)


class TiedOutput(layers.Layer):
    def __init__(self, embedding, **kwargs):
        super().__init__(**kwargs)
        self.embedding = embedding

    def call(self, x):
        return keras.ops.matmul(x, keras.ops.transpose(self.embedding.embeddings))


class InBackendCode(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.head = layers.Conv1D(4, 3, use_bias=False), layers.Dense(2, use_bias=False)

    def call(self, x):
        assert keras.ops.is_tensor(x)
        return self.head(self.conv(x)[:, 0])


LSTM_STEP = 2 * (3 + 4) * 16 + 16
ONE_INPUT = {
    "dense": (lambda: layers.Dense(4), (3,), 2 * 3 * 4 + 4),
    "dense on a sequence": (lambda: layers.Dense(4, "relu", use_bias=False), (5, 3), 5 * (2 * 3 * 4 + 4)),
    "einsum": (lambda: layers.EinsumDense("abc,cde->abde", (5, 2, 4)), (5, 3), 2 * 5 * 3 * 2 * 4),
    "strided": (lambda: layers.Conv2D(4, 3, 2), (9, 9, 2), 4 * 4 * 4 * (2 * 9 * 2 + 1)),
    "grouped": (lambda: layers.Conv1D(4, 3, groups=2, use_bias=False), (7, 6), 5 * 4 * 2 * 3 * 3),
    "channels first": (lambda: layers.Conv1D(4, 3, data_format="channels_first"), (2, 7), 5 * 4 * (2 * 3 * 2 + 1)),
    "depthwise": (lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), (5, 5, 3), 9 * 6 * (2 * 9 + 1)),
    "separable": (lambda: layers.SeparableConv1D(4, 3, use_bias=False), (7, 2), 5 * 2 * (3 * 2 + 2 * 4)),
    "transposed": (lambda: layers.Conv1DTranspose(4, 3, 2, use_bias=False), (5, 2), 5 * 2 * 3 * 2 * 4),
    "lstm": (lambda: layers.LSTM(4), (5, 3), 5 * LSTM_STEP),
    "gru": (lambda: layers.GRU(4, return_sequences=True), (5, 3), 5 * (2 * (3 + 4) * 12 + 24)),
    "cell": (lambda: layers.RNN(layers.LSTMCell(4)), (5, 3), 5 * LSTM_STEP),
    "bidirectional": (lambda: layers.Bidirectional(layers.LSTM(4)), (5, 3), 2 * 5 * LSTM_STEP),
    "convolutional lstm": (lambda: layers.ConvLSTM1D(4, 1), (5, 6, 3), 5 * 6 * LSTM_STEP),
    "time distributed": (lambda: layers.TimeDistributed(layers.Conv1D(4, 3)), (2, 7, 2), 2 * 5 * 4 * (2 * 3 * 2 + 1)),
    "spectral": (lambda: layers.SpectralNormalization(layers.Dense(4)), (3,), 2 * 3 * 4 + 4),
    "batch normalization": (lambda: layers.BatchNormalization(), (5, 3), 2 * 15),
    "pooling": (lambda: layers.MaxPooling2D(3, 2), (5, 5, 2), 2 * 2 * 2 * 9),
    "global pooling": (lambda: layers.GlobalAveragePooling1D(), (5, 3), 15),
    "activation": (lambda: layers.ReLU(), (5, 3), 15),
    "operation": (lambda: keras.ops.tanh, (5, 3), 15),
    "operation with a layer's name": (lambda: lambda x: keras.ops.average(x, -1), (5, 3), 15),
    "reshaping an unknown size": (lambda: layers.Permute((2, 1)), (None, 3), 0),
    "open length": (lambda: layers.LSTM(4), (None, 3), 128 * LSTM_STEP),
    "open image size": (lambda: layers.Conv2D(4, 3, 2), (None, None, 3), 111 * 111 * 4 * (2 * 9 * 3 + 1)),
    "the user's class under Keras' name": (lambda: Dense(), (3,), 0),
    "a subclass with Keras' call": (lambda: Described(4), (3,), 2 * 3 * 4 + 4),
    "the user's own weight": (lambda: Projection(), (5, 3), 5 * 2 * 3 * 4),
    "the user's class in a wrapper": (lambda: layers.TimeDistributed(Projection()), (2, 5, 3), 10 * 2 * 3 * 4),
    "lambda": (lambda: layers.Lambda(lambda x: keras.ops.tanh(x) * 2), (5, 3), 2 * 15),
    "no rule": (lambda: keras.ops.sort, (5, 3), None),
}


@pytest.mark.parametrize(("make", "shape", "expected"), ONE_INPUT.values(), ids=ONE_INPUT)
def test_a_layer_counts_what_is_worked_out_on_paper(make, shape, expected):
    assert flops_on([shape], make()) == expected


def test_merges_count_each_further_input():
    assert flops_on([(5, 3)] * 3, lambda *inputs: layers.Add()(list(inputs))) == 2 * 15
    assert flops_on([(5, 3), (7, 3)], lambda a, b: layers.Dot(2)([a, b])) == 2 * 5 * 7 * 3


def test_attention_counts_projections_scores_and_sums():
    pairs, shapes = 5 * 7, [(5, 6), (7, 3)]
    projections = 2 * 2 * (5 * 6 * 4 + 7 * 3 * 4 + 7 * 3 * 8 + 5 * 8 * 6)
    attend = layers.MultiHeadAttention(2, key_dim=4, value_dim=8, use_bias=False)
    expected = projections + 2 * pairs * (2 * 4 + 1 + 2 * 8)
    assert flops_on(shapes, lambda query, value: attend(value=value, query=query)) == expected

    grouped = layers.GroupQueryAttention(4, num_query_heads=2, num_key_value_heads=1, use_bias=False)
    assert flops_on([(5, 6), (7, 6)], grouped) == 4 * (5 * 6 * 8 + 7 * 6 * 4) + 2 * pairs * (2 * 4 + 1 + 2 * 4)
    assert flops_on([(5, 3), (7, 3)], lambda *inputs: layers.Attention()(list(inputs))) == pairs * (2 * 3 + 1 + 2 * 3)


def test_a_nested_model_sums_its_layers_over_both_calls():
    counts, once = flops(nested()), 2 * 16 * 16 + 16
    assert (counts["block/one"], counts["block"]) == (2 * once, 4 * once)


def test_a_shared_layer_sums_calls_on_different_shapes():
    shared = layers.Dense(4, use_bias=False, name="shared")
    short, long = keras.Input((2, 3)), keras.Input((5, 3))
    assert flops(keras.Model([short, long], [shared(short), shared(long)]))["shared"] == 7 * 2 * 3 * 4


def test_resnet50_has_the_published_count():
    model = keras.applications.ResNet50(weights=None)
    assert sum(flops(model).values()) / 2 == pytest.approx(3.9e9, rel=0.01)


@pytest.mark.core
def test_a_block_counts_its_sublayers_and_the_products_between_them():
    editor = Editor(keras.Sequential([keras.Input((5, 3)), SelfAttention(name="block")]))
    report = editor.update("block", hidden=16)
    assert (report.flops_before, report.flops_after) == (self_attention_flops(5), self_attention_flops(5, 16))
    assert "not counting" not in repr(report)


@pytest.mark.core
def test_a_block_in_backend_code_counts_its_sublayers_and_the_report_says_so():
    report = Editor(keras.Sequential([keras.Input((7, 2)), InBackendCode(name="raw")])).freeze()
    assert report.flops_after == 5 * 2 * 3 * 2 * 4 + 2 * 4 * 2
    assert 'not counting all of "raw"' in repr(report)


def test_a_tied_output_counts_its_product_with_the_embedding():
    ids, embedding = keras.Input((5,), dtype="int32"), layers.Embedding(50, 4)
    assert flops(keras.Model(ids, TiedOutput(embedding, name="out")(embedding(ids))))["out"] == 2 * 5 * 4 * 50


def test_a_layer_with_no_rule_leaves_the_others_counted():
    x = keras.Input((3,))
    report = Editor(keras.Model(x, layers.Dense(4, use_bias=False)(keras.ops.sort(x)))).freeze()
    assert report.flops_after == 24
    assert 'not counting all of "sort' in repr(report)


def test_open_sizes_come_from_the_data_or_else_are_stated():
    editor = Editor(keras.Sequential([keras.Input((None, 3)), layers.MaxPooling1D(2), SelfAttention()]))
    report = editor.freeze()
    assert report.flops_after == 128 * 3 + self_attention_flops(64)
    assert "for a row of shape (128, 3)" in repr(report)

    editor.data = np.zeros((4, 10, 3), "float32"), np.zeros((4, 5, 3), "float32")
    report = editor.unfreeze()
    assert report.flops_after == 10 * 3 + self_attention_flops(5)
    assert "for a row of shape (10, 3)" in report._repr_html_()


def test_a_nested_model_with_open_sizes_counts_those_that_it_is_given():
    inner = keras.Sequential([keras.Input((None, 3)), layers.Dense(4, use_bias=False)], name="inner")
    assert flops(keras.Sequential([keras.Input((5, 3), batch_size=8), inner]))["inner"] == 5 * 2 * 3 * 4


def test_every_kind_of_report_gives_flops():
    def made():
        return keras.Sequential([keras.Input((3,)), layers.Dense(4, name="hidden"), layers.Dense(2, name="out")])

    def of(report):
        return report.flops_before, report.flops_after

    editor, narrow, wide = Editor(made()), (2 * 3 + 1) * 4 + (2 * 4 + 1) * 2, (2 * 3 + 1) * 8 + (2 * 8 + 1) * 2
    editor.checkpoint("start")
    assert of(editor.preview.update("hidden", units=8)) == (narrow, wide)
    with editor.batch() as result:
        assert of(editor.update("hidden", units=8)) == (narrow, narrow)
    assert of(result.report) == (narrow, wide)
    assert "46 → 90 (+95.7%)" in repr(result.report) and "46 → 90" in result.report._repr_html_()
    assert of(editor.undo()) == (wide, narrow)
    assert of(editor.redo()) == (narrow, wide)
    assert of(editor.rewind("start")) == (wide, narrow)
    assert of(transfer(made(), editor)) == of(transfer(editor, made())) == (narrow, narrow)


def test_a_block_that_an_edit_leaves_alone_is_not_run_to_count_it_again():
    class Counting(Projection):
        calls = 0

        def call(self, x):
            Counting.calls += 1
            return super().call(x)

    editor = Editor(keras.Sequential([keras.Input((3,)), Counting(name="own"), layers.Dense(2, name="out")]))
    editor.freeze("out")
    calls = Counting.calls
    reports = [editor.freeze(), editor.rename("own", "mine"), editor.update("out", use_bias=False), editor.undo()]
    assert [report.flops_after for report in reports] == [24 + 18, 24 + 18, 24 + 16, 24 + 18]
    assert Counting.calls == calls > 0
