import { useEffect, useState } from "react";
import { useAsk, useTrait } from "../kernel/hooks";

/** The editor's script, kept up to date. With `copies`, it also goes to the clipboard. */
export function Code({ copies, onCopied }: { copies: boolean; onCopied: () => void }) {
  const ask = useAsk();
  const news = JSON.stringify([
    useTrait("_setup").version,
    useTrait("_progress").state,
    useTrait("_progress").learning_rate,
    useTrait("_checkpoints").map(({ name }) => name),
  ]);
  const [script, setScript] = useState("");
  const [note, setNote] = useState("");
  useEffect(() => {
    let wanted = news !== "";
    ask<string>({ type: "script" }).then(async ({ result }) => {
      if (!wanted || result === null) return;
      setScript(result);
      if (!copies) return;
      onCopied();
      try {
        await navigator.clipboard.writeText(result);
        setNote("Copied.");
      } catch {
        setNote("This page may not use the clipboard, so select the text and copy it.");
      }
    });
    return () => {
      wanted = false;
    };
  }, [ask, news, copies, onCopied]);
  return (
    <section className="regraft-section regraft-code" aria-label="Code">
      <p role="status">{note} Paste this after the cell that makes the editor.</p>
      <textarea aria-label="Script" readOnly value={script} />
    </section>
  );
}
