import { type RefObject, useEffect, useLayoutEffect, useMemo, useRef, useState } from "react";
import { groupsAround, isOpen, withOpen } from "../graph/groups";
import type { Placed } from "../graph/scene";
import type { Stage } from "../stage";

/** Unfolds and shows a layer that is searched for, reached by key, or selected other than by a click on it. */
export function useWanted(
  { scene, items, setFolds }: Stage,
  selected: string[],
  pane: RefObject<HTMLElement | null>,
  show: (placed: Placed, focus: boolean) => void,
) {
  const [wanted, setWanted] = useState<{ id: string; focus: boolean } | null>(null);
  const known = useRef<string | undefined>(undefined);
  const only = selected.length === 1 ? selected[0] : undefined;
  useEffect(() => {
    if (only !== undefined && only !== known.current) setWanted((old) => old ?? { id: only, focus: false });
    known.current = only;
  }, [only]);

  // Keys act on what has the focus, so within the graph it goes along with a selection that was made in another way.
  const picked = useRef("");
  useEffect(() => {
    const [key, from] = [JSON.stringify(selected), document.activeElement];
    if (key === picked.current) return;
    picked.current = key;
    if (selected[0] === undefined || !from?.matches('[data-item][aria-pressed="false"]')) return;
    if (pane.current?.contains(from)) setWanted({ id: selected[0], focus: true });
  }, [selected, pane]);

  // The view starts afresh in a new direction.
  useEffect(() => {
    if (only !== undefined) setWanted((old) => old ?? { id: only, focus: false });
  }, [scene.direction]);

  useLayoutEffect(() => {
    if (!wanted) return;
    const placed = scene.shown.get(wanted.id);
    if (placed && placed.item.id !== wanted.id) {
      const around = groupsAround(items, wanted.id);
      return setFolds((folds) => (around.every((item) => isOpen(item, folds)) ? folds : withOpen(folds, around, true)));
    }
    if (placed) show(placed, wanted.focus);
    const element = pane.current?.querySelector<HTMLElement>(`[data-item="${CSS.escape(wanted.id)}"]`);
    if (wanted.focus) element?.focus({ preventScroll: true });
    // One that was not drawn is there after the next render.
    if (!placed || !wanted.focus || element) setWanted(null);
  });

  return useMemo(
    () => ({
      go: (id: string) => setWanted({ id, focus: true }),
      ignore(paths: string[]) {
        known.current = paths[0];
        picked.current = JSON.stringify(paths);
      },
    }),
    [],
  );
}
