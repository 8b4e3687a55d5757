/** What lies over the foot of the graph: a preview, the state of a draft, and the choice of how to join a wire. */

import { useEffect, useRef } from "react";
import { Button } from "../components/Button";
import { ReportLine } from "../components/Report";
import { isLoss } from "../curves";
import { useActions } from "../editing";
import type { Layer } from "../graph/layers";
import type { Preview } from "../kernel/confirmations";
import { useAsk, useReadOnly, useTrait } from "../kernel/hooks";
import type { DraftView, Joining } from "../kernel/messages";
import { capitalised, describeRequest, formatMetric } from "../text";

interface PreviewProps {
  preview: Preview;
  /** How many gestures wait for an answer. With none, this is only a hint. */
  waiting: number;
  /** What had the focus when the latest of them was made. */
  from: Element | null;
  onAnswer: (yes: boolean) => void;
}

export function PreviewCard({ preview: { report, error, gesture }, waiting, from, onAnswer }: PreviewProps) {
  // Apply takes the focus once there is something to judge by, unless the user has gone on since the gesture.
  const apply = useRef<HTMLButtonElement>(null);
  const ready = waiting > 0 && (report ?? error) !== null;
  useEffect(() => {
    if (!ready || !from || from.matches('[data-typed="true"]')) return;
    if (from === document.activeElement || !from.isConnected) apply.current?.focus({ preventScroll: true });
  }, [ready, from]);
  const metrics = Object.keys(report?.after ?? {}).sort(
    (one, other) => Number(other === "loss") - Number(one === "loss") || Number(isLoss(other)) - Number(isLoss(one)),
  );
  return (
    <section
      className="regraft-card"
      data-kind="preview"
      data-pinned={waiting > 0}
      aria-label="Preview"
      aria-live="polite"
    >
      <strong>{report?.title ?? `Preview of ${describeRequest(gesture)}`}</strong>
      {report ? <ReportLine report={report} /> : <p>{error ?? "Working it out…"}</p>}
      {report && metrics.length > 0 && (
        <p className="regraft-scores">
          {metrics.slice(0, 3).map((name) => {
            const [before = null, after = 0] = [report.before[name], report.after[name]];
            return (
              <span key={name}>
                {name} {formatMetric(before, [after])} → <b>{formatMetric(after, [before])}</b>{" "}
              </span>
            );
          })}
        </p>
      )}
      {report && metrics.length === 0 && <p>{report.notes.at(-1)}</p>}
      {waiting > 0 && (
        <footer>
          <Button name="Apply" primary onPress={() => onAnswer(true)} ref={apply} />
          <Button name="Cancel" onPress={() => onAnswer(false)} />
          {waiting > 1 && <small>{waiting - 1} more after this</small>}
        </footer>
      )}
    </section>
  );
}

export function DraftCard({ draft }: { draft: DraftView }) {
  const [ask, readOnly, problems] = [useAsk(), useReadOnly(), Object.entries(draft.problems)];
  const [path = "", { text: problem = "" } = {}] = problems[0] ?? [];
  const words = problem.startsWith('"') || !path ? capitalised(problem) : `${path}: ${problem.replace(/\.?$/, ".")}`;
  return (
    <section className="regraft-card" data-kind="warning" aria-label="Draft">
      <p role="status">
        <strong>Draft.</strong> {words} {problems.length > 1 && `And ${problems.length - 1} more. `}
        <small>None of its changes is in force until it is whole.</small>
      </p>
      <footer>
        {problems.length === 0 && (
          <Button name="Apply draft" primary onPress={readOnly ? null : () => ask({ type: "apply" })} />
        )}
        <Button name="Discard draft" onPress={readOnly ? null : () => ask({ type: "discard" })} />
      </footer>
    </section>
  );
}

export function JoinCard({ source, target, onDone }: { source: string; target: Layer; onDone: () => void }) {
  const [card, actions] = [useRef<HTMLElement>(null), useActions()];
  useEffect(() => card.current?.querySelector("button")?.focus({ preventScroll: true }), []);
  const single = new Set(target.sources.map(({ path }) => path)).size === 1;
  const hasProblem = Boolean(useTrait("_draft")?.problems[target.path]);
  const ways: [Joining, string, boolean][] = [
    ["Add", "Add them (skip connection)", single],
    ["Concatenate", "Concatenate them", single],
    ["instead", "Replace its input", true],
    ["also", "As a further input", !single || hasProblem],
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
