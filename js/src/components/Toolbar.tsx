import { isLoss } from "../curves";
import { useActions } from "../editing";
import { useAsk, usePending, useReadOnly, useTrait } from "../kernel/hooks";
import type { ProgressView, Request } from "../kernel/messages";
import { formatDuration, formatMetric } from "../text";
import type { ViewState } from "../viewState";
import { Button, IconButton } from "./Button";
import { ExportMenu } from "./ExportMenu";

interface Props {
  epochs: ViewState["epochs"];
  /** Whether a gesture waits for its answer. */
  waiting: boolean;
  fullScreen: boolean;
  onFullScreen: () => void;
  onCode: () => void;
}

export function Toolbar({ epochs: { typed, type, count }, waiting, fullScreen, onFullScreen, onCode }: Props) {
  const [progress, edits, draft, drafting] = [
    useTrait("_progress"),
    useTrait("_edits"),
    useTrait("_draft"),
    useTrait("_drafting"),
  ];
  const [ask, readOnly, actions, teacher] = [useAsk(), useReadOnly(), useActions(), useTrait("_teacher")];
  const { state, batch, batches, compiling } = progress;
  const when = (possible: unknown, request: Request) => (possible && !readOnly ? () => ask(request) : null);
  const [epochs, startable] = [count ?? 1, state === "idle" && count !== null];
  const unanswered = usePending().length > 0 ? "The change that is being made" : undefined;
  const latest = draft ? "The draft's last change" : (edits.done.at(-1) ?? unanswered);
  const undo = waiting ? "The change that waits for Apply" : latest;
  const redo = drafting.can_redo ? "The draft's change that was undone" : draft ? undefined : edits.undone[0];
  return (
    <div className="regraft-toolbar" data-state={state}>
      <Button
        name="Train"
        primary
        onPress={state === "paused" ? when(true, { type: "resume" }) : when(startable, { type: "train", epochs })}
      />
      <Button name="Pause" onPress={when(state === "training", { type: "pause" })} />
      <Button
        name="Step"
        title="Train on one batch"
        data-repeats
        onPress={when(startable || state !== "idle", { type: "step", epochs })}
      />
      <Button name="Stop" onPress={when(state !== "idle", { type: "stop" })} />
      <label>
        Epochs
        <input type="number" min={1} value={typed} disabled={readOnly} onChange={(event) => type(event.target.value)} />
      </label>
      <span className="regraft-status">
        {compiling && !readOnly && (
          <em data-tag="doing" role="status" title="Keras is tracing the training step. You can go on meanwhile.">
            Compiling…
          </em>
        )}
        {!readOnly && (state === "idle" ? teacher && `Teacher: ${teacher}` : describe(progress))}
      </span>
      <Button name="Undo" title={undo} data-repeats onPress={undo && !readOnly ? actions.undo : null} />
      <Button name="Redo" title={redo} data-repeats onPress={when(redo, { type: "redo" })} />
      <Button
        name="Copy as code"
        title="Python that repeats all that was done here"
        onPress={readOnly ? null : onCode}
      />
      <ExportMenu />
      <IconButton
        name={fullScreen ? "Leave full screen" : "Full screen"}
        icon={fullScreen ? "shrink" : "enlarge"}
        onPress={onFullScreen}
      />
      {state !== "idle" && !readOnly && (
        <progress aria-label="Epoch progress" max={batches ?? 1} value={batches ? batch : undefined} />
      )}
    </div>
  );
}

function describe(progress: ProgressView): string {
  const { state, epoch, last_epoch: last, batch, batches, logs, seconds_left: left, stopping } = progress;
  if (stopping) return "Stopping…";
  const where = `${state === "paused" ? "Paused in epoch" : "Epoch"} ${epoch} of ${last}`;
  const when =
    state === "paused"
      ? `batch ${batch}${batches ? ` of ${batches}` : ""}`
      : left !== null && `${formatDuration(left)} left`;
  const losses = "loss" in logs ? ["loss"] : Object.keys(logs).filter(isLoss).slice(0, 2);
  return [where, when, ...losses.map((name) => `${name} ${formatMetric(logs[name] ?? null)}`)]
    .filter(Boolean)
    .join(" · ");
}
