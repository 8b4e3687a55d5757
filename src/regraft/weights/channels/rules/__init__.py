"""The table of layer types."""

from typing import Any

from regraft.graph.structure import is_keras_class
from regraft.weights.channels.rules import attention, elementwise, linear, norms, recurrent, reshaping
from regraft.weights.channels.site import Rule

_RULES: dict[str, Rule] = {
    name: rule
    for family in (attention, elementwise, linear, norms, recurrent, reshaping)
    for names, rule in family.RULES.items()
    for name in names.split()
}


def rule_for(entry: Any) -> Rule | None:
    """The rule for a serialized layer or operation. A user's class has none, whatever its name."""
    return _RULES.get(entry["class_name"]) if is_keras_class(entry) else None
