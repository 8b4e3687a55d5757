import { expect, test } from "vitest";
import type { Connection } from "../src/kernel/connection";
import type { GestureRequest, Request } from "../src/kernel/messages";
import { Sender } from "../src/kernel/sender";

function kernel() {
  const heard: Request[] = [];
  const ask = async (request: Request) => {
    heard.push(request);
    return { request: "", error: null, result: null };
  };
  return { heard, sender: new Sender({ ask } as Pick<Connection, "ask">, () => ["m", "m/a", "m/b"]) };
}

const rename = (name: string, to: string): GestureRequest => ({ type: "rename", name, to });

test("a gesture that is repeated while it waits is sent again", () => {
  const { heard, sender } = kernel();
  for (const _ of [1, 2]) sender.send({ type: "duplicate", names: ["m/a"] });
  expect(heard.length).toBe(2);
});

test.each([
  [[rename("m/a", "c")], ["m/c", "m/b"]],
  [[rename("m/a", "b")], ["m/a", "m/b"]],
  [
    [rename("m/a", "c"), rename("m/a", "d")],
    ["m/d", "m/b"],
  ],
  [
    [rename("m/a", "c"), rename("m/b", "a"), rename("m", "n")],
    ["n/c", "n/a"],
  ],
])("after the unanswered renames %j, a gesture goes at once, and is about %j", (renames, names) => {
  const { heard, sender } = kernel();
  for (const each of renames) sender.send(each);
  sender.send({ type: "remove", names: ["m/a", "m/b"] });
  expect(heard.at(-1)).toEqual({ type: "remove", names });
});

test("once a rename is answered, its old name may be another layer's", async () => {
  const { heard, sender } = kernel();
  await sender.send(rename("m/a", "c"));
  sender.send({ type: "remove", names: ["m/a"] });
  expect(heard.at(-1)).toEqual({ type: "remove", names: ["m/a"] });
});
