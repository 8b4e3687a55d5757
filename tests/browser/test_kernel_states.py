"""What the page shows while the kernel is busy, out of reach or gone, and when messages are lost."""

import random
import re
import secrets
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
from editors import LIKE_COLAB, POINTS, POINTS_LAYERS, SETUP, WITHOUT_SECOND, prepared_notebook_in, show
from lab import jupyterlab, new_page, open_notebook, until
from playwright.sync_api import expect

SESSION = "window.jupyterapp.shell.currentWidget.sessionContext"
# `wire.up` and `wire.down` let messages through, and `wire.cut()` drops the connection until `wire.mend()`.
WIRE = """{
    const [sockets, whole] = [[], { up: true, down: true, open: true }];
    window.wire = {
        ...whole,
        cut() {
            wire.open = false;
            for (const socket of sockets.splice(0)) socket.close(4000);
        },
        mend: () => void Object.assign(wire, whole),
    };
    window.WebSocket = class extends WebSocket {
        constructor(url, protocols) {
            super(wire.open ? url : url.replace("/channels", "/nothing"), protocols);
            if (url.includes("/channels")) sockets.push(this);
            this.addEventListener("message", (event) => wire.down || event.stopImmediatePropagation());
        }
        send(data) {
            if (wire.up) super.send(data);
        }
    };
}"""
# An output looks for its widget for two seconds, by this clock. With `sessionStorage.late`, the widgets' states are
# asked for once it is looking, and its time runs out just as they arrive, as happens by chance on a busy machine.
LATE_STATES = """if (sessionStorage.late) {
    const [now, textOf] = [Date.now, (data) => (typeof data === "string" ? data : new TextDecoder().decode(data))];
    let [haveArrived, turn] = [false, Promise.resolve()];
    Date.now = () => (!haveArrived && new Error().stack.includes("get_model") ? 0 : now());
    const looking = async () => {
        while (!document.body.textContent.includes("Loading widget")) await new Promise((go) => setTimeout(go, 50));
    };
    window.WebSocket = class extends WebSocket {
        constructor(...all) {
            super(...all);
            this.addEventListener("message", ({ data }) => (haveArrived ||= textOf(data).includes('"_esm"')));
        }
        send(data) {
            if (!haveArrived && textOf(data).includes("jupyter.widget.control")) turn = turn.then(looking);
            turn = turn.then(() => super.send(data));
        }
    };
}"""
QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"
# Keeps in `timers` those that the widget's bundle, which runs from a blob, has set and that may still fire.
WATCH_TIMERS = """() => {
    window.timers = new Set();
    for (const kind of ["Interval", "Timeout"]) {
        const [set, clear] = [window[`set${kind}`], window[`clear${kind}`]];
        window[`set${kind}`] = (act, ...rest) => {
            const id = set((...args) => (kind === "Timeout" && timers.delete(id), act(...args)), ...rest);
            if (new Error().stack.split("\\n")[2].includes("blob:")) timers.add(id);
            return id;
        };
        window[`clear${kind}`] = (id) => void (timers.delete(id), clear(id));
    }
}"""


@pytest.fixture(scope="module")
def notebook(lab, browser):
    with new_page(browser) as page:
        page.add_init_script(WIRE + LATE_STATES)
        yield prepared_notebook_in(page, lab, "lab/tree")


@pytest.fixture
def view(notebook):
    notebook.problems.clear()
    if not notebook.value("'point_model' in globals()"):
        notebook.run(SETUP)
    view = show(notebook, POINTS)
    view.expect_layers(*POINTS_LAYERS)
    yield view
    assert notebook.problems == []


@pytest.fixture
def lossy(notebook, view):
    notebook.run(LIKE_COLAB)
    return view


