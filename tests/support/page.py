"""Speaking to a widget's kernel side as the page would."""

import itertools
import json
import time
from unittest.mock import Mock

import pytest
from internals import is_answering, undo_steps
from ipykernel.kernelbase import Kernel


def shown(owner, trait):
    """A trait of the widget of an editor or a `Page`, as it travels to the page."""
    return owner.widget.get_state(trait)[trait]


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline, "still false after 60 s"
        time.sleep(0.001)
    return found


def layers_on_screen(editor):
    """Those of the draft, if one is open."""
    draft = shown(editor, "_draft")
    return layers_in(draft["model"] if draft else shown(editor, "_model"))


def layers_in(text):
    """The layers of a model's view by path, nested ones too, each with its details and the values of its settings."""
    view = json.loads(text)

    def walk(graph):
        for layer in graph["layers"]:
            details = view["details"][layer.pop("details")]
            yield layer["path"], {**layer, **details, "settings": view["settings"][details["settings"]]["values"]}
            yield from walk(layer["inner"]) if layer["inner"] else ()

    return dict(walk(view["graph"]))


class Page:
    def __init__(self, editor):
        self.widget, self.sent, self._ids = editor.widget, [], itertools.count()
        # Without a kernel, older ipywidgets sends nothing.
        self.widget.comm.kernel = Mock(Kernel, shell=None)
        self.widget._send = self._receive

    def _receive(self, message, buffers=None):
        message = json.loads(json.dumps(message, allow_nan=False))
        if buffers:
            message["content"]["result"] = bytes(*buffers)
        self.sent.append(message)

    def reply(self, content):
        self._deliver(content)
        self.settle()
        return next(each["content"] for each in reversed(self.sent) if "request" in each.get("content", ()))

    def send(self, kind, /, **fields):
        """Does not wait. Returns a function that gives the answer, or None while there is none."""
        id, start = f"request {next(self._ids)}", len(self.sent)
        self._deliver({"id": id, "type": kind, **fields})
        answers = lambda: (each.get("content", {}) for each in self.sent[start:])  # noqa: E731
        return lambda: next((each for each in answers() if each.get("request") == id), None)

    def settle(self):
        until(lambda: not is_answering(self.widget))

    def _deliver(self, content):
        self.widget._handle_msg({"content": {"data": {"method": "custom", "content": content}}, "buffers": []})

    def request(self, kind, /, **fields):
        """The answer, which is told from others by its id. Any thread may ask."""
        answer = self.send(kind, **fields)
        self.settle()
        return answer()

    def refusal(self, kind, /, **fields):
        return self.reply({"type": kind, **fields})["error"]

    def ask(self, kind, /, **fields):
        reply = self.reply({"type": kind, **fields})
        assert reply["error"] is None
        return reply["result"]

    def written(self, key):
        """The answer that ends the wait for an export."""
        return until(
            lambda: (reply := self.request("download", key=key)) and (reply["error"] or reply["result"]) and reply
        )

    def download(self, format, name):
        """The name and the bytes of what the Export menu would give to the browser."""
        reply = self.written(key := self.ask("export", format=format, name=name))
        assert reply["error"] is None
        pieces = [self.ask("piece", key=key, index=index) for index in range(reply["result"]["pieces"])]
        self.ask("end_download", key=key)
        return reply["result"]["name"], b"".join(pieces)

    def place(self, class_name, source=None, **settings):
        self.ask("place", class_name=class_name, settings=settings, source=source)
        return self.widget._selected[0]

    def watch(self, view="view", **watch):
        self.ask(
            "watch",
            view=view,
            watch={"mode": "weights", "paths": [], "inside": None, "row": 0, "outcome": None} | watch,
        )

    def insight(self, topic):
        """The latest that was sent of `pictures`, `activations`, `inside` or `outcome`."""
        if topic == "pictures":
            return self.widget.get_state("_pictures")["_pictures"]
        insights = (message.get("content", {}).get("insights", {}) for message in reversed(self.sent))
        return next(each[topic] for each in insights if topic in each)

    @property
    def problems(self):
        return (draft := self.widget._draft) and {path: each["text"] for path, each in draft["problems"].items()}


class Mirror:
    """What a page knows: the state that was sent to it, and nothing else."""

    def __init__(self, page):
        self._sent, self._read, self._state = page.sent, 0, {}
        page.widget.send_state()

    def __getitem__(self, trait):
        return self.state()[trait]

    def state(self):
        news = self._sent[self._read :]
        self._read += len(news)
        for message in news:
            self._state |= message.get("state", {})
        return self._state

    def assert_agrees_with(self, editor):
        """For when nothing trains."""
        state, history, (done, undone) = self.state(), editor.history, undo_steps(editor)
        assert json.loads(state["config"]) == editor.config
        assert list(layers_in(state["_model"])) == editor.layers
        assert [name for name in state["_selected"] if not state["_draft"] or name in editor.layers] == [
            *editor.selected
        ]
        assert [each["name"] for each in state["_checkpoints"]] == editor.checkpoints
        assert state["_edits"]["done"] == done
        assert state["_edits"]["undone"] == undone[::-1]
        assert state["_edits"]["params"] == editor.model.count_params()
        assert (state["_edits"]["report"] or {}).get("title") == (editor.last_report and editor.last_report._title)
        assert state["_setup"]["optimizer"] == type(editor.optimizer).__name__
        assert state["_progress"]["learning_rate"] == pytest.approx(editor.learning_rate, rel=1e-4)
        assert (state["_progress"]["batch_size"], state["_progress"]["repair"]) == (editor.batch_size, editor.repair)
        assert state["_progress"]["state"] != "training"
        epochs, losses = state["_curves"]["epochs"], history.get("loss", [])
        assert max(epochs, default=0) == len(losses)
        assert state["_curves"]["columns"].get("loss", []) == pytest.approx([losses[n - 1] for n in epochs], rel=1e-4)
