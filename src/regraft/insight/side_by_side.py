"""Input, target and output of a few rows, for an output that is a vector, an image or a mask."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from keras import ops

from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import Wire
from regraft.graph.shapes import Shape
from regraft.insight.data_sample import DataSample, RowCost
from regraft.insight.layer_views import LayerIndex, flat_image
from regraft.insight.output_task import OutputTask
from regraft.insight.pictures import Picture, PictureWindow, activation_window, encoded, picture, span_of
from regraft.model.forward_passes import RepeatedPasses

_MOST_ROWS, _SIZE, _MOST_BARS, _MOST_CLASSES = 6, 64, 128, 20


class PicturedRow(TypedDict):
    """A picture that is one cell high is of a vector. In that of a mask, a byte is a class plus 1, or 0 for none."""

    row: int
    input: Picture | None
    target: Picture | None
    output: Picture


class SideBySide(TypedDict):
    """All targets and outputs are on one scale. `classes` are those in the masks, and None for values."""

    rows: list[PicturedRow]
    classes: list[int] | None


def is_pictured(shape: Shape, task: OutputTask, truth: Any | None) -> bool:
    """Not an output with one answer to a row, nor one with a class for each step."""
    answers = math.prod(size or 2 for size in shape[1:]) if truth is None else truth.shape[1]
    return answers > 1 and (task.kind != "classes" or len(shape) > 3)


class PicturedOutput:
    """`truth` is as `task_of` gives it, or None if there are no labels that fit. `shown` is an input's place."""

    def __init__(
        self,
        index: LayerIndex,
        passes: RepeatedPasses,
        wire: Wire,
        task: OutputTask,
        sample: DataSample,
        shown: int,
        truth: Any | None,
    ) -> None:
        cost = RowCost.of(index.flat, sample.inputs, passes.context.device)
        self._passes, self._wire, self._task, self._truth = passes, wire, task, truth
        self._count = min(cost.rows(_MOST_ROWS, _MOST_ROWS, passes=4), cost.batch, len(sample))
        self._batch = sample.first(self._count, cost.fixed_batch)
        source, rows, shape = index.flat.inputs[shown], sample.inputs[shown], index.flat.spec_of(wire).shape
        # Zeros and ones are no mask if they are the input again.
        self._is_mask = task.kind == "classes" or (
            task.kind == "binary"
            and _has_one_plane(shape, task.channels_first, rows.ndim)
            and not np.array_equal(np.ravel(rows), np.ravel(np.asarray(truth)))
        )
        self._input_pictures: Sequence[Picture | None] = [None] * self._count
        self._image: tuple[int, ...] | None = None
        if index.is_numeric(source) and rows.size:
            first = rows.ndim > 2 and (index.is_channels_first(source) or task.channels_first) and rows.shape[-1] > 4
            rows = np.asarray((np.moveaxis(rows, 1, -1) if first else rows)[: self._count], np.float64)
            if rows.ndim > 2 and not first and shape[1:] == (rows[0].size,):  # The output is that image, flattened.
                self._image = rows.shape[1:]
            layout, window = _laid_out(rows.shape[1:])
            cells = [window.arrange(row.reshape(layout)[window.slices]) for row in rows]
            self._input_pictures = [picture(each, window.caption, _span(cells, [])) for each in cells]

    def side_by_side(self) -> SideBySide:
        task, count = self._task, self._count
        purpose = ("side by side", self._wire, task, self._image, count)
        parts, notes = self._passes.run(purpose, self._function, self._batch.inputs)
        shape, layout, window = notes["shape"], notes["layout"], notes["window"]
        outputs = [window.arrange(part) for part in parts]
        if task.kind != "classes":
            outputs = [task.as_labels(cells) for cells in outputs]
        targets = []
        if self._truth is not None and self._truth.shape[1] == math.prod(shape):
            rows = self._truth[:count].reshape(-1, *shape)
            rows = np.moveaxis(rows, 1, -1) if task.channels_first and task.kind != "classes" else rows
            targets = [window.arrange(row.reshape(layout)[window.slices]) for row in rows]
        classes = None
        if self._is_mask:
            outputs = outputs if task.kind == "classes" else [np.rint(cells) for cells in outputs]
            values = np.unique([*targets, *outputs])
            classes = values[np.isfinite(values)].astype(int).tolist()[:_MOST_CLASSES]
        span = (0.0, 1.0) if task.classes else _span(targets or outputs, outputs)

        def drawn(cells: Any) -> Picture:
            made = picture(cells, window.caption, span)
            return {**made, "data": encoded(np.nan_to_num(cells % 250 + 1))} if self._is_mask else made

        pictured = [
            PicturedRow(
                row=int(self._batch.numbers[row]),
                input=self._input_pictures[row],
                target=drawn(targets[row]) if targets else None,
                output=drawn(outputs[row]),
            )
            for row in range(count)
        ]
        return SideBySide(rows=pictured, classes=classes)

    def _function(self) -> tuple[TensorFunction, dict[str, Any]]:
        """Gives the part of each row that is shown, and notes how a row is laid out."""
        passes, wire, task, count, image = self._passes, self._wire, self._task, self._count, self._image
        steps, notes = passes.steps_to([wire]), dict[str, Any]()

        def cut(inputs: Sequence[Any]) -> list[Any]:
            output = passes.infer(steps, inputs, [wire])[wire][:count]
            if task.kind == "classes":
                winners, chance = task.answers(output)
                output = ops.where(ops.isnan(chance), chance, ops.cast(winners, "float32"))
            notes["shape"] = tuple(output.shape)[1:]
            if task.kind == "classes":
                output = output[..., None]
            elif task.channels_first:
                output = ops.moveaxis(output, 1, -1)
            shape = tuple(output.shape)[1:]
            layout, window = notes["layout"], notes["window"] = _laid_out(image or shape)
            return [ops.reshape(output[row], layout)[window.slices] for row in range(count)]

        return cut, notes


def _has_one_plane(shape: Shape, channels_first: bool, input_axes: int) -> bool:
    """Whether an output is an image with one channel. With no axis for that, only its input tells."""
    return shape[1 if channels_first else -1] == 1 if len(shape) > 3 else len(shape) == 3 and input_axes == 4


def _laid_out(shape: Sequence[int]) -> tuple[tuple[int, ...], PictureWindow]:
    """The shape in which a row with its channels last is drawn, and the part of that which is."""
    size, layout = math.prod(shape), flat_image(shape) or tuple(shape)
    if len(layout) < 3 and size == max(layout, default=1):
        step = math.ceil(size / _MOST_BARS)
        caption = f"{size} values" + ", thinned" * (step > 1)
        return (size,), PictureWindow((slice(0, None, step),), lambda part: part[None], caption)
    layout = (*layout, 1) if len(layout) == 2 else layout
    return layout, activation_window(layout, _SIZE, channels_first=False, may_be_photo=True)


def _span(targets: Sequence[Any], outputs: Sequence[Any]) -> tuple[float, float]:
    """A scale for both. Photos go by the targets alone, or a poor output would wash their colours out."""
    is_photo = targets[0].ndim == 3
    values = np.concatenate([np.ravel(each) for each in (*targets, *([] if is_photo else outputs))])
    values = values[np.isfinite(values)]
    low, high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
    return (low, high) if low < high and (is_photo or low > high / 2 > 0) else span_of(values)
