"""TensorFlow.js models predict here what the real TensorFlow.js predicts."""

import json
import shutil

import keras
import numpy as np
import pytest
import tfjs
from numpy.testing import assert_allclose
from samples import FOLDER, sample

from regraft import FormatError, read_model

pytestmark = pytest.mark.filterwarnings("ignore")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def chain(*layers, then=""):
    return f"const L = tf.layers, model = tf.sequential({{layers: [{', '.join(layers)}]}}); {then}; return model;"


SOURCES = {
    "images": (
        chain(
            "L.conv2d({inputShape: [8, 8, 2], filters: 4, kernelSize: 3, padding: 'same', activation: 'relu6',"
            " kernelRegularizer: tf.regularizers.l2(), kernelInitializer: 'heNormal', kernelConstraint: 'maxNorm'})",
            "L.batchNormalization()",
            "L.leakyReLU({alpha: 0.1})",
            "L.depthwiseConv2d({kernelSize: 2, depthMultiplier: 2})",
            "L.separableConv2d({filters: 3, kernelSize: 2, activation: 'hardSigmoid'})",
            "L.upSampling2d({interpolation: 'bilinear'})",
            "L.conv2dTranspose({filters: 2, kernelSize: 3, strides: 2})",
            "L.zeroPadding2d(), L.cropping2D({cropping: 1}), L.maxPooling2d({poolSize: 2}), L.prelu(), L.reLU()",
            "L.averagePooling2d({poolSize: 2}), L.flatten(), L.dropout({rate: 0.2}), L.layerNormalization()",
            "L.dense({units: 3, activation: 'swish'}), L.thresholdedReLU({theta: 0.01}), L.elu(), L.softmax()",
        ),
        normal(2, 8, 8, 2),
    ),
    "recurrent": (
        chain(
            "L.embedding({inputDim: 5, outputDim: 3, inputLength: 6})",
            "L.conv1d({filters: 3, kernelSize: 2}), L.maxPooling1d({poolSize: 2, strides: 1})",
            "L.spatialDropout1d({rate: 0.1})",
            "L.bidirectional({layer: L.lstm({units: 3, returnSequences: true})})",
            "L.gru({units: 3, returnSequences: true}), L.simpleRNN({units: 3, returnSequences: true})",
            "L.timeDistributed({layer: L.dense({units: 2})}), L.rnn({cell: L.lstmCell({units: 2})})",
        ),
        RANDOM.integers(0, 5, (2, 6)),
    ),
    "graph": (
        """const L = tf.layers, a = tf.input({shape: [3]}), b = tf.input({shape: [3]}), shared = L.dense({units: 3});
        const inner = tf.sequential({layers: [L.dense({units: 3, inputShape: [3]}), L.batchNormalization()]});
        const x = tf.input({shape: [3]}), other = tf.model({inputs: x, outputs: L.dense({units: 3}).apply(x)});
        const left = inner.apply(shared.apply(a)), right = other.apply(shared.apply(b));
        const outputs = [L.concatenate().apply([left, right]), L.dot({axes: -1}).apply([left, right])];
        return tf.model({inputs: [a, b], outputs});""",
        [normal(2, 3), normal(2, 3)],
    ),
    "trained": (
        chain(
            "L.dense({units: 2, inputShape: [3], activation: 'softmax'})",
            then="model.compile({optimizer: tf.train.adam(0.02), loss: 'categoricalCrossentropy',"
            " metrics: ['accuracy']});"
            "return model.fit(tf.ones([4, 3]), tf.oneHot([0, 1, 1, 1], 2), {epochs: 3, verbose: 0}).then(() => model)",
        ),
        normal(2, 3),
    ),
}
OPTIMIZERS = {
    "momentum(0.1, 0.9)": lambda: keras.optimizers.SGD(0.1, 0.9),
    "rmsprop(0.1, 0.8, 0, 1e-7, true)": lambda: keras.optimizers.RMSprop(0.1, 0.8, centered=True),
    "rmsprop(0.1, 0.8, 0.5, 1e-7)": lambda: keras.optimizers.RMSprop(0.1, 0.8, 0.5),
    "adagrad(1, 0.2)": lambda: keras.optimizers.Adagrad(1.0, 0.2),
}
# The labels are far off, so the gradients are the same whatever the weights are.
SOURCES |= {
    name: (
        chain(
            "L.dense({units: 1, inputShape: [2]})",
            then=f"model.compile({{optimizer: tf.train.{name}, loss: 'meanAbsoluteError'}});"
            "return model.fit(tf.tensor([[2, -3]]), tf.tensor([[99]]), {epochs: 3, verbose: 0}).then(() => model)",
        ),
        normal(2, 2),
    )
    for name in OPTIMIZERS
}
PUBLISHED = {"tfjs-mobilenet-55-shards": normal(1, 64, 64, 1), "tfjs-lenet-multi-output": normal(2, 28, 28)}
QUANTISED = ("uint8", "uint16", "float16")


