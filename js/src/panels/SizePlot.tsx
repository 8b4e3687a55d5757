/** The quality of several versions against their size. */

import { useState } from "react";
import type { ComparisonView } from "../kernel/messages";
import { spread } from "../overlays";
import { colourFor } from "../pixels";
import { formatLarge, formatMetric } from "../text";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [400, 150, 52, 380, 18, 126];
const SIZES = { flops: "FLOPs", params: "parameters" };

export function SizePlot({ comparison }: { comparison: ComparisonView }) {
  const { names, metrics, quality } = comparison;
  const [[chosen, choose], [size, setSize]] = [useState(quality), useState<keyof typeof SIZES>("flops")];
  const [metric, values = []] = metrics.find(([name]) => name === chosen) ?? [];
  const points = values.flatMap((y, place) => (y === null ? [] : [{ place, x: comparison[size][place] ?? 0, y }]));
  if (points.length === 0) return null;
  const ys = points.map(({ y }) => y);
  const [largest, low, high] = [Math.max(...points.map(({ x }) => x)), Math.min(...ys), Math.max(...ys)];
  const across = (x: number) => LEFT + ((RIGHT - LEFT) * x) / (largest || 1);
  const up = (y: number) => BOTTOM - 8 - (BOTTOM - 8 - TOP) * (high > low ? (y - low) / (high - low) : 0.5);
  const labels = spread(
    points.map(({ x, y }) => [across(x), up(y) - 7]),
    11,
  );
  return (
    <figure className="regraft-size-plot">
      <figcaption className="regraft-row">
        <select aria-label="Quality to plot" value={metric} onChange={({ target }) => choose(target.value)}>
          {metrics.map(([name]) => (
            <option key={name} value={name}>
              {name}
            </option>
          ))}
        </select>
        against
        <select aria-label="Size to plot" value={size} onChange={({ target }) => setSize(target.value as typeof size)}>
          {Object.entries(SIZES).map(([value, name]) => (
            <option key={value} value={value}>
              {name}
            </option>
          ))}
        </select>
      </figcaption>
      <svg viewBox={`0 0 ${WIDTH} ${HEIGHT}`} role="img" aria-label="Quality against size">
        {[...new Set([low, (low + high) / 2, high])].map((y) => (
          <g key={y} transform={`translate(0 ${up(y)})`}>
            <path d={`M${LEFT},0H${RIGHT}`} />
            <text x={LEFT - 6} y={4} textAnchor="end">
              {formatMetric(y, [low, high])}
            </text>
          </g>
        ))}
        {[...new Set([0, largest / 2, largest])].map((x) => (
          <g key={x} transform={`translate(${across(x)} 0)`}>
            <path d={`M0,${TOP}V${BOTTOM}`} />
            <text y={BOTTOM + 15} textAnchor="middle">
              {formatLarge(x)}
            </text>
          </g>
        ))}
        {points.map(({ place, x, y }, at) => (
          <g key={place}>
            <circle cx={across(x)} cy={up(y)} r={4.5} fill={colourFor(place)}>
              <title>{`${names[place]}: ${metric} ${formatMetric(y, ys)}, ${formatLarge(x)} ${SIZES[size]}`}</title>
            </circle>
            <text x={labels[at]?.[0]} y={labels[at]?.[1]} textAnchor="middle" data-label>
              {place + 1}
            </text>
          </g>
        ))}
      </svg>
    </figure>
  );
}
