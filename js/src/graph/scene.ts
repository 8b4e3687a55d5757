/** Where everything goes, given what is folded. */

import { type Arrangement, arrange } from "./arrange";
import { type Box, boundsOf, centreOf, type Direction, grown, overlap, type Point, type Size } from "./geometry";
import { type Folds, type Item, isOpen, single } from "./groups";
import { GAP } from "./knots";
import { type Layer, outputId, type Wire } from "./layers";
import type { Pair } from "./order";

export const LAYER: Size = { width: 244, height: 54 };
const OUTPUT: Size = { width: 76, height: 24 };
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

export interface Scene {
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
  parent: Seat | null;
  links: Pair[];
  hops: Map<string, Hop>;
  inner: Map<Item, Level>;
  arrangement: Arrangement;
  origin: Point;
}
type Seat = [level: Level, node: number];
interface Hop {
  level: Level;
  link: number;
  users: number;
}

interface Staging {
  items: Item[];
  /** The wires among `items`, ghosts included. */
  laidWires: Wire[];
  /** Those to draw. One that is not laid out is drawn straight. */
  wires: Wire[];
  /** Layers that are not laid out, with their corners. One that has none goes beside the rest. */
  floating: [Layer, Point | null][];
  folds: Folds;
  direction: Direction;
}

