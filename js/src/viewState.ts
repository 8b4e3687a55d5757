/** What one view is in the middle of: its selection, its open panel, and the gestures that take more than one step. */

import { useContext, useEffect, useMemo, useRef, useState } from "react";
import { type Actions, mayLoseWeights, oneOrSeveral, type Spot, useHint } from "./editing";
import { focusedElement } from "./focus";
import type { Point } from "./graph/geometry";
import { isInput } from "./graph/layers";
import { Confirmations, type Waiting } from "./kernel/confirmations";
import { KernelContext, useSelection, useTrait } from "./kernel/hooks";
import type { GestureRequest } from "./kernel/messages";
import { afterRename, Sender } from "./kernel/sender";
import type { ShownGraph } from "./shownGraph";

export const TABS = ["Add", "Layer", "Inside", "Shrink", "Results", "History", "Timeline", "Code"] as const;
export type Tab = (typeof TABS)[number];
export type ViewState = ReturnType<typeof useViewState>;

export function useViewState(shownGraph: ShownGraph) {
  const { model, connection } = useContext(KernelContext);
  const [picked, pick] = useSelection();
  const selected = useMemo(() => picked.filter((path) => shownGraph.layers.has(path)), [picked, shownGraph.layers]);
  const [tab, setTab] = useState<Tab>(shownGraph.graph.layers.every(isInput) ? "Add" : "Layer");
  const [called, setCalled] = useState<Spot | null>(null);
  const [calls, setCalls] = useState(0);
  const [joining, setJoining] = useState<{ source: string; target: string } | null>(null);
  const [confirms, setConfirms] = useState(false);
  const [typedEpochs, setTypedEpochs] = useState("5");
  const [hinted, hint] = useHint();
  const [waiting, setWaiting] = useState<Waiting[]>([]);
  const [askedFrom, setAskedFrom] = useState<Element | null>(null);
  const [confirmations] = useState(() => new Confirmations(connection, setWaiting));
  const [edits, draft] = [useTrait("_edits"), useTrait("_draft")];
  useEffect(() => void confirmations.preview(), [confirmations, edits, draft]);

  const latest = useRef({ shownGraph, confirms, selected });
  latest.current = { shownGraph, confirms, selected };
  const { actions, cancel } = useMemo(() => {
    const sender = new Sender(connection, () => [...latest.current.shownGraph.layers.keys()]);
    const cancel = () => {
      setCalled(null);
      setJoining(null);
      hint(null);
    };
    const send = async (gesture: GestureRequest, at?: Point) => {
      const forgetPlace = at && latest.current.shownGraph.expectAt(at);
      const error = await sender.send(gesture);
      if (error !== null) forgetPlace?.();
      else if (gesture.type === "rename") {
        confirmations.rename(gesture);
        setCalled((spot) => spot && afterRename(spot, gesture));
        setJoining((ends) => ends && afterRename(ends, gesture));
      }
      return error === null;
    };
    // A selection may reach the kernel before or after a rename, so it has both names. One that is no layer's is left out.
    const pickRenamed = (names: string[]) => pick([...new Set([...names, ...sender.renamed({ names }).names])]);
    const actions: Actions = {
      hint,
      keepSelection: () => connection.pending.length > 0 && pickRenamed(latest.current.selected),
      open(next) {
        setCalled(null);
        setTab(next);
      },
      edit(gesture, at) {
        hint(null);
        // In a draft, any gesture may be the one that puts it in force.
        const asks = latest.current.confirms && (mayLoseWeights(gesture) || model.get("_draft"));
        if (!asks) return send(gesture, at);
        // While the focus is on its way out of a field, the page has it.
        setAskedFrom(focusedElement());
        return confirmations.add(gesture, (confirmed) => send(confirmed, at));
      },
      undo: () => confirmations.undo() || connection.ask({ type: "undo" }),
      select(paths) {
        cancel();
        pickRenamed(paths);
        if (paths.length)
          setTab((old) => (old === "Shrink" || (old === "Inside" && paths.length === 1) ? old : "Layer"));
      },
      add(spot) {
        cancel();
        setCalled(spot);
        setCalls((count) => count + 1);
        setTab("Add");
      },
      wire(source, target) {
        const layer = latest.current.shownGraph.layers.get(target);
        const merges = model.get("_catalog").layers.some(({ name, merges }) => merges && name === layer?.type);
        // An operation takes no more than its two operands.
        const hasRoom = merges && (layer?.role !== "operation" || Boolean(model.get("_draft")?.problems[target]));
        if (layer?.sources.length && !hasRoom) setJoining({ source, target });
        else actions.edit({ type: "wire", source, target, how: "also" });
      },
    };
    return { actions, cancel };
  }, [model, connection, pick, hint, confirmations]);

  const { outputs } = shownGraph.graph;
  const ends = selected.length || outputs.length !== 1 ? selected : outputs.map(({ path }) => path);
  const after = oneOrSeveral([...new Set(ends.map((path) => shownGraph.layers.get(path)?.block ?? path))]);
  const usual: Spot = ends.length ? { kind: "wire", after, before: null } : { kind: "loose", source: null };
  const spot = called ?? usual;
  return {
    selected,
    tab,
    open: actions.open,
    spot,
    called: spot === called,
    /** How often the palette has been opened for a spot. It starts afresh each time. */
    calls,
    joining,
    confirms,
    setConfirms,
    epochs: {
      typed: typedEpochs,
      type: setTypedEpochs,
      count: /^[1-9]\d{0,8}$/.test(typedEpochs) ? Number(typedEpochs) : null,
    },
    preview: waiting[0] ?? hinted,
    /** How many gestures wait for an answer. The preview is of the first. */
    waiting: waiting.length,
    askedFrom,
    answer: confirmations.answer,
    actions,
    cancel,
  };
}
