import { useState } from "react";
import { Button, IconButton } from "../components/Button";
import { Swatch } from "../components/Swatch";
import { useAsk, useReadOnly, useTrait } from "../kernel/hooks";
import { CONTROL } from "../overlays";
import { counted, describeControl } from "../text";

/** The same architecture, trained from new weights. `epochs` are the toolbar's, for a model that has had none. */
export function ControlRun({ epochs, onCompare }: { epochs: number | null; onCompare: () => void }) {
  const [control, had] = [useTrait("_control"), useTrait("_curves").epochs.at(-1)];
  const [ask, readOnly] = [useAsk(), useReadOnly()];
  const [starting, setStarting] = useState(false);
  const count = had ?? epochs;
  async function start() {
    setStarting(true);
    await ask({ type: "control", epochs: epochs ?? 1 });
    setStarting(false);
  }
  if (control === null)
    return (
      <section className="regraft-section" aria-label="Control run" hidden={readOnly}>
        <div className="regraft-entry">
          <p>The same architecture from scratch{count !== null && `, for ${counted(count, "epoch")}`}.</p>
          <Button name={starting ? "Starting…" : "Run a control"} onPress={starting || count === null ? null : start} />
        </div>
      </section>
    );
  const running = control.state !== "idle" && !readOnly;
  return (
    <section className="regraft-section" aria-label="Control run" data-state={control.state}>
      <div className="regraft-entry">
        <header>
          <Swatch look={CONTROL} /> Control <small>{describeControl(control)}</small>
        </header>
        {running && (
          <Button name="Stop" aria-label="Stop the control run" onPress={() => ask({ type: "stop_control" })} />
        )}
        <IconButton name="Compare the control run with now" icon="compare" onPress={readOnly ? null : onCompare} />
        <IconButton
          name="Remove the control run"
          icon="cross"
          onPress={readOnly ? null : () => ask({ type: "remove_control" })}
        />
      </div>
      {running && <progress aria-label="Control run progress" max={control.epochs} value={control.reached} />}
      {control.error && (
        <div role="alert" data-kind="error">
          {control.error}
        </div>
      )}
      {control.notes.length > 0 && <p>{control.notes.join(" ")}</p>}
    </section>
  );
}
