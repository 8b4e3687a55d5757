import { expect, test } from "vitest";
import { actionFor } from "../src/keys";

test.each([
  ["Delete", "remove", "keep", "keep"],
  ["Backspace", "remove", "keep", "keep"],
  ["ctrl+z", "undo", "undo", "keep"],
  ["meta+z", "undo", "undo", "keep"],
  ["ctrl+shift+Z", "redo", "redo", "keep"],
  ["ctrl+y", "redo", "redo", "keep"],
  ["ctrl+d", "duplicate", "keep", "keep"],
  ["/", "search", "keep", "keep"],
  ["b", "keep", "keep", "keep"],
  ["ctrl+s", "pass", "pass", "pass"],
  ["shift+Enter", "pass", "keep", "keep"],
])("%s means %s on the graph, %s in a field and %s in typed text", (keys, ...actions) => {
  const held = (name: string) => keys.includes(`${name}+`);
  const key = keys.split("+").at(-1) ?? "";
  const event = { key, ctrlKey: held("ctrl"), metaKey: held("meta"), shiftKey: held("shift"), altKey: held("alt") };
  expect((["other", "field", "text"] as const).map((focus) => actionFor(event, focus))).toEqual(actions);
});
