/** React's view of the kernel: its traits, and requests with their answers. */

import type { AnyModel } from "@anywidget/types";
import { useCallback, useEffect, useRef, useState, useSyncExternalStore } from "react";
import type { Reply, Request, Traits } from "./protocol";

export type Model = AnyModel<Traits>;

/** Resolves to whether the kernel did it. */
export type Send = (request: Request) => Promise<boolean>;

const SILENCE_MS = 1000;
const QUIET = new Set<Request["type"]>(["sync", "select"]);

export function useTrait<Name extends keyof Traits>(model: Model, name: Name): Traits[Name] {
  const subscribe = useCallback(
    (changed: () => void) => {
      model.on(`change:${name}`, changed);
      return () => model.off(`change:${name}`, changed);
    },
    [model, name],
  );
  return useSyncExternalStore(subscribe, () => model.get(name));
}

export function useRequests(model: Model) {
  const open = useRef(new Map<string, (error: string | null) => void>());
  const [error, setError] = useState<string | null>(null);
  const [overdue, setOverdue] = useState(0);

  useEffect(() => {
    // Every view of the widget hears every reply, and takes only its own.
    const hear = ({ request: id, error }: Reply) =>
      id === null ? error && setError(error) : open.current.get(id)?.(error);
    model.on("msg:custom", hear);
    return () => model.off("msg:custom", hear);
  }, [model]);

  const send: Send = useCallback(
    (request) =>
      new Promise((resolve) => {
        const id = Math.random().toString(36).slice(2);
        const quiet = QUIET.has(request.type);
        let late = false;
        const timer = setTimeout(() => {
          late = !quiet;
          if (late) setOverdue((count) => count + 1);
        }, SILENCE_MS);
        open.current.set(id, (error) => {
          open.current.delete(id);
          clearTimeout(timer);
          if (late) setOverdue((count) => count - 1);
          if (!quiet) setError(error);
          resolve(error === null);
        });
        model.send({ id, ...request });
      }),
    [model],
  );

  return { send, error, dismiss: () => setError(null), waiting: overdue > 0 };
}

/** The selected names. A click shows at once, and stands until the kernel has answered that very click. */
export function useSelection(model: Model, send: Send): [string[], (names: string[]) => void] {
  const confirmed = useTrait(model, "_selected");
  const [unanswered, setUnanswered] = useState<string[] | null>(null);
  const pick = useCallback(
    async (names: string[]) => {
      setUnanswered(names);
      await send({ type: "select", names });
      setUnanswered((latest) => (latest === names ? null : latest));
    },
    [send],
  );
  return [unanswered ?? confirmed, pick];
}

/** Asks for the state once on arrival, and again whenever training runs and the kernel has gone quiet. */
export function useSync(model: Model, send: Send) {
  useEffect(() => {
    let heard = false;
    let asking = false;
    const hear = () => {
      heard = true;
    };
    const ask = async () => {
      asking = true;
      await send({ type: "sync" });
      asking = heard = false;
    };
    const timer = setInterval(() => {
      if (!heard && !asking && model.get("_progress").state === "training") ask();
      heard = false;
    }, SILENCE_MS);
    model.on("change:_progress", hear);
    ask();
    return () => {
      clearInterval(timer);
      model.off("change:_progress", hear);
    };
  }, [model, send]);
}
