import { expect, test } from "vitest";
import { fatesOf, readGraph } from "../src/graph";
import { framing, LAYER, layerId, layOut } from "../src/layout";
import type { Details, Report } from "../src/protocol";

const details: Details = {
  layers: [{ name: "a", shapes: [[null, 4]], params: 20 }],
  params: 20,
  undo: null,
  redo: null,
  report: null,
  setup: "",
};
const tensor = (name: string) => ({ class_name: "__keras_tensor__", config: { keras_history: [name, 0, 0] } });
const entry = (name: string, ...from: string[]) => ({
  class_name: "Dense",
  name,
  config: { name },
  inbound_nodes: [{ args: [from.map(tensor)], kwargs: {} }],
});
const layers = [entry("in"), entry("a", "in"), entry("sum", "in", "a", "a")];
const residual = readGraph({ config: { layers, output_layers: { main: ["sum", 0, 0] } } }, details);

test("a Sequential is a chain that ends in the output", () => {
  const chain = ["in", "a"].map((name) => ({ class_name: "Dense", config: { name } }));
  const graph = readGraph({ config: { layers: chain } }, details);
  expect(graph.links).toEqual([
    { from: "in", to: "a" },
    { from: "a", to: null },
  ]);
  expect(graph.layers[1]).toMatchObject({ name: "a", shapes: [[null, 4]], params: 20 });
});

test("a Functional model has one link for each pair of joined layers", () => {
  expect(residual.links.map(({ from, to }) => `${from}>${to}`)).toEqual(["in>a", "in>sum", "a>sum", "sum>null"]);
});

test("a skip connection's + is clear of the layer that it skips", () => {
  const { corners, routes } = layOut(residual);
  const skipped = corners.get(layerId("a")) ?? { x: Number.NaN, y: Number.NaN };
  const skip = routes.find(({ from, to }) => from === "in" && to === "sum");
  expect(Math.abs((skip?.middle.x ?? Number.NaN) - (skipped.x + LAYER.width / 2))).toBeGreaterThan(
    LAYER.width / 2 + 10,
  );
});

test("a small graph is centred, and a tall one is shown from its top", () => {
  const view = { width: 400, height: 500 };
  expect(framing({ width: 200, height: 300 }, view)).toEqual({ x: 100, y: 100, zoom: 1 });
  expect(framing({ width: 200, height: 9000 }, view)).toEqual({ x: 140, y: 14, zoom: 0.6 });
});

test("a layer shows the most that was done to any of its weights", () => {
  const report = {
    kept: ["a/kernel", "b/bias", "d/bias"],
    resized: ["d/kernel", "e/one/kernel"],
    refitted: ["e/two/kernel"],
    new: ["b/kernel", "c/inner/kernel", "c/inner/bias"],
  } as Report;
  const fates = { a: "kept", b: "partly new", c: "new", d: "resized", e: "refitted" };
  expect(Object.fromEntries(fatesOf(report))).toEqual(fates);
});
