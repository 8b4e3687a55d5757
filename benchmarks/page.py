"""The widget in a real JupyterLab: `python benchmarks/page.py [paint clicks live_clicks panning huge training]`.

It needs the test extra and Chromium, and exits non-zero if a target is missed.
"""

import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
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


def timed_click(notebook: Any, target: Any, request: str | None = None) -> tuple[float, float]:
    """From the click to the frame after the graph first changes, and to the one after the answer to its `request`."""
    notebook.page.wait_for_timeout(400)  # A quick hand's pause.
    notebook.page.evaluate("type => void bench.timeClick(type)", request)
    target.click()
    first, answered = notebook.page.wait_for_function("bench.click", timeout=60_000, polling=100).json_value()
    return first, answered


def paint(notebook: Any) -> None:
    times = [show(notebook, "keras.applications.DenseNet201(weights=None)")[1] for _ in range(3)]
    report("first paint of DenseNet201, worst of 3", f"{max(times):.0f} ms", max(times) <= 1000)
    unfolded, _ = timed_click(notebook, notebook.view().button("Unfold all"))
    report("  then unfolding all 709 layers", f"{unfolded:.0f} ms")


def clicks(notebook: Any) -> None:
    view, _ = show(notebook, "keras.applications.ResNet50(weights=None)")
    report_clicks("ResNet50 with no data", click_through(notebook, view, (1, 2), lambda: None))


def live_clicks(notebook: Any) -> None:
    """Each click but Undo comes during a step. Undo follows an edit at once, and so comes while that is compiled."""
    view, _ = show(notebook, "*resnet_and_data()")

    def until_it_steps() -> None:
        expect(view.root.get_by_text("Compiling…")).to_have_count(0, timeout=300_000)
        expect(view.root.locator(".regraft-status")).to_contain_text("loss", timeout=300_000)

    view.button("Train").click()
    until_it_steps()
    report_clicks("ResNet50 while it trains", click_through(notebook, view, (1,), until_it_steps))
    view.button("Stop").click()
    view.expect_state("idle")


def click_through(
    notebook: Any, view: Any, parts: tuple[int, ...], after_undo: Callable[[], None]
) -> dict[str, list[tuple[float, float]]]:
    """In each block, it clicks a convolution, which opens the largest panel, and makes and undoes two edits."""
    times: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def edit_and_undo(button: str, request: str) -> None:
        times[request].append(timed_click(notebook, view.button(button), request))
        times["undo"].append(timed_click(notebook, view.button("Undo"), "undo"))
        after_undo()

    for stage, count in enumerate((3, 4, 6, 3), 2):
        for block, part in product(range(1, count + 1), parts):
            name = f"conv{stage}_block{block}_{part}"
            find(notebook, f"{name}_bn")
            times["select, with its panel"].append(timed_click(notebook, view.layer(f"{name}_conv"), "select"))
            edit_and_undo("Freeze", "freeze")
            times["select"].append(timed_click(notebook, view.layer(f"{name}_relu"), "select"))
            edit_and_undo("Delete", "remove")
            fold = view.button("Fold all" if view.button("Fold all").count() else "Unfold all")
            times["fold"].append(timed_click(notebook, fold))
    return times


def report_clicks(model: str, times: dict[str, list[tuple[float, float]]]) -> None:
    def worst(each: Sequence[float]) -> float:
        return statistics.quantiles(each, n=20, method="inclusive")[-1]

    print(f"click on {model}: median and 95th percentile")
    for kind, each in times.items():
        first, answered = zip(*each, strict=True)
        figure = f"repaint {statistics.median(first):.0f} and {worst(first):.0f} ms"
        if kind != "fold":
            figure += f", confirmed {statistics.median(answered):.0f} and {worst(answered):.0f} ms"
        report(f"  {kind}, {len(each)} times", figure, worst(first) <= 100)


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
        f"{timed_click(notebook, view.root.get_by_role('listbox').get_by_role('option').first)[0]:.0f} ms",
    )
    report("  removing it", f"{timed_click(notebook, view.button('Delete'), 'remove')[1]:.0f} ms")
    report("  the kernel has 4,999 left", "", notebook.value("len(editor.layers)") == 4999)
    report("  unfolding all", f"{timed_click(notebook, view.button('Unfold all'))[0]:.0f} ms")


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


PARTS: dict[str, Callable[[Any], None]] = {
    part.__name__: part for part in (paint, clicks, live_clicks, panning, huge, training)
}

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
