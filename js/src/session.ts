/** What one view is in the middle of: its selection, its open panel, and the gestures that take more than one step. */

import { useContext, useMemo, useRef, useState } from "react";
import { type Actions, mayLoseWeights, type Spot, usePreview } from "./editing";
import type { Point } from "./graph/geometry";
import { KernelContext, useSelection } from "./kernel/hooks";
import type { Gesture } from "./kernel/protocol";
import { Sender } from "./kernel/sender";
import type { Stage } from "./stage";

export type Tab = "Add" | "Layer" | "Inside" | "Results" | "History" | "Timeline" | "Code";
export type Session = ReturnType<typeof useSession>;

export function useSession(stage: Stage) {
  const { model, line } = useContext(KernelContext);
  const [picked, pick] = useSelection();
  const selected = useMemo(() => picked.filter((path) => stage.layers.has(path)), [picked, stage.layers]);
  const [tab, setTab] = useState<Tab>(stage.graph.layers.every(({ isInput }) => isInput) ? "Add" : "Layer");
  const [called, setCalled] = useState<Spot | null>(null);
  const [joining, setJoining] = useState<{ source: string; target: string } | null>(null);
  const [confirms, setConfirms] = useState(false);
  const [typedEpochs, setTypedEpochs] = useState("5");
  const [preview, previews] = usePreview();

  const latest = useRef({ stage, confirms });
  latest.current = { stage, confirms };
  const { actions, send, cancel } = useMemo(() => {
    const sender = new Sender(line);
    const cancel = () => {
      setCalled(null);
      setJoining(null);
      previews.clear();
    };
    const send = async (gesture: Gesture, at?: Point) => {
      previews.clear();
      if (at) latest.current.stage.expectAt(at);
      const error = await sender.send(gesture);
      if (at && error !== null) latest.current.stage.expectAt(null);
      if (error === null && (gesture.type === "insert" || gesture.type === "place")) setTab("Layer");
      return error === null;
    };
    const actions: Actions = {
      hint: previews.hint,
      async edit(gesture, at) {
        if (!latest.current.confirms || !mayLoseWeights(gesture) || model.get("_draft")) return send(gesture, at);
        previews.pin(gesture);
        return true;
      },
      select(paths) {
        cancel();
        pick(paths);
        if (paths.length) setTab((old) => (old === "Inside" && paths.length === 1 ? old : "Layer"));
      },
      add(spot) {
        cancel();
        setCalled(spot);
        setTab("Add");
      },
      wire(source, target) {
        const layer = latest.current.stage.layers.get(target);
        const merges = model.get("_catalog").layers.some(({ name, merges }) => merges && name === layer?.type);
        // An operation takes no more than its two operands.
        const hasRoom = merges && (!layer?.isOperation || Boolean(model.get("_draft")?.troubles[target]));
        if (layer?.sources.length && !hasRoom) setJoining({ source, target });
        else actions.edit({ type: "wire", source, target, how: "also" });
      },
    };
    return { actions, send, cancel };
  }, [model, line, pick, previews]);

  const last =
    selected.length === 1 ? selected[0] : stage.graph.outputs.length === 1 ? stage.graph.outputs[0]?.path : undefined;
  const usual: Spot =
    last === undefined ? { kind: "loose", source: null } : { kind: "wire", after: last, before: null };
  const spot = called ?? usual;
  const open = (next: Tab) => {
    setCalled(null);
    setTab(next);
  };
  return {
    selected,
    tab,
    open,
    spot,
    called: spot === called,
    joining,
    confirms,
    setConfirms,
    epochs: {
      typed: typedEpochs,
      type: setTypedEpochs,
      count: /^[1-9]\d{0,8}$/.test(typedEpochs) ? Number(typedEpochs) : null,
    },
    preview,
    actions,
    send,
    cancel,
  };
}
