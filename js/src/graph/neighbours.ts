/** Where the arrow keys lead, and where the focus goes when its layer does. */

import { centreOf } from "./geometry";
import type { Layout, Placed } from "./layout";

const STEPS: Record<string, [number, number]> = {
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
};

/** The nearest layer or header in that direction. Along the flow it goes row by row, so that none is passed over. */
export function neighbourOf(layout: Layout, from: Placed, key: string): Placed | undefined {
  const stops = layout.placed.filter(({ item }) => item.members.length > 0);
  if (key === "Home" || key === "End") return stops.at(key === "Home" ? 0 : -1);
  const [right = 0, down = 0] = STEPS[key] ?? [];
  const pointOf = (placed: Placed) => {
    if (!placed.open) return centreOf(placed);
    return layout.direction === "down" ? { ...centreOf(placed), y: placed.y } : { ...centreOf(placed), x: placed.x };
  };
  const [start, along] = [pointOf(from), (layout.direction === "down") === (down !== 0)];
  let [best, least] = [undefined as Placed | undefined, Infinity];
  for (const stop of stops) {
    const { x, y } = pointOf(stop);
    const ahead = (x - start.x) * right + (y - start.y) * down;
    const aside = Math.abs((x - start.x) * down + (y - start.y) * right);
    const distance = along ? ahead + aside / 100 : ahead / 100 + aside;
    if (ahead > 1 && distance < least) [best, least] = [stop, distance];
  }
  return best;
}

/** What has come in the place of an item that an edit took away, as a renamed layer does. */
export function replacementOf(id: string, before: Layout, after: Layout): Placed | undefined {
  const next = after.placed[before.placed.findIndex(({ item }) => item.id === id)];
  return next?.item.members.length && !before.shown.has(next.item.id) ? next : undefined;
}

/** Where the focus goes from such an item: to its replacement, or else the next layer that is left, or the last. */
export function successorOf(id: string, before: Layout, after: Layout): Placed | undefined {
  const later = before.placed.slice(before.placed.findIndex(({ item }) => item.id === id));
  const left = later.map(({ item }) => after.shown.get(item.id));
  const isStop = (placed?: Placed) => Boolean(placed?.item.members.length) && placed?.item.kind !== "step";
  return after.shown.get(id) ?? replacementOf(id, before, after) ?? left.find(isStop) ?? after.placed.findLast(isStop);
}
