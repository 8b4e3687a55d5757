import type { Direction } from "../src/graph/geometry";
import { type Folds, itemsOf } from "../src/graph/groups";
import { type Graph, graphOf, wiresOf } from "../src/graph/layers";
import { sceneOf } from "../src/graph/scene";
import type { GraphView, LayerView } from "../src/kernel/messages";

const tensor = (path: string) => ({ path, output: 0 });

export const entry = (path: string, ...from: string[]): LayerView => ({
  path,
  type: ["InputLayer", "Dense"][from.length] ?? "Add",
  role: from.length ? "layer" : "input",
  settings: 0,
  frozen: false,
  calls: 1,
  sources: from.map(tensor),
  shapes: [],
  flops: null,
  weights: [],
  inner: null,
});

export function viewOf(layers: LayerView[], outputs = layers.slice(-1).map(({ path }) => path)): GraphView {
  const inputs = layers.filter(({ role }) => role === "input").map(({ path }) => path);
  return { layers, inputs, outputs: outputs.map(tensor) };
}

export const modelOf = (layers: LayerView[], outputs?: string[]) =>
  graphOf({ graph: viewOf(layers, outputs), settings: [] });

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

export const ALL_OPEN: Folds = { open: true, except: new Map() };

export function staged(graph: Graph, folds = ALL_OPEN, direction: Direction = "down") {
  const wires = wiresOf(graph);
  return sceneOf({ items: itemsOf(graph), wires, laidWires: wires, floating: [], folds, direction });
}
