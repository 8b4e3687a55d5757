"""Files from Keras 3, the published samples in an editor, and the forms that JSON comes in."""

import hashlib
import json
import os
import zipfile

import keras
import numpy as np
import pytest
from internals import needs_conversion
from keras import layers
from numpy.testing import assert_allclose, assert_array_equal
from samples import sample

from regraft import Editor, FormatError, read_model, transfer

pytestmark = pytest.mark.filterwarnings("ignore")
X = np.float32([[[1, 2], [3, -1], [0, 0]], [[-2, 1], [1, 1], [2, 0]]])


def varied():
    x = keras.Input((3, 2), name="x")
    y = layers.Bidirectional(layers.LSTM(2, recurrent_activation="hard_sigmoid", return_sequences=True))(x)
    y = layers.MultiHeadAttention(2, 2)(y, y)
    inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization(), layers.Dense(4)], name="inner")
    y = keras.ops.mean(inner(y) + inner(y * 2), axis=1)
    model = keras.Model(x, layers.Dense(1, name="out")(layers.Dense(4)(y)))
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 0.6, each.shape) for each in model.get_weights()])
    return model


def outputs(model, x=X):
    return keras.ops.convert_to_numpy(model(x))


@pytest.fixture(scope="module")
def model():
    return varied()


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "unzipped"])
def test_a_whole_model(name, model, tmp_path):
    model.save(tmp_path / name, **({"zipped": False} if name == "unzipped" else {}))
    assert_allclose(outputs(read_model((tmp_path / name).rename(tmp_path / "m.json"))), outputs(model), rtol=1e-6)


@pytest.mark.parametrize("name", ["m.weights.h5", "m.keras", "m.h5"])
def test_a_config_with_the_weights_of_a_twin(name, model, tmp_path):
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    twin = varied()
    with Editor(json.loads(twin.to_json()), weights=tmp_path / name) as editor:
        assert_allclose(outputs(editor.model), outputs(model), rtol=1e-6)


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_training_goes_on_as_if_never_stopped(name, tmp_path):
    model = keras.Sequential([keras.Input((3, 2)), layers.Flatten(), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.05), keras.losses.Huber(2.0), metrics=["mae"], run_eagerly=True)
    y = np.float32([[1], [0]])
    model.train_on_batch(X, y)
    model.save(tmp_path / name)
    read = read_model(tmp_path / name)
    model.reset_metrics()
    assert list(read.train_on_batch(X, y, return_dict=True)) == list(model.train_on_batch(X, y, return_dict=True))
    assert_allclose(read.get_weights()[0], model.get_weights()[0], atol=1e-6)


def test_an_unknown_loss_costs_only_the_training_settings(tmp_path):
    def mine(truth, guess):
        return truth - guess

    model = keras.Sequential([keras.Input((3, 2)), layers.Dense(1)])
    model.compile("adam", mine)
    model.save(tmp_path / "m.keras")
    with pytest.warns(UserWarning, match='without its training settings.*"mine"'):
        assert_array_equal(outputs(read_model(tmp_path / "m.keras")), outputs(model))
    assert read_model(tmp_path / "m.keras", custom_objects={"mine": mine}).loss is mine


def test_an_unknown_metric_costs_only_itself(tmp_path):
    def mine(truth, guess):
        return truth - guess

    model, y = keras.Sequential([keras.Input((3, 2)), layers.Flatten(), layers.Dense(1)]), np.float32([[1], [0]])
    model.compile(keras.optimizers.Adam(0.05), keras.losses.Huber(0.1), metrics=[mine, "mae"], run_eagerly=True)
    model.train_on_batch(X, y)
    model.save(tmp_path / "m.keras")
    with pytest.warns(UserWarning, match='metrics "mine"'):
        read = read_model(tmp_path / "m.keras")
    model.reset_metrics()
    expected = model.train_on_batch(X, y, return_dict=True)
    assert read.train_on_batch(X, y, return_dict=True) == pytest.approx(
        {key: float(expected[key]) for key in ("loss", "mae")}
    )
    assert_allclose(read.get_weights()[0], model.get_weights()[0], atol=1e-6)


