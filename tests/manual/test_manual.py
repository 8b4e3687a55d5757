"""The Python in the README and the manual runs, and does what the text says."""

import ast
import contextlib
import doctest
import io
import json
import re
import socket
import sys
import types
from importlib import import_module

import keras
import numpy as np
import pytest
from apart import outputs_of, start
from blocks import TransformerBlock, around
from keras import layers
from manual_pages import PAGES, blocks_of, read
from models import array
from models_with_parts import gan
from numpy.testing import assert_allclose, assert_array_equal
from project import ROOT
from zoo import chain, conv, difference, outputs

import regraft
from regraft.channels import channel_layout

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="The block is for TensorFlow.")
RUN = set()


def runs(page, *headings):
    """Notes that a test runs the one Python block under each heading, and hands it the first as `code`."""
    RUN.update((page, heading) for heading in headings)
    return pytest.mark.parametrize("code", [code_under(headings[0], page)], ids=[page])


def code_under(heading, page):
    return "\n".join(each.text for each in blocks_of(page) if (each.heading, each.language) == (heading, "python"))


def run(code, **names):
    exec(code, names := {"keras": keras, "layers": layers, "regraft": regraft, **names})
    return types.SimpleNamespace(**names)


def small(width=4):
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(width, "relu", name=f"hidden_{n}") for n in (1, 2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, layers.Dense(10, "softmax", name="out")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_no_block_of_python_goes_unrun():
    blocks = [(page, block) for page in PAGES for block in blocks_of(page)]
    assert {(page, block.heading) for page, block in blocks if block.language == "python"} == RUN
    for page, block in blocks:
        if block.language in ("", "py", "python3", "pycon"):
            with pytest.raises(SyntaxError):
                ast.parse(block.text.replace(">>> ", ""))
                print(f"{page} has Python that is not marked as such:\n{block.text}")


def test_the_readme_links_to_every_page():
    assert set(re.findall(r"\((docs/\w[\w-]*\.md)", read("README.md"))) == set(PAGES[1:])


@runs("README.md", "The loop")
def test_the_loop_in_ten_lines(code):
    editor = run(code).editor
    accuracy = editor.history["accuracy"]
    assert len(code.splitlines()) == 10
    assert isinstance(editor.model, keras.Model) and "hidden_2" not in editor.layers
    assert len(accuracy) == 10 and accuracy[5] > 0.9 > accuracy[0]


@runs("docs/shrinking.md", "Fitting a budget")
def test_fitting_a_budget(code, few):
    editor = regraft.Editor(small(32), few, few)
    run(code, editor=editor)
    assert 0.45 < editor.last_report.flops_after / editor.last_report.flops_before <= 0.5
    assert len(editor.history["loss"]) == 1


class Guide:
    """Runs a section at a time. A block of text is what the section prints, with ... for what varies."""

    def __init__(self):
        self.blocks, self.names = blocks_of("docs/guide.md"), {}

    def __getattr__(self, name):
        return self.names[name]

    def run(self, heading, *says):
        text = " ".join(read("docs/guide.md").partition(f"## {heading}\n")[2].partition("\n## ")[0].split())
        assert [claim for claim in says if claim not in text] == []
        assert self.blocks[0][:2] == (heading, "python")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(self.blocks.pop(0).text, self.names)
        if self.blocks and self.blocks[0].language == "text":
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            got = printed.getvalue()
            assert doctest.OutputChecker().check_output(self.blocks.pop(0).text, got, flags), got

    def predictions(self, model=None):
        return array((model or self.editor.model)(self.held_out[0].astype("float32")))

    def accuracy(self):
        return np.mean(self.predictions().argmax(axis=1) == self.held_out[1])


def follow_the_guide():
    guide = Guide()
    guide.run("Open a model", "`model` never changes")
    editor, untrained = guide.editor, guide.predictions(guide.model)

    guide.run("Train", "about 90%", "Adam")
    trained, accuracy = guide.predictions(), guide.accuracy()
    assert 0.86 < accuracy < 0.94 and isinstance(editor.optimizer, keras.optimizers.Adam)
    assert_array_equal(guide.predictions(guide.model), untrained)

    guide.run("Make it wider or deeper", "the predictions are as before")
    assert_allclose(deeper := guide.predictions(), trained, atol=1e-5)

    guide.run("Remove a layer, and undo", "within three points", "bit for bit")
    assert abs(guide.without - accuracy) < 0.03
    assert_array_equal(guide.predictions(), deeper)

    guide.run("Try an edit first", "changes nothing", "under 30% without it, and over 80% with it")
    assert guide.plain.after["accuracy"] < 0.3 and guide.repaired.after["accuracy"] > 0.8
    assert_array_equal(guide.predictions(), deeper)

    guide.run("Add a skip connection", "one step of undo", "still the same")
    assert guide.result.report.new == ("side/kernel", "side/bias")
    assert_allclose(deep := guide.predictions(), trained, atol=1e-5)
    editor.undo()
    assert not {"side", "skip"} & set(editor.layers)
    editor.redo()

    guide.run("Edit while it trains", "12 epochs")
    assert len(editor.history["loss"]) == 12 and "extra" not in editor.layers
    assert editor.learning_rate == pytest.approx(3e-4)

    guide.run("Compare, and go back", "restores weights, optimizer and history")
    assert_array_equal(guide.predictions(), deep)
    assert (len(editor.history["loss"]), editor.learning_rate) == (8, pytest.approx(1e-3))

    guide.run("Save your work", "with its checkpoints and history")
    assert (guide.tomorrow.checkpoints, guide.tomorrow.history) == (["deep"], editor.history)
    for model in (guide.tomorrow.model, guide.plain_keras):
        assert_allclose(guide.predictions(model), deep, atol=1e-6)

    guide.run("Reuse a model for another task", "Only the new head trains", "over 85% of the time")
    assert [each.path for each in guide.odd.model.trainable_weights] == ["out/kernel", "out/bias"]
    assert np.mean(guide.predictions(guide.odd.model).argmax(axis=1) == guide.held_out[1] % 2) > 0.85

    guide.run("Start from nothing", "gave it the trained weights")
    kernel, copied = (array(each.model.get_layer("hidden_1").kernel) for each in (editor, guide.canvas))
    assert_array_equal(copied, kernel)

    if keras.backend.backend() == "tensorflow":
        guide.run("Use your own loop", "each `log` adds an epoch", "a tenth of the way")
        now, twin = (array(each.model.get_layer("hidden_1").kernel) for each in (editor, guide.target))
        assert len(editor.history["loss"]) == 11
        assert 0.1 < np.linalg.norm(twin - kernel) / np.linalg.norm(now - kernel) < 1 - 0.9**3
    else:
        assert "import tensorflow" in guide.blocks.pop(0).text

    model, last = editor.model, guide.predictions()
    guide.run("Free the memory", "keeps working")
    assert editor.memory().live_bytes == 0 and guide.blocks == []
    assert_array_equal(guide.predictions(model), last)
    return guide, deep


@runs("docs/guide.md", *(block.heading for block in blocks_of("docs/guide.md")))
def test_the_guide(code):
    follow_the_guide()


def test_the_guides_script_repeats_it():
    guide, deep = follow_the_guide()
    editor = run(code_under("Open a model", "docs/guide.md")).editor
    run(guide.code, editor=editor)
    assert_array_equal(guide.predictions(editor.model), deep)


@runs("docs/editing.md", "Inputs, outputs and branches")
def test_rewiring(code):
    def residual(x):
        return layers.Add(name="add")([x, conv(3, "conv_b")(conv(3, "conv_a")(x))])

    backbone = keras.Sequential([conv(2, "block3_out"), conv(3, "block4_out")], name="backbone")
    editor = run(code, editor=regraft.Editor(chain((4, 4, 1), backbone, residual))).editor
    assert not {"conv_a", "conv_b", "add", "backbone/block4_out", "out"} & set(editor.layers)
    assert (len(editor.model.inputs), editor.model.output_shape) == (2, (None, 4 * 4 * 2 + 3))


@runs("docs/editing.md", "Many layers at once")
def test_editing_many_layers(code):
    model = chain((4, 4, 1), conv(2, "block1_a"), layers.ReLU(name="act"), conv(2, "block1_b"), conv(2, "block2_a"))
    editor = run(code, editor=regraft.Editor(model)).editor
    assert "act" in editor.find(type="gelu") and len(editor.find(type="Dropout")) == 3
    assert [editor.model.get_layer(name).filters for name in ("block1_a", "block1_b", "block2_a")] == [8, 8, 2]


@runs("docs/seeing.md", "Profile")
def test_profiling(code, few, capsys):
    editor = regraft.Editor(small(), few)
    assert run(code, editor=editor).slowest in editor.layers
    assert "Importance is the rise in loss" in capsys.readouterr().out


@runs("docs/training.md", "Labels for each output")
def test_labels_for_each_output(code, few):
    editor = run(code, editor=regraft.Editor(small(), few, seed=0)).editor
    (_, early, decoded), scores = editor.predict(few[0]), editor.evaluate(few)
    assert scores["early_accuracy"] == pytest.approx(np.mean(early.argmax(1) == few[1]))
    assert scores["decoder_loss"] == pytest.approx(np.mean((decoded - few[0]) ** 2), rel=1e-4)


@runs("docs/training.md", "Learning from a teacher")
def test_learning_from_a_teacher(code, few):
    taught, plain = (regraft.Editor(small(16), few, seed=0) for _ in range(2))
    run(code, editor=taught)
    run(code.replace('teacher="before"', ""), editor=plain)
    teachers = small(16).predict(few[0], verbose=0)
    assert np.abs(taught.predict(few[0]) - teachers).mean() < np.abs(plain.predict(few[0]) - teachers).mean()


@runs("docs/versions.md", "Forks and error bars")
def test_error_bars(code, few):
    spread = run(code, editor=regraft.Editor(small(), few, seed=0)).spread
    assert list(spread.index) == ["4 units", "8 units"] and (spread["std"] > 0).all()


@runs("docs/script.md", "Edits as code")
def test_the_sample_script_writes_itself(code, few):
    assert run(code, editor=regraft.Editor(small(), few, seed=0)).editor.script() == code


@on_tensorflow
@runs("docs/export.md", "The check")
def test_an_export_in_int8_is_smaller_and_close(code, few):
    pytest.importorskip("ai_edge_litert")
    names = run(code, editor=regraft.Editor(small(64), data=few))
    assert names.small.size < names.plain.size / 2
    assert names.plain.largest_difference < 1e-5 < names.small.largest_difference < 0.02


@runs("docs/export.md", "`.py`")
def test_the_sample_of_exported_code_exports_as_itself(code, tmp_path):
    regraft.Editor(run(code).build_model()).export("digits.py")
    assert code in (tmp_path / "digits.py").read_text(encoding="utf-8")


class Capsule(layers.Layer):
    def call(self, x):
        return x + 1


@runs("docs/reading.md", "Reading files")
def test_reading_files(code, few):
    keras.Sequential([keras.Input((64,)), layers.Reshape((8, 8)), layers.LSTM(10, name="lstm")]).save("lstm.h5")
    editor = regraft.Editor(model := small())
    editor.export("web", format="tfjs")
    editor.export("topology.json")
    model.save("weights.h5")
    left = run(code, x=few[0], y=few[1])
    assert "lstm" in left.editor.layers
    assert_array_equal(outputs(left.model, few[0]), outputs(model, few[0]))


@runs("docs/reading.md", "Files and configs run no code")
@pytest.mark.parametrize("name", ["net.h5", "net.keras"])
def test_giving_custom_objects(code, name):
    keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x / 255, name="scale"), Capsule()]).save(name)
    model = run(code.replace("net.h5", name), Capsule=Capsule).model
    assert_allclose(outputs(model, np.array([[0.0, 255.0]])), [[1, 2]])


