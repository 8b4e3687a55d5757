"""`shrink` and `scale` as methods, for an editor and its preview."""

from abc import abstractmethod
from collections.abc import Sequence

from regraft.editing import shrinking
from regraft.editing.resize_progress import progress_bar
from regraft.report import Report
from regraft.state.editor_state import EditorState


class SizeEdits:
    _previews: bool

    @property
    @abstractmethod
    def _state(self) -> EditorState: ...

    def shrink(
        self,
        *,
        params: float | None = None,
        flops: float | None = None,
        only: Sequence[str] | str | None = None,
        multiple_of: int = 1,
    ) -> Report:
        """Narrows the whole model to a fraction of its size, and cuts most where that loses least on the data.

        It shows its progress, and an interrupt leaves the model as it was. It is one step of undo.

        Args:
            params: The fraction of the present parameters to come down to, such as 0.5.
            flops: The same for FLOPs. Give one of the two.
            only: The layers or nested models that may be narrowed. Tied layers are narrowed only if all are named.
            multiple_of: New widths are multiples of this, other than numbers of heads.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown, a batch is open, or the budget cannot be met. It says which one can.
        """
        with progress_bar() as progress:
            return shrinking.shrink(
                self._state,
                params=params,
                flops=flops,
                only=only,
                multiple_of=multiple_of,
                preview=self._previews,
                progress=progress,
            )

    def scale(self, factor: float, *, only: Sequence[str] | str | None = None) -> Report:
        """Multiplies every hidden width, in one step of undo.

        Above 1 the function is kept, so a width that a layer such as LayerNormalization works across stays as it is.

        Args:
            factor: Such as 2.0 for twice as wide, or 0.5 for half.
            only: As for `shrink`.

        Returns:
            What the edit did to the weights.

        Raises:
            EditError: If a name is unknown, a batch is open, or there is no width that can change.
        """
        return shrinking.scale(self._state, factor, only, preview=self._previews)
