import io
import json
import random
import zipfile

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
FOREIGN = {"module": "this", "class_name": "function", "config": "s", "registered_name": "s"}


@pytest.mark.parametrize(
    ("name", "keys", "value", "says"),
    [
        (INDEX, ["version"], 2, "format version 2.*up to version 1. Upgrade regraft"),
        (INDEX, ["settings", "batch_size"], 0, '"batch_size" is out of range'),
        (INDEX, ["script", "lines"], ["def"], "script is not Python"),
        (STATE, [*BODY, "units"], 10**9, "declares .* of weights"),
        (STATE, [*BODY, "units"], 17, r'"body/kernel" has shape \(64, 17\) here, but was saved with shape \(64, 16\)'),
        (STATE, [*BODY, "activation"], FOREIGN, '"this" is never imported'),
        (STATE, ["compile", "arguments", "loss"], FOREIGN, '"this" is never imported'),
        (STATE, ["optimizer", "learning_rate"], FOREIGN, '"this" is never imported'),
        (STATE, ["weights"], {}, '"body" has 2 weights here, but 0 were saved'),
        (STATE, ["history", "epochs"], 7, "a value for each epoch"),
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


def places(nest, keys=()):
    items = nest.items() if isinstance(nest, dict) else enumerate(nest[:2]) if isinstance(nest, list) else ()
    for key, item in items:
        yield (*keys, key)
        if (*keys, key) != ("config",):  # Damaged configs have tests of their own.
            yield from places(item, (*keys, key))


def test_whatever_is_changed_it_opens_whole_or_is_a_format_error(members, written):
    chance, refused = random.Random(0), 0
    everywhere = [(name, keys) for name in (INDEX, STATE) for keys in places(json.loads(members[name]))]
    for name, keys in chance.sample(everywhere, 80):
        value = chance.choice([None, -1, 10**30, 0.5, "x", [], {}, [[]], True, {"class_name": "x"}])
        try:
            editor = regraft.load(written(changed(members, name, keys, value)))
        except FormatError:
            refused += 1
        else:
            assert "editor.fit" in editor.script() or "lines" in keys
            assert editor.model.count_params() == 1227
    assert refused > 40


@pytest.mark.parametrize(
    ("limit", "low"),
    [("MAX_CALLS", 1), ("MAX_SCRATCH_BYTES", 8), ("MAX_DEPTH", 3), ("MAX_JSON_BYTES", 99), ("MAX_PARTS", 3)],
)
def test_save_refuses_what_load_would_refuse_and_keeps_the_old_file(limit, low, tmp_path, monkeypatch):
    editor, path = Editor(Sequential([Input((3,)), layers.Normalization(), layers.Dense(2)])), tmp_path / "a.regraft"
    editor.save(path)
    before = path.read_bytes()
    editor.remove(editor.layers[-1])
    monkeypatch.setattr(f"regraft.files.limits.{limit}", low)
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
