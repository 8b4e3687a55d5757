/** Where everything goes, given what is folded. */

import { type Arrangement, arrange } from "./arrange";
import { GAP } from "./branches";
import { type Box, boundsOf, centreOf, type Direction, grown, overlap, type Point, type Size } from "./geometry";
import { type Folds, type Item, isOpen, single } from "./groups";
import { type Layer, outputId, type Wire } from "./layers";
import type { Pair } from "./order";

export const LAYER: Size = { width: 244, height: 54 };
const OUTPUT: Size = { width: 76, height: 24 };
const STEP: Size = { width: 132, height: 22 };
const [PADDING, HEADER] = [12, 28];

/** An open one is drawn as a frame around its children. */
export interface Placed extends Box {
  item: Item;
  open: boolean;
}

export interface Route {
  id: string;
  source: Placed;
  target: Placed;
  /** More than one where an end is folded. */
  wires: Wire[];
  points: Point[];
  middle: Point;
  bounds: Box;
}

export interface Layout {
  /** A frame comes before what is in it. */
  placed: Placed[];
  /** What stands for each item and layer: itself, or the folded group that it is in. */
  shown: Map<string, Placed>;
  routes: Route[];
  bounds: Box;
  direction: Direction;
}

/** A frame's nodes are a way in, its children, and a way out. */
interface Level {
  items: Item[];
  parent: Position | null;
  links: Pair[];
  segments: Map<string, Segment>;
  inner: Map<Item, Level>;
  arrangement: Arrangement;
  origin: Point;
}
type Position = [level: Level, node: number];
interface Segment {
  level: Level;
  link: number;
  users: number;
}

interface LayoutInput {
  items: Item[];
  /** The wires among `items`, hidden ones included. */
  laidWires: Wire[];
  /** Those to draw. One that is not laid out is drawn straight. */
  wires: Wire[];
  /** Layers that are not laid out, with their corners. One that has none goes beside the rest. */
  floating: [Layer, Point | null][];
  folds: Folds;
  direction: Direction;
}

