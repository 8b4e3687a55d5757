import itertools
import json
import re
from xml.etree import ElementTree

import pytest
import zoo
from keras import layers
from models import mlp, nested

from regraft import Editor

SVG = "{http://www.w3.org/2000/svg}"


def drawn(editor, folder):
    editor.export(folder / "m.svg")
    return ElementTree.parse(folder / "m.svg").getroot()


def placed(element, x=0, y=0):
    """Each element with its origin on the page."""
    right, down = map(float, re.findall(r"-?[\d.]+", element.get("transform", "0 0")))
    yield element, x + right, y + down
    for child in element:
        yield from placed(child, x + right, y + down)


def boxes_in(root):
    for element, x, y in placed(root):
        if name := element.get("data-layer"):
            frame = element.find(f"{SVG}rect")
            yield name, (x, y, x + float(frame.get("width")), y + float(frame.get("height")))


def wires_in(root):
    """The points at which each wire starts, turns and ends."""
    for element, x, y in placed(root):
        if element.get("marker-end"):
            points = []
            for command, text in re.findall(r"([MCV])([^MCV]+)", element.get("d")):
                numbers = [float(each) for each in text.split()]
                points.append((points[-1][0] if command == "V" else x + numbers[-2], y + numbers[-1]))
            yield points


def holds(box, point, slack):
    return box[0] - slack < point[0] < box[2] + slack and box[1] - slack < point[1] < box[3] + slack


def test_a_box_says_what_its_layer_is(tmp_path):
    editor = Editor(mlp())
    editor.freeze("out")
    box = drawn(editor, tmp_path).find(".//*[@data-layer='out']")
    assert [each.text for each in box.iter(f"{SVG}text")] == [
        "out",
        "Dense softmax · (None, 10) · 170 params · frozen · output",
    ]


@pytest.mark.parametrize("make", [zoo.resnet, zoo.transformer, lambda: zoo.chain(zoo.SEQUENCE, zoo.operations)])
def test_wires_join_the_layers_that_keras_joins_and_nothing_overlaps(make, tmp_path):
    model = make()
    root = drawn(Editor(model), tmp_path)
    boxes, wires = dict(boxes_in(root)), list(wires_in(root))

    def layer_at(point):
        [name] = (name for name, box in boxes.items() if holds(box, point, 2))
        return name

    feeds = {
        (tensor._keras_history[0].name, layer.name)
        for layer in model.operations
        for tensor in layer._inbound_nodes[0].input_tensors
    }
    assert sorted((layer_at(wire[0]), layer_at(wire[-1])) for wire in wires) == sorted(feeds)
    assert not any(holds(box, point, -2) for box in boxes.values() for wire in wires for point in wire)
    for one, other in itertools.combinations(boxes.values(), 2):
        assert one[2] < other[0] or other[2] < one[0] or one[3] < other[1] or other[3] < one[1]
    page = (0, 0, float(root.get("width")), float(root.get("height")))
    assert all(holds(page, point, 0) for point in [*itertools.chain(*wires), *(box[2:] for box in boxes.values())])


def test_a_nested_model_is_a_frame_around_its_layers(tmp_path):
    boxes = list(boxes_in(drawn(Editor(nested()), tmp_path)))
    names = ["pixels", "stem", "block", "block/in", "block/one", "block/two", "block", "head", "head/in", "head/out"]
    assert [name for name, _ in boxes] == names
    assert all(holds(boxes[2][1], corner, 0) for _, box in boxes[3:6] for corner in (box[:2], box[2:]))


def test_text_stays_text(tmp_path):
    name = '<script>alert("&amp;")]]>'
    text = zoo.chain((3,), layers.ReLU(name="NAME")).to_json().replace('"NAME"', json.dumps(f"{name}\x01"))
    root = drawn(Editor(text), tmp_path)
    assert f"{name}\ufffd" in [each.text for each in root.iter(f"{SVG}text")]
    assert not list(root.iter(f"{SVG}script"))
