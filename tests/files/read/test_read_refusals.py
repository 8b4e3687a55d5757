"""Foreign, damaged and hostile files get a FormatError that says why, and nothing else happens."""

import json
import os
import pickle
import random
import zipfile
from functools import reduce
from operator import getitem

import h5py
import keras
import numpy as np
import pytest
from keras import layers
from mutations import mutated_json

from regraft import Editor, FormatError, read_model

pytestmark = pytest.mark.filterwarnings("ignore")
ROUNDS = int(os.environ.get("REGRAFT_SEEDS", "25"))


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("good"), keras.Input((2,), name="x")
    model = keras.Model(x, layers.Add()([x, layers.Dense(2, name="out")(x)]))
    model.compile("sgd", "mse")
    model.save(folder / "m.keras")
    model.save(folder / "m.h5")
    model.save_weights(folder / "m.weights.h5")
    (folder / "m.json").write_text(model.to_json(), encoding="utf-8")
    gru = {"name": "g", "units": 1, "recurrent_activation": "hard_sigmoid"}
    topology = functional([entry("g", "GRU", "x", **gru), entry("a", "Activation", "g", activation="relu")], [3, 1])
    specs = [{"name": f"g/{name}", "shape": shape, "dtype": "float32"} for name, shape in GRU_WEIGHTS.items()]
    content = {"modelTopology": topology, "weightsManifest": [{"paths": ["shard"], "weights": specs}]}
    (folder / "model.json").write_text(json.dumps(content), encoding="utf-8")
    (folder / "shard").write_bytes(bytes(36))
    return folder


GRU_WEIGHTS = {"kernel": [1, 3], "recurrent_kernel": [1, 3], "bias": [3]}


def entry(own_name, kind, *sources, **settings):
    nodes = [[[source, 0, 0, {}]] if isinstance(source, str) else [[*source, 0, {}]] for source in sources]
    return {"name": own_name, "class_name": kind, "config": {"name": own_name, **settings}, "inbound_nodes": nodes}


def functional(entries, shape=(2,), batch=None, call=0):
    first = entry("x", "InputLayer", batch_input_shape=[batch, *shape])
    ports = {"input_layers": [["x", 0, 0]], "output_layers": [[entries[-1]["name"], call, 0]]}
    return {"class_name": "Model", "config": {"layers": [first, *entries], **ports}}


