"""The part of a repair that needs data: one run of the old model, and one of what the edit has changed."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from regraft.channels.axes import Units
from regraft.channels.channel_maps import Choices
from regraft.graph.flat_graph import FlatGraph, Step, StepKey, Wire
from regraft.model.forward_passes import LayerObjects, LayerRunner, joined_batches, on_host
from regraft.repair import importance
from regraft.repair.function_change import FunctionChange, RefitTarget
from regraft.repair.graph_match import GraphMatch, WeightMap
from regraft.repair.identity_start import StartValues, norm_as_identity, started
from regraft.repair.least_squares import ProjectionFit, ProjectionSolver, RefitBudget
from regraft.repair.progress import advance
from regraft.repair.recurrent_refit import refit_recurrence
from regraft.weights.revision import Key

_FEWEST_FOR_STATISTICS = 16
_NOISE_ROWS, _NOISE_SIDE = 64, 64
RUNNING, _CHOOSING, REFITTING = "Running the model", "Choosing units", "Refitting"


class RefitSample(NamedTuple):
    """Training data for a repair.

    Attributes:
        inputs: Gives at most that many rows, an array for each of the old model's inputs.
        thorough: Whether the edit is of the whole model, and may take longer than others.
        rankings: For roots whose channels have been ranked on this data already, those from the most useful on.
    """

    inputs: Callable[[int], list[Any]]
    batch_size: int
    layers: LayerObjects
    thorough: bool = False
    rankings: Mapping[Units, Any] = {}

    def open_size(self, flat: FlatGraph) -> int:
        """The largest size that the data has where the model leaves it open."""
        declared = (flat.spec_of(wire).shape[1:] for wire in flat.inputs)
        pairs = (zip(x.shape[1:], shape, strict=False) for x, shape in zip(self.inputs(1), declared, strict=True))
        return max((size for each in pairs for size, known in each if known is None), default=1)


def noise_for(match: GraphMatch, layers: LayerObjects) -> RefitSample | None:
    """With no data, random pixels serve to fit a grey input, since what scales each colour is linear."""
    shapes = [match.old.flat.spec_of(wire).shape[1:] for wire in match.old.flat.inputs]
    reached = match.new.flat.calls.keys() - match.carried.keys() or match.old.flat.calls.keys() - set(
        match.carried.values()
    )
    if reached or len(match.greyed) != len(shapes) or match.maps.narrowed():
        return None

    def inputs(rows: int) -> list[Any]:
        sizes = ((min(rows, _NOISE_ROWS), *(size or _NOISE_SIDE for size in shape)) for shape in shapes)
        return [np.random.default_rng(0).uniform(0, 255, size).astype(np.float32) for size in sizes]

    return RefitSample(inputs, _NOISE_ROWS // 4, layers)


@dataclass
class RefitResult:
    """Values for weights, and how each target came out."""

    values: dict[Key, Any] = field(default_factory=dict)
    fits: list[tuple[RefitTarget, ProjectionFit | None]] = field(default_factory=list)


class Refit:
    """Runs the old model on the sample, as far as `change` shows to be needed.

    It solves `only` those steps. With `chooses`, it can tell which channels a narrowing is to keep.
    """

    def __init__(
        self,
        match: GraphMatch,
        change: FunctionChange,
        starts: StartValues,
        old: Mapping[Key, Any],
        sample: RefitSample,
        only: Container[StepKey],
        chooses: bool,
    ) -> None:
        self._match, self._starts, self._old_variables = match, starts, old
        grey = {
            wire: was.outputs[0] for wire in match.greyed if (was := match.old_step(match.new.flat.steps[wire.step]))
        }
        self._same, self._layers = change.same | grey, sample.layers
        before, after = match.old, match.new
        self._targets = [each for each in change.targets if each.step.key in only and self._can_reach(each.new.wire)]
        upstream = {step.key for step in after.flat.leading_to([t.new.wire for t in self._targets], self._same)}
        self._norms = {
            step.key: step
            for step in change.stale_norms
            if step.key in only
            and (step.key in upstream or step.node.identity in match.fresh)
            and self._can_reach(step.operands[0])
        }
        narrowed = match.maps.narrowed() if chooses else {}
        unranked = {key: units for key, units in narrowed.items() if units not in sample.rankings}
        self._readers = {key: importance.readers_of(before, units) for key, units in unranked.items()}
        visited = {step.key for step in (*self._norms.values(), *(target.step for target in self._targets))}
        wires = [wire for key in visited for wire in after.flat.steps[key].inputs if self._can_reach(wire)]
        needed = visited | {step.key for step in after.flat.leading_to(wires, self._same)}
        self._steps = [step for key, step in after.flat.steps.items() if key in needed]
        self._entries = {wire for step in self._steps for wire in step.inputs if wire in self._same}
        wanted = {self._same[wire] for wire in self._entries} | {target.old.wire for target in self._targets}
        wanted |= {reader.projection.wire for readers in self._readers.values() for reader in readers}
        wanted |= {wire for target in self._targets if target.recurs for wire in target.old_step.inputs}
        self.rows = 0
        self._seen = self._run_old(wanted, sample) if wanted else {}

    def choices(self, sizes: Mapping[tuple[Units, int], Units]) -> Choices:
        """The channels to keep, for each narrowing that the sample can judge."""
        channel_layout, value, found = self._match.old, self._old_variables.__getitem__, {}
        for key, readers in self._readers.items():
            advance(_CHOOSING)
            if readers and self.rows > 1 and self._budget.can_choose(key[1], key[0].size):
                seen = {reader.projection.wire: on_host(self._seen[reader.projection.wire]) for reader in readers}
                found[key] = importance.by_recovery(channel_layout, sizes[key], key[0].size, value, readers, seen)
        return found

    def fit(self, variables: Mapping[Key, Any], weight_maps: Mapping[Key, WeightMap]) -> RefitResult:
        if not self._steps:
            return RefitResult()
        fitted = self._pass(variables, weight_maps, {}, solve=True)
        own = {key: value for key, value in fitted.values.items() if key[0] not in self._match.carried}
        calls = self._match.new.flat.calls
        # A solve is judged against its own starting point. These two have effects that it does not see.
        if any((key[0], 0) in self._norms or len(calls[key[0]]) > 1 for key in fitted.values.keys() - own.keys()):
            plain = self._pass(variables, weight_maps, own, solve=False)
            pairs = [
                (one, other) for (_, one), (_, other) in zip(fitted.fits, plain.fits, strict=True) if one and other
            ]
            if not sum(one.error for one, _ in pairs) < sum(other.error for _, other in pairs):
                return plain
        return fitted

    def _can_reach(self, wire: Wire) -> bool:
        """The sample has no values for an input that is new, or has another shape."""
        flat = self._match.new.flat
        if all(each in self._same for each in flat.inputs):
            return True
        return not any(step.node.is_input for step in flat.leading_to([wire], self._same))

    def _run_old(self, wanted: set[Wire], sample: RefitSample) -> dict[Wire, Any]:
        before, after = self._match.old, self._match.new
        flat, steps = before.flat, before.flat.leading_to(wanted, before.flat.inputs)
        declared = [flat.spec_of(wire).shape for wire in flat.inputs]
        budget = self._budget = RefitBudget(before, sample.batch_size, sample.open_size(flat), sample.thorough)
        cost = sum(budget.cost(before, step) for step in steps)
        cost += sum(budget.cost(after, step) for step in self._steps[:-1])
        passing = sorted((step.specs[0].shape for step in self._steps), key=budget.values)[-3:]
        held = [*declared, *(flat.spec_of(wire).shape for wire in wanted), *passing]
        fixed = declared[0][0] if any(step.node.settings.get("stateful") for step in (*steps, *self._steps)) else None
        inputs = sample.inputs(fixed or budget.rows(cost, held))
        for wire, axis in self._match.greyed.items():  # The old model is shown the colour copy of a grey image.
            x = inputs[at := flat.inputs.index(self._same[wire])]
            inputs[at] = np.broadcast_to(x.mean(axis, keepdims=True), x.shape)
        self.rows, at_once = len(inputs[0]), budget.rows_at_once(step.specs[0].shape for step in steps)
        runner, parts = LayerRunner(flat, self._layers, self._old_variables, {}), []
        for start in range(0, self.rows, at_once):
            advance(RUNNING, start / self.rows)
            parts.append(runner.run(steps, runner.input_tensors([x[start : start + at_once] for x in inputs]), wanted))
        return {wire: joined_batches([part[wire] for part in parts]) for wire in wanted}

    def _pass(
        self, variables: Mapping[Key, Any], weight_maps: Mapping[Key, WeightMap], values: dict[Key, Any], *, solve: bool
    ) -> RefitResult:
        fitted, match = RefitResult(dict(values)), self._match
        runner = LayerRunner(match.new.flat, self._layers, variables, fitted.values)
        tensors = {wire: self._seen[self._same[wire]] for wire in self._entries}
        tensors |= {wire: ops.take(tensors[wire], [0], axis) for wire, axis in match.greyed.items() if wire in tensors}
        targets: dict[tuple[int, int], list[RefitTarget]] = {}
        for target in self._targets:
            targets.setdefault(target.step.key, []).append(target)
        for done, step in enumerate(runner.each(self._steps, tensors)):
            advance(REFITTING, done / len(self._steps))
            identity, first = step.node.identity, solve and step.key[1] == 0
            if first and step.key in self._norms:
                fitted.values |= self._statistics(step, on_host(tensors[step.operands[0]]), variables)
            for target in targets.get(step.key, ()):
                old = self._old_variables.__getitem__, on_host(self._seen[target.old.wire])
                new = runner.value, on_host(tensors[target.new.wire])
                weight_map = weight_maps.get((identity, match.new.layer(identity).weights[target.new.kernel].path))
                from_zero = weight_map is None or weight_map.is_foreign
                refit = ProjectionSolver(target, match, old, new)
                fit = refit.fit(self._budget, len(self._targets), from_zero=from_zero, solve=first)
                fitted.values |= fit.values if fit else {}
                if target.recurs and tensors.keys() >= set(step.inputs):
                    given = (old[0], self._seen), (new[0], tensors), variables, self._budget, len(self._targets)
                    fit = refit_recurrence(target, match, *given, solve=first) or fit
                    fitted.values |= fit.values if fit else {}
                fitted.fits.append((target, fit))
        return fitted

    def _statistics(self, norm: Step, x: Any, variables: Mapping[Key, Any]) -> dict[Key, Any]:
        identity, settings = norm.node.identity, norm.node.settings
        x = np.moveaxis(x, settings["axis"], -1)
        x = x.reshape(-1, x.shape[-1])
        mean, variance = x.mean(axis=0, dtype=np.float64), x.var(axis=0, dtype=np.float64)
        if len(x) < _FEWEST_FOR_STATISTICS or not np.isfinite(variance).all():
            return {}
        values = {"moving_mean": mean, "moving_variance": variance}
        if identity in self._starts.norms:
            values = norm_as_identity(settings, mean, variance)
        paths = self._match.new.layer(identity).weights
        return {(identity, role): started(variables[identity, role], values[role]) for role in values if role in paths}
