/** Panning and zooming. A move changes one transform, and React hears of it only when other layers come into view. */

import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import { type RefObject, useLayoutEffect, useMemo, useRef, useState } from "react";
import {
  type Box,
  type Camera,
  centredOn,
  centreOf,
  contains,
  framing,
  grown,
  keptInView,
  overlap,
  type Point,
  pullOf,
  revealing,
  type Size,
  seenBy,
} from "../graph/geometry";
import type { Layout } from "../graph/layout";

const ZOOM: [number, number] = [1e-4, 3];
const LEAST_READABLE = 0.72;
/** For the whole width of a model's parts, or of a layer that has been unfolded. */
const LEAST_LEGIBLE = 0.56;
/** In pixels of the screen. */
const [EDGE, MOST_PULL_A_SECOND] = [16, 900];

/** The view zooms out a little for a layer that is unfolded, whose button to fold it would be out of sight. */
const widestHolder = ({ placed }: Layout) =>
  placed.reduce((most, { item, open, width }) => (open && item.kind === "holder" ? Math.max(most, width) : most), 0);

export type CameraControls = ReturnType<typeof useCamera>["controls"];

export function useCamera(
  pane: RefObject<HTMLElement | null>,
  content: RefObject<HTMLElement | null>,
  layout: Layout,
  size: Size | null,
  hasParts: boolean,
) {
  /** What is drawn: the part on screen, and a margin so that panning seldom needs more. */
  const [drawn, setDrawn] = useState<{ box: Box; k: number } | null>(null);
  const now = useRef({ layout, size, camera: { x: 0, y: 0, k: 1 } as Camera, moved: false, panned: false });

  const controls = useMemo(() => {
    const listeners = new Set<() => void>();
    const view = () => now.current.size ?? { width: 1, height: 1 };
    const seen = () => seenBy(now.current.camera, view());
    const behaviour = zoom<HTMLElement, unknown>()
      .scaleExtent(ZOOM)
      // Left to itself, it would ask the element, and so make the browser lay the page out.
      .extent((): [[number, number], [number, number]] => [
        [0, 0],
        [view().width, view().height],
      ])
      .clickDistance(4)
      .wheelDelta(({ deltaY, deltaMode }: WheelEvent) =>
        Math.max(-0.35, Math.min(0.35, -deltaY * (deltaMode ? 0.1 : 0.02))),
      )
      // A plain wheel scrolls the notebook. A pinch comes as a wheel with Ctrl.
      .filter((event: MouseEvent) =>
        event.type === "wheel"
          ? event.ctrlKey || event.metaKey
          : event.type !== "dblclick" &&
            !event.button &&
            !event.shiftKey &&
            !(event.target as Element).closest("button, [data-port]"),
      )
      .on("zoom", ({ transform: { x, y, k }, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
        now.current.camera = { x, y, k };
        if (sourceEvent) Object.assign(now.current, { moved: true, panned: true });
        if (content.current) content.current.style.transform = `translate(${x}px,${y}px) scale(${k})`;
        const box = seen();
        const covers = (old: typeof drawn) => old && contains(old.box, box) && Math.abs(Math.log(old.k / k)) < 0.15;
        setDrawn((old) => (covers(old) ? old : { box: grown(box, box.width / 2, box.height / 2), k }));
        for (const listener of listeners) listener();
      });
    const set = ({ x, y, k }: Camera) => {
      if (pane.current) behaviour.transform(select(pane.current), zoomIdentity.translate(x, y).scale(k));
    };
    const move = (camera: Camera) => {
      now.current.moved = true;
      set(camera);
    };
    // A projector's larger text comes with a larger graph.
    const natural = () => (pane.current ? Number.parseFloat(getComputedStyle(pane.current).fontSize) / 13 : 1);
    const frame = (least: number) => {
      const { bounds, direction } = now.current.layout;
      set(framing(bounds, view(), direction, [least * natural(), natural() * (document.fullscreenElement ? 1.35 : 1)]));
    };
    return {
      behaviour,
      seen,
      set,
      start() {
        const across = (view().width - 2 * EDGE) / now.current.layout.bounds.width / natural();
        frame(hasParts ? Math.max(LEAST_LEGIBLE, Math.min(LEAST_READABLE, across)) : LEAST_READABLE);
      },
      fit: () => frame(ZOOM[0]),
      zoomBy: (factor: number) =>
        move(centredOn(centreOf(seen()), view(), Math.min(ZOOM[1], now.current.camera.k * factor))),
      panBy({ x, y }: Point) {
        const { camera } = now.current;
        move({ ...camera, x: camera.x - x, y: camera.y - y });
      },
      /** Pans towards a drag that is at an edge. Returns whether it did. */
      follow(pointer: Point, seconds: number): boolean {
        const { camera, layout } = now.current;
        const [{ x, y }, most] = [
          pullOf(pointer, seen(), layout.bounds, EDGE / camera.k),
          MOST_PULL_A_SECOND * seconds,
        ];
        if (x || y) move({ ...camera, x: camera.x - x * most, y: camera.y - y * most });
        return Boolean(x || y);
      },
      centreOn: (point: Point) => move(centredOn(point, view(), now.current.camera.k)),
      reveal(box: Box) {
        const { camera } = now.current;
        const covered = pane.current?.parentElement?.querySelector(".regraft-cards")?.clientHeight ?? 0;
        const clear = { ...view(), height: view().height - covered - 8 };
        if (camera.k < 0.4) move(centredOn(centreOf(box), clear, natural()));
        else if (!contains(seenBy(camera, clear), box)) move(revealing(box, camera, clear));
      },
      /** The point of the graph that is under the pointer. */
      pointAt({ clientX, clientY }: { clientX: number; clientY: number }): Point {
        const [{ left = 0, top = 0 } = {}, { x, y, k }] = [pane.current?.getBoundingClientRect(), now.current.camera];
        return { x: (clientX - left - x) / k, y: (clientY - top - y) / k };
      },
      onMove(listener: () => void) {
        listeners.add(listener);
        return () => void listeners.delete(listener);
      },
    };
  }, [pane, content, hasParts]);

  useLayoutEffect(() => {
    if (!pane.current) return;
    const selection = select(pane.current).call(controls.behaviour);
    return () => void selection.on(".zoom", null);
  }, [pane, controls]);

  useLayoutEffect(() => {
    const [before, seen] = [{ ...now.current }, controls.seen()];
    Object.assign(now.current, { layout, size });
    if (!size) return;
    const { width, height } = layout.bounds;
    const fits = Math.min(size.width / width, size.height / height) >= LEAST_READABLE && !before.panned;
    const turned = before.layout.direction !== layout.direction;
    if (!before.size || turned || (before.size !== size && (fits || !before.moved))) return controls.start();
    if (before.size !== size) controls.set(centredOn(centreOf(seen), size, before.camera.k));
    if (before.layout === layout) return;
    // The first layer on screen that is still there stays where it is.
    for (const old of before.layout.placed) {
      const next =
        (old.open ? contains(seen, { ...old, width: 1, height: 1 }) : overlap(seen, old)) &&
        layout.shown.get(old.item.id);
      if (!next || next.item.id !== old.item.id) continue;
      const [{ x, y, k }, from, to] = [now.current.camera, centreOf(old), centreOf(next)];
      const down = layout.direction === "down";
      const shift = { x: down ? from.x - to.x : old.x - next.x, y: down ? old.y - next.y : from.y - to.y };
      const held = { x: x + shift.x * k, y: y + shift.y * k, k };
      const changed = before.layout.bounds[down ? "width" : "height"] !== layout.bounds[down ? "width" : "height"];
      const fitting = Math.max(LEAST_LEGIBLE, (size.width - 2 * EDGE) / width);
      if (down && fitting < k && widestHolder(layout) > widestHolder(before.layout)) {
        const top = held.y + next.y * (k - fitting);
        return controls.set({ x: size.width / 2 - centreOf(layout.bounds).x * fitting, y: top, k: fitting });
      }
      return controls.set(
        changed && !now.current.panned ? keptInView(layout.bounds, held, size, layout.direction) : held,
      );
    }
    if (!layout.placed.some((placed) => overlap(seen, placed))) controls.start();
  }, [controls, layout, size]);

  return { drawn, controls };
}
