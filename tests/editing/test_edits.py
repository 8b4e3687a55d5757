import threading

import keras
import numpy as np
import pytest
import traitlets
from keras import layers
from models import array, cnn, keras_config, mlp, moments, nested, residual, same, two_heads, values

from regraft import EditError, Editor

pytestmark = pytest.mark.core

CHAIN = ["pixels", "hidden_1", "hidden_2", "hidden_3", "out"]


@pytest.mark.parametrize(
    ("place", "index"),
    [({"after": "pixels"}, 1), ({"before": "hidden_3"}, 3), ({"after": "hidden_1", "before": "hidden_2"}, 2), ({}, 5)],
)
def test_insert_goes_where_it_is_told(editor, place, index):
    editor.insert(layers.Dropout(0.1, name="new"), **place)
    assert editor.layers == [*CHAIN[:index], "new", *CHAIN[index:]]
    assert [layer.name for layer in editor.model.layers] == editor.layers[1:]


def test_without_repair_a_weight_whose_shape_changes_is_new_and_the_rest_stay(editor):
    editor.repair = False
    before = editor.model
    report = editor.update("hidden_2", units=np.int64(24))
    assert report.new == ("hidden_2/kernel", "hidden_2/bias", "hidden_3/kernel")
    assert report.kept == ("hidden_1/kernel", "hidden_1/bias", "hidden_3/bias", "out/kernel", "out/bias")
    assert report.dropped == report.resized == report.refitted == ()
    assert editor.model.get_layer("hidden_3").bias is before.get_layer("hidden_3").bias
    assert before.get_layer("hidden_2").kernel.shape == (16, 16)


def test_an_update_of_a_regularizer_reaches_the_kept_weight(editor):
    plain = editor.evaluate()["loss"]
    assert editor.update("out", kernel_regularizer=keras.regularizers.L2(0.5)).new == ()
    penalty = 0.5 * np.sum(array(editor.model.get_layer("out").kernel) ** 2)
    assert editor.evaluate()["loss"] == pytest.approx(plain + penalty, rel=1e-5)
    editor.undo()
    assert editor.evaluate()["loss"] == plain


def test_an_inserted_built_layer_brings_a_copy_of_its_weights(editor):
    donor = layers.Dense(16, name="donor")
    donor.build((None, 16))
    assert editor.insert(donor, after="hidden_1").new == ("donor/kernel", "donor/bias")
    assert same(values(editor.model.get_layer("donor")), values(donor))
    assert editor.model.get_layer("donor").kernel is not donor.kernel


def test_a_built_layer_that_does_not_fit_is_reported(editor):
    donor = layers.Dense(16, name="donor")
    donor.build((None, 5))
    assert '"donor/kernel"' in editor.insert(donor, after="hidden_1").notes[0]


def test_a_whole_model_can_be_inserted(editor):
    editor.insert(
        keras.Sequential([layers.Dense(4, name="a"), layers.Dense(16, name="b")], name="block"), after="hidden_1"
    )
    assert editor.last_report.new == ("block/a/kernel", "block/a/bias", "block/b/kernel", "block/b/bias")
    assert editor.model.get_layer("block").get_layer("a").kernel.shape == (16, 4)


def test_replace_draws_new_weights_and_keeps_the_name_unless_given_one(editor):
    old = editor.model.get_layer("hidden_2").kernel
    report = editor.replace("hidden_2", layers.Dense(16, "tanh"))
    assert (report.new, report.dropped) == (("hidden_2/kernel", "hidden_2/bias"), ())
    assert editor.model.get_layer("hidden_2").kernel is not old
    assert editor.replace("hidden_2", layers.Dropout(0.1, name="drop")).dropped == report.new
    assert editor.layers[2] == "drop"


