import { expect, test } from "vitest";
import type { Connection } from "../src/kernel/connection";
import type { Request } from "../src/kernel/messages";
import { Sender } from "../src/kernel/sender";

function kernel(renameError: string | null = null) {
  const heard: Request[] = [];
  const ask = async (request: Request) => {
    heard.push(request);
    return { request: "", error: request.type === "rename" ? renameError : null, result: null };
  };
  return { heard, sender: new Sender({ ask } as Pick<Connection, "ask">) };
}

test("a gesture that is repeated while it waits is one, and the same gesture later is another", async () => {
  const { heard, sender } = kernel();
  const duplicate = () => sender.send({ type: "duplicate", names: ["a"] });
  await Promise.all([duplicate(), duplicate()]);
  expect(heard.length).toBe(1);
  await duplicate();
  expect(heard.length).toBe(2);
});

test.each([
  [null, "block/b"],
  ["there is already a layer b", "block/a"],
])("after a rename that gives %s, a gesture made meanwhile is about %s", async (error, name) => {
  const { heard, sender } = kernel(error);
  await Promise.all([
    sender.send({ type: "rename", name: "block/a", to: "b" }),
    sender.send({ type: "remove", names: ["block/a"] }),
  ]);
  expect(heard[1]).toEqual({ type: "remove", names: [name] });
});