@contextmanager
def long_cell(notebook, lab, first=""):
    gate = lab.folder / secrets.token_hex(4)
    wait = f"while not pathlib.Path({gate.name!r}).exists():\n    time.sleep(0.02)"
    notebook.run_cell(1, f"{first}\nprint('begun')\n{wait}")
    try:
        expect(notebook.page.locator(".jp-OutputArea-output").last).to_have_text("begun")
        yield
    finally:
        gate.touch()


def save(notebook):
    notebook.page.evaluate("window.jupyterapp.shell.currentWidget.context.save()")


def reload(notebook, late=False):
    notebook.page.evaluate("late => { sessionStorage.late = late ? 'yes' : '' }", late)
    notebook.page.reload()
    notebook.page.locator(".jp-Cell").first.wait_for(timeout=120_000)


def waiting_in(view):
    return view.root.get_by_text("Waiting for the kernel")


def expect_to_keep_changing(read):
    seen = set()
    until(lambda: seen.add(read()) or len(seen) >= 4)


def pixels_of(canvas):
    return lambda: canvas.evaluate("canvas => canvas.toDataURL()")


@pytest.mark.colab
def test_training_shows_where_a_background_threads_messages_are_lost(notebook, lossy):
    lossy.train_without_end()
    expect_to_keep_changing(lambda: lossy.epochs())
    expect_to_keep_changing(lossy.root.locator(".regraft-status").inner_text)
    expect_to_keep_changing(pixels_of(lossy.root.locator(".regraft-chart canvas")))
    expect_to_keep_changing(pixels_of(lossy.layer("first").locator("canvas")))
    expect_to_keep_changing(pixels_of(lossy.field("Decision boundary")))
    lossy.keep_picture("lossy")
    lossy.button("Stop").click()
    lossy.expect_state("idle")
    assert lossy.epochs() == notebook.value("len(editor.history['loss'])")


def test_a_callbacks_edit_and_the_end_of_a_run_show_where_messages_are_lost(notebook, lossy):
    notebook.run_cell(
        1,
        "class Prune(keras.callbacks.Callback):\n"
        "    def on_epoch_end(self, epoch, logs):\n"
        "        if epoch == 1: editor.remove('second')\n"
        "editor.fit(epochs=4, background=True, verbose=0, callbacks=[Prune()]);",
    )
    lossy.expect_layers(*WITHOUT_SECOND)
    expect(lossy.root.locator(".regraft-chart")).to_have_attribute("data-epochs", "4")
    lossy.expect_state("idle")
    right = notebook.value("float(np.mean(editor.predict(x).argmax(-1) == y))")
    expect(lossy.root.locator(".regraft-results-thumbnail")).to_contain_text(f"{int(100 * right + 0.5)}% right")


def test_each_step_shows_where_messages_are_lost(lossy):
    boundary, seen = pixels_of(lossy.field("Decision boundary")), set()
    for batch in (1, 2):
        seen.add(boundary())
        lossy.button("Step").click()
        expect(lossy.root.locator(".regraft-status")).to_contain_text(f"Paused in epoch 1 of 5 · batch {batch} of 3")
        until(lambda: boundary() not in seen)


def test_a_long_cell_shows_as_busy(notebook, lab, view):
    with long_cell(notebook, lab):
        expect(view.root.locator(".regraft-kernel")).to_have_text("Kernel busy")
        expect(waiting_in(view)).to_have_count(0)
    view.expect_kernel("live")


def test_an_edit_waits_for_a_long_cell_and_lands(notebook, lab, view):
    with long_cell(notebook, lab):
        view.delete("second")
        expect(waiting_in(view)).to_contain_text("remove second")
        view.expect_layers(*POINTS_LAYERS)
        view.keep_picture("busy")
    view.expect_layers(*WITHOUT_SECOND)
    expect(waiting_in(view)).to_have_count(0)
    assert notebook.value("editor.layers") == WITHOUT_SECOND


