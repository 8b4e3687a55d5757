"""What a model predicts all over the plane of two features."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from regraft.insight.pictures import Picture, encoded, picture, span_of
from regraft.insight.predictions import Predictor

_MARGIN = 0.1
_USUAL_SIDE, _LARGEST_SIDE = 32, 64
_MOST_POINTS = 300


class Boundary(TypedDict):
    picture: Picture
    classes: int
    labels: str | None
    x: list[float]
    y: list[float]
    points: list[list[float]]


class Plane:
    """The grid and the points, which training does not change. The top row of the grid has the largest y."""

    def __init__(self, predictor: Predictor, inputs: Sequence[Any], points: Any) -> None:
        self._predictor = predictor
        self._side = math.isqrt(predictor.effort.rows(_USUAL_SIDE**2, _LARGEST_SIDE**2))
        if predictor.effort.fixed_batch:
            self._side = min(self._side, math.isqrt(16 * predictor.effort.fixed_batch))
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
    def of(predictor: Predictor, inputs: Sequence[Any], truth: Any) -> "Plane | None":
        """None unless each row has two features, in one input or two, and one label."""
        if sum(array[0].size for array in inputs) != 2 or truth.shape[1] != 1:
            return None
        if any(array.dtype.kind in "OSU" for array in inputs):
            return None
        points = np.hstack([array.reshape(len(truth), -1).astype(np.float64) for array in (*inputs, truth)])
        points = points[np.isfinite(points).all(axis=1)]
        return Plane(predictor, inputs, points) if len(points) else None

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
