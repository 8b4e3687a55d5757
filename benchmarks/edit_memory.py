"""The parts of `edits.py` that watch memory. Each needs a process of its own."""

import gc
import random
import statistics
import threading
import time
import weakref
from collections.abc import Callable

import keras
import numpy as np
from peers import BATCH, Edit, data_for, editor_of, mlp, stock_rebuild
from timing import MIB, Targets, resident

from regraft.widget.editor_widget import open_widgets

BUDGET, STEPS, EVERY = 4 * MIB, 3, 10


def growth_per_cycle(cycle: Callable[[int], None], cycles: int, settled: int) -> float:
    """In MiB: the slope of the line that best fits resident memory, from cycle `settled` on."""
    sizes = {}
    for number in range(1, cycles + 1):
        cycle(number)
        if number % EVERY == 0:
            sizes[number] = resident() / MIB
    print("  MiB at cycle", ", ".join(f"{at}: {size:,.0f}" for at, size in sizes.items() if at % (cycles // 10) == 0))
    return float(np.polyfit(*zip(*((at, size) for at, size in sizes.items() if at >= settled), strict=True), 1)[0])


def cycles(targets: Targets) -> None:
    """1,000 cycles of an edit and three steps. Layers get new names, and any width from 64 to 128."""
    _cycles(targets, range(64, 129))


def few_widths(targets: Targets) -> None:
    """The same with five widths, so that shapes come back."""
    _cycles(targets, range(64, 129, 16))


def _cycles(targets: Targets, widths: range) -> None:
    """Nothing is reseeded, since that would empty TensorFlow's cache of kernels."""
    model, draw = mlp(), random.Random(0)
    editor, models, times, kept = editor_of(model, data_for(model, BATCH * STEPS), cache_bytes=BUDGET), [], [], []

    def cycle(number: int) -> None:
        start, width = time.perf_counter(), draw.choice(widths)
        if number % 3 == 1:
            editor.insert(keras.layers.Dense(width, "relu", name=f"extra_{number}"), after="hidden_0")
        elif number % 3 == 2:
            editor.update("hidden_1", units=width)
        else:
            editor.remove(f"extra_{number - 2}")
        times.append(time.perf_counter() - start)
        editor.fit(verbose=0)
        models.append(weakref.ref(editor.model))
        if number in (300, 1000):
            cache = editor._state.cache
            offloaded = cache.offloaded(cache.weights()).values()
            kept.append(sum(part.value.nbytes for weight in offloaded for part in weight.parts()))
        assert number != 200 or editor.memory().cached_bytes > 0.9 * BUDGET, "The budget is not yet full."

    targets.at_most("MiB per cycle, from the 300th", growth_per_cycle(cycle, 1000, 300), 0.05)
    print(f"  Undo's weights take {(kept[-1] - kept[0]) / 700 / MIB:.3f} MiB per cycle, on the host or in a file")
    targets.at_most("old models alive", sum(each() is not None for each in models[:-1]), 8)
    early, late = statistics.median(times[9:39]), statistics.median(times[-30:])
    targets.at_most(f"the last 30 edits over 30 from the 10th ({1000 * early:.0f} ms)", late / early, 1.2)


def stock_cycles(_: Targets) -> None:
    """200 cycles of the stock rebuild and three steps."""
    models, draw = [mlp()], random.Random(0)
    data = data_for(models[0], BATCH * STEPS)

    def cycle(_: int) -> None:
        models[0] = stock_rebuild(models[0], Edit("hidden_1", draw.randrange(64, 129), "hidden_2"))
        models[0].fit(*data, BATCH, verbose=0)

    print(f"  {growth_per_cycle(cycle, 200, 100):.2f} MiB per cycle, from the 100th")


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