def test_a_waiting_edits_refusal_is_not_hidden_by_the_next_edit(notebook, lab, view):
    with long_cell(notebook, lab):
        view.layer("first").click()
        view.field("units").fill("-3")
        view.field("units").press("Enter")
        view.delete("second")
        expect(waiting_in(view)).to_contain_text("update first; remove second")
    view.expect_layers(*WITHOUT_SECOND)
    expect(waiting_in(view)).to_have_count(0)
    expect(view.root.get_by_role("alert")).to_contain_text('Cannot update "first"')


def test_an_interrupt_says_why_and_a_waiting_edit_follows(notebook, view):
    notebook.run_cell(1, "editor.fit(epochs=10**6, verbose=0)")
    view.expect_more_epochs()
    view.delete("second")
    expect(waiting_in(view)).to_be_visible()
    notebook.command("notebook:interrupt-kernel")
    expect(view.root.get_by_role("alert")).to_contain_text("Training was interrupted")
    view.expect_layers(*WITHOUT_SECOND)
    assert notebook.value("bool(np.isfinite(editor.evaluate()['loss']))")


def test_an_edit_that_waits_for_a_step_shows_at_once_and_holds_up_no_click(notebook, lab, view):
    gate = lab.folder / secrets.token_hex(4)
    notebook.run(
        "def slow(y_true, y_pred):\n"
        f"    while threading.current_thread().name == 'regraft' and pathlib.Path({gate.name!r}).exists():\n"
        f"        pathlib.Path({gate.name!r} + '.reached').touch(), time.sleep(0.02)\n"
        "    return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)\n"
        "editor.compile(loss=slow, run_eagerly=True)\n"
        f"editor.observe(lambda change: pathlib.Path({gate.name!r} + '.'.join(['', *change.new])).touch(), 'selected')"
    )
    view.train_without_end()
    gate.touch()
    try:
        until(gate.with_suffix(".reached").exists)
        view.delete("second")
        expect(view.layer("second")).to_contain_text("removing…")
        view.layer("first").click()
        until(gate.with_suffix(".first").exists)
        view.button("Freeze").click()
        expect(view.layer("first")).to_contain_text("freezing…")
        view.button("Stop").click()
        expect(view.root.locator(".regraft-status")).to_have_text("Stopping…")
        expect(waiting_in(view)).to_contain_text("remove second; freeze first. This follows when the batch ends")
        view.expect_layers(*POINTS_LAYERS)
        view.keep_picture("waiting for a step")
        notebook.run_cell(1, "print(*editor.layers, editor.model.get_layer('first').trainable)")
    finally:
        gate.unlink()
    expect(notebook.page.locator(".jp-OutputArea-output").last).to_have_text("point first out False")
    view.expect_layers(*WITHOUT_SECOND)
    expect(view.root.locator("[data-doing]")).to_have_count(0)


def test_an_edit_during_a_pause_is_answered_where_messages_are_lost(lossy):
    lossy.button("Step").click()
    lossy.expect_state("paused")
    lossy.delete("second")
    lossy.expect_layers(*WITHOUT_SECOND)
    lossy.layer("first").click()
    lossy.type("units", -3)
    expect(lossy.root.get_by_role("alert")).to_contain_text('Cannot update "first"')


@contextmanager
def traces_held_open(notebook):
    """`held` has the threads that are in the middle of one."""
    notebook.run(
        "released, held, dense_call = threading.Event(), [], layers.Dense.call\n"
        "def held_call(self, inputs, training=None):\n"
        "    if threading.current_thread().name == 'regraft trace':\n"
        "        held.append(threading.current_thread()), released.wait()\n"
        "    return dense_call(self, inputs, training)\n"
        "layers.Dense.call = held_call"
    )
    try:
        yield
    finally:
        notebook.run("layers.Dense.call = dense_call; released.set()")


