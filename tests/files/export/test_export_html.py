"""The exported page, read as a browser would. `tests/browser/test_timeline.py` opens one in a real browser."""

import html
import math
import re

import keras
import numpy as np
import pytest
import zoo
from keras import layers
from models import mlp

import regraft
from regraft import Editor


def exported(editor, folder):
    editor.export(folder / "m.html")
    return (folder / "m.html").read_text(encoding="utf-8")


def texts(page, tag):
    found = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", page, re.DOTALL)
    return [" ".join(html.unescape(re.sub("<[^>]+>", " ", each)).split()) for each in found]


def overview(page):
    """Each box's name and facts."""
    found = texts(page.partition("</figure>")[0], "text")
    return dict(zip(found[::2], found[1::2], strict=True))


def line(page, name):
    """The points of each of its stretches."""
    path = re.search(f'data-line="{name}" d="([^"]+)"', page)[1]
    return [
        np.array(re.findall(r"[\d.]+", each.removesuffix("h0")), float).reshape(-1, 2) for each in path.split("M")[1:]
    ]


@pytest.mark.core
def test_it_has_the_graph_the_curve_and_each_report_also_from_a_workspace(editor, tmp_path):
    editor.fit(epochs=2, verbose=0)
    editor.remove("hidden_2")
    editor.learning_rate = 0.01
    history = editor.fit(epochs=2, verbose=0)
    editor.update("hidden_1", units=20)
    editor.undo()
    page = exported(editor, tmp_path)
    assert list(overview(page)) == ["pixels", "hidden_1", "hidden_3", "out"]
    removal, rate, update, undo = texts(page, "article")
    assert removal.startswith('1 Remove "hidden_2" at epoch 2 parameters 1,754 → 1,482')
    assert "dropped hidden_2/kernel, hidden_2/bias" in removal and rate == "2 Learning rate 0.01 at epoch 2"
    assert "1,482 → 1,806" in update and undo.startswith("4 Undo") and "1,806 → 1,482" in undo
    assert "The values are those of epoch 4. 2 edits came after it." in page
    (points,) = line(page, "val_loss")
    assert np.corrcoef(points[:, 1], history["val_loss"])[0, 1] < -0.999
    marks = re.findall(r'data-edit="" d="M([\d.]+)', page.partition("</figcaption>")[0])
    assert list(map(float, marks)) == [points[1, 0], points[3, 0]]
    assert html.escape(editor.script()) in page

    editor.save(tmp_path / "m.regraft")
    assert exported(regraft.load(tmp_path / "m.regraft"), tmp_path) == page


def test_after_a_rewind_it_has_the_edits_that_led_to_the_checkpoint(editor, tmp_path):
    editor.remove("hidden_2")
    editor.checkpoint("kept")
    editor.remove("hidden_3")
    editor.rewind("kept")
    assert texts(exported(editor, tmp_path), "h3") == ['1 Remove "hidden_2" before training']


def test_a_curve_has_gaps_and_survives_any_value(tmp_path):
    editor = Editor(mlp())
    for loss in (2.0, 1.0, math.nan, 1e30, math.inf, 0.5):
        editor.log(loss=loss, reward=-3.0)
    page = exported(editor, tmp_path)
    first, spike, last = line(page, "loss")
    assert (len(first), len(spike), len(last)) == (2, 1, 1) and "log scale" in page
    assert spike[0, 1] < first[0, 1] < first[1, 1] < last[0, 1]
    assert len(set(line(page, "reward")[0][:, 1])) == 1 and "nan" not in page.partition("<footer>")[0]


def test_a_long_model_is_folded_into_its_stages(tmp_path):
    x = image = keras.Input((16, 16, 3), name="image")
    for stage, filters in (("a", 4), ("b", 8)):
        x = layers.Conv2D(filters, 1, strides=2, name=f"{stage}_down")(x)
        for block in range(3):
            inner = layers.Conv2D(2, 1, name=f"{stage}{block}_in")(x)
            x = layers.Add(name=f"{stage}{block}_add")(
                [x, layers.Conv2D(filters, 1, name=f"{stage}{block}_out")(inner)]
            )
    editor = Editor(keras.Model(image, layers.Dense(2, name="out")(layers.Flatten(name="flat")(x))))
    editor.freeze("a_down")
    page = exported(editor, tmp_path)
    boxes = overview(page)
    assert list(boxes) == ["image", "a_down … a2_add", "b_down … b2_add", "flat", "out"]
    assert boxes["a_down … a2_add"] == f"10 layers · (None, 8, 8, 4) · {16 + 3 * (10 + 12)} params · partly frozen"
    assert set(re.findall(r'data-layer="(\w+)"', page.partition("<details>")[2])) == set(editor.layers)


@pytest.mark.parametrize("make", [zoo.siamese, zoo.shared_with_nested])
def test_a_small_model_with_no_training_is_drawn_whole(make, tmp_path):
    editor = Editor(make())
    page = exported(editor, tmp_path)
    assert set(re.findall(r'data-layer="([^"]+)"', page)) >= set(editor.layers)
    assert "no training recorded" in page and not texts(page, "h2") + texts(page, "summary")


class FromFile(layers.Identity):
    def __init__(self, file, **settings):
        super().__init__(**settings)
        self.file = file


def test_it_has_no_rows_and_no_folder(tmp_path):
    rows, text = np.array([["diagnosis"], ["salary"]] * 4, object), keras.Input((1,), dtype="string")
    ids = layers.StringLookup(vocabulary=["good", "bad"], output_mode="multi_hot", name="ids")(text)
    editor = Editor(keras.Model(text, layers.Dense(1, "sigmoid", name="out")(ids)), (rows, np.array([0, 1] * 4)))
    editor.fit(verbose=0)
    (adapted := layers.StringLookup(output_mode="multi_hot", name="adapted")).adapt(rows)
    editor.replace("ids", adapted)
    editor.insert(FromFile("/home/alice/a.txt", name="own"), after="adapted")
    editor.update("own", file="C:\\Users\\alice\\b.txt")
    config = editor.config
    config["config"]["layers"][1]["config"]["vocabulary"] = ["[UNK]", "diagnosis", "salary"]
    editor.config = config
    page = exported(editor, tmp_path)
    assert "vocabulary=..., " in page and "alice" in editor.script() and "…/a.txt" in page and "…/b.txt" in page
    assert not re.search(f"diagnosis|salary|alice|{tmp_path.name}", page)