export function layoutOf({ items, laidWires, wires, floating, folds, direction }: LayoutInput): Layout {
  // All is laid out downward, and mirrored in the diagonal at the end if the flow is to the right.
  const turn = <Part extends Point & Partial<Size>>(part: Part): Part =>
    direction === "down" ? part : { ...part, x: part.y, y: part.x, width: part.height, height: part.width };
  const positions = new Map<string, Position>();
  const outputs = new Map(laidWires.filter(({ before }) => before === null).map((wire) => [wire.to, outputOf(wire)]));
  const top = levelOf([...items, ...outputs.values()], null, folds, positions);

  const ways = new Map<string, Segment[]>();
  const keyOf = ({ from, to }: Wire, idOf: (path: string) => string | undefined) => `${idOf(from)}\n${idOf(to)}`;
  for (const wire of laidWires) {
    const [from, to] = [positions.get(wire.from), positions.get(wire.to)];
    const key = keyOf(wire, (path) => itemAt(positions.get(path))?.id);
    if (from && to && !ways.has(key) && (from !== to || isLoop(wire, itemAt(from))))
      ways.set(key, segmentsBetween(from, to));
  }

  const sizeOf = (item: Item, level: Level): Size => {
    const inner = level.inner.get(item);
    if (inner) return frameOf(item, measure(inner));
    const { width, height } = turn({
      x: 0,
      y: 0,
      ...(item.kind === "output" ? OUTPUT : item.kind === "step" ? STEP : LAYER),
    });
    return { width, height };
  };
  const frameOf = (item: Item, { bounds }: Arrangement): Size => {
    const half = bounds.width / 2 + Math.abs(centreOf(bounds).x - middleOf(item, bounds));
    return { width: 2 * (half + (direction === "down" ? PADDING : HEADER)), height: bounds.height - 2 * PADDING };
  };
  const measure = (level: Level) => {
    const sizes = level.items.map((item) => sizeOf(item, level));
    const way = level.parent ? [{ width: 0, height: 0 }] : [];
    const links = level.parent ? withWaysThrough(level) : level.links;
    level.arrangement = arrange([...way, ...sizes, ...way], links, itemAt(level.parent)?.kind === "holder");
    return level.arrangement;
  };
  measure(top);

  const placed: Placed[] = [];
  const place = (level: Level) => {
    for (const [index, item] of level.items.entries()) {
      const box = moved(level.arrangement.boxes[index + Number(Boolean(level.parent))] as Box, level.origin);
      const inner = level.inner.get(item);
      placed.push({ ...turn(box), item, open: Boolean(inner) });
      if (!inner) continue;
      const { bounds } = inner.arrangement;
      inner.origin = { x: centreOf(box).x - middleOf(item, bounds), y: box.y - bounds.y - PADDING / 3 };
      place(inner);
    }
  };
  place(top);
  const laid = boundsOf(placed);
  for (const [index, [layer, corner]] of floating.entries()) {
    const at = corner ?? { x: laid.x + laid.width + 24, y: laid.y + index * (LAYER.height + 40) };
    placed.push({ ...at, ...LAYER, item: single(layer), open: false });
    const wire = wires.find(({ after, before }) => after === layer.path && before === null);
    const below = turn({ x: 0, y: direction === "down" ? LAYER.height + 12 : LAYER.width / 2 + 70 });
    const centred = moved({ x: (LAYER.width - OUTPUT.width) / 2, y: (LAYER.height - OUTPUT.height) / 2 }, at);
    if (wire) placed.push({ ...moved(centred, below), ...OUTPUT, item: outputOf(wire), open: false });
  }

  const shown = new Map(placed.map((each) => [each.item.id, each]));
  for (const [id, position] of positions)
    shown.set(id, shown.get(id) ?? (shown.get(itemAt(position)?.id ?? id) as Placed));
  const routes = new Map<string, Route>();
  for (const wire of wires) {
    const [source, target] = [shown.get(wire.from), shown.get(wire.to)];
    if (!source || !target || wire.hidden || (source === target && !isLoop(wire, source.item))) continue;
    const id = keyOf(wire, (path) => shown.get(path)?.item.id);
    if (!routes.has(id)) {
      const [points, middle] = pointsOf(turn(source), turn(target), ways.get(id) ?? []);
      const turned = points.map(turn);
      routes.set(id, { id, source, target, wires: [], points: turned, middle: turn(middle), bounds: boundsOf(turned) });
    }
    routes.get(id)?.wires.push(wire);
  }
  const bounds = boundsOf([...placed, ...[...routes.values()].map((route) => grown(route.bounds, 10, 0))]);
  return { placed, shown, routes: [...routes.values()], bounds, direction };
}

/** A corner near this one, at which a new layer would cover no other. */
export function clearOf(layout: Layout, corner: Point): Point {
  const covered = layout.placed.find((each) => overlap(grown(each, 8), { ...corner, ...LAYER }));
  if (!covered) return corner;
  const past =
    layout.direction === "down" ? { x: covered.x + covered.width + 16 } : { y: covered.y + covered.height + 16 };
  return clearOf(layout, { ...corner, ...past });
}

/** A frame is centred on its axis, so that the flow runs straight through. Not so a layer's, if half would be empty. */
const middleOf = ({ layer }: Item, bounds: Box) =>
  layer && Math.abs(centreOf(bounds).x) > LAYER.width / 4 ? centreOf(bounds).x : 0;

/** A layer that feeds itself. What a block's code does inside it is not drawn around it. */
const isLoop = ({ after, before, fixed }: Wire, item?: Item) => after === before && (!fixed || item?.id === after);

const outputOf = ({ from }: Wire): Item => {
  return { id: outputId(from), kind: "output", layer: null, members: [], children: [], label: from, repeats: 1 };
};

const moved = <Part extends Point>(part: Part, by: Point): Part => ({ ...part, x: part.x + by.x, y: part.y + by.y });

const itemAt = (position: Position | null | undefined) =>
  position?.[0].items[position[1] - Number(Boolean(position[0].parent))];

