"""The edits as methods, for an editor and for its preview."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from regraft.errors import refusing
from regraft.graph import edits, rewiring
from regraft.graph.names import as_names
from regraft.keras_bridge.describe import LiveVariables, describe_layer, describe_settings
from regraft.report import Report
from regraft.versions.surgery import Surgery


class Edits:
    @property
    @abstractmethod
    def _surgery(self) -> Surgery: ...

    def _edit(self, edit: edits.Edit, weights: LiveVariables | None = None) -> Report:
        return self._surgery.edit(edit, weights)

    def insert(
        self,
        layer: Any,
        *,
        after: str | None = None,
        before: str | None = None,
        inputs: Sequence[str] | str | None = None,
    ) -> Report:
        """Splices in a layer or a model: after a layer, before one, on the edge between two, or else at the end.

        A built layer brings a copy of its weights. `inputs` names the layers that feed it, as for a merge. With
        `inputs` alone it starts a branch, which is a further output until it is connected. With `inputs=[]` it is
        loose, and must be connected later in the same batch.
        """
        with refusing("insert"):
            node, weights = describe_layer(layer)
        automatic = self._surgery.trainer.live.context.named_by_keras(layer)
        feeds = as_names(inputs)
        if inputs is not None and not isinstance(inputs, str) and not feeds:
            return self._edit(edits.Insert(node, after, before, feeds, automatic, loose=True), weights)
        return self._edit(edits.Insert(node, after, before, feeds, automatic), weights)

    def remove(self, *names: str) -> Report:
        """Removes layers and joins their neighbours. One of several outputs takes its branch and its loss along."""
        return self._edit(edits.Remove(names))

    def replace(self, name: str, layer: Any) -> Report:
        """Puts another layer in this one's place. It keeps the name, unless you gave it its own."""
        with refusing(f'replace "{name}"'):
            node, weights = describe_layer(layer)
        automatic = self._surgery.trainer.live.context.named_by_keras(layer)
        return self._edit(edits.Replace(name, node, automatic), weights)

    def update(self, name: str, /, **settings: Any) -> Report:
        """Changes keys of a layer's config. A new width is carried to the layers that depend on it."""
        with refusing(f'update "{name}"'):
            plain, objects = describe_settings(settings)
        return self._edit(edits.Update(name, plain, objects))

    def rename(self, name: str, new: str) -> Report:
        """Renames a layer, which keeps its weights."""
        return self._edit(edits.Rename(name, new))

    def connect(self, name: str, inputs: Sequence[str] | str) -> Report:
        """Feeds a layer from other layers. What then no longer reaches an output goes."""
        return self._edit(rewiring.Connect(name, as_names(inputs)))

    def set_outputs(self, names: Sequence[str] | Mapping[str, str] | str) -> Report:
        """Makes these layers the model's outputs. An output that stays keeps its loss, metrics and labels."""
        return self._edit(rewiring.SetOutputs(dict(names) if isinstance(names, Mapping) else as_names(names)))

    def freeze(self, *names: str) -> Report:
        """Stops layers from training. No names means all layers."""
        return self._edit(edits.SetTrainable(names, trainable=False))

    def unfreeze(self, *names: str) -> Report:
        """Lets layers train again, with the moments that they had. No names means all layers."""
        return self._edit(edits.SetTrainable(names, trainable=True))

    def reset(self, *names: str) -> Report:
        """Draws new weights. No names means all layers."""
        return self._edit(edits.Reset(names))


class Preview(Edits):
    """The editor's edits, with nothing changed. Each report has the loss and metrics `before` and `after`."""

    def __init__(self, surgery: Callable[[], Surgery]) -> None:
        self._find_surgery = surgery

    @property
    def _surgery(self) -> Surgery:
        return self._find_surgery()

    def _edit(self, edit: edits.Edit, weights: LiveVariables | None = None) -> Report:
        return self._surgery.edit(edit, weights, preview=True)
