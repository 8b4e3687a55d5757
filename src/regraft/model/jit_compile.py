"""`jit_compile="auto"`: keeping it as the setting, and going on without XLA where XLA fails.

Keras puts its answer, which holds for one model on one machine, in the place of "auto".
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from regraft.backend import backend
from regraft.errors import EditError, cause_of
from regraft.model.internals import auto_jit_compile, compilation
from regraft.model.out_of_memory import out_of_memory_in

T = TypeVar("T")
AUTO = "auto"


def jit_setting(model: Any) -> Any:
    """What a compiled model was asked for. A value that "auto" would have given cannot be told from it."""
    return AUTO if _is_auto(model) or _has_answer_of_auto(model) else model.jit_compile


def keep_auto(model: Any, asked: Any) -> None:
    """After a `compile` that was `asked` for "auto", the model says so, and so does a file that it is saved to."""
    if asked == AUTO and (held := compilation(model)) and _has_answer_of_auto(model):  # Its class may have chosen.
        held.config["jit_compile"] = AUTO


def _is_auto(model: Any) -> bool:
    held = compilation(model)
    return held is None or held.config["jit_compile"] == AUTO


def _has_answer_of_auto(model: Any) -> bool:
    return bool(model.jit_compile == (not model.run_eagerly and auto_jit_compile(model)))


def with_xla_fallback(model: Any, kind: str, run: Callable[[], T], between: Callable[[], None] = lambda: None) -> T:
    """Runs one batch, and under "auto" once more without XLA if that fails. What XLA fails to compile changes nothing.

    `run` must use the model's `train_function`, `test_function` or `predict_function` as it is then, by `kind`. XLA's
    errors have no type or words in common, so any error in the graph counts. If XLA is not to blame, it comes again.
    `between` is called before the second run.
    """
    try:
        return run()
    except Exception as error:
        if not (model.jit_compile and backend.may_be_from_xla(error)) or out_of_memory_in(error):
            raise
        if not _is_auto(model):
            raise EditError(
                f"the model fails under XLA, which jit_compile=True asks for. {_cause(error)} "
                'With editor.compile(jit_compile="auto"), it goes without XLA where it must.'
            ) from error
    # Only training decides for the whole model. A script has no predictions in it, and must train alike without them.
    for each in ("train", "test", "predict") if kind == "train" else (kind,):
        vars(model)[f"{each}_function"] = None
    model.jit_compile = False
    try:
        between()
        result = run()
    except BaseException:
        vars(model)[f"{kind}_function"] = None
        model.jit_compile = True
        raise
    model.jit_compile = kind != "train"
    return result


def _cause(error: Exception) -> str:
    lacking = re.search(r"No registered '(\w+)' OpKernel for XLA.*?\{\{node ([^}]+)", str(error))
    return f'XLA lacks the operation {lacking[1]}, at "{lacking[2]}".' if lacking else cause_of(error)


@contextmanager
def predicting_with_xla_fallback(model: Any) -> Iterator[None]:
    """The same for each batch that the model predicts in here. A stream's could not be read again."""
    if not model.jit_compile:
        yield
        return
    model.make_predict_function()
    function = model.predict_function

    def run(*arguments: Any) -> Any:
        model.make_predict_function()
        return model.predict_function(*arguments)

    def predict(*arguments: Any) -> Any:
        nonlocal function
        vars(model)["predict_function"] = function
        try:
            return with_xla_fallback(model, "predict", lambda: run(*arguments))
        finally:
            function, vars(model)["predict_function"] = model.predict_function, predict

    vars(model)["predict_function"] = predict
    try:
        yield
    finally:
        if model.predict_function is predict:
            vars(model)["predict_function"] = function
