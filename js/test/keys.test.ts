import { expect, test } from "vitest";
import { actionFor } from "../src/keys";

test.each([
  ["Delete", "remove", "keep"],
  ["Backspace", "remove", "keep"],
  ["ctrl+z", "undo", "keep"],
  ["meta+z", "undo", "keep"],
  ["ctrl+shift+Z", "redo", "keep"],
  ["ctrl+y", "redo", "keep"],
  ["ctrl+d", "duplicate", "keep"],
  ["/", "search", "keep"],
  ["b", "keep", "keep"],
  ["ctrl+s", "pass", "pass"],
  ["shift+Enter", "pass", "keep"],
])("%s means %s on the graph and %s in a field", (keys, onGraph, inField) => {
  const held = (name: string) => keys.includes(`${name}+`);
  const key = keys.split("+").at(-1) ?? "";
  const event = { key, ctrlKey: held("ctrl"), metaKey: held("meta"), shiftKey: held("shift"), altKey: held("alt") };
  expect([actionFor(event, false), actionFor(event, true)]).toEqual([onGraph, inField]);
});
