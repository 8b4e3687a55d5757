// Generated from regraft/widget/messages.py by js/generate_types.py. Do not edit.

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };

/** JSON text that holds a `Value`. */
export type JsonText<Value> = string & { readonly holds: Value };

export type ClassFamily = "layers" | "initializers" | "regularizers" | "constraints" | "optimizers" | "losses";

export type Settings = Record<string, Json>;

export type ShapeView = Array<number | null>;

export type Joining = "also" | "instead" | "Add" | "Concatenate";

export type PictureMode = "weights" | "activations" | "gradients" | "nothing";

export type BlockWiring = "unasked" | "known" | "unknown";

export type RunState = "idle" | "training" | "paused";

export type GestureRequest = InsertRequest | PlaceRequest | ReplaceRequest | UpdateRequest | RenameRequest | LayersRequest | WireRequest | UnwireRequest | OutputRequest;

export type TaskRequest = ShrinkRequest | ProfileRequest;

export type Request = InsertRequest | PlaceRequest | ReplaceRequest | UpdateRequest | RenameRequest | LayersRequest | WireRequest | UnwireRequest | OutputRequest | PreviewRequest | PlainRequest | TravelRequest | SelectRequest | UnfoldRequest | TrainRequest | SetRequest | LossRequest | LabelsRequest | SyncRequest | WatchRequest | FieldsRequest | InheritedRequest | FittingRequest | UnitsRequest | ShrinkRequest | ProfileRequest | CheckpointRequest | CompareRequest | NamedCheckpointRequest | TeacherRequest | OverlayRequest | ExportRequest | DownloadRequest | PieceRequest;

export type BatchLosses = Array<[string, Array<number>, Array<number | null>]>;

/** With several layers in `after`, each gets a new layer of its own. */
export type InsertRequest = {
  type: "insert";
  class_name: string;
  settings: Settings;
  after: string | Array<string>;
  before: string | null;
};

/** Adds a layer that is on no wire. */
export type PlaceRequest = {
  type: "place";
  class_name: string;
  settings: Settings;
  source: string | null;
};

export type ReplaceRequest = {
  type: "replace";
  class_name: string;
  settings: Settings;
  name: string | Array<string>;
};

export type UpdateRequest = {
  type: "update";
  name: string | Array<string>;
  settings: Settings;
};

export type RenameRequest = {
  type: "rename";
  name: string;
  to: string;
};

export type LayersRequest = {
  type: "remove" | "duplicate" | "freeze" | "unfreeze" | "reset";
  names: Array<string>;
};

/** `how` says what becomes of an input that the target has already. */
export type WireRequest = {
  type: "wire";
  source: string;
  target: string;
  how: Joining;
};

/** With no `target`, the source stops being an output. */
export type UnwireRequest = {
  type: "unwire";
  source: string;
  target: string | null;
};

export type OutputRequest = {
  type: "output";
  name: string;
  instead: string | null;
};

export type PreviewRequest = {
  type: "preview";
  gesture: GestureRequest;
};

export type PlainRequest = {
  type: "apply" | "discard" | "undo" | "redo" | "pause" | "resume" | "stop" | "script" | "stop_control" | "remove_control" | "formats" | "cancel" | "left";
};

/** Undoes or redoes until that many edits are in force. */
export type TravelRequest = {
  type: "travel";
  to: number;
};

export type SelectRequest = {
  type: "select";
  names: Array<string>;
};

/** Names the blocks that are open, whose wires the page then gets. */
export type UnfoldRequest = {
  type: "unfold";
  names: Array<string>;
};

export type TrainRequest = {
  type: "train" | "step" | "control";
  epochs: number;
};

export type SetRequest = {
  type: "set";
  name: string;
  value: boolean | number | string;
};

export type LossRequest = {
  type: "loss";
  class_name: string;
  output: number;
};

export type LabelsRequest = {
  type: "labels";
  output: number;
  array: string | null;
};

/**
 * Asks for what may have been lost. The answers to the `awaited` requests come again.
 *
 * Its result lists those of them that never arrived.
 */
export type SyncRequest = {
  type: "sync";
  awaited: Array<string>;
};

/** What one view shows: `mode` on the layers at `paths`, one layer in full, and the outcome of one output. */
export type Watch = {
  mode: PictureMode;
  paths: Array<string>;
  inside: string | null;
  row: number;
  outcome: number | null;
};

