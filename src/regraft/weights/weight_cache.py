"""The owner of the variables. Past a budget, those that only undo needs go to the host, and from there into a file."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from regraft.model.keras_context import KerasContext
from regraft.model.variables import SnapshotValue, nbytes
from regraft.weights.array_files import ArrayFiles, is_in_file

T = TypeVar("T")

# A dropped model frees its variables only in a full collection, which takes about 300 ms.
_COLLECT_AFTER_BYTES = 64 * 2**20
_SMALLEST_DEFAULT = 256 * 2**20


@dataclass(frozen=True, eq=False)
class Removal:
    """One edit's taking weights out of the model, at the optimizer's step count `step`.

    Attributes:
        training: Stands for the training that they were part of, which a rewind leaves for another.
        whole: Whether the whole model left, as in a rewind.
    """

    step: int
    training: object
    whole: bool


@dataclass(eq=False)
class Weight:
    """A variable, or None while the cache has it off the device, with the optimizer's slots for it.

    Attributes:
        guessed_moments: Whether its second moments are those of other weights, since it has not trained yet.
        skips_decay: The names of the optimizers that leave it out of their weight decay.
        repaired: Whether a repair made it from another weight.
        removal: The same for all weights that last left the model in one edit.
        replaced_by_repair: Whether a repair of it, or its unrepaired form, then took its place.
    """

    variable: Any | None
    slots: dict[str, Any] = field(default_factory=dict)
    skips_decay: frozenset[str] = frozenset()
    guessed_moments: bool = False
    repaired: bool = False
    removal: Removal | None = None
    replaced_by_repair: bool = False

    @property
    def variable_bytes(self) -> int:
        return 0 if self.variable is None else nbytes(self.variable)

    @property
    def slot_bytes(self) -> int:
        return sum(nbytes(slot) for slot in self.slots.values())

    @property
    def nbytes(self) -> int:
        return self.variable_bytes + self.slot_bytes


@dataclass(frozen=True, eq=False, slots=True)
class SnapshotWeight:
    value: SnapshotValue
    slots: Mapping[str, SnapshotValue]
    skips_decay: frozenset[str] = frozenset()
    guessed_moments: bool = False

    def parts(self) -> Iterator[SnapshotValue]:
        yield self.value
        yield from self.slots.values()

    def restore_into(self, weight: Weight, *, slots: bool = True) -> Weight:
        weight.variable = self.value.to_variable()
        weight.slots = {key: slot.to_variable() for key, slot in self.slots.items() if slots}
        weight.skips_decay, weight.guessed_moments = self.skips_decay, self.guessed_moments
        return weight


@dataclass(slots=True)
class _CacheEntry:
    """`offloaded` is set while the weight is off the device."""

    tag: Hashable
    offloaded: SnapshotWeight | None = None


class WeightCache:
    """The weights that have left the model, oldest first. They go by themselves when no undo step holds them."""

    def __init__(self, chosen_budget: int | None, context: KerasContext) -> None:
        self.chosen_budget = chosen_budget
        self.default_budget = _SMALLEST_DEFAULT
        self._context, self._host = context, _OffloadedValues()
        self._entries: weakref.WeakKeyDictionary[Weight, _CacheEntry] = weakref.WeakKeyDictionary()
        self._on_device = _ByteCount[Weight]()
        self._uncollected = 0

    @property
    def budget(self) -> int:
        """For the device."""
        return self.default_budget if self.chosen_budget is None else self.chosen_budget

    @property
    def cached_bytes(self) -> int:
        """On the device."""
        return self._on_device.total

    @property
    def _is_on_cpu(self) -> bool:
        return self._context.device.startswith("cpu")

    @property
    def _host_budget(self) -> int:
        """Whoever chooses a small budget on a CPU wants to save the host's memory."""
        return min(self.budget, self.default_budget) if self._is_on_cpu else self.default_budget

    def scale_budget(self, model_bytes: int) -> None:
        """By default there is room for a checkpoint with Adam's two moments, and for undoing edits besides."""
        self.default_budget = max(self.default_budget, 4 * model_bytes)

    def weights(self) -> list[Weight]:
        # From a copy of the keys, since a collection on any thread may take one out.
        return [weight for ref in self._entries.keyrefs() if (weight := ref())]

    def holds(self, weight: Weight) -> bool:
        return weight in self._entries

    def offloaded(self, weights: Iterable[Weight]) -> dict[Weight, SnapshotWeight]:
        """The values of those that are off the device."""
        entries = ((weight, self._entries.get(weight)) for weight in weights if weight.variable is None)
        return {weight: entry.offloaded for weight, entry in entries if entry and entry.offloaded}

    def recall(self, tags: Iterable[Hashable]) -> dict[Hashable, Weight]:
        """For each of these tags that it has, the latest weight that left the model under it."""
        latest = {self._entries[weight].tag: weight for weight in self.weights()}
        found = {tag: latest[tag] for tag in tags if tag in latest}
        self.bring_back(found.values())
        return found

    def before_repair(self, returning: Collection[Weight]) -> dict[Hashable, Weight]:
        """The weights that were repaired to do without `returning`, as they were before. They come back too."""
        if not (removals := {weight.removal for weight in returning}):
            return {}
        found = [each for each in self.weights() if each.replaced_by_repair and each.removal in removals]
        self.bring_back(found)
        return {self._entries[each].tag: each for each in found}

    def exchange(
        self,
        leaving: Mapping[Weight, Hashable],
        returning: Iterable[Weight],
        in_use: Mapping[Hashable, Weight],
        removal: Removal,
    ) -> bool:
        """Takes weights in and out, then offloads the oldest until the rest fit. Returns whether it offloaded any."""
        for weight in returning:
            self._entries.pop(weight, None)
            self._on_device.pop(weight)
        for weight, tag in leaving.items():
            weight.removal = removal
            replaced = tag in in_use and not removal.whole
            weight.replaced_by_repair = replaced and (weight.repaired or in_use[tag].repaired)
            self._entries[weight] = _CacheEntry(tag)
            self._on_device.set(weight, weight.nbytes)
        if self.cached_bytes <= self.budget:
            return False
        # One that could never fit must not push out those that can.
        for weight in (each for each in leaving if each.nbytes > self.budget):
            self._offload(weight)
        while self.cached_bytes > self.budget:
            if oldest := next(iter(self._on_device), None):
                self._offload(oldest)
        return True

    def offload(self, parts: Iterable[SnapshotValue]) -> None:
        """For values that checkpoints hold."""
        self._host.take(parts, self._host_budget)

    def clear_device(self, others: Iterable[SnapshotValue]) -> None:
        """Offloads all that it holds, and the `others`. If the host is the device, they go into a file."""
        for weight in list(self._on_device):
            self._offload(weight)
        self._host.take(others, 0 if self._is_on_cpu else self._host_budget)

    def bring_back(self, weights: Iterable[Weight]) -> None:
        """Puts those that are offloaded on the device again."""
        for weight, snapshot in self.offloaded(weights).items():
            with self._context.active():
                restored = snapshot.restore_into(Weight(None))
            weight.variable, weight.slots = restored.variable, restored.slots
            self._entries[weight].offloaded = None
            self._on_device.set(weight, weight.nbytes)

    def collect(self) -> None:
        """Gives the device's memory back, if there is enough of it to be worth the wait."""
        if self._uncollected >= _COLLECT_AFTER_BYTES:
            self._uncollected = 0
            gc.collect()

    def forget_slots(self, training: object, stays: Callable[[str], bool]) -> None:
        """All but those whose key `stays`, and those of another training state, which undoing a rewind brings back."""
        for weight in self.weights():
            if weight.removal is not None and weight.removal.training is training:
                entry = self._entries[weight]
                weight.slots = {key: slot for key, slot in weight.slots.items() if stays(key)}
                if entry.offloaded:
                    slots = {key: slot for key, slot in entry.offloaded.slots.items() if stays(key)}
                    entry.offloaded = replace(entry.offloaded, slots=slots)
                else:
                    self._on_device.set(weight, weight.nbytes)

    def _offload(self, weight: Weight) -> None:
        slots = {key: SnapshotValue.copied_to_host(slot) for key, slot in weight.slots.items()}
        snapshot = SnapshotWeight(
            SnapshotValue.copied_to_host(weight.variable), slots, weight.skips_decay, weight.guessed_moments
        )
        self._entries[weight].offloaded, weight.variable, weight.slots = snapshot, None, {}
        self._uncollected += self._on_device.pop(weight)
        self.offload(snapshot.parts())


