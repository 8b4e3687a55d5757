"""The teacher of one run: a private copy of a model, and which of its outputs teaches which of the editor's."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.data.data_checks import kind_of_loss, non_finite_in_batch, running_on_data
from regraft.data.ports import Ports, in_order
from regraft.data.preprocessing import Preprocessing
from regraft.data.sources import Batch, Source, for_keras
from regraft.errors import EditError, quoted
from regraft.model.build import build_model
from regraft.model.check import check
from regraft.model.distillation import TaughtOutput, TeacherTargets
from regraft.model.internals import function_arguments
from regraft.model.jit_compile import predicting_with_xla_fallback
from regraft.state.checkpoints import Snapshot
from regraft.state.compile_settings import CompileSettings
from regraft.state.editor_state import EditorState
from regraft.state.fit_options import FitOptions
from regraft.state.losses import PROBABILITIES, UNKNOWN, infer_loss, last_activation, takes_logits
from regraft.state.opening import open_source

_REGRESSION = {"mse", "mae", "msle", "mape", "huber", "logcosh", "cosinesimilarity", "poisson"}
_REGRESSION |= {f"mean{each}error" for each in ("squared", "absolute", "squaredlogarithmic", "absolutepercentage")}


def teacher_snapshot(state: EditorState, teacher: object, options: FitOptions) -> Snapshot:
    """Of a checkpoint's name, an editor's state or a model. The caller holds no lock, since it takes the teacher's."""
    if isinstance(teacher, str):
        return state.checkpoints.find(teacher).snapshot
    if isinstance(teacher, keras.Model):
        if not teacher.built:
            raise EditError("the teacher has not been built. Give a model that has been trained.")
        with _of_teacher():
            data = options.x or state.data
            teacher = open_source(teacher, data, check, copy=True, custom_objects=None, cache_bytes=0, seed=0)
    if not isinstance(teacher, EditorState):
        raise EditError(
            f"the teacher must be a checkpoint's name, an editor or a keras.Model, not a {type(teacher).__name__}."
        )
    with _of_teacher(), teacher.outside_batch("copy it"):
        teacher.check_has_layers()
        return teacher.snapshot()


@contextmanager
def _of_teacher() -> Iterator[None]:
    """What is refused in here speaks of "the model", and means the teacher."""
    try:
        yield
    except EditError as error:
        raise EditError(f"the teacher cannot be used: {error.cause}") from error.__cause__


class _Match(NamedTuple):
    """`place` is among the teacher's outputs. Labels of the class `ignored` count for nothing."""

    output: TaughtOutput
    place: int
    ignored: int | None


