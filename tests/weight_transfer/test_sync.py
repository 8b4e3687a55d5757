import gc
import threading
import weakref

import keras
import numpy as np
import pytest
from keras import layers
from models import array, cnn, mlp, same, values
from test_transfer import Net, X, chain, needs_tensorflow, scrambled, subclassed, varied

import regraft
from regraft import EditError, Editor


class Counting(keras.Layer):
    def build(self, shape):
        self.count = self.add_weight(shape=(), dtype="int32", initializer="zeros", trainable=False, name="count")

    def call(self, x):
        return x


def assert_blended(now, source, before, tau):
    for got, new, old in zip(now, source, before, strict=True):
        np.testing.assert_allclose(got, tau * new + (1 - tau) * old, rtol=1e-5)


@pytest.mark.parametrize("make", [varied, subclassed])
def test_the_target_moves_by_tau(make):
    source, target = make(), make()
    wanted = values(source)
    for tau in (0, 0.25, np.float32(0.5), keras.ops.convert_to_tensor(0.125)):
        before = values(target)
        regraft.sync(source, target, tau)
        assert_blended(values(target), wanted, before, float(tau))
    regraft.sync(source, target)
    assert same(values(target), wanted)
    assert same(values(source), wanted)


@pytest.mark.parametrize("editors", ["source", "target", "both"])
def test_editors_are_written_in_place_with_no_undo_step(editors):
    models = scrambled(cnn()), scrambled(cnn())
    source, target = (
        Editor(model, copy=False) if editors in (role, "both") else model
        for role, model in zip(("source", "target"), models, strict=True)
    )
    held, before = getattr(target, "model", target), values(models[1])
    regraft.sync(source, target, 0.25)
    assert_blended(values(held), values(models[0]), before, 0.25)
    regraft.sync(source, target)
    assert same(values(held), values(models[0]))
    if isinstance(target, Editor):
        assert target.model is held
        assert target.script().count("regraft.sync") == 1
        with pytest.raises(EditError, match="nothing to undo"):
            target.undo()


def test_statistics_are_included_and_random_state_is_not(few):
    source, target = cnn(), cnn()
    source.train_on_batch(*few)
    state = array(target.get_layer("drop").seed_generator.state)
    regraft.sync(source, target)
    assert array(target.get_layer("norm").moving_mean).any()
    assert same(values(target), values(source))
    assert same([array(target.get_layer("drop").seed_generator.state)], [state])
    assert not same([array(source.get_layer("drop").seed_generator.state)], [state])


def test_a_whole_sync_heals_nan_and_integers_are_never_blended():
    source, target = (chain(layers.Dense(4, dtype="float16"), "a", Counting()) for _ in range(2))
    source.layers[-1].count.assign(7)
    before = values(target)
    regraft.sync(source, target, 0.5)
    assert values(target)[-1] == 7
    np.testing.assert_allclose(values(target)[0], (before[0] + values(source)[0]) / 2, rtol=2e-3)
    target.get_layer("a").kernel.assign(np.full((4, 4), np.nan))
    regraft.sync(source, target)
    assert same(values(target), values(source))


@pytest.mark.parametrize("tau", [-0.1, 1.5, float("nan"), "0.5", None, True, np.ones(2)])
def test_tau_is_from_zero_to_one(tau):
    with pytest.raises(EditError, match=r"tau .* from 0 to 1"):
        regraft.sync(chain("a"), chain("a"), tau)


def test_later_training_of_either_leaves_the_other():
    def embedding():
        model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(5, 2), layers.Dense(1)])
        model.compile("sgd", "mse")
        return model

    one, other = embedding(), embedding()
    batch = np.array([[1], [3]]), np.ones((2, 1, 1))
    for trained, idle in ((one, other), (other, one)) * 2:
        regraft.sync(one, other)
        before = values(idle)
        trained.train_on_batch(*batch)
        assert same(values(idle), before)
        assert not same(values(trained), before)
    regraft.sync(one, other)
    regraft.sync(embedding(), other, 0.5)
    assert same(values(one), before)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda editor: editor.update("hidden_3", units=8), r'"hidden_3/kernel" is \(16, 8\) in the source'),
        (lambda editor: editor.remove("hidden_2"), r'"hidden_2" \(Dense\) is only in the target'),
        (lambda editor: editor.insert(layers.ReLU(name="more"), after="hidden_1"), r'"more" .* only in the source'),
        (lambda editor: editor.update("out", use_bias=False), r'"out/bias" only in the target'),
        (lambda editor: editor.update("hidden_1", activation="tanh"), r"\"hidden_1\".* activation='tanh'"),
        (lambda editor: editor.replace("hidden_2", layers.PReLU()), r'"hidden_2" \(PReLU\) where'),
    ],
)
def test_an_edit_is_noticed_and_nothing_changes(editor, edit, words):
    target = Editor(scrambled(mlp()))
    regraft.sync(editor, target, 0.5)
    before = values(target.model)
    edit(editor)
    with pytest.raises(EditError, match=rf"{words}.*fork"):
        regraft.sync(editor, target)
    assert same(values(target.model), before)
    editor.undo()
    editor.reset("out")
    regraft.sync(editor, target)
    assert same(values(target.model), values(editor.model))


