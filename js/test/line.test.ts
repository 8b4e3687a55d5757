import { afterEach, beforeEach, expect, test, vi } from "vitest";
import { type Model, type Presence, presenceOf } from "../src/kernel/host";
import { Line } from "../src/kernel/line";
import type { Request } from "../src/kernel/messages";

type Sent = Request & { id: string };

/** A line whose kernel answers only when the test says so. */
function connect() {
  const handlers = new Map<string, (payload?: unknown) => void>();
  const world = { presence: "idle" as Presence, state: "idle", sent: [] as Sent[], unanswered: [] as Sent[] };
  const line = new Line({
    get: () => ({ state: world.state }),
    on: (event: string, handler: () => void) => handlers.set(event, handler),
    off: (event: string) => handlers.delete(event),
    send: (message: Sent) => world.sent.push(message) && world.unanswered.push(message),
  } as unknown as Model);
  line.presence = () => world.presence;
  const stop = line.listen();
  const answer = async (type: Request["type"], error: string | null = null, result: unknown = null) => {
    const index = world.unanswered.findIndex((each) => each.type === type);
    if (index < 0) return;
    handlers.get("msg:custom")?.({ request: world.unanswered.splice(index, 1)[0]?.id, error, result });
    await vi.advanceTimersByTimeAsync(0);
  };
  const progress = (state: string) => {
    world.state = state;
    handlers.get("change:_progress")?.();
  };
  /** Lets time pass with a kernel that answers each sync, and returns how many there were. */
  const serve = async (ms: number, beforeAnswer = () => {}, meanwhile = () => {}) => {
    const before = world.sent.length;
    for (let passed = 0; passed < ms; passed += 50) {
      await vi.advanceTimersByTimeAsync(50);
      meanwhile();
      if (!world.unanswered.some(({ type }) => type === "sync")) continue;
      beforeAnswer();
      await answer("sync", null, []);
    }
    return world.sent.length - before;
  };
  return { line, world, stop, answer, progress, serve };
}

const remove = (name: string): Request => ({ type: "remove", names: [name] });

beforeEach(() => void vi.useFakeTimers());
afterEach(() => void vi.useRealTimers());

test("a slow export shows the kernel as busy, and leaves the waiting and the error to its menu", async () => {
  const { line, answer } = connect();
  const reply = line.ask({ type: "export", format: "keras", name: "a.keras", replace: false });
  await vi.advanceTimersByTimeAsync(2000);
  expect(line.state).toEqual({ kernel: "busy", waiting: [], error: null });
  await answer("export", "The disk is full.");
  expect([(await reply).error, line.state.error]).toEqual(["The disk is full.", null]);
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
  const { line, serve, answer } = connect();
  line.ask(remove("a"));
  await serve(800);
  expect(line.state).toMatchObject({ kernel: "live", waiting: [] });
  await vi.advanceTimersByTimeAsync(400);
  expect(line.state).toMatchObject({ kernel: "busy", waiting: ["remove a"] });
  await answer("remove");
  expect(line.state).toEqual({ kernel: "live", waiting: [], error: null });
});

test("a kernel that is busy for an hour is not buried in questions", async () => {
  const { line, world } = connect();
  world.presence = "busy";
  await vi.advanceTimersByTimeAsync(3_600_000);
  expect(line.state.kernel).toBe("busy");
  expect(world.sent.length).toBeLessThan(15);
});

test("refusals outlast the answers to edits that waited with them, but not a later edit", async () => {
  const { line, answer } = connect();
  for (const name of "abc") line.ask(remove(name));
  for (const error of ["Not a.", "Not b.", null]) await answer("remove", error);
  expect(line.state.error).toBe("Not a. Not b.");
  line.ask(remove("d"));
  await answer("remove");
  expect(line.state.error).toBeNull();
});

test("when the kernel goes, every waiting edit is named, and nothing more is sent", async () => {
  const { line, world, serve } = connect();
  await serve(1000);
  for (const request of [remove("a"), { type: "select", names: [] }, { type: "undo" }]) line.ask(request as Request);
  world.presence = "absent";
  expect(await serve(10_000)).toBe(0);
  expect(line.state).toEqual({
    kernel: "gone",
    waiting: [],
    error: "Not done, since the kernel has gone: remove a; undo.",
  });
});

test("an edit that never arrived is named", async () => {
  const { line, world, answer, serve } = connect();
  const reply = line.ask(remove("a"));
  await serve(1000);
  await vi.advanceTimersByTimeAsync(1000);
  const id = world.sent[0]?.id;
  expect(world.sent.at(-1)).toMatchObject({ type: "sync", awaited: [id] });
  await answer("sync", null, [id]);
  expect((await reply).error).toBe("Not done, since it was lost on its way to the kernel: remove a.");
});

test("answers that were lost with the connection are not waited for", async () => {
  const { line, world, serve } = connect();
  line.ask(remove("a"));
  await vi.advanceTimersByTimeAsync(100_000);
  world.presence = "unreachable";
  world.unanswered = [];
  expect(await serve(5000)).toBe(0);
  expect(line.state).toMatchObject({ kernel: "unreachable", waiting: ["remove a"] });
  world.presence = "idle";
  await serve(1000);
  expect(line.state).toMatchObject({ kernel: "live", waiting: [] });
  expect(line.state.error).toContain("its answer was lost: remove a");
});

test("a lost answer to the page's own question does not leave the kernel busy for ever", async () => {
  const { line, world, serve } = connect();
  await vi.advanceTimersByTimeAsync(1000);
  world.unanswered = [];
  await serve(10_000);
  expect(line.state).toEqual({ kernel: "live", waiting: [], error: null });
});

test("an edit that the host refuses to send is named", async () => {
  const send = () => {
    throw new Error("Cannot send");
  };
  const line = new Line({ send } as unknown as Model);
  await line.ask(remove("a"));
  expect(line.state.error).toBe("Not done, since it could not be sent: remove a.");
});

test("a line that has stopped sends nothing", async () => {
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
])("the kernel is %s where comm_live is %s and the host has %j", async (presence, live, kernel) => {
  const model = { get: () => "id", widget_manager: { kernel, get_model: async () => ({ comm_live: live }) } };
  expect((await presenceOf(model as unknown as Model))()).toBe(presence);
});

test("another kernel in the same notebook is not the widget's kernel", async () => {
  const kernel = { id: "old", status: "idle" };
  const presence = await presenceOf({ get: () => "id", widget_manager: { kernel } } as unknown as Model);
  expect(presence()).toBe("idle");
  kernel.id = "new";
  expect(presence()).toBe("absent");
});
