"""The loss, metrics, optimizer and optimizer's state of an `.h5` file, a TensorFlow.js model, or architecture JSON."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from regraft.errors import FormatError
from regraft.files.limits import check_cost
from regraft.files.read.hdf5 import StoredArray
from regraft.files.read.keras2.layer_conversion import ConfigOrigin, LayerConverter
from regraft.files.read.keras2.model_conversion import without_wrappings
from regraft.files.read.keras2.weight_conversion import Scaling
from regraft.files.read.stored_configs import dicts_in, settings_of, stock_entry
from regraft.graph.nests import substitute
from regraft.graph.structure import Json
from regraft.model.config_safety import safe_config
from regraft.model.internals import NADAM_PRODUCT, SLOTS_BY_OPTIMIZER, STEP_COUNT, inner_optimizer, state_of
from regraft.model.keras_context import custom_objects
from regraft.model.variables import write

_OPTIMIZERS = ("SGD", "RMSprop", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "Nadam", "Ftrl", "Adafactor", "Lion")
_BY_LOWER_CASE = {name.lower(): name for name in _OPTIMIZERS} | {"momentum": "SGD"}
_RENAMED = {
    **{"lr": "learning_rate", "learningRate": "learning_rate", "beta1": "beta_1", "beta2": "beta_2"},
    **{"useNesterov": "nesterov", "initialAccumulatorValue": "initial_accumulator_value"},
}
_IGNORED_SETTINGS = ("jit_compile", "is_legacy_optimizer", "schedule_decay", "name")
_ALIASES = {
    **{"cosine_proximity": "cosine_similarity", "cosine": "cosine_similarity", "logcosh": "log_cosh"},
    **{"kullback_leibler_divergence": "kl_divergence", "huber_loss": "huber"},
}
_CHOSEN_BY_SHAPE = ("accuracy", "acc", "crossentropy", "ce")
_SHORT = ("accuracy", "acc", "mae", "mse", "mape", "msle")
# Keras 3 answers to these. Keras 2 did not, so there they named a function of the user's own.
_NEW_NAMES = ("dice", "tversky", "circle", "ctc", "precision", "recall", "auc", "f1_score", "r2_score", "mean_io_u")

_TOGETHER = {"RMSprop": 0, "Adafactor": 3}
"""How many of a weight's slots follow each other since Keras 2.11, where that is not two. Ftrl's always did."""


class CompileConverter:
    """`names` has the layers' new names by their old. `lost` gets the metrics that have to be left out."""

    def __init__(self, origin: ConfigOrigin, names: Mapping[str, str], *, from_keras_2: bool) -> None:
        self._origin = origin
        self._names = names
        self._from_keras_2 = from_keras_2
        self._layers = LayerConverter(origin, dict)
        self.lost: dict[str, None] = {}

    def compile(self, model: Any, training: Json) -> None:
        check_cost(training)
        training = without_wrappings(training)
        losses = substitute(training.get("loss"), _is_one, lambda part: self._one(part, keras.losses))
        model.compile(
            optimizer=self._optimizer(training.get("optimizer_config") or training["optimizer"]),
            loss=self._by_output(losses),
            loss_weights=self._by_output(training.get("loss_weights")),
            metrics=self._metrics(training.get("metrics"), len(model.outputs)),
            weighted_metrics=self._metrics(training.get("weighted_metrics"), len(model.outputs)),
        )

    def _by_output(self, nest: Any) -> Any:
        return {self._names.get(key, key): each for key, each in nest.items()} if isinstance(nest, dict) else nest

    def _metrics(self, nest: Any, outputs: int) -> Any:
        def metric(part: Any) -> Any:
            try:
                return self._one(part, keras.metrics)
            except Exception:
                self.lost[part if isinstance(part, str) else str(settings_of(part).get("name", part))] = None
                return None

        if outputs == 1 and isinstance(nest, list) and len(nest) == 1 and isinstance(nest[0], list):
            nest = nest[0]  # Older Keras 3 takes a list for each output only if there are several.
        if self._from_keras_2 and outputs > 1 and nest and isinstance(nest, list) and all(map(_is_one, nest)):
            nest = [nest] * outputs  # Keras 2 measured every output with each.
        return _without_none(self._by_output(substitute(nest, _is_one, metric))) or None

    def _one(self, part: Any, module: Any) -> Any:
        if isinstance(part, str):
            return self._named(part, module)
        kind = part["class_name"]
        if kind == "function":
            return self._named(part["config"], module)
        settings = {key: each for key, each in settings_of(part).items() if (key, each) != ("reduction", "auto")}
        if kind == "MeanMetricWrapper":  # What Keras made of a metric that was given by name.
            name, function = settings["name"], self._one(settings["fn"], module)
            short = next((each for each in _SHORT if re.search(f"(^|_){each}$", name)), None)
            return short if short and isinstance(function, str) and not name.endswith(function) else function
        cls = getattr(module, kind, None)
        if not isinstance(cls, type) or self._origin.supplies(kind):
            return self._deserialized(self._layers.value({**part, "config": settings}))
        settings.pop("fn", None)
        # A loss and a metric may have one name.
        return self._deserialized(stock_entry(cls, self._layers.value(settings)))

    def _named(self, name: str, module: Any) -> Any:
        if self._origin.supplies(name):
            return keras.saving.get_registered_object(name, dict(self._origin.custom_objects))
        try:
            if name in _CHOSEN_BY_SHAPE:
                return name
            if not (self._from_keras_2 and name in _NEW_NAMES) and module.get(_ALIASES.get(name, name)):
                return _ALIASES.get(name, name)
        except ValueError:
            pass
        raise FormatError(f'"{name}" is not from Keras. Give it: custom_objects={{"{name}": …}}.')

    def _optimizer(self, entry: Json | str) -> Any:
        if isinstance(entry, str):
            return _BY_LOWER_CASE[entry.lower()]
        kind, old = entry["class_name"], settings_of(entry)
        if kind.startswith("LossScaleOptimizer"):  # Keras 3 adds its own where the model's dtype needs it.
            return self._optimizer(old.get("inner_optimizer") or old["optimizer"])
        name = _BY_LOWER_CASE.get(kind.removeprefix("Custom>").lower())
        if name is None or self._origin.supplies(kind):
            return self._deserialized(self._layers.value(entry))
        settings = {_RENAMED.get(key, key): each for key, each in old.items() if key not in _IGNORED_SETTINGS}
        if isinstance(settings.get("learning_rate"), int):  # JavaScript writes 1.0 as 1.
            settings["learning_rate"] = float(settings["learning_rate"])
        if self._origin.is_tfjs and name == "RMSprop":
            settings["rho"] = settings.pop("decay", 0.9)
        if not settings.get("use_ema"):
            settings.pop("ema_overwrite_frequency", None)
        decay = settings.pop("decay", 0)
        made = self._layers.value({"class_name": name, "config": settings})
        if decay:
            schedule = {"initial_learning_rate": settings["learning_rate"], "decay_steps": 1, "decay_rate": decay}
            made["config"]["learning_rate"] = stock_entry(keras.optimizers.schedules.InverseTimeDecay, schedule)
        return self._deserialized(made)

    def _deserialized(self, entry: Json) -> Any:
        safe, objects = safe_config(entry, self._origin.custom_objects)
        with custom_objects(objects):
            return keras.saving.deserialize_keras_object(safe)


