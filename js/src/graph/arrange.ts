/** Laying out the nodes of one model or group, downward along an axis at x = 0. */

import { groupBy } from "../grouping";
import { arrangeBranches, GAP, type LinkPath } from "./branches";
import { type Box, boundsOf, type Point, type Size } from "./geometry";
import { cutsOf, type Pair, sorted } from "./order";

export interface Arrangement {
  boxes: Box[];
  /** One for each link. */
  linkPaths: LinkPath[];
  bounds: Box;
}

/**
 * Nodes that every path goes through stand on the axis. What lies between two of them is laid out by itself, and if it
 * is to be `narrow`, along its main path.
 */
export function arrange(sizes: Size[], pairs: Pair[], narrow = false): Arrangement {
  const { nodes, links } = sorted([...sizes.keys()], pairs);
  const count = nodes.length;
  const sizeAt = (place: number) => sizes[nodes[place] ?? 0] ?? { width: 0, height: 0 };
  const forward = links.filter(([from, to]) => from < to);
  const [fed, used] = [new Set(forward.map(([, to]) => to)), new Set(forward.map(([from]) => from))];
  const ends = [...nodes.keys()].flatMap((place): Pair[] => [
    ...(fed.has(place) ? [] : [[-1, place] as Pair]),
    ...(used.has(place) ? [] : [[place, count] as Pair]),
  ]);
  const cuts = new Set(cutsOf(count, [...forward, ...ends]));
  const arriving = groupBy([...links.entries()], ([, [, to]]) => to);

  const centres: Point[] = [];
  const linkPaths = new Array<LinkPath>(links.length);
  let first = 0;
  for (let last = 0; last < count; last++) {
    if (!cuts.has(last) && last < count - 1) continue;
    const places = Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
    const own = places.flatMap((to) => arriving.get(to) ?? []).filter(([, [from, to]]) => first <= from && from < to);
    const local = own.map(([, [from, to]]): Pair => [from - first, to - first]);
    const branches =
      places.length <= 2 && own.length === places.length - 1
        ? chain(places.map(sizeAt))
        : arrangeBranches(places.map(sizeAt), local, narrow);
    const between = branches.centres.filter((_, offset) => !cuts.has(first + offset));
    // Branches that join again keep their main one on the axis. Heads spread evenly, however long each is.
    const across = between.map(({ x }) => x);
    const axis = cuts.has(last) ? medianOf(across) : medianOf([...new Set(across)]);
    const shift = { x: -axis, y: (centres[first]?.y ?? 0) - (branches.centres[0]?.y ?? 0) };
    const moved = ({ x, y }: Point) => ({ x: x + shift.x, y: y + shift.y });
    for (const [offset, centre] of branches.centres.entries()) {
      centres[first + offset] = cuts.has(first + offset) ? { ...moved(centre), x: 0 } : moved(centre);
    }
    for (const [offset, [index, [from, to]]] of own.entries()) {
      const { bends = [], middle = shift } = branches.linkPaths[offset] ?? {};
      const [start = shift, end = shift] = [centres[from], centres[to]];
      // A wire to the next row needs no bend, and has to follow an end that was moved on to the axis.
      linkPaths[index] =
        bends.length > 1
          ? { bends: bends.map(moved), middle: moved(middle) }
          : { bends: [], middle: { x: (start.x + end.x) / 2, y: moved(middle).y } };
    }
    first = last;
  }

  const placed = centres.map(({ x, y }, place): Box => {
    const { width, height } = sizeAt(place);
    return { x: x - width / 2, y: y - height / 2, width, height };
  });
  for (const [index, [from, to]] of links.entries()) {
    if (from >= to) linkPaths[index] = loop(boundsOf(placed.slice(to, from + 1)));
  }
  const boxes = new Array<Box>(count);
  for (const [place, box] of placed.entries()) boxes[nodes[place] ?? 0] = box;
  return { boxes, linkPaths, bounds: boundsOf([...boxes, ...linkPaths.flatMap(({ bends }) => bends)]) };
}

function chain([first, second]: Size[]) {
  const bottom = (first?.height ?? 0) / 2;
  const centres = [{ x: 0, y: 0 }, ...(second ? [{ x: 0, y: bottom + GAP + second.height / 2 }] : [])];
  return { centres, linkPaths: [{ bends: [], middle: { x: 0, y: bottom + GAP / 2 } }] };
}

/** The way back up to a layer that is called again. */
function loop(around: Box): LinkPath {
  const x = around.x + around.width + GAP / 2;
  const bends = [around.y + around.height + GAP / 3, around.y - GAP / 3].map((y) => ({ x, y }));
  return { bends, middle: { x, y: around.y + around.height / 2 } };
}

function medianOf(values: number[]): number {
  const ordered = values.toSorted((one, other) => one - other);
  return ((ordered[(ordered.length - 1) >> 1] ?? 0) + (ordered[ordered.length >> 1] ?? 0)) / 2;
}
