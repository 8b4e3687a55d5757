"""What a user does with the widget, as every host must let them: edit by mouse and by key, train, export, train on."""

import json
import zipfile

from editors import POINTS_LAYERS, WITHOUT_SECOND
from lab import until
from playwright.sync_api import expect

TRUTH = "(editor.layers, editor.model.count_params(), len(editor.history.get('loss', ())))"
# With 8 and 6 units between two inputs and two outputs, with the first layer widened to 12, and with no second.
PARAMS, WIDENED_PARAMS, PARAMS_WITHOUT_SECOND = 24 + 54 + 14, 36 + 78 + 14, 24 + 18


def edit_and_train(view, truth):
    """`truth` gives the kernel's `TRUTH`."""
    view.expect_layers(*POINTS_LAYERS)
    view.delete("second")
    view.expect_layers(*WITHOUT_SECOND)
    assert truth() == (WITHOUT_SECOND, PARAMS_WITHOUT_SECOND, 0)
    # The layer that had the focus has gone, and the keyboard must still be in the widget.
    view.root.page.keyboard.press("Control+z")
    view.expect_layers(*POINTS_LAYERS)
    assert truth() == (POINTS_LAYERS, PARAMS, 0)
    view.train(2, total=2)
    assert truth() == (POINTS_LAYERS, PARAMS, 2)
    expect(view.root.get_by_label("Decision boundary")).to_be_visible()
    view.expect_kernel("live")


def main_loop(view, truth, downloads=None):
    """`downloads` is the browser's folder for them, if it does not tell Playwright of each."""
    edit_and_train(view, truth)
    keyboard = view.root.page.keyboard

    view.train_without_end()
    view.layer("first").click()
    view.fill("units", 12)
    keyboard.press("Tab")
    expect(view.layer("first")).to_contain_text("(None, 12)")
    view.expect_more_epochs()
    view.button("Stop").click()
    view.expect_state("idle")
    epochs = view.epochs()
    assert truth() == (POINTS_LAYERS, WIDENED_PARAMS, epochs)

    view.wire("first", "out")
    view.button("Concatenate them").click()
    expect(view.layer("concatenate")).to_contain_text("(None, 18)")
    view.button("Undo").click()
    view.expect_layers(*POINTS_LAYERS)

    view.layer("first").click()
    keyboard.press("ArrowRight" if view.root.locator('[data-direction="right"]').count() else "ArrowDown")
    expect(view.layer("second")).to_be_focused()
    keyboard.press("Enter")
    expect(view.field("units")).to_have_value("6")
    view.button("Delete").click()
    view.expect_layers(*WITHOUT_SECOND)

    layers = downloaded_config(view, downloads)["config"]["layers"]
    assert [(each["config"]["name"], each["config"].get("units")) for each in layers] == [
        ("point", None),
        ("first", 12),
        ("out", 2),
    ]

    view.train(2, total=epochs + 2)
    assert truth() == (WITHOUT_SECOND, 36 + 26, epochs + 2)


def downloaded_config(view, downloads):
    view.button("Export").click()
    view.root.get_by_role("radio", name="(.keras)").check()
    view.field("File name").click()
    view.fill("File name", "mine.keras")
    if downloads:
        view.button("Download").click()
        until(lambda: zipfile.is_zipfile(downloads / "mine.keras"))
        file = downloads / "mine.keras"
    else:
        with view.root.page.expect_download(timeout=60_000) as started:
            view.button("Download").click()
        assert started.value.suggested_filename == "mine.keras"
        file = started.value.path()
    view.layer("first").click(position={"x": 8, "y": 8})
    expect(view.field("Export as")).to_have_count(0)
    with zipfile.ZipFile(file) as archive:
        return json.loads(archive.read("config.json"))
