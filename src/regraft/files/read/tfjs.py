"""The weights of a TensorFlow.js layers model: a manifest, and shards that are cut at any byte."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from regraft.errors import FormatError
from regraft.files.limits import in_words
from regraft.files.read.topology import beside
from regraft.files.read.weightfiles import StoredArray

_TYPES = {"float32": "<f4", "int32": "<i4", "bool": "?"}
_QUANTISED = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}


def arrays_in(manifest: Any, folder: Path) -> tuple[list[StoredArray], list[StoredArray]]:
    """The model's arrays, and its optimizer's."""
    weights: list[StoredArray] = []
    state: list[StoredArray] = []
    seen: set[Path] = set()
    for group in manifest:
        shards = [_shard(folder, name, seen) for name in group["paths"]]
        specs = [(spec, _stored_type(spec)) for spec in group["weights"]]
        sizes = [_count(spec) * dtype.itemsize for spec, dtype in specs]
        if sum(sizes) != (held := sum(shard.stat().st_size for shard in shards)):
            last = (
                f'"{group["paths"][0]}"' + (f' to "{group["paths"][-1]}"' if len(shards) > 1 else "")
                if shards
                else "it"
            )
            cause = "is truncated, or the manifest is damaged" if held < sum(sizes) else "belongs to another model"
            raise FormatError(
                f"its manifest declares {in_words(sum(sizes))} of weights in {last}, but there are {in_words(held)} "
                f"({held - sum(sizes):+} bytes). A shard {cause}. Download the whole folder again."
            )
        data, offset = b"".join(shard.read_bytes() for shard in shards), 0
        for (spec, dtype), size in zip(specs, sizes, strict=True):
            raw = np.frombuffer(data, dtype, size // dtype.itemsize, offset).reshape(spec["shape"])
            offset += size
            array = StoredArray(spec["name"], _restored(raw, spec))
            (state if spec.get("group") == "optimizer" else weights).append(array)
    return weights, state


def _shard(folder: Path, name: str, seen: set[Path]) -> Path:
    path = beside(folder, name)
    if not path.is_file():
        raise FormatError(f'its shard "{name}" is missing. Put all the shards in the same folder as the model\'s JSON.')
    if path.resolve() in seen:
        raise FormatError(f'its manifest lists the shard "{name}" twice, so it is damaged. Convert the model again.')
    seen.add(path.resolve())
    return path


def _count(spec: Any) -> int:
    if len(spec["shape"]) > 32 or not all(isinstance(size, int) and size >= 0 for size in spec["shape"]):
        raise FormatError(f'its manifest gives "{spec["name"]}" no true shape, so it is damaged.')
    return int(math.prod(spec["shape"]))


def _stored_type(spec: Any) -> Any:
    table, name = (_QUANTISED, spec["quantization"]["dtype"]) if spec.get("quantization") else (_TYPES, spec["dtype"])
    if name not in table:
        raise FormatError(f'its weight "{spec["name"]}" is stored as {name}, which no layer has. Convert it again.')
    return np.dtype(table[name])


def _restored(raw: Any, spec: Any) -> Any:
    if not (quantisation := spec.get("quantization")):
        return raw
    if raw.dtype.kind == "u":
        raw = raw * float(quantisation["scale"]) + float(quantisation["min"])
    return np.round(raw).astype("int32") if spec["dtype"] == "int32" else raw.astype("float32")