def _is_one(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and "class_name" in part)


def _without_none(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _without_none(each) for key, each in nest.items() if each is not None}
    return [_without_none(each) for each in nest if each is not None] if isinstance(nest, list) else nest


def restore_keras_3(model: Any, arrays: Sequence[StoredArray]) -> bool:
    optimizer = model.optimizer
    if len(arrays) > len(optimizer.variables):  # Else it has no slots, or had not yet taken a step.
        optimizer.build(model.trainable_variables)
    if [tuple(each.shape) for each in optimizer.variables] != [array.value.shape for array in arrays]:
        return False
    write(optimizer.variables, [array.value for array in arrays])
    return True


def restore_keras_2(
    model: Any,
    arrays: Sequence[StoredArray],
    training: Any,
    weights: list[Any],
    sources: Mapping[int, str],
    scalings: list[Scaling],
) -> bool:
    """Whether the arrays fit. `weights` are in the file's order, and `sources` has their names there, by id."""
    # The optimizers of Keras 2.11, known by this setting, alternate two slots. Keras 2.0 sorted the weights by name.
    paired = any("jit_compile" in each for each in dicts_in(training))
    if "learningRate" in (settings := settings_of(training.get("optimizer_config"))):
        arrays = list(_from_tensorflow_js(arrays, type(model.optimizer).__name__, settings))
    orders = (weights, sorted(weights, key=lambda weight: sources.get(id(weight), "")))
    return any(_restore(model, order, arrays, paired, scalings) for order in orders)


def _from_tensorflow_js(arrays: Sequence[StoredArray], kind: str, settings: Json) -> Iterator[StoredArray]:
    for array in arrays:
        if not array.name.endswith("/momentum"):
            yield array
        elif kind == "SGD":  # It sums gradients, where Keras sums steps.
            yield StoredArray(array.name, array.value * -settings["learningRate"])
        elif settings.get("momentum"):  # Its RMSprop keeps the slot even if it has no use for it.
            yield array


def _restore(
    model: Any, weights: list[Any], arrays: Sequence[StoredArray], paired: bool, scalings: list[Scaling]
) -> bool:
    optimizer = inner_optimizer(model.optimizer)
    powers = SLOTS_BY_OPTIMIZER.get(type(optimizer).__name__)
    if powers is None or not weights:
        return False
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    state = list(state_of(optimizer))
    slots = {(id(weight), key): slot for weight, key, slot in state}
    keys = [key for key in powers if (id(weights[0]), key) in slots]
    counters = [array.value for array in arrays if array.value.ndim == 0]
    values = [array.value for array in arrays if array.value.ndim]
    kind = type(optimizer).__name__
    order = _order(weights, keys, _TOGETHER.get(kind, 2) if paired or kind == "Ftrl" else 0)
    wanted = [(weight, key) for weight, key in order if len(slots[id(weight), key].shape)]
    wanted = wanted if values else []  # It had not yet taken a step.
    # More may follow: zeros for slots that the settings leave unused.
    if [tuple(slots[id(weight), key].shape) for weight, key in wanted] != [
        value.shape for value in values[: len(wanted)]
    ]:
        return False
    factors = {id(variable): factor for variable, factor in scalings}
    for (weight, key), value in zip(wanted, values, strict=False):
        factor = factors.get(id(weight), 1.0) ** powers[key] if powers[key] else 1.0
        slots[id(weight), key].assign((value * factor).astype(weight.dtype))
    if counters:
        slots[id(None), STEP_COUNT].assign(int(counters[0]))
    if len(counters) > 1 and (product := slots.get((id(None), NADAM_PRODUCT))) is not None:
        product.assign(np.float32(counters[1]))
    return True


def _order(weights: list[Any], keys: list[str], together: int) -> Iterator[tuple[Any, str]]:
    yield from ((weight, key) for weight in weights for key in keys[:together])
    yield from ((weight, key) for key in keys[together:] for weight in weights)
