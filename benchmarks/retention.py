"""What a model still knows right after an edit, beside two baselines, and what the repair costs.

Run it with `python benchmarks/retention.py`. It prints tables in Markdown, and fails if a target is missed.
"""

import argparse
import functools
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import applications
import keras
import networks
import numpy as np
import psutil
from keras import layers

from regraft import EditError, Editor
from regraft.repair.refit import Refit

LOSS = "sparse_categorical_crossentropy"
MOST_DIFFERENCE, MOST_POINTS, MOST_STEPS = 1e-5, 2, 20
EPOCHS = {"digits": 30, "fashion": 6}

Edit = Callable[[Editor], Any]


class Case(NamedTuple):
    """`network` is a function in networks.py, with a further argument after a space."""

    data: str
    network: str
    action: str
    edit: Edit


def update(name: str, **settings: Any) -> tuple[str, Edit]:
    action = f"{name}: {', '.join(f'{key}={value}' for key, value in settings.items())}"
    return action, lambda editor: editor.update(name, **settings)


def remove(*names: str) -> tuple[str, Edit]:
    return f"remove {names[0] if len(names) == 1 else 'a block'}", lambda editor: editor.remove(*names)


def insert(layer: Callable[[], Any], after: str) -> tuple[str, Edit]:
    return f"{layer.func.__name__} after {after}", lambda editor: editor.insert(layer(), after=after)


def _dense(units: int, activation: str | None = "relu") -> Any:
    return functools.partial(layers.Dense, units, activation)


def _convolution(filters: int) -> Any:
    return functools.partial(layers.Conv2D, filters, 3, padding="same", activation="relu")


_BLOCK = ("conv_2a", "norm_2a", "relu_2a", "conv_2b", "norm_2b", "add_2", "relu_2")
EXACT = [
    Case("digits", network, *edit)
    for network, edits in {
        "mlp": [update("dense_64", units=96), insert(_dense(64), "dense_64")],
        "normalised_cnn": [
            update("conv_3", filters=48),
            update("conv_2", kernel_size=5),
            insert(_convolution(32), "relu_2"),
            insert(functools.partial(layers.BatchNormalization), "relu_3"),
        ],
        "resnet": [update("conv_1b", filters=24), insert(_convolution(16), "relu_1a")],
        "lstm": [update("lstm_1", units=48), insert(_dense(32, None), "lstm_1")],
        "transformer": [
            update("attention", num_heads=4),
            update("expand", units=96),
            insert(_dense(64), "expand"),
            update("embed", units=48),
        ],
    }.items()
    for edit in edits
]
_MLP, _CNN = [remove("dense_64"), update("dense_128", units=32)], [remove("conv_2"), update("conv_2", filters=16)]
TARGETED = [Case("digits", network, *edit) for network, edits in (("mlp", _MLP), ("cnn", _CNN)) for edit in edits]
HARDER = [
    *(Case("digits", f"mlp {activation}", *edit) for activation in ("tanh", "gelu") for edit in _MLP),
    Case("digits", "resnet", *remove(*_BLOCK)),
    Case("digits", "lstm", *update("lstm_1", units=16)),
    *(Case("fashion", f"mlp {activation}", *edit) for activation in ("relu", "tanh", "gelu") for edit in _MLP),
    *(Case("fashion", "cnn", *edit) for edit in _CNN),
]


@functools.cache
def data_of(name: str, seed: int) -> networks.Data:
    return getattr(networks, name)(seed)


def train(model: keras.Model, data: str, seed: int, epochs: int) -> keras.Model:
    model.compile("adam", LOSS)
    model.fit(*data_of(data, seed).train, epochs=epochs, verbose=0)
    return model


@functools.cache
def trained(data: str, network: str, seed: int, epochs: int | None = None) -> keras.Model:
    keras.utils.set_random_seed(seed)
    name, *arguments = network.split()
    model = getattr(networks, name)(data_of(data, seed).train[0].shape[1:], *arguments)
    return train(model, data, seed, epochs or EPOCHS[data])


def opened(case: Case, seed: int, repair: bool = True) -> Editor:
    return Editor(trained(case.data, case.network, seed), data_of(case.data, seed).train, repair=repair, seed=seed)


def edited(case: Case, seed: int, repair: bool = True) -> Editor:
    case.edit(editor := opened(case, seed, repair))
    return editor


def outputs(model: keras.Model, case: Case, seed: int) -> Any:
    return keras.ops.convert_to_numpy(model(data_of(case.data, seed).held_out[0]))


def accuracy(model: keras.Model, case: Case, seed: int) -> float:
    return 100 * float(np.mean(outputs(model, case, seed).argmax(axis=1) == data_of(case.data, seed).held_out[1]))


def baselines(case: Case, seed: int, repaired: Editor) -> dict[str, float]:
    """The edited architecture with new weights for whatever changed shape, and trained from scratch for as long."""
    keras.utils.set_random_seed(seed)
    scratch = keras.models.clone_model(repaired.model)
    plain = opened(case, seed, repair=False)
    plain.config = repaired.config  # Without repair, tied layers do not follow by themselves.
    return {
        "new weights": accuracy(plain.model, case, seed),
        "from scratch": accuracy(train(scratch, case.data, seed, EPOCHS[case.data]), case, seed),
    }


