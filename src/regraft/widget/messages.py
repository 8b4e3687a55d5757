"""All that passes between kernel and page. `js/generate_types.py` makes the TypeScript types from this file.

The page sends a `Request` with an `"id"`, and gets a `Reply`. The kernel's state goes to it as `Traits`, and what shows
the user's rows as `Pushed` messages.
"""

import json
from types import UnionType
from typing import Any, Generic, Literal, TypedDict, TypeVar, cast, get_args, get_origin, is_typeddict

from regraft.catalog.constructors import ClassFamily
from regraft.catalog.palette import PaletteEntry
from regraft.catalog.setting_fields import SettingField
from regraft.errors import EditError
from regraft.insight.attention import AttentionView
from regraft.insight.health import Health
from regraft.insight.layer_views import WeightView
from regraft.insight.pictures import Picture
from regraft.insight.predictions import Outcome
from regraft.insight.widths import Width

T = TypeVar("T")

Settings = dict[str, Any]
ShapeView = list[int | None]
Joining = Literal["also", "instead", "Add", "Concatenate"]
PictureMode = Literal["weights", "activations", "gradients", "nothing"]
BlockWiring = Literal["unasked", "known", "unknown"]
RunState = Literal["idle", "training", "paused"]


class JsonText(str, Generic[T]):
    """A large value as JSON text. ipywidgets would walk it on both sides, which can take longer than an edit."""

    @staticmethod
    def of(value: T) -> "JsonText[T]":
        # A plain `str`, since marimo sends one of a subclass as an empty object.
        return cast("JsonText[T]", json.dumps(value, separators=(",", ":")))


# What the page asks for.


class InsertRequest(TypedDict):
    """With several layers in `after`, each gets a new layer of its own."""

    type: Literal["insert"]
    class_name: str
    settings: Settings
    after: str | list[str]
    before: str | None


class PlaceRequest(TypedDict):
    """Adds a layer that is on no wire."""

    type: Literal["place"]
    class_name: str
    settings: Settings
    source: str | None


class ReplaceRequest(TypedDict):
    type: Literal["replace"]
    class_name: str
    settings: Settings
    name: str | list[str]


class UpdateRequest(TypedDict):
    type: Literal["update"]
    name: str | list[str]
    settings: Settings


class RenameRequest(TypedDict):
    type: Literal["rename"]
    name: str
    to: str


class LayersRequest(TypedDict):
    type: Literal["remove", "duplicate", "freeze", "unfreeze", "reset"]
    names: list[str]


class WireRequest(TypedDict):
    """`how` says what becomes of an input that the target has already."""

    type: Literal["wire"]
    source: str
    target: str
    how: Joining


class UnwireRequest(TypedDict):
    """With no `target`, the source stops being an output."""

    type: Literal["unwire"]
    source: str
    target: str | None


class OutputRequest(TypedDict):
    type: Literal["output"]
    name: str
    instead: str | None


GestureRequest = (
    InsertRequest
    | PlaceRequest
    | ReplaceRequest
    | UpdateRequest
    | RenameRequest
    | LayersRequest
    | WireRequest
    | UnwireRequest
    | OutputRequest
)


class PreviewRequest(TypedDict):
    type: Literal["preview"]
    gesture: GestureRequest


class PlainRequest(TypedDict):
    type: Literal[
        "apply", "discard", "undo", "redo", "pause", "resume", "stop", "script", "stop_control", "remove_control",
        "formats", "cancel", "left",
    ]  # fmt: skip


class TravelRequest(TypedDict):
    """Undoes or redoes until that many edits are in force."""

    type: Literal["travel"]
    to: int


class SelectRequest(TypedDict):
    type: Literal["select"]
    names: list[str]


class UnfoldRequest(TypedDict):
    """Names the blocks that are open, whose wires the page then gets."""

    type: Literal["unfold"]
    names: list[str]


class TrainRequest(TypedDict):
    type: Literal["train", "step", "control"]
    epochs: int


