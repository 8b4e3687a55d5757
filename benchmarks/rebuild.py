"""Removing a layer from a 100M-parameter MLP: regraft against the stock rebuild, in one run.

Run it with `python benchmarks/rebuild.py`. It needs about 3 GiB of memory, and fails if a target is missed.
"""

import gc
import platform
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import keras
import psutil

from regraft import Editor

WIDTH, HIDDEN = 4096, 6
TIMES_FASTER, PEAK_SHARE = 100, 0.05
MIB = 2**20


def mlp() -> keras.Model:
    hidden = [keras.layers.Dense(WIDTH, activation="relu", name=f"hidden_{number}") for number in range(HIDDEN)]
    return keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(10, name="out")])


def stock_remove(model: keras.Model, name: str) -> keras.Model:
    config = model.get_config()
    config["layers"] = [layer for layer in config["layers"] if layer["config"]["name"] != name]
    rebuilt = keras.Sequential.from_config(config)
    rebuilt.set_weights([weight for layer in model.layers if layer.name != name for weight in layer.get_weights()])
    return rebuilt


def regraft_remove(editor: Editor, name: str) -> keras.Model:
    editor.remove(name)
    return editor.model


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result  # Freeing it is not part of the wait.
    return elapsed


def peak_growth(work: Callable[[], object]) -> int:
    """How far the process's resident memory rose: the kernel's own high-water mark on Linux, else sampled."""
    gc.collect()
    process = psutil.Process()
    before = peak = process.memory_info().rss
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
        work()
        status = Path("/proc/self/status").read_text(encoding="ascii")
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 - before
    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        peak = max(peak, process.memory_info().rss)
        time.sleep(0.0005)
    return peak - before


def main() -> None:
    model = mlp()
    editor = Editor(model)
    size = editor.memory().live_bytes
    print(f"{model.count_params():,} parameters, {size / MIB:.0f} MiB, on {editor.memory().device}")
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, {platform.machine()}, {psutil.cpu_count()} cores")

    # The editor's very first edit, before the stock rebuild has left free memory in the process to hide growth in.
    growth = peak_growth(partial(regraft_remove, editor, "hidden_0"))
    editor.undo()
    stock_growth = peak_growth(partial(stock_remove, model, "hidden_0"))

    ours, stock = [], []
    for name in (f"hidden_{number}" for number in range(1, HIDDEN)):  # Each edit is new to the editor.
        stock.append(seconds(partial(stock_remove, model, name)))
        ours.append(seconds(partial(regraft_remove, editor, name)))
        editor.undo()

    for label, times, grown in (("stock", stock, stock_growth), ("regraft", ours, growth)):
        middle, low, high = (1000 * pick(times) for pick in (statistics.median, min, max))
        print(f"{label:8} {middle:7.1f} ms ({low:.1f} to {high:.1f}), peak memory +{grown / MIB:.1f} MiB")
    ratio = statistics.median(stock) / statistics.median(ours)
    print(f"{ratio:.0f} times faster (target: {TIMES_FASTER} or more)")
    print(f"peak memory grew by {growth / size:.2%} of the weights (target: under {PEAK_SHARE:.0%})")
    if ratio < TIMES_FASTER or growth >= PEAK_SHARE * size:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