def test_rename_keeps_weights_moments_and_selection(editor):
    editor.fit(verbose=0)
    kernel, before = editor.model.get_layer("hidden_1").kernel, moments(editor, "hidden_1")
    editor.selected = "hidden_1"
    report = editor.rename("hidden_1", "first")
    assert report.new == report.dropped == ()
    assert editor.model.get_layer("first").kernel is kernel
    assert same(moments(editor, "first"), before)
    assert editor.selected == ("first",)


def test_dicts_of_data_and_losses_follow_renamed_inputs_and_outputs(few):
    x, y = few
    editor = Editor(two_heads(), ({"pixels": x}, {"digit": y, "ink": x.mean(1)}))
    loss = editor.evaluate(editor.data)["loss"]
    editor.rename("pixels", "image")
    editor.rename("digit", "zz")
    editor.insert(layers.Identity(name="aa"), after="ink")
    assert editor.evaluate(editor.data)["loss"] == loss
    assert "zz_accuracy" in editor.fit(verbose=0)


def test_freezing_holds_a_layer_and_unfreezing_returns_its_moments(editor):
    editor.fit(verbose=0)
    weights, before = values(editor.model.get_layer("hidden_1")), moments(editor, "hidden_1")
    editor.freeze("hidden_1")
    editor.fit(verbose=0)
    editor.unfreeze("hidden_1")
    assert same(values(editor.model.get_layer("hidden_1")), weights)
    assert same(moments(editor, "hidden_1"), before)
    editor.fit(verbose=0)
    assert not same(values(editor.model.get_layer("hidden_1")), weights)


def test_reset_makes_new_variables_and_writes_into_none(editor):
    before, start = editor.model, values(editor.model)
    assert editor.reset("hidden_1").new == ("hidden_1/kernel", "hidden_1/bias")
    assert not np.array_equal(values(editor.model)[0], start[0])
    assert same(values(before), start)


def test_a_seed_makes_edits_and_training_repeatable(few):
    def result(seed):
        editor = Editor(mlp(), few, seed=seed)
        keras.utils.set_random_seed(np.random.default_rng().integers(1000).item())
        editor.insert(layers.GaussianNoise(0.5), after="hidden_1")
        editor.update("hidden_2", units=5)
        editor.fit(verbose=0)
        return values(editor.model)

    assert same(result(1), result(1))
    assert not same(result(1), result(2))


def test_a_sequential_is_functional_only_while_it_is_not_a_chain(editor):
    editor.insert(layers.Add(name="skip"), after="hidden_3", inputs=["hidden_1", "hidden_3"])
    assert not isinstance(editor.model, keras.Sequential)
    assert editor.config == keras_config(editor.model)
    editor.remove("skip")
    assert isinstance(editor.model, keras.Sequential)
    assert editor.layers == CHAIN


def test_insert_on_one_edge_leaves_the_other_alone():
    editor = Editor(residual())
    editor.insert(layers.Dense(16, name="shortcut"), after="stem", before="add")
    assert [tensor._keras_history[0].name for tensor in editor.model.get_layer("add").input] == ["shortcut", "b"]
    assert editor.model.get_layer("a").input._keras_history[0].name == "stem"


def test_a_branch_that_is_cut_off_goes_and_is_reported():
    editor = Editor(residual())
    editor.insert(layers.Dense(16, name="shortcut"), after="stem", before="add")
    report = editor.remove("add")
    assert editor.layers == ["pixels", "stem", "a", "b", "out"]
    assert report.dropped == ("shortcut/kernel", "shortcut/bias")
    assert '"shortcut"' in report.notes[0]


def test_layers_inside_a_nested_model_are_edited_by_path():
    editor = Editor(nested())
    assert editor.layers == [
        "pixels",
        "stem",
        "block",
        "block/in",
        "block/one",
        "block/two",
        "head",
        "head/in",
        "head/out",
    ]
    assert editor.remove("block/one").dropped == ("block/one/kernel", "block/one/bias")
    editor.freeze("block")
    assert len(editor.model.trainable_weights) == 4


