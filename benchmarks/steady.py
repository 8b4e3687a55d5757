"""The parts of `edits.py` that time training once it has warmed up, beside `model.fit` with the same data and settings.

The two take turns, and the first turn only warms up. A turn is timed from its first execution's end to its last's.
"""

from collections import defaultdict
from functools import partial
from importlib.util import find_spec
from typing import Any

import keras
from edit_speed import Clock
from peers import BATCH, CASES, by_regraft, data_for, editor_of, stock_rebuild
from timing import Targets, show_medians


def data_forms(arrays: tuple[Any, Any]) -> dict[str, dict[str, Any]]:
    """As arguments of `fit`."""
    forms = {"arrays": {"x": arrays[0], "y": arrays[1], "batch_size": BATCH}}
    if find_spec("tensorflow"):
        import tensorflow as tf

        dataset = tf.data.Dataset.from_tensor_slices(arrays).batch(BATCH).prefetch(tf.data.AUTOTUNE)
        forms["a prefetching tf.data"] = {"x": dataset, "shuffle": False}
    return forms


def compare(targets: Targets, title: str, fits: dict[str, Any], steps: int, turns: int) -> None:
    """`steps` are those after the first execution."""
    times = defaultdict(list)
    for _ in range(turns + 1):
        for label, fit in fits.items():
            fit(callbacks=[clock := Clock()], verbose=0)
            times[label].append((clock.ends[-1] - clock.ends[0]) / steps)
    took = show_medians(f"{title}, a step", {label: each[1:] for label, each in times.items()})
    targets.at_least("percent of the speed of model.fit", 100 * took["model.fit"] / took["editor.fit"], 95)


def time_model(targets: Targets, name: str, steps: int, executions: tuple[int, ...], turns: int) -> None:
    """`executions` are the values of `steps_per_execution`, and each divides `steps`."""
    make, edit_of = CASES[name]
    forms = data_forms(data_for(original := make(), BATCH * steps))
    editor = editor_of(original)
    by_regraft(editor, edit_of(0))
    model = stock_rebuild(original, edit_of(0))
    for count in executions[:1] if keras.backend.backend() == "torch" else executions:  # There, model.fit takes only 1.
        for each in (model, editor):
            each.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"], steps_per_execution=count)
        for form, data in forms.items():
            fits = {"model.fit": partial(model.fit, **data), "editor.fit": partial(editor.fit, **data)}
            compare(targets, f"{name}, {form}, steps_per_execution={count}", fits, steps - count, turns)


def steady(targets: Targets) -> None:
    """Steady training of the small models."""
    time_model(targets, "small MLP", 640, (1, 32), turns=7)
    time_model(targets, "small CNN", 24, (1, 4), turns=5)
    time_model(targets, "transformer", 24, (1, 4), turns=5)


def steady_resnet(targets: Targets) -> None:
    """Steady training of ResNet50."""
    time_model(targets, "ResNet50", 6, (1, 2), turns=3)


def steady_wide(targets: Targets) -> None:
    """Steady training of the 100M-parameter MLP."""
    time_model(targets, "100M MLP", 6, (1,), turns=5)
