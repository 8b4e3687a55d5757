"""Files from Keras 2 mean here what they meant there. The judge is tf_keras."""

import functools
import importlib
import json
import shutil

import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from old_models import inputs_for, scramble, zoo
from samples import sample

from regraft import EditError, Editor, FormatError, read_model

on_tensorflow = keras.backend.backend() == "tensorflow"
k = pytest.importorskip("tf_keras")
tf = pytest.importorskip("tensorflow")
L = k.layers
ZOO = zoo(k, tf)
pytestmark = pytest.mark.filterwarnings("ignore")


@functools.cache
def old_model(name):
    old = scramble(ZOO[name]())
    return old, inputs_for(old), old(inputs_for(old))


def assert_gives(model, x, expected, atol=2e-5):
    found, expected = keras.tree.flatten(model(x)), tf.nest.flatten(expected)
    for one, other in zip(found, expected, strict=True):
        assert_allclose(keras.ops.convert_to_numpy(one), other, atol=atol, rtol=1e-4)


def assert_same(model, old):
    assert_gives(model, inputs_for(old), old(inputs_for(old)))


def saved(old, folder, change=None, **attributes):
    """An .h5 file, whose config and attributes may be changed to those of an earlier release."""
    old.save(path := folder / "old.h5")
    with h5py.File(path, "r+") as file:
        if change:
            file.attrs["model_config"] = change(file.attrs["model_config"])
        for key, value in attributes.items():
            file.attrs[key] = file["model_weights"].attrs[key] = value
    return path


@pytest.mark.parametrize("name", ZOO)
def test_an_h5_file_predicts_as_it_did_and_is_stock_keras(name, tmp_path):
    old, x, expected = old_model(name)
    model = read_model(saved(old, tmp_path))
    assert_gives(model, x, expected)
    with Editor(model) as editor:
        editor.model.save(tmp_path / "new.keras")
    assert_gives(keras.saving.load_model(tmp_path / "new.keras"), x, expected)


@pytest.mark.parametrize("name", [name for name in ZOO if name != "operations"])  # Which Keras 2 cannot write.
def test_a_keras_file_from_keras_2(name, tmp_path):
    old, x, expected = old_model(name)
    old.save(tmp_path / "old.keras")
    assert_gives(read_model(tmp_path / "old.keras"), x, expected)


