import { useState } from "react";
import { type Model, useTrait } from "../kernel";

interface Props {
  model: Model;
  error: string | null;
  waiting: boolean;
  onDismiss: () => void;
}

/** They lie over the graph, so that nothing moves when one comes or goes. */
export function Notices({ model, error, waiting, onDismiss }: Props) {
  const progress = useTrait(model, "_progress");
  const [dismissed, setDismissed] = useState<string[]>([]);
  const texts = [progress.error, ...progress.warnings].filter((text) => text !== null);
  // A new run starts with no texts, so the same trouble shows again when it returns.
  if (texts.length === 0 && dismissed.length > 0) setDismissed([]);
  return (
    <div className="regraft-notices">
      {waiting && (
        <Notice kind="warning" text="Waiting for the kernel. If a cell is running, this follows when it ends." />
      )}
      {error && <Notice kind="error" text={error} onDismiss={onDismiss} />}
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
    </div>
  );
}

function Notice({ kind, text, onDismiss }: { kind: "error" | "warning"; text: string; onDismiss?: () => void }) {
  return (
    <div data-kind={kind}>
      <span role={kind === "error" ? "alert" : "status"}>{text}</span>
      {onDismiss && (
        <button type="button" aria-label="Dismiss" onClick={onDismiss}>
          ×
        </button>
      )}
    </div>
  );
}
