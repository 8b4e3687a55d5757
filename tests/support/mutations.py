"""Seeded damage to JSON, bytes, zips and tensors. Each function changes its subject in place, or returns another."""

import copy
import io
import json
import math
import struct
import zipfile

import numpy as np

NUMBERS = [0, -1, 1, 2, 7, 257, -(2**31), 2**31, 10**12, 2**63, 10**30, 10**400, 0.5, -0.5, 3.0, 1e-320, 1e300]
NUMBERS += [math.nan, math.inf, -math.inf]
TEXTS = ["", " ", "x", "3", "a/b", "../x", "<b>", "é層", "\0", "\ud800", "x" * 5000, "__tuple__", "__keras_tensor__"]
DTYPES = ["float16", "float64", "bfloat16", "mixed_float16", "int8", "int64", "uint8", "bool", "string", "complex64"]
DTYPES += ["object", "float8_e4m3fn", "int8_from_float32", "V99999999", "(9999,9999)f8"]
CLASSES = ["Dense", "InputLayer", "Sequential", "Functional", "Model", "LSTM", "Add", "Lambda", "Adam", "Zeros"]
CLASSES += ["function", "__lambda__", "__numpy__", "__slice__", "__given__", "Layer", "Flatten", "Conv1D"]
OTHERS = [None, True, False, [], {}, [[]], [None], [1, "x"], {"class_name": "Dense", "config": None}, {"x": 1}]
ANYTHING = [*OTHERS, *OTHERS, *NUMBERS[::2], *TEXTS[:4]]
_DEEP = "\0deep"


def spots(nest, path=()):
    """Each holder and key in the nest, with the path to it. Of a long list, only the first few."""
    keys = nest if isinstance(nest, dict) else range(min(len(nest), 24))
    for key in keys:
        yield nest, key, (*path, key)
        if isinstance(nest[key], dict | list):
            yield from spots(nest[key], (*path, key))


def mutate(nest, draw):
    """Makes one change, and says what it was. Each kind of key is as likely as any other, however rare it is."""
    kinds = {}
    for spot in spots(nest):
        kinds.setdefault(tuple(key for key in spot[2] if isinstance(key, str))[-2:], []).append(spot)
    if not kinds:
        return "nothing"
    alike = kinds[draw.choice(list(kinds))]
    holder, key, path = draw.choice(alike)
    way = draw.choices(list(_WAYS), list(_WAYS.values()))[0]
    if way == "removed":
        del holder[key]
    elif way == "doubled" and isinstance(holder, list):
        holder.insert(key, copy.deepcopy(holder[key]))
    elif way in ("doubled", "renamed") and isinstance(holder, dict):
        holder[draw.choice(TEXTS)] = holder.pop(key) if way == "renamed" else copy.deepcopy(holder[key])
    else:
        if way == "nested":
            value = _DEEP + str(draw.choice([1, 2, 60, 90, 400, 700, 5000]))
        elif way == "swapped":  # Among names and wires, this makes twins and cycles.
            source, at, _ = draw.choice(draw.choice([alike, alike, kinds[draw.choice(list(kinds))]]))
            value = source[at]
        else:
            value = _like(holder[key], key, draw) if way == "odd" else draw.choice(ANYTHING)
        holder[key] = copy.deepcopy(value)
        way = f"= {value!r:.60}"
    return f"{'.'.join(map(str, path))} {way}".encode("ascii", "backslashreplace").decode("ascii")


_WAYS = {"odd": 9, "retyped": 5, "swapped": 5, "removed": 3, "doubled": 1, "renamed": 1, "nested": 1}


def _like(value, key, draw):
    if isinstance(value, bool):
        return not value
    if isinstance(value, str):
        return draw.choice(DTYPES if value in ("float32", "int32") else CLASSES if key == "class_name" else TEXTS)
    if isinstance(value, list):
        return draw.choice([value[::-1], value[1:], value[:-1], value * 2, [value], value * 40, [*value, 1]])
    if isinstance(value, dict):
        return draw.choice([dict(reversed(value.items())), list(value.values()), dict.fromkeys(value)])
    return draw.choice(NUMBERS)


def as_text(nest):
    """Nests that are too deep for `json.dumps` are only written out here."""
    head, *rest = json.dumps(nest).split(json.dumps(_DEEP)[:-1])
    for part in rest:
        depth, _, tail = part.partition('"')
        head += "[" * int(depth) + "]" * int(depth) + tail
    return head


def mutated_json(text, draw):
    """The new text, and what was done."""
    nest = json.loads(text)
    done = [mutate(nest, draw) for _ in range(draw.choice([1, 1, 1, 1, 2, 3]))]
    return as_text(nest).encode("ascii"), "; ".join(done)


def mutated_bytes(data, draw):
    data, at = bytearray(data), draw.randrange(len(data))
    way, size = draw.choice(["flipped", "flipped", "cut", "zeroed", "dropped", "repeated"]), draw.choice([1, 4, 64])
    if way == "flipped":
        data[at] ^= 1 << draw.randrange(8)
    elif way == "cut":
        del data[at:]
    else:
        part = data[at : at + size]
        data[at : at + size] = {"zeroed": bytes(len(part)), "dropped": b"", "repeated": part * 2}[way]
    return bytes(data), f"{way} at byte {at}"


def mutated_tensor(data, draw):
    """A `.npy` whose header lies or is broken, or a sound one that holds something else."""
    array, file = np.load(io.BytesIO(data)), io.BytesIO()
    way = draw.choice(["header", "bytes", "array", "array"])
    if way == "bytes":
        head, done = mutated_bytes(data[:128], draw)
        return head + data[128:], done
    if way == "header":
        header = {"descr": array.dtype.str, "fortran_order": False, "shape": list(array.shape)}
        done = mutate(header, draw)
        header = {key: tuple(each) if isinstance(each, list) else each for key, each in header.items()}
        text = ascii(header).encode("ascii")[:60000] + b"\n"
        return data[:8] + struct.pack("<H", len(text)) + text + array.tobytes(), done
    others = [array.astype(kind) for kind in ("S8", "?", "c8", "f8", "i1", ">f4")]
    others += [array.T, array.reshape(-1), array[None], array.reshape(-1)[:0], np.zeros((0, 2**40)), np.float32(1)]
    other = draw.choice([*others, np.full(array.shape, np.nan), np.asfortranarray(array)])
    np.save(file, other)
    return file.getvalue(), f"holds {other.dtype} {other.shape}"


def zipped(members, compression=zipfile.ZIP_STORED):
    """With right checksums, so that damage inside a member is met by the code that reads it."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def mutated_directory(data, draw):
    """One field of one of a zip's headers, which random bytes would seldom hit."""
    mark, length = draw.choice([(b"PK\1\2", 46), (b"PK\1\2", 46), (b"PK\3\4", 30), (b"PK\5\6", 22)])
    starts = [at for at in range(len(data)) if data.startswith(mark, at)]
    at = draw.choice(starts) + draw.randrange(4, length, 2)
    value = draw.choice([b"\0\0", b"\1\0", b"\x08\0", b"\0\x08", b"\xff\x7f", b"\xff\xff", b"\xff\xff\xff\xff"])
    return data[:at] + value + data[at + len(value) :], f"{value.hex()} at byte {at}"
