"""When the observers of an editor's traits hear of a change, and what they may do then."""

import ipywidgets
import pytest
import traitlets
from models import steps


def test_an_observer_that_hears_of_a_direct_change_in_fit_comes_before_the_run(editor):
    heard = []
    editor.observe(lambda _: (editor.stop(), heard.append(dict(editor.history))), "config")
    editor.model.get_layer("hidden_1").trainable = False
    editor.fit(verbose=0)
    assert heard == [{}] and steps(editor) == 4


def test_a_linked_setting_follows_at_once_in_a_batch(editor):
    slider, heard = ipywidgets.IntSlider(), []
    traitlets.link((editor, "batch_size"), (slider, "value"))
    editor.observe(heard.append, "config")
    with editor.batch():
        editor.batch_size = 8
        assert slider.value == 8
        editor.batch_size = 16
        editor.remove("hidden_2")
    assert (slider.value, editor.batch_size, len(heard)) == (16, 16, 1)


def test_an_observer_that_raises_does_not_hide_a_later_change(editor):
    heard = []

    def fail(change):
        heard.append(len(change.new["config"]["layers"]))
        raise ZeroDivisionError

    count = len(editor.layers)
    editor.model.get_layer("hidden_1").trainable = False
    editor.observe(fail, "config")
    with pytest.raises(ZeroDivisionError):
        editor.remove("hidden_2")
    assert heard == [count, count - 1]


def test_the_last_selection_that_is_told_is_the_present_one(editor):
    heard = []
    editor.selected = "hidden_2"
    editor.observe(lambda _: setattr(editor, "selected", "hidden_1"), "config")
    editor.observe(lambda change: heard.append(change.new), "selected")
    editor.remove("hidden_2")
    assert heard[-1] == editor.selected == ("hidden_1",)


def test_a_gesture_is_not_made_underneath_an_open_batch(editor, page):
    with editor.batch():
        editor.rename("hidden_2", "other")
        assert "batch is open" in page.refusal("remove", names=["hidden_2"])
    assert "other" in editor.layers


def test_a_batch_may_hold_back_any_number_of_events(editor):
    heard = []
    editor.observe(heard.append, "config")
    with editor.batch():
        for _ in range(2000):
            editor.log(loss=0.5)
        editor.remove("hidden_2")
    assert len(heard) == 1 and editor.history["loss"] == [0.5] * 2000
