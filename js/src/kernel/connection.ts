/** The connection to the kernel: requests and their answers, and whether anyone is there. */

import { type Pending, pendingOf } from "../graph/pending";
import { describeRequest } from "../text";
import type { KernelStatus, Model } from "./host";
import type { OutcomeInsight, Pushed, Reply, Request, Results, RowInsights, TaskView } from "./messages";

export type ResultOf<Type extends Request["type"]> = Type extends keyof Results ? Results[Type] : null;
export type ReplyTo<Type extends Request["type"]> = Omit<Reply, "result"> & { result: ResultOf<Type> | null };
/** The latest of each topic. Any part may be missing. */
export type Insights = Required<RowInsights> & { outcome: Partial<OutcomeInsight> };

interface ConnectionState {
  /** "none" if there never was a kernel, "gone" if there was. */
  kernel: "live" | "busy" | "unreachable" | "none" | "gone";
  /** What the user has asked for and is still waiting for. */
  waiting: string[];
  error: string | null;
}

interface Open {
  request: Request;
  since: number;
  settle: (reply: Reply) => void;
}

const TICK_MS = 200;
const PATIENCE_MS = 1000;
/** The page asks these of its own accord, so the user is not told when they wait or fail. */
const QUIET = new Set<Request["type"]>([
  "sync",
  "select",
  "watch",
  "fields",
  "inherited",
  "fitting",
  "preview",
  "units",
  "download",
  "piece",
  "end_download",
]);
/** The kernel works on these in the background, so it is not busy just because one of them is unanswered. */
const IN_BACKGROUND = new Set<Request["type"]>(["watch", "preview", "units", "piece"]);
/** These may take long, and their own panels show that they wait or have failed. */
const SELF_REPORTING = new Set<Request["type"]>(["compare", "formats", "export"]);
const NEWS = ["change:_progress", "change:_curves", "change:_control", "change:_checkpoints", "change:_task"];

export const isRunning = (task: TaskView | null) => Boolean(task) && task?.state !== "ended";

export class Connection {
  state: ConnectionState = { kernel: "live", waiting: [], error: null };
  insights: Insights = { activations: {}, inside: {}, outcome: {} };
  /** The changes that have been sent and not answered, in order. */
  pending: Pending[] = [];
  status: () => KernelStatus = () => "idle";
  private readonly open = new Map<string, Open>();
  private readonly listeners = new Set<() => void>();
  private errors: string[] = [];
  private turn: Promise<unknown> = Promise.resolve();
  private answered = false;
  private lastNews = 0;
  private lastSync = 0;
  private retryMs = 5 * PATIENCE_MS;
  /** Whether something has happened that the kernel may have followed with a message that was lost. */
  private unsettled = true;
  /** Whether progress comes only when it is asked for. */
  private lossy = false;

  constructor(private readonly model: Model) {}

  /** Starts listening, and returns what stops it. */
  listen(): () => void {
    // Every view of the widget hears every reply, and takes only its own.
    const hear = (message: Reply | Pushed, buffers?: DataView[]) => {
      this.answered = true;
      if ("insights" in message) {
        this.insights = { ...this.insights, ...message.insights };
        for (const listener of this.listeners) listener();
      } else if (message.request === null) this.tell(message.error, this.errors);
      else this.open.get(message.request)?.settle({ ...message, result: (buffers?.[0] as never) ?? message.result });
    };
    const notice = () => {
      this.lossy = this.syncing;
      // A run's last pictures may come after the news of its end.
      this.unsettled ||= !this.syncing || !this.working;
      this.lastNews = Date.now();
    };
    const timer = setInterval(() => this.tick(), TICK_MS);
    this.model.on("msg:custom", hear);
    for (const event of NEWS) this.model.on(event, notice);
    return () => {
      clearInterval(timer);
      this.model.off("msg:custom", hear);
      for (const event of NEWS) this.model.off(event, notice);
    };
  }

  subscribe = (listener: () => void) => {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  };

  dismiss = () => this.tell(null, this.errors);

  /** Someone has turned to the widget, so it asks for anything that was lost while nothing trained. */
  checkForLost = () => {
    this.unsettled = true;
  };

  showError = (error: string) => this.tell(error, this.errors);