def write(folder, weights, quantisation=None, shard_bytes=7):
    """A Dense model as the Python converter writes it."""
    specs, data = [], b""
    for name, value in weights.items():
        spec = {"name": name, "shape": value.shape, "dtype": "float32"}
        if quantisation:
            spec["quantization"] = {"dtype": quantisation, "original_dtype": "float32"}
            if quantisation != "float16":
                low, scale = float(value.min()), float(np.ptp(value)) / np.iinfo(quantisation).max
                spec["quantization"] |= {"min": low, "scale": scale}
                value = np.round((value - low) / scale)
        specs.append(spec)
        data += value.astype(quantisation or "float32").tobytes()
    folder.mkdir(exist_ok=True)
    paths = [f"part{at}.bin" for at in range(0, len(data), shard_bytes)]
    for number, path in enumerate(paths):
        (folder / path).write_bytes(data[number * shard_bytes :][:shard_bytes])
    layer = {"class_name": "Dense", "config": {"name": "out", "units": 2, "batch_input_shape": [None, 3]}}
    topology = {"keras_version": "2.4.0", "model_config": {"class_name": "Sequential", "config": {"layers": [layer]}}}
    content = {"modelTopology": topology, "weightsManifest": [{"paths": paths, "weights": specs}]}
    (folder / "model.json").write_text(json.dumps(content), encoding="utf-8")
    return folder / "model.json"


WEIGHTS = {"out/bias": normal(2), "out/kernel": normal(3, 2)}


@pytest.fixture(scope="module")
def asked(tmp_path_factory):
    root = tmp_path_factory.mktemp("tfjs")
    jobs = {name: tfjs.Job(root / name, x, source) for name, (source, x) in SOURCES.items()}
    jobs |= {name: tfjs.Job(write(root / name, WEIGHTS, name).parent, normal(2, 3)) for name in QUANTISED}
    jobs |= {name: tfjs.Job(FOLDER / name, x) for name, x in PUBLISHED.items() if FOLDER.exists()}
    return jobs, tfjs.run(jobs)


@pytest.mark.parametrize("name", [*SOURCES, *QUANTISED, *PUBLISHED])
def test_predictions_are_those_of_tensorflow_js(name, asked):
    if name in PUBLISHED:
        sample(name)
    job, answer = asked[0][name], asked[1][name]
    expected = answer.outputs
    found = keras.tree.flatten(read_model(job.folder / "model.json")(job.inputs))
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(keras.ops.convert_to_numpy(ours), theirs, atol=2e-5, rtol=1e-3)


def test_training_settings_and_state_come_along(asked):
    model = read_model(asked[0]["trained"].folder)
    assert model.loss == "categorical_crossentropy"
    assert (type(model.optimizer).__name__, int(model.optimizer.iterations.numpy())) == ("Adam", 3)
    assert float(model.optimizer.learning_rate.numpy()) == pytest.approx(0.02)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_takes_the_step_that_comes_next(name, asked):
    def step(model):
        before = model.get_weights()[0]
        model.train_on_batch(np.float32([[2, -3]]), np.float32([[99]]))
        return model.get_weights()[0] - before

    twin = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    twin.compile(OPTIMIZERS[name](), "mae", run_eagerly=True)
    fourth = [step(twin) for _ in range(4)][-1]
    assert_allclose(step(read_model(asked[0][name].folder)), fourth, rtol=1e-3)


def changed(path, change):
    content = json.loads(path.read_bytes())
    change(content["weightsManifest"][0])
    path.write_text(json.dumps(content), encoding="utf-8")
    return path


def test_a_missing_or_short_shard_is_named(tmp_path):
    path = write(tmp_path, WEIGHTS, shard_bytes=99)
    (tmp_path / "part0.bin").write_bytes(b"1234")
    with pytest.raises(FormatError, match=r'"part0.bin".*truncated'):
        read_model(path)
    (tmp_path / "part0.bin").unlink()
    with pytest.raises(FormatError, match=r'shard "part0.bin" is missing'):
        read_model(path)


@pytest.mark.parametrize("form", ["../{name}", "..\\{name}", "sub/../../{name}", "{whole}", "C:/{name}", "link"])
def test_a_shard_cannot_be_outside_the_folder(form, tmp_path):
    path = write(tmp_path / "model", WEIGHTS, shard_bytes=99)
    outside = shutil.move(path.parent / "part0.bin", tmp_path / "outside.bin")
    if form == "link":
        try:
            (path.parent / "link").symlink_to(outside)
        except OSError:
            pytest.skip("Links need a privilege here.")
    changed(path, lambda group: group.update(paths=[form.format(name=outside.name, whole=outside)]))
    with pytest.raises(FormatError, match="outside the model's folder"):
        read_model(path)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"out/kernel": normal(3, 2)}, '"out" has 2 weights, but 1 are stored'),
        ({**WEIGHTS, "other/bias": normal(2)}, '"other/bias" belong to no layer'),
        (
            {**WEIGHTS, "out/kernel": normal(2, 3)},
            r'"out/kernel" has shape \(3, 2\), but the stored array has \(2, 3\)',
        ),
    ],
)
def test_every_weight_is_accounted_for(weights, cause, tmp_path):
    with pytest.raises(FormatError, match=cause):
        read_model(write(tmp_path, weights))


def test_a_manifest_that_declares_a_huge_weight(tmp_path):
    path = changed(write(tmp_path, WEIGHTS), lambda group: group["weights"][0].update(shape=[10**6, 10**6]))
    with pytest.raises(FormatError, match=r"declares 3.6 TiB"):
        read_model(path)
