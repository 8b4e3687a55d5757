import { type ReactNode, useContext, useState } from "react";
import { useActions } from "../editing";
import { KernelContext, useAsk, useConnection, useReadOnly, useTrait } from "../kernel/hooks";
import { earlierScripts, markSeen, ownScript } from "../kernel/keptScripts";
import { IconButton, OnceButton } from "./Button";
import { describeScript, ScriptButtons } from "./ScriptButtons";

const READ_ONLY = {
  none: "There is no kernel behind this widget, so it is read-only. Run the notebook to edit and train.",
  gone: "The kernel has gone, so this is read-only. Run the notebook again to go on.",
};

export function Notices() {
  const [progress, { notice }, { kernel, waiting, error, dismiss }] = [
    useTrait("_progress"),
    useTrait("_drafting"),
    useConnection(),
  ];
  const [dismissed, setDismissed] = useState<string[]>([]);
  const lostName = useTrait("_lost_name");
  const absent = kernel === "none" || kernel === "gone" ? READ_ONLY[kernel] : null;
  const texts = [absent, progress.error, notice, ...progress.warnings].filter((text) => text !== null);
  // A new run starts with no texts, so the same problem shows again when it returns.
  if (texts.length === 0 && dismissed.length > 0) setDismissed([]);
  // Why training failed is old news after an edit. That it was interrupted stays true.
  const edits = useTrait("_edits");
  const now = { edits, error: progress.error, interrupted: progress.interrupted };
  const [seen, setSeen] = useState(now);
  if (seen.edits !== edits || seen.error !== progress.error) {
    if (seen.edits !== edits && seen.error && !seen.interrupted) setDismissed([...dismissed, seen.error]);
    setSeen(now);
  }
  const busy =
    progress.state === "training"
      ? "This follows when the batch ends or, if a cell is running, when that does."
      : "If a cell is running, this follows when it ends.";
  const cause = kernel === "unreachable" ? "It is out of reach." : busy;
  return (
    <>
      {lostName !== null && !absent && (
        <Notice
          kind="warning"
          text={`This editor has been replaced: in Python, "${lostName}" no longer means this one. It closes when no cell shows it.`}
        />
      )}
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

/** The mouse edits that a kernel took with it: this editor's own, or else those of one that the notebook had before. */
export function ScriptOffer({ onShow }: { onShow: (earlier: string | null) => void }) {
  const [{ model }, readOnly, script] = [useContext(KernelContext), useReadOnly(), useTrait("_script")];
  const [lost, setLost] = useState(() =>
    earlierScripts(model).filter((each) => each.kernel !== model.get("_kernel") && !each.seen),
  );
  const [[isDismissed, setDismissed], { kernel }] = [useState(false), useConnection()];
  if (readOnly || kernel === "unreachable") {
    const own = script && !isDismissed && ownScript(model);
    if (!own) return null;
    return (
      <Notice kind="preview" text="What was done here is kept as a script." onDismiss={() => setDismissed(true)}>
        <ScriptButtons text={own.text} onShow={() => onShow(null)} />
      </Notice>
    );
  }
  const [latest] = lost;
  if (!latest) return null;
  const dismiss = () => {
    markSeen(lost);
    setLost([]);
  };
  return (
    <Notice kind="preview" text={`Kept from an earlier kernel: ${describeScript(latest)}.`} onDismiss={dismiss}>
      <ScriptButtons text={latest.text} onShow={() => onShow(latest.id)} />
    </Notice>
  );
}

/** Advice on the model, with a button that follows it. */
export function Hints() {
  const [{ hints }, ask, { edit }] = [useTrait("_setup"), useAsk(), useActions()];
  const [dismissed, setDismissed] = useState<string[]>([]);
  return hints
    .filter(({ text }) => !dismissed.includes(text))
    .map(({ text, button, request }) => (
      <Notice
        key={text}
        kind={request.type === "loss" ? "warning" : "preview"}
        text={text}
        onDismiss={() => setDismissed([...dismissed, text])}
      >
        <OnceButton name={button} onPress={() => (request.type === "loss" ? ask(request) : edit(request))} />
      </Notice>
    ));
}

interface Props {
  kind: "error" | "warning" | "preview";
  text: string;
  onDismiss?: () => void;
  children?: ReactNode;
}

export function Notice({ kind, text, onDismiss, children }: Props) {
  return (
    <div className="regraft-card regraft-notice" data-kind={kind}>
      <span role={kind === "error" ? "alert" : "status"}>
        {text} {children}
      </span>
      {onDismiss && <IconButton name="Dismiss" icon="cross" onPress={onDismiss} />}
    </div>
  );
}
