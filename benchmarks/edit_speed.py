"""The parts of `edits.py` that take times. All that are compared take turns, and the first turn only warms up."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from peers import CASES, PEERS, Edit, by_regraft, data_for, editor_of, mlp, stock_rebuild
from timing import Targets, peak_growth, seconds, show_medians

from regraft import Editor

TURNS = 5


def rebuilt(editor: Editor, edit: Edit) -> keras.Model:
    by_regraft(editor, edit)
    return editor.model


def time_builds(
    model: keras.Model, edit_of: Callable[[int], Edit], editors: dict[str, Editor]
) -> dict[str, list[float]]:
    times = defaultdict(list)
    for edit in map(edit_of, range(TURNS + 1)):
        for label, peer in PEERS.items():
            times[label].append(seconds(partial(peer, model, edit)))
        for label, editor in editors.items():
            editor.model.get_layer(edit.layer)  # As after any use of it, there is a model to replace.
            times[label].append(seconds(partial(rebuilt, editor, edit)))
            editor.undo()
    return {label: each[1:] for label, each in times.items()}


def built(targets: Targets) -> None:
    """From an edit to the built and compiled model."""
    for name, (make, edit_of) in CASES.items():
        model = make()
        editors = {
            "regraft, not compiled": Editor(model),
            "regraft": editor_of(model),
            "regraft, with moments": editor_of(model),
        }
        assert editors["regraft, with moments"].optimizer.built
        took = show_medians(f"{name}, {model.count_params():,} parameters", time_builds(model, edit_of, editors))
        faster = {peer: took[peer] / took["regraft"] for peer in PEERS}
        if name == "100M MLP":
            targets.at_least("times faster than the stock rebuild", faster["stock rebuild"], 50)
        elif name == "ResNet50":
            targets.at_least("times faster than the stock rebuild", faster["stock rebuild"], 8)


def peak(targets: Targets) -> None:
    """Peak memory in an edit of the 100M-parameter MLP, before anything has left free memory to hide growth in."""
    make, edit_of = CASES["100M MLP"]
    editor = editor_of(model := make())
    size = editor.memory().live_bytes
    ours = peak_growth(partial(rebuilt, editor, edit_of(0)))
    print(f"  The stock rebuild grows by {peak_growth(partial(stock_rebuild, model, edit_of(0))) / size:.0%}")
    targets.at_most("growth in percent of the weights", 100 * ours / size, 5)


class Clock(keras.callbacks.Callback):
    """When each step had finished, from the clock's making. Reading the loss waits for the device."""

    def __init__(self) -> None:
        super().__init__()
        gc.collect()
        self.ends: list[float] = []
        self._start = time.perf_counter()

    def so_far(self) -> float:
        return time.perf_counter() - self._start

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])
        self.ends.append(self.so_far())


class Traced(keras.layers.Layer):
    count = 0

    def compute_output_shape(self, shape: Any) -> Any:
        return shape

    def call(self, x: Any, training: bool = False) -> Any:
        Traced.count += bool(training) and any(word in type(x).__name__ for word in ("Symbolic", "Tracer"))
        return x


def traces(targets: Targets) -> None:
    """How often the model is traced for training."""
    editor = editor_of(model := mlp(), data_for(model, 100))

    def traces_after(change: Callable[[], object]) -> int:
        change()
        before = Traced.count
        editor.fit(verbose=0)
        return Traced.count - before

    print(f"  An edit: {traces_after(partial(editor.insert, Traced(), after='hidden_0'))}")
    print(f"  Another: {traces_after(partial(editor.remove, 'hidden_1'))}")
    schedule = keras.optimizers.schedules.CosineDecay(0.01, 100)
    rates = {"a new rate": 0.01, "a schedule": schedule, "a rate after that": 0.002}
    changes = {what: partial(setattr, editor, "learning_rate", rate) for what, rate in rates.items()}
    for what, change in (changes | {"undo": editor.undo, "redo": editor.redo}).items():
        targets.at_most(what, traces_after(change), 0)


def layers(targets: Targets) -> None:
    """An edit in the middle of a chain, and the built model."""
    editors, times = {depth: editor_of(mlp(16, depth - 1)) for depth in (8, 80, 800)}, defaultdict(list)
    for turn in range(10):
        for depth, editor in editors.items():
            editor.model.get_layer("out")
            times[f"{depth:,} layers"].append(
                seconds(partial(rebuilt, editor, Edit(f"hidden_{depth // 2}", 17 + turn)))
            )
            editor.undo()
    took = list(show_medians("Widening", {label: each[1:] for label, each in times.items()}).values())
    targets.at_most("80 layers over 8", took[1] / took[0], 12)
    targets.at_most("800 layers over 80", took[2] / took[1], 12)


def aging(targets: Targets) -> None:
    """1,000 edits with no undo, each to a pair of widths that the model has not had, and the built model."""
    editor, times = editor_of(mlp()), []
    assert editor.optimizer.built
    for number in range(1047):
        outer, inner = divmod(number, 32)
        edit = Edit("hidden_1", 96 + inner) if inner else Edit("hidden_0", 96 + outer)
        start = time.perf_counter()
        rebuilt(editor, edit)
        times.append(time.perf_counter() - start)
    early, late = show_medians("48 edits", {"from the 10th": times[9:57], "from the 1,000th": times[999:]}).values()
    print(f"  The mean of all is {1000 * statistics.mean(times):.1f} ms, and the slowest {1000 * max(times):.0f} ms")
    targets.at_most("the 1,000th over the 10th", late / early, 1.2)
