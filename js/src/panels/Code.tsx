import { useEffect, useState } from "react";
import { useAsk, useTrait } from "../kernel/hooks";

/** The editor's script, kept up to date. With `copies`, it also goes to the clipboard. */
export function Code({ copies, onCopied }: { copies: boolean; onCopied: () => void }) {
  const ask = useAsk();
  const { state, batch, learning_rate: rate, batch_size: size, repair, data_version: data } = useTrait("_progress");
  const [{ version }, checkpoints, { epochs }] = [useTrait("_setup"), useTrait("_checkpoints"), useTrait("_curves")];
  // While training runs, once an epoch is often enough.
  const moment = [state, epochs.at(-1), state !== "training" && batch];
  const news = JSON.stringify([version, rate, size, repair, data, checkpoints, moment]);
  const [script, setScript] = useState("");
  const [note, setNote] = useState({ text: "", about: "" });
  useEffect(() => {
    let current = news !== "";
    ask({ type: "script" }).then(async ({ result }) => {
      if (!current || result === null) return;
      setScript(result);
      if (!copies) return;
      onCopied();
      try {
        await navigator.clipboard.writeText(result);
        setNote({ text: "Copied.", about: result });
      } catch {
        setNote({ text: "This page may not use the clipboard, so select the text and copy it.", about: result });
      }
    });
    return () => {
      current = false;
    };
  }, [ask, news, copies, onCopied]);
  return (
    <section className="regraft-section regraft-code" aria-label="Code">
      <p role="status">{note.about === script && note.text} Paste this after the cell that makes the editor.</p>
      <textarea aria-label="Script" readOnly value={script} />
    </section>
  );
}
