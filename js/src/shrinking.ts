/** A budget as it is typed, and the request that it comes to. */

import type { ShrinkRequest, TaskRequest } from "./kernel/messages";

export interface Budget {
  of: ShrinkRequest["of"];
  percent: string;
  multiple: string;
  onlySelected: boolean;
}

export const HALF_THE_FLOPS: Budget = { of: "flops", percent: "50", multiple: "1", onlySelected: false };

/** Text says what is wrong with the budget. */
export function requestFor(
  { of, percent, multiple, onlySelected }: Budget,
  selected: string[],
): ShrinkRequest | string {
  const [fraction, scales] = [Number((Number(percent) / 100).toPrecision(12)), of === "widths"];
  if (!(fraction > 0 && fraction < (scales ? Number.POSITIVE_INFINITY : 1)))
    return scales ? "Give a percentage above 0. Above 100 it widens." : "Give a percentage between 0 and 100.";
  if (!scales && !/^[1-9]\d{0,8}$/.test(multiple)) return "The multiple must be a whole number, from 1.";
  if (onlySelected && selected.length === 0) return "Select some layers in the graph.";
  const only = onlySelected ? selected : null;
  return { type: "shrink", of, fraction, only, multiple_of: scales ? 1 : Number(multiple), preview: false };
}

export function describeTask(request: TaskRequest): string {
  if (request.type === "profile") return "Measuring each layer";
  const percent = `${Number((100 * request.fraction).toPrecision(10))}%`;
  const verb = request.of === "widths" ? "Scaling" : "Shrinking";
  const what = { flops: "the FLOPs", params: "the parameters", widths: "every width" }[request.of];
  return `${request.preview ? `Preview of ${verb.toLowerCase()}` : verb} to ${percent} of ${what}`;
}
