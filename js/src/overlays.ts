/** Several runs on one chart: the present, checkpoints and the control run. There is one metric, and a line a run. */

import { isLoss, type Series, scaleOf } from "./curves";
import type { ColumnsView, OverlayView } from "./kernel/messages";

export interface Run extends ColumnsView {
  title: string;
  look: Look;
}

/** Runs differ in all three, so none is told by its colour alone. The badge stands at the end of the line. */
export interface Look {
  colour: number;
  dash: number[];
  badge: string;
}

export const PRESENT: Look = { colour: 0, dash: [], badge: "" };
export const CONTROL: Look = { colour: 1, dash: [7, 4], badge: "C" };
const DASHES = [
  [2, 3],
  [9, 3, 2, 3],
  [14, 4],
  [2, 7],
  [9, 3, 2, 3, 2, 3],
  [4, 4],
];

export const lookOf = (slot: number): Look => ({
  colour: slot + 2,
  dash: DASHES[slot % DASHES.length] ?? [],
  badge: String(slot + 1),
});

/** None if nothing is overlaid. */
export function runsOf(present: ColumnsView, overlays: OverlayView[], control: ColumnsView | null): Run[] {
  const others = [
    ...(control ? [{ ...control, title: "Control", look: CONTROL }] : []),
    ...overlays.map((each) => ({ ...each, look: lookOf(each.slot) })),
  ];
  return others.length ? [{ ...present, title: "Now", look: PRESENT }, ...others] : [];
}

/** The metrics that any run has. The first is the one to start with: a loss, on validation data if there is some. */
export function metricsOf(runs: Run[]): string[] {
  const names = new Set(runs.flatMap(({ columns }) => Object.keys(columns)));
  names.delete("learning_rate");
  const sharing = (name: string) => runs.filter(({ columns }) => name in columns).length;
  const losses = ["val_loss", "loss"].filter((name) => names.has(name));
  return [
    ...new Set([...losses.sort((one, other) => sharing(other) - sharing(one)), ...[...names].filter(isLoss), ...names]),
  ];
}

export const overlaid = (runs: Run[], metric: string): Series[] =>
  runs.map(({ title, look, epochs, columns }) => ({
    name: title,
    metric,
    x: epochs,
    values: columns[metric] ?? [],
    scale: scaleOf(metric),
    style: "run",
    ...look,
  }));

/** Runs that share their past end at one point, so a badge that would cover another moves to its left. */
export function spread(points: [number, number][], size: number): [number, number][] {
  const placed: [number, number][] = [];
  for (let [x, y] of points) {
    while (placed.some(([left, top]) => Math.abs(left - x) < 0.99 * size && Math.abs(top - y) < size)) x -= size;
    placed.push([x, y]);
  }
  return placed;
}
