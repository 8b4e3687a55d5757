/** From a Keras config to layers and the wires between them. */

import type { Facts, Json, LayerEntry, ModelConfig, Settings } from "../kernel/protocol";

/** One output of a layer in the same model. A ghost is not drawn, and only keeps a layer in its place. */
interface Source {
  path: string;
  output: number;
  ghost?: boolean;
}

export interface Layer extends Facts {
  path: string;
  name: string;
  type: string;
  isInput: boolean;
  isOperation: boolean;
  /** Where its settings are described, in `Traits._fields`. */
  kind: string;
  settings: Settings;
  /** The sizes of its output between batch and channels, such as an image's. */
  extent: string | null;
  /** How often the model calls it. */
  calls: number;
  params: number;
  bytes: number;
  sources: Source[];
  inner: Graph | null;
}

export interface Graph {
  layers: Layer[];
  inputs: string[];
  outputs: Source[];
}

/** `from` and `to` are the innermost layers at its ends, `after` and `before` what an edit calls them. */
export interface Wire {
  from: string;
  to: string;
  after: string;
  /** Null where the wire is an output of the model. */
  before: string | null;
  ghost: boolean;
}

export const outputId = (path: string) => `/output/${path}`;
export const parentOf = (path: string) => path.slice(0, Math.max(0, path.lastIndexOf("/")));

export function readGraph(model: ModelConfig, facts: Record<string, Facts>, prefix = ""): Graph {
  const { layers: entries, input_layers: inputs, output_layers: outputs } = model.config;
  const paths = entries.map((entry) => prefix + (entry.name ?? String(entry.config.name)));
  const sourceOf = ([name, , output]: Json[]): Source => ({ path: prefix + name, output: Number(output) });
  const chained = (end: number): Source[] =>
    paths.slice(Math.max(0, end - 1), end).map((path) => ({ path, output: 0 }));
  const layers = entries.map((entry, index) => {
    const sources = outputs === undefined ? chained(index) : tensorsIn(entry.inbound_nodes ?? null).map(sourceOf);
    return readLayer(entry, paths[index] ?? "", prefix, sources, facts);
  });
  if (outputs === undefined) return { layers, inputs: paths.slice(0, 1), outputs: chained(paths.length) };
  const inputPaths = portsIn(inputs ?? null).map((port) => sourceOf(port).path);
  return { layers, inputs: inputPaths, outputs: portsIn(outputs).map(sourceOf) };
}

function readLayer(entry: LayerEntry, path: string, prefix: string, sources: Source[], facts: Record<string, Facts>) {
  const { layers: entries } = entry.config;
  const nested = Array.isArray(entries) && entries.some((each) => (each as Settings)?.class_name === "InputLayer");
  const inner = nested ? readGraph(entry as unknown as ModelConfig, facts, `${path}/`) : null;
  const own = (Object.hasOwn(facts, path) && facts[path]) || { shapes: [], flops: null, weights: [] };
  const sizes = inner?.layers ?? own.weights.map(([, shape, bytes]) => ({ params: product(shape), bytes }));
  const layer: Layer = {
    ...own,
    path,
    name: path.slice(prefix.length),
    type: entry.class_name,
    isInput: entry.class_name === "InputLayer",
    isOperation: Boolean(entry.module?.includes(".ops.")),
    kind: `${entry.module}.${entry.class_name}`,
    settings: entry.config,
    calls: Array.isArray(entry.inbound_nodes) ? entry.inbound_nodes.length : 1,
    extent: own.shapes[0]?.slice(1, -1).join() ?? null,
    params: sizes.reduce((sum, { params }) => sum + params, 0),
    bytes: sizes.reduce((sum, { bytes }) => sum + bytes, 0),
    sources,
    inner,
  };
  return layer;
}

const product = (shape: number[]) => shape.reduce((count, size) => count * size, 1);

/** The items of a list, or a dict's values in the order in which Keras flattens them. */
const partsOf = (nest: Json[] | Settings) =>
  Array.isArray(nest)
    ? nest
    : Object.keys(nest)
        .sort()
        .map((key) => nest[key] ?? null);

function tensorsIn(part: Json): Json[][] {
  if (part === null || typeof part !== "object") return [];
  if (!Array.isArray(part) && Array.isArray(part.keras_history)) return [part.keras_history];
  return partsOf(part).flatMap(tensorsIn);
}

function portsIn(part: Json): Json[][] {
  if (part === null || typeof part !== "object") return [];
  return Array.isArray(part) && typeof part[0] === "string" ? [part] : partsOf(part).flatMap(portsIn);
}

/** Every layer by path, those inside nested models included. */
export function layersOf(graph: Graph, found = new Map<string, Layer>()): Map<string, Layer> {
  for (const layer of graph.layers) {
    found.set(layer.path, layer);
    if (layer.inner) layersOf(layer.inner, found);
  }
  return found;
}

export function wiresOf(graph: Graph): Wire[] {
  const layers = layersOf(graph);
  const innermost = ({ path, output }: Source): string => {
    const outputs = layers.get(path)?.inner?.outputs;
    const inner = outputs?.[output] ?? outputs?.[0];
    return inner ? innermost(inner) : path;
  };
  const wire = (source: Source, to: string, before: string | null): Wire => {
    return { from: innermost(source), to, after: source.path, before, ghost: Boolean(source.ghost) };
  };
  const into = ({ sources, inner, path }: Layer) =>
    sources.map((source, index) => wire(source, inner?.inputs[index % inner.inputs.length] ?? path, path));
  const out = graph.outputs.map((source) => wire(source, outputId(innermost(source)), null));
  return [...[...layers.values()].flatMap(into), ...out];
}

/**
 * A draft as it is laid out: without the layers that float where they were dropped, and with ghosts of the wires whose
 * loss would set a layer adrift. So nothing moves while it is rewired.
 */
export function moored(draft: Graph, base: Graph, floating: ReadonlyMap<string, unknown>): Graph {
  const present = new Set(draft.layers.map(({ path }) => path).filter((path) => !floating.has(path)));
  const held = (sources: Source[]) => sources.filter(({ path }) => present.has(path));
  const staying = draft.layers.filter(({ path }) => present.has(path));
  const used = new Set([...staying.flatMap(({ sources }) => sources), ...draft.outputs].map(({ path }) => path));
  const earlier = new Map(base.layers.map((layer) => [layer.path, layer]));
  const layers = staying.map((layer) => {
    const [sources, old] = [held(layer.sources), earlier.get(layer.path)];
    const ghosts = held(old?.sources ?? []).filter(({ path }) => sources.length === 0 || !used.has(path));
    return {
      ...layer,
      extent: old?.extent ?? layer.extent,
      sources: [...sources, ...ghosts.map((source) => ({ ...source, ghost: true }))],
      inner: layer.inner && old?.inner ? moored(layer.inner, old.inner, floating) : layer.inner,
    };
  });
  return { ...draft, layers, outputs: held(draft.outputs) };
}
