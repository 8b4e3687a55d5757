"""Pairing the weights of two models that must be alike, or saying where they are not."""

from itertools import zip_longest
from typing import Any

from regraft.errors import EditError
from regraft.keras_bridge.describe import describe_settings
from regraft.transplants.anatomy import MODEL, Part
from regraft.transplants.vocabularies import vocabulary_of

# Settings that give the same weights another meaning. Rates and regularizers, which only training feels, may differ.
_MEANINGS = ("activation", "recurrent_activation", "strides", "padding", "dilation_rate", "pool_size", "go_backwards")
_REMEDY = "Make the target a twin of the source with editor.fork(), again after each edit, or use regraft.transfer."


def twin_pairs(target: Part, source: Part) -> list[tuple[Any, Any]]:
    """Each variable of the target, once, with the source's. Those that the two share are left out."""
    pairs: dict[int, tuple[Any, Any]] = {}

    def compare(ours: Part, theirs: Part) -> None:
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


def _difference(target: Part, source: Part) -> str | None:
    if [part.kind for part in target.parts] != [part.kind for part in source.parts]:
        return _odd_one(target.parts, source.parts)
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
    if vocabulary_of(target) != vocabulary_of(source):
        return f"{who} has another vocabulary in the source than in the target."
    meanings = _meanings(target), _meanings(source)
    for key in meanings[0].keys() & meanings[1].keys():
        if (one := meanings[0][key]) != (other := meanings[1][key]):
            return f"{who} has {key}={other!r} in the source and {one!r} in the target."
    return None


def _odd_one(targets: tuple[Part, ...], sources: tuple[Part, ...]) -> str:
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


def _meanings(part: Part) -> dict[str, Any]:
    """Only plain values: a layer that is given as an activation has a name of its own."""
    try:
        settings = {} if part.kind == MODEL else part.settings
        plain = describe_settings({key: settings[key] for key in _MEANINGS if key in settings})[0]
    except Exception:  # A layer of the user's need not have a config.
        return {}
    return {key: value for key, value in plain.items() if not isinstance(value, dict)}
