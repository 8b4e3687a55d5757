/** Saving the workspace and exporting the model. The kernel writes the file, in the notebook's folder. */

import { type FormEvent, type KeyboardEvent, useEffect, useId, useRef, useState } from "react";
import { renamed } from "../filenames";
import { useAsk, useReadOnly } from "../kernel/hooks";
import type { FormatsView, FormatView } from "../kernel/messages";
import { Button, Question } from "./Button";

type Outcome = { state: "busy" | "exists" | "written" | "failed"; text: string; summary?: string };

export function ExportMenu() {
  const [ask, readOnly, id] = [useAsk(), useReadOnly(), useId()];
  const root = useRef<HTMLDivElement>(null);
  const [opened, setOpened] = useState(false);
  const [offer, setOffer] = useState<FormatsView | null>(null);
  const [choice, setChoice] = useState<{ format: FormatView; name: string } | null>(null);
  const [outcome, setOutcome] = useState<Outcome | null>(null);
  const [open, busy] = [opened && !readOnly, outcome?.state === "busy"];

  useEffect(() => {
    if (!open) return;
    const leave = ({ target }: Event) => root.current?.contains(target as Node) || setOpened(false);
    document.addEventListener("pointerdown", leave, true);
    return () => document.removeEventListener("pointerdown", leave, true);
  }, [open]);

  async function show() {
    setOpened(true);
    if (busy) return;
    setOutcome(null);
    const { result, error } = await ask({ type: "formats" });
    if (error !== null) setOutcome({ state: "failed", text: error });
    const format = result?.formats[0];
    if (!result || !format) return;
    setOffer(result);
    setChoice((old) => old ?? { format, name: result.stem + format.suffix });
  }
  async function write(replace: boolean) {
    if (!choice || busy) return;
    const { format, name } = choice;
    setOutcome({ state: "busy", text: `Writing ${name}…` });
    const { result, error } = await ask({ type: "export", format: format.name, name, replace });
    if (!result) setOutcome({ state: "failed", text: error ?? "" });
    else if (result.written) setOutcome({ state: "written", text: `Wrote ${result.path}`, summary: result.summary });
    else setOutcome({ state: "exists", text: `"${result.name}" exists already.` });
    // It may have been closed meanwhile, and nobody should take a failure for a success.
    setOpened(true);
  }
  function choose(format: FormatView, name: string) {
    if (busy) return;
    setChoice({ format, name });
    setOutcome(null);
  }
  function onKeyDown(event: KeyboardEvent) {
    if (event.key !== "Escape" || !open) return;
    event.stopPropagation();
    event.preventDefault();
    setOpened(false);
    root.current?.querySelector("button")?.focus();
  }
  function onSubmit(event: FormEvent) {
    event.preventDefault();
    write(false);
  }

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: it hears Escape for the controls inside it
    <div className="regraft-export" ref={root} onKeyDown={onKeyDown}>
      <Button
        name={busy ? "Exporting…" : "Export"}
        title="Save the workspace, or write the model for other tools"
        aria-expanded={open}
        onPress={readOnly ? null : open ? () => setOpened(false) : show}
      />
      {open && (
        <form className="regraft-section" aria-label="Export as" onSubmit={onSubmit}>
          {offer && choice ? (
            <>
              <fieldset aria-label="Format">
                {offer.formats.map((format) => (
                  <label key={format.name}>
                    <input
                      type="radio"
                      name={id}
                      checked={format.name === choice.format.name}
                      disabled={format.obstacle !== null}
                      onChange={() => choose(format, renamed(choice.name, choice.format.suffix, format.suffix))}
                    />
                    <span>
                      {format.label} {format.obstacle && <small>{format.obstacle}</small>}
                    </span>
                  </label>
                ))}
              </fieldset>
              <div className="regraft-entry">
                <input
                  type="text"
                  aria-label={choice.format.folder ? "Folder name" : "File name"}
                  value={choice.name}
                  spellCheck={false}
                  onChange={(event) => choose(choice.format, event.target.value)}
                />
                <button type="submit" className="regraft-primary" aria-disabled={busy}>
                  Write
                </button>
              </div>
              <p>Into {offer.folder}</p>
            </>
          ) : (
            !outcome && <p>Asking the kernel…</p>
          )}
          {outcome?.state === "exists" && (
            <Question
              text={outcome.text}
              yes="Replace it"
              no="Keep it"
              onAnswer={(replace) => (replace ? write(true) : setOutcome(null))}
            />
          )}
          {outcome?.state === "failed" && (
            <div role="alert" data-kind="error">
              {outcome.text}
            </div>
          )}
          {(busy || outcome?.state === "written") && (
            <div role="status" data-kind="preview">
              {outcome?.text} {busy && <progress aria-label="Writing" />}
              {outcome?.summary && <p>{outcome.summary}</p>}
            </div>
          )}
        </form>
      )}
    </div>
  );
}
