"""An edited Backbone or Task is of its own class, and that class's methods and files work."""

import json
import subprocess
import sys

import keras
import keras_hub
import numpy as np
import pytest
from hub_models import (
    BACKBONES,
    SENTENCES,
    causal_lm,
    inputs_for,
    text_classifier,
)
from keras import layers
from models import array
from numpy.testing import assert_allclose

import regraft
from regraft import EditError, Editor

PROMPT = {"token_ids": np.array([[3, 9, 0, 0, 0, 0], [5, 4, 7, 0, 0, 0]], "int32")}
PROMPT["padding_mask"] = PROMPT["token_ids"] > 0


def lively(model):
    """With weights so large that each layer tells in the outputs."""
    random = np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.7, each.shape) for each in model.weights])
    return model


def talker(**settings):
    task = lively(causal_lm(name="gpt", **settings))
    task.compile(sampler="greedy", run_eagerly=True)
    return task


def outputs(model, x):
    return np.concatenate([array(each).ravel() for each in keras.tree.flatten(model(x))])


def assert_generates_by_its_graph(model):
    expected = PROMPT["token_ids"].copy()
    for row, start in zip(expected, (2, 3), strict=True):
        for at in range(start, len(row)):
            logits = model({"token_ids": row[None, :at], "padding_mask": np.ones((1, at), "int32")})
            row[at] = array(logits)[0, -1].argmax()
    preprocessor, model.preprocessor = model.preprocessor, None
    try:
        assert model.generate(dict(PROMPT), stop_token_ids=None)["token_ids"].tolist() == expected.tolist()
    finally:
        model.preprocessor = preprocessor


def test_a_task_opens_as_its_class_with_its_preprocessor_and_its_tied_embedding():
    task = talker()
    model, x = Editor(task).model, inputs_for(task)
    assert (type(model), type(model.backbone)) == (type(task), type(task.backbone))
    assert model.preprocessor is task.preprocessor
    assert model.get_layer("token_embedding") is model.backbone.token_embedding
    assert [each.path for each in model.weights] == [each.path for each in task.weights]
    assert model.backbone.get_config() == task.backbone.get_config()
    assert (outputs(model, x) == outputs(task, x)).all()


def test_generate_follows_a_dropped_block_and_is_no_change_to_the_model():
    task = talker()
    task.compile(sampler="greedy")
    before = task.generate("a good", max_length=10, stop_token_ids=None)
    editor = Editor(task)
    editor.remove("gpt/transformer_layer_1")
    model = editor.model
    assert [each.name[-1] for each in model.backbone.transformer_layers] == ["0", "2"]
    assert (model.backbone.num_layers, model.backbone.num_heads) == (2, 4)
    script = editor.script()
    assert model.generate("a good", max_length=10, stop_token_ids=None) != before
    assert editor.script() == script
    assert_generates_by_its_graph(model)


def test_a_duplicated_block_joins_the_list_and_the_config_also_after_a_workspace(page_of, tmp_path):
    editor = Editor(talker(num_layers=2))
    page_of(editor).ask("duplicate", names=["gpt/transformer_layer_0"])
    lively(editor.model)
    editor.save(tmp_path / "a.regraft")
    for model in (editor.model, regraft.load(tmp_path / "a.regraft").model):
        names = [each.name.removeprefix("transformer_layer_") for each in model.backbone.transformer_layers]
        assert (names, model.get_config()["backbone"]["config"]["num_layers"]) == (["0", "0_copy", "1"], 3)
        assert_generates_by_its_graph(model)


