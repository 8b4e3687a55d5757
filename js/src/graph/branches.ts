/** Laying out one stretch in which wires fork and join. The flow is downward, and nodes come in order. */

import dagre from "@dagrejs/dagre";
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
export function arrangeBranches(sizes: Size[], links: Pair[]): Branches {
  const key = JSON.stringify([sizes, links]);
  let branches = remembered.get(key);
  if (!branches) {
    const rows = rowsOf(sizes.length, links);
    const work = links.reduce((sum, [from, to]) => sum + (rows[to] ?? 0) - (rows[from] ?? 0), sizes.length);
    branches = work <= MOST_FOR_DAGRE ? withDagre(sizes, links) : inLanes(sizes, links, rows);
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

/** Each node takes the free column nearest to what feeds it. Long wires run in lanes beside the nodes. */
function inLanes(sizes: Size[], links: Pair[], rows: number[]): Branches {
  const rowOf = (node: number) => rows[node] ?? 0;
  const pitch = sizes.reduce((widest, { width }) => Math.max(widest, width), 0) + BESIDE;
  const heights: number[] = [];
  for (const [node, { height }] of sizes.entries()) heights[rowOf(node)] = Math.max(heights[rowOf(node)] ?? 0, height);
  const tops = [0];
  for (const height of heights) tops.push((tops.at(-1) ?? 0) + height + GAP);

  const feeder = new Map(links.filter(([from, to]) => rowOf(to) === rowOf(from) + 1).map(([from, to]) => [to, from]));
  const [columns, taken] = [[] as number[], new Set<string>()];
  for (const node of sizes.keys()) {
    const preferred = columns[feeder.get(node) ?? node] ?? 0;
    const lowest = [0, 1, 2].map((step) => Math.max(0, preferred - 1) + step);
    let column = [preferred, ...lowest].find((each) => !taken.has(`${rowOf(node)} ${each}`)) ?? preferred;
    while (taken.has(`${rowOf(node)} ${column}`)) column++;
    taken.add(`${rowOf(node)} ${column}`);
    columns.push(column);
  }
  const centres = columns.map((column, node) => {
    return { x: column * pitch, y: (tops[rowOf(node)] ?? 0) + (heights[rowOf(node)] ?? 0) / 2 };
  });

  const busyUntil: number[] = [];
  const linkPaths = new Array<LinkPath>(links.length);
  for (const [index, [from, to]] of [...links.entries()].sort((one, other) => rowOf(one[1][0]) - rowOf(other[1][0]))) {
    const [top, bottom] = [tops[rowOf(from) + 1] ?? 0, (tops[rowOf(to)] ?? 0) - GAP];
    let x = ((centres[from]?.x ?? 0) + (centres[to]?.x ?? 0)) / 2;
    if (top < bottom) {
      const free = busyUntil.findIndex((row) => row <= rowOf(from));
      const lane = free < 0 ? busyUntil.length : free;
      busyUntil[lane] = rowOf(to);
      x = -pitch / 2 - BESIDE * (lane + 0.5);
    }
    const bends = top < bottom ? [top, bottom].map((y) => ({ x, y })) : [];
    linkPaths[index] = { bends, middle: { x, y: (top + bottom) / 2 } };
  }
  return { centres, linkPaths };
}
