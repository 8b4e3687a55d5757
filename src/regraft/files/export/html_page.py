"""One page with the graph, the curves, each edit's report and the script. It runs nothing and loads nothing."""

import ast
import re
from html import escape

from regraft.errors import counted
from regraft.files.export.export_formats import PAGE_HEAD
from regraft.files.export.svg_curves import curve_figures
from regraft.files.export.svg_picture import printable, svg_of
from regraft.state.editor_state import EditorState
from regraft.state.history import History, Mark
from regraft.versions.script import script_of

_BOXES_ON_A_SLIDE, _LINES_ON_A_SHEET = 13, 70
_FOLDER = re.compile(r"""(?<=["'])(?:~?/|[A-Za-z]:[/\\]+)(?:[\w.][^"'\n/\\]*[/\\]+)+""")
"""That of a quoted path, as in a setting of the user's own layer. It may hold the user's name."""

_FROM_DATA = ("vocabulary", "idf_weights", "mean", "variance", "bin_boundaries")
"""The settings that `adapt` takes from the user's rows."""

_STYLE = """
html { font: clamp(14px, 1.15vw, 30px)/1.4 Helvetica, Arial, sans-serif; color: #1f2328; background: white }
body { margin: 0; padding: 1.4rem 2.5rem 3rem; overflow-wrap: anywhere }
h1 { margin: 0; font-size: 1.9rem }
h2, summary { margin: 1rem 0 0.4rem; font-size: 1.15rem; font-weight: bold; break-after: avoid }
h3 { margin: 0 0 0.15rem; font-size: 1rem }
p, figure { margin: 0 }
header { margin-bottom: 0.8rem }
header p { font-size: 1.15rem }
header p, h3 small, th, .remark { color: #59636e; font-weight: normal }
.remark { margin-top: 0.3rem; font-size: 0.9rem }
svg { display: block }
.graph { float: left; width: 32%; margin: 0 2rem 1rem 0 }
.graph svg { width: 100%; height: auto; max-height: calc(100vh - 8rem) }
.graph.alone { float: none; width: auto; margin: 0 }
.graph.alone svg { width: auto; max-width: 100%; height: min(100vh - 10rem, 50rem); margin: auto }
.curves {
  display: grid;
  grid-template-columns: repeat(auto-fit, minmax(min(var(--plot, 19rem), 100%), 1fr));
  gap: 0.6rem 1.2rem;
}
.curves figure { max-width: 34rem; break-inside: avoid }
figcaption { display: flex; flex-wrap: wrap; gap: 0 0.9rem; padding-left: 12%; font-size: 0.9rem }
figcaption svg { display: inline; width: 1.3rem; margin-right: 0.3rem; vertical-align: middle }
article { display: flow-root; padding: 0.45rem 0; border-top: 1px solid #d8dee4; break-inside: avoid }
h3 b { margin-right: 0.4rem; padding: 0 0.45em; border: 1px solid; border-radius: 1em }
h3 small { margin-left: 0.4rem; font-size: 0.9rem }
table { border-spacing: 0; font-size: 0.9rem }
th { width: 6.5rem; min-width: 6.5rem; text-align: left; vertical-align: top }
footer { clear: both }
footer svg { max-width: 100%; height: auto }
pre { margin: 0; padding: 0.8rem; border: 1px solid #d8dee4; font-size: 0.85rem; white-space: pre-wrap }
@media screen and (min-width: 701px) {
  .graph { min-height: calc(100vh - 8rem) }
}
@media screen and (max-width: 700px) {
  body { padding: 1rem }
  .graph { float: none; width: auto; margin: 0 }
}
@media print {
  html { font-size: 9pt; --plot: 16rem }
  body { padding: 0 }
  .graph { width: 36%; margin-right: 1rem }
  .graph svg { max-height: 16cm }
  .graph.alone svg { height: 15cm }
  .curves ~ section { clear: both }
  details:not([open]) { display: none }
}
"""