class Gain(keras.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="random_normal")
        self.parts = [layers.Dense(2), layers.Dense(2)]
        for part in self.parts:
            part.build(shape)

    def call(self, x):
        return self.parts[1](self.parts[0](x * self.gain))


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5"])
def test_custom_layers_and_lambdas_must_be_given(name, tmp_path):
    model = keras.Sequential([keras.Input((3, 2)), Gain(), layers.Lambda(lambda x: x * 2, name="double")])
    (model.save_weights if "weights" in name else model.save)(path := tmp_path / name)
    source, weights = (model.to_json(), path) if "weights" in name else (path, None)
    with pytest.raises(FormatError, match=r'"Gain".*custom_objects'):
        read_model(source, weights=weights)
    with pytest.raises(FormatError, match=r'"double".*bytecode'):
        read_model(source, weights=weights, custom_objects={"Gain": Gain})
    read = read_model(source, weights=weights, custom_objects={"Gain": Gain, "double": lambda x: x * 2})
    assert_array_equal(outputs(read), outputs(model))


def test_a_subclassed_model_needs_its_class(tmp_path):
    class Net(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.dense = layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    expected = outputs(model := Net())
    model.save(tmp_path / "m.keras")
    with pytest.raises(FormatError, match='"Net"'):
        read_model(tmp_path / "m.keras")
    assert_array_equal(outputs(read_model(tmp_path / "m.keras", custom_objects={"Net": Net})), expected)


@pytest.mark.parametrize(
    ("widths", "cause"),
    [([2], "no layers for"), ([2, 2, 2], 'no weights are stored for "d2"'), ([2, 3], '"d1" do not fit')],
)
def test_weights_of_another_model_are_refused(widths, cause, tmp_path):
    def dense(widths):
        return keras.Sequential([keras.Input((2,)), *(layers.Dense(n, name=f"d{i}") for i, n in enumerate(widths))])

    dense([2, 2]).save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(FormatError, match=f"{cause}.*regraft.transfer"):
        read_model(dense(widths).to_json(), weights=tmp_path / "m.weights.h5")


def test_layers_and_arrays_of_one_shape_keep_their_order(tmp_path):
    """The file lists them by the alphabet: dense_10 before dense_2, and the backward layer before the forward one."""

    def make():
        dense = (layers.Dense(2, bias_initializer="uniform") for _ in range(12))
        return keras.Sequential([keras.Input((3, 2)), *dense, layers.Bidirectional(layers.GRU(2))])

    model, other, path = make(), make(), tmp_path / "m.weights.h5"
    model.save_weights(path)
    transfer(path, other)
    for filled in (other, read_model(model.to_json(), weights=path)):
        for weight, expected in zip(filled.get_weights(), model.get_weights(), strict=True):
            assert_array_equal(weight, expected)


def test_weights_need_a_config_and_not_a_model(model):
    with pytest.raises(FormatError, match=r"regraft\.transfer"):
        Editor(model, weights="m.weights.h5")


def test_a_keras_file_that_was_zipped_again(model, tmp_path):
    model.save(tmp_path / "m.keras")
    with (
        zipfile.ZipFile(tmp_path / "m.keras") as old,
        zipfile.ZipFile(tmp_path / "z", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        new.writestr("config.json", old.read("config.json").decode().encode("utf-16"))
        new.writestr("model.weights.h5", old.read("model.weights.h5"))
    assert_array_equal(outputs(read_model(tmp_path / "z")), outputs(model))


OLD = [{"class_name": "Dense", "config": {"name": "größe/1", "units": 7, "batch_input_shape": [None, 2]}}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("content", [OLD, {"layers": OLD}, json.dumps({"class_name": "Sequential", "config": OLD})])
def test_json_in_any_encoding_and_wrapping(encoding, content, tmp_path):
    text = "\r\n" + json.dumps(content, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "{model}").write_bytes(text.encode(encoding))
    model = read_model(str(tmp_path / "{model}"))
    assert (model.output_shape, model.layers[0].name) == ((None, 7), "gr__e_1")
    assert Editor(content).model.output_shape == (None, 7)


def test_a_config_of_keras_3_needs_no_conversion(model):
    assert not any(map(needs_conversion, (model.to_json(), json.loads(model.to_json()), "{", model, None)))


@pytest.mark.parametrize(
    "name",
    ["keras-mlp-omlt/keras_linear_2353.keras", "keras-autoencoder/ae_model.keras", "keras-lstm/lstm_model.keras"],
)
def test_published_keras_files_predict_as_in_keras(name):
    model = read_model(sample(name))
    x = np.random.default_rng(0).normal(size=[size or 3 for size in model.input_shape]).astype("float32")
    try:
        stock = keras.saving.load_model(sample(name))
    except TypeError:
        pytest.skip("This Keras is too old to read the file by itself")
    assert_array_equal(outputs(model, x), outputs(stock, x))


@pytest.mark.parametrize(
    "name",
    [
        "h5-mlp-hand-keypoints/keypoint_classifier.hdf5",
        "h5-lstm-traffic/lstm.h5",
        "h5-mini-xception-emotion/_mini_XCEPTION.102-0.66.hdf5",
        "h5-lenet-keras/mnist.h5",
        "json-lenet/topology.json",
        "json-bilstm-double-encoded/RNN_keras2.json",
        "json-connect4-two-heads/model_best_config.json",
        "keras-mlp-omlt/keras_linear_2353.keras",
        "keras-autoencoder/ae_model.keras",
        "keras-lstm/lstm_model.keras",
        "tfjs-mobilenet-55-shards/model.json",
        "tfjs-lenet-multi-output",
    ],
)
def test_published_models_can_be_edited_and_trained(name):
    with Editor(sample(name)) as editor:
        model = editor.model
        x = np.random.default_rng(0).random([size or 2 for size in model.input_shape]).astype("float32")
        labels = [np.full((2, *each.shape[1:]), 1 / max(2, each.shape[-1]), "float32") for each in model.outputs]
        y = np.arange(2) if "sparse" in str(getattr(model, "loss", "")) else labels if len(labels) > 1 else labels[0]
        editor.data = x, y
        editor.insert(layers.Dropout(0.1, name="added"), after=editor.layers[0])
        before = editor.model.get_weights()
        assert np.isfinite(editor.fit(epochs=1, verbose=0)["loss"]).all()
        assert not all(map(np.array_equal, before, editor.model.get_weights()))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("h5-keras1-crnn/F-CRNN.h5", "Keras 1.2.2"),
        ("weights-only-lenet/weights.h5", "only weights.*weights=.*transfer"),
        ("tfjs-graph-model-lenet/model.json", "graph model.*tfjs_layers_model"),
    ],
)
def test_the_other_published_files_are_refused_for_what_they_are(name, cause):
    with pytest.raises(FormatError, match=cause):
        Editor(sample(name))


def snapshot_of(folder, cache, *, shared=False):
    """The folder as Hugging Face caches it: each file is a link to a blob, which is named for its content."""
    repository = cache / "models--someone--net"
    for file in (each for each in folder.rglob("*") if each.is_file()):
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blob = cache / "blobs" / digest[:2] / digest if shared else repository / "blobs" / digest
        blob.parent.mkdir(parents=True, exist_ok=True)
        blob.write_bytes(file.read_bytes())
        if shared:
            link(repository / "blobs" / digest, blob)
        link(repository / "snapshots/0a1b" / file.relative_to(folder), repository / "blobs" / digest)
    return repository / "snapshots/0a1b"


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(target, path.parent))
    except OSError:
        pytest.skip("Links need a privilege here.")


@pytest.mark.parametrize("shared", [False, True])
def test_a_hugging_face_snapshot_opens_and_still_cannot_point_elsewhere(shared, model, tmp_path):
    model.save(tmp_path / "plain", zipped=False)
    snapshot = snapshot_of(tmp_path / "plain", tmp_path / "hub", shared=shared)
    assert_allclose(outputs(read_model(snapshot)), outputs(model), rtol=1e-6)
    for path in ((snapshot / "model.weights.h5").resolve(), snapshot / "model.weights.h5"):
        link(path, tmp_path / "plain/model.weights.h5")
        with pytest.raises(FormatError, match="outside the model's folder"):
            read_model(snapshot)


def test_a_snapshot_of_a_tensorflow_js_model_whose_equal_shards_are_one_blob(tmp_path):
    (folder := tmp_path / "plain/web").mkdir(parents=True)
    layer = {"class_name": "Dense", "config": {"name": "out", "units": 1, "batch_input_shape": [None, 1]}}
    specs = [
        {"name": f"out/{name}", "shape": shape, "dtype": "float32"}
        for name, shape in (("kernel", [1, 1]), ("bias", [1]))
    ]
    content = {"modelTopology": [layer], "weightsManifest": [{"paths": ["a.bin", "b.bin"], "weights": specs}]}
    (folder / "model.json").write_text(json.dumps(content), encoding="utf-8")
    for name in ("a.bin", "b.bin"):
        (folder / name).write_bytes(np.float32(3).tobytes())
    snapshot = snapshot_of(folder.parent, tmp_path / "hub")
    for path in (snapshot / "web", snapshot / "web/model.json"):
        assert outputs(read_model(path), np.float32([[2]])) == 9
