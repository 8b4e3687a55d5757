"""A model's training or test step on JAX, which takes all variables as arguments and gives their next values."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from regraft.backend.interface import StepKind, Store, TracedStep


class StackedBatches:
    """Several batches for one call of a step, which reads and writes the variables once for all of them."""

    def __init__(self, stack: Any) -> None:
        self._parts, self._structure = jax.tree.flatten(stack)

    def __iter__(self) -> Iterator[Any]:
        return map(self._structure.unflatten, zip(*self._parts, strict=True))


class StatelessStep(TracedStep):
    def __init__(self, model: Any, kind: StepKind, compiles: bool, store: Store) -> None:
        self._model, self._kind, self._store = model, kind, store
        of_keras = _function_for_one_batch(model, kind)

        def on_one_batch(state: Any, batch: Any) -> Any:
            return of_keras(state, iter([batch]))

        # Keras donates the variables' buffers, and a step that fails has used them up. Within another `jit` it cannot.
        self._function: Any = jax.jit(on_one_batch) if compiles else on_one_batch
        self._specs: Any = None
        self._prepared: set[Hashable] = set()

    def is_prepared(self, batch: Any) -> bool:
        return _signature(batch) in self._prepared

    def prepare(self, batch: Any, full_rows: int | None, between_operations: Callable[[], None]) -> None:
        self._specs = self._specs or jax.tree.map(_spec_of, _values(self._groups()))
        lowered = self._function.lower(self._specs, batch)
        self.calls_python |= bool(re.search(r"custom_call @\w*python\w*callback", lowered.as_text()))
        between_operations()
        lowered.compile()
        self._prepared.add(_signature(batch))

    def bind(self, model: Any, pairs: Sequence[tuple[Any, Any]]) -> None:
        for own, other in pairs:
            if vars(own) is not vars(other):  # Or it would keep the first value, which the next step replaces.
                self._store(own, _spec_of(other.value))
        self._model = model

    def __call__(self, batch: Any, full_rows: int | None) -> Mapping[str, Any]:
        state = _values(groups := self._groups())
        try:
            for each in batch if isinstance(batch, StackedBatches) else [batch]:
                logs, after = self._function(state, each)
                jax.block_until_ready(after)  # A failure may show only now.
                state = after
        finally:
            for group, values in zip(groups, state, strict=True):
                for variable, value in zip(group, values, strict=True):
                    self._store(variable, value)
        return dict(logs)

    def _groups(self) -> list[list[Any]]:
        model = self._model
        of_optimizer = [model.optimizer.variables] if self._kind == "train" else []
        return [model.trainable_variables, model.non_trainable_variables, *of_optimizer, model.metrics_variables]


def _function_for_one_batch(model: Any, kind: StepKind) -> Any:
    """With `steps_per_execution`, the model's own may take a batch for a stack of batches."""
    name, steps = f"{kind}_function", model.steps_per_execution
    own = getattr(model, name)
    if steps == 1:
        return own
    try:
        vars(model).update({name: None, "steps_per_execution": 1})
        getattr(model, f"make_{name}")()
        return getattr(model, name)
    finally:
        vars(model).update({name: own, "steps_per_execution": steps})


def _values(groups: Sequence[Sequence[Any]]) -> Any:
    return tuple([variable.value for variable in group] for group in groups)


def _spec_of(array: Any) -> Any:
    sharding = array.sharding if array.committed else None
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding, weak_type=array.weak_type)


def _signature(batch: Any) -> Hashable:
    parts, structure = jax.tree.flatten(batch)
    return structure, tuple((part.shape, part.dtype) for part in parts)
