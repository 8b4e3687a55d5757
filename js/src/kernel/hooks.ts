/** React's view of the kernel. */

import { createContext, useCallback, useContext, useEffect, useRef, useState, useSyncExternalStore } from "react";
import type { Connection, Insights, ResultOf } from "./connection";
import type { Model } from "./host";
import type { ClassFamily, JsonText, Request, Traits, Watch } from "./messages";

export interface Kernel {
  model: Model;
  connection: Connection;
  /** Answers that do not change, by request. */
  known: Map<string, unknown>;
}

export const KernelContext = createContext<Kernel>(null as never);
export const useAsk = () => useContext(KernelContext).connection.ask;

export function useTrait<Name extends keyof Traits>(name: Name): Traits[Name] {
  const { model } = useContext(KernelContext);
  const subscribe = useCallback(
    (changed: () => void) => {
      model.on(`change:${name}`, changed);
      return () => model.off(`change:${name}`, changed);
    },
    [model, name],
  );
  return useSyncExternalStore(subscribe, () => model.get(name));
}

export const parsed = <Value>(text: JsonText<Value>): Value => JSON.parse(text);

export function useInsight<Topic extends keyof Insights>(topic: Topic): Insights[Topic] {
  const { connection } = useContext(KernelContext);
  return useSyncExternalStore(connection.subscribe, () => connection.insights[topic]);
}

export function useConnection() {
  const { connection } = useContext(KernelContext);
  return { ...useSyncExternalStore(connection.subscribe, () => connection.state), dismiss: connection.dismiss };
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

export const useFields = (family: ClassFamily, type: string | null) =>
  useAnswer(type === null ? null : { type: "fields", family, class_name: type }, true);

const SETTLE_MS = 150;

/** Tells the kernel what is on screen, once that has settled, and again after each edit. One request is out at most. */
export function useWatch(watch: Watch | null) {
  const ask = useAsk();
  const [view] = useState(() => Math.random().toString(36).slice(2));
  const key = JSON.stringify([watch, useTrait("_setup").version, useTrait("_progress").data_version]);
  const latest = useRef<Promise<unknown>>(Promise.resolve());
  useEffect(() => {
    let current = true;
    const timer = setTimeout(() => {
      latest.current = latest.current.then(
        async () => current && ask({ type: "watch", view, watch: JSON.parse(key)[0] }),
      );
    }, SETTLE_MS);
    return () => {
      current = false;
      clearTimeout(timer);
    };
  }, [ask, view, key]);
  useEffect(() => {
    const leave = () => void ask({ type: "watch", view, watch: null });
    addEventListener("pagehide", leave);
    return () => {
      removeEventListener("pagehide", leave);
      leave();
    };
  }, [ask, view]);
}
