"""Whether edits stay on the device. Run it with `python benchmarks/gpu_check.py`, on any backend and device.

Across a series of edits it checks that kept weights keep their buffers, that no weight crosses to the host, and that
memory returns to its level. It then makes the same edits through NumPy, where each check must fail. On TensorFlow it
also looks up each operation on a whole weight among the kernels for a GPU, which needs none. It exits with 1 if a check
fails or its control does not.
"""

import argparse
import gc
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import probes

from regraft import Editor, sync
from regraft.backend import backend
from regraft.insight.layer_views import spread_of
from regraft.model.internals import state_of, store_value
from regraft.model.variables import SnapshotValue, all_within_range, checksums, copy_of, distance

MIB = 2**20
HIDDEN, ROWS = 6, 256
SHARE = 0.01  # Of the weights' bytes. One hidden kernel is a sixth of them.
FLOATS = ("float16", "bfloat16", "float32", "float64")
OTHER_DTYPES = ("int8", "uint8", "uint32", "int64", "bool")  # TensorFlow keeps an int32 variable on the host anyway.

Plan = dict[str, int]
"""The hidden layers' widths, by name."""


def mlp(plan: Plan, inputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(units, activation="relu", name=name) for name, units in plan.items()]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(10, name="out")])


@dataclass(frozen=True)
class Edit:
    label: str
    make: Callable[[Editor], Any]
    plan: Plan


def series(width: int) -> list[Edit]:
    """It ends with the architecture that it began with."""
    whole = {f"hidden_{number}": width for number in range(HIDDEN)}
    shorter = {name: units for name, units in whole.items() if name != "hidden_2"}

    def insert(editor: Editor) -> Any:
        return editor.insert(keras.layers.Dense(width, activation="relu", name="hidden_2"), after="hidden_1")

    return [
        Edit("remove a layer", lambda editor: editor.remove("hidden_2"), shorter),
        Edit("insert a layer", insert, whole),
        Edit("widen", lambda editor: editor.update("hidden_4", units=2 * width), whole | {"hidden_4": 2 * width}),
        Edit("narrow", lambda editor: editor.update("hidden_4", units=width), whole),
        Edit("freeze", lambda editor: editor.freeze("hidden_0"), whole),
        Edit("unfreeze", lambda editor: editor.unfreeze("hidden_0"), whole),
    ]


def by_path(model: keras.Model) -> dict[str, Any]:
    return {f"{layer.name}/{weight.name}": weight for layer in model.layers for weight in layer.weights}


class Regraft:
    def __init__(self, model: keras.Model, data: Any, cache_bytes: int | None = None) -> None:
        self.editor, self._data = Editor(model, data, batch_size=ROWS, cache_bytes=cache_bytes, seed=0), data

    @property
    def model(self) -> keras.Model:
        return self.editor.model

    def use_data(self, refits: bool) -> None:
        self.editor.data = self._data if refits else None

    def edit(self, edit: Edit) -> list[str]:
        """Returns the paths of the weights that it kept."""
        return list(edit.make(self.editor).kept)

    def variables(self) -> dict[tuple[str, str], Any]:
        """Weights and the optimizer's slots, by the weight's path."""
        weights = by_path(self.model)
        paths = {id(weight): path for path, weight in weights.items()}
        slots = {(paths[id(its)], key): slot for its, key, slot in state_of(self.editor.optimizer) if its is not None}
        return {(path, ""): weight for path, weight in weights.items()} | slots

    def train(self) -> None:
        self.use_data(True)
        self.editor.fit(verbose=0)


class RoundTrip:
    """The control: a new model for each edit, filled through NumPy. With `leaks` it holds on to the earlier ones."""

    def __init__(self, model: keras.Model, leaks: bool) -> None:
        self.model, self._leaks, self._earlier = model, leaks, []

    def use_data(self, refits: bool) -> None:
        pass

    def edit(self, edit: Edit) -> list[str]:
        old, self.model, kept = self.model, mlp(edit.plan, self.model.input_shape[1]), []
        theirs = {layer.name: layer for layer in old.layers}
        for layer in self.model.layers:
            if layer.name in theirs and layer.kernel.shape == theirs[layer.name].kernel.shape:
                layer.set_weights(theirs[layer.name].get_weights())
                kept += [f"{layer.name}/{weight.name}" for weight in layer.weights]
        self._earlier += [old] * self._leaks
        return kept

    def variables(self) -> dict[tuple[str, str], Any]:
        return {(path, ""): weight for path, weight in by_path(self.model).items()}

    def train(self) -> None:
        pass


