"""All that has been done to an editor, and at which batch. It holds no weights, models or data."""

import itertools
import threading
import time
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from types import MappingProxyType
from typing import Any, NamedTuple

import keras

from regraft.graph.edits import Edit
from regraft.graph.layer_paths import listed_paths, looks_automatic
from regraft.graph.structure import Graph
from regraft.model.describe import describe_settings
from regraft.model.internals import inner_optimizer, no_decay_keys, no_decay_pattern
from regraft.model.layer_attributes import lacking_in

_serials = itertools.count()
_seen: dict[int, tuple[weakref.ref[Any], int]] = {}


class UserObject(NamedTuple):
    """Something that code cannot make. The same object has the same `identity`."""

    name: str
    meaning: str
    identity: Hashable


class ThisEditor:
    """The editor on which the script is run."""


class SerializedObject(NamedTuple):
    """Keras' serialized form, the live classes and functions that it names, and what to ask for if it makes no code."""

    entry: Any
    objects: Mapping[str, Any]
    otherwise: UserObject


def user_object(thing: Any, name: str, meaning: str) -> UserObject:
    return UserObject(name, meaning, _identity(thing))


def recorded_value(thing: Any, name: str) -> Any:
    """Plain values and their lists and dicts stay as they are."""
    if thing is None or isinstance(thing, str | bool):
        return thing
    if isinstance(thing, Real):
        return int(thing) if isinstance(thing, Integral) else float(thing)
    if isinstance(thing, Mapping):
        return {recorded_value(key, name): recorded_value(item, name) for key, item in thing.items()}
    if isinstance(thing, list | tuple):
        items = [recorded_value(item, name) for item in thing]
        return items if isinstance(thing, list) else tuple(items)
    unknown = user_object(thing, name, f"the {type(thing).__name__} that was given as {name}, as it was then")
    with suppress(Exception):  # Whatever a user's get_config raises.
        if not isinstance(thing, keras.Variable) and not _has_more_than_its_config(thing):
            plain, objects = describe_settings({name: thing})
            for part in getattr(thing, "__dict__", {}).values():
                if isinstance(part, keras.optimizers.schedules.LearningRateSchedule | keras.Optimizer):
                    objects |= describe_settings({name: part})[1]
            return SerializedObject(plain[name], objects, unknown)
    return unknown


def _has_more_than_its_config(thing: Any) -> bool:
    is_optimizer = isinstance(thing, keras.Optimizer)
    if is_optimizer and (no_decay_keys(thing) or no_decay_pattern(thing)):
        return True
    return bool(lacking_in(inner_optimizer(thing) if is_optimizer else thing))


def _identity(thing: Any) -> Hashable:
    if thing is None:
        return None
    if isinstance(thing, Mapping):
        return tuple((key, _identity(item)) for key, item in thing.items())
    if isinstance(thing, list | tuple) and len(thing) <= 32:
        return tuple(map(_identity, thing))
    key = id(thing)
    if key not in _seen:
        try:
            _seen[key] = weakref.ref(thing, lambda _: _seen.pop(key, None)), next(_serials)
        except TypeError:
            return next(_serials)
    return _seen[key][1]


class Moment(NamedTuple):
    """When `batch` batches of an epoch are trained. Once it has `ended`, it has been validated too."""

    epoch: int
    batch: int
    ended: bool = False


class AppliedEdit(NamedTuple):
    """An edit, with what only the graph at that time could tell.

    Attributes:
        name: What an inserted layer came to be called, if Keras had named it.
        brings_weights: Whether the inserted layer was built.
        base: The graph that `editor.config` showed, for an assigned config.
    """

    edit: Edit
    name: str | None = None
    brings_weights: bool = False
    base: Graph | None = None


class Edited(NamedTuple):
    """One undo step, or "undo" or "redo". `after_build` is whether it met new, untrained moments."""

    edits: tuple[AppliedEdit, ...] | str
    after_build: bool = False


class SettingChanged(NamedTuple):
    name: str
    value: Any


class Called(NamedTuple):
    method: str
    arguments: Mapping[str, Any]
    positional: tuple[Any, ...] = ()


class Unwritten(NamedTuple):
    """Something that changed the model and that no code here can repeat."""

    what: str


JournalEntry = Edited | SettingChanged | Called | Unwritten


