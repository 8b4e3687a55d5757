"""KerasHub's models go through a workspace and a script, with no `custom_objects`."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from hub_models import (
    BACKBONES,
    SENTENCES,
    SENTIMENTS,
    causal_lm,
    image_classifier,
    inputs_for,
    photos,
    text_classifier,
)
from models import array, same, values
from numpy.testing import assert_equal

import regraft
from regraft import Editor


def outputs(model, x):
    return keras.tree.map_structure(array, model(x))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.regraft"


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.thorough] * (n != "llama")) for n in BACKBONES])
def test_a_backbone_comes_back(name, path):
    editor = Editor(model := BACKBONES[name]())
    editor.save(path)
    loaded = regraft.load(path)
    assert type(loaded.model) is type(model) and loaded.layers == editor.layers
    assert same(values(loaded.model), values(model))
    assert_equal(outputs(loaded.model, x := inputs_for(model)), outputs(model, x))


def edited_lm():
    keras.utils.set_random_seed(0)
    task = causal_lm(name="backbone")
    task.compile("adam", sampler="greedy", run_eagerly=True)
    return Editor(task, (np.array(SENTENCES),), batch_size=8, seed=0)


@pytest.mark.thorough
def test_an_edited_task_generates_and_trains_on_and_its_script_replays(path):
    editor = edited_lm()
    editor.remove("backbone/transformer_layer_1")
    editor.update("backbone/transformer_layer_0", intermediate_dim=32)
    editor.fit(verbose=0)
    editor.save(path)
    loaded = regraft.load(path, editor.data)
    assert len(loaded.model.backbone.transformer_layers) == loaded.model.backbone.num_layers == 2
    assert loaded.model.generate("a good", max_length=9) == editor.model.generate("a good", max_length=9)
    for each in (editor, loaded):
        each.fit(verbose=0)
    exec(editor.script(), {"editor": (replay := edited_lm())})
    for each in (loaded, replay):
        assert each.history == editor.history and same(values(each.model), values(editor.model))


def test_lora_inside_its_blocks_comes_back(path):
    model = BACKBONES["gpt2"](num_layers=1)
    model.enable_lora(2)
    for weight in model.trainable_weights:
        weight.assign(np.full(weight.shape, 0.1, "float32"))
    Editor(model).save(path)
    loaded = regraft.load(path).model
    assert [each.path for each in loaded.trainable_weights] == [each.path for each in model.trainable_weights]
    assert_equal(outputs(loaded, x := inputs_for(model)), outputs(model, x))


@pytest.mark.parametrize(("make", "x"), [(text_classifier, SENTENCES), (image_classifier, photos()[0])])
def test_a_task_keeps_its_preprocessor(make, x, path):
    Editor(task := make()).save(path)
    assert_equal(array(regraft.read_model(path).predict_on_batch(x)), array(task.predict_on_batch(x)))


@pytest.mark.parametrize("make", [pytest.param(BACKBONES["gpt2"], marks=pytest.mark.thorough), text_classifier])
def test_its_own_file_opens(make, tmp_path):
    (model := make()).save(tmp_path / "a.keras")
    opened = Editor(tmp_path / "a.keras").model
    assert type(opened) is type(model) and same(values(opened), values(model))


@pytest.mark.thorough
def test_a_new_process_imports_kerashub_for_the_file(path):
    Editor(task := text_classifier(), (np.array(SENTENCES), SENTIMENTS)).save(path)
    code = "import regraft, sys; print(regraft.load(sys.argv[1]).model.predict(['so good'], verbose=0).tolist())"
    ended = subprocess.run([sys.executable, "-c", code, path], capture_output=True, encoding="utf-8", check=True)
    assert_equal(json.loads(ended.stdout), task.predict(["so good"], verbose=0).tolist())