export function sceneOf({ items, laidWires, wires, floating, folds, direction }: Staging): Scene {
  // All is laid out downward, and mirrored in the diagonal at the end if the flow is to the right.
  const turn = <Part extends Point & Partial<Size>>(part: Part): Part =>
    direction === "down" ? part : { ...part, x: part.y, y: part.x, width: part.height, height: part.width };
  const seats = new Map<string, Seat>();
  const outputs = new Map(laidWires.filter(({ before }) => before === null).map((wire) => [wire.to, outputOf(wire)]));
  const top = levelOf([...items, ...outputs.values()], null, folds, seats);

  const ways = new Map<string, Hop[]>();
  const keyOf = ({ from, to }: Wire, idOf: (path: string) => string | undefined) => `${idOf(from)}\n${idOf(to)}`;
  for (const wire of laidWires) {
    const [from, to] = [seats.get(wire.from), seats.get(wire.to)];
    const key = keyOf(wire, (path) => itemAt(seats.get(path))?.id);
    if (from && to && !ways.has(key) && (from !== to || wire.after === wire.before))
      ways.set(key, hopsBetween(from, to));
  }

  const sizeOf = (item: Item, level: Level): Size => {
    const inner = level.inner.get(item);
    if (inner) return frameOf(measure(inner));
    const { width, height } = turn({ x: 0, y: 0, ...(item.kind === "output" ? OUTPUT : LAYER) });
    return { width, height };
  };
  const frameOf = ({ bounds }: Arrangement): Size => {
    const half = Math.max(-bounds.x, bounds.x + bounds.width) + (direction === "down" ? PADDING : HEADER);
    return { width: 2 * half, height: bounds.height - 2 * PADDING };
  };
  const measure = (level: Level) => {
    const sizes = level.items.map((item) => sizeOf(item, level));
    const way = level.parent ? [{ width: 0, height: 0 }] : [];
    level.arrangement = arrange([...way, ...sizes, ...way], level.parent ? withWaysThrough(level) : level.links);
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
      inner.origin = { x: centreOf(box).x, y: box.y - inner.arrangement.bounds.y - PADDING / 3 };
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
  for (const [id, seat] of seats) shown.set(id, shown.get(id) ?? (shown.get(itemAt(seat)?.id ?? id) as Placed));
  const routes = new Map<string, Route>();
  for (const wire of wires) {
    const [source, target] = [shown.get(wire.from), shown.get(wire.to)];
    if (!source || !target || (source === target && wire.after !== wire.before)) continue;
    const id = keyOf(wire, (path) => shown.get(path)?.item.id);
    if (!routes.has(id)) {
      const [points, middle] = courseOf(turn(source), turn(target), ways.get(id) ?? []);
      const turned = points.map(turn);
      routes.set(id, { id, source, target, wires: [], points: turned, middle: turn(middle), bounds: boundsOf(turned) });
    }
    routes.get(id)?.wires.push(wire);
  }
  const bounds = boundsOf([...placed, ...[...routes.values()].map((route) => grown(route.bounds, 10, 0))]);
  return { placed, shown, routes: [...routes.values()], bounds, direction };
}

/** A corner near this one, at which a new layer would cover no other. */
export function clearOf(scene: Scene, corner: Point): Point {
  const covered = scene.placed.find((each) => overlap(grown(each, 8), { ...corner, ...LAYER }));
  if (!covered) return corner;
  const past =
    scene.direction === "down" ? { x: covered.x + covered.width + 16 } : { y: covered.y + covered.height + 16 };
  return clearOf(scene, { ...corner, ...past });
}

const outputOf = ({ from }: Wire): Item => {
  return { id: outputId(from), kind: "output", layer: null, members: [], children: [], label: from, repeats: 1 };
};

const moved = <Part extends Point>(part: Part, by: Point): Part => ({ ...part, x: part.x + by.x, y: part.y + by.y });

const itemAt = (seat: Seat | undefined) => seat?.[0].items[seat[1] - Number(Boolean(seat[0].parent))];

function levelOf(items: Item[], parent: Seat | null, folds: Folds, seats: Map<string, Seat>): Level {
  const [arrangement, origin] = [arrange([], []), { x: 0, y: 0 }];
  const level: Level = { items, parent, links: [], hops: new Map(), inner: new Map(), arrangement, origin };
  const seatAll = (item: Item, seat: Seat) => {
    seats.set(item.id, seat);
    for (const child of item.children) seatAll(child, seat);
  };
  for (const [index, item] of items.entries()) {
    const seat: Seat = [level, index + Number(Boolean(parent))];
    if (isOpen(item, folds)) level.inner.set(item, levelOf(item.children, seat, folds, seats));
    else seatAll(item, seat);
  }
  return level;
}

/** Out of the frames around one end, across, and into those around the other. */
function hopsBetween(from: Seat, to: Seat): Hop[] {
  const around = (seat: Seat | null): Seat[] => (seat ? [seat, ...around(seat[0].parent)] : []);
  const [leaving, entering] = [around(from), around(to)];
  let across = [from, to];
  while (leaving.length && leaving.at(-1)?.[0] === entering.at(-1)?.[0]) {
    across = [leaving.pop() as Seat, entering.pop() as Seat];
  }
  const [[level, start], [, end]] = across as [Seat, Seat];
  return [
    ...leaving.map(([inner, node]) => hop(inner, node, inner.items.length + 1)),
    hop(level, start, end),
    ...entering.reverse().map(([inner, node]) => hop(inner, 0, node)),
  ];
}

function hop(level: Level, from: number, to: number): Hop {
  const found = level.hops.get(`${from} ${to}`) ?? { level, link: level.links.push([from, to]) - 1, users: 0 };
  level.hops.set(`${from} ${to}`, found);
  found.users++;
  return found;
}

/** A frame's first and last nodes keep their distance from its edge, whether or not a wire goes there. */
function withWaysThrough(level: Level): Pair[] {
  const out = level.items.length + 1;
  const forward = level.links.filter(([from, to]) => from < to);
  const [fed, used] = [new Set(forward.map(([, to]) => to)), new Set(forward.map(([from]) => from))];
  for (let node = 1; node < out; node++) {
    if (!fed.has(node)) hop(level, 0, node);
    if (!used.has(node)) hop(level, node, out);
  }
  return level.links;
}

function courseOf(source: Box, target: Box, hops: Hop[]): [points: Point[], middle: Point] {
  const courses = hops.map(({ level, link, users }) => {
    const { bends = [], middle = level.origin } = level.arrangement.courses[link] ?? {};
    const across = !level.parent || !level.links[link]?.some((node) => node === 0 || node > level.items.length);
    return {
      bends: bends.map((bend) => moved(bend, level.origin)),
      middle: moved(middle, level.origin),
      users,
      across,
    };
  });
  const bends = courses.flatMap((course) => course.bends);
  const end = (box: Box, toward: Point | undefined, y: number) => {
    const { x } = centreOf(box);
    return { x: Math.min(Math.max(toward?.x ?? x, x - box.width / 3), x + box.width / 3), y };
  };
  const [start, finish] = [end(source, bends[0], source.y + source.height), end(target, bends.at(-1), target.y)];
  // The button goes on a stretch that no other wire shares.
  const own = courses.filter(({ users }) => users === 1);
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
