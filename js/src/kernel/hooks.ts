/** React's view of the kernel. */

import { createContext, useCallback, useContext, useEffect, useState, useSyncExternalStore } from "react";
import { type Connection, type Insights, isRunning, type ReplyTo, type ResultOf } from "./connection";
import type { Model } from "./host";
import type { ClassFamily, JsonText, Request, TaskRequest, Traits, Watch } from "./messages";

export interface Kernel {
  model: Model;
  connection: Connection;
  /** Answers that do not change, by request. */
  known: Map<string, unknown>;
}

export const KernelContext = createContext<Kernel>(null as never);
export const useAsk = () => useContext(KernelContext).connection.ask;

export const useTrait = <Name extends keyof Traits>(name: Name) => useFromTrait(name, (value) => value);

/** The component is drawn again only when what it picks from the trait changes. */
function useFromTrait<Name extends keyof Traits, Part>(name: Name, pick: (value: Traits[Name]) => Part): Part {
  const { model } = useContext(KernelContext);
  const subscribe = useCallback(
    (changed: () => void) => {
      model.on(`change:${name}`, changed);
      return () => model.off(`change:${name}`, changed);
    },
    [model, name],
  );
  return useSyncExternalStore(subscribe, () => pick(model.get(name)));
}

/** Whether the kernel has a task in the background, of that type or of any. */
export const useIsWorking = (type?: TaskRequest["type"]) =>
  useFromTrait("_task", (task) => isRunning(task) && (type ?? task?.request.type) === task?.request.type);

export const parsed = <Value>(text: JsonText<Value>): Value => JSON.parse(text);

export function useInsight<Topic extends keyof Insights>(topic: Topic): Insights[Topic] {
  const { connection } = useContext(KernelContext);
  return useSyncExternalStore(connection.subscribe, () => connection.insights[topic]);
}

export function useConnection() {
  const { connection } = useContext(KernelContext);
  return { ...useSyncExternalStore(connection.subscribe, () => connection.state), dismiss: connection.dismiss };
}

export function usePending() {
  const { connection } = useContext(KernelContext);
  return useSyncExternalStore(connection.subscribe, () => connection.pending);
}

export function useReadOnly(): boolean {
  const { connection } = useContext(KernelContext);
  return useSyncExternalStore(
    connection.subscribe,
    () => connection.state.kernel === "none" || connection.state.kernel === "gone",
  );
}

/** Whether an insight is of an earlier model. */
export function useStale(insight: { version?: number }): boolean {
  const { version } = useTrait("_setup");
  return (insight.version ?? version) !== version;
}

/** A value that the kernel holds, and a way to change it. The latest change stands in for it until it is answered. */
export function useUnanswered<Value, More extends unknown[]>(
  actual: Value,
  send: (value: Value, ...more: More) => Promise<unknown> | undefined,
) {
  const [unanswered, setUnanswered] = useState<{ value: Value } | null>(null);
  async function change(value: Value, ...more: More) {
    const sent = { value };
    setUnanswered(sent);
    await send(value, ...more);
    setUnanswered((latest) => (latest === sent ? null : latest));
  }
  return [unanswered ? unanswered.value : actual, change] as const;
}

/** The selected paths. A click shows at once, and stands until the kernel has answered that very click. */
export function useSelection(): [string[], (names: string[]) => void] {
  const [confirmed, ask] = [useTrait("_selected"), useAsk()];
  const [unanswered, setUnanswered] = useState<string[] | null>(null);
  const pick = useCallback(
    async (names: string[]) => {
      setUnanswered(names);
      const { error } = await ask({ type: "select", names });
      if (error === null) setUnanswered((latest) => (latest === names ? null : latest));
    },
    [ask],
  );
  return [unanswered ?? confirmed, pick];
}

/** The answer to a question, or null until it has come. It is asked again after each edit, unless it is `lasting`. */
export function useAnswer<Type extends Request["type"]>(request: (Request & { type: Type }) | null, lasting = false) {
  const { connection, known } = useContext(KernelContext);
  const key = JSON.stringify(request);
  const [edits, draft] = [useTrait("_edits"), useTrait("_draft")];
  const [answer, setAnswer] = useState<[string, unknown]>();
  useEffect(() => {
    if (key === "null" || known.has(key)) return;
    let current = true;
    connection.ask(JSON.parse(key)).then(({ error, result }) => {
      if (lasting && error === null) known.set(key, result);
      if (current) setAnswer([key, result]);
    });
    return () => {
      current = false;
    };
  }, [connection, known, key, lasting, edits, draft]);
  return (known.get(key) ?? (answer?.[0] === key ? answer[1] : null)) as ResultOf<Type> | null;
}

/** Where training has come to rest, or false while it runs. */
const useReached = () =>
  useFromTrait("_progress", ({ state, epoch, batch }) => state !== "training" && `${epoch} ${batch}`);

/**
 * For a question that costs a run of the model, and may change faster than it is answered. It is asked once it has
 * rested, in turn. `replies` has all those for the present weights, or during training only the latest.
 */
export function useLatestAnswer<Asked extends Request>(request: Asked | null, restMs: number) {
  type Answer = [Asked, ReplyTo<Asked["type"]>];
  const { connection } = useContext(KernelContext);
  const [reached, working] = [useReached(), useIsWorking()];
  const setup = useFromTrait("_progress", (progress) => `${progress.data_version} ${progress.repair}`);
  const moment = `${useTrait("_setup").version} ${setup} ${reached}`;
  const [[of, answers], setAnswers] = useState<[string, Answer[]]>([moment, []]);
  const [key, replies] = [JSON.stringify(request), of === moment ? answers : []];
  const reply = replies.find(([asked]) => JSON.stringify(asked) === key)?.[1] ?? null;
  const asks = request !== null && reply === null && !working;
  useEffect(() => {
    if (!asks) return;
    let wanted = true;
    const timer = setTimeout(async () => {
      const asked: Asked = JSON.parse(key);
      const found = await connection.askInTurn<Asked["type"]>(asked, () => wanted);
      if (found) setAnswers(([was, old]) => [moment, [...(was === moment && reached ? old : []), [asked, found]]]);
    }, restMs);
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [connection, asks, key, moment, reached, restMs]);
  return { reply, replies };
}

export const useFields = (family: ClassFamily, type: string | null) =>
  useAnswer(type === null ? null : { type: "fields", family, class_name: type }, true);

const SETTLE_MS = 150;

/** Tells the kernel what is on screen, once that has settled, and again after each edit or run. */
export function useWatch(watch: Watch | null) {
  const { ask, askInTurn } = useContext(KernelContext).connection;
  const [view] = useState(() => Math.random().toString(36).slice(2));
  const data = useFromTrait("_progress", (progress) => progress.data_version);
  const key = JSON.stringify([watch, useTrait("_setup").version, data, useReached()]);
  useEffect(() => {
    let current = true;
    const timer = setTimeout(
      () => askInTurn({ type: "watch", view, watch: JSON.parse(key)[0] }, () => current),
      SETTLE_MS,
    );
    return () => {
      current = false;
      clearTimeout(timer);
    };
  }, [askInTurn, view, key]);
  useEffect(() => {
    const leave = () => void ask({ type: "watch", view, watch: null });
    addEventListener("pagehide", leave);
    return () => {
      removeEventListener("pagehide", leave);
      leave();
    };
  }, [ask, view]);
}