def test_during_a_trace_the_page_says_that_it_is_compiling_and_everything_is_answered(notebook, view):
    compiling = view.root.get_by_text("Compiling…")
    with traces_held_open(notebook):
        view.delete("second")
        notebook.until("held")
        expect(compiling).to_be_visible()
        view.expect_state("idle")
        view.keep_picture("compiling while idle")
        for button, state in (("Train", "training"), ("Pause", "paused"), ("Train", "training")):
            view.button(button).click()
            view.expect_state(state)
            expect(compiling).to_be_visible()
        view.layer("first").click()
        notebook.until("editor.selected == ('first',)")
        expect(view.field("Importance of each unit")).to_be_visible()
        view.field("units to keep").fill("4")
        expect(view.root.locator(".regraft-outlook")).to_contain_text("→")
        view.open("Inside")
        expect(view.root.get_by_role("tabpanel").locator("canvas").first).to_be_visible()
        view.keep_picture("compiling while training")
        view.button("Undo").click()
        view.expect_layers(*POINTS_LAYERS)
        view.delete("first")
        view.expect_layers("point", "second", "out")
        view.button("Stop").click()
        view.expect_state("idle")
        assert notebook.value("(held[0].is_alive(), int(editor.optimizer.iterations))") == (True, 0)
    expect(compiling).to_have_count(0)
    view.train(1, 1)


def test_after_edits_from_both_sides_during_training_the_page_shows_the_kernels_layers(notebook, view):
    notebook.run(
        "import random\n"
        "def meddle(rng):\n"
        "    for number in range(40):\n"
        "        name = rng.choice(editor.layers[:-1])\n"
        "        insert = lambda: editor.insert(keras.layers.Dense(4, name=f'new_{number}'), after=name)\n"
        "        others = [lambda: editor.remove(name), lambda: editor.rename(name, f'was_{number}'), editor.undo]\n"
        "        try: rng.choice([insert] * 2 * (len(editor.layers) < 6) + others)()\n"
        "        except regraft.EditError: pass\n"
        "        time.sleep(0.3)\n"
        "changes = []\n"
        "editor.observe(changes.append, 'config')\n"
        "meddler = threading.Thread(target=meddle, args=(random.Random(0),))"
    )
    view.train_without_end()
    notebook.run("meddler.start()")
    rng, clicks = random.Random(0), 0
    while notebook.value("meddler.is_alive()"):
        view.button(rng.choice(["Undo", "Redo", "Pause", "Train", "Train"])).dispatch_event("click")
        clicks += 1
    view.button("Stop").click()
    view.expect_state("idle")
    expect(waiting_in(view)).to_have_count(0)
    assert clicks > 5 and notebook.value("editor.wait() or len(changes)") > 20
    view.expect_layers(*notebook.value("editor.layers"))
    assert view.epochs() == notebook.value("len(editor.history['loss'])")


@contextmanager
def connection_dropped(view):
    view.root.page.evaluate("wire.cut()")
    try:
        expect(view.root.locator(".regraft-kernel")).to_have_text("Kernel out of reach")
        yield
    finally:
        view.root.page.evaluate("wire.mend()")
    view.expect_kernel("live")
    expect(waiting_in(view)).to_have_count(0)


def test_an_edit_made_while_the_connection_is_down_lands_when_it_is_back(notebook, view):
    with connection_dropped(view):
        view.delete("second")
        expect(waiting_in(view)).to_contain_text("remove second. It is out of reach.")
        view.keep_picture("unreachable")
    view.expect_layers(*WITHOUT_SECOND)
    assert notebook.value("editor.layers") == WITHOUT_SECOND


def test_an_edit_that_is_lost_with_the_connection_is_named(notebook, view):
    notebook.page.evaluate("wire.up = false")
    view.delete("second")
    with connection_dropped(view):
        pass
    expect(view.root.get_by_role("alert")).to_have_text(
        "Not done, since it was lost on its way to the kernel: remove second."
    )
    assert notebook.value("editor.layers") == POINTS_LAYERS


