/** What the layers say of a change that the kernel has yet to answer. The graph itself stays as the kernel sent it. */

import type { RenameRequest, Request } from "../kernel/messages";
import { type Layer, parentOf } from "./layers";

/** A word such as "removing", and the layers that show it. */
export interface Pending {
  doing: string;
  paths: string[];
  rename?: RenameRequest;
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

/** Null for a request that Undo would not take back. */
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
    case "output":
      return { doing: "changing", paths: [request.name].flat() };
    case "rename":
      return { doing: "changing", paths: [request.name], rename: request };
    case "insert":
      return { doing: "adding after", paths: [request.after].flat() };
    case "wire":
    case "unwire":
      return { doing: "rewiring", paths: [request.target ?? request.source] };
    case "undo":
    case "redo":
      return { doing: `${request.type}ing`, paths: steps()[request.type] };
    case "place":
    case "apply":
    case "rewind":
    case "travel":
      return { doing: "changing", paths: [] };
    default:
      return null;
  }
}

/** What follows a rename was sent with the new name, while the page may still show the old one. */
function withOldNames(pending: Pending[]): Pending[] {
  const withOld = (paths: string[], { rename }: Pending) =>
    rename && paths.includes(newPathOf(rename)) ? [...paths, rename.name] : paths;
  return pending.map((each, place) => ({ ...each, paths: pending.slice(0, place).reduceRight(withOld, each.paths) }));
}

export const newPathOf = ({ name, to }: RenameRequest) => (parentOf(name) ? `${parentOf(name)}/${to}` : to);

/** Whether a layer is frozen once the kernel has answered. */
export function willBeFrozen({ path, frozen }: Layer, pending: Pending[]): boolean {
  const last = withOldNames(pending).findLast(
    ({ doing, paths }) => (doing === DOING.freeze || doing === DOING.unfreeze) && paths.includes(path),
  );
  return last ? last.doing === DOING.freeze : frozen;
}

/** By path, the latest word for each layer. The model around one is "changing". */
export function wordsOf(pending: Pending[]): Map<string, string> {
  const words = new Map<string, string>();
  for (const { doing, paths } of withOldNames(pending)) {
    for (const path of paths) {
      words.set(path, doing);
      for (let each = parentOf(path); each && !words.has(each); each = parentOf(each)) words.set(each, "changing");
    }
  }
  return words;
}