def page_of(state: EditorState) -> str:
    with state.locked():
        revision, history, script = state.revision, state.history.copy(), script_of(state)
        flops = state.flops_between(revision, revision)["flops_after"]
    checked = revision.checked
    name, whole = _text(checked.graph.settings["name"]), svg_of(checked, None)
    overview = svg_of(checked, None, _BOXES_ON_A_SLIDE)
    layers = sum(not node.inner and not node.is_input for _, node in checked.graph.walk())
    facts = [counted(layers, "layer"), counted(revision.params, "parameter"), *[f"{flops:,} FLOPs"] * bool(flops)]
    facts.append(f"trained for {_epochs(history.reached)}" if history.reached else "no training recorded")
    curves, edits = curve_figures(history), [_report(*each) for each in enumerate(history.marks, 1)]
    parts = [
        PAGE_HEAD,
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{name}</title>\n<style>{_STYLE}</style>",
        f"<header><h1>{name}</h1><p>{' · '.join(facts)}</p></header>",
        f'<figure class="graph{"" if curves or edits else " alone"}">{overview}</figure>',
        f'<section class="curves">{"".join(curves)}</section>{_later_edits(history)}' if curves else "",
        f"<section><h2>Edits</h2>{''.join(edits)}</section>" if edits else "",
        "<footer>",
        f"<details><summary>Every layer</summary>{whole}</details>" if whole != overview else "",
        _script(script),
        "</footer>\n</html>\n",
    ]
    return "\n".join(filter(None, parts))


def _report(number: int, mark: Mark) -> str:
    when = f"at epoch {round(mark.at, 2):g}" if mark.at else "before training"
    rows = "".join(f"<tr><th>{_text(label)}</th><td>{_text(text)}</td></tr>" for label, text in mark.report)
    return f"<article><h3><b>{number}</b> {_text(mark.title)} <small>{when}</small></h3><table>{rows}</table></article>"


def _later_edits(history: History) -> str:
    """Nobody should take the last values for those of a model that has been edited since."""
    later = sum(mark.at >= history.epochs and bool(mark.report) for mark in history.marks)
    remark = f"The values are those of epoch {history.epochs}. {counted(later, 'edit')} came after it."
    return f'<p class="remark">{remark}</p>' if later and history.epochs else ""


def _script(script: str) -> str:
    if not ast.parse(script).body:
        return ""
    text = _text(_without_data(script))
    is_short = text.count("\n") <= _LINES_ON_A_SHEET
    return f"<details{' open' * is_short}><summary>Script</summary><pre>{text}</pre></details>"


def _without_data(script: str) -> str:
    """With `...` for each list that may come from the data, as an argument or as an entry of a config."""
    named: list[tuple[object, ast.expr]] = []
    for node in ast.walk(ast.parse(script)):
        match node:
            case ast.keyword(arg=name, value=value) | ast.Assign([ast.Subscript(slice=ast.Constant(name))], value):
                named.append((name, value))
            case ast.Dict(keys, values):
                named += [(getattr(key, "value", None), value) for key, value in zip(keys, values, strict=True)]
    lists = [value for name, value in named if name in _FROM_DATA and not isinstance(value, ast.Constant | ast.UnaryOp)]
    lines = script.encode().split(b"\n")  # Python counts columns in bytes.
    for value in sorted(lists, key=lambda each: (each.lineno, each.col_offset), reverse=True):
        first, last = value.lineno - 1, (value.end_lineno or value.lineno) - 1
        lines[first : last + 1] = [lines[first][: value.col_offset] + b"..." + lines[last][value.end_col_offset :]]
    remark = "# This page leaves out what a layer may have taken from the data. It has ... in its place.\n"
    return remark * bool(lists) + b"\n".join(lines).decode()


def _epochs(reached: float) -> str:
    return counted(int(reached), "epoch") if reached == int(reached) else f"{reached:,.2f} epochs"


def _text(text: str) -> str:
    return escape("\n".join(map(printable, _FOLDER.sub("…/", text).split("\n"))))
