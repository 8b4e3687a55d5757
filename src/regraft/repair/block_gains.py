"""The gain and shift of a normalisation that ends a block, which set the scale of all that the block gives."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import on_host
from regraft.model.internals import trainable_when_unfrozen

Outputs = Callable[[Mapping[str, Any]], Any]
"""From values for weights, by path, to a matrix on the host: a row for each position and a column for each channel."""


def learned_weights(runner: BlockRunner) -> dict[str, list[str]]:
    """The paths of the weights that train unless they are frozen, by the path of the sublayer whose own they are."""
    learned, found = set(map(id, trainable_when_unfrozen(runner.layer))), dict[str, list[str]]()
    for path, weight in runner.weights.items():
        if id(weight) in learned and "float" in weight.dtype:
            found.setdefault(path.rpartition("/")[0], []).append(path)
    return found


def norms_in(runner: BlockRunner, channels: int | None) -> dict[str, list[str]]:
    """As `learned_weights`, of the sublayers that have nothing but a number or two for each channel."""
    found = learned_weights(runner).items()
    return {owner: own for owner, own in found if all(tuple(runner.weights[each].shape) == (channels,) for each in own)}


def fitted_gains(outputs: Outputs, wanted: Any, present: Mapping[str, Any]) -> dict[str, Any]:
    """The values that bring each channel closest to `wanted`, where it is linear in its entry of each weight."""
    present = {path: on_host(value) for path, value in present.items()}
    start = outputs(present)
    effects = np.stack([outputs(present | {path: value + 1}) - start for path, value in present.items()], axis=-1)
    gram = np.einsum("pci,pcj->cij", effects, effects, dtype=np.float64) + 1e-6 * len(start) * np.eye(len(present))
    right = np.einsum("pci,pc->ci", effects, wanted - start, dtype=np.float64)
    changes = np.linalg.solve(gram, right[..., None])[..., 0].astype(np.float32)
    return {path: value + changes[:, at] for at, (path, value) in enumerate(present.items())}


def relative_error(found: Any, wanted: Any) -> float:
    """The root mean square of the difference between two matrices, as a share of the spread of each channel."""
    spread = np.var(wanted, axis=0, dtype=np.float64).mean() + 1e-3 * np.mean(np.square(wanted), dtype=np.float64)
    error = float(np.sqrt(np.mean(np.square(found - wanted), dtype=np.float64) / (spread or 1.0)))
    return error if np.isfinite(error) else np.inf


def as_rows(tensor: Any) -> Any:
    array = on_host(tensor)
    return array.reshape(-1, array.shape[-1])
