"""What the page is told of the inside of a block."""

import keras
import pytest
from blocks import TransformerBlock, around
from keras import layers, ops
from page import Page, layers_on_screen, shown

from regraft import Editor


def wires_in(editor, block):
    """What feeds each thing in it. An input or operation goes by what it is called in the page."""
    found = {path: each for path, each in layers_on_screen(editor).items() if path.rpartition("/")[0] == block}
    label = {path: each["type"] if "#" in path else path.rpartition("/")[2] for path, each in found.items()}
    return sorted((label[path], [label[source["path"]] for source in each["sources"]]) for path, each in found.items())


@pytest.mark.core
def test_a_block_is_sent_with_its_sublayers_and_once_unfolded_with_their_wires():
    editor = Editor(around(TransformerBlock(8, 2, 16))[0])
    page, found = Page(editor), layers_on_screen(editor)
    assert list(found) == editor.layers and found["block"]["wiring"] == "unasked"
    assert found["block/ffn/dense"]["weights"] == [["kernel", [8, 16], 512], ["bias", [16], 64]]
    assert not any(sources for _, sources in wires_in(editor, "block"))

    page.ask("unfold", names=["block"])
    wires = [
        ("Add", ["norm_1", "ffn"]),
        ("Add", ["x", "dropout"]),
        ("att", ["x"]),
        ("dropout", ["att"]),
        ("ffn", ["norm_1"]),
        ("norm_1", ["Add"]),
        ("norm_2", ["Add"]),
        ("x", []),
    ]
    assert wires_in(editor, "block") == wires
    assert wires_in(editor, "block/ffn") == [("dense", []), ("dense_1", ["dense"])]

    page.ask("select", names=["block/ffn/dense"])
    page.ask("freeze", names=["block/ffn"])
    page.ask("update", name="block", settings={"ff_dim": 20})
    dense = layers_on_screen(editor)["block/ffn/dense"]
    assert (dense["frozen"], dense["shapes"], dense["settings"]["units"]) == (True, [[None, 6, 20]], 20)
    assert wires_in(editor, "block") == wires and shown(editor, "_selected") == ["block/ffn/dense"]


def test_unknown_lengths_stay_unknown_and_a_sublayer_that_is_called_on_constants_is_wired():
    class Positions(layers.Layer):
        def __init__(self, width=4):
            super().__init__()
            self.tokens, self.places = layers.Embedding(9, width), layers.Embedding(99, width)

        def get_config(self):
            return super().get_config()

        def call(self, ids):
            return self.tokens(ids) + self.places(ops.arange(ops.shape(ids)[-1]))

    editor = Editor(keras.Sequential([keras.Input((None,), dtype="int32"), Positions()]))
    block = editor.layers[1]
    Page(editor).ask("unfold", names=[block])
    found = layers_on_screen(editor)
    assert wires_in(editor, block) == [("Add", ["tokens", "places"]), ("ids", []), ("places", []), ("tokens", ["ids"])]
    assert [found[f"{block}/{name}"]["shapes"] for name in ("tokens", "places")] == [[[None, None, 4]], [[None, 4]]]
    assert found[block]["settings"]["width"] == 4  # Its config leaves that out.


def test_no_wires_are_drawn_where_they_depend_on_values():
    class Choosing(layers.Layer):
        def __init__(self):
            super().__init__()
            self.small, self.large = layers.Dense(8), layers.Dense(8)

        def build(self, shape):
            self.small.build(shape)
            self.large.build(shape)

        def compute_output_shape(self, shape):
            return shape

        def call(self, x):
            return self.large(x) if ops.max(x) > 1 else self.small(x)

    editor = Editor(around(Choosing())[0])
    Page(editor).ask("unfold", names=["block"])
    assert layers_on_screen(editor)["block"]["wiring"] == "unknown"
    assert wires_in(editor, "block") == [("large", []), ("small", [])]


@pytest.mark.core
def test_a_sublayer_has_pictures_of_its_own_weights_and_activations_and_its_gradient():
    model, x = around(TransformerBlock(8, 2, 16, rate=0.0))
    editor = Editor(model, (x[:8], x[:8, :, :3]))
    page, block = Page(editor), model.get_layer("block")
    page.watch(mode="gradients", paths=["block/ffn", "block/ffn/dense", "block/ffn/dense_1"], inside="block/ffn/dense")
    inside = page.insight("inside")["layers"]["block/ffn/dense"]
    assert [(each["name"], each["shape"]) for each in inside["weights"]] == [("kernel", [8, 16]), ("bias", [16])]
    hidden = block.ffn.layers[0](block.norm_1(ops.add(x[:1], block.att(x[:1], x[:1]))))
    assert inside["activations"]["high"] == pytest.approx(float(ops.max(hidden)), rel=1e-3)
    whole, first, second = (each["gradient_norm"] for each in page.insight("pictures")["gradients"].values())
    assert min(first, second) > 0 and whole == pytest.approx((first**2 + second**2) ** 0.5, rel=1e-2)