  ask = <Type extends Request["type"]>(request: Request & { type: Type }): Promise<ReplyTo<Type>> =>
    new Promise((resolve) => {
      const id = Math.random().toString(36).slice(2);
      const quiet = QUIET.has(request.type);
      // Answers to edits that waited come all at once, so each replaces only the errors that the user has seen.
      const seen = this.errors;
      const pending = pendingOf(request, this.steps);
      const settle = (reply: Reply) => {
        this.open.delete(id);
        if (pending) this.setPending(this.pending.filter((each) => each !== pending));
        if (quiet || SELF_REPORTING.has(request.type)) this.update();
        else this.tell(reply.error, seen);
        resolve(reply as ReplyTo<Type>);
      };
      this.open.set(id, { request, since: Date.now(), settle });
      if (pending) this.setPending([...this.pending, pending]);
      if (this.status() === "absent") return this.fail([id], "Not done, since there is no kernel");
      if (!quiet) [this.unsettled, this.lastNews] = [true, Date.now()];
      try {
        this.model.send({ id, ...request });
      } catch {
        this.fail([id], "Not done, since it could not be sent");
      }
    });

  /** For what the page asks unbidden. One such request is out at most, and one that is no longer wanted is not sent. */
  askInTurn = <Type extends Request["type"]>(request: Request & { type: Type }, isWanted: () => boolean) => {
    const reply = this.turn.then(() => (isWanted() ? this.ask<Type>(request) : null));
    this.turn = reply;
    return reply;
  };

  /** An undo that follows an unanswered change takes that one back. A draft has steps of its own. */
  private steps = () => {
    const [last, edits] = [this.pending.at(-1), this.model.get("_draft") ? null : this.model.get("_edits")];
    return { undo: last?.paths ?? edits?.undo_changes ?? [], redo: last?.paths ?? edits?.redo_changes ?? [] };
  };

  private setPending(pending: Pending[]) {
    this.pending = pending;
    for (const listener of this.listeners) listener();
  }

  private get syncing() {
    return [...this.open.values()].some(({ request }) => request.type === "sync");
  }

  /** Whether a thread of the kernel has news or an answer to send. */
  private get working() {
    const runs = [this.model.get("_progress"), this.model.get("_control")];
    const awaits = [...this.open.values()].some(({ request }) => request.type !== "sync");
    return (
      awaits ||
      runs.some((run) => run?.state === "training") ||
      this.model.get("_progress").compiling ||
      isRunning(this.model.get("_task"))
    );
  }

  tick() {
    const [status, now] = [this.status(), Date.now()];
    if (status === "absent") this.fail([...this.open.keys()], "Not done, since the kernel has gone");
    this.update();
    // Ask as soon as the connection is back.
    if (status === "unreachable") [this.unsettled, this.lastSync] = [true, 0];
    if (status === "absent" || status === "unreachable") return;
    if (this.syncing) {
      if (now - this.lastSync < this.retryMs) return;
      this.retryMs *= 2;
    } else {
      const { working } = this;
      const asks = working || this.unsettled || status === "busy" || this.state.kernel === "busy";
      const silence = now - Math.max(this.lastNews, this.lastSync);
      if (!asks || silence < (working && this.lossy ? TICK_MS / 2 : 0.7 * PATIENCE_MS)) return;
    }
    this.sync();
  }

  /** Brings whatever a background thread sent in vain, answers too, and shows which requests never arrived. */
  private async sync() {
    [this.lastSync, this.unsettled] = [Date.now(), false];
    const overdue = this.overdue().map(([id]) => id);
    const { result } = await this.ask({ type: "sync", awaited: [...this.open.keys()] });
    this.retryMs = 5 * PATIENCE_MS;
    const lost = overdue.filter((id) => result?.includes(id));
    this.fail(lost, "Not done, since it was lost on its way to the kernel");
  }

  private overdue() {
    return [...this.open].filter(([, { since }]) => Date.now() - since >= PATIENCE_MS);
  }

  private fail(ids: string[], cause: string) {
    const failed = ids.flatMap((id) => this.open.get(id) ?? []);
    const error = `${[cause, describe(failed).join("; ")].filter(Boolean).join(": ")}.`;
    for (const { settle } of failed) settle({ request: null, error, result: null });
  }

  private tell(error: string | null, replaced: string[]) {
    const kept = this.errors.filter((text) => text !== error && !replaced.includes(text));
    this.errors = error === null ? kept : [...kept, error];
    this.update();
  }

  private update() {
    const [status, overdue] = [this.status(), this.overdue().map(([, open]) => open)];
    let kernel: ConnectionState["kernel"] = overdue.some(({ request }) => !IN_BACKGROUND.has(request.type))
      ? "busy"
      : "live";
    if (status === "unreachable") kernel = status;
    if (status === "absent") kernel = this.answered ? "gone" : "none";
    const waiting = describe(overdue.filter(({ request }) => !SELF_REPORTING.has(request.type)));
    const state = { kernel, waiting, error: this.errors.join(" ") || null };
    if (JSON.stringify(state) === JSON.stringify(this.state)) return;
    this.state = state;
    for (const listener of this.listeners) listener();
  }
}

const describe = (open: Open[]) =>
  open.filter(({ request }) => !QUIET.has(request.type)).map(({ request }) => describeRequest(request));
