/** Points, boxes, curves and the camera's sums. */

export interface Point {
  x: number;
  y: number;
}
export interface Size {
  width: number;
  height: number;
}
export interface Box extends Point, Size {}
/** A point `p` of the graph is at `p * k + (x, y)` on the screen. */
export interface Camera extends Point {
  k: number;
}
export type Direction = "down" | "right";

export const centreOf = ({ x, y, width, height }: Box): Point => ({ x: x + width / 2, y: y + height / 2 });

export const overlap = (one: Box, other: Box) =>
  one.x <= other.x + other.width &&
  other.x <= one.x + one.width &&
  one.y <= other.y + other.height &&
  other.y <= one.y + one.height;

export const contains = (outer: Box, inner: Box) =>
  outer.x <= inner.x &&
  outer.y <= inner.y &&
  inner.x + inner.width <= outer.x + outer.width &&
  inner.y + inner.height <= outer.y + outer.height;

export function boundsOf(parts: Iterable<Point & Partial<Size>>): Box {
  let [left, top, right, bottom] = [Infinity, Infinity, -Infinity, -Infinity];
  for (const { x, y, width = 0, height = 0 } of parts) {
    [left, top] = [Math.min(left, x), Math.min(top, y)];
    [right, bottom] = [Math.max(right, x + width), Math.max(bottom, y + height)];
  }
  if (left > right) return { x: 0, y: 0, width: 0, height: 0 };
  return { x: left, y: top, width: right - left, height: bottom - top };
}

export const grown = ({ x, y, width, height }: Box, across: number, down = across): Box => ({
  x: x - across,
  y: y - down,
  width: width + 2 * across,
  height: height + 2 * down,
});

/** The part of the graph that is on screen. */
export const seenBy = ({ x, y, k }: Camera, view: Size): Box => ({
  x: -x / k,
  y: -y / k,
  width: view.width / k,
  height: view.height / k,
});

/** An SVG path that passes each point in the direction of the flow. */
export function pathThrough(points: Point[], direction: Direction): string {
  const steps = points.map(({ x, y }, index) => {
    const last = points[index - 1];
    if (!last) return `M${x},${y}`;
    const [midX, midY] = [(last.x + x) / 2, (last.y + y) / 2];
    return direction === "down"
      ? `C${last.x},${midY} ${x},${midY} ${x},${y}`
      : `C${midX},${last.y} ${midX},${y} ${x},${y}`;
  });
  return steps.join("");
}

const MARGIN = 16;

/** The zoom at which the graph just fits the view along one axis, or along both. */
export function fittingZoom(graph: Box, view: Size, ...sizes: (keyof Size)[]): number {
  const along: (keyof Size)[] = sizes.length ? sizes : ["width", "height"];
  return Math.min(...along.map((size) => (view[size] - 2 * MARGIN) / graph[size]));
}

/** Shows the graph in the middle of the view, or from its start if it is too long for that. */
export function framing(graph: Box, view: Size, direction: Direction, k: number): Camera {
  const [axis, centred] = [direction === "down" ? "y" : "x", centredOn(centreOf(graph), view, k)] as const;
  return { ...centred, [axis]: Math.max(centred[axis], MARGIN - graph[axis] * k) };
}

export function centredOn({ x, y }: Point, view: Size, k: number): Camera {
  return { x: view.width / 2 - x * k, y: view.height / 2 - y * k, k };
}

/** The least move that brings a box into view. One that is far away is put in the middle. */
export function revealing(box: Box, camera: Camera, view: Size): Camera {
  const [seen, padded] = [seenBy(camera, view), grown(box, MARGIN / 2)];
  if (!overlap(grown(seen, seen.width / 2, seen.height / 2), box)) return centredOn(centreOf(box), view, camera.k);
  const shift = (start: number, size: number, from: number, room: number) =>
    Math.min(start - from, Math.max(0, start + size - from - room));
  return {
    x: camera.x - camera.k * shift(padded.x, padded.width, seen.x, seen.width),
    y: camera.y - camera.k * shift(padded.y, padded.height, seen.y, seen.height),
    k: camera.k,
  };
}

/** The way to pan while a drag is at an edge or past it, from -1 to 1 on each axis. It is 0 where the graph ends. */
export function pullOf(pointer: Point, seen: Box, graph: Box, edge: number): Point {
  const pull = (axis: "x" | "y", size: "width" | "height") => {
    const [first, last] = [seen[axis] + edge, seen[axis] + seen[size] - edge];
    const past = pointer[axis] - Math.min(last, Math.max(first, pointer[axis]));
    const hasMore = past < 0 ? graph[axis] < first : graph[axis] + graph[size] > last;
    return hasMore ? Math.min(1, Math.max(-1, past / (3 * edge))) : 0;
  };
  return { x: pull("x", "width"), y: pull("y", "height") };
}

/** Moves across the flow just enough that no branch is cut off, if the graph nearly fits. */
export function keptInView(graph: Box, camera: Camera, view: Size, direction: Direction): Camera {
  const [axis, size] = direction === "down" ? (["x", "width"] as const) : (["y", "height"] as const);
  const [start, spare] = [-graph[axis] * camera.k, view[size] - graph[size] * camera.k];
  if (spare < -view[size] / 5) return camera;
  return { ...camera, [axis]: start + (spare < 0 ? spare / 2 : Math.min(spare, Math.max(0, camera[axis] - start))) };
}
