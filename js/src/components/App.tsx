import { type KeyboardEvent, useCallback, useMemo, useRef, useState } from "react";
import { fatesOf, type Link, readGraph } from "../graph";
import { type Model, useRequests, useSelection, useSync, useTrait } from "../kernel";
import { actionFor } from "../keys";
import { AddLayer } from "./AddLayer";
import { Canvas } from "./Canvas";
import { Chart } from "./Chart";
import { Inspector } from "./Inspector";
import { Notices } from "./Notices";
import { ReportPanel } from "./ReportPanel";
import { Toolbar } from "./Toolbar";

export function App({ model }: { model: Model }) {
  const root = useRef<HTMLElement>(null);
  const config = useTrait(model, "config");
  const details = useTrait(model, "_details");
  const palette = useTrait(model, "_palette");
  const graph = useMemo(() => readGraph(config, details), [config, details]);
  const fates = useMemo(() => fatesOf(details.report), [details]);
  const { send, error, dismiss, waiting } = useRequests(model);
  useSync(model, send);

  const [picked, pick] = useSelection(model, send);
  const selected = useMemo(
    () => picked.filter((name) => graph.layers.some((layer) => layer.name === name)),
    [picked, graph],
  );
  const [adding, setAdding] = useState<Link | null>(null);
  const select = useCallback(
    (names: string[]) => {
      setAdding(null);
      pick(names);
    },
    [pick],
  );

  // When the focused element goes, focus would fall to the page, and Ctrl+Z with it.
  const holdFocus = () => root.current?.focus({ preventScroll: true });
  const remove = () => {
    if (selected.length === 0) return;
    holdFocus();
    send({ type: "remove", names: selected });
  };
  const stopAdding = () => {
    holdFocus();
    setAdding(null);
  };

  function onKeyDown(event: KeyboardEvent) {
    const typing = event.target instanceof Element && event.target.matches("input:not([type=checkbox]), select");
    const action = actionFor(event, typing);
    if (action === "pass") return;
    event.stopPropagation();
    if (action === "keep") return;
    event.preventDefault();
    if (event.repeat) return;
    if (action === "remove") return remove();
    holdFocus();
    if (action === "deselect") select([]);
    else send({ type: action });
  }

  const link = graph.links.find(({ from, to }) => from === adding?.from && to === adding.to);
  const layer = selected.length === 1 ? graph.layers.find(({ name }) => name === selected[0]) : undefined;
  return (
    <section className="regraft" aria-label="Model editor" ref={root} tabIndex={-1} onKeyDown={onKeyDown}>
      <Toolbar model={model} details={details} send={send} onRemove={selected.length ? remove : null} />
      <div className="regraft-body">
        <div className="regraft-stage">
          <Canvas graph={graph} fates={fates} selected={selected} adding={link} onSelect={select} onAdd={setAdding} />
          <Notices model={model} error={error} waiting={waiting} onDismiss={dismiss} />
        </div>
        <div className="regraft-side">
          <Chart model={model} />
          <div className="regraft-panels">
            {link ? (
              <AddLayer key={`${link.from}/${link.to}`} link={link} palette={palette} send={send} onDone={stopAdding} />
            ) : (
              layer && <Inspector key={layer.name} layer={layer} send={send} onRenamed={holdFocus} />
            )}
            <ReportPanel details={details} />
          </div>
        </div>
      </div>
    </section>
  );
}