EDITS = {
    "a layer between blocks": lambda editor: editor.insert(layers.ReLU(), after="gpt/transformer_layer_0"),
    "no last norm": lambda editor: editor.remove("gpt/layer_norm"),
    "other heads in one block": lambda editor: editor.update("gpt/transformer_layer_1", num_heads=2),
    "a layer after the backbone": lambda editor: editor.insert(layers.ReLU(), after="gpt"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_generate_computes_the_graph_where_the_class_would_not(edit):
    editor = Editor(talker(num_layers=2), repair=False)
    EDITS[edit](editor)
    assert_generates_by_its_graph(editor.model)
    with pytest.raises(EditError, match=r"GPT2CausalLM\.call_with_cache calls the layers as a GPT2"):
        editor.model.call_with_cache(PROMPT["token_ids"], np.zeros((2, 2, 2, 6, 4, 4), "float32"), 0)


def test_generating_without_a_cache_compiles_and_stops_as_with_one():
    task = talker(num_layers=1)
    task.preprocessor = None
    editor = Editor(task)
    editor.insert(layers.Identity(), after="gpt/embeddings_add")
    stop = int(task.generate(dict(PROMPT), stop_token_ids=None)["token_ids"][0, 3])
    for sampler in ("greedy", keras_hub.samplers.BeamSampler(2)):
        task.compile(sampler=sampler, run_eagerly=True)
        editor.model.compile(sampler=sampler)
        ours, theirs = (each.generate(dict(PROMPT), stop_token_ids=[stop]) for each in (editor.model, task))
        assert {key: each.tolist() for key, each in ours.items()} == {k: each.tolist() for k, each in theirs.items()}
    editor.model.compile(sampler="contrastive", run_eagerly=True)
    with pytest.raises(EditError, match="it needs another sampler"):
        editor.model.generate(dict(PROMPT), stop_token_ids=None)


def test_a_block_of_another_width_keeps_the_cache():
    editor = Editor(talker(num_layers=2))
    editor.update("gpt/transformer_layer_0", intermediate_dim=8)
    model, x = editor.model, inputs_for(editor.model, 2)
    logits = model.call_with_cache(x["token_ids"], keras.ops.zeros((2, 2, 2, 8, 4, 4)), 0)[0]
    assert_allclose(array(logits), array(model(x)), atol=1e-4)


def test_lora_is_taken_up_trained_and_kept_through_an_edit(tmp_path):
    editor = Editor(talker())
    editor.remove("gpt/transformer_layer_2")
    editor.model.backbone.enable_lora(2)
    before = {each.path: array(each) for each in editor.model.weights}
    editor.model.fit(SENTENCES, verbose=0)
    editor.data = SENTENCES
    editor.fit(verbose=0)
    moved = {each.name for each in editor.model.weights if (array(each) != before[each.path]).any()}
    assert moved == {"lora_kernel_a", "lora_kernel_b", "bias"}  # KerasHub leaves the bias beside a LoRA trainable.
    editor.remove("gpt/transformer_layer_0")
    backbone = editor.model.backbone
    assert len(editor.model.trainable_weights) == 6
    assert_generates_by_its_graph(editor.model)
    backbone.save_lora_weights(str(tmp_path / "a.lora.h5"))
    (stock := type(backbone).from_config(backbone.get_config())).load_lora_weights(str(tmp_path / "a.lora.h5"))
    ours, theirs = ([array(w).tolist() for w in each.weights if "lora" in w.name] for each in (backbone, stock))
    assert ours == theirs != []
    editor.undo()
    assert (editor.model.backbone.num_layers, len(editor.model.trainable_weights)) == (2, 12)
    assert editor.model.backbone.get_config()["num_layers"] == 2


def without_a_block_and_narrower():
    editor = Editor(talker())
    editor.remove("gpt/transformer_layer_0")
    for name in ("gpt/transformer_layer_1", "gpt/transformer_layer_2"):
        editor.update(name, intermediate_dim=16)
    return editor


def test_the_files_of_an_edited_task_load_as_its_class(tmp_path):
    editor = without_a_block_and_narrower()
    model, x = editor.model, inputs_for(editor.model)
    config = model.backbone.get_config()
    assert [config[key] for key in ("num_layers", "intermediate_dim", "hidden_dim")] == [2, 16, 16]
    assert model.backbone.intermediate_dim == 16
    model.save_to_preset(str(tmp_path / "preset"))
    editor.export(tmp_path / "a.keras")
    preset = keras_hub.models.CausalLM.from_preset(str(tmp_path / "preset"))
    for loaded in (preset, keras.saving.load_model(tmp_path / "a.keras")):
        assert type(loaded) is type(model)
        assert loaded.preprocessor.tokenizer.get_vocabulary() == model.preprocessor.tokenizer.get_vocabulary()
        assert_allclose(outputs(loaded, x), outputs(model, x), atol=1e-5)
    assert Editor(preset).model.backbone.get_config()["num_layers"] == 2
    preset.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")


def test_what_no_config_can_say_is_no_preset_and_is_saved_as_a_plain_model(tmp_path):
    editor = Editor(talker(num_layers=2))
    editor.update("gpt/transformer_layer_1", intermediate_dim=8)
    model, x = editor.model, inputs_for(editor.model)
    with pytest.raises(EditError, match=r'would not make "transformer_layer_1"\. Use editor\.export'):
        model.save_to_preset(str(tmp_path / "preset"))
    assert not list(tmp_path.iterdir())
    for save in (editor.export, model.save):
        with pytest.warns(UserWarning, match="takes what the preprocessor gives"):
            save(tmp_path / "a.keras")
        loaded = keras.saving.load_model(tmp_path / "a.keras")
        assert (type(loaded).__name__, loaded.count_params()) == ("Functional", model.count_params())
        assert type(loaded.optimizer).__name__ == "Adam"
        assert_allclose(outputs(loaded, x), outputs(model, x), atol=1e-5)


def test_a_classifier_keeps_its_class_and_preprocessor_around_a_plain_backbone(tmp_path):
    editor = Editor(lively(text_classifier(name="bert", num_layers=1)))
    editor.update("logits", units=5)
    editor.insert(layers.ReLU(), after="bert/transformer_layer_0")
    editor.model.save(tmp_path / "a.keras")
    loaded = keras.saving.load_model(tmp_path / "a.keras")
    assert (type(loaded), loaded.num_classes, editor.model.num_classes) == (type(editor.model), 5, 5)
    x = loaded.preprocessor(SENTENCES)
    assert_allclose(outputs(loaded, x), outputs(editor.model, editor.model.preprocessor(SENTENCES)), atol=1e-5)


def test_the_lists_of_a_convolutional_backbone_are_found():
    editor = Editor(BACKBONES["resnet"]())
    editor.remove(*(name for name in editor.layers if name.startswith("stack1_block1")))
    assert editor.model.get_config()["stackwise_num_blocks"] == [2, 1]
    assert editor.model.pyramid_outputs["P3"] is editor.model.output
    editor = Editor(BACKBONES["mobilenet"]())
    editor.remove(next(each.name for each in editor.model.layers if getattr(each, "squeeze_excite_ratio", 0)))
    config = editor.model.get_config()
    assert (config["stackwise_num_blocks"], config["stackwise_se_ratio"]) == ([2], [[None, None]])


@pytest.mark.thorough
def test_presets_and_files_load_in_a_process_without_regraft(tmp_path):
    editor = without_a_block_and_narrower()
    x = inputs_for(editor.model)
    editor.model.save_to_preset(str(tmp_path / "preset"))
    expected = [outputs(editor.model, x)]
    editor.remove("gpt/layer_norm")
    with pytest.warns(UserWarning, match="preprocessor"):
        editor.export(tmp_path / "plain.keras")
    expected.append(outputs(editor.model, x))
    np.savez(tmp_path / "x.npz", **x)
    program = """
import json, sys
sys.modules["regraft"] = None
import keras, keras_hub, numpy as np
models = keras_hub.models.CausalLM.from_preset("./preset"), keras.saving.load_model("plain.keras")
print(json.dumps([keras.ops.convert_to_numpy(each(dict(np.load("x.npz")))).ravel().tolist() for each in models]))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, encoding="utf-8")
    assert_allclose(json.loads(printed.splitlines()[-1]), expected, atol=1e-5)
