"""Traits whose value lives elsewhere, and telling their observers."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import traitlets

from regraft.state.locking import uninterrupted

T = TypeVar("T")

if TYPE_CHECKING:
    _Trait = traitlets.TraitType[T, Any]
else:

    class _Trait(traitlets.TraitType, Generic[T]):
        """Before 5.10, traitlets' own class takes no type arguments."""


class Delegated(_Trait[T]):
    """A trait that is written like a property. Its owner tells the observers, with `announce`."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        super().__init__(help=getter.__doc__)
        self._getter = getter
        self._setter: Callable[[Any, Any], None] | None = None

    def setter(self, setter: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
        self._setter = setter
        return setter

    def get(self, obj: traitlets.HasTraits, cls: type[Any] | None = None) -> T:
        return self._getter(obj)

    def set(self, obj: traitlets.HasTraits, value: Any) -> None:
        if self._setter is None:
            raise traitlets.TraitError(f'The "{self.name}" trait is read-only.')
        with uninterrupted():  # So that the observers hear of what has been set.
            self._setter(obj, value)


def is_observed(owner: traitlets.HasTraits, name: str) -> bool:
    """For a value that is costly to make. traitlets has no public way to ask."""
    return any(any(owner._trait_notifiers.get(key, {}).values()) for key in (name, traitlets.All))


def announce(owner: traitlets.HasTraits, name: str, old: Any, new: Any) -> None:
    owner.notify_change(traitlets.Bunch(name=name, old=old, new=new, owner=owner, type="change"))
