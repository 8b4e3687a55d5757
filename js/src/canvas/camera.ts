/** Panning and zooming. A move changes one transform, and React hears of it only when other layers come into view. */

import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import { type RefObject, useLayoutEffect, useMemo, useRef, useState } from "react";
import { cancelOnEscape } from "../escape";
import {
  type Box,
  type Camera,
  centredOn,
  centreOf,
  contains,
  fittingZoom,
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
/** The zoom for a graph that is too long to be shown whole. */
const USUAL = 0.72;
/** Down to here a layer has room for two lines of readable text, so a graph that fits is shown whole. */
const LEAST_READABLE = 0.5;
/** Rather than lose sight of a part of it after an edit, the view zooms out a little further. */
const LEAST_AFTER_EDIT = 0.42;
/** Below the first, a layer has two lines of text and not three. Below the second, its shape loses the batch axis. */
const [BRIEF, BRIEFEST] = [0.78, 0.68];
/** Of a layer's text: the size on the screen, and the largest in the graph that leaves room for two lines. */
const [TEXT_PIXELS, LARGEST_TEXT] = [11, 24];
/** Below this a weight's picture has fewer pixels than rows, which are then blended so that none is left out. */
const LEAST_SHARP = 32 / 42;
/** In pixels of the screen. */
const [EDGE, MOST_PULL_A_SECOND] = [16, 900];

/** The view zooms out a little for a layer that is unfolded, whose button to fold it would be out of sight. */
const widestHolder = ({ placed }: Layout) =>
  placed.reduce((most, { item, open, width }) => (open && item.kind === "holder" ? Math.max(most, width) : most), 0);

const acrossOf = ({ direction }: Layout) => (direction === "down" ? "width" : "height");

/** Text shrinks less than the layers do. It goes in steps, so that a zoom seldom has the text laid out again. */
function setDetail({ dataset, style }: HTMLElement, k: number, natural: number) {
  const detail = k >= BRIEF * natural ? "full" : k >= BRIEFEST * natural ? "brief" : "briefest";
  Object.assign(dataset, { detail, sharp: k * devicePixelRatio >= LEAST_SHARP });
  style.setProperty("--rg-readable", `${Math.min(LARGEST_TEXT, Math.ceil((2 * TEXT_PIXELS * natural) / k) / 2)}px`);
}

export type CameraControls = ReturnType<typeof useCamera>["controls"];

export function useCamera(
  pane: RefObject<HTMLElement | null>,
  content: RefObject<HTMLElement | null>,
  layout: Layout,
  size: Size | null,
) {
  /** What is drawn: the part on screen, and a margin so that panning seldom needs more. */
  const [drawn, setDrawn] = useState<{ box: Box; k: number } | null>(null);
  const now = useRef({ layout, size, camera: { x: 0, y: 0, k: 1 } as Camera, natural: 1, moved: false, panned: false });

  const controls = useMemo(() => {
    const listeners = new Set<() => void>();
    const view = () => now.current.size ?? { width: 1, height: 1 };
    const seen = () => seenBy(now.current.camera, view());
    let pan = { from: zoomIdentity, isCancelled: () => false };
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
      .constrain((transform) => (pan.isCancelled() ? pan.from : transform))
      .on("start", ({ transform, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
        if (sourceEvent?.type === "mousedown")
          pan = { from: transform, isCancelled: cancelOnEscape(() => set(transform)) };
      })
      .on("zoom", ({ transform: { x, y, k }, sourceEvent }: D3ZoomEvent<HTMLElement, unknown>) => {
        now.current.camera = { x, y, k };
        if (sourceEvent) Object.assign(now.current, { moved: true, panned: true });
        if (content.current) content.current.style.transform = `translate(${x}px,${y}px) scale(${k})`;
        if (content.current) setDetail(content.current, k, now.current.natural);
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
    const frame = (k: number) => {
      const { bounds, direction } = now.current.layout;
      set(
        framing(bounds, view(), direction, Math.min(k, now.current.natural * (document.fullscreenElement ? 1.35 : 1))),
      );
    };
    return {
      behaviour,
      seen,
      set,
      start() {
        const { layout, natural } = now.current;
        const whole = fittingZoom(layout.bounds, view());
        const across = fittingZoom(layout.bounds, view(), acrossOf(layout));
        frame(whole >= LEAST_READABLE ? whole : Math.max(LEAST_READABLE, Math.min(USUAL * natural, across)));
      },
      fit: () => frame(Math.max(ZOOM[0], fittingZoom(now.current.layout.bounds, view()))),
      /** Returns what puts the view back where it is now. */
      note() {
        const { camera } = now.current;
        return () => set(camera);
      },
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
        if (camera.k < 0.4) move(centredOn(centreOf(box), clear, now.current.natural));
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
  }, [pane, content]);

  useLayoutEffect(() => {
    if (!pane.current) return;
    const selection = select(pane.current).call(controls.behaviour);
    return () => void selection.on(".zoom", null);
  }, [pane, controls]);

  useLayoutEffect(() => {
    const [before, seen] = [{ ...now.current }, controls.seen()];
    Object.assign(now.current, { layout, size });
    if (!size) return;
    // A projector's larger text comes with a larger graph.
    if (pane.current && before.size !== size)
      now.current.natural = Number.parseFloat(getComputedStyle(pane.current).fontSize) / 13;
    const whole = fittingZoom(layout.bounds, size);
    const turned = before.layout.direction !== layout.direction;
    if (
      !before.size ||
      turned ||
      (before.size !== size && ((whole >= LEAST_READABLE && !before.panned) || !before.moved))
    )
      return controls.start();
    if (before.size !== size) controls.set(centredOn(centreOf(seen), size, before.camera.k));
    if (before.layout === layout) return;
    const wasWhole = contains(seen, before.layout.bounds);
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
      // What was in view stays so: the whole graph if it still fits, or else its whole width.
      if (wasWhole && contains(seenBy(held, size), layout.bounds)) return controls.set(held);
      if (wasWhole && whole >= LEAST_AFTER_EDIT) return controls.fit();
      const across = acrossOf(layout);
      const fitting = Math.max(LEAST_READABLE, fittingZoom(layout.bounds, size, across));
      const outgrows = before.layout.bounds[across] <= seen[across] && layout.bounds[across] > seen[across];
      if (fitting < k && (outgrows || (down && widestHolder(layout) > widestHolder(before.layout)))) {
        const along = down ? "y" : "x";
        const centred = centredOn(centreOf(layout.bounds), size, fitting);
        return controls.set({ ...centred, [along]: held[along] + next[along] * (k - fitting) });
      }
      const changed = before.layout.bounds[across] !== layout.bounds[across];
      return controls.set(changed ? keptInView(grown(layout.bounds, EDGE / k), held, size, layout.direction) : held);
    }
    if (wasWhole || !layout.placed.some((placed) => overlap(seen, placed))) controls.start();
  }, [controls, layout, size]);

  return { drawn, controls };
}
