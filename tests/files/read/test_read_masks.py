"""A mask in a file from Keras 2 changes outputs and the loss as it did there, at padded steps too."""

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from old_models import scramble

from regraft import Editor, FormatError, read_model

k = pytest.importorskip("tf_keras")
tf = pytest.importorskip("tensorflow")
L = k.layers
pytestmark = pytest.mark.filterwarnings("ignore")

IDS = np.int32([[1, 2, 0, 0], [0, 3, 4, 1], [2, 0, 1, 0], [0, 0, 0, 0]])
OTHER = np.int32([[1, 0, 2, 0], [4, 3, 4, 0], [2, 2, 1, 1], [0, 1, 0, 0]])
WORDS = np.stack([IDS, OTHER * (IDS > 1), OTHER], axis=1)


def embed(x=None):
    layer = L.Embedding(5, 3, mask_zero=True)
    return layer if x is None else layer(x)


def steps(kind=L.SimpleRNN):
    return kind(3, return_sequences=True, unroll=True)


def last():
    return L.SimpleRNN(2, unroll=True)


def chain(*layers):
    return k.Sequential(layers)


def graph(function, shape):
    x = k.Input(shape)
    return k.Model(x, function(x))


def merged(kind):
    def build(a, b):
        both, one = kind()([embed(a), embed(b)]), kind()([embed(a), L.Embedding(5, 3)(b)])
        return [last()(both), L.Flatten()(both), last()(one), L.Flatten()(one)]

    return build


def siamese(a, b):
    encoder = chain(steps(), last())
    return L.Subtract()([encoder(embed(a)), encoder(embed(b))])


def attention(a, b):
    x, y, shared = embed(a), embed(b), L.MultiHeadAttention(2, 2)
    own = shared(shared(x, x, use_causal_mask=True), y)
    return [L.Flatten()(own), last()(own), last()(x), L.GlobalAveragePooling1D()(L.Add()([x, own]))]


