"""Finding what to cut and cutting it, in a real notebook."""

import re

from editors import LIKE_COLAB, show
from playwright.sync_api import expect

COUNT_PREVIEWS = """
previews = []
editor.widget.on_msg(lambda _, message, __: message["type"] == "preview" and previews.append(time.sleep(0.4)))
"""
SLOW_IN_A_TASK = """
go_on = threading.Event()
def wait(x):
    threading.current_thread().name == "regraft task" and go_on.wait(60)
    return x
editor.insert(layers.Lambda(wait, output_shape=(64,)), after="pixels")
"""


def test_the_slider_previews_the_latest_width_and_narrows_to_it(notebook, view):
    notebook.run(COUNT_PREVIEWS)
    view.layer("hidden_2").click()
    expect(view.field("Importance of each unit")).to_be_visible()
    slider, outlook = view.field("units to keep"), view.field("Width of units").get_by_role("status")
    for _ in range(12):
        slider.press("ArrowLeft", delay=70)
    loss = notebook.value("editor.preview.update('hidden_2', units=4).after['loss']")
    expect(outlook).to_contain_text(re.compile(rf"loss \S+ → {f'{loss:.6f}'[:4]}.*1,754 → 1,358 parameters.*FLOPs"))
    assert notebook.value("len(previews)") < 9
    notebook.run("editor.update('hidden_1', units=8)")
    expect(outlook).to_contain_text("1,106 → 806 parameters")
    view.button("Narrow to 4 units").click()
    expect(view.field("units")).to_have_value("4")
    expect(slider).to_have_attribute("max", "4")


def test_colours_show_costs_importance_and_ties(notebook):
    view = show(notebook, "residual(), data, data")
    view.field("Colour by").select_option("FLOPs")
    expect(view.field("Legend")).to_contain_text("2.06 k FLOPs")
    expect(view.layer("b")).to_contain_text("528 FLOPs")
    view.field("Colour by").select_option("Time")
    expect(view.layer("stem")).to_contain_text(" ms")
    view.field("Colour by").select_option("Importance")
    notebook.run("editor.rename('a', 'first')")
    expect(view.layer("first")).to_contain_text("loss ")
    view.field("Colour by").select_option("Tied widths")
    view.button("Tie A 2 layers").click()
    notebook.until("editor.selected == ('stem', 'b')")


def test_every_relu_gets_gelu_and_a_dropout_after_it(notebook, view):
    view.field("Find a layer").fill("relu")
    view.root.get_by_role("option", name="Every layer with relu").click()
    view.field("activation").select_option("gelu")
    notebook.until("[each.activation.__name__ for each in editor.model.layers] == ['gelu'] * 3 + ['softmax']")
    view.button("Add after each").click()
    view.add(None, "Dropout")
    notebook.until("[type(each).__name__ for each in editor.model.layers] == ['Dense', 'Dropout'] * 3 + ['Dense']")
    view.button("Undo").click()
    view.button("Undo").click()
    notebook.until("[each.activation.__name__ for each in editor.model.layers] == ['relu'] * 3 + ['softmax']")


def test_shrinking_where_a_background_threads_messages_are_lost_and_comparing_the_versions(notebook, view):
    notebook.run(f"{LIKE_COLAB}\neditor.checkpoint('whole')")
    view.open("Shrink")
    view.type("Percent to keep", "0.1")
    expect(view.root.get_by_role("alert")).to_contain_text("Cannot shrink")
    view.field("Percent to keep").fill("50")
    view.button("Preview").click()
    view.field("Task").get_by_role("button", name="Apply").click()
    expect(view.field("Last edit")).to_contain_text("FLOPs")
    assert abs(notebook.value("editor.last_report.flops_after / editor.last_report.flops_before") - 0.5) <= 0.02
    notebook.run("editor.checkpoint('half'); editor.remove('hidden_2')")
    view.open("Timeline")
    view.button("Compare all").click()
    expect(view.field("Side by side").locator("tbody th")).to_have_text(["1 whole", "2 half", "3 now"])
    expect(view.field("Quality against size").locator("circle")).to_have_count(3)
    view.field("Versions to compare with now").get_by_label("whole").uncheck()
    expect(view.field("Comparison").locator("[data-group=removed]")).to_contain_text("hidden_2")
    view.button("Back").click()
    view.field("Teacher").select_option("whole")
    view.train(1, total=1)
    assert "teacher=" in notebook.value("editor.script()")


def test_a_shrink_outlasts_a_cell_and_ends_with_cancel_or_an_interrupt(notebook, view):
    notebook.run(SLOW_IN_A_TASK)
    view.open("Shrink")
    for end in (view.button("Cancel").click, lambda: notebook.command("notebook:interrupt-kernel")):
        notebook.run("go_on.clear()")
        view.button("Shrink").click()
        expect(view.field("Task progress")).to_be_visible()
        notebook.run_cell(1, "1 + 1")
        view.layer("hidden_2").click()
        notebook.until("editor.widget._selected == ['hidden_2']")
        end()
        expect(view.field("Task")).to_contain_text("Cancelling")
        notebook.run("go_on.set()")
        expect(view.field("Task")).to_have_count(0)
        assert notebook.value("editor.model.count_params()") == 1754
