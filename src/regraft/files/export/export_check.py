"""Running an exported file before it is put in place: whether it loads, what it gives, and how long it takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from regraft.errors import FormatError, cause_of
from regraft.files.atomic_writing import with_final_paths
from regraft.files.export.export_formats import is_installed
from regraft.files.export.export_result import ExportResult
from regraft.files.export.export_sample import Arrays, ExportSample, ModelOutputs
from regraft.files.export.runtimes import RUNTIMES, Run

# In float32, of the largest output. Another order of additions gives about a thousandth of that.
_EXACT = 1e-3
# Otherwise the error's root mean square, of the outputs' standard deviation. A sound int8 classifier has under 0.1,
# one that is sure of another class in 3 rows of 100 has 0.25, and one that ignores its input has 1.
_ROUNDED = 0.25
_INT8_STEP = 1 / 256  # Of a probability.
_OTHER_WHOLE_NUMBERS = 0.1  # The share of them that rounding may tip over, as in an argmax.
_TIMED_CALLS, _TIMED_SECONDS = 5, 0.2
_ASKED_FOR = ("Select TensorFlow op", "unresolved custom op")


def rows_to_check(is_rounded: bool) -> int:
    """A wrong operation shows in any row, while the harm of rounding is a matter of statistics."""
    return 129 if is_rounded else 9


class ExportCheck:
    """Takes the model's outputs when it is made, so make it before anything changes the model for the exporter.

    Args:
        is_rounded: Whether the model or the file computes in less than float32.
        has_extra_operations: Whether the user has asked for operations that the standard runtime lacks.
    """

    def __init__(
        self, format: str, model: Any, sample: ExportSample, is_rounded: bool, has_extra_operations: bool
    ) -> None:
        self._runtime, self._sample = RUNTIMES.get(format), sample
        self._is_rounded, self._has_extra_operations = is_rounded, has_extra_operations
        self._expected: ModelOutputs | None = None
        self._obstacle = "Not run: regraft has no runtime for this format."
        if self._runtime and not is_installed(self._runtime.package):
            self._obstacle = f"Not run: that needs `pip install {self._runtime.package}`."
        elif self._runtime:
            try:
                self._expected = ModelOutputs.of(model, sample, rows_to_check(is_rounded))
            except Exception as error:
                rows = "made-up rows. Set editor.data." if sample.is_made_up else "its training rows."
                self._obstacle = f"Not run: the model does not take {rows} {cause_of(error)}"

    def run(self, draft: Path, result: ExportResult) -> ExportResult:
        """Gives `result` with what running the file shows. Raises `FormatError` if the file is of no use."""
        runtime, expected = self._runtime, self._expected
        if runtime is None or not is_installed(runtime.package):
            return replace(result, note=self._obstacle)
        try:
            with _failing(f"{runtime.name} cannot load the file"):
                run = runtime.load(draft, self._sample, expected.keys if expected else [])
            if expected is None:
                return replace(result, note=self._obstacle)
            with _failing(f"{runtime.name} cannot run the file"):
                outputs = [run(batch) for batch in expected.batches]
                milliseconds = _milliseconds_per_row(run, expected.batches[0])
        except FormatError as error:
            if self._has_extra_operations and any(each in str(error.__cause__) for each in _ASKED_FOR):
                return replace(result, note="Not run: it has operations that the standard interpreter lacks.")
            raise
        differences = list(self._differences(expected, outputs, runtime.name))
        notes = ["The rows were made up, for want of training data that fits."] * self._sample.is_made_up
        notes += ["Outputs that are random were not compared."] * any(expected.is_random)
        rows = min(sum(len(batch[0]) for batch in expected.batches), len(self._sample.arrays[0]))
        return replace(
            result,
            runtime=runtime.name,
            rows=rows if differences else 0,
            largest_difference=max(differences, default=None),
            milliseconds_per_row=milliseconds,
            note=" ".join(notes),
        )

    def _differences(self, expected: ModelOutputs, outputs: list[Arrays], runtime: str) -> Iterator[float]:
        """The largest in each output that can be compared."""
        for ours, theirs in zip(expected.outputs, outputs, strict=True):
            wanted, found = ([each.shape for each in arrays] for arrays in (ours, theirs))
            if found != wanted:
                raise FormatError(f"in {runtime} the file gives outputs of shapes {found}, and the model {wanted}.")
        for place, is_random in enumerate(expected.is_random):
            if is_random:
                continue
            want, got = (np.concatenate([each[place].ravel() for each in of]) for of in (expected.outputs, outputs))
            errors = _errors(want, got)
            if fault := _fault(want, errors, self._is_rounded):
                which = f" in output {place + 1}" if len(expected.is_random) > 1 else ""
                raise FormatError(f"in {runtime} the file gives other outputs than the model{which}: {fault}.")
            yield float(errors.max(initial=0))


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise FormatError(f"{what}. {with_final_paths(cause_of(error))}") from error


def _errors(want: Any, got: Any) -> Any:
    """Infinite where only one of the two is NaN. Text differs by 0 or 1."""
    if want.dtype.kind in "OSU":
        return np.array([_encoded(one) != _encoded(other) for one, other in zip(want, got, strict=True)], float)
    want, got = want.astype(np.float64), got.astype(np.float64)
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(abs(want - got), nan=np.inf, posinf=np.inf)
    return np.where((want == got) | (np.isnan(want) & np.isnan(got)), 0, errors)


def _encoded(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else text


def _fault(want: Any, errors: Any, is_rounded: bool) -> str | None:
    """How an output is beyond the tolerance, if it is."""
    if not errors.any():
        return None
    if np.isinf(errors).any():
        return "some are NaN or infinite in only one of the two"
    if "float" not in want.dtype.name:
        share = np.mean(errors > 0)
        return f"{share:.0%} of the values differ" if share > _OTHER_WHOLE_NUMBERS * is_rounded else None
    want = want[np.isfinite(want)].astype(np.float64)
    if not is_rounded:
        if errors.max() <= _EXACT * abs(want).max() + 1e-6:
            return None
        return f"they differ by up to {errors.max():.2g}, where the largest is {abs(want).max():.2g}"
    error, are_probabilities = np.sqrt(np.mean(errors**2)), want.min() >= 0 and want.max() <= 1
    if error <= max(_ROUNDED * want.std(), _INT8_STEP * are_probabilities):
        return None
    return f"they typically differ by {error:.2g}, over a quarter of their standard deviation of {want.std():.2g}"


def _milliseconds_per_row(run: Run, batch: Arrays) -> float:
    """The fastest call, since whatever else the machine does only adds to the time."""
    run(batch)  # After another size of batch, a runtime plans anew.
    seconds, end = list[float](), time.perf_counter() + _TIMED_SECONDS
    while (start := time.perf_counter()) < end or len(seconds) < _TIMED_CALLS:
        run(batch)
        seconds.append(time.perf_counter() - start)
    return 1000 * min(seconds) / len(batch[0])
