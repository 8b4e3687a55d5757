/** Saving the workspace and exporting the model, as a download in the browser. */

import { type FormEvent, type KeyboardEvent, useCallback, useEffect, useId, useRef, useState } from "react";
import { renamed } from "../filenames";
import { targetWithin } from "../focus";
import { download } from "../kernel/download";
import { useAsk, useReadOnly } from "../kernel/hooks";
import type { FormatsView, FormatView } from "../kernel/messages";
import { formatBytes } from "../text";
import { Button } from "./Button";

type Outcome =
  | { state: "busy"; text: string; share?: number }
  | { state: "failed"; text: string }
  | { state: "done"; name: string; summary: string; file: Blob };

/** A browser may ask where to save before it reads the file. */
const SECONDS_TO_START = 60;

export function ExportMenu() {
  const [ask, readOnly, id] = [useAsk(), useReadOnly(), useId()];
  const root = useRef<HTMLDivElement>(null);
  const underWay = useRef<AbortController>(null);
  const [opened, setOpened] = useState(false);
  const [offer, setOffer] = useState<FormatsView | null>(null);
  const [choice, setChoice] = useState<{ format: FormatView; name: string } | null>(null);
  const [outcome, setOutcome] = useState<Outcome | null>(null);
  const [open, busy] = [opened && !readOnly, outcome?.state === "busy"];
  // The file goes with its link, which would save it once more if it came back.
  const close = useCallback(() => {
    setOpened(false);
    setOutcome((old) => (old?.state === "busy" ? old : null));
  }, []);

  useEffect(() => {
    if (!open) return;
    const leave = (event: Event) => targetWithin(root.current, event) || close();
    document.addEventListener("pointerdown", leave, true);
    return () => document.removeEventListener("pointerdown", leave, true);
  }, [open, close]);

  useEffect(() => {
    const leave = () => underWay.current?.abort();
    addEventListener("pagehide", leave);
    return () => {
      removeEventListener("pagehide", leave);
      leave();
    };
  }, []);

  async function show() {
    setOpened(true);
    if (busy) return;
    const { result, error } = await ask({ type: "formats" });
    if (error !== null) setOutcome({ state: "failed", text: error });
    const format = result?.formats[0];
    if (!result || !format) return;
    setOffer(result);
    setChoice((old) => old ?? { format, name: result.stem + format.suffix });
  }
  async function start() {
    if (!choice || busy) return;
    const { format, name } = choice;
    underWay.current = new AbortController();
    const { signal } = underWay.current;
    signal.addEventListener("abort", () => setOutcome(null));
    setOutcome({ state: "busy", text: `Writing ${name}…` });
    try {
      const done = await download(ask, { type: "export", format: format.name, name }, signal, ({ name, size }, bytes) =>
        setOutcome({
          state: "busy",
          text: `Fetching ${name}: ${formatBytes(bytes)} of ${formatBytes(size)}`,
          share: bytes / size,
        }),
      );
      setOutcome({ state: "done", ...done });
    } catch (error) {
      if (signal.aborted) return;
      setOutcome({ state: "failed", text: (error as Error).message });
    }
    // It may have been closed meanwhile, and nobody should take a failure for a success.
    setOpened(true);
  }
  function cancel() {
    root.current?.querySelector<HTMLElement>("[type=submit]")?.focus();
    underWay.current?.abort();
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
    close();
    root.current?.querySelector("button")?.focus();
  }
  function onSubmit(event: FormEvent) {
    event.preventDefault();
    start();
  }

  return (
    // biome-ignore lint/a11y/noStaticElementInteractions: it hears Escape for the controls inside it
    <div className="regraft-export" ref={root} onKeyDown={onKeyDown}>
      <Button
        name={busy ? "Exporting…" : "Export"}
        title="Download the workspace, or the model for other tools"
        aria-expanded={open}
        onPress={readOnly ? null : open ? close : show}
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
                  aria-label="File name"
                  value={choice.name}
                  spellCheck={false}
                  onChange={(event) => choose(choice.format, event.target.value)}
                />
                <button type="submit" className="regraft-primary" aria-disabled={busy}>
                  Download
                </button>
              </div>
            </>
          ) : (
            !outcome && <p>Asking the kernel…</p>
          )}
          {outcome?.state === "failed" && (
            <div role="alert" data-kind="error">
              {outcome.text}
            </div>
          )}
          {outcome?.state === "busy" && (
            <div role="status" data-kind="preview">
              {outcome.text}
              <div className="regraft-entry">
                <progress aria-label="Export" value={outcome.share} style={{ flex: 1 }} />
                <Button name="Cancel" onPress={cancel} />
              </div>
            </div>
          )}
          {outcome?.state === "done" && (
            <div role="status" data-kind="preview">
              Downloaded <FileLink name={outcome.name} file={outcome.file} />
              <p>{outcome.summary}</p>
            </div>
          )}
        </form>
      )}
    </div>
  );
}

/** It saves the file when it appears, and stays for a browser that lets only a real click do so. */
function FileLink({ name, file }: { name: string; file: Blob }) {
  const link = useRef<HTMLAnchorElement>(null);
  const [address, setAddress] = useState<string>();
  useEffect(() => {
    const made = URL.createObjectURL(file);
    setAddress(made);
    return () => void setTimeout(() => URL.revokeObjectURL(made), SECONDS_TO_START * 1000);
  }, [file]);
  useEffect(() => {
    if (address) link.current?.click();
  }, [address]);
  return (
    <a ref={link} href={address} download={name} title="Save it again" style={{ textDecoration: "underline" }}>
      {name}
    </a>
  );
}
