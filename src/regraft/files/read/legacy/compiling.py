"""The loss, metrics and optimizer of an `.h5` file or a TensorFlow.js model."""

import re
from typing import Any

import keras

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
_RENAMED = {"lr": "learning_rate", "beta1": "beta_1", "beta2": "beta_2", "use_nesterov": "nesterov"}
_IDLE = ("jit_compile", "is_legacy_optimizer", "schedule_decay", "name")
_ALIASES = {"cosine_proximity": "cosine_similarity", "cosine": "cosine_similarity", "logcosh": "log_cosh"}
_ALIASES |= {"kullback_leibler_divergence": "kl_divergence", "huber_loss": "huber"}


def training_config(content: Json) -> Json | None:
    """TensorFlow.js keeps its own beside the topology, and the one from Python within it."""
    topology = content.get("modelTopology")
    found = content.get("trainingConfig") or (topology.get("training_config") if isinstance(topology, dict) else None)
    return found if isinstance(found, dict) else None


def compile_from(model: Any, training: Json, origin: Origin, names: dict[str, str]) -> list[str]:
    """Compiles the model, and returns the metrics that had to be left out. `names` has layers' new names by the old."""
    training, layers, lost = plain(training), Layers(origin, dict), []

    def revived(entry: Json) -> Any:
        admitted, objects = admit(entry, origin.custom_objects)
        with custom_objects(objects):
            return keras.saving.deserialize_keras_object(admitted)

    def one(part: Any, module: Any) -> Any:
        if isinstance(part, str):
            if origin.supplies(part):
                return keras.saving.get_registered_object(part, dict(origin.custom_objects))
            name = _ALIASES.get(part, part)
            if name not in ("accuracy", "acc", "crossentropy", "ce"):
                module.get(name)
            return name
        settings = {key: each for key, each in settings_of(part).items() if (key, each) != ("reduction", "auto")}
        if part["class_name"] == "MeanMetricWrapper":  # What Keras 2 made of a metric that was given by name.
            name, function = settings["name"], settings["fn"]
            function = function if isinstance(function, str) else function["config"]
            return (
                "accuracy"
                if re.search(r"(^|_)acc(uracy)?$", name) and "accuracy" in function
                else one(function, module)
            )
        if part["class_name"] == "function":
            return one(part["config"], module)
        if not origin.supplies(part["class_name"]) and hasattr(module, part["class_name"]):
            settings.pop("fn", None)
            return revived(layers.value({**part, "config": settings}) | {"module": module.__name__.replace(".api", "")})
        return revived(layers.value({**part, "config": settings}))

    def metric(part: Any) -> Any:
        try:
            return one(part, keras.metrics)
        except Exception:
            lost.append(part if isinstance(part, str) else str(settings_of(part).get("name", part["class_name"])))
            return None

    def by_output(nest: Any) -> Any:
        return {names.get(key, key): each for key, each in nest.items()} if isinstance(nest, dict) else nest

    def metrics(key: str) -> Any:
        found = by_output(substitute(training.get(key), _is_one, metric))
        if isinstance(found, list) and not any(isinstance(each, list) for each in found) and len(model.outputs) > 1:
            # Keras 2 measured every output with every metric.
            found = [substitute(training[key], _is_one, metric) for _ in model.outputs]
        return _without_none(found) or None

    optimizer = revived(_optimizer(training.get("optimizer_config") or training["optimizer"], layers, origin))
    model.compile(
        optimizer=optimizer,
        loss=by_output(substitute(training.get("loss"), _is_one, lambda part: one(part, keras.losses))),
        loss_weights=by_output(training.get("loss_weights")),
        metrics=metrics("metrics"),
        weighted_metrics=metrics("weighted_metrics"),
    )
    return list(dict.fromkeys(lost))


def _optimizer(entry: Json, layers: Layers, origin: Origin) -> Json:
    kind, old = entry["class_name"], settings_of(entry)
    if kind.startswith("LossScaleOptimizer"):  # Keras 3 adds its own where the model's dtype needs it.
        return _optimizer(old.get("inner_optimizer") or old["optimizer"], layers, origin)
    name = _BY_LOWER_CASE.get(kind.removeprefix("Custom>").lower())
    if name is None or origin.supplies(kind):
        return dict(layers.value(entry))
    settings = {_RENAMED.get(key, key): each for key, each in old.items() if key not in _IDLE}
    if origin.is_tfjs and name == "RMSprop":
        settings["rho"] = settings.pop("decay", 0.9)
    if not settings.get("use_ema"):
        settings.pop("ema_overwrite_frequency", None)
    decay = settings.pop("decay", 0)
    made: Json = layers.value({"class_name": name, "config": settings})
    if decay:
        schedule = {"initial_learning_rate": settings["learning_rate"], "decay_steps": 1, "decay_rate": decay}
        made["config"]["learning_rate"] = stock_entry(keras.optimizers.schedules.InverseTimeDecay, schedule)
    return made


def _is_one(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, dict) and "class_name" in part)


def _without_none(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _without_none(each) for key, each in nest.items() if each is not None}
    return [_without_none(each) for each in nest if each is not None] if isinstance(nest, list) else nest
