from dataclasses import replace
from xml.etree import ElementTree

import keras
from keras import layers
from models import mlp, nested, residual

from regraft.graph.structure import Ref
from regraft.keras_bridge.check import check
from regraft.keras_bridge.describe import describe_model
from regraft.widget.summary import summary_of


def graph_of(model):
    return describe_model(model, None)[0]


def cells(graph):
    table = ElementTree.fromstring(summary_of(check(graph))["text/html"])
    assert {element.tag for element in table.iter()} <= {"table", "thead", "tbody", "tr", "th", "td"}
    return [[cell.text or "" for cell in row] for row in table.iter("tr")]


def test_a_chain_is_aligned_text_with_no_column_of_feeds():
    assert summary_of(check(graph_of(mlp(optimizer=None))))["text/plain"].splitlines() == [
        "Layer     Type        Output shape  Parameters",
        "--------  ----------  ------------  ----------",
        "pixels    InputLayer  (None, 64)             0",
        "hidden_1  Dense       (None, 16)         1,040",
        "hidden_2  Dense       (None, 16)           272",
        "hidden_3  Dense       (None, 16)           272",
        "out       Dense       (None, 10)           170",
        "--------  ----------  ------------  ----------",
        "Total                                    1,754",
    ]


def test_feeds_are_named_only_where_they_are_not_the_row_above():
    assert {row[0]: row[4] for row in cells(graph_of(residual()))[1:] if row[4]} == {"add": "stem, b"}


def test_a_nested_model_is_one_row():
    rows = cells(graph_of(nested()))
    assert [row[0] for row in rows[1:]] == ["pixels", "stem", "block", "head", "Total"]
    assert rows[3][3] == "544"


def test_a_long_model_loses_its_middle_and_the_rows_still_add_up():
    chain = [layers.Dense(2, name=f"dense_{number}") for number in range(50)]
    rows = cells(graph_of(keras.Sequential([keras.Input((2,)), *chain])))[1:]
    assert len(rows) < 40
    assert [row[1] for row in rows if row[0] == "…"] == [f"{51 - (len(rows) - 2)} more layers"]
    assert rows[-2][0] == "dense_49"
    assert sum(int(row[3]) for row in rows[:-1]) == int(rows[-1][3]) == 50 * 6


def test_markup_in_a_name_stays_text():
    model = keras.Sequential([keras.Input((2,)), layers.Identity(name="<img src=x>")])
    assert cells(graph_of(model))[2][0] == "<img src=x>"


def test_a_graph_may_have_only_an_input_or_nothing():
    graph = graph_of(residual())
    lone = replace(graph, nodes={"pixels": graph.nodes["pixels"]}, outputs=Ref("pixels"))
    assert cells(lone)[1:] == [["pixels", "InputLayer", "(None, 64)", "0"], ["Total", "", "", "0"]]
    assert summary_of(check(replace(graph, nodes={}, inputs=[], outputs=[])))["text/plain"] == "An empty model."
