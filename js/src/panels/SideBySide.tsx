/** Input, target and output of a few rows: as images, as masks, or as bars. */

import { useMemo } from "react";
import { PictureView } from "../components/PictureView";
import type { Picture, PicturedRow, SideBySide } from "../kernel/messages";
import { bytesOf, colourFor, maskPixels } from "../pixels";
import { formatShort } from "../text";
import { Scale } from "./Plots";

const COLUMNS = ["input", "target", "output"] as const;
const isVector = ({ height, channels }: Picture) => height === 1 && channels === 1;

/** Without `onRow` it is a thumbnail, with fewer rows and no legend. */
export function SideBySideView({ view, onRow }: { view: SideBySide; onRow?: (row: number) => void }) {
  const [first] = view.rows;
  if (!first) return null;
  const columns = COLUMNS.filter((column) => first[column]);
  const pictures = (row: PicturedRow) =>
    columns.map((column) => {
      const picture = row[column];
      const label = onRow && `Sample ${row.row}: ${column}`;
      if (!picture) return null;
      if (view.classes && column !== "input") return <Mask key={column} picture={picture} label={label} />;
      const Drawn = isVector(picture) ? Bars : PictureView;
      return <Drawn key={column} picture={picture} label={label} />;
    });
  return (
    <figure className="regraft-side-by-side" aria-label={onRow ? "Side by side" : "Small side by side"}>
      <div>
        {columns.map((column) => (
          <small key={column}>{column}</small>
        ))}
      </div>
      {onRow && <Legend classes={view.classes} row={first} />}
      {view.rows.slice(0, onRow ? undefined : 2).map((row) =>
        onRow ? (
          <button
            key={row.row}
            type="button"
            title={`Sample ${row.row}. Click for its activations.`}
            onClick={() => onRow(row.row)}
          >
            {pictures(row)}
          </button>
        ) : (
          <div key={row.row}>{pictures(row)}</div>
        ),
      )}
    </figure>
  );
}

function Legend({ classes, row: { target, output } }: { classes: number[] | null; row: PicturedRow }) {
  const hasColourScale = !classes && output.channels === 1 && !isVector(output);
  const range = hasColourScale
    ? ""
    : `, ${formatShort(output.low, [output.high])} to ${formatShort(output.high, [output.low])}`;
  return (
    <figcaption>
      <small>
        {output.caption}. {classes ? "Classes:" : `${target ? "Target and output" : "Outputs"} on one scale${range}.`}
        {classes?.map((name) => (
          <span key={name}>
            <i style={{ background: name ? colourFor(name) : undefined }} />
            {name}
          </span>
        ))}
      </small>
      {hasColourScale && <Scale picture={output} />}
    </figcaption>
  );
}

function Mask({ picture, label }: { picture: Picture; label?: string }) {
  return <PictureView picture={picture} pixels={useMemo(() => maskPixels(picture), [picture])} label={label} />;
}

/** They rise from zero, or from the low end of a scale that leaves zero out. */
function Bars({ picture: { data, width, low }, label }: { picture: Picture; label?: string }) {
  const [base, thickness] = [low < 0 ? 127 : 254, width > 40 ? 1 : 0.85];
  const bars = [...bytesOf(data)].map((byte, at) => (byte ? `M${at},${base}h${thickness}V${255 - byte}H${at}z` : ""));
  return (
    <svg
      className="regraft-picture regraft-bars"
      viewBox={`0 -8 ${width} 270`}
      preserveAspectRatio="none"
      role="img"
      aria-label={label}
      aria-hidden={!label}
    >
      <line x2={width} y1={base} y2={base} />
      <path d={bars.join("")} />
    </svg>
  );
}
