import gc

import keras
import numpy as np
import pytest
from keras import layers
from models import cnn, mlp, moments, same, steps, values

import regraft
from regraft import EditError, Editor, FormatError, Report

X = np.random.default_rng(0).normal(size=(8, 4)).astype("float32")
needs_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="Needs TensorFlow")


def scrambled(model):
    """Every weight differs from its twin's, biases too."""
    for weight in model.weights:
        weight.assign(np.random.uniform(0.5, 1.5, weight.shape).astype(weight.dtype))
    return model


def chain(*parts, name=None, width=4):
    """A text is a Dense of that name and four units."""
    made = [layers.Dense(4, name=part) if isinstance(part, str) else part for part in parts]
    return scrambled(keras.Sequential([keras.Input((width,)), *made], name=name))


class Block(keras.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.second_by_alphabet, self.first_by_alphabet = layers.Dense(4, "tanh"), layers.Dense(4)

    def call(self, x):
        return self.first_by_alphabet(self.second_by_alphabet(x))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem, self.block, self.end = layers.Dense(4, "tanh"), Block(), layers.Dense(4)
        self.gain = self.add_weight(shape=(), name="gain")

    def call(self, x):
        return self.end(self.block(self.stem(x))) * self.gain


def subclassed():
    model = Net()
    model(X)
    return scrambled(model)


def varied():
    x = keras.Input((4,))
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)])
    left, right = layers.Dense(4)(x), Block()(inner(x))
    steps = layers.Reshape((2, 4))(layers.Concatenate()([left * 2, right]))
    steps = layers.MultiHeadAttention(2, 2)(steps, steps)
    return scrambled(keras.Model(x, layers.Dense(3)(layers.Bidirectional(layers.GRU(2))(steps / 100))))


@pytest.mark.parametrize("make", [varied, subclassed])
@pytest.mark.parametrize("through", ["model", "weights file"])
def test_models_built_twice_match_by_structure(make, through, tmp_path):
    source, target = make(), make()
    source.save_weights(path := tmp_path / "a.weights.h5")
    report = regraft.transfer(source if through == "model" else path, target)
    assert same(values(target), values(source))
    assert isinstance(report, Report)
    assert (len(report.kept), report.new, report.dropped) == (len(source.weights), (), ())


def test_editors_match_models_by_structure():
    source, editor, back = varied(), Editor(varied()), varied()
    regraft.transfer(source, editor)
    regraft.transfer(editor, back)
    assert same(values(editor.model), values(source))
    assert same(values(back), values(source))


def test_overlapping_automatic_names_do_not_mislead():
    source, target = chain("dense_1", "dense_2"), chain("dense_2", "dense_3")
    report = regraft.transfer(source, target)
    assert same(values(target), values(source))
    assert report.copied["dense_2/kernel"] == "dense_1/kernel"


def test_automatic_names_count_between_a_model_and_its_edited_copy():
    source, target = chain("dense", "dense_1", "dense_2", "dense_3"), chain("dense", "dense_2", "dense_3")
    assert regraft.transfer(source, target).dropped == ("dense_1/kernel", "dense_1/bias")
    assert same(values(target.get_layer("dense_2")), values(source.get_layer("dense_2")))


def test_a_deeper_model_gets_the_first_layers_and_the_head():
    source, target = (chain(*(layers.Dense(units) for units in widths)) for widths in ((5, 5, 2), (5, 5, 5, 2)))
    extra = values(target.layers[2])
    regraft.transfer(source, target)
    assert same(values(target), [*values(source)[:4], *extra, *values(source)[4:]])


def test_the_report_says_what_was_not_copied_and_why():
    source = chain("body", layers.LayerNormalization(name="norm"), "old", layers.Dense(3, name="out"), name="<b>")
    target = chain("body", layers.BatchNormalization(name="norm"), "fresh", layers.Dense(2, name="out"))
    before = values(target)
    report = regraft.transfer(source, target)
    assert same(values(target), values(source)[:2] + before[2:])
    assert report.kept == ("body/kernel", "body/bias")
    assert report.new == tuple(report.skipped)
    assert len(report.new) == 8
    assert report.dropped == ("old/kernel", "old/bias")
    assert {"out/kernel", "old/kernel"} < set(report.unused)
    assert "LayerNormalization" in report.skipped["norm/gamma"]
    assert "no layer of this name" in report.skipped["fresh/bias"]
    for shown in (repr(report), report._repr_html_()):
        assert "copied 2 of 10 weights" in shown
        assert "(4, 2)" in shown
        assert "(4, 3)" in shown
    assert "<b>" not in report._repr_html_()


