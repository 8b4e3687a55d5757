"""The weights of a TensorFlow.js layers model: a manifest, and shards that are cut at any byte."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from regraft.errors import FormatError
from regraft.files.limits import check_fits_in_memory, in_words
from regraft.files.read.topology import beside
from regraft.files.read.weightfiles import StoredArray

_TYPES = {"float32": "<f4", "int32": "<i4", "bool": "?"}
_QUANTISED = {"uint8": "u1", "uint16": "<u2", "float16": "<f2"}


def arrays_in(manifest: Any, folder: Path) -> tuple[list[StoredArray], list[StoredArray]]:
    """The model's arrays, and its optimizer's."""
    weights: list[StoredArray] = []
    state: list[StoredArray] = []
    seen: set[Path] = set()
    for group in _listed(manifest, dict, "weightsManifest"):
        shards = [_shard(folder, name, seen) for name in _listed(group.get("paths"), str, "paths")]
        specs = [(spec, _stored_type(spec)) for spec in _listed(group.get("weights"), dict, "weights")]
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
        check_fits_in_memory(2 * held)  # Joining the shards copies them.
        data, offset = b"".join(shard.read_bytes() for shard in shards), 0
        for (spec, dtype), size in zip(specs, sizes, strict=True):
            raw = np.frombuffer(data, dtype, size // dtype.itemsize, offset).reshape(spec["shape"])
            offset += size
            array = StoredArray(spec["name"], _restored(raw, spec))
            (state if spec.get("group") == "optimizer" else weights).append(array)
    return weights, state


def _listed(items: Any, kind: type, key: str) -> list[Any]:
    if not (isinstance(items, list) and all(isinstance(each, kind) for each in items)):
        raise _damaged(f'its "{key}" is not a list of {"names" if kind is str else "objects"}')
    return items


def _damaged(what: str) -> FormatError:
    return FormatError(f"{what}, so its manifest is damaged. Convert the model again.")


def _shard(folder: Path, name: str, seen: set[Path]) -> Path:
    path = beside(folder, name)
    if not path.is_file():
        raise FormatError(f'its shard "{name}" is missing. Put all the shards in the same folder as the model\'s JSON.')
    if path in seen:  # By name, since a cache keeps equal shards as links to one file.
        raise _damaged(f'it lists the shard "{name}" twice')
    seen.add(path)
    return path


def _count(spec: Any) -> int:
    shape = spec.get("shape")
    if not isinstance(shape, list) or len(shape) > 32 or not all(type(size) is int and size >= 0 for size in shape):
        raise _damaged(f'it gives "{spec["name"]}" no true shape')
    return int(math.prod(shape))


def _stored_type(spec: Any) -> Any:
    if not isinstance(spec.get("name"), str) or not isinstance(spec.get("quantization") or {}, dict):
        raise _damaged('a weight has no "name", or a "quantization" that is not an object')
    table, name = (
        (_QUANTISED, spec["quantization"].get("dtype")) if spec.get("quantization") else (_TYPES, spec.get("dtype"))
    )
    if str(name) not in table:
        raise FormatError(f'its weight "{spec["name"]}" is stored as {name}, which no layer has. Convert it again.')
    return np.dtype(table[name])


def _restored(raw: Any, spec: Any) -> Any:
    if not (quantisation := spec.get("quantization")):
        return raw
    if raw.dtype.kind == "u":
        scale, lowest = quantisation.get("scale"), quantisation.get("min")
        if not all(isinstance(each, int | float) and math.isfinite(each) for each in (scale, lowest)):
            raise _damaged(f'the "scale" and "min" of "{spec["name"]}" are not both numbers')
        raw = raw * float(scale) + float(lowest)
    return np.round(raw).astype("int32") if spec.get("dtype") == "int32" else raw.astype("float32")
