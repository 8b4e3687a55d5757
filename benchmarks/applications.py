"""Edits of the architectures in `keras.applications`, for `retention.py`."""

import inspect
import json
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from regraft import EditError, Editor

ONE_OF_EACH_FAMILY = (
    *("ConvNeXtTiny", "DenseNet121", "EfficientNetB0", "EfficientNetV2B0", "InceptionResNetV2", "InceptionV3"),
    *("MobileNet", "MobileNetV2", "MobileNetV3Small", "NASNetMobile", "ResNet50", "ResNet50V2", "VGG16", "Xception"),
)
ALL = tuple(name for name, _ in inspect.getmembers(keras.applications, inspect.isfunction))
_SMALLEST_SIDE = {"Inception": 75, "Xception": 71}
_CLASSES, _ROWS = 10, 8


def survive(name: str) -> Iterator[str]:
    """Yields each stage as it begins, and raises if one goes wrong."""
    side = next((side for family, side in _SMALLEST_SIDE.items() if name.startswith(family)), 32)
    x = np.random.default_rng(0).uniform(0, 255, (_ROWS, side, side, 3)).astype("float32")
    model = getattr(keras.applications, name)(weights=None, input_shape=x.shape[1:], classes=_CLASSES)
    model = _with_features(model, x)

    yield "open"
    editor = Editor(model, (x, np.arange(_ROWS) % 3), batch_size=_ROWS, seed=0)
    wanted = _outputs(model, x)
    _require(np.ptp(wanted, axis=0).max() > 1e-4, "the outputs do not depend on the input, so no check could fail")
    _require(np.array_equal(_outputs(editor.model, x), wanted), "the outputs differ")
    _require([each.name for each in editor.model.layers] == [each.name for each in model.layers], "the order differs")

    yield "round trip"
    editor.config = json.loads(json.dumps(editor.config))
    _require(editor.last_report is None, "its own config counts as an edit")
    stock = keras.models.model_from_json(json.dumps(editor.config))
    stock.set_weights(editor.model.get_weights())
    _require(np.array_equal(_outputs(stock, x), wanted), "the model that Keras makes of the config differs")
    del stock

    convolutions = [
        each for each in model.layers if isinstance(each, keras.layers.Conv2D | keras.layers.SeparableConv2D)
    ]
    narrow, wide = convolutions[len(convolutions) // 2], convolutions[len(convolutions) // 2 - 1]
    yield f"widen {wide.name}"
    report = editor.update(wide.name, filters=wide.filters * 5 // 4)
    _require(bool(report.resized) and not report.new, f"weights were lost:\n{report}")
    changed = any("function changed" in note for note in report.notes)
    _require(changed == ("ConvNeXt" in name), f"only LayerNormalization excuses a change:\n{report}")
    # An untrained network this deep magnifies rounding. A change of the input's last bit shows by how much.
    rounding = np.abs(_outputs(model, np.nextafter(x, np.float32(256))) - wanted).max()
    difference = np.abs(_outputs(editor.model, x) - wanted).max()
    _require(changed or difference <= max(1e-5 * wanted.max(), rounding), "the outputs differ")

    yield f"narrow {narrow.name}"
    report = editor.update(narrow.name, filters=editor.model.get_layer(narrow.name).filters * 3 // 4)
    _require(report.params_after < report.params_before and not report.new, f"weights were lost:\n{report}")
    _require(not any("no refit" in note for note in report.notes), f"there was no refit:\n{report}")

    yield "swap the head"
    head = [each for each in editor.model.layers if hasattr(each, "kernel")][-1]
    width = "units" if hasattr(head, "units") else "filters"
    editor.replace(head.name, type(head).from_config({**head.get_config(), width: 3}))
    kernel = keras.ops.convert_to_numpy(editor.model.get_layer(head.name).kernel)
    _require(not np.array_equal(kernel, keras.ops.convert_to_numpy(head.kernel)[..., :3]), "old classes live on")

    yield "train"
    editor.compile("sgd", "sparse_categorical_crossentropy", run_eagerly=True)
    _require(bool(np.isfinite(editor.fit(verbose=0)["loss"]).all()), "the loss is not finite")
    _require(not np.array_equal(keras.ops.convert_to_numpy(editor.model.get_layer(head.name).kernel), kernel), "idle")
    editor.close()


def outcome(name: str) -> str | None:
    """What went wrong, if anything did."""
    stage = "build"
    try:
        for stage in survive(name):  # noqa: B007
            pass
    except (AssertionError, EditError, FloatingPointError) as error:
        return f"{stage}: {error}"
    return None


def _with_features(model: Any, x: Any) -> Any:
    """With initial statistics, the signal dies out in a deep network, and any edit would seem to preserve it."""
    norms = [each for each in model.layers if isinstance(each, keras.layers.BatchNormalization)]
    momenta = [each.momentum for each in norms]
    for each in norms:
        each.momentum = 0.0
    model(x, training=True)
    for each, momentum in zip(norms, momenta, strict=True):
        each.momentum = momentum
    return model


def _outputs(model: Any, x: Any) -> Any:
    return keras.ops.convert_to_numpy(model(x))


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise AssertionError(fault)
