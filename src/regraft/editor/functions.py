"""The public functions."""

import os
from collections.abc import Mapping
from typing import Any

from regraft.backend import backend
from regraft.editor.editor import Editor
from regraft.files.loading import check_is_workspace, model_from
from regraft.weight_transfer import syncing, transferring
from regraft.weight_transfer.transferring import TransferReport

FilePath = str | os.PathLike[str]


def load(
    path: FilePath, data: Any = None, validation_data: Any = None, *, custom_objects: Mapping[str, Any] | None = None
) -> Editor:
    """Opens a workspace that `editor.save` wrote, to go on where it stopped, on any backend.

    Args:
        path: The `.regraft` file.
        data: What to train on, as for `Editor`. It is not in the file.
        validation_data: What to validate on after each epoch.
        custom_objects: Your own classes and functions that it names. A lambda goes by its layer's name.

    Returns:
        An editor with the saved weights, optimizer, history, script and named checkpoints.

    Raises:
        FormatError: If the file is no workspace, cannot be read, or names code that `custom_objects` does not supply.
        EditError: If the data does not fit the model.
    """
    check_is_workspace(path)
    return Editor(path, data, validation_data, custom_objects=custom_objects)


def read_model(
    path: FilePath, *, weights: FilePath | None = None, custom_objects: Mapping[str, Any] | None = None
) -> Any:
    """Reads any supported file as a Keras model. The format is known by its content, and no code in it is run.

    Args:
        path: A `.keras`, `.h5` or `.regraft` file, architecture JSON, or a TensorFlow.js layers model.
        weights: A weights file for it.
        custom_objects: Your own classes and functions that it names. A lambda goes by its layer's name.

    Returns:
        (keras.Model): The model, compiled if the file says how.

    Raises:
        FormatError: If the file cannot be read, or names code that `custom_objects` does not supply.
    """
    return model_from(path, weights, custom_objects)


def transfer(source: Any, target: Any, mapping: Mapping[str, str | None] | None = None) -> TransferReport:
    """Copies the weights that fit, on the device. Layers match by name, and by structure where Keras named them.

    Args:
        source: Any `keras.Model`, an editor, a file that `read_model` takes, or a weights file from Keras 2 or 3. For
            a file with your own classes, use `keras.saving.custom_object_scope`.
        target: A model, which is written in place, or an editor, where this is an edit that can be undone.
        mapping: `{target: source}` for layers or nested models whose names differ. `None` leaves a layer as it is.

    Returns:
        Which weights were copied and from where, and why the others were not.

    Raises:
        EditError: If nothing matches, or the mapping names what is not there. Nothing has changed then.
        FormatError: If the file cannot be read, or holds no weights.
    """
    return transferring.transfer(_inside(source), _inside(target), mapping)


@backend.unconverted
def sync(source: Any, target: Any, tau: float = 1.0) -> None:
    """Sets `target = tau * source + (1 - tau) * target` for twins, in place and on the device.

    BatchNormalization's statistics are included, and random state is not.

    Args:
        source: A model or an editor.
        target: One with the same layers and weight shapes, such as `editor.fork()` gives.
        tau: From 0 to 1. It may change at each call. With 1 the copy is exact, even over NaN.

    Raises:
        EditError: If the two are not twins, or `tau` is out of range. Nothing has changed then.
    """
    syncing.sync(_inside(source), _inside(target), tau)


def _inside(thing: Any) -> Any:
    return thing._state if isinstance(thing, Editor) else thing
