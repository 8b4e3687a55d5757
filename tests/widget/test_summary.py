from xml.etree import ElementTree

import keras
import numpy as np
from keras import layers
from models import mlp, nested, residual

from regraft import Editor


def summary_of(*arguments, **options):
    """What a host with no widgets shows of an editor."""
    with Editor(*arguments, **options) as editor:
        return editor._repr_mimebundle_()[0]


def cells(*arguments, **options):
    table = ElementTree.fromstring(summary_of(*arguments, **options)["text/html"])
    assert {element.tag for element in table.iter()} <= {"table", "thead", "tbody", "tr", "th", "td"}
    return [[cell.text or "" for cell in row] for row in table.iter("tr")]


def test_a_chain_is_aligned_text_with_no_column_of_feeds():
    assert summary_of(mlp(optimizer=None))["text/plain"].splitlines() == [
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
    assert {row[0]: row[4] for row in cells(residual())[1:] if row[4]} == {"add": "stem, b"}


def test_a_nested_model_is_one_row():
    rows = cells(nested())
    assert [row[0] for row in rows[1:]] == ["pixels", "stem", "block", "head", "Total"]
    assert rows[3][3] == "544"


def test_a_long_model_loses_its_middle_and_the_rows_still_add_up():
    chain = [layers.Dense(2, name=f"dense_{number}") for number in range(50)]
    rows = cells(keras.Sequential([keras.Input((2,)), *chain]))[1:]
    assert len(rows) < 40
    assert [row[1] for row in rows if row[0] == "…"] == [f"{51 - (len(rows) - 2)} more layers"]
    assert rows[-2][0] == "dense_49"
    assert sum(int(row[3]) for row in rows[:-1]) == int(rows[-1][3]) == 50 * 6


def test_markup_in_a_name_stays_text():
    model = keras.Sequential([keras.Input((2,)), layers.Identity(name="<img src=x>")])
    assert cells(model)[2][0] == "<img src=x>"


def test_a_canvas_may_have_only_an_input_or_nothing():
    rows = cells(data=(np.zeros((2, 64)), np.zeros(2)))
    assert rows[1:] == [["input", "InputLayer", "(None, 64)", "0"], ["Total", "", "", "0"]]
    assert summary_of()["text/plain"] == "An empty model."


def test_a_layer_that_is_in_two_models_counts_once_in_the_total():
    x, inner_input, shared = keras.Input((3,)), keras.Input((3,)), layers.Dense(3)
    inner = keras.Model(inner_input, shared(inner_input))
    assert cells(keras.Model(x, shared(inner(x))))[-1][3] == "12"
