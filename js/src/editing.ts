/** Making edits, and previewing them first. */

import { createContext, useCallback, useContext, useEffect, useRef, useState } from "react";
import type { Point } from "./graph/geometry";
import type { Preview } from "./kernel/confirmations";
import { isRunning } from "./kernel/connection";
import { KernelContext } from "./kernel/hooks";
import type { GestureRequest } from "./kernel/messages";
import type { Tab } from "./viewState";

/** The layer that a gesture is on, or the layers. */
export type Paths = string | string[];
export const oneOrSeveral = (paths: string[]): Paths => (paths.length === 1 ? (paths[0] as string) : paths);

/** Where a layer from the palette is to go. At several layers, each gets one of its own. */
export type Spot =
  | { kind: "wire"; after: Paths; before: string | null }
  | { kind: "instead"; name: Paths }
  | { kind: "loose"; source: string | null; at?: Point };

export function describeSpot(spot: Spot): string {
  const named = (paths: Paths) => (typeof paths === "string" ? paths : `each of ${paths.length} layers`);
  if (spot.kind === "instead") return `in place of ${named(spot.name)}`;
  if (spot.kind === "loose") return spot.source === null ? "loose, to be wired" : `on a branch from ${spot.source}`;
  return spot.before === null ? `after ${named(spot.after)}` : `between ${spot.after} and ${spot.before}`;
}

export interface Actions {
  /** Resolves to whether it was done. With "Ask first", that is once the question has been answered. */
  edit: (gesture: GestureRequest, at?: Point) => Promise<boolean>;
  /** Shows what a gesture would do, if that is quick. Null takes it away. */
  hint: (gesture: GestureRequest | null) => void;
  /** Takes back a gesture that waits for its answer, or else what was last done. */
  undo: () => void;
  select: (paths: string[]) => void;
  /** Stops the answer to an earlier gesture from selecting what it makes. */
  keepSelection: () => void;
  /** Opens the palette. */
  add: (spot: Spot) => void;
  open: (tab: Tab) => void;
  wire: (source: string, target: string) => void;
}

export const ActionsContext = createContext<Actions>(null as never);
export const useActions = () => useContext(ActionsContext);

const HOVER_MS = 350;
const SAFE = new Set<GestureRequest["type"]>(["rename", "freeze", "unfreeze"]);
export const mayLoseWeights = ({ type }: GestureRequest) => !SAFE.has(type);

/** The preview that comes unasked. It lasts until the model changes. */
export function useHint() {
  const { model, connection } = useContext(KernelContext);
  const [preview, setPreview] = useState<Preview | null>(null);
  const timer = useRef<ReturnType<typeof setTimeout>>(undefined);

  const hint = useCallback(
    (gesture: GestureRequest | null) => {
      clearTimeout(timer.current);
      setPreview(null);
      const isQuick = model.get("_edits").light && connection.state.kernel === "live" && !isRunning(model.get("_task"));
      if (!gesture || !isQuick || model.get("_draft")) return;
      timer.current = setTimeout(async () => {
        const asked = { gesture, report: null, error: null };
        setPreview(asked);
        const { result: report, error } = await connection.ask({ type: "preview", gesture });
        setPreview((latest) => (latest === asked ? (report || error ? { gesture, report, error } : null) : latest));
      }, HOVER_MS);
    },
    [model, connection],
  );
  useEffect(() => {
    const clear = () => hint(null);
    model.on("change:_edits", clear);
    return () => model.off("change:_edits", clear);
  }, [model, hint]);
  return [preview, hint] as const;
}
