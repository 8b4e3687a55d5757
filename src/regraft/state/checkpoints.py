"""Snapshots of an editor, the checkpoints that are made of them, and their budget."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from regraft.errors import EditError, counted, suggest
from regraft.graph.layer_paths import free_name
from regraft.graph.shapes import CheckedGraph
from regraft.model.keras_context import KerasContext
from regraft.model.variables import SnapshotValue, nbytes
from regraft.state.history import History
from regraft.state.journal import Journal
from regraft.state.training_state import TrainingState
from regraft.weights.optimizer_set import OptimizerSet
from regraft.weights.revision import Key, Revision, places_of
from regraft.weights.weight_cache import SnapshotWeight, Weight, WeightCache

_VALUE = ""


class WeightSnapshots:
    """Anyone may have trained a weight, so only a look at its values tells whether it has changed."""

    def __init__(self) -> None:
        self._last = weakref.WeakKeyDictionary[Weight, Mapping[str, weakref.ref[SnapshotValue]]]()

    def take(self, revision: Revision, done: dict[Weight, SnapshotWeight] | None = None) -> dict[Key, SnapshotWeight]:
        """`done` has the values of some weights as they are now, and gets those of the others."""
        done = {} if done is None else done
        for weight in revision.tags:
            if weight not in done:
                last = {key: each for key, ref in self._last.get(weight, {}).items() if (each := ref())}
                value = SnapshotValue.of(weight.variable, last.get(_VALUE))
                if _VALUE in last and value is not last[_VALUE]:
                    last = {}  # It has trained, so comparing its slots is not worth the time.
                slots = {key: SnapshotValue.of(slot, last.get(key)) for key, slot in weight.slots.items()}
                done[weight] = SnapshotWeight(value, slots, weight.skips_decay, weight.guessed_moments)
        return {key: done[weight] for key, weight in revision.weights.items()}

    def remember(self, revision: Revision, taken: Mapping[Key, SnapshotWeight]) -> None:
        for key, weight in revision.weights.items():
            values = {_VALUE: taken[key].value, **taken[key].slots}
            self._last[weight] = {name: weakref.ref(each) for name, each in values.items()}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """`training` is never trained on, only copied. `draws` is the state of the editor's generator, if it has a seed."""

    weights: Mapping[Key, SnapshotWeight]
    training: TrainingState
    draws: Any = None

    @property
    def checked(self) -> CheckedGraph:
        return self.training.compile_settings.checked

    @property
    def params(self) -> int:
        return sum({self.weights[place.key]: place.spec.params for place in places_of(self.checked)}.values())

    def parts(self) -> Iterator[SnapshotValue]:
        return (part for weight in self.weights.values() for part in weight.parts())

    def same_model(self, other: "Snapshot") -> bool:
        if self.checked is not other.checked or self.training.history.epochs != other.training.history.epochs:
            return False
        return all(weight.value is other.weights[key].value for key, weight in self.weights.items())

    def new_variables(self) -> dict[Key, Any]:
        """For a model that is only run."""
        made = {each: each.value.to_variable() for each in set(self.weights.values())}
        return {key: made[each] for key, each in self.weights.items()}

    def new_revision(self, context: KerasContext, *, slots: bool = True) -> Revision:
        """Its variables are new."""
        with context.active():
            restored = {each: each.restore_into(Weight(None), slots=slots) for each in set(self.weights.values())}
        revision = Revision(self.checked, {key: restored[each] for key, each in self.weights.items()})
        revision.set_trainable()
        return revision


