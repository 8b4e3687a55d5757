"""Large models, and how the widget fits into the page around it."""

import re
from pathlib import Path

import pytest
from editors import show
from lab import until
from playwright.sync_api import expect

AXE = Path(__file__).parents[2] / "js/node_modules/axe-core/axe.min.js"
TOWER = """
def tower(blocks):
    x = start = keras.Input((8,), name="input")
    for block in range(blocks):
        y = layers.Dense(8, name=f"block{block}_b")(layers.Dense(8, "relu", name=f"block{block}_a")(x))
        x = layers.Add(name=f"block{block}_add")([x, y])
    return keras.Model(start, layers.Dense(2, name="out")(x))
"""


def camera(view):
    return view.root.locator(".regraft-content").get_attribute("style")


def inside(inner, outer):
    one, other = inner.bounding_box(), outer.bounding_box()
    return all(
        other[at] - 1 <= one[at] <= other[at] + other[size] - one[size] + 1
        for at, size in [("x", "width"), ("y", "height")]
    )


def tour(view):
    """Opens each tab, menu and card of an editor of `nested()` in turn, and yields its name."""
    view.train(1, total=1)
    view.button("Step").click()
    view.expect_state("paused")
    view.wire("pixels", "stem")
    expect(view.field("Join")).to_be_visible()
    yield "Join"
    view.button("Stop").click()
    view.button("Add a layer between pixels and stem").click()
    view.button("Conv2D").click()
    expect(view.field("filters")).to_be_visible()
    yield "New layer"
    view.layer("stem").click()
    view.button("Freeze").click()
    view.type("units", 12)
    view.root.get_by_text("More settings").click()
    expect(view.layer("stem")).to_contain_text("(None, 12)")
    view.field("Colour by").select_option("Importance")
    expect(view.layer("stem")).to_contain_text("loss ")
    view.field("units to keep").fill("6")
    expect(view.field("Width of units")).to_contain_text("FLOPs")
    view.button("Reset").hover()
    expect(view.field("Preview")).to_contain_text("loss")
    yield "Layer"
    for tab, ready in [
        ("Add", "Palette"),
        ("Inside", "Sample"),
        ("Shrink", "Budget"),
        ("Results", "Confusion matrix"),
        ("History", "Edits"),
        ("Code", "Script"),
    ]:
        view.open(tab)
        expect(view.field(ready)).to_be_visible()
        yield tab
    view.open("Timeline")
    view.type("Checkpoint name", "kept")
    view.field("Overlay kept").check()
    view.button("Run a control").click()
    view.button("Forget kept").click()
    expect(view.root.locator(".regraft-badge")).to_have_count(2)
    yield "Timeline"
    view.button("Compare kept with now").click()
    expect(view.field("Side by side")).to_be_visible()
    yield "Comparison"
    view.button("Export").click()
    view.type("File name", "/")
    expect(view.field("Export as").get_by_role("alert")).to_be_visible()
    yield "Export"
    view.field("File name").press("Escape")
    view.button("Disconnect pixels from stem").click()
    view.field("Find a layer").fill("dense")
    expect(view.field("Draft")).to_be_visible()
    yield "Draft"


@pytest.fixture
def large(notebook):
    notebook.run(TOWER)
    return show(notebook, "tower(40)")


def test_repeated_blocks_start_folded_and_unfold_in_place(notebook, large):
    large.expect_layers("input", "out")
    top = large.layer("input").bounding_box()
    large.button("Unfold block").click()
    large.button("Unfold block1").click()
    expect(large.layer("block1_a")).to_be_visible()
    expect(large.layer("block2_a")).to_have_count(0)
    assert large.layer("input").bounding_box() == top
    large.root.get_by_role("button", name=re.compile("^block0, 3 layers")).click()
    notebook.until("editor.selected == ('block0_a', 'block0_b', 'block0_add')")
    large.button("Fold block").click()
    large.expect_layers("input", "out")


def test_search_goes_to_a_layer_and_an_edit_there_moves_nothing_above_it(notebook, large):
    large.field("Find a layer").fill("add")
    expect(large.root.locator(".regraft-menu")).to_contain_text("40 found")
    large.type("Find a layer", "block30_b")
    pane = large.root.locator(".regraft-pane")
    until(lambda: inside(large.layer("block30_b"), pane))
    above = large.layer("block30_a").bounding_box()
    large.add("between block30_a and block30_b", "Dropout")
    expect(large.layer("dropout")).to_be_visible()
    assert large.layer("block30_a").bounding_box() == pytest.approx(above, abs=0.5)
    assert notebook.value("feeds('block30_b')") == ["dropout"]


