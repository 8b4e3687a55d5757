"""A run as a call of `fit`, with a callback for whatever happened in the middle of it."""

from collections.abc import Callable

from regraft.training.journal import Entry, Fit, Moment
from regraft.training.rollback import SECONDS_BETWEEN_SNAPSHOTS
from regraft.versions.script.syntax import comment, indented, keywords, statement
from regraft.versions.script.values import Values

_STOP = "editor.stop()"
_CUT_SHORT = 'raise InterruptedError("The script cuts this run short, as it was then.")'


def run(fit: Fit, values: Values, write: Callable[[Entry], list[str]]) -> list[str]:
    moment, blew_up = fit.moment, fit.error is FloatingPointError
    finished = moment.epoch - fit.epochs.start + moment.ended
    # Callbacks and a moving average act when a run ends, so for them it matters how and when.
    end_matters = "callbacks" in fit.arguments or fit.averages or blew_up
    changes, afterwards, ending = dict(fit.changes), [], None
    if not end_matters and finished and (moment.ended or not moment.batch):
        epochs, last = finished, fit.epochs.start + finished - 1
        afterwards = [
            change for at in fit.changes if (at.epoch, at.ended) >= (last, True) for change in changes.pop(at)
        ]
    else:
        epochs = len(fit.epochs) if end_matters else finished + 1
        ending = _ending(fit, end_matters)
    hooks = {at: [line for change in some for line in write(change)] for at, some in changes.items()}
    if ending:
        hooks.setdefault(moment, []).append(ending)
    arguments = {key: values.of_portrait(value) for key, value in fit.arguments.items() if key != "callbacks"}
    callbacks = [*map(values.of_portrait, fit.arguments.get("callbacks", ())), *["MidRun()"] * bool(hooks)]
    arguments |= {"callbacks": f"[{', '.join(callbacks)}]"} if callbacks else {}
    lines = statement("editor.fit", [f"epochs={epochs}", *keywords(arguments)])
    if blew_up or ending == _CUT_SHORT:
        lines = [
            f"with contextlib.suppress({'FloatingPointError' if blew_up else 'InterruptedError'}):",
            *indented(lines),
        ]
    return [*_callback(hooks), *_remarks(fit), *lines, *(line for change in afterwards for line in write(change))]


def _ending(fit: Fit, end_matters: bool) -> str | None:
    if fit.stopped:
        return _STOP
    if fit.wound_up or fit.error is FloatingPointError:
        return None
    # After an epoch's last batch, a stop may come too late to keep the epoch out of the history.
    may_be_last = not fit.validates and fit.moment.batch and fit.length in (None, fit.moment.batch)
    return _CUT_SHORT if end_matters or may_be_last else _STOP


def _remarks(fit: Fit) -> list[str]:
    if fit.error is FloatingPointError and fit.seconds >= SECONDS_BETWEEN_SNAPSHOTS:
        return ["# NOT EXACT: this run blew up, and how far it is wound back depends on the clock."]
    if fit.error is not None and fit.error not in (KeyboardInterrupt, InterruptedError):
        return [comment(f"This run ended with {fit.error.__name__}.")]
    return []


def _callback(hooks: dict[Moment, list[str]]) -> list[str]:
    if not hooks:
        return []
    begun, trained, ended = [], [], []
    for (epoch, batch, has_ended), lines in hooks.items():
        if has_ended:
            ended += [f"if epoch + 1 == {epoch + 1}:", *indented(lines)]
        elif batch:
            trained += [f"if (self.epoch + 1, batch + 1) == ({epoch + 1}, {batch}):", *indented(lines)]
        else:
            begun += [f"if epoch + 1 == {epoch + 1}:", *indented(lines)]
    methods = {
        "on_epoch_begin(self, epoch, logs=None)": ["self.epoch = epoch"] * bool(trained) + begun,
        "on_train_batch_end(self, batch, logs=None)": trained,
        "on_epoch_end(self, epoch, logs=None)": ended,
    }
    body = ['written_by = "regraft"  # So the next script has these changes too.']
    for signature, lines in methods.items():
        body += ["", f"def {signature}:", *indented(lines)] * bool(lines)
    return ["", "class MidRun(keras.callbacks.Callback):", *indented(body), ""]