export type WatchRequest = {
  type: "watch";
  view: string;
  watch: Watch | null;
};

export type FieldsRequest = {
  type: "fields";
  family: ClassFamily;
  class_name: string;
};

/** Asks for the settings with which a layer of that class starts in the place of the named one. */
export type InheritedRequest = {
  type: "inherited";
  class_name: string;
  name: string;
};

/** Asks which layers make sense after these, and the shape that each gives. */
export type FittingRequest = {
  type: "fitting";
  sources: Array<string>;
};

/** Asks by which widths a layer can be narrowed, and how much each of their units matters. */
export type UnitsRequest = {
  type: "units";
  name: string;
};

/** Brings the parameters or FLOPs to that fraction of what they are, or multiplies the widths by it. */
export type ShrinkRequest = {
  type: "shrink";
  of: "params" | "flops" | "widths";
  fraction: number;
  only: Array<string> | null;
  multiple_of: number;
  preview: boolean;
};

export type ProfileRequest = {
  type: "profile";
};

/** With no name, it takes an unnamed checkpoint. */
export type CheckpointRequest = {
  type: "checkpoint";
  name: string | null;
};

/** Compares these checkpoints and the present. No name stands for the control run. */
export type CompareRequest = {
  type: "compare";
  names: Array<string | null>;
};

export type NamedCheckpointRequest = {
  type: "rewind" | "forget";
  name: string;
};

/** Names the checkpoint from which the runs that the page starts are to learn as well. */
export type TeacherRequest = {
  type: "teacher";
  name: string | null;
};

export type OverlayRequest = {
  type: "overlay";
  name: string;
  shown: boolean;
};

/** It is answered with the key of a download, while the file is written in the background. */
export type ExportRequest = {
  type: "export";
  format: string;
  name: string;
};

/** Asks whether the file has been written, or has the kernel drop it. */
export type DownloadRequest = {
  type: "download" | "end_download";
  key: string;
};

export type PieceRequest = {
  type: "piece";
  key: string;
  index: number;
};

/**
 * A setting whose value is an object, such as an initializer, a function or a wrapped layer.
 *
 * The page hands `made_from` back unread. For an object that it has chosen itself, that is the family of its class.
 */
export type ObjectSetting = {
  label: string;
  settings: Settings;
  is_code: boolean;
  made_from: Json;
};

/** One output of a layer in the same model. */
export type TensorView = {
  path: string;
  output: number;
};

/**
 * `details` is a place in `ModelView.details`. `inner` is the graph of a nested model, or the inside of a block.
 *
 * A block's has no inputs or outputs. Among its layers, an input or operation is only drawn, and has no name.
 */
export type LayerView = {
  path: string;
  sources: Array<TensorView>;
  details: number;
  inner: GraphView | null;
};

/** It `is_fixed` if code wires it, and no edit can: inside a block, and between a model's parts. */
export type GraphView = {
  is_fixed: boolean;
  layers: Array<LayerView>;
  inputs: Array<string>;
  outputs: Array<TensorView>;
};

/** What the inspector shows of a layer. `fields` is the key in `Traits._fields` that describes the values. */
export type SettingsView = {
  fields: string;
  is_stock: boolean;
  values: Settings;
};

/**
 * `settings` is a place in `ModelView.settings`. Each of `weights` is a name, a shape and a number of bytes.
 *
 * In a draft, a layer whose input is unknown has no `shapes`. Only a layer that holds sublayers has a `wiring`, which
 * says whether their `sources` and `shapes` are there.
 */
export type DetailsView = {
  type: string;
  role: "input" | "layer" | "operation" | "model";
  frozen: boolean;
  calls: number;
  shapes: Array<ShapeView>;
  flops: number | null;
  weights: Array<[string, Array<number>, number]>;
  wiring: BlockWiring | null;
  settings: number;
};

/**
 * What is alike in several layers is sent once, since a large model is mostly repetition.
 *
 * `unfolded` are the nested models and blocks that start open however large they are, as a task's backbone does.
 * `widths` are by path, and not ranked. A block's take a `UnitsRequest` to find. Each of `ties` has the paths of the
 * layers that have to be resized together. A draft has neither.
 */
