"""How one output's predictions turn out on a sample."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from regraft.errors import EditError
from regraft.insight.activations import input_picture
from regraft.insight.boundary import Boundary, Plane
from regraft.insight.effort import Effort
from regraft.insight.layers import LayerIndex
from regraft.insight.objective import Term
from regraft.insight.pictures import Picture
from regraft.insight.predictions import Predictor, step_for
from regraft.insight.sample import Sample
from regraft.insight.task import task_of
from regraft.keras_bridge.fetching import SMALL
from regraft.keras_bridge.passes import Passes
from regraft.training.heads import last_activation

_MOST_CLASSES, _MOST_EXAMPLES, _MOST_POINTS, _EXAMPLE_SIZE = 20, 12, 300, 32


class Confusion(TypedDict):
    """`totals` are of each true class, and so include what was predicted as a class that is not shown."""

    classes: list[int]
    counts: list[list[int]]
    totals: list[int]
    total_classes: int
    accuracy: float


class Example(TypedDict):
    row: int
    picture: Picture | None
    label: float
    predicted: float
    confidence: float | None


class Scatter(TypedDict):
    true: list[float]
    predicted: list[float]


class Outcome(TypedDict):
    outputs: list[str]
    output: int
    rows: int
    source: str
    reason: str | None
    boundary: Boundary | None
    confusion: Confusion | None
    samples: list[Example]
    scatter: Scatter | None


class Exam:
    """All that stays the same while the model trains. Raises `EditError` if the labels do not fit."""

    def __init__(self, index: LayerIndex, passes: Passes, sample: Sample, output: int, terms: Sequence[Term]) -> None:
        graph, wire = index.flat.checked.graph, index.flat.outputs[output]
        if sample.labels[output] is None:
            raise EditError("the data has no labels for this output.")
        shape, activation = index.flat.spec_of(wire).shape, last_activation(graph, graph.output_refs[output])
        task, truth = task_of(sample.labels[output], shape, activation, terms[output])
        effort = Effort.of(index.flat, sample.inputs, passes.context.device)
        step = step_for(truth, SMALL, 1 if task.kind == "classes" else shape[-1] or 1)
        self._sample, self._truth = sample, truth[:, ::step]
        self._predictor = Predictor(passes, wire, task, effort, step)
        self._plane = Plane.of(self._predictor, sample.inputs, truth)
        rows = sample.inputs[0][:_MOST_EXAMPLES]
        self._pictures = [input_picture(index, index.flat.inputs[0], row, _EXAMPLE_SIZE) for row in rows]

    def fill(self, outcome: Outcome) -> None:
        predicted, confidence, unmasked = self._predictor(self._sample.inputs)
        truth, classes = self._truth, self._predictor.task.classes
        if predicted.shape != truth.shape:
            raise EditError("the output and the labels differ in length.")
        labelled = unmasked & np.isfinite(truth)
        if not (counted := labelled & np.isfinite(predicted)).any():
            raise EditError("the model gives NaN or infinity." if labelled.any() else "no row has a label.")
        outcome["rows"] = len(truth)
        outcome["boundary"] = self._plane.boundary() if self._plane else None
        if classes:
            outcome["confusion"] = _confusion(truth[counted].astype(int), predicted[counted].astype(int), classes)
        else:
            chosen = np.linspace(0, counted.sum() - 1, min(counted.sum(), _MOST_POINTS)).astype(int)
            pair = (values[counted][chosen].tolist() for values in (truth, predicted))
            outcome["scatter"] = Scatter(true=next(pair), predicted=next(pair))
        if not classes and truth.shape[1] > 1:
            return  # One of a row's many values says nothing of it.
        plain = int if classes else float
        for row, of_input in enumerate(self._pictures):
            for at in np.flatnonzero(counted[row])[-1:]:  # Of a sequence, the last step before its padding.
                example = Example(
                    row=int(self._sample.numbers[row]),
                    picture=of_input,
                    label=plain(truth[row, at]),
                    predicted=plain(predicted[row, at]),
                    confidence=None if confidence is None else float(confidence[row, at]),
                )
                outcome["samples"].append(example)


def _confusion(truth: Any, predicted: Any, classes: int) -> Confusion:
    rows_of = np.bincount(truth, minlength=classes)
    shown = np.sort(np.argsort(-rows_of, kind="stable")[:_MOST_CLASSES])
    shown = shown[rows_of[shown] > 0] if classes > _MOST_CLASSES else shown
    place = np.full(classes, -1)
    place[shown] = np.arange(len(shown))
    rows, columns = place[truth], place[predicted]
    cells = (rows * len(shown) + columns)[(rows >= 0) & (columns >= 0)]
    counts = np.bincount(cells, minlength=len(shown) ** 2).reshape(len(shown), -1)
    accuracy = float(np.mean(truth == predicted))
    return Confusion(
        classes=shown.tolist(),
        counts=counts.tolist(),
        totals=rows_of[shown].tolist(),
        total_classes=int(classes),
        accuracy=accuracy,
    )
