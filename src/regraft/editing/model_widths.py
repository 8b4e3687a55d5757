"""The hidden widths that `shrink` or `scale` may change, and the graph that other sizes for them give."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from regraft.channels.axes import Layout, Units, size_of
from regraft.channels.hidden_widths import directions, hidden_units, mixers, settings_for
from regraft.editing.planning import checked_graph
from regraft.editing.resize_edit import Resize
from regraft.errors import EditError, some
from regraft.graph.edits import Update
from regraft.graph.flat_graph import Step
from regraft.graph.layer_paths import find
from regraft.graph.shapes import CheckedGraph
from regraft.graph.sublayers import is_within
from regraft.repair.block_widths import BlockWidth, block_widths
from regraft.repair.progress import advance
from regraft.repair.width_errors import Width
from regraft.state.editor_state import EditorState
from regraft.state.plan import PendingEdits

_MOST_NAMED = 12


class ModelWidths:
    """Those of the present model. The caller holds the lock.

    Args:
        edit: The edit, as yet with no values.
        only: The layers, or nested models, to which it is limited.
        widens: Whether the function is to be kept, which leaves out the channels that a layer mixes.

    Attributes:
        layers: For each width, the layers that have a setting for it.
        backward: For the forward width of a Bidirectional, the backward one, which is given the same size. Before
            Keras 3.16, and in TensorFlow.js, the layer works only so.
        notes: Why some widths are left as they are.
    """

    def __init__(self, state: EditorState, edit: Resize, only: Sequence[str] | None, widens: bool) -> None:
        self._state, self._edit, revision = state, edit, state.revision
        self.notes: list[str] = []
        self._latest: tuple[Mapping[Width, int], CheckedGraph] | None = None
        for path in only or ():
            find(revision.checked.graph, path)

        def is_asked(step: Step) -> bool:
            return only is None or any(is_within(step.path, path) for path in only)

        with state.context.active():
            in_blocks = {each: revision.flat.calls[each.identity][:1] for each in block_widths(revision)}
        found: dict[Width, list[Step]] = {**hidden_units(revision.channel_layout), **in_blocks}  # type: ignore[dict-item]
        self.layers = {width: steps for width, steps in found.items() if any(map(is_asked, steps))}
        outside = {width: [step for step in steps if not is_asked(step)] for width, steps in self.layers.items()}
        self._leave(outside, "{0} is tied to {1}, which `only` does not name")
        mixing = {
            units: [step for step in steps if widens or self._hides_its_axes(step)]
            for units, steps in mixers(revision.channel_layout).items()
        }
        why = "widening {0} would change what {1} gives" if widens else "the channels of {0} go through {1}"
        self._leave(mixing, why if widens else f"{why}, whose code may count on them")
        pairs = dict(directions(revision.channel_layout))
        self.backward = {one: other for one, other in pairs.items() if {one, other} <= self.layers.keys()}
        unpaired = pairs.keys() - self.backward.keys()  # Where one direction must stay, both do.
        for width in (*unpaired, *pairs.values()):
            self.layers.pop(width, None)

    def step_of(self, width: Width, multiple_of: int = 1) -> int:
        """Sizes are multiples of this. Heads are counted one by one, whatever other widths are rounded to."""
        if isinstance(width, BlockWidth):
            return width.step if "head" in width.setting else math.lcm(width.step, multiple_of)
        if width.name.endswith(("heads", "queries")):
            return 1
        layout = self._state.revision.channel_layout
        own = (
            each for step in self.layers[width] for each in layout.by_step[step.key].settings.values() if each.chosen
        )
        per_unit = (_channels_per_unit(layout.ties.resolve(each.layout), width) for each in own)
        return multiple_of // math.gcd(multiple_of, *per_unit)

    def keep_those_that_take(self, sizes: Mapping[Width, int]) -> bool:
        """Leaves out each width that cannot have its size, and says why. Returns whether all can."""
        try:
            self.checked(sizes)
        except EditError as error:
            items, half = list(sizes.items()), len(sizes) // 2
            if not half:
                first, *_ = self.layers.pop(items[0][0])
                self.notes.append(f'The width of "{first.path}" stays, since otherwise {error}')
            elif self.keep_those_that_take(dict(items[:half])) & self.keep_those_that_take(dict(items[half:])):
                raise  # No one width is to blame.
            return False
        return True

    def edit(self, sizes: Mapping[Width, int]) -> Resize:
        units = {width: size for width, size in sizes.items() if isinstance(width, Units)}
        units |= {other: units[one] for one, other in self.backward.items() if one in units}
        in_blocks: dict[str, dict[str, int]] = {}
        for width, size in sizes.items():
            if isinstance(width, BlockWidth) and size != width.size:
                in_blocks.setdefault(width.path, {})[width.setting] = size
        values = settings_for(self._state.revision.channel_layout, units)
        return replace(self._edit, values=values, in_blocks=[Update(*each) for each in in_blocks.items()])

    def checked(self, sizes: Mapping[Width, int]) -> CheckedGraph:
        changes = {width: size for width, size in sizes.items() if size != width.size}
        if self._latest and self._latest[0] == changes:
            return self._latest[1]
        advance("Trying widths")
        before, edit = self._state.revision.checked, self.edit(sizes)
        pending = PendingEdits.none_in(before.graph).with_edit(edit, {})
        after = checked_graph(self._state, pending)[0]
        if any(after.spec_of(ref) != before.spec_of(ref) for ref in before.graph.output_refs):
            raise EditError("an output would have another shape.")
        self._latest = changes, after
        return after

    def note_on(self, sizes: Mapping[Width, int]) -> str:
        values, said = self.edit(sizes).values, []
        for width, size in sizes.items():
            first, *tied = self.layers[width]
            if isinstance(width, BlockWidth):
                changes = [(width.setting, width.size, size)]
            else:
                own = self._state.revision.channel_layout.by_step[first.key].settings
                now = ((path, value) for path, value in values.get(first.key[0], {}).items() if own[path].chosen)
                changes = [(str(path[-1]), size_of(own[path].layout), value) for path, value in now]
            name = f'"{first.path}"' + (f" and {len(tied)} tied" if tied else "")
            said += [f"{name} {setting} {old} → {new}" for setting, old, new in changes if old != new]
        said = list(dict.fromkeys(said))
        more = f" and {len(said) - _MOST_NAMED} more" if len(said) > _MOST_NAMED else ""
        return f"New widths: {', '.join(said[:_MOST_NAMED])}{more}."

    def _hides_its_axes(self, step: Step) -> bool:
        revision = self._state.revision
        return revision.channel_layout.by_step[step.key].guessed and bool(revision.checked.params_of(step.node))

    def _leave(self, causes: Mapping[Width, list[Step]] | Mapping[Units, list[Step]], why: str) -> None:
        left = {width: steps for width, steps in causes.items() if steps and width in self.layers}
        own = [step.path for width in left for step in self.layers.pop(width) if step not in left[width]]
        others = [step.path for steps in left.values() for step in steps]
        if left:
            names = (some(list(dict.fromkeys(paths)), 4) for paths in (own or others, others))
            self.notes.append(f"Some widths stay: {why.format(*names)}.")


def _channels_per_unit(layout: Layout, units: Units) -> int:
    return size_of(layout, {units: units.size + 1}) - size_of(layout)
