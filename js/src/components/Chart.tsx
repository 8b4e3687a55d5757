import { useEffect, useMemo, useRef } from "react";
import uPlot from "uplot";
import { type Line, linesOf, marksOf } from "../curves";
import { type Model, useTrait } from "../kernel";
import type { Size } from "../layout";
import { useSize } from "../size";
import { formatMetric } from "../text";

const COLOURS = ["#e8710a", "#1a82e2", "#1e9e5a", "#a457d6", "#d6455d", "#12a4af"];
const colourOf = (line: Line) => COLOURS[line.colour % COLOURS.length];
const PADDING = { top: 10, axis: 44, bottom: 26 };
const GREY = "#808890";

export function Chart({ model }: { model: Model }) {
  const curves = useTrait(model, "_curves");
  const lines = useMemo(() => linesOf(curves), [curves]);
  const epochs = lines[0]?.values.length ?? 0;
  const frame = useRef<HTMLDivElement>(null);
  const size = useSize(frame);
  const plot = useRef<{ chart: uPlot; key: string } | null>(null);

  useEffect(() => {
    if (!frame.current || !size || lines.length === 0) return;
    const key = JSON.stringify([size, lines.map(({ name }) => name)]);
    const data: uPlot.AlignedData = [
      Array.from({ length: epochs }, (_, index) => index + 1),
      ...lines.map(({ values }) => values),
    ];
    if (plot.current?.key === key) return plot.current.chart.setData(data);
    plot.current?.chart.destroy();
    plot.current = { chart: new uPlot(options(lines, size), data, frame.current), key };
  }, [lines, epochs, size]);
  useEffect(() => () => plot.current?.chart.destroy(), []);

  return (
    <figure className="regraft-chart" aria-label="Loss and metrics by epoch" data-epochs={epochs}>
      <figcaption>
        {lines.map((line) => {
          const last = line.values.at(-1);
          return (
            <span key={line.name}>
              <i style={{ borderColor: colourOf(line), borderTopStyle: line.validation ? "dashed" : "solid" }} />
              {line.name} <b>{last == null ? "–" : formatMetric(last)}</b>
            </span>
          );
        })}
      </figcaption>
      <div className="regraft-plot" ref={frame}>
        {epochs === 0 ? (
          <p>Press Train to see loss and accuracy.</p>
        ) : (
          <div className="regraft-marks" style={{ inset: `${PADDING.top}px ${PADDING.axis}px ${PADDING.bottom}px` }}>
            {marksOf(curves).map(({ x, titles }) => (
              <div
                key={x}
                className="regraft-mark"
                style={{ left: `${(100 * x) / (epochs + 1)}%` }}
                title={titles.join("\n")}
              >
                <span>{titles.length > 1 ? `${titles.length} edits` : titles[0]}</span>
              </div>
            ))}
          </div>
        )}
      </div>
    </figure>
  );
}

function options(lines: Line[], size: Size): uPlot.Options {
  const axis = { stroke: GREY, font: "11px sans-serif", ticks: { show: false }, grid: { show: false }, gap: 4 };
  const on = (scale: Line["scale"]) => lines.find((line) => line.scale === scale);
  const side = (scale: Line["scale"]): uPlot.Axis => {
    const line = on(scale);
    return { ...axis, scale, show: Boolean(line), size: PADDING.axis, space: 28, stroke: line && colourOf(line) };
  };
  const fromZero: uPlot.Range.Function = (_, min, max) => uPlot.rangeNum(Math.min(0, min ?? 0), max || 1, 0.05, true);
  const fraction = lines.every(({ name, scale }) => scale === "loss" || /(accuracy|acc)$/.test(name));
  return {
    ...size,
    padding: [PADDING.top, on("metric") ? 0 : PADDING.axis, 0, on("loss") ? 0 : PADDING.axis],
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: (chart) => [0, chart.data[0].length + 1] },
      loss: { range: fromZero },
      metric: { range: fraction ? [0, 1] : fromZero },
    },
    axes: [
      {
        ...axis,
        size: PADDING.bottom,
        space: 36,
        filter: (chart, splits) => splits.map((epoch) => (epoch >= 1 && epoch <= chart.data[0].length ? epoch : null)),
        incrs: [0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 2, 5].map((step) => step * 10 ** power)),
      },
      { ...side("loss"), grid: { stroke: `${GREY}30`, width: 1 } },
      { ...side("metric"), side: 1 },
    ],
    series: [
      {},
      ...lines.map((line) => ({
        scale: line.scale,
        stroke: colourOf(line),
        width: line.validation ? 1.5 : 2,
        dash: line.validation ? [5, 4] : [],
        spanGaps: true,
        points: { size: 4, space: 14, fill: colourOf(line) },
      })),
    ],
  };
}
