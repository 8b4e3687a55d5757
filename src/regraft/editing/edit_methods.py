"""The edits as methods, for an editor, its preview and a draft."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

from regraft.editing.activations import activation_in_place_of, is_only_activation
from regraft.editing.batches import first_call_after, make_edit, open_batch
from regraft.editing.nested_arguments import with_arguments
from regraft.editing.several_places import names_in, own_copies, places_in, with_other_seeds, without_repeats
from regraft.editing.size_methods import SizeEdits
from regraft.editing.sublayer_checks import check_has_own_settings
from regraft.errors import EditError, refusing
from regraft.graph import edits
from regraft.graph.layer_paths import as_names, free_name, stem_of
from regraft.graph.structure import Graph, Node
from regraft.model.describe import LiveVariables, call_parameters, describe_layer, describe_settings, live_settings
from regraft.model.traced_models import is_subclassed
from regraft.report import Report
from regraft.state.editor_state import EditorState
from regraft.state.plan import PendingEdits

_Step = tuple[edits.Edit, LiveVariables]
"""An edit, and the weights that its layer brings."""


class Edits:
    _previews = False

    @property
    @abstractmethod
    def _state(self) -> EditorState: ...

    def _graph(self) -> Graph:
        return self._state.graph()

    def _edit(self, edit: edits.Edit, weights: LiveVariables | None = None) -> Report:
        return make_edit(self._state, edit, weights or {})

    def _edit_all(self, steps: Sequence[_Step]) -> Report:
        """As one batch. Within another, it has no report of its own."""
        if len(steps) == 1:
            return self._edit(*steps[0])
        with open_batch(self._state, self._previews) as result:
            waiting = [make_edit(self._state, edit, weights) for edit, weights in steps]
        return result.report or waiting[-1]

    def _step_with(self, layer: Any, action: str, edit: Callable[[Node, bool], edits.Edit]) -> _Step:
        """`edit` takes the layer's node, and whether Keras named it. A subclassed model is traced on what feeds it."""
        with refusing(action):
            node, weights = describe_layer(layer)
            automatic = self._state.context.named_by_keras(layer)
        if is_subclassed(layer) and (call := first_call_after(self._state, edit(node, automatic), node)):
            with refusing(action), self._state.context.local():
                node, weights = describe_layer(layer, call)
        return edit(node, automatic), weights

    def insert(
        self,
        layer: Any,
        *,
        after: str | Sequence[str] | None = None,
        before: str | Sequence[str] | None = None,
        inputs: Sequence[str] | str | None = None,
    ) -> Report:
        """Splices in a layer or a whole model. With no place given, it goes at the end.

        With a list for `after` or `before`, each place gets a layer of its own, all in one step. They are numbered, as
        `drop`, `drop_1` and so on, and share neither weights nor randomness. Two lists are taken in pairs.

        Args:
            layer: A Keras layer, a model or a `keras.Input`. A built one brings a copy of its weights.
            after: Puts it on every edge out of this layer.
            before: Puts it on the edge into this layer. With `after`, on the edge between the two.
            inputs: The layers that feed it, as for the merge of a skip connection. With no `after` or `before`, it
                starts a branch, whose end is a further output until another layer takes it. With `[]` it is loose,
                and must be connected later in the same batch.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If the place is unknown or ambiguous, a list is empty, the name is taken, or the shapes do not
                fit.
        """
        feeds = as_names(inputs)
        loose = inputs is not None and not isinstance(inputs, str) and not feeds
        with refusing("insert"):
            places = places_in(after, before)
            if inputs is not None and len(places) > 1:
                raise EditError("inputs= is for one place. Insert each layer by itself, in one editor.batch().")
        taken = {node.name for _, node in self._graph().walk()} if len(places) > 1 else set()

        def insertion(number: int, node: Node, automatic: bool) -> edits.Edit:
            if number or (automatic and len(places) > 1):
                name = free_name(stem_of(node.class_name) if automatic else node.name, taken)
                node = with_other_seeds(node, number).named(name)
            taken.add(node.name)
            return edits.Insert(node, *places[number], feeds, automatic, loose)

        steps = [self._step_with(layer, "insert", partial(insertion, at)) for at in range(len(places))]
        with self._state.context.local():  # Layers that bring the same variable would share it.
            steps = [(edit, own_copies(weights) if at else weights) for at, (edit, weights) in enumerate(steps)]
        return self._edit_all(steps)

    def remove(self, *names: str) -> Report:
        """Removes layers, and joins their neighbours.

        A merge is replaced by its input with most layers behind it. A branch that no longer reaches an output goes
        too. One of several outputs takes its branch and its loss along, and any input that only it used.

        Args:
            *names: The layers to remove.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown, or what is left does not fit together or does not fit the labels.
        """
        return self._edit(edits.Remove(names))

    def replace(self, name: str, layer: Any) -> Report:
        """Puts another layer in a layer's place.

        Args:
            name: The layer that goes.
            layer: The one that comes. It takes the old name, unless you named it. A built one brings a copy of its
                weights.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If the name is unknown, or the shapes do not fit.
        """
        return self._edit(*self._step_with(layer, f'replace "{name}"', partial(edits.Replace, name)))

    def update(self, name: str | Sequence[str], /, **settings: Any) -> Report:
        """Changes a layer's settings. A new width is carried to the layers that depend on it.

        Args:
            name: The layer, or a list of layers, such as `find` gives. They change in one step, with one repair.
            **settings: Keys of its config, such as `units=64` or `kernel_regularizer=L2()`. An input takes `shape`.
                A wrapper, such as Bidirectional, passes a setting on to its layer. An argument of the layer's call,
                such as `training` or `use_causal_mask`, is set for each of its calls, and `None` takes it away.
                Given an `activation`, a layer that is nothing else, such as a ReLU, becomes an Activation.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name or a setting is unknown, the list is empty, Keras refuses a value, or the shapes do
                not fit.
        """
        with refusing("update"):
            names = without_repeats(names_in(name))
        return self._edit_all([self._update_step(each, settings) for each in names])

    def _update_step(self, name: str, settings: Mapping[str, Any]) -> _Step:
        with refusing(f'update "{name}"'):
            check_has_own_settings(self._graph(), name, settings)
            plain, objects = describe_settings(settings)
            assigned = live_settings(settings)
            node = dict(self._graph().walk()).get(name) if isinstance(name, str) else None
            if node and settings.keys() == {"activation"} and is_only_activation(node):
                layer = activation_in_place_of(node, settings["activation"], self._state.context)
                return edits.Replace(name, describe_layer(layer)[0], automatic_name=True), {}
            parameters, inner = call_parameters(node) if node else (), None
            arguments = {key: each for key, each in plain.items() if key not in ("name", "trainable", *parameters[1:])}
            if node and node.inner and node.inner.subclassed == "traced" and arguments:
                with self._state.locked(), self._state.context.active():
                    inner = with_arguments(node, arguments)
        return edits.Update(name, plain, objects, assigned, parameters, inner), {}

    def rename(self, name: str, new: str) -> Report:
        """Renames a layer, which keeps its weights. Data and losses in dicts follow the new name.

        Args:
            name: The layer.
            new: A name that matches `[A-Za-z0-9][A-Za-z0-9_.-]*`, since TensorFlow cannot train others.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If `name` is unknown, or `new` is taken or not valid.
        """
        return self._edit(edits.Rename(name, new))

    def connect(self, name: str, inputs: Sequence[str] | str) -> Report:
        """Feeds a layer from other layers. What then no longer reaches an output goes.

        Args:
            name: The layer.
            inputs: The layers that feed it from now on. With `[]` it is loose, and must be connected later in the
                same batch.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown, the graph would have a cycle, or the shapes do not fit.
        """
        return self._edit(edits.Connect(name, as_names(inputs)))

    def set_outputs(self, names: Sequence[str] | Mapping[str, str] | str) -> Report:
        """Makes these layers the model's outputs, and cuts off the rest.

        An output that stays keeps its loss, metrics and labels.

        Args:
            names: A name or a list of names. A dict from keys to names gives a dict of outputs.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown, or there is none.
        """
        return self._edit(edits.SetOutputs(dict(names) if isinstance(names, Mapping) else as_names(names)))

    def freeze(self, *names: str) -> Report:
        """Stops layers from training. Their weights keep their optimizer moments.

        Args:
            *names: The layers. No names means all.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown.
        """
        return self._edit(edits.SetTrainable(names, trainable=False))

    def unfreeze(self, *names: str) -> Report:
        """Lets layers train again, with the moments that they had.

        Args:
            *names: The layers. No names means all.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown.
        """
        return self._edit(edits.SetTrainable(names, trainable=True))

    def reset(self, *names: str) -> Report:
        """Draws new weights from the layers' initializers, which also clears a Normalization's statistics.

        Args:
            *names: The layers. No names means all.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown.
        """
        return self._edit(edits.Reset(names))


