"""An output of tokens as text: the predicted ones against the target, and how a causal model goes on."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from keras import ops

from regraft.backend.interface import TensorFunction
from regraft.graph.flat_graph import Wire
from regraft.insight.data_sample import DataSample, RowCost
from regraft.insight.output_task import OutputTask
from regraft.insight.tokens import TokenRows, Tokens
from regraft.insight.vocabularies import Vocabulary, one_of

_MOST_ROWS, _MOST_TOKENS, _LONGEST_INPUT = 4, 48, 300
_LONGEST_PROMPT, _CONTINUATIONS = 16, (48, 24, 12, 6)
_FEWEST_WORDS, _COMPARED_CLASSES = 8, 32
_SEES_AHEAD = "No continuation: the model is not causal. Each position sees later tokens, and so its own target."
_TOO_LARGE = "No continuation: it would take too long for a model of this size."


class TextRow(TypedDict):
    """`input`, `target`, `predicted` and `wrong` go position by position. `context` is what does not."""

    row: int
    context: list[str]
    input: list[str]
    target: list[str]
    predicted: list[str]
    wrong: list[bool]
    prompt: str | None
    continuation: str | None


class Text(TypedDict):
    """`classes` are the tokens of the confusion matrix. `note` says why there is no continuation."""

    rows: list[TextRow]
    classes: list[str]
    has_words: bool
    note: str | None


class TextOutput:
    """An output with a class for each position of a text, or with the one token that follows it."""

    def __init__(
        self, tokens: Tokens, wire: Wire, task: OutputTask, cost: RowCost, sample: DataSample, truth: Any
    ) -> None:
        self._passes, self._wire, self._task, self._cost = tokens.passes, wire, task, cost
        self._batch = sample.first(cost.rows(1, _MOST_ROWS, passes=2), cost.fixed_batch)
        self._truth = truth[: len(set(self._batch.numbers))]
        self._is_sequence = len(tokens.passes.flat.spec_of(wire).shape) == 3
        self._found = found = tokens.of(self._batch.inputs)
        self._continued = next(filter(self._leads_labels, found.values()), None)
        own = self._continued or tokens.behind(wire, found)
        self._aligned = own if own and own.ids.shape[1] == truth.shape[1] else None
        exact = [each for each in (*tokens.held, *tokens.looked_up.values()) if each.size == task.classes]
        shared = [own.vocabulary] if own and own.vocabulary.size and task.classes in own.sizes else []
        self._vocabulary = (own.vocabulary if own and self._continued else one_of(exact or shared)) or Vocabulary()

    @staticmethod
    def of(
        tokens: Tokens, wire: Wire, task: OutputTask, cost: RowCost, sample: DataSample, truth: Any
    ) -> "TextOutput | None":
        if task.kind != "classes" or task.channels_first or len(tokens.passes.flat.spec_of(wire).shape) > 3:
            return None
        made = TextOutput(tokens, wire, task, cost, sample, truth)
        has_text = made._is_sequence and (made._found or made._vocabulary.size)
        return made if has_text or made._continued else None

    def _leads_labels(self, given: TokenRows) -> bool:
        """Whether each label is the token that comes next."""
        if not self._is_sequence:
            return self._task.classes in given.sizes and self._task.classes >= _FEWEST_WORDS
        ids, truth = given.ids[: len(self._truth)], self._truth
        if ids.shape != truth.shape:
            return False
        counted = np.isfinite(truth[:, :-1]) & given.unpadded[: len(ids), 1:] & given.unpadded[: len(ids), :-1]
        return bool(counted.any() and (truth[:, :-1] == ids[:, 1:])[counted].all())

    def text(self, classes: Sequence[int]) -> Text:
        predicted = self._run(self._batch.inputs, None)[0]
        rows = [self._row(row, predicted[row]) for row in range(len(self._truth))]
        note = self._continue(self._continued, rows) if self._continued else None
        words = self._vocabulary
        return Text(rows=rows, classes=words.tokens(classes), has_words=words.size > 0, note=note)

    def _row(self, row: int, predicted: Any) -> TextRow:
        truth, aligned, tokens = self._truth[row], self._aligned, self._vocabulary.tokens
        shown = aligned.unpadded[row] if aligned else np.ones(len(truth), bool)
        last = np.flatnonzero(np.isfinite(truth)).max(initial=-1)
        places = np.flatnonzero(shown[: last + 1])[:_MOST_TOKENS]
        counted = np.isfinite(truth[places])
        target, guesses = np.nan_to_num(truth[places]).astype(int), predicted[places]
        return TextRow(
            row=int(self._batch.numbers[row]),
            context=[text[-_LONGEST_INPUT:] for text in self._context(row)],
            input=aligned.vocabulary.tokens(aligned.ids[row, places].tolist()) if aligned else [],
            target=[word * bool(counts) for word, counts in zip(tokens(target.tolist()), counted, strict=True)],
            predicted=tokens(guesses.tolist()),
            wrong=(counted & (target != guesses)).tolist(),
            prompt=None,
            continuation=None,
        )

    def _context(self, row: int) -> list[str]:
        if self._found:
            others = (each for each in self._found.values() if each is not self._aligned)
            return [each.vocabulary.text(each.real_ids(row)) for each in others]
        texts = (np.ravel(array[row]) for array in self._batch.inputs if array.dtype.kind in "OSU")
        return [
            " ".join(s.decode(errors="replace") if isinstance(s, bytes) else str(s) for s in each) for each in texts
        ]

    def _continue(self, given: TokenRows, rows: list[TextRow]) -> str | None:
        """Gives rows their continuation, always by the likeliest token. Returns why not, if it does not."""
        if (afforded := self._afforded(given)) is None:
            return _TOO_LARGE
        count, new_tokens, window = afforded
        chosen = [row % count for row in range(self._cost.fixed_batch or count)]
        if self._is_sequence:
            texts = [self._prompt(given.real_ids(row)) for row in chosen]
        else:
            texts = [given.ids[row, : given.length(row)].tolist() for row in chosen]
        starts = list(map(len, texts))

        def run(filler: int) -> tuple[Any, Any]:
            """Texts that outgrow the window slide through it."""
            ends = [text[-window:] for text in texts]
            ids = np.array([end + [filler] * (window - len(end)) for end in ends])
            last = np.array([len(end) - 1 for end in ends]) * self._is_sequence
            real = self._is_sequence | (np.arange(window) < np.array(list(map(len, ends)))[:, None])
            predicted, scores = self._run(self._inputs_with(given, chosen, ids, real), given.wire)
            return predicted[np.arange(len(ids)), last], scores[:, : min(starts)]

        # What fills the window is a token that is not masked, so that a model which sees it is found out.
        filler = int(given.ids.max() if self._is_sequence else given.ids[:, -1].min())
        for made in range(new_tokens):
            following, scores = run(filler)
            if self._is_sequence and not made:
                other = run(filler - 1 if filler else 1)[1]
                if not np.allclose(scores, other, rtol=0, atol=1e-4 * np.ptp(scores)):
                    return _SEES_AHEAD
            for text, token in zip(texts, following.tolist(), strict=True):
                text.append(token if token < max(given.sizes, default=token + 1) else 0)
        for row, text, start in zip(rows[:count], texts, starts, strict=False):
            row["prompt"], row["continuation"] = self._as_text(text[:start][-_MOST_TOKENS:], text[start:])
        return None

    def _prompt(self, ids: list[int]) -> list[int]:
        """The start of a text. It does not end within a character, as a tokenizer's token may."""
        prompt = ids[: max(1, min(len(ids) // 2, _LONGEST_PROMPT))] or [0]
        while prompt[1:] and self._vocabulary.text(prompt).endswith("\N{REPLACEMENT CHARACTER}"):
            prompt.pop()
        return prompt

    def _afforded(self, given: TokenRows) -> tuple[int, int, int] | None:
        """How many rows are continued, by how many tokens, and how many positions the model is given."""
        flat, length = self._passes.flat, given.ids.shape[1]
        is_open = self._is_sequence and flat.spec_of(given.wire).shape[1] is None
        eager_layers = 0 if self._passes.traces else len(flat.steps)
        for new_tokens in _CONTINUATIONS:
            window = min(length, _LONGEST_PROMPT + new_tokens) if is_open else length
            for count in (len(self._truth), 1):
                if self._cost.repeats(count, window / length, eager_layers) >= 2 * new_tokens:
                    return count, new_tokens, window
        return None

    def _inputs_with(self, given: TokenRows, chosen: list[int], ids: Any, real: Any) -> list[Any]:
        """The model's inputs, and last of all the tokens that stand in for those `given`."""
        flat = self._passes.flat
        spec, window = flat.spec_of(given.wire), ids.shape[1]
        inputs = []
        for wire, array in zip(flat.inputs, self._batch.inputs, strict=True):
            others = (each for each in self._found.values() if each is not given)
            goes_along = array.shape == given.ids.shape and all(wire not in (each.wire, each.mask) for each in others)
            array = array[chosen, :window] if goes_along else array[chosen]
            inputs.append(real.astype(array.dtype) if wire == given.mask else array)
        tokens = ids[..., None] == np.arange(spec.shape[2] or 0) if len(spec.shape) == 3 else ids
        return [*inputs, tokens.astype(spec.dtype)]

    def _as_text(self, prompt: list[int], made: list[int]) -> tuple[str, str]:
        words = self._vocabulary
        made = made[: made.index(words.end) + 1] if words.end in made else made
        start, whole = words.text(prompt), words.text(prompt + made)
        return start, whole.removeprefix(start) if whole.startswith(start) else words.text(made)

    def _run(self, inputs: Sequence[Any], replaced: Wire | None) -> tuple[Any, Any]:
        """By rows and positions: the likeliest token, and the scores of a few tokens at the first positions."""
        passes, wire = self._passes, self._wire

        def make() -> tuple[TensorFunction, None]:
            steps = passes.steps_to([wire], [replaced] if replaced else [])

            def answer(tensors: Sequence[Any]) -> list[Any]:
                given = {replaced: tensors[-1]} if replaced else {}
                output = passes.infer(steps, tensors[: len(passes.flat.inputs)], [wire], given)[wire]
                output = output if self._is_sequence else output[:, None]
                return [ops.argmax(output, axis=-1), output[:_MOST_ROWS, :_LONGEST_PROMPT, :_COMPARED_CLASSES]]

            return answer, None

        predicted, scores = passes.run(("text", wire, replaced), make, inputs)[0]
        return predicted.astype(int), scores if self._task.logits else np.log(np.maximum(scores, 1e-30))
