import { useState } from "react";
import { type Model, type Send, useTrait } from "../kernel";
import type { Details, Progress } from "../protocol";
import { formatMetric } from "../text";

interface Props {
  model: Model;
  details: Details;
  send: Send;
  onRemove: (() => void) | null;
}

export function Toolbar({ model, details, send, onRemove }: Props) {
  const progress = useTrait(model, "_progress");
  const [epochs, setEpochs] = useState("5");
  const { state, batch, batches } = progress;
  const train = () => send(state === "paused" ? { type: "resume" } : { type: "train", epochs: Number(epochs) });
  const trainable = state === "paused" || (state === "idle" && /^[1-9]\d{0,8}$/.test(epochs));
  return (
    <div className="regraft-toolbar" data-state={state}>
      <Button
        name="Train"
        primary
        onPress={trainable ? train : null}
        hint={state === "paused" ? "Go on" : details.setup}
      />
      <Button name="Pause" onPress={state === "training" ? () => send({ type: "pause" }) : null} />
      <Button name="Stop" onPress={state === "idle" ? null : () => send({ type: "stop" })} />
      <label>
        Epochs
        <input type="number" min={1} value={epochs} onChange={(event) => setEpochs(event.target.value)} />
      </label>
      <span className="regraft-status">{state === "idle" ? details.setup : describe(progress)}</span>
      <Button name="Delete" onPress={onRemove} hint="Remove the selected layers (Delete)" />
      <Button name="Undo" onPress={details.undo ? () => send({ type: "undo" }) : null} hint={details.undo} />
      <Button name="Redo" onPress={details.redo ? () => send({ type: "redo" }) : null} hint={details.redo} />
      {state !== "idle" && (
        <progress aria-label="Epoch progress" max={batches ?? 1} value={batches ? batch : undefined} />
      )}
    </div>
  );
}

function describe({ state, epoch, last_epoch: last, logs }: Progress): string {
  const metrics = Object.entries(logs).filter(([name]) => !name.startsWith("val_"));
  const values = metrics.map(([name, value]) => `${name} ${formatMetric(value)}`);
  return [`${state === "paused" ? "Paused in epoch" : "Epoch"} ${epoch} of ${last}`, ...values].join(" · ");
}

interface ButtonProps {
  name: string;
  onPress: (() => void) | null;
  hint?: string | null;
  primary?: boolean;
}

/** Not `disabled`, which would throw the keyboard's focus out of the widget. */
function Button({ name, onPress, hint, primary }: ButtonProps) {
  return (
    <button
      type="button"
      className={primary ? "regraft-primary" : undefined}
      title={hint ?? undefined}
      aria-disabled={!onPress}
      onClick={() => onPress?.()}
    >
      {name}
    </button>
  );
}
