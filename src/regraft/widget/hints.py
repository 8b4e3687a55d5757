"""Advice for the page, each with the request that follows it."""

from regraft.data.sources import Arrays
from regraft.graph.structure import Json
from regraft.training.advice import mismatches, missing_classes
from regraft.training.editor_state import EditorState


def hints_of(state: EditorState) -> list[Json]:
    recipe, hints = state.recipe, []
    for output, loss, text in mismatches(recipe, state.sample):
        class_name = loss.title().replace("_", "") if isinstance(loss, str) else type(loss).__name__
        request = {"type": "loss", "class_name": class_name, "output": output}
        hints.append({"text": text.rpartition(" Compile")[0], "button": "Adapt the loss", "request": request})
    # A stream's first batch may not have every class.
    if isinstance(state.data, Arrays) and (classes := missing_classes(recipe, state.data.sample)):
        graph = recipe.checked.graph
        (end,) = graph.output_refs
        width, last = recipe.checked.spec_of(end).shape[-1], graph.nodes[end.layer]
        settings = {"units": 1, "activation": "sigmoid"} if width == 1 and classes == 2 else None
        settings = settings or {"units": classes, "activation": "softmax"}
        if last.class_name == "Dense" and width == settings["units"]:
            button, request = (
                f"Use {settings['activation']}",
                {"type": "update", "name": last.name, "settings": settings},
            )
        else:
            request = {
                "type": "insert",
                "class_name": "Dense",
                "settings": settings,
                "after": last.name,
                "before": None,
            }
            button = "Add that layer"
        text = f"For {classes} classes, end with Dense({settings['units']}, {settings['activation']})."
        hints.append({"text": text, "button": button, "request": request})
    return hints
