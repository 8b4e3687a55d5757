"""Weights from Keras 2 reach the right layer with the right meaning, whichever way they come in."""

import importlib
import json

import h5py
import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose
from old_models import inputs_for, scramble

from regraft import EditError, Editor, FormatError, read_model, transfer

k = pytest.importorskip("tf_keras")
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_same(model, old):
    x = inputs_for(old)
    assert_allclose(keras.ops.convert_to_numpy(model(x)), old(x), atol=2e-5, rtol=1e-4)


def block_class(library):
    class Block(library.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            new = library.layers
            self.layers = [new.Dense(4), new.BatchNormalization(), new.Dense(4), new.BatchNormalization()]

        def build(self, shape):
            for layer in self.layers if library is keras else ():
                layer.build(shape)

        def call(self, x):
            for layer in self.layers:
                x = layer(x)
            return x

    return Block


BLOCKS = {library: block_class(library) for library in (k, keras)}
OWN = {"Block": BLOCKS[keras]}


def with_base(library, kind, names=(None,) * 5):
    """A model and its base. All the base's arrays have shapes that allow a mix-up."""
    new, x = library.layers, library.Input((4,))
    if kind == "own layer":
        base = BLOCKS[library](name="base")
    else:
        kinds = (lambda name: new.Dense(4, "tanh", name=name), lambda name: new.BatchNormalization(name=name))
        parts = [kinds[place % 2](name) for place, name in enumerate(names)]
        if kind == "branches":  # Keras lists these layers in another order than it numbered them.
            base = library.Model(
                x, new.Subtract()([parts[4](x), parts[3](parts[2](parts[1](parts[0](x))))]), name="base"
            )
        elif kind == "twice nested":
            inner = library.Sequential([library.Input((4,)), *parts[:3]])
            base = library.Model(x, parts[4](parts[3](inner(x))), name="base")
        else:
            base = library.Sequential([x, *parts], name="base")
    outer = library.Input((3, 4) if kind.startswith("wrapped") else (4,))
    wrapper = new.TimeDistributed(base, name="each" if kind == "wrapped" else None) if "wrapped" in kind else base
    return library.Model(outer, new.Dense(4)(wrapper(outer))), base


def freeze(base, how):
    weighted = [layer for layer in base.layers if layer.weights]
    base.trainable = how not in ("all", "all but the last")
    if how in ("first", "all but the last"):
        weighted[0 if how == "first" else -1].trainable = how != "first"


@pytest.mark.parametrize("how", ["none", "all", "first", "all but the last"])
@pytest.mark.parametrize(
    "kind", ["nested", "named", "branches", "twice nested", "wrapped", "wrapped, unnamed", "own layer"]
)
def test_freezing_mixes_nothing_up(kind, how, tmp_path):
    names = ("mix", "norm", "blend", "level", "end") if kind in ("named", "wrapped") else (None,) * 5
    old, base = with_base(k, kind, names)
    scramble(old)
    freeze(base, how)
    old.save(tmp_path / "whole.h5")
    assert_same(read_model(tmp_path / "whole.h5", custom_objects=OWN), old)
    if kind in ("branches", "twice nested"):  # Keras 2 writes no flag for a Sequential.
        model = read_model(tmp_path / "whole.h5")
        assert len(model.trainable_weights) == len(old.trainable_weights)
    old.save_weights(tmp_path / "w.h5")
    old.save_weights(tmp_path / "w.weights.h5")
    old.save(tmp_path / "whole.keras")
    assert_same(read_model(tmp_path / "whole.keras", custom_objects=OWN), old)
    for file in ("w.h5", "whole.h5", "w.weights.h5", "whole.keras"):
        for library in (k, keras):
            architecture = with_base(library, kind, names)[0].to_json()
            assert_same(read_model(architecture, weights=tmp_path / file, custom_objects=OWN), old)
        with keras.saving.custom_object_scope(OWN):
            report = transfer(tmp_path / file, target := with_base(keras, kind, names)[0])
        assert report.skipped == {}, file
        assert_same(target, old)
    with Editor(with_base(keras, kind, names)[0]) as editor:
        assert transfer(tmp_path / "w.h5", editor).unused == ()
        assert_same(editor.model, old)


@pytest.mark.parametrize("how", ["none", "all", "first", "all but the last"])
def test_a_whole_model_whose_layers_were_renamed_goes_by_what_it_says_was_frozen(how, tmp_path):
    old, base = with_base(k, "branches")
    for place, layer in enumerate(base.layers[1:]):
        layer._name = f"{'edcbaf'[place]}_renamed"
    base._compute_tensor_usage_count()
    base._network_nodes = {f"{layer.name}_ib-0" for layer in base.layers}
    freeze(base, how)
    scramble(old).save(tmp_path / "whole.h5")
    assert_same(read_model(tmp_path / "whole.h5"), old)


def test_where_nothing_tells_two_layers_apart_the_weights_are_refused(tmp_path):
    old, base = with_base(k, "nested", ("mix", "norm", "blend", "level", "end"))
    freeze(base, "first")
    scramble(old).save_weights(tmp_path / "w.h5")
    with pytest.raises(FormatError, match=r'"blend/kernel:0".* fit several layers in "base"'):
        read_model(with_base(k, "nested")[0].to_json(), weights=tmp_path / "w.h5")


def gated(library):
    new, hard = library.layers, "hard_sigmoid"
    return library.Sequential(
        [
            library.Input((3, 2)),
            new.Bidirectional(new.LSTM(2, recurrent_activation=hard, return_sequences=True, unroll=True)),
            new.GRU(3, recurrent_activation=hard, reset_after=False, unroll=True),
            *(new.Dense(3, hard), new.Dense(3), new.Activation(hard)),
            *(new.BatchNormalization(), new.Activation(hard), new.Dense(2)),
        ]
    )


@pytest.mark.parametrize("file", ["w.h5", "whole.h5", "whole.keras"])
def test_hard_sigmoid_is_made_up_for_in_any_model_that_gets_the_weights(file, tmp_path):
    old = scramble(gated(k))
    (old.save_weights if file == "w.h5" else old.save)(path := tmp_path / file)
    assert_same(read_model(gated(keras).to_json(), weights=path), old)
    for target in (gated(keras), read_model(old.to_json())):
        with Editor(target) as editor:
            transfer(path, editor)
            assert_same(editor.model, old)
        transfer(path, target)
        assert_same(target, old)


@pytest.mark.parametrize("file", ["w.weights.h5", "whole.keras"])
def test_weights_from_keras_3_are_not_scaled(file, tmp_path):
    source, x = gated(keras), np.ones((1, 3, 2), "float32")
    (source.save if file == "whole.keras" else source.save_weights)(tmp_path / file)
    transfer(tmp_path / file, target := gated(keras))
    for model in (target, read_model(source.to_json(), weights=tmp_path / file)):
        assert_allclose(model.predict(x, verbose=0), source.predict(x, verbose=0), rtol=1e-6)


def summed(library):
    x = library.Input((2,))
    total = library.layers.Add()([x, library.layers.Dense(2)(x)])
    return library.Model(x, library.layers.Activation("hard_sigmoid", name="gate")(total))


@pytest.mark.parametrize(
    ("build", "file", "cause"),
    [(summed, "w.h5", r'"gate" uses hard_sigmoid.*Rescaling\(1.2\)'), (gated, "w.weights.h5", "does not say which")],
)
def test_a_hard_sigmoid_that_cannot_be_made_up_for_is_refused(build, file, cause, tmp_path):
    old, target = scramble(build(k)), build(keras)
    old.save_weights(tmp_path / file)
    before = target.get_weights()
    with pytest.raises(FormatError, match=cause):
        transfer(tmp_path / file, target)
    assert all(map(np.array_equal, target.get_weights(), before))
    with pytest.raises(FormatError, match=cause):
        read_model(target.to_json(), weights=tmp_path / file)
    assert_same(read_model(old.to_json(), weights=tmp_path / file), old)


def test_a_hard_sigmoid_in_ones_own_layer_is_refused(tmp_path):
    def define(library):
        class Gate(library.layers.Layer):
            def __init__(self, **kwargs):
                super().__init__(**kwargs)
                self.function = library.activations.hard_sigmoid

            def call(self, x):
                return self.function(x)

        return Gate

    k.Sequential([k.Input((2,)), define(k)(name="gate")]).save(tmp_path / "m.h5")
    with pytest.raises(FormatError, match=r'"gate" uses hard_sigmoid.*Make its code'):
        read_model(tmp_path / "m.h5", custom_objects={"Gate": define(keras)})


def test_regularizers_and_constraints_act_on_scaled_weights_as_they_did(tmp_path):
    settings = {"kernel_regularizer": k.regularizers.L1L2(0.3, 0.2), "bias_constraint": k.constraints.UnitNorm()}
    old = scramble(
        k.Sequential(
            [k.layers.Dense(2, "hard_sigmoid", input_dim=3, kernel_constraint=k.constraints.MaxNorm(0.1), **settings)]
        )
    )
    old.compile(k.optimizers.SGD(0.0), "mse", run_eagerly=True)
    old.save(tmp_path / "m.h5")
    model, x, y = read_model(tmp_path / "m.h5"), inputs_for(old), np.ones((3, 2))
    assert model.train_on_batch(x, y) == pytest.approx(old.train_on_batch(x, y), rel=1e-5)
    assert_same(model, old)


def test_a_regularizer_on_scaled_gates_keeps_the_model_from_training_otherwise(tmp_path):
    def old_hard_sigmoid(x):
        return keras.ops.clip(0.2 * x + 0.5, 0, 1)

    layer = k.layers.LSTM(
        2, recurrent_activation="hard_sigmoid", kernel_regularizer="l2", input_shape=(3, 2), name="gated"
    )
    old = scramble(k.Sequential([layer]))
    old.compile("sgd", "mse", run_eagerly=True)
    old.save(tmp_path / "m.h5")
    x, y = inputs_for(old), np.ones((3, 2), "float32")
    with Editor(tmp_path / "m.h5", data=(x, y)) as editor:
        assert_same(editor.model, old)
        with pytest.raises(EditError, match=r'"gated" has a regularizer.*custom_objects'):
            editor.fit()
    with Editor(tmp_path / "m.h5", data=(x, y), custom_objects={"hard_sigmoid": old_hard_sigmoid}) as editor:
        assert editor.fit(verbose=0)["loss"] == pytest.approx([old.train_on_batch(x, y)], rel=1e-5)
        assert_same(editor.model, old)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_transfer_takes_weights_from_cudnn(kind, tmp_path):
    def build(library, cls):
        both = library.layers.Bidirectional(cls(3, return_sequences=True), name="both")
        return library.Sequential([library.Input((4, 2)), both, cls(2, name="last")])

    fast = getattr(importlib.import_module(f"tf_keras.src.layers.rnn.cudnn_{kind.lower()}"), f"CuDNN{kind}")
    scramble(build(k, fast)).save_weights(tmp_path / "w.h5")
    (twin := build(k, getattr(k.layers, kind))).load_weights(tmp_path / "w.h5")
    target = build(keras, getattr(keras.layers, kind))
    assert transfer(tmp_path / "w.h5", target).unused == ()
    assert_same(target, twin)


def test_transfer_turns_kernels_from_theano_round(tmp_path):
    old = scramble(k.Sequential([k.layers.Conv1D(1, 3, use_bias=False, input_shape=(6, 1))]))
    old.save_weights(tmp_path / "w.h5")
    with h5py.File(tmp_path / "w.h5", "r+") as file:
        file.attrs["backend"] = "theano"
    target, x = keras.Sequential([keras.Input((6, 1)), keras.layers.Conv1D(1, 3, use_bias=False)]), inputs_for(old, 1)
    transfer(tmp_path / "w.h5", target)
    expected = np.convolve(x.ravel(), old.get_weights()[0].ravel(), mode="valid")
    assert_allclose(target.predict(x, verbose=0).ravel(), expected, atol=1e-5)


def test_a_bare_config_takes_its_release_from_its_weights_file(tmp_path):
    tf = pytest.importorskip("tensorflow")
    old = k.Sequential([k.layers.Dense(1, input_shape=(3, 3, 1)), k.layers.UpSampling2D(interpolation="bilinear")])
    old.save_weights(tmp_path / "w.h5")
    with h5py.File(tmp_path / "w.h5", "r+") as file:
        file.attrs["keras_version"] = "2.2.4"
    model, x = read_model(json.loads(old.to_json())["config"], weights=tmp_path / "w.h5"), inputs_for(old)
    assert_allclose(
        model.predict(x, verbose=0), tf.compat.v1.image.resize_bilinear(old.layers[0](x), (6, 6)), atol=1e-5
    )
