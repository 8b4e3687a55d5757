"""Saying why a model that has passed every check still fails on data."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from regraft.errors import EditError, cause_of
from regraft.keras_bridge.exhaustion import exhaustion_in


@contextmanager
def running_on_data() -> Iterator[None]:
    """Each backend has errors of its own for a value that a layer cannot take, and the user's layers raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EditError) or exhaustion_in(error):
            raise
        kinds = re.findall(r"Exception encountered when calling (\w+)\.call", str(error))
        where = f", in a {kinds[-1]}" if kinds else ""
        raise EditError(f"the model fails on this data{where}. {cause_of(error)}") from error
