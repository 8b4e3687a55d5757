"""Asking the widget for its pictures and figures, one kind at a time, as a view does."""


class View:
    """It has something on screen only during a call, so that training is not looked at in between."""

    def __init__(self, page):
        self._page = page

    def thumbnails(self, paths):
        return self._see("pictures", mode="weights", paths=paths)["weights"]

    def health(self, paths):
        return self._see("pictures", mode="gradients", paths=paths)["gradients"]

    def activations(self, paths, row=0):
        return self._see("activations", mode="activations", paths=paths, row=row)["layers"]

    def inside(self, path, row=0):
        return self._see("inside", inside=path, row=row)["layers"][path]

    def outcome(self, output=0):
        return {key: value for key, value in self._see("outcome", outcome=output).items() if key != "version"}

    def _see(self, topic, **watch):
        self._page.watch(**watch)
        seen = self._page.insight(topic)
        self._page.watch()
        return seen
