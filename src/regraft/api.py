"""The public functions."""

import os
from collections.abc import Mapping
from typing import Any

from regraft.editor import Editor
from regraft.files.opening import check_is_workspace
from regraft.files.read.reading import model_from
from regraft.keras_bridge.blending import unconverted
from regraft.transplants import syncing, transferring
from regraft.transplants.reporting import TransferReport

FilePath = str | os.PathLike[str]


def load(
    path: FilePath, data: Any = None, validation_data: Any = None, *, custom_objects: Mapping[str, Any] | None = None
) -> Editor:
    """Opens a workspace that `editor.save` wrote, to go on where it stopped. The data is not in the file.

    Raises:
        FormatError: If the file cannot be read, or names code that `custom_objects` does not supply.
    """
    check_is_workspace(path)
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
    return model_from(path, weights, custom_objects)


def transfer(source: Any, target: Any, mapping: Mapping[str, str | None] | None = None) -> TransferReport:
    """Copies the weights that fit. Layers match by name, and by structure where Keras named them.

    Args:
        source: A model, an editor, or the path of a file with weights.
        target: A model, which is written in place, or an editor, where this is an edit that can be undone.
        mapping: `{target: source}` for layers or nested models whose names differ. None leaves a layer as it is.

    Returns:
        A `Report`. `kept` were copied and `new` were not. `copied` gives each one's source, `skipped` each reason.

    Raises:
        EditError: If nothing matches, or the mapping names what is not there. Nothing has changed then.
        FormatError: If the file cannot be read, or holds no weights.
    """
    return transferring.transfer(_inside(source), _inside(target), mapping)


@unconverted
def sync(source: Any, target: Any, tau: float = 1.0) -> None:
    """`target = tau * source + (1 - tau) * target` for twin models or editors, in place and on the device.

    BatchNormalization's statistics are included, and random state is not.

    Raises:
        EditError: If the two differ. Nothing has changed then.
    """
    syncing.sync(_inside(source), _inside(target), tau)


def _inside(thing: Any) -> Any:
    return thing._surgery if isinstance(thing, Editor) else thing
