/** The layers of a model and the wires between them. */

import type { DetailsView, GraphView, LayerView, ModelView, SettingsView, TensorView } from "../kernel/messages";

/** A hidden one is not drawn, and only keeps a layer in its place. */
interface Source extends TensorView {
  hidden?: boolean;
}

export interface Layer extends Omit<DetailsView, "settings"> {
  path: string;
  name: string;
  settings: SettingsView;
  /** The sizes of its output between batch and channels, such as an image's. */
  extent: string | null;
  params: number;
  bytes: number;
  sources: Source[];
  inner: Graph | null;
  /** For what is inside a block, the path of the outermost one. That block's code wires it, and no edit can. */
  block: string | null;
}

export interface Graph {
  is_fixed: boolean;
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
  hidden: boolean;
  /** Whether code makes it, so that no edit can change it. */
  fixed: boolean;
}

export const outputId = (path: string) => `/output/${path}`;
export const parentOf = (path: string) => path.slice(0, Math.max(0, path.lastIndexOf("/")));

export const isInput = ({ role }: Layer) => role === "input";
/** An input or operation between sublayers is only drawn. */
export const isStep = ({ block, role }: Layer) => block !== null && role !== "layer";

/** Gives each layer its details, its settings and its totals. */
export function graphOf({ graph, details, settings }: Pick<ModelView, "graph" | "details" | "settings">): Graph {
  const completed = (view: GraphView, block: string | null): Graph => {
    return { ...view, layers: view.layers.map((layer) => layerOf(layer, block)) };
  };
  const layerOf = (view: LayerView, block: string | null): Layer => {
    const own = details[view.details] as DetailsView;
    const inside = view.inner && completed(view.inner, own.wiring ? (block ?? view.path) : null);
    const inner = inside && own.wiring && own.wiring !== "known" ? stacked(inside) : inside;
    const weights = own.weights.map(([, shape, bytes]) => ({ params: product(shape), bytes }));
    const sizes = inner && !own.wiring ? inner.layers : weights;
    return {
      ...own,
      path: view.path,
      sources: view.sources,
      name: view.path.slice(view.path.lastIndexOf("/") + 1),
      settings: settings[own.settings] as SettingsView,
      extent: own.shapes[0]?.slice(1, -1).join() ?? null,
      params: sizes.reduce((sum, { params }) => sum + params, 0),
      bytes: sizes.reduce((sum, { bytes }) => sum + bytes, 0),
      inner,
      block,
    };
  };
  return completed(graph, null);
}

/** Sublayers whose wires are not known stand one below the other, with nothing drawn between them. */
function stacked({ layers, ...rest }: Graph): Graph {
  const above = (place: number) => layers.slice(0, place).slice(-1);
  const held = (layer: Layer, place: number) => {
    return { ...layer, sources: above(place).map(({ path }) => ({ path, output: 0, hidden: true })) };
  };
  return { ...rest, layers: layers.map(held) };
}

const product = (shape: number[]) => shape.reduce((count, size) => count * size, 1);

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
  const wire = (source: Source, to: string, before: string | null, fixed = false): Wire => {
    return { from: innermost(source), to, after: source.path, before, hidden: Boolean(source.hidden), fixed };
  };
  const isFixed = (path: string) => (layers.get(parentOf(path))?.inner ?? graph).is_fixed;
  const into = ({ sources, inner, path }: Layer) =>
    sources.map((source, at) => wire(source, inner?.inputs[at % inner.inputs.length] ?? path, path, isFixed(path)));
  const out = graph.outputs.map((source) => wire(source, outputId(innermost(source)), null));
  return [...[...layers.values()].flatMap(into), ...out];
}

/**
 * A draft as it is laid out: without the layers that float where they were dropped, and with hidden copies of the cut
 * wires that a layer's place depends on. So nothing moves while it is rewired.
 */
export function withStablePlaces(draft: Graph, base: Graph, floating: ReadonlyMap<string, unknown>): Graph {
  const present = new Set(draft.layers.map(({ path }) => path).filter((path) => !floating.has(path)));
  const held = (sources: Source[]) => sources.filter(({ path }) => present.has(path));
  const staying = draft.layers.filter(({ path }) => present.has(path));
  const used = new Set([...staying.flatMap(({ sources }) => sources), ...draft.outputs].map(({ path }) => path));
  const earlier = new Map(base.layers.map((layer) => [layer.path, layer]));
  const layers = staying.map((layer) => {
    const [sources, old] = [held(layer.sources), earlier.get(layer.path)];
    const hidden = held(old?.sources ?? []).filter(({ path }) => sources.length === 0 || !used.has(path));
    return {
      ...layer,
      extent: old?.extent ?? layer.extent,
      sources: [...sources, ...hidden.map((source) => ({ ...source, hidden: true }))],
      inner:
        layer.inner && old?.inner && !layer.wiring ? withStablePlaces(layer.inner, old.inner, floating) : layer.inner,
    };
  });
  return { ...draft, layers, outputs: held(draft.outputs) };
}
