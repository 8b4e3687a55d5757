import json
import os
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
import zoo
from keras import layers, optimizers
from models import after_batch, cnn, mlp, nested, same, state, steps, two_heads, values

import regraft
from regraft import Editor, FormatError


@pytest.fixture
def path(tmp_path):
    return tmp_path / "work.regraft"


def reloaded(editor, path, **kwargs):
    editor.save(path)
    return regraft.load(path, editor.data, editor.validation_data, **kwargs)


@pytest.mark.core
def test_all_comes_back_and_goes_on_as_if_there_had_been_no_break(few, path):
    editor = Editor(cnn(), data=few, batch_size=16, seed=5)
    editor.fit(verbose=0)
    editor.checkpoint("first")
    first = state(editor)
    editor.insert(layers.Dense(12, name="extra"), before="out")
    editor.freeze("norm")
    editor.learning_rate = optimizers.schedules.CosineDecay(0.01, 100)
    editor.fit(verbose=0)
    editor.log(reward=float("inf"))
    editor.update("conv", filters=6)
    loaded = reloaded(editor, path)
    assert (loaded.checkpoints, loaded.batch_size, loaded.script()) == (["first"], 16, editor.script())
    assert state(loaded) == state(editor)
    for each in (editor, loaded):
        each.fit(verbose=0)
        each.unfreeze()
        each.update("extra", units=20)
        each.fit(verbose=0)
    assert state(loaded) == state(editor)
    assert (loaded.script(), loaded.checkpoints[-1]) == (editor.script(), editor.checkpoints[-1])
    assert loaded.compare("first").added == ("extra",)
    loaded.rewind("first")
    assert state(loaded) == first


def test_a_save_between_two_epochs_resumes_the_run(few, path):
    editor = Editor(cnn(), data=few, seed=0)
    saving = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 1 and editor.save(path))
    editor.fit(epochs=4, verbose=0, callbacks=[saving])
    loaded = regraft.load(path, few)
    loaded.fit(epochs=2, verbose=0)
    assert state(loaded) == state(editor)


def adamw_without_decay_of_biases():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.5, amsgrad=True, clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        adamw_without_decay_of_biases,
        lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.1, 2, 0.5), momentum=0.9, use_ema=True),
        lambda: optimizers.Nadam(),
        lambda: optimizers.Adafactor(epsilon_1=1e-8),
        lambda: optimizers.RMSprop(gradient_accumulation_steps=3),
        lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), 8.0, dynamic_growth_steps=3),
    ],
)
def test_optimizers_go_on(few, path, make):
    editor = Editor(mlp(optimizer=make()), data=few)
    editor.fit(verbose=0)
    loaded = reloaded(editor, path)
    for each in (editor, loaded):
        each.fit(verbose=0, shuffle=False)
    assert same(values(loaded.model), values(editor.model)) and loaded.history == editor.history


def half_precision():
    parts = [layers.Dense(4, dtype="bfloat16"), layers.Dense(4, dtype="mixed_float16"), layers.Dense(2)]
    return keras.Sequential([keras.Input((3,)), *parts])


def keyed():
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    joined = layers.Concatenate()([a, b])
    return keras.Model({"z": a, "y": b}, (layers.Dense(2)(joined), layers.Dense(1)(joined)))


def masked():
    parts = [layers.Embedding(9, 4, mask_zero=True), layers.Bidirectional(layers.LSTM(3, dropout=0.1))]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *parts])


@pytest.mark.parametrize(
    "make", [nested, zoo.transformer, zoo.siamese, zoo.shared_with_nested, half_precision, keyed, masked]
)
def test_models_come_back(path, make):
    model = make()
    editor = Editor(model)
    loaded = reloaded(editor, path)
    assert loaded.config == editor.config
    assert same(values(loaded.model), values(model)) and loaded.model.count_params() == model.count_params()
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    x = keras.tree.map_structure(lambda each: np.ones((2, *each.shape[1:]), each.dtype), inputs)
    for found in (loaded.model(x), regraft.read_model(path)(x)):
        keras.tree.map_structure(
            lambda a, b: np.testing.assert_array_equal(*map(keras.ops.convert_to_numpy, (a, b))), found, model(x)
        )


def test_a_canvas_and_a_sequential_that_has_branched_come_back(few, path):
    assert reloaded(Editor(), path).layers == []
    editor = reloaded(Editor(data=few), path)
    editor.insert(layers.Dense(4, name="a"))
    editor.insert(layers.Dense(2, name="b"), inputs="input")
    loaded = reloaded(editor, path)
    assert loaded.config == editor.config
    loaded.remove("b")
    assert isinstance(loaded.model, keras.Sequential)


def test_the_same_data_fits_after_outputs_were_renamed_and_removed(few, path):
    x, y = few
    for labels in ([y, x.mean(1)], {"digit": y, "ink": x.mean(1)}):
        editor = Editor(two_heads(), data=(x, labels))
        editor.checkpoint("both")
        both = editor.evaluate(editor.data)
        editor.rename("digit", "kind")
        editor.remove("ink")
        loaded = reloaded(editor, path)
        assert loaded.evaluate(editor.data) == editor.evaluate(editor.data)
        loaded.rewind("both")
        assert loaded.evaluate(editor.data) == both


class Scale(layers.Layer):
    def build(self, shape):
        self.factor = self.add_weight((), "ones", name="factor")

    def call(self, x):
        return x * self.factor


