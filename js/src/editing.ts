/** Making edits, and previewing them first. */

import { createContext, useCallback, useContext, useEffect, useMemo, useRef, useState } from "react";
import type { Point } from "./graph/geometry";
import { KernelContext } from "./kernel/hooks";
import type { Gesture, Report } from "./kernel/protocol";

/** Where a layer from the palette is to go. */
export type Spot =
  | { kind: "wire"; after: string; before: string | null }
  | { kind: "instead"; name: string }
  | { kind: "loose"; source: string | null; at?: Point };

export function describeSpot(spot: Spot): string {
  if (spot.kind === "instead") return `in place of ${spot.name}`;
  if (spot.kind === "loose") return spot.source === null ? "loose, to be wired" : `on a branch from ${spot.source}`;
  return spot.before === null ? `after ${spot.after}` : `between ${spot.after} and ${spot.before}`;
}

export interface Actions {
  /** Resolves to whether it was done or, where edits are confirmed first, put up for that. */
  edit: (gesture: Gesture, at?: Point) => Promise<boolean>;
  /** Shows what a gesture would do, if that is quick. Null takes it away. */
  hint: (gesture: Gesture | null) => void;
  select: (paths: string[]) => void;
  /** Opens the palette. */
  add: (spot: Spot) => void;
  wire: (source: string, target: string) => void;
}

export const ActionsContext = createContext<Actions>(null as never);
export const useActions = () => useContext(ActionsContext);

export interface Preview {
  gesture: Gesture;
  /** Whether it waits for Apply or Cancel. */
  pinned: boolean;
  report: Report | null;
  error: string | null;
}

const HOVER_MS = 350;
const SAFE = new Set<Gesture["type"]>(["rename", "freeze", "unfreeze", "place", "unwire"]);
export const mayLoseWeights = ({ type }: Gesture) => !SAFE.has(type);

/** A preview lasts until the model changes. */
export function usePreview() {
  const { model, line } = useContext(KernelContext);
  const [preview, setPreview] = useState<Preview | null>(null);
  const timer = useRef<ReturnType<typeof setTimeout>>(undefined);
  const pinned = useRef(false);

  const clear = useCallback(() => {
    clearTimeout(timer.current);
    pinned.current = false;
    setPreview(null);
  }, []);
  useEffect(() => {
    model.on("change:_edits", clear);
    return () => model.off("change:_edits", clear);
  }, [model, clear]);

  const controls = useMemo(() => {
    const show = async (gesture: Gesture, pin: boolean) => {
      clearTimeout(timer.current);
      pinned.current = pin;
      const asked = { gesture, pinned: pin, report: null, error: null };
      setPreview(asked);
      const { result: report, error } = await line.ask<Report>({ type: "preview", gesture });
      setPreview((latest) => (latest === asked ? { ...asked, report, error } : latest));
    };
    const hint = (gesture: Gesture | null) => {
      if (pinned.current) return;
      clear();
      const quick = model.get("_edits").light && !model.get("_draft") && line.state.kernel === "live";
      if (gesture && quick) timer.current = setTimeout(() => show(gesture, false), HOVER_MS);
    };
    return { hint, pin: (gesture: Gesture) => show(gesture, true), clear };
  }, [model, line, clear]);
  return [preview, controls] as const;
}
