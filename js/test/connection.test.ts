import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { wordsOf } from "../src/graph/pending";
import { Connection } from "../src/kernel/connection";
import { type KernelStatus, type Model, statusOf } from "../src/kernel/host";
import type { Request } from "../src/kernel/messages";

type Sent = Request & { id: string };

/** A connection whose kernel answers only when the test says so. */
function connect() {
  const handlers = new Map<string, (payload?: unknown) => void>();
  const host = { status: "idle" as KernelStatus, state: "idle", sent: [] as Sent[], unanswered: [] as Sent[] };
  const connection = new Connection({
    get: (trait: string) => (trait === "_task" ? null : { state: host.state }),
    on: (event: string, handler: () => void) => handlers.set(event, handler),
    off: (event: string) => handlers.delete(event),
    send: (message: Sent) => host.sent.push(message) && host.unanswered.push(message),
  } as unknown as Model);
  connection.status = () => host.status;
  const stop = connection.listen();
  const answer = async (type: Request["type"], error: string | null = null, result: unknown = null) => {
    const index = host.unanswered.findIndex((each) => each.type === type);
    if (index < 0) return;
    handlers.get("msg:custom")?.({ request: host.unanswered.splice(index, 1)[0]?.id, error, result });
    await vi.advanceTimersByTimeAsync(0);
  };
  const progress = (state: string) => {
    host.state = state;
    handlers.get("change:_progress")?.();
  };
  /** Lets time pass with a kernel that answers each sync, and returns how many there were. */
  const serve = async (ms: number, beforeAnswer = () => {}, meanwhile = () => {}) => {
    const before = host.sent.length;
    for (let passed = 0; passed < ms; passed += 50) {
      await vi.advanceTimersByTimeAsync(50);
      meanwhile();
      if (!host.unanswered.some(({ type }) => type === "sync")) continue;
      beforeAnswer();
      await answer("sync", null, []);
    }
    return host.sent.length - before;
  };
  return { connection, host, stop, answer, progress, serve };
}

const remove = (name: string): Request => ({ type: "remove", names: [name] });

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

test("a slow export shows the kernel as busy, and leaves the waiting and the error to its menu", async () => {
  const { connection, answer } = connect();
  const reply = connection.ask({ type: "export", format: "keras", name: "a.keras", replace: false });
  await vi.advanceTimersByTimeAsync(2000);
  expect(connection.state).toEqual({ kernel: "busy", waiting: [], error: null });
  await answer("export", "The disk is full.");
  expect([(await reply).error, connection.state.error]).toEqual(["The disk is full.", null]);
});

test("an idle kernel is asked once and then left alone", async () => {
  const { serve } = connect();
  expect(await serve(60_000)).toBe(1);
});

test("progress that comes by itself is not asked for", async () => {
  const { serve, progress } = connect();
  await serve(1000);
  expect(await serve(10_000, undefined, () => progress("training"))).toBe(0);
});

test("progress that comes only in answers is asked for five times a second", async () => {
  const { serve, progress } = connect();
  progress("training");
  await serve(1000, () => progress("training"));
  expect(await serve(10_000, () => progress("training"))).toBe(50);
});

test("when an answer brings the end of a run, the page asks once more for what followed it", async () => {
  const { serve, progress, answer } = connect();
  progress("training");
  await serve(2000, () => progress("training"));
  await vi.advanceTimersByTimeAsync(200);
  progress("idle");
  await answer("sync", null, []);
  expect(await serve(10_000)).toBe(1);
});

test("an edit shows as waiting after a second, until it is answered", async () => {
  const { connection, serve, answer } = connect();
  connection.ask(remove("a"));
  await serve(800);
  expect(connection.state).toMatchObject({ kernel: "live", waiting: [] });
  await vi.advanceTimersByTimeAsync(400);
  expect(connection.state).toMatchObject({ kernel: "busy", waiting: ["remove a"] });
  await answer("remove");
  expect(connection.state).toEqual({ kernel: "live", waiting: [], error: null });
});

test("a kernel that is busy for an hour is not buried in questions", async () => {
  const { connection, host } = connect();
  host.status = "busy";
  await vi.advanceTimersByTimeAsync(3_600_000);
  expect(connection.state.kernel).toBe("busy");
  expect(host.sent.length).toBeLessThan(15);
});

test("refusals outlast the answers to edits that waited with them, but not a later edit", async () => {
  const { connection, answer } = connect();
  for (const name of "abc") connection.ask(remove(name));
  for (const error of ["Not a.", "Not b.", null]) await answer("remove", error);
  expect(connection.state.error).toBe("Not a. Not b.");
  connection.ask(remove("d"));
  await answer("remove");
  expect(connection.state.error).toBeNull();
});

test("when the kernel goes, every waiting edit is named, and nothing more is sent", async () => {
  const { connection, host, serve } = connect();
  await serve(1000);
  for (const request of [remove("a"), { type: "select", names: [] }, { type: "undo" }])
    connection.ask(request as Request);
  host.status = "absent";
  expect(await serve(10_000)).toBe(0);
  expect(connection.state).toEqual({
    kernel: "gone",
    waiting: [],
    error: "Not done, since the kernel has gone: remove a; undo.",
  });
});

