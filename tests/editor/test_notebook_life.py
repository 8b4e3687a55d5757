"""An editor in a real kernel on an ordinary day. `browser/test_kernel_states.py` has the page's side."""

import ast
import os
import sys
import time

import pytest
from apart import search_path
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

SECONDS_TO_HANG = 150
SETUP = """
import gc, threading, time, weakref
import keras, numpy as np, psutil, regraft
from internals import open_widgets
x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
y = (x[:, 0] > 0).astype("int32")

def new_editor(seed=0, middle=list, eagerly=True):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(6, "tanh", name="first"), *middle(), keras.layers.Dense(2, "softmax", name="out")]
    model = keras.Sequential([keras.Input((4,), name="x"), *layers])
    model.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=eagerly)
    return regraft.Editor(model, (x, y), batch_size=16, seed=seed)

def weights(editor):
    with editor.batch():
        return [np.array(keras.ops.convert_to_numpy(each)) for each in editor.model.weights]

def equal(one, other):
    return all(np.array_equal(a, b) for a, b in zip(one, other, strict=True))

def each_batch(act):
    return keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: act())

def train_on(editor):
    epochs = len(editor.history.get("loss", ()))
    while len(editor.history.get("loss", ())) < epochs + 2:
        time.sleep(0.01)

new_editor().widget.close()
gc.collect()
gc.freeze()  # Or each close() would walk through all that the imports made.
"""


class Kernel:
    def __init__(self, folder):
        self.manager = KernelManager(connection_file=str(folder / "kernel.json"))
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager._kernel_spec = KernelSpec(argv=command, language="python")
        self.manager.start_kernel(env=os.environ | {"IPYTHONDIR": str(folder), "PYTHONPATH": search_path()})
        self.connect()

    def connect(self):
        self.client = self.manager.client(session=self.manager.session.clone())
        self.client.start_channels()
        self.client.wait_for_ready(SECONDS_TO_HANG)

    def start(self, code, value="None", cell=None):
        expressions = {"value": f"repr(({value}))"}
        content = {"code": code, "silent": False, "user_expressions": expressions, "stop_on_error": False}
        return self.send("execute_request", content, {"cellId": cell} if cell else {})

    def send(self, kind, content, metadata=None):
        self.client.shell_channel.send(message := self.client.session.msg(kind, content, metadata=metadata))
        return message["msg_id"]

    def reply_to(self, cell):
        while (reply := self.client.get_shell_msg(timeout=SECONDS_TO_HANG))["parent_header"]["msg_id"] != cell:
            pass
        return reply["content"]

    def run(self, code, value="None", cell=None):
        reply = self.reply_to(self.start(code, value, cell))
        result = reply["user_expressions"]["value"] if reply["status"] == "ok" else reply
        assert result["status"] == "ok", "\n".join(result["traceback"])
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def hear(self, wanted):
        """The content of the next message to the page that is `wanted`."""
        deadline = time.monotonic() + SECONDS_TO_HANG
        while not wanted(content := self.client.get_iopub_msg(timeout=SECONDS_TO_HANG)["content"]):
            assert time.monotonic() < deadline
        return content

    def interrupt_once_it_prints(self, code):
        cell = self.start(code)
        self.hear(lambda content: "now" in content.get("text", "").split())
        self.manager.interrupt_kernel()
        assert self.reply_to(cell)["ename"] == "KeyboardInterrupt"

    def tell(self, comm, **data):
        return self.send("comm_msg", {"comm_id": comm, "data": data})

    def ask(self, comm, kind, **fields):
        self.tell(comm, method="custom", content={"id": (id := os.urandom(4).hex()), "type": kind, **fields})
        answer = self.hear(lambda content: content.get("data", {}).get("content", {}).get("request") == id)
        assert answer["data"]["content"]["error"] is None

    def hear_progress(self, state):
        def progress_in(content):
            return content.get("data", {}).get("state", {}).get("_progress", {})

        return progress_in(self.hear(lambda content: progress_in(content).get("state") == state))


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"))
    try:
        kernel.run(SETUP)
        yield kernel
    finally:
        kernel.client.stop_channels()
        kernel.manager.shutdown_kernel(now=True)


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("editor = new_editor()")
    yield shared_kernel
    if shared_kernel.manager.is_alive():
        shared_kernel.run("editor.close()")


