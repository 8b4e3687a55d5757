import { isLoss } from "../curves";
import { useActions } from "../editing";
import { useAsk, usePending, useReadOnly, useTrait, useUnanswered } from "../kernel/hooks";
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
  // The buttons go by what the run will be once the kernel has answered, so each can follow another at once.
  const [coming, change] = useUnanswered(progress.stopping ? "idle" : state, (_, request: Request) => ask(request));
  const leadsTo = (next: typeof state, possible: boolean, request: Request) =>
    possible && !readOnly ? () => change(next, request) : null;
  const [epochs, startable, pending] = [count ?? 1, coming === "idle" && count !== null, usePending()];
  const unanswered = pending.length > 0 ? "The change that is being made" : undefined;
  const latest = draft ? "The draft's last change" : (edits.done.at(-1) ?? unanswered);
  const undo = waiting ? "The change that waits for Apply" : latest;
  const undone = drafting.can_redo ? "The draft's change that was undone" : draft ? undefined : edits.undone[0];
  const redo = pending.some(({ doing }) => doing === "undoing") ? "The change that is being undone" : undone;
  return (
    <div className="regraft-toolbar" data-state={state}>
      <Button
        name="Train"
        primary
        onPress={
          coming === "paused"
            ? leadsTo("training", true, { type: "resume" })
            : leadsTo("training", startable, { type: "train", epochs })
        }
      />
      <Button name="Pause" onPress={leadsTo("paused", coming === "training", { type: "pause" })} />
      <Button
        name="Step"
        title="Train on one batch"
        data-repeats
        onPress={leadsTo("paused", startable || coming !== "idle", { type: "step", epochs })}
      />
      <Button name="Stop" onPress={leadsTo("idle", coming !== "idle", { type: "stop" })} />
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
      <Button name="Redo" title={redo} data-repeats onPress={redo && !readOnly ? () => ask({ type: "redo" }) : null} />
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
