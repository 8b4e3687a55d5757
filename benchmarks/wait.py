"""How long training stands still after an edit, beside the stock rebuild, and what can be done meanwhile.

Run it with `python benchmarks/wait.py [mlp] [cnn] [transformer] [resnet] [distilgpt2]`. The last needs KerasHub, and
downloads the model. It fails if a target is missed.
"""

import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import keras
from edit_speed import Clock
from peers import BATCH, CASES, by_regraft, data_for, editor_of, stock_rebuild
from timing import Targets, show_medians

from regraft import Editor

STEPS = 20
MOMENTS = (0.05, 0.3, 0.6, 0.85)
"""When the user acts, as shares of the wait."""


class Case(NamedTuple):
    """`edit` and `rebuild` take the number of a turn, and no two turns have the same edit. `layer` has weights."""

    editor: Editor
    edit: Callable[[int], object]
    rebuild: Callable[[int], keras.Model]
    data: tuple[Any, Any]
    batch_size: int
    layer: str


def stock_case(name: str) -> Case:
    make, edit_of = CASES[name]
    data = data_for(model := make(), BATCH * STEPS)
    editor = editor_of(model, data)
    edit, rebuild = lambda turn: by_regraft(editor, edit_of(turn)), lambda turn: stock_rebuild(model, edit_of(turn))
    return Case(editor, edit, rebuild, data, BATCH, edit_of(0).layer)


def distilgpt2() -> Case:
    """A block goes, with no refit, which is timed in `pretrained.py`. A batch is two rows of 64 tokens."""
    import pretrained

    task = pretrained.models.GPT2CausalLM.from_preset(pretrained.DISTILGPT2)
    data = keras.tree.map_structure(lambda each: each[: 2 * STEPS, :64], pretrained.windows(task)[0])
    editor = Editor(task, data, batch_size=2, repair=False)
    blocks = pretrained.blocks_of(editor)

    def compiled(model: Any) -> Any:
        model.compile(keras.optimizers.Adam(2e-5), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    def edit(turn: int) -> None:
        editor.remove(next(each for each in blocks[turn % 4 :] if each in editor.layers))

    return Case(compiled(editor), edit, lambda _: compiled(pretrained.stock_rebuild(task)), data, 2, blocks[-1])


MODELS: dict[str, tuple[Callable[[], Case], int]] = {
    "mlp": (partial(stock_case, "small MLP"), 15),
    "cnn": (partial(stock_case, "small CNN"), 7),
    "transformer": (partial(stock_case, "transformer"), 5),
    "resnet": (partial(stock_case, "ResNet50"), 3),
    "distilgpt2": (distilgpt2, 3),
}


def wait_of(clock: Clock) -> tuple[float, float]:
    """Until 20 steps had finished, less 20 steady ones, and one of those: the mean of the last ten."""
    step = (clock.ends[STEPS - 1] - clock.ends[STEPS - 11]) / 10
    return clock.ends[STEPS - 1] - STEPS * step, step


def time_turn(case: Case, turn: int) -> dict[str, float]:
    editor, clock = case.editor, Clock()
    case.rebuild(turn).fit(*case.data, case.batch_size, callbacks=[clock], verbose=0)
    stock, stock_step = wait_of(clock)

    clock = Clock()
    case.edit(2 * turn)
    edit = clock.so_far()
    editor.fit(callbacks=[clock], verbose=0)
    at_once, step = wait_of(clock)
    editor.undo()

    clock = Clock()
    case.edit(2 * turn + 1)
    time.sleep(stock)
    pressed = clock.so_far()
    editor.fit(callbacks=[clock], verbose=0)
    editor.undo()
    waits = {"stock rebuild": stock, "regraft": at_once, "of that, the edit": edit}
    return waits | {"after reading": wait_of(clock)[0] - pressed, "a stock step": stock_step, "a step": step}


def time_answers(case: Case, first_turn: int, wait: float) -> dict[str, float]:
    """The slowest answer of each kind while a run waits for its trace, with the widget open."""
    editor, slowest, turns = case.editor, defaultdict(float), iter(range(first_turn, first_turn + 1000))
    actions: dict[str, Callable[[], object]] = {
        "a click on a layer": lambda: setattr(editor, "selected", [] if editor.selected else [case.layer]),
        "Stop": editor.stop,
        "Undo": editor.undo,
        "the next edit": lambda: case.edit(next(turns)),
    }
    assert editor.widget
    for name, action in actions.items():
        for moment in MOMENTS:
            case.edit(next(turns))
            editor.fit(epochs=1000, background=True)
            while not editor._state.progress.compiling:
                time.sleep(0.001)
            due = time.perf_counter() + moment * wait  # From here, so that a late waking counts.
            time.sleep(moment * wait)
            action()
            slowest[name] = max(slowest[name], time.perf_counter() - due)
            editor.stop()
            for _ in range({"Undo": 0, "the next edit": 2}.get(name, 1)):
                editor.undo()
    return slowest


def run(name: str) -> int:
    make, turns = MODELS[name]
    case, targets, times = make(), Targets(), defaultdict(list)
    # Both have trained before, so neither is timed on a first use of anything, and the editor has moments to carry.
    case.editor.fit(steps_per_epoch=2, verbose=0)
    case.rebuild(0).fit(*case.data, case.batch_size, steps_per_epoch=2, verbose=0)
    for turn in range(turns):
        for label, each in time_turn(case, turn).items():
            times[label].append(each)
    took = show_medians(f"{name}, on Keras {keras.__version__} and {keras.backend.backend()}", times)
    targets.at_least("times shorter than the stock rebuild", took["stock rebuild"] / took["regraft"], 3)
    targets.at_most("seconds after reading", took["after reading"], max(0.3, 3 * took["a step"]))
    tracing = statistics.median(times["regraft"]) - took["of that, the edit"] - max(took["after reading"], 0)
    for action, slowest in time_answers(case, 2 * turns, tracing).items():
        targets.at_most(f"seconds to answer {action}", slowest, 0.3)
    return targets.missed


def main(names: list[str]) -> None:
    if not MODELS.keys() >= set(names):
        sys.exit(__doc__)
    if len(names) == 1:
        sys.exit(1 if run(names[0]) else 0)
    names = names or [each for each in MODELS if each != "distilgpt2" or find_spec("keras_hub")]
    if failed := [name for name in names if subprocess.run([sys.executable, __file__, name]).returncode]:
        sys.exit(f"\nA target was missed, or an error raised, in: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