export type ModelView = {
  graph: GraphView;
  unfolded: Array<string>;
  details: Array<DetailsView>;
  settings: Array<SettingsView>;
  widths: Array<[string, Array<Width>]>;
  ties: Array<Array<string>>;
};

export type ProblemView = {
  kind: "no input" | "unused" | "invalid";
  text: string;
};

/** `problems` go by path. One that belongs to no layer is at "". */
export type DraftView = {
  model: JsonText<ModelView>;
  problems: Record<string, ProblemView>;
};

/** `notice` says why a gesture had to leave the draft. */
export type DraftingView = {
  can_redo: boolean;
  notice: string | null;
};

export type CatalogView = {
  layers: Array<PaletteEntry>;
  initializers: Array<string>;
  regularizers: Array<string>;
  constraints: Array<string>;
  optimizers: Array<string>;
  losses: Array<string>;
};

export type ReportView = {
  title: string;
  kept: Array<string>;
  resized: Array<string>;
  refitted: Array<string>;
  new: Array<string>;
  dropped: Array<string>;
  params_before: number;
  params_after: number;
  flops_before: number;
  flops_after: number;
  notes: Array<string>;
  before: Record<string, number>;
  after: Record<string, number>;
};

/**
 * `light` says whether previews and predictions are quick enough to be made without being asked for.
 *
 * `undo_changes` and `redo_changes` are the layers that the next undo or redo would change, rewire or remove.
 */
export type EditsView = {
  params: number;
  flops: number;
  light: boolean;
  undo_changes: Array<string>;
  redo_changes: Array<string>;
  done: Array<string>;
  undone: Array<string>;
  report: ReportView | null;
};

/** `done` is from 0 to 1. One that has ended stays only to show its `error` or `preview`. */
export type TaskView = {
  request: TaskRequest;
  state: "running" | "cancelling" | "ended";
  done: number;
  what: string;
  error: string | null;
  preview: ReportView | null;
};

/** An output has `chosen` one of the `arrays` or none, unless that is still `open`. `problem` may be empty. */
export type LabelsView = {
  arrays: Array<string>;
  chosen: string | null;
  open: boolean;
  problem: string;
};

export type LossView = {
  output: string;
  name: string;
  labels: LabelsView | null;
};

/** Advice, with a button that sends `request`. */
export type HintView = {
  text: string;
  button: string;
  request: InsertRequest | PlaceRequest | ReplaceRequest | UpdateRequest | RenameRequest | LayersRequest | WireRequest | UnwireRequest | OutputRequest | LossRequest;
};

export type SetupView = {
  version: number;
  optimizer: string;
  losses: Array<LossView>;
  inferred: boolean;
  hints: Array<HintView>;
};

/**
 * It is `compiling` while Keras traces a step, which may be in any `state`.
 *
 * `interrupted` says whether the `error` is only that. `data_version` changes when other data is assigned.
 */
export type ProgressView = {
  state: RunState;
  epoch: number;
  last_epoch: number;
  batch: number;
  batches: number | null;
  seconds_left: number | null;
  compiling: boolean;
  stopping: boolean;
  logs: Record<string, number>;
  error: string | null;
  interrupted: boolean;
  warnings: Array<string>;
  learning_rate: number | null;
  scheduled: boolean;
  batch_size: number;
  repair: boolean;
  has_data: boolean;
  data_version: string;
};

export type ColumnsView = {
  epochs: Array<number>;
  columns: Record<string, Array<number | null>>;
};

export type MarkView = {
  at: number;
  title: string;
};

export type CurvesView = {
  epochs: Array<number>;
  columns: Record<string, Array<number | null>>;
  marks: Array<MarkView>;
};

/** `changed_since` says whether an edit, a setting or more batches came after `metric`. */
export type CheckpointView = {
  name: string;
  title: string;
  automatic: boolean;
  on_host: boolean;
  params: number;
  flops: number;
  epoch: number;
  metric: [string, number] | null;
  changed_since: boolean;
};

/** A checkpoint's curves. It keeps its slot, and so its look, while others come and go. */
export type OverlayView = {
  epochs: Array<number>;
  columns: Record<string, Array<number | null>>;
  title: string;
  slot: number;
};

