"""Random actions from Python and from the page, each checked against what the test itself has noted.

The seed fixes the kinds of action. Where the batches fall, and who wins a race, is up to the threads.
"""

import json
import queue
import random
import sys
import threading
import time
import traceback
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import internals
import keras
import numpy as np
import pytest
from keras import layers
from models import LOSS, array, state
from page import Mirror, Page

import regraft
from regraft import EditError, Editor

WIDTHS, RATES = (4, 6, 8), (0.001, 0.003, 0.01)
ENDS = ("x", "anchor", "out")
FOR_EVER, SECONDS_TO_HANG = 10**6, 150
EDITS = ("insert", "remove", "replace", "resize", "activation", "rename", "freeze", "unfreeze", "reset", "skip")
SHARES = {
    **dict.fromkeys(EDITS, 2),
    **dict.fromkeys(("batch", "assign", "draft", "preview", "checkpoint", "rewind", "pause", "step", "restart"), 2),
    **dict.fromkeys(("rate", "setting", "select", "look", "redo"), 2),
    **dict.fromkeys(("compile", "predict", "save", "forget", "travel"), 1),
    **dict.fromkeys(("bad_edit", "undo", "crowd"), 5),
}


class Shell:
    """A thread that runs what it is given, in order, as a kernel's shell or subshell does."""

    def __init__(self, name):
        self._jobs = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, job):
        self._jobs.put((job, future := Future()))
        return future

    def close(self, waits=False):
        self._jobs.put(None)
        if waits:
            self._thread.join()

    def _serve(self):
        for job, future in iter(self._jobs.get, None):
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)


class Note(NamedTuple):
    """The model between two batches, read through Keras' own objects. Weights go by path."""

    config: dict
    variables: dict
    values: dict
    frozen: set
    moments: list
    steps: int
    changes: int

    @property
    def learned(self):
        return json.dumps(self.config["layers"]), self.values, self.moments


def note_of(editor):
    with editor.batch():  # An empty one holds training.
        model, optimizer = editor.model, editor.optimizer
        variables = {f"{layer.name}/{each.name}": each for layer in model.layers for each in layer.weights}
        frozen = {path for path in variables if not model.get_layer(layer_of(path)).trainable}
        values = {path: array(each).tobytes() for path, each in variables.items()}
        moments = sorted(array(each).tobytes() for each in optimizer.variables if each.name != "learning_rate")
        config, steps = editor.config["config"], int(array(optimizer.iterations))
        return Note(config, variables, values, frozen, moments, steps, internals.changes_made(editor))


class Trainee(keras.callbacks.Callback):
    def __init__(self, after_batch):
        super().__init__()
        self.on_train_batch_end = lambda batch, logs=None: after_batch()


def make_model():
    x = keras.Input((5,), name="x")
    y = layers.Dense(6, "tanh", name="anchor", trainable=False)(x)
    for name in ("a", "b"):
        y = layers.Dense(6, "relu", name=name)(y)
    return keras.Model(x, layers.Dense(3, "softmax", name="out")(y))


def forward(config, values, x):
    """The model in NumPy."""
    tensors, functions = {}, {"tanh": np.tanh, "relu": lambda z: np.maximum(z, 0), "linear": lambda z: z}
    functions["softmax"] = lambda z: (e := np.exp(z - z.max(1, keepdims=True))) / e.sum(1, keepdims=True)
    for entry in config["layers"]:
        name, kind, settings = entry["name"], entry["class_name"], entry["config"]
        own = {
            path.partition("/")[2]: np.frombuffer(v, "float32") for path, v in values.items() if layer_of(path) == name
        }
        z = sum(tensors[each] for each in sources_in(entry)) if kind != "InputLayer" else x
        if kind == "Dense":
            z = functions[settings["activation"]](z @ own["kernel"].reshape(-1, settings["units"]) + own["bias"])
        if kind == "BatchNormalization":
            z = (z - own["moving_mean"]) / np.sqrt(own["moving_variance"] + 1e-3) * own["gamma"] + own["beta"]
        tensors[name] = z
    return tensors[name]


def sources_in(entry):
    first = entry["inbound_nodes"][0]["args"][0]
    return [each["config"]["keras_history"][0] for each in (first if isinstance(first, list) else [first])]


def layer_of(path):
    return path.partition("/")[0]


