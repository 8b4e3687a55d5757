/** Values as people read and type them. */

import type { ControlView, Json, ObjectSetting, Request, ShapeView } from "./kernel/messages";

// `toLocaleString` would make a formatter for each number, which takes longer than drawing the layer.
const COUNTS = new Intl.NumberFormat("en-US");
export const formatCount = (count: number) => COUNTS.format(count);

type Others = (number | null)[];

/** The text with the fewest further digits, up to `most`, that no other value of those beside it has. */
function apart(value: number, others: Others, most: number, format: (value: number, further: number) => string) {
  const shared = (further: number) =>
    others.some((other) => other !== null && other !== value && format(other, further) === format(value, further));
  let further = 0;
  while (further < most && shared(further)) further++;
  return shared(further) ? format(value, 0) : format(value, further);
}

const isFar = (value: number, limit: number) => value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= limit);

/** Only 1 is 1.000. Past six decimals, a difference is one of rounding. */
export function formatMetric(value: number | null, beside: Others = []): string {
  if (value === null) return "–";
  return apart(value, value < 1 ? [1, ...beside] : beside, 3, (each, further) =>
    isFar(each, 1e5) ? each.toExponential(2 + further) : each.toFixed(3 + further),
  );
}

/** Three digits, or as many as it takes to round none before the point and to differ from what stands `beside` it. */
export const formatShort = (value: number, beside: Others = []) =>
  apart(value, beside, 9, (each, further) => {
    if (isFar(each, 1e6)) return Number(each.toPrecision(3 + further)).toExponential();
    return String(Number(Math.abs(each) < 10 ? each.toPrecision(3 + further) : each.toFixed(1 + further)));
  });

function scaled(value: number, base: number, units: string[], digits = 3): string {
  let [size, power] = [value, 0];
  for (; size >= 999.5 && power < units.length - 1; power++) size /= base;
  return `${Number(size.toPrecision(digits))}${units[power]}`;
}

export const formatLarge = (count: number, beside: Others = []) =>
  apart(count, beside, 3, (each, further) => scaled(each, 1000, ["", " k", " M", " G", " T"], 3 + further));

export const formatBytes = (bytes: number) => scaled(bytes, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);

/** Only all is 100%, and only none is 0%. */
export function formatShare(share: number): string {
  const rounded = Math.round(100 * share);
  return `${share > 0 && share < 1 ? Math.min(99, Math.max(1, rounded)) : rounded}%`;
}

export const counted = (count: number, thing: string) => `${formatCount(count)} ${thing}${count === 1 ? "" : "s"}`;

export const MOST_LISTED = 8;

export const listed = (names: string[]) =>
  names.slice(0, MOST_LISTED).join(", ") +
  (names.length > MOST_LISTED ? ` and ${names.length - MOST_LISTED} more` : "");

export function formatDuration(seconds: number): string {
  if (seconds < 90) return `${Math.ceil(seconds)} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${formatShort(seconds / 3600)} h`;
}

export const capitalised = (text: string) => text.charAt(0).toUpperCase() + text.slice(1);

/** A request in a few words, such as `remove hidden_2`. */
export function describeRequest(request: Request): string {
  const fields: Record<string, unknown> = request;
  const subjects = ["names", "name", "class_name", "source", "target"].flatMap((key) => fields[key] ?? []);
  return `${request.type.replace("_", " ")} ${listed(subjects.map(String))}`.trim();
}

export function describeControl({ state, epochs, reached }: ControlView): string {
  const done = Math.floor(reached);
  if (state === "paused") return "waits until your training ends";
  if (state === "training") return `epoch ${Math.min(done + 1, epochs)} of ${epochs}`;
  return done < epochs ? `stopped after ${done} of ${counted(epochs, "epoch")}` : counted(epochs, "epoch");
}

export const formatShape = (shape: ShapeView) =>
  `(${shape.map((size) => size ?? "None").join(", ")}${shape.length === 1 ? "," : ""})`;

export const objectIn = (value: Json) =>
  typeof value === "object" && value !== null && "made_from" in value ? (value as ObjectSetting) : null;

/** An object, such as an initializer, is shown by its name. */
export function formatSetting(value: Json): string {
  if (value === null) return "None";
  if (Array.isArray(value)) {
    return `(${value.map((item) => (typeof item === "string" ? JSON.stringify(item) : formatSetting(item))).join(", ")})`;
  }
  if (typeof value !== "object") return String(value);
  return objectIn(value)?.label ?? JSON.stringify(value);
}

const PYTHON_WORDS = new Map([
  ["None", "null"],
  ["True", "true"],
  ["False", "false"],
  ["(", "["],
  [")", "]"],
]);

/** Reads Python's or JSON's spelling of a value. Anything else is text, such as `relu`. */
export function parseSetting(typed: string): Json {
  const text = typed.trim();
  if (text === "") return null;
  const json = text
    .replace(/"(?:[^"\\]|\\.)*"|'[^']*'|\b(?:None|True|False)\b|[()]|(?<![\w.])\.(?=\d)/g, (word) =>
      word === "." ? "0." : word.startsWith("'") ? JSON.stringify(word.slice(1, -1)) : (PYTHON_WORDS.get(word) ?? word),
    )
    .replace(/,\s*]/g, "]");
  for (const candidate of [json, `[${json}]`]) {
    try {
      return JSON.parse(candidate);
    } catch {
      // Not this spelling.
    }
  }
  return text;
}
