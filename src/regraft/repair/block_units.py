"""Inside a layer with no rule: the order in which units go, and the error that each leaves behind."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import on_host
from regraft.repair.block_axes import BlockAxes, Width, units_along, widths_in
from regraft.repair.block_probes import TensorAxis
from regraft.repair.block_readers import Batch, equations_for, features_of, reader_of
from regraft.repair.block_samples import BlockSample

_MOST_FEATURES_INVERTED, _RIDGE = 5120, 0.03
_SHARE_AT_ONCE, _FEWEST_AT_ONCE, _DEARER = 1 / 10, 1 / 128, 1.25


class Ranking(NamedTuple):
    """Units from the first to go to the last, and the squared error that each adds to what `kernel` makes.

    `energy` is the sum of the mean squares of all the products in that.
    """

    order: Any
    errors: Any
    kernel: str
    energy: float


def widths_to_choose(axes: BlockAxes, settled: Collection[Width]) -> list[Width]:
    """Those that shrink and may keep any units, other than the `settled` ones."""
    return [each for each in widths_in(axes.division) if each.is_free and each.new < each.old and each not in settled]


def kept_units(old: BlockRunner, axes: BlockAxes, sample: BlockSample, widths: Sequence[Width]) -> dict[Width, Any]:
    ranked = rankings(old, axes, widths, sample.seen or sample.held_out, sample.is_data)
    return {width: np.sort(ranking.order[width.old - width.new :]) for width, ranking in ranked.items()}


def rankings(
    old: BlockRunner, axes: BlockAxes, widths: Sequence[Width], batches: Sequence[Batch], is_data: bool
) -> dict[Width, Ranking]:
    """They do not depend on how many units are to stay."""
    readers = {width: reader_of(old, axes, width) for width in widths}
    distinct = list({each.path: each for each in readers.values() if each}.values())
    features, found = features_of(old, batches, {}, distinct, equations_for(old, distinct)), {}
    for width, reader in readers.items():
        if reader is None or (x := features.get(reader.path)) is None or len(x := x[np.isfinite(x).all(1)]) < 2:
            found[width] = _by_magnitude(old, axes, width)
            continue
        kernel, projection = old.weights[reader.projection.kernel], reader.projection
        axis = next(at for at in projection.summed if width in axes.division.get(TensorAxis(projection.kernel, at), ()))
        along = np.unravel_index(np.arange(x.shape[1]), [kernel.shape[at] for at in projection.summed])
        units = units_along(axes.division[TensorAxis(projection.kernel, axis)], width)
        places = np.argsort(units[along[projection.summed.index(axis)]], kind="stable")
        x, matrix = x.take(places, axis=1), projection.matrix(kernel)[places]
        energy = float(np.einsum("pf,pf->f", x, x) @ np.square(matrix).sum(axis=1)) / len(x)
        x -= x.mean(axis=0)
        will_refit = is_data and projection.can_solve and len(places) <= _MOST_FEATURES_INVERTED
        order, errors = (_with_refit if will_refit else _without_refit)(x, matrix, width.old)
        found[width] = Ranking(order, errors, projection.kernel, energy)
    return found


def _without_refit(x: Any, matrix: Any, count: int) -> tuple[Any, Any]:
    """By what each unit adds. The columns of `x` and the rows of `matrix` come unit by unit."""
    x, matrix = x.reshape(len(x), count, -1).transpose(1, 2, 0), matrix.reshape(count, -1, matrix.shape[1])
    errors = np.sum((x @ x.swapaxes(1, 2)) * (matrix @ matrix.swapaxes(1, 2)), axis=(1, 2)) / x.shape[-1]
    return _rising(errors)


def _with_refit(x: Any, matrix: Any, count: int) -> tuple[Any, Any]:
    """Drops, a few at a time, the units that a ridge regression on the others makes up for best.

    With P the inverse of the features' covariance, dropping the rows W of the matrix costs the trace of W' inv(P_ww) W.
    """
    covariance = x.T @ x / np.float32(len(x))
    scale = float(np.trace(covariance)) / len(covariance) or 1.0
    covariance /= np.float32(scale)
    covariance[np.diag_indices_from(covariance)] += _RIDGE
    precision, size = _invert(covariance), len(matrix) // count
    del covariance
    left, order, errors = np.arange(count), list[Any](), list[Any]()
    while len(left):
        places = np.arange(len(matrix)).reshape(-1, size)
        own = np.linalg.inv(precision[places[:, :, None], places[:, None, :]])
        costs = np.sum((own @ matrix[places]) * matrix[places], axis=(1, 2))
        at_once = max(1, int(len(left) * _SHARE_AT_ONCE), int(count * _FEWEST_AT_ONCE))
        going = np.argsort(costs, kind="stable")[:at_once]
        # Each of two like units is cheap alone. The second is not once the first has gone, so it waits.
        in_turn = np.square(_unmixing(precision, places[going]) @ matrix[places[going].ravel()])
        is_cheap = in_turn.reshape(len(going), -1).sum(axis=1) <= _DEARER * costs[going[-1]]
        going = going[is_cheap | (going == going[0])]
        staying = np.setdiff1d(np.arange(len(left)), going)
        gone, rest, unmixing = places[going].ravel(), places[staying].ravel(), _unmixing(precision, places[going])
        lost, shared = unmixing @ matrix[gone], unmixing @ precision[np.ix_(gone, rest)]
        order.append(left[going])
        errors.append(np.square(lost).reshape(len(going), -1).sum(axis=1) * scale)
        precision = precision.take(rest, axis=0).take(rest, axis=1)
        precision -= shared.T @ shared
        matrix, left = matrix[rest] - shared.T @ lost, left[staying]
    return np.concatenate(order), np.concatenate(errors)


def _invert(matrix: Any) -> Any:
    """A symmetric one, in place. By halves, since NumPy would hold four copies of the whole in double precision."""
    one, other = slice(len(matrix) // 2), slice(len(matrix) // 2, None)
    first = np.linalg.inv(matrix[one, one].astype(np.float64))
    through = first @ matrix[one, other]
    second = np.linalg.inv(matrix[other, other] - matrix[other, one] @ through)
    across = through @ second
    matrix[one, one], matrix[other, other] = first + across @ through.T, second
    matrix[one, other], matrix[other, one] = -across, -across.T
    return matrix


def _unmixing(precision: Any, places: Any) -> Any:
    """The triangular matrix that gives what those rows lose in turn, each after the ones before it have gone."""
    own = precision[np.ix_(places.ravel(), places.ravel())].astype(np.float64)
    return np.linalg.inv(np.linalg.cholesky(own)).astype(np.float32)


def _by_magnitude(old: BlockRunner, axes: BlockAxes, width: Width) -> Ranking:
    """By the product of the sizes of each unit's weights, where nothing is known of what reads them."""
    scores, kernel = np.zeros(width.old), ""
    for (path, axis), factors in axes.division.items():
        if isinstance(path, str) and width in factors:
            kernel = kernel or path
            if len(old.weights[path].shape) > 1:
                kernel, squares = path, np.moveaxis(np.square(on_host(old.weights[path])), axis, 0)
                sums = np.bincount(units_along(factors, width), squares.reshape(len(squares), -1).sum(axis=1))
                scores += np.log(sums + 1e-30)
    shares = np.exp(scores - scores.max())
    return Ranking(*_rising(shares), kernel, shares.sum())


def _rising(errors: Any) -> tuple[Any, Any]:
    """Of equal units, the last goes first."""
    order = np.argsort(-errors, kind="stable")[::-1]
    return order, errors[order]
