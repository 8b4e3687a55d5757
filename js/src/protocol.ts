/** What passes between kernel and page. `regraft/widget/messages.py` and `snapshots.py` are the other side. */

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };
export type Settings = Record<string, Json>;

export type Request =
  | { type: "sync" }
  | { type: "select"; names: string[] }
  | { type: "insert"; class_name: string; settings: Settings; after: string; before: string | null }
  | { type: "remove"; names: string[] }
  | { type: "update"; name: string; settings: Settings }
  | { type: "undo" }
  | { type: "redo" }
  | { type: "train"; epochs: number }
  | { type: "pause" }
  | { type: "resume" }
  | { type: "stop" };

export interface Reply {
  request: string | null;
  error: string | null;
}

export interface LayerEntry {
  class_name: string;
  name?: string;
  config: Settings;
  inbound_nodes?: Json;
}

export interface ModelConfig {
  config: { layers: LayerEntry[]; output_layers?: Json };
}

export type Shape = (number | null)[];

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
}

export interface Details {
  layers: { name: string; shapes: Shape[]; params: number }[];
  params: number;
  undo: string | null;
  redo: string | null;
  report: Report | null;
  setup: string;
}

export interface Progress {
  state: "idle" | "training" | "paused";
  epoch: number;
  last_epoch: number;
  batch: number;
  batches: number | null;
  logs: Record<string, number>;
  error: string | null;
  warnings: string[];
}

export interface Curves {
  columns: Record<string, (number | null)[]>;
  marks: { epochs_before: number; title: string }[];
}

export interface Traits {
  config: ModelConfig;
  _details: Details;
  _selected: string[];
  _progress: Progress;
  _curves: Curves;
  _palette: Record<string, Settings>;
}
