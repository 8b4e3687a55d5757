"""Running a model's own step on a copy that is thrown away, to see whether it can run and what each part is given."""

import copy
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import keras

from regraft.backend import backend
from regraft.backend.tf_objects import own_operation_seeds
from regraft.errors import EditError, cause_of
from regraft.graph.nests import leaves, substitute
from regraft.graph.shapes import TensorSpec
from regraft.graph.structure import Call
from regraft.model.class_source import SourceLine
from regraft.model.compilation import attached, compile_arguments
from regraft.model.config_names import in_keras
from regraft.model.copying import Copier, put_attributes, serialize
from regraft.model.forward_passes import quiet_about_masks
from regraft.model.internals import layers_within, own_variables, sublayers
from regraft.model.keras_context import own_generators
from regraft.model.layer_attributes import attributes_in
from regraft.model.optimizer_attributes import MAIN, optimizers_in, put_inert_optimizers
from regraft.model.out_of_memory import out_of_memory_in
from regraft.model.parts import Part, SeenCall, declares_inputs, has_call, outermost_layers, parts_in
from regraft.model.step_functions import is_keras_own
from regraft.model.steps import Stepper
from regraft.model.variables import copy_of, variables_of

_ARE_COPIES = (keras.Layer, keras.Variable, keras.Metric, keras.Optimizer, keras.random.SeedGenerator)
_GIVEN_BY_KERAS = ("training", "mask")


class StepFailure(Exception):
    """The user's step has raised. The message names the line, and follows "the step"."""


class PartCall(NamedTuple):
    """`arrays` are those that the part was given, in the order of its inputs. None if the backend was only tracing."""

    seen: SeenCall
    arrays: list[Any] | None


class StepTrial:
    """`model` is compiled, and has variables that nothing else has. It gets `optimizers` that change nothing.

    Attributes:
        calls: By the id of each watched part, its calls so far.
    """

    def __init__(self, model: Any, watched: Sequence[Any], optimizers: Mapping[str, Any]) -> None:
        self._model, self._stepper = model, Stepper(model)
        self.calls: dict[int, list[PartCall]] = {id(part): [] for part in watched}
        make_harmless(model)
        put_inert_optimizers(model, {**optimizers, MAIN: model.optimizer})
        for part in watched:
            vars(part)["call"] = _watching(part.call, self.calls[id(part)])

    def train(self, batch: Any) -> None:
        self._run(self._stepper.train, batch)

    def test(self, batch: Any) -> None:
        """Only a step of the user's. Keras' own does nothing that training does not."""
        if not is_keras_own(self._model, "test_step"):
            self._run(self._stepper.test, batch)

    def predict(self, batch: Any) -> None:
        if has_call(type(self._model)):
            self._run(lambda data: self._model(keras.utils.unpack_x_y_sample_weight(data)[0]), batch)

    def feed(self, batch: Any) -> None:
        """Trains, and then tests and predicts for as long as a watched part is left out, as an average of one is."""
        counts = list(map(len, self.calls.values()))
        self.train(batch)
        for step in (self.test, self.predict):
            if any(len(calls) == count for calls, count in zip(self.calls.values(), counts, strict=True)):
                with suppress(StepFailure):  # It may want other data than training does.
                    step(batch)

    def _run(self, step: Callable[[Any], Any], batch: Any) -> None:
        try:
            with own_generators(0), own_operation_seeds(), quiet_about_masks():
                step(backend.as_tensors(batch))
        except Exception as error:
            if out_of_memory_in(error):
                raise
            raise StepFailure(f"fails{_line_of(error, self._model)}. {cause_of(error)}") from error


def _line_of(error: Exception, model: Any) -> str:
    """The innermost one in a method of the model's that is not Keras'."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_locals.get("self") is model and not in_keras(module) and not module.startswith("regraft."):
            return f" in {SourceLine(frame.f_code, line)}"
    return ""


def make_harmless(model: Any) -> None:
    """A copy of a model shares what Keras does not track, such as a replay buffer or a counter of the backend's."""
    own = {id(each): each for each in (*layers_within(model), *model.variables)}

    def apart(value: Any) -> Any:
        with suppress(Exception):  # Such as an open file.
            return value if isinstance(value, _ARE_COPIES) or callable(value) else copy.deepcopy(value, own)
        return value

    for name, value in attributes_in(model).items():
        if next(leaves(value, keras.Layer), None) is None:
            put_attributes(
                model, {name: substitute(value, lambda each: not isinstance(each, list | tuple | dict), apart)}
            )


