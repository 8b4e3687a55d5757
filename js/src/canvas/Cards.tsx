/** What lies over the foot of the graph: a preview, a task's progress, a draft's state, and the choice of how to join a wire. */

import { useEffect, useRef } from "react";
import { Button, OnceButton } from "../components/Button";
import { Notice } from "../components/Notices";
import { ReportLine, Scores } from "../components/Report";
import { useActions } from "../editing";
import { focusedElement } from "../focus";
import type { Layer } from "../graph/layers";
import type { Preview } from "../kernel/confirmations";
import { useAsk, useReadOnly, useTrait } from "../kernel/hooks";
import type { DraftView, Joining } from "../kernel/messages";
import { describeTask } from "../shrinking";
import { capitalised, describeRequest } from "../text";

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
    if (from === focusedElement() || !from.isConnected) apply.current?.focus({ preventScroll: true });
  }, [ready, from]);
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
      {report && <Scores report={report} />}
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

/** The work that the kernel does in the background, and then its error or its preview. */
export function TaskCard() {
  const [task, ask, readOnly] = [useTrait("_task"), useAsk(), useReadOnly()];
  if (!task || readOnly) return null;
  const { request, state, done, what, error, preview } = task;
  const cancel = () => ask({ type: "cancel" });
  if (error) return <Notice kind="error" text={error} onDismiss={cancel} />;
  return (
    <section className="regraft-card" data-kind="preview" data-task={request.type} aria-label="Task">
      <strong role="status">{describeTask(request)}</strong>
      {preview ? (
        <>
          <ReportLine report={preview} />
          <Scores report={preview} />
          <small>{preview.notes[0]}</small>
        </>
      ) : (
        <progress aria-label="Task progress" max={1} value={done || undefined} />
      )}
      <footer>
        {preview && request.type === "shrink" && (
          <OnceButton name="Apply" primary onPress={() => ask({ ...request, preview: false })} />
        )}
        <Button name="Cancel" onPress={state === "cancelling" ? null : cancel} />
        {!preview && <small>{state === "cancelling" ? "Cancelling…" : capitalised(what)}</small>}
      </footer>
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
