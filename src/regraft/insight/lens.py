"""Looking into the live model. A look leaves no trace, and its results are strict JSON."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from regraft.data.sources import Source
from regraft.errors import EditError, cause_of
from regraft.insight.activations import activations
from regraft.insight.health import Health, health, unknown_health
from regraft.insight.outcome import Outcome
from regraft.insight.pictures import Picture
from regraft.insight.sample import row_count
from regraft.insight.study import Study
from regraft.insight.weights import WeightView, thumbnail, weight_views
from regraft.training.editor_state import EditorState
from regraft.training.sampling import held_out_rows, training_rows


class Lens:
    """Any thread may call it. Unknown paths are skipped, and no side of a picture exceeds `size`.

    The user's layers, losses and data run in here and may raise anything. Then there is nothing to show: it is for
    training to report the error.
    """

    def __init__(self, state: EditorState) -> None:
        self._state = state
        self._kept: Study | None = None

    def forget(self) -> None:
        """Lets go of the model's variables and of the samples. It takes no lock, so any lock may be held."""
        self._kept = None

    def thumbnails(self, paths: Sequence[str], size: int) -> dict[str, Picture]:
        """The main weight of each layer that has one."""
        with self._locked():
            index = self._study().index
            return {path: picture for path in paths if (picture := thumbnail(index, path, max(size, 1)))}

    def weights(self, path: str, size: int) -> list[WeightView]:
        """Each weight of one layer or nested model. Only the first 16 have a picture and a histogram."""
        with self._locked():
            return weight_views(self._study().index, path, max(size, 1))

    def rows(self) -> int:
        """How many rows `activations` can show: those of the held-out data, or else of the training data."""
        with self._locked(), suppress(Exception):
            if source := self._shown_rows()[0]:
                return row_count(source)
        return 0

    def activations(self, paths: Sequence[str], row: int, size: int) -> dict[str, Picture]:
        """Each layer's output for one row, in inference mode. A row that there is not gives nothing."""
        with self._locked(), suppress(Exception):
            study, source = self._study(), self._shown_rows()[0]
            if source and 0 <= row < row_count(source):
                return activations(study.index, study.passes, study.row(source, row), paths, max(size, 1))
        return {}

    def health(self, paths: Sequence[str]) -> dict[str, Health]:
        """Gradient norms and shares of dead units, in training mode, on a fixed batch of the training data."""
        with self._locked():
            study = self._study()
            with suppress(Exception):
                if source := training_rows(self._state) or held_out_rows(self._state):
                    batch, terms = study.training_batch(source)
                    with suppress(Exception):
                        return health(study.index, study.passes, batch, terms, paths)
                    return health(study.index, study.passes, batch, None, paths)  # Units die whatever the loss.
            return unknown_health(study.index, paths)

    def outcome(self, output: int = 0) -> Outcome:
        """How the predictions of one output turn out. An output that there is not stands for the first."""
        with self._locked():
            study = self._study()
            ports = study.recipe.outputs
            names = (
                sorted(ports.keys)
                if len(ports.keys) == len(ports.each) and isinstance(ports.structure, dict)
                else ports.present
            )
            outcome = _nothing(names, output if 0 <= output < len(names) else 0)
            try:
                source, outcome["source"] = self._shown_rows()
                if not names or all(node.is_input for node in study.index.nodes.values()):
                    outcome["reason"] = "The model has no layers yet."
                elif source is None:
                    outcome["reason"] = "There is no data."
                else:
                    study.exam(source, outcome["output"]).fill(outcome)
            except Exception as error:
                cause = str(error) if isinstance(error, EditError) else f"The model cannot run. {cause_of(error)}"
                outcome["reason"] = cause[:1].upper() + cause[1:]
            return outcome

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with self._state.locked(), self._state.context.placement.local():
            yield

    def _study(self) -> Study:
        study = self._kept
        if study is None or not study.is_current:
            study = self._kept = Study(self._state)
        return study

    def _shown_rows(self) -> tuple[Source | None, str]:
        with suppress(EditError):  # The latest fit may have asked to split data that has since been replaced.
            if source := held_out_rows(self._state):
                return source, "validation"
        return training_rows(self._state), "training"


def _nothing(names: list[str], output: int) -> Outcome:
    return Outcome(
        outputs=names,
        output=output,
        rows=0,
        source="training",
        reason=None,
        boundary=None,
        confusion=None,
        samples=[],
        scatter=None,
    )
