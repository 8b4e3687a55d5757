"""Where the edited model, with its weights carried over, no longer computes what the old one did."""

import operator
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from regraft.channels.axes import size_of
from regraft.channels.rule_context import IN_CALL, LayerLayout, Projection
from regraft.graph.flat_graph import Step, Wire
from regraft.graph.nests import substitute
from regraft.graph.structure import setting_at, with_setting
from regraft.repair.graph_match import GraphMatch, WeightMap
from regraft.repair.identity_start import StartValues, is_idle
from regraft.weights.revision import Key

_FOR_TRAINING = ("_initializer", "_regularizer", "_constraint", "dropout")
_ANY_LAYER = {"name", "trainable", "dtype", "build_config"}
_KNOWN_LAYERS = {"seed", "rate", "momentum", "unroll", "unit_forget_bias", "synchronized", "use_bias"}
_WINDOW = {"kernel_size", "strides", "dilation_rate", "padding"}


@dataclass(frozen=True)
class RefitTarget:
    """A projection to solve, so that it gives what the old one gave. With `recurs`, so is its recurrent kernel."""

    step: Step
    new: Projection
    old_step: Step
    old: Projection
    recurs: bool = False


class FunctionChange:
    """Where the function changes, as found from the two graphs alone, with no data.

    Attributes:
        same: The tensors that are, bit for bit, a tensor of the old model.
        targets: The first linear layers after each change.
        stale_norms: BatchNormalization layers whose statistics are not those of their input.
        changed: Whether any old layer or output now gets other values.
        reaches_output: Whether a change gets to an output with no linear layer on the way.
        causes: What changed the function, where that is not plain from the edit.
    """

    def __init__(self, match: GraphMatch, starts: StartValues, weight_maps: Mapping[Key, WeightMap]) -> None:
        self._match, self._starts, self._weight_maps = match, starts, weight_maps
        self._old, self._new = match.old, match.new
        self.same: dict[Wire, Wire] = {}
        self.targets: list[RefitTarget] = []
        self.stale_norms: list[Step] = []
        self.changed = bool(match.restarted)
        self.causes: list[str] = []
        # The old tensors that a new one equals, on the channels that they share.
        self._equals: dict[Wire, set[Wire]] = {}
        self._zero: set[Wire] = set()
        self._altered: set[Wire] = set()
        self._exempt: set[Wire] = set()
        self._untouched: set[Wire] = set()  # Those with nothing but unaffected layers behind them.
        readers = (step for each in match.vocabularies.values() for step in each.readers)
        self._encodings = {step.node.identity for step in readers if step.node.class_name != "Embedding"}
        for step in self._new.flat.steps.values():
            self._visit(step)
        grown = len(self._new.flat.outputs) - len(self._old.flat.outputs)
        given = set(map(self._origin, self._old.flat.outputs))
        outputs = [wire for wire in self._new.flat.outputs if wire not in self._exempt]
        differing = [wire for wire in outputs if given.isdisjoint(self._equals.get(wire, ()))]
        self.reaches_output = len(differing) > max(grown, 0)
        self.changed |= self.reaches_output

    def expect_changes_in(self, identities: Collection[int]) -> None:
        """These layers may get other weights, so neither what they give nor what comes of that is `same`."""
        for step in self._new.flat.steps.values() if identities else ():
            if step.node.identity in identities or not all(wire in self.same for wire in step.inputs):
                for wire in step.outputs:
                    self.same.pop(wire, None)

    def _visit(self, step: Step) -> None:
        identity, output = step.node.identity, step.outputs[0]
        if identity in self._match.restarted or (self._exempt and not self._exempt.isdisjoint(step.inputs)):
            self._exempt.update(step.outputs)
        if is_idle(step):
            self._passes(step, step.operands[0], bit_for_bit=True)
            if output in self.same and identity in self._match.unaffected and self._untouched.issuperset(step.inputs):
                self._untouched.add(output)
        elif identity in self._match.vocabularies or identity in self._encodings:
            self._visit_lookup(step)
        elif identity in self._match.unaffected and self._untouched.issuperset(step.inputs):
            self._untouched.update(step.outputs)
            for wire in step.outputs:
                self._equals[wire], self.same[wire] = {wire}, wire
        elif (was := self._match.old_step(step)) is None:
            self._visit_new(step)
        elif identity in self._match.solved:
            self._altered.add(output)
            self._add_targets(step, was)
        elif identity in self._match.unaffected:
            self._visit_unaffected(step)
        elif identity in self._match.exact_blocks and self._is_fed_alike(step, was):
            self._equals.update({new: {old} for new, old in zip(step.outputs, was.outputs, strict=True)})
        else:
            self._visit_carried(step, was)

    def _passes(self, step: Step, wire: Wire, *, bit_for_bit: bool = False) -> None:
        output = step.outputs[0]
        if wire in self._equals:
            self._equals[output] = self._equals[wire]
        if bit_for_bit and wire in self.same and self._new.flat.spec_of(wire) == step.specs[0]:
            self.same[output] = self.same[wire]
        for group in (self._zero, self._altered):
            if wire in group:
                group.add(output)

    def _visit_lookup(self, step: Step) -> None:
        """Weights follow their tokens, so known ones give what they gave, and there is nothing to make up for."""
        if (was := self._match.old_step(step)) is not None and self._is_fed_alike(step, was):
            self._equals.update({new: {old} for new, old in zip(step.outputs, was.outputs, strict=False)})

    def _visit_new(self, step: Step) -> None:
        identity, name, output = step.node.identity, step.node.class_name, step.outputs[0]
        operands = self._operands(step)
        if name == "BatchNormalization" and identity in self._match.fresh and not self._new.by_step[step.key].guessed:
            self.stale_norms.append(step)
        if identity in self._starts.zero:
            self._zero.add(output)
        elif identity in self._starts.passing and step.node.is_block:
            self._passes(step, step.main)
        elif identity in self._starts.passing or (len(operands) == 1 < len(step.operands)):
            self._passes(step, operands[0])
        elif name == "Concatenate":
            plain = operands[:1] if self._repeats_channels(step) else operands
            self._equals[output] = set().union(*(self._equals.get(wire, ()) for wire in plain))
        else:
            self._altered.update(step.outputs)
            is_on_edge = len(operands) == 1 or step.node.is_block
            is_drawn = identity in self._match.fresh and identity not in self._starts.near
            if is_drawn and is_on_edge and not step.node.replaces:
                self.causes.append(f"{step.label} cannot start as the identity")

    def _visit_unaffected(self, step: Step) -> None:
        """What `_visit_carried` comes to where only the values of the inputs can differ."""
        fed, is_norm = self._is_fed_alike(step, step), step.node.class_name == "BatchNormalization"
        self.changed |= not fed and step.outputs[0] not in self._exempt
        if fed or self._add_targets(step, step):
            self._equals.update({wire: {wire} for wire in step.outputs})
        elif is_norm and not self._new.by_step[step.key].guessed and self._has_other_input(step, step):
            self.stale_norms.append(step)
        if fed and all(self.same.get(wire) == self._origin(wire) for wire in step.inputs):
            self.same.update({wire: wire for wire in step.outputs})

    def _visit_carried(self, step: Step, was: Step) -> None:
        found, before = self._new.by_step[step.key], self._old.by_step[was.key]
        fed = self._is_fed_alike(step, was)
        own = {role: self._weight_maps.get((step.node.identity, each.path)) for role, each in found.weights.items()}
        aligned = all(new.sees_what(old) for old, new in zip(before.kernel_axes, found.kernel_axes, strict=False))
        set_alike = _computes_alike(step, found, was, before) and step.key not in self._match.remasked
        mixes_alike = self._mixes_alike(before, found, fed)
        lost = {role for role, weight_map in own.items() if weight_map is None or _loses(weight_map, fed)}
        lost |= before.weights.keys() - own.keys()
        lost -= {"bias"} if "bias" not in before.weights and _starts_at_zero(step) else set()
        exact = fed and aligned and set_alike and mixes_alike and not lost
        self.changed |= not exact and step.outputs[0] not in self._exempt
        if fed and set_alike and not mixes_alike:
            doubt = "has no rule, so it may work" if found.guessed else "works"
            self.causes.append(f"{step.label} {doubt} across channels or positions that the edit adds or removes")
        if fed and not aligned and not lost:
            self.causes.append(f"the outputs of {step.label} are no longer at the same positions")
        if not set_alike or not aligned:
            self._altered.update(step.outputs)
        solvable = {role for each in found.projections for role in (each.kernel, each.bias, each.depthwise)}
        recurrent = {each.recurrence.kernel for each in found.projections if each.recurrence} & lost
        needs_refit = not fed or bool(lost & solvable or recurrent)
        refitted = needs_refit and self._add_targets(step, was, recurrent) and lost <= solvable
        same_sizes = all(map(operator.eq, map(size_of, found.positions), map(size_of, before.positions)))
        positions = same_sizes and (aligned or bool(lost))
        if exact or (refitted and set_alike and positions and self._mixes_alike(before, found, True)):
            self._equals.update({new: {old} for new, old in zip(step.outputs, was.outputs, strict=False)})
        elif (
            step.node.class_name == "BatchNormalization"
            and not found.guessed
            and (lost or self._has_other_input(step, was))
        ):
            self.stale_norms.append(step)
        unmoved = not any(weight_map is None or weight_map.moves for weight_map in own.values())
        alike = [self.same.get(wire) for wire in step.inputs] == [self._origin(wire) for wire in was.inputs]
        if exact and unmoved and alike and step.specs == was.specs:
            self.same.update(zip(step.outputs, was.outputs, strict=True))

    def _add_targets(self, step: Step, was: Step, recurrent: Collection[str] = ()) -> bool:
        """`recurrent` are the recurrent kernels that have lost units."""
        if step.outputs[0] in self._exempt:
            return False
        found, before = self._new.by_step[step.key], self._old.by_step[was.key]
        pairs = list(zip(found.projections, before.projections, strict=False))
        targets = [
            RefitTarget(
                step, new, was, old, bool(old.recurrence and new.recurrence and new.recurrence.kernel in recurrent)
            )
            for new, old in pairs
            if len(self._new.flat.spec_of(new.wire).shape) == len(self._old.flat.spec_of(old.wire).shape)
            and found.weights[new.kernel].gain == before.weights[old.kernel].gain
        ]
        self.targets += targets
        return len(targets) == len(pairs) > 0

    def _operands(self, step: Step) -> list[Wire]:
        adds = step.node.class_name == "Add"
        return [wire for wire in step.inputs if not (adds and wire in self._zero)]

    def _is_fed_alike(self, step: Step, was: Step) -> bool:
        given = [self._equals.get(wire, ()) for wire in self._operands(step)]
        wanted = [self._origin(wire) for wire in was.inputs]
        if len(given) == len(wanted) and all(map(operator.contains, given, wanted)):
            return True
        if step.node.class_name == "Concatenate" and len(given) >= len(wanted):
            if not self._repeats_channels(step):
                return all(any(wire in each for each in given) for wire in wanted)
            return all(map(operator.contains, given, wanted))
        return False

    def _has_other_input(self, step: Step, was: Step) -> bool:
        """Whether its input is another tensor, as against the same one with small errors from further up."""
        wire = step.operands[0]
        while is_idle(source := self._new.flat.steps[wire.step]):
            wire = source.operands[0]
        return wire in self._altered or wire != self._origin(was.operands[0])

    def _origin(self, old: Wire) -> Wire:
        while is_idle(step := self._old.flat.steps[old.step]):
            old = step.operands[0]
        return old

    def _repeats_channels(self, concatenation: Step) -> bool:
        axes = self._new.axes[concatenation.outputs[0]]
        return self._match.maps.repeats_channels(axes[concatenation.node.settings["axis"]])

    def _mixes_alike(self, before: LayerLayout, found: LayerLayout, fed: bool) -> bool:
        if len(before.mixes) != len(found.mixes):
            return False
        maps = map(self._match.maps.between, before.mixes, found.mixes)
        return all(
            each.index is None or (fed and each.is_foreign and len(each.index) == each.old_size) for each in maps
        )


def _loses(weight_map: WeightMap, fed: bool) -> bool:
    """Labels cannot follow every layer. Channels that only look foreign, in an equal tensor, are the same."""
    if fed and weight_map.is_foreign and weight_map.indices is not None:
        return any(axis.reads and axis.loses for axis in weight_map.indices)
    return weight_map.is_foreign or weight_map.loses_input


def _starts_at_zero(step: Step) -> bool:
    return bool(setting_at(step.node.settings, ("bias_initializer", "class_name")) == "Zeros")


def _computes_alike(step: Step, found: LayerLayout, was: Step, before: LayerLayout) -> bool:
    """Whether two calls compute the same, given the same inputs and weights.

    Widths, windows and the presence of a bias are left to the channel maps.
    """
    merges = step.node.class_name in ("Add", "Concatenate") and not step.node.is_operation
    if not merges and _constants(step, found) != _constants(was, before):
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


def _constants(step: Step, found: LayerLayout) -> Any:
    args = step.args
    for _, *path in (path for path in found.settings if path[0] == IN_CALL):
        args = with_setting(args, tuple(path), None)
    return substitute([args, step.kwargs], lambda part: isinstance(part, Wire), lambda _: None)
