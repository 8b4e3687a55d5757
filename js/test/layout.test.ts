import { expect, test } from "vitest";
import { contains, framing, grown, overlap, revealing } from "../src/graph/geometry";
import { firstFolds } from "../src/graph/groups";
import { graphOf } from "../src/graph/layers";
import type { Layout, Placed } from "../src/graph/layout";
import { neighbourOf } from "../src/graph/neighbours";
import type { BlockWiring, DetailsView } from "../src/kernel/messages";
import { ALL_OPEN, DETAILS, entry, laidOut, modelOf, tower, viewOf } from "./models";

const corners = (layout: Layout, ...ids: string[]) =>
  ids.map((id) => [layout.shown.get(id)?.x, layout.shown.get(id)?.y]);

function randomGraph(seed: number, count: number, reach: number) {
  let state = seed;
  const below = (limit: number) => {
    state = (state * 48271) % 2147483647;
    return state % limit;
  };
  const earlier = (place: number) => `n${place - 1 - below(Math.min(place, reach))}`;
  const feeds = Array.from({ length: count }, (_, place) =>
    place ? [...new Set([earlier(place), earlier(place)].slice(below(2)))] : [],
  );
  const ends = [...feeds.keys()].map((place) => `n${place}`).filter((name) => !feeds.flat().includes(name));
  return modelOf(
    feeds.map((from, place) => entry(`n${place}`, ...from)),
    ends,
  );
}

const CASES = [1, 2, 3, 4, 5, 6].flatMap(
  (seed) =>
    [
      [seed, 25, 3],
      [seed, 60, 2],
      [seed, 200, 12],
    ] as const,
);

test.each(CASES)(
  "in random graph %i of %i layers nothing overlaps and every wire runs with the flow",
  (seed, count, reach) => {
    const graph = randomGraph(seed, count, reach);
    const direction = seed % 2 ? "down" : "right";
    const layout = laidOut(graph, ALL_OPEN, direction);
    const solid = layout.placed.filter(({ open }) => !open);
    expect(solid.length).toBe(count + graph.outputs.length);
    expect(layout.routes.length).toBe(graph.layers.flatMap(({ sources }) => sources).length + graph.outputs.length);
    expect(solid.filter((one, place) => solid.slice(0, place).some((other) => overlap(one, other)))).toEqual([]);
    const [axis, size] = direction === "down" ? (["y", "height"] as const) : (["x", "width"] as const);
    expect(layout.routes.filter(({ source, target }) => source[axis] + source[size] >= target[axis])).toEqual([]);
    const covered = layout.routes.filter(({ middle }) =>
      solid.some((box) => contains(box, { ...middle, width: 0, height: 0 })),
    );
    expect(covered.map(({ id }) => id)).toEqual([]);
    for (const frame of layout.placed.filter(({ open }) => open)) {
      expect(frame.item.children.every(({ id }) => contains(frame, layout.shown.get(id) as Placed))).toBe(true);
    }
  },
);

test("a skip connection moves no layer sideways, and its + is clear of what it skips", () => {
  const chain = [entry("in"), entry("a", "in"), entry("b", "a")];
  const [plain, skipped] = [
    laidOut(modelOf([...chain, entry("c", "b")])),
    laidOut(modelOf([...chain, entry("c", "in", "b")])),
  ];
  expect(corners(skipped, "in", "a", "b", "c")).toEqual(corners(plain, "in", "a", "b", "c"));
  const { middle } = skipped.routes.find(({ id }) => id === "in\nc") ?? {};
  expect(Math.abs(middle?.x ?? 0)).toBeGreaterThan((skipped.shown.get("a")?.width ?? 0) / 2 + 9);
});

test("a head that grows moves no other", () => {
  const heads = [entry("in"), entry("a", "in"), entry("b", "in")];
  const [even, longer] = [
    laidOut(modelOf(heads, ["a", "b"])),
    laidOut(modelOf([...heads, entry("c", "b")], ["a", "c"])),
  ];
  expect(corners(longer, "in", "a", "b").map(([x]) => x)).toEqual(corners(even, "in", "a", "b").map(([x]) => x));
});

