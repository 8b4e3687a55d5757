"""What the kernel sends the page: the types of its messages, and the view of the graph."""

import json
import runpy

import anywidget
import keras
from keras import layers
from page import Mirror, layers_in, layers_on_screen, shown
from project import ROOT

from regraft import Editor
from regraft.widget.messages import Traits


def nested():
    left, right = keras.Input((4,), name="left"), keras.Input((4,), name="right")
    total = layers.Add(name="sum")([left, right])
    block = keras.Model([left, right], [total, layers.Dense(3, name="side")(total)], name="block")
    start, twice = keras.Input((4,), name="start"), layers.Dense(4, name="twice", trainable=False)
    return keras.Model(start, keras.ops.tanh(block([start, twice(twice(start))])[1]))


def test_the_typescript_types_are_those_of_the_messages():
    generator = runpy.run_path(str(ROOT / "js" / "generate_types.py"))
    assert generator["TARGET"].read_text(encoding="utf-8") == generator["typescript"](), "Run js/generate_types.py."


def test_the_widget_syncs_the_traits_that_the_messages_list(page):
    of_every_widget = anywidget.AnyWidget.class_trait_names()
    assert set(Mirror(page).state()) - {*of_every_widget, "_esm", "_css", "_anywidget_id"} == set(
        Traits.__annotations__
    )


def test_a_layer_is_sent_with_its_wires_shapes_and_costs(editor):
    layer = layers_on_screen(editor)["hidden_1"]
    assert layer.pop("settings")["units"] == 16
    assert layer == {
        "path": "hidden_1",
        "type": "Dense",
        "role": "layer",
        "frozen": False,
        "calls": 1,
        "sources": [{"path": "pixels", "output": 0}],
        "shapes": [[None, 16]],
        "flops": 2 * 64 * 16 + 2 * 16,
        "weights": [["kernel", [64, 16], 4 * 64 * 16], ["bias", [16], 4 * 16]],
        "wiring": None,
        "inner": None,
    }
    assert layers_on_screen(editor)["pixels"]["settings"]["shape"] == [64]


def test_nested_models_shared_layers_and_operations_are_told_apart():
    found = layers_on_screen(Editor(nested()))
    *_, last = found.values()
    assert [found[path]["role"] for path in ("start", "twice", "block")] == ["input", "layer", "model"]
    assert (last["role"], last["sources"]) == ("operation", [{"path": "block", "output": 1}])
    assert (found["twice"]["calls"], [path for path in found if found[path]["frozen"]]) == (2, ["twice"])
    assert found["block"]["inner"]["inputs"] == ["block/left", "block/right"]
    assert [each["path"] for each in found["block"]["inner"]["outputs"]] == ["block/sum", "block/side"]
    assert [each["path"] for each in found["block/sum"]["sources"]] == ["block/left", "block/right"]


def test_a_layer_shows_as_frozen_though_its_config_does_not_say_so():
    class Terse(layers.Dense):
        def get_config(self):
            return {"units": self.units, "name": self.name}

    editor = Editor(keras.Sequential([keras.Input((4,), name="start"), Terse(2, name="terse")]))
    editor.freeze()
    assert {path: layer["frozen"] for path, layer in layers_on_screen(editor).items()} == {
        "start": False,
        "terse": True,
    }


def test_an_edit_changes_the_view_of_the_layers_after_it_and_undo_brings_it_back(editor):
    editor.insert(layers.ReLU(name="relu"), after="hidden_1")
    before = layers_on_screen(editor)
    editor.update("hidden_1", units=5)
    assert (layers_on_screen(editor)["relu"]["shapes"], layers_on_screen(editor)["hidden_2"]["weights"][0][1][0]) == (
        [[None, 5]],
        5,
    )
    editor.undo()
    assert layers_on_screen(editor) == before


def test_what_is_alike_in_several_layers_is_sent_once():
    editor = Editor(keras.Sequential([keras.Input((3,)), *(layers.Dense(4) for _ in range(4))]))
    view = json.loads(shown(editor, "_model"))
    assert [layer["details"] for layer in view["graph"]["layers"]] == [0, 1, 2, 2, 2]
    assert ([each["settings"] for each in view["details"]], len(view["settings"])) == ([0, 1, 1], 2)


def test_objects_are_labelled_by_their_names_and_code_is_marked():
    hidden, double = layers.Dense(4, keras.ops.tanh, name="hidden"), layers.Lambda(lambda x: 2 * x, name="double")
    found = layers_on_screen(Editor(keras.Sequential([keras.Input((4,)), hidden, double])))
    settings = found["hidden"]["settings"]
    assert [settings[name]["label"] for name in ("kernel_initializer", "dtype")] == ["GlorotUniform", "float32"]
    activation = settings["activation"]  # Keras 3.13 writes only its name.
    assert (activation if isinstance(activation, str) else activation["label"]) == "tanh"
    assert [name for name in ("function", "dtype") if found["double"]["settings"][name]["is_code"]] == ["function"]


def test_an_object_setting_comes_back_from_the_page_with_one_part_changed(editor, page):
    editor.update("hidden_1", kernel_regularizer=keras.regularizers.L1L2(0.5, 0.25))
    setting = layers_on_screen(editor)["hidden_1"]["settings"]["kernel_regularizer"]
    assert (setting["label"], setting["settings"]) == ("L1L2", {"l1": 0.5, "l2": 0.25})
    setting["settings"]["l1"] = 2.0
    page.ask("update", name="hidden_1", settings={"kernel_regularizer": setting})
    assert editor.model.get_layer("hidden_1").kernel_regularizer.get_config() == {"l1": 2.0, "l2": 0.25}


def test_the_page_names_a_new_object_by_its_family_and_class(editor, page):
    chosen = {"label": "MaxNorm", "settings": {"max_value": 3}, "is_code": False, "made_from": "constraints"}
    page.ask("update", name="hidden_1", settings={"kernel_constraint": chosen})
    constraint = editor.model.get_layer("hidden_1").kernel_constraint
    assert (type(constraint), constraint.max_value) == (keras.constraints.MaxNorm, 3)


def test_a_drafts_problems_have_kinds_and_its_unreached_layers_no_shapes(page):
    page.ask("unwire", source="hidden_1", target="hidden_2")
    draft = shown(page, "_draft")
    assert {path: each["kind"] for path, each in draft["problems"].items()} == {
        "hidden_1": "unused",
        "hidden_2": "no input",
    }
    assert [path for path, layer in layers_in(draft["model"]).items() if layer["shapes"]] == ["pixels", "hidden_1"]
