"""Inserted layers and larger kernels start by changing nothing."""

import keras
import numpy as np
import pytest
import zoo
from keras import layers
from models import array
from zoo import IMAGE, SEQUENCE, chain, conv, dense, difference, inputs_for, outputs, says_changed

from regraft import Editor


def mlp():
    return chain((5,), dense(6, "a"), layers.Dropout(0.5, name="drop"), dense(6, "b", "tanh"))


def cnn():
    return chain(IMAGE, conv(4, "a"), layers.MaxPooling2D(2, name="pool"), conv(4, "b", activation=None))


def lstm():
    return chain(SEQUENCE, layers.LSTM(4, return_sequences=True, name="a"), layers.LSTM(3, name="b"))


def stack():
    return keras.Sequential([conv(6, "c", activation=None), layers.BatchNormalization(), layers.ReLU()])


IDENTITIES = {
    "dense": (mlp, "a", lambda: dense(6, "new")),
    "wider dense, after dropout": (mlp, "drop", lambda: dense(9, "new")),
    "linear dense": (mlp, "b", lambda: dense(6, "new", None)),
    "prelu": (mlp, "b", layers.PReLU),
    "batch norm": (mlp, "b", layers.BatchNormalization),
    "bare batch norm": (cnn, "b", lambda: layers.BatchNormalization(center=False, scale=False)),
    "conv": (cnn, "pool", lambda: conv(4, "new")),
    "wider conv, even kernel": (cnn, "a", lambda: conv(7, "new", 4)),
    "dilated conv": (cnn, "a", lambda: conv(4, "new", dilation_rate=2)),
    "wider conv before flatten": (cnn, "b", lambda: conv(6, "new", activation=None)),
    "grouped conv": (cnn, "a", lambda: conv(4, "new", groups=2)),
    "depthwise": (cnn, "a", lambda: layers.DepthwiseConv2D(3, padding="same", depth_multiplier=2)),
    "separable": (cnn, "a", lambda: layers.SeparableConv2D(6, 3, padding="same", depth_multiplier=2)),
    "transposed": (cnn, "a", lambda: layers.Conv2DTranspose(5, 4, padding="same")),
    "a model": (cnn, "a", stack),
    "causal conv": (lstm, "a", lambda: layers.Conv1D(4, 3, padding="causal")),
    "time distributed": (lstm, "a", lambda: layers.TimeDistributed(layers.Dense(5))),
    "in a residual network": (zoo.resnet, "one_relu", lambda: conv(6, "new")),
    "in a transformer": (zoo.transformer, "expand", lambda: dense(12, "new")),
    "in a model that is called twice": (zoo.siamese, "tower/a", lambda: dense(8, "new")),
}


@pytest.mark.parametrize("case", IDENTITIES)
def test_an_inserted_layer_starts_as_the_identity(case):
    make, after, layer = IDENTITIES[case]
    model = make()
    x, editor = inputs_for(model), Editor(model)
    report = editor.insert(layer(), after=after)
    assert report.new and not (report.refitted or says_changed(report))
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5


def test_an_inserted_batch_normalization_is_set_from_the_data_so_training_mode_agrees():
    model = cnn()
    x = inputs_for(model, 256) * 3 + 2
    editor = Editor(model, (x,))
    editor.insert(layers.BatchNormalization(name="norm"), after="b")
    features = array(keras.Model(model.input, model.get_layer("b").output)(x))
    np.testing.assert_allclose(array(editor.model.get_layer("norm").moving_mean), features.mean((0, 1, 2)), rtol=1e-3)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5
    assert difference(array(editor.model(x, training=True)), outputs(model, x)) < 1e-4


@pytest.mark.parametrize("layer", [lambda: dense(6, "new"), lambda: layers.LayerNormalization(name="new")])
def test_where_there_is_no_identity_the_report_says_so_and_the_next_layer_is_refitted(layer):
    model = mlp()
    x = inputs_for(model, 256)
    editor, plain = Editor(model, (x,)), Editor(model)
    report = editor.insert(layer(), after="b")
    plain.insert(layer(), after="b")
    assert report.refitted == ("out/kernel", "out/bias")
    assert 'The function changed: "new"' in "".join(report.notes)
    errors = [np.square(outputs(each.model, x) - outputs(model, x)).mean() for each in (editor, plain)]
    assert errors[0] < errors[1] / 2


def test_a_new_residual_branch_starts_at_zero_and_learns():
    model = cnn()
    x = inputs_for(model, 64)
    editor = Editor(model, (x, np.ones((64, 4), "float32") * 2))
    with editor.batch() as result:
        editor.insert(conv(3, "in"), inputs="a")
        editor.insert(conv(4, "back", activation=None), inputs="in")
        editor.insert(layers.Add(name="add"), after="a", inputs=["a", "back"])
    assert not says_changed(result.report)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5
    start = array(editor.model.get_layer("in").kernel)
    editor.fit(verbose=0)
    assert np.mean(start != array(editor.model.get_layer("in").kernel)) > 0.5


@pytest.mark.parametrize("inputs", [["b", "a"], ["a", "b"]])
def test_a_concatenated_skip_connection_starts_unused(inputs):
    model = mlp()
    x, editor = inputs_for(model), Editor(model)
    report = editor.insert(layers.Concatenate(), after="b", inputs=inputs)
    assert report.resized == ("out/kernel",) and not says_changed(report)
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5


@pytest.mark.parametrize(("old", "new"), [(3, 5), (1, 3), (2, 3), (3, 4), (3, (5, 6))])
@pytest.mark.parametrize(
    "layer",
    [
        lambda size: conv(3, "a", size),
        lambda size: conv(3, "a", size, strides=2),
        lambda size: conv(3, "a", size, dilation_rate=3),
        lambda size: layers.DepthwiseConv2D(size, padding="same", name="a"),
        lambda size: layers.Conv2DTranspose(3, size, strides=2, padding="same", name="a"),
    ],
    ids=["plain", "strided", "dilated", "depthwise", "transposed"],
)
def test_a_larger_kernel_keeps_the_function_or_the_report_says_that_it_does_not(layer, old, new, request):
    model = chain((8, 7, 2), layer(old))
    x, editor = inputs_for(model), Editor(model)
    report = editor.update("a", kernel_size=new)
    assert report.resized == ("a/kernel",)
    assert (difference(outputs(editor.model, x), outputs(model, x)) > 1e-5) == says_changed(report)
    assert not says_changed(report) or "dilated" in request.node.name


def test_a_larger_kernel_without_padding_gives_the_middle_of_the_old_output():
    model = chain(IMAGE, conv(3, "a", padding="valid"), layers.GlobalAveragePooling2D())
    x, editor = inputs_for(model), Editor(model)
    assert says_changed(editor.update("a", kernel_size=5))
    got, old = (array(each.get_layer("a")(x)) for each in (editor.model, model))
    np.testing.assert_allclose(got, old[:, 1:-1, 1:-1], atol=1e-5)


def test_without_repair_an_inserted_layer_is_drawn():
    editor = Editor(mlp(), repair=False)
    editor.insert(dense(6, "new"), after="a")
    assert np.count_nonzero(array(editor.model.get_layer("new").kernel)) == 36
