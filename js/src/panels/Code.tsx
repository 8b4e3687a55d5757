import { useContext, useEffect, useState } from "react";
import { Button } from "../components/Button";
import { copyScript, describeScript, ScriptButtons } from "../components/ScriptButtons";
import { KernelContext, useAsk, useReadOnly, useTrait } from "../kernel/hooks";
import { earlierScripts, forget, ownScript } from "../kernel/keptScripts";

interface Props {
  copies: boolean;
  onCopied: () => void;
  /** The id of an earlier editor whose script is shown in place of this one's. */
  earlier: string | null;
  onEarlier: (id: string | null) => void;
}

/** The editor's script, kept up to date. With `copies`, it also goes to the clipboard. */
export function Code({ copies, onCopied, earlier, onEarlier }: Props) {
  const [{ model }, ask, readOnly] = [useContext(KernelContext), useAsk(), useReadOnly()];
  const { state, batch, learning_rate: rate, batch_size: size, repair, data_version: data } = useTrait("_progress");
  const [{ version }, checkpoints, { epochs }] = [useTrait("_setup"), useTrait("_checkpoints"), useTrait("_curves")];
  // While training runs, once an epoch is often enough.
  const moment = [state, epochs.at(-1), state !== "training" && batch];
  const news = JSON.stringify([version, rate, size, repair, data, checkpoints, moment]);
  // What was kept stands in until the kernel answers, since not every host tells that it has gone.
  const [script, setScript] = useState(() => ownScript(model)?.text ?? "");
  const [note, setNote] = useState({ text: "", about: "" });
  useEffect(() => {
    if (readOnly) return;
    let current = news !== "";
    ask({ type: "script" }).then(async ({ result }) => {
      if (!current || result === null) return;
      setScript(result);
      if (!copies) return;
      onCopied();
      setNote({ text: await copyScript(result), about: result });
    });
    return () => {
      current = false;
    };
  }, [ask, news, copies, onCopied, readOnly]);
  const others = earlierScripts(model);
  const other = others.find(({ id }) => id === earlier);
  const text = other?.text ?? script;
  return (
    <section className="regraft-section regraft-code" aria-label="Code">
      <div>
        {others.length > 0 && (
          <select
            aria-label="Whose edits"
            style={{ width: "100%" }}
            value={other?.id ?? ""}
            onChange={({ target }) => onEarlier(target.value || null)}
          >
            <option value="">This editor</option>
            {others.map((each) => (
              <option key={each.id} value={each.id}>
                {describeScript(each)}
              </option>
            ))}
          </select>
        )}
        <p role="status">{note.about === text && note.text} Paste this after the cell that makes the editor.</p>
        <p>
          <ScriptButtons text={text} />{" "}
          {other && (
            <Button
              name="Forget script"
              title="Takes it out of this browser's storage"
              onPress={() => {
                forget(other);
                onEarlier(null);
              }}
            />
          )}
        </p>
      </div>
      <textarea aria-label="Script" readOnly value={text} />
    </section>
  );
}
