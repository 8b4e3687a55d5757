"""Where an edit has removed blocks, and which layers are to make up for them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regraft.errors import quoted
from regraft.graph.flat_graph import Step, StepKey, Wire
from regraft.model.block_lists import resized_lists
from regraft.repair.added_blocks import feeder_of
from regraft.repair.graph_match import GraphMatch
from regraft.weights.revision import Revision

_LEFT_BEHIND = ("Add", "Activation", "ReLU", "Relu")


class Gap(NamedTuple):
    """Where blocks are gone: `block`, in the last of `steps`, is to give what `old_block` gave in `old_step`.

    The two are paths in the model. `steps` are one block, or a projection and the layers that its result goes through.
    """

    steps: Sequence[Step]
    block: str
    old_step: Step
    old_block: str

    @property
    def step(self) -> Step:
        return self.steps[0]

    @property
    def label(self) -> str:
        return quoted([self.block if len(self.steps) == 1 else self.step.path])


def gaps_in(before: Revision, plain: Revision, match: GraphMatch) -> list[Gap]:
    """In the order in which the model runs. Where no block comes before a gap, the one after it makes up."""
    old, new, found = before.flat, plain.flat, dict[str, Gap]()
    ends: list[tuple[Step | None, Sequence[Wire], Sequence[Wire]]] = []
    for step in new.steps.values():
        if step.node.identity not in match.unaffected and (was := match.old_step(step)):
            ends.append((step, step.inputs, was.inputs))
            if step.node.is_block and len(new.calls[step.node.identity]) == 1:
                found |= {gap.block: gap for gap in _within(step, was)}
    for reader, wires, olds in (*ends, (None, new.outputs, old.outputs)):
        for wire, then in zip(wires, olds, strict=False):
            if gap := _wired(match, reader, wire, then):
                found[gap.block] = gap
            last = source = old.steps[then.step]
            while source.node.identity not in new.calls and source.node.is_block and not then.output:
                source = old.steps[(then := source.main).step]
            if source is last or then != wire or new.spec_of(wire).shape != last.specs[0].shape:
                continue
            feeder = feeder_of(old, wire)
            if (feeder := feeder and new.steps.get(feeder.key)) and _is_like(feeder, last):
                found[feeder.path] = _whole([feeder], last)
            elif reader and reader.node.is_block and reader.main == wire and len(new.calls[reader.node.identity]) == 1:
                found.setdefault(reader.path, _whole([reader], old.steps[reader.key]))
    order = {key: at for at, key in enumerate(new.steps)}
    return sorted(found.values(), key=lambda gap: order[gap.step.key])


def _whole(steps: Sequence[Step], old_step: Step) -> Gap:
    return Gap(steps, steps[-1].path, old_step, old_step.path)


def _wired(match: GraphMatch, reader: Step | None, wire: Wire, then: Wire) -> Gap | None:
    """That of a residual block that was wired from layers, where `reader` now takes `wire` and not `then`."""
    old, new = match.old.flat, match.new.flat
    if then.identity in new.calls or then.output or wire.output or wire.step not in old.steps:
        return None
    if new.spec_of(wire) != old.spec_of(then):
        return None
    gone, pending = dict[StepKey, Step](), [then]
    while pending:
        if (each := pending.pop()).identity not in new.calls and each.step not in gone:
            gone[each.step] = old.steps[each.step]
            pending += gone[each.step].inputs
    has_lost_branch = reader is not None and reader.node.class_name == "Add" and set(reader.inputs) == {wire}
    if not (has_lost_branch or any(step.node.class_name == "Add" for step in gone.values())):
        return None
    if wire in old.outputs or sum(step.key not in gone for step in old.users[wire]) > has_lost_branch:
        return None  # Another layer still counts on the tensor as it was.
    steps, last = _back_to_projection(match, new.steps[wire.step]), old.steps[then.step]
    if not steps and reader and reader.node.class_name == "Add" and reader.key in old.steps:  # The next block's sum
        steps, last = _back_to_projection(match, reader), old.steps[reader.key]
    while steps and len(users := new.users[steps[-1].outputs[0]]) == 1 and _is_activation_or_sum(match, users[0]):
        steps, last = [*steps, users[0]], old.steps[users[0].key]
    return _whole(steps, last) if steps else None


def _is_activation_or_sum(match: GraphMatch, step: Step) -> bool:
    """Whether it is one of those that a removed block may leave behind."""
    is_left = step.key in match.old.flat.steps and len(set(step.inputs)) == 1
    return is_left and step.node.class_name in _LEFT_BEHIND and step.inputs[0] not in match.new.flat.outputs


def _back_to_projection(match: GraphMatch, step: Step) -> list[Step]:
    """The last layer with a kernel before its output, and those from there on. In a sum, the later branch counts."""
    new, steps = match.new.flat, [step]
    while len(new.calls[step.node.identity]) == 1 and step.node.identity in match.carried and step.operands:
        if any(path.endswith("kernel") for path in new.checked.variables_of(step.node)):
            return steps
        alike = (wire for wire in step.operands if new.spec_of(wire) == step.specs[0] and not wire.output)
        own = [wire for wire in alike if len(new.users[wire]) == 1 and wire not in new.outputs]
        if not own:
            break
        step = next(each for each in reversed([*new.steps.values()]) if each.outputs[0] in own)
        steps.insert(0, step)
    return []


def _is_like(step: Step, other: Step) -> bool:
    """Whether it is a block that a stream runs through, as against one that embeds."""
    projects = any(path.endswith("/kernel") for path in step.node.parts.freezable)
    return step.node.is_block and (projects or step.node.class_name == other.node.class_name)


def _within(step: Step, was: Step) -> Iterator[Gap]:
    """The gaps in a layer's lists of blocks."""
    old, new = was.node.original, step.node.original
    if not old or not new or len(old.parts.sublayers) <= len(new.parts.sublayers) or was.specs != step.specs:
        return
    lists = resized_lists(old.layer, new.layer)
    if len(lists) != 1 or any(len(entry) != 1 for entry in lists[0][0]) or not lists[0][1]:
        yield from [_whole([step], was)] * bool(lists)
        return
    then, now = ([path for (path,) in entries] for entries in lists[0])
    earlier = step.node.moved_since(was.node)
    places = [then.index(earlier.get(path, path)) for path in now if earlier.get(path, path) in then]
    for at, (place, following) in enumerate(zip(places, [*places[1:], len(then)], strict=True)):
        if following > place + 1 or (at == 0 and place > 0):
            yield Gap([step], f"{step.path}/{now[at]}", was, f"{was.path}/{then[following - 1]}")
