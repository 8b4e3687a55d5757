/** What a key press inside the widget means. */

export type KeyAction = "remove" | "undo" | "redo" | "deselect" | "keep" | "pass";

type Key = Pick<KeyboardEvent, "key" | "ctrlKey" | "metaKey" | "shiftKey" | "altKey">;

/** "keep" leaves the key to the browser and hides it from the notebook. "pass" lets the notebook have it. */
export function actionFor({ key, ctrlKey, metaKey, shiftKey, altKey }: Key, typing: boolean): KeyAction {
  const command = ctrlKey || metaKey;
  const letter = key.toLowerCase();
  if (command && (letter === "z" || letter === "y")) {
    return typing ? "keep" : letter === "y" || shiftKey ? "redo" : "undo";
  }
  if (typing) return command && letter === "s" ? "pass" : "keep";
  if (command || altKey || (shiftKey && key === "Enter")) return "pass";
  if (key === "Delete" || key === "Backspace") return "remove";
  return key === "Escape" ? "deselect" : "keep";
}