@pytest.mark.parametrize("name", ["images", "recurrent", "nested"])
@pytest.mark.parametrize("file", ["w.h5", "w.weights.h5"])
def test_json_with_weights_in_either_layout(name, file, tmp_path):
    old, x, expected = old_model(name)
    old.save_weights(tmp_path / file)
    with Editor(old.to_json(), weights=tmp_path / file) as editor:
        assert_gives(editor.model, x, expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_from_another_run_match_by_order(frozen, tmp_path):
    old, twin = scramble(ZOO["nested"]()), ZOO["nested"]()
    old.get_layer("inner").trainable = old.get_layer("inner").trainable and not frozen
    old.save_weights(tmp_path / "w.h5")
    assert_same(read_model(twin.to_json(), weights=tmp_path / "w.h5"), old)


def test_names_place_the_weights_of_a_model_that_was_partly_frozen_after_its_json(tmp_path):
    old = scramble(k.Sequential([k.Sequential([L.Dense(3, input_dim=3), L.Dense(3)])]))
    config = old.to_json()
    old.layers[0].layers[0].trainable = False
    old.save_weights(tmp_path / "w.h5")
    assert_same(read_model(config, weights=tmp_path / "w.h5"), old)


@pytest.mark.parametrize(
    "name",
    [
        "h5-mlp-hand-keypoints/keypoint_classifier.hdf5",
        "h5-lstm-traffic/lstm.h5",
        "h5-mini-xception-emotion/_mini_XCEPTION.102-0.66.hdf5",
        "h5-lenet-keras/mnist.h5",
    ],
)
def test_published_h5_files(name):
    assert_same(read_model(sample(name)), k.models.load_model(sample(name), compile=False))


def test_published_json_with_its_weights():
    config, weights = sample("json-lenet/topology.json"), sample("weights-only-lenet/weights.h5")
    old = k.models.model_from_json(config.read_text(encoding="utf-8"))
    old.load_weights(weights)
    assert_same(read_model(config, weights=weights), old)


def test_published_json_that_was_encoded_twice(tmp_path):
    path = sample("json-bilstm-double-encoded/RNN_keras2.json")
    old = k.models.model_from_json(json.loads(path.read_bytes()).replace("500", "6"))
    old.save_weights(tmp_path / "w.h5")
    assert_same(read_model(path.read_text(encoding="utf-8").replace("500", "6"), weights=tmp_path / "w.h5"), old)


def test_published_bare_config_with_channels_first(tmp_path):
    path = sample("json-connect4-two-heads/model_best_config.json")
    old = k.Model.from_config(json.loads(path.read_bytes()))
    old.save_weights(tmp_path / "w.h5")
    x = inputs_for(old)
    # XLA runs channels_first on any CPU.
    expected = tf.function(old, jit_compile=True)(x)
    model = read_model(path, weights=tmp_path / "w.h5")
    assert_gives(tf.function(model, jit_compile=True) if on_tensorflow else model, x, expected)


def test_a_gru_from_before_reset_after(tmp_path):
    old = scramble(k.Sequential([L.GRU(3, reset_after=False, input_shape=(4, 2))]))
    path = saved(old, tmp_path, lambda text: text.replace(', "reset_after": false', ""))
    assert b"reset_after" not in h5py.File(path).attrs["model_config"].encode()
    assert_same(read_model(path), old)


def test_the_user_hears_that_weights_were_scaled(tmp_path):
    old = k.Sequential([L.LSTM(2, recurrent_activation="hard_sigmoid", input_shape=(3, 2), name="gated")])
    with pytest.warns(UserWarning, match='"gated" used the hard_sigmoid .* multiplied by 1.2'):
        read_model(saved(old, tmp_path))
    with pytest.warns(UserWarning, match="as weights="):
        read_model(old.to_json())


@pytest.mark.parametrize("file", ["new.weights.h5", "new.keras", "new.h5"])
def test_weights_that_were_converted_are_not_scaled_again(file, tmp_path):
    old = scramble(k.Sequential([L.LSTM(2, recurrent_activation="hard_sigmoid", input_shape=(3, 2))]))
    model = read_model(saved(old, tmp_path))
    (model.save_weights if "weights" in file else model.save)(tmp_path / file)
    assert_same(read_model(old.to_json(), weights=tmp_path / file), old)


def test_the_optimizer_state_of_scaled_weights_is_scaled_too(tmp_path):
    old = scramble(k.Sequential([L.Dense(2, "hard_sigmoid", input_dim=3)]))
    old.compile("adam", "mse", run_eagerly=True)
    x, y = inputs_for(old), np.ones((3, 2))
    old.train_on_batch(x, y)
    model = read_model(saved(old, tmp_path))
    model.run_eagerly = True
    for each in (old, model):
        each.train_on_batch(x, y)
    # A weight that is 1.2 times as large has gradients that are 1.2 times as small.
    assert_allclose(model.optimizer.variables[2].numpy() * 1.2, old.optimizer.variables[1].numpy(), rtol=1e-3)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers(kind, tmp_path):
    cudnn = importlib.import_module(f"tf_keras.src.layers.rnn.cudnn_{kind.lower()}")
    fast = getattr(cudnn, f"CuDNN{kind}")
    old = scramble(k.Sequential([L.Bidirectional(fast(3, return_sequences=True), input_shape=(4, 2)), fast(2)]))
    path = saved(old, tmp_path)
    plain = getattr(L, kind)
    twin = k.Sequential([L.Bidirectional(plain(3, return_sequences=True), input_shape=(4, 2)), plain(2)])
    twin.load_weights(path)
    assert_same(read_model(path), twin)


def test_kernels_from_theano_are_turned_round(tmp_path):
    old = scramble(k.Sequential([L.Conv1D(1, 3, use_bias=False, input_shape=(6, 1))]))
    x = inputs_for(old, rows=1)
    convolved = np.convolve(x.ravel(), old.get_weights()[0].ravel(), mode="valid")
    assert_gives(read_model(saved(old, tmp_path, backend="theano")), x, convolved.reshape(1, 4, 1))


def test_bilinear_upsampling_from_tensorflow_1(tmp_path):
    old = k.Sequential([L.UpSampling2D((4, 2), interpolation="bilinear", input_shape=(3, 3, 2))])
    x = inputs_for(old)
    expected = tf.compat.v1.image.resize_bilinear(x, (12, 6))
    assert_gives(read_model(saved(old, tmp_path, keras_version="2.2.4")), x, expected)


def test_graph_nodes_from_tensorflow_2_0(tmp_path):
    def node(op, source, **constants):
        config = {"name": op, "node_def": {"op": op, "attr": {"T": {"type": "DT_FLOAT"}}}, "constants": constants}
        return {
            "class_name": "TensorFlowOpLayer",
            "name": op,
            "config": config,
            "inbound_nodes": [[[source, 0, 0, {}]]],
        }

    first = {"class_name": "InputLayer", "name": "x", "config": {"batch_input_shape": [None, 2]}, "inbound_nodes": []}
    layers = [first, node("Sub", "x", **{"0": 1.0}), node("Relu", "Sub")]
    model = read_model({"layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [["Relu", 0, 0]]})
    assert_gives(model, np.float32([[0.25, 3]]), np.float32([[0.75, 0]]))


OPTIMIZERS = {
    "adam": lambda: k.optimizers.Adam(0.01, amsgrad=True),
    "rmsprop": lambda: k.optimizers.RMSprop(0.01, momentum=0.5, centered=True),
    "ftrl": lambda: k.optimizers.Ftrl(0.1),
    "old ftrl": lambda: k.optimizers.legacy.Ftrl(0.1),
    "adafactor": lambda: k.optimizers.Adafactor(0.1),
    "old adam": lambda: k.optimizers.legacy.Adam(0.01, decay=0.3),
    "old sgd": lambda: k.optimizers.legacy.SGD(0.1, momentum=0.9, nesterov=True),
}


@pytest.mark.parametrize(("optimizer", "file"), [*((each, "m.h5") for each in OPTIMIZERS), ("adam", "m.keras")])
def test_training_goes_on_as_it_would_have(optimizer, file, tmp_path):
    old = scramble(k.Sequential([L.Dense(3, "tanh", input_dim=3), L.Dense(3)]))
    loss = k.losses.SparseCategoricalCrossentropy(from_logits=True)
    old.compile(OPTIMIZERS[optimizer](), loss, metrics=["accuracy", k.metrics.SparseTopKCategoricalAccuracy(2)])
    old.run_eagerly = True
    x, y = inputs_for(old), np.arange(3)
    for _ in range(3):
        old.train_on_batch(x, y)
    old.save(tmp_path / file)
    model = read_model(tmp_path / file)
    model.run_eagerly = True
    assert model.train_on_batch(x, y, return_dict=True) == pytest.approx(old.train_on_batch(x, y, return_dict=True))
    for ours, theirs in zip(model.get_weights(), old.get_weights(), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_every_output_keeps_its_loss_and_metrics(tmp_path):
    x = k.Input((3,))
    old = k.Model(x, [L.Dense(1, name="head/a")(x), L.Dense(1, name="b")(x)])
    old.compile("sgd", {"head/a": "mse", "b": "mae"}, loss_weights={"head/a": 3, "b": 1}, metrics=["mae"])
    x, y = inputs_for(old), [np.ones((3, 1)), np.zeros((3, 1))]
    expected = old.test_on_batch(x, y, return_dict=True)
    found = read_model(saved(old, tmp_path)).test_on_batch(x, y, return_dict=True)
    assert found == pytest.approx({key.replace("/", "_"): value for key, value in expected.items()}, rel=1e-5)


def assert_asks_for_a_loss(path, old, cause):
    """No loss is inferred in the place of the file's."""
    x = inputs_for(old)
    y = np.ones(old(x).shape, "float32")
    with Editor(path, data=(x, y), validation_data=(x, y)) as editor:
        editor.save(path.with_suffix(".regraft"))
        for attempt in (editor.fit, editor.evaluate, Editor(path.with_suffix(".regraft"), (x, y)).fit):
            with pytest.raises(EditError, match=cause):
                attempt()
        editor.insert(keras.layers.Dropout(0.1), after=editor.layers[-1])
        assert_allclose(editor.predict(x), old(x), atol=1e-6)
        editor.compile(loss="mae")
        assert editor.evaluate()["loss"] == pytest.approx(np.abs(old(x) - y).mean(), rel=1e-5)


def test_an_unknown_loss_costs_only_the_training_settings(tmp_path):
    def dice(truth, guess):
        return truth * guess

    old = scramble(k.Sequential([L.Dense(2, input_dim=3)]))
    old.compile("adam", dice)
    with pytest.warns(UserWarning, match="without its training settings.*dice"):
        assert_same(read_model(saved(old, tmp_path)), old)
    assert read_model(tmp_path / "old.h5", custom_objects={"dice": dice}).loss is dice
    assert_asks_for_a_loss(tmp_path / "old.h5", old, "dice")
    old.compile("adam", "mse", metrics=[dice])
    with pytest.warns(UserWarning, match='metrics "dice"'):
        assert read_model(saved(old, tmp_path)).loss == "mse"


def test_a_model_does_not_train_without_the_term_from_add_loss(tmp_path):
    x = k.Input((3,))
    code = L.Dense(2)(x)
    old = scramble(k.Model(x, L.Dense(3)(code)))
    old.add_loss(tf.reduce_mean(tf.math.lgamma(code)))
    with pytest.warns(UserWarning, match="add_loss"):
        assert_same(read_model(saved(old, tmp_path)), old)
    assert_asks_for_a_loss(tmp_path / "old.h5", old, "add_loss")


@pytest.mark.parametrize("application", ["vgg16", "mobilenet", "densenet"], ids=["caffe", "tf", "torch"])
@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
@pytest.mark.parametrize("form", ["operations", "lambda", "keras 3"])
def test_an_applications_preprocessing_opens_and_is_exported_as_stock_keras(application, data_format, form, tmp_path):
    library, shape = keras if form == "keras 3" else k, (3, 4, 5) if data_format == "channels_first" else (4, 5, 3)
    prepare, image = getattr(library.applications, application).preprocess_input, library.Input(shape)
    if form == "lambda":
        prepared = L.Lambda(prepare, arguments={"data_format": data_format})(image)
    else:
        prepared = prepare(image, data_format)
    model = library.Model(image, library.layers.Flatten()(prepared))
    x = np.random.default_rng(0).uniform(0, 255, (2, *shape)).astype("float32")
    expected = getattr(k.applications, application).preprocess_input(x.copy(), data_format).reshape(2, -1)
    with Editor(model if form == "keras 3" else saved(model, tmp_path)) as editor:
        editor.export(tmp_path / "new.keras")
    assert_gives(keras.saving.load_model(tmp_path / "new.keras"), x, expected)


def test_preprocessing_as_graph_nodes_from_tensorflow_2_0():
    """The nodes are taken from a graph that TensorFlow itself has made."""
    from google.protobuf.json_format import MessageToDict

    def prepare(x):
        return k.applications.vgg16.preprocess_input(x)[:, 1:, 0, None]

    graph = tf.function(prepare).get_concrete_function(tf.TensorSpec((None, 3, 3, 3), name="x")).graph
    first = {"batch_input_shape": [None, 3, 3, 3]}
    layers = [{"class_name": "InputLayer", "name": "x", "config": first, "inbound_nodes": []}]
    for node in (each for each in graph.get_operations() if each.type in ("StridedSlice", "BiasAdd")):
        constants = {str(at): tf.get_static_value(each).tolist() for at, each in enumerate(node.inputs) if at}
        config = {"name": node.name, "node_def": MessageToDict(node.node_def), "constants": constants}
        inbound = [[[layers[-1]["name"], 0, 0, {}]]]
        layers.append(
            {"class_name": "TensorFlowOpLayer", "name": node.name, "config": config, "inbound_nodes": inbound}
        )
    model = read_model({"layers": layers, "input_layers": [["x", 0, 0]], "output_layers": [[layers[-1]["name"], 0, 0]]})
    x = np.random.default_rng(0).uniform(0, 255, (2, 3, 3, 3)).astype("float32")
    assert_gives(model, x, prepare(x.copy()))


def test_bytecode_is_never_run_and_the_function_can_be_given(tmp_path):
    old = scramble(k.Sequential([L.Dense(2, input_dim=3), L.Lambda(lambda x: x * 3, name="triple")]))
    with pytest.raises(FormatError, match=r'"triple" holds a lambda as bytecode.*custom_objects=\{"triple"'):
        read_model(saved(old, tmp_path))
    with Editor(tmp_path / "old.h5", custom_objects={"triple": lambda x: x * 3}) as editor:
        assert_same(editor.model, old)


def test_a_class_of_ones_own_wins_over_a_later_one_of_keras(tmp_path):
    def define(base):
        class Attention(base):
            def build(self, shape):
                self.scores = self.add_weight(name="scores", shape=(shape[-1],))

            def call(self, x):
                return x * self.scores

        return Attention

    old = scramble(k.Sequential([define(L.Layer)(input_shape=(3,))]))
    assert_same(read_model(saved(old, tmp_path), custom_objects={"Attention": define(keras.Layer)}), old)


@pytest.mark.parametrize("nested", [False, True])
def test_a_model_of_ones_own_class_is_not_taken_for_a_plain_one(nested, tmp_path):
    def define(library):
        class Doubling(library.Sequential):
            def call(self, x, training=None, mask=None):
                return 2 * super().call(x)

        return Doubling

    old = scramble(define(k)([k.Input((3,)), L.Dense(2)]))
    old = k.Sequential([k.Input((3,)), old]) if nested else old
    with pytest.raises(FormatError, match=r'custom_objects=\{"Doubling"'):
        read_model(saved(old, tmp_path))
    assert_same(read_model(tmp_path / "old.h5", custom_objects={"Doubling": define(keras)}), old)


def test_an_activation_of_ones_own_can_be_given(tmp_path):
    def cube(x):
        return x**3

    old = scramble(k.Sequential([L.Dense(2, cube, input_dim=3)]))
    assert_same(read_model(saved(old, tmp_path), custom_objects={"cube": cube}), old)


def test_a_function_with_no_equal_can_be_given(tmp_path):
    x = k.Input((3,))
    old = k.Model(x, tf.math.cumsum(x, axis=1))
    name = old.layers[-1].name
    with pytest.raises(FormatError, match=f'"{name}" calls TensorFlow\'s math.cumsum'):
        read_model(saved(old, tmp_path))
    assert_same(read_model(tmp_path / "old.h5", custom_objects={name: lambda x: keras.ops.cumsum(x, 1)}), old)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (lambda: L.LSTM(2, time_major=True, name="odd"), "time_major=True"),
        (lambda: L.BatchNormalization(axis=[1, 2], name="odd"), r"axes \[1, 2\]"),
        (lambda: L.LocallyConnected1D(2, 2, name="odd"), "no longer has"),
        (lambda: L.LSTM(2, activation="hard_sigmoid", name="odd"), "hard_sigmoid"),
    ],
)
def test_what_keras_3_cannot_compute_is_refused(layer, cause):
    with pytest.raises(FormatError, match=f'"odd" .*{cause}'):
        read_model(k.Sequential([k.Input((4, 3)), layer()]).to_json())


@pytest.mark.skipif(not on_tensorflow, reason="Only TensorFlow takes text into a model.")
def test_an_adapted_vocabulary_comes_along(tmp_path):
    words = L.TextVectorization(output_sequence_length=3)
    words.adapt(["a b b c c c"])
    old = scramble(k.Sequential([k.Input((1,), dtype="string"), words, L.Embedding(6, 2)]))
    old.save(tmp_path / "m.keras")
    x = tf.constant([["c a z"]])
    assert_gives(read_model(tmp_path / "m.keras"), x, old(x))


def test_the_suffix_does_not_matter(tmp_path):
    old, x, expected = old_model("nested")
    assert_gives(read_model(shutil.move(saved(old, tmp_path), tmp_path / "model.keras")), x, expected)
