"""The widget in a real JupyterLab: `python benchmarks/page.py [paint clicks panning huge training]`.

It needs the test extra and Chromium, and exits non-zero if a target is missed.
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from playwright.sync_api import expect, sync_playwright

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent / "tests" / "browser"))
from lab import NO_CHROMIUM, find_chromium, jupyterlab, launch, open_notebook  # noqa: E402

SETUP = f"""
import sys
sys.path.insert(0, {str(HERE)!r})
import keras, regraft
from page_kernel import *
editor = None
"""
misses: list[str] = []


def report(what: str, figure: str, met: bool | None = None) -> None:
    print(f"{what:<64}{figure}{'' if met is None else '' if met else '   MISSED'}", flush=True)
    if met is False:
        misses.append(what)


def show(notebook: Any, arguments: str) -> tuple[Any, float]:
    """The view, and the milliseconds from the config's arrival to its first paint."""
    notebook.run("editor and editor.close()")
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.run(f"editor = regraft.Editor({arguments})")
    notebook.page.evaluate("void bench.awaitPaint()")
    notebook.run_cell(0, "editor")
    took = notebook.page.wait_for_function("bench.firstPaint", timeout=60_000).json_value()
    notebook.page.wait_for_timeout(1500)
    return notebook.view(), took


def find(notebook: Any, name: str) -> None:
    view = notebook.view()
    view.field("Find a layer").fill(name)
    notebook.page.keyboard.press("Enter")
    expect(view.layer(name)).to_be_focused()


def timed_click(notebook: Any, target: Any, pause: int = 400) -> float:
    """From the click to the frame after the graph has changed. The pause is that of a quick hand."""
    notebook.page.wait_for_timeout(pause)
    notebook.page.evaluate("void bench.awaitRepaint()")
    target.click()
    return float(notebook.page.wait_for_function("bench.repaint", timeout=60_000).json_value())


def paint(notebook: Any) -> None:
    times = [show(notebook, "keras.applications.DenseNet201(weights=None)")[1] for _ in range(3)]
    report("first paint of DenseNet201, worst of 3", f"{max(times):.0f} ms", max(times) <= 1000)
    unfolded = timed_click(notebook, notebook.view().button("Unfold all"))
    report("  then unfolding all 709 layers", f"{unfolded:.0f} ms")


def clicks(notebook: Any) -> None:
    view, _ = show(notebook, "keras.applications.ResNet50(weights=None)")
    times: dict[str, list[float]] = {kind: [] for kind in ("select", "fold", "freeze", "remove", "undo")}
    blocks = [
        f"conv{stage}_block{block}" for stage, count in enumerate((3, 4, 6, 3), 2) for block in range(1, count + 1)
    ]
    for block in blocks:
        for part in (1, 2):
            find(notebook, f"{block}_{part}_bn")
            times["freeze"].append(timed_click(notebook, view.button("Freeze")))
            times["select"].append(timed_click(notebook, view.layer(f"{block}_{part}_relu")))
            times["remove"].append(timed_click(notebook, view.button("Delete")))
            times["undo"].append(timed_click(notebook, view.button("Undo")))
            times["fold"].append(
                timed_click(notebook, view.button("Fold all" if view.button("Fold all").count() else "Unfold all"))
            )
    for kind, each in times.items():
        worst = statistics.quantiles(each, n=20, method="inclusive")[-1]
        figure = f"median {statistics.median(each):.0f} ms, 95th percentile {worst:.0f} ms"
        report(f"click to repaint on ResNet50, {kind}, {len(each)} times", figure, worst <= 100)


def panning(notebook: Any) -> None:
    show(notebook, "chain(10)")
    small = notebook.page.evaluate("bench.pan(8)")
    view, _ = show(notebook, "keras.applications.DenseNet201(weights=None)")
    view.button("Unfold all").click()
    for label, zooms in (("", 0), (", zoomed out", 4), (", from afar", 8)):
        for _ in range(zooms):
            view.button("Zoom out").click()
        large = notebook.page.evaluate("bench.pan(150)")
        report(
            f"panning DenseNet201 unfolded{label}",
            f"{large:.0f} against {small:.0f} frames a second",
            large >= small / 2,
        )


def huge(notebook: Any) -> None:
    view, took = show(notebook, "residual_tower(5000)")
    report("5,000 layers: first paint", f"{took:.0f} ms")
    view.field("Find a layer").fill("dense_4321")
    report(
        "  finding a layer",
        f"{timed_click(notebook, view.root.get_by_role('listbox').get_by_role('option').first):.0f} ms",
    )
    report("  removing it", f"{timed_click(notebook, view.button('Delete')):.0f} ms")
    report("  the kernel has 4,999 left", "", notebook.value("len(editor.layers)") == 4999)
    report("  unfolding all", f"{timed_click(notebook, view.button('Unfold all')):.0f} ms")


def training(notebook: Any) -> None:
    for name in ("tiny", "mlp", "cnn"):
        notebook.run(f"race = Race({name!r})")
        view, _ = show(notebook, "race.model, race.data, race.validation_data")
        view.layer("first").click()
        view.root.get_by_role("tab", name="Inside").click()
        notebook.run("race.warm_up(editor)")
        notebook.page.evaluate("bench.countMessages()")
        rates = [notebook.value("race.round(editor)") for _ in range(15)]
        ratios = [ours / plain for ours, plain in rates]
        figure = f"{statistics.median(ratios):.0%} (from {min(ratios):.0%} to {max(ratios):.0%})"
        figure += f" of {statistics.median(plain for _, plain in rates):.0f} steps a second"
        report(f"training the {name} model with the widget live", figure, statistics.median(ratios) >= 0.95)
        count, size = notebook.page.evaluate("bench.busiestSecond()")
        report(
            "  its busiest second (the server's limit is 1,000 messages)",
            f"{count} messages, {size / 1000:.0f} KB",
            count <= 100,
        )


PARTS: dict[str, Callable[[Any], None]] = {part.__name__: part for part in (paint, clicks, panning, huge, training)}

if __name__ == "__main__":
    bundle = sum(file.stat().st_size for file in (HERE.parent / "src/regraft/widget/static").glob("widget.*"))
    report("the bundle, script and styles", f"{bundle / 1000:.0f} KB", bundle < 700_000)
    with sync_playwright() as playwright, tempfile.TemporaryDirectory() as folder, jupyterlab(Path(folder)) as lab:
        chromium = find_chromium(playwright) or sys.exit(NO_CHROMIUM)
        with open_notebook(lab, launch(playwright, chromium), 1) as opened:
            opened.page.set_viewport_size({"width": 1440, "height": 1000})
            opened.page.add_init_script(path=HERE.parent / "js" / "bench" / "probe.js")
            opened.page.reload()
            opened.wait_for_kernel()
            opened.run(SETUP)
            for part in sys.argv[1:] or PARTS:
                PARTS[part](opened)
    sys.exit(f"Missed: {'; '.join(misses)}" if misses else 0)