class Preview(Edits, SizeEdits):
    """What `editor.preview` gives: each of the editor's edits, with the same arguments and nothing changed.

    A report is the one that the edit would give, with the loss and metrics in `before` and `after`. Those are from up
    to 32 batches of the validation data, or else of the training data.
    """

    _previews = True

    def __init__(self, find_state: Callable[[], EditorState]) -> None:
        self._find_state = find_state

    @property
    def _state(self) -> EditorState:
        return self._find_state()

    def _edit(self, edit: edits.Edit, weights: LiveVariables | None = None) -> Report:
        return make_edit(self._state, edit, weights or {}, preview=True)


class EditRecorder(Edits):
    """The same edits, made only in `pending`. They need not leave a model that works, and the editor sees none."""

    def __init__(self, state: EditorState) -> None:
        self._of = state
        self.pending = PendingEdits.none_in(state.revision.checked.graph)

    @property
    def _state(self) -> EditorState:
        return self._of

    def assign(self, config: str) -> None:
        self._edit(edits.Assign(config, self._of.known_objects))

    def _graph(self) -> Graph:
        return self.pending.graph

    def _edit(self, edit: edits.Edit, weights: LiveVariables | None = None) -> Report:
        return self._edit_all([(edit, weights or {})])

    def _edit_all(self, steps: Sequence[_Step]) -> Report:
        self.pending = reduce(lambda pending, step: pending.with_edit(*step), steps, self.pending)
        return Report()