@dataclass(frozen=True)
class FitRecord:
    """One run.

    Attributes:
        moment: How far it has got.
        stopped: Whether it was told to stop.
        wound_up: Whether it ended in good order, with `on_train_end`.
        averages: Whether the optimizer has a moving average, which the end of a run writes into the weights.
        length: The batches in the latest epoch, if that is known.
        validates: Whether that epoch ends with a validation.
    """

    epochs: range
    arguments: Mapping[str, Any]
    moment: Moment
    changes: Mapping[Moment, Sequence[JournalEntry]] = field(default_factory=dict)
    stopped: bool = False
    wound_up: bool = False
    error: type[BaseException] | None = None
    averages: bool = False
    length: int | None = None
    validates: bool = False
    began: float = field(default_factory=time.monotonic)
    seconds: float = 0.0


class Prologue(NamedTuple):
    """What a script has before the journal's own entries: nothing, or what was done before a save.

    Attributes:
        numbered: The names that Keras gave to layers of the first model, with their types, by place among the layers.
        imports: The statement that defines each name that `lines` use.
        wanted: The meaning of each name that the user must define.
    """

    numbered: Mapping[int, tuple[str, str]]
    lines: Sequence[str] = ()
    imports: Mapping[str, str] = MappingProxyType({})
    wanted: Mapping[str, str] = MappingProxyType({})

    @staticmethod
    def of(graph: Graph) -> "Prologue":
        places = {path: place for place, path in enumerate(listed_paths(graph))}
        layers = ((places[path], (node.name, node.class_name)) for path, node in graph.walk())
        return Prologue({place: layer for place, layer in layers if looks_automatic(*layer)})


class Journal:
    """Entries are added under the editor's lock, so they are in order with the batches.

    They are immutable, so reading needs no lock.

    Attributes:
        outside_training: Goes up whenever the user's own loop is found to have trained.
        step: The optimizer's step count, as far as it is accounted for.
        looping_on: The thread that trains. What its callbacks do is left out, since they would do it again.
        has_new_moments: Whether the optimizer has made slots since the last batch or edit.
    """

    def __init__(self, prologue: Prologue) -> None:
        self.prologue = prologue
        self.outside_training = 0
        self.looping_on: threading.Thread | None = None
        self.has_new_moments = False
        self.step = 0
        self._entries: list[JournalEntry | FitRecord] = []
        self._fit: FitRecord | None = None
        self._is_muted = False

    def restart(self, step: int) -> None:
        """What came before is part of opening the editor."""
        self._entries, self.step, self.has_new_moments = [], step, False

    def entries(self) -> list[JournalEntry | FitRecord]:
        return self._entries.copy()

    @property
    def in_callback(self) -> bool:
        return threading.current_thread() is self.looping_on

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For a script's own callback, whose changes belong in the next script."""
        thread, self.looping_on = self.looping_on, None
        try:
            yield
        finally:
            self.looping_on = thread

    @contextmanager
    def written_as(self, entry: JournalEntry) -> Iterator[None]:
        """What is done in here is that one entry."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False
        self.add(entry)

    def add(self, entry: JournalEntry) -> None:
        if isinstance(entry, Edited):
            entry, self.has_new_moments = entry._replace(after_build=self.has_new_moments), False
        if self.in_callback or self._is_muted:
            return
        if (fit := self._fit) is None:
            _append(self._entries, entry)
        else:
            _append(at_this_moment := list(fit.changes.get(fit.moment, ())), entry)
            self.update_fit(changes={**fit.changes, fit.moment: at_this_moment})

    def account_for(self, step: int) -> None:
        """Steps of the optimizer outside a run are a custom loop's."""
        if self._fit is None and step != self.step:
            self.add(Unwritten(f"Your own code trained the model here, from step {self.step} to step {step}."))
            self.outside_training += 1
        self.step = step

    def begin(self, fit: FitRecord) -> None:
        self._fit = fit
        self._entries.append(fit)

    def update_fit(self, **fields: Any) -> None:
        """Of the run that is under way, which is the last entry until it ends."""
        if self._fit is not None:
            self._entries[-1] = self._fit = replace(self._fit, **fields)

    def end(self, step: int, *, stopped: bool, error: type[BaseException] | None) -> None:
        if (fit := self._fit) is not None:
            self.update_fit(stopped=stopped, wound_up=error is None, error=error, seconds=time.monotonic() - fit.began)
        self._fit, self.step = None, step


def _append(entries: list[Any], entry: JournalEntry) -> None:
    """Of settings with nothing else between them, only the last value of each is kept."""
    if not isinstance(entry, SettingChanged):
        entries.append(entry)
        return
    first = len(entries)
    while first and isinstance(entries[first - 1], SettingChanged):
        first -= 1
    entries[first:] = [*(each for each in entries[first:] if each.name != entry.name), entry]  # At once, for readers.
