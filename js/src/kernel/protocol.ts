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
  | { type: "fitting"; sources: string[] }
  | { type: "script" };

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
  hints: { text: string; button: string; request: Request }[];
}

export interface Progress {
  state: "idle" | "training" | "paused";
  epoch: number;
  last_epoch: number;
  batch: number;
  batches: number | null;
  seconds_left: number | null;
  logs: Record<string, number>;
  error: string | null;
  warnings: string[];
  learning_rate: number | null;
  scheduled: boolean;
  batch_size: number;
  repair: boolean;
  has_data: boolean;
}

export interface Curves {
  epochs: number[];
  columns: Record<string, (number | null)[]>;
  marks: { at: number; title: string }[];
}

export interface Entry {
  name: string;
  group: string;
  summary: string;
  merges: boolean;
}

export type Catalog = { layers: Entry[] } & Record<Exclude<Family, "layers">, string[]>;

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
  confusion: { classes: number[]; counts: number[][]; total_classes: number; accuracy: number } | null;
  samples: { row: number; picture: Picture | null; label: number; predicted: number; confidence: number | null }[];
  scatter: { true: number[]; predicted: number[] } | null;
}

/** Something that the kernel has looked at, with the `Setup.version` of the model that it saw. */
export type Sight<Seen> = Partial<Seen & { version: number; reason: string | null }>;

/** Those that are text hold JSON: a `ModelConfig`, `Facts` by path, and the batches' places and losses. */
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
  _catalog: Catalog;
  _fields: Record<string, Field[]>;
  _pictures: Sight<{
    weights: Record<string, Picture>;
    activations: Record<string, Picture>;
    gradients: Record<string, Health>;
  }>;
  _inside: Sight<{
    layers: Record<string, { rows: number; weights: Weight[]; activations: Picture | null; health: Health | null }>;
  }>;
  _outcome: Sight<Outcome>;
  _memory: Sight<{ live_bytes: number; cached_bytes: number; optimizer_bytes: number; device: string }>;
}