function levelOf(items: Item[], parent: Position | null, folds: Folds, positions: Map<string, Position>): Level {
  const [arrangement, origin] = [arrange([], []), { x: 0, y: 0 }];
  const level: Level = { items, parent, links: [], segments: new Map(), inner: new Map(), arrangement, origin };
  const positionAll = (item: Item, position: Position) => {
    positions.set(item.id, position);
    for (const child of item.children) positionAll(child, position);
  };
  for (const [index, item] of items.entries()) {
    const position: Position = [level, index + Number(Boolean(parent))];
    positions.set(item.id, position); // A wire ends at the frame of a layer that holds sublayers.
    if (isOpen(item, folds)) level.inner.set(item, levelOf(item.children, position, folds, positions));
    else positionAll(item, position);
  }
  return level;
}

/** Out of the frames around one end, across, and into those around the other. */
function segmentsBetween(from: Position, to: Position): Segment[] {
  const around = (position: Position | null): Position[] => (position ? [position, ...around(position[0].parent)] : []);
  const [leaving, entering] = [around(from), around(to)];
  let across = [from, to];
  while (leaving.length && leaving.at(-1)?.[0] === entering.at(-1)?.[0]) {
    across = [leaving.pop() as Position, entering.pop() as Position];
  }
  const [[level, start], [, end]] = across as [Position, Position];
  return [
    ...leaving.map(([inner, node]) => segmentOf(inner, node, inner.items.length + 1)),
    segmentOf(level, start, end),
    ...entering.reverse().map(([inner, node]) => segmentOf(inner, 0, node)),
  ];
}

function segmentOf(level: Level, from: number, to: number): Segment {
  const found = level.segments.get(`${from} ${to}`) ?? { level, link: level.links.push([from, to]) - 1, users: 0 };
  level.segments.set(`${from} ${to}`, found);
  found.users++;
  return found;
}

/** A frame's first and last nodes keep their distance from its edge, whether or not a wire goes there. */
function withWaysThrough(level: Level): Pair[] {
  const out = level.items.length + 1;
  const forward = level.links.filter(([from, to]) => from < to);
  const [fed, used] = [new Set(forward.map(([, to]) => to)), new Set(forward.map(([from]) => from))];
  for (let node = 1; node < out; node++) {
    if (!fed.has(node)) segmentOf(level, 0, node);
    if (!used.has(node)) segmentOf(level, node, out);
  }
  return level.links;
}

function pointsOf(source: Box, target: Box, segments: Segment[]): [points: Point[], middle: Point] {
  const linkPaths = segments.map(({ level, link, users }) => {
    const { bends = [], middle = level.origin } = level.arrangement.linkPaths[link] ?? {};
    const across = !level.parent || !level.links[link]?.some((node) => node === 0 || node > level.items.length);
    return {
      bends: bends.map((bend) => moved(bend, level.origin)),
      middle: moved(middle, level.origin),
      users,
      across,
    };
  });
  const bends = linkPaths.flatMap((linkPath) => linkPath.bends);
  const end = (box: Box, toward: Point | undefined, y: number) => {
    const { x } = centreOf(box);
    return { x: Math.min(Math.max(toward?.x ?? x, x - box.width / 3), x + box.width / 3), y };
  };
  const [start, finish] = [end(source, bends[0], source.y + source.height), end(target, bends.at(-1), target.y)];
  // The button goes on a stretch that no other wire shares.
  const own = linkPaths.filter(({ users }) => users === 1);
  const chosen = own.find(({ bends }) => bends.length) ?? own.find(({ across }) => across) ?? own[0];
  const bend = bends[bends.length >> 1];
  if (bend) return [[start, ...bends, finish], chosen?.bends.length ? chosen.middle : bend];
  // It crosses over in the gap between two rows, where it meets no layer.
  const middle = { x: (start.x + finish.x) / 2, y: chosen?.middle.y ?? (start.y + finish.y) / 2 };
  const crossing = chosen
    ? [
        { ...start, y: middle.y - GAP / 2 },
        { ...finish, y: middle.y + GAP / 2 },
      ]
    : [];
  return [[start, ...bends, ...crossing.filter(({ y }) => start.y < y && y < finish.y), finish], middle];
}