def outcome(act):
    """The refusal, or None."""
    try:
        act()
    except EditError as error:
        return str(error)
    return None


class Soak:
    def __init__(self, seed, monkeypatch, folder):
        self.seed, self.random, self.folder = seed, random.Random(seed), folder
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(48, 5)).astype("float32")
        self.data = x, x[:, :3].argmax(1)
        model = make_model()
        model.compile("adam", LOSS, run_eagerly=True)
        self.editor = Editor(model, self.data, (x[:16], self.data[1][:16]), batch_size=8, seed=seed)
        self.page = Page(self.editor)
        self.mirror = Mirror(self.page)
        self.failures = []
        monkeypatch.setattr(self.page.widget.log, "exception", lambda _: self.failures.append(traceback.format_exc()))
        self.shells = [Shell(name) for name in ("subshell 1", "subshell 2", "cell")]
        self.counts, self.log, self.reports = Counter(), [], []
        self.editor.observe(lambda change: self.reports.append(change.new), "last_report")
        self.names = (f"layer_{number}" for number in range(FOR_EVER))
        self.batches, self.target, self.races, self.seen = 0, 0, False, None
        self.undoable, self.redoable, self.checkpoints, self.configs = [], [], {}, []
        self.before = self.note()
        self.anchors = {self.before.values["anchor/kernel"]}
        self.is_traced = False

    def run(self, actions):
        try:
            self.guarded("start", self.start)
            for number, kind in enumerate(self.kinds(actions)):
                self.guarded(f"{number} ({kind})", partial(self.act, kind))
            self.guarded("end", self.end)
            for shell in self.shells:
                shell.close(waits=True)
        finally:
            with suppress(EditError):  # It is closed, unless an action has failed.
                internals.stop_without_waiting(self.editor)
            for shell in self.shells:
                shell.close()

    def kinds(self, actions):
        """Every kind comes at least once."""
        kinds = [*SHARES, *self.random.choices(list(SHARES), list(SHARES.values()), k=actions - len(SHARES))]
        self.random.shuffle(kinds)
        return kinds

    def guarded(self, name, job):
        """An action runs beside this thread, which is the watchdog."""
        where = f"Seed {self.seed}, action {name}"
        future = self.shells[2].submit(job)
        try:
            error = future.exception(SECONDS_TO_HANG)
        except TimeoutError:
            threads = {thread.ident: thread.name for thread in threading.enumerate()}
            frames = sys._current_frames().items()
            stacks = [f"{threads.get(id)}:\n{''.join(traceback.format_stack(frame))}" for id, frame in frames]
            pytest.fail("\n".join([f"{where} hangs, after {self.log[-8:]}.", *stacks]), pytrace=False)
        if error is not None:
            error.add_note("\n".join([f"{where}, after:", *map(str, self.log[-8:])]))
            raise error

    def start(self):
        self.page.watch(paths=["a", "out"])
        self.editor.fit(epochs=FOR_EVER, background=True, callbacks=[Trainee(self.after_batch)])

    def act(self, kind):
        """Training races some actions. For the others it waits in a callback, so that bits can be compared."""
        self.counts[kind] += 1
        self.races = self.random.random() < 0.3
        reports = len(self.reports)
        self.edit(kind) if kind in EDITS else getattr(self, kind)()
        self.races = False
        after = self.note()
        if any("anchor/kernel" in report.resized for report in self.reports[reports:]):  # A merge has tied its width.
            self.anchors.add(after.values["anchor/kernel"])
        assert after.values["anchor/kernel"] in self.anchors and set(self.editor.selected) <= set(self.editor.layers)
        assert not self.failures, self.failures[0]
        if after.changes == self.before.changes and self.is_training and self.random.random() < 0.6:
            self.before = after
            return
        self.train_on()
        self.before = later = self.note()
        assert all(later.variables[path] is each for path, each in after.variables.items())
        assert all(later.values[path] == after.values[path] for path in after.frozen)
        if later.steps > after.steps and "out/bias" not in after.frozen:
            self.counts["learned"] += later.values["out/bias"] != after.values["out/bias"]

    def end(self):
        self.editor.stop()
        self.editor.wait()
        self.agree()
        # Working everything out afresh shows whatever the page has not been told.
        shown = dict(self.mirror.state())
        internals.work_out_every_trait_again(self.editor)
        stale = {trait: (shown[trait], now) for trait, now in self.mirror.state().items() if now != shown[trait]}
        assert not stale, stale
        self.predict()
        self.editor.close()

    # Training and looking

    def after_batch(self):
        self.batches += 1
        if (seen := self.seen) is not None:
            seen.append(self.note())
        while not (self.races or self.batches < self.target or internals.progress_of(self.editor).stopping):
            time.sleep(0.003)

    @property
    def is_training(self):
        progress = internals.progress_of(self.editor)
        return progress.state != "idle" and not progress.stopping

    def train_on(self):
        """Starts training if it has stopped, and waits for a batch. A traced one is the second after an edit."""
        if not self.is_training:
            self.editor.stop()
            self.editor.wait()
            self.agree()
            self.either(
                lambda: self.editor.fit(epochs=FOR_EVER, background=True, callbacks=[Trainee(self.after_batch)]),
                "train",
                epochs=FOR_EVER,
            )
        self.target = self.batches + 1 + self.is_traced
        while self.batches < self.target:
            assert internals.progress_of(self.editor).state == "training", internals.progress_of(self.editor)
            time.sleep(0.002)

    def note(self):
        return note_of(self.editor)

    @contextmanager
    def passing_states(self):
        """Every state that the model is in during the block."""
        self.seen = seen = []
        seen.append(self.note())
        yield seen
        seen.append(self.note())
        self.seen = None

    def agree(self):
        self.mirror.assert_agrees_with(self.editor)
        self.counts["agreed"] += 1

    # Asking

    def ask(self, kind, /, **fields):
        """From one of the page's threads. Returns the refusal, or None."""
        self.log.append(("page", kind, fields))
        self.counts["page"] += 1
        return self.random.choice(self.shells[:2]).submit(lambda: self.page.request(kind, **fields)).result()["error"]

    def either(self, call, kind, /, **fields):
        if kind is not None and self.random.random() < 0.5:
            return self.ask(kind, **fields)
        self.log.append(("python", kind, fields))
        self.counts["python"] += 1
        return outcome(call)

    def choose_edit(self, kind):
        """The layer that it is about, the call, and the page's request for the same."""
        editor, pick = self.editor, self.random.choice
        entries = {entry["name"]: entry for entry in editor.config["config"]["layers"]}
        inner = [name for name in entries if name not in ENDS]
        dense = [name for name in inner if entries[name]["class_name"] == "Dense"]
        if len(inner) > 4 and kind in ("insert", "skip"):
            kind = "remove"
        if not dense or (len(inner) < 3 and kind == "remove"):
            kind = "insert"
        name, new, wide = pick(dense or ["anchor"]), next(self.names), {"units": pick(WIDTHS), "activation": "tanh"}
        match kind:
            case "insert" | "replace":
                others = [("Dropout", {"rate": 0.1}), ("BatchNormalization", {})]
                class_name, settings = pick([("Dense", wide)] * 3 + others * bool(dense))
                layer = getattr(layers, class_name)(**settings, name=new)
                fields = {"class_name": class_name, "settings": settings}
                if kind == "replace":
                    return name, partial(editor.replace, name, layer), "replace", fields | {"name": name}
                name = pick(["anchor", *inner])
                return (
                    name,
                    partial(editor.insert, layer, after=name),
                    "insert",
                    fields | {"after": name, "before": None},
                )
            case "resize" | "activation":
                settings = {"units": wide["units"]} if kind == "resize" else {"activation": pick(["relu", "tanh"])}
                return name, partial(editor.update, name, **settings), "update", {"name": name, "settings": settings}
            case "rename":
                return name, partial(editor.rename, name, new), "rename", {"name": name, "to": new}
            case "skip":
                (source,) = sources_in(entries["out"])
                name = pick([each for each in dense if each != source] or ["anchor"])
                join = partial(editor.insert, layers.Add(name=new), before="out", inputs=[source, name])
                return name, join, "wire", {"source": name, "target": "out", "how": "Add"}
        name = pick(inner)
        return name, partial(getattr(editor, kind), name), kind, {"names": [name]}

    # What must hold

    def assert_unchanged(self, before):
        after = self.note()
        assert (after.config, after.changes) == (before.config, before.changes)
        assert all(after.variables[path] is each for path, each in before.variables.items())
        if after.steps == before.steps:
            assert after.learned == before.learned
            self.counts["unchanged bit for bit"] += 1

    def assert_edited(self, before, must_stay):
        """One edit has been made since `before`, or none. `must_stay` maps its old paths to new ones."""
        after = self.note()
        if after.changes == before.changes:
            return self.assert_unchanged(before)
        assert after.changes == before.changes + 1
        report = self.reports[-1]
        assert sorted((*report.kept, *report.resized, *report.refitted, *report.new)) == sorted(after.variables)
        returned = any(note.startswith("Back from the cache") for note in report.notes)
        claimed = {path: path for path in report.kept if path in before.variables and not returned}
        for old, new in (claimed | must_stay).items():
            assert after.variables[new] is before.variables[old], (old, report)
            if after.steps == before.steps or (old in before.frozen and new in after.frozen):
                assert after.values[new] == before.values[old], old
                self.counts["kept bit for bit"] += 1
        self.undoable.append(before)
        self.redoable.clear()
        self.configs.append(self.editor.config)
        self.counts["edited"] += 1

    def assert_back_at(self, then):
        now = self.note()
        assert now.config == then.config
        assert all(now.variables[path] is each for path, each in then.variables.items())
        assert all(now.values[path] == then.values[path] for path in then.variables if layer_of(path) == "anchor")

    def drop_draft(self):
        if self.mirror["_draft"]:
            assert self.ask("discard") is None

    # Actions

    def edit(self, kind):
        before, (name, call, request, fields) = self.before, self.choose_edit(kind)
        refusal = self.either(call, request, **fields)
        self.drop_draft()
        if refusal:
            return self.assert_unchanged(before)
        entries = before.config["layers"]
        if request in ("rename", "freeze", "unfreeze", "reset"):
            stay = {entry["name"]: entry["name"] for entry in entries if entry["name"] != name}
            stay |= {} if request == "reset" else {name: fields.get("to", name)}
        else:  # An edit reaches upstream only through an Add, which ties widths together.
            order = [entry["name"] for entry in entries]
            tied = any(entry["class_name"] == "Add" for entry in entries) or request == "wire"
            stay = {} if tied else {each: each for each in order[: order.index(name) + (request == "insert")]}
        paths = (path.partition("/") for path in before.variables)
        self.assert_edited(before, {f"{at}/{own}": f"{stay[at]}/{own}" for at, _, own in paths if at in stay})

    def bad_edit(self):
        editor, convolution = self.editor, {"filters": 2, "kernel_size": 3}

        def half_good():
            with editor.batch():
                editor.reset("out")
                editor.connect("anchor", "out")

        call, kind, fields = self.random.choice(
            [
                (partial(editor.remove, "nothing"), "remove", {"names": ["nothing"]}),
                (partial(editor.remove, "x"), "remove", {"names": ["x"]}),
                (partial(editor.update, "out", units=-1), "update", {"name": "out", "settings": {"units": -1}}),
                (partial(editor.update, "out", colour=1), "update", {"name": "out", "settings": {"colour": 1}}),
                (partial(editor.rename, "out", "anchor"), "rename", {"name": "out", "to": "anchor"}),
                (partial(editor.rewind, "never"), "rewind", {"name": "never"}),
                (partial(setattr, editor, "config", {"config": []}), "update", {"name": 3}),
                (partial(setattr, editor, "learning_rate", -1), "set", {"name": "learning_rate", "value": -1}),
                (half_good, "wire", {"source": "out", "target": "anchor", "how": "instead"}),
                (
                    lambda: editor.insert(layers.Conv2D(**convolution), after="anchor"),
                    "insert",
                    {"class_name": "Conv2D", "settings": convolution, "after": "anchor", "before": None},
                ),
            ]
        )
        assert self.either(call, kind, **fields) or self.mirror["_draft"]
        self.drop_draft()
        self.assert_unchanged(self.before)

    def batch(self):
        self.log.append("batch")
        with suppress(EditError), self.editor.batch():
            for kind in self.random.choices(EDITS, k=3):
                self.choose_edit(kind)[1]()
        self.assert_edited(self.before, {})

    def assign(self):
        """Layers that come back regain their cached weights."""
        self.log.append("assign")
        assert (
            outcome(
                partial(setattr, self.editor, "config", self.random.choice(self.configs[-4:] or [self.editor.config]))
            )
            is None
        )
        self.assert_edited(self.before, {})

    def preview(self):
        _, call, kind, fields = self.choose_edit(self.random.choice(EDITS))

        def in_python():
            with self.editor.batch(preview=True):
                call()

        self.either(in_python, "preview", gesture={"type": kind, **fields})
        self.assert_unchanged(self.before)

    def draft(self):
        """A loose layer, which is wired in while Python edits the model under it, or is given up."""
        (source,) = sources_in(self.before.config["layers"][-1])
        assert self.ask("place", class_name="Dense", settings={"units": 6}, source=source) is None
        (name,) = self.mirror["_selected"]
        assert name in self.mirror["_draft"]["problems"] and name not in self.editor.layers
        self.assert_unchanged(self.before)
        self.editor.reset("out")
        self.assert_edited(self.before, {})
        before = self.note()
        if len(self.editor.layers) < 8 and self.random.random() < 0.7:
            assert self.ask("wire", source=name, target="out", how="instead") is None
            assert name in self.editor.layers
            self.assert_edited(before, {})
        else:
            assert self.ask(self.random.choice(["undo", "discard"])) is None
            self.assert_unchanged(before)
        assert self.mirror["_draft"] is None

    def undo(self, verb="undo"):
        source, target = (self.undoable, self.redoable)[:: 1 if verb == "undo" else -1]
        if verb == "redo" and not source and self.undoable:
            self.undo()
        before = self.note()
        refusal = self.either(getattr(self.editor, verb), verb)
        assert bool(refusal) == (not source), refusal
        if refusal:
            return self.assert_unchanged(before)
        if (then := source.pop()) is not None:
            self.assert_back_at(then)
            self.counts["went back"] += 1
        target.append(before)

    def redo(self):
        self.undo("redo")

    def travel(self):
        back = min(3, len(self.undoable))
        assert self.ask("travel", to=len(self.undoable) - back) is None
        here = self.before
        for _ in range(back):
            self.redoable.append(here)
            here = self.undoable.pop()
        if here is not None:
            self.assert_back_at(here)

    def checkpoint(self):
        name = self.random.choice(["one", "two", "three"])
        with self.passing_states() as states:
            assert self.either(partial(self.editor.checkpoint, name), "checkpoint", name=name) is None
        self.checkpoints[name] = [each.learned for each in states]
        self.assert_unchanged(self.before)

    def rewind(self):
        if not self.checkpoints:
            self.checkpoint()
        name = self.random.choice(sorted(self.checkpoints))
        assert self.either(partial(self.editor.rewind, name), "rewind", name=name) is None
        assert self.note().learned in self.checkpoints[name]
        self.undoable.append(self.before)
        self.redoable.clear()

    def forget(self):
        if self.checkpoints:
            del self.checkpoints[name := self.random.choice(sorted(self.checkpoints))]
            assert self.either(partial(self.editor.forget, name), "forget", name=name) is None
        self.assert_unchanged(self.before)

    def save(self):
        self.log.append("save")
        with self.passing_states() as states:
            self.editor.save(self.folder / "soak.regraft")
        opened = regraft.load(self.folder / "soak.regraft", self.data)
        assert note_of(opened).learned in [each.learned for each in states]
        assert sorted(opened.checkpoints) == sorted(self.checkpoints)
        for name in sorted(self.checkpoints)[:1]:
            opened.rewind(name)
            assert note_of(opened).learned in self.checkpoints[name]

    def predict(self):
        self.log.append("predict")
        with self.passing_states() as states:
            got = self.editor.predict(self.data[0])
        assert any(np.allclose(got, forward(each.config, each.values, self.data[0]), atol=1e-3) for each in states)
        self.assert_unchanged(states[0])

    def pause(self):
        """An edit and its undo, with no training between them, leave everything bit for bit."""
        assert self.either(self.editor.pause, "pause") is None
        self.before, whole = self.note(), state(self.editor)
        self.edit(self.random.choice(EDITS))
        if self.note().changes != self.before.changes:
            self.undo()
        assert state(self.editor) | {"history": None} == whole | {"history": None}
        assert self.mirror["_progress"]["state"] == "paused"
        assert self.either(self.editor.resume, "resume") is None

    def step(self):
        self.editor.pause()
        steps = self.note().steps
        self.races = True
        assert self.ask("step", epochs=1) is None
        while self.mirror["_progress"]["state"] != "paused":
            time.sleep(0.002)
        assert self.note().steps == steps + 1
        self.editor.resume()

    def restart(self):
        assert self.either(self.editor.stop, "stop") is None
        self.assert_unchanged(self.before)

    def rate(self):
        rate = self.random.choice(RATES)
        if self.random.random() < 0.3:
            self.editor.learning_rate = keras.optimizers.schedules.ExponentialDecay(rate, FOR_EVER, 0.5)
        else:
            self.either(partial(setattr, self.editor, "learning_rate", rate), "set", name="learning_rate", value=rate)
        assert self.editor.learning_rate == pytest.approx(rate, rel=0.01)
        self.assert_unchanged(self.before)

    def setting(self):
        name, value = self.random.choice([("batch_size", 8), ("batch_size", 12), ("repair", True), ("repair", False)])
        assert self.either(partial(setattr, self.editor, name, value), "set", name=name, value=value) is None
        assert getattr(self.editor, name) == value
        self.assert_unchanged(self.before)

    def compile(self):
        """Most models run eagerly, since a trace takes as long as twenty actions. Now and then a few do not."""
        self.log.append("compile")
        eagerly = self.counts["compile"] % 3 != 1
        self.editor.compile(self.random.choice([None, "adam", "rmsprop"]), LOSS, run_eagerly=eagerly)
        assert all(self.note().variables[path] is each for path, each in self.before.variables.items())
        if not eagerly:
            self.is_traced = True
            for _ in range(2):
                self.before = self.note()
                self.edit(self.random.choice(EDITS))
                self.train_on()
            self.before = self.note()
            self.crowd()
            self.counts["traced"] += 1
            self.is_traced = False
            self.editor.compile(loss=LOSS, run_eagerly=True)

    def select(self):
        names = self.random.sample(self.editor.layers, 2)
        assert self.either(partial(setattr, self.editor, "selected", names), "select", names=names) is None
        assert self.mirror["_selected"] == names

    def look(self):
        mode, inside = self.random.choice(["weights", "activations", "gradients"]), self.random.choice([None, "out"])
        watch = {"mode": mode, "paths": self.editor.layers[1:4], "inside": inside, "row": 0, "outcome": None}
        assert self.ask("watch", view="view", watch=watch) is None
        assert self.ask(*self.random.choice([["script"], ["formats"]])) is None
        self.assert_unchanged(self.before)

    def crowd(self):
        """Python and two threads of the page at once. Any of it may be refused, since another may come first."""
        pick, editor, reports = self.random.choice, self.editor, len(self.reports)

        def requests():
            _, _, kind, fields = self.choose_edit(pick(EDITS))
            others = [
                *((each, {}) for each in ("undo", "redo", "pause", "stop", "discard", "apply")),
                ("train", {"epochs": FOR_EVER}),
                ("sync", {"awaited": []}),
                ("select", {"names": editor.layers[2:4]}),
                ("place", {"class_name": "Dense", "settings": {"units": 4}, "source": "anchor"}),
                *(("rewind", {"name": name}) for name in sorted(self.checkpoints)[:1]),
            ]
            return self.random.sample([(kind, fields), pick(others), pick(others)], 2)

        asked, call = (
            [requests(), requests()],
            pick([self.choose_edit(pick(EDITS))[1]] * 3 + [editor.undo, editor.stop]),
        )
        self.log.append(("crowd", asked, call))
        self.races = True
        futures = [
            shell.submit(lambda own=own: [self.page.request(kind, **fields) for kind, fields in own])
            for shell, own in zip(self.shells, asked, strict=False)
        ]
        outcome(call)
        for future in futures:
            future.result()
        assert len(self.reports) - reports == self.note().changes - self.before.changes
        assert json.loads(self.mirror["config"]) == editor.config
        assert self.mirror["_edits"]["done"] == internals.undo_steps(editor)[0]
        self.drop_draft()
        editor.resume()
        # Which came first is not known, and so neither is where undo leads.
        self.undoable, self.redoable = ([None] * len(self.mirror["_edits"][side]) for side in ("done", "undone"))
