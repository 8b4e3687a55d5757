import { useEffect, useMemo, useRef, useState } from "react";
import uPlot from "uplot";
import { aligned, marksOf, type Series, seriesOf, valueAt } from "../curves";
import type { Size } from "../graph/geometry";
import { useReadOnly, useTrait } from "../kernel/hooks";
import { colourFor } from "../pixels";
import { useSize } from "../size";
import { formatMetric, formatShort } from "../text";

const GREY = "#828a93";
/** In ems. */
const PADDING = { top: 0.7, axis: 3.1, bottom: 1.7 };
const endOf = (last: number) => Math.max(1, last * 1.04);

export function Chart() {
  const [curves, batches] = [useTrait("_curves"), useTrait("_batches")];
  const series = useMemo(() => seriesOf(curves, JSON.parse(batches)), [curves, batches]);
  const [log, setLog] = useState(false);
  const [hover, setHover] = useState<number | null>(null);
  const data = useMemo(() => aligned(series, log), [series, log]);
  const frame = useRef<HTMLDivElement>(null);
  const size = useSize(frame);
  const plot = useRef<{ chart: uPlot; key: string } | null>(null);

  useEffect(() => {
    if (!frame.current || !size || series.length === 0) return;
    const key = JSON.stringify([size, log, series.map(({ name }) => name)]);
    if (plot.current?.key === key) return plot.current.chart.setData(data);
    plot.current?.chart.destroy();
    const em = Number.parseFloat(getComputedStyle(frame.current).fontSize);
    plot.current = { chart: new uPlot(options(series, size, em, log, setHover), data, frame.current), key };
  }, [series, data, size, log]);
  useEffect(() => () => plot.current?.chart.destroy(), []);

  const end = endOf(data[0].at(-1) ?? 0);
  return (
    <figure className="regraft-chart" aria-label="Loss and metrics by epoch" data-epochs={curves.epochs.at(-1) ?? 0}>
      <figcaption hidden={series.length === 0}>
        {series.map((each) => {
          const value = valueAt(each, hover);
          return (
            <span key={each.name} data-style={each.style} data-ended={valueAt(each, null) === null}>
              <i style={{ borderColor: colourFor(each.colour) }} />
              {each.name} <b>{value === null ? "–" : formatMetric(value)}</b>
            </span>
          );
        })}
      </figcaption>
      <div className="regraft-plot" ref={frame}>
        {series.length === 0 ? (
          <Invitation />
        ) : (
          <div className="regraft-marks" style={{ inset: `${PADDING.top}em ${PADDING.axis}em ${PADDING.bottom}em` }}>
            {marksOf(curves, (end * 16) / (size?.width ?? 300)).map(({ at, titles }) => (
              <div
                key={at}
                className="regraft-mark"
                style={{ left: `${(100 * at) / end}%` }}
                data-early={at < end / 10}
              >
                <span title={titles.join("\n")}>{titles.length > 1 ? `${titles.length} edits` : titles[0]}</span>
              </div>
            ))}
            {hover !== null && <output>epoch {formatShort(hover)}</output>}
          </div>
        )}
      </div>
      {series.length > 0 && (
        <button
          type="button"
          className="regraft-log"
          aria-label="Log scale"
          aria-pressed={log}
          onClick={() => setLog(!log)}
        >
          log
        </button>
      )}
    </figure>
  );
}

function Invitation() {
  const words = useTrait("_progress").has_data ? "Press Train to see the loss fall." : "Assign editor.data to train.";
  return <p>{useReadOnly() ? "It has not been trained." : words}</p>;
}

function options(
  series: Series[],
  size: Size,
  em: number,
  log: boolean,
  onHover: (at: number | null) => void,
): uPlot.Options {
  const font = `${Math.round(0.85 * em)}px sans-serif`;
  const axis = { stroke: GREY, font, ticks: { show: false }, grid: { show: false }, gap: 3 };
  const on = (scale: Series["scale"]) => series.find((each) => each.scale === scale);
  const side = (scale: Series["scale"]): uPlot.Axis => {
    const first = on(scale);
    const values = (_: uPlot, splits: (number | null)[]) =>
      splits.map((value) => (value === null ? "" : formatShort(value)));
    return {
      ...axis,
      scale,
      values,
      show: Boolean(first),
      size: PADDING.axis * em,
      space: 2 * em,
      stroke: first && colourFor(first.colour),
    };
  };
  const fromZero: uPlot.Range.Function = (_, min, max) => uPlot.rangeNum(Math.min(0, min ?? 0), max || 1, 0.05, true);
  const fraction = series.every(({ name, scale }) => scale === "loss" || /(accuracy|acc)$/.test(name));
  const spare = (scale: Series["scale"]) => (on(scale) ? 0 : PADDING.axis * em);
  return {
    ...size,
    padding: [PADDING.top * em, spare("metric"), 0, spare("loss")],
    legend: { show: false },
    cursor: { y: false, points: { show: false }, drag: { x: false, y: false } },
    hooks: { setCursor: [({ cursor: { idx }, data }) => onHover(idx == null ? null : (data[0][idx] ?? null))] },
    scales: {
      x: { time: false, range: (chart) => [0, endOf(chart.data[0].at(-1) ?? 0)] },
      loss: log ? { distr: 3, range: (_, min, max) => [0.9 * (min || 0.1), 1.1 * (max || 1)] } : { range: fromZero },
      metric: { range: fraction ? [0, 1] : fromZero },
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
      ...series.map(({ scale, style, colour, x }) => ({
        scale,
        stroke: colourFor(colour) + (style === "batch" ? "66" : ""),
        width: (em / 13) * { batch: 1, training: 2, validation: 1.5 }[style],
        dash: style === "validation" ? [5, 4] : [],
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
