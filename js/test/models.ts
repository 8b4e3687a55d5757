import type { Direction } from "../src/graph/geometry";
import { type Folds, itemsOf } from "../src/graph/groups";
import { type Graph, readGraph, wiresOf } from "../src/graph/read";
import { sceneOf } from "../src/graph/scene";
import type { LayerEntry } from "../src/kernel/protocol";

const tensor = (name: string) => ({ class_name: "__keras_tensor__", config: { keras_history: [name, 0, 0] } });

export const entry = (name: string, ...from: string[]): LayerEntry => ({
  class_name: ["InputLayer", "Dense"][from.length] ?? "Add",
  name,
  config: { name },
  inbound_nodes: [{ args: [from.map(tensor)], kwargs: {} }],
});

export function functional(layers: LayerEntry[], outputs = layers.slice(-1).map(({ name }) => name)) {
  const ports = (names: (string | undefined)[]) => names.map((name) => [name ?? "", 0, 0]);
  const inputs = layers.filter(({ class_name: type }) => type === "InputLayer").map(({ name }) => name);
  return { config: { layers, input_layers: ports(inputs), output_layers: ports(outputs) } };
}

export const graphOf = (layers: LayerEntry[], outputs?: string[]) => readGraph(functional(layers, outputs), {});

export function tower(blocks: number): LayerEntry[] {
  return Array.from({ length: blocks }).reduce<LayerEntry[]>(
    (layers, _, block) => {
      const [trunk = "", a, b] = [layers.at(-1)?.name, `res${block}_a`, `res${block}_b`];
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
