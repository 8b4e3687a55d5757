import type { Direction } from "../src/graph/geometry";
import { type Folds, itemsOf } from "../src/graph/groups";
import { type Graph, graphOf, wiresOf } from "../src/graph/layers";
import { layoutOf } from "../src/graph/layout";
import type { DetailsView, GraphView, LayerView } from "../src/kernel/messages";

const tensor = (path: string) => ({ path, output: 0 });

export const DETAILS = ["InputLayer", "Dense", "Add"].map(
  (type, sources): DetailsView => ({
    type,
    role: sources ? "layer" : "input",
    frozen: false,
    calls: 1,
    shapes: [],
    flops: null,
    weights: [],
    wiring: null,
    settings: 0,
  }),
);

export const entry = (path: string, ...from: string[]): LayerView => ({
  path,
  sources: from.map(tensor),
  details: Math.min(from.length, 2),
  inner: null,
});

export function viewOf(layers: LayerView[], outputs = layers.slice(-1).map(({ path }) => path)): GraphView {
  const inputs = layers.filter(({ sources }) => sources.length === 0).map(({ path }) => path);
  return { is_fixed: false, layers, inputs, outputs: outputs.map(tensor) };
}

export const modelOf = (layers: LayerView[], outputs?: string[]) =>
  graphOf({ graph: viewOf(layers, outputs), details: DETAILS, settings: [] });

export function tower(blocks: number): LayerView[] {
  return Array.from({ length: blocks }).reduce<LayerView[]>(
    (layers, _, block) => {
      const [trunk = "", a, b] = [layers.at(-1)?.path, `res${block}_a`, `res${block}_b`];
      layers.push(entry(a, trunk), entry(b, a), entry(`res${block}_add`, trunk, b));
      return layers;
    },
    [entry("in")],
  );
}

export const ALL_OPEN: Folds = { open: true, holders: true, except: new Map() };

export function laidOut(graph: Graph, folds = ALL_OPEN, direction: Direction = "down") {
  const wires = wiresOf(graph);
  return layoutOf({ items: itemsOf(graph), wires, laidWires: wires, floating: [], folds, direction });
}
