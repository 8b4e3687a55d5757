/** What the chart shows of the history. Its x is in epochs: the first ends at 1. */

import type { BatchLosses, CurvesView } from "./kernel/messages";

export type Values = (number | null)[];

export interface Series {
  name: string;
  metric: string;
  x: number[];
  values: Values;
  scale: "loss" | "metric";
  style: "batch" | "training" | "validation" | "run";
  /** The same for a metric and its validation twin. */
  colour: number;
  dash?: number[];
  badge?: string;
}

/** How far past a ceiling a line is drawn. Any further, and the canvas may not draw it at all. */
const HEADROOM = 20;

export const isLoss = (metric: string) => /loss/i.test(metric);
export const scaleOf = (metric: string) => (isLoss(metric) ? "loss" : "metric");

/** A model's own step may return several losses, and none that is called "loss". */
export function seriesOf({ epochs, columns }: CurvesView, batches: BatchLosses): Series[] {
  const base = (name: string) => name.replace(/^val_/, "");
  const names = Object.keys(columns).filter((name) => name !== "learning_rate");
  const losses = batches.map(([name]) => name);
  const bases = [
    ...new Set([...[...losses, ...names].filter((name) => name === "loss"), ...losses, ...names].map(base)),
  ];
  const byEpoch = names
    .map((name): Series => {
      const [scale, values] = [losses.includes(base(name)) ? "loss" : scaleOf(name), columns[name] ?? []] as const;
      const style = name === base(name) ? "training" : "validation";
      return { name, metric: name, x: epochs, values, scale, style, colour: bases.indexOf(base(name)) };
    })
    .sort((one, other) => one.colour - other.colour || one.style.localeCompare(other.style));
  const byBatch = batches.map(([metric, x, values]): Series => {
    return { name: `batch ${metric}`, metric, x, values, scale: "loss", style: "batch", colour: bases.indexOf(metric) };
  });
  return [...byBatch.filter(({ x }) => x.length), ...byEpoch];
}

/** The highest value that an axis makes room for, and the highest of those past it. */
export type Ceilings = Partial<Record<Series["scale"], { top: number; peak: number }>>;

/**
 * For the axes on which something blew up and came down again: a stretch that rose to `factor` times the level at which
 * training began and now stands. With room for that, all else would be one flat line.
 */
export function ceilingsOf(series: Series[], factor: number): Ceilings {
  const ceilings: Ceilings = {};
  const blown = new Set<number>();
  for (const scale of ["loss", "metric"] as const) {
    const lines = series
      .filter((each) => each.scale === scale)
      .map(({ x, values, style }) => ({
        style,
        points: values.flatMap((value, index) =>
          value === null ? [] : [{ at: x[index] ?? 0, size: Math.abs(value) }],
        ),
      }));
    // The first epoch may be the one that blew up. The first batch comes before any update.
    const batches = lines.filter(({ style }) => style === "batch");
    const starts = (batches.length ? batches : lines).map(({ points }) => points.find(({ at }) => !blown.has(at)));
    // The last epoch may have been wound back, so a new level takes two.
    const ends = lines
      .filter(({ style, points }) => style !== "batch" && points.length > (batches.length ? 1 : 0))
      .map(({ points }) => Math.min(...points.slice(-2).map(({ size }) => size)));
    const level = Math.max(0, ...starts.map((point) => point?.size ?? 0), ...ends);
    let [top, peak] = [level, 0];
    for (const { points } of level ? lines : []) {
      let stretch: typeof points = [];
      for (const point of [...points, { at: 0, size: 0 }]) {
        if (point.size > 2 * level) {
          stretch.push(point);
          continue;
        }
        const highest = Math.max(0, ...stretch.map(({ size }) => size));
        if (highest > factor * level) {
          peak = Math.max(peak, highest);
          for (const { at } of stretch) blown.add(at);
        } else top = Math.max(top, highest);
        [top, stretch] = [Math.max(top, point.size), []];
      }
    }
    if (peak > top) ceilings[scale] = { top, peak };
  }
  return ceilings;
}

/** The series over one x. On a log scale, a loss that is not positive has no place. */
export function aligned(series: Series[], log: boolean, ceilings: Ceilings = {}): [number[], ...Values[]] {
  const xs = [...new Set(series.flatMap(({ x }) => x))].sort((one, other) => one - other);
  const columns = series.map(({ x, values, scale }) => {
    const known = new Map(x.map((at, index) => [at, values[index] ?? null]));
    const most = HEADROOM * (ceilings[scale]?.top ?? Number.POSITIVE_INFINITY);
    return xs
      .map((at) => known.get(at) ?? null)
      .map((value) => (value !== null && Math.abs(value) > most ? Math.sign(value) * most : value))
      .map((value) => (log && scale === "loss" && (value ?? 0) <= 0 ? null : value));
  });
  return [xs, ...columns];
}

/** The value nearest to `at`, or the last one. An overlaid run has none past its end. */
export function valueAt({ x, values, style }: Series, at: number | null): number | null {
  let best = x.length - 1;
  if (style === "run" && at !== null && at > (x[best] ?? 0)) return null;
  if (at !== null)
    for (const [index, each] of x.entries()) if (Math.abs(each - at) < Math.abs((x[best] ?? 0) - at)) best = index;
  return values[best] ?? null;
}

/** Edits that are less than `apart` from each other share a mark. */
export function marksOf({ marks }: CurvesView, apart: number): { at: number; titles: string[] }[] {
  const merged: { at: number; titles: string[] }[] = [];
  for (const { at, title } of marks) {
    const last = merged.at(-1);
    if (last && Math.abs(at - last.at) < apart) last.titles.push(title);
    else merged.push({ at, titles: [title] });
  }
  return merged;
}
