"""The loss, metrics and optimizer of an `.h5` file, a TensorFlow.js model, or architecture JSON."""

import re
from collections.abc import Mapping
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.limits import check_cost
from regraft.files.read.legacy.layers import Layers
from regraft.files.read.legacy.models import plain
from regraft.files.read.legacy.origin import Origin
from regraft.files.read.settings import stock_entry
from regraft.files.read.topology import settings_of
from regraft.graph.nests import substitute
from regraft.graph.structure import Json
from regraft.keras_bridge.context import custom_objects
from regraft.keras_bridge.safety import admit

_OPTIMIZERS = ("SGD", "RMSprop", "Adam", "AdamW", "Adadelta", "Adagrad", "Adamax", "Nadam", "Ftrl", "Adafactor", "Lion")
_BY_LOWER_CASE = {name.lower(): name for name in _OPTIMIZERS} | {"momentum": "SGD"}
_RENAMED = {
    **{"lr": "learning_rate", "learningRate": "learning_rate", "beta1": "beta_1", "beta2": "beta_2"},
    **{"useNesterov": "nesterov", "initialAccumulatorValue": "initial_accumulator_value"},
}
_IDLE = ("jit_compile", "is_legacy_optimizer", "schedule_decay", "name")
_ALIASES = {
    **{"cosine_proximity": "cosine_similarity", "cosine": "cosine_similarity", "logcosh": "log_cosh"},
    **{"kullback_leibler_divergence": "kl_divergence", "huber_loss": "huber"},
}
_CHOSEN_BY_SHAPE = ("accuracy", "acc", "crossentropy", "ce")
_SHORT = ("accuracy", "acc", "mae", "mse", "mape", "msle")
# Keras 3 answers to these. Keras 2 did not, so there they named a function of the user's own.
_NEW_NAMES = ("dice", "tversky", "circle", "ctc", "precision", "recall", "auc", "f1_score", "r2_score", "mean_io_u")


class Compiling:
    """`names` has the layers' new names by their old. `lost` gets the metrics that have to be left out."""

    def __init__(self, origin: Origin, names: Mapping[str, str], *, legacy: bool) -> None:
        self._origin = origin
        self._names = names
        self._legacy = legacy
        self._layers = Layers(origin, dict)
        self.lost: dict[str, None] = {}

    def compile(self, model: Any, training: Json) -> None:
        check_cost(training)
        training = plain(training)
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
        if self._legacy and outputs > 1 and nest and isinstance(nest, list) and all(map(_is_one, nest)):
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
            return self._revived(self._layers.value({**part, "config": settings}))
        settings.pop("fn", None)
        # A loss and a metric may have one name.
        return self._revived(stock_entry(cls, self._layers.value(settings)))

    def _named(self, name: str, module: Any) -> Any:
        if self._origin.supplies(name):
            return keras.saving.get_registered_object(name, dict(self._origin.custom_objects))
        try:
            if name in _CHOSEN_BY_SHAPE:
                return name
            if not (self._legacy and name in _NEW_NAMES) and module.get(_ALIASES.get(name, name)):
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
            return self._revived(self._layers.value(entry))
        settings = {_RENAMED.get(key, key): each for key, each in old.items() if key not in _IDLE}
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
        return self._revived(made)

    def _revived(self, entry: Json) -> Any:
        admitted, objects = admit(entry, self._origin.custom_objects)
        with custom_objects(objects):
            return keras.saving.deserialize_keras_object(admitted)


def _is_one(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and "class_name" in part)


def _without_none(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _without_none(each) for key, each in nest.items() if each is not None}
    return [_without_none(each) for each in nest if each is not None] if isinstance(nest, list) else nest