_FEWEST_AUTOMATIC, _MOST_AUTOMATIC = 2, 50


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Of automatic checkpoints, the one with the lowest `rank` goes first."""

    name: str
    title: str
    snapshot: Snapshot
    rank: tuple[int, int] | None = None

    @property
    def automatic(self) -> bool:
        return self.rank is not None

    @property
    def on_host(self) -> bool:
        return all(part.on_host for part in self.snapshot.parts()) and bool(self.snapshot.weights)

    @cached_property
    def params(self) -> int:
        return self.snapshot.params

    @property
    def history(self) -> History:
        return self.snapshot.training.history


class _UntrainedEdits(NamedTuple):
    """The edits since the last training step, and what they began with. `training` may have gone on since."""

    actions: list[str]
    revision: Revision
    training: TrainingState
    training_then: TrainingState
    draws: Any
    outside_training: int


class Checkpoints:
    """Callers hold the editor's lock, except for `listing`.

    Attributes:
        version: Goes up with each change.
        edits: How many edits there have been, which numbers the automatic checkpoints.
        device_bytes: What they hold on the device, each shared value once.
        takes_automatic: Whether it takes any by itself.
    """

    def __init__(self, cache: WeightCache, context: KerasContext, journal: Journal) -> None:
        self.weight_snapshots = WeightSnapshots()
        self.version = 0
        self.edits = 0
        self.device_bytes = 0
        self.takes_automatic = True
        self._cache, self._context, self._journal = cache, context, journal
        self._all: dict[str, Checkpoint] = {}
        self._untrained: _UntrainedEdits | None = None

    def listing(self) -> list[Checkpoint]:
        """Oldest first."""
        return list(self._all.values())

    def find(self, name: object) -> Checkpoint:
        if not isinstance(name, str):
            raise EditError(f"a checkpoint is given by its name, as text, but this is a {type(name).__name__}.")
        if name not in self._all:
            others = suggest(name, self._all) if self._all else "Take one with editor.checkpoint()."
            raise EditError(f'there is no checkpoint "{name}". {others}')
        return self._all[name]

    def take(self, name: object, revision: Revision, take_snapshot: Callable[[], Snapshot]) -> str:
        if name is None:
            name = free_name("checkpoint", {"checkpoint", *self._all})
        if not isinstance(name, str) or not name.strip():
            raise EditError(f"its name must be text that is not blank, not {name!r}.")
        snapshot = take_snapshot()
        self.weight_snapshots.remember(revision, snapshot.weights)
        self.add(Checkpoint(name, name, snapshot))
        return name

    def add(self, *checkpoints: Checkpoint) -> None:
        new = {checkpoint.name: checkpoint for checkpoint in checkpoints}
        self._set({name: each for name, each in self._all.items() if name not in new} | new)
        self.keep_to_budget()

    def forget(self, name: object) -> None:
        gone = self.find(name)
        self._set({name: each for name, each in self._all.items() if each is not gone})

    def note_edit(self, action: str, before: Revision, training: TrainingState, draws: Any) -> None:
        """Nothing is copied yet, since undo is exact until training goes on."""
        earlier, outside_training = self._untrained, self._journal.outside_training
        self.edits += 1
        if earlier is None or earlier.outside_training != outside_training:
            then = TrainingState(training.compile_settings, OptimizerSet(), training.history.copy())
            earlier = _UntrainedEdits([], before, training, then, draws, outside_training)
        earlier.actions.append(action)
        self._untrained = earlier

    def before_training(self, now: Revision, take_snapshot: Callable[[dict[Weight, SnapshotWeight]], Snapshot]) -> None:
        """Keeps the model from before the latest edits, and the one from after them."""
        edits, self._untrained = self._untrained, None
        if edits is None or edits.revision is now or not self.takes_automatic:
            return
        if edits.outside_training != self._journal.outside_training:
            return
        first, more = self.edits - len(edits.actions) + 1, len(edits.actions) - 1
        what = edits.actions[0] + (f" and {counted(more, 'more edit')}" if more else "")
        done = self._cache.offloaded(edits.revision.tags)
        taken = [(now, Checkpoint(f"after_edit_{self.edits}", f"After {what}", take_snapshot(done), (first, 0)))]
        if not edits.revision.checked.graph.is_bare:
            with self._context.active():
                training = replace(edits.training_then, optimizers=edits.training.optimizers).copy()
                before = Snapshot(self.weight_snapshots.take(edits.revision, done), training, edits.draws)
            taken.insert(0, (edits.revision, Checkpoint(f"before_edit_{first}", f"Before {what}", before, (first, 1))))
        for revision, checkpoint in taken:
            if checkpoint.name not in self._all and not any(map(checkpoint.snapshot.same_model, self._snapshots())):
                self.weight_snapshots.remember(revision, checkpoint.snapshot.weights)
                self.add(checkpoint)

    def clear_device(self, others: Iterable[SnapshotValue]) -> None:
        """Takes them off the device, and the cache and the `others` too."""
        self._cache.clear_device([*(part for each in self._snapshots() for part in each.parts()), *others])
        self._set(self._all)

    def keep_to_budget(self) -> None:
        """On the device they get what undo leaves of the budget. The rest are offloaded, automatic ones first."""
        automatic = sorted((each for each in self._all.values() if each.rank), key=lambda each: each.rank or ())
        while len(automatic) > _FEWEST_AUTOMATIC and (
            len(automatic) > _MOST_AUTOMATIC or self._bytes_of(automatic) > self._cache.default_budget
        ):
            self.forget(automatic.pop(0).name)
        for each in (*automatic, *self._all.values()):
            if self.device_bytes <= max(0, self._cache.budget - self._cache.cached_bytes):
                break
            if not each.on_host:
                self._cache.offload(each.snapshot.parts())
                self._set(self._all)

    def _bytes_of(self, automatic: list[Checkpoint]) -> int:
        """Wherever they are, apart from the values that named ones hold too."""
        named = {part for each in self._all.values() if not each.rank for part in each.snapshot.parts()}
        return sum(map(nbytes, {part for each in automatic for part in each.snapshot.parts()} - named))

    def _snapshots(self) -> list[Snapshot]:
        return [each.snapshot for each in self._all.values()]

    def _set(self, checkpoints: dict[str, Checkpoint]) -> None:
        """The dict is replaced and never changed, since the widget reads it without the lock."""
        self._all = checkpoints
        self.device_bytes = sum(part.device_bytes for part in {p for each in self._snapshots() for p in each.parts()})
        self.version += 1