class SetRequest(TypedDict):
    type: Literal["set"]
    name: str
    value: bool | int | float | str


class LossRequest(TypedDict):
    type: Literal["loss"]
    class_name: str
    output: int


class LabelsRequest(TypedDict):
    type: Literal["labels"]
    output: int
    array: str | None


class SyncRequest(TypedDict):
    """Asks for what may have been lost. The answers to the `awaited` requests come again.

    Its result lists those of them that never arrived.
    """

    type: Literal["sync"]
    awaited: list[str]


class Watch(TypedDict):
    """What one view shows: `mode` on the layers at `paths`, one layer in full, and the outcome of one output."""

    mode: PictureMode
    paths: list[str]
    inside: str | None
    row: int
    outcome: int | None


class WatchRequest(TypedDict):
    type: Literal["watch"]
    view: str
    watch: Watch | None


class FieldsRequest(TypedDict):
    type: Literal["fields"]
    family: ClassFamily
    class_name: str


class InheritedRequest(TypedDict):
    """Asks for the settings with which a layer of that class starts in the place of the named one."""

    type: Literal["inherited"]
    class_name: str
    name: str


class FittingRequest(TypedDict):
    """Asks which layers make sense after these, and the shape that each gives."""

    type: Literal["fitting"]
    sources: list[str]


class UnitsRequest(TypedDict):
    """Asks by which widths a layer can be narrowed, and how much each of their units matters."""

    type: Literal["units"]
    name: str


class ShrinkRequest(TypedDict):
    """Brings the parameters or FLOPs to that fraction of what they are, or multiplies the widths by it."""

    type: Literal["shrink"]
    of: Literal["params", "flops", "widths"]
    fraction: int | float
    only: list[str] | None
    multiple_of: int
    preview: bool


class ProfileRequest(TypedDict):
    type: Literal["profile"]


TaskRequest = ShrinkRequest | ProfileRequest
"""These are answered at once, and go on in the background. `Traits._task` follows them, and "cancel" ends them."""


class CheckpointRequest(TypedDict):
    """With no name, it takes an unnamed checkpoint."""

    type: Literal["checkpoint"]
    name: str | None


class CompareRequest(TypedDict):
    """Compares these checkpoints and the present. No name stands for the control run."""

    type: Literal["compare"]
    names: list[str | None]


class NamedCheckpointRequest(TypedDict):
    type: Literal["rewind", "forget"]
    name: str


class TeacherRequest(TypedDict):
    """Names the checkpoint from which the runs that the page starts are to learn as well."""

    type: Literal["teacher"]
    name: str | None


class OverlayRequest(TypedDict):
    type: Literal["overlay"]
    name: str
    shown: bool


class ExportRequest(TypedDict):
    """It is answered with the key of a download, while the file is written in the background."""

    type: Literal["export"]
    format: str
    name: str


class DownloadRequest(TypedDict):
    """Asks whether the file has been written, or has the kernel drop it."""

    type: Literal["download", "end_download"]
    key: str


class PieceRequest(TypedDict):
    type: Literal["piece"]
    key: str
    index: int


Request = (
    GestureRequest
    | PreviewRequest
    | PlainRequest
    | TravelRequest
    | SelectRequest
    | UnfoldRequest
    | TrainRequest
    | SetRequest
    | LossRequest
    | LabelsRequest
    | SyncRequest
    | WatchRequest
    | FieldsRequest
    | InheritedRequest
    | FittingRequest
    | UnitsRequest
    | TaskRequest
    | CheckpointRequest
    | CompareRequest
    | NamedCheckpointRequest
    | TeacherRequest
    | OverlayRequest
    | ExportRequest
    | DownloadRequest
    | PieceRequest
)


# The graph.


class ObjectSetting(TypedDict):
    """A setting whose value is an object, such as an initializer, a function or a wrapped layer.

    The page hands `made_from` back unread. For an object that it has chosen itself, that is the family of its class.
    """

    label: str
    settings: Settings
    is_code: bool
    made_from: Any


