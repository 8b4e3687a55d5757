import { useState } from "react";
import { useLine, useTrait } from "../kernel/hooks";
import { IconButton } from "./Button";

const READ_ONLY = {
  none: "There is no kernel behind this widget, so it is read-only. Run the notebook to edit and train.",
  gone: "The kernel has gone, so this is read-only. Run the notebook again to go on.",
};

export function Notices() {
  const [progress, { notice }, { kernel, waiting, error, dismiss }] = [
    useTrait("_progress"),
    useTrait("_drafting"),
    useLine(),
  ];
  const [dismissed, setDismissed] = useState<string[]>([]);
  const absent = kernel === "none" || kernel === "gone" ? READ_ONLY[kernel] : null;
  const texts = [absent, progress.error, notice, ...progress.warnings].filter((text) => text !== null);
  // A new run starts with no texts, so the same trouble shows again when it returns.
  if (texts.length === 0 && dismissed.length > 0) setDismissed([]);
  const cause = kernel === "unreachable" ? "It is out of reach." : "If a cell is running, this follows when it ends.";
  return (
    <>
      {waiting.length > 0 && <Notice kind="warning" text={`Waiting for the kernel: ${waiting.join("; ")}. ${cause}`} />}
      {error && <Notice kind="error" text={error} onDismiss={dismiss} />}
      {texts
        .filter((text) => !dismissed.includes(text))
        .map((text) => (
          <Notice
            key={text}
            kind={text === progress.error ? "error" : "warning"}
            text={text}
            onDismiss={() => setDismissed([...dismissed, text])}
          />
        ))}
    </>
  );
}

function Notice({ kind, text, onDismiss }: { kind: "error" | "warning"; text: string; onDismiss?: () => void }) {
  return (
    <div className="regraft-card regraft-notice" data-kind={kind}>
      <span role={kind === "error" ? "alert" : "status"}>{text}</span>
      {onDismiss && <IconButton name="Dismiss" icon="cross" onPress={onDismiss} />}
    </div>
  );
}
