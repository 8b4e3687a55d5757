import { useState } from "react";
import type { KeptScript } from "../kernel/keptScripts";
import { counted } from "../text";
import { Button } from "./Button";

export const describeScript = ({ model, edits, time }: KeptScript) =>
  `${counted(edits, "edit")} of "${model}", ${new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })}`;

/** Resolves to what the user is told. */
export async function copyScript(text: string): Promise<string> {
  try {
    await navigator.clipboard.writeText(text);
    return "Copied.";
  } catch {
    return "This page may not use the clipboard, so select the text and copy it.";
  }
}

function download(text: string) {
  const href = `data:text/x-python;charset=utf-8,${encodeURIComponent(text)}`;
  Object.assign(document.createElement("a"), { href, download: "edits.py" }).click();
}

/** None of them needs a kernel. */
export function ScriptButtons({ text, onShow }: { text: string; onShow?: () => void }) {
  const [note, setNote] = useState({ text: "", about: "" });
  return (
    <>
      {onShow && <Button name="Show script" onPress={onShow} />}{" "}
      <Button name="Copy script" onPress={async () => setNote({ text: await copyScript(text), about: text })} />{" "}
      <Button name="Download script" onPress={() => download(text)} /> {note.about === text && note.text}
    </>
  );
}
