"""`find`, and `update` and `insert` on lists of layers."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, mlp, nested, residual, same, values
from numpy.testing import assert_allclose

from regraft import EditError, Editor

X = np.random.default_rng(0).standard_normal((6, 64)).astype("float32")


class Wide(layers.Conv2D):
    pass


class Block(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.ffn = layers.Dense(8, "relu", name="ffn")

    def call(self, x):
        return x + self.ffn(x)


def with_each_form_of(activation):
    keras.utils.set_random_seed(0)
    is_relu = activation == "relu"
    inner = [layers.Conv2D(3, 1, name="conv_inner"), layers.Activation(activation, name="act")]
    x = layers.Reshape((8, 8, 1), name="image")(pixels := keras.Input((64,), name="pixels"))
    x = keras.Sequential(inner, name="body")(Wide(2, 3, activation=activation, name="conv")(x))
    x = layers.SeparableConv2D(2, 3, name="separable")(x)
    x = (layers.ReLU(name="rectifier") if is_relu else layers.Activation(activation))(x)
    x = layers.TimeDistributed(layers.Dense(2, activation), name="steps")(x)
    x = keras.ops.relu(layers.Dense(4, name="dense")(x)) if is_relu else layers.Dense(4, activation)(x)
    x = layers.ReLU(negative_slope=0.5, name="leaky")(layers.Dense(8, name="last")(layers.Flatten(name="flat")(x)))
    return keras.Model(pixels, layers.Dense(2, "tanh", name="out")(x))


def test_find_goes_by_glob_class_and_name_of_class():
    editor = Editor(with_each_form_of("relu"))
    assert editor.find() == editor.layers
    assert editor.find("conv*") == editor.find(type=layers.Conv2D) == editor.find(type="Conv2D")
    assert editor.find("conv*") == ["conv", "body/conv_inner"]
    assert editor.find(type="*Conv2D") == ["conv", "body/conv_inner", "separable"]
    assert editor.find("body/*", type=("Conv2D", layers.Activation)) == ["body/conv_inner", "body/act"]
    assert editor.find(type=keras.Model) == editor.find(type="Sequential") == ["body"]
    assert editor.find("Conv*") == editor.find(type="LSTM") == []


def test_find_sees_sublayers_and_an_open_batch():
    editor = Editor(keras.Sequential([keras.Input((8,)), Block(name="block")]))
    assert editor.find(type=layers.Dense) == editor.find("ffn") == ["block/ffn"]
    assert editor.find(type="relu") == []  # Only a block's own activation can be updated.
    with editor.batch():
        editor.insert(layers.Dense(2, name="out"))
        assert editor.find(type="Dense") == ["block/ffn", "out"]


def test_every_relu_becomes_gelu_in_one_step():
    editor, expected = Editor(with_each_form_of("relu"), repair=False), with_each_form_of("gelu")
    expected.set_weights(editor.model.get_weights())
    before, names = editor.config, editor.layers
    report = editor.update(editor.find(type="relu"), activation="gelu")
    assert editor.layers == names and not report.new
    assert_allclose(editor.predict(X), array(expected(X)), atol=1e-5)
    editor.undo()
    assert editor.config == before


def test_tied_layers_with_the_same_width_are_resized_once():
    editor = Editor(residual(), seed=0)
    alone = editor.fork()
    report = editor.update(["stem", "b", "stem"], units=8)
    alone.update("stem", units=8)
    assert editor.model.get_layer("add").output.shape == (None, 8)
    assert same(values(editor.model), values(alone.model))
    assert (report.params_before, report.params_after) == (1754, 65 * 8 + 9 * 16 + 17 * 8 + 9 * 10)


def test_dropout_after_each_convolution_is_one_step():
    editor, reports = Editor(with_each_form_of("relu")), []
    editor.observe(lambda change: reports.append(change.new), "last_report")
    before, names = editor.predict(X), editor.layers
    report = editor.insert(layers.Dropout(0.1), after=editor.find(type="*Conv2D"))
    assert reports == [report]
    following = [editor.layers[editor.layers.index(name) + 1] for name in ("conv", "body/conv_inner", "separable")]
    assert following == editor.find(type="Dropout") == ["dropout", "body/dropout_1", "dropout_2"]
    assert_allclose(editor.predict(X), before, atol=1e-6)
    editor.undo()
    assert editor.layers == names


@pytest.mark.core
@pytest.mark.parametrize("seed", [None, 3])
def test_each_inserted_layer_has_its_own_randomness(seed):
    editor = Editor(mlp(), repair=False)
    editor.insert(layers.Dropout(0.5, seed=seed, name="drop"), after=["hidden_1", "hidden_2"])
    initializer = keras.initializers.HeNormal(seed)
    editor.insert(layers.Dense(16, kernel_initializer=initializer, name="extra"), before=["hidden_3", "out"])
    part = editor.model.get_layer
    assert not same(*([array(part(name)(np.ones((8, 16)), training=True))] for name in ("drop", "drop_1")))
    assert not same(*([array(part(name).kernel)] for name in ("extra", "extra_1")))


@pytest.mark.parametrize("wrap", [lambda dense: dense, lambda dense: keras.Sequential([keras.Input((16,)), dense])])
def test_a_built_layer_brings_a_copy_of_its_weights_to_each_place(wrap):
    editor, dense = Editor(mlp()), layers.Dense(16)
    dense.build((None, 16))
    (layer := wrap(dense)).name = "extra"
    report = editor.insert(layer, after=("hidden_1", "hidden_2"))
    one, other = (editor.model.get_layer(name) for name in ("extra", "extra_1"))
    assert report.params_after - report.params_before == 2 * 17 * 16
    one.weights[0].assign(one.weights[0] * 0)
    assert same(values(other), values(dense)) and array(dense.kernel).any()


def test_lists_name_edges_in_pairs_and_reach_into_nested_models():
    editor = Editor(residual())
    editor.insert(layers.Identity(name="on"), after=["stem", "b"], before="add")
    editor.insert(layers.Identity(name="to"), after=["stem", "a"], before=["a", "b"])
    feeds = {layer.name: layer.input for layer in editor.model.layers[1:]}
    output = {layer.name: layer.output for layer in editor.model.layers}
    assert feeds["add"][0] is output["on"] and feeds["add"][1] is output["on_1"]
    assert feeds["a"] is output["to"] and feeds["b"] is output["to_1"]

    editor = Editor(nested())
    editor.update(editor.find("block/*", type="Dense"), use_bias=False)
    assert [len(layer.weights) for layer in editor.model.get_layer("block").layers] == [0, 1, 1]


def test_a_preview_and_a_batch_take_lists(few):
    editor, hidden = Editor(mlp(), few, seed=0), ["hidden_1", "hidden_2"]
    before = editor.config
    preview = editor.preview.update(hidden, units=8)
    inserted = editor.preview.insert(layers.Dense(16), after=hidden)
    assert editor.config == before and preview.after["loss"] != preview.before["loss"]
    assert inserted.params_after - inserted.params_before == 2 * 17 * 16
    with editor.batch() as result:
        assert "batch ends" in editor.update(hidden, units=8).notes[0]
        with pytest.raises(EditError, match='no layer "nothing"'):
            editor.update([*hidden, "nothing"], units=4)
    assert (result.report.params_after, result.report.refitted) == (preview.params_after, preview.refitted)


def test_the_script_repeats_them_bit_for_bit(few):
    editor, fresh = (Editor(with_each_form_of("relu"), (few[0], few[0][:, :2]), seed=0) for _ in range(2))
    fresh.rename(*fresh.find(type="Relu"), *editor.find(type="Relu"))  # Keras numbers operations.
    editor.update(editor.find(type="relu"), activation="gelu")
    editor.insert(layers.Dropout(0.2, seed=1), after=editor.find(type="Conv2D"))
    editor.insert(layers.Dense(5, "tanh", name="extra"), before=["dense", "out"])
    exec(editor.script(), {"editor": fresh})
    assert fresh.find(type="D*") == editor.find(type="D*")
    assert same(*([array(each) for each in one.model.variables] for one in (fresh, editor)))


REFUSED = {
    "list of layers is empty": lambda editor: editor.update(editor.find("conv*"), filters=3),
    "nothing has matched": lambda editor: editor.insert(layers.Dropout(0.1), after=[]),
    "is empty": lambda editor: editor.preview.insert(layers.Dropout(0.1), before=()),
    'no layer "hidden_9"': lambda editor: editor.insert(layers.Dropout(0.1), after=["hidden_1", "hidden_9"]),
    "one pair for each": lambda editor: editor.insert(layers.ReLU(), after=["pixels"], before=["hidden_1", "out"]),
    "inputs= is for one place": lambda editor: editor.insert(layers.Add(), after=["hidden_1", "out"], inputs="pixels"),
    'already a layer "out"': lambda editor: editor.insert(layers.ReLU(name="out"), after=["hidden_1", "hidden_2"]),
    "as text, but this is a int": lambda editor: editor.update(["hidden_1", 2], units=3),
    '"pixels".* no setting "units"': lambda editor: editor.update(["hidden_1", "pixels"], units=3),
    "rectifier.*gleu": lambda editor: editor.update(["rectifier"], activation="gleu"),
    "A class goes in type=": lambda editor: editor.find(layers.Dense),
    "a type is a class": lambda editor: editor.find(type=3),
}


@pytest.mark.parametrize(("cause", "edit"), REFUSED.items(), ids=REFUSED)
def test_a_refusal_names_its_cause_and_changes_nothing(cause, edit):
    editor = Editor(mlp())
    editor.insert(layers.ReLU(name="rectifier"), after="hidden_3")
    before = editor.config
    with pytest.raises(EditError, match=cause):
        edit(editor)
    assert editor.config == before
