import io
import json
import zipfile

import internals
import numpy as np
import pytest
from keras import Input, Sequential, layers, optimizers
from models import two_heads

import regraft
from regraft import Editor, FormatError

INDEX, STATE = "workspace.json", "states/0.json"


@pytest.fixture(scope="module")
def members(tmp_path_factory, few):
    x, y = few
    editor = Editor(two_heads(), data=(x, [y, x.mean(1)]), seed=0)
    editor.fit(verbose=0)
    editor.learning_rate = optimizers.schedules.CosineDecay(0.01, 10)
    editor.rename("ink", "mean")
    editor.checkpoint("kept")
    editor.save(path := tmp_path_factory.mktemp("saved") / "good.regraft")
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def written(tmp_path, members):
    def write(changed):
        with zipfile.ZipFile(path := tmp_path / "bad.regraft", "w") as archive:
            for name, content in (members | changed).items():
                if content is not None:
                    archive.writestr(name, content)
        return path

    return write


def changed(members, name, keys, value):
    content = holder = json.loads(members[name])
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    return {name: json.dumps(content)}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


BODY = ("config", "config", "layers", 1, "config")
ADAM = ("optimizer", "optimizer", "config")
SCHEDULE = ("optimizer", "learning_rate", "config")
FOREIGN = {"module": "this", "class_name": "function", "config": "s", "registered_name": "s"}


@pytest.mark.parametrize(
    ("name", "keys", "value", "says"),
    [
        (INDEX, ["version"], 3, "format version 3.*up to version 2. Upgrade regraft"),
        (INDEX, ["settings", "batch_size"], 0, '"batch_size" is out of range'),
        (INDEX, ["script", "lines"], ["def"], "script is not Python"),
        (STATE, [*BODY, "units"], 10**9, "declares .* of weights"),
        (STATE, [*BODY, "units"], 17, r'"body/kernel" has shape \(64, 17\) here, but was saved with shape \(64, 16\)'),
        (STATE, [*BODY, "activation"], FOREIGN, '"this" is never imported'),
        (STATE, ["compile", "arguments", "loss"], FOREIGN, '"this" is never imported'),
        (STATE, ["optimizer", "learning_rate"], FOREIGN, '"this" is never imported'),
        (STATE, [*SCHEDULE, "initial_learning_rate"], " ", "schedule gives no number"),
        ("states/1.json", [*SCHEDULE, "alpha"], [1, 2], 'checkpoint "kept".*schedule gives no number'),
        (STATE, ["weights"], {}, '"body" has 2 weights here, but 0 were saved'),
        (STATE, ["weights", "body/bias", "dtype"], "bool", "holds float32 and is listed as bool"),
        (STATE, ["weights", "body/bias", "slots", "_momentums", "dtype"], "string", '"momentums" is of type string'),
        (STATE, [*ADAM, "epsilon"], [], r'"epsilon" is \[\], and must be a number'),
        (STATE, [*ADAM, "beta_2"], None, '"beta_2" is None, and must be a number'),
        (STATE, [*ADAM, "global_clipnorm"], "1", "\"global_clipnorm\" is '1', and must be a number"),
        (STATE, ["compile", "inputs"], {}, '"ends" is missing'),
        (INDEX, ["script", "imports", "keras"], "../x", "script is not Python"),
        (INDEX, ["checkpoints", 0], "\ud800", "not valid Unicode"),
        (STATE, ["history", "epochs"], 7, "a value for each epoch"),
        (STATE, ["history"], {"epochs": 10**12, "metrics": {}}, "a value for each epoch"),
        ("states/1.json", ["weights", "body/bias", "member"], "../x", 'checkpoint "kept".*no "../x".*read_model'),
    ],
)
def test_each_fault_is_named(members, written, name, keys, value, says):
    with pytest.raises(FormatError, match=f'^Cannot read ".*bad.regraft": .*{says}'):
        regraft.load(written(changed(members, name, keys, value)))


