/** What an edit did, or would do, to each layer. */

import type { ReportView } from "../kernel/messages";
import { parentOf } from "./layers";

export type Change = "kept" | "resized" | "refitted" | "new" | "partly new" | "dropped" | "partly dropped";

const GROUPS = ["kept", "resized", "refitted", "new", "dropped"] as const;

/** The change to several weights or layers together: the most that was done to any of them. */
export function together(changes: Iterable<Change | undefined>): Change | undefined {
  const all = new Set(changes);
  all.delete(undefined);
  if (all.size <= 1) return [...all][0];
  if (all.has("new") && all.has("dropped") && all.size === 2) return "new";
  if (all.has("new") || all.has("partly new")) return "partly new";
  if (all.has("dropped") || all.has("partly dropped")) return "partly dropped";
  return all.has("refitted") ? "refitted" : "resized";
}

/** By path, for layers and the models around them. A weight that has gone counts only in a preview. */
export function changesOf(report: ReportView | null, preview = false): Map<string, Change | undefined> {
  const found = new Map<string, Set<Change>>();
  for (const change of GROUPS.filter((group) => preview || group !== "dropped")) {
    for (const weight of report?.[change] ?? []) {
      for (let path = parentOf(weight); path; path = parentOf(path)) {
        found.set(path, (found.get(path) ?? new Set<Change>()).add(change));
      }
    }
  }
  return new Map([...found].map(([path, changes]) => [path, together(changes)]));
}

export const groupsIn = (report: ReportView) => GROUPS.filter((group) => report[group].length > 0);
