/** What the chart shows of the history. Its x is in epochs: the first ends at 1. */

import type { Curves } from "./kernel/protocol";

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

export const scaleOf = (metric: string) => (/(^|_)loss$/.test(metric) ? "loss" : "metric");

export function seriesOf({ epochs, columns }: Curves, [x = [], values = []]: [number[]?, Values?]): Series[] {
  const base = (name: string) => name.replace(/^val_/, "");
  const names = Object.keys(columns).filter((name) => name !== "learning_rate");
  const bases = [...new Set(["loss", ...names.map(base)])];
  const byEpoch = names
    .map((name): Series => {
      const [scale, values] = [scaleOf(name), columns[name] ?? []] as const;
      const style = name === base(name) ? "training" : "validation";
      return { name, metric: name, x: epochs, values, scale, style, colour: bases.indexOf(base(name)) };
    })
    .sort((one, other) => one.colour - other.colour || one.style.localeCompare(other.style));
  const byBatch: Series = { name: "batch loss", metric: "loss", x, values, scale: "loss", style: "batch", colour: 0 };
  return x.length ? [byBatch, ...byEpoch] : byEpoch;
}

/** The series over one x. On a log scale, a loss that is not positive has no place. */
export function aligned(series: Series[], log: boolean): [number[], ...Values[]] {
  const xs = [...new Set(series.flatMap(({ x }) => x))].sort((one, other) => one - other);
  const columns = series.map(({ x, values, scale }) => {
    const known = new Map(x.map((at, index) => [at, values[index] ?? null]));
    return xs
      .map((at) => known.get(at) ?? null)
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
export function marksOf({ marks }: Curves, apart: number): { at: number; titles: string[] }[] {
  const merged: { at: number; titles: string[] }[] = [];
  for (const { at, title } of marks) {
    const last = merged.at(-1);
    if (last && Math.abs(at - last.at) < apart) last.titles.push(title);
    else merged.push({ at, titles: [title] });
  }
  return merged;
}