Subject = Regraft | RoundTrip
Finding = tuple[bool, str]


def weight_bytes(model: keras.Model) -> int:
    return 4 * model.count_params()


def buffers(subject: Subject, edits: list[Edit]) -> Finding:
    same = total = 0
    for edit in edits:
        # The tensors are held, so that no new buffer can be given an old address.
        before = {key: backend.tensor_of(variable) for key, variable in subject.variables().items()}
        kept = subject.edit(edit)
        for key, variable in subject.variables().items():
            if key[0] in kept and key in before:
                same += probes.address(backend.tensor_of(variable)) == probes.address(before[key])
                total += 1
    return 0 < same == total, f"{same} of {total} kept weights and slots have the same address"


def _crossings(subject: Subject, edits: list[Edit], device: str) -> Iterator[tuple[int, bool]]:
    """For each array that reaches the host, its bytes and whether its values are those of weights."""
    for edit in edits:
        values = [np.ravel(each) for each in subject.model.get_weights()]
        with probes.HostWatch(device) as watch:
            subject.edit(edit)
            subject.variables()
        known = np.sort(np.concatenate(values + [np.ravel(each) for each in subject.model.get_weights()]))
        for size, sample in watch.crossings:
            found = known[np.minimum(np.searchsorted(known, sample), len(known) - 1)] == sample
            yield size, len(sample) >= probes.SAMPLE // 2 and bool(found.all())


def host_without_data(subject: Subject, edits: list[Edit], device: str) -> Finding:
    subject.use_data(False)
    crossings = list(_crossings(subject, edits, device))
    size, weights = sum(size for size, _ in crossings), sum(is_weight for _, is_weight in crossings)
    few = size < SHARE * weight_bytes(subject.model) + 1024
    return few and not weights, f"{size / MIB:.2f} MiB reached the host, with {weights} weights among it"


def host_with_data(subject: Subject, edits: list[Edit], device: str) -> Finding:
    """A refit is solved on the host, from activations. So here the values tell, and not the bytes."""
    subject.use_data(True)
    crossings = list(_crossings(subject, edits, device))
    size, weights = sum(size for size, _ in crossings), sum(is_weight for _, is_weight in crossings)
    return not weights, f"{size / MIB:.2f} MiB reached the host, with {weights} weights among it"


def memory(subject: Subject, edits: list[Edit], device: str) -> Finding:
    """The first round is not counted, since libraries take their work space in it."""
    levels = []
    for _ in range(3):
        for edit in edits:
            subject.edit(edit)
        subject.train()
        levels.append(probes.bytes_in_use(device))
    size = weight_bytes(subject.model)
    # A level below the weights' size would mean that the probe does not see them.
    returns = levels[0] >= size and max(levels) - levels[0] < SHARE * size + 1024
    return returns, f"{', '.join(f'{level / MIB:.1f}' for level in levels)} MiB in use after each round"


def use_whole_weights(subject: Regraft, edits: list[Edit]) -> None:
    """All that an editor does with them, and then the steps that those are made of, in each dtype."""
    editor = subject.editor
    subject.use_data(True)
    editor.checkpoint("before")
    for edit in edits:
        subject.edit(edit)
    subject.train()
    editor.checkpoint("after")
    editor.rewind("before")
    sync(editor, editor.fork(), tau=0.5)
    kernel = subject.model.get_layer("hidden_0").kernel
    for dtype in FLOATS + OTHER_DTYPES:
        one = keras.Variable(np.ones((max(kernel.shape[0], 129), kernel.shape[1])), dtype=dtype, trainable=False)
        other, snapshot = copy_of(one), SnapshotValue.of(one)
        snapshot.equals(other)
        distance([(snapshot, snapshot)])
        checksums([one])
        spread_of(backend.read(one))
        backend.gather(backend.read(one), np.arange(kernel.shape[1]), 1)
        for tau in (0.5, 1.0):
            backend.blender(store_value)([one], [other], tau)
        if dtype in FLOATS:
            all_within_range([one])