MAKE = "editor = new_editor()\nmade.append(weakref.ref(editor))\neditor"
TRAIN = "made[-1]().fit(epochs=10**6, background=True);"
ARE_OPEN = "[each() is not None and 'closed' not in repr(each()) for each in made]"


@pytest.mark.parametrize("cell", [None, "cell"], ids=["by its code", "by its id"])
@pytest.mark.colab
def test_running_the_cell_again_and_again_leaves_one_editors_weights_threads_and_comms(kernel, cell):
    kernel.run("threads, widgets, made, held = set(threading.enumerate()), open_widgets(), [], []")
    for _ in range(4):
        kernel.run(MAKE, cell=cell)
        kernel.run(f"held += [weakref.ref(each.value) for each in editor.model.weights]\n{TRAIN}")
    assert kernel.run("", ARE_OPEN) == [False, False, False, True]
    assert kernel.run("", "[each() is not None for each in held]") == [False] * 12 + [True] * 4
    assert kernel.run("editor.stop()", "[thread.name for thread in set(threading.enumerate()) - threads]") == []
    assert kernel.run("", "open_widgets() - widgets == {editor.widget.model_id, editor.widget.layout.model_id}")


@pytest.mark.parametrize(
    "holder",
    [
        "kept = editor",
        "kept = [{'mine': editor}]",
        "kept = (lambda own: lambda: own)(editor)",
        "kept = editor.preview",
        "kept = editor.widget",
        "kept = ipywidgets.VBox([editor.widget])",
        "np.kept = editor",
        "kept = ipywidgets.FloatSlider(); traitlets.link((editor, 'learning_rate'), (kept, 'value'))",
    ],
)
def test_a_replaced_editor_trains_on_for_as_long_as_the_users_code_can_reach_it(kernel, holder):
    kernel.run("import ipywidgets, traitlets\nmade = []")
    kernel.run(MAKE, cell="cell")
    kernel.run(f"{holder}\n{TRAIN}")
    kernel.run(MAKE, cell="cell")
    assert kernel.run("train_on(made[0]())", ARE_OPEN) == [True, True]
    assert kernel.run("kept = np.kept = None", ARE_OPEN) == [False, True]


def test_an_editor_with_no_name_lives_until_the_last_cell_that_shows_it_runs_again(kernel):
    nameless = "(lambda new: made.append(weakref.ref(new)) or new)(new_editor())"
    kernel.run("made = []")
    kernel.run(nameless, cell="first")
    kernel.run("display(made[0]())", cell="second")
    kernel.run(nameless, cell="third")
    assert kernel.run(nameless, ARE_OPEN, cell="first") == [True, True, True]
    assert kernel.run("", "[each().widget._lost_name for each in made]") == [None] * 3
    assert kernel.run("1", ARE_OPEN, cell="second") == [False, True, True]
    kernel.run("for each in made[1:]: each().close()")


def test_a_replaced_editor_closes_in_spite_of_the_last_error_and_before_the_cell_goes_on(kernel):
    kernel.run("made = []")
    kernel.run(MAKE, cell="cell")
    assert kernel.reply_to(kernel.start("editor.remove('nothing')"))["ename"] == "EditError"
    assert kernel.run(f"editor = new_editor()\ndisplay(editor)\nthen = {ARE_OPEN}", "then", cell="cell") == [False]


def test_an_editor_that_was_never_shown_stops_training_when_its_name_goes(kernel):
    kernel.run("before = set(threading.enumerate())\neditor.fit(epochs=10**6, background=True);")
    kernel.run("(thread,) = (each for each in set(threading.enumerate()) - before if each.name == 'regraft')")
    assert not kernel.run("editor = new_editor()\nthread.join(60)", "thread.is_alive()")


