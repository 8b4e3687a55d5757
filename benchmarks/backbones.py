"""Opens, edits, trains, undoes and saves every Backbone class of the installed KerasHub, at a tiny size.

    python benchmarks/backbones.py [NAME ...] [--results FILE] [--seconds N]

With a file, classes that are in it are not run again unless they are named, so a run can be stopped and taken up.
A class passes only if it passes every step. One with no block, or no width inside one, does not.
"""

import argparse
import itertools
import json
import re
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import keras
import numpy as np
from small_backbones import CLASSES, build

import regraft
from regraft import EditError, Editor, Report

_LISTED_BLOCK = re.compile(r"(layer|block)s?_?\d+$")
_INNER_WIDTH = re.compile(r"intermediate_(dim|size)$|(mlp|ffn)_(dim|ratio)$|expansion(_factor)?$|^exp\w*_ratio$")
_CONVOLUTIONS = (keras.layers.Conv2D, keras.layers.SeparableConv2D)
_MOST_TRIED = 4


class NoMeans(Exception):
    """The model has nothing for a step to act on."""


def survive(model: Any, x: Any, folder: Path) -> Iterator[str]:
    """Yields each step as it begins, and raises if one goes wrong. It changes the model's weights."""
    random = np.random.default_rng(0)
    for weight in model.trainable_weights:  # Those that start at zero would hide a fault.
        weight.assign(weight + random.normal(0, 0.05, weight.shape).astype(weight.dtype))
    wanted = _outputs(model, x)

    yield "open"
    editor = Editor(model, seed=0)
    _require(type(editor.model) is type(model), "the model is of another class")
    weights = editor.model.get_weights()
    _require(_equal(_outputs(editor.model, x), wanted), "the outputs differ")
    loss = keras.tree.map_structure(lambda each: "mse" if "float" in each.dtype else None, model.output)
    if type(model).compute_loss is not keras.Model.compute_loss:  # It makes one pair of labels and outputs.
        loss = "mse"
    editor.compile(keras.optimizers.SGD(0.01), loss, run_eagerly=True)
    rows = len(keras.tree.flatten(x)[0])
    labels = [np.zeros((rows, *each.shape[1:]), each.dtype) for each in wanted]
    editor.data = x, keras.tree.pack_sequence_as(model.output, labels)

    yield "drop a block"
    report = _drop_a_block(editor)
    _require(report.params_after < report.params_before and not report.new, f"weights were lost:\n{report}")
    dropped = _outputs(editor.model, x)
    _require(not _equal(dropped, wanted), "the outputs are as they were")

    yield "widen"
    report, path, setting, width = _widen(editor)
    _require(report.params_after > report.params_before and not report.new, f"weights were lost:\n{report}")
    for now, then in zip(_outputs(editor.model, x), dropped, strict=True):
        _require(np.abs(1.0 * now - then).max() <= 1e-4 * np.abs(then).max(), f"the outputs differ:\n{report}")

    yield "narrow"
    report = editor.update(path, **{setting: type(width)(width / 2)})
    _require(report.params_after < report.params_before and not report.new, f"weights were lost:\n{report}")
    edited = _outputs(editor.model, x)

    yield "undo"
    for _ in range(3):
        editor.undo()
    _require(_equal(editor.model.get_weights(), weights), "the weights differ")
    _require(_equal(_outputs(editor.model, x), wanted), "the outputs differ")
    for _ in range(3):
        editor.redo()

    yield "train"
    editor.fit(verbose=0)
    trained = _outputs(editor.model, x)
    _require(not _equal(trained, edited), "the outputs are as they were")

    yield "workspace"
    editor.save(folder / "model.regraft")
    loaded = regraft.load(folder / "model.regraft").model
    _require(type(loaded) is type(model), "the model is of another class")
    _require(_equal(loaded.get_weights(), editor.model.get_weights()), "the weights differ")
    _require(_equal(_outputs(loaded, x), trained), "the outputs differ")


def _drop_a_block(editor: Editor) -> Report:
    """The first that can go, of a few. One that gives the others something, such as a position bias, may not."""
    errors = []
    for names in itertools.islice(_blocks(editor), _MOST_TRIED):
        try:
            return editor.remove(*names)
        except EditError as error:
            errors.append(error)
    raise errors[0] if errors else NoMeans("it has no repeated block, and no branch beside a skip connection")


def _blocks(editor: Editor) -> Iterator[list[str]]:
    """Repeated layers that hold others and keep the shape, then those within a layer, then branches."""
    layers, paths = dict(_layers(editor.model)), editor.layers
    holders = [path for path in paths if any(each.startswith(f"{path}/") for each in paths)]
    kinds = Counter(type(layers[path]) for path in holders if path in layers)
    in_graph = [
        path for path in holders if path in layers and kinds[type(layers[path])] > 1 and _keeps_shape(layers[path])
    ]
    listed = [path for path in holders if path not in layers and _LISTED_BLOCK.search(path)]
    for found in (in_graph, listed):
        yield from ([path] for path in [*found[1:], *found[:1]])
    yield from _branches(editor.model)