class Unwritten(optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.25


def gap(labels, outputs):
    return keras.ops.mean(keras.ops.abs(outputs), axis=-1)


def test_your_own_code_is_asked_for_by_name_and_never_stored(few, path):
    secret = "not for the file"
    double = lambda x: 2 * x * bool(secret)  # noqa: E731
    model = keras.Sequential([keras.Input((64,)), Scale(name="s"), layers.Lambda(double, (64,), name="twice")])
    schedule = Unwritten()
    model.compile(optimizers.SGD(schedule), gap)
    editor = Editor(model, data=few)
    editor.fit(verbose=0)
    with pytest.warns(UserWarning, match='custom_objects={"Unwritten"'):
        editor.save(path)
    assert secret.encode() not in path.read_bytes() and b'"code"' not in path.read_bytes()
    needed = {"Scale": Scale, "twice": double, "gap": gap, "Unwritten": schedule}
    for name in needed:
        with pytest.raises(FormatError, match=f'work.regraft.*custom_objects={{"{name}"'):
            regraft.load(path, custom_objects={key: each for key, each in needed.items() if key != name})
    with pytest.warns(UserWarning, match="uncompiled"):
        plain = regraft.read_model(path, custom_objects={"Scale": Scale, "twice": double})
    assert same(values(plain), values(editor.model))
    loaded = regraft.load(path, few, custom_objects=needed)
    for each in (editor, loaded):
        each.insert(layers.Identity(name="same"))
        each.fit(verbose=0, shuffle=False)
    assert loaded.history == editor.history


def test_the_file_is_json_and_npy_and_the_same_each_time(editor, few, path):
    editor.fit(verbose=0)
    editor.save(path)
    alone = path.stat().st_size
    editor.checkpoint("same")
    editor.save(path)
    first = path.read_bytes()
    for _ in range(100):
        editor.save(path)
        assert path.read_bytes() == first
    regraft.load(path).save(path)
    assert path.read_bytes() == first
    assert list(path.parent.iterdir()) == [path]
    with zipfile.ZipFile(path) as archive, np.load(path, allow_pickle=False) as tensors:
        assert json.loads(archive.read("workspace.json"))["version"] == 2
        assert len(first) - alone < len(archive.read("states/1.json")) + 500
        member = json.loads(archive.read("states/0.json"))["weights"]["out/kernel"]["member"]
        assert same([tensors[member]], values(editor.model.get_layer("out"))[:1])
    assert few[0][0].tobytes() not in first


def test_it_saves_while_training_runs(few, path):
    editor = Editor(mlp(), data=few, seed=0)
    began = after_batch(5, lambda: editor.save(path))
    editor.fit(epochs=10**6, background=True, callbacks=[began])
    while not path.exists():
        editor.history  # noqa: B018
    editor.save(path)
    editor.stop()
    loaded = regraft.load(path)
    replay = Editor(mlp(), data=few, seed=0)
    replay.fit(epochs=10**6, verbose=0, callbacks=[after_batch(steps(loaded), replay.stop)])
    assert same(values(loaded.model), values(replay.model))


def test_editor_opens_a_workspace_whole(few, path):
    editor = Editor(mlp(), data=few, batch_size=8, repair=False, cache_bytes=0)
    editor.log(loss=1)
    editor.save(path)
    opened = Editor(str(path))
    assert (opened.history, opened.batch_size, opened.repair) == ({"loss": [1.0]}, 8, False)
    opened.remove("hidden_2")
    assert opened.memory().cached_bytes == 0
    assert Editor(path, batch_size=64).script().endswith("editor.batch_size = 64\n")


@pytest.mark.parametrize("name", ["x.keras", "x.weights.h5", "x.JSON"])
def test_other_suffixes_point_to_export(editor, tmp_path, name):
    with pytest.raises(FormatError, match=r"editor\.export"):
        editor.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


_ELSEWHERE = """
import os, resource, signal, sys, zipfile
import numpy as np, regraft
path, data = sys.argv[1], np.load(sys.argv[2])
editor = regraft.load(path, (data["x"], data["y"]))
editor.fit(verbose=0)
print(repr(editor.history["loss"]), flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
_, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(path) // 2, hard))
try:
    editor.save(path)
except OSError:
    print(sorted(os.listdir(os.path.dirname(path))), flush=True)
resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
sys.setprofile(lambda frame, *_: frame.f_code.co_name == "write_array" and os.kill(os.getpid(), signal.SIGKILL))
editor.save(path)
"""


@pytest.mark.skipif(os.name == "nt", reason="limits a file's size as POSIX does")
def test_a_new_process_goes_on_and_neither_a_full_disk_nor_a_kill_harms_the_file(few, path):
    editor = Editor(cnn(), data=few, seed=0)
    editor.fit(verbose=0)
    editor.save(path)
    saved, data = path.read_bytes(), path.with_name("data.npz")
    np.savez(data, x=few[0], y=few[1])
    ended = subprocess.run(
        [sys.executable, "-c", _ELSEWHERE, path, data], capture_output=True, encoding="utf-8", errors="replace"
    )
    assert ended.returncode == -9, ended.stderr
    assert ended.stdout.splitlines() == [repr(editor.fit(verbose=0)["loss"]), repr(["data.npz", "work.regraft"])]
    assert path.read_bytes() == saved