def gpu_kernels(work: Callable[[], Any], width: int) -> Finding:
    with probes.KernelWatch(width**2 // 2) as watch:
        work()
    found = "; ".join(sorted(watch.faults)) or f"{len(watch.seen)} kinds of operation, all in the GPU's memory"
    return bool(watch.seen) and not watch.faults, found


def kernel_controls(width: int) -> dict[str, Callable[[], Any]]:
    """One has a kernel that works on the host, and the other has none."""
    as_int32, as_int8 = (keras.ops.ones((width, width), dtype) for dtype in ("int32", "int8"))
    return {
        "comparing as int32": lambda: keras.ops.equal(as_int32, as_int32),
        "gathering int8": lambda: keras.ops.take(as_int8, [0], axis=0),
    }


def show(title: str, ours: Finding, controls: dict[str, Finding]) -> bool:
    """Returns whether regraft passed and no control did."""
    print(f"\n{title}\n  {'ok    ' if ours[0] else 'FAILED'}  regraft: {ours[1]}")
    for name, (missed, seen) in controls.items():
        print(f"  {'MISSED' if missed else 'caught'}  {name}: {seen}")
    return ours[0] and not any(missed for missed, _ in controls.values())


def milliseconds(subject: Subject, edits: list[Edit], rounds: int) -> list[float]:
    """Each edit's median, until the new model's weights are ready on the device."""
    subject.use_data(False)
    times: list[list[float]] = [[] for _ in edits]
    for _ in range(rounds):
        for edit, its in zip(edits, times, strict=True):
            gc.collect()
            start = time.perf_counter()
            subject.edit(edit)
            probes.wait_for(subject.model.weights)
            its.append(1000 * (time.perf_counter() - start))
    return list(map(statistics.median, times))


def run(width: int, rounds: int) -> bool:
    keras.utils.set_random_seed(0)
    edits, draw = series(width), np.random.default_rng(0)
    data = draw.normal(size=(ROWS, width)).astype("float32"), draw.integers(0, 10, ROWS)
    model = mlp(edits[-1].plan, width)
    ours = Regraft(model, data)
    ours.train()
    device = ours.editor.memory().device
    print(f"Device: {device} ({probes.device_name(device)})")
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, Python {platform.python_version()}")
    print(f"{model.count_params():,} parameters, {weight_bytes(model) / MIB:.1f} MiB, {len(edits)} edits a round")

    all_well = True
    for title, check, leaks in (
        ("Kept weights keep their buffers", lambda subject: buffers(subject, edits), False),
        ("No weight crosses to the host", lambda subject: host_without_data(subject, edits, device), False),
        ("None crosses in a refit", lambda subject: host_with_data(subject, edits, device), False),
        ("Memory returns to its level", lambda subject: memory(subject, edits, device), True),
    ):
        if leaks:  # With nothing kept on the device for undo, all memory that is not given back is a leak.
            ours.editor.close()
            ours = Regraft(model, data, cache_bytes=0)
        control = f"NumPy round trip{', old models held' * leaks}"
        all_well &= show(title, check(ours), {control: check(RoundTrip(model, leaks))})

    title = "Operations on whole weights have GPU kernels"
    if probes.gpu_kernels():
        found = gpu_kernels(lambda: use_whole_weights(Regraft(model, data), edits), width)
        all_well &= show(
            title, found, {name: gpu_kernels(work, width) for name, work in kernel_controls(width).items()}
        )
    else:
        print(f"\n{title}\n  Not checked. That takes a TensorFlow that was built for CUDA.")

    if rounds:
        timed = Regraft(model, data), RoundTrip(model, leaks=False)
        print(f"\n{f'Median of {rounds}, in ms':20} {'regraft':>9} {'round trip':>11}")
        for edit, *both in zip(edits, *(milliseconds(each, edits, rounds) for each in timed), strict=True):
            print(f"  {edit.label:18} {both[0]:9.1f} {both[1]:11.1f}")
    if device.startswith("cpu"):
        print(
            "\nThis ran on a CPU, where these say less. Nothing crosses a bus: a crossing is a conversion to NumPy, and"
            "\nthe round trip pays for no transfer. Memory is the tensors that Python holds, not an allocator's count."
        )
    print("\nAll checks passed, and each caught its control." if all_well else "\nA check failed.")
    return all_well


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition(" Run")[0])
    parser.add_argument("--device", help='such as "gpu:1"; by default the one that the backend chooses')
    parser.add_argument("--width", type=int, default=2048, help="units in each of the six hidden layers")
    parser.add_argument("--rounds", type=int, default=5, help="how often each edit is timed")
    options = parser.parse_args(arguments)
    if options.width < 128 or options.rounds < 0:
        parser.error("the width must be 128 or more, and the rounds 0 or more")
    with backend.on_device(options.device or backend.default_device()):
        return 0 if run(options.width, options.rounds) else 1


if __name__ == "__main__":
    gc.freeze()  # The many collections then need not walk through all that the imports made.
    sys.exit(main())
