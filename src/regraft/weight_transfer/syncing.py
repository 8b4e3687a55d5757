"""Moving a target network's weights towards the source's, in place, at a cost that stays the same from call to call."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

import keras
import numpy as np

from regraft.backend import backend
from regraft.errors import EditError, refusing
from regraft.model.compilation import has_stale_statistics, normalizers, refresh_statistics
from regraft.model.describe import describe_settings
from regraft.model.internals import layers_within, own_variables, store_value
from regraft.state.editor_state import EditorState
from regraft.state.journal import Journal, Unwritten
from regraft.state.locking import uninterrupted
from regraft.weight_transfer.layer_tree import MODEL, LayerTree, check_is_model, tree_of_model, tree_of_revision
from regraft.weights.revision import Revision
from regraft.weights.weight_cache import Weight

# Settings that give the same weights another meaning. Rates and regularizers, which only training feels, may differ.
_MEANINGS = ("activation", "recurrent_activation", "strides", "padding", "dilation_rate", "pool_size", "go_backwards")
_REMEDY = "Make the target a twin of the source with editor.fork(), again after each edit, or use regraft.transfer."


class _Side(NamedTuple):
    """A model or an editor as it is now. `marks` are objects of which any edit replaces, adds or removes one."""

    owner: Any
    marks: list[Any]
    revision: Revision | None = None

    def part(self, role: str) -> LayerTree:
        return tree_of_revision(self.revision) if self.revision else tree_of_model(self.owner, role)


class _SyncPlan:
    """Which variable goes into which, by their places among the marks. It keeps nothing of either side alive."""

    def __init__(self, target: _Side, source: _Side) -> None:
        pairs = _variable_pairs(target.part("target"), source.part("source"))
        self._marks = [weakref.ref(mark) for mark in (*target.marks, *source.marks)]
        places = [{id(mark): at for at, mark in enumerate(side.marks)} for side in (target, source)]
        self.targets, self.sources = ([places[side][id(pair[side])] for pair in pairs] for side in (0, 1))
        self.blend = backend.blender(store_value)

    def holds_for(self, marks: Sequence[Any]) -> bool:
        return len(marks) == len(self._marks) and all(a() is b for a, b in zip(self._marks, marks, strict=True))


_plans: weakref.WeakKeyDictionary[Any, weakref.WeakKeyDictionary[Any, _SyncPlan]] = weakref.WeakKeyDictionary()
_noted_in: weakref.WeakSet[Journal] = weakref.WeakSet()


def sync(source: Any, target: Any, tau: Any) -> None:
    """An editor is given as its state. Two editors' locks are never held at once, so no calls can deadlock."""
    with refusing("sync"):
        tau = _checked_tau(tau)
        if not (isinstance(source, EditorState) and isinstance(target, EditorState)):
            with _locked(source, "source") as theirs, _locked(target, "target") as ours:
                _apply(ours, theirs, theirs.marks, tau)
            return
        with _locked(source, "source") as theirs:
            values = [theirs.marks[0], *backend.read_all(theirs.marks[1:])]
            theirs = theirs._replace(revision=_as_it_is(theirs.revision))
        with _locked(target, "target") as ours:
            _apply(ours, theirs, values, tau)


def _as_it_is(revision: Revision | None) -> Revision:
    """Once the lock is free, an edit may free a revision's weights."""
    assert revision is not None
    return revision.with_weights({key: Weight(weight.variable) for key, weight in revision.weights.items()})


@contextmanager
def _locked(owner: Any, role: str) -> Iterator[_Side]:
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
        plan = plans[source.owner] = _SyncPlan(target, source)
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
    if journal not in _noted_in and not journal.in_callback:
        _noted_in.add(journal)
        journal.add(Unwritten("regraft.sync wrote another model's weights into this one, here and perhaps later."))


def _check_statistics_agree(layers: list[Any], sources: dict[int, Any]) -> None:
    with backend.outside_trace():
        for layer in layers:
            if has_stale_statistics(
                layer, *(sources.get(id(each), each) for each in (layer.adapt_mean, layer.adapt_variance))
            ):
                raise EditError(
                    f'"{layer.name}" (Normalization) has other statistics than the source, and cannot take new ones '
                    "inside a tf.function. Call regraft.sync(source, target) once outside it first."
                )


