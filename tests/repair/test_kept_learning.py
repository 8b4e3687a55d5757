"""What was learned stays through edits beside a LoRA, a quantised layer, a gate, a vocabulary or a colour input."""

import keras
import numpy as np
import pytest
from keras import layers
from models import array, mlp, same, values
from numpy.testing import assert_allclose, assert_array_equal

from regraft import Editor

on_tensorflow = pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="lookups need TensorFlow")


def noise(*shape):
    return np.random.default_rng(3).normal(size=shape).astype("float32")


def trained(model):
    """No weight that starts from zeros or ones stays so."""
    generator = np.random.default_rng(4)
    for weight in model.weights:
        if "float" in weight.dtype and np.ptp(array(weight)) == 0:
            weight.assign(generator.uniform(0.2, 1.0, weight.shape))
    return model


def says_changed(report):
    return any(note.startswith("The function changed") for note in report.notes)


def reading(*layers_after, shape=(6,)):
    first = layers.Dense(8, "relu", name="before") if len(shape) < 3 else layers.Conv2D(8, 1, name="before")
    return keras.Sequential([keras.Input(shape), first, *layers_after, layers.Dense(3, name="after")])


KINDS = {
    "dense": lambda: reading(layers.Dense(5, name="it")),
    "einsum": lambda: reading(layers.EinsumDense("ab,bcd->acd", (2, 4), name="it"), layers.Flatten()),
    "convolution": lambda: reading(layers.Conv2D(4, 3, name="it"), shape=(5, 5, 2)),
}


@pytest.mark.core
@pytest.mark.parametrize("kind", KINDS)
def test_widening_on_either_side_of_a_lora_keeps_the_function(kind):
    model = KINDS[kind]()
    model.get_layer("it").enable_lora(2)
    x, editor = noise(16, *trained(model).input_shape[1:]), Editor(model)
    wider = {"dense": {"units": 9}, "einsum": {"output_shape": (2, 7)}, "convolution": {"filters": 6}}[kind]
    for report in (
        editor.update("before", **{"filters" if kind == "convolution" else "units": 12}),
        editor.update("it", **wider),
    ):
        assert not report.new and not says_changed(report)
    assert_allclose(editor.predict(x), array(model(x)), atol=1e-4)
    assert "kernel" not in [each.name for each in editor.model.get_layer("it").trainable_weights]


@pytest.mark.parametrize("mode", ["int8", "int4", "float8"])
@pytest.mark.parametrize("kind", ["dense", "einsum"])
def test_resizing_beside_a_quantised_layer_keeps_its_kernel(kind, mode):
    model = trained(KINDS[kind]())
    model.get_layer("it").quantize(mode)
    if (mode == "int4" or (kind, mode) == ("einsum", "int8")) and not hasattr(layers.Dense, "_quantized_weight"):
        pytest.skip("this Keras cannot dequantise it, and the edit is refused")
    x, editor = noise(64, 6), Editor(model)
    expected = array(model(x))
    reports = [
        editor.update("before", units=12),
        editor.update("it", **({"units": 9} if kind == "dense" else {"output_shape": (2, 7)})),
    ]
    assert not [path for report in reports for path in report.new] and says_changed(reports[0])
    assert editor.model.get_layer("it").quantization_mode == mode
    assert np.abs(editor.predict(x) - expected).max() < 0.1 * expected.std()
    editor.undo()
    editor.undo()
    assert_array_equal(editor.predict(x), model.predict(x, verbose=0))


def test_a_quantised_attention_and_embedding_keep_their_kernels():
    ids = keras.Input((5,), dtype="int32")
    h = layers.Embedding(9, 8, embeddings_initializer="normal", name="words")(ids)
    model = keras.Model(ids, layers.Dense(2)(layers.MultiHeadAttention(2, 4, name="attention")(h, h)))
    model.quantize("int8")
    if not hasattr(model.layers[1], "_quantized_weight"):
        pytest.skip("this Keras cannot dequantise it, and the edit is refused")
    x, editor = np.arange(40).reshape(8, 5) % 9, Editor(model)
    assert not editor.update("words", output_dim=12).new and not editor.update("attention", num_heads=3).new
    assert np.abs(editor.predict(x) - array(model(x))).max() < 0.15 * array(model(x)).std()


def test_a_setting_quantises_what_was_learned_and_a_reset_draws_real_values():
    model, x = trained(KINDS["dense"]()), noise(64, 6)
    editor = Editor(model)
    assert says_changed(editor.update("it", dtype="int8_from_float32"))
    assert np.abs(editor.predict(x) - array(model(x))).max() < 0.1 * array(model(x)).std()
    editor.reset("it")
    assert editor.predict(x).std(axis=0).min() > 0.01