test("a layer that is called twice keeps its place, with a wire that goes back", () => {
  const layout = laidOut(modelOf([entry("in"), entry("twice", "in", "between"), entry("between", "twice")], ["twice"]));
  const [first = 0, second = 0] = corners(layout, "twice", "between").map(([, y]) => y);
  expect(first).toBeLessThan(second);
  expect(layout.routes.map(({ id }) => id)).toContain("between\ntwice");
});

test("six thousand layers fold into one node, and unfold with a skip over all of them", () => {
  expect(laidOut(modelOf(tower(2000)), { ...ALL_OPEN, open: false }).placed.map(({ item }) => item.kind)).toEqual([
    "layer",
    "run",
    "output",
  ]);
  const layout = laidOut(modelOf([...tower(2000), entry("last", "in", "res1999_add")]));
  expect(layout.placed.filter(({ item }) => item.kind === "layer").length).toBe(6002);
});

test("the down arrow stops at every layer and header", () => {
  const layout = laidOut(modelOf(tower(2)));
  const labels = [];
  for (let at = layout.shown.get("in"); at; at = neighbourOf(layout, at, "ArrowDown")) labels.push(at.item.label);
  expect(labels.join(" ")).toBe("in res res0 res0_a res0_b res0_add res1 res1_a res1_b res1_add");
});

test("a graph is shown from its start, and a layer just out of view is brought in by the least move", () => {
  const view = { width: 400, height: 500 };
  expect(framing({ x: -100, y: 0, width: 200, height: 300 }, view, "down", 1)).toEqual({
    x: 200,
    y: (view.height - 300) / 2,
    k: 1,
  });
  expect(framing({ x: -100, y: 0, width: 200, height: 9000 }, view, "down", 0.5)).toEqual({ x: 200, y: 16, k: 0.5 });
  const box = grown({ x: 50, y: 500, width: 100, height: 34 }, 8);
  expect(revealing(box, { x: 0, y: 0, k: 1 }, view)).toEqual({ x: 0, y: -50, k: 1 });
});

const inside = [entry("b/last", "b/first"), entry("b/first", "b/#0"), { ...entry("b/#0"), details: 0 }];

function withBlock(wiring: BlockWiring) {
  const layers = wiring === "known" ? inside : inside.slice(0, 2).map((layer) => ({ ...layer, sources: [] }));
  const block = { ...entry("b", "in"), details: 3, inner: { is_fixed: true, layers, inputs: [], outputs: [] } };
  const details = [...DETAILS, { ...(DETAILS[1] as DetailsView), wiring }];
  return graphOf({ graph: viewOf([entry("in"), block, entry("out", "b")]), details, settings: [] });
}

test("a layer with sublayers starts folded, and its wires end at its frame", () => {
  expect(laidOut(withBlock("known"), firstFolds(3, [])).shown.get("b/first")?.item.id).toBe("b");
  const { routes, placed } = laidOut(withBlock("known"));
  const fixed = Object.fromEntries(routes.map(({ id, wires }) => [id.replace("\n", " "), wires[0]?.fixed]));
  expect(fixed).toEqual({
    "in b": false,
    "b/#0 b/first": true,
    "b/first b/last": true,
    "b out": false,
    "out /output/out": false,
  });
  expect(placed.map(({ item }) => item.kind).join()).toBe("layer,holder,step,layer,layer,layer,output");
});

test("sublayers whose wires are not known stand in a column, with none drawn", () => {
  const layout = laidOut(withBlock("unknown"));
  expect(layout.routes.filter(({ id }) => id.includes("b/"))).toEqual([]);
  expect(new Set(corners(layout, "b/first", "b/last").map(([x]) => x)).size).toBe(1);
});

test("a mask that goes to each block takes one lane, and the blocks stay in line", () => {
  const names = ["in", "a", "b", "c", "d"];
  const blocks = names.slice(1).map((name, place) => entry(name, names[place] ?? "", "mask"));
  const layout = laidOut(modelOf([entry("in"), entry("mask"), ...blocks]));
  expect(new Set(corners(layout, ...names).map(([x]) => x)).size).toBe(1);
  const long = layout.routes.filter(({ id }) => /^mask\n[bcd]/.test(id));
  expect([long.length, new Set(long.map(({ middle }) => middle.x)).size]).toEqual([3, 1]);
});
