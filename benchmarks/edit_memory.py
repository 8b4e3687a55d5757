"""The parts of `edits.py` that watch memory. Each needs a process of its own."""

import gc
import random
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Sequence

import keras
import numpy as np
from peers import BATCH, Edit, data_for, editor_of, mlp, stock_rebuild
from timing import MIB, Targets, resident

from regraft.weights.array_files import is_in_file
from regraft.widget.jupyter_internals import open_widgets

BUDGET, STEPS, EVERY = 4 * MIB, 3, 12
# Memory rises and falls, since the editor collects garbage after every 24th or 48th edit. So these are multiples.
CYCLES, SETTLED, PERIOD = 384, 96, 48


def growth_per_cycle(cycle: Callable[[int], None], cycles: int) -> float:
    """In MiB: the slope of the line that best fits the mean resident memory of each period after cycle `SETTLED`."""
    sizes = []
    for number in range(1, cycles + 1):
        cycle(number)
        if number % EVERY == 0:
            sizes.append(resident() / MIB)
    ends, means = np.arange(PERIOD, cycles + 1, PERIOD), np.reshape(sizes, (-1, PERIOD // EVERY)).mean(axis=1)
    print("  MiB up to cycle", ", ".join(f"{end}: {mean:,.1f}" for end, mean in zip(ends, means, strict=True)))
    return float(np.polyfit(ends[ends > SETTLED], means[ends > SETTLED], 1)[0])


def few_widths(targets: Targets) -> None:
    """384 cycles of an edit and three steps. Layers get new names, and four widths in turn."""
    _cycles(targets, (64, 128, 80, 112) * (CYCLES // 4))


def new_widths(targets: Targets) -> None:
    """The same, with widths from 16 to 399 of which none comes twice."""
    _cycles(targets, _ever_new_widths())


def _ever_new_widths() -> list[int]:
    """Shuffled, so that the model is no larger in late cycles than in early ones."""
    return random.Random(0).sample(range(16, 16 + CYCLES), CYCLES)


def _cycles(targets: Targets, widths: Sequence[int]) -> None:
    """Nothing is reseeded, since that would empty TensorFlow's cache of kernels."""
    model = mlp()
    editor, models, times = editor_of(model, data_for(model, BATCH * STEPS), cache_bytes=BUDGET), [], []

    def cycle(number: int) -> None:
        start, width = time.perf_counter(), widths[number - 1]
        if number % 3 == 1:
            editor.insert(keras.layers.Dense(width, "relu", name=f"extra_{number}"), after="hidden_0")
        elif number % 3 == 2:
            editor.update("hidden_1", units=width)
        else:
            editor.remove(f"extra_{number - 2}")
        times.append(time.perf_counter() - start)
        editor.fit(verbose=0)
        models.append(weakref.ref(editor.model))
        if number == SETTLED:
            held = editor._state.cache.offloaded(editor._state.cache.weights()).values()
            assert any(is_in_file(each.value.value) for each in held), "The budgets are not yet full."

    targets.at_most(f"MiB per cycle, from cycle {SETTLED}", growth_per_cycle(cycle, CYCLES), 0.05)
    targets.at_most("old models alive", sum(each() is not None for each in models[:-1]), 8)
    early, late = statistics.median(times[9:39]), statistics.median(times[-30:])
    targets.at_most(f"the last 30 edits over 30 from the 10th ({1000 * early:.0f} ms)", late / early, 1.2)


def stock_cycles(_: Targets) -> None:
    """192 cycles of the stock rebuild and three steps, with ever new widths."""
    models, widths = [mlp()], _ever_new_widths()
    data = data_for(models[0], BATCH * STEPS)

    def cycle(number: int) -> None:
        models[0] = stock_rebuild(models[0], Edit("hidden_1", widths[number - 1], "hidden_2"))
        models[0].fit(*data, BATCH, verbose=0)

    print(f"  {growth_per_cycle(cycle, 192):.2f} MiB per cycle, from cycle {SETTLED}")


def freed(targets: Targets) -> None:
    """What is left of an editor with a widget that has been edited and has trained in the background."""
    for how in ("closed", "unreferenced"):
        threads, comms = threading.active_count(), len(open_widgets())
        editor = editor_of(model := mlp(), data_for(model, BATCH * STEPS))
        held = [weakref.ref(editor.widget)]
        for width in (64, 96):
            editor.update("hidden_1", units=width)
            editor.fit(background=True)
            editor.wait()
            held += [weakref.ref(each.value) for each in editor.model.variables + editor.optimizer.variables]
        if how == "closed":
            editor.close()
        else:
            del editor
            gc.collect()
        gc.collect()  # TensorFlow lets go of a graph's variables when the graph has been collected.
        left = sum(each() is not None for each in held) + threading.active_count() - threads
        targets.at_most(f"weights, threads and comms, once {how}", left + len(open_widgets()) - comms, 0)
