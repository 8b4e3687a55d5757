import gc
import threading
import weakref
from unittest.mock import Mock

import internals
import ipywidgets
import keras
import pytest
from ipykernel.kernelbase import Kernel
from models import mlp

from regraft import Editor

pytestmark = pytest.mark.core


def alive(references):
    gc.collect()
    return sum(reference() is not None for reference in references)


def variables_in(editor):
    return [weakref.ref(each.value) for each in (*editor.model.variables, *editor.optimizer.variables)]


def test_at_most_eight_models_stay_alive():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="layer_0")])
    model.compile("sgd", "mse")
    editor, models = Editor(model, ([[0.0, 1.0]] * 2, [1.0] * 2), batch_size=1), []
    for number in range(11):
        editor.rename(f"layer_{number}", f"layer_{number + 1}")
        editor.fit(verbose=0)
        models.append(weakref.ref(editor.model))
    assert 1 <= alive(models) <= 8


def test_a_model_that_is_kept_for_undo_does_not_hold_what_the_budget_has_freed(few):
    editor = Editor(mlp(), few, cache_bytes=0)
    editor.fit(verbose=0)
    kernel = weakref.ref(editor.model.get_layer("hidden_2").kernel.value)
    editor.remove("hidden_2")
    assert alive([kernel]) == 0


@pytest.mark.parametrize("how", ["closed", "closed while training", "unreferenced", "unreferenced with a widget"])
def test_an_editor_that_is_done_with_leaves_no_weight_thread_or_comm(how, few):
    threads, widgets = set(threading.enumerate()), internals.open_widgets()
    editor = Editor(mlp(), few)
    widget = weakref.ref(editor.widget) if how != "unreferenced" else lambda: None
    editor.fit(verbose=0)
    held = variables_in(editor)
    editor.checkpoint()
    editor.update("hidden_2", units=8)
    editor.fit(background=True)
    editor.wait()
    held += [*variables_in(editor), weakref.ref(editor.model), widget]
    if how == "closed while training":
        editor.fit(epochs=10**6, background=True)
    if how.startswith("closed"):
        editor.close()
    else:
        del editor
        gc.collect()
    assert alive(held) == 0
    assert set(threading.enumerate()) <= threads
    assert internals.open_widgets() <= widgets


@pytest.mark.parametrize("where", ["alone", "in a box"])
def test_an_editor_that_is_displayed_lives_on_with_no_reference(where, few):
    editor = Editor(mlp(), few)
    if where == "alone":
        editor._repr_mimebundle_()
    else:
        ipywidgets.HBox([editor.widget])
    reference, comm = weakref.ref(editor), editor.widget.comm
    comm.kernel = Mock(Kernel, shell=None)  # Older ipykernel needs one.
    del editor
    assert alive([reference]) == 1
    comm.handle_msg(
        {"content": {"data": {"method": "custom", "content": {"type": "select", "names": ["out"]}}}, "buffers": []}
    )
    assert reference().selected == ("out",)
    reference().close()


def test_a_sweep_leaves_other_models_and_keras_names_alone(few):
    other, twin = mlp(), mlp()
    name = keras.layers.Dense(1).name
    for model in (other, twin):
        model.fit(*few, shuffle=False, verbose=0)
    function = other.train_function
    internals.sweep()
    losses = [model.fit(*few, shuffle=False, verbose=0).history for model in (other, twin)]
    assert other.train_function is function and losses[0] == losses[1]
    assert keras.layers.Dense(1).name > name


def test_edits_are_swept_up_after_rarely(editor, monkeypatch):
    internals.sweep()
    sweeps = []
    internals.before_each_sweep(monkeypatch, lambda: sweeps.append(len(internals.undo_steps(editor)[0])))
    for _ in range(40):
        editor.freeze("out")
        editor.unfreeze("out")
    editor.fit(verbose=0)
    assert sweeps == [48, 80]
