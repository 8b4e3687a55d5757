from xml.etree import ElementTree

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from models import LOSS, array, cnn, mlp, nested, same, state, steps, values

from regraft import EditError, Editor


def test_a_fork_trains_as_its_parent_would_and_leaves_it_alone(few):
    editor = Editor(cnn(), data=few, batch_size=16, seed=0)
    editor.fit(verbose=0)
    then = state(editor)
    fork = editor.fork()
    assert state(fork) == then and fork.data is few and fork.batch_size == 16
    for each in (fork, editor):
        assert state(editor) == then
        each.update("conv", filters=6)
        each.fit(verbose=0)
    assert state(fork) == state(editor)
    editor.close()
    fork.undo()
    assert len(fork.fit(verbose=0)["loss"]) == 3


def test_a_reset_fork_starts_from_scratch_with_the_same_settings(few):
    scaling = layers.Normalization(name="scaling")
    scaling.adapt(few[0])
    model = keras.Sequential([keras.Input((64,)), scaling, layers.Dense(8, name="a"), layers.Dense(10, "softmax")])
    model.compile("rmsprop", LOSS)
    editor = Editor(model, data=few)
    editor.fit(verbose=0)
    editor.freeze("a")
    editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(0.01, 4, 0.5)
    editor.fit(verbose=0)
    then = state(editor)
    control = editor.fork(reset=True)
    assert (control.config, control.history, steps(control)) == (editor.config, {}, 0)
    assert control.learning_rate == 0.01 and isinstance(control.optimizer, keras.optimizers.RMSprop)
    assert not any(array(slot).any() for slot in control.optimizer._velocities)
    assert same(values(control.model.get_layer("scaling")), values(scaling))
    kernel, bias = values(control.model.get_layer("a"))
    assert not bias.any() and abs(np.corrcoef(kernel.flat, values(model.get_layer("a"))[0].flat)[0, 1]) < 0.2
    control.fit(verbose=0)
    assert control.learning_rate == pytest.approx(0.005)
    assert state(editor) == then


def test_compare_gives_graph_weights_parameters_and_metrics(editor):
    editor.fit(verbose=0)
    editor.checkpoint("old")
    old, scores, params = editor.model.get_layer("out").get_weights(), editor.evaluate(), editor.model.count_params()
    editor.remove("hidden_2")
    editor.rename("hidden_1", "first")
    editor.freeze("first")
    editor.insert(layers.Dropout(0.1, name="drop"), before="out")
    editor.fit(verbose=0)
    then = state(editor)
    found = editor.compare("old")
    assert state(editor) == then
    assert (found.names, found.added, found.removed) == (("old", "now"), ("drop",), ("hidden_2",))
    assert found.renamed == {"hidden_1": "first"}
    assert found.changed == {
        "first": {"trainable": (True, False)},
        "hidden_3": {"inputs": (["hidden_2"], ["first"])},
        "out": {"inputs": (["hidden_3"], ["drop"])},
    }
    a, b = (np.concatenate([w.ravel() for w in each]) for each in (old, editor.model.get_layer("out").get_weights()))
    assert found.moved["out"] == pytest.approx(np.linalg.norm(b - a) / np.linalg.norm(a), rel=1e-4)
    assert found.moved["first"] == 0
    assert (found.params, found.epochs) == ((params, editor.model.count_params()), (1, 2))
    for name, now in editor.evaluate().items():
        assert found.metrics[name] == pytest.approx((scores[name], now), rel=1e-4)
    assert all(word in repr(found) for word in ("hidden_2", "removed", "1,754", "moved by", "validation data"))


def test_compare_takes_editors(editor):
    wider = editor.fork()
    wider.update("hidden_1", units=20)
    found = editor.compare(editor, wider)
    assert found.changed == {"hidden_1": {"units": (16, 20)}}
    assert found.moved == {"hidden_1": None, "hidden_2": None, "hidden_3": 0, "out": 0}
    assert editor.compare(editor.fork(reset=True)).moved["out"] > 1


def test_models_built_twice_are_compared_by_structure():
    def build():
        return keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.Dense(3), layers.Dense(2)])

    one, other = build(), build()
    other.set_weights(one.get_weights())
    found = Editor(one).compare(Editor(other))
    assert (found.added, found.removed, found.changed, list(found.moved.values())) == ((), (), {}, [0, 0, 0])
    assert "there is no data" in found.notes[0]


def test_with_no_data_the_last_epochs_are_compared_and_text_stays_text():
    editor = Editor(nested())
    editor.log(reward=1.0)
    editor.checkpoint("<b>one</b>")
    editor.update("block/one", activation="relu")
    editor.log(reward=3.0)
    found = editor.compare("<b>one</b>")
    assert (found.metrics, found.changed) == ({"reward": (1.0, 3.0)}, {"block/one": {"activation": ("linear", "relu")}})
    assert "&lt;b&gt;one" in found._repr_html_() and "<b>" not in found._repr_html_()