@runs("docs/devices.md", "Devices and strategies")
def test_choosing_a_device(code, few):
    """With the CPU in the GPU's place. test_devices.py has a second device."""
    regraft.Editor(small()).save("run.regraft")
    assert run(code.replace("gpu:1", "cpu:0"), data=few).editor.memory().device == "cpu:0"


@on_tensorflow
@runs("docs/devices.md", "Several devices on one machine")
def test_a_mirrored_strategy(code, few):
    tf = import_module("tensorflow")
    editor = run(code, tf=tf, make_and_compile=small, x=few[0], y=few[1]).editor
    assert len(editor.history["loss"]) == 5 and "hidden_2" not in editor.layers
    assert isinstance(editor.model.weights[0].value, tf.distribute.DistributedValues)


@on_tensorflow
@runs("docs/devices.md", "Several workers")
def test_several_workers(code, tmp_path):
    with socket.socket() as one, socket.socket() as other:
        one.bind(("127.0.0.1", 0)), other.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (one, other)]}
    given = """
from pathlib import Path
import keras, numpy as np, regraft, tensorflow as tf
x = y = np.ones((8, 2), "float32")
def make_and_compile():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, name="a"), keras.layers.Dense(2)])
    model.compile("adam", "mse")
    return model
"""
    (tmp_path / "script.py").write_text('editor.update("a", units=5)\neditor.fit()', encoding="utf-8")
    (worker := tmp_path / "worker.py").write_text(given + code, encoding="utf-8")
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in (0, 1)]
    outputs_of([start(worker, TF_CONFIG=config) for config in configs])
    assert regraft.read_model("final.keras").get_layer("a").units == 5