def test_a_box_with_a_closed_editor_can_still_be_restored(kernel):
    kernel.run("import ipywidgets\nbox = ipywidgets.VBox([editor.widget])\neditor.close()")
    assert kernel.run("", "len(box.get_state()['children'])") == 1


def test_the_first_update_after_a_request_for_the_state_is_whole_though_training_sends_too(kernel):
    comm = kernel.run(
        "display(editor)\n"
        "handle = editor.widget._handle_msg\n"
        "editor.widget.comm.on_msg(lambda message: (time.sleep(1), handle(message)))\n"
        "editor.fit(epochs=10**6, background=True)\n"
        "train_on(editor)",
        "editor.widget.model_id",
    )
    request = kernel.tell(comm, method="request_state")
    while True:
        message = kernel.client.get_iopub_msg(timeout=SECONDS_TO_HANG)
        if message["parent_header"].get("msg_id") == request and message["msg_type"] == "comm_msg":
            break
    assert {"_model_name", "_esm", "_progress"} <= message["content"]["data"]["state"].keys()


def test_the_memory_that_close_gives_back_serves_the_next_editor(kernel):
    """TensorFlow's allocator may keep what is freed, so the process need not shrink."""
    used, megabytes = "psutil.Process().memory_info().rss // 2**20", 4 * 3200**2 // 2**20
    wide = "lambda: [keras.layers.Dense(3200, kernel_initializer='ones', name=name) for name in 'ab']"
    cell = f"editor.close()\neditor = new_editor(middle={wide})\neditor.reset('b')\neditor"
    levels = [kernel.run(cell, used) for _ in range(6)]
    assert levels[-1] - levels[1] < 2 * megabytes  # Each of the four editors between them held as much.


def test_two_editors_that_train_at_once_get_the_weights_that_each_would_get_alone(kernel):
    kernel.run(
        # On PyTorch a Dropout with no seed draws from one generator for all threads.
        "middle = lambda: [keras.layers.Dropout(0.3, seed=5 if keras.backend.backend() == 'torch' else None)]\n"
        "def pair():\n"
        "    return [new_editor(seed, middle, eagerly=False) for seed in (1, 2)]\n"
        "alone, together, meeting = pair(), pair(), threading.Barrier(2, timeout=100)\n"
        "for each in alone: each.fit(epochs=10, verbose=0)\n"
        "for each in together: display(each)\n"
        "for each in together: each.fit(epochs=10, background=True, callbacks=[each_batch(meeting.wait)])\n"
        "for each in together: each.wait()"
    )
    assert kernel.run("", "[equal(weights(a), weights(b)) for a, b in zip(alone, together)]") == [True, True]
    assert kernel.run("", "[len(each.history['loss']) for each in together]") == [10, 10]
    assert not kernel.run("", "equal(*map(weights, together))")
    kernel.run("for each in together: each.close()")


def test_after_an_interrupt_in_fit_the_weights_are_whole_and_training_goes_on(kernel):
    kernel.interrupt_once_it_prints(
        "display(editor)\n"
        "say = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epoch or print('now', flush=True))\n"
        "editor.fit(epochs=10**6, verbose=0, callbacks=[say])"
    )
    assert "interrupted" in kernel.hear_progress("idle")["error"]
    kernel.run(
        "steps, twin, seen = int(keras.ops.convert_to_numpy(editor.optimizer.iterations)), new_editor(), []\n"
        "twin.fit(epochs=steps // 4 + 1, verbose=0, callbacks=[each_batch(lambda: seen.append(weights(twin)))])"
    )
    assert kernel.run("", "equal(weights(editor), seen[steps - 1])")
    assert kernel.run("epochs = len(editor.history['loss'])", "len(editor.fit(verbose=0)['loss']) - epochs") == 1