def test_an_automatic_name_that_is_taken_is_replaced_and_a_chosen_one_refused():
    source = keras.Sequential([keras.Input((4,)), layers.Dense(4, name="dense"), layers.Dense(4)])
    editor = Editor(source)
    with pytest.raises(EditError, match="already a layer"):
        editor.insert(layers.Dense(4, name=source.layers[1].name))
    # On a new thread, Keras' names start again at "dense".
    thread = threading.Thread(target=lambda: editor.insert(layers.Dense(2)))
    thread.start()
    thread.join()
    assert len(set(editor.layers)) == 4


def test_a_batch_is_checked_at_the_end_and_is_one_step(few):
    editor = Editor(cnn(), few)
    start, fired = editor.config, []
    editor.observe(fired.append, "config")
    with editor.batch() as result:
        editor.insert(layers.Conv2D(2, 3, name="late"), after="flatten")
        editor.remove("flatten")
        editor.insert(layers.GlobalAveragePooling2D(name="pool"), after="late")
        assert "flatten" not in editor.layers
    assert len(fired) == 1
    assert result.report is editor.last_report
    assert (result.report.new, result.report.refitted) == (("late/kernel", "late/bias"), ("out/kernel", "out/bias"))
    editor.undo()
    assert editor.config == start


def test_an_error_in_a_batch_leaves_nothing(editor):
    with pytest.raises(KeyError), editor.batch():
        editor.remove("hidden_1")
        raise KeyError
    assert editor.layers == CHAIN
    assert editor.last_report is None


def test_observers_of_config_fire_once_per_edit_and_see_its_model(editor):
    seen = []
    editor.observe(lambda change: seen.append((change.old, change.new, keras_config(editor.model))), "config")
    start = editor.config
    editor.remove("hidden_1")
    editor.freeze()
    editor.reset()
    editor.undo()
    editor.redo()
    editor.config = start
    assert len(seen) == 6
    assert [old for old, _, _ in seen] == [start, *(new for _, new, _ in seen[:-1])]
    assert all(new == built for _, new, built in seen)


def test_traits_link_to_other_widgets(editor):
    class Controls(traitlets.HasTraits):
        rate = traitlets.Float()
        size = traitlets.Int()

    controls = Controls()
    traitlets.link((editor, "learning_rate"), (controls, "rate"))
    traitlets.link((editor, "batch_size"), (controls, "size"))
    assert (controls.rate, controls.size) == (0.001, 32)
    controls.rate, editor.batch_size = 0.05, 8
    assert (editor.learning_rate, controls.size) == (0.05, 8)


def test_a_report_reads_as_text_and_keeps_names_as_text_in_html():
    model = keras.Sequential([keras.Input((2,)), layers.Dense(3, name="a"), layers.Dense(1, name="b")])
    report = Editor(model, repair=False).remove("a")  # So that a weight is new.
    assert str(report) == (
        'Remove "a": 13 → 3 parameters\n  FLOPs    22 → 5 (-77.3%)\n'
        "  kept     b/bias\n  new      b/kernel\n  dropped  a/kernel, a/bias"
    )
    assert "<img" not in type(report)(new=("<img src=x>",), notes=("<img>",))._repr_html_()


def test_a_report_on_many_layers_counts_them_and_folds_the_names():
    names = [f"d{n}" for n in range(20)]
    editor = Editor(keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=name) for name in names)]))
    report = editor.freeze(*names)
    headline, _, kept = str(report).splitlines()
    assert headline.startswith('Freeze 20 layers ("d0", "d1", "d2" and 17 more): ')
    assert kept == "  kept     40 weights: d0/kernel, d0/bias, d1/kernel, d1/bias and 36 more"
    in_sight, _, folded = report._repr_html_().partition("<details><summary>40 weights</summary>")
    assert "d19" not in in_sight and all(f"{name}/kernel, {name}/bias" in folded for name in names)
    assert all(len(str(each).splitlines()[0]) < 90 for each in (editor.reset(*names), editor.remove(*names[1:])))
