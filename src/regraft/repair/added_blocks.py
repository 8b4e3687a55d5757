"""Starting a new block so that it changes nothing. What it adds to the stream is found by trying, and set to zero."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from regraft.errors import cause_of, counted, some
from regraft.graph.flat_graph import FlatGraph, Step, Wire
from regraft.model.block_lists import resized_lists
from regraft.model.block_runs import BlockRunner
from regraft.model.forward_passes import LayerObjects, LayerRunner, on_host
from regraft.model.out_of_memory import out_of_memory_in
from regraft.repair.block_gains import Outputs, as_rows, fitted_gains, learned_weights, norms_in, relative_error
from regraft.repair.graph_match import GraphMatch
from regraft.repair.identity_start import StartValues, is_idle, spliced_layers
from regraft.repair.refit import RefitSample
from regraft.weights.revision import Key, Revision

_ROUNDING = 1e-5
_NEARLY = 2e-3  # A normalisation of what is normalised moves it by half its epsilon, which is 1e-3 by default.
_WORTH_IT = 0.7
_PROBE, _SMALL = 0.05, 0.01
_POSITIONS, _MOST_ROWS = 512, 64
_UNKNOWN_LENGTH, _UNKNOWN_SIDE = 8, 64


@dataclass
class AddedBlocks:
    """How the new blocks start: those on an edge, and those at the end of a layer's list.

    Attributes:
        values: For their weights, and for the gains that they take over from the block before.
        notes: What the checks found.
    """

    values: dict[Key, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def added_blocks(
    before: Revision, plain: Revision, match: GraphMatch, starts: StartValues, sample: RefitSample | None
) -> AddedBlocks:
    """Adds the layers that change nothing to `starts` if they are new, and else to the match's `exact_blocks`."""
    found = AddedBlocks()
    for step, was, names in _places(match):
        try:
            start = _BlockStart(before, plain, step, was, found.values, sample)
            values, error = start.best({path for owner, path in match.given if owner == step.node.identity})
        except Exception as failure:  # The user's layers run here.
            if out_of_memory_in(failure):
                raise
            found.notes.append(f"Starts as it is drawn, since it could not be run: {names}. {cause_of(failure)}")
            continue
        if error > _WORTH_IT:
            continue
        found.values |= values
        starts.near.add(step.node.identity)
        if error <= _NEARLY and was:
            match.exact_blocks = {*match.exact_blocks, step.node.identity}
        elif error <= _NEARLY:
            starts.passing.add(step.node.identity)
        outcome = "are unchanged" if error <= _ROUNDING else f"differ by {error:.2%} of their spread"
        likeness = "the identity" if error <= _ROUNDING else "close to the identity as it can"
        found.notes.append(f"Starts as {likeness}: {names}. On {start.checked_on}, the values after it {outcome}.")
        found.notes += start.notes
    return found


def feeder_of(flat: FlatGraph, wire: Wire) -> Step | None:
    """The step that makes a tensor, past layers such as Dropout, if it is called once and nothing else takes that."""
    while len(flat.users[wire]) + (wire in flat.outputs) == 1:
        if not is_idle(step := flat.steps[wire.step]):
            return step if len(flat.calls[wire.identity]) == 1 and not wire.output else None
        wire = step.operands[0]
    return None


def _places(match: GraphMatch) -> Iterator[tuple[Step, Step | None, str]]:
    """Each step that is or holds new blocks, what it was if it holds them, and their paths."""
    flat = match.new.flat
    # A layer that has never been built may have brought the few weights that its constructor makes.
    drawn = {
        identity
        for identity in flat.calls.keys() - match.carried.keys() - match.restarted
        if flat.calls[identity][0].node.is_block
        for path, spec in flat.checked.facts[identity].variables.items()
        if spec.is_weight and (identity, path) not in match.given
    }
    spliced = spliced_layers(match) & drawn if drawn else set()
    for identity, (step, *_) in flat.calls.items():
        if identity in match.unaffected or not step.node.is_block or flat.checked.facts[identity].unquantized:
            continue
        if identity in spliced and flat.spec_of(step.main).shape == step.specs[0].shape:
            yield step, None, some([step.path])
        elif (was := match.old_step(step)) and was.node.original and step.node.original and was.specs == step.specs:
            then, now = (each.checked.variables_of(step.node) for each in (match.old, match.new))
            if then.keys() < now.keys() and all(now[path].shape == spec.shape for path, spec in then.items()):
                lists = resized_lists(was.node.original.layer, step.node.original.layer)
                added = [f"{step.path}/{path}" for old, new in lists for entry in new[len(old) :] for path in entry]
                if added and not any(key[0] == identity for key in match.given):
                    yield step, was, some(added)


