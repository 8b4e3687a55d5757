"""A change as values: the edits that are asked for, the plan that they give, and the event of its commit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, Self

from regraft.errors import refusing
from regraft.graph.edits import Assign, Edit, Insert
from regraft.graph.structure import Graph
from regraft.model.describe import LiveLayers, LiveVariables
from regraft.model.part_edits import kept_side_by_side
from regraft.model.variables import is_weight
from regraft.repair.refit_origin import RefitOrigin
from regraft.report import Report
from regraft.state.journal import AppliedEdit, JournalEntry
from regraft.state.training_state import TrainingState
from regraft.weights.revision import Revision
from regraft.weights.weight_cache import Weight


@dataclass
class BatchResult:
    """What `with editor.batch() as result` gives.

    Attributes:
        report: The report of the whole batch. It is `None` until the block ends.
    """

    report: Report | None = None


@dataclass(frozen=True, eq=False)
class PendingEdits:
    """Edits that have been made in a graph and nowhere else: a single one, a batch, or a draft.

    Attributes:
        base: The graph before them.
        graph: The graph after them, which is not checked.
        donors: The weights that built layers have brought.
        results: Those of the inner batches that have ended, which get the report of the whole.
    """

    base: Graph
    graph: Graph
    applied: tuple[AppliedEdit, ...] = ()
    donors: LiveVariables = field(default_factory=dict)
    results: tuple[BatchResult, ...] = ()

    @classmethod
    def none_in(cls, graph: Graph) -> Self:
        return cls(graph, graph)

    def with_edit(self, edit: Edit, donors: LiveVariables) -> Self:
        with refusing(edit.action):
            graph = _applied(self.graph, edit)
        name = None
        if isinstance(edit, Insert) and edit.automatic_name:
            name = next(node.name for _, node in graph.walk() if node.identity == edit.node.identity)
        base = self.base if isinstance(edit, Assign) and not self.applied else None
        applied = AppliedEdit(edit, name, any(map(is_weight, donors.values())), base)
        return replace(self, graph=graph, applied=(*self.applied, applied), donors={**self.donors, **donors})

    def moved_to(self, base: Graph) -> Self:
        """For when the model has been changed directly while a batch was open."""
        if base is self.base:
            return self
        return replace(self, base=base, graph=reduce(_applied, self.edits, base))

    @property
    def edits(self) -> list[Edit]:
        return [each.edit for each in self.applied]

    @property
    def action(self) -> str:
        actions = [edit.action for edit in self.edits]
        return ", ".join(actions[:3]) + (f" and {len(actions) - 3} more edits" if len(actions) > 3 else "")

    def only(self, *kinds: type) -> bool:
        return all(isinstance(edit, kinds) for edit in self.edits)

    def has(self, *kinds: type) -> bool:
        return any(isinstance(edit, kinds) for edit in self.edits)


def _applied(graph: Graph, edit: Edit) -> Graph:
    return kept_side_by_side(graph, edit.apply(graph))


@dataclass(frozen=True, eq=False)
class Plan:
    """All that `EditorState.commit` needs. A step of undo or redo is the plan that leads back.

    Attributes:
        action: Such as `remove "hidden_1"`.
        revision: The graph and weights that the editor is to have.
        entry: What the journal records.
        kind: A "direct" change is one that the user has made in the built model. It has no undo.
        same_architecture: Whether it only freezes or unfreezes, so that callbacks go on with their run.
        report_groups: For the report, "resized" or "refitted" of each weight that is one of them.
        report: One of its own, in place of that which comparing the revisions gives.
        earlier_draws: The state of the editor's generator before the plan drew from it.
        training: For a rewind, the training state that comes with the revision.
        draws: For a rewind, the state of the editor's generator there.
        start: For undo and redo, the revision that the step is from. Direct changes since then are kept.
        layers: For a direct change, those of the model, which stays the same object.
        origin: The model to which the next edit's refit goes back, if that is not the revision itself.
    """

    action: str
    revision: Revision
    entry: JournalEntry
    kind: Literal["edit", "undo", "redo", "direct"] = "edit"
    same_architecture: bool = False
    notes: Sequence[str] = ()
    report_groups: Mapping[Weight, str] | None = None
    report: Report | None = None
    earlier_draws: Any = None
    training: TrainingState | None = None
    draws: Any = None
    start: Revision | None = None
    layers: LiveLayers | None = None
    origin: RefitOrigin | None = None

    @property
    def full_action(self) -> str:
        return f"{self.kind} {self.action}" if self.kind in ("undo", "redo") else self.action


@dataclass(frozen=True)
class Event:
    """What listeners hear of one change, once the lock is free. So those of two threads may come in either order.

    Attributes:
        revisions: Those before and after a commit.
        traits: The old and the new value of each of the editor's traits, other than `config`, that has changed.
        is_progress: Whether training has moved on. That happens at each batch, so a listener may leave some out.
    """

    revisions: tuple[Revision, Revision] | None = None
    traits: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)
    is_progress: bool = False


PROGRESS = Event(is_progress=True)


def title_of(action: str) -> str:
    return action[0].upper() + action[1:]


def changed_traits(**traits: tuple[Any, Any]) -> dict[str, tuple[Any, Any]]:
    return {name: (old, new) for name, (old, new) in traits.items() if old != new}
