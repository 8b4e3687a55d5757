/** Laying out one stretch in which wires fork and join. The flow is downward, and nodes come in order. */

import dagre from "@dagrejs/dagre";
import { groupBy } from "../grouping";
import type { Point, Size } from "./geometry";
import type { Pair } from "./order";

export const GAP = 38;
const BESIDE = 26;

export interface LinkPath {
  /** Where a wire bends, between its ends. */
  bends: Point[];
  /** Where its button goes. */
  middle: Point;
}

interface Branches {
  centres: Point[];
  /** One for each link. */
  linkPaths: LinkPath[];
}

/** dagre's time grows quickly with nodes and with the rows that links pass. Past this many, lanes take over. */
const MOST_FOR_DAGRE = 600;
const MOST_REMEMBERED = 500;
const remembered = new Map<string, Branches>();

/** Stretches of the same form are laid out once, so repeated blocks are free and an edit moves only its own. */
export function arrangeBranches(sizes: Size[], links: Pair[], narrow: boolean): Branches {
  const key = JSON.stringify([sizes, links, narrow]);
  let branches = remembered.get(key);
  if (!branches) {
    const rows = rowsOf(sizes.length, links);
    const work = links.reduce((sum, [from, to]) => sum + (rows[to] ?? 0) - (rows[from] ?? 0), sizes.length);
    const isLaned = narrow || work > MOST_FOR_DAGRE || hasBus(links, rows);
    branches = isLaned ? inLanes(sizes, links, rows) : withDagre(sizes, links);
    if (remembered.size >= MOST_REMEMBERED) remembered.clear();
    remembered.set(key, branches);
  }
  return branches;
}

function rowsOf(count: number, links: Pair[]): number[] {
  const rows = new Array<number>(count).fill(0);
  for (const [from, to] of links.toSorted((one, other) => one[1] - other[1])) {
    rows[to] = Math.max(rows[to] ?? 0, (rows[from] ?? 0) + 1);
  }
  return rows;
}

function withDagre(sizes: Size[], links: Pair[]): Branches {
  const graph = new dagre.graphlib.Graph();
  graph.setGraph({ ranksep: GAP - 20, nodesep: BESIDE, edgesep: BESIDE, ranker: "tight-tree" });
  for (const [node, size] of sizes.entries()) graph.setNode(`n${node}`, { ...size });
  for (const [from, to] of links) graph.setEdge(`n${from}`, `n${to}`, { width: 20, height: 20, labelpos: "c" });
  dagre.layout(graph);
  const point = ({ x, y }: Point) => ({ x, y });
  return {
    centres: sizes.map((_, node) => point(graph.node(`n${node}`))),
    linkPaths: links.map(([from, to]) => {
      const edge = graph.edge(`n${from}`, `n${to}`);
      return { bends: edge.points.slice(1, -1), middle: point(edge) };
    }),
  };
}

/** Whether one tensor goes to several layers far down, as a mask goes to each block. dagre would fan those wires out. */
function hasBus(links: Pair[], rows: number[]): boolean {
  const long = links.filter(([from, to]) => (rows[to] ?? 0) - (rows[from] ?? 0) > 1).map(([from]) => from);
  return new Set(long).size < long.length;
}

/** The path through the most layers, to which small nodes add little. It gives each of its nodes the next, if any. */
function mainPath(sizes: Size[], links: Pair[]): Map<number, number | undefined> {
  const weights = sizes.map(({ width, height }) => 1 + width * height);
  const [sums, before] = [[...weights], new Map<number, number>()];
  for (const [from, to] of links.toSorted((one, other) => one[1] - other[1])) {
    const sum = (sums[from] ?? 0) + (weights[to] ?? 0);
    if (sum <= (sums[to] ?? 0)) continue;
    sums[to] = sum;
    before.set(to, from);
  }
  const path = new Map<number, number | undefined>();
  let node: number | undefined = sums.indexOf(sums.reduce((most, sum) => Math.max(most, sum)));
  for (let next: number | undefined; node !== undefined; [node, next] = [before.get(node), node]) path.set(node, next);
  return path;
}

/** The main path runs straight, with the other nodes to its right. The long wires from each node share a lane. */
function inLanes(sizes: Size[], links: Pair[], rows: number[]): Branches {
  const rowOf = (node: number) => rows[node] ?? 0;
  const heights: number[] = [];
  for (const [node, { height }] of sizes.entries()) heights[rowOf(node)] = Math.max(heights[rowOf(node)] ?? 0, height);
  const tops = [0];
  for (const height of heights) tops.push((tops.at(-1) ?? 0) + height + GAP);

  const isNear = ([from, to]: Pair) => rowOf(to) === rowOf(from) + 1;
  const main = mainPath(sizes, links);
  const feeder = new Map(links.filter(isNear).map(([from, to]) => [to, from]));
  // How far each row is taken up, to the left and to the right of the main path.
  const [left, right, xs] = [heights.map(() => 0), heights.map(() => 0), [] as number[]];
  const below = (node: number) => (main.has(node) ? -1 : (xs[feeder.get(node) ?? node] ?? 0));
  for (const [row, nodes] of [...groupBy([...sizes.keys()], rowOf)].sort(([one], [other]) => one - other)) {
    for (const node of nodes.sort((one, other) => below(one) - below(other))) {
      const half = (sizes[node]?.width ?? 0) / 2;
      const x = main.has(node) ? 0 : Math.max(below(node), (right[row] ?? 0) + BESIDE + half);
      [xs[node], right[row]] = [x, x + half];
      if (main.has(node)) left[row] = half;
    }
  }
  const centres = xs.map((x, node) => ({ x, y: (tops[rowOf(node)] ?? 0) + (heights[rowOf(node)] ?? 0) / 2 }));

  const reach = new Map<number, number>();
  for (const [from, to] of links.filter(([from, to]) => main.get(from) !== to))
    reach.set(from, Math.max(reach.get(from) ?? 0, rowOf(to) - rowOf(from)));
  const lanes = new Map<number, number>();
  for (const [from, span] of [...reach].filter(([, span]) => span > 1).sort((one, other) => one[1] - other[1])) {
    const [taken, first, end] = [main.has(from) ? left : right, rowOf(from) + 1, rowOf(from) + span];
    const x = taken.slice(first, end).reduce((most, each) => Math.max(most, each), 0) + BESIDE;
    taken.fill(x, first, end);
    lanes.set(from, main.has(from) ? -x : x);
  }
  const linkPaths = links.map(([from, to]): LinkPath => {
    const [top, bottom] = [tops[rowOf(from) + 1] ?? 0, (tops[rowOf(to)] ?? 0) - GAP];
    if (isNear([from, to]))
      return { bends: [], middle: { x: ((xs[from] ?? 0) + (xs[to] ?? 0)) / 2, y: (top + bottom) / 2 } };
    const x = main.get(from) === to ? 0 : (lanes.get(from) ?? 0);
    return { bends: [top, bottom].map((y) => ({ x, y })), middle: { x, y: Math.max(top, bottom - GAP / 2) } };
  });
  return { centres, linkPaths };
}
