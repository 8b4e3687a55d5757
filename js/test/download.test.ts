import { expect, test } from "vitest";
import { download } from "../src/kernel/download";
import type { Request } from "../src/kernel/messages";

const PIECES = ["one ", "two ", "three ", "four ", "five"];

/** A kernel that answers early pieces last. `meddle` may give another answer to a request. */
function fetched(meddle: (request: Request) => object | undefined, signal = new AbortController().signal) {
  const asked: Request[] = [];
  async function ask(request: Request) {
    asked.push(request);
    const reply = { error: null, result: null, ...answerTo(request), ...meddle(request) };
    if (request.type === "piece") await new Promise((resolve) => setTimeout(resolve, 10 - 2 * request.index));
    return reply;
  }
  const request = { type: "export", format: "keras", name: "m" } as const;
  const text = download(ask as never, request, signal, () => {}).then(({ file }) => file.text());
  return { text, ends: () => asked.filter(({ type }) => type === "end_download").length, asked };
}

function answerTo(request: Request) {
  if (request.type === "piece") return { result: new TextEncoder().encode(PIECES[request.index]) };
  if (request.type === "download") return { result: { name: "m", size: PIECES.join("").length, pieces: 5 } };
  return { result: "key" };
}

test("pieces are put in order, and a lost one is asked for again", async () => {
  let losses = 2;
  const { text, ends } = fetched((each) =>
    each.type === "piece" && each.index === 1 && losses-- ? { error: "Lost", result: null } : undefined,
  );
  expect([await text, ends()]).toEqual(["one two three four five", 1]);
});

test("a host that drops the bytes gives an error and no file", async () => {
  const { text, ends } = fetched(({ type }) => (type === "piece" ? { result: null } : undefined));
  await expect(text).rejects.toThrow("did not pass all of it on");
  expect(ends()).toBe(1);
});

test("cancelling asks for no more, and has the kernel drop the file", async () => {
  const cancel = new AbortController();
  const { text, ends, asked } = fetched(({ type }) => void (type === "piece" && cancel.abort()), cancel.signal);
  await expect(text).rejects.toThrow();
  expect([ends(), asked.filter(({ type }) => type === "piece").length]).toEqual([1, 1]);
});
