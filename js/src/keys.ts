/** What a key press inside the widget means. */

export type KeyAction = "remove" | "undo" | "redo" | "duplicate" | "selectAll" | "search" | "add" | "escape";

type Key = Pick<KeyboardEvent, "key" | "ctrlKey" | "metaKey" | "shiftKey" | "altKey">;

const COMMANDS: Record<string, KeyAction> = { z: "undo", y: "redo", d: "duplicate", a: "selectAll" };
const PLAIN: Record<string, KeyAction> = {
  Delete: "remove",
  Backspace: "remove",
  Escape: "escape",
  "/": "search",
  "+": "add",
};

/** "keep" leaves the key to the browser and hides it from the notebook. "pass" lets the notebook have it. */
export function actionFor(pressed: Key, typing: boolean): KeyAction | "keep" | "pass" {
  const { key, ctrlKey, metaKey, shiftKey, altKey } = pressed;
  const [command, letter] = [ctrlKey || metaKey, key.toLowerCase()];
  if (typing) return command && letter === "s" ? "pass" : "keep";
  if (command) return letter === "z" && shiftKey ? "redo" : (COMMANDS[letter] ?? "pass");
  return altKey || (shiftKey && key === "Enter") ? "pass" : (PLAIN[key] ?? "keep");
}