def own_classes(library, ops):
    class Words(library.layers.Layer):
        def build(self, shape):
            self.rows = self.add_weight(name="rows", shape=(3,))

        def call(self, x):
            return ops.expand_dims(ops.cast(x, "float32"), -1) * self.rows

        def compute_mask(self, x, mask=None):
            return x > 1

    class Total(library.layers.Layer):
        def call(self, x, mask=None):
            return x[:, 0] if mask is None else ops.einsum("bt,btf->bf", ops.cast(mask, "float32"), x)

        def compute_mask(self, x, mask=None):
            return None

    class Pool(library.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.inner = library.layers.GlobalAveragePooling1D()

        def call(self, x):
            return self.inner(x)

    return {each.__name__: each for each in (Words, Total, Pool)}


OLD = own_classes(k, tf)
CASES = {
    **{kind: merged(getattr(L, kind)) for kind in ("Add", "Multiply", "Maximum", "Average", "Concatenate")},
    "joined in time": lambda a, b: last()(L.Concatenate(axis=1)([embed(a), embed(b)])),
    "into a model": lambda a, b: chain(steps(L.LSTM), L.Dense(3), last())(embed(a)),
    "into a model, once lost": lambda a, b: graph(lambda x: chain(last())(x), (4, 3))(steps()(embed(a))),
    "out of a model": lambda a, b: last()(steps()(chain(k.Input((4,)), embed(), steps())(a))),
    "through a model": lambda a, b: last()(graph(lambda x: L.Add()([x, L.Dense(3)(x)]), (4, 3))(embed(a))),
    "siamese": siamese,
    "dropped by an operation": lambda a, b: [last()(tf.nn.relu(embed(a))), last()(tf.concat([embed(a), embed(b)], -1))],
    "dropped by a layer": lambda a, b: [last()(L.Rescaling(2.0)(embed(a))), last()(L.Normalization()(embed(b)))],
    "past hard_sigmoid": lambda a, b: last()(L.Activation("hard_sigmoid")(embed(a))),
    "named in a call": lambda a, b: last()(steps()(L.Embedding(5, 3)(a), mask=b > 0)),
    "attention": attention,
    "tagger": lambda a, b: L.Dense(2, name="tags")(L.Bidirectional(steps(L.GRU))(embed(a))),
    "tagger by steps": lambda a, b: [L.TimeDistributed(L.Dense(2))(y := steps()(embed(a))), last()(y), y],
    "own layers": lambda a, b: [each()(steps()(OLD["Words"]()(a))) for each in (OLD["Total"], OLD["Pool"], last)],
}
DOCUMENTS = {
    "embedding by steps": lambda x: last()(L.TimeDistributed(last())(L.TimeDistributed(embed())(x))),
    "model by steps": lambda x: last()(L.TimeDistributed(chain(k.Input((4,)), embed(), steps(), last()))(x)),
    "mask into a model by steps": lambda x: last()(L.TimeDistributed(chain(L.Dense(3), last()))(embed(x))),
}


def old_model(name):
    if name in DOCUMENTS:
        return scramble(graph(DOCUMENTS[name], (3, 4))), WORDS
    inputs = [k.Input((4,), dtype="int32"), k.Input((4,), dtype="int32")]
    outputs = CASES[name](*inputs)
    used = [each for each in inputs if each.node.layer.outbound_nodes]
    return scramble(k.Model(used, outputs)), [IDS, OTHER] if len(used) > 1 else IDS


def assert_same(found, expected):
    for one, other in zip(keras.tree.flatten(found), tf.nest.flatten(expected), strict=True):
        assert_allclose(keras.ops.convert_to_numpy(one), other, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [*CASES, *DOCUMENTS])
def test_outputs_and_loss_are_those_of_keras_2_and_stay_so_in_stock_keras(name, tmp_path):
    (old, x), own = old_model(name), own_classes(keras, keras.ops)
    old.compile("sgd", dict.fromkeys(old.output_names, "mse"), run_eagerly=True)
    old.save(tmp_path / "old.h5")
    expected = old(x)
    y = tf.nest.map_structure(lambda each: np.ones(each.shape, "float32"), expected)
    rows = tf.nest.map_structure(lambda each: each[:3], (x, y))  # The mean of the last is NaN.
    with Editor(tmp_path / "old.h5", custom_objects=own) as editor:
        editor.export(tmp_path / "new.keras")
    for model in (
        read_model(tmp_path / "old.h5", custom_objects=own),
        keras.saving.load_model(tmp_path / "new.keras", own),
    ):
        assert_same(model(x), expected)
        model.run_eagerly = True
        loss = model.test_on_batch(*rows, return_dict=True)["loss"]
        assert loss == pytest.approx(old.test_on_batch(*rows, return_dict=True)["loss"], rel=1e-4)


@pytest.mark.parametrize("name", ["into a model", "model by steps"])
def test_a_sequential_that_is_rewired_finds_its_weights_in_a_keras_file(name, tmp_path):
    old, x = old_model(name)
    old.save(tmp_path / "old.keras")
    assert_same(read_model(tmp_path / "old.keras")(x), old(x))


def test_a_tagger_is_widened_and_trains_on_true_steps_only(tmp_path):
    old, x = old_model("tagger")
    old.compile(k.optimizers.SGD(0.1), "mse")
    old.save(tmp_path / "old.h5")
    y = np.ones((4, 4, 2), "float32")
    with Editor(tmp_path / "old.h5", data=(x, y)) as editor:
        assert editor.model.output_names == ["tags"]
        for each in (editor, old):
            each.fit(*([] if each is editor else [x, y]), epochs=3, verbose=0)
        assert_same(editor.predict(x), old(x))
        editor.update(old.layers[1].name, output_dim=5)
        assert_same(editor.predict(x), old(x))


def test_attention_from_before_it_took_notice_of_masks(tmp_path):
    def build(mask_zero):
        return scramble(
            graph(lambda x: last()(L.MultiHeadAttention(1, 2)(y := L.Embedding(5, 3, mask_zero=mask_zero)(x), y)), (4,))
        )

    old = build(True)
    old.save_weights(tmp_path / "w.h5")
    config = old.to_json().replace(f'"keras_version": "{k.__version__}"', '"keras_version": "2.9.0"')
    assert_same(read_model(config, weights=tmp_path / "w.h5")(IDS), build(False)(IDS))


@pytest.mark.skipif(keras.layers.SimpleRNN(1).supports_masking, reason="This Keras carries the mask by itself.")
def test_a_mask_that_cannot_be_brought_to_its_layer_is_refused():
    inner = k.Sequential([L.Reshape((4, 1)), L.Masking(), steps()], name="inner")
    with pytest.raises(FormatError, match='out of "inner" is needed'):
        read_model(graph(lambda x: last()(inner(x)), (4,)).to_json())
