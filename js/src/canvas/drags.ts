/** The three drags on the graph: a wire from a layer's port, a box around layers, and a layer from the palette. */

import { type DragEvent, type MouseEvent, type PointerEvent, useEffect, useRef, useState } from "react";
import { type Spot, useActions } from "../editing";
import { cancelOnEscape } from "../escape";
import { type Box, boundsOf, centreOf, overlap, type Point } from "../graph/geometry";
import { LAYER, type Layout, type Placed, type Route } from "../graph/layout";
import { replacementOf } from "../graph/neighbours";
import type { CameraControls } from "./camera";

export const PALETTE_TYPE = "application/x-regraft-layer";
const SHORTEST_DRAG = 16;

export type Drag = { start: Point; end: Point; from: Placed | null; over: Placed | undefined };

/** Where one wire stands for several, a new layer goes after their source, for all that it feeds. */
export function spotOn({ wires }: Route): (Spot & { kind: "wire" }) | null {
  const [first] = wires;
  if (!first || first.fixed || wires.some(({ after }) => after !== first.after)) return null;
  return {
    kind: "wire",
    after: first.after,
    before: wires.every(({ before }) => before === first.before) ? first.before : null,
  };
}

const isShort = ({ start, end }: Drag) => Math.hypot(end.x - start.x, end.y - start.y) < SHORTEST_DRAG;

const cornerFor = ({ x, y }: Point) => ({ x: x - LAYER.width / 2, y: y - LAYER.height / 2 });

export function useDrags(layout: Layout, camera: CameraControls) {
  const actions = useActions();
  const [drag, setDrag] = useState<Drag | null>(null);
  const dragged = useRef(false);
  const pointer = useRef({ clientX: 0, clientY: 0 });
  const [dropOn, setDropOn] = useState<Route | undefined>();
  const solid = (box: Box) =>
    layout.placed.filter((placed) => !placed.open && placed.item.kind !== "step" && overlap(placed, box));

  // The kernel may answer an earlier gesture in the middle of a drag. A press on a port even ends the typing of a name.
  const [dragsOn, setDragsOn] = useState(layout);
  if (dragsOn !== layout) {
    setDragsOn(layout);
    const id = drag?.from?.item.id;
    const from = id === undefined ? null : (layout.shown.get(id) ?? replacementOf(id, dragsOn, layout));
    if (drag && from) setDrag({ ...drag, from, over: layout.shown.get(drag.over?.item.id ?? "/") ?? drag.over });
  }

  function endAtPointer() {
    const end = camera.pointAt(pointer.current);
    const under = solid({ x: end.x - 6, y: end.y - 6, width: 12, height: 12 }).at(-1);
    setDrag((old) => old && { ...old, end, over: old.from ? under : undefined });
  }

  // Each pan moves the drag's end, and so asks for the next frame.
  useEffect(() => {
    if (!drag || isShort(drag)) return;
    const asked = performance.now();
    const frame = requestAnimationFrame(() => {
      const seconds = Math.min(0.1, Math.max(1 / 120, (performance.now() - asked) / 1000));
      if (camera.follow(drag.end, seconds)) endAtPointer();
    });
    return () => cancelAnimationFrame(frame);
  });

  function finish({ start, end, from, over }: Drag) {
    if (!from)
      return actions.select(solid(boundsOf([start, end])).flatMap(({ item }) => item.members.map(({ path }) => path)));
    const source = from.item.members.at(-1)?.path ?? "";
    if (!over) actions.add({ kind: "loose", source, at: cornerFor(end) });
    else if (over.item.kind === "output") actions.edit({ type: "output", name: source, instead: over.item.label });
    else if (over !== from) actions.wire(source, over.item.members[0]?.path ?? "");
  }

  function nearestWire(event: DragEvent): Route | undefined {
    const { x, y } = camera.pointAt(event);
    const [across, along] =
      layout.direction === "down" ? [LAYER.width / 2, LAYER.height] : [LAYER.width / 2, LAYER.height / 2];
    let [best, least] = [undefined as Route | undefined, 1];
    for (const route of layout.routes) {
      const distance = Math.hypot((route.middle.x - x) / across, (route.middle.y - y) / along);
      if (distance < least && spotOn(route)) [best, least] = [route, distance];
    }
    return best;
  }

  const handlers = {
    onPointerDown(event: PointerEvent<HTMLElement>) {
      dragged.current = false;
      const target = event.target as HTMLElement;
      const from = layout.shown.get(target.dataset.port ?? "/") ?? null;
      if (event.button || !(from || (event.shiftKey && !target.closest("button")))) return;
      event.preventDefault();
      event.currentTarget.focus({ preventScroll: true }); // As any press would, so that typing in a box ends.
      dragged.current = true;
      event.currentTarget.setPointerCapture(event.pointerId);
      const [point, { left, top, width, height }] = [camera.pointAt(event), target.getBoundingClientRect()];
      const port = centreOf({ x: left, y: top, width, height });
      const start = from ? camera.pointAt({ clientX: port.x, clientY: port.y }) : point;
      setDrag({ start, end: point, from, over: undefined });
      const putViewBack = camera.note();
      cancelOnEscape(() => {
        setDrag(null);
        putViewBack();
      });
    },
    onPointerMove({ clientX, clientY }: PointerEvent) {
      pointer.current = { clientX, clientY };
      if (drag) endAtPointer();
    },
    onPointerUp() {
      if (drag && !isShort(drag)) finish(drag);
      setDrag(null);
    },
    onClickCapture(event: MouseEvent) {
      // The click that ends a drag is not one on the background.
      if (dragged.current) event.stopPropagation();
      dragged.current = false;
    },
    onPointerCancel: () => setDrag(null),
    onDragOver(event: DragEvent) {
      if (!event.dataTransfer.types.includes(PALETTE_TYPE)) return;
      event.preventDefault();
      event.stopPropagation();
      setDropOn(nearestWire(event));
    },
    onDragLeave: () => setDropOn(undefined),
    onDrop(event: DragEvent) {
      const type = event.dataTransfer.getData(PALETTE_TYPE);
      if (!type) return;
      event.preventDefault();
      event.stopPropagation();
      setDropOn(undefined);
      const route = type === "InputLayer" ? undefined : nearestWire(event);
      const [spot, layer] = [route && spotOn(route), { class_name: type, settings: {} }];
      actions.open("Layer");
      if (spot) actions.edit({ type: "insert", ...layer, after: spot.after, before: spot.before });
      else actions.edit({ type: "place", ...layer, source: null }, cornerFor(camera.pointAt(event)));
    },
  };
  return { drag, dropOn, handlers };
}
