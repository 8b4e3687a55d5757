"""What a model is compiled with, apart from its optimizer, and whether data fits it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.data.data_checks import handles_nan, input_needs, kind_of_loss, labels_need, non_finite_in_batch
from regraft.data.labels import ArrayKey, LabelChoices, OutputLabels, sample_weights
from regraft.data.ports import Ports, in_order, tables_in
from regraft.data.sources import Batch, BatchKeys, Source, wrong_width
from regraft.errors import EditError, cause_of, quoted, suggest
from regraft.graph.flat_graph import flatten
from regraft.graph.shapes import CheckedGraph
from regraft.graph.structure import Reference
from regraft.model.build import part_in
from regraft.model.compilation import attached
from regraft.model.copying import references_in
from regraft.model.describe import LiveLayers
from regraft.model.internals import forget_compiled_metrics
from regraft.model.jit_compile import AUTO, keep_auto
from regraft.model.optimizers import Schedule
from regraft.model.parts import STEPS
from regraft.state.fit_options import positive
from regraft.state.losses import (
    PROBABILITIES,
    UNKNOWN,
    check_still_fits,
    infer_loss,
    last_activation,
    loss_for,
    metric_for,
    takes_logits,
)

INFERRED = "auto"
"""In the place of an output's loss."""
_PER_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")
_INPUT_ROWS_JUDGED = 1024
_STARRED = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_OF_KERAS = list(inspect.signature(keras.Model.compile).parameters)[1:]


