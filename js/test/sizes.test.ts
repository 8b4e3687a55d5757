import { expect, test } from "vitest";
import { painterOf } from "../src/canvas/colours";
import { type Item, itemsOf, single } from "../src/graph/groups";
import { graphOf, type Layer } from "../src/graph/layers";
import { findLayers } from "../src/graph/search";
import type { DetailsView, ProfileView, ShrinkRequest } from "../src/kernel/messages";
import { describeTask, HALF_THE_FLOPS, requestFor } from "../src/shrinking";
import { formatLarge } from "../src/text";
import { barsOf, keptShare, lossCurve } from "../src/units";
import { DETAILS, entry, viewOf } from "./models";

/** A chain of layers, each a name, a type, its FLOPs and an activation. */
function chain(...rows: [string, string, number | null, string?][]): Layer[] {
  const layers = rows.map(([path], place) => ({ ...entry(path, rows[place - 1]?.[0] ?? "in"), details: place }));
  const details = rows.map(([, type, flops], settings) => ({ ...(DETAILS[1] as DetailsView), type, flops, settings }));
  const settings = rows.map(([, , , activation = null]) => ({ fields: "", is_stock: true, values: { activation } }));
  return graphOf({ graph: viewOf(layers), details, settings }).layers;
}

const LAYERS = chain(
  ["conv_1", "Conv2D", 4000, "relu"],
  ["conv_1_norm", "BatchNormalization", 1000],
  ["conv_2", "Conv2D", 2000, "linear"],
  ["constructor", "Yours", null],
  ["head", "Dense", 0, "relu"],
);
const ITEMS = LAYERS.map(single);
const group = (...places: number[]): Item => ({
  ...(itemsOf({ is_fixed: true, layers: LAYERS, inputs: [], outputs: [] })[0] as Item),
  kind: "block",
  layer: null,
  members: LAYERS.filter((_, place) => places.includes(place)),
});
const PROFILE: ProfileView = {
  milliseconds: { conv_1: 0.5, conv_2: 1.5 },
  importance: { conv_1: 0.25, conv_1_norm: -0.01, conv_2: 1 },
  notes: [],
  outdated: false,
};

test("a cost is coloured as a share of the largest on show, and one that is unknown is not coloured", () => {
  const { paint, scale } = painterOf("flops", ITEMS, null, []);
  expect(ITEMS.map((item) => paint(item).tint)).toEqual([1, 0.25, 0.5, 0, 0]);
  expect(ITEMS.map((item) => paint(item).text)).toEqual(["4 k FLOPs", "1 k FLOPs", "2 k FLOPs", "", ""]);
  expect(scale).toEqual(["0", "4 k FLOPs"]);
});

test("a folded group has the sum of its layers' times, and the largest of their importances", () => {
  const folded = group(0, 1, 2, 3);
  expect(painterOf("milliseconds", [folded], PROFILE, []).paint(folded).text).toBe("2 ms");
  const { paint } = painterOf("importance", [folded], PROFILE, []);
  expect(paint(folded).text).toBe("loss +1");
  expect(paint(ITEMS[1] as Item)).toMatchObject({ tint: 0, text: "loss −0.01" });
  expect(painterOf("importance", ITEMS, null, []).scale).toBeNull();
});

test("tied layers share a colour and a letter", () => {
  const { paint } = painterOf("ties", ITEMS, null, [
    ["conv_1", "conv_2"],
    ["head/inner", "constructor"],
  ]);
  expect([...ITEMS, group(0, 4)].map((item) => paint(item).text)).toEqual([
    ...["tie A", "", "tie A", "tie B", "tie B", "tie A, B"],
  ]);
  const [first, plain, same, other] = ITEMS.map((item) => paint(item).colour);
  expect([first === same, first === other, first === plain]).toEqual([true, false, false]);
});

test("a search offers every layer of a type, and every one with an activation", () => {
  const { sets, singles } = findLayers(LAYERS, "conv");
  expect(sets.map(({ label, paths }) => [label, paths])).toEqual([["Every Conv2D", ["conv_1", "conv_2"]]]);
  expect(singles).toHaveLength(3);
  expect(findLayers(LAYERS, "relu").sets.map(({ paths }) => paths)).toEqual([["conv_1", "head"]]);
  expect(findLayers(LAYERS, "linear")).toEqual({ sets: [], singles: [] });
});

test("a budget becomes a request, or says what is wrong with it", () => {
  const request = requestFor({ ...HALF_THE_FLOPS, percent: "33.3", multiple: "8", onlySelected: true }, ["a"]);
  expect(request).toEqual({
    type: "shrink",
    of: "flops",
    fraction: 0.333,
    only: ["a"],
    multiple_of: 8,
    preview: false,
  });
  expect(describeTask(request as ShrinkRequest)).toBe("Shrinking to 33.3% of the FLOPs");
  expect(requestFor({ ...HALF_THE_FLOPS, of: "widths", percent: "200", multiple: "" }, [])).toMatchObject({
    fraction: 2,
  });
  for (const wrong of [
    { percent: "" },
    { percent: "100" },
    { percent: "-5" },
    { multiple: "1.5" },
    { onlySelected: true },
  ])
    expect(requestFor({ ...HALF_THE_FLOPS, ...wrong }, [])).toBeTypeOf("string");
});

test("the units that stay, and the loss at each width that was tried", () => {
  expect([1, 2, 3].map((count) => keptShare([0.64, 0.2, 0.1599], count))).toEqual([0.64, expect.closeTo(0.84), 1]);
  expect(barsOf([0.64, 0.2, 0.16], 2, 3)).toBe("M2,1h0.85v-0.5h-0.85z");
  const at = (count: number, loss?: number) => [count, { before: { loss: 1 }, after: loss ? { loss } : {} }] as const;
  expect(lossCurve([at(2, 3), at(4, 1.5), at(1)] as never, 8)).toEqual([
    { count: 2, loss: 3, height: 1 },
    { count: 4, loss: 1.5, height: 0.25 },
    { count: 8, loss: 1, height: 0 },
  ]);
  expect(lossCurve([], 8)).toEqual([]);
});

test("two large counts that differ are written differently", () => {
  expect([formatLarge(1_234_000, [1_231_000]), formatLarge(1_234_000, [1_234_000])]).toEqual(["1.234 M", "1.23 M"]);
});