def _checked_tau(tau: Any) -> Any:
    """A float, or inside a `tf.function` a tensor, whose value is not known yet."""
    number = tau
    if isinstance(tau, keras.Variable | np.ndarray) or keras.ops.is_tensor(tau):
        if backend.is_tracing() and not isinstance(tau, np.ndarray) and tuple(tau.shape) == ():
            return tau.value if isinstance(tau, keras.Variable) else tau
        number = keras.ops.convert_to_numpy(tau).item() if tuple(tau.shape) == () else None
    if isinstance(number, bool) or not isinstance(number, Real) or not 0 <= float(number) <= 1:
        raise EditError(f"tau is the share of the source, a number from 0 to 1, not {tau!r}.")
    return float(number)


def _variable_pairs(target: LayerTree, source: LayerTree) -> list[tuple[Any, Any]]:
    """Each variable of the target, once, with the source's. Those that the two share are left out."""
    pairs: dict[int, tuple[Any, Any]] = {}

    def compare(ours: LayerTree, theirs: LayerTree) -> None:
        if difference := _difference(ours, theirs):
            raise EditError(f"{difference} {_REMEDY}")
        for one, other in zip(ours.weights.values(), theirs.weights.values(), strict=True):
            if pairs.setdefault(id(one.value), (one.value, other.value))[1] is not other.value:
                raise EditError(f'"{one.path}" is shared with another layer in the target only. {_REMEDY}')
        for pair in zip(ours.parts, theirs.parts, strict=True):
            compare(*pair)

    compare(target, source)
    if not pairs:
        raise EditError("the models have no weights. Call each once on a batch of inputs, to build it.")
    if not (apart := [(one, other) for one, other in pairs.values() if one is not other]):
        raise EditError(f"the two share all their variables, so one cannot lag behind the other. {_REMEDY}")
    return apart


def _difference(target: LayerTree, source: LayerTree) -> str | None:
    if [part.kind for part in target.parts] != [part.kind for part in source.parts]:
        return _odd_layer(target.parts, source.parts)
    places = {part.name: at for at, part in enumerate(source.parts) if not part.automatic}
    if moved := next((part for at, part in enumerate(target.parts) if places.get(part.name, at) != at), None):
        return f"{moved.label} is in another place in the source."
    who = source.label if source.path == target.path else f'{source.label}, the target\'s "{target.path}",'
    for ours, theirs in zip_longest(target.weights.values(), source.weights.values()):
        if ours is None or theirs is None:
            weight, role = (ours, "target") if ours else (theirs, "source")
            return f'{who} has "{weight.path}" only in the {role}.'
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            one, other = (ours.dtype, theirs.dtype) if ours.shape == theirs.shape else (ours.shape, theirs.shape)
            return f'{who} differs: "{theirs.path}" is {other} in the source and {one} in the target.'
    if target.vocabulary() != source.vocabulary():
        return f"{who} has another vocabulary in the source than in the target."
    meanings = _meanings(target), _meanings(source)
    for key in meanings[0].keys() & meanings[1].keys():
        if (one := meanings[0][key]) != (other := meanings[1][key]):
            return f"{who} has {key}={other!r} in the source and {one!r} in the target."
    return None


def _odd_layer(targets: tuple[LayerTree, ...], sources: tuple[LayerTree, ...]) -> str:
    """Names tell best which layer was inserted or removed, if the two have their names in common."""
    for longer, shorter, role in ((sources, targets, "source"), (targets, sources, "target")):
        if len(longer) > len(shorter):
            names = {part.name for part in shorter}
            extra = [part for part in longer if part.name not in names]
            if len(extra) != len(longer) - len(shorter):
                pairs = zip_longest(longer, shorter)
                extra = [
                    one for one, other in pairs if not other or (one.kind, one.shapes) != (other.kind, other.shapes)
                ]
            return f"{extra[0].label} is only in the {role}."
    ours, theirs = next(pair for pair in zip(targets, sources, strict=True) if pair[0].kind != pair[1].kind)
    return f"the source has {theirs.label} where the target has {ours.label}."


def _meanings(part: LayerTree) -> dict[str, Any]:
    """Only plain values: a layer that is given as an activation has a name of its own."""
    try:
        settings = {} if part.kind == MODEL else part.settings
        plain = describe_settings({key: settings[key] for key in _MEANINGS if key in settings})[0]
    except Exception:  # A layer of the user's need not have a config.
        return {}
    return {key: value for key, value in plain.items() if not isinstance(value, dict)}