def test_half_a_layer_is_copied_by_name_but_never_on_a_guess():
    report = regraft.transfer(chain("a", width=3), chain("a"))
    assert report.kept == ("a/bias",)
    assert 'do not compute what they did: "a"' in report.notes[0]
    with pytest.raises(EditError, match="no weight matches"):
        regraft.transfer(chain("dense", width=3), chain("dense_1"))


@pytest.mark.parametrize("nest", [False, True])
def test_no_match_suggests_a_mapping_that_works(nest):
    source = chain("dense", "dense_1") if nest else chain("a", "b")
    target = chain(chain("dense_2", "dense_3", name="backbone")) if nest else chain("c", "d")
    before = values(target)
    with pytest.raises(EditError, match="no weight matches") as caught:
        regraft.transfer(source, target)
    assert same(values(target), before)
    mapping = eval(str(caught.value).partition("mapping=")[2].rstrip("."))
    assert len(mapping) == (1 if nest else 2)
    regraft.transfer(source, target, mapping)
    assert same(values(target), values(source))


def test_a_mapping_takes_layers_paths_models_and_none():
    source = chain(chain("p", "q", name="old"), "a", "b", Block(name="block"))
    target = chain(chain("p", "r", name="new"), "a", "b", "c")
    kept = values(target.get_layer("b"))
    regraft.transfer(source, target, {"new": "old", "new/r": "old/q", "a": "b", "b": None, "c": "block/dense_1"})
    assert same(values(target), [*values(source)[:4], *values(source)[6:8], *kept, *values(source)[-2:]])


def test_a_backbone_finds_its_place_inside_another_model():
    backbone = chain(layers.Dense(4), name="backbone")
    for source, inner in ((backbone, chain(layers.Dense(4), name="backbone")), (chain("a"), chain("a", name="other"))):
        regraft.transfer(source, chain(inner, "head"))
        assert same(values(inner), values(source))


def test_two_layers_of_one_model_can_swap():
    model = chain("a", "b")
    before = values(model)
    regraft.transfer(model, model, {"a": "b", "b": "a"})
    assert same(values(model), before[2:] + before[:2])


@pytest.mark.parametrize(
    ("mapping", "words"),
    [
        ({"hiden_1": "hidden_1"}, 'target has no layer "hiden_1". Did you mean "hidden_1"'),
        ({"out": "outt"}, 'source has no layer "outt". Did you mean "out"'),
        ({"out": 3}, "names as text"),
        (["out"], "a mapping is a dict"),
    ],
)
def test_a_bad_mapping_changes_nothing(mapping, words):
    source, target = scrambled(mlp()), mlp()
    before = values(target)
    with pytest.raises(EditError, match=words):
        regraft.transfer(source, target, mapping)
    assert same(values(target), before)


def test_what_has_no_weights_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(mlp().to_json(), encoding="utf-8")
    with pytest.raises(FormatError, match=r'a\.json": it holds an architecture and no weights'):
        regraft.transfer(tmp_path / "a.json", mlp())
    with pytest.raises(EditError, match=r"target .* is not built"):
        regraft.transfer(mlp(), keras.Sequential([layers.Dense(2)]))
    with pytest.raises(EditError, match="must be a Keras 3 model or an editor"):
        regraft.transfer(mlp(), "model.keras")


def test_a_model_file_is_a_source(tmp_path):
    source, target = scrambled(cnn()), Editor(cnn())
    source.save(tmp_path / "a.keras")
    regraft.transfer(str(tmp_path / "a.keras"), target)
    assert same(values(target.model), values(source))


def test_a_keras_2_weights_file_is_a_source(tmp_path):
    import h5py

    source = chain(chain("dense_7", layers.BatchNormalization(name="bn"), name="sequential_2"), "dense_8")
    names = {
        "sequential_2": [
            "dense_7/kernel",
            "dense_7/bias",
            "bn/gamma",
            "bn/beta",
            "bn/moving_mean",
            "bn/moving_variance",
        ],
        "dense_8": ["dense_8/kernel", "dense_8/bias"],
    }
    arrays = iter(values(source))
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.attrs["layer_names"] = list(names)
        for layer, weights in names.items():
            file.create_group(layer).attrs["weight_names"] = [f"{name}:0" for name in weights]
            for name in weights:
                file[f"{layer}/{name}:0"] = next(arrays)
    target = chain(chain(layers.Dense(4), layers.BatchNormalization(name="bn")), layers.Dense(4))
    regraft.transfer(tmp_path / "old.h5", target)
    assert same(values(target), values(source))


def test_training_one_leaves_the_other(few):
    source, target, editor = mlp(), scrambled(mlp()), Editor(scrambled(mlp()), few)
    before = values(source)
    regraft.transfer(source, target, {"hidden_3": "hidden_2"})
    regraft.transfer(source, editor)
    target.train_on_batch(*few)
    assert same(values(source), before)
    source.train_on_batch(*few)
    assert same(values(editor.model), before)


