"""What `shrink` keeps of two convolutional networks, beside an even cut and Torch-Pruning, and how long it takes.

    python benchmarks/budget.py [cnn] [edits] [teacher] [litert] [resnet] [time] [--keep FOLDER]

It needs regraft[hub,benchmarks] and downloads one model. Trained weights are kept in the folder, if one is given. The
exit status is the number of targets that are missed.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers
from networks import Data, residual_stages, whole_fashion
from timing import Targets, seconds

from regraft import Editor

RESNET = "hf://timm/resnet18.a1_in1k"
RATE = 3e-3
BATCH, EPOCHS, SIDE, HEAD_ROWS, RESNET_TEST_ROWS, TURNS = 128, 4, 96, 6000, 3000, 3


def compiled(model: Any, rate: float = 1e-3, steps: int = 0) -> Any:
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps) if steps else rate)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def trained_cnn(data: Data, folder: Path) -> keras.Model:
    keras.utils.set_random_seed(0)
    model, path = residual_stages(), folder / "cnn.weights.h5"
    if not path.exists():
        steps = EPOCHS * -(-len(data.train[0]) // BATCH)
        compiled(model, RATE, steps).fit(*data.train, BATCH, EPOCHS, verbose=0)
        model.save_weights(path)
    (model := residual_stages()).load_weights(path)
    return compiled(model)


def resnet_with_head(folder: Path) -> tuple[keras.Model, Data]:
    """The backbone is as it was published. The images are enlarged, and scaled as ImageNet's were."""
    from keras_hub.models import Backbone
    from sklearn.linear_model import LogisticRegression

    def enlarged(part: tuple[Any, Any], rows: int) -> tuple[Any, Any]:
        grey = keras.ops.convert_to_numpy(keras.ops.image.resize(part[0][:rows], (SIDE, SIDE)))
        return (grey - np.float32([0.485, 0.456, 0.406])) / np.float32([0.229, 0.224, 0.225]), part[1][:rows]

    data = Data(*map(enlarged, whole_fashion(), (HEAD_ROWS, RESNET_TEST_ROWS)))
    backbone = Backbone.from_preset(RESNET, image_shape=(SIDE, SIDE, 3))
    features, head = layers.GlobalAveragePooling2D()(backbone.output), layers.Dense(10, "softmax", name="out")
    model, path = keras.Model(backbone.input, head(features)), folder / "head.npz"
    if not path.exists():
        x = keras.Model(backbone.input, features).predict(data.train[0], BATCH, verbose=0)
        fit = LogisticRegression(C=0.05, max_iter=1000).fit(x, data.train[1])
        np.savez(path, fit.coef_.T, fit.intercept_)
    head.set_weights(list(np.load(path).values()))
    return compiled(model), data


def accuracy(outputs: Any, labels: Any) -> float:
    return 100 * float(np.mean(outputs.argmax(axis=1) == labels))


def accuracy_of(editor: Editor, data: Data) -> float:
    return accuracy(editor.model.predict(data.held_out[0], BATCH, verbose=0), data.held_out[1])


def cut_evenly(editor: Editor, share: float) -> None:
    """By the largest factor, in hundredths, that meets the budget."""
    sizes = Editor(editor.model, repair=False)
    for factor in np.arange(np.ceil(100 * share**0.5) + 1, 0, -1) / 100:
        report = sizes.scale(factor)
        if report.flops_after <= share * report.flops_before:
            break
        sizes.undo()
    editor.scale(factor)


def losses(model: keras.Model, data: Data, share: float) -> dict[str, float]:
    """The points of accuracy that each way of cutting loses."""
    from torch_pruners import SameNetwork, pruned

    editor, network = Editor(model, data.train, seed=0), SameNetwork(model)
    expected = model.predict(data.held_out[0], BATCH, verbose=0)
    logits = network.logits(data.held_out[0][:BATCH])
    np.testing.assert_allclose(keras.ops.convert_to_numpy(keras.ops.softmax(logits)), expected[:BATCH], atol=1e-3)
    original, found = accuracy(expected, data.held_out[1]), {}
    print(f"  {'unedited':38}{original:6.2f}%")

    def show(name: str, outputs: Any, size: str = "") -> None:
        found[name] = original - accuracy(outputs, data.held_out[1])
        agrees = accuracy(outputs, expected.argmax(axis=1))
        print(f"  {name:38}{original - found[name]:6.2f}%, agrees on {agrees:5.1f}%{size}", flush=True)

    for name, cut in {"shrink": lambda: editor.shrink(flops=share), "even": lambda: cut_evenly(editor, share)}.items():
        cut()
        report = editor.last_report
        size = f", {report.flops_after / report.flops_before:.1%} of the FLOPs, {report.params_after:,} parameters"
        show(name, editor.model.predict(data.held_out[0], BATCH, verbose=0), size)
        editor.undo()
    for importance in ("Magnitude", "Taylor"):
        for is_global in (False, True):
            name = f"Torch-Pruning, {importance}, {'global' if is_global else 'by layer'}"
            show(name, pruned(network, data.train, importance, is_global, share).logits(data.held_out[0]))
    return found


def cnn(targets: Targets, folder: Path) -> None:
    print("The residual CNN at half its FLOPs")
    lost = losses(trained_cnn(data := whole_fashion(), folder), data, 0.5)
    peer = min(points for name, points in lost.items() if name.startswith("Torch"))
    targets.at_most("points lost", lost["shrink"], 1)
    targets.at_most("points lost, less those of the even cut", lost["shrink"] - lost["even"], -0.01)
    targets.at_most("points lost, over those of Torch-Pruning's best", lost["shrink"] / peer, 1 / 3)