class _OffloadedValues:
    """The values that have left the device. They go by themselves when nothing else holds them."""

    def __init__(self) -> None:
        self._in_memory = _ByteCount[SnapshotValue]()
        self._files = ArrayFiles()

    def take(self, parts: Iterable[SnapshotValue], budget: int) -> None:
        """Past the budget, the oldest go into a file."""
        for part in parts:
            if part in self._in_memory or is_in_file(part.value):
                continue
            part.move_to_host()
            if part.value.size and part.value.dtype != object:
                self._in_memory.set(part, part.value.nbytes)
            self._keep_to(budget)
        self._keep_to(budget)

    def _keep_to(self, budget: int) -> None:
        """With no room on the disk they stay in memory, and it is tried again after another budget's worth."""
        try:
            while self._in_memory.total > budget:
                if oldest := next(iter(self._in_memory), None):
                    oldest.value = self._files.stored(oldest.value)
                    self._in_memory.pop(oldest)
        except OSError:
            for part in list(self._in_memory):
                self._in_memory.set(part, 0)


class _ByteCount(Generic[T]):
    """The sizes of objects that it holds weakly, oldest first.

    The total is kept as it goes, so that an edit costs the same however many came before.
    """

    def __init__(self) -> None:
        self._sizes: dict[weakref.ref[T], int] = {}
        self._dead: deque[weakref.ref[T]] = deque()  # A collection may add to it, on any thread.
        self._total = 0

    def __contains__(self, item: T) -> bool:
        return weakref.ref(item) in self._sizes

    def __iter__(self) -> Iterator[T]:
        return (item for ref in self._sizes if (item := ref()) is not None)

    @property
    def total(self) -> int:
        while self._dead:
            self._total -= self._sizes.pop(self._dead.popleft(), 0)
        return self._total

    def set(self, item: T, size: int) -> None:
        """One that it has already keeps its place in the order."""
        ref = weakref.ref(item, self._dead.append)
        self._total += size - self._sizes.get(ref, 0)
        self._sizes[ref] = size

    def pop(self, item: T) -> int:
        self._total -= (size := self._sizes.pop(weakref.ref(item), 0))
        return size