def test_after_an_interrupt_in_an_edit_nothing_has_changed_and_training_goes_on(kernel):
    kernel.run(
        "editor.fit(epochs=10**6, background=True)\n"
        "class Slow(keras.initializers.Zeros):\n"
        "    def __call__(self, shape, dtype=None):\n"
        "        print('now', flush=True)\n"
        "        while not __import__('signal').getsignal(2)._held: time.sleep(0.01)\n"
        "        return super().__call__(shape, dtype)\n"
        "before = editor.config, editor.model"
    )
    kernel.interrupt_once_it_prints("editor.insert(keras.layers.Dense(3, bias_initializer=Slow()), after='first')")
    assert kernel.run("train_on(editor)", "(editor.config, editor.model) == before")
    kernel.run("editor.insert(keras.layers.Dense(3, name='new'), after='first')\ntrain_on(editor)")
    assert kernel.run("", "editor.layers") == ["x", "first", "new", "out"]


def test_predict_during_training_gives_the_outputs_of_the_weights_between_two_batches(kernel):
    kernel.run(
        "seen = [weights(editor)]\n"
        "editor.fit(epochs=10**6, background=True, callbacks=[each_batch(lambda: seen.append(weights(editor)))])\n"
        "def by_hand(kernel, bias, out_kernel, out_bias):\n"
        "    scores = np.exp(np.tanh(x @ kernel + bias) @ out_kernel + out_bias)\n"
        "    return scores / scores.sum(1, keepdims=True)\n"
        "outputs = []"
    )
    for _ in range(3):
        kernel.run("outputs.append(editor.predict(x))\ntrain_on(editor)")
    matches = "[[n for n, each in enumerate(seen) if abs(by_hand(*each) - got).max() < 1e-5] for got in outputs]"
    (first,), (second,), (third,) = kernel.run("editor.stop()", matches)
    assert first < second < third


def test_a_cell_that_seeds_numpy_is_not_disturbed_by_a_preview_from_a_widget_in_a_box(kernel):
    comm = kernel.run(
        "begun = threading.Event()\n"
        "class Slow(keras.Layer):\n"
        "    def call(self, x):\n"
        "        if 'questions' in threading.current_thread().name: print('now', flush=True), begun.wait(0.3)\n"
        "        return x\n"
        "editor = new_editor(middle=lambda: [Slow()])",
        "editor.widget.model_id",
    )
    kernel.tell(comm, method="custom", content={"type": "preview", "gesture": {"type": "reset", "names": ["out"]}})
    kernel.hear(lambda content: "now" in content.get("text", ""))
    cell = "np.random.seed(1); begun.set(); editor.memory(); drawn = np.random.rand()"
    assert kernel.run(cell, "drawn == np.random.RandomState(1).rand()")


def test_training_outlives_its_page_and_the_next_page_can_interrupt_it(kernel):
    comm = kernel.run("display(editor)", "editor.widget.model_id")
    kernel.ask(comm, "train", epochs=10**6)
    kernel.client.stop_channels()
    kernel.connect()
    epochs = kernel.run("train_on(editor)", "len(editor.history['loss'])")
    kernel.tell(comm, method="request_state")
    state = kernel.hear(lambda content: "_esm" in content.get("data", {}).get("state", {}))["data"]["state"]
    assert state["_progress"]["state"] == "training" and '"first"' in state["config"]
    kernel.ask(comm, "rename", name="first", to="renamed")
    kernel.ask(comm, "select", names=[])  # Unlike the edit's, its answer comes before the kernel is idle again.
    kernel.hear(lambda content: content.get("execution_state") == "idle")
    kernel.manager.interrupt_kernel()
    assert "interrupted" in kernel.hear_progress("idle")["error"]
    assert kernel.run("", f"editor.layers, len(editor.history['loss']) >= {epochs}") == (["x", "renamed", "out"], True)


# Last, since it ends the kernel that the others share.
def test_a_restart_during_training_finds_a_kernel_that_ends_by_itself_with_no_crash(kernel):
    comm = kernel.run("editor = new_editor(eagerly=False)\ndisplay(editor)", "editor.widget.model_id")
    kernel.ask(comm, "train", epochs=10**6)
    kernel.run("train_on(editor)")
    process = kernel.manager.provisioner.process
    kernel.client.shutdown(restart=True)
    assert process.wait(SECONDS_TO_HANG) == 0
