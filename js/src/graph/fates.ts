/** What an edit did, or would do, to each layer. */

import type { ReportView } from "../kernel/messages";
import { parentOf } from "./layers";

export type Fate = "kept" | "resized" | "refitted" | "new" | "partly new" | "dropped" | "partly dropped";

const GROUPS = ["kept", "resized", "refitted", "new", "dropped"] as const;

/** The fate of several weights or layers together: the most that was done to any of them. */
export function together(fates: Iterable<Fate | undefined>): Fate | undefined {
  const all = new Set(fates);
  all.delete(undefined);
  if (all.size <= 1) return [...all][0];
  if (all.has("new") && all.has("dropped") && all.size === 2) return "new";
  if (all.has("new") || all.has("partly new")) return "partly new";
  if (all.has("dropped") || all.has("partly dropped")) return "partly dropped";
  return all.has("refitted") ? "refitted" : "resized";
}

/** By path, for layers and the models around them. A weight that has gone counts only in a preview. */
export function fatesOf(report: ReportView | null, preview = false): Map<string, Fate | undefined> {
  const found = new Map<string, Set<Fate>>();
  for (const fate of GROUPS.filter((group) => preview || group !== "dropped")) {
    for (const weight of report?.[fate] ?? []) {
      for (let path = parentOf(weight); path; path = parentOf(path)) {
        found.set(path, (found.get(path) ?? new Set<Fate>()).add(fate));
      }
    }
  }
  return new Map([...found].map(([path, fates]) => [path, together(fates)]));
}

export const groupsIn = (report: ReportView) => GROUPS.filter((group) => report[group].length > 0);
