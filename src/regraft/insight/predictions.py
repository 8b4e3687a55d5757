"""How one output's predictions turn out on a sample: decision boundary, confusion matrix, scatter plot, examples."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from keras import ops

from regraft.backend.interface import TensorFunction
from regraft.errors import EditError
from regraft.graph.flat_graph import Wire
from regraft.insight.data_sample import DataSample, LossTerm, RowCost
from regraft.insight.layer_views import LayerIndex, input_picture
from regraft.insight.output_task import OutputTask, has_channels_first, task_of
from regraft.insight.pictures import Picture, encoded, picture, span_of
from regraft.insight.side_by_side import PicturedOutput, SideBySide, is_pictured
from regraft.insight.text import Text, TextOutput
from regraft.insight.tokens import Tokens
from regraft.model.forward_passes import RepeatedPasses
from regraft.model.internals import mask_of
from regraft.model.variables import SMALL

_MARGIN = 0.1
_USUAL_SIDE, _LARGEST_SIDE = 32, 64
_MOST_CLASSES, _MOST_EXAMPLES, _MOST_POINTS, _EXAMPLE_SIZE = 20, 12, 300, 32


class OutputPredictor(NamedTuple):
    """Of the positions in a row, such as its time steps or pixels, it takes every `step`-th."""

    passes: RepeatedPasses
    wire: Wire
    task: OutputTask
    cost: RowCost
    step: int

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, Any | None, Any]:
        """Rows by positions: predictions, their probabilities, and whether each is outside the padding."""
        rows, batch = len(inputs[0]), self.cost.batch
        parts = []
        for start in range(0, rows, batch):
            chosen = np.arange(start, start + batch) % rows if self.cost.fixed_batch else slice(start, start + batch)
            purpose = ("answers", self.wire, self.task, self.step)
            parts.append(self.passes.run(purpose, self._answer_function, [array[chosen] for array in inputs])[0])
        answers = [np.concatenate(column)[:rows] for column in zip(*parts, strict=True)]
        masked = len(answers) > (2 if self.task.kind == "classes" else 1)
        unmasked = answers.pop() > 0 if masked else np.ones(answers[0].shape, bool)
        return *self.task.read(answers), unmasked

    def _answer_function(self) -> tuple[TensorFunction, None]:
        steps = self.passes.steps_to([self.wire])

        def answer(inputs: Sequence[Any]) -> list[Any]:
            output = self.passes.infer(steps, inputs, [self.wire])[self.wire]
            answers = list(self.task.answers(output))
            shape = tuple(answers[0].shape)
            if (mask := mask_of(output)) is not None and tuple(mask.shape) == shape[: len(mask.shape)]:
                padded = (*mask.shape, *(1,) * (len(shape) - len(mask.shape)))
                answers.append(ops.broadcast_to(ops.reshape(mask, padded), shape))
            if len(shape) != 2:
                answers = [ops.reshape(each, (shape[0], -1)) for each in answers]
            return answers if self.step == 1 else [each[:, :: self.step] for each in answers]

        return answer, None


def _step_for(truth: Any, most: int, last_axis: int) -> int:
    """The step that leaves about `most` positions in all, and does not keep to one channel."""
    step = min(math.ceil(truth.size / most), truth.shape[1])
    while step > 1 and math.gcd(step, last_axis) > 1:
        step += 1
    return int(step)


class Boundary(TypedDict):
    picture: Picture
    classes: int
    labels: str | None
    x: list[float]
    y: list[float]
    points: list[list[float]]


class BoundaryGrid:
    """The grid and the points, which training does not change. The top row of the grid has the largest y."""

    def __init__(self, predictor: OutputPredictor, inputs: Sequence[Any], points: Any) -> None:
        self._predictor = predictor
        self._side = math.isqrt(predictor.cost.rows(_USUAL_SIDE**2, _LARGEST_SIDE**2))
        if predictor.cost.fixed_batch:
            self._side = min(self._side, math.isqrt(16 * predictor.cost.fixed_batch))
        self._x, self._y = _around(points[:, 0]), _around(points[:, 1])
        self._label_range = [points[:, 2].min(), points[:, 2].max()]
        label = int if predictor.task.classes else float
        self._points = [[x, y, label(value)] for x, y, value in points[:_MOST_POINTS].tolist()]
        centres = (np.arange(self._side) + 0.5) / self._side
        grid = np.meshgrid(np.interp(centres, (0, 1), self._x), np.interp(centres, (0, 1), self._y)[::-1])
        columns = np.split(np.stack(grid, axis=-1).reshape(-1, 2), len(inputs), axis=1)
        self._grid = [
            column.reshape(-1, *array.shape[1:]).astype(array.dtype)
            for column, array in zip(columns, inputs, strict=True)
        ]

    @staticmethod
    def of(predictor: OutputPredictor, inputs: Sequence[Any], truth: Any) -> "BoundaryGrid | None":
        """None unless each row has two features, in one input or two, and one label."""
        if sum(array[0].size for array in inputs) != 2 or truth.shape[1] != 1:
            return None
        if any(array.dtype.kind in "OSU" for array in inputs):
            return None
        points = np.hstack([array.reshape(len(truth), -1).astype(np.float64) for array in (*inputs, truth)])
        points = points[np.isfinite(points).all(axis=1)]
        return BoundaryGrid(predictor, inputs, points) if len(points) else None

    def boundary(self) -> Boundary:
        predicted, confidence, _ = self._predictor(self._grid)
        predicted, labels = predicted.reshape(self._side, self._side), None
        if confidence is None:
            values = np.append(predicted[np.isfinite(predicted)], self._label_range)
            span = (float(values.min()), float(values.max())) if 0 <= values.min() < values.max() else span_of(values)
            drawn = picture(predicted, "predicted value", span)
        else:
            drawn = picture(confidence.reshape(predicted.shape), "probability of the predicted class", (0.0, 1.0))
            labels = encoded(np.nan_to_num(predicted) % 256)
        classes = self._predictor.task.classes
        return Boundary(picture=drawn, classes=classes, labels=labels, x=self._x, y=self._y, points=self._points)


def _around(values: Any) -> list[float]:
    low, high = float(values.min()), float(values.max())
    margin = (high - low) * _MARGIN or 1.0
    return [low - margin, high + margin]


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
    side_by_side: SideBySide | None
    text: Text | None


class OutputEvaluation:
    """All that stays the same while the model trains."""

    def __init__(
        self, tokens: Tokens, index: LayerIndex, sample: DataSample, output: int, terms: Sequence[LossTerm]
    ) -> None:
        graph, wire, passes = index.flat.checked.graph, index.flat.outputs[output], tokens.passes
        cost = RowCost.of(index.flat, sample.inputs, passes.context.device)
        shown = next((at for at, ref in enumerate(graph.input_refs) if not ref.layer.endswith("mask")), 0)
        shape, self._sample, self._misfit = index.flat.spec_of(wire).shape, sample, ""
        try:
            task, truth = task_of(index, output, sample.labels[output], terms[output])
        except EditError as error:
            task, truth = OutputTask("values", channels_first=has_channels_first(index, wire, terms[output])), None
            self._misfit = str(error)
        weights = sample.weights[output]
        if truth is not None and weights is not None and weights.size == truth.size and truth.shape[1] > 1:
            truth = np.where(weights.reshape(truth.shape) == 0, np.nan, truth)  # A language model marks its padding so.
        has_pictures = index.is_numeric(wire) and is_pictured(shape, task, truth)
        self._pictured = PicturedOutput(index, passes, wire, task, sample, shown, truth) if has_pictures else None
        if truth is None:
            return
        self._text = TextOutput.of(tokens, wire, task, cost, sample, truth)
        step = _step_for(truth, SMALL, 1 if task.kind == "classes" else shape[-1] or 1)
        self._truth = truth[:, ::step]
        self._predictor = OutputPredictor(passes, wire, task, cost, step)
        self._plane = BoundaryGrid.of(self._predictor, sample.inputs, truth)
        rows = sample.inputs[shown][:_MOST_EXAMPLES]
        self._pictures = [input_picture(index, index.flat.inputs[shown], row, _EXAMPLE_SIZE) for row in rows]

    def fill(self, outcome: Outcome) -> None:
        """Raises `EditError` if there is nothing to judge, and keeps what it has filled in by then."""
        if self._pictured:
            outcome["side_by_side"] = self._pictured.side_by_side()
        if self._misfit:
            raise EditError(self._misfit)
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
        if self._text and (confusion := outcome["confusion"]):
            outcome["text"] = self._text.text(confusion["classes"])
        if self._text or self._pictured:
            return  # They show whole rows.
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