def _keeps_shape(layer: Any) -> bool:
    return any(each.shape == keras.tree.flatten(layer.output)[0].shape for each in keras.tree.flatten(layer.input))


def _widen(editor: Editor) -> tuple[Report, str, str, Any]:
    """Some layers take a width that they do not use."""
    for path, setting, width in itertools.islice(_inner_widths(editor.model), _MOST_TRIED):
        report = editor.update(path, **{setting: width * 2})
        if report.params_after != report.params_before:
            return report, path, setting, width
        editor.undo()
    raise NoMeans("no block has a setting for its inner width")


def _inner_widths(model: Any) -> Iterator[tuple[str, str, Any]]:
    """A block's settings for its inner width, then the filters of the first of a branch's convolutions."""
    layers = dict(_layers(model))
    for path, layer in layers.items():
        settings = {}
        with suppress(TypeError):  # Swin's layers cannot write a class that they were given.
            settings = {} if isinstance(layer, keras.Function) or not layer.weights else layer.get_config()
        for name, value in settings.items():
            if _INNER_WIDTH.search(name) and isinstance(value, int | float) and value > 1:
                yield path, name, value
    for branch in _branches(model):
        found = [path for path in branch if isinstance(layers.get(path), _CONVOLUTIONS)]
        if len(found) > 1:
            yield found[0], "filters", layers[found[0]].filters


def _layers(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for layer in (each for each in model.operations if isinstance(each, keras.Layer)):
        yield prefix + layer.name, layer
        if isinstance(layer, keras.Function):
            yield from _layers(layer, f"{prefix}{layer.name}/")


def _branches(model: Any, prefix: str = "") -> Iterator[list[str]]:
    """Each chain of layers that a skip connection goes round, with its merge. They are a plain network's blocks."""
    sources = {id(each.output): each for each in model.operations}
    for merge in model.operations:
        if isinstance(merge, keras.Function):
            yield from _branches(merge, f"{prefix}{merge.name}/")
        elif type(merge).__name__ in ("Add", "Concatenate") and len(ends := keras.tree.flatten(merge.input)) == 2:
            for skip, tensor in (ends, ends[::-1]):
                chain = [merge]
                while tensor is not skip and id(tensor) in sources and sources[id(tensor)] not in chain:
                    chain.insert(0, sources[id(tensor)])
                    tensor = next(iter(keras.tree.flatten(chain[0].input)), None)
                if tensor is skip and sum(bool(getattr(each, "weights", ())) for each in chain) > 1:
                    yield [prefix + each.name for each in chain]


def _outputs(model: Any, x: Any) -> list[Any]:
    outputs = [keras.ops.convert_to_numpy(each) for each in keras.tree.flatten(model(x, training=False))]
    _require(all(np.isfinite(each).all() for each in outputs), "the outputs are not finite")
    return outputs


def _equal(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(np.array_equal, these, those))


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def outcome_of(name: str) -> dict[str, str]:
    """The first step that failed and why, or nothing."""
    step = "build"
    try:
        keras.utils.set_random_seed(0)
        model, x = build(name)
        _outputs(model, x)
        with tempfile.TemporaryDirectory() as folder:
            for step in survive(model, x, Path(folder)):  # noqa: B007 - it names the step that raises
                pass
    except Exception as error:
        why = " ".join(str(error).split())[:600]
        return {"step": step, "why": f"{'no means' if isinstance(error, NoMeans) else type(error).__name__}: {why}"}
    return {}


def summary(results: dict[str, dict[str, str]]) -> str:
    stopped = {name: each.get("step") for name, each in results.items()}
    built = [name for name in results if stopped[name] != "build"]
    counts = {
        "open": sum(stopped[name] != "open" for name in built),
        "pass every step": sum(not stopped[name] for name in built),
    }
    lines = [f"{len(results)} of {len(CLASSES)} classes were run, and {len(built)} of those were built small."]
    lines += [f"{count} {what} ({count / max(len(built), 1):.0%})." for what, count in counts.items()]
    for step in dict.fromkeys(filter(None, stopped.values())):
        lines.append(f'Stopped at "{step}": {", ".join(name for name in results if stopped[name] == step)}.')
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help="such as GPT2; by default all")
    parser.add_argument("--results", type=Path, help="a JSON file that keeps each outcome")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="begin no class after this long")
    options = parser.parse_args()
    if unknown := set(options.names) - CLASSES.keys():
        parser.error(f"there is no {', '.join(sorted(unknown))}. Choose from {', '.join(CLASSES)}.")
    warnings.simplefilter("ignore")
    results = json.loads(options.results.read_bytes()) if options.results and options.results.exists() else {}
    start = time.monotonic()
    for name in options.names or [name for name in CLASSES if name not in results]:
        if (began := time.monotonic()) - start > options.seconds:
            break
        outcome = results[name] = outcome_of(name)
        print(f"{name:24}{time.monotonic() - began:5.1f} s  {': '.join(outcome.values()) or 'passes'}", flush=True)
        if options.results:
            options.results.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(summary(results))


if __name__ == "__main__":
    main()