def test_two_runs_shuffle_as_one(few):
    one, two = (Editor(mlp(), data=few, seed=3) for _ in range(2))
    one.fit(epochs=2, verbose=0)
    two.fit(verbose=0)
    two.fit(verbose=0)
    assert state(one) == state(two)


def drawn_by(what, few, seed):
    """The weights of a fork, where only that one thing is random."""
    middle = {
        "dropout": [layers.Dropout(0.5)],
        "dropout with a seed": [layers.Dropout(0.5, seed=1)],
        "noise": [layers.GaussianNoise(1.0)],
    }.get(what, [])
    model = keras.Sequential([keras.Input((64,)), layers.Dense(4, name="a"), *middle, layers.Dense(10, name="out")])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True), run_eagerly=True)
    editor, results = Editor(model, data=(few[0][:16], few[1][:16]), batch_size=8, seed=seed), []
    for own in (1, 1, 2):
        fork = editor.fork(reset=what == "reset", seed=own)
        if what == "a wider layer":
            fork.update("a", units=6)
        elif what == "inserted dropout":
            fork.insert(layers.Dropout(0.5), after="a")
        fork.fit(shuffle=what == "order", verbose=0)
        results.append(values(fork.model))
    return results


@pytest.mark.parametrize(
    ("what", "seed"),
    [
        *(
            (each, 0)
            for each in ("order", "dropout with a seed", "noise", "reset", "a wider layer", "inserted dropout")
        ),
        pytest.param("dropout", 0, marks=pytest.mark.core),
        ("dropout", None),
        ("order", None),
    ],
)
def test_forks_agree_if_their_seeds_do_and_differ_if_not(what, seed, few):
    one, again, other = drawn_by(what, few, seed)
    assert same(one, again) and not same(one, other)


def test_a_forks_seed_changes_no_weight_and_leaves_the_editor_alone(few):
    editor = Editor(cnn(), data=few, seed=0)
    then = state(editor)
    fork = editor.fork(seed=5)
    assert same(values(fork.model), values(editor.model)) and state(editor) == then
    assert "seed=5" in fork.script() and "seed=0" in editor.script()
    for wrong in ({"seed": -1}, {"seed": "1"}, {"name": " "}, {"name": 3}):
        with pytest.raises(EditError, match=f"Cannot fork: (its )?{next(iter(wrong))} must be"):
            editor.fork(**wrong)


def test_compare_takes_any_number_and_converts_to_a_data_frame(few):
    model = keras.Sequential([keras.Input((64,)), layers.Dense(16, use_bias=False, name="a")])
    model.add(layers.Dense(10, use_bias=False))
    editor = Editor(model, data=few)
    editor.checkpoint("full")
    assert editor.compare().names == ("full", "now")
    half = editor.fork(name="<half>")
    half.update("a", units=8)
    editor.update("a", units=2)
    editor.checkpoint("tiny")
    found = editor.compare("full", half, editor.fork(), editor)
    assert found.names == ("full", "<half>", "other editor", "now") and found.changed == {"a": {"units": (16, 2)}}
    assert editor.compare().names == ("full", "tiny", "now") and half.compare(editor).names[1] == "<half>"
    assert editor.compare(a="tiny", b="full").params == (148, 1184)
    table = pd.DataFrame(found)
    assert list(table) == ["name", "params", "flops", "epochs", *half.evaluate(few)] and {"loss", "accuracy"} < set(
        table
    )
    assert list(table["params"]) == [1184, 592, 148, 148] and list(table["flops"]) == [2368, 1184, 296, 296]
    assert table["loss"][1] == pytest.approx(half.evaluate(few)["loss"], rel=1e-4)
    assert repr(found).splitlines()[2].split()[:4] == ["<half>", "592", "1,184", "0"]


def test_the_plot_places_each_model_by_its_size_and_score():
    editor = Editor(keras.Sequential([keras.Input((4,)), layers.Dense(1, name="a")]))
    for name, units, reward in (("<b>", 1, 1.0), ("middle", 2, 4.0), ("failed", 3, np.inf), ("large", 4, 2.0)):
        editor.update("a", units=units)
        editor.log(loss=1.0 if np.isfinite(reward) else reward, reward=reward)
        editor.checkpoint(name)
    page = ElementTree.fromstring(editor.compare(*editor.checkpoints)._repr_html_())
    circles = page.findall(".//circle")
    assert [each.findtext("title") for each in circles[:2]] == [
        "<b>: reward 1, 5 parameters",
        "middle: reward 4, 10 parameters",
    ]
    assert len(circles) == 6 and circles[-1].findtext("title") == "large: reward 2, 36 FLOPs"
    for panel in (circles[:3], circles[3:]):
        x, y = (np.diff([float(each.get(axis)) for each in panel]) for axis in ("cx", "cy"))
        assert x[0] > 0 > y[0] and (x[1] / x[0], y[1] / y[0]) == pytest.approx((2, -2 / 3), rel=0.01)
    assert {"<b>", "middle", "large", "reward", "FLOPs"} <= {each.text for each in page.iter("text")}
