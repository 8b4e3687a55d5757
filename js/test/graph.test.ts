import { expect, test } from "vitest";
import { fatesOf } from "../src/graph/fates";
import { groupsAround, type Item, isOpen, itemsOf, withOpen } from "../src/graph/groups";
import { type Graph, moored, readGraph, wiresOf } from "../src/graph/read";
import { matching } from "../src/graph/search";
import type { Facts, LayerEntry, Report } from "../src/kernel/protocol";
import { entry, functional, graphOf, tower } from "./models";

const wires = (graph: Graph) => wiresOf(graph).map(({ from, to, ghost }) => `${from}${ghost ? "~" : ">"}${to}`);
const outline = ({ label, children }: Item): unknown => (children.length ? { [label]: children.map(outline) } : label);

test("a Sequential is a chain that ends in the output", () => {
  const chain = ["in", "a"].map((name) => ({ class_name: "Dense", config: { name } }));
  const facts: Record<string, Facts> = { a: { shapes: [[null, 4]], flops: 36, weights: [["kernel", [5, 4], 80]] } };
  const graph = readGraph({ config: { layers: chain } }, facts);
  expect(wires(graph)).toEqual(["in>a", "a>/output/a"]);
  expect(graph.layers[1]).toMatchObject({ name: "a", shapes: [[null, 4]], params: 20, bytes: 80 });
});

test("wires go to and from the layers inside a nested model", () => {
  const inner = functional([entry("x"), entry("y"), entry("sum", "x", "y")]);
  const graph = graphOf([entry("p"), entry("q"), { ...entry("both", "p", "q"), ...inner } as LayerEntry]);
  expect(wires(graph)).toEqual([
    "p>both/x",
    "q>both/y",
    "both/x>both/sum",
    "both/y>both/sum",
    "both/sum>/output/both/sum",
  ]);
  expect(wiresOf(graph)[0]).toMatchObject({ after: "p", before: "both" });
});

test("a draft is laid out with ghosts of its cut wires, and without what floats", () => {
  const base = graphOf([entry("in"), entry("a", "in"), entry("b", "a")]);
  const draft = graphOf([entry("in"), entry("a", "in"), entry("new", "a"), entry("b", "new")]);
  expect(wires(moored(draft, base, new Map([["new", null]])))).toEqual(["in>a", "a~b", "b>/output/b"]);
});

test("repeated blocks are found and named, and one skip connection is left as it is", () => {
  expect(itemsOf(graphOf(tower(2))).map(outline)).toEqual([
    "in",
    { res: [{ res0: ["res0_a", "res0_b", "res0_add"] }, { res1: ["res1_a", "res1_b", "res1_add"] }] },
  ]);
  expect(itemsOf(graphOf(tower(1))).map(outline)).toEqual(["in", "res0_a", "res0_b", "res0_add"]);
});

test("what is unfolded stays so when its first layer is removed", () => {
  const folds = withOpen({ open: false, except: new Map() }, groupsAround(itemsOf(graphOf(tower(4))), "res0_b"), true);
  const edited = tower(4).map((layer) => (layer.name === "res0_b" ? entry("res0_b", "first") : layer));
  const [, run] = itemsOf(graphOf(edited.with(1, entry("first", "in"))));
  expect([run, ...(run?.children ?? [])].map((item) => item && isOpen(item, folds))).toEqual([
    true,
    true,
    false,
    false,
    false,
  ]);
});

test("a layer shows the most that was done to any of its weights", () => {
  const report = {
    kept: ["a/kernel", "b/bias", "d/bias"],
    resized: ["d/kernel", "e/one/kernel"],
    refitted: ["e/two/kernel"],
    new: ["b/kernel", "c/kernel", "c/bias"],
    dropped: ["f/kernel"],
  } as Report;
  const fates = {
    a: "kept",
    b: "partly new",
    c: "new",
    d: "resized",
    e: "refitted",
    "e/one": "resized",
    "e/two": "refitted",
  };
  expect(Object.fromEntries(fatesOf(report))).toEqual(fates);
  expect(fatesOf(report, true).get("f")).toBe("dropped");
});

test("a search puts the exact name first, and looks at descriptions last", () => {
  const things: [string, string][] = [
    ["bias", "after a dense"],
    ["EinsumDense", ""],
    ["dense_1", ""],
    ["Dense", ""],
    ["conv", ""],
  ];
  expect(matching(things, " dense ", (thing) => thing).map(([name]) => name)).toEqual([
    "Dense",
    "dense_1",
    "EinsumDense",
    "bias",
  ]);
});
