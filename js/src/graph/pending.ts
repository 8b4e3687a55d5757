/** What the layers say of a change that the kernel has yet to answer. The graph itself stays as the kernel sent it. */

import type { Request } from "../kernel/messages";
import { parentOf } from "./layers";

/** A word such as "removing", and the layers that show it. */
export interface Pending {
  doing: string;
  paths: string[];
}

/** The layers that the next undo and redo would change. */
export interface Steps {
  undo: string[];
  redo: string[];
}

const DOING = {
  remove: "removing",
  duplicate: "duplicating",
  freeze: "freezing",
  unfreeze: "unfreezing",
  reset: "resetting",
};

/** Null for a request that changes no layer that is there. */
export function pendingOf(request: Request, steps: () => Steps): Pending | null {
  switch (request.type) {
    case "remove":
    case "duplicate":
    case "freeze":
    case "unfreeze":
    case "reset":
      return { doing: DOING[request.type], paths: request.names };
    case "update":
    case "replace":
    case "rename":
    case "output":
      return { doing: "changing", paths: [request.name].flat() };
    case "insert":
      return { doing: "adding after", paths: [request.after].flat() };
    case "wire":
    case "unwire":
      return { doing: "rewiring", paths: [request.target ?? request.source] };
    case "undo":
    case "redo":
      return { doing: `${request.type}ing`, paths: steps()[request.type] };
    default:
      return null;
  }
}

/** By path, the latest word for each layer. The model around one is "changing". */
export function wordsOf(pending: Pending[]): Map<string, string> {
  const words = new Map<string, string>();
  for (const { doing, paths } of pending) {
    for (const path of paths) {
      words.set(path, doing);
      for (let each = parentOf(path); each && !words.has(each); each = parentOf(each)) words.set(each, "changing");
    }
  }
  return words;
}