class Teacher:
    """Callers hold the editor's lock. It follows the editor's outputs through edits, as the labels do."""

    def __init__(self, state: EditorState, snapshot: Snapshot) -> None:
        self._state, self._settings = state, snapshot.training.compile_settings
        self._matches: list[_Match] = []
        for whose, settings in (("the teacher", self._settings), ("the model", state.compile_settings)):
            if settings.checked.graph.has_parts:
                raise EditError(f"{whose} is made of parts and has no outputs of its own, which distillation needs.")
        with state.context.local():
            variables = state.memory_retry.attempt(snapshot.new_variables)
            self._model = build_model(snapshot.checked, variables)[0]
            self._preprocess = Preprocessing.of(snapshot.checked.graph, variables.__getitem__)
        is_eager = any(each.given.get("run_eagerly") for each in (self._settings, state.compile_settings))
        if is_eager or self._settings.given.get("jit_compile") is False:
            self._model.jit_compile = False
        self._model.run_eagerly = is_eager
        vars(self._model)["predict_step"] = partial(keras.Model.predict_step, self._model)  # Its own may decode.
        self._is_fed_alike = True

    def follow(self, source: Source) -> None:
        """Matches the outputs of the model as it is now, or refuses it."""
        own, theirs = self._state.compile_settings, self._state.preprocessing
        # One preprocessor serves both, since it may crop or mask at random.
        self._is_fed_alike = self._preprocess is None or (theirs is not None and theirs.is_like(self._preprocess))
        if self._is_fed_alike:
            self._inputs(source.sample.x)
        losses = own.outputs.spread(own.loss(self._state.sample))
        places = _places(own.outputs, self._settings.outputs)
        with self._state.context.local():
            self._matches = [
                self._match(place, of_teacher, loss, own.labelled(source.sample))
                for place, (of_teacher, loss) in enumerate(zip(places, losses, strict=True))
                if of_teacher is not None and (loss is not None or not any(losses))
                if "float" in own.checked.spec_of(own.checked.graph.output_refs[place]).dtype
            ]
        if not self._matches:
            raise EditError(
                f"the teacher's outputs are {quoted(self._settings.outputs.keys)}, and none stands for one that the "
                f"model trains. Those of the model are {quoted(own.outputs.keys)}."
            )

    def targets(self, batch: Batch, raw: Batch) -> TeacherTargets:
        """`raw` is the batch as it was before any preprocessor."""
        settings = self._state.compile_settings
        labels, weights = map(settings.outputs.spread, settings.labelled(batch)[1:])
        predicted, arrays = self._predict(batch if self._is_fed_alike else self._preprocessed(raw, batch)), []
        for output, place, ignored in self._matches:
            values = predicted[place]
            if np.isnan(values).any() and not non_finite_in_batch(Batch(batch.x), None):
                raise EditError(f'the teacher gives NaN for "{output.name}".')
            arrays.append({"values": values})
            if (weight := weights[output.place]) is not None:
                weight = keras.ops.convert_to_numpy(weight)  # A loss of the user's may take one for a whole sequence.
                arrays[-1]["sample_weight"] = weight.reshape(weight.shape + (1,) * (values.ndim - 1 - weight.ndim))
            if ignored is not None:
                arrays[-1]["mask"] = keras.ops.convert_to_numpy(labels[output.place]) != ignored
        return TeacherTargets(tuple(each.output for each in self._matches), arrays)

    def close(self) -> None:
        """Frees its weights now. An error of the run may keep this object, and Keras' models are cycles."""
        self._model = self._preprocess = None
        gc.collect()

    def _predict(self, batch: Batch) -> list[Any]:
        x = for_keras(self._inputs(batch.x))
        local = self._state.context.local()
        with (
            _of_teacher(),
            running_on_data(),
            local,
            backend.no_gradients(),
            backend.retracing_expected(),
            predicting_with_xla_fallback(self._model),
        ):
            # The method of a model with a preprocessor would apply that again.
            return list(keras.tree.flatten(keras.Model.predict_on_batch(self._model, x)))

    def _preprocessed(self, raw: Batch, batch: Batch) -> Batch:
        assert self._preprocess is not None
        with _of_teacher():
            own = self._preprocess(raw)
        these, those = (keras.tree.flatten(each.y) for each in (own, batch))
        if len(these) != len(those) or not all(map(np.array_equal, these, those)):
            raise EditError(
                "the teacher's preprocessor makes other labels than the model's, so their outputs stand for different "
                "things. If the two have the same tokens, set the teacher's preprocessor to None."
            )
        return own

    def _inputs(self, x: Any) -> Any:
        """By name where the teacher knows the names, and otherwise by position."""
        settings = self._settings
        with _of_teacher():
            try:
                arranged = settings.inputs.arranged(x, "inputs")
            except EditError:
                if isinstance(self._state.compile_settings.inputs.structure, dict) and len(settings.inputs.each) > 1:
                    raise
                by_position = keras.tree.flatten(self._state.compile_settings.inputs.arranged(x, "inputs"))
                arranged = settings.inputs.arranged(by_position, "inputs")
            settings.check_inputs(arranged)
            if in_order(settings.inputs, settings.outputs, settings.columns, given := Batch(arranged)) is not given:
                raise EditError("it takes the table's columns in another order than this editor does.")
        return arranged

    def _match(self, place: int, of_teacher: int, loss: Any, sample: Batch) -> _Match:
        own, teacher = self._state.compile_settings, self._settings
        teachers_loss = teacher.outputs.spread(teacher.loss(None))[of_teacher]
        activation, teachers = _activation(own, place, loss), _activation(teacher, of_teacher, teachers_loss)
        logits = activation not in PROBABILITIES
        shape, teachers_shape = (
            each.checked.spec_of(each.checked.graph.output_refs[at]).shape
            for each, at in ((own, place), (teacher, of_teacher))
        )
        is_regression = kind_of_loss(loss) in _REGRESSION and (logits or not takes_logits(teachers_loss))
        arguments = function_arguments(loss) or {}
        weight = own.outputs.spread(own.arguments(self._state.sample, {})["loss_weights"])[place]
        output = TaughtOutput(
            place,
            own.checked.graph.output_refs[place].layer,
            "values" if is_regression else _kind(loss, activation, own.outputs.spread(sample.y)[place], shape),
            loss if is_regression and kind_of_loss(loss) != "meansquarederror" else None,
            1.0 if weight is None else float(weight),
            (logits, logits if teachers == UNKNOWN else teachers not in PROBABILITIES),
            arguments.get("axis", -1),
            getattr(loss, "reduction", "sum_over_batch_size"),
        )
        output.check_shapes(shape, teachers_shape)
        return _Match(output, of_teacher, arguments.get("ignore_class"))


def _places(own: Ports, teachers: Ports) -> Sequence[int | None]:
    """The teacher's output for each of the model's: that from which it stems, or else by name, or else by position."""
    names, theirs = (sorted(each.keys) if isinstance(each.structure, dict) else each.keys for each in (own, teachers))
    inherited = own.places_in(teachers)
    if any(place is not None for place in inherited):
        return inherited
    tell_apart = len(set(names)) == len(own.each) and len(set(theirs)) == len(teachers.each)
    if tell_apart and len(set(names) & set(theirs)) == min(len(names), len(theirs)):
        return [theirs.index(name) if name in theirs else None for name in names]
    return range(len(own.each)) if len(own.each) == len(teachers.each) else [None] * len(own.each)


def _activation(settings: CompileSettings, place: int, loss: Any) -> str:
    """As `last_activation`, which a cross-entropy that takes probabilities overrules."""
    if takes_logits(loss) is False:
        return "sigmoid" if str(kind_of_loss(loss)).startswith("b") else "softmax"
    graph = settings.checked.graph
    found = last_activation(graph, graph.output_refs[place])
    return "linear" if found == UNKNOWN and takes_logits(loss) else found


def _kind(loss: Any, activation: str, labels: Any, shape: Any) -> Literal["classes", "binary", "values"]:
    """Where the loss is no cross-entropy of Keras', the activation tells, or else the labels."""
    if takes_logits(loss) is None or kind_of_loss(loss) is None:
        if activation in PROBABILITIES:
            return "classes" if activation == "softmax" else "binary"
        loss = None
        with suppress(EditError):
            loss = infer_loss(labels, shape, activation)[0] if hasattr(labels, "shape") else None
    if takes_logits(loss) is None:
        return "values"
    return "binary" if str(kind_of_loss(loss)).startswith("b") else "classes"
