/** What passes between kernel and page. `regraft/widget/messages.py` and `snapshots.py` are the other side. */

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };
export type Settings = Record<string, Json>;

/** How a new wire joins a layer that has an input already. */
export type Joining = "also" | "instead" | "Add" | "Concatenate";
/** What the layers on the graph show. */
export type Mode = "weights" | "activations" | "gradients" | "nothing";
export type Family = "layers" | "initializers" | "regularizers" | "constraints" | "optimizers" | "losses";

export type Gesture =
  | { type: "insert"; class_name: string; settings: Settings; after: string; before: string | null }
  | { type: "place"; class_name: string; settings: Settings; source: string | null }
  | { type: "replace"; class_name: string; settings: Settings; name: string }
  | { type: "update"; name: string; settings: Settings }
  | { type: "rename"; name: string; to: string }
  | { type: "remove"; names: string[] }
  | { type: "duplicate"; names: string[] }
  | { type: "freeze"; names: string[] }
  | { type: "unfreeze"; names: string[] }
  | { type: "reset"; names: string[] }
  | { type: "wire"; source: string; target: string; how: Joining }
  | { type: "unwire"; source: string; target: string | null }
  | { type: "output"; name: string; instead: string | null };

export type Request =
  | Gesture
  | { type: "preview"; gesture: Gesture }
  | { type: "apply" }
  | { type: "discard" }
  | { type: "undo" }
  | { type: "redo" }
  | { type: "travel"; to: number }
  | { type: "select"; names: string[] }
  | { type: "train"; epochs: number }
  | { type: "step"; epochs: number }
  | { type: "pause" }
  | { type: "resume" }
  | { type: "stop" }
  | { type: "set"; name: string; value: boolean | number | string }
  | { type: "loss"; class_name: string; output: number }
  | { type: "sync"; awaited: string[] }
  | { type: "watch"; view: string; watch: Watch | null }
  | { type: "fields"; family: Family; class_name: string }
  | { type: "inherited"; class_name: string; name: string }
  | { type: "fitting"; sources: string[] }
  | { type: "script" }
  | { type: "checkpoint"; name: string | null }
  | { type: "rewind"; name: string }
  | { type: "forget"; name: string }
  | { type: "overlay"; name: string; shown: boolean }
  | { type: "compare"; name: string | null }
  | { type: "control"; epochs: number }
  | { type: "stop_control" }
  | { type: "remove_control" }
  | { type: "formats" }
  | { type: "export"; format: string; name: string; replace: boolean };

export interface Watch {
  mode: Mode;
  paths: string[];
  inside: string | null;
  row: number;
  outcome: number | null;
}

export interface Reply<Result = unknown> {
  request: string | null;
  error: string | null;
  result: Result | null;
}

export interface LayerEntry {
  class_name: string;
  module?: string | null;
  name?: string;
  config: Settings;
  inbound_nodes?: Json;
}

export interface ModelConfig {
  config: { layers: LayerEntry[]; input_layers?: Json; output_layers?: Json };
}

export type Shape = (number | null)[];

export interface Facts {
  shapes: Shape[];
  flops: number | null;
  weights: [name: string, shape: number[], bytes: number][];
}

export interface Report {
  title: string;
  kept: string[];
  resized: string[];
  refitted: string[];
  new: string[];
  dropped: string[];
  params_before: number;
  params_after: number;
  notes: string[];
  before: Record<string, number>;
  after: Record<string, number>;
}

export interface Edits {
  params: number;
  /** Whether previews and predictions are quick enough to be made without being asked for. */
  light: boolean;
  done: string[];
  undone: string[];
  report: Report | null;
}

export interface Draft {
  config: string;
  facts: string;
  troubles: Record<string, string>;
}

export interface Setup {
  version: number;
  optimizer: string;
  losses: { output: string; name: string }[];
  inferred: boolean;
  hints: { text: string; button: string; request: Gesture | Extract<Request, { type: "loss" }> }[];
}

export interface Progress {
  state: "idle" | "training" | "paused";
  epoch: number;
  last_epoch: number;
  batch: number;
  batches: number | null;
  seconds_left: number | null;
  /** Whether a model is in its first steps, in which Keras traces it. Edits and Stop wait for that. */
  preparing: boolean;
  stopping: boolean;
  logs: Record<string, number>;
  error: string | null;
  warnings: string[];
  learning_rate: number | null;
  scheduled: boolean;
  batch_size: number;
  repair: boolean;
  has_data: boolean;
  /** Changes when other training or validation data is assigned. */
  data_version: string;
}

export interface Columns {
  epochs: number[];
  columns: Record<string, (number | null)[]>;
}

export interface Curves extends Columns {
  marks: { at: number; title: string }[];
}

