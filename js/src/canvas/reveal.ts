import { type RefObject, useEffect, useLayoutEffect, useMemo, useRef, useState } from "react";
import { focusedElement } from "../focus";
import { groupsAround, isOpen, withOpen } from "../graph/groups";
import type { Placed } from "../graph/layout";
import type { ShownGraph } from "../shownGraph";

/** Unfolds and shows a layer that is searched for, reached by key, or selected other than by a click on it. */
export function useReveal(
  { layout, items, layers, setFolds }: ShownGraph,
  selected: string[],
  pane: RefObject<HTMLElement | null>,
  isWaiting: boolean,
  show: (placed: Placed, focus: boolean) => void,
) {
  const [target, setTarget] = useState<{ id: string; focus: boolean } | null>(null);
  const known = useRef<string | undefined>(undefined);
  const only = selected.length === 1 ? selected[0] : undefined;
  useEffect(() => {
    if (only !== undefined && only !== known.current) setTarget((old) => old ?? { id: only, focus: false });
    known.current = only;
  }, [only]);

  // Keys act on what has the focus, so within the graph it goes along with a selection that was made in another way.
  // Not so if the keys have gone on to another layer while the kernel was making that selection.
  const [picked, hasGoneOn] = [useRef(""), useRef(false)];
  useEffect(() => {
    const [key, from] = [JSON.stringify(selected), focusedElement()];
    if (key === picked.current) return;
    picked.current = key;
    if (selected[0] === undefined || !from?.matches('[data-item][aria-pressed="false"]')) return;
    if (pane.current?.contains(from) && !hasGoneOn.current) setTarget({ id: selected[0], focus: true });
  }, [selected, pane]);
  useEffect(() => {
    hasGoneOn.current &&= isWaiting;
  });

  // The view starts afresh in a new direction, and a sublayer moves when the wires of its block arrive.
  const waits = layers.get(layers.get(only ?? "")?.block ?? "")?.wiring === "unasked";
  useEffect(() => {
    if (only !== undefined) setTarget((old) => old ?? { id: only, focus: false });
  }, [layout.direction, waits]);

  useLayoutEffect(() => {
    if (!target) return;
    const placed = layout.shown.get(target.id);
    if (placed && placed.item.id !== target.id) {
      const around = groupsAround(items, target.id);
      return setFolds((folds) => (around.every((item) => isOpen(item, folds)) ? folds : withOpen(folds, around, true)));
    }
    if (placed) show(placed, target.focus);
    const element = pane.current?.querySelector<HTMLElement>(`[data-item="${CSS.escape(target.id)}"]`);
    if (target.focus) element?.focus({ preventScroll: true });
    // One that was not drawn is there after the next render.
    if (!placed || !target.focus || element) setTarget(null);
  });

  return useMemo(
    () => ({
      go: (id: string) => setTarget({ id, focus: true }),
      goOn(id: string) {
        hasGoneOn.current = true;
        setTarget({ id, focus: true });
      },
      ignore(paths: string[]) {
        known.current = paths[0];
        picked.current = JSON.stringify(paths);
      },
    }),
    [],
  );
}