def test_a_wire_held_at_the_edge_brings_the_rest_of_the_graph_into_view(notebook):
    view = show(notebook, "keras.Sequential([keras.Input((8,)), *(layers.Dense(8, name=f'd{n}') for n in range(14))])")
    view.root.scroll_into_view_if_needed()
    pane, mouse = view.root.locator(".regraft-pane"), notebook.page.mouse
    box = pane.bounding_box()
    assert not (view.layer("d13").count() and inside(view.layer("d13"), pane))
    view.root.locator('[data-port="d0"]').hover()
    mouse.down()
    mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] + 30, steps=4)
    end = view.root.locator("[data-output]")
    until(lambda: end.count() and inside(end, pane))
    notebook.page.wait_for_timeout(300)
    assert inside(view.layer("d12"), pane)  # It has stopped where the graph ends.
    view.layer("d13").hover(force=True)
    mouse.up()
    view.button("Add them (skip connection)").click()
    notebook.until("'add' in editor.layers")
    assert notebook.value("[feeds('d13'), feeds('add')]") == [["add"], ["d12", "d0"]]


def test_only_what_is_on_screen_is_drawn_and_pictured(notebook, large):
    large.button("Unfold all").click()
    expect(large.layer("block0_a").locator("canvas")).to_be_visible()
    expect(large.layer("block39_a")).to_have_count(0)
    assert len(notebook.value("editor.widget._pictures['weights']")) < 10
    minimap = large.field("Minimap")
    minimap.click(position={"x": 10, "y": minimap.bounding_box()["height"] - 7})
    expect(large.layer("out").locator("canvas")).to_be_visible()
    assert "block0_a" not in notebook.value("editor.widget._pictures['weights']")
    large.button("Fit to view").click()
    until(lambda: inside(large.root.locator(".regraft-overview path").first, large.root.locator(".regraft-pane")))


def test_a_nested_model_is_edited_inside_and_folds(notebook):
    view = show(notebook, "nested()")
    view.add("between block/one and block/two", "Dropout")
    expect(view.layer("block/dropout")).to_be_visible()
    assert "block/dropout" in notebook.value("editor.layers")
    view.button("Fold block").click()
    expect(view.layer("block/one")).to_have_count(0)
    notebook.run("editor.selected = 'block/two'")
    expect(view.layer("block/two")).to_have_attribute("aria-pressed", "true")


def test_either_direction_and_full_screen(notebook, view):
    view.button("Lay out left to right").click()
    first, second = view.layer("pixels").bounding_box(), view.layer("hidden_1").bounding_box()
    assert first["y"] == second["y"] and first["x"] + first["width"] < second["x"]
    view.button("Full screen").click()
    until(lambda: view.root.bounding_box()["width"] == notebook.page.viewport_size["width"])
    view.button("Leave full screen").click()
    expect(view.button("Full screen")).to_be_visible()


def test_the_wheel_scrolls_the_notebook_and_zooms_only_with_ctrl(notebook, view):
    page = notebook.page
    view.root.locator(".regraft-pane").hover(position={"x": 30, "y": 200})
    before, top = camera(view), view.root.bounding_box()["y"]
    page.mouse.wheel(0, 60)
    until(lambda: view.root.bounding_box()["y"] < top)
    assert camera(view) == before
    page.keyboard.down("Control")
    page.mouse.wheel(0, 60)
    page.keyboard.up("Control")
    until(lambda: camera(view) != before)


STACK = """keras.Sequential([
    keras.Input((64,), name="pixels"), *(layers.Dense(8, "sigmoid", name=f"d{n}") for n in range(7)),
    layers.Dense(10, "softmax", name="digit")]), data, repair=False"""
SMALLEST_TEXT = """(pane) => Math.min(...[...pane.querySelectorAll(".regraft-node .regraft-lines *")]
    .filter((each) => each.offsetWidth)
    .map((each) => parseFloat(getComputedStyle(each).fontSize) * each.getBoundingClientRect().width / each.offsetWidth))
"""