@runs("docs/architecture.md", "Add a layer rule")
def test_adding_a_rule(code, monkeypatch):
    model = chain((3,), layers.ReversibleEmbedding(9, 4, tie_weights=False, name="a"), dtype="int32")
    weights, tokens = {"a/embeddings", "a/reverse_embeddings"}, np.arange(9).reshape(3, 3)
    unruled = regraft.Editor(model)
    assert unruled.update("a", output_dim=6).notes[0].startswith("Checked on random inputs")

    monkeypatch.setattr(channel_layout, "_RULES", dict(channel_layout._RULES))
    exec(code, vars(sys.modules["regraft.channels.linear_rules"]) | {"RULES": channel_layout._RULES})
    editor = regraft.Editor(model)
    report = editor.update("a", output_dim=6)
    assert (set(report.resized), report.notes) == ({*weights, "out/kernel"}, ())
    assert difference(outputs(editor.model, tokens), outputs(model, tokens)) < 1e-6
    old, *others = (each.get_layer("a") for each in (model, editor.model, unruled.model))
    for new in others:
        assert_allclose(array(new(new(tokens), reverse=True)), array(old(old(tokens), reverse=True)), atol=1e-6)


@runs("docs/blocks.md", "Editing a block")
def test_editing_a_block(code):
    model, x = around(TransformerBlock(8, 2, 12))
    editor = regraft.Editor(model, (x[:64], outputs(model, x[:64])))
    run(code, editor=editor)
    assert any(path.startswith("block/ffn") for path in editor.last_report.refitted)
    editor.undo()
    assert difference(outputs(editor.model, x), outputs(model, x)) < 1e-5
    assert not editor.model.get_layer("block").ffn.trainable_weights


@on_tensorflow
@runs("docs/subclassed.md", "Parts")
def test_editing_a_part(code):
    images = np.random.default_rng(0).random((64, 64), np.float32)
    editor = run(code, gan=(original := gan()), images=images).editor
    assert type(editor.model) is type(original) and editor.model.generator.get_layer("hidden").units == 8
    assert "generator/out/kernel" in editor.last_report.refitted


def test_the_sample_panel_imports_what_there_is():
    (panel,) = (block.text for block in blocks_of("docs/architecture.md") if block.language == "tsx")
    imports = re.findall(r'import (?:type )?\{ (\w+) \} from "\.\./(.*)"', panel)
    assert len(imports) == panel.count("import ")
    for name, module in imports:
        (source,) = (ROOT / "js" / "src").glob(f"{module}.ts*")
        assert re.search(rf"export \w+ {name}\b", source.read_text(encoding="utf-8")), (name, module)
