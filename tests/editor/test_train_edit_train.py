import keras
import numpy as np
import pytest
from models import array, mlp, moments, same, steps, values

from regraft import Editor

pytestmark = pytest.mark.core


def test_train_remove_a_layer_and_train_on(digits):
    train, held_out = digits
    original = mlp(128)
    start, config = values(original), original.to_json()
    editor = Editor(original, train, held_out, seed=0)
    first_epoch = editor.fit(epochs=5, verbose=0)["loss"][0]
    before, predictions = editor.model, editor.predict(held_out[0])
    others = ["hidden_1", "out"]
    moments_before = {name: moments(editor, name) for name in [*others, "hidden_2", "hidden_3"]}
    assert all(np.any(moment) for moment in moments_before["out"])

    report = editor.remove("hidden_2")

    assert report.kept == tuple(f"{name}/{weight}" for name in others for weight in ("kernel", "bias"))
    assert (report.new, report.dropped) == ((), ("hidden_2/kernel", "hidden_2/bias"))
    assert report.refitted == ("hidden_3/kernel", "hidden_3/bias")
    assert (report.params_before, report.params_after) == (42_634, 26_122)
    assert isinstance(editor.model, keras.Sequential)
    for name in others:
        assert editor.model.get_layer(name).kernel is before.get_layer(name).kernel
        assert editor.model.get_layer(name).bias is before.get_layer(name).bias
        assert same(moments(editor, name), moments_before[name])
    assert steps(editor) == 5 * 44

    hidden = editor.model.get_layer("hidden_1")
    features = keras.Model(editor.model.inputs[0], hidden.output).predict(held_out[0], verbose=0)
    np.testing.assert_allclose(
        features, np.maximum(0, held_out[0] @ array(hidden.kernel) + array(hidden.bias)), atol=1e-5
    )

    editor.undo()
    assert np.array_equal(editor.predict(held_out[0]), predictions)
    assert all(same(moments(editor, name), each) for name, each in moments_before.items())

    editor.redo()
    history = editor.fit(epochs=3, verbose=0)
    assert len(history["loss"]) == 8
    assert history["loss"][5] < first_epoch
    assert history["val_accuracy"][-1] > 0.85

    assert same(values(original), start)
    assert original.to_json() == config
    assert int(array(original.optimizer.iterations)) == 0