def test_a_graph_opens_centred_and_readable_and_stays_in_view_as_it_is_wired(notebook, view):
    def middle(*parts):
        first, last = parts[0].bounding_box(), parts[-1].bounding_box()
        return [(first[at] + last[at] + last[size]) / 2 for at, size in [("x", "width"), ("y", "height")]]

    pane, end = view.root.locator(".regraft-pane"), view.root.locator("[data-output]")
    assert middle(view.layer("pixels"))[0] == pytest.approx(middle(pane)[0], abs=1)
    assert middle(view.layer("pixels"), end)[1] == pytest.approx(middle(pane)[1], abs=1)

    view = show(notebook, STACK)
    view.field("Show on each layer").select_option("Gradients")
    for source, target, made in [("d0", "d4", "add"), ("add", "digit", "add_1")]:
        view.wire(source, target)
        view.button("Add them (skip connection)").click()
        expect(view.layer(made)).to_be_visible()
        expect(view.layer("digit")).to_contain_text("gradient")
        assert all(inside(each, pane) for each in [view.layer("pixels"), end, view.layer(made)])
        assert pane.evaluate(SMALLEST_TEXT) >= 10
        assert pane.evaluate(CUT_OFF) == []


CUT_OFF = """(root) => {
    const found = [];
    for (const each of root.querySelectorAll("*")) {
        const { left, right, top, bottom, width } = each.getBoundingClientRect();
        if (width < 2 || !each.checkVisibility() || each.closest("svg *, .regraft-content > svg")) continue;
        let down = true;
        for (let box = each.parentElement; root.contains(box); box = box.parentElement) {
            const [{ overflowX, overflowY }, edge] = [getComputedStyle(box), box.getBoundingClientRect()];
            // What lies above or below can be scrolled or panned to.
            down &&= overflowY !== "auto" && !(box !== root && box.matches(".regraft-pane"));
            const isOutAcross = overflowX !== "visible" && (left < edge.left - 1 || right > edge.right + 1);
            const isOutDown = down && overflowY !== "visible" && (top < edge.top - 2 || bottom > edge.bottom + 2);
            if (isOutAcross || isOutDown) found.push(each);
        }
        const isText = !each.matches("input, textarea, select, .regraft-pane, .regraft-lines > small");
        const { overflowX, overflowY } = getComputedStyle(each);
        const clips = overflowX === "hidden" && each.scrollWidth > each.clientWidth + 1;
        const clipsLines = overflowY === "hidden" && each.scrollHeight > each.clientHeight + 3;
        if (isText && (clips || clipsLines)) found.push(each);
    }
    return [...new Set(found)].map((each) => each.outerHTML.slice(0, 160));
}"""


def test_nothing_is_cut_off_at_420_pixels(notebook):
    view = show(notebook, "nested(), data")
    view.root.evaluate("root => root.parentElement.style.maxWidth = '420px'")
    assert view.root.bounding_box()["width"] == 420
    cut = {place: found for place in tour(view) if (found := view.root.evaluate(CUT_OFF))}
    assert cut == {}


def test_every_style_rule_is_about_the_widget(notebook, view):
    selectors = notebook.page.evaluate("""() => {
        const styles = [...document.querySelectorAll("style")];
        const { sheet } = styles.find((each) => each.textContent.includes("regraft-pane"));
        const outermost = (rules) => [...rules].flatMap((rule) => rule.selectorText ?? outermost(rule.cssRules));
        return outermost(sheet.cssRules);
    }""")
    parts = [part for selector in selectors for part in re.split(r", (?![^(]*\))", selector)]
    assert len(parts) > 50
    assert [part for part in parts if ".regraft" not in part] == []


@pytest.mark.skipif(not AXE.exists(), reason="axe-core comes with `npm ci` in js/")
@pytest.mark.parametrize("theme", ["Dark", "Light"])
def test_it_follows_the_theme_and_axe_finds_nothing_serious(notebook, theme):
    page = notebook.page
    page.evaluate("theme => jupyterapp.commands.execute('apputils:change-theme', { theme })", f"JupyterLab {theme}")
    expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    page.evaluate(AXE.read_text(encoding="utf-8"))
    view = show(notebook, "nested(), data")
    expect(view.root).to_have_css("background-color", "rgb(33, 33, 33)" if theme == "Dark" else "rgb(255, 255, 255)")

    def check():
        found = page.evaluate("axe.run('.regraft').then((result) => result.violations)")
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        assert [(each["id"], node["html"], node["failureSummary"]) for each in serious for node in each["nodes"]] == []

    for _ in tour(view):
        check()
