"""The part of `edits.py` that asks from what size the weights' trip through the host matters, and draws the plot."""

from functools import partial
from pathlib import Path

import keras
from edit_speed import TURNS, Clock, time_builds
from matplotlib.figure import Figure
from peers import BATCH, Edit, data_for, editor_of, mlp, stock_rebuild
from timing import Targets, seconds, show_medians

PLOT = Path(__file__).resolve().parent.parent / "docs" / "round-trip.svg"
TRIP, TRACE = "the round trip alone", "Keras' first step, less a later one"


def round_trip(_: Targets) -> None:
    """Removing one of six hidden layers from MLPs of growing width."""
    rows = {}
    for width in (64, 128, 256, 512, 1024, 2048, 4096):
        model = mlp(width, 6, width)
        times = time_builds(model, lambda turn: Edit(f"hidden_{turn}"), {"regraft": editor_of(model)})
        times[TRIP] = [seconds(partial(_through_the_host, model)) for _ in range(TURNS)]
        times[TRACE] = [_tracing(model) for _ in range(3)]
        rows[model.count_params()] = show_medians(f"{model.count_params():,} parameters", times)
    _draw(rows)


def _through_the_host(model: keras.Model) -> None:
    model.set_weights(model.get_weights())


def _tracing(model: keras.Model) -> float:
    fresh, data = stock_rebuild(model, Edit("hidden_0")), data_for(model, 2 * BATCH)
    fresh.optimizer.build(fresh.trainable_variables)
    fresh.fit(*data, BATCH, callbacks=[clock := Clock()], verbose=0)
    return 2 * clock.ends[0] - clock.ends[1]


def _draw(rows: dict[int, dict[str, float]]) -> None:
    figure = Figure(figsize=(8.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for label in next(iter(rows.values())):
        style = {"linestyle": "--"} if label in (TRIP, TRACE) else {"marker": "o", "markersize": 4}
        axes.loglog(list(rows), [1000 * row[label] for row in rows.values()], label=label, **style)
    axes.set(xlabel="parameters", ylabel="milliseconds", title="From removing a layer to the compiled model")
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
