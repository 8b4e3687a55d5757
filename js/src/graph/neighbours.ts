/** Where the arrow keys lead. */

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
