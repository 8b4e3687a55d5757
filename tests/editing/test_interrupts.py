"""Interrupts, made as Jupyter makes them on Windows: Python's handler is called, and no signal is sent."""

import _thread
import itertools
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import internals
import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, mlp, same, steps, values
from page import Mirror, shown, until

from regraft import EditError, Editor

pytestmark = [pytest.mark.core, pytest.mark.usefixtures("interruptible")]


def interrupt():
    _thread.interrupt_main()


@contextmanager
def at_each_call(act):
    def trace(frame, *_):
        act(frame.f_code.co_name)

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def calls_in(work):
    names = []
    with at_each_call(names.append):
        work()
    return names


def interrupt_in(work, call):
    """Interrupts as that many Python functions have begun, or else at the end."""
    count = itertools.count()
    with pytest.raises(KeyboardInterrupt), at_each_call(lambda _: next(count) == call and interrupt()):
        work()
        interrupt()
        time.sleep(0)


def spread(count, stages, rng):
    """That many calls in each stage."""
    for start, stop in itertools.pairwise(stages):
        yield from (start + int((n + rng.random()) * (stop - start) / count) for n in range(count))


def small(few):
    model = keras.Sequential([keras.Input((64,)), *(layers.Dense(4, "tanh", name=name) for name in "ab")])
    model.add(layers.Dense(10, "softmax", name="out"))
    model.compile("adam", LOSS, run_eagerly=True)
    return Editor(model, (few[0][:32], few[1][:32]), batch_size=16, seed=0)


def whole(editor):
    """All that an edit changes. The generator decides the weights of the next one."""
    return {
        "layers": editor.config["config"]["layers"],
        "variables": [array(each).tobytes() for each in (*editor.model.variables, *editor.optimizer.variables)],
        "steps": internals.undo_steps(editor),
        "generator": internals.seeds_drawn(editor),
        "history": editor.history,
    }


def in_a_batch(editor):
    with editor.batch():
        editor.update("a", units=6)
        editor.remove("b")


CHANGES = {
    "widen": lambda editor: editor.update("a", units=6),
    "remove": lambda editor: editor.remove("b"),
    "batch": in_a_batch,
    "undo": lambda editor: editor.undo(),
    "rewind": lambda editor: editor.rewind("trained"),
}


@pytest.mark.parametrize("points", [10, pytest.param(40, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("name", CHANGES)
def test_wherever_an_interrupt_falls_a_change_is_whole_or_not_made(name, points, few, page_of):
    editor, change = small(few), CHANGES[name]
    mirror, heard = Mirror(page_of(editor)), []
    editor.fit(verbose=0)
    editor.checkpoint("trained")
    editor.observe(heard.append, "config")

    def prepare():
        editor.rewind("trained")
        editor.reset("out")
        editor.selected = "b"
        heard.clear()
        return whole(editor)

    for _ in range(2):  # The first time fills caches, and so makes more calls.
        prepare()
        calls = calls_in(lambda: change(editor))
    wanted, made, rng = whole(editor) | {"steps": None}, set(), random.Random(0)
    stages = [0, *map(calls.index, internals.STAGES_OF_A_CHANGE), len(calls)]
    for call in spread(points, stages, rng):
        before = prepare()
        interrupt_in(lambda: change(editor), call)
        now = whole(editor)
        assert (now | {"steps": None} == wanted and now["steps"] != before["steps"]) if heard else now == before, call
        assert set(editor.selected) <= set(editor.layers)
        mirror.assert_agrees_with(editor)
        made.add(len(heard))
    assert made == {0, 1}
    editor.fit(background=True)  # It would wait for ever for a lock that had not been given back.
    editor.wait()
    assert steps(editor) == 4


@pytest.mark.parametrize("points", [10, pytest.param(40, marks=pytest.mark.thorough)])
def test_wherever_an_interrupt_falls_in_fit_the_weights_are_those_of_a_finished_batch(points, few, page_of):
    editor = small(few)
    mirror = Mirror(page_of(editor))
    editor.checkpoint("start")
    finished = [values(editor.model)]
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: finished.append(values(editor.model)))
    editor.fit(verbose=0, callbacks=[note])
    editor.rewind("start")
    calls, rng, reached = calls_in(lambda: editor.fit(verbose=0)), random.Random(0), set()
    stages = [0, *map(calls.index, internals.STAGES_OF_FIT), len(calls)]
    for call in spread(points, stages, rng):
        editor.rewind("start")
        interrupt_in(lambda: editor.fit(verbose=0), call)
        assert same(values(editor.model), finished[steps(editor)]), call
        assert mirror["_progress"]["state"] == "idle"
        reached.add(steps(editor))
    assert reached == {0, 1, 2}


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_edit_that_fails_as_it_is_switched_in_uses_up_no_random_numbers(error, few, monkeypatch):
    editor, twin = small(few), small(few)
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, EditError)):
        internals.fail_as_a_change_is_switched_in(patch, error)
        editor.update("a", units=6)
    for each in (editor, twin):
        each.reset()
    assert same(values(editor.model), values(twin.model))