def test_tensors_are_only_numbers_that_are_there(members, written):
    enormous = members["tensors/0.npy"].replace(b"(64, 16), }" + b" " * 10, b"(64, 160000000000), }")
    for content, says in ((npy(np.array([print])), "declares"), (enormous, "declares"), (None, "incomplete")):
        with pytest.raises(FormatError, match=says):
            regraft.load(written({"tensors/0.npy": content}))


@pytest.mark.parametrize("dtype", ["int8", "bool", "complex64", "S8", "float16"])
def test_a_tensor_of_another_type_is_not_taken_for_the_weight(members, written, dtype):
    other = {"tensors/0.npy": npy(np.ones((64, 16), dtype))}
    with pytest.raises(FormatError, match=r'"tensors/0.npy" holds \w+ and is listed as float32'):
        regraft.load(written(other))


@pytest.mark.parametrize(("old", "new"), [(b"{", b"z"), (b"), }", b"    "), (b"'<f4'", b"[[ ]]"), (b"NUMPY", b"LUMPY")])
def test_a_broken_header_of_a_tensor_is_named(members, written, old, new):
    with pytest.raises(FormatError, match=r'"tensors/0\.npy" does not begin with the header'):
        regraft.load(written({"tensors/0.npy": members["tensors/0.npy"].replace(old, new, 1)}))


def test_a_truncated_file_and_a_flipped_bit_are_noticed(members, written):
    path = written({})
    whole = path.read_bytes()
    at = whole.index(members["tensors/0.npy"]) + 1000
    flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
    for content, says in ((b"", "empty"), (whole[:-99], "truncated workspace"), (flipped, "damaged")):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=says):
            regraft.load(path)


def test_load_sends_other_files_to_editor(tmp_path):
    two_heads().save(path := tmp_path / "model.keras")
    with pytest.raises(FormatError, match=r"it is a \.keras file.*regraft\.Editor\(path\)"):
        regraft.load(path)


@pytest.mark.parametrize(
    ("limit", "low"),
    [
        ("MAX_CALLS", 1),
        ("MAX_SCRATCH_BYTES", 8),
        ("MAX_DEPTH", 3),
        ("MAX_JSON_BYTES", 99),
        ("MAX_PARTS", 3),
    ],
)
def test_save_refuses_what_load_would_refuse_and_keeps_the_old_file(limit, low, tmp_path, monkeypatch):
    editor, path = Editor(Sequential([Input((3,)), layers.Normalization(), layers.Dense(2)])), tmp_path / "a.regraft"
    editor.save(path)
    before = path.read_bytes()
    editor.remove(editor.layers[-1])
    internals.lower_a_limit(monkeypatch, limit, low)
    with pytest.raises(FormatError, match=r"Cannot save.*limit"):
        editor.save(path)
    assert path.read_bytes() == before


def with_setting(nest, value):
    """As a later Keras would write it, which has one more setting in each of its classes."""
    if isinstance(nest, dict):
        nest = {key: with_setting(each, value) for key, each in nest.items()}
        if str(nest.get("module")).startswith(("keras.layers", "keras.init", "keras.opt", "keras.loss", "keras.metr")):
            return nest | {"config": nest["config"] | {"novelty": value}}
    return [with_setting(each, value) for each in nest] if isinstance(nest, list) else nest


def test_settings_of_a_later_keras_are_dropped_only_if_they_are_off(members, written):
    def later(value):
        states = (STATE, "states/1.json")
        return written({name: json.dumps(with_setting(json.loads(members[name]), value)) for name in states})

    wanted, opened = regraft.load(written({})), regraft.load(later(None))
    assert (opened.config, opened.checkpoints) == (wanted.config, ["kept"])
    assert opened.optimizer.get_config() == wanted.optimizer.get_config()
    with pytest.raises(FormatError, match="novelty"):
        regraft.load(later(3))