def test_an_answer_that_is_lost_with_the_connection_comes_again(notebook, lab, view):
    notebook.run("editor.observe(lambda _: pathlib.Path('edited').touch(), 'config')")
    notebook.page.evaluate("wire.down = false")
    view.delete("second")
    expect(waiting_in(view)).to_be_visible()
    until((lab.folder / "edited").exists)
    with connection_dropped(view):
        pass
    view.expect_layers(*WITHOUT_SECOND)
    expect(view.root.get_by_role("alert")).to_have_count(0)


def test_two_views_agree_and_come_back_after_a_reload_during_training_however_late_their_state(notebook, view):
    notebook.run_cell(1, "editor")
    other = notebook.view(1)
    other.layer("second").click()
    expect(view.layer("second")).to_have_attribute("aria-pressed", "true")
    notebook.page.keyboard.press("Delete")
    view.expect_layers(*WITHOUT_SECOND)
    other.train_without_end()
    save(notebook)
    reload(notebook, late=True)
    for each in (view, other):
        each.expect_layers(*WITHOUT_SECOND)
        each.expect_state("training")
        each.expect_more_epochs()
    view.button("Stop").click()
    other.expect_state("idle")
    view.button("Undo").click()
    other.expect_layers(*POINTS_LAYERS)
    assert other.epochs() == notebook.value("len(editor.history['loss'])")


@pytest.mark.thorough
@pytest.mark.timeout(1800)
def test_the_training_quickstart_comes_back_from_twenty_reloads_and_stops(browser, tmp_path):
    with jupyterlab(tmp_path, subshells="perCommTarget") as lab, open_notebook(lab, browser, QUICKSTART) as notebook:
        notebook.page.add_init_script(LATE_STATES)
        notebook.run_cell(1)
        notebook.run_cell(next(place for place, code in enumerate(notebook.sources()) if "regraft.Editor(" in code))
        view = notebook.view()
        expect(view.root).to_be_attached(timeout=120_000)
        for number in range(20):
            view.field("Epochs").fill("500")
            view.button("Train").click()
            view.expect_more_epochs()
            save(notebook)
            reload(notebook, late=number % 2 == 1)
            view.expect_state("training")
            view.button("Stop").click()
            view.expect_state("idle")
            assert view.epochs() == notebook.value("editor.wait() or len(editor.history['loss'])")
            expect(notebook.page.locator(".regraft")).to_have_count(1)


def test_a_replaced_editor_says_so_and_ends_with_its_last_view_and_a_reload_shows_the_new_one(notebook, view):
    is_training = "any(thread.name == 'regraft' for thread in threading.enumerate())"
    notebook.run_cell(1, "ipywidgets.VBox([editor.widget])")
    view.delete("second")
    notebook.view(1).expect_layers(*WITHOUT_SECOND)
    view.train_without_end()
    save(notebook)
    notebook.run_cell(0)
    view.expect_layers(*POINTS_LAYERS)
    old = notebook.view(1)
    expect(old.root.get_by_text('has been replaced: in Python, "editor" no longer means this one')).to_be_visible()
    expect(view.root.get_by_text("has been replaced")).to_have_count(0)
    old.expect_more_epochs()
    view.keep_picture("replaced")
    notebook.command("notebook:clear-all-cell-outputs")
    notebook.until(f"not {is_training}")

    reload(notebook)
    expect(notebook.page.get_by_text("The editor that was saved here has been replaced")).to_be_visible()
    expect(notebook.page.get_by_text("This editor was replaced, and has been closed.")).to_be_visible()
    view.expect_layers(*POINTS_LAYERS)
    view.delete("first")
    notebook.until("editor.layers == ['point', 'second', 'out']")
    view.open("Code")
    view.field("Whose edits").select_option(index=1)
    expect(view.field("Script")).to_have_value(re.compile(r'editor.remove\("second"\)'))
    view.keep_picture("replaced and reloaded")


