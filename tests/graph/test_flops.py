import keras
import pytest
from keras import layers
from models import nested
from page import layers_on_screen

from regraft import Editor


def flops(model):
    return {path: layer["flops"] for path, layer in layers_on_screen(Editor(model, copy=False)).items()}


def flops_on(shapes, call):
    inputs = [keras.Input(shape) for shape in shapes]
    return list(flops(keras.Model(inputs, call(*inputs))).values())[-1]


class Dense(layers.Layer):
    def call(self, x):
        return x

    def compute_output_shape(self, shape):
        return shape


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
    "unknown length": (lambda: layers.LSTM(4), (None, 3), None),
    "unknown image size": (lambda: layers.Conv2D(4, 3), (None, None, 3), None),
    "the user's class under Keras' name": (lambda: Dense(), (3,), None),
    "the user's class in a wrapper": (lambda: layers.TimeDistributed(Dense()), (5, 3), None),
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