def test_an_undo_that_fails_as_it_is_switched_in_still_brings_the_weights_back(few, monkeypatch):
    editor, twin = (Editor(mlp(), few, cache_bytes=0, seed=0) for _ in range(2))
    for each in (editor, twin):
        each.remove("hidden_2")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        internals.fail_as_a_change_is_switched_in(patch, ZeroDivisionError)
        editor.undo()
    assert editor.undo().notes == twin.undo().notes
    assert same(values(editor.model), values(mlp()))


def test_a_second_interrupt_gets_out_of_code_that_is_stuck_in_a_batch(few):
    editor, reached = small(few), []
    with pytest.raises(KeyboardInterrupt), editor.batch():
        editor.remove("b")
        for number in (1, 2):
            interrupt()
            reached.append(str(number))
    assert reached == ["1"] and "b" in editor.layers


def test_a_callback_is_interrupted_at_once(few):
    editor, reached = small(few), []
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, logs: (interrupt(), reached.append(str(1))))
    with pytest.raises(KeyboardInterrupt):
        editor.fit(verbose=0, callbacks=[callback])
    assert reached == []


@contextmanager
def stuck_in_its_first_step(editor, monkeypatch):
    """As Keras is while it traces a large model."""
    stuck, released, apply, ended = threading.Event(), threading.Event(), keras.optimizers.Adam.apply, []

    def wait_and_apply(*arguments):
        stuck.set()
        ended.append(released.wait(60))
        return apply(*arguments)

    monkeypatch.setattr(keras.optimizers.Adam, "apply", wait_and_apply)
    editor.fit(epochs=10**6, background=True)
    try:
        assert stuck.wait(60)
        yield
        assert not ended
    finally:
        released.set()


def test_while_keras_traces_the_page_says_so_and_its_buttons_answer(few, page_of, monkeypatch):
    editor = small(few)
    page = page_of(editor)
    mirror = Mirror(page)
    with stuck_in_its_first_step(editor, monkeypatch):
        assert mirror["_progress"]["compiling"]
        page.send(
            "watch", view="one", watch={"mode": "weights", "paths": ["a"], "inside": None, "row": 0, "outcome": None}
        )
        assert page.send("sync", awaited=[])() and page.send("select", names=["a"])()
        for kind, state in (("pause", "paused"), ("resume", "training"), ("stop", "training")):
            until(page.send(kind))
            assert (mirror["_progress"]["state"], mirror["_progress"]["stopping"]) == (state, kind == "stop")
    editor.wait()
    page.settle()
    assert [mirror["_progress"][key] for key in ("state", "compiling", "stopping")] == ["idle", False, False]
    assert list(mirror["_pictures"]["weights"]) == ["a"]


def test_an_interrupt_ends_the_wait_for_a_trace(few, page_of, monkeypatch):
    editor = small(few)
    page = page_of(editor)

    def once_it_waits():
        while not internals.waits_for_the_lock(editor, threading.main_thread()):
            pass
        interrupt()

    with stuck_in_its_first_step(editor, monkeypatch), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.submit(once_it_waits)
            editor.remove("b")
        answer = page.send("remove", names=["b"])
        until(
            lambda: any(
                internals.waits_for_the_lock(editor, each) for each in threading.enumerate() if "changes" in each.name
            )
        )
        internals.interrupt_an_idle_kernel()
    assert "interrupted" in until(answer)["error"]
    editor.wait()  # With no cell running, an interrupt is meant for training too.
    assert "b" in editor.layers and "interrupted" in shown(editor, "_progress")["error"]


def test_a_handler_of_your_own_is_left_alone_and_other_threads_need_none(few):
    editor, heard = small(few), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (editor.remove("b"), editor.fit(verbose=0))).result()
    signal.signal(signal.SIGINT, lambda *_: heard.append(True))
    with editor.batch():
        editor.remove("a")
        interrupt()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert (heard, editor.layers[1:], steps(editor)) == ([True], ["out"], 2)


@pytest.mark.parametrize("failure", ["interrupt", "error"])
def test_a_predict_that_is_cut_short_loses_no_weight(failure, few):
    def check(x):
        if x.shape[0] != 16:
            return interrupt() or x if failure == "interrupt" else 1 / 0
        return x

    model = keras.Sequential([keras.Input((64,)), layers.Dense(2), layers.Lambda(check, output_shape=(2,))])
    editor, before = Editor(model, batch_size=16), values(model)
    for rows in (3, 18):
        with pytest.raises(KeyboardInterrupt) if failure == "interrupt" else pytest.raises(EditError, match="by zero"):
            editor.predict(few[0][:rows])
        assert same(values(editor.model), before)
    assert np.isfinite(values(editor.model)[0]).all()
