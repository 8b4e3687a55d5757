import { expect, test } from "vitest";
import { changesOf } from "../src/graph/changes";
import { groupsAround, type Item, isOpen, itemsOf, withOpen } from "../src/graph/groups";
import { type Graph, graphOf, wiresOf, withStablePlaces } from "../src/graph/layers";
import { matching } from "../src/graph/search";
import type { DetailsView, LayerView, ReportView } from "../src/kernel/messages";
import { DETAILS, entry, modelOf, tower, viewOf } from "./models";

const wires = (graph: Graph) => wiresOf(graph).map(({ from, to, hidden }) => `${from}${hidden ? "~" : ">"}${to}`);
const outline = ({ label, children }: Item): unknown => (children.length ? { [label]: children.map(outline) } : label);

test("a layer gets its name, its settings and its totals, and a nested model those of its layers", () => {
  const dense: LayerView = { ...entry("block/a", "block/in"), details: 3 };
  const details = [...DETAILS, { ...DETAILS[1], settings: 1, weights: [["kernel", [5, 4], 80]] } as DetailsView];
  const block = { ...entry("block", "in"), inner: viewOf([entry("block/in"), dense]) };
  const settings = [{}, { units: 4 }].map((values) => ({ fields: "", is_stock: true, values }));
  const [, model] = graphOf({ graph: viewOf([entry("in"), block]), details, settings }).layers;
  expect(model).toMatchObject({ name: "block", params: 20, bytes: 80 });
  expect(model?.inner?.layers[1]).toMatchObject({ name: "a", settings: { values: { units: 4 } }, params: 20 });
});

test("wires go to and from the layers inside a nested model", () => {
  const inner = viewOf([entry("both/x"), entry("both/y"), entry("both/sum", "both/x", "both/y")]);
  const graph = modelOf([entry("p"), entry("q"), { ...entry("both", "p", "q"), inner }]);
  expect(wires(graph)).toEqual([
    "p>both/x",
    "q>both/y",
    "both/x>both/sum",
    "both/y>both/sum",
    "both/sum>/output/both/sum",
  ]);
  expect(wiresOf(graph)[0]).toMatchObject({ after: "p", before: "both" });
});

test("a draft is laid out with hidden copies of its cut wires, and without what floats", () => {
  const base = modelOf([entry("in"), entry("a", "in"), entry("b", "a")]);
  const draft = modelOf([entry("in"), entry("a", "in"), entry("new", "a"), entry("b", "new")]);
  expect(wires(withStablePlaces(draft, base, new Map([["new", null]])))).toEqual(["in>a", "a~b", "b>/output/b"]);
});

test("repeated blocks are found and named, and one skip connection is left as it is", () => {
  expect(itemsOf(modelOf(tower(2))).map(outline)).toEqual([
    "in",
    { res: [{ res0: ["res0_a", "res0_b", "res0_add"] }, { res1: ["res1_a", "res1_b", "res1_add"] }] },
  ]);
  expect(itemsOf(modelOf(tower(1))).map(outline)).toEqual(["in", "res0_a", "res0_b", "res0_add"]);
});

test("what is unfolded stays so when its first layer is removed", () => {
  const folds = withOpen({ open: false, except: new Map() }, groupsAround(itemsOf(modelOf(tower(4))), "res0_b"), true);
  const edited = tower(4).map((layer) => (layer.path === "res0_b" ? entry("res0_b", "first") : layer));
  const [, run] = itemsOf(modelOf(edited.with(1, entry("first", "in"))));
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
  } as ReportView;
  const changes = {
    a: "kept",
    b: "partly new",
    c: "new",
    d: "resized",
    e: "refitted",
    "e/one": "resized",
    "e/two": "refitted",
  };
  expect(Object.fromEntries(changesOf(report))).toEqual(changes);
  expect(changesOf(report, true).get("f")).toBe("dropped");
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
