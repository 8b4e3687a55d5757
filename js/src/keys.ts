/** What a key press inside the widget means. */

export type KeyAction = "remove" | "undo" | "redo" | "duplicate" | "selectAll" | "search" | "add" | "rename" | "escape";

type Key = Pick<KeyboardEvent, "key" | "ctrlKey" | "metaKey" | "shiftKey" | "altKey">;

const COMMANDS: Record<string, KeyAction> = { z: "undo", y: "redo", d: "duplicate", a: "selectAll" };
const PLAIN: Record<string, KeyAction> = {
  Delete: "remove",
  Backspace: "remove",
  Escape: "escape",
  "/": "search",
  "+": "add",
  F2: "rename",
};

/** A "field" shows a value and has nothing typed that Ctrl+Z could take back. In "text" there is. */
export type Focus = "text" | "field" | "other";

/** "keep" leaves the key to the browser and hides it from the notebook. "pass" lets the notebook have it. */
export function actionFor(pressed: Key, focus: Focus): KeyAction | "keep" | "pass" {
  const { key, ctrlKey, metaKey, shiftKey, altKey } = pressed;
  const [command, letter] = [ctrlKey || metaKey, key.toLowerCase()];
  const action = command ? (letter === "z" && shiftKey ? "redo" : COMMANDS[letter]) : undefined;
  if (focus === "field" && (action === "undo" || action === "redo")) return action;
  if (focus !== "other") return command && letter === "s" ? "pass" : "keep";
  if (command) return action ?? "pass";
  return altKey || (shiftKey && key === "Enter") ? "pass" : (PLAIN[key] ?? "keep");
}
