"""What the kernel gives a page to keep, and what it sends again to one that was reloaded."""

import numpy as np
import pytest
from keras import layers
from models import mlp, same, values
from page import Mirror, shown

from regraft import Editor


@pytest.mark.core
def test_the_kept_script_repeats_the_mouse_edits_bit_for_bit(few, page_of):
    model = mlp()
    with Editor(model, few, seed=0) as editor, Editor(model, few, seed=0) as again:
        page = page_of(editor)
        editor.rename("hidden_1", "first")
        page.ask("select", names=["first"])
        assert shown(editor, "_script") is None
        page.ask("insert", class_name="Dense", settings={"units": 5}, after="first", before=None)
        page.ask("train", epochs=1)
        editor.wait()
        page.ask("remove", names=["hidden_2"])
        kept = shown(editor, "_script")
        assert (kept["edits"], kept["text"]) == (3, editor.script())
        exec(kept["text"], {"editor": again})
        assert again.layers == editor.layers and same(values(again.model), values(editor.model))


def test_the_kept_script_has_none_of_the_rows(editor, page):
    x, y = [[0.40625] * 64] * 8, [7] * 8
    editor.data = editor.validation_data = np.array(x), np.array(y)
    editor.fit(x=np.array(x), y=np.array(y), sample_weight=[0.40625] * 8, verbose=0)
    (adapted := layers.Normalization(name="adapted")).adapt(np.array(x))
    editor.insert(adapted, after="pixels")
    page.ask("remove", names=["hidden_2"])
    text = shown(editor, "_script")["text"]
    assert "editor.fit(" in text and "adapted" in text and "4062" not in text and "7, 7" not in text


def test_an_edit_between_a_reloaded_pages_state_and_its_first_request_is_sent_again(editor, page):
    mirror = Mirror(page)
    heard = len(page.sent)
    editor.remove("hidden_2")
    del page.sent[heard:]
    page.ask("sync", awaited=[])
    mirror.assert_agrees_with(editor)