class TensorView(TypedDict):
    """One output of a layer in the same model."""

    path: str
    output: int


class LayerView(TypedDict):
    """`details` is a place in `ModelView.details`. `inner` is the graph of a nested model, or the inside of a block.

    A block's has no inputs or outputs. Among its layers, an input or operation is only drawn, and has no name.
    """

    path: str
    sources: list[TensorView]
    details: int
    inner: "GraphView | None"


class GraphView(TypedDict):
    """It `is_fixed` if code wires it, and no edit can: inside a block, and between a model's parts."""

    is_fixed: bool
    layers: list[LayerView]
    inputs: list[str]
    outputs: list[TensorView]


class SettingsView(TypedDict):
    """What the inspector shows of a layer. `fields` is the key in `Traits._fields` that describes the values."""

    fields: str
    is_stock: bool
    values: Settings


class DetailsView(TypedDict):
    """`settings` is a place in `ModelView.settings`. Each of `weights` is a name, a shape and a number of bytes.

    In a draft, a layer whose input is unknown has no `shapes`. Only a layer that holds sublayers has a `wiring`, which
    says whether their `sources` and `shapes` are there.
    """

    type: str
    role: Literal["input", "layer", "operation", "model"]
    frozen: bool
    calls: int
    shapes: list[ShapeView]
    flops: int | None
    weights: list[tuple[str, list[int], int]]
    wiring: BlockWiring | None
    settings: int


class ModelView(TypedDict):
    """What is alike in several layers is sent once, since a large model is mostly repetition.

    `unfolded` are the nested models and blocks that start open however large they are, as a task's backbone does.
    `widths` are by path, and not ranked. A block's take a `UnitsRequest` to find. Each of `ties` has the paths of the
    layers that have to be resized together. A draft has neither.
    """

    graph: GraphView
    unfolded: list[str]
    details: list[DetailsView]
    settings: list[SettingsView]
    widths: list[tuple[str, list[Width]]]
    ties: list[list[str]]


class ProblemView(TypedDict):
    kind: Literal["no input", "unused", "invalid"]
    text: str


class DraftView(TypedDict):
    """`problems` go by path. One that belongs to no layer is at ""."""

    model: JsonText[ModelView]
    problems: dict[str, ProblemView]


class DraftingView(TypedDict):
    """`notice` says why a gesture had to leave the draft."""

    can_redo: bool
    notice: str | None


class CatalogView(TypedDict):
    layers: list[PaletteEntry]
    initializers: list[str]
    regularizers: list[str]
    constraints: list[str]
    optimizers: list[str]
    losses: list[str]


# Edits and training.


class ReportView(TypedDict):
    title: str
    kept: list[str]
    resized: list[str]
    refitted: list[str]
    new: list[str]
    dropped: list[str]
    params_before: int
    params_after: int
    flops_before: int
    flops_after: int
    notes: list[str]
    before: dict[str, float]
    after: dict[str, float]


class EditsView(TypedDict):
    """`light` says whether previews and predictions are quick enough to be made without being asked for.

    `undo_changes` and `redo_changes` are the layers that the next undo or redo would change, rewire or remove.
    """

    params: int
    flops: int
    light: bool
    undo_changes: list[str]
    redo_changes: list[str]
    done: list[str]
    undone: list[str]
    report: ReportView | None


class TaskView(TypedDict):
    """`done` is from 0 to 1. One that has ended stays only to show its `error` or `preview`."""

    request: TaskRequest
    state: Literal["running", "cancelling", "ended"]
    done: float
    what: str
    error: str | None
    preview: ReportView | None


class LabelsView(TypedDict):
    """An output has `chosen` one of the `arrays` or none, unless that is still `open`. `problem` may be empty."""

    arrays: list[str]
    chosen: str | None
    open: bool
    problem: str


class LossView(TypedDict):
    output: str
    name: str
    labels: LabelsView | None


