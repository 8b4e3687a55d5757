/** One layer's attention, weights, activations and health. */

import { useState } from "react";
import { PictureView } from "../components/PictureView";
import type { Layer } from "../graph/layers";
import { useInsight, useReadOnly, useStale } from "../kernel/hooks";
import type { Picture, WeightView } from "../kernel/messages";
import { formatShape, formatShare, formatShort } from "../text";
import { Attention } from "./Attention";
import { Scale } from "./Plots";

export function Inside({ layer, onRow }: { layer: Layer; onRow: (row: number) => void }) {
  const [insight, readOnly] = [useInsight("inside"), useReadOnly()];
  const stale = useStale(insight);
  const inside = insight.layers && Object.hasOwn(insight.layers, layer.path) ? insight.layers[layer.path] : undefined;
  if (!inside)
    return (
      <p className="regraft-section">
        {insight.reason ?? (readOnly ? "Looking inside a layer needs a kernel." : "Looking…")}
      </p>
    );
  const { gradient_norm: norm = null, dead_share: dead = null } = inside.health ?? {};
  return (
    <section className="regraft-section" aria-label="Inside the layer" data-stale={stale}>
      <header>
        {layer.name} <small>{layer.type}</small>
      </header>
      <p className="regraft-facts">
        {norm !== null && <span>gradient norm {formatShort(norm)}</span>}{" "}
        {dead !== null && <span>{formatShare(dead)} of units dead</span>}
      </p>
      {inside.attention.map((view) => (
        <Attention key={view.path} view={view} within={layer.path} />
      ))}
      <div className="regraft-figures">
        {inside.activations && (
          <figure>
            <figcaption>
              <b>activations</b>
            </figcaption>
            <Heatmap picture={inside.activations} label={`Activations of ${layer.name}`} />
            <Sample row={inside.row} rows={inside.rows} onRow={onRow} />
          </figure>
        )}
        {inside.weights.map((weight) => (
          <figure key={weight.name}>
            <figcaption>
              <b>{weight.name}</b> {formatShape(weight.shape)}
            </figcaption>
            {weight.picture && <Heatmap picture={weight.picture} label={`Picture of ${weight.name}`} />}
            <Histogram weight={weight} />
          </figure>
        ))}
      </div>
      {inside.rows === 0 && <p>With data, this also shows activations and gradients.</p>}
    </section>
  );
}

/** It says which row the picture is of, however that was chosen. A number that is no row goes with the focus. */
function Sample({ row, rows, onRow }: { row: number; rows: number; onRow: (row: number) => void }) {
  const [typed, setTyped] = useState<string | null>(null);
  return (
    <label>
      Sample{" "}
      <input
        type="number"
        min={0}
        max={rows - 1}
        value={typed ?? row}
        onChange={({ target }) => {
          setTyped(target.value);
          if (target.value && target.validity.valid) onRow(target.valueAsNumber);
        }}
        onBlur={() => setTyped(null)}
      />
    </label>
  );
}

function Heatmap({ picture, label }: { picture: Picture; label: string }) {
  return (
    <>
      <PictureView picture={picture} label={label} />
      <small>{picture.caption}</small>
      <Scale picture={picture} />
    </>
  );
}

function Histogram({ weight: { name, histogram, mean, std } }: { weight: WeightView }) {
  if (!histogram) return null;
  const { counts, low, high } = histogram;
  const most = Math.max(1, ...counts);
  const spread =
    mean === null || std === null ? "" : `${formatShort(mean, [mean - std, mean + std])} ± ${formatShort(std)}`;
  return (
    <>
      <svg
        className="regraft-histogram"
        viewBox={`0 0 ${counts.length} 1`}
        preserveAspectRatio="none"
        role="img"
        aria-label={`Histogram of ${name}: ${spread}`}
      >
        <path d={counts.map((count, bin) => `M${bin},1h0.9v${-count / most}h-0.9z`).join("")} />
      </svg>
      <small className="regraft-scale">
        <span>{formatShort(low, [high])}</span> <span>{formatShort(high, [low])}</span>
      </small>
    </>
  );
}