def compile_keywords(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call of `compile`, by name. Refuses now what Keras would refuse only when it trains."""
    try:
        given = dict(inspect.signature(keras.Model.compile).bind(None, *args, **kwargs).arguments)
        del given["self"]
        if "optimizer" in given:
            given["optimizer"] = keras.optimizers.get(given["optimizer"])
        for loss in keras.tree.flatten(given.get("loss")):
            if loss != INFERRED:
                _check_kind(keras.losses.get(loss), "loss")
        for metric in keras.tree.flatten([given.get("metrics"), given.get("weighted_metrics")]):
            if metric not in ("accuracy", "acc"):
                _check_kind(keras.metrics.get(metric), "metric")
    except (TypeError, ValueError) as error:
        raise EditError(cause_of(error)) from error
    if "steps_per_execution" in given:
        given["steps_per_execution"] = positive("steps_per_execution", given["steps_per_execution"])
    for key in ("metrics", "weighted_metrics"):
        if not isinstance(given.get(key), list | tuple | dict | None):
            raise EditError(f"{key} must be a list or a dict, such as [{given[key]!r}].")
    if any(not isinstance(weight, Real | None) for weight in keras.tree.flatten(given.get("loss_weights"))):
        raise EditError(f"loss_weights must be numbers, not {given['loss_weights']!r}.")
    return given


def _takes(method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    with suppress(TypeError):
        return bool(inspect.signature(method).bind(None, *args, **kwargs))
    return False


def _takes_what_keras_does(compile: Any) -> bool:
    return _takes(compile, (), dict.fromkeys(("optimizer", "steps_per_execution", *_PER_OUTPUT)))


def _check_kind(thing: Any, kind: str) -> None:
    """Keras takes anything that can be called."""
    others = keras.Initializer, keras.Regularizer, keras.constraints.Constraint, Schedule
    is_activation = callable(thing) and any(thing is each for each in vars(keras.activations).values())
    if is_activation or isinstance(thing, others):
        name = getattr(thing, "__name__", type(thing).__name__)
        raise ValueError(f"{name} is not a {kind}. A {kind} takes the labels and the model's outputs.")


@dataclass(frozen=True)
class CompileSettings:
    """Its losses and metrics are as `detached` gives them.

    Attributes:
        given_for: The outputs as they were when the losses and metrics were given.
        columns: The order of a table's columns, by the number of the input or output that it is for.
        is_from_model: Whether they were read off a compiled model, and so have been through its class's `compile`.
        lost_loss: Why the loss in the model's file cannot be used. No other is then inferred in its place.
        choices: The labels that outputs have been given in the place of their own.
    """

    checked: CheckedGraph
    inputs: Ports
    outputs: Ports
    given: Mapping[str, Any] = field(default_factory=dict)
    given_for: Ports | None = None
    is_from_model: bool = False
    columns: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    lost_loss: str = ""
    choices: LabelChoices = field(default_factory=LabelChoices)

    @staticmethod
    def of(checked: CheckedGraph) -> CompileSettings:
        graph = checked.graph
        return CompileSettings(checked, Ports.of(graph, graph.inputs), Ports.of(graph, graph.outputs))

    def after_edit(self, checked: CheckedGraph) -> CompileSettings:
        graph = checked.graph
        inputs, outputs = Ports.of(graph, graph.inputs, self.inputs), Ports.of(graph, graph.outputs, self.outputs)
        choices = self.choices.after_edit(self.outputs, outputs)
        return replace(self, checked=checked, inputs=inputs, outputs=outputs, choices=choices)._following_heads(self)

    def _following_heads(self, before: CompileSettings) -> CompileSettings:
        """Where an output has gone from probabilities to logits or back, its loss and metrics do too."""
        if self.given.get("loss") is None or self.checked is before.checked or self.checked.graph.has_parts:
            return self
        then, graph, old = self.given_for or self.outputs, self.checked.graph, before.checked.graph
        given = dict(self.given)
        places = zip(
            graph.output_refs, self.outputs.places_in(then), self.outputs.places_in(before.outputs), strict=True
        )
        for ref, place, earlier in places:
            losses = then.spread(given["loss"], "loss")
            if place is None or (of_logits := takes_logits(losses[place])) is None:
                continue
            gives = last_activation(graph, ref)
            logits = gives not in PROBABILITIES
            was = None if earlier is None else last_activation(old, old.output_refs[earlier]) not in PROBABILITIES
            if gives == UNKNOWN or logits in (of_logits, was):
                continue
            loss = losses[place] = loss_for(logits, losses[place])
            given["loss"] = then.packed(losses)
            for key in (key for key in ("metrics", "weighted_metrics") if given.get(key)):
                metrics: list[Any] = [keras.tree.flatten(each) if each else [] for each in then.spread(given[key], key)]
                metrics[place] = [metric_for(logits, each, loss) for each in metrics[place]]
                given[key] = then.packed(metrics)
        return self if given["loss"] is self.given["loss"] else replace(self, given=given)

    def compiled_with(self, given: Mapping[str, Any]) -> CompileSettings:
        """Without a new loss, the old loss and its metrics stay. `steps_per_execution` stays until another is given."""
        new = {key: value for key, value in given.items() if key != "optimizer"}
        if self.steps_per_execution > 1:
            new.setdefault("steps_per_execution", self.steps_per_execution)
        if not new.keys() & set(_PER_OUTPUT):
            return replace(self, given={key: self.given[key] for key in _PER_OUTPUT if key in self.given} | new)
        kept = {} if "loss" in given else {key: self._per_output(key) for key in _PER_OUTPUT if key in self.given}
        losses = zip(self.outputs.each, self.outputs.spread(given.get("loss")), strict=True)
        # An output with no labels that is given a loss is to be asked for labels again.
        unlabelled = {number for number, key in self.choices.chosen.items() if key is None}
        choices = self.choices.without(unlabelled & {port.number for port, loss in losses if loss is not None})
        return replace(self, given=kept | new, given_for=self.outputs, choices=choices)

    def with_labels(self, chosen: Mapping[int, ArrayKey | None], sample: Batch | None) -> CompileSettings:
        """By the outputs' places. One that gets labels and has no loss gets that inferred. Others keep their labels."""
        settings, arguments = self, self.restated()
        losses = self.outputs.spread(arguments.get("loss"))
        lossless = [place for place, key in chosen.items() if key and losses[place] is None]
        if lossless and self.given.get("loss") is not None:
            losses = [INFERRED if place in lossless else loss for place, loss in enumerate(losses)]
            given = {**self.given, **arguments, "loss": self.outputs.packed(losses)}
            settings = replace(self, given=given, given_for=self.outputs)
        return replace(
            settings, choices=self.labels.choosing({**self.labels_lost_in(settings, sample), **chosen}, sample)
        )

    def labels_lost_in(self, other: CompileSettings, sample: Batch | None) -> dict[int, ArrayKey | None]:
        """The choices that would give each output, with other losses, the labels that it has here."""
        now, then = (dict(enumerate(each.labels.keys(sample))) for each in (self, other))
        unlabelled = set(self.unlabelled) - set(other.unlabelled)
        return {place: key for place, key in now.items() if (key and key != then[place]) or place in unlabelled}

    def restated(self) -> dict[str, Any]:
        """Arguments of `compile` for the present outputs that would change nothing."""
        arguments = {**self.given, **{key: self._per_output(key) for key in _PER_OUTPUT}}
        losses, places = self.outputs.spread(arguments["loss"]), self._open()
        arguments["loss"] = self.outputs.packed([INFERRED if at in places else each for at, each in enumerate(losses)])
        return {key: value for key, value in arguments.items() if value is not None and key != "steps_per_execution"}

    @cached_property
    def labels(self) -> OutputLabels:
        losses = list(zip(self.outputs.each, self.outputs.spread(self._per_output("loss")), strict=True))
        given = [(port, loss) for at, (port, loss) in enumerate(losses) if at not in self._added() and loss != INFERRED]
        trained = [port.number for port, loss in given if loss is not None]
        return OutputLabels(self.choices, self.inputs, self.outputs, trained if len(trained) < len(given) else ())

    @property
    def unlabelled(self) -> list[int]:
        """The outputs for which no labels were chosen. Their losses and metrics are kept, and not used."""
        return [place for place, key in self.choices.made_for(self.outputs).items() if key is None]

    @property
    def can_choose_labels(self) -> bool:
        """Not if `labels` is an argument of its class's own `compile`."""
        return bool(self.outputs.each) and "labels" not in inspect.signature(self._class.compile).parameters

    def compiles_like(self, other: CompileSettings) -> bool:
        ours, theirs = ((each.outputs.structure, each.outputs.places_in(self.outputs)) for each in (self, other))
        same_arguments = self.given is other.given and self.given_for is other.given_for
        same_arguments &= self.choices.made_for(self.outputs) == other.choices.made_for(other.outputs)
        return same_arguments and self.checked is other.checked and ours == theirs

    def adopt(self, source: Source | None) -> None:
        """Ties a source's lists and dicts to the inputs and outputs that the model has now, whatever later edits do."""
        if source is not None:
            x, y, _ = source.sample
            keys = self.inputs.keys_for(x), self.choices.list_keys(y) or self.outputs.keys_for(y)
            source.use_keys(BatchKeys(*keys, partial(in_order, self.inputs, self.outputs, self.columns)))

    def knowing_columns_of(self, source: Source | None) -> CompileSettings:
        """The first table for an input or output sets the order, and so does one after an edit of that width."""
        graph, columns = self.checked.graph, dict(self.columns)
        sides = (self.inputs, graph.input_refs), (self.outputs, graph.output_refs)
        for (ports, refs), part in zip(sides, source.sample[:2], strict=True) if source else ():
            for place, table in tables_in(ports, part):
                number, names = ports.each[place].number, table.columns
                known, width = columns.get(number, ()), self.checked.spec_of(refs[place]).shape[-1]
                if not known or len(known) != len(names) == width:
                    columns[number] = (
                        *(each for each in known if each in names),
                        *(each for each in names if each not in known),
                    )
        return replace(self, columns=columns)

    def check_outputs_are_named(self, given: Mapping[str, Any]) -> None:
        """Refuses losses, weights or metrics for outputs that the model does not have."""
        names, count = self.outputs.keys, len(self.outputs.each)
        for key in _PER_OUTPUT:
            value = self.outputs.rekeyed(given.get(key))
            if isinstance(value, dict) and (unknown := [name for name in value if name not in names]):
                raise EditError(f'{key} names an output "{unknown[0]}" that there is not. {suggest(unknown[0], names)}')
            if key in ("loss", "loss_weights") and isinstance(value, list | tuple) and len(value) != count:
                raise EditError(f"{key} has {len(value)} entries, but the model's outputs are {quoted(names)}.")

    def loss_names(self, sample: Batch | None) -> str:
        """Empty if there is no loss, or none can be inferred."""
        return _named(self.loss(sample))

    def losses(self, sample: Batch | None) -> list[str]:
        """The name of each output's loss, which is empty if it has none."""
        return list(map(_named, self.outputs.spread(self.loss(sample))))

    def resolves(self, sample: Batch | None) -> bool:
        if (self.lost_loss and "loss" not in self.given) or self._awaits_own_compile:
            return False
        if not (self.given or sample or self.has_own_loss):
            return False
        return not self._resolved(sample)[1]

    def loss(self, sample: Batch | None) -> Any:
        """With None for each output that has none, or none that can be inferred yet."""
        return self._resolved(sample)[0]["loss"]

    @property
    def why_it_cannot_train(self) -> str:
        if self._awaits_own_compile:
            names = list(inspect.signature(self._class.compile).parameters)[1:]
            return f"a {self._class.__name__} has a compile of its own. Call editor.compile({', '.join(names)})."
        if self.lost_loss:
            return f"there is no loss. Call editor.compile(loss=…). {self.lost_loss}"
        return "there is no loss. Call editor.compile(loss=…), or give data with labels to infer one from."

    def is_for_class(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether these arguments are for the `compile` of the model's own class.

        Not those of Keras' that it only hands on: it would put its defaults in the place of all that is not given.
        """
        if (own := self._class.compile) is keras.Model.compile:
            return False
        if self._awaits_own_compile or not set(_OF_KERAS).issuperset(kwargs):
            return True
        _, *named = (each for each in inspect.signature(own).parameters.values() if each.kind not in _STARRED)
        needs_more = any(each.default is each.empty and each.name != "optimizer" for each in named)
        has_own_order = any(each.name != name for each, name in zip(named[: len(args)], _OF_KERAS, strict=False))
        return _takes(own, args, kwargs) and (needs_more or has_own_order or not _takes_what_keras_does(own))

    @property
    def _awaits_own_compile(self) -> bool:
        """Whether its class's `compile` has yet to be called, and takes other arguments than Keras'."""
        own = self._class.compile
        return not (self.is_from_model or own is keras.Model.compile or _takes_what_keras_does(own))

    @property
    def _class(self) -> Any:
        return self.checked.graph.trained_class or keras.Model

    def _has_own(self, *methods: str) -> bool:
        """Whether it has any of these from its class, or set on itself."""
        attributes = self.checked.graph.attributes
        return any(
            name in attributes or getattr(self._class, name) is not getattr(keras.Model, name) for name in methods
        )

    @property
    def has_own_loss(self) -> bool:
        """Whether the model works out its loss in its own way."""
        return self._has_own(*STEPS)

    @property
    def takes_any_data(self) -> bool:
        """Whether it is for the user's code to say what the data means. A GAN's is not its input."""
        return self.checked.graph.has_parts or self._has_own("train_step", "test_step")

    def has_loss_only_in_training(self, sample: Batch | None) -> bool:
        return (
            self._has_own("train_step")
            and not self._has_own("test_step", "compute_loss")
            and not self.loss_names(sample)
        )

    def infers_loss(self, sample: Batch | None) -> bool:
        if sample is None or (sample.y is None and not any(self.choices.made_for(self.outputs).values())):
            return False
        return bool(set(self._open()) - set(self.unlabelled))

    @property
    def uses(self) -> set[Reference]:
        """What the losses and metrics use of the model, as a closure over one of its layers does."""
        return references_in(dict(self.given))

    def arguments(self, sample: Batch | None, layers: LiveLayers) -> dict[str, Any]:
        """For `compile`, of the model that has `layers`."""
        resolve = partial(part_in, layers, self.checked.graph) if layers else lambda reference: reference
        steps = self.steps_per_execution if backend.takes_steps_per_execution else 1
        return {**attached(self._resolved(sample)[0], resolve), "steps_per_execution": steps}

    @property
    def steps_per_execution(self) -> int:
        return int(self.given.get("steps_per_execution", 1))

    def compile(self, model: Any, layers: LiveLayers, sample: Batch | None, **others: Any) -> None:
        """What a subclass's `compile` has once set is in the model's attributes, and must not be set anew."""
        forget_compiled_metrics(model)
        arguments = self.arguments(sample, layers) | others
        (keras.Model if self.is_from_model else type(model)).compile(model, **arguments)
        keep_auto(model, arguments.get("jit_compile", AUTO))

    def _resolved(self, sample: Batch | None) -> tuple[dict[str, Any], dict[int, str]]:
        """What was given, under the outputs' present names and with inferred losses, and why any could not be."""
        arguments, failures = {**self.given, **{key: self._per_output(key) for key in _PER_OUTPUT}}, {}
        entries = {key: self.outputs.spread(arguments[key], key) for key in ("loss", "metrics", "weighted_metrics")}
        losses, metrics, _ = entries.values()
        lacking = {place for place, loss in enumerate(losses) if loss == INFERRED} | set(self.unlabelled)
        changed = {"loss"} if lacking else set()
        if sample is not None and self.infers_loss(sample):
            keys = self.labels.keys(sample)
            for place in sorted(set(self._open()) - set(self.unlabelled)):
                try:
                    was_left_open = losses[place] == INFERRED and not metrics[place]
                    losses[place], metric = self.inferred(place, keys[place], sample)
                except EditError as error:
                    failures[place] = str(error)
                    continue
                lacking.discard(place)
                changed.add("loss")
                if was_left_open or place in self._added() or not arguments["metrics"]:
                    metrics[place] = [metric]
                    changed.add("metrics")
        for key, values in entries.items():
            if key in changed or any(values[place] for place in lacking):
                values = [None if place in lacking else each for place, each in enumerate(values)]
                values = values if key == "loss" else [keras.tree.flatten(each) if each else [] for each in values]
                arguments[key] = self.outputs.packed(values) if any(values) else None
        return arguments, {} if self.has_own_loss else failures  # Its labels may mean something else.

    def inferred(self, place: int, key: ArrayKey | None, sample: Batch) -> tuple[Any, Any]:
        """The loss and the metric for an output with those labels."""
        if key is None:
            raise EditError(self.labels.lack_of(place, sample))
        graph, labels = self.checked.graph, self.labels.array(sample, key)
        if key.is_input and isinstance(labels, np.ndarray):
            labels = labels[:_INPUT_ROWS_JUDGED]
        ref = graph.output_refs[place]
        return infer_loss(labels, self.checked.spec_of(ref).shape, last_activation(graph, ref))

    def _open(self) -> list[int]:
        """The outputs whose losses are to be inferred."""
        count = len(self.outputs.each)
        places = self._added()
        if self.given.get("loss") is None:
            places = [] if self.lost_loss else list(range(count))
        if (self.has_own_loss or self.checked.graph.trained_class is not None) and "loss" in self.given:
            places = [place for place in places if self.choices.made_for(self.outputs).get(place)]
        losses = self.outputs.spread(self._per_output("loss"))
        return [place for place in range(count) if place in places or losses[place] == INFERRED]

    def _added(self) -> list[int]:
        """The outputs that have come since the losses were given."""
        places = self.outputs.places_in(self.given_for or self.outputs)
        return [index for index, place in enumerate(places) if place is None]

    def _per_output(self, key: str) -> Any:
        """One argument of `compile`. Its entries follow their outputs when edits drop, add or reorder some."""
        value, then = self.given.get(key), self.given_for or self.outputs
        places = self.outputs.places_in(then)
        dicts = [ports.keys for ports in (then, self.outputs) if isinstance(ports.structure, dict)]
        if value is None or (places == list(range(len(then.each))) and dicts in ([], dicts[:1] * 2)):
            return self.outputs.rekeyed(then.bound(value))
        entries = then.spread(value, key)
        entries = [None if place is None else entries[place] for place in places]
        if key == "loss_weights":
            entries = [1.0 if entry is None else entry for entry in entries]
        elif key != "loss":
            entries = [keras.tree.flatten(entry) if entry else [] for entry in entries]
        return self.outputs.packed(entries)

    def for_step(self, batch: Batch, source: Source) -> Any:
        """What the model's `train_step` or `test_step` is given."""
        # Several batches may have been stacked for one call.
        ranks = [_rank_of(each.sample_weight) for each in (batch, source.sample)]
        batch = self.labelled(batch, stacked_axes=ranks[0] - ranks[1] if all(ranks) else 0)
        if not self.takes_any_data:
            return self.arranged(batch).packed()
        if self.choices.made_for(self.outputs):
            return batch._replace(x=self.inputs.as_given(batch.x, "inputs")).packed()
        labels = (self.outputs.as_given(each, "labels for") for each in batch[1:])
        return Batch(self.inputs.as_given(batch.x, "inputs"), *labels).as_in(source)

    def labelled(self, batch: Batch, stacked_axes: int = 0) -> Batch:
        """With the labels and weights that each output learns from. All who read a batch's labels read them here."""
        labels = self.labels
        if not self.choices.made_for(self.outputs):
            keys = [] if self.has_own_loss or len(self.outputs.each) < 2 else labels.keys(batch)
            if all(keys) or not any(keys):
                return batch._replace(sample_weight=sample_weights(batch)[0])
        ranks = [len(self.checked.spec_of(ref).shape) for ref in self.checked.graph.output_refs]
        parts = labels.arrays(batch), labels.weights(batch, ranks, stacked_axes)
        return Batch(batch.x, *(self.outputs.packed(each) if _rank_of(each) else None for each in parts))

    def arranged(self, batch: Batch) -> Batch:
        y = self.outputs.rekeyed(batch.y)
        if isinstance(y, dict) and all(name in y for name in self.outputs.keys):
            y = self.outputs.arranged(y, "labels for")
        weight = self.outputs.rekeyed(batch.sample_weight)
        if isinstance(weight, dict):
            weight = self.outputs.packed(self.outputs.spread(weight))
        return Batch(self.inputs.arranged(batch.x, "inputs"), y, weight)

    def check(
        self, source: Source | None, inferred_from: Batch | None = None, verb: str = "gives", name: str = ""
    ) -> None:
        """Refuses data that does not fit, by its `name`. A loss to infer is judged only `inferred_from` a sample."""
        if source is None or self.takes_any_data:
            return
        if self.outputs.each and len(self.unlabelled) == len(self.outputs.each) and inferred_from is not None:
            raise EditError("no output has labels. Choose some in a Labels menu, or with editor.compile(labels=…).")
        try:
            if source.width > 3:
                raise EditError(wrong_width(source.width))
            self.check_inputs(source.sample.x)
            for misfit in self.misfits(source.sample, inferred_from, verb).values():
                raise EditError(misfit)
        except EditError as error:
            raise EditError(f"{name} does not fit: {error}") if name else error from None

    def check_inputs(self, x: Any) -> None:
        if self.checked.graph.has_parts:
            return
        arrays = keras.tree.flatten(self.inputs.arranged(x, "inputs"))
        for ref, array in zip(self.checked.graph.input_refs, arrays, strict=True):
            if need := input_needs(array, self.checked.spec_of(ref)):
                raise EditError(f'the input "{ref.layer}" {need}')

    def check_inferred_loss(self, batch: Batch, sample: Batch | None) -> None:
        """Refuses a batch that shows a loss which was inferred from `sample` to be the wrong one."""
        if self.infers_loss(sample):
            labels, losses = self.labels.arrays(batch), self.outputs.spread(self.loss(sample))
            for place in self._open():
                check_still_fits(labels[place], losses[place])

    def check_finite(self, batch: Batch, sample: Batch | None, what: str, first_row: int = 0) -> None:
        """Refuses NaN and infinity, unless the model or a loss of the user's may be meant to deal with them."""
        try:
            x = keras.tree.flatten(self.inputs.arranged(batch.x, "inputs"))
        except EditError:
            if self.takes_any_data:
                return
            raise
        if not self.checked.graph.has_parts and non_finite_in_batch(Batch(x), first_row):
            flat = flatten(self.checked)
            x = [None if handles_nan(flat, wire) else each for wire, each in zip(flat.inputs, x, strict=True)]
        y = None
        if batch.y is not None and not self.has_own_loss:
            pairs = zip(self.labels.arrays(batch), self.outputs.spread(self.loss(sample)), strict=True)
            y = [labels for labels, loss in pairs if kind_of_loss(loss)]
        if gap := non_finite_in_batch(Batch(x, y, batch.sample_weight), first_row):
            raise EditError(f"{what} has {gap}. Drop or fill such values.")

    def misfits(self, sample: Batch, inferred_from: Batch | None, verb: str = "gives") -> dict[int, str]:
        """Why outputs cannot learn from the sample's labels, by place.

        With nothing to infer from, the data is only being assigned, and labels may be chosen later: for a new
        output, or where several outputs have one array between them.
        """
        (arguments, found), labels, graph = self._resolved(inferred_from), self.labels, self.checked.graph
        losses, chosen = self.outputs.spread(arguments["loss"]), self.choices.made_for(self.outputs)
        is_edited = bool(self.outputs.earlier or chosen)
        if self.has_own_loss or (graph.trained_class and not is_edited):
            return found
        if (
            len(losses) == 1
            and not chosen
            and isinstance(sample.y, list | tuple)
            and len(keras.tree.flatten(sample.y)) > 1
        ):
            return {} if losses[0] else found  # A loss of the user's may take several.
        keys = labels.keys(sample)
        is_shared = len(keys) > 1 == len(labels.label_arrays(sample.y)) and not isinstance(sample.y, dict)
        may_wait = inferred_from is None and (is_shared or (is_edited and any(keys)))
        for place, (ref, key, loss) in enumerate(zip(graph.output_refs, keys, losses, strict=True)):
            shape = self.checked.spec_of(ref).shape
            if loss is None or (key is None and may_wait and place not in chosen):
                continue
            if key is None:
                found[place] = labels.lack_of(place, sample)
            elif (place in chosen or not graph.trained_class) and (
                need := labels_need(labels.array(sample, key), shape, loss)
            ):
                found[place] = f"{graph.nodes[ref.layer].label} {verb} shape {shape}, but {need}"
        return found


def _rank_of(nest: Any) -> int:
    """That of its first array, or 0 if it has none."""
    return next((len(each.shape) for each in keras.tree.flatten(nest) if hasattr(each, "shape")), 0)


def _named(losses: Any) -> str:
    given = (loss for loss in keras.tree.flatten(losses) if loss is not None)
    return ", ".join(getattr(loss, "name", None) or getattr(loss, "__name__", str(loss)) for loss in given)