class HintView(TypedDict):
    """Advice, with a button that sends `request`."""

    text: str
    button: str
    request: GestureRequest | LossRequest


class SetupView(TypedDict):
    version: int
    optimizer: str
    losses: list[LossView]
    inferred: bool
    hints: list[HintView]


class ProgressView(TypedDict):
    """It is `compiling` while Keras traces a step, which may be in any `state`.

    `interrupted` says whether the `error` is only that. `data_version` changes when other data is assigned.
    """

    state: RunState
    epoch: int
    last_epoch: int
    batch: int
    batches: int | None
    seconds_left: float | None
    compiling: bool
    stopping: bool
    logs: dict[str, float]
    error: str | None
    interrupted: bool
    warnings: list[str]
    learning_rate: float | None
    scheduled: bool
    batch_size: int
    repair: bool
    has_data: bool
    data_version: str


class ColumnsView(TypedDict):
    epochs: list[int]
    columns: dict[str, list[float | None]]


class MarkView(TypedDict):
    at: float
    title: str


class CurvesView(ColumnsView):
    marks: list[MarkView]


BatchLosses = list[tuple[str, list[float], list[float | None]]]  # A name, places in epochs, and values.


# Versions and files.


class CheckpointView(TypedDict):
    """`changed_since` says whether an edit, a setting or more batches came after `metric`."""

    name: str
    title: str
    automatic: bool
    on_host: bool
    params: int
    flops: int
    epoch: float
    metric: tuple[str, float] | None
    changed_since: bool


class OverlayView(ColumnsView):
    """A checkpoint's curves. It keeps its slot, and so its look, while others come and go."""

    title: str
    slot: int


class ControlView(TypedDict):
    """It is "paused" while it waits for the editor's own training. `reached` is in fractional epochs."""

    state: RunState
    epochs: int
    reached: float
    error: str | None
    notes: list[str]


class ComparisonView(TypedDict):
    """It has lists and not dicts, since JavaScript puts keys that look like numbers first.

    The lists from `added` to `moved` are for two versions. A row of `changed` is a path, a setting and its two values.
    In `moved`, text says why there is no distance. `quality` is the metric to plot at first.
    """

    names: list[str]
    epochs: list[int]
    params: list[int]
    flops: list[int]
    metrics: list[tuple[str, list[float | None]]]
    quality: str | None
    added: list[str]
    removed: list[str]
    renamed: list[tuple[str, str]]
    changed: list[tuple[str, str, Any, Any]]
    moved: list[tuple[str, float | str]]
    notes: list[str]


class FormatView(TypedDict):
    """`suffix` ends a suggested name, also a folder's. `obstacle` says why the format cannot be written here."""

    name: str
    label: str
    suffix: str
    obstacle: str | None


class FormatsView(TypedDict):
    stem: str
    formats: list[FormatView]


class DownloadView(TypedDict):
    """`name` is that of a zip, if the format is more than one file."""

    name: str
    size: int
    pieces: int
    summary: str


# What the kernel finds by looking at the model.


class Insight(TypedDict, total=False):
    """`version` is the `SetupView.version` of the model that was looked at. `reason` says why there is nothing."""

    version: int
    reason: str | None


class PicturesInsight(Insight, total=False):
    weights: dict[str, Picture]
    gradients: dict[str, Health]


class MemoryInsight(Insight, total=False):
    live_bytes: int
    cached_bytes: int
    optimizer_bytes: int
    device: str


class ActivationsInsight(Insight, total=False):
    layers: dict[str, Picture]


class InsideView(TypedDict):
    """`activations` and `attention` are of `row`, which is one of `rows`."""

    rows: int
    row: int
    weights: list[WeightView]
    activations: Picture | None
    attention: list[AttentionView]
    health: Health | None


class InsideInsight(Insight, total=False):
    layers: dict[str, InsideView]


class OutcomeInsight(Outcome):
    version: int


class RowInsights(TypedDict, total=False):
    activations: ActivationsInsight
    inside: InsideInsight
    outcome: OutcomeInsight | Insight