test("an edit that never arrived is named", async () => {
  const { connection, host, answer, serve } = connect();
  const reply = connection.ask(remove("a"));
  await serve(1000);
  await vi.advanceTimersByTimeAsync(1000);
  const id = host.sent[0]?.id;
  expect(host.sent.at(-1)).toMatchObject({ type: "sync", awaited: [id] });
  await answer("sync", null, [id]);
  expect((await reply).error).toBe("Not done, since it was lost on its way to the kernel: remove a.");
});

test("an answer that was lost with the connection is asked for again", async () => {
  const { connection, host, serve, answer } = connect();
  connection.ask(remove("a"));
  await vi.advanceTimersByTimeAsync(100_000);
  host.status = "unreachable";
  host.unanswered.splice(1);
  expect(await serve(5000)).toBe(0);
  expect(connection.state).toMatchObject({ kernel: "unreachable", waiting: ["remove a"] });
  host.status = "idle";
  await vi.advanceTimersByTimeAsync(1000);
  const [edit, ...syncs] = host.sent.map(({ id }) => id);
  expect(host.sent.at(-1)).toMatchObject({ type: "sync", awaited: [edit, ...syncs.slice(0, -1)] });
  await answer("remove");
  await answer("sync", null, syncs.slice(0, -1));
  expect(connection.state).toEqual({ kernel: "live", waiting: [], error: null });
});

test("a change shows on its layers until it is answered, and an undo on those of the change before it", async () => {
  const { connection, answer } = connect();
  const words = () => Object.fromEntries(wordsOf(connection.pending));
  connection.ask(remove("inner/a"));
  connection.ask({ type: "select", names: ["b"] });
  connection.ask({ type: "freeze", names: ["b"] });
  expect(words()).toEqual({ "inner/a": "removing", inner: "changing", b: "freezing" });
  connection.ask({ type: "undo" });
  await answer("remove", "Refused.");
  expect(words()).toEqual({ b: "undoing" });
  await answer("freeze");
  await answer("undo");
  expect(words()).toEqual({});
});

test("a lost answer to the page's own question does not leave the kernel busy for ever", async () => {
  const { connection, host, serve, answer } = connect();
  await vi.advanceTimersByTimeAsync(1000);
  const lost = host.unanswered.splice(0).map(({ id }) => id);
  await vi.advanceTimersByTimeAsync(10_000);
  await answer("sync", null, lost);
  await serve(1000);
  expect(connection.state).toEqual({ kernel: "live", waiting: [], error: null });
});

test("an edit that the host refuses to send is named", async () => {
  const send = () => {
    throw new Error("Cannot send");
  };
  const connection = new Connection({ send } as unknown as Model);
  await connection.ask(remove("a"));
  expect(connection.state.error).toBe("Not done, since it could not be sent: remove a.");
});

test("a connection that has stopped sends nothing", async () => {
  const { stop, progress, serve } = connect();
  progress("training");
  stop();
  expect(await serve(10_000)).toBe(0);
});

test.each([
  ["idle", undefined, undefined],
  ["idle", true, { status: "idle", connectionStatus: "connected" }],
  ["busy", true, { status: "busy", connectionStatus: "connected" }],
  ["unreachable", true, { status: "busy", connectionStatus: "connecting" }],
  ["absent", true, { status: "autorestarting", connectionStatus: "connected" }],
  ["absent", true, null],
  ["absent", false, undefined],
  ["absent", false, { status: "idle", connectionStatus: "connected" }],
])("the kernel is %s where comm_live is %s and the host has %j", async (status, live, kernel) => {
  const model = { get: () => "id", widget_manager: { kernel, get_model: async () => ({ comm_live: live }) } };
  expect((await statusOf(model as unknown as Model))()).toBe(status);
});

test("another kernel in the same notebook is not the widget's kernel", async () => {
  const kernel = { id: "old", status: "idle" };
  const status = await statusOf({ get: () => "id", widget_manager: { kernel } } as unknown as Model);
  expect(status()).toBe("idle");
  kernel.id = "new";
  expect(status()).toBe("absent");
});

test("of the previews that a drag asks for, one is out at a time, and only the latest follows it", async () => {
  const { connection, host, stop, answer } = connect();
  let latest = 0;
  const drag = (units: number) => {
    latest = units;
    const gesture = { type: "update", name: "a", settings: { units } } as const;
    return connection.askInTurn({ type: "preview", gesture }, () => latest === units);
  };
  drag(9);
  await vi.advanceTimersByTimeAsync(0);
  const [passed] = [8, 7, 6].map(drag);
  await vi.advanceTimersByTimeAsync(0);
  expect(host.sent).toHaveLength(1);
  await answer("preview");
  expect(host.sent).toMatchObject([9, 6].map((units) => ({ gesture: { settings: { units } } })));
  expect(await passed).toBeNull();
  stop();
});