@pytest.mark.parametrize("merge", [layers.Multiply, layers.Add])
@pytest.mark.parametrize("gate_first", [True, False])
def test_a_gate_of_one_unit_is_copied_for_each_channel(merge, gate_first):
    x = keras.Input((6,))
    both = [layers.Dense(1, "sigmoid", name="gate")(x), layers.Dense(4)(x)]
    model = trained(keras.Model(x, layers.Dense(2)(merge()(both if gate_first else both[::-1]))))
    editor = Editor(model, noise(64, 6))
    assert not editor.update("gate", units=4).refitted
    assert_allclose(editor.predict(noise(9, 6)), array(model(noise(9, 6))), atol=1e-5)


def test_narrowing_a_gate_to_one_unit_says_that_the_function_changed():
    x = keras.Input((6,))
    gated = layers.Multiply()([layers.Dense(6, "sigmoid", name="gate")(x), x])
    assert says_changed(Editor(keras.Model(x, layers.Dense(2)(gated))).update("gate", units=1))


def images():
    parts = layers.Conv2D(4, 3, name="conv"), layers.BatchNormalization(), layers.Flatten(), layers.Dense(2, name="out")
    return trained(keras.Sequential([keras.Input((8, 8, 3), name="image"), *parts]))


class Jitter(layers.Layer):
    def call(self, x, training=True):
        return x + 1 if training else x


AUGMENTATIONS = [name for name in dir(layers) if name.startswith("Rand") and name != "RandomCrop"]
AUGMENTATIONS += [name for name in ("AugMix", "CutMix", "MixUp", "Solarization") if hasattr(layers, name)]
ARGUMENTS = {"RandomTranslation": (0.3, 0.3), "RandomPosterization": (4,), "RandomFlip": (), "RandAugment": ()}
ARGUMENTS |= dict.fromkeys(("AugMix", "CutMix", "MixUp", "RandomColorJitter", "RandomShear"), ())


@pytest.mark.parametrize("name", [*AUGMENTATIONS, "pipeline", "sequential", "own", "Dropout", "GaussianNoise"])
def test_what_acts_only_in_training_comes_and_goes_with_no_refit(name):
    special = {
        "pipeline": lambda: layers.Pipeline([layers.RandomFlip(), layers.RandomZoom(0.3)]),
        "sequential": lambda: keras.Sequential([layers.RandomFlip(), layers.RandomRotation(0.3)]),
        "own": Jitter,
    }
    layer = special[name]() if name in special else getattr(layers, name)(*ARGUMENTS.get(name, (0.3,)))
    layer.name, x = "extra", np.abs(noise(64, 8, 8, 3)) * 50
    editor = Editor(model := images(), x)
    reports = [editor.insert(layer, after="image")]
    assert_allclose(array(editor.model(x, training=False)), array(model(x)), rtol=1e-5, atol=1e-4)
    reports.append(editor.remove("extra"))
    assert same(values(editor.model), values(model))
    assert not any(says_changed(report) or report.refitted for report in reports)


def test_a_refit_sees_the_model_as_it_predicts_and_not_augmented():
    x = keras.Input((8, 8, 3))
    h = layers.Conv2D(3, 1, name="spare")(layers.RandomBrightness(0.9, value_range=(-9, 9))(x))
    model = keras.Model(x, layers.Conv2D(2, 1)(h))
    editor = Editor(model, rows := noise(64, 8, 8, 3))
    editor.remove("spare")
    assert_allclose(editor.predict(rows), model.predict(rows, verbose=0), atol=1e-3)


def test_training_settings_refit_nothing(few):
    editor = Editor(mlp(), few)
    for settings in ({"kernel_regularizer": "l2"}, {"activity_regularizer": "l1"}, {"kernel_constraint": "non_neg"}):
        report = editor.update("hidden_2", **settings)
        assert len(report.kept) == 8 and not report.notes


def test_another_precision_is_a_change():
    assert says_changed(Editor(mlp()).update("hidden_2", dtype="mixed_bfloat16"))


FIRST_LAYERS = {
    "convolution": lambda: [layers.Rescaling(0.5, 1.0), layers.Conv2D(4, 3, padding="same", activation="relu")],
    "dense": lambda: [],
    "normalised": lambda: [layers.Normalization(mean=[1, 2, 4], variance=[1, 4, 9]), layers.Conv2D(4, 3)],
    "batch normalised": lambda: [layers.BatchNormalization(), layers.Conv2D(4, 3, activation="tanh")],
}


@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.parametrize("first", FIRST_LAYERS)
def test_a_grey_image_gives_what_its_colour_copy_gave(first, with_data):
    parts = *FIRST_LAYERS[first](), layers.Flatten(), layers.Dense(3)
    model, grey = trained(keras.Sequential([keras.Input((6, 6, 3), name="image"), *parts])), noise(20, 6, 6, 1)
    editor = Editor(model, noise(256, 6, 6, 3) if with_data else None)
    editor.update("image", shape=(6, 6, 1))
    assert_allclose(editor.predict(grey), array(model(np.repeat(grey, 3, axis=-1))), atol=5e-3)


