/** Values as people read and type them. */

import type { Json, Shape } from "./protocol";

export const formatCount = (count: number) => count.toLocaleString("en-US");

export const formatMetric = (value: number) =>
  value !== 0 && (Math.abs(value) < 1e-3 || Math.abs(value) >= 1e5) ? value.toExponential(2) : value.toFixed(3);

export const formatShape = (shape: Shape) => `(${shape.map((size) => size ?? "None").join(", ")})`;

/** A Keras object, such as an initializer, is shown by its name. */
export function formatSetting(value: Json): string {
  if (value === null) return "None";
  if (Array.isArray(value)) return `(${value.map(formatSetting).join(", ")})`;
  if (typeof value !== "object") return String(value);
  const { class_name: type, config } = value;
  if (type === "function") return String(config);
  if (type === "DTypePolicy" && config && typeof config === "object" && "name" in config) return String(config.name);
  return typeof type === "string" ? type : JSON.stringify(value);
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
    .replace(/"[^"]*"|'[^']*'|\b(?:None|True|False)\b|[()]|(?<![\w.])\.(?=\d)/g, (word) =>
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
