/** From a Keras config to the layers and links that are drawn. */

import type { Details, Json, ModelConfig, Report, Settings, Shape } from "./protocol";

export interface Layer {
  name: string;
  type: string;
  settings: Settings;
  shapes: Shape[];
  params: number;
}

/** `to` is null where the link is an output of the model. */
export interface Link {
  from: string;
  to: string | null;
}

export interface Graph {
  layers: Layer[];
  links: Link[];
}

export function readGraph(model: ModelConfig, details: Details): Graph {
  const known = new Map(details.layers.map((layer) => [layer.name, layer]));
  const { layers: entries, output_layers: outputs } = model.config;
  const layers = entries.map((entry) => {
    const name = entry.name ?? String(entry.config.name);
    const { shapes = [], params = 0 } = known.get(name) ?? {};
    return { name, type: entry.class_name, settings: entry.config, shapes, params };
  });
  if (outputs === undefined) {
    return { layers, links: layers.map(({ name }, index) => ({ from: name, to: layers[index + 1]?.name ?? null })) };
  }
  const into = (to: string | null, sources: string[]) => [...new Set(sources)].map((from) => ({ from, to }));
  const links = layers.flatMap(({ name }, index) => into(name, tensorsIn(entries[index]?.inbound_nodes ?? null)));
  return { layers, links: [...links, ...into(null, portsIn(outputs))] };
}

function tensorsIn(part: Json): string[] {
  if (part === null || typeof part !== "object") return [];
  if (!Array.isArray(part) && Array.isArray(part.keras_history)) return [String(part.keras_history[0])];
  return Object.values(part).flatMap(tensorsIn);
}

function portsIn(part: Json): string[] {
  if (part === null || typeof part !== "object") return [];
  return Array.isArray(part) && typeof part[0] === "string" ? [part[0]] : Object.values(part).flatMap(portsIn);
}

export type Fate = "kept" | "resized" | "refitted" | "new" | "partly new";

/** What the last edit did to each layer that has weights: the most that it did to any of them. */
export function fatesOf(report: Report | null): Map<string, Fate> {
  const fates = new Map<string, Fate>();
  const layerOf = (path: string) => path.slice(0, path.indexOf("/"));
  for (const fate of ["kept", "resized", "refitted"] as const) {
    for (const path of report?.[fate] ?? []) fates.set(layerOf(path), fate);
  }
  for (const name of new Set(report?.new.map(layerOf))) fates.set(name, fates.has(name) ? "partly new" : "new");
  return fates;
}
