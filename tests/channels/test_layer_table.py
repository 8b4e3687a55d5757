"""The tables in docs/layers.md say what the edits' reports say."""

import re
from fnmatch import fnmatchcase
from functools import partial

import internals
import keras
import numpy as np
import pytest
from layer_types import WIDTH, is_in_this_keras, model_with, operands, part
from manual_pages import names_in, table_under
from zoo import difference, inputs_for, outputs, says_changed

from regraft import Editor

PAGE = "docs/layers.md"
WITH_WEIGHTS = table_under("Layers with weights", PAGE)
WITHOUT = table_under("Layers and operations without weights", PAGE)
SIZES = {"output_shape": [(3, 8), (3, 2)], "depth_multiplier": [2, 1], "num_heads": [4, 1], "units": [8, 1]}
GROUPS = ("kept", "resized", "refitted", "new", "dropped")


def cases(rows):
    return [pytest.param(kind, cells, id=kind) for types, *cells in rows for kind in names_in(types)]


def editor_with(kind):
    if not is_in_this_keras(kind):
        pytest.skip(f"Keras {keras.__version__} has no {kind}.")
    model = model_with(kind)
    return Editor(model, (inputs_for(model, 64), np.zeros((64, 4))), seed=0)


def of(layer, report, *groups):
    return {path for group in groups for path in getattr(report, group) if path.startswith(f"{layer}/")}


def named(cell, report):
    """The paths that a cell of the table stands for."""
    paths, patterns = of("it", report, *GROUPS), {"all": ["*"], "none": []}.get(cell.rstrip(" †"), names_in(cell))
    each = [{path for path in paths if fnmatchcase(path, f"*/{pattern}")} for pattern in patterns]
    assert all(each), f"{cell} names a weight that is not among {paths}"
    return set().union(*each)


def made(editor, edit, *arguments, **settings):
    """The report of an edit that is then undone."""
    report = getattr(editor, edit)(*arguments, **settings)
    editor.undo()
    return report


def tried(editor, edit, *arguments, **settings):
    """The same, and whether the outputs stayed as they were."""
    x = editor.data[0][:8]
    before = outputs(partial(editor.model, training=False), x)
    report = getattr(editor, edit)(*arguments, **settings)
    after = outputs(partial(editor.model, training=False), x)
    editor.undo()
    return report, after.shape == before.shape and difference(after, before) < 1e-5


def refits_the_next(report):
    return "out/kernel" in report.refitted


def test_every_type_that_has_a_rule_is_listed():
    def plain(name):
        return re.sub(r"_|\(.*", "", name).lower()

    listed = {plain(kind) for types, *_ in WITH_WEIGHTS + WITHOUT for kind in names_in(types)}
    other_names = {"GroupedQueryAttention": "GroupQueryAttention", "GetItem": "x[…]"}
    assert {plain(other_names.get(name, name)) for name in internals.types_with_rules()} == listed