class ProfileView(TypedDict):
    """What was measured of the present model, by path. It is `outdated` once the weights or the data have changed."""

    milliseconds: dict[str, float]
    importance: dict[str, float]
    notes: list[str]
    outdated: bool


# The three ways to the page.


class KeptScriptView(TypedDict):
    """`model` is its name."""

    text: str
    model: str
    edits: int


class Traits(TypedDict):
    """`config` is for the user's code, and the page does not read it. `_overlaid` has the checkpoint in each slot.

    `_lost_name` is the variable that no longer holds this editor. `_successors` has the ids of other widgets, which
    were closed since nothing reached them, each with that of the one in its place. `_kernel` is an id of the process.
    """

    config: str
    _id: str
    _kernel: str
    _model: JsonText[ModelView]
    _edits: EditsView
    _draft: DraftView | None
    _drafting: DraftingView
    _selected: list[str]
    _setup: SetupView
    _progress: ProgressView
    _curves: CurvesView
    _batches: JsonText[BatchLosses]
    _checkpoints: list[CheckpointView]
    _overlaid: list[str | None]
    _overlays: JsonText[list[OverlayView]]
    _teacher: str | None
    _control: ControlView | None
    _control_curves: ColumnsView | None
    _catalog: CatalogView
    _fields: dict[str, list[SettingField]]
    _pictures: PicturesInsight
    _memory: MemoryInsight
    _task: TaskView | None
    _profile: ProfileView | None
    _script: KeptScriptView | None
    _lost_name: str | None
    _successors: dict[str, str | None]


class Pushed(TypedDict):
    """What shows the user's rows is no trait, since a saved notebook holds every trait."""

    insights: RowInsights


class Results(TypedDict):
    """By the type of the request. The other requests have none. Bytes travel as the message's buffer."""

    preview: ReportView | None
    sync: list[str]
    fields: list[SettingField]
    inherited: Settings
    fitting: dict[str, ShapeView] | None
    units: list[Width]
    script: str
    compare: ComparisonView
    formats: FormatsView
    export: str
    download: DownloadView | None
    piece: bytes


class Reply(TypedDict):
    """`request` is the id of the one that is answered. It is null for a `config` that the page has written."""

    request: str | None
    error: str | None
    result: Any


def _by_type(requests: Any) -> dict[str, Any]:
    return {kind: each for each in get_args(requests) for kind in get_args(each.__annotations__["type"])}


GESTURES, REQUESTS = _by_type(GestureRequest), _by_type(Request)


def parse(message: Any, known: dict[str, Any] = REQUESTS) -> tuple[str, dict[str, Any]]:
    """A request's type and fields. Refuses anything that is not exactly one of those known."""
    kind = message.get("type") if isinstance(message, dict) else None
    if not isinstance(kind, str) or kind not in known:
        raise EditError("The page sent a message of no known type. Nothing has changed.")
    fields = {key: value for key, value in message.items() if key not in ("id", "type")}
    if not _has_type({**fields, "type": kind}, known[kind]):
        raise EditError(f'The page sent a malformed "{kind}" message. Nothing has changed.')
    return kind, fields


def _has_type(value: Any, wanted: Any) -> bool:
    """Which word a `Literal` holds, and what a dict of settings does, is for whoever carries the request out."""
    origin, parts = get_origin(wanted), get_args(wanted)
    if wanted == GestureRequest:  # It is parsed as a request of its own.
        return type(value) is dict
    if is_typeddict(wanted):
        fields = wanted.__annotations__
        has_keys = type(value) is dict and value.keys() == fields.keys()
        return has_keys and all(_has_type(value[key], fields[key]) for key in fields)
    if origin is UnionType:
        return any(_has_type(value, part) for part in parts)
    if origin is list:
        return type(value) is list and all(_has_type(item, *parts) for item in value)
    return type(value) is (str if origin is Literal else origin or wanted)