def test_three_features_down_to_one_are_not_summed():
    model = keras.Sequential([keras.Input((3,), name="x"), layers.Dense(2)])
    editor = Editor(model)
    editor.update("x", shape=(1,))
    assert_array_equal(values(editor.model)[0], values(model)[0][:1])


@pytest.mark.parametrize(
    "edit", [lambda e, n: e.update("out", units=n), lambda e, n: e.replace("out", layers.Dense(n, "softmax"))]
)
def test_a_head_for_fewer_classes_starts_afresh_and_one_for_more_does_not(edit, few):
    editor = Editor(model := trained(mlp()), few)
    assert not edit(editor, 12).new
    assert_array_equal(values(editor.model)[-2][:, :10], values(model)[-2])
    report = edit(editor, 4)
    assert report.new == ("out/kernel", "out/bias") and len(report.kept) == 6 and says_changed(report)
    assert not values(editor.model)[-1].any() and not np.isin(values(editor.model)[-2], values(model)[-2]).any()


def test_a_yes_or_no_is_not_the_first_of_several_classes_and_amounts_keep_their_places():
    editor = Editor(keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", name="out")]))
    assert editor.update("out", units=3, activation="softmax").new == ("out/kernel", "out/bias")
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="out")])
    model.compile("sgd", "mse")
    assert Editor(model).update("out", units=2).resized == ("out/kernel", "out/bias")


def words(mode):
    text = keras.Input((1,), dtype="string")
    lookup = layers.StringLookup(vocabulary=["ant", "bee", "cat"], output_mode=mode.partition(" ")[0], name="lookup")
    h = lookup(text)
    h = {"int": layers.Embedding(4, 3), "int encoded": layers.CategoryEncoding(4)}.get(mode, layers.Identity())(h)
    return trained(keras.Model(text, layers.Dense(2)(layers.Flatten()(h))))


@on_tensorflow
@pytest.mark.parametrize("mode", ["int", "int encoded", "multi_hot"])
@pytest.mark.parametrize("tokens", [["cat", "ant", "bee"], ["dog", "cat", "eel", "ant", "bee"], ["cat", "ant"]])
@pytest.mark.parametrize("how", ["update", "replace"])
def test_a_new_vocabulary_keeps_what_each_known_token_had(how, tokens, mode):
    editor = Editor(words(mode))
    asked = np.array([[each] for each in tokens if mode == "int" or each < "d"] + [["zebra"]])
    before = editor.predict(asked)
    if how == "update":
        report = editor.update("lookup", vocabulary=tokens)
    else:
        report = editor.replace("lookup", layers.StringLookup(vocabulary=tokens, output_mode=mode.partition(" ")[0]))
    assert_allclose(editor.predict(asked), before, atol=1e-6)
    assert not report.new and (mode != "int" or says_changed(report) == ("bee" not in tokens))


@on_tensorflow
def test_a_text_vectorization_s_tokens_keep_their_rows():
    vectorize = layers.TextVectorization(output_sequence_length=3, name="text")
    vectorize.adapt(["b b a c"])
    parts = vectorize, layers.Embedding(20, 3), layers.Dense(2)
    editor, x = Editor(keras.Sequential([keras.Input((), dtype="string"), *parts])), ["a b", "c d a"]
    before = editor.predict(x)
    editor.update("text", vocabulary=["d", "c", "b", "a"])
    assert_allclose(editor.predict(x), before, atol=1e-6)


def sampling():
    x = keras.Input((6,))
    return keras.Model(x, layers.Dense(2)(layers.Dropout(0.5, name="drop")(x, training=True)))


@pytest.mark.parametrize(
    "edit",
    [
        lambda editor: editor.replace("drop", layers.Dropout(0.2)),
        lambda editor: editor.replace("drop", layers.GaussianNoise(1.0)),
        lambda editor: editor.update("drop", training=None),
        lambda editor: editor.update("drop", training=False),
    ],
)
def test_training_true_goes_with_its_layer_or_by_update(edit):
    editor, x = Editor(model := sampling(), noise(64, 6)), noise(8, 6)
    assert says_changed(edit(editor))
    kernel, bias = values(model)
    assert_allclose(editor.predict(x), x @ kernel + bias, atol=1e-6)


def test_update_sets_an_argument_of_the_call_and_the_script_repeats_it():
    x, attention = keras.Input((4, 6)), layers.MultiHeadAttention(2, 3, name="attention")
    model, rows = keras.Model(x, attention(x, x)), noise(2, 4, 6)
    editor, again = Editor(model), Editor(model)
    editor.update("attention", use_causal_mask=True)
    exec(editor.script(), {"editor": again})
    for each in (editor, again):
        assert_allclose(each.predict(rows), array(attention(rows, rows, use_causal_mask=True)), atol=1e-5)
