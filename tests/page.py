"""Speaking to a widget's kernel side as the page would."""

import json


class Page:
    def __init__(self, editor, monkeypatch):
        self.widget, self.sent = editor.widget, []
        # Without a kernel, older ipywidgets sends nothing.
        monkeypatch.setattr(type(self.widget.comm), "kernel", "present", raising=False)
        self.widget._send = lambda message, buffers=None: self.sent.append(
            json.loads(json.dumps(message, allow_nan=False))
        )

    def reply(self, content):
        self.widget._handle_msg({"content": {"data": {"method": "custom", "content": content}}, "buffers": []})
        return [message["content"] for message in self.sent if message["method"] == "custom"][-1]

    def refusal(self, kind, /, **fields):
        return self.reply({"type": kind, **fields})["error"]

    def ask(self, kind, /, **fields):
        reply = self.reply({"type": kind, **fields})
        assert reply["error"] is None
        return reply["result"]

    def place(self, class_name, source=None, **settings):
        self.ask("place", class_name=class_name, settings=settings, source=source)
        return self.widget._selected[0]

    def watch(self, view="view", **watch):
        self.ask(
            "watch",
            view=view,
            watch={"mode": "weights", "paths": [], "inside": None, "row": 0, "outcome": None} | watch,
        )

    @property
    def troubles(self):
        return self.widget._draft and self.widget._draft["troubles"]
