"""Clocks and memory gauges, and the verdict on a target."""

import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

MIB = 2**20


def seconds(work: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    result = work()
    elapsed = time.perf_counter() - start
    del result  # Freeing it is not part of the wait.
    return elapsed


def resident() -> int:
    gc.collect()
    return psutil.Process().memory_info().rss


def peak_growth(work: Callable[[], object]) -> int:
    """How far the process's resident memory rose: the kernel's own high-water mark on Linux, else sampled."""
    before = peak = resident()
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5", encoding="ascii")
        work()
        status = Path("/proc/self/status").read_text(encoding="ascii")
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 - before
    worker = threading.Thread(target=work)
    worker.start()
    while worker.is_alive():
        peak = max(peak, psutil.Process().memory_info().rss)
        time.sleep(0.0005)
    return peak - before


def show_medians(title: str, times: Mapping[str, Sequence[float]]) -> dict[str, float]:
    print(title)
    for label, each in times.items():
        middle, low, high = (1000 * pick(each) for pick in (statistics.median, min, max))
        print(f"  {label:26}{middle:10,.1f} ms ({low:,.1f} to {high:,.1f})", flush=True)
    return {label: statistics.median(each) for label, each in times.items()}


class Targets:
    def __init__(self) -> None:
        self.missed = 0

    def at_least(self, what: str, value: float, target: float) -> None:
        self._judge(f"{what}: {value:.3g} (target: {target:g} or more)", value >= target)

    def at_most(self, what: str, value: float, target: float) -> None:
        self._judge(f"{what}: {value:.3g} (target: {target:g} or less)", value <= target)

    def _judge(self, text: str, is_met: bool) -> None:
        print(f"  {'met   ' if is_met else 'MISSED'} {text}", flush=True)
        self.missed += not is_met
