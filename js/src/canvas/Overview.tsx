/** The graph from afar, as plain shapes: on the canvas when too much is in view to draw, and in the minimap. */

import { memo, type PointerEvent, useLayoutEffect, useRef } from "react";
import { cancelOnEscape } from "../escape";
import { type Box, grown } from "../graph/geometry";
import type { Layout, Placed } from "../graph/layout";
import { groupBy } from "../grouping";
import type { CameraControls } from "./camera";
import type { Painter } from "./colours";

/** One path for each colour. */
const Shapes = memo(function Shapes({ placed, painter }: { placed: Placed[]; painter: Painter }) {
  const solid = placed.filter(({ open }) => !open);
  return [...groupBy(solid, ({ item }) => painter.paint(item).colour)].map(([colour, boxes]) => (
    <path
      key={colour}
      style={{ fill: colour, stroke: colour }}
      d={boxes.map(({ x, y, width, height }) => `M${x},${y}h${width}v${height}h${-width}z`).join("")}
    />
  ));
});

export function Overview({ placed, painter, zoom }: { placed: Placed[]; painter: Painter; zoom: number }) {
  return (
    <svg className="regraft-overview" aria-hidden="true" strokeWidth={1 / zoom}>
      <Shapes placed={placed} painter={painter} />
    </svg>
  );
}

/** It is stretched to fill its strip, since a deep model is a thousand times longer than it is wide. */
export function Minimap({ layout, painter, camera }: { layout: Layout; painter: Painter; camera: CameraControls }) {
  const bounds: Box = grown(layout.bounds, layout.bounds.width / 12, layout.bounds.height / 40);
  const marker = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const show = () => {
      const seen = camera.seen();
      const percent = (part: number, whole: number) => `${Math.min(100, Math.max(0, (100 * part) / whole))}%`;
      const [right, bottom] = [
        bounds.x + bounds.width - seen.x - seen.width,
        bounds.y + bounds.height - seen.y - seen.height,
      ];
      const inset = [
        percent(seen.y - bounds.y, bounds.height),
        percent(right, bounds.width),
        percent(bottom, bounds.height),
        percent(seen.x - bounds.x, bounds.width),
      ];
      if (marker.current) marker.current.style.inset = inset.join(" ");
    };
    show();
    return camera.onMove(show);
  });
  const isCancelled = useRef((): boolean => false);
  const go = (event: PointerEvent<HTMLElement>) => {
    if (event.buttons !== 1) return;
    if (event.type === "pointerdown") isCancelled.current = cancelOnEscape(camera.note());
    else if (isCancelled.current() || !event.currentTarget.hasPointerCapture(event.pointerId)) return;
    event.currentTarget.setPointerCapture(event.pointerId);
    const { left, top, width, height } = event.currentTarget.getBoundingClientRect();
    const share = (part: number, whole: number) => Math.min(1, Math.max(0, part / whole));
    camera.centreOn({
      x: bounds.x + bounds.width * share(event.clientX - left, width),
      y: bounds.y + bounds.height * share(event.clientY - top, height),
    });
  };
  return (
    <div
      className="regraft-minimap"
      role="img"
      aria-label="Minimap"
      onPointerDown={go}
      onPointerMove={go}
      onDragStart={(event) => event.preventDefault()}
    >
      <svg
        viewBox={`${bounds.x} ${bounds.y} ${bounds.width} ${bounds.height}`}
        preserveAspectRatio="none"
        aria-hidden="true"
      >
        <Shapes placed={layout.placed} painter={painter} />
      </svg>
      <div ref={marker} />
    </div>
  );
}
