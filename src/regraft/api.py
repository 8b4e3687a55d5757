"""The public functions."""

import os
from collections.abc import Mapping
from typing import Any

from regraft.editor import Editor

FilePath = str | os.PathLike[str]


def load(
    path: FilePath, data: Any = None, validation_data: Any = None, *, custom_objects: Mapping[str, Any] | None = None
) -> Editor:
    """Opens a workspace that `editor.save` wrote, to go on where it stopped. The data is not in the file.

    Raises:
        FormatError: If the file cannot be read, or names code that `custom_objects` does not supply.
    """
    return Editor(path, data, validation_data, custom_objects=custom_objects)


def read_model(
    path: FilePath, *, weights: FilePath | None = None, custom_objects: Mapping[str, Any] | None = None
) -> Any:
    """Any supported file as a `keras.Model`. The format is known by its content, and no code in it is run.

    Args:
        path: A `.keras`, Keras 2 `.h5` or `.regraft` file, architecture JSON, or a TensorFlow.js layers model.
        weights: A weights file for it.
        custom_objects: Your own classes and functions that it names. A lambda goes under its layer's name.

    Raises:
        FormatError: If the file cannot be read.
    """
    from regraft.files.read.reading import model_from

    return model_from(path, weights, custom_objects)
