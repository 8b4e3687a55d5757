import { expect, test, vi } from "vitest";
import { Confirmations } from "../src/kernel/confirmations";
import type { Connection } from "../src/kernel/connection";
import type { GestureRequest, Request } from "../src/kernel/messages";

/** In this kernel, a cut only changes the draft. */
function connect() {
  const ask = async (request: Request) => {
    const drafted = request.type === "preview" && request.gesture.type === "unwire";
    return { request: "", error: null, result: drafted ? null : { title: "Preview" } };
  };
  const [sent, confirmations] = [
    [] as GestureRequest[],
    new Confirmations({ ask } as Pick<Connection, "ask">, () => {}),
  ];
  const add = (gesture: GestureRequest) => confirmations.add(gesture, async (confirmed) => sent.push(confirmed) > 0);
  return { sent, confirmations, add };
}

const widen = (name: string, units: number): GestureRequest => ({ type: "update", name, settings: { units } });

test("a gesture that only changes the draft goes through, and the next waits", async () => {
  const { sent, confirmations, add } = connect();
  const cut: GestureRequest = { type: "unwire", source: "a", target: "b" };
  add(cut);
  add(widen("a", 8));
  await vi.waitFor(() => expect(confirmations.waiting[0]?.report).toEqual({ title: "Preview" }));
  expect(sent).toEqual([cut]);
});

test("a later value takes an earlier one's place, a rename is followed, and undo takes back the latest", async () => {
  const { sent, confirmations, add } = connect();
  const outcomes = [widen("a", 2), widen("b", 4), widen("a", 8), widen("c", 1)].map(add);
  confirmations.rename({ type: "rename", name: "a", to: "first" });
  confirmations.undo();
  confirmations.answer(true);
  confirmations.answer(false);
  expect(await Promise.all(outcomes)).toEqual([false, false, true, false]);
  expect([sent, confirmations.undo()]).toEqual([[widen("first", 8)], false]);
});

test("a repeated gesture waits twice, and a later value does not overtake a gesture between", async () => {
  const { sent, confirmations, add } = connect();
  const duplicate: GestureRequest = { type: "duplicate", names: ["a"] };
  const gestures = [widen("a", 2), duplicate, duplicate, widen("a", 8)];
  for (const each of gestures) add(each);
  for (const _ of gestures) confirmations.answer(true);
  expect(sent).toEqual(gestures);
});
