/** The importance of a layer's units, and the loss at each width that has been tried, as shapes. */

import type { ReportView } from "./kernel/messages";

export const keptShare = (shares: number[], count: number) =>
  count >= shares.length
    ? 1
    : Math.min(
        1,
        shares.slice(0, count).reduce((sum, share) => sum + share, 0),
      );

/** A path of bars, each one wide and up to one high. Heights go by the square root, so the small ones still show. */
export function barsOf(shares: number[], start: number, end: number): string {
  const [most, width] = [Math.max(...shares) || 1, shares.length > 100 ? 1 : 0.85];
  const bar = (share: number, place: number) =>
    `M${start + place},1h${width}v${-Math.sqrt(share / most).toFixed(3)}h${-width}z`;
  return shares.slice(start, end).map(bar).join("");
}

/** The loss at each width, the present one too. `height` is from 0 for the lowest to 1 for the highest. */
export function lossCurve(tried: (readonly [number, Pick<ReportView, "before" | "after">])[], size: number) {
  const losses = new Map(tried.map(([count, { after }]) => [count, after.loss]));
  losses.set(size, tried[0]?.[1].before.loss);
  const known = [...losses].flatMap(([count, loss]) => (loss === undefined ? [] : [{ count, loss }]));
  const [low, high] = [Math.min, Math.max].map((end) => end(...known.map(({ loss }) => loss))) as [number, number];
  return known.map((each) => ({ ...each, height: (each.loss - low) / (high - low || 1) }));
}
