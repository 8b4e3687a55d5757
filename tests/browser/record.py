"""Makes the README's recording of the quickstart, in a real JupyterLab: `python tests/browser/record.py`.

Each frame is a screenshot, shown for a time that is chosen here. Training is held after each epoch until its frame is
taken, so a slow machine gives the same recording.
"""

import io
import tempfile
from pathlib import Path

import nbformat
import numpy as np
from lab import NO_CHROMIUM, find_chromium, jupyterlab, launch, open_notebook
from PIL import Image, ImageDraw, ImageFont
from playwright.sync_api import expect, sync_playwright
from test_quickstart import QUICKSTART

TARGET = Path(__file__).parents[2] / "docs" / "recording.gif"
EPOCHS = 6
SETUP = f"""
import sys, threading
sys.path.insert(0, {str(Path(__file__).parents[1] / "support")!r})
import internals

# The Train button uses the callbacks of the last fit. This one is stopped before its first batch.
turns = threading.Semaphore(0)
def hold(*_):
    while not turns.acquire(timeout=0.3):
        internals.update_the_page(editor)
editor.fit(background=True, callbacks=keras.callbacks.LambdaCallback(on_epoch_begin=hold))
internals.stop_without_waiting(editor)
turns.release()
editor.wait()
turns = threading.Semaphore(0)
"""
ARROW = np.array([(0, 0), (0, 22), (5, 17), (9, 26), (13, 24), (9, 16), (16, 16)])
CAPTION_HEIGHT = 40


class Film:
    """A headless browser draws no pointer, so that is drawn here, wherever the mouse is."""

    def __init__(self, view):
        self.view, self.page = view, view.root.page
        self.frames, self.durations, self.caption = [], [], ""
        self.look()
        self.pointer = np.array(self.still.size) / 2

    def look(self):
        """Waits until two screenshots in a row are the same."""
        last = None
        for _ in range(20):
            self.page.wait_for_timeout(500)
            if (shot := self.view.root.screenshot()) == last:
                break
            last = shot
        self.still = Image.open(io.BytesIO(shot)).convert("RGB")

    def frame(self, milliseconds, pressed=False):
        width, height = self.still.size
        image = Image.new("RGB", (width, height + CAPTION_HEIGHT), "#263238")
        image.paste(self.still, (0, CAPTION_HEIGHT))
        draw, tip = ImageDraw.Draw(image), self.pointer + (0, CAPTION_HEIGHT)  # noqa: RUF005 - an array
        draw.text((width / 2, CAPTION_HEIGHT / 2), self.caption, "white", ImageFont.load_default(22), anchor="mm")
        if pressed:
            draw.circle(tuple(tip), 16, outline="#e8710a", width=4)
        draw.polygon([tuple(point) for point in tip + ARROW], "black", "white", width=2)
        self.frames.append(image)
        self.durations.append(milliseconds)

    def show(self, milliseconds):
        self.look()
        self.frame(milliseconds)

    def click(self, target):
        root, box = self.view.root.bounding_box(), target.bounding_box()
        start = self.pointer
        end = np.array([box["x"] - root["x"] + box["width"] / 2, box["y"] - root["y"] + box["height"] / 2])
        for share in np.linspace(0, 1, 15)[1:]:
            self.pointer = start + (end - start) * (1 - np.cos(np.pi * share)) / 2
            self.frame(40)
        self.frame(300, pressed=True)
        target.click()

    def save(self, path):
        """With one palette, a frame stores only what has changed."""
        stills = np.concatenate([each for each, time in zip(self.frames, self.durations, strict=True) if time >= 1000])
        palette = Image.fromarray(stills).quantize(255, Image.Quantize.MAXCOVERAGE, kmeans=1)
        first, *rest = (each.quantize(palette=palette, dither=Image.Dither.NONE) for each in self.frames)
        first.save(path, save_all=True, append_images=rest, duration=self.durations, loop=0)


def train(film, notebook, done):
    view = film.view
    film.click(view.button("Train"))
    for epoch in range(done + 1, done + EPOCHS + 1):
        notebook.run("turns.release()")
        expect(view.root.locator(".regraft-chart")).to_have_attribute("data-epochs", str(epoch), timeout=120_000)
        film.show(300)
    view.expect_state("idle")


def record(notebook):
    notebook.page.set_viewport_size({"width": 1200, "height": 1500})
    notebook.command("application:toggle-left-area")
    cells = nbformat.read(QUICKSTART, 4).cells
    notebook.run("\n".join([cells[1].source, cells[3].source, SETUP]))
    notebook.run_cell(0, "editor")
    view = notebook.view()
    expect(view.layer("digit")).to_be_visible(timeout=120_000)
    view.type("Epochs", EPOCHS)
    film = Film(view)

    film.caption = "1. Train"
    film.show(1000)
    train(film, notebook, done=0)
    film.show(1000)

    film.caption = "2. Select a layer and press Delete: it goes, and the accuracy stays"
    film.click(view.layer("hidden_2"))
    film.show(1400)
    notebook.page.keyboard.press("Delete")
    view.expect_layers("pixels", "hidden_1", "hidden_3", "digit")
    film.show(2600)

    film.caption = "3. Widen another: the outputs stay the same"
    film.click(view.layer("hidden_3"))
    film.show(700)
    film.click(view.field("units"))
    view.field("units").select_text()
    film.show(500)
    view.field("units").fill("192")
    film.show(900)
    view.field("units").press("Enter")
    notebook.until("editor.model.get_layer('hidden_3').units == 192")
    film.show(2200)

    film.caption = "4. Train on, from what was learned"
    train(film, notebook, done=EPOCHS)
    film.show(2200)

    film.caption = "5. With Repair off, a removal loses it"
    film.click(view.root.get_by_role("checkbox", name="Repair"))
    film.show(900)
    film.click(view.layer("hidden_3"))
    film.show(700)
    notebook.page.keyboard.press("Delete")
    view.expect_layers("pixels", "hidden_1", "digit")
    film.show(3500)
    return film


if __name__ == "__main__":
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as lab:
        chromium = find_chromium(playwright)
        assert chromium, NO_CHROMIUM
        with open_notebook(lab, launch(playwright, chromium), 1) as notebook:
            film = record(notebook)
    film.save(TARGET)
    print(f"{TARGET}: {len(film.frames)} frames, {sum(film.durations) / 1000} s, {TARGET.stat().st_size:,} bytes")
