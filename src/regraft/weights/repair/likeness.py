"""Whether two calls of a layer compute the same thing, given the same inputs and weights."""

from typing import Any

from regraft.graph.flat import Step, Wire
from regraft.graph.nests import substitute
from regraft.graph.settings import setting_at, with_setting
from regraft.weights.channels.site import Findings

_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "dropout")
_ANY_LAYER = {"name", "trainable", "dtype", "build_config"}
_KNOWN_LAYERS = {"seed", "rate", "momentum", "unroll", "unit_forget_bias", "synchronized", "use_bias"}
_WINDOW = {"kernel_size", "strides", "dilation_rate", "padding"}


def computes_alike(step: Step, found: Findings, was: Step, before: Findings) -> bool:
    """Widths, windows and the presence of a bias are left to the channel maps."""
    merges = step.node.class_name in ("Add", "Concatenate") and not step.node.is_operation
    if not merges and _constants(step) != _constants(was):
        return False
    if any(
        new.dtype != old.dtype and "float" not in new.dtype for new, old in zip(step.specs, was.specs, strict=False)
    ):
        return False
    if step.node.spec is was.node.spec:
        return True
    now, then = step.node.settings, was.node.settings
    for path, setting in (found.settings | before.settings).items():
        values = setting_at(now, path), setting_at(then, path)
        if None not in values and (setting.filler is None or all(a == b for a, b in zip(*values, strict=False))):
            now = with_setting(now, path, values[1])
    ignored = _ANY_LAYER if found.guessed else _ANY_LAYER | _KNOWN_LAYERS
    if found.kernel_axes and now.get("output_padding") is None:
        ignored = ignored | _WINDOW

    def cleaned(entry: dict[str, Any]) -> dict[str, Any]:
        kept = (key for key in entry if key not in ignored and not key.endswith(_FOR_TRAINING))
        return {key: substitute(entry[key], lambda part: isinstance(part, dict), cleaned) for key in kept}

    return cleaned(now) == cleaned(then)


def _constants(step: Step) -> Any:
    return substitute([step.args, step.kwargs], lambda part: isinstance(part, Wire), lambda _: None)