def rezipped(source, target, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    with zipfile.ZipFile(target, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return target


def refusal(source, **options):
    with pytest.raises(FormatError) as caught:
        read_model(source, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello", "not a model in any format"),
        (b'"name","age"\n"a",1', "not a model in any format"),
        (b"[training]\nepochs = 3", "not a model in any format"),
        (b'"""A Keras model."""\nimport keras', "Python code"),
        (b"from keras import layers", "Python code"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (pickle.dumps({"a": 1}), "pickle"),
        (pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "PyTorch"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"\x1f\x8b\x08", "Unpack it"),
        (b'{"cells": [], "nbformat": 4}', "notebook"),
        (b'{"a": 1}', "not a Keras architecture"),
        (b'{"format": "graph-model", "modelTopology": {}}', "graph model"),
        (b'{"class_name": "Dense", "config": {"units": 1}}', "a Dense, not a model"),
        (b'{"class_name": "Seq', "truncated"),
        (b'{"class_name": "Sequential",\n}', "Mend that place"),
        (b'```json\n{"class_name": "Sequential"}\n```', "code fence"),
        (b'// My model\n{"class_name": "Sequential"}', "comment"),
        (b"[" * 200 + b"]" * 200, "nested deeper"),
        (b"[" * 10**6, "nested deeper"),
        (b"PK\3\4" + bytes(26) + b"workspace.json", "truncated workspace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file_is_named_for_what_it_is(content, cause, tmp_path):
    (path := tmp_path / "model.keras").write_bytes(content)
    assert refusal(path).startswith(f'Cannot read "{path}": ')
    assert cause in refusal(path)


def test_other_paths_that_hold_no_model(good, tmp_path):
    assert "no such file" in refusal(tmp_path / "absent.h5")
    assert "a folder with no" in refusal(tmp_path)
    assert "only weights" in refusal(good / "m.weights.h5")
    assert "weights= needs" in refusal(good / "m.h5", weights=good / "m.json")
    assert "PyTorch" in refusal(
        rezipped(good / "m.keras", tmp_path / "a", lambda m: m.clear() or m.update({"a/data.pkl": ""}))
    )
    assert 'no "model.weights.h5"' in refusal(
        rezipped(good / "m.keras", tmp_path / "b", lambda m: m.pop("model.weights.h5"))
    )
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["x"] = [1]
    assert "holds no Keras model" in refusal(tmp_path / "data.h5")


def test_what_tensorflow_itself_saves(tmp_path):
    tf = pytest.importorskip("tensorflow")
    holder = tf.train.Checkpoint(value=tf.Variable(1.0))
    tf.saved_model.save(holder, str(tmp_path / "saved"))
    prefix = holder.save(str(tmp_path / "run/ckpt"))
    for path in (tmp_path / "saved", tmp_path / "saved/saved_model.pb"):
        assert "a TensorFlow SavedModel" in refusal(path)
    for path in (prefix, tmp_path / "run", *(tmp_path / "run").iterdir()):
        assert "a TensorFlow checkpoint" in refusal(path)


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.json", "model.json"])
def test_a_file_cut_anywhere_is_called_truncated(name, good, tmp_path):
    data = (good / name).read_bytes()
    for size in (2, 9, 100, len(data) // 2, len(data) - 1):
        (tmp_path / "cut").write_bytes(data[:size])
        assert "truncated" in refusal(tmp_path / "cut")


@pytest.mark.timeout(60, method="thread")  # No signal gets through to the library's loop.
def test_a_hole_that_a_download_left_in_hdf5_text(good, tmp_path):
    data = bytearray((good / "m.h5").read_bytes())
    at = data.index(b"GCOL") + 16
    data[at : at + 64] = bytes(64)
    (tmp_path / "m").write_bytes(data)
    assert "damaged" in refusal(tmp_path / "m")


def test_a_changed_byte_in_a_keras_file_is_noticed(good, tmp_path):
    data = bytearray((good / "m.keras").read_bytes())
    data[len(data) * 3 // 4] ^= 1
    (tmp_path / "m").write_bytes(data)
    assert "damaged" in refusal(tmp_path / "m")


@pytest.mark.parametrize("name", ["assets/../../escaped", "/tmp/escaped", "assets\\..\\..\\escaped", "C:escaped"])
def test_a_member_cannot_point_out_of_its_archive(name, good, tmp_path):
    assert "outside the archive" in refusal(rezipped(good / "m.keras", tmp_path / "m", lambda m: m.update({name: "x"})))


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
@pytest.mark.parametrize("zipped", [False, True])
def test_hdf5_cannot_point_at_another_file(way, zipped, good, tmp_path):
    with h5py.File(secret := str(tmp_path / "secret.h5"), "w") as file:
        file["x"] = np.float32([4, 2])
    (path := tmp_path / "w.h5").write_bytes((good / "m.weights.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        del file[name := "layers/dense/vars/1"]
        if way == "link":
            file[name] = h5py.ExternalLink(secret, "x")
        elif way == "storage":
            file.create_dataset(name, (2,), "f4", external=[(secret, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2,), "f4")
            layout[:] = h5py.VirtualSource(secret, "x", (2,))
            file.create_virtual_dataset(name, layout)
    archive = rezipped(good / "m.keras", tmp_path / "m", lambda m: m.update({"model.weights.h5": path.read_bytes()}))
    assert "may not point outside" in (refusal(archive) if zipped else refusal(good / "m.json", weights=path))


@pytest.mark.parametrize("zipped", [False, True])
def test_no_import_outside_keras_is_followed(zipped, good, tmp_path):
    config = json.loads((good / "m.json").read_bytes())
    config["config"]["layers"][1] |= {"module": "pathlib", "class_name": "Path", "registered_name": "Path"}
    path = rezipped(good / "m.keras", tmp_path / "m", lambda m: m.update({"config.json": json.dumps(config)}))
    assert '"pathlib" is never imported' in refusal(path if zipped else config)


def test_an_unknown_layer_in_a_file_of_keras_2():
    assert 'custom_objects={"Capsule"' in refusal(functional([entry("c", "Capsule", "x")]))


def test_bombs(good, tmp_path):
    bomb = rezipped(good / "m.keras", tmp_path / "m", lambda m: m.update(more=bytes(2**27)), zipfile.ZIP_DEFLATED)
    assert "would unpack to 128.0 MiB" in refusal(bomb)
    (path := tmp_path / "m.h5").write_bytes((good / "m.h5").read_bytes())
    with h5py.File(path, "r+") as file:
        file.create_dataset("more", (2**20, 2**20), "f4", chunks=(1, 64))
    assert "would unpack to 4.0 TiB" in refusal(path)


def test_a_config_that_declares_far_more_than_its_file_stores(good, tmp_path):
    def widen(members):
        members["config.json"] = json.dumps(keras.saving.serialize_keras_object(model)).replace(": 77", ": 70000000")

    model = keras.Sequential([keras.Input((2,)), layers.Dense(77, name="wide")])
    assert '801.1 MiB of weights, with the most in "wide"' in refusal(rezipped(good / "m.keras", tmp_path / "m", widen))


def doubling(depth):
    model = functional([entry("d", "Dense", "x", units=2)])
    for level in range(depth):
        model = functional([{**entry(f"m{level}", "", "x", (f"m{level}", 1)), **model}], call=2)
    return model


def bidirectional(depth):
    cell = {"class_name": "LSTM", "config": {"units": 1, "activation": bidirectional(depth - 1) if depth else "tanh"}}
    return {"class_name": "Bidirectional", "config": {"layer": cell}}


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (functional([entry("d", "Dense", "x", units=10**12)]), '10.9 TiB of weights, with the most in "d"'),
        (functional([entry("d", "Dense", "x", units=9)], [10**10]), "limit for an architecture alone"),
        (doubling(25), "more layers than the limit"),
        (functional([entry("t", "TimeDistributed", "x", layer=doubling(25))], [3, 2]), "more layers than the limit"),
        (functional([entry("b", "Bidirectional", "x", **bidirectional(20)["config"])], [3, 2]), "more layers"),
        (functional([entry("s", "LSTM", "x", units=99, stateful=True)], [3, 2], batch=10**9), "on being built"),
        (functional([entry("n", "Normalization", "x", axis=-1)], [10**10]), "on being built"),
        (functional([entry("a", "Dense", "b", units=1), entry("b", "Dense", "a", units=1)]), "no path leads"),
    ],
    ids=["units", "input", "calls", "wrapped", "directions", "state", "statistics", "cycle"],
)
def test_a_small_config_that_asks_for_too_much(config, cause):
    with pytest.raises(FormatError, match=cause):
        read_model(config)


def test_a_metric_that_asks_for_too_much_is_not_made(good, tmp_path):
    def change(members):
        config = json.loads(members["config.json"])
        auc = {"module": "keras.metrics", "class_name": "AUC", "config": {"num_thresholds": 10**11}}
        config["compile_config"]["metrics"] = [auc]
        members["config.json"] = json.dumps(config)

    with pytest.warns(UserWarning, match="on being built"):
        assert not read_model(rezipped(good / "m.keras", tmp_path / "m", change)).compiled


WEIGHT, LAYER = ("weightsManifest", 0, "weights", 0), ("modelTopology", "config", "layers", 1)


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (["weightsManifest"], True, '"weightsManifest" is not a list'),
        (["weightsManifest", 0, "paths"], "shard", '"paths" is not a list of names'),
        (WEIGHT, [], '"weights" is not a list of objects'),
        ([*WEIGHT, "name"], None, 'a weight has no "name"'),
        ([*WEIGHT, "shape"], 3, '"g/kernel" no true shape'),
        (WEIGHT, {"name": "g/kernel", "shape": [12], "quantization": {"dtype": "uint8"}}, '"scale" and "min" of "g/'),
        ([*LAYER, "class_name"], [], 'lacks a "class_name"'),
        ([*LAYER, "class_name"], "Bidirectional", 'lacks a "class_name"'),
        ([*LAYER, "name"], ["g"], "the name of a GRU is not text"),
        (["modelTopology", "config", "output_layers", 0, 1], 5, 'call 5 of "a"'),
    ],
)
def test_damage_to_a_tensorflow_js_model_is_named(keys, value, cause, good, tmp_path):
    content = json.loads((good / "model.json").read_bytes())
    reduce(getitem, keys[:-1], content)[keys[-1]] = value
    (tmp_path / "model.json").write_text(json.dumps(content), encoding="utf-8")
    (tmp_path / "shard").write_bytes((good / "shard").read_bytes())
    assert cause in refusal(tmp_path)


def test_the_editor_refuses_alike(tmp_path):
    (tmp_path / "m.h5").touch()
    with pytest.raises(FormatError, match="empty"):
        Editor(str(tmp_path / "m.h5"))


def opens_or_is_refused(path):
    try:
        assert isinstance(read_model(path), keras.Model)
    except FormatError as error:
        assert str(error).startswith('Cannot read "')
        return False
    return True


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_a_mutated_config_opens_or_gets_a_format_error(name, good, tmp_path):
    """The formats that regraft reads by itself are in `test_fuzzing.py`."""
    draw, path, results = random.Random(name), tmp_path / name, set()

    def change(holder, key):
        holder[key] = mutated_json(holder[key], draw)[0].decode()

    for _ in range(ROUNDS):
        if name == "m.keras":
            rezipped(good / name, path, lambda members: change(members, "config.json"))
        else:
            path.write_bytes((good / name).read_bytes())
            with h5py.File(path, "r+") as file:
                change(file.attrs, draw.choice(["model_config", "training_config"]))
        results.add(opens_or_is_refused(path))
    assert results == {True, False}


@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_mutated_bytes_open_or_get_a_format_error(name, good, tmp_path):
    draw, results = random.Random(name), set()
    for _ in range(ROUNDS):
        data = bytearray((good / name).read_bytes())
        for _ in range(draw.choice([1, 4, 16])):
            data[draw.randrange(len(data))] = draw.randrange(256)
        (tmp_path / name).write_bytes(data)
        results.add(opens_or_is_refused(tmp_path / name))
    assert False in results