def edits(targets: Targets, folder: Path) -> None:
    print("Other edits of the residual CNN")
    editor = Editor(trained_cnn(data := whole_fashion(), folder), data.train, seed=0)
    expected = editor.predict(data.held_out[0])
    names = ("stem", "block_1_1_a", "block_2_1_a", "block_2_1_b", "block_3_1_a")
    widths = {name: editor.model.get_layer(name).filters * 5 // 8 for name in names}
    found = {}
    for way, order in {"in one batch": names, "one by one": names, "one by one, from the last": names[::-1]}.items():
        with editor.fork() as fork:
            with fork.batch() if way == "in one batch" else contextlib.nullcontext():
                for name in order:
                    fork.update(name, filters=widths[name])
            found[way] = accuracy_of(fork, data)
        print(f"  five narrowings {way}: {found[way]:.2f}%", flush=True)
    targets.at_most("points lost by going one by one", found.pop("in one batch") - min(found.values()), 0.2)
    editor.remove(*editor.find(type="BatchNormalization"))
    difference = np.abs(editor.predict(data.held_out[0]) - expected).max()
    targets.at_most("largest change of a probability with every BatchNormalization removed", difference, 1e-4)


def resnet(targets: Targets, folder: Path) -> None:
    print("ResNet-18 with a new head, at 70% of its FLOPs")
    targets.at_most("points lost", losses(*resnet_with_head(folder), 0.7)["shrink"], 2)


def teacher(targets: Targets, folder: Path) -> None:
    print("One epoch after halving the residual CNN's FLOPs")
    editor = Editor(trained_cnn(data := whole_fashion(), folder), data.train, batch_size=BATCH, seed=0)
    original, before = accuracy_of(editor, data), editor.fork()
    editor.shrink(flops=0.5)
    editor.learning_rate = keras.optimizers.schedules.CosineDecay(RATE, -(-len(data.train[0]) // BATCH))
    means = {}
    for name, options in {"with the teacher": {"teacher": before}, "without": {}}.items():
        found = []
        for seed in range(TURNS):
            with editor.fork(seed=seed) as fork:
                fork.fit(verbose=0, **options)
                found.append(accuracy_of(fork, data))
        means[name] = statistics.mean(found)
        print(f"  {name}: {means[name]:.2f}% ({min(found):.2f} to {max(found):.2f}), of {original:.2f}%", flush=True)
    targets.at_most("points lost", original - means["with the teacher"], 0.2)


def litert(targets: Targets, folder: Path) -> None:
    print("The residual CNN in LiteRT")
    whole = Editor(trained_cnn(data := whole_fashion(), folder), data.train, seed=0)
    (half := whole.fork()).shrink(flops=0.5)
    cases = {
        f"{name}, {kind}": (editor, options)
        for kind, options in {"float32": {}, "int8": {"quantize": "int8"}}.items()
        for name, editor in {"unedited": whole, "half the FLOPs": half}.items()
    }
    with tempfile.TemporaryDirectory() as out:
        turns = [
            {name: editor.export(Path(out) / "model.tflite", **options) for name, (editor, options) in cases.items()}
            for _ in range(TURNS)
        ]
    times = {name: statistics.median(turn[name].milliseconds_per_row for turn in turns) for name in cases}
    for name, time in times.items():
        print(f"  {name:26}{1000 * time:7.1f} µs a row, {turns[0][name].size:9,} bytes")
    targets.at_most("time at half the FLOPs", times["half the FLOPs, float32"] / times["unedited, float32"], 0.99)


def steps_for_shrink(model: keras.Model, data: Data, share: float, turns: int) -> tuple[float, float]:
    """Its seconds, and those of a compiled step of stock Keras on 32 rows. The two take turns."""
    editor, batch = Editor(model, data.train, seed=0), [part[:32] for part in data.train]
    model.train_on_batch(*batch)
    steps, shrinks = [], []
    for _ in range(turns):
        steps += [seconds(lambda: [model.train_on_batch(*batch) for _ in range(10)]) / 10]
        shrinks += [seconds(lambda: editor.shrink(flops=share))]
        editor.undo()
    return statistics.median(shrinks), statistics.median(steps)


def time(targets: Targets, folder: Path) -> None:
    print("The time that shrink takes")
    data, per_block = whole_fashion(), {}
    cases: dict[str, Callable[[], tuple[float, float]]] = {
        "the residual CNN": lambda: steps_for_shrink(trained_cnn(data, folder), data, 0.5, TURNS),
        "ResNet-18": lambda: steps_for_shrink(*resnet_with_head(folder), 0.7, 1),
    }
    for name, measure in cases.items():
        taken, step = measure()
        targets.at_most(f"{name}, {taken:.1f} s, in training steps", taken / step, 200)
    for blocks in (1, 2, 4, 8):  # Untrained, which makes no difference to the time.
        taken, step = steps_for_shrink(compiled(residual_stages(blocks)), data, 0.5, 1)
        per_block[blocks] = taken / blocks
        print(f"  {3 * blocks:2} blocks: {taken:5.1f} s, {taken / step:.0f} steps", flush=True)
    targets.at_most("time for each of 24 blocks, over that for each of 3", per_block[8] / per_block[1], 1.1)


PARTS = {part.__name__: part for part in (cnn, edits, teacher, litert, resnet, time)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(PARTS))
    parser.add_argument("--keep", type=Path)
    arguments, targets = parser.parse_args(), Targets()
    keras.config.disable_interactive_logging()
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.parts or PARTS:
            PARTS[name](targets, arguments.keep or Path(folder))
    return targets.missed


if __name__ == "__main__":
    sys.exit(main())