def by_magnitude(case: Case, seed: int) -> float:
    """The same refit, on the units that the editor keeps when it has no data to choose by."""
    with mock.patch.object(Refit, "choices", return_value={}):
        return accuracy(edited(case, seed).model, case, seed)


def cost_in_steps(case: Case, seed: int) -> float:
    """What repair adds to the edit, over one compiled step of stock Keras on 32 rows. The three take turns."""
    model, data = trained(case.data, case.network, seed, epochs=1), data_of(case.data, seed).train
    batch = [part[:32] for part in data]
    model.train_on_batch(*batch)
    editors = {repair: Editor(model, data, repair=repair, seed=seed) for repair in (True, False)}
    times: dict[object, list[float]] = {True: [], False: [], "step": []}
    for _ in range(5):
        for repair, editor in editors.items():
            editor.model  # noqa: B018 - as after training
            try:
                times[repair].append(seconds(functools.partial(case.edit, editor)))
            except EditError:  # Tied layers do not follow without repair, so the whole edit counts.
                if repair:
                    raise
                times[repair].append(0.0)
            else:
                editor.undo()
        times["step"] += [seconds(lambda: model.train_on_batch(*batch)) for _ in range(5)]
    with_repair, without, step = map(statistics.median, times.values())
    return (with_repair - without) / step


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: Iterable[float]) -> str:
    values = list(values)
    return f"{statistics.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(title: str, *cells: str) -> None:
    print(f"\n## {title}\n")
    row(*cells)
    print("|---" * len(cells) + "|")


def exactness(seeds: Sequence[int]) -> list[str]:
    header("Widen and deepen", "model", "edit", "relative difference", "before", "after", "new weights", "from scratch")
    misses = []
    for case in EXACT:
        differences, scores, admitted = [], [], []
        for seed in seeds:
            model, editor = trained(case.data, case.network, seed), edited(case, seed)
            old, new = (outputs(each, case, seed) for each in (model, editor.model))
            differences.append(np.abs(new - old).max() / np.abs(old).max())
            admitted.append(any("function changed" in note for note in editor.last_report.notes))
            now = [accuracy(each, case, seed) for each in (model, editor.model)]
            scores.append([*now, *baselines(case, seed, editor).values()])
        shown = f"{min(differences):.0e} to {max(differences):.0e}" + (", as reported" if all(admitted) else "")
        row(case.network, case.action, shown, *map(spread, zip(*scores, strict=True)))
        if not (all(admitted) if case.action.startswith("embed") else max(differences) <= MOST_DIFFERENCE):
            misses.append(f"{case.network}, {case.action}: outputs differ by {max(differences):.0e}")
    return misses


def retention(seeds: Sequence[int]) -> list[str]:
    columns = "before", "repaired", "by magnitude", "new weights", "from scratch"
    header("Narrow and remove", "data", "model", "edit", *columns)
    misses = []
    for case in TARGETED + HARDER:
        scores: dict[str, list[float]] = {column: [] for column in columns}
        for seed in seeds:
            model, editor = trained(case.data, case.network, seed), edited(case, seed)
            found = {"before": accuracy(model, case, seed), "repaired": accuracy(editor.model, case, seed)}
            found |= {} if case.action.startswith("remove") else {"by magnitude": by_magnitude(case, seed)}
            for column, value in (found | baselines(case, seed, editor)).items():
                scores[column].append(value)
        row(case.data, case.network, case.action, *(spread(each) if each else "" for each in scores.values()))
        name, losses = f"{case.data}, {case.network}, {case.action}", np.subtract(scores["before"], scores["repaired"])
        if case in TARGETED and losses.max() > MOST_POINTS:
            misses.append(f"{name}: loses {spread(losses)} points")
        if scores["by magnitude"] and sum(scores["by magnitude"]) >= sum(scores["repaired"]):
            misses.append(f"{name}: no better than choosing by magnitude")
    return misses


def cost(seeds: Sequence[int]) -> list[str]:
    header("The cost of a repair", "data", "model", "edit", "training steps")
    misses = []
    for case in EXACT + TARGETED + HARDER:
        steps = [cost_in_steps(case, seed) for seed in seeds]
        row(case.data, case.network, case.action, spread(steps))
        if statistics.mean(steps) > MOST_STEPS:
            misses.append(f"{case.data}, {case.network}, {case.action}: takes {statistics.mean(steps):.0f} steps")
    return misses


def architectures(names: Sequence[str]) -> list[str]:
    header("keras.applications", "architecture", "outcome")
    misses = []
    for name in names:
        keras.backend.clear_session()
        keras.utils.set_random_seed(0)
        fault = applications.outcome(name)
        row(name, fault or "survives")
        misses += [f"{name}: {fault}"] if fault else []
    print(f"\n{len(names) - len(misses)} of {len(names)} survive.")
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("exactness", "retention", "cost", "applications"), action="append")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--all-applications", action="store_true", help="and not only one of each family")
    options = parser.parse_args()
    seeds = range(options.seeds)
    names = applications.ALL if options.all_applications else applications.ONE_OF_EACH_FAMILY
    parts = {part.__name__: functools.partial(part, seeds) for part in (exactness, retention, cost)}
    parts["applications"] = functools.partial(architectures, names)
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, {platform.machine()}, {psutil.cpu_count()} cores")
    misses = [miss for name, part in parts.items() if name in (options.only or parts) for miss in part()]
    if misses:
        sys.exit("\n".join(["\nMissed:", *misses]))


if __name__ == "__main__":
    main()