/** It is "paused" while it waits for the editor's own training. `reached` is in fractional epochs. */
export type ControlView = {
  state: RunState;
  epochs: number;
  reached: number;
  error: string | null;
  notes: Array<string>;
};

/**
 * It has lists and not dicts, since JavaScript puts keys that look like numbers first.
 *
 * The lists from `added` to `moved` are for two versions. A row of `changed` is a path, a setting and its two values.
 * In `moved`, text says why there is no distance. `quality` is the metric to plot at first.
 */
export type ComparisonView = {
  names: Array<string>;
  epochs: Array<number>;
  params: Array<number>;
  flops: Array<number>;
  metrics: Array<[string, Array<number | null>]>;
  quality: string | null;
  added: Array<string>;
  removed: Array<string>;
  renamed: Array<[string, string]>;
  changed: Array<[string, string, Json, Json]>;
  moved: Array<[string, number | string]>;
  notes: Array<string>;
};

/** `suffix` ends a suggested name, also a folder's. `obstacle` says why the format cannot be written here. */
export type FormatView = {
  name: string;
  label: string;
  suffix: string;
  obstacle: string | null;
};

export type FormatsView = {
  stem: string;
  formats: Array<FormatView>;
};

/** `name` is that of a zip, if the format is more than one file. */
export type DownloadView = {
  name: string;
  size: number;
  pieces: number;
  summary: string;
};

/** `version` is the `SetupView.version` of the model that was looked at. `reason` says why there is nothing. */
export type Insight = {
  version?: number;
  reason?: string | null;
};

export type PicturesInsight = {
  version?: number;
  reason?: string | null;
  weights?: Record<string, Picture>;
  gradients?: Record<string, Health>;
};

export type MemoryInsight = {
  version?: number;
  reason?: string | null;
  live_bytes?: number;
  cached_bytes?: number;
  optimizer_bytes?: number;
  device?: string;
};

export type ActivationsInsight = {
  version?: number;
  reason?: string | null;
  layers?: Record<string, Picture>;
};

/** `activations` and `attention` are of `row`, which is one of `rows`. */
export type InsideView = {
  rows: number;
  row: number;
  weights: Array<WeightView>;
  activations: Picture | null;
  attention: Array<AttentionView>;
  health: Health | null;
};

export type InsideInsight = {
  version?: number;
  reason?: string | null;
  layers?: Record<string, InsideView>;
};

export type OutcomeInsight = {
  outputs: Array<string>;
  output: number;
  rows: number;
  source: string;
  reason: string | null;
  boundary: Boundary | null;
  confusion: Confusion | null;
  samples: Array<Example>;
  scatter: Scatter | null;
  side_by_side: SideBySide | null;
  text: Text | null;
  version: number;
};

export type RowInsights = {
  activations?: ActivationsInsight;
  inside?: InsideInsight;
  outcome?: OutcomeInsight | Insight;
};

/** What was measured of the present model, by path. It is `outdated` once the weights or the data have changed. */
export type ProfileView = {
  milliseconds: Record<string, number>;
  importance: Record<string, number>;
  notes: Array<string>;
  outdated: boolean;
};

/** `model` is its name. */
export type KeptScriptView = {
  text: string;
  model: string;
  edits: number;
};

/**
 * `config` is for the user's code, and the page does not read it. `_overlaid` has the checkpoint in each slot.
 *
 * `_lost_name` is the variable that no longer holds this editor. `_successors` has the ids of other widgets, which
 * were closed since nothing reached them, each with that of the one in its place. `_kernel` is an id of the process.
 */
export type Traits = {
  config: string;
  _id: string;
  _kernel: string;
  _model: JsonText<ModelView>;
  _edits: EditsView;
  _draft: DraftView | null;
  _drafting: DraftingView;
  _selected: Array<string>;
  _setup: SetupView;
  _progress: ProgressView;
  _curves: CurvesView;
  _batches: JsonText<BatchLosses>;
  _checkpoints: Array<CheckpointView>;
  _overlaid: Array<string | null>;
  _overlays: JsonText<Array<OverlayView>>;
  _teacher: string | null;
  _control: ControlView | null;
  _control_curves: ColumnsView | null;
  _catalog: CatalogView;
  _fields: Record<string, Array<SettingField>>;
  _pictures: PicturesInsight;
  _memory: MemoryInsight;
  _task: TaskView | null;
  _profile: ProfileView | null;
  _script: KeptScriptView | null;
  _lost_name: string | null;
  _successors: Record<string, string | null>;
};