def _watching(call: Callable[..., Any], calls: list[PartCall]) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = call(*args, **kwargs)
        given = [list(args), {key: each for key, each in kwargs.items() if key not in _GIVEN_BY_KERAS}]
        with suppress(Exception):  # An argument that no graph can hold, such as a tensor with no rows.
            calls.append(_part_call(given, result))
        return result

    return watched


def _part_call(given: Any, result: Any) -> PartCall:
    def plain(value: Any) -> Any:
        return _spec_of(value) if hasattr(value, "shape") else serialize(value)

    call = Call(*substitute(given, lambda each: not isinstance(each, list | tuple | dict), plain))
    seen = SeenCall(call, tuple(map(_spec_of, keras.tree.flatten(result))))
    with suppress(TypeError):  # JAX's, for a value that is being traced.
        tensors = [each for each in keras.tree.flatten(given) if hasattr(each, "shape")]
        return PartCall(seen, [keras.ops.convert_to_numpy(keras.ops.stop_gradient(each)) for each in tensors])
    return PartCall(seen, None)


def _spec_of(tensor: Any) -> TensorSpec:
    _, *sizes = tensor.shape
    return TensorSpec((None, *sizes), keras.backend.standardize_dtype(tensor.dtype))


# Opening


def found_parts(model: Any, batch: Any | None) -> list[Part]:
    """The parts of the user's model. What feeds those that declare no inputs is seen in a step on `batch`."""
    vague = [each for each in outermost_layers(model) if not declares_inputs(each)]
    builds = not model.built and not _builds_nothing(model)
    seen: Mapping[int, SeenCall] = {}
    problem = "Give data=…, or call it once."
    if batch is not None and (vague or builds):
        seen, problem, builds = _seen_in_step(model, vague, batch)
    if builds:
        raise EditError(f"the {type(model).__name__} makes layers or weights in its build(). Call it once.")
    parts = parts_in(model, seen, {})
    shown = {id(part.layer) for part in parts}
    if problem and (layer := next((each for each in vague if id(each) not in shown and _lacks_weights(each)), None)):
        raise EditError(f'its part "{layer.name}" has not been built, so its shapes are not known. {problem}')
    if not parts:
        raise EditError(f"the {type(model).__name__} has no call(), and holds no model or layer that has been built.")
    return parts


def _builds_nothing(layer: Any) -> bool:
    return type(layer).build in (keras.Layer.build, keras.Model.build)


def _lacks_weights(layer: Any) -> bool:
    return any(not each.built and not _builds_nothing(each) for each in layers_within(layer))


def _seen_in_step(model: Any, layers: Sequence[Any], batch: Any) -> tuple[dict[int, SeenCall], str, bool]:
    """Their calls by id, why the step failed if it did, and whether the model made more than it had."""
    copier = Copier([model], {id(each): copy_of(each) for each in variables_of(model).values()})
    twin, twins, problem = copier(model), [copier(each) for each in layers], ""
    arguments = attached(compile_arguments(model) or {}, lambda reference: reference)
    keras.Model.compile(twin, **arguments | {"run_eagerly": True, "jit_compile": False, "steps_per_execution": 1})
    trial = StepTrial(twin, twins, optimizers_in(model))
    for step in (trial.train, trial.test, trial.predict):
        try:
            step(batch)
        except StepFailure as failure:
            problem = problem or f"On the data, the model's step {failure}"
    calls = ((layer, trial.calls[id(each)]) for layer, each in zip(layers, twins, strict=True))
    has_grown = any(len(held(twin)) > len(held(model)) for held in (sublayers, own_variables))
    return {id(layer): made[-1].seen for layer, made in calls if made}, problem, has_grown
