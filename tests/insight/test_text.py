"""What the page is shown of a model of text, against plain Keras."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array
from test_attention import shaken

from regraft import Editor

LETTERS = list("abcdefg <\n")
WINDOWS = np.random.default_rng(0).integers(0, 10, (6, 9))
X, Y = WINDOWS[:, :-1], WINDOWS[:, 1:]
on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="only it has tensors of text")


def language_model(causal=True, length=8, batch_size=None):
    ids = keras.Input((length,), batch_size)
    x = layers.Embedding(10, 8)(ids)
    x = x + layers.MultiHeadAttention(2, 4, name="attention")(x, x, use_causal_mask=causal)
    return shaken(keras.Model(ids, layers.Dense(10)(x)))


def greedy(predict, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(predict(ids[-8:]).argmax()))
    return ids[-count:]


def spelled(ids):
    return [LETTERS[each] for each in ids]


@pytest.mark.core
def test_next_tokens_and_the_continuation_are_the_models_own_before_and_after_an_edit(view_of):
    model = language_model(length=None)
    model.letters = layers.StringLookup(vocabulary=LETTERS, num_oov_indices=0)
    editor = Editor(model, (X, Y))
    view, seen = view_of(editor), []

    def last_step(ids):
        """In one shape, which JAX then compiles once."""
        return array(editor.model(np.resize(ids + [0] * (8 - len(ids)), X.shape)))[0, len(ids) - 1]

    for heads in (2, 1):
        editor.update("attention", num_heads=heads)
        text = view.outcome()["text"]
        assert (len(text["rows"]), text["classes"], text["note"], text["has_words"]) == (4, LETTERS, None, True)
        for row in text["rows"]:
            x, y, guesses = X[row["row"]], Y[row["row"]], array(editor.model(X))[row["row"]].argmax(-1)
            assert (row["input"], row["target"], row["predicted"]) == (spelled(x), spelled(y), spelled(guesses))
            assert row["wrong"] == (y != guesses).tolist()
        following = greedy(last_step, x[:4], 12)
        assert (row["prompt"], len(row["continuation"])) == ("".join(spelled(x[:4])), 48)
        assert row["continuation"].startswith("".join(spelled(following)))
        seen.append(text)
    assert seen[0] != seen[1]


def test_a_model_that_sees_ahead_is_not_continued_and_ids_stand_in_for_words(view_of):
    text = view_of(language_model(causal=False, batch_size=3), (X, Y), batch_size=3).outcome()["text"]
    row = text["rows"][0]
    assert "not causal" in text["note"]
    assert (text["has_words"], row["continuation"], row["input"]) == (False, None, list(map(str, X[row["row"]])))


def test_a_model_of_one_hot_letters_that_gives_only_the_next_is_continued(view_of):
    model = shaken(keras.Sequential([keras.Input((8, 10)), layers.Flatten(), layers.Dense(10, "softmax")]))
    model.letters = layers.StringLookup(vocabulary=LETTERS, num_oov_indices=0)
    row = view_of(model, (np.eye(10)[X], np.eye(10)[Y[:, -1]])).outcome()["text"]["rows"][0]
    x = X[row["row"]]
    following = greedy(lambda ids: array(model(np.eye(10)[[ids]])), x, 48)
    assert (row["context"], row["target"]) == (["".join(spelled(x))], spelled(Y[row["row"], -1:]))
    assert (row["predicted"], row["continuation"]) == (spelled(following[:1]), "".join(spelled(following)))


def reader(classes):
    words = layers.TextVectorization(vocabulary=["the", "cat", "sat", "down"], output_sequence_length=5)
    parts = [words, layers.Embedding(6, 6, name="embed"), layers.Dense(classes, name="out")]
    return keras.Sequential([keras.Input((1,), dtype="string"), *parts])


@on_tensorflow
def test_a_model_that_takes_raw_text_goes_on_in_its_words_until_the_padding(view_of):
    model = reader(6)
    model.set_weights([np.eye(6), np.eye(6)[[0, 0, 3, 4, 5, 0]], np.zeros(6)])
    [row] = view_of(model, (np.array(["The cat sat down."]), np.array([[3, 4, 5, 0, 0]]))).outcome()["text"]["rows"]
    assert (row["input"], row["predicted"]) == (["the", "cat", "sat", "down"], ["cat", "sat", "down", ""])
    assert (row["prompt"], row["continuation"]) == ("the cat", " sat down ")


@on_tensorflow
def test_tags_are_not_taken_for_words(view_of):
    [row] = view_of(reader(3), (np.array(["cat sat"]), np.array([[2, 1, 0, 0, 0]]))).outcome()["text"]["rows"]
    assert (row["input"], row["target"], row["continuation"]) == (["cat", "sat"], ["2", "1"], None)


def test_of_two_vocabularies_that_both_fit_neither_is_trusted(view_of):
    model = language_model(causal=False)
    model.one, model.other = (
        layers.StringLookup(vocabulary=each, num_oov_indices=0) for each in (LETTERS, LETTERS[::-1])
    )
    assert not view_of(model, (X, Y)).outcome()["text"]["has_words"]


def test_no_trait_holds_the_text(view_of):
    editor = Editor(language_model(), (X, Y))
    row = view_of(editor).outcome()["text"]["rows"][0]
    assert row["continuation"] not in str(editor.widget.get_state())