class _BlockStart:
    """For one step. `was` is what it was, if it is not new but holds more blocks. `earlier` are other starts."""

    def __init__(
        self,
        before: Revision,
        plain: Revision,
        step: Step,
        was: Step | None,
        earlier: Mapping[Key, Any],
        sample: RefitSample | None,
    ) -> None:
        self._before, self._plain, self._step, self._earlier, self._sample = before, plain, step, earlier, sample
        self._runner = BlockRunner(plain.flat, step, plain.variables())
        self._old = was and BlockRunner(before.flat, was, before.variables())
        self.notes: list[str] = []
        self.checked_on = "random inputs"

    def best(self, given: Collection[str]) -> tuple[dict[Key, Any], float]:
        """The values, and their relative error. The weights at the `given` paths stay as they are."""
        runner, identity = self._runner, self._step.node.identity
        noise, order = runner.random_inputs(), list[str]()
        runner(noise, {}, lambda path, *_: order.append(path))
        learned, old = learned_weights(runner), self._old.weights if self._old else given
        called = [owner for owner in dict.fromkeys([*order, *learned]) if owner in learned]
        owners = [new for owner in called if (new := [path for path in learned[owner] if path not in old])]
        drawn = {path: on_host(runner.weights[path]) for own in owners for path in own}
        silent, small = _silenced(lambda values: as_rows(runner(noise, values)[0]), self._wanted(noise), drawn, owners)
        if small:
            paths = some([f"{self._step.path}/{path}" for path in small])
            self.notes.append(f"These start small, since at zero they could not learn: {paths}.")
        values = {(identity, path): value for path, value in silent.items()}
        feeder = None if self._old else feeder_of(self._plain.flat, self._step.main)
        feeder = feeder if feeder and self._plain.checked.params_of(feeder.node) else None
        feeding = BlockRunner(self._plain.flat, feeder, self._plain.variables()) if feeder else None
        outputs, wanted = self._on_real_inputs(feeding)
        error = relative_error(outputs(values), wanted)
        norms = norms_in(runner, self._step.specs[0].shape[-1])
        new = [owner for owner in called if owner in norms and norms[owner][0] not in old]
        if error <= _ROUNDING or not new or not new[-1]:
            return values, error
        gains = norms[new[-1]]
        if feeding:
            earlier = self._last_norm(feeding)
        else:
            kept = [owner for owner in called[: called.index(new[0])] if owner in norms]
            earlier = [(identity, path) for path in norms[kept[-1]]] if kept else []
        exchanged = self._exchanged([(identity, path) for path in gains], earlier)
        if exchanged and (after := relative_error(outputs(values | exchanged), wanted)) <= min(_NEARLY, error / 2):
            owner = self._plain.places[earlier[0]].path.rpartition("/")[0]
            self.notes.append(f'It takes over the gains of "{owner}", which go back to their first values.')
            return values | exchanged, after

        def keyed(own: Mapping[str, Any]) -> dict[Key, Any]:
            return values | {(identity, path): value for path, value in own.items()}

        fitted = keyed(fitted_gains(lambda own: outputs(keyed(own)), wanted, {path: drawn[path] for path in gains}))
        after = relative_error(outputs(fitted), wanted)
        return (fitted, after) if after < error / 1.1 else (values, error)

    def _wanted(self, inputs: Sequence[Any]) -> Any:
        return as_rows(self._old(inputs)[0] if self._old else inputs[self._step.inputs.index(self._step.main)])

    def _on_real_inputs(self, feeding: BlockRunner | None) -> tuple[Callable[[Mapping[Key, Any]], Any], Any]:
        """What the step gives with some values, as part of the model, and what it should give."""
        step, flat = self._step, self._plain.flat
        try:
            tensors = self._run_up_to({*step.inputs, *(feeding.step.inputs if feeding else ())})
        except Exception as error:  # The model takes text, say, or larger images than were tried.
            if out_of_memory_in(error):
                raise
            tensors, feeding = dict(zip(step.inputs, self._runner.random_inputs(_MOST_ROWS), strict=True)), None
        inputs = [tensors[wire] for wire in step.inputs]
        wanted, kept = self._wanted(inputs), slice(None)
        if len(flat.spec_of(step.main).shape) == len(step.specs[0].shape) and not self._old:
            kept = self._runner.unpadded(inputs, tuple(tensors[step.main].shape[:-1])).ravel()

        def run(runner: BlockRunner, given: Mapping[Wire, Any], values: Mapping[Key, Any]) -> Any:
            own = {path: value for (owner, path), value in values.items() if owner == runner.step.node.identity}
            return runner([given[wire] for wire in runner.step.inputs], own)[0]

        def outputs(values: Mapping[Key, Any]) -> Any:
            given = dict(tensors)
            if feeding and any(key[0] == feeding.step.node.identity for key in values):
                given[step.main] = run(feeding, tensors, {**self._earlier, **values})
            return as_rows(run(self._runner, given, values))[kept]

        return outputs, wanted[kept]

    def _run_up_to(self, wires: Collection[Wire]) -> dict[Wire, Any]:
        """On the data if there is any, or else on seeded noise, with zeros and ones for ids and masks."""
        flat, generator, arrays = self._plain.flat, np.random.default_rng(0), []
        positions = math.prod(size or _UNKNOWN_LENGTH for size in self._step.specs[0].shape[1:-1])
        rows = flat.spec_of(flat.inputs[0]).shape[0] or int(np.clip(_POSITIONS // positions, 2, _MOST_ROWS))
        if uses_data := self._sample is not None and flat.inputs == self._before.flat.inputs:
            assert self._sample is not None
            rows = rows if None not in self._step.specs[0].shape[1:] else 4
            arrays = self._sample.inputs(flat.spec_of(flat.inputs[0]).shape[0] or rows)
        for spec in map(flat.spec_of, flat.inputs[len(arrays) :]):
            unknown = _UNKNOWN_SIDE if len(spec.shape) > 3 else _UNKNOWN_LENGTH
            rows = spec.shape[0] or (2 if len(spec.shape) > 3 and None in spec.shape[1:] else rows)
            noise = generator.standard_normal((rows, *(size or unknown for size in spec.shape[1:])), np.float32)
            arrays.append(noise if "float" in spec.dtype else noise > -1)
        layers = self._sample.layers if self._sample else LayerObjects(self._plain.checked, {})
        runner = LayerRunner(flat, layers, self._plain.variables(), self._earlier)
        tensors = runner.run(flat.leading_to(wires, flat.inputs), runner.input_tensors(arrays), wires)
        self.checked_on = counted(len(arrays[0]), "row") if uses_data else self.checked_on
        return tensors

    def _last_norm(self, feeding: BlockRunner) -> list[Key]:
        order, norms = [""], norms_in(feeding, self._step.specs[0].shape[-1])
        if norms.keys() - {""}:
            feeding(feeding.random_inputs(), {}, lambda path, *_: order.append(path))
        last = next((norms[owner] for owner in reversed(order) if owner in norms), [])
        return [(feeding.step.node.identity, path) for path in last]

    def _exchanged(self, new: Sequence[Key], earlier: Sequence[Key]) -> dict[Key, Any]:
        """With plain gains the earlier normalisation gives what a later one leaves alone, so its own can come last."""
        plain, before = self._plain, self._before
        if [key[1].rpartition("/")[2] for key in new] != [key[1].rpartition("/")[2] for key in earlier]:
            return {}
        if any(key[0] in before.checked.facts and plain.weights[key] not in before.tags for key in earlier):
            return {}  # The same edit resizes them.
        values = [on_host(self._earlier.get(key, plain.weights[key].variable)) for key in (*earlier, *new)]
        return dict(zip((*new, *earlier), values, strict=True))


def _silenced(
    outputs: Outputs, wanted: Any, drawn: Mapping[str, Any], owners: Sequence[Sequence[str]]
) -> tuple[dict[str, Any], list[str]]:
    """Values with which no branch adds anything, for as few weights as can be, and the last in each branch.

    `owners` has the paths of each sublayer's weights, in the order of the calls. Also gives those that start small.
    """
    silent = {path: np.zeros_like(value) for path, value in drawn.items() if value.min() < value.max()}
    quiet = outputs(silent)
    for own in owners:
        constants = [path for path in own if path not in silent and drawn[path].any()]
        is_offset = len(own) == 1 and own[0] not in silent and not constants  # A gain may be kept as its excess over 1.
        for path in own if is_offset else constants:
            found = outputs(trial := silent | {path: np.full_like(drawn[path], -1.0 * is_offset)})
            is_shift = np.allclose(found - quiet, (found - quiet)[0], atol=1e-5)
            if is_shift and relative_error(found, wanted) <= relative_error(quiet, wanted):
                silent, quiet = trial, found
    order = [path for own in owners for path in own if path in silent]
    values, small = _fewest(outputs, silent, drawn, order)
    if small:  # The order in which a layer makes its own weights need not be that in which it uses them.
        others, smaller = _fewest(outputs, silent, drawn, order[::-1])
        return (values, small) if smaller else (others, [])
    return values, small


def _fewest(
    outputs: Outputs, silent: dict[str, Any], drawn: Mapping[str, Any], order: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """Gives each weight in turn its drawn values back, if that shows in no output."""
    quiet = outputs(silent)
    for path in order:
        if np.array_equal(outputs(rest := {key: value for key, value in silent.items() if key != path}), quiet):
            silent = rest

    def moved(path: str, share: float) -> Any:
        return silent[path] + share * (drawn[path] - silent[path])

    def learns(path: str) -> bool:
        """Opposite steps have opposite effects, unless it is behind a kink such as a ReLU's, with no gradient."""
        up, down = (outputs(silent | {path: moved(path, share)}) - quiet for share in (_PROBE, -_PROBE))
        return bool(-np.vdot(up, down) >= 0.3 * np.linalg.norm(up) * np.linalg.norm(down))

    small = [path for path in silent if not learns(path)]
    return silent | {path: moved(path, _SMALL) for path in small}, small