def test_into_an_editor_is_an_edit_that_can_be_undone(editor):
    editor.fit()
    earlier, before, slots, others = (
        editor.model,
        values(editor.model),
        moments(editor, "out"),
        moments(editor, "hidden_1"),
    )
    source = chain(layers.Dense(10, name="out"), width=16, name="donor")
    report = regraft.transfer(source, editor)
    assert editor.last_report is report
    assert same(values(editor.model), before[:-2] + values(source))
    assert same(values(earlier), before)
    assert same(moments(editor, "hidden_1"), others)
    assert not moments(editor, "out")[0].any()
    assert steps(editor) == 4
    assert 'NOT REPEATED: regraft.transfer copied weights from "donor"' in editor.script()
    editor.undo()
    assert same(values(editor.model), before)
    assert same(moments(editor, "out"), slots)
    editor.redo()
    del source
    gc.collect()
    assert np.isfinite(editor.fit()["loss"][-1])


def test_a_frozen_layer_stays_frozen_and_can_train_later(editor):
    editor.freeze("out")
    regraft.transfer(source := mlp(), editor)
    editor.fit()
    assert same(values(editor.model)[-2:], values(source)[-2:])
    editor.unfreeze()
    editor.fit()
    assert not same(values(editor.model)[-2:], values(source)[-2:])


def test_a_training_editor_is_read_between_two_batches(editor):
    target = mlp()
    editor.fit(epochs=10**6, background=True)
    for _ in range(10):
        regraft.transfer(editor, target)
    editor.pause()
    regraft.transfer(editor, target)
    seen = values(editor.model)
    editor.stop()
    assert same(values(target), seen)


def test_normalization_computes_with_what_it_was_given():
    source, target = (keras.Sequential([keras.Input((4,)), layers.Normalization()]) for _ in range(2))
    source.layers[0].adapt(X)
    editor = Editor(target)
    for each in (target, editor):
        each.predict(X)
        regraft.transfer(source, each)
        np.testing.assert_allclose(each.predict(X), (X - X.mean(0)) / X.std(0), atol=1e-5)


def test_floats_are_converted_and_quantized_weights_are_not():
    source, half = chain("a", "b"), chain(layers.Dense(4, name="a", dtype="float16"))
    assert "from float32 to float16" in regraft.transfer(source, half).notes[0]
    assert same(values(half), [value.astype("float16") for value in values(source)[:2]])
    quantized = chain("a", "b")
    quantized.get_layer("b").quantize("int8")
    assert "int8" in regraft.transfer(source, quantized).skipped["b/kernel"]


def test_a_layer_that_is_in_two_places_stays_one():
    def tied():
        x, shared = keras.Input((4,)), layers.Dense(4, name="shared")
        return scrambled(keras.Model(x, keras.Sequential([keras.Input((4,)), shared], name="inner")(shared(x))))

    source, editor = chain("shared"), Editor(tied())
    report = regraft.transfer(source, editor)
    assert (len(report.kept), report.new) == (4, ())
    assert same(values(editor.model), values(source))


def reader(words, *parts, mode="int"):
    lookup = layers.IntegerLookup(vocabulary=words, output_mode=mode, name="lookup")
    return scrambled(keras.Sequential([keras.Input((1,), dtype="int64"), lookup, *parts]))


@needs_tensorflow
@pytest.mark.parametrize("wrap", [lambda model: model, Editor], ids=["model", "editor"])
@pytest.mark.parametrize("mode", ["int", "multi_hot"])
def test_rows_follow_their_tokens_into_another_vocabulary(mode, wrap):
    def make(words):
        first = keras.Sequential([layers.Embedding(4, 2)], name="inner") if mode == "int" else layers.Dense(2)
        return reader(words, first, layers.Dense(2), mode=mode)

    source, target, x = make([7, 9, 5]), wrap(make([9, 8, 7])), np.array([[7], [9], [8], [1]])
    assert "by token" in repr(regraft.transfer(source, target))
    np.testing.assert_allclose(target.predict(x), source.predict(x), rtol=1e-6)
    assert "token" not in repr(regraft.transfer(source, wrap(make([7, 9, 5]))))


@needs_tensorflow
def test_weights_that_cannot_follow_their_tokens_are_refused():
    def make(words):
        return reader(words, layers.CategoryEncoding(3), layers.Dense(2, name="a"), layers.Dense(2, name="b"))

    source, target = make([7, 9]), make([9, 7])
    before = values(target)
    with pytest.raises(EditError, match=r'"lookup".*another vocabulary.*mapping=\{"a": None\}'):
        regraft.transfer(source, target)
    with pytest.raises(EditError, match="another vocabulary"):
        regraft.sync(source, target)
    assert same(values(target), before)
    assert regraft.transfer(source, target, {"a": None}).kept == ("b/kernel", "b/bias")
