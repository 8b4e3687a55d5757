"""Ridge least squares, with the strength chosen on equations that the solution has not seen."""

from typing import Any, NamedTuple

import numpy as np

_STRENGTHS = (0.3, 1e-2, 3e-4, 1e-6)
# A weaker ridge gives larger weights, which are harder to train on from. It must be this much better.
_WORTH_IT = 0.97


class Solution(NamedTuple):
    kernel: Any
    bias: Any
    error: float


def solve(features: Any, targets: Any, seen: int, with_bias: bool) -> Solution:
    """Fits the first `seen` equations. The error is the mean square on the others."""
    x, y = features.astype(np.float64), targets.astype(np.float64)
    x_mean, y_mean = (each[:seen].mean(axis=0) * with_bias for each in (x, y))
    x -= x_mean
    y -= y_mean
    x, x_rest, y, y_rest = x[:seen], x[seen:], y[:seen], y[seen:]
    few = seen < x.shape[1]
    gram, right = (x @ x.T, y) if few else (x.T @ x, x.T @ y)
    to_rest = x_rest @ x.T if few else x_rest
    diagonal = gram.diagonal().copy()
    scale = diagonal.sum() / len(gram) or 1.0
    best, least = np.zeros_like(right), np.inf
    for strength in _STRENGTHS:
        np.fill_diagonal(gram, diagonal + strength * scale)
        solved = np.linalg.solve(gram, right)
        error = float(np.mean(np.square(to_rest @ solved - y_rest)))
        if not error < _WORTH_IT * least:
            break
        best, least = solved, error
    kernel = x.T @ best if few else best
    return Solution(kernel, y_mean - x_mean @ kernel, least)
