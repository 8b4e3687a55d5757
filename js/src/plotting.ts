/** How uPlot draws the chart. */

import uPlot from "uplot";
import type { Ceilings, Series } from "./curves";
import type { Size } from "./graph/geometry";
import { spread } from "./overlays";
import { colourFor } from "./pixels";
import { formatShort } from "./text";

const GREY = "#828a93";
/** In ems. */
export const PADDING = { top: 0.7, axis: 3.1, bottom: 1.7 };
export const endOf = (last: number) => Math.max(1, last * 1.04);

export function options(
  series: Series[],
  size: Size,
  em: number,
  log: boolean,
  ceilings: Ceilings,
  onHover: (at: number | null) => void,
): uPlot.Options {
  const font = `${Math.round(0.85 * em)}px sans-serif`;
  const axis = { stroke: GREY, font, ticks: { show: false }, grid: { show: false }, gap: 3 };
  const on = (scale: Series["scale"]) => series.find((each) => each.scale === scale);
  const side = (scale: Series["scale"]): uPlot.Axis => {
    const first = on(scale);
    const values = (_: uPlot, splits: (number | null)[]) =>
      splits.map((value) => (value === null ? "" : formatShort(value, splits)));
    return {
      ...axis,
      scale,
      values,
      show: Boolean(first),
      size: PADDING.axis * em,
      space: 2 * em,
      stroke: first && first.style !== "run" ? colourFor(first.colour) : GREY,
    };
  };
  const range =
    (scale: Series["scale"]): uPlot.Range.Function =>
    (_, min, max) => {
      const top = ceilings[scale]?.top ?? Number.POSITIVE_INFINITY;
      if (log && scale === "loss") return [0.9 * (min || 0.1), 1.1 * Math.min(max || 1, top)];
      return uPlot.rangeNum(Math.max(-top, Math.min(0, min ?? 0)), Math.min(max || 1, top), 0.05, true);
    };
  const fraction = series.every(({ metric, scale }) => scale === "loss" || /(accuracy|acc)$/.test(metric));
  const spare = (scale: Series["scale"]) => (on(scale) ? 0 : PADDING.axis * em);
  return {
    ...size,
    padding: [PADDING.top * em, spare("metric"), 0, spare("loss")],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
    hooks: {
      draw: [(chart) => placeBadges(chart, series, em)],
      setCursor: [({ cursor: { idx }, data }) => onHover(idx == null ? null : (data[0][idx] ?? null))],
    },
    scales: {
      x: { time: false, range: (chart) => [0, endOf(chart.data[0].at(-1) ?? 0)] },
      loss: { distr: log ? 3 : 1, range: range("loss") },
      metric: { range: fraction ? [0, 1] : range("metric") },
    },
    axes: [
      {
        ...axis,
        size: PADDING.bottom * em,
        space: 3 * em,
        incrs: [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power)),
      },
      { ...side("loss"), grid: { stroke: `${GREY}30`, width: 1 } },
      { ...side("metric"), side: 1 },
    ],
    series: [
      {},
      ...series.map(({ scale, style, colour, x, dash = [] }) => ({
        scale,
        stroke: colourFor(colour) + (style === "batch" ? "66" : ""),
        width: (em / 13) * { batch: 1, training: 2, validation: 1.5, run: 2 }[style],
        dash: style === "validation" ? [5, 4] : dash.map((length) => length * uPlot.pxRatio),
        spanGaps: true,
        // A line needs two points, and the first few are worth seeing one by one.
        points: {
          size: em / 3,
          fill: colourFor(colour),
          show: (chart: uPlot, index: number) =>
            x.length < 16 && (chart.data[index] as unknown[]).filter((value) => value !== null).length < 16,
        },
      })),
    ],
  };
}

/** Each at the last value of its line. They are elements and not paint, so that they follow the theme. */
function placeBadges(chart: uPlot, series: Series[], em: number) {
  const ends = series.flatMap(({ badge, colour, scale }, index) => {
    const values = (chart.data[index + 1] ?? []) as (number | null)[];
    const last = values.findLastIndex((value) => value !== null);
    if (!badge || last < 0) return [];
    const at: [number, number] = [
      chart.valToPos(chart.data[0][last] ?? 0, "x"),
      chart.valToPos(values[last] ?? 0, scale),
    ];
    return [{ badge, colour, at }];
  });
  const places = spread(
    ends.map(({ at }) => at),
    1.15 * em,
  );
  for (const old of chart.over.querySelectorAll(".regraft-badge")) old.remove();
  for (const [index, { badge, colour }] of ends.entries()) {
    const [left, top] = places[index] ?? [];
    const element = Object.assign(document.createElement("b"), { className: "regraft-badge", textContent: badge });
    Object.assign(element.style, { left: `${left}px`, top: `${top}px`, borderColor: colourFor(colour) });
    chart.over.append(element);
  }
}
