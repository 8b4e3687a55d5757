"""Moving a target network's weights towards its twin's, in place, at a cost that stays the same from call to call."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, refusing
from regraft.keras_bridge.internals import layers_within, own_variables, store_value
from regraft.keras_bridge.statistics import is_stale, normalizers, refresh_statistics
from regraft.training.editor_state import EditorState
from regraft.training.interrupts import uninterrupted
from regraft.training.journal import Journal, Unwritten
from regraft.transplants.anatomy import Part, check_is_model, part_of_model, part_of_revision
from regraft.transplants.twins import twin_pairs
from regraft.weights.cache import Weight
from regraft.weights.revision import Revision


class _Side(NamedTuple):
    """A model or an editor as it is now. `marks` are objects of which any edit replaces, adds or removes one."""

    owner: Any
    marks: list[Any]
    revision: Revision | None = None

    def part(self, role: str) -> Part:
        return part_of_revision(self.revision) if self.revision else part_of_model(self.owner, role)


class _Plan:
    """Which variable goes into which, by their places among the marks. It keeps nothing of either side alive."""

    def __init__(self, target: _Side, source: _Side) -> None:
        pairs = twin_pairs(target.part("target"), source.part("source"))
        self._marks = [weakref.ref(mark) for mark in (*target.marks, *source.marks)]
        places = [{id(mark): at for at, mark in enumerate(side.marks)} for side in (target, source)]
        self.targets, self.sources = ([places[side][id(pair[side])] for pair in pairs] for side in (0, 1))
        self.blend = backend.blender(store_value)

    def holds_for(self, marks: Sequence[Any]) -> bool:
        return len(marks) == len(self._marks) and all(a() is b for a, b in zip(self._marks, marks, strict=True))


_plans: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, _Plan]] = weakref.WeakKeyDictionary()
_told: weakref.WeakSet[Journal] = weakref.WeakSet()


def sync(source: Any, target: Any, tau: Any) -> None:
    """An editor is given as its state. Two editors' locks are never held at once, so no calls can deadlock."""
    with refusing("sync"):
        tau = _share(tau)
        if not (isinstance(source, EditorState) and isinstance(target, EditorState)):
            with _held(source, "source") as theirs, _held(target, "target") as ours:
                _apply(ours, theirs, theirs.marks, tau)
            return
        with _held(source, "source") as theirs:
            values = [theirs.marks[0], *backend.read_all(theirs.marks[1:])]
            theirs = theirs._replace(revision=_as_it_is(theirs.revision))
        with _held(target, "target") as ours:
            _apply(ours, theirs, values, tau)


def _as_it_is(revision: Revision | None) -> Revision:
    """Once the lock is free, an edit may free a revision's weights."""
    assert revision is not None
    return revision.with_weights({key: Weight(weight.variable) for key, weight in revision.weights.items()})


@contextmanager
def _held(owner: Any, role: str) -> Iterator[_Side]:
    if not isinstance(owner, EditorState):
        check_is_model(owner, role)
        backend.refill_variables(owner)
        layers = layers_within(owner)
        yield _Side(owner, [*layers, *(variable for layer in layers for variable in own_variables(layer))])
        return
    if backend.is_tracing():
        raise EditError(f"a tf.function cannot follow an editor's edits. Give editor.model as the {role}.")
    with owner.locked():
        revision = owner.revision
        yield _Side(owner, [revision.checked, *(weight.variable for weight in revision.tags)], revision)


def _apply(target: _Side, source: _Side, values: list[Any], tau: Any) -> None:
    plans = _plans.setdefault(target.owner, weakref.WeakKeyDictionary())
    plan = plans.get(source.owner)
    if plan is None or not plan.holds_for([*target.marks, *source.marks]):
        plan = plans[source.owner] = _Plan(target, source)
    if isinstance(tau, float) and tau == 0:
        return
    sources, targets = [values[at] for at in plan.sources], [target.marks[at] for at in plan.targets]
    if backend.is_tracing():
        _check_statistics_agree(normalizers(target.marks), dict(zip(map(id, targets), sources, strict=True)))
        plan.blend(sources, targets, tau)
        return
    with uninterrupted(), backend.beside(targets[0]):
        plan.blend(sources, targets, tau)
        if isinstance(target.owner, EditorState):
            _after_writing(target.owner)
        else:
            refresh_statistics(target.owner, normalizers(target.marks))


def _after_writing(state: EditorState) -> None:
    journal = state.journal
    built = [layer for layer in state.layers.values() if isinstance(layer, keras.Layer)]
    if found := normalizers(part for layer in built for part in layers_within(layer)):
        refresh_statistics(state.model(), found)
    if journal not in _told and not journal.in_callback:
        _told.add(journal)
        journal.add(Unwritten("regraft.sync wrote another model's weights into this one, here and perhaps later."))


def _check_statistics_agree(layers: list[Any], sources: dict[int, Any]) -> None:
    with backend.outside_trace():
        for layer in layers:
            if is_stale(layer, *(sources.get(id(each), each) for each in (layer.adapt_mean, layer.adapt_variance))):
                raise EditError(
                    f'"{layer.name}" (Normalization) has other statistics than the source, and cannot take new ones '
                    "inside a tf.function. Call regraft.sync(source, target) once outside it first."
                )


def _share(tau: Any) -> Any:
    """A float, or inside a `tf.function` a tensor, whose value is not known yet."""
    number = tau
    if isinstance(tau, keras.Variable | np.ndarray) or keras.ops.is_tensor(tau):
        if backend.is_tracing() and not isinstance(tau, np.ndarray) and tuple(tau.shape) == ():
            return tau.value if isinstance(tau, keras.Variable) else tau
        number = keras.ops.convert_to_numpy(tau).item() if tuple(tau.shape) == () else None
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) <= 1:
        raise EditError(f"tau is the share of the source, a number from 0 to 1, not {tau!r}.")
    return float(number)
