"""NumPy arrays from the tables, tensors and lists that people bring."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, cause_of, some
from regraft.graph.nests import substitute

_MOST_SHAPES = 6


class Table(np.ndarray[Any, Any]):
    """The values of a DataFrame. `columns` is empty if they have no names, and in any array that is made from it."""

    columns: tuple[str, ...] = ()

    @staticmethod
    def of(values: Any, columns: Sequence[Any]) -> "Table":
        table: Table = values.view(Table)
        table.columns = () if type(columns).__name__ == "RangeIndex" else tuple(map(str, columns))
        return table


def as_arrays(nest: Any) -> Any:
    """The same lists and dicts, with an array for each table, tensor or list of numbers."""
    return substitute(nest, lambda part: is_values(part) or not isinstance(part, list | tuple | dict), _as_array)


def with_arrays(batch: Any) -> Any:
    """As `as_arrays`, for a batch of a stream. Its arrays and tensors stay as they are."""
    return substitute(batch, lambda part: is_values(part) or _is_pandas(part), _as_array)


def is_values(part: Any) -> bool:
    """Whether it is a list or tuple of numbers or text, at any depth, and not one of arrays."""
    if not isinstance(part, list | tuple):
        return False
    return not part or isinstance(part[0], Number | np.generic | str | bytes) or is_values(part[0])


def shapes_of(arrays: Sequence[Any]) -> str:
    """For a message. So many arrays are mostly the rows of one."""
    shown = ", ".join(str(tuple(array.shape)) for array in arrays[:_MOST_SHAPES])
    if len(arrays) <= _MOST_SHAPES:
        return f"{shown}."
    return f"{shown} and {len(arrays) - _MOST_SHAPES} more. If they are rows, join them with np.stack."


def _as_array(part: Any) -> Any:
    if part is None:
        return None
    if is_composite(part):
        return part
    if hasattr(part, "tocsr"):
        return part.tocsr()
    if _is_pandas(part) and part.ndim == 2:
        return Table.of(_from_frame(part), part.columns)
    array = _plain(part, f"a {type(part).__name__} in the data")
    if not array.ndim:
        raise EditError(
            f"a {type(part).__name__} is not data. Give (x, y) as arrays or pandas, a tf.data.Dataset, "
            "a PyDataset, a DataLoader or a generator."
        )
    return array


def is_composite(part: Any) -> bool:
    return type(part).__name__ in ("RaggedTensor", "SparseTensor")


def plain(nest: Any) -> Any:
    """For Keras, which takes no `Table`, and on TensorFlow takes text only as a tensor."""

    def convert(array: Any) -> Any:
        is_text = array.dtype.kind in "OSU" and backend.has_text_tensors
        return keras.ops.convert_to_tensor(np.asarray(array), "string") if is_text else np.asarray(array)

    return substitute(nest, lambda part: isinstance(part, np.ndarray), convert)


def _is_pandas(part: Any) -> bool:
    return hasattr(part, "iloc")


def _from_frame(frame: Any) -> Any:
    kinds = set(frame.dtypes)
    if len(kinds) <= 1 and all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in kinds):
        return np.asarray(frame)
    columns = [(name, _plain(column, f'the column "{name}"')) for name, column in frame.items()]
    texts = [str(name) for name, values in columns if values.dtype.kind in "OSU"]
    if 0 < len(texts) < len(columns):
        raise EditError(
            f"the table has text in {some(texts)}, and numbers in its other columns. "
            "Drop the text, or turn it into numbers, such as with pd.get_dummies."
        )
    return np.column_stack([values for _, values in columns])


def _plain(part: Any, what: str) -> Any:
    """Numbers, with NaN for those that are missing, or else text."""
    try:
        array = np.asarray(keras.ops.convert_to_numpy(part) if keras.ops.is_tensor(part) else part)
        if array.dtype == object and array.ndim and array.size:
            array = _from_objects(np.where(part.isna(), np.nan, array) if _is_pandas(part) else array, what)
    except EditError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        if "sequence" in str(error):
            raise EditError(f"{what} has lists of unequal lengths, or in its cells. Pad or stack them.") from error
        raise EditError(f"{what} is not an array of numbers. {cause_of(error)}") from error
    if array.dtype.kind in "mM":
        raise EditError(f"{what} holds dates or durations. Turn them into numbers, such as days from a start.")
    if array.dtype.names:
        raise EditError(f"{what} has named fields. Give it as pd.DataFrame(array).")
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _from_objects(array: Any, what: str) -> Any:
    is_text = np.fromiter((isinstance(each, str | bytes) for each in array.flat), bool, array.size)
    if is_text.all():
        return array
    if is_text.any():
        text, other = is_text.argmax(), is_text.argmin()
        rows = [place // (array.size // len(array)) for place in (text, other)]
        raise EditError(
            f"{what} has the text {array.flat[text]!r} in row {rows[0]}, but {array.flat[other]} in row {rows[1]}. "
            "It must be all numbers, or all text with none missing."
        )
    return array.astype(keras.config.floatx())