@pytest.mark.parametrize(("kind", "cells"), cases(WITH_WEIGHTS))
def test_a_layer_with_weights(kind, cells):
    width, own, wider, another, inserted = cells
    editor = editor_with(kind)
    for setting in names_in(width):
        more, fewer = SIZES.get(setting, [8, 2])
        report, same = tried(editor, "update", "it", **{setting: more})
        assert (of("it", report, *GROUPS[1:]), same) == (of("it", report, "resized"), True)
        assert of("it", report, "resized") == named(own, report)
        editor.update("it", **{setting: more})
        editor.reset("it", "out")  # So that the units that go had something to add.
        report = made(editor, "update", "it", **{setting: fewer})
        assert of("it", report, *GROUPS[1:]) == of("it", report, "resized", "refitted") == named(own, report)
        recurs = re.fullmatch(r"(LSTM|GRU|SimpleRNN|RNN)(Cell)?|Bidirectional", kind)
        assert bool(of("it", report, "refitted")) == bool(recurs)
        assert refits_the_next(report)
        editor.undo(), editor.undo()
    if not wider:
        return

    report, same = tried(editor, "update", "between", units=2 * WIDTH)
    assert of("it", report, *GROUPS[1:]) == of("it", report, "resized") == named(wider, report)
    assert (not same) == says_changed(report) == refits_the_next(report) == ("†" in wider)

    editor.update("between", units=2 * WIDTH)
    editor.reset("between", "it", "out")
    report = made(editor, "update", "between", units=WIDTH)
    editor.undo(), editor.undo()
    solved = set() if kind == "BatchNormalization" else named(another, report)
    assert (of("it", report, "refitted"), of("it", report, "resized")) == (solved, named(wider, report) - solved)

    report = made(editor, "remove", "between")
    assert of("it", report, *GROUPS[1:]) == of("it", report, "refitted") == named(another, report)
    assert solved or refits_the_next(report)

    editor.remove("it")
    report, same = tried(editor, "insert", part(kind), after="between", inputs=["between"] * operands(kind))
    assert of("it", report, *GROUPS) == of("it", report, "new") != set()
    assert ('Starts as the identity: "it".' in report.notes) == (inserted == "the identity")
    assert (not same) == refits_the_next(report) == (inserted == "drawn")


@pytest.mark.parametrize(("kind", "cells"), cases(WITHOUT))
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_type_without_weights(kind, cells):
    report, same = tried(editor_with(kind), "update", "between", units=2 * WIDTH)
    assert not report.new
    if cells == ["passes through"]:
        assert same and "out/kernel" in report.resized and not says_changed(report)
    else:
        assert cells == ["is mixed †"]
        assert says_changed(report) or any("rows that were tried" in note for note in report.notes)
        assert says_changed(report) == (not same)


def test_what_is_the_same_for_every_type():
    editor = editor_with("Conv1D")
    editor.freeze("before")
    edits = {
        "`rename`": [("rename", "before", "first"), ("freeze", "it"), ("unfreeze",)],
        "`reset`": [("reset", "it")],
        "`remove`": [("remove", "it")],
        "`set_outputs`": [("set_outputs", "between")],
        "`replace`": [("replace", "it", keras.layers.Conv1D(WIDTH, 1))],
        "only training": [("update", {"kernel_regularizer": keras.regularizers.L2()})],
        "activation": [("update", {"activation": "tanh"})],
        "`kernel_size`": [("update", {"kernel_size": 5})],
    }
    rows = table_under("The same for every type", PAGE)
    for (key, calls), (edit, own, following) in zip(edits.items(), rows, strict=True):
        assert key in edit
        for method, *given in calls:
            arguments, settings = (["it"], given[0]) if method == "update" else (given, {})
            report = made(editor, method, *arguments, **settings)
            wanted = named(own if names_in(own) else "all", report)
            assert of("it", report, own.split()[-1]) == wanted, edit
            assert of("it", report, "kept") >= named("all", report) - wanted, edit
            assert of("out", report, following) == {"out/kernel", "out/bias"}, edit
    for report in (made(editor, "connect", "it", "before"), made(editor, "update", "between", activation="relu")):
        assert set(report.refitted) == {"it/kernel", "it/bias"}


def test_the_operation_average_is_not_taken_for_the_layer():
    report, same = tried(editor_with("average"), "update", "between", units=2 * WIDTH)
    assert says_changed(report) and refits_the_next(report) and not same


def test_a_grouped_convolution_that_is_left_one_channel_for_each_group():
    assert editor_with("Conv2D(groups=2)").update("between", units=2).new == ("it/kernel",)


def test_a_type_with_no_rule():
    report, same = tried(editor_with("Yours"), "update", "between", units=2 * WIDTH)
    assert (of("it", report, "resized"), of("it", report, "kept")) == ({"it/scale"}, {"it/shift"})
    assert same and not says_changed(report)
    assert not {"Lambda", "StackedRNNCells", "StringLookup", "IntegerLookup"} & internals.types_with_rules()
