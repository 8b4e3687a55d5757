"""The formats that `keras.Model.export` writes: the options that they are given, and the check of what comes out."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import keras

from regraft.errors import FormatError
from regraft.files.export.export_check import ExportCheck, rows_to_check
from regraft.files.export.export_copy import private_copy
from regraft.files.export.export_formats import ExportFormat
from regraft.files.export.export_result import ExportResult
from regraft.files.export.export_sample import ExportSample, keeps_state
from regraft.files.export.onnx_operations import replace_erfc, spell_out_normalization
from regraft.files.export.recurrent_loops import use_plain_loop
from regraft.model.cudnn import switch_off_cudnn
from regraft.model.internals import count_as_called, input_signature_of, layers_within
from regraft.model.strided_convolutions import restore_strides
from regraft.state.editor_state import EditorState

_QUANTIZING = ("quantize", "optimizations", "quant_config")
_EXTRA_OPERATIONS = ("target_spec", "allow_custom_ops")
_FLOAT16 = (
    "For float16 weights in place of int8, "
    'give optimizations=[tf.lite.Optimize.DEFAULT], target_spec={"supported_types": [tf.float16]}.'
)


class KerasExporter:
    """A copy of the model, made ready for one format. Use it in the editor's local context."""

    def __init__(self, state: EditorState, format: ExportFormat, options: Mapping[str, Any]) -> None:
        self._format, self._converter, self._given = format.name, format.converter, options
        with state.locked():
            copy = private_copy(state)
            self.graph, self._model = copy.checked.graph, copy.model
            count_as_called(self._model)
            # Before the check takes its outputs: at padded steps cuDNN gives zeros, and a CPU the last output.
            if "torch" not in self._converter:  # PyTorch's operation is the same on any device.
                switch_off_cudnn(self._model)
            # A GPU multiplies float32 values in fewer bits.
            is_rounded = any(map(options.get, _QUANTIZING)) or not state.context.device.startswith("cpu")
            is_rounded |= any(map(_is_rounded, layers_within(self._model)))
            self._sample = ExportSample.of(state, self._signature(), self._fixed_batch(), rows_to_check(is_rounded))
        self._options = {"verbose": False, **self._defaults(), **options}
        self._options.pop("quantize", None)
        has_extra = any(map(options.get, _EXTRA_OPERATIONS))
        with state.context.without_side_effects():
            self._check = ExportCheck(format.name, self._model, self._sample, is_rounded, has_extra)
            if self._converter == "tf.lite":
                self._prepare_for_tf_lite()
        self._prepare_layers()

    def write(self, draft: Path) -> None:
        try:
            self._model.export(str(draft), format=self._format, **self._options)
        except Exception as error:
            if lacking := re.search(r"^TF Select ops: (.*)", str(error), re.MULTILINE):
                raise FormatError(
                    f"the standard LiteRT interpreter lacks the operations {lacking[1]}. Replace the layers that use "
                    "them. For an app that links the Flex delegate, give "
                    'target_spec={"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]}.'
                ) from error
            raise
        if self._converter == "tf2onnx":
            replace_erfc(draft)

    def check(self, draft: Path, result: ExportResult) -> ExportResult:
        try:
            return self._check.run(draft, result)
        except FormatError as error:
            is_open = any(None in tuple(spec.shape)[1:] for spec in keras.tree.flatten(self._sample.signature))
            way = f"Try {'an input_signature with fixed sizes, or ' * is_open}another format."
            way = _FLOAT16 if self._given.get("quantize") else way
            raise FormatError(f"{error} Whatever was there is unchanged. {way}") from error.__cause__

    def _signature(self) -> Any:
        given = self._given.get("input_signature")
        if given is None:
            return input_signature_of(self._model)
        signature = given if isinstance(given, list | tuple) else [given]
        if not all(getattr(each, "shape", None) and hasattr(each, "dtype") for each in keras.tree.flatten(signature)):
            raise FormatError('input_signature takes specs, such as [keras.InputSpec("float32", (None, 28, 28))].')
        return signature

    def _fixed_batch(self) -> int | None:
        fixed: int | None = next((each.shape[0] for each in getattr(self._model, "inputs", None) or ()), None)
        return fixed or (1 if self._converter == "litert-torch" else None)

    def _defaults(self) -> dict[str, Any]:
        """Keras would trace PyTorch with 1 for each open size, and leave open a batch that a layer's state fixes."""
        sample = self._sample
        if self._converter == "torch.export" and not sample.fixed_batch:
            # PyTorch takes a size of 1 for a constant.
            return {"input_signature": sample.named_signature(2), "dynamic_shapes": _open_sizes(sample)}
        is_stateful = any(getattr(layer, "stateful", False) for layer in layers_within(self._model))
        if sample.fixed_batch and (is_stateful or self._converter in ("torch.export", "litert-torch")):
            return {"input_signature": sample.named_signature(sample.fixed_batch)}
        return {}

    def _prepare_for_tf_lite(self) -> None:
        """Keras allows all of TensorFlow's operations, and so writes files that only TensorFlow can load."""
        import tensorflow as tf

        options, sample = self._options, self._sample
        if isinstance(target := options.get("target_spec", {}), dict):
            options["target_spec"] = {"supported_ops": [tf.lite.OpsSet.TFLITE_BUILTINS], **target}
        if self._given.get("quantize"):
            if sample.is_made_up and "representative_dataset" not in options:
                raise FormatError(
                    "int8 is calibrated on the editor's training data, and it has none that fits the inputs. "
                    "Set editor.data."
                )
            rows: list[Any] = sample.calibration_batches()
            if len(sample.names) > 1:  # The converter has an order of its own.
                rows = [dict(zip(sample.names, batch, strict=True)) for batch in rows]
                options["input_signature"] = sample.named_signature()
            options.setdefault("representative_dataset", lambda: iter(rows))
            options.setdefault("optimizations", [tf.lite.Optimize.DEFAULT])
        # TensorFlow's calibrator would end the process.
        if options.get("representative_dataset") and keeps_state(self._model, sample):
            raise FormatError(f"a model that keeps state from call to call cannot be calibrated. {_FLOAT16}")

    def _prepare_layers(self) -> None:
        """Changes how the copy computes, and not what."""
        model, converter = self._model, self._converter
        vars(model)["call"] = partial(_call_in_inference, model)
        for layer in layers_within(model):
            restore_strides(layer)
            if converter in ("tf.lite", "torch.export"):
                use_plain_loop(layer, unroll=converter == "torch.export")
            if converter == "tf.lite" and layer.dtype_policy.name.startswith("mixed_"):
                layer.dtype_policy = "float32"  # LiteRT's operations take no 16-bit floats.
            if converter == "torch.onnx":
                spell_out_normalization(layer)


def _call_in_inference(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Most of Keras' exporters leave `training` out, and an augmentation then takes it to be true.

    Layers hear of it only through the model's `__call__`, so that is entered again.
    """
    this = vars(model).pop("call")
    try:
        return model(*args, **kwargs | {"training": False})
    finally:
        vars(model)["call"] = this


def _is_rounded(layer: Any) -> bool:
    return layer.compute_dtype in ("float16", "bfloat16") or layer.quantization_mode is not None


def _open_sizes(sample: ExportSample) -> Any:
    """The `dynamic_shapes` of a program. The batch must stay open, and the other sizes do where PyTorch can."""
    from torch.export import Dim

    sizes = [
        tuple(None if size else Dim.AUTO if axis else Dim.DYNAMIC for axis, size in enumerate(spec.shape))
        for spec in keras.tree.flatten(sample.signature)
    ]
    return [tuple(sample.arguments(sizes))]
