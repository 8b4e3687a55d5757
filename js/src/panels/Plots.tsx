/** How predictions turn out, as pictures. */

import { type CSSProperties, useMemo } from "react";
import { PictureView } from "../components/PictureView";
import { groupBy } from "../grouping";
import type { Boundary, OutcomeInsight, Picture } from "../kernel/messages";
import { boundaryPixels, colourFor, diverging } from "../pixels";
import { formatShare, formatShort } from "../text";

const dot = (x: number, y: number) => `M${x.toFixed(1)},${y.toFixed(1)}h0`;
const percent = (value: number, [low = 0, high = 0]: number[]) => (100 * (value - low)) / (high - low || 1);

/** What the colours of a picture stand for. A photo has none. */
export function Scale({ picture: { channels, low, high } }: { picture: Picture }) {
  if (channels !== 1) return null;
  return (
    <small className="regraft-scale" data-signed={low < 0}>
      {formatShort(low, [high])} <i /> {formatShort(high, [low])}
    </small>
  );
}

export function BoundaryPlot({ boundary }: { boundary: Boundary }) {
  const pixels = useMemo(() => boundaryPixels(boundary), [boundary]);
  const { picture, points, classes, x, y } = boundary;
  const colourOf = (value: number) => {
    if (classes) return colourFor(value);
    const signed = Math.round(percent(value, [picture.low, picture.high]) / 10) / 5 - 1;
    const [red, green, blue, alpha = 0] = diverging(Math.max(-1, Math.min(1, signed)));
    return `color-mix(in srgb, rgb(${red} ${green} ${blue}) ${formatShare(alpha / 255)}, #ddd)`;
  };
  const path = (some: typeof points) =>
    some.map(([across = 0, up = 0]) => dot(percent(across, x), 100 - percent(up, y))).join("");
  return (
    <div className="regraft-square regraft-boundary">
      <PictureView picture={picture} pixels={pixels} label="Decision boundary" />
      <svg viewBox="0 0 100 100" aria-hidden="true">
        <path className="regraft-halos" d={path(points)} />
        {[...groupBy(points, ([, , value = 0]) => colourOf(value))].map(([colour, some]) => (
          <path key={colour} style={{ stroke: colour }} d={path(some)} />
        ))}
      </svg>
    </div>
  );
}

const rangeOf = (values: number[]): [number, number] => [Math.min(...values), Math.max(...values)];
const formatRange = (range: [number, number]) => range.map((end) => formatShort(end, range)).join(" to ");

/** The line is where the two are equal. The upright axis leaves room for all of it, however far off the predictions. */
export function ScatterPlot({
  scatter: { true: truths, predicted },
}: {
  scatter: NonNullable<OutcomeInsight["scatter"]>;
}) {
  const [x, y] = [rangeOf(truths), rangeOf([...truths, ...predicted])];
  const across = (value: number) => 10 + 0.86 * percent(value, x);
  const up = (value: number) => 90 - 0.86 * percent(value, y);
  return (
    <svg
      className="regraft-square regraft-scatter"
      viewBox="0 0 100 100"
      role="img"
      aria-label="Predicted against true"
    >
      <line x1={across(x[0])} y1={up(x[0])} x2={across(x[1])} y2={up(x[1])} />
      <path d={truths.map((value, row) => dot(across(value), up(predicted[row] ?? value))).join("")} />
      <text x={53} y={98}>
        true, {formatRange(x)}
      </text>
      <text transform="translate(6 50) rotate(-90)">predicted, {formatRange(rangeOf(predicted))}</text>
    </svg>
  );
}

/** Rows are true classes. Each cell is shaded by its share of its row. A small one has no room for numbers. */
export function Confusion({
  confusion: { classes, counts, totals },
  names = [],
  small,
}: {
  confusion: NonNullable<OutcomeInsight["confusion"]>;
  names?: string[];
  small?: boolean;
}) {
  const shade = (row: number[], truth: number, guess: number) => {
    const share = (row[guess] ?? 0) / (totals[truth] || 1);
    return {
      "--rg-cell": truth === guess ? colourFor(1) : colourFor(4),
      "--rg-share": formatShare((small ? 1 : 0.55) * Math.sqrt(share)),
    } as CSSProperties;
  };
  if (small) {
    return (
      <div
        className="regraft-square regraft-cells"
        role="img"
        aria-label="Small confusion matrix"
        style={{ gridTemplateColumns: `repeat(${classes.length}, 1fr)` }}
      >
        {counts.flatMap((row, truth) =>
          classes.map((name, guess) => <i key={`${classes[truth]} ${name}`} style={shade(row, truth, guess)} />),
        )}
      </div>
    );
  }
  return (
    <table
      className="regraft-confusion"
      aria-label="Confusion matrix"
      data-words={names.some(({ length }) => length > 2)}
    >
      <thead>
        <tr>
          <td />
          {classes.map((name, guess) => (
            <th key={name} scope="col">
              <span>{names[guess] ?? name}</span>
            </th>
          ))}
        </tr>
      </thead>
      <tbody>
        {counts.map((row, truth) => (
          <tr key={classes[truth]}>
            <th scope="row">{names[truth] ?? classes[truth]}</th>
            {classes.map((name, guess) => (
              <td key={name} style={shade(row, truth, guess)}>
                {row[guess] || ""}
              </td>
            ))}
          </tr>
        ))}
      </tbody>
    </table>
  );
}
