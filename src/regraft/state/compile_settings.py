"""What a model is compiled with, apart from its optimizer, and whether data fits it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import keras

from regraft.backend import backend
from regraft.data.data_checks import handles_nan, input_needs, kind_of_loss, labels_need, non_finite_in_batch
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

_PER_OUTPUT = ("loss", "loss_weights", "metrics", "weighted_metrics")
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
    """

    checked: CheckedGraph
    inputs: Ports
    outputs: Ports
    given: Mapping[str, Any] = field(default_factory=dict)
    given_for: Ports | None = None
    is_from_model: bool = False
    columns: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    lost_loss: str = ""

    @staticmethod
    def of(checked: CheckedGraph) -> CompileSettings:
        graph = checked.graph
        return CompileSettings(checked, Ports.of(graph, graph.inputs), Ports.of(graph, graph.outputs))

    def after_edit(self, checked: CheckedGraph) -> CompileSettings:
        graph = checked.graph
        inputs, outputs = Ports.of(graph, graph.inputs, self.inputs), Ports.of(graph, graph.outputs, self.outputs)
        return replace(self, checked=checked, inputs=inputs, outputs=outputs)._following_heads(self)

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
        return replace(self, given=kept | new, given_for=self.outputs)

    def compiles_like(self, other: CompileSettings) -> bool:
        ours, theirs = ((each.outputs.structure, each.outputs.places_in(self.outputs)) for each in (self, other))
        same_arguments = self.given is other.given and self.given_for is other.given_for
        return same_arguments and self.checked is other.checked and ours == theirs

    def adopt(self, source: Source | None) -> None:
        """Ties a source's lists and dicts to the inputs and outputs that the model has now, whatever later edits do."""
        if source is not None:
            keys = self.inputs.keys_for(source.sample.x), self.outputs.keys_for(source.sample.y)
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
        with suppress(EditError):
            return bool(self._resolved(sample))
        return False

    def loss(self, sample: Batch | None) -> Any:
        try:
            return self._resolved(sample)["loss"]
        except EditError:
            return None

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
        if self.checked.graph.has_parts:
            return False
        own_steps = (self.has_own_loss or self.checked.graph.trained_class is not None) and "loss" in self.given
        open_ended = bool(self._added()) if self.given.get("loss") is not None else not self.lost_loss
        return open_ended and sample is not None and sample.y is not None and not own_steps

    @property
    def uses(self) -> set[Reference]:
        """What the losses and metrics use of the model, as a closure over one of its layers does."""
        return references_in(dict(self.given))

    def arguments(self, sample: Batch | None, layers: LiveLayers) -> dict[str, Any]:
        """For `compile`, of the model that has `layers`."""
        resolve = partial(part_in, layers, self.checked.graph) if layers else lambda reference: reference
        steps = self.steps_per_execution if backend.takes_steps_per_execution else 1
        return {**attached(self._resolved(sample), resolve), "steps_per_execution": steps}

    @property
    def steps_per_execution(self) -> int:
        return int(self.given.get("steps_per_execution", 1))

    def compile(self, model: Any, layers: LiveLayers, sample: Batch | None, **others: Any) -> None:
        """What a subclass's `compile` has once set is in the model's attributes, and must not be set anew."""
        forget_compiled_metrics(model)
        arguments = self.arguments(sample, layers) | others
        (keras.Model if self.is_from_model else type(model)).compile(model, **arguments)
        keep_auto(model, arguments.get("jit_compile", AUTO))

    def _resolved(self, sample: Batch | None) -> dict[str, Any]:
        """What was given, under the outputs' present names, with an inferred loss if there is none."""
        arguments = {**self.given, **{key: self._per_output(key) for key in _PER_OUTPUT}}
        if sample is not None and self.infers_loss(sample):
            with suppress(EditError) if self.has_own_loss else nullcontext():  # Its labels may mean something else.
                return arguments | self._inferred(arguments, sample)
        return arguments

    def _inferred(self, arguments: Mapping[str, Any], sample: Batch) -> dict[str, Any]:
        graph, count = self.checked.graph, len(self.outputs.each)
        labels = keras.tree.flatten(self.outputs.arranged(sample.y, "labels for"))
        losses, metrics = (self.outputs.spread(arguments[key], key) for key in ("loss", "metrics"))
        for place in self._added() if self.given.get("loss") is not None else range(count):
            ref = graph.output_refs[place]
            losses[place], metric = infer_loss(
                labels[place], self.checked.spec_of(ref).shape, last_activation(graph, ref)
            )
            if place in self._added() or not arguments["metrics"]:
                metrics[place] = [metric]
        inferred = {"loss": self.outputs.packed(losses)}
        if self._added() or not arguments["metrics"]:
            inferred["metrics"] = self.outputs.packed([each or [] for each in metrics])
        return inferred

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
        if not self.takes_any_data:
            return self.arranged(batch).packed()
        labels = (self.outputs.as_given(each, "labels for") for each in batch[1:])
        return Batch(self.inputs.as_given(batch.x, "inputs"), *labels).as_in(source)

    def arranged(self, batch: Batch) -> Batch:
        y = self.outputs.rekeyed(batch.y)
        if isinstance(y, dict) and all(name in y for name in self.outputs.keys):
            y = self.outputs.arranged(y, "labels for")
        weight = self.outputs.rekeyed(batch.sample_weight)
        if isinstance(weight, dict):
            weight = self.outputs.packed(self.outputs.spread(weight))
        return Batch(self.inputs.arranged(batch.x, "inputs"), y, weight)

    def check(self, source: Source | None, inferred_from: Batch | None = None, verb: str = "gives") -> None:
        """Refuses data that does not fit. A loss yet to be inferred is judged only `inferred_from` a sample."""
        if source is not None and not self.takes_any_data:
            if source.width > 3:
                raise EditError(wrong_width(source.width))
            self.check_inputs(source.sample.x)
            self._check_labels(source.sample, inferred_from, verb)

    def check_inputs(self, x: Any) -> None:
        if self.checked.graph.has_parts:
            return
        arrays = keras.tree.flatten(self.inputs.arranged(x, "inputs"))
        for ref, array in zip(self.checked.graph.input_refs, arrays, strict=True):
            if need := input_needs(array, self.checked.spec_of(ref)):
                raise EditError(f'the input "{ref.layer}" {need}')

    def check_inferred_loss(self, batch: Batch, sample: Batch | None) -> None:
        """Refuses a batch that shows a loss which was inferred from `sample` to be the wrong one."""
        if batch.y is not None and self.infers_loss(sample) and self.loss(sample) is not None:
            labels, losses = (
                keras.tree.flatten(self.outputs.arranged(batch.y, "labels for")),
                self.outputs.spread(self.loss(sample)),
            )
            for place in self._added() if self.given.get("loss") is not None else range(len(losses)):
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
        losses = keras.tree.flatten(self.loss(sample))
        y = batch.y if all(map(kind_of_loss, losses)) and not self.has_own_loss else None
        if gap := non_finite_in_batch(Batch(x, y, batch.sample_weight), first_row):
            raise EditError(f"{what} has {gap}. Drop or fill such values.")

    def _check_labels(self, sample: Batch, inferred_from: Batch | None, verb: str) -> None:
        losses = self.outputs.spread(self._resolved(inferred_from)["loss"])
        if all(loss is None for loss in losses) or self.checked.graph.trained_class or self.has_own_loss:
            return
        if sample.y is None:
            raise EditError("the loss needs labels, but the data has none. Give it as (x, y).")
        if None in losses or (
            len(losses) == 1 and not isinstance(sample.y, dict) and len(keras.tree.flatten(sample.y)) > 1
        ):
            return
        labels = keras.tree.flatten(self.outputs.arranged(sample.y, "labels for"))
        for ref, each, loss in zip(self.checked.graph.output_refs, labels, losses, strict=True):
            shape = self.checked.spec_of(ref).shape
            if need := labels_need(each, shape, loss):
                raise EditError(f"{self.checked.graph.nodes[ref.layer].label} {verb} shape {shape}, but {need}")


def _named(losses: Any) -> str:
    given = (loss for loss in keras.tree.flatten(losses) if loss is not None)
    return ", ".join(getattr(loss, "name", None) or getattr(loss, "__name__", str(loss)) for loss in given)