export interface Checkpoint {
  name: string;
  title: string;
  automatic: boolean;
  on_host: boolean;
  params: number;
  epoch: number;
  metric: [name: string, value: number] | null;
  /** Whether an edit, a setting or more batches came after that metric. */
  changed_since: boolean;
}

/** A checkpoint's curves. It keeps its slot, and so its look, while others come and go. */
export interface Overlay extends Columns {
  title: string;
  slot: number;
}

export interface Control {
  /** It is "paused" while it waits for the editor's own training. */
  state: Progress["state"];
  epochs: number;
  /** In fractional epochs. */
  reached: number;
  error: string | null;
  notes: string[];
}

type Pair<Value> = [Value, Value];

export interface Comparison {
  names: Pair<string>;
  epochs: Pair<number>;
  params: Pair<number>;
  metrics: [name: string, ...Pair<number | null>][];
  added: string[];
  removed: string[];
  renamed: Pair<string>[];
  changed: [path: string, setting: string, ...Pair<Json>][];
  /** Text says why there is no distance. */
  moved: [path: string, distance: number | string][];
  notes: string[];
}

export interface Format {
  name: string;
  label: string;
  /** How a suggested name ends, also for a folder. */
  suffix: string;
  folder: boolean;
  /** Why it cannot be written here. */
  obstacle: string | null;
}

export interface Formats {
  folder: string;
  stem: string;
  formats: Format[];
}

/** It is not written if the name is taken and the request did not say to replace. */
export interface Written {
  name: string;
  path: string;
  written: boolean;
}

export interface Entry {
  name: string;
  group: string;
  summary: string;
  merges: boolean;
}

type Catalog = { layers: Entry[] } & Record<Exclude<Family, "layers">, string[]>;

export interface Field {
  name: string;
  help: string;
  control: "integer" | "number" | "boolean" | "text" | "tuple" | "choice" | "object" | "value";
  start: Json;
  required: boolean;
  nullable: boolean;
  common: boolean;
  choices?: Json[];
  length?: number | null;
  family?: Family;
}

/** With one channel, byte 0 is no cell, and the others run from `low` to `high`. */
export interface Picture {
  width: number;
  height: number;
  channels: 1 | 3;
  data: string;
  low: number;
  high: number;
  caption: string;
}

export interface Health {
  gradient_norm: number | null;
  dead_share: number | null;
}

export interface Weight {
  name: string;
  shape: number[];
  picture: Picture | null;
  histogram: { low: number; high: number; counts: number[] } | null;
  mean: number | null;
  std: number | null;
}

export interface Boundary {
  picture: Picture;
  classes: number;
  labels: string | null;
  x: [number, number];
  y: [number, number];
  points: [number, number, number][];
}

export interface Outcome {
  outputs: string[];
  output: number;
  rows: number;
  source: string;
  boundary: Boundary | null;
  confusion: {
    classes: number[];
    counts: number[][];
    totals: number[];
    total_classes: number;
    accuracy: number;
  } | null;
  samples: { row: number; picture: Picture | null; label: number; predicted: number; confidence: number | null }[];
  scatter: { true: number[]; predicted: number[] } | null;
}

/** Something that the kernel has looked at, with the `Setup.version` of the model that it saw. */
type Sight<Seen> = Partial<Seen & { version: number; reason: string | null }>;

interface Inside {
  rows: number;
  /** The one that `activations` is of. */
  row: number;
  weights: Weight[];
  activations: Picture | null;
  health: Health | null;
}

/** What is seen of the user's rows. It comes in messages, since a saved notebook holds every trait. */
export interface Sights {
  activations: Sight<{ layers: Record<string, Picture> }>;
  inside: Sight<{ layers: Record<string, Inside> }>;
  outcome: Sight<Outcome>;
}

/** Those that are text hold JSON: a `ModelConfig`, `Facts` by path, the batches' places and losses, and `Overlay`s. */
export interface Traits {
  config: string;
  _id: string;
  _facts: string;
  _edits: Edits;
  _draft: Draft | null;
  _drafting: { can_redo: boolean; notice: string | null };
  _selected: string[];
  _setup: Setup;
  _progress: Progress;
  _curves: Curves;
  _batches: string;
  _checkpoints: Checkpoint[];
  /** The checkpoint in each slot. */
  _overlaid: (string | null)[];
  _overlays: string;
  _control: Control | null;
  _control_curves: Columns | null;
  _catalog: Catalog;
  _fields: Record<string, Field[]>;
  _pictures: Sight<{
    weights: Record<string, Picture>;
    gradients: Record<string, Health>;
  }>;
  _memory: Sight<{ live_bytes: number; cached_bytes: number; optimizer_bytes: number; device: string }>;
}