def test_a_closed_editor_leaves_no_timers(notebook, view):
    notebook.run("editor.close()\nthreads = set(threading.enumerate())")
    expect(view.root).to_have_count(0)
    notebook.page.evaluate(WATCH_TIMERS)
    view = show(notebook, POINTS)
    view.train_without_end()
    assert notebook.page.evaluate("timers.size") > 0
    notebook.run("editor.close()")
    expect(view.root).to_have_count(0)
    notebook.page.wait_for_function("timers.size === 0")
    assert notebook.value("[thread.name for thread in set(threading.enumerate()) - threads]") == []


def restart(notebook, _kernel):
    notebook.page.evaluate(f"{SESSION}.restartKernel()")


def kill(_notebook, kernel):
    kernel.kill()


def shut_down(notebook, _kernel):
    notebook.page.evaluate(f"{SESSION}.shutdown()")


# Last, since these end the kernel that the others share.
@pytest.mark.parametrize("end", [restart, kill, shut_down])
def test_when_the_kernel_goes_the_page_names_what_was_not_done(notebook, lab, view, end):
    kernel = psutil.Process(notebook.value("__import__('os').getpid()"))
    view.layer("first").click()
    view.type("units", 13)
    notebook.until("editor.model.get_layer('first').units == 13")
    # Jupyter interrupts a kernel before it ends it, and the edit would slip in between.
    with long_cell(notebook, lab, "import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"):
        view.delete("second")
        expect(waiting_in(view)).to_be_visible()
        end(notebook, kernel)
        expect(view.root.get_by_role("alert")).to_have_text("Not done, since the kernel has gone: remove second.")
    if end is kill:
        notebook.page.locator(".jp-Dialog").get_by_role("button").last.click()
    if end is shut_down:
        view.expect_kernel("gone")
        notebook.page.evaluate(f"{SESSION}.changeKernel({{ name: 'python3' }}).then(() => null)")
    notebook.wait_for_kernel()
    assert notebook.value("'editor' in globals()") is False
    view.expect_kernel("gone")
    expect(view.root.get_by_text("The kernel has gone, so this is read-only")).to_be_visible()
    expect(view.button("Train")).to_be_disabled()
    expect(view.button("Export")).to_be_disabled()
    expect(waiting_in(view)).to_have_count(0)
    view.expect_layers(*POINTS_LAYERS)
    view.button("Show script").click()
    expect(view.field("Script")).to_have_value(re.compile(r'\neditor.update\("first", units=13\)\n$'))
    view.keep_picture(end.__name__)


@pytest.mark.colab
def test_the_mouse_edits_outlive_kernel_and_page_and_hold_nothing_of_the_rows(notebook, view):
    page = notebook.page
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("localStorage.clear()")  # Of what any kernel before this one left.
    show(notebook, POINTS)
    notebook.run("editor.data = (np.full_like(x, 0.40625), y)\neditor.validation_data = editor.data")
    view.train(1, 1)
    view.delete("second")
    view.expect_layers(*WITHOUT_SECOND)
    script = notebook.value("editor.script()")
    page.wait_for_function("Object.values(localStorage).some(text => text.includes('fit') && text.includes('remove'))")
    assert "40625" not in page.evaluate("JSON.stringify(localStorage)")
    restart(notebook, None)
    view.expect_kernel("gone")
    with page.expect_download() as download:
        view.button("Download script").click()
    assert (download.value.suggested_filename, download.value.path().read_text("utf-8")) == ("edits.py", script)

    save(notebook)
    reload(notebook)
    notebook.wait_for_kernel()
    notebook.run(SETUP)
    notebook.run_cell(0)
    expect(view.root.get_by_text('Kept from an earlier kernel: 1 edit of "sequential')).to_be_visible(timeout=120_000)
    view.button("Copy script").click()
    expect(view.root.get_by_text("Copied.")).to_be_visible()
    view.keep_picture("offered by the next editor")
    notebook.run("given_data = given_validation_data = x, y\n" + page.evaluate("navigator.clipboard.readText()"))
    view.expect_layers(*WITHOUT_SECOND)
    assert view.epochs() == 1