/** What shows the user's rows is no trait, since a saved notebook holds every trait. */
export type Pushed = {
  insights: RowInsights;
};

/** By the type of the request. The other requests have none. Bytes travel as the message's buffer. */
export type Results = {
  preview: ReportView | null;
  sync: Array<string>;
  fields: Array<SettingField>;
  inherited: Settings;
  fitting: Record<string, ShapeView> | null;
  units: Array<Width>;
  script: string;
  compare: ComparisonView;
  formats: FormatsView;
  export: string;
  download: DownloadView | null;
  piece: BufferSource;
};

/** `request` is the id of the one that is answered. It is null for a `config` that the page has written. */
export type Reply = {
  request: string | null;
  error: string | null;
  result: Json;
};

/**
 * A setting that may be any multiple of `step`.
 *
 * `shares` has one for each unit, in the order in which a narrowing keeps them. It is empty if they are not ranked.
 */
export type Width = {
  setting: string;
  size: number;
  step: number;
  shares: Array<number>;
};

export type PaletteEntry = {
  name: string;
  group: string;
  summary: string;
  merges: boolean;
};

/**
 * With one channel, byte 0 is no cell, and 1 to 255 run from `low` to `high`. With three it is plain RGB.
 *
 * If it `marks_zeros`, the byte for zero stands only for exact zeros, which are drawn in a colour of their own.
 */
export type Picture = {
  width: number;
  height: number;
  channels: number;
  data: string;
  low: number;
  high: number;
  caption: string;
  marks_zeros: boolean;
};

export type Health = {
  gradient_norm: number | null;
  dead_share: number | null;
};

export type WeightView = {
  histogram: Histogram | null;
  mean: number | null;
  std: number | null;
  name: string;
  shape: Array<number>;
  picture: Picture | null;
};

/** In a head's map, each row is a query and each column a key. Their tokens are given where they are known. */
export type AttentionView = {
  path: string;
  heads: Array<Picture>;
  queries: Array<string> | null;
  keys: Array<string> | null;
  note: string;
};

export type Boundary = {
  picture: Picture;
  classes: number;
  labels: string | null;
  x: Array<number>;
  y: Array<number>;
  points: Array<Array<number>>;
};

/** `totals` are of each true class, and so include what was predicted as a class that is not shown. */
export type Confusion = {
  classes: Array<number>;
  counts: Array<Array<number>>;
  totals: Array<number>;
  total_classes: number;
  accuracy: number;
};

export type Example = {
  row: number;
  picture: Picture | null;
  label: number;
  predicted: number;
  confidence: number | null;
};

export type Scatter = {
  true: Array<number>;
  predicted: Array<number>;
};

/** All targets and outputs are on one scale. `classes` are those in the masks, and None for values. */
export type SideBySide = {
  rows: Array<PicturedRow>;
  classes: Array<number> | null;
};

/** `classes` are the tokens of the confusion matrix. `note` says why there is no continuation. */
export type Text = {
  rows: Array<TextRow>;
  classes: Array<string>;
  has_words: boolean;
  note: string | null;
};

export type SettingField = {
  name: string;
  help: string;
  control: "integer" | "number" | "boolean" | "text" | "tuple" | "choice" | "object" | "value";
  start: Json;
  required: boolean;
  nullable: boolean;
  common: boolean;
  choices?: Array<string>;
  length?: number | null;
  family?: ClassFamily;
};

export type Histogram = {
  low: number;
  high: number;
  counts: Array<number>;
};

/** A picture that is one cell high is of a vector. In that of a mask, a byte is a class plus 1, or 0 for none. */
export type PicturedRow = {
  row: number;
  input: Picture | null;
  target: Picture | null;
  output: Picture;
};

/** `input`, `target`, `predicted` and `wrong` go position by position. `context` is what does not. */
export type TextRow = {
  row: number;
  context: Array<string>;
  input: Array<string>;
  target: Array<string>;
  predicted: Array<string>;
  wrong: Array<boolean>;
  prompt: string | null;
  continuation: string | null;
};
