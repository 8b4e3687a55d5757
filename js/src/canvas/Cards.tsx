/** What lies over the foot of the graph: a preview, the state of a draft, and the choice of how to join a wire. */

import { useEffect, useRef } from "react";
import { Button } from "../components/Button";
import { ReportLine } from "../components/ReportView";
import { type Preview, useActions } from "../editing";
import type { Layer } from "../graph/read";
import { useAsk, useReadOnly, useTrait } from "../kernel/hooks";
import type { Draft, Joining } from "../kernel/protocol";
import { capitalised, describeRequest, formatMetric } from "../text";

/** Takes the keyboard's focus when it appears. */
function useFirstButton(takes: boolean) {
  const card = useRef<HTMLElement>(null);
  useEffect(() => {
    if (takes) card.current?.querySelector("button")?.focus({ preventScroll: true });
  }, [takes]);
  return card;
}

export function PreviewCard({
  preview,
  onApply,
  onCancel,
}: {
  preview: Preview;
  onApply: () => void;
  onCancel: () => void;
}) {
  const { report, error, pinned, gesture } = preview;
  const card = useFirstButton(pinned);
  const metrics = Object.keys(report?.after ?? {}).sort(
    (one, other) => Number(other === "loss") - Number(one === "loss"),
  );
  return (
    <section
      className="regraft-card"
      data-kind="preview"
      data-pinned={pinned}
      aria-label="Preview"
      aria-live="polite"
      ref={card}
    >
      <strong>{report?.title ?? `Preview of ${describeRequest(gesture)}`}</strong>
      {report ? <ReportLine report={report} /> : <p>{error ?? "Working it out…"}</p>}
      {report && metrics.length > 0 && (
        <p className="regraft-scores">
          {metrics.slice(0, 3).map((name) => (
            <span key={name}>
              {name} {name in report.before ? formatMetric(report.before[name] ?? 0) : "–"} →{" "}
              <b>{formatMetric(report.after[name] ?? 0)}</b>{" "}
            </span>
          ))}
        </p>
      )}
      {report && metrics.length === 0 && <p>{report.notes.at(-1)}</p>}
      {pinned && (
        <footer>
          <Button name="Apply" primary onPress={onApply} />
          <Button name="Cancel" onPress={onCancel} />
        </footer>
      )}
    </section>
  );
}

export function DraftCard({ draft }: { draft: Draft }) {
  const [ask, readOnly, troubles] = [useAsk(), useReadOnly(), Object.entries(draft.troubles)];
  const [path = "", trouble = ""] = troubles[0] ?? [];
  const words = trouble.startsWith('"') || !path ? capitalised(trouble) : `${path}: ${trouble.replace(/\.?$/, ".")}`;
  return (
    <section className="regraft-card" data-kind="warning" aria-label="Draft">
      <p role="status">
        <strong>Draft.</strong> {words} {troubles.length > 1 && `And ${troubles.length - 1} more. `}
        <small>None of its changes is in force until it is whole.</small>
      </p>
      <footer>
        {troubles.length === 0 && (
          <Button name="Apply draft" primary onPress={readOnly ? null : () => ask({ type: "apply" })} />
        )}
        <Button name="Discard draft" onPress={readOnly ? null : () => ask({ type: "discard" })} />
      </footer>
    </section>
  );
}

export function JoinCard({ source, target, onDone }: { source: string; target: Layer; onDone: () => void }) {
  const [card, actions] = [useFirstButton(true), useActions()];
  const single = new Set(target.sources.map(({ path }) => path)).size === 1;
  const troubled = Boolean(useTrait("_draft")?.troubles[target.path]);
  const ways: [Joining, string, boolean][] = [
    ["Add", "Add them (skip connection)", single],
    ["Concatenate", "Concatenate them", single],
    ["instead", "Replace its input", true],
    ["also", "As a further input", !single || troubled],
  ];
  return (
    <section className="regraft-card" data-kind="preview" aria-label="Join" ref={card}>
      <strong>
        {target.path} has an input already. Join {source} to it:
      </strong>
      <footer>
        {ways.map(
          ([how, name, offered]) =>
            offered && (
              <Button
                key={how}
                name={name}
                primary={how === "Add"}
                onPress={() => {
                  onDone();
                  actions.edit({ type: "wire", source, target: target.path, how });
                }}
              />
            ),
        )}
        <Button name="Cancel" onPress={onDone} />
      </footer>
    </section>
  );
}
