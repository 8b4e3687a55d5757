"""Files and configs that name KerasHub's classes need no `custom_objects`, and reach nothing else of it."""

import json
import zipfile

import keras
import keras_hub
import numpy as np
import pytest
from hub_models import SENTENCES, causal_lm, gpt2, text_classifier
from numpy.testing import assert_array_equal

import regraft
from regraft import EditError, Editor, FormatError


def chain(entry):
    first = {"class_name": "InputLayer", "module": "keras.layers", "config": {"name": "x", "batch_shape": [None, 2]}}
    return {"module": "keras", "class_name": "Sequential", "config": {"name": "chain", "layers": [first, entry]}}


def layer(class_name, module="keras.layers", registered=None, **settings):
    config = {"name": "odd", **settings}
    return {"module": module, "class_name": class_name, "config": config, "registered_name": registered}


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


def tokenizer(name, **settings):
    return layer(name, getattr(keras_hub.tokenizers, name).__module__, f"keras_hub>{name}", **settings)


def test_a_config_with_its_layers_and_activations_opens():
    block = keras_hub.layers.TransformerEncoder(6, 2, activation=gpt2().transformer_layers[0].activation, name="block")
    config = json.loads(keras.Sequential([keras.Input((3, 4)), block]).to_json())
    opened = Editor(config).model.get_layer("block")
    assert (type(opened), opened.activation) == (type(block), block.activation)


@pytest.mark.parametrize("make", [causal_lm, pytest.param(text_classifier, marks=pytest.mark.thorough)])
def test_the_file_of_a_task_is_read_with_its_tokenizer(make, tmp_path):
    (task := make()).save(path := tmp_path / "task.keras")
    read = regraft.read_model(path)
    assert type(read) is type(task)
    assert_array_equal(np.asarray(read.predict_on_batch(SENTENCES)), np.asarray(task.predict_on_batch(SENTENCES)))


@pytest.mark.parametrize(
    ("entry", "says"),
    [
        (layer("Lambda", function=function("builtins", "keras_hub>upload_preset")), "not a plain part"),
        (layer("Lambda", function=function("builtins", "upload_preset")), 'no function "upload_preset"'),
        (layer("Lambda", function=function("keras_hub.src.utils.preset_utils", "get_file")), "not a plain part"),
        (layer("Lambda", function="keras_hub>compute_word_piece_vocabulary"), "not a plain part"),
        (layer("Lambda", function="keras_hub>WhisperTokenizer"), "in the place of a function"),
        (layer("Dense", units=1, activation="keras_nlp>upload_preset"), "not a plain part"),
        (layer("PresetLoader", "keras_hub.src.utils.preset_utils"), "not a plain part"),
        (layer("Novelty", "keras_hub.src.layers.novelty"), 'has no "Novelty"'),
        (tokenizer("WhisperTokenizer", special_tokens="tokens.json"), 'read its special_tokens from the file "tokens'),
        (tokenizer("BytePairTokenizer", vocabulary={"a": 0}, merges="merges.txt"), "read its merges from the file"),
        (tokenizer("LlamaTokenizer", proto="model.spm"), "read its proto from the file"),
    ],
)
def test_what_loads_or_names_a_file_is_refused(entry, says):
    with pytest.raises(EditError, match=says):
        Editor(chain(entry))


def test_a_backbone_of_endless_depth_is_refused(tmp_path):
    gpt2().save(good := tmp_path / "good.keras")
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(bad := tmp_path / "bad.keras", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b'"num_layers": 3', b'"num_layers": 3000000'))
    with pytest.raises(FormatError, match="more than the limit"):
        regraft.read_model(bad)