def test_a_model_that_has_grown_is_noticed():
    source, target = chain("a"), chain("a")
    regraft.sync(source, target)
    source.add(layers.Dense(2, name="b"))
    with pytest.raises(EditError, match=r'"b" \(Dense\) is only in the source'):
        regraft.sync(source, target)


def test_a_target_that_is_not_built_is_told_so():
    with pytest.raises(EditError, match=r"target .* is not built"):
        regraft.sync(subclassed(), Net())


def test_a_model_is_no_target_network_for_itself(editor):
    with pytest.raises(EditError, match=r"share all their variables.*fork"):
        regraft.sync(editor, editor.model)


def test_a_fork_is_a_twin(editor):
    target = editor.fork()
    editor.fit()
    regraft.sync(editor, target)
    assert same(values(target.model), values(editor.model))


def test_normalization_follows():
    source, target = (keras.Sequential([keras.Input((4,)), layers.Normalization()]) for _ in range(2))
    source.layers[0].adapt(X)
    for each in (Editor(target), target):
        each.predict(X)
        regraft.sync(source, each)
        np.testing.assert_allclose(each.predict(X), (X - X.mean(0)) / X.std(0), atol=1e-5)


def test_it_works_in_a_callback_of_keras_own_fit(few):
    source, target = mlp(), scrambled(mlp())
    follow = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: regraft.sync(source, target))
    source.fit(*few, epochs=2, callbacks=[follow], verbose=0)
    assert same(values(target), values(source))


def test_calls_leave_nothing_behind_and_keep_nothing_alive():
    source, target = mlp(optimizer=None), Editor(mlp(optimizer=None))

    def objects_after(source, calls):
        for call in range(calls):
            regraft.sync(source, target, np.random.uniform() if call % 2 else 1)
        gc.collect()
        return len(gc.get_objects())

    early = objects_after(source, 10)
    assert objects_after(source, 500) - early < 100
    backend = [source.weights[0].value, target.model.weights[0].value]
    handles = [each.handle for each in backend if hasattr(each, "handle")]
    alive = [weakref.ref(each) for each in (source, target.model, *backend, *handles)]
    target.close()
    del source, backend, handles
    gc.collect()
    gc.collect()
    assert not any(ref() is not None for ref in alive)


def test_two_training_editors_can_sync_each_other(few):
    editors = [Editor(mlp(), few) for _ in range(2)]
    done = []

    def follow(source, target):
        for _ in range(30):
            regraft.sync(source, target, 0.5)
        done.append(target)

    threads = [threading.Thread(target=follow, args=pair, daemon=True) for pair in (editors, editors[::-1])]
    for editor, thread in zip(editors, threads, strict=True):
        editor.fit(epochs=10**6, background=True)
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(done) == 2
    for editor in editors:
        editor.stop()
        editor.wait()


@needs_tensorflow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_works_inside_a_tf_function(jit_compile):
    import tensorflow as tf

    source, target = (chain("a", layers.BatchNormalization(), Counting()) for _ in range(2))
    step = tf.function(lambda tau: regraft.sync(source, target, tau), jit_compile=jit_compile)
    for tau in (tf.constant(0.25), tf.constant(0.5), 0.125):
        before = values(target)
        step(tau)
        assert_blended(values(target)[:-1], values(source)[:-1], before[:-1], float(tau))
    target.get_layer("a").kernel.assign(np.full((4, 4), np.nan))
    step(tf.constant(1.0))
    assert same(values(target), values(source))


@needs_tensorflow
def test_a_tf_function_is_refused_what_it_would_get_wrong(editor):
    import tensorflow as tf

    source, target = (keras.Sequential([keras.Input((4,)), layers.Normalization(name="scale")]) for _ in range(2))
    source.layers[0].adapt(X)
    with pytest.raises(EditError, match=r'"scale".*once outside'):
        tf.function(lambda: regraft.sync(source, target), autograph=False)()
    regraft.sync(source, target)
    tf.function(lambda: regraft.sync(source, target, 0.5))()
    model = mlp()
    with pytest.raises(EditError, match=r"editor\.model"):
        tf.function(lambda: regraft.sync(editor, model), autograph=False)()
