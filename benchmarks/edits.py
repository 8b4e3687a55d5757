"""What an edit costs, beside the stock rebuild, save and reload, and `clone_model`, in one run.

Run it with `python benchmarks/edits.py [part …]`. It needs matplotlib and 8 GiB, and fails if a target is missed.
"""

import importlib
import os
import platform
import subprocess
import sys

PARTS = {
    **dict.fromkeys(("built", "peak", "traces", "layers", "aging"), "edit_speed"),
    **dict.fromkeys(("steady", "steady_resnet", "steady_wide"), "steady"),
    **dict.fromkeys(("few_widths", "new_widths", "stock_cycles", "freed"), "edit_memory"),
    "round_trip": "round_trip",
}


def run(name: str) -> int:
    import keras
    from timing import Targets

    part, targets = getattr(importlib.import_module(PARTS[name]), name), Targets()
    print(f"\n{name}: {part.__doc__}")
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, {platform.machine()}, {os.cpu_count()} cores")
    part(targets)
    return targets.missed


def main(names: list[str]) -> None:
    if not PARTS.keys() >= set(names):
        sys.exit(f"{__doc__}\nThe parts are {', '.join(PARTS)}.")
    if len(names) == 1:
        sys.exit(1 if run(names[0]) else 0)
    # Each in a process of its own, so that none meets what another has left in memory.
    if failed := [name for name in names or PARTS if subprocess.run([sys.executable, __file__, name]).returncode]:
        sys.exit(f"\nA target was missed, or an error raised, in: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
