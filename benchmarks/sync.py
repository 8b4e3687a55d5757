"""Updating a 10M-parameter target network: `regraft.sync` against the trip through NumPy, in one run.

Run it with `python benchmarks/sync.py`. It fails if a target is missed. The speed target is TensorFlow's.
"""

import gc
import platform
import statistics
import sys
import time
from collections.abc import Callable

import keras
import psutil

import regraft

TIMES_FASTER, SLOWDOWN, GROWTH_MIB = 10, 1.25, 2
CALLS, TAU, MIB = 10_000, 0.005, 2**20


def mlp(width: int) -> keras.Model:
    return keras.Sequential([keras.Input((width,)), *(keras.layers.Dense(width, "relu") for _ in range(10))])


def median_ms(work: Callable[[], object], target: keras.Model, calls: int, before: Callable[[], object]) -> float:
    times = []
    for _ in range(calls):
        before()
        start = time.perf_counter()
        work()
        keras.ops.convert_to_numpy(target.weights[-1])  # Waits for a device that works in the background.
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def compare(source: keras.Model, target: keras.Model) -> float:
    """Prints each way's times, and returns the worst ratio for a whole copy."""
    editors = regraft.Editor(source, copy=False), regraft.Editor(target, copy=False)

    def train() -> None:
        for weight in source.weights:
            weight.assign(weight * 1.0001)

    def stock_blend() -> None:
        pairs = zip(source.get_weights(), target.get_weights(), strict=True)
        target.set_weights([TAU * new + (1 - TAU) * old for new, old in pairs])

    ratios = []
    for tau, stock in ((1.0, lambda: target.set_weights(source.get_weights())), (TAU, stock_blend)):
        theirs = median_ms(stock, target, 21, train)
        for label, pair in (("models", (source, target)), ("editors", editors)):
            ours = median_ms(lambda pair=pair, tau=tau: regraft.sync(*pair, tau), target, 21, train)
            print(f"tau={tau:<6} {label:8} {ours:6.2f} ms, NumPy {theirs:6.2f} ms: {theirs / ours:.1f} times faster")
            ratios += [theirs / ours] * (tau == 1)
    return min(ratios)


def endure() -> tuple[float, float]:
    """How much slower the last calls are than the first, and the growth in MiB. Small weights hide no overhead."""
    source, target = regraft.Editor(mlp(8)), regraft.Editor(mlp(8))
    taus = (1 / (2 + call) for call in range(2 * CALLS))

    def measure(calls: int) -> tuple[float, int]:
        took = median_ms(lambda: regraft.sync(source, target, next(taus)), target.model, calls, lambda: None)
        gc.collect()
        return took, psutil.Process().memory_info().rss

    measure(9)
    early, _, late = measure(200), measure(CALLS - 209), measure(200)
    growth = (late[1] - early[1]) / MIB
    print(f"with a new tau each time: call 10 {early[0]:.3f} ms, call {CALLS:,} {late[0]:.3f} ms, {growth:+.1f} MiB")
    return late[0] / early[0], growth


def main() -> None:
    source, target = mlp(1000), mlp(1000)
    print(f"{source.count_params():,} parameters")
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, {platform.machine()}, {psutil.cpu_count()} cores")
    ratio = compare(source, target)
    slowdown, growth = endure()
    print(f"targets: {TIMES_FASTER} times faster at tau=1; then under {SLOWDOWN} times the time, and {GROWTH_MIB} MiB")
    if (ratio < TIMES_FASTER and keras.backend.backend() == "tensorflow") or slowdown > SLOWDOWN or growth > GROWTH_MIB:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
